"""Named network inputs, from files or synthetic, loaded on demand so that they are not held in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..images.preprocessing import load_input_pixels, load_opaque_pixels
from ..system.parallel import map_ordered
from .synthetic import generate_synthetic_image


@dataclass(frozen=True)
class Sample:
    source: Path | int
    """An image path, or the seed of a synthetic image."""
    root: Path | None = None
    """The directory that the name is relative to, so that reports do not disclose the full path."""

    def __str__(self) -> str:
        if isinstance(self.source, int):
            return f"scene {self.source}"
        is_under_root = self.root in self.source.parents
        return self.source.relative_to(self.root).as_posix() if self.root and is_under_root else self.source.name

    def load_pixels(self) -> np.ndarray:
        return (
            generate_synthetic_image(self.source)[0]
            if isinstance(self.source, int)
            else load_input_pixels(self.source)[0]
        )

    def load_full_size_pixels(self) -> np.ndarray:
        return self.load_pixels() if isinstance(self.source, int) else load_opaque_pixels(self.source)


def create_synthetic_samples(count: int, first_seed: int = 0) -> list[Sample]:
    return [Sample(first_seed + index) for index in range(count)]


def load_sample_pixels(samples: Iterable[Sample]) -> Iterator[np.ndarray]:
    return map_ordered(Sample.load_pixels, samples)
