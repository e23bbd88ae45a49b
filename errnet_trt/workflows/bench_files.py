"""Measure `predict` from photo file to mask file, and the share of each stage."""

import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, cycle, islice
from pathlib import Path

from ..backends.base import Runner
from ..errors import Refusal
from ..images.decoding import EncodedImage
from ..images.png import encode_png
from ..inference.options import PredictOptions
from ..inference.prediction import Prediction
from ..inference.stages import Request, call_catching_errors, create_request, get_batch_size, get_result, infer_batch
from ..results.jobs import find_sources, plan_jobs
from ..results.processes import run_locally
from ..results.provenance import Recipe, SourceFile, is_video
from ..results.worker import WorkerConfig
from ..system.cpu import get_core_count
from ..system.files import write_bytes
from ..system.parallel import map_ordered
from ..system.progress import log

MASK_OPTIONS = PredictOptions(kinds=("mask",))
_MIN_GPU_PHOTOS_PER_CORE = 256
"""With a GPU, `predict` uses worker processes only for long jobs, and their startup is included in the time."""


@dataclass(frozen=True)
class FileTiming:
    model: str
    device: str
    items: int
    """The number of photos whose masks were written."""
    items_per_second: float
    """With the stages overlapped, as in `predict`, and without the time to load the model."""
    stages_ms: dict[str, float]
    """Time per photo of each stage alone. `decoding` and `writing` are one thread's, divided by the core count."""
    shares: dict[str, float]
    """`stages_ms` divided by its sum."""
    bottleneck: str
    """The key of `stages_ms` that limits `items_per_second`."""
    failed: tuple[str, ...]


def find_photos(directory: Path) -> list[str]:
    if not directory.is_dir():
        raise Refusal(f"--files must be a directory of photos, but there is no directory at {directory}.")
    sources = find_sources([directory])[0]
    if not (photos := [source for source in sources if not is_video(source)]):
        raise Refusal(f"--files times photos, but {directory} contains only videos.")
    if video_count := len(sources) - len(photos):
        log.warning("--files times only photos. Videos ignored: %d.", video_count)
    return photos


def _sample_evenly(photos: Sequence[str], count: int) -> list[str]:
    count = min(count, len(photos))
    return [photos[index * len(photos) // count] for index in range(count)]


def _time_map[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> tuple[list[R], float]:
    """Return the results of `function`, and the elapsed milliseconds."""
    start_time = time.perf_counter()
    return list(map_ordered(function, items, worker_count)), 1e3 * (time.perf_counter() - start_time)


def _time_stages(runner: Runner, photos: Sequence[str], sample_size: int, output_directory: Path) -> dict[str, float]:
    """Return each stage's milliseconds per photo. Photos repeat up to `sample_size`, so that batches are full."""

    def decode_photo(path: str) -> Request:
        encoded = EncodedImage.from_path(path)
        SourceFile.from_encoded(encoded)  # `predict` hashes each file.
        return create_request(lambda: encoded, runner.info.input, MASK_OPTIONS)

    def write_mask(entry: tuple[int, Prediction]) -> None:
        index, prediction = entry
        with prediction.reserve_memory():
            write_bytes(output_directory / f"{index}.png", encode_png(replace(prediction).render_image("mask")))

    def find_error(path: str) -> Refusal | None:
        result = call_catching_errors(path, lambda: decode_photo(path))
        return result if isinstance(result, Refusal) else None

    core_count, batch_size = get_core_count(), get_batch_size(runner, None)
    sample = _sample_evenly(photos, sample_size)
    errors = list(map_ordered(find_error, sample))  # This pass is also the warm-up.
    if not (sample := [path for path, error in zip(sample, errors) if not error]):
        raise Refusal(f"None of the {len(errors)} photos sampled from --files can be decoded. {errors[0]}")
    requests, decoding_ms = _time_map(decode_photo, islice(cycle(sample), sample_size), 1)
    batches, infer_requests = list(batched(requests, batch_size)), partial(infer_batch, runner.run)
    _time_map(infer_requests, batches[: runner.concurrency], runner.concurrency)  # Warm-up.
    results, network_ms = _time_map(infer_requests, batches, runner.concurrency)
    predictions: list[Prediction] = [get_result(result) for result in chain.from_iterable(results)]
    _, writing_ms = _time_map(write_mask, enumerate(predictions), 1)
    totals_ms = {"decoding": decoding_ms / core_count, "network": network_ms, "writing": writing_ms / core_count}
    return {stage: total_ms / sample_size for stage, total_ms in totals_ms.items()}


def find_bottleneck(stages_ms: dict[str, float], has_gpu: bool) -> str:
    """A GPU runs in parallel with the CPU, so it is the bottleneck only if it is slower than both CPU stages in sum."""
    is_cpu_bound = has_gpu and stages_ms["network"] < stages_ms["decoding"] + stages_ms["writing"]
    return max(("decoding", "writing") if is_cpu_bound else stages_ms, key=stages_ms.__getitem__)


def time_files(runner: Runner, photos: Sequence[str], seconds: float) -> FileTiming:
    """Write masks to a temporary directory, for an even sample of `photos` that takes about `seconds`."""
    sample_size = max(4 * get_core_count(), 2 * runner.concurrency * get_batch_size(runner, None))
    min_count = _MIN_GPU_PHOTOS_PER_CORE * get_core_count() if runner.gpu else sample_size
    recipe = Recipe.create(Path(runner.name), MASK_OPTIONS)
    config = WorkerConfig(runner.name, runner.info, recipe, MASK_OPTIONS, resume=False, overwrite=False)
    with tempfile.TemporaryDirectory() as directory:
        stages_ms = _time_stages(runner, photos, sample_size, Path(directory))
        total_ms = sum(stages_ms.values())
        sample = _sample_evenly(photos, max(min_count, round(1e3 * seconds / total_ms)))
        sources = {path: f"mask-{index}" for index, path in enumerate(sample)}
        jobs, start_time = plan_jobs(sources, Path(directory), MASK_OPTIONS.kinds), time.perf_counter()
        failures = tuple(outcome.cause for outcome in run_locally(runner, config, jobs) if outcome.cause)
        elapsed_seconds, item_count = time.perf_counter() - start_time, len(jobs) - len(failures)
    return FileTiming(
        model=runner.name,
        device=runner.device,
        items=item_count,
        items_per_second=item_count / elapsed_seconds,
        stages_ms=stages_ms,
        shares={stage: stage_ms / total_ms for stage, stage_ms in stages_ms.items()},
        bottleneck=find_bottleneck(stages_ms, bool(runner.gpu)),
        failed=failures,
    )
