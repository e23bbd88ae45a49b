"""Every saved graph variant, run in third-party runtimes with their default settings."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from errnet_trt.artifacts.accuracy import LIMITS
from errnet_trt.backends.onnxruntime.session import create_onnx_session
from errnet_trt.backends.openvino.runner import import_openvino
from errnet_trt.contract import OUTPUTS
from errnet_trt.datasets.pairs import find_images
from errnet_trt.graph import passes
from errnet_trt.graph.cpu_form import to_cpu_form
from errnet_trt.graph.ir import serialize_graph
from errnet_trt.graph.portable import MAX_PAIR_SUM, compute_max_pair_sum
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.images.preprocessing import load_input_pixels, to_model_input
from errnet_trt.lowering.budget import Quantizer
from errnet_trt.lowering.half import to_half
from errnet_trt.lowering.qdq import CalibrationStatistics
from errnet_trt.measure.compare import Comparison, are_all_within_tolerance, describe_worst_output
from errnet_trt.system.cpu import get_cpu_info
from errnet_trt.workflows.export import export_unoptimized_graph, rewrite_graph
from tests.support.fused import lower_to_precision
from tests.support.models import (
    create_graph_editor,
    link_project,
    make_conv_weights,
    make_small_graph,
    make_synthetic_pixels,
    run_cli,
    run_graph,
)
from tests.support.narrow import patch_network_factory
from tests.support.third_party_runtimes import RUNTIME_LOADERS, run_with_default_settings

VARIANTS = ("fp32", "fp16", "int8", "cpu.int8")
FULL_TEST_NETWORKS = [
    pytest.param(network, marks=pytest.mark.full)
    for network in ("paper resnet50", "released res2net50", "tuned", "mixed")
]


def get_limits(runtime, variant):
    """If the CPU supports BF16 or FP16, OpenVINO runs a floating-point graph in that precision by default."""
    reduces_precision = (
        runtime == "openvino" and import_openvino().Core().get_property("CPU", "INFERENCE_PRECISION_HINT").bitwidth < 32
    )
    return LIMITS["int8" if reduces_precision else variant[-4:]]


def assert_within_limits(limits, actual, expected):
    comparison = Comparison()
    comparison.add_batch([str(index) for index in range(len(expected["P_3"]))], actual, expected)
    assert are_all_within_tolerance(differences := comparison.compute_differences(limits)), describe_worst_output(
        differences
    )


class SavedGraphs:
    def __init__(self, graph, directory, keep_fp16=()):
        int8 = lower_to_precision(graph, "int8", keep_fp16=keep_fp16)
        self.graphs = dict(zip(VARIANTS, (graph, to_half(graph, []), int8, to_cpu_form(int8))))
        self.paths = {
            variant: save_graph(variant_graph, directory / f"{variant}.onnx").path
            for variant, variant_graph in self.graphs.items()
        }
        self.images = to_model_input(make_synthetic_pixels(1), graph.info.input)
        self.expected = run_graph(graph, make_synthetic_pixels(1))
        self.int8_error = self.measure_error(run_graph(int8, make_synthetic_pixels(1)))
        """The baseline error: with few channels to average over, the narrow network exceeds the INT8 budget."""

    def measure_error(self, actual):
        return np.mean([np.abs(actual[name] - self.expected[name]).mean() for name in OUTPUTS])

    def run_graph_file(self, runtime, path, **settings):
        return run_with_default_settings(runtime, path, self.images, OUTPUTS, **settings)


@pytest.fixture(scope="module")
def narrow_graphs(unoptimized_graph, tmp_path_factory):
    return SavedGraphs(rewrite_graph(unoptimized_graph), tmp_path_factory.mktemp("graphs"))


@pytest.fixture(scope="module", params=["released resnet50", *FULL_TEST_NETWORKS])
def saved_graphs(request, tmp_path_factory):
    """`tuned` has every pass of `--tune`. In `mixed`, the layers that consume a Concat stay in FP16."""
    if request.param == "released resnet50":
        return request.getfixturevalue("narrow_graphs")
    directory = tmp_path_factory.mktemp("graphs")
    if request.param == "tuned":
        rewrites = (graph_pass for group in reversed(passes.CANDIDATE_PASSES.values()) for graph_pass in group)
        return SavedGraphs(
            passes.apply_passes(rewrite_graph(request.getfixturevalue("unoptimized_graph"), input="uint8"), rewrites),
            directory,
        )
    with patch_network_factory():
        graph = rewrite_graph(
            export_unoptimized_graph(None, *request.param.replace("mixed", "paper res2net50").split())
        )
    concat_consumers = [conv.name for conv in graph.find_nodes("Conv") if graph.get_producer(conv.inputs[0], "Concat")]
    return SavedGraphs(graph, directory, concat_consumers if request.param == "mixed" else ())


@pytest.mark.parametrize("runtime", RUNTIME_LOADERS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_graph_matches_reference(saved_graphs, variant, runtime):
    # For the narrow Res2Net with random weights, BF16 alone causes more error than INT8.
    force_fp32 = runtime == "openvino" and saved_graphs.graphs[variant].info.encoder == "res2net50"
    actual = saved_graphs.run_graph_file(
        runtime, saved_graphs.paths[variant], **({"INFERENCE_PRECISION_HINT": "f32"} if force_fp32 else {})
    )
    if "int8" in variant:
        # Without VNNI, OpenVINO is less exact on the GPU form's signed activations: 1.7 times on the narrow Res2Net.
        is_less_exact = (runtime, variant) == ("openvino", "int8") and "vnni" not in get_cpu_info("flags")
        assert saved_graphs.measure_error(actual) < (2 if is_less_exact else 1.5) * saved_graphs.int8_error
    else:
        assert_within_limits(
            LIMITS[variant] if force_fp32 else get_limits(runtime, variant), actual, saved_graphs.expected
        )


def test_openvino_meets_fp32_limits_with_f32_hint(narrow_graphs):
    actual = narrow_graphs.run_graph_file("openvino", narrow_graphs.paths["fp32"], INFERENCE_PRECISION_HINT="f32")
    assert_within_limits(LIMITS["fp32"], actual, narrow_graphs.expected)


@pytest.mark.parametrize(("runtime", "gain"), [("onnxruntime", 0.01), ("openvino", 1)])
def test_minimal_graph_requires_portable_serialization(runtime, gain):
    """ONNX Runtime fails only if the weights are small relative to the bias, as in the full-size network."""
    rng, edit = np.random.default_rng(0), create_graph_editor(["y"], image=(8, 4, 4))
    weight, bias = make_conv_weights(rng, 16, 16, 1)
    concatenated = edit.add_node(
        "Concat", "concat", edit.add_node("Relu", "relu", "image"), edit.add_node("Abs", "abs", "image"), axis=1
    )
    edit.add_conv(
        "y",
        edit.add_conv("first", concatenated, np.float32(gain) * weight, bias + 1),
        *make_conv_weights(rng, 16, 16, 1),
    )
    fp32_graph, images = (
        edit.build_graph().replace_metadata(info=make_small_graph().info),
        rng.random((1, 8, 4, 4), np.float32),
    )
    statistics = CalibrationStatistics(
        {"concat": (0, 1), "first": (-4, 4)}, dict.fromkeys(["concat", "first"], np.zeros(16))
    )
    graph = Quantizer(fp32_graph, statistics, []).quantize_graph([])
    (expected,) = create_onnx_session(serialize_graph(fp32_graph)).run(None, {"image": images})

    def measure_error(portable):
        path = save_graph(graph.replace_metadata(portable=portable), Path("one.onnx")).path
        return np.abs(run_with_default_settings(runtime, path, images, ["y"])["y"] - expected).mean()

    assert measure_error(True) < 0.03 and measure_error(False) > 0.1


@pytest.mark.parametrize("variant", VARIANTS)
def test_save_and_load_round_trip(saved_graphs, variant):
    def describe_graph(graph):
        def describe_input(name):
            array = graph.constants.get(name)
            return name if array is None else (array.dtype, array.shape, array.tobytes())

        return {node.outputs: (node.op, [*map(describe_input, node.inputs)], dict(node.attrs)) for node in graph.nodes}

    assert describe_graph(load_graph(saved_graphs.paths[variant])) == describe_graph(saved_graphs.graphs[variant])


def test_saved_graph_has_no_fp16_prelu(saved_graphs):
    """OpenCV reads past an FP16 slope. That memory varies between processes, so running it is not a reliable test."""
    for variant in ("fp16", "int8"):
        assert "PRelu" not in {node.op_type for node in onnx.load(saved_graphs.paths[variant]).graph.node}


def test_onnxruntime_uses_integer_kernels_for_cpu_form(narrow_graphs):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession(narrow_graphs.paths["cpu.int8"], options, ["CPUExecutionProvider"])
    assert {node.domain for node in onnx.load(narrow_graphs.paths["cpu.int8"]).graph.node} == {""}
    fused = onnx.load("fused.onnx").graph
    ops = [node.op_type for node in fused.node]
    assert ops.count("QLinearConv") == len(narrow_graphs.graphs["int8"].metadata.int8_layers) and "QLinearAdd" in ops
    (pool,) = (node for node in fused.node if node.op_type == "MaxPool")
    assert next(node for node in fused.node if pool.input[0] in node.output).op_type != "QuantizeLinear"


NO_VNNI_SCRIPT = """
import sys, numpy
from tests.support.third_party_runtimes import run_with_default_settings
images = numpy.load("images.npy")
actual = run_with_default_settings("openvino", sys.argv[1], images, sys.argv[2:], INFERENCE_PRECISION_HINT="f32")
numpy.savez("actual.npz", **actual)
"""


def test_cpu_form_is_accurate_without_vnni(narrow_graphs):
    np.save("images.npy", narrow_graphs.images)
    command = [sys.executable, "-c", NO_VNNI_SCRIPT, narrow_graphs.paths["cpu.int8"], *OUTPUTS]
    subprocess.run(command, check=True, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert narrow_graphs.measure_error(np.load("actual.npz")) < 1.5 * narrow_graphs.int8_error


def test_saturating_weights_become_unsigned(narrow_graphs):
    """Weights in format 1 graphs can saturate."""
    graph, layer = narrow_graphs.graphs["int8"], narrow_graphs.graphs["int8"].metadata.int8_layers[3]
    name = graph.producers[f"{layer}/weight"].inputs[0]
    int_weight = graph.constants[name].copy()
    int_weight[0, :2] = 100
    assert compute_max_pair_sum(int_weight).max() > MAX_PAIR_SUM
    legacy_graph = replace(graph, constants={**graph.constants, name: int_weight}).replace_metadata(portable=False)
    unsigned_graph, signed_graph = to_cpu_form(legacy_graph), to_cpu_form(legacy_graph.replace_metadata(portable=True))
    unsigned_names = [
        key for key, value in unsigned_graph.constants.items() if value.ndim == 4 and value.dtype == np.uint8
    ]
    assert len(unsigned_names) == 1 and unsigned_names[0].startswith(layer)
    actual, expected = (
        run_graph(cpu_graph, make_synthetic_pixels(1))["P_3"] for cpu_graph in (unsigned_graph, signed_graph)
    )
    assert np.abs(actual - expected).mean() < narrow_graphs.int8_error


@pytest.mark.full
def test_trained_network_meets_limits_in_every_runtime(shared_directory, trained_graph_path):
    link_project(trained_graph_path)
    run_cli("build --fp16 --graph-only")
    run_cli(f"build --int8 --graph-only --calib {shared_directory}/data/COD10K --calib-photos 24")
    pixels = np.stack(
        [load_input_pixels(path)[0] for path in find_images(shared_directory / "data/COD10K", "test")[::6]]
    )
    expected = run_graph(load_graph(trained_graph_path), pixels)
    for variant in VARIANTS:
        for runtime in RUNTIME_LOADERS:
            path = Path(f"export/errnet.{variant}.onnx".replace(".fp32", ""))
            assert_within_limits(
                get_limits(runtime, variant),
                run_with_default_settings(runtime, path, to_model_input(pixels, "float"), OUTPUTS),
                expected,
            )
