"""Synthetic images of a textured object on a textured background, for use when there are no real images."""

import cv2
import numpy as np

from ..contract import INPUT_SIZE


def _sample_noise(rng: np.random.Generator, grid: int, channels: int) -> np.ndarray:
    coarse = rng.standard_normal((grid, grid, channels), np.float32)
    return cv2.resize(coarse, (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_CUBIC).reshape(
        INPUT_SIZE, INPUT_SIZE, channels
    )


def _generate_texture(rng: np.random.Generator) -> np.ndarray:
    """Sum noise octaves that decay with frequency, as in natural images, and add hard-edged patches and lines."""
    decay = rng.uniform(0.25, 0.55)
    octaves = (3, 7, 15, 33, 71, 150)
    noise = sum((_sample_noise(rng, grid, 1) + 0.25 * _sample_noise(rng, grid, 3)) / grid**decay for grid in octaves)
    texture = rng.uniform(70, 170) + rng.normal(0, 18, 3) + 30 * noise / np.std(noise)
    texture += rng.uniform(-35, 35) * (_sample_noise(rng, int(rng.integers(12, 50)), 1) > 0.7)
    for _ in range(rng.integers(0, 30)):
        start = rng.integers(0, INPUT_SIZE, 2)
        end = start + rng.integers(-60, 60, 2)
        color = texture[start[1], start[0]] + rng.normal(0, 35)
        cv2.line(texture, start.tolist(), end.tolist(), color.tolist(), int(rng.integers(1, 4)))
    return texture


def generate_synthetic_image(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 [352, 352, 3] pixels and the object's boolean mask."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:INPUT_SIZE, :INPUT_SIZE] / INPUT_SIZE - rng.uniform(0.3, 0.7, (2, 1, 1))
    height, width = rng.uniform(0.12, 0.28, 2)
    mask = np.hypot(y / height, x / width) + 0.18 * _sample_noise(rng, 7, 1)[:, :, 0] < 1
    pixels = np.where(mask[:, :, None], _generate_texture(rng), _generate_texture(rng))
    return np.clip(pixels, 0, 255).astype(np.uint8), mask
