"""Export, build, parity and fused backend tests for architectures and encoders other than `released` on ResNet-50."""

import json
from pathlib import Path

import pytest

from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.errors import Unavailable
from errnet_trt.graph import passes
from errnet_trt.graph.storage import load_graph
from errnet_trt.workflows import parity
from errnet_trt.workflows.build import build
from errnet_trt.workflows.export import export
from tests.support.fused import assert_fused_matches_onnxruntime, lower_to_precision
from tests.support.models import link_project, make_synthetic_pixels, run_cli, run_graph

FULL_WIDTH = pytest.param("paper res2net50 full-width", marks=pytest.mark.full)


@pytest.fixture(scope="module", params=["paper resnet50", "released res2net50", "paper res2net50", FULL_WIDTH])
def export_result(request, tmp_path_factory):
    arch, encoder = request.param.split()[:2]
    return export(arch=arch, encoder=encoder, out=tmp_path_factory.mktemp("arch") / "errnet.onnx")


@pytest.mark.skipif(not trt.list_installed_libraries(), reason="needs a TensorRT library")
def test_build_parity_and_bench(export_result, monkeypatch, request):
    if not (is_full_width := request.node.get_closest_marker("full")):
        request.getfixturevalue("relaxed_tolerances")
    monkeypatch.setattr(parity, "SYNTHETIC_IMAGE_COUNT", 4)
    link_project(export_result.path)
    assert "drop_dead_taps" in export_result.passes
    build(precision="fp16")
    try:
        built = build(precision="int8")
        min_fraction = (
            0.75 if is_full_width else 0.3
        )  # Many of the narrow network's layers have fewer than 16 channels.
        assert len(built.metadata.int8_layers) >= min_fraction * built.convolutions
    except Unavailable as error:
        assert "cannot build INT8" in str(error)
    run_cli("parity --json parity.json")
    run_cli("bench export/errnet.int8.onnx --seconds 0.01")
    results = json.loads(Path("parity.json").read_text())["results"]
    assert {result["precision"] for result in results} == {"fp32", "fp16", "int8"}


def test_candidate_passes_preserve_outputs(export_result):
    graph = load_graph(export_result.path)
    rewritten = passes.apply_passes(
        graph, (graph_pass for group in reversed(passes.CANDIDATE_PASSES.values()) for graph_pass in group)
    )
    expected = run_graph(graph, make_synthetic_pixels(1))
    assert len(rewritten.metadata.passes) > len(graph.metadata.passes) + 2
    for name, actual in run_graph(rewritten, make_synthetic_pixels(1)).items():
        assert abs(actual - expected[name]).max() < 5e-5


@pytest.mark.parametrize("device", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fused_backend_matches_onnxruntime(export_result, device, request):
    if device == "fake":
        request.getfixturevalue("interpreted_gpu")
    use_int8 = (export_result.info.arch, export_result.info.encoder) == ("paper", "res2net50")
    assert_fused_matches_onnxruntime(lower_to_precision(load_graph(export_result.path), "int8" if use_int8 else "fp16"))
