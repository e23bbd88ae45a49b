"""Wall-clock timing of synchronous calls."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..datasets.samples import create_synthetic_samples, load_sample_pixels
from ..images.preprocessing import to_model_input
from ..runners import Runner

_ROUND_COUNT = 5


@dataclass(frozen=True)
class Latency:
    p50: float
    p90: float
    p99: float

    @classmethod
    def from_milliseconds(cls, milliseconds: Sequence[float]) -> "Latency":
        return cls(*np.percentile(milliseconds, (50, 90, 99)).tolist())


def make_timing_input(runner: Runner, batch_size: int) -> np.ndarray:
    """Return synthetic images rather than zeros, on which a GPU draws less power and clocks higher."""
    images = to_model_input(
        np.stack(list(load_sample_pixels(create_synthetic_samples(min(batch_size, 4))))), runner.info.input
    )
    return images[np.arange(batch_size) % len(images)]


def _time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while not durations or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        durations.append((time.perf_counter() - start) * 1e3)
    return durations


def time_interleaved_calls[K: Hashable](
    calls: Mapping[K, Callable[[], object]], seconds: float
) -> dict[K, list[float]]:
    """Return run durations in milliseconds. After a warm-up, `calls` alternate so clock drift affects all equally."""
    for call in calls.values():
        call()
        _time_calls(call, seconds / _ROUND_COUNT)
    durations: dict[K, list[float]] = {key: [] for key in calls}
    for _ in range(_ROUND_COUNT):
        for key, call in calls.items():
            durations[key] += _time_calls(call, seconds / _ROUND_COUNT)
    return durations
