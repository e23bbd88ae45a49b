"""The Python interface for masks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Protocol, Self, overload

import numpy as np
from PIL import Image

from .contract import MASK, MIN_AREA, SUGGESTED_TILE
from .errors import Refusal
from .images.objects import Detections
from .images.preprocessing import ImageSource, load_image_source, load_upright_pixels
from .inference.latency import predict_image
from .inference.models import open_trained_model
from .inference.options import PredictOptions
from .inference.prediction import Prediction
from .inference.smoothing import Smoother
from .inference.stages import get_result
from .inference.throughput import map_predictions, predict_tiled
from .inference.tiles import SizeWarning
from .system.cuda import get_cuda_array_interface


class GpuArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


def _convert_tensor(value: Any) -> Any:
    """Convert a host tensor to a channels-last array. Return any other `value` unchanged."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    if hasattr(value, "__cuda_array_interface__"):
        raise Refusal("A GPU array must be network input, and be passed alone to predict. Move photos to the CPU.")
    if hasattr(value, "detach"):  # NumPy supports neither PyTorch's gradients nor its bfloat16.
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    array = np.asarray(value)
    channels_first = array.ndim > 2 and array.shape[-3] in (1, 3, 4) and array.shape[-1] not in (1, 3, 4)
    return np.moveaxis(array, -3, -1) if channels_first else array


def _copy_photo(photo: ImageSource) -> ImageSource:
    """Copy `photo`, since `stream` reads it later on another thread, and the caller may reuse its buffer."""
    if isinstance(photo, str | os.PathLike):
        return photo
    if isinstance(photo := _convert_tensor(photo), Image.Image):
        return load_upright_pixels(photo)
    return photo.copy() if isinstance(photo, np.ndarray) else load_image_source(photo)


class Detector:
    """Finds camouflaged objects with a checkpoint, a graph or an engine. One detector serves any number of threads.

    If `model` is None, the best one in export/ and engines/ is used. Invalid input raises `Refusal`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, device: str = "auto") -> None:
        self._runner = open_trained_model(model, device, (), streams=False)
        self._size_warning = SizeWarning(f"tile={SUGGESTED_TILE}")

    def __repr__(self) -> str:
        return f"Detector: {self._runner}"

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._runner.device

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._runner.info.outputs

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, photos: ImageSource | GpuArray, output: str = MASK, *, tile: int | None = None
    ) -> np.ndarray: ...
    @overload
    def predict(
        self, photos: Sequence[ImageSource], output: str = MASK, *, tile: int | None = None
    ) -> list[np.ndarray]: ...
    @overload
    def predict(
        self, photos: Iterator[ImageSource], output: str = MASK, *, tile: int | None = None
    ) -> Iterator[np.ndarray]: ...
    def predict(self, photos: Any, output: str = MASK, *, tile: int | None = None) -> Any:
        """Return the probabilities of `output` as float32, at each photo's upright height × width.

        The result is an array, a stack, a list or an iterator, matching `photos`. A GPU array must be network input,
        and its result is [batch, 352, 352]. A normalized CPU tensor is network input too.
        With `tile`, a photo is run in overlapping tiles of that many pixels a side.
        """
        if get_cuda_array_interface(photos):
            return self._run_input(photos, output, tile)
        if hasattr(photos, "read"):  # A file is an iterator too, of its lines.
            return self.maps(photos, [output], tile=tile)[output]
        value, photos = photos, _convert_tensor(photos)
        if photos is not value and photos.ndim == 4 and photos.min(initial=0) < 0:  # Only normalized input is negative.
            return self._run_input(np.moveaxis(photos, -1, -3), output, tile)
        if isinstance(photos, Iterator):
            return self.stream(photos, output, tile=tile)
        if isinstance(photos, np.ndarray) and photos.ndim == 4:
            masks = list(self.stream(photos, output, tile=tile))
            return np.stack(masks) if masks else np.zeros(photos.shape[:3], np.float32)
        if isinstance(photos, Sequence) and not isinstance(photos, str | bytes | bytearray | memoryview):
            return list(self.stream(photos, output, tile=tile))
        return self.maps(photos, [output], tile=tile)[output]

    def _run_input(self, batch: Any, output: str, tile: int | None) -> np.ndarray:
        if tile is not None:
            raise Refusal(f"tile must be None for 352×352 network input, got {tile}. Pass the original photos.")
        return self._runner.run(batch, [output])[output][:, 0]

    def _predict_image(
        self, photo: ImageSource, options: PredictOptions, smoother: Smoother | None = None
    ) -> Prediction:
        if options.tile:
            return predict_tiled(self._runner, _convert_tensor(photo), options)
        prediction = predict_image(self._runner.run, self._runner.info.input, _convert_tensor(photo), options, smoother)
        self._size_warning.check_size("A photo", prediction.canvas.size)
        return prediction

    def maps(
        self, photo: ImageSource, outputs: Iterable[str] | None = None, *, tile: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return the map of each of `outputs` by name. The default is every output of the model."""
        names = self.outputs if outputs is None else tuple(outputs)
        prediction = self._predict_image(photo, PredictOptions(raw_outputs=names, tile=tile))
        return {name: prediction.upscale_output(name) for name in names}

    def objects(
        self,
        photo: ImageSource,
        threshold: float = PredictOptions.threshold,
        min_area: int = MIN_AREA,
        *,
        tile: int | None = None,
    ) -> Detections:
        """Return the score and objects of `photo`, as `predict --objects` lists them."""
        options = PredictOptions(lists_objects=True, threshold=threshold, min_area=min_area, tile=tile)
        return self._predict_image(photo, options).find_objects()

    def stream(
        self,
        photos: Iterable[ImageSource],
        output: str = MASK,
        batch: int | None = None,
        smooth: int = 1,
        *,
        tile: int | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield masks in order, with decoding and inference overlapped and only a few batches in memory.

        For a live source, `batch=1` yields each mask before it reads the next frame. `smooth` averages a video's
        masks over that many frames.
        """

        def upscale_mask(_: ImageSource, prediction: Prediction) -> np.ndarray:
            if not tile:
                self._size_warning.check_size("A photo", prediction.canvas.size)
            return prediction.upscale_output(output)

        options = PredictOptions(raw_outputs=(output,), smooth=smooth, tile=tile, batch=batch)
        if batch == 1:
            smoother = Smoother(smooth)
            yield from (self._predict_image(photo, options, smoother).upscale_output(output) for photo in photos)
            return
        with closing(
            map_predictions(self._runner, map(_copy_photo, photos), lambda photo: photo, upscale_mask, options)
        ) as masks:
            yield from map(get_result, masks)

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
