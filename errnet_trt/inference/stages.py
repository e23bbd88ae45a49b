"""The stages from an image to its `Prediction`. Only the schedulers, `throughput` and `latency`, connect them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import cv2
import numpy as np

from ..backends.base import NonFiniteOutput, Outputs, Runner
from ..errors import Refusal, summarize_error
from ..images.preprocessing import ImageSource, load_upright_pixels, preprocess_image, to_model_input
from ..system.memory import create_memory_error
from .options import PredictOptions
from .prediction import Prediction
from .smoothing import Smoother

type RunModel = Callable[[np.ndarray, Collection[str]], Outputs]
"""The signature of `Runner.run`."""


@dataclass(frozen=True)
class Request:
    """A preprocessed image: the network's input, and its `Prediction`, which has no maps yet."""

    network_input: np.ndarray
    prediction: Prediction


def get_batch_size(runner: Runner, batch: int | None) -> int:
    """Return `batch`, or else the default. On a CPU that is 1, since larger batches only overflow its cache."""
    return batch or (min(runner.max_batch, 32) if runner.gpu else 1)


def create_request(load_image: Callable[[], ImageSource], input_kind: str, options: PredictOptions) -> Request:
    """Decode, resize and normalize an image. A view that needs the full-size pixels calls `load_image` again."""

    def load_pixels() -> np.ndarray:
        image = load_image()
        is_rgb = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)
        return np.asarray(image) if is_rgb else load_upright_pixels(image)

    pixels, canvas = preprocess_image(load_image())
    needs_pixels = options.smooth > 1 or "thumbnail" in options.details
    prediction = Prediction({}, canvas, options, load_pixels, pixels if needs_pixels else None)
    return Request(to_model_input(pixels, input_kind), prediction)


def infer_batch(run_model: RunModel, requests: Sequence[Request]) -> list[Prediction | NonFiniteOutput]:
    """Run `requests` as one batch. A request whose output has NaN does not fail the others."""
    outputs = [request.prediction.options.outputs for request in requests]
    try:
        inputs = [request.network_input for request in requests]
        batch = (
            run_model(
                inputs[0][None] if len(inputs) == 1 else np.stack(inputs), {name for names in outputs for name in names}
            )
            if inputs
            else {}
        )
    except NonFiniteOutput as error:
        return [error] if len(requests) == 1 else [infer_batch(run_model, [request])[0] for request in requests]
    return [
        replace(request.prediction, maps={name: batch[name][index, 0] for name in outputs[index]})
        for index, request in enumerate(requests)
    ]


def smooth_maps(smoother: Smoother, prediction: Prediction) -> Prediction:
    """Average `prediction` with those of the preceding frames, if its options request smoothing."""
    pixels = prediction.network_pixels
    if pixels is None or prediction.options.smooth == 1:
        return prediction
    return replace(prediction, maps=smoother(pixels, prediction.maps))


@contextmanager
def translate_errors(item: object) -> Iterator[None]:
    """Raise a `MemoryError`, `cv2.error` or `OSError` in the block as a `Refusal` that names `item`."""
    try:
        yield
    except MemoryError:
        raise create_memory_error(item) from None
    except cv2.error as error:
        is_out_of_memory = error.code == cv2.Error.StsNoMem
        raise (
            create_memory_error(item) if is_out_of_memory else Refusal(f"{item}: {summarize_error(error)}")
        ) from None
    except OSError as error:
        raise Refusal(f"{item}: {error.strerror or error}{f' ({error.filename})' if error.filename else ''}.") from None


def call_catching_errors[R](item: object, function: Callable[[], R]) -> R | Refusal:
    """Return the result of `function`, or the `Refusal` for its error, so that one item does not stop the others."""
    try:
        with translate_errors(item):
            return function()
    except Refusal as refusal:
        return refusal


def get_result[R](result: R | Refusal) -> R:
    if isinstance(result, Refusal):
        raise result
    return result
