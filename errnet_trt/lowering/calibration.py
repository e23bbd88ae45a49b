"""Selection of calibration images, and the activation ranges computed from them."""

import hashlib
import io
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from ..datasets.pairs import find_images, get_category
from ..datasets.samples import Sample, create_synthetic_samples, load_sample_pixels
from ..errors import Refusal
from ..graph.ir import Graph
from ..system.cache import get_cache_dir, hash_source_code, read_cache, write_cache
from ..system.files import hash_values
from ..system.parallel import map_ordered
from ..system.progress import log, track_progress
from .qdq import CalibrationStatistics
from .ranges import TensorStatistics, collect_tensor_statistics, find_quantization_points, get_peak_magnitude
from .thresholds import compute_clipping_range

MIN_CALIBRATION_IMAGE_COUNT = 16
MAX_HELD_OUT_IMAGE_COUNT = 48


@dataclass(frozen=True)
class CalibrationSet:
    calibration: tuple[Sample, ...]
    held_out: tuple[Sample, ...]
    digest: str
    """A hash of the calibration images' pixels."""
    origin: str


def _get_rejection_reason(pixels: np.ndarray) -> str | None:
    gray = pixels @ np.full(3, 1 / 3, np.float32)
    if np.ptp(np.percentile(gray, (0.5, 99.5))) < 6:
        return "blank"
    if np.mean((gray < 8) | (gray > 247)) > 0.9 and (gray > 247).any() and np.ptp(pixels, axis=2).mean() < 1:
        return "a mask"
    if np.corrcoef(gray[::2, :-2].ravel(), gray[::2, 2:].ravel())[0, 1] < 0.05:
        return "noise"
    return None


def _shuffle_stratified(paths: Sequence[Path], seed: int) -> Iterator[Path]:
    """Shuffle `paths`, then yield them round-robin by category."""
    rng, groups = random.Random(seed), defaultdict(list)
    for path in rng.sample(paths, len(paths)):
        groups[get_category(path)].append(path)
    return (path for batch in zip_longest(*groups.values()) for path in batch if path)


def _inspect_image(path: Path) -> tuple[Path, str, str | None]:
    try:
        pixels = Sample(path).load_pixels()
    except Refusal as error:
        return path, "", f"unreadable ({error})"
    return path, hashlib.sha256(pixels.tobytes()).hexdigest(), _get_rejection_reason(pixels)


def select_calibration_images(directory: Path, count: int, seed: int) -> CalibrationSet:
    """Select up to `count` distinct, usable calibration images from `directory`, and a held-out set for validation."""
    max_held_out = min(MAX_HELD_OUT_IMAGE_COUNT, max(count // 3, MIN_CALIBRATION_IMAGE_COUNT // 4))
    usable: dict[str, Path] = {}
    rejections = []
    for path, digest, reason in map_ordered(_inspect_image, _shuffle_stratified(find_images(directory, "train"), seed)):
        if reason or digest in usable:
            rejections.append(f"{path} is {reason or f'a duplicate of {usable[digest].name}'}")
            continue
        usable[digest] = path
        if len(usable) == count + max_held_out:
            break
    if len(usable) < MIN_CALIBRATION_IMAGE_COUNT:
        detail = f" Rejected {len(rejections)}; for example, {rejections[0]}." if rejections else ""
        raise Refusal(
            f"{directory} has too few usable calibration images: got {len(usable)}, "
            f"expected at least {MIN_CALIBRATION_IMAGE_COUNT}.{detail}"
        )
    for reason in rejections:
        log.warning("Excluded from calibration: %s.", reason)
    held_out_digests = set(random.Random(seed).sample(list(usable), min(max_held_out, len(usable) // 4)))
    calibration_digests = [digest for digest in usable if digest not in held_out_digests]
    held_out = tuple(Sample(path) for digest, path in usable.items() if digest in held_out_digests)
    calibration = tuple(Sample(usable[digest]) for digest in calibration_digests)
    return CalibrationSet(calibration, held_out, hash_values(sorted(calibration_digests)), directory.resolve().name)


def select_synthetic_images() -> CalibrationSet:
    """Select synthetic images. These suit only random weights, which were not trained on real images."""
    return CalibrationSet(
        tuple(create_synthetic_samples(24, 30_000)),
        tuple(create_synthetic_samples(8, 31_000)),
        "scenes",
        "generated scenes",
    )


def _hash_graph(graph: Graph) -> str:
    digest = hashlib.sha256(repr(graph.nodes).encode())
    for value in graph.constants.values():
        digest.update(value.tobytes())
    return digest.hexdigest()


def _load_or_collect_statistics(graph: Graph, selection: CalibrationSet) -> dict[str, TensorStatistics]:
    tensors = find_quantization_points(graph)
    key = hash_values(hash_source_code("lowering"), _hash_graph(graph), selection.digest)
    if cache_data := read_cache(path := get_cache_dir() / "calibration" / key):
        log.info("Using cached activation ranges for these weights and images.")
        with np.load(io.BytesIO(cache_data)) as cached:
            return {name: TensorStatistics(cached[f"counts{i}"], cached[f"means{i}"]) for i, name in enumerate(tensors)}
    images = track_progress(load_sample_pixels(selection.calibration), "Calibrating", len(selection.calibration))
    statistics = collect_tensor_statistics(graph, images, tensors)
    arrays = {
        f"{field}{i}": values
        for i, stats in enumerate(statistics.values())
        for field, values in stats._asdict().items()
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    write_cache(path, buffer.getvalue())
    return statistics


def calibrate_graph(graph: Graph, selection: CalibrationSet, method: str) -> CalibrationStatistics:
    """Return the quantization range, channel means and peak magnitude of each tensor of the FP32 `graph`."""
    statistics = _load_or_collect_statistics(graph, selection)
    ranges = {name: compute_clipping_range(stats.counts, method) for name, stats in statistics.items()}
    means = {name: stats.means for name, stats in statistics.items()}
    return CalibrationStatistics(
        ranges, means, {name: get_peak_magnitude(stats.counts) for name, stats in statistics.items()}
    )
