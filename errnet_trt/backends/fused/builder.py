"""Builds a `.fused` engine from an FP16 or INT8 ONNX graph."""

from collections.abc import Mapping
from importlib.metadata import version

from ...artifacts.engine import BuildDetails, BuiltEngine
from ...errors import Unavailable
from ...graph.ir import Graph
from ...system.cuda import Gpu
from ...system.install import get_install_command, require_modules
from .binaries import compile_kernels, get_toolkit_major
from .engine import ARENA, WEIGHTS, Call, Engine, is_safe_triton_release
from .launches import HOPPER, Launch
from .match import convert_graph_to_steps
from .prepare import rewrite_for_nhwc
from .program import Buffer
from .schedule import align_size, assign_memory, assign_streams
from .tune import tune_steps


def check_requirements(gpu: Gpu) -> None:
    require_modules("The fused backend", "triton")
    if gpu.capability < 80:
        raise Unavailable(f"The fused backend needs compute capability 8.0, got {gpu.capability / 10} on {gpu.name}.")
    if not is_safe_triton_release(version("triton"), gpu.capability):
        raise Unavailable(
            f"Triton {version('triton')} can miscompile these kernels for {gpu.name}; expected Triton 3.9 or later. "
            f"Run: {get_install_command('fused')}"
        )
    # A cubin needs a driver of its assembler's major version. Dependent launch in a CUDA graph needs 12.3.
    min_driver = max((get_toolkit_major(gpu.capability), 0), (12, 3) if gpu.capability >= HOPPER else (12, 0))
    if gpu.driver < min_driver:
        raise Unavailable(
            f"On {gpu.name}, the fused backend with Triton {version('triton')} needs a driver for CUDA "
            f"{min_driver[0]}.{min_driver[1]} or later, got {gpu.driver[0]}.{gpu.driver[1]}. "
            "Update the driver, or use --backend tensorrt."
        )


def assemble_engine(timings: Mapping[int, Mapping[Launch, float]]) -> Engine:
    """Link the tuned launches of each batch size. All schedules use one copy of the weights and one arena."""
    weights, arena_size, schedules = bytearray(), 0, {}
    locations: dict[Buffer, tuple[str, int]] = {}
    for buffer in dict.fromkeys(buffer for times in timings.values() for launch in times for buffer in launch.buffers):
        if buffer.io_name:
            locations[buffer] = buffer.io_name, 0
        elif buffer.data is not None:
            locations[buffer] = WEIGHTS, len(weights)
            weights += buffer.data.tobytes().ljust(align_size(buffer.data.nbytes), b"\0")
    for batch, times in timings.items():
        schedule = assign_streams(times)
        offsets, size = assign_memory(schedule, batch)
        locations |= {buffer: (ARENA, offset) for buffer, offset in offsets.items()}
        calls: list[Call] = []
        for entry in schedule:
            launch = entry.launch
            # Dependent launch applies only if the sole predecessor is the previous kernel on the stream.
            has_predecessor = any(call.stream == entry.stream for call in calls)
            dependent = launch.kernel.constants["PDL"] and not entry.waits and has_predecessor
            pointers = tuple(locations[buffer] for buffer in launch.buffers)
            calls.append(
                Call(launch.step.name, launch.kernel.key, pointers, launch.grid, entry.stream, entry.waits, dependent)
            )
        arena_size, schedules[batch] = max(arena_size, size), tuple(calls)
    binaries = compile_kernels(launch.kernel for times in timings.values() for launch in times)
    return Engine(binaries, bytes(weights), arena_size, schedules)


def build_fused_engine(graph: Graph, batch: int, gpu: Gpu, wide_search: bool = False) -> BuiltEngine:
    """Tune for batch size 1 and for `batch`, like the two optimization profiles of a TensorRT engine."""
    check_requirements(gpu)
    steps = convert_graph_to_steps(rewrite_for_nhwc(graph))
    engine = assemble_engine({size: tune_steps(steps, size, gpu, wide_search) for size in sorted({1, batch})})
    details = BuildDetails(kernels={size: len(calls) for size, calls in engine.schedules.items()})
    return BuiltEngine(engine.to_bytes(), "triton", version("triton"), gpu.name, gpu.capability, details)
