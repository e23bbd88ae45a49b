import io
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from errnet_trt import Detector, Refusal
from errnet_trt.graph.storage import save_graph
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.system.cpu import get_core_count
from tests.support.models import make_small_graph, make_synthetic_pixels


def test_every_input_type_returns_the_same_mask(small_graph_path):
    pixels = make_synthetic_pixels(1)[0, :50, :70]
    Image.fromarray(pixels).save("a.png")
    with Detector(small_graph_path) as detector:
        mask = detector.predict("a.png")
        assert (mask.shape, mask.dtype) == ((50, 70), np.float32)
        photos = [pixels, Image.open("a.png"), "a.png"]
        assert all(
            np.array_equal(actual, mask) for actual in [*detector.predict(photos), *detector.predict(iter(photos))]
        )
        assert detector.predict([]) == []
        assert np.array_equal(detector.predict(np.stack([pixels] * 2)), [mask, mask])
        with pytest.raises(Refusal, match=r"missing\.jpg"):
            detector.predict(["a.png", "missing.jpg"])


@pytest.mark.parametrize(("input_type", "batch"), [("array", 1), ("array", 2), ("tensor", 4), ("pillow", 4)])
def test_infinite_stream_copies_a_reused_buffer_and_bounds_prefetch(small_graph_path, input_type, batch):
    """With `batch` > 1, `stream` preprocesses on other threads, so it must copy each input as it is yielded."""
    frames, buffer, indices = make_synthetic_pixels(3), np.zeros((352, 352, 3), np.uint8), count()
    image = Image.fromarray(buffer)
    tensor = pytest.importorskip("torch").from_numpy(buffer) if input_type == "tensor" else None

    def generate_frames():
        for index in indices:
            buffer[:] = frames[index % 3]
            image.paste(Image.fromarray(buffer))
            yield {"array": buffer, "tensor": tensor, "pillow": image}[input_type]
            buffer[:] = 0
            image.paste(0, (0, 0, *image.size))

    with Detector(small_graph_path) as detector:
        masks = list(islice(detector.stream(generate_frames(), batch=batch), 30))
        assert next(indices) <= 30 + (6 * get_core_count() + 8) * batch
        expected = [detector.predict(frame) for frame in frames]
        assert all(np.allclose(mask, expected[index % 3], atol=1e-5) for index, mask in enumerate(masks))


def test_replacing_the_model_file_does_not_affect_an_open_detector(small_graph_path):
    photo = make_synthetic_pixels(1)[0]
    with Detector(small_graph_path, "cpu") as detector:
        mask = detector.predict(photo)
        save_graph(make_small_graph(seed=1), small_graph_path)
        assert np.array_equal(detector.predict([photo])[0], mask)


def test_file_objects_and_cpu_tensors_are_accepted(small_graph_path):
    torch = pytest.importorskip("torch")
    pixels = make_synthetic_pixels(1)[0]
    Image.fromarray(pixels).save("a.png")
    data, tensor = Path("a.png").read_bytes(), torch.tensor(pixels)
    channels_first = tensor.permute(2, 0, 1)
    with Detector(small_graph_path) as detector, Path("a.png").open("rb") as file:
        mask = detector.predict(pixels)
        for photo in (
            io.BytesIO(data),
            file,
            bytearray(data),
            tensor,
            channels_first,
            (channels_first / 255).requires_grad_(),
        ):
            assert np.array_equal(detector.predict(photo), mask)
        for photos in ([io.BytesIO(data), channels_first], torch.stack([channels_first, channels_first]) / 255):
            assert np.array_equal(detector.predict(photos), [mask, mask])
        assert np.array_equal(detector.predict(torch.tensor(to_model_input(pixels[None], "float"))), [mask])
        with pytest.raises(Refusal, match="photo must be"):
            detector.predict(io.StringIO("a.png"))


def test_mask_is_zero_at_transparent_pixels(small_graph_path):
    pixels = np.dstack([make_synthetic_pixels(1)[0], np.tile(np.repeat(np.uint8([255, 0]), 176), (352, 1))])
    with Detector(small_graph_path) as detector:
        for mask in (detector.predict(pixels), *detector.predict([pixels, Image.fromarray(pixels)])):
            assert mask[:, :176].all() and not mask[:, 176:].any()
