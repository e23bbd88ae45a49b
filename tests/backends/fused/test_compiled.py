"""Tests the compiled kernels. Their PTX runs in a CPU emulator, not on a GPU."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from bench.kernels import GPUS_BY_CAPABILITY, sum_workload
from errnet_trt.backends.fused.binaries import CompiledKernel, try_compile_kernels
from errnet_trt.backends.fused.candidates import list_candidates, list_tilings
from errnet_trt.backends.fused.engine import compute_grid_size
from errnet_trt.backends.fused.fusions import list_fusions
from errnet_trt.backends.fused.launches import Tiling, create_launches
from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.fused.prepare import rewrite_for_nhwc
from errnet_trt.backends.fused.program import find_operators
from errnet_trt.graph.storage import load_graph
from tests.support.bottlenecks import build_bottlenecks, get_steps_and_fusions
from tests.support.compiled import assert_ptx_matches_interpreter, create_launch_arrays, emulate_kernel
from tests.support.emulator import KernelFault
from tests.support.fused import lower_to_precision

pytest.importorskip("triton")
INT8_TILINGS = {
    "stem input pool": Tiling(64, 32, 32, stages=2, rows=3),
    "a2": Tiling(64, 64, 32, stages=3, rows=2),
    "a2 a3 shortcut b1": Tiling(64, 64, 64, stages=2, chunk=64),
    "b2 b3": Tiling(64, 32, 32, 2, stages=2, chunk=32),
    "b3": Tiling(128, 64, 64, warps=8, stages=2),
}
KERNEL_KINDS = [*INT8_TILINGS, "fp16", "average", "attend", "resize"]


@pytest.fixture(scope="module")
def narrow_steps(random_graph_path):
    return convert_graph_to_steps(rewrite_for_nhwc(lower_to_precision(load_graph(random_graph_path), "fp16")))


@pytest.fixture(scope="module", params=[89, 90])
def compiled_launches(request, narrow_steps):
    """Pairs of a launch and its compiled kernel, for each of `KERNEL_KINDS`."""
    gpu, int8 = GPUS_BY_CAPABILITY[request.param], get_steps_and_fusions(build_bottlenecks("int8"))[1]
    selected = {name: (int8[name].step, tiling) for name, tiling in INT8_TILINGS.items()}
    selected["fp16"] = get_steps_and_fusions(build_bottlenecks("fp16"))[1]["b2"].step, Tiling(64, 64, 32, stages=3)
    for step in sorted(narrow_steps, key=lambda step: -step.shape[0]):
        is_resize = step.kernel == "pointwise" and "resize" in find_operators(step.stores[0].expression)
        if is_resize or step.kernel in ("average", "attend"):
            selected["resize" if is_resize else step.kernel] = step, list_tilings(step, 1, gpu, 1)[0]
    groups = {kind: create_launches(*choice, gpu) for kind, choice in selected.items()}
    compiled = try_compile_kernels(launch.kernel for group in groups.values() for launch in group)
    return {kind: [(launch, compiled[launch.kernel.key]) for launch in group] for kind, group in groups.items()}


def assert_launchable(launch, compiled):
    assert isinstance(compiled, CompiledKernel), (launch.step.name, launch.tiling, compiled)
    assert compiled.binary.cubin.startswith(b"\x7fELF") and compiled.binary.parameters == len(launch.buffers) + 3
    assert ("griddepcontrol.wait" in compiled.ptx) == (launch.kernel.capability >= 90)


@pytest.mark.parametrize("kind", KERNEL_KINDS)
def test_ptx_matches_interpreter(compiled_launches, kind):
    for launch, compiled in compiled_launches[kind]:
        assert_launchable(launch, compiled)
        assert_ptx_matches_interpreter(launch, compiled, image_count=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"(?s)(wgmma\.mma_async|mma\.sync)[^;]*;", "", "differs"),
        (r"0f42FE0000", "0f42FC0000", "differs"),  # 126 levels, not 127.
        (r"(st\.global\S* \[ %\w+ \+) 0", r"\1 4", "misaligned"),
        (r"(st\.global\S* \[ %\w+ \+) 0", r"\1 4096", "out of bounds"),
    ],
)
def test_injected_ptx_fault_is_detected(compiled_launches, old, new, message):
    ((launch, compiled),) = compiled_launches["a2"]
    ptx, match_count = re.subn(old, new, compiled.ptx, count=1)
    assert match_count
    with pytest.raises(AssertionError, match=message):
        assert_ptx_matches_interpreter(launch, replace(compiled, ptx=ptx), image_count=2)


@pytest.mark.parametrize("compiled_launches", [90], indirect=True)
def test_late_grid_dependency_wait_is_detected(compiled_launches):
    ((launch, compiled),) = compiled_launches["a2"]
    late_wait_ptx = re.sub(r"griddepcontrol\.wait ?;", "", compiled.ptx).replace("ret;", "griddepcontrol.wait; ret;")
    with pytest.raises(KernelFault, match="before the wait"):
        assert_ptx_matches_interpreter(launch, replace(compiled, ptx=late_wait_ptx), image_count=2)


@pytest.mark.full
def test_l2_byte_estimate_matches_ptx_traffic():
    step = get_steps_and_fusions(build_bottlenecks("int8", (64, 64), inner=256))[1]["a2"].step
    for tiling in (Tiling(64, 64, 64, stages=2), Tiling(64, 64, 64, stages=2, rows=2)):
        (launch,) = create_launches(step, tiling, GPUS_BY_CAPABILITY[90])
        compiled = try_compile_kernels([launch.kernel])[launch.kernel.key]
        actual_bytes = emulate_kernel(compiled, compute_grid_size(launch.grid, 1), create_launch_arrays(launch, 1), 1)
        # The estimate counts a gain or a bias once per tile, whereas every thread loads it from L1.
        assert 1 <= actual_bytes / sum_workload([launch], 1, "l2_bytes") < 1.2


@pytest.mark.full
@pytest.mark.parametrize("capability", GPUS_BY_CAPABILITY)
def test_sampled_candidates_compile_and_match_interpreter(narrow_steps, capability):
    """Samples the narrow network, and layers at full and pruned widths."""
    gpu, rng = GPUS_BY_CAPABILITY[capability], random.Random(capability)
    graphs = [build_bottlenecks(p, (176, 176), *w) for p in ("int8", "fp16") for w in ((64, 64, 256), (48, 112, 336))]
    sample = []
    for steps in (narrow_steps, *(convert_graph_to_steps(rewrite_for_nhwc(editor.build_graph())) for editor in graphs)):
        for fusion in rng.sample(list_fusions(steps), 5 if steps is narrow_steps else 3):
            if candidates := list_candidates(fusion, rng.choice([1, 32]), gpu):
                sample += rng.choice(list(candidates.values()))
    compiled = try_compile_kernels(launch.kernel for launch in sample)
    for launch in sample:
        assert_launchable(launch, compiled[launch.kernel.key])
        if capability != 100:  # The emulator has no tensor memory.
            assert_ptx_matches_interpreter(launch, compiled[launch.kernel.key], image_count=1, max_blocks=3)
    assert np.mean([result.binary.shared_memory <= gpu.shared_memory for result in compiled.values()]) > 0.8
