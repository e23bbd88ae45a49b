import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errnet_trt import Refusal
from errnet_trt.backends.fused import tune
from errnet_trt.backends.fused.binaries import get_toolkit_major
from errnet_trt.backends.fused.builder import check_requirements
from errnet_trt.backends.fused.engine import Engine
from errnet_trt.backends.fused.fusions import FusionCandidate
from errnet_trt.backends.fused.launches import Launch, create_launches
from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.fused.prepare import rewrite_for_nhwc
from errnet_trt.backends.fused.program import Step, Store, View
from errnet_trt.backends.fused.schedule import assign_memory, assign_streams
from errnet_trt.backends.onnxruntime.session import create_onnx_session
from errnet_trt.contract import INPUT
from errnet_trt.errors import Unavailable
from errnet_trt.graph.interface import convert_input_to_uint8, select_outputs
from errnet_trt.graph.ir import serialize_graph
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.lowering.half import to_half
from errnet_trt.runners import open_runner
from errnet_trt.system import cuda
from errnet_trt.workflows.build import build
from tests.support.fake_gpu import GPU
from tests.support.fused import assert_fused_matches_onnxruntime, lower_to_precision, run_launches
from tests.support.interpreter import list_large_tilings
from tests.support.models import make_small_graph, make_synthetic_pixels, replace_matching_nodes, run_cli

pytest.importorskip("triton")
ATTENTION_NODES = ["ASPP_Global.sa.key_conv/matmul", "ASPP_Global.sa.key_conv/softmax"]


@pytest.fixture(scope="module")
def graphs(random_graph_path):
    graph = load_graph(random_graph_path)
    return {
        "fp16": lower_to_precision(graph, "fp16", ATTENTION_NODES),
        "int8": lower_to_precision(convert_input_to_uint8(select_outputs(graph, ["P_3"])), "int8"),
    }


@pytest.mark.parametrize(
    ("precision", "use_fusion"),
    [("int8", True), *(pytest.param(*case, marks=pytest.mark.full) for case in [("fp16", True), ("int8", False)])],
)
def test_schedule_matches_onnxruntime_in_interpreter(graphs, precision, use_fusion, interpreted_gpu, monkeypatch):
    if not use_fusion:
        monkeypatch.setattr(tune, "list_fusions", lambda steps: [FusionCandidate(step, (step,)) for step in steps])
    assert_fused_matches_onnxruntime(graphs[precision])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_schedule_matches_onnxruntime_on_gpu(graphs, precision):
    assert_fused_matches_onnxruntime(graphs[precision], batch=3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_graph_replays_are_bitwise_identical(random_weights_project, precision):
    with open_runner(build(precision=precision, backend="fused", batch=3).engine) as runner:
        for pixels in (make_synthetic_pixels(1), make_synthetic_pixels(3)):
            first = {name: maps.copy() for name, maps in runner.run_pixels(pixels).items()}
            for _ in range(1000):
                assert all(np.array_equal(maps, first[name]) for name, maps in runner.run_pixels(pixels).items())


def test_fp32_layers_match_onnxruntime(interpreted_gpu):
    assert_fused_matches_onnxruntime(to_half(make_small_graph(gain=600), ["left", "right", "product", "mix"]), batch=2)


@pytest.mark.parametrize(
    "fp16_layers", [(), ("block1.a", "left"), pytest.param(None, id="errnet", marks=pytest.mark.full)]
)
def test_every_int8_value_is_correctly_rounded(interpreted_gpu, fp16_layers, request):
    """FP16 casts are removed, and ONNX Runtime computes each layer from our INT8 inputs, so no error propagates."""
    source = load_graph(request.getfixturevalue("random_graph_path")) if fp16_layers is None else make_small_graph()
    graph = replace_matching_nodes(
        lower_to_precision(source, "int8", (), fp16_layers or ()), lambda node: node.op == "Cast", attrs={"to": 1}
    )
    constants = {name: v.astype(np.float32) if v.dtype == np.float16 else v for name, v in graph.constants.items()}
    dequantizers = [node for node in graph.find_nodes("DequantizeLinear") if node.inputs[0] not in constants]
    instrumented = replace(graph, constants=constants, outputs=(*graph.outputs, *(node.name for node in dequantizers)))
    x, shapes = (
        to_model_input(make_synthetic_pixels(2), "float"),
        {name: instrumented.get_shape(name)[1:] for name in instrumented.outputs},
    )
    actual = run_launches(tune.tune_steps(convert_graph_to_steps(rewrite_for_nhwc(instrumented)), 2, GPU), x, **shapes)

    unrounded = {graph.producers[node.inputs[0]].inputs[0]: node for node in dequantizers}
    extra_inputs = {node.name: instrumented.specs[node.name] for node in dequantizers}
    layers = replace(
        instrumented,
        nodes=tuple(set(instrumented.nodes) - set(dequantizers)),
        inputs={**instrumented.inputs, **extra_inputs},
    )
    layers = layers.extract_subgraph([*graph.outputs, *unrounded])
    feed = {INPUT: x} | {name: actual[name] for name in extra_inputs}
    expected = dict(zip(layers.outputs, create_onnx_session(serialize_graph(layers)).run(None, feed)))
    assert len(unrounded) >= 6
    for name, node in unrounded.items():
        scale = constants[node.inputs[1]]
        assert np.abs(actual[node.name] / scale - (expected[name] / scale).clip(-128, 127)).max() < 0.5005, name
    for name in graph.outputs:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=5e-5)  # FP32 sums, in another order.


def test_add_activation_and_concat_need_no_copy_kernel(graphs):
    steps = convert_graph_to_steps(rewrite_for_nhwc(graphs["int8"]))
    # The input, the pool, three gates, three resized edge maps and the output.
    assert sum(step.kernel == "pointwise" for step in steps) == 9
    # The narrow network's first stage is too narrow to be quantized.
    encoder = [step for step in steps if re.match("resnet.layer[234]", step.name) and step.kernel == "convolve"]
    assert {buffer.dtype.name for step in encoder for buffer in step.writes} == {"int8"}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.sets(st.integers(1, 5), max_size=3), st.integers(1, 900), st.floats(0.1, 9)),
        min_size=1,
        max_size=25,
    )
)
def test_schedule_has_no_data_races(layers):
    views, times = [], {}
    for distances, size, time in layers:
        reads = tuple(views[-step] for step in distances if step <= len(views))
        views.append(View.allocate(np.dtype(np.int8), (1, 1, size)))
        step = Step("step", "pointwise", (1, 1, size), {"X": reads}, [Store((), views[-1])])
        times[Launch(step, None, None, (*step.reads, *step.writes))] = time
    schedule = assign_streams(times)
    offsets, size = assign_memory(schedule, 3)
    predecessors = [
        {*entry.waits, *[j for j in range(i) if schedule[j].stream == entry.stream][-1:]}
        for i, entry in enumerate(schedule)
    ]
    ancestors = []
    for indices in predecessors:
        ancestors.append(indices.union(*(ancestors[j] for j in indices)))
    assert size == max(offset + buffer.count_bytes(3) for buffer, offset in offsets.items())
    for (i, first), (j, second) in combinations(enumerate(entry.launch for entry in schedule), 2):
        assert not set(first.step.reads) & set(second.step.writes)
        assert i in ancestors[j] or not set(first.step.writes) & set(second.step.reads)
        for a, b in ((a, b) for a in first.buffers for b in second.buffers if a is not b):
            if offsets[a] < offsets[b] + b.count_bytes(3) and offsets[b] < offsets[a] + a.count_bytes(3):
                assert any(i in ancestors[k] for k in predecessors[j]), "dependent launch could overlap them"


def test_arena_memory_is_reused(graphs):
    steps = convert_graph_to_steps(rewrite_for_nhwc(graphs["fp16"]))
    schedule = assign_streams(
        {launch: 1.0 for s in steps for launch in create_launches(s, list_large_tilings(s, 1, GPU, 1)[0], GPU)}
    )
    offsets, size = assign_memory(schedule, 1)
    assert (
        size < 0.4 * sum(buffer.count_bytes(1) for buffer in offsets) and len({entry.stream for entry in schedule}) > 1
    )


def test_schedule_omits_redundant_stream_waits():
    views, times = {}, {}
    for name, reads, time in [
        ("a", "", 9),
        ("x", "", 1),
        ("y", "x", 1),
        ("b", "ax", 9),
        ("c", "by", 9),
        ("d", "cx", 9),
    ]:
        views[name] = View.allocate(np.dtype(np.int8), (1, 1, 1))
        step = Step(name, "pointwise", (1, 1, 1), {"X": tuple(map(views.get, reads))}, [Store((), views[name])])
        times[Launch(step, None, None, ())] = time
    assert [entry.launch.step.name for entry in assign_streams(times) if entry.waits] == ["b"]


def test_unsupported_operator_error_names_node(small_graph_path, interpreted_gpu):
    save_graph(
        replace_matching_nodes(make_small_graph(), lambda node: node.name == "stem/relu", op="Tanh"), small_graph_path
    )
    assert "does not support Tanh, at stem/relu" in run_cli("build --fp16 --backend fused", 1).stderr
    assert not Path("engines").exists()


def test_build_requires_compute_capability_8(small_graph_path, no_gpu, monkeypatch):
    assert "needs an NVIDIA GPU" in run_cli("build --fp16 --backend fused", 1).stderr
    monkeypatch.setattr(cuda, "list_gpus", lambda: ((replace(GPU, capability=75),), ""))
    assert "capability 8.0" in run_cli("build --fp16 --backend fused", 1).stderr


@pytest.mark.parametrize(("capability", "driver", "min_driver"), [(89, (11, 8), "12.0"), (90, (12, 2), "12.3")])
def test_old_driver_is_rejected(capability, driver, min_driver):
    gpu = replace(GPU, capability=capability)
    check_requirements(gpu)
    min_driver = min_driver if get_toolkit_major(capability) == 12 else "13.0"
    with pytest.raises(Unavailable, match=rf"driver for CUDA {min_driver}.*Update the driver"):
        check_requirements(replace(gpu, driver=driver))


@pytest.mark.parametrize(
    ("release", "capability", "is_safe"),
    [("3.6.0", 90, True), ("3.6.0", 100, False), ("3.8.0", 90, False), ("3.9.0", 100, True), ("3.10.0+git1", 90, True)],
)
def test_triton_releases_that_miscompile_are_rejected(monkeypatch, release, capability, is_safe):
    monkeypatch.setattr("errnet_trt.backends.fused.builder.version", lambda name: release)
    monkeypatch.setattr("errnet_trt.backends.fused.builder.get_toolkit_major", lambda capability: 13)
    with nullcontext() if is_safe else pytest.raises(Unavailable, match=rf"Triton {release} can miscompile"):
        check_requirements(replace(GPU, capability=capability))


def test_engine_file_round_trips_and_rejects_other_gpu(small_graph_path, interpreted_gpu, monkeypatch):
    monkeypatch.setattr(cuda, "list_gpus", lambda: ((replace(GPU, capability=90),), ""))
    path = build(backend="fused", batch=2).engine
    engine = Engine.from_bytes(path.read_bytes(), path)
    assert path.name == "errnet.fp16.fused" and engine.to_bytes() == path.read_bytes()
    calls = engine.get_schedule(1)
    assert any(call.dependent for call in calls) and not any(call.dependent and call.waits for call in calls)
    monkeypatch.setattr(cuda, "list_gpus", lambda: ((GPU,), ""))
    with pytest.raises(Refusal, match=r"another GPU.*--backend fused"):
        open_runner(path)


def test_runner_imports_neither_pytorch_nor_triton():
    script = "import sys, errnet_trt.backends.fused.runner, errnet_trt.backends.tensorrt.runner; "
    script += "import errnet_trt.detector; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "triton", "onnx"} & set(modules)
