"""Builds a TensorRT plan from a strongly typed ONNX graph, with `tensorrt` 10.3+ or `tensorrt_rtx`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...artifacts.engine import BuildDetails, BuiltEngine
from ...artifacts.info import ModelInfo
from ...contract import INPUT
from ...errors import Refusal, Unavailable
from ...system.cache import get_cache_dir, read_cache, write_cache
from ...system.cuda import Gpu
from ...system.files import hash_values
from ...system.progress import create_progress_bar, log
from .library import Library, get_full_library_remedy, get_library

if TYPE_CHECKING:
    from ...graph.ir import Graph


class BuildFailed(Refusal):
    """The graph was parsed, but the builder returned no engine."""


def _create_progress_monitor(trt: Library, progress: Any, cancel_event: threading.Event) -> Any:
    class Monitor(trt.api.IProgressMonitor):  # type: ignore[name-defined]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            progress.set_postfix_str(phase[:40], refresh=False)

        def step_complete(self, phase: str, step: int) -> bool:
            progress.update()
            return not cancel_event.is_set()

        def phase_finish(self, phase: str) -> None:
            pass

    return Monitor()


def _create_builder_config(
    trt: Library, builder: Any, info: ModelInfo, batch: int, gpu: Gpu | None, settings: BuildDetails
) -> Any:
    config = trt.check_result(builder.create_builder_config(), "configure a build")
    config.profiling_verbosity = trt.api.ProfilingVerbosity.DETAILED
    if info.precision == "fp32" or not trt.is_rtx:
        config.clear_flag(trt.api.BuilderFlag.TF32)  # TF32 has FP16's mantissa, which is too short for FP32 layers.
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.aux_streams is not None:
        config.max_aux_streams = settings.aux_streams
    if trt.is_rtx:
        config.set_flag(trt.api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Required for CUDA graph capture.
        targets = [name for name in trt.api.ComputeCapability.__members__ if name.startswith("SM")]
        targets = [name for name in targets if settings.turing or name != "SM75"]
        config.num_compute_capabilities = 1 if gpu else len(targets)
        for index, name in enumerate(["CURRENT"] if gpu else targets):
            target = getattr(trt.api.ComputeCapability, name)
            trt.check_result(config.set_compute_capability(target, index), f"target {gpu or name}")
    # Profile 0 covers every batch size, so other programs need not select one. Profile 1 is tuned for batch size 1.
    for max_batch in (batch, 1) if batch > 1 and settings.batch_one_profile else (batch,):
        profile = builder.create_optimization_profile()
        profile.set_shape(
            INPUT, info.get_input_shape(1), info.get_input_shape(max_batch), info.get_input_shape(max_batch)
        )
        trt.check_result(config.add_optimization_profile(profile) >= 0, f"accept batches up to {max_batch}")
    return config


def _build_serialized_network(
    trt: Library, graph: bytes, info: ModelInfo, batch: int, gpu: Gpu | None, settings: BuildDetails, monitor: Any
) -> bytes:
    with gpu.use_context() if gpu else nullcontext():
        builder = trt.create_object("Builder")
        flag = getattr(trt.api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)  # Deprecated where it is implied.
        network = trt.check_result(builder.create_network(0 if flag is None else 1 << int(flag)), "create a network")
        parser = trt.api.OnnxParser(network, trt.logger)
        if not parser.parse(graph):
            reason = parser.get_error(0) if parser.num_errors else trt.pop_first_error()
            raise Refusal(f"{trt} could not parse the graph: {reason}")
        config = _create_builder_config(trt, builder, info, batch, gpu, settings)
        config.progress_monitor = monitor

        # `tensorrt_rtx` does not time kernels during the build. It uses a runtime cache instead: see the runner.
        cache_path: Path | None = None
        if gpu and not trt.is_rtx:
            cache_path = get_cache_dir() / "timing" / hash_values(str(trt), gpu.name, gpu.driver)
            cache = config.create_timing_cache(read_cache(cache_path) or b"")
            is_loaded = cache is not None and config.set_timing_cache(cache, False)
            trt.check_result(is_loaded, "load its timing cache", f"Delete {cache_path}")
        plan = builder.build_serialized_network(network, config)
        if plan is None and info.precision == "int8" and trt.is_rtx and trt.release < (1, 7):
            raise Unavailable(f"{trt} cannot build INT8 convolutions; 1.7 can. {get_full_library_remedy()}")
        if plan is None:
            raise BuildFailed(f"{trt} could not build the engine: {trt.pop_first_error()}")
        if cache_path:
            write_cache(cache_path, memoryview(config.get_timing_cache().serialize()))
        return bytes(plan)


def build_plan(
    graph: bytes, info: ModelInfo, batch: int, gpu: Gpu | None, settings: BuildDetails | None = None
) -> BuiltEngine:
    """Build a plan. If `gpu` is None, `tensorrt_rtx` targets all its GPUs, including Turing if `settings.turing`."""
    trt, settings = get_library(), settings or BuildDetails()
    trt.errors.clear()
    cancel_event = threading.Event()
    # Build on a worker thread, because a thread that is inside TensorRT cannot handle Ctrl-C.
    with create_progress_bar(f"Building with {trt}", unit="step") as progress, ThreadPoolExecutor(1) as pool:
        try:
            monitor = _create_progress_monitor(trt, progress, cancel_event)
            data = pool.submit(_build_serialized_network, trt, graph, info, batch, gpu, settings, monitor).result()
        finally:
            cancel_event.set()
    return BuiltEngine(
        data, trt.name, trt.version, gpu.name if gpu else None, gpu.capability if gpu else None, settings
    )


def build_with_retries(graph: "Graph", batch: int, gpu: Gpu | None, settings: BuildDetails) -> BuiltEngine:
    """Build a plan from `graph`. If TensorRT fails, retry without Turing targets, and then with FP32 scales."""
    from ...graph.ir import serialize_graph
    from ...graph.precision import convert_fp16_to_fp32

    if not gpu:
        try:
            return build_plan(serialize_graph(graph), graph.info, batch, gpu, replace(settings, turing=True))
        except BuildFailed:  # Any cause other than Turing recurs in the retry, which reports it.
            log.warning("Building again without Turing cards, which lack some FP32 operators.")
    try:
        return build_plan(serialize_graph(graph), graph.info, batch, gpu, settings)
    except BuildFailed as error:
        if graph.info.precision != "int8":
            raise
        # As on Orin: github.com/NVIDIA/TensorRT/issues/4832
        log.warning("%s\nBuilding again with FP32 scales, and FP32 between the INT8 layers.", error)
    return build_plan(serialize_graph(convert_fp16_to_fp32(graph)), graph.info, batch, gpu, settings)
