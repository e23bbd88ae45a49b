"""`export --input photo`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from errnet_trt import Refusal
from errnet_trt.datasets.samples import Sample
from errnet_trt.graph import dynamic_resize
from errnet_trt.graph.interface import NCHW_IMAGE
from errnet_trt.graph.ir import serialize_graph
from errnet_trt.graph.storage import save_graph
from errnet_trt.measure.compare import are_all_within_tolerance
from errnet_trt.measure.reference import Reference
from errnet_trt.runners import open_runner
from errnet_trt.workflows.export import rewrite_graph
from tests.support.models import make_small_graph, read_image_array, run_cli
from tests.support.third_party_runtimes import RUNTIME_LOADERS


def make_photo_graph():
    return rewrite_graph(make_small_graph(), input="photo")


@pytest.fixture
def photo_graph_path():
    return save_graph(make_photo_graph(), Path("export/photo.onnx")).path


@pytest.fixture(scope="module", params=RUNTIME_LOADERS)
def resize_runtime(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("resize") / "resize.onnx"
    path.write_bytes(
        serialize_graph(dynamic_resize.add_dynamic_resize(make_photo_graph()).extract_subgraph([NCHW_IMAGE]))
    )
    return request.param, RUNTIME_LOADERS[request.param](path, [NCHW_IMAGE])


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(height=st.integers(1, 1200), width=st.integers(1, 1200))
def test_resize_matches_pillow_in_every_runtime(resize_runtime, height, width):
    """On noise, any other filter differs by tens of gray levels. OpenVINO may compute in BF16."""
    runtime, run_resize = resize_runtime
    pixels = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
    expected = np.stack([Image.fromarray(image).resize((352, 352), Image.Resampling.BILINEAR) for image in pixels])
    assert np.abs(run_resize(pixels)[0].transpose(0, 2, 3, 1) - expected).max() <= (4 if runtime == "openvino" else 1)


def test_parity_check_detects_incorrect_resize(small_graph_path, photo_graph_path, synthetic_dataset, monkeypatch):
    reference = Reference.from_runner(
        open_runner(small_graph_path), [Sample(path) for path in sorted(synthetic_dataset.glob("Imgs/*"))[:2]]
    )
    assert all(
        are_all_within_tolerance(reference.compare_runner(open_runner(photo_graph_path, device)))
        for device in ("cpu", "openvino")
    )
    add_rounding = dynamic_resize._add_rounding

    def add_biased_rounding(edit, output, x):
        return add_rounding(edit, output, edit.add_node("Add", f"{x}+", x, np.float32(4)))

    monkeypatch.setattr(dynamic_resize, "_add_rounding", add_biased_rounding)
    assert not are_all_within_tolerance(
        reference.compare_runner(open_runner(save_graph(make_photo_graph(), photo_graph_path).path))
    )


def test_commands_accept_photo_graph_or_report_reason(small_graph_path, photo_graph_path, synthetic_dataset):
    assert "--graph-only" in run_cli(f"build {photo_graph_path} --fp16", 1).stderr
    run_cli(f"build {photo_graph_path} --fp16 --graph-only")
    run_cli(f"build {photo_graph_path} --int8 --graph-only --calib {synthetic_dataset} --calib-photos 16")
    source = synthetic_dataset / "Imgs/scene-0.jpg"
    run_cli(f"predict {source} --model {small_graph_path} --out expected")
    for model in sorted(photo_graph_path.parent.glob("photo*")):
        dims = onnx.load(model).graph.input[0].type.tensor_type.shape.dim
        assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", "height", "width", 3]
        run_cli(f"predict {source} --model {model} --out {model.stem}")
        assert (
            np.abs(
                read_image_array(f"{model.stem}/scene-0.png") - read_image_array("expected/scene-0.png").astype(int)
            ).mean()
            < 2
        )
        with open_runner(model, "cpu") as runner:
            assert (
                np.abs(
                    runner.run(read_image_array(source)[None])["P_3"]
                    - runner.run(Sample(source).load_pixels()[None])["P_3"]
                ).mean()
                < 0.008
            )
    with pytest.raises(Refusal, match=r"takes uint8 \[batch, height, width, 3\]"):
        open_runner(photo_graph_path).run(np.zeros((1, 0, 5, 3), np.uint8))
    run_cli(f"bench {photo_graph_path} --seconds 0.01")
    run_cli("package export/photo.int8.onnx --out repo")
    assert "dims: [-1, -1, 3]" in Path("repo/errnet/config.pbtxt").read_text()
    assert "photo/shape" in {node.name for node in onnx.load("repo/errnet/1/model.onnx").graph.node}


@pytest.mark.full
def test_trained_photo_graph_passes_parity(shared_directory, trained_weights):
    run_cli(f"export --weights {trained_weights} --input photo --out photo.onnx")
    Path("photos").mkdir()
    for path in sorted((shared_directory / "data/COD10K/Test/Image").iterdir())[::12]:
        Path("photos", path.name).symlink_to(path)
    run_cli("parity photo.onnx --images photos --json parity.json")
    assert json.loads(Path("parity.json").read_text())["results"][0]["outputs"]["P_3"]["mean_abs"] < 5e-4
