"""Camera-like inputs for `bench.files`, made from small photos. Noise gives them a camera's bit rate."""

from pathlib import Path

import av
import cv2
import numpy as np

from errnet_trt.images.preprocessing import load_opaque_pixels

_MIN_JPEG_BYTES = 3_500_000


def _add_noise(pixels: np.ndarray, deviation: float, seed: int) -> np.ndarray:
    noise = deviation * np.random.default_rng(seed).standard_normal((*pixels.shape[:2], 1), np.float32)
    return np.clip(pixels + np.rint(noise).astype(np.int16), 0, 255).astype(np.uint8)


def write_large_photo(source: Path, path: Path) -> Path:
    """Write `source` as a 4000 × 3000 baseline JPEG, at the lowest quality from 85 that gives 3.5 MB."""
    pixels = cv2.resize(load_opaque_pixels(source), (4000, 3000), interpolation=cv2.INTER_CUBIC)
    pixels = cv2.cvtColor(_add_noise(pixels, 4, 0), cv2.COLOR_RGB2BGR)
    for quality in range(85, 101, 2):
        if len(data := cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]) >= _MIN_JPEG_BYTES:
            break
    path.write_bytes(data.tobytes())
    return path


def write_clip(source: Path, path: Path, frame_count: int) -> Path:
    """Write a pan across `source` as 1080p H.264, at 30 frames and 12 megabits per second."""
    scene = cv2.resize(load_opaque_pixels(source), (1920 + 3 * frame_count, 1080), interpolation=cv2.INTER_CUBIC)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.width, stream.height, stream.bit_rate = 1920, 1080, 12_000_000
        for index in range(frame_count):
            pixels = _add_noise(scene[:, 3 * index : 3 * index + 1920], 2, index)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path
