"""Tests candidate generation and selection. Times measured on the fake GPU are meaningless."""

import json
import math
import os
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import kernels as bench
from errnet_trt import Refusal
from errnet_trt.backends.fused import binaries, tune
from errnet_trt.backends.fused.binaries import CompiledKernel, CompileFailure, try_compile_kernels
from errnet_trt.backends.fused.candidates import list_candidates, list_tilings
from errnet_trt.backends.fused.costs import count_programs
from errnet_trt.backends.fused.fusions import FusionCandidate, list_fusions, select_cheapest_cover
from errnet_trt.backends.fused.launches import Kernel, Tiling, create_launches
from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.fused.program import Step
from errnet_trt.graph.storage import save_graph
from errnet_trt.lowering.half import to_half
from tests.support import interpreter
from tests.support.bottlenecks import build_bottlenecks, get_steps_and_fusions
from tests.support.fake_gpu import GPU
from tests.support.models import create_graph_editor, make_conv_weights, make_small_graph

pytest.importorskip("triton")


def create_convolution_steps(in_channels=32, out_channels=16, size=2, dtype=np.float32):
    editor = create_graph_editor(["y"], x=(in_channels, size, size))
    weights = (
        array.astype(dtype) for array in make_conv_weights(np.random.default_rng(0), out_channels, in_channels, 3)
    )
    editor.add_conv("y", editor.add_cast("typed", "x", dtype), *weights)
    return convert_graph_to_steps(editor.build_graph())


@pytest.fixture
def verifying_tuner(fake_gpu, monkeypatch):
    monkeypatch.setenv("ERRNET_TRT_CACHE", "cache")
    monkeypatch.setattr(tune, "try_compile_kernels", interpreter.fake_compile_kernels)


@pytest.fixture
def tuner(verifying_tuner, monkeypatch):
    interpreter.skip_verification(monkeypatch)


@pytest.mark.parametrize("fault", ["wrong output", "crash"])
def test_miscompiled_fastest_tiling_is_never_cached(verifying_tuner, monkeypatch, caplog, fault):
    steps, original_interpret = create_convolution_steps(dtype=np.float16), interpreter.interpret_kernel
    fastest, second_fastest, *_ = (
        group[0].kernel for group in list_candidates(list_fusions(steps)[1], 1, GPU).values()
    )

    def interpret_with_fault(kernel, grid, arrays, image_count):
        original_interpret(kernel, grid, arrays, image_count)
        if Kernel(**kernel).key == fastest.key:
            if fault == "crash":
                raise Refusal("CUDA_ERROR_ILLEGAL_ADDRESS")
            arrays[-1][3] += 1

    times = {fastest.key: 1.0, second_fastest.key: 2.0}
    monkeypatch.setattr(interpreter, "interpret_kernel", interpret_with_fault)
    monkeypatch.setattr(tune, "_time_launches", lambda gpu, launcher, group, *_: times.get(group[0].kernel.key, 3.0))
    if fault == "crash":
        with pytest.raises(Refusal, match=r"kernel for y failed with Tiling.*ILLEGAL_ADDRESS"):
            tune.tune_steps(steps, 1, GPU)
        assert not Path("cache").exists()
        return
    for _ in range(2):  # The second run reads the cache.
        assert list(tune.tune_steps(steps, 1, GPU))[1].kernel == second_fastest
    assert caplog.text.count("for y: its output differs") == 1


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_verification_accepts_every_correct_fusion(verifying_tuner, monkeypatch, caplog, precision):
    monkeypatch.setattr(tune, "_time_launches", lambda *_: 1.0)
    assert (
        len(tune.tune_steps(get_steps_and_fusions(build_bottlenecks(precision))[0], 2, GPU)) == 5
        and "differs" not in caplog.text
    )


def test_precompile_covers_all_that_tuning_compiles(tuner, monkeypatch):
    steps, requested_keys = create_convolution_steps(), []

    def record_kernels(kernels):
        requested_keys.append(set(compiled := interpreter.fake_compile_kernels(kernels)))
        return compiled

    monkeypatch.setattr(tune, "try_compile_kernels", record_kernels)
    monkeypatch.setattr(tune, "_time_launches", lambda *_: 1.0)
    tune.precompile_candidates(steps, [1, 32], GPU)
    tune.tune_steps(steps, 1, GPU), tune.tune_steps(steps, 32, GPU)
    assert requested_keys[0] == requested_keys[1] | requested_keys[2]


def test_tuning_selects_and_caches_fastest_tiling(tuner, monkeypatch):
    steps, original_timer, times = create_convolution_steps(), tune._time_launches, {}

    def time_launches(gpu, launcher, group, *rest):
        key = tuple(launch.kernel.key for launch in group)
        times[key] = original_timer(gpu, launcher, group, *rest)
        return times[key]

    monkeypatch.setattr(tune, "_time_launches", time_launches)
    monkeypatch.setattr(tune, "_TIMING_COUNT", 1)
    monkeypatch.setattr(tune, "_REPEAT_COUNT", 2)
    selected = [launch.kernel.key for launch in tune.tune_steps(steps, 1, GPU)]
    candidate_keys = [
        tuple(launch.kernel.key for launch in group)
        for group in list_candidates(list_fusions(steps)[1], 1, GPU).values()
    ]
    assert len(candidate_keys) > 1 and tuple(selected[1:]) == min(candidate_keys, key=times.get)
    times.clear()
    assert [launch.kernel.key for launch in tune.tune_steps(steps, 1, GPU)] == selected and not times
    (cache_path,) = Path("cache/verified-tilings").iterdir()
    os.truncate(cache_path, 20)
    assert tune.tune_steps(steps, 1, GPU) and times


@pytest.mark.parametrize(("fused_time", "launch_count"), [(1.0, 5), (9.0, 11)])
def test_fusion_is_selected_only_if_faster(tuner, monkeypatch, fused_time, launch_count):
    def time_launches(gpu, launcher, group, *_):
        return len(group) * (fused_time if " + " in group[0].step.name else 1.0)

    monkeypatch.setattr(tune, "_time_launches", time_launches)
    assert len(tune.tune_steps(get_steps_and_fusions(build_bottlenecks("int8"))[0], 1, GPU)) == launch_count


@pytest.mark.parametrize("defect", ["fails", "spills", "is too large"])
def test_unusable_candidate_is_skipped(tuner, monkeypatch, caplog, defect):
    steps = create_convolution_steps()
    first, second, *_ = list_candidates(list_fusions(steps)[1], 1, GPU).values()

    def inject_defect(valid):
        oversized = replace(valid.binary, shared_memory=GPU.shared_memory + 1)
        results = {"fails": CompileFailure("a reason"), "spills": replace(valid, spill_bytes=8)}
        return results.get(defect) or replace(valid, binary=oversized)

    def compile_with_defect(kernels):
        return {
            k: inject_defect(v) if k == first[0].kernel.key else v
            for k, v in interpreter.fake_compile_kernels(kernels).items()
        }

    times = {first[0].kernel.key: 1.0, second[0].kernel.key: 2.0}
    monkeypatch.setattr(tune, "try_compile_kernels", compile_with_defect)
    monkeypatch.setattr(tune, "_time_launches", lambda gpu, launcher, group, *_: times.get(group[0].kernel.key, 3.0))
    assert list(tune.tune_steps(steps, 1, GPU))[1].kernel == second[0].kernel
    assert ("Skipping 1 of" in caplog.text and "for y: a reason" in caplog.text) == (defect == "fails")


def test_error_names_step_without_usable_tiling(tuner, monkeypatch):
    monkeypatch.setattr(
        tune, "try_compile_kernels", lambda kernels: {kernel.key: CompileFailure("a reason") for kernel in kernels}
    )
    with pytest.raises(Refusal, match=r"No tiling of typed .*--backend tensorrt"):
        tune.tune_steps(create_convolution_steps(), 1, GPU)


def test_compile_error_or_crash_does_not_affect_other_kernels(monkeypatch):
    monkeypatch.setenv("ERRNET_TRT_CACHE", "cache")
    monkeypatch.setattr(binaries, "get_core_count", lambda: 1)
    step = create_convolution_steps()[0]
    invalid, crashing, valid = (create_launches(step, Tiling(pixels, 32), GPU)[0].kernel for pixels in (3, 4, 8))
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(
        "import os, triton\n"
        "real = triton.compile\n"
        "triton.compile = lambda source, *rest: os._exit(9) if 4 in source.constants.values() else real(source, *rest)"
    )
    monkeypatch.syspath_prepend(Path("hook").absolute())
    results = try_compile_kernels([invalid, crashing, valid])
    assert "power of 2" in results[invalid.key].reason and results[crashing.key] == CompileFailure("exit status 9")
    assert isinstance(results[valid.key], CompiledKernel) and results[valid.key].registers > 0
    (cached,) = Path("cache/kernels").glob("*/*")
    os.truncate(cached, 100)
    assert try_compile_kernels([valid]) == {valid.key: results[valid.key]}


@pytest.mark.parametrize(("batch", "multiprocessors"), [(1, 132), (32, 132), (256, 132), (1, 16), (256, 16)])
def test_split_k_is_used_only_if_grid_underfills_gpu(batch, multiprocessors):
    step, gpu = create_convolution_steps(512, 256, 11, np.float16)[1], replace(GPU, multiprocessors=multiprocessors)
    split_tilings = [tiling for tiling in list_tilings(step, batch, gpu, 10_000) if tiling.split > 1]
    assert bool(split_tilings) == (batch < 256)
    for tiling in split_tilings:
        assert count_programs(step, tiling._replace(split=1), batch) < multiprocessors
        assert create_launches(step, tiling, gpu)[0].step.writes[0].count_bytes(batch) < 80e6


def test_batch_that_overflows_offsets_is_rejected():
    with pytest.raises(Refusal, match=r"batch must be at most 541 .*got 542"):
        tune.tune_steps(create_convolution_steps(size=352), 542, GPU)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(*[st.integers(1, 40).map(lambda count: 16 * count)] * 3),
    st.sampled_from(sorted(bench.GPUS_BY_CAPABILITY)),
)
def test_every_pruned_width_has_a_tiling(widths, capability):
    for step in get_steps_and_fusions(build_bottlenecks("int8", (8, 8), *widths))[0]:
        assert list_tilings(step, 1, bench.GPUS_BY_CAPABILITY[capability], 1)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sets(st.integers(0, 4), min_size=1), st.integers(1, 12)), max_size=5))
def test_selected_cover_has_minimum_cost(fusions):
    steps = [Step(str(index), "pointwise", (1, 1, 1)) for index in range(5)]
    costs = {FusionCandidate(step, (step,)): 3 for step in steps}
    costs |= {FusionCandidate(steps[0], tuple(steps[index] for index in members)): cost for members, cost in fusions}
    subsets = (subset for size in range(1, 6) for subset in combinations(costs, size))
    covers = [
        set(subset)
        for subset in subsets
        if sorted(s.name for fusion in subset for s in fusion.replaces) == list("01234")
    ]
    selected = set(select_cheapest_cover(steps, costs))
    assert selected in covers and sum(map(costs.get, selected)) == min(sum(map(costs.get, cover)) for cover in covers)


def test_pool_is_not_fused_after_decreasing_function():
    for sign in (1, -1):
        editor = create_graph_editor(["y"], x=(16, 8, 8))
        weights = (array.astype(np.float16) for array in make_conv_weights(np.random.default_rng(0), 16, 16, 3))
        x = editor.add_node(
            "Mul",
            "signed",
            editor.add_conv("conv", editor.add_cast("half", "x", np.float16), *weights),
            np.float16(sign),
        )
        editor.add_node("MaxPool", "y", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        assert any(
            fusion.step.kernel == "convolve_and_pool"
            for fusion in list_fusions(convert_graph_to_steps(editor.build_graph()))
        ) == (sign == 1)


@pytest.mark.full
def test_kernel_benchmark_reports_consistent_counts():
    save_graph(to_half(make_small_graph(), []), Path("small.onnx"))
    result = CliRunner().invoke(bench.main, "small.onnx --capability 90 --json counts.json", catch_exceptions=False)
    batch_1, batch_32 = json.loads(Path("counts.json").read_text())["results"]
    assert "counts, not timings" in result.output and (batch_1["capability"], batch_1["batch"], batch_32["batch"]) == (
        90,
        1,
        32,
    )
    assert (
        batch_1["fewest_serial_launches"] <= batch_1["serial_launches"] < batch_1["launches"]
        and batch_1["spill_bytes"] == 0
    )
    io_bytes = 32 * (3 + 5) * math.prod((352, 352)) * 4
    assert batch_32["l2_bytes"] > batch_32["operand_l2_bytes"] > 0 and batch_32["dram_bytes"] > io_bytes
