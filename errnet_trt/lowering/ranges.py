"""Histograms of a graph's activations, collected in one pass and in constant memory.

A value's bin is the upper 16 of its FP32 bits: sign, exponent and seven mantissa bits. Every bin is thus under 1% wide
at any magnitude, and the range need not be known in advance.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from ..backends.onnxruntime.session import create_onnx_session, create_session_options
from ..contract import INPUT
from ..errors import Refusal
from ..graph.ir import Graph, serialize_graph
from ..images.preprocessing import to_model_input
from ..system.cpu import get_core_count
from ..system.parallel import map_ordered

_MAX_WORKERS = 4
"""Each image in flight uses about 300 MB."""
_MAX_UNSAMPLED_SIZE, _ROW_STRIDE = 100_000, 5
BIN_COUNT = 1 << 16
BIN_CENTERS = ((np.arange(BIN_COUNT, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
"""The value at the center of each bin."""


class TensorStatistics(NamedTuple):
    counts: np.ndarray
    means: np.ndarray
    """Per-channel means."""


def compute_histogram(values: np.ndarray) -> np.ndarray:
    half_words = np.ascontiguousarray(values, np.float32).reshape(1, -1, 1).view(np.uint16)
    return cv2.calcHist([half_words], [1], None, [BIN_COUNT], [0, BIN_COUNT]).ravel()


def get_peak_magnitude(counts: np.ndarray) -> float:
    """Return the largest magnitude in the histogram `counts`."""
    max_magnitude = float(np.abs(BIN_CENTERS[np.flatnonzero(counts)]).max(initial=0))
    return 0.0 if max_magnitude < 1e-30 else max_magnitude


def list_activations(graph: Graph) -> list[str]:
    return [name for name in (*graph.inputs, *graph.producers) if graph.specs[name].dtype.kind == "f"]


def find_quantization_points(graph: Graph) -> list[str]:
    """Return the tensors that either INT8 form may quantize. A Conv or Add fused with a ReLU is quantized after it."""
    fused = {
        node.name for node in graph.nodes if node.op in ("Conv", "Add") and graph.get_sole_consumer(node.name, "Relu")
    }
    return [name for name in list_activations(graph) if name not in fused]


def _summarize_activations[T](
    graph: Graph, images: Iterable[np.ndarray], tensors: Sequence[str], summarize: Callable[[np.ndarray, int], T]
) -> Iterator[list[T]]:
    """Run the FP32 `graph` on uint8 `images` in CPU threads. Call `summarize(values, image_index)` on all `tensors`."""
    worker_count = min(get_core_count(), _MAX_WORKERS)
    model = serialize_graph(replace(graph, outputs=tuple(tensors)), infer_output_types=False)
    session = create_onnx_session(model, create_session_options(get_core_count() - worker_count + 1))

    def run_image(entry: tuple[int, np.ndarray]) -> list[T]:
        # Older ONNX Runtime versions return an input as a view, so it must be contiguous and outlive the outputs.
        image = np.ascontiguousarray(to_model_input(entry[1][None], graph.info.input))
        return [summarize(values, entry[0]) for values in session.run(None, {INPUT: image})]

    return map_ordered(run_image, enumerate(images), worker_count)


def _compute_extremes(values: np.ndarray, _: int = 0) -> np.ndarray:
    return np.array([values.min(), values.max()])


def _check_finite(name: str, extremes: np.ndarray) -> None:
    if not np.isfinite(extremes).all():
        raise Refusal(f"Expected finite values in {name}, got NaN or infinity even in FP32. Check the checkpoint.")


def measure_peak_magnitudes(graph: Graph, images: Iterable[np.ndarray]) -> dict[str, float]:
    """Return the largest magnitude of each activation of `graph` over `images`."""
    maxima = dict.fromkeys(list_activations(graph), 0.0)
    for summary in _summarize_activations(graph, images, list(maxima), _compute_extremes):
        for name, extremes in zip(maxima, summary):
            _check_finite(name, extremes)
            maxima[name] = max(maxima[name], float(np.abs(extremes).max()))
    return maxima


class _ActivationStatistics(NamedTuple):
    """The statistics of one tensor for one image."""

    bins: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    extremes: np.ndarray


def _sample_activation(values: np.ndarray, image_index: int) -> _ActivationStatistics:
    """Return the histogram, channel means, minimum and maximum of `values`. The minimum and maximum are exact.

    Above 100,000 elements, the histogram and means sample every fifth row, from row `image_index % 5`.
    """
    is_large = values.ndim == 4 and values.size > _MAX_UNSAMPLED_SIZE and values.shape[2] > _ROW_STRIDE
    stride = _ROW_STRIDE if is_large else 1
    rows = np.ascontiguousarray(values[:, :, image_index % stride :: stride]) if stride > 1 else values
    counts, extremes = compute_histogram(rows), _compute_extremes(values)
    bins = np.flatnonzero(counts > 0)
    means = rows.mean((0, *range(2, rows.ndim)), np.float32)
    return _ActivationStatistics(bins, stride * counts[bins], means, extremes)


def collect_tensor_statistics(
    graph: Graph, images: Iterable[np.ndarray], tensors: Sequence[str]
) -> dict[str, TensorStatistics]:
    totals = {
        name: TensorStatistics(np.zeros(BIN_COUNT, np.int64), np.zeros(graph.get_shape(name)[1])) for name in tensors
    }
    for image_count, samples in enumerate(_summarize_activations(graph, images, tensors, _sample_activation), 1):
        for (name, (counts, means)), sample in zip(totals.items(), samples):
            _check_finite(name, sample.extremes)
            counts[sample.bins] += sample.counts.astype(np.int64)
            extreme_bins = sample.extremes.view(np.uint32) >> 16
            counts[extreme_bins] = np.maximum(counts[extreme_bins], 1)
            means += (sample.means - means) / image_count
    return totals
