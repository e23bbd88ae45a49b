"""Pruned checkpoints of each architecture, as input to the other commands."""

import json
from pathlib import Path

import numpy as np
import pytest

from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.graph.storage import load_graph
from errnet_trt.model.checkpoint import read_state, save_checkpoint
from errnet_trt.runners import open_runner
from errnet_trt.system.files import hash_file
from tests.support.fused import assert_fused_matches_onnxruntime, lower_to_precision
from tests.support.models import ROOT, run_cli
from tests.support.narrow import write_narrow_checkpoint
from tests.support.pruning import patch_pruning_limits

SAMPLE_DIRECTORY = ROOT / "tests/data/format-2"


def test_stored_pruned_checkpoint_reproduces_its_outputs():
    """These samples are frozen at format version 2. Every later release must open them, so never regenerate them."""
    with open_runner(SAMPLE_DIRECTORY / "pruned.safetensors", "cpu") as runner:
        maps = runner.run_pixels(np.indices((1, 352, 352, 3))[1:].prod(0).astype(np.uint8))
    assert runner.info.teacher == "0123456789abcdef" * 4
    for name, expected in json.loads((SAMPLE_DIRECTORY / "pruned.json").read_text()).items():
        np.testing.assert_allclose(maps[name][0, 0, 30::96, 30::96], expected, atol=1e-3)


@pytest.mark.parametrize(
    "invalid_metadata", [{"side": "300"}, {"side": "x"}, {"widths": "{"}, {"widths": '{"resnet.conv1": [3, 99999999]}'}]
)
def test_invalid_network_metadata_is_rejected(invalid_metadata):
    state, metadata = read_state(SAMPLE_DIRECTORY / "pruned.safetensors")
    save_checkpoint(Path("bad.safetensors"), state, **metadata | invalid_metadata)
    assert "invalid network metadata" in run_cli("export --weights bad.safetensors", 1).stderr


@pytest.mark.full
@pytest.mark.skipif(not trt.list_installed_libraries(), reason="needs a TensorRT library")
@pytest.mark.parametrize(
    ("arch", "encoder", "side"),
    [
        ("released", "resnet50", 288),
        ("released", "res2net50", 352),
        ("paper", "resnet50", 352),
        ("paper", "res2net50", 224),
    ],
)
def test_pruned_checkpoint_exports_builds_and_fine_tunes(arch, encoder, side, synthetic_dataset):
    teacher = write_narrow_checkpoint(Path("teacher.safetensors"), arch, encoder)
    flops = 0.8 * (side / 352) ** 2
    with patch_pruning_limits():
        run_cli(
            f"prune {synthetic_dataset} --weights {teacher} --out p.safetensors --flops {flops} --side {side} --steps 1"
        )
    run_cli("export --weights p.safetensors")
    run_cli("build --fp16")
    run_cli(f"build --int8 --calib {synthetic_dataset} --calib-photos 16 --budget-mean 0.1 --budget-flipped 0.1")
    run_cli("parity export/errnet.onnx export/errnet.fp16.onnx")
    for precision in ("fp16", "int8"):
        graph = load_graph(Path(f"export/errnet.{precision}.onnx"))
        assert graph.info.teacher == hash_file(teacher) and convert_graph_to_steps(graph)
        assert Path(f"engines/errnet.{precision}.engine").exists()
    run_cli(f"train {synthetic_dataset} --weights p.safetensors --out t.safetensors --epochs 1 --scales 0.25")


@pytest.mark.full
@pytest.mark.parametrize("device", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fused_kernels_downscale_the_input(device, narrow_weights, synthetic_dataset, request):
    with patch_pruning_limits():
        run_cli(
            f"prune {synthetic_dataset} --weights {narrow_weights} --out p.safetensors --flops 0.15 "
            "--side 160 --steps 0"
        )
    run_cli("export --weights p.safetensors")
    if device == "fake":
        request.getfixturevalue("interpreted_gpu")
    assert_fused_matches_onnxruntime(lower_to_precision(load_graph(Path("export/errnet.onnx")), "fp16"))
