import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errnet_trt.backends.onnxruntime.session import create_onnx_session
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.backends.tensorrt.builder import build_plan
from errnet_trt.errors import Unavailable
from errnet_trt.graph import passes
from errnet_trt.graph.cpu_form import to_cpu_form
from errnet_trt.graph.interface import convert_input_to_uint8, select_outputs
from errnet_trt.graph.ir import make_int64_array, to_proto
from errnet_trt.graph.passes.resizes import resize_by_matrices
from errnet_trt.graph.trace import _convert_slices_to_splits
from errnet_trt.system.cuda import select_gpu
from tests.support.fused import lower_to_precision
from tests.support.models import (
    add_resize_node,
    create_graph_editor,
    make_conv_weights,
    make_small_graph,
    make_synthetic_pixels,
    run_graph,
)

quick_settings = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def assert_same_outputs(original, rewritten):
    feeds = {
        name: np.random.default_rng(1).standard_normal((2, *spec.shape[1:]), np.float32)
        for name, spec in original.inputs.items()
    }
    expected, actual = (
        create_onnx_session(to_proto(graph).SerializeToString()).run(None, feeds) for graph in (original, rewritten)
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=3e-5)


def count_weights(graph):
    return sum(value.size for value in graph.constants.values())


def is_full_size(graph):
    return count_weights(graph) > 1e7


@pytest.fixture(scope="module", params=["unoptimized_graph", pytest.param("full_width_graph", marks=pytest.mark.full)])
def network(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def expected_outputs(network):
    return run_graph(network, make_synthetic_pixels(2))


@pytest.mark.parametrize(
    "last_index", range(len(passes.DEFAULT_PASSES)), ids=[graph_pass.__name__ for graph_pass in passes.DEFAULT_PASSES]
)
def test_default_pass_applies_and_preserves_outputs(network, expected_outputs, last_index):
    graph = passes.apply_passes(network, passes.DEFAULT_PASSES[: last_index + 1])
    assert graph.metadata.passes[-1] == passes.DEFAULT_PASSES[last_index].__name__
    for name, actual in run_graph(graph, make_synthetic_pixels(2)).items():
        np.testing.assert_allclose(actual, expected_outputs[name], atol=5e-5)


def test_drop_dead_taps_removes_expected_weight_count(network):
    out_channels, in_channels = (512, 2048) if is_full_size(network) else (64, 256)
    assert count_weights(network) - count_weights(passes.drop_dead_taps(network)) == 2 * 8 * out_channels * in_channels


def test_passes_skip_graphs_without_a_match():
    assert passes.apply_passes(make_small_graph(), passes.DEFAULT_PASSES).metadata.passes == ()


@quick_settings
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 7))
def test_taps_are_dropped_only_when_dead(height, width, dilation):
    edit = create_graph_editor(["y"], x=(3, height, width))
    edit.add_conv(
        "y", "x", *make_conv_weights(np.random.default_rng(0), 2, 3, 3), dilations=[dilation] * 2, pads=[dilation] * 4
    )
    rewritten = passes.drop_dead_taps(original := edit.build_graph())
    assert (count_weights(rewritten) < count_weights(original)) == (dilation >= max(height, width))
    assert_same_outputs(original, rewritten)


@quick_settings
@given(st.integers(2, 7), st.integers(1, 4), st.permutations(range(4)))
def test_pyramid_passes_handle_any_size_and_branch_order(side, dilation, order):
    rng, edit = np.random.default_rng(0), create_graph_editor(["y"], x=(3, side, side))
    pooled = add_resize_node(edit, "pooled", edit.add_node("ReduceMean", "mean", "x", make_int64_array(2, 3)), side)
    branches = [
        pooled,
        *(
            edit.add_node("Relu", f"r{i}", edit.add_conv(f"c{i}", "x", *make_conv_weights(rng, 3, 3, size)))
            for i, size in enumerate((1, 3, 1))
        ),
    ]
    concatenated = edit.add_node("Concat", "all", *(branches[i] for i in order), axis=1)
    edit.add_conv("y", concatenated, *make_conv_weights(rng, 2, 12, 3), dilations=[dilation] * 2, pads=[dilation] * 4)
    rewritten = passes.merge_concatenated_siblings(passes.fold_pooled_branch(original := edit.build_graph()))
    assert (
        not rewritten.find_nodes("Resize")
        and "c1" in rewritten.producers
        and not {"c0", "c2"} & rewritten.producers.keys()
    )
    assert_same_outputs(original, rewritten)


@quick_settings
@given(st.integers(1, 5), st.integers(1, 5), st.sampled_from([0.25, 0.5, 2, 8]))
def test_resize_by_matrices_preserves_outputs(height, width, scale):
    edit = create_graph_editor(["y"], x=(1, 4 * height, 4 * width))
    add_resize_node(edit, "y", "x", scale)
    rewritten = resize_by_matrices(original := edit.build_graph())
    assert not rewritten.find_nodes("Resize")
    assert_same_outputs(original, rewritten)


def test_single_output_uint8_graph_preserves_output(network, expected_outputs):
    graph = convert_input_to_uint8(select_outputs(network, ["P_3"]))
    assert graph.info.outputs == ("P_3",) and "sea.conv_out" not in graph.producers
    np.testing.assert_allclose(run_graph(graph, make_synthetic_pixels(2))["P_3"], expected_outputs["P_3"], atol=5e-5)


@pytest.mark.parametrize("name", passes.CANDIDATE_PASSES)
def test_candidate_pass_applies_and_preserves_outputs(network, expected_outputs, name):
    graph = passes.apply_passes(network, passes.DEFAULT_PASSES + passes.CANDIDATE_PASSES[name])
    if is_full_size(network) or not any(
        "long_sums" in graph_pass.__name__ for graph_pass in passes.CANDIDATE_PASSES[name]
    ):
        assert graph.metadata.passes[len(passes.DEFAULT_PASSES) :] == tuple(
            graph_pass.__name__ for graph_pass in passes.CANDIDATE_PASSES[name]
        )
    for output, actual in run_graph(graph, make_synthetic_pixels(2)).items():
        np.testing.assert_allclose(actual, expected_outputs[output], atol=5e-5)


@pytest.mark.skipif(not trt.list_installed_libraries(), reason="needs a TensorRT library")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_graph_with_all_candidate_passes_builds(network, expected_outputs, precision):
    rewrites = (graph_pass for group in reversed(passes.CANDIDATE_PASSES.values()) for graph_pass in group)
    graph = passes.apply_passes(network, (*passes.DEFAULT_PASSES, *rewrites))
    np.testing.assert_allclose(run_graph(graph, make_synthetic_pixels(2))["P_3"], expected_outputs["P_3"], atol=5e-5)
    lowered = lower_to_precision(graph, precision)
    for form in (lowered, to_cpu_form(lowered)) if precision == "int8" else (lowered,):
        assert np.abs(run_graph(form, make_synthetic_pixels(2))["P_3"] - expected_outputs["P_3"]).mean() < (
            0.008 if is_full_size(network) else 0.02
        )
    try:
        assert len(build_plan(to_proto(lowered).SerializeToString(), lowered.info, 2, select_gpu("auto")).data) > (
            50e6 if is_full_size(network) else 1e6
        )
    except Unavailable as error:
        pytest.skip(str(error))


@quick_settings
@given(st.sampled_from([1, 3, 5, 7]), st.integers(1, 5), st.integers(1, 5))
def test_space_to_depth_handles_any_kernel_and_input_size(size, height, width):
    edit = create_graph_editor(["y"], x=(3, 2 * height, 2 * width))
    edit.add_conv("y", "x", *make_conv_weights(np.random.default_rng(0), 4, 3, size), strides=[2, 2])
    rewritten = passes.stem_space_to_depth(original := edit.build_graph())
    assert rewritten.find_nodes("SpaceToDepth")
    assert_same_outputs(original, rewritten)


@pytest.mark.parametrize(
    ("bounds", "split_count"), [([(4, 7), (0, 4)], 1), ([(0, 3), (4, 7)], 0), ([(0, 3), (3, 6)], 0)]
)
def test_slices_become_split_only_if_they_partition_input(bounds, split_count):
    edit = create_graph_editor(["y"], x=(7, 2, 2))
    slices = [
        edit.add_node("Slice", f"s{start}", "x", *map(make_int64_array, (start, end, 1, 1))) for start, end in bounds
    ]
    edit.add_node("Concat", "y", *slices, axis=1)
    rewritten = _convert_slices_to_splits(original := edit.build_graph())
    assert (len(rewritten.find_nodes("Split")), len(rewritten.find_nodes("Slice"))) == (
        split_count,
        2 - 2 * split_count,
    )
    assert_same_outputs(original, rewritten)
