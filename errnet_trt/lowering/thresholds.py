"""Clipping thresholds for quantization, computed from a tensor's histogram."""

from collections.abc import Callable

import numpy as np
from scipy.special import rel_entr

from .ranges import BIN_CENTERS, get_peak_magnitude

QUANT_MAX = 127
_PERCENTILE = 99.999


def _list_candidate_thresholds(magnitudes: np.ndarray) -> np.ndarray:
    return magnitudes[-1] * np.geomspace(1 / 16, 1, 97)


def _find_percentile_threshold(magnitudes: np.ndarray, counts: np.ndarray) -> float:
    return magnitudes[np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)]


def _find_mse_threshold(magnitudes: np.ndarray, counts: np.ndarray) -> float:
    """Minimize the squared error: rounding error below the threshold, and clipping error above it."""
    thresholds = _list_candidate_thresholds(magnitudes)[:, None]
    rounding_errors = np.minimum((thresholds / QUANT_MAX) ** 2 / 12, magnitudes**2)
    errors = np.where(magnitudes > thresholds, (magnitudes - thresholds) ** 2, rounding_errors)
    return thresholds[np.argmin(errors @ counts), 0]


def _find_entropy_threshold(magnitudes: np.ndarray, counts: np.ndarray) -> float:
    """Minimize the Kullback-Leibler divergence between the clipped histogram and its quantization to 127 levels."""
    bin_count = 2048
    cumulative = np.interp(np.linspace(0, magnitudes[-1], bin_count + 1), magnitudes, np.cumsum(counts), left=0)
    fine_counts = np.diff(cumulative)

    def compute_divergence(cutoff: int) -> float:
        clipped = np.append(fine_counts[: cutoff - 1], fine_counts[cutoff - 1 :].sum())
        levels = np.arange(cutoff) * QUANT_MAX // cutoff
        quantized = (np.bincount(levels, fine_counts[:cutoff]) / np.bincount(levels))[levels] + 1e-9
        return rel_entr(clipped / clipped.sum(), quantized / quantized.sum()).sum()

    return magnitudes[-1] * min(range(128, bin_count + 1, 16), key=compute_divergence) / bin_count


THRESHOLD_METHODS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "max": lambda magnitudes, _: magnitudes[-1],
    "percentile": _find_percentile_threshold,
    "entropy": _find_entropy_threshold,
    "mse": _find_mse_threshold,
}


def compute_clipping_range(counts: np.ndarray, method: str) -> tuple[float, float]:
    """Return the (low, high) range for the histogram `counts`. Zeros are ignored, since any scale represents them."""
    if not get_peak_magnitude(counts):
        return 0.0, 1.0
    positive, negative = np.split(counts, 2)
    magnitude_counts = positive + negative
    nonzero_bins = np.flatnonzero(magnitude_counts[1:]) + 1
    magnitudes = BIN_CENTERS[nonzero_bins].astype(np.float64)
    threshold = float(THRESHOLD_METHODS[method](magnitudes, magnitude_counts[nonzero_bins].astype(np.float64)))
    return 0.0 - min(threshold, get_peak_magnitude(negative)), min(threshold, get_peak_magnitude(positive))
