import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errnet_trt.backends.onnxruntime.session import create_onnx_session
from errnet_trt.contract import CALIBRATION_METHODS
from errnet_trt.graph.cpu_form import to_cpu_form
from errnet_trt.graph.interface import convert_input_to_uint8
from errnet_trt.graph.ir import Graph, GraphEditor, TensorSpec, serialize_graph
from errnet_trt.graph.portable import quantize_from_fp32
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.lowering.budget import Quantizer
from errnet_trt.lowering.calibration import calibrate_graph, select_synthetic_images
from errnet_trt.lowering.qdq import CalibrationStatistics, compute_fp16_scale, insert_qdq
from errnet_trt.lowering.ranges import (
    collect_tensor_statistics,
    compute_histogram,
    get_peak_magnitude,
    measure_peak_magnitudes,
)
from errnet_trt.lowering.thresholds import THRESHOLD_METHODS, compute_clipping_range
from tests.support.fused import lower_to_precision
from tests.support.models import (
    create_graph_editor,
    make_conv_weights,
    make_small_graph,
    make_synthetic_pixels,
    run_graph,
)

quick_settings = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def quantize_graph(graph, fp16_layers=()):
    return Quantizer(graph, calibrate_graph(graph, select_synthetic_images(), "mse"), []).quantize_graph(fp16_layers)


@quick_settings
@given(st.floats(1e-20, 1e20), st.sampled_from([-1, 1]))
def test_histogram_peak_is_within_half_a_percent(value, sign):
    assert get_peak_magnitude(compute_histogram(np.array([0, sign * value, value / 3], np.float32))) == pytest.approx(
        value, rel=0.004
    )


@quick_settings
@given(st.floats(0, 4000))
def test_scales_are_normal_fp16_and_clip_nothing(limit):
    scale = compute_fp16_scale(limit)
    assert scale >= 2**-14 and scale == np.float16(scale) and float(scale) * 127 >= limit * (1 - 1e-12)


def test_bias_correction_cancels_the_mean_weight_rounding_error():
    editor, rng = create_graph_editor(["y"], x=(16, 6, 6)), np.random.default_rng(0)
    weight, bias = make_conv_weights(rng, 16, 16, 3)
    editor.add_conv("y", "x", weight, bias)
    means = rng.integers(1, 127, 16).astype(np.float32)  # Exact in INT8 at a scale of 1.
    graph = editor.build_graph()
    quantized = insert_qdq(graph, CalibrationStatistics({"x": (-127.0, 127.0)}, {"x": means}), ["y"])
    feeds = {"x": np.ascontiguousarray(np.broadcast_to(means[None, :, None, None], (1, 16, 6, 6)))}
    expected, actual = (
        create_onnx_session(serialize_graph(variant)).run(None, feeds)[0] for variant in (graph, quantized)
    )
    assert np.abs((actual - expected).mean((2, 3))).max() < 0.001 * np.abs(actual - expected).max()


def test_calibration_methods_compute_expected_ranges():
    assert set(THRESHOLD_METHODS) == set(CALIBRATION_METHODS)
    values = np.random.default_rng(0).standard_normal(2_000_000).astype(np.float32)
    values[0] = 20
    limits = {method: compute_clipping_range(compute_histogram(values), method)[1] for method in THRESHOLD_METHODS}
    assert limits["max"] == pytest.approx(20, rel=0.004)
    assert limits["percentile"] == pytest.approx(np.percentile(np.abs(values), 99.999), rel=0.02)
    assert 2.5 < limits["entropy"] < 7

    def compute_mse(limit):
        return np.mean((np.rint(values * 127 / limit).clip(-127, 127) * limit / 127 - values) ** 2)

    assert compute_mse(limits["mse"]) <= 1.01 * min(map(compute_mse, np.linspace(3, 20, 18)))
    assert compute_clipping_range(compute_histogram(values.clip(0)), "mse")[0] == 0
    assert compute_clipping_range(compute_histogram(values * 0), "entropy") == (0, 1)


def test_qdq_placement_matches_tensorrt_fusion_patterns():
    graph = quantize_graph(make_small_graph())
    pairs = graph.find_nodes("QuantizeLinear")
    assert len({node.inputs[0] for node in pairs}) == len(pairs) > 0
    for node in pairs + graph.find_nodes("DequantizeLinear"):
        scale, zero_point = (graph.constants[name] for name in node.inputs[1:])
        assert scale.dtype == np.float16 and (scale > 0).all() and zero_point.dtype == np.int8 and not zero_point.any()
    for name in graph.metadata.int8_layers:
        x, weight, bias = graph.producers[name].inputs
        assert graph.get_producer(x, "DequantizeLinear") and graph.constants[bias].dtype == np.float16
        assert graph.constants[graph.producers[weight].inputs[1]].shape == (16,)
    assert graph.producers["block1.b/add"].inputs == ("block1.b", graph.producers["block1.a"].inputs[0])
    assert not {"stem", "head.P_3"} & set(graph.metadata.int8_layers)


@quick_settings
@given(st.integers(0, 999), st.integers(16, 21), st.sampled_from([1, 3]), st.floats(-2, 2))
def test_weight_pairs_cannot_saturate_without_vnni(seed, channels, size, offset):
    """Pairs are adjacent along the entire reduction axis, as ONNX Runtime packs it."""
    weight, bias = make_conv_weights(np.random.default_rng(seed), 16, channels, size)
    editor = create_graph_editor(["y"], x=(channels, 4, 4))
    editor.add_conv("y", "x", weight + np.float32(offset), bias)
    graph = insert_qdq(editor.build_graph(), CalibrationStatistics({"x": (0, 1)}, {"x": np.zeros(channels)}), ["y"])
    int8_weight = (
        graph.constants[graph.producers["y/weight"].inputs[0]].transpose(0, 2, 3, 1).reshape(16, -1).astype(int)
    )
    pairs = np.pad(int8_weight, [(0, 0), (0, int8_weight.shape[1] % 2)]).reshape(16, -1, 2)
    assert 255 * np.abs(pairs.sum(2)).max() < 2**15 and np.abs(int8_weight).max(1).min() >= 63


@pytest.mark.parametrize("transform", [lambda graph: graph, convert_input_to_uint8])
def test_cpu_form_has_integer_layers_and_preserves_masks(transform):
    fp32_graph = transform(make_small_graph())
    graph = quantize_graph(fp32_graph, ["block1.a"])
    cpu_graph = to_cpu_form(graph)
    float_layers = [conv.name for conv in cpu_graph.find_nodes("Conv") if conv.inputs[1] in cpu_graph.constants]
    assert [name for name in float_layers if "block" in name] == ["block1.a"]
    # The input of the FP16 layer is also computed in floating point.
    assert cpu_graph.get_sole_consumer("block0.b", "Add") and len(graph.metadata.int8_layers) == 8
    expected = run_graph(fp32_graph, make_synthetic_pixels(2))["P_3"]
    for variant in (graph, cpu_graph):
        assert 1e-5 < np.abs(run_graph(variant, make_synthetic_pixels(2))["P_3"] - expected).mean() < 0.008


def test_fp16_values_are_rounded_when_quantized():
    """Must hold for every ONNX Runtime version."""
    editor = GraphEditor(Graph((), {}, {"x": TensorSpec(np.dtype(np.float16), (5,))}, ("y",)))
    editor.add_node("QuantizeLinear", "y", "x", np.array(1, np.float16), np.zeros((), np.int8))
    session = create_onnx_session(serialize_graph(quantize_from_fp32(editor.build_graph())))
    assert session.run(None, {"x": np.float16([0.4, 0.6, 2.7, -0.9, 200])})[0].tolist() == [0, 1, 3, -1, 127]


def test_int8_layer_followed_by_max_pool():
    """This occurs in Res2Net's stem, which has too few channels for INT8 in the narrow test network."""
    rng, editor = np.random.default_rng(0), create_graph_editor(["P_3"], image=(3, 352, 352))
    x = editor.add_conv("stem", "image", *make_conv_weights(rng, 16, 3, 16), strides=[16, 16], pads=[0] * 4)
    x = editor.add_node("Relu", "a/relu", editor.add_conv("a", x, *make_conv_weights(rng, 16, 16, 3)))
    x = editor.add_node("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    editor.add_node("Sigmoid", "P_3", editor.add_conv("b", x, *make_conv_weights(rng, 16, 16, 1)))
    fp32_graph = editor.build_graph().replace_metadata(info=make_small_graph().info).replace_info(outputs=("P_3",))
    actual, expected = (
        run_graph(variant, make_synthetic_pixels(1))["P_3"]
        for variant in (to_cpu_form(lower_to_precision(fp32_graph, "int8")), fp32_graph)
    )
    assert 0 < np.abs(actual - expected).mean() < 0.008


def test_row_sampling_approximates_histogram_and_preserves_extremes():
    editor = create_graph_editor(["y"], image=(3, 352, 352))
    editor.add_node("Neg", "y", "image")
    pixels = np.random.default_rng(0).integers(100, 150, (5, 352, 352, 3), np.uint8)
    pixels[0, 1, 7] = 255  # Image 0 is sampled at rows 0, 5, 10 and so on.
    values = -to_model_input(pixels, "float")
    statistics = collect_tensor_statistics(
        editor.build_graph().replace_metadata(info=make_small_graph().info), pixels, ["y"]
    )["y"]
    assert get_peak_magnitude(statistics.counts) == pytest.approx(np.abs(values).max(), rel=0.004)
    assert np.abs(statistics.counts - compute_histogram(values)).sum() < 0.03 * values.size
    np.testing.assert_allclose(statistics.means, values.mean((0, 2, 3), np.float64), atol=0.005)


def test_input_peak_is_exact():
    pixels = make_synthetic_pixels(3)
    assert measure_peak_magnitudes(make_small_graph(), pixels)["image"] == np.abs(to_model_input(pixels, "float")).max()
