"""Measure latency, throughput, load time and memory usage."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ..backends.base import NonFiniteOutput
from ..contract import MASK
from ..errors import Refusal
from ..inference.models import SkippedItem, open_models
from ..measure.environment import describe_environment
from ..measure.timing import Latency, make_timing_input, time_interleaved_calls
from ..runners import Runner, open_runner
from ..system.cuda import Gpu, select_gpu
from ..system.progress import log
from .bench_files import MASK_OPTIONS, FileTiming, find_photos, time_files


@dataclass(frozen=True)
class Timing:
    model: str
    runtime: str
    device: str
    precision: str
    trained: bool
    batch: int
    fps: float
    """`batch` divided by the median of `latency_ms`. Both are measured from host memory to host memory."""
    latency_ms: Latency
    compute_fps: float
    """Measured with the input and outputs in device memory, as is `compute_ms`."""
    compute_ms: Latency
    runs: int
    quantiles_ms: tuple[float, ...]
    """Percentiles 0 to 100 of the host-to-host latency."""
    load_s: float
    host_memory_mb: float
    """This process's resident memory while the model runs."""
    gpu_memory_mb: float | None
    """The increase in used GPU memory since before the model was loaded."""
    layers_ms: dict[str, float] | None = None


@dataclass(frozen=True)
class BenchResult:
    results: tuple[Timing, ...]
    skipped: tuple[SkippedItem, ...]
    notes: tuple[str, ...]
    seconds: float
    environment: dict[str, Any]
    files: tuple[FileTiming, ...] = ()


@dataclass(frozen=True)
class LoadedModel:
    """An open runner, with the time and GPU memory used to load it."""

    runner: Runner
    seconds: float
    gpu_bytes: int


def _get_used_bytes(gpu: Gpu | None) -> int:
    return gpu.get_used_memory_bytes() if gpu else 0


def load_model(path: Path, device: str) -> LoadedModel:
    gpu = select_gpu(device)
    baseline_bytes, start_time = _get_used_bytes(gpu), time.perf_counter()
    runner = open_runner(path, device)
    with suppress(NonFiniteOutput):  # `parity` reports non-finite outputs.
        runner.run(np.zeros(runner.info.get_input_shape(1), runner.info.input_dtype))  # Engines compile on first use.
    return LoadedModel(runner, time.perf_counter() - start_time, _get_used_bytes(gpu) - baseline_bytes)


def _time_batch(runner: Runner, batch: int, seconds: float, load_s: float, base_bytes: int, profile: bool) -> Timing:
    inputs = make_timing_input(runner, batch)
    times = time_interleaved_calls({"host": lambda: runner.run(inputs), "compute": runner.stage_batch(inputs)}, seconds)
    host, compute = Latency.from_milliseconds(times["host"]), Latency.from_milliseconds(times["compute"])
    return Timing(
        model=runner.name,
        runtime=runner.runtime,
        device=runner.device,
        precision=runner.info.precision,
        trained=runner.info.trained,
        batch=batch,
        fps=1e3 * batch / host.p50,
        latency_ms=host,
        compute_fps=1e3 * batch / compute.p50,
        compute_ms=compute,
        runs=len(times["host"]),
        quantiles_ms=tuple(np.percentile(times["host"], range(101)).round(4).tolist()),
        load_s=load_s,
        host_memory_mb=psutil.Process().memory_info().rss / 1e6,
        gpu_memory_mb=(runner.gpu.get_used_memory_bytes() - base_bytes) / 1e6 if runner.gpu else None,
        layers_ms=runner.profile_layers(inputs) if profile else None,
    )


def _note_slow_int8(results: Sequence[Timing]) -> Iterable[str]:
    for int8 in (result for result in results if result.precision == "int8"):
        for fp16 in (result for result in results if result.precision == "fp16"):
            matches = (fp16.runtime, fp16.device, fp16.batch) == (int8.runtime, int8.device, int8.batch)
            if matches and int8.model.replace(".int8.", ".fp16.") == fp16.model and int8.compute_fps < fp16.compute_fps:
                yield f"At batch {int8.batch}, INT8 is slower than FP16 on this machine: use {fp16.model}."


def time_models(
    models: Iterable[LoadedModel],
    batches: Sequence[int],
    seconds: float,
    device: str,
    skipped: list[SkippedItem],
    profile: bool = False,
) -> BenchResult:
    """Time each of `models` at each of `batches`. Append batch sizes above a model's maximum to `skipped`."""
    results = []
    for model in models:
        runner = model.runner
        base_bytes = _get_used_bytes(runner.gpu) - model.gpu_bytes
        for batch in batches:
            if batch > runner.max_batch:
                reason = f"Batch {batch} exceeds the maximum, {runner.max_batch}: see build --batch."
                skipped.append(SkippedItem(runner.name, reason))
                continue
            log.info("Timing %s at batch %d on %s", runner.name, batch, runner.gpu or "the CPU")
            results.append(_time_batch(runner, batch, seconds, model.seconds, base_bytes, profile))
    notes = [] if select_gpu(device) else ["No GPU is in use: these CPU timings do not predict TensorRT's speed."]
    return BenchResult(
        tuple(results), tuple(skipped), (*notes, *_note_slow_int8(results)), seconds, describe_environment()
    )


def _add_file_timings(result: BenchResult, photos: Sequence[str], device: str) -> BenchResult:
    timings, skipped = [], list(result.skipped)
    for model in dict.fromkeys(timing.model for timing in result.results):
        with open_runner(model, device, MASK_OPTIONS.outputs, for_throughput=True) as runner:  # As `predict` opens it.
            if MASK not in runner.info.outputs:
                skipped.append(SkippedItem(model, f"--files requires the output {MASK}."))
                continue
            log.info("Timing %s from file to mask", model)
            timings.append(time_files(runner, photos, result.seconds))
    return replace(result, files=tuple(timings), skipped=tuple(skipped))


def bench(
    models: Iterable[str | os.PathLike[str]] = (),
    *,
    batches: Sequence[int] = (1,),
    seconds: float = 2.0,
    profile: bool = False,
    files: str | os.PathLike[str] | None = None,
    device: str = "auto",
) -> BenchResult:
    """Time `models` (default: all in export/ and engines/). Each measurement lasts `seconds`, after a warm-up.

    If `files` is a directory of photos, also time `predict` on them, from file to mask.
    """
    photos = [] if files is None else find_photos(Path(files))
    skipped: list[SkippedItem] = []

    def load_sequentially() -> Iterator[LoadedModel]:
        for model in open_models(models, device, skipped, load_model):
            with model.runner:
                yield model

    result = time_models(load_sequentially(), batches, seconds, device, skipped, profile)
    if not result.results:
        raise Refusal(f"No model was timed. {skipped[-1].model}: {skipped[-1].reason}")
    return _add_file_timings(result, photos, device) if photos else result
