import hashlib
import json
import os
from pathlib import Path

import onnx
import pytest
from onnx import helper

from errnet_trt import Refusal
from errnet_trt.artifacts.graph import GraphFile
from errnet_trt.contract import OUTPUTS
from errnet_trt.graph.storage import load_graph
from tests.support.models import run_cli


def get_shape(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_default_graph_satisfies_contract(random_weights_project):
    onnx.checker.check_model(random_weights_project, full_check=True)
    model = onnx.load(random_weights_project, load_external_data=False)
    assert [(value.name, get_shape(value)) for value in model.graph.input] == [("image", ["batch", 3, 352, 352])]
    assert [(value.name, get_shape(value)) for value in model.graph.output] == [
        (name, ["batch", 1, 352, 352]) for name in OUTPUTS
    ]
    assert not any(tensor.external_data for tensor in model.graph.initializer)
    metadata = {entry.key.removeprefix("errnet_trt."): json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["passes"] == list(GraphFile(random_weights_project).metadata.passes) and list(
        metadata["outputs"]
    ) == sorted(OUTPUTS)
    assert metadata["card"]["trained"] is False and metadata["preprocessing"]["mean"] == [0.485, 0.456, 0.406]


def test_trained_weights_are_recorded_and_not_overwritten_by_random_weights(narrow_weights):
    run_cli(f"export --weights {narrow_weights}")
    info = GraphFile(graph := Path("export/errnet.onnx")).info
    assert (info.weights, info.weights_sha256) == (
        narrow_weights.name,
        hashlib.sha256(narrow_weights.read_bytes()).hexdigest(),
    )
    run_cli("build --fp16 --graph-only")
    original_bytes = graph.read_bytes()
    for command in ("export", "deploy", "export --weights stand-in"):
        assert "--overwrite" in run_cli(command, 1).stderr and graph.read_bytes() == original_bytes
    graph.unlink()
    assert "errnet.fp16.onnx contains trained weights" in run_cli("deploy", 1).stderr
    run_cli("export --overwrite")
    assert not GraphFile(graph).info.trained


def test_export_options_are_applied():
    assert "untrained" in run_cli("export --no-optimize --input uint8 --outputs 'p_3, P_e' --out a/lean.onnx").stdout
    graph = load_graph(Path("a/lean.onnx"))
    assert graph.metadata.passes == () and graph.outputs == ("P_e", "P_3")
    assert graph.inputs["image"] == ("uint8", (-1, 352, 352, 3))
    assert list(Path("a").iterdir()) == [Path("a/lean.onnx")]


@pytest.mark.parametrize(
    ("command", "exit_code"), [("--outputs P_9", 2), ("--weights ''", 2), ("--weights none.pth", 1), ("--out w.pth", 1)]
)
def test_invalid_options_write_no_files(command, exit_code):
    assert run_cli(f"export {command}", exit_code).stderr.strip()
    assert not list(Path().iterdir())


@pytest.mark.parametrize("fraction", [0, 0.001, 0.6, 0.999])
def test_truncated_graph_is_rejected(small_graph_path, fraction):
    os.truncate(small_graph_path, int(small_graph_path.stat().st_size * fraction))
    with pytest.raises(Refusal, match="errnet-trt export"):
        load_graph(small_graph_path)


def test_newer_format_is_rejected(small_graph_path):
    model = onnx.load(small_graph_path)
    helper.set_model_props(
        model, {entry.key: entry.value for entry in model.metadata_props} | {"errnet_trt.format": "3"}
    )
    onnx.save(model, small_graph_path)
    with pytest.raises(Refusal, match="format version 3"):
        load_graph(small_graph_path)
