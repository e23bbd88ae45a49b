"""Times each fusion candidate's tilings on the GPU, caches the fastest correct one, and selects the fusions."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from ...errors import Refusal
from ...system.cache import get_cache_dir, read_cache, write_cache
from ...system.cuda import CudaResources, Gpu, call_driver
from ...system.files import encode_json, hash_values
from ...system.progress import log, track_progress
from .binaries import CompiledKernel, CompileFailure, get_compiler_fingerprint, try_compile_kernels
from .candidates import list_candidates
from .engine import Binary, Call
from .fusions import FusionCandidate, list_fusions, select_cheapest_cover
from .launcher import Launcher
from .launches import Launch, Tiling
from .program import Buffer, Step
from .schedule import align_size
from .verify import create_reference_launches, is_within_tolerance, run_on_noise

type LaunchesByTiling = Mapping[Tiling, Sequence[Launch]]
_REPEAT_COUNT, _TIMING_COUNT = 8, 5
_FLUSH_BYTES = 128 << 20
_MAX_BUFFER_ELEMENTS = 2**31 - 2**20
"""Kernels use 32-bit offsets, and compute some slightly past the end of a buffer."""
_FILL_PATTERN = 0x2C15AA9B
"""Decodes to small, distinct values as FP32, FP16 or INT8."""


def _time_launches(gpu: Gpu, launcher: Launcher, group: Sequence[Launch], batch: int, flush_address: int) -> float:
    """Return milliseconds per run of `group`. Each repeat has its own weights, uncached as in real inference."""
    resources = CudaResources(gpu)
    try:
        offsets: dict[tuple[Buffer, int], int] = {}
        calls, size = [], 0
        for repeat in range(_REPEAT_COUNT):
            for launch in group:
                keys = [(buffer, repeat if buffer.data is not None else 0) for buffer in launch.buffers]
                for key in (key for key in keys if key not in offsets):
                    offsets[key], size = size, size + align_size(key[0].count_bytes(batch))
                pointers = tuple(("scratch", offsets[key]) for key in keys)
                dependent = launch.kernel.constants["PDL"]
                calls.append(Call(launch.step.name, launch.kernel.key, pointers, launch.grid, dependent=dependent))
        scratch, stream, (start, end) = (
            resources.allocate_memory(size),
            resources.create_stream(),
            (resources.create_event(timed=True) for _ in range(2)),
        )
        call_driver("cuMemsetD32Async", scratch, _FILL_PATTERN, size // 4, stream)
        for (buffer, _), offset in offsets.items():
            if buffer.dtype.name == "int32":  # Indices must be in range.
                call_driver("cuMemsetD32Async", scratch + offset, 0, buffer.elements, stream)
        graph = resources.capture_graph(
            stream, launcher.create_enqueuer(calls, {"scratch": scratch}, batch, resources, stream)
        )
        times = []
        for _ in range(_TIMING_COUNT):
            call_driver("cuMemsetD32Async", flush_address, 0, _FLUSH_BYTES // 4, stream)
            call_driver("cuEventRecord", start, stream)
            call_driver("cuGraphLaunch", graph, stream)
            call_driver("cuEventRecord", end, stream)
            call_driver("cuStreamSynchronize", stream)
            times.append(call_driver("cuEventElapsedTime", start, end) / _REPEAT_COUNT)
        return median(times)
    finally:
        resources.close()


def filter_usable_tilings(
    candidates: LaunchesByTiling, compiled: Mapping[str, CompiledKernel | CompileFailure], gpu: Gpu, is_required: bool
) -> list[Tiling]:
    """Return the tilings that compiled and fit `gpu`, without those that spill, unless `is_required` and all do."""
    spills = {}
    for tiling, group in candidates.items():
        results = [compiled[launch.kernel.key] for launch in group]
        valid = [r for r in results if isinstance(r, CompiledKernel) and r.binary.shared_memory <= gpu.shared_memory]
        if len(valid) == len(results):
            spills[tiling] = any(r.spill_bytes for r in valid)
    return [tiling for tiling in spills if not spills[tiling]] or (list(spills) if is_required else [])


def _compile_candidates(
    candidates: Mapping[FusionCandidate, LaunchesByTiling], gpu: Gpu
) -> dict[str, CompiledKernel | CompileFailure]:
    """Compile every candidate in `candidates`, and the reference kernels that check them."""
    groups = [
        group
        for fusion in candidates
        for group in (*candidates[fusion].values(), create_reference_launches(fusion, gpu))
    ]
    launch_by_key = {launch.kernel.key: launch for group in groups for launch in group}
    compiled = try_compile_kernels(launch.kernel for launch in launch_by_key.values())
    if failures := {key: result.reason for key, result in compiled.items() if isinstance(result, CompileFailure)}:
        key = min(failures)
        message = "Skipping %d of %d candidate kernels, which Triton could not compile. One is for %s: %s"
        log.warning(message, len(failures), len(launch_by_key), launch_by_key[key].step.name, failures[key])
    return compiled


def precompile_candidates(steps: Sequence[Step], batches: Sequence[int], gpu: Gpu) -> int:
    """Cache every kernel that `tune_steps` compiles for `batches`, without using `gpu`. Return the count."""
    candidates = {
        fusion: {tiling: group for batch in batches for tiling, group in list_candidates(fusion, batch, gpu).items()}
        for fusion in list_fusions(steps)
    }
    return len(_compile_candidates(candidates, gpu))


@contextmanager
def _name_layer_on_fault(fusion: FusionCandidate, tiling: Tiling | str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"The kernel for {fusion.step.name} failed with {tiling}. {refusal}") from None


def _select_correct_tiling(
    fusion: FusionCandidate,
    ranking: Mapping[Tiling, Sequence[Launch]],
    binaries: Mapping[str, Binary],
    batch: int,
    gpu: Gpu,
) -> Tiling | None:
    """Return the first tiling in `ranking` whose outputs match those of the reference kernels."""
    reference, outputs = create_reference_launches(fusion, gpu), list(dict.fromkeys(fusion.step.writes))
    if not ranking or any(launch.kernel.key not in binaries for launch in reference):
        return None
    with _name_layer_on_fault(fusion, "the reference tiling"):
        expected = run_on_noise(reference, outputs, binaries, batch, gpu)
    for tiling, group in ranking.items():
        with _name_layer_on_fault(fusion, tiling):
            if all(map(is_within_tolerance, run_on_noise(group, outputs, binaries, batch, gpu), expected)):
                return tiling
        log.warning("Skipping %s for %s: its output differs from the reference tiling's.", tiling, fusion.step.name)
    return None


def _select_fastest_tiling(
    fusion: FusionCandidate,
    candidates: LaunchesByTiling,
    compiled: Mapping[str, CompiledKernel | CompileFailure],
    batch: int,
    gpu: Gpu,
    flush_address: int,
) -> tuple[Tiling, float] | None:
    """Return the fastest tiling in `candidates` that is correct, and its time in milliseconds."""
    binaries, times = {key: result.binary for key, result in compiled.items() if isinstance(result, CompiledKernel)}, {}
    for tiling in filter_usable_tilings(candidates, compiled, gpu, fusion.is_unfused):
        with _name_layer_on_fault(fusion, tiling):
            launcher = Launcher(gpu, {launch.kernel.key: binaries[launch.kernel.key] for launch in candidates[tiling]})
            times[tiling] = _time_launches(gpu, launcher, candidates[tiling], batch, flush_address)
            launcher.close()
    ranking = {tiling: candidates[tiling] for tiling in sorted(times, key=times.__getitem__)}
    selected = _select_correct_tiling(fusion, ranking, binaries, batch, gpu)
    return (selected, times[selected]) if selected else None


def _read_tuning_cache(path: Path) -> dict[str, Any]:
    return json.loads(read_cache(path) or "{}")


def _check_batch_size(steps: Sequence[Step], batch: int) -> None:
    elements = max(buffer.elements for step in steps for buffer in (*step.reads, *step.writes) if buffer.data is None)
    if elements * batch > _MAX_BUFFER_ELEMENTS:
        limit = _MAX_BUFFER_ELEMENTS // elements
        raise Refusal(f"batch must be at most {limit} for this graph on the fused backend, got {batch}. Lower --batch.")


def tune_steps(steps: Sequence[Step], batch: int, gpu: Gpu, wide_search: bool = False) -> dict[Launch, float]:
    """Return the launches for batch sizes up to `batch`, each with its approximate time in milliseconds."""
    _check_batch_size(steps, batch)
    path = (
        get_cache_dir() / "verified-tilings" / f"{hash_values(get_compiler_fingerprint(), gpu.name, gpu.driver)}.json"
    )
    candidates = {fusion: list_candidates(fusion, batch, gpu, wide_search) for fusion in list_fusions(steps)}
    keys = {
        fusion: hash_values(
            batch, fusion.is_unfused, [[launch.kernel.key for launch in group] for group in groups.values()]
        )
        for fusion, groups in candidates.items()
    }
    cache = _read_tuning_cache(path)
    if untuned := {key: fusion for fusion, key in keys.items() if key not in cache}:
        compiled = _compile_candidates({fusion: candidates[fusion] for fusion in untuned.values()}, gpu)
        with gpu.use_context():
            resources = CudaResources(gpu)
            flush_address = resources.allocate_memory(_FLUSH_BYTES)
            for key, fusion in track_progress(untuned.items(), f"Tuning for batch {batch}", unit="layer"):
                cache[key] = _select_fastest_tiling(fusion, candidates[fusion], compiled, batch, gpu, flush_address)
                if fusion.is_unfused and not cache[key]:
                    cause = f"No tiling of {fusion.step.name} compiles, fits {gpu.name} and matches the reference"
                    raise Refusal(f"{cause} tiling. Use --backend tensorrt.")
            resources.close()
        write_cache(path, encode_json(_read_tuning_cache(path) | cache))
    times = {fusion: cache[key][1] for fusion, key in keys.items() if cache[key]}
    selected = {
        fusion: candidates[fusion][Tiling(*cache[keys[fusion]][0])] for fusion in select_cheapest_cover(steps, times)
    }
    return {launch: times[fusion] / len(group) for fusion, group in selected.items() for launch in group}
