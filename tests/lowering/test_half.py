from dataclasses import replace

import numpy as np
import pytest

from errnet_trt.backends.onnxruntime.session import create_onnx_session
from errnet_trt.graph.interface import convert_input_to_uint8
from errnet_trt.graph.ir import GraphEditor, make_int64_array, to_proto
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.lowering.half import find_fp16_unsafe_nodes, generate_probe_images, to_half
from errnet_trt.lowering.ranges import list_activations
from tests.support.models import make_small_graph, make_synthetic_pixels, run_graph


def find_overflows(graph):
    """Requesting every tensor as an output makes ONNX Runtime store each in its declared dtype, as a GPU would."""
    names = tuple(name for name in list_activations(graph) if name != "image")
    session = create_onnx_session(to_proto(replace(graph, outputs=names)).SerializeToString())
    values = session.run(None, {"image": to_model_input(make_synthetic_pixels(2), graph.info.input)})
    return [name for name, value in zip(names, values) if not np.isfinite(value).all()]


def test_overflowing_product_stays_in_fp32():
    graph = make_small_graph(gain=600)
    assert "product" in find_overflows(to_half(graph, []))
    keep_fp32 = find_fp16_unsafe_nodes(graph, generate_probe_images())
    assert {"product", "mix"} <= set(keep_fp32) and "stem" not in keep_fp32
    assert find_overflows(to_half(graph, keep_fp32)) == []
    actual, expected = (
        run_graph(variant, make_synthetic_pixels(2))["P_3"] for variant in (to_half(graph, keep_fp32), graph)
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_underflowing_product_stays_in_fp32():
    assert "product" in find_fp16_unsafe_nodes(make_small_graph(gain=0.002), generate_probe_images())


@pytest.mark.parametrize(("gain", "stays_fp32"), [(1, False), (100, True)])
def test_large_attention_scores_stay_in_fp32(gain, stays_fp32):
    edit = GraphEditor(replace(make_small_graph(), outputs=("attention",)))
    rows = edit.add_node("Reshape", "rows", "stem", make_int64_array(-1, 16, 484))
    edit.add_node("Softmax", "attention", edit.add_node("Mul", "scores", rows, np.array(gain, np.float32)))
    assert ("attention" in find_fp16_unsafe_nodes(edit.build_graph(), generate_probe_images())) == stays_fp32


@pytest.mark.parametrize("transform", [lambda graph: graph, convert_input_to_uint8])
def test_in_range_graph_converts_to_fp16_with_same_interface(transform):
    graph = transform(make_small_graph())
    half = to_half(graph, find_fp16_unsafe_nodes(graph, generate_probe_images()))
    assert {half.specs[conv.name].dtype for conv in half.find_nodes("Conv")} == {np.dtype(np.float16)}
    assert all(half.specs[name] == graph.specs[name] for name in ("image", *graph.outputs))
