"""Frozen samples of each format version. Every later release must open them, so never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from errnet_trt import Detector, Refusal
from errnet_trt.artifacts.engine import EngineFile
from errnet_trt.artifacts.project import read_artifact
from errnet_trt.backends.fused.engine import Engine
from errnet_trt.images.png import read_metadata
from errnet_trt.model.checkpoint import read_state
from errnet_trt.runners import open_runner
from errnet_trt.workflows.parity import parity
from tests.support.models import ROOT

FORMAT_1_DIR = ROOT / "tests/data/format-1"


@pytest.mark.parametrize("name", ["tiny.onnx", "tiny.fp16.onnx", "tiny.int8.onnx"])
def test_format_1_graph_runs(name):
    with open_runner(FORMAT_1_DIR / name, "cpu") as runner:
        maps = runner.run(np.full((1, 3, 352, 352), 0.5, np.float32))["P_3"]
    np.testing.assert_allclose(maps, 1 / (1 + np.exp(-0.5)), atol=0.01)


def test_format_1_engine_and_record_load():
    engine_file = EngineFile(FORMAT_1_DIR / "tiny.fp16.fused")
    data, record = engine_file.read(), engine_file.record
    assert not engine_file.stale_reason
    assert (record.info.precision, record.batch, record.capability) == ("fp16", 1, 89)
    assert record.sources[0].path == "tiny.onnx"
    engine = Engine.from_bytes(data, FORMAT_1_DIR)
    assert [call.name for call in engine.get_schedule(1)][-1] == "P_3"
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in engine.kernels.values())


def test_format_1_checkpoint_and_mask_load():
    state, metadata = read_state(FORMAT_1_DIR / "tiny.safetensors")
    assert state["conv.weight"].tolist() == [1, 2] and metadata["arch"] == "paper"
    assert read_metadata(FORMAT_1_DIR / "mask.png")["format"] == 1


def test_newer_record_format_is_rejected():
    shutil.copytree(FORMAT_1_DIR, "copy")
    record = Path("copy/tiny.fp16.fused.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 3}))
    with pytest.raises(Refusal, match="Upgrade errnet-trt"):
        EngineFile(Path("copy/tiny.fp16.fused"))


def test_format_1_int8_record_preserves_budget():
    fields = json.loads((FORMAT_1_DIR / "tiny.fp16.fused.json").read_text())
    fields["card"]["precision"], fields["options"] = "int8", ["--int8", "--calib", "photos", "--budget-mean", "0.02"]
    Path("old.engine.json").write_text(json.dumps(fields))
    limits = EngineFile(Path("old.engine")).info.limits.mask
    assert (limits.mean_abs, limits.flipped) == (0.02, 0.008)


@pytest.fixture
def format_2_project():
    """A project with graph and record format 2, and format 1 of `choice.json` and of the saved reference."""
    shutil.copytree(ROOT / "tests/data/format-2/project", ".", dirs_exist_ok=True)


def test_format_2_project_loads_and_passes_parity(format_2_project):
    paths = [*Path().glob("*/*.onnx"), *Path().glob("*/*.fused")]
    assert len(paths) == 5 and not any(read_artifact(path).stale_reason for path in paths)
    for path in paths:
        read_artifact(path).verify_checksum()
    assert read_artifact(Path("export/tiny.int8.onnx")).info.limits.mask.mean_abs == 0.02
    assert repr(Detector(device="cpu")).startswith("Detector: export/tiny.fp16.onnx")
    result = parity(Path("export").glob("*.onnx"), reference="reference.npz", device="cpu")
    assert result.passed and len(result.results) == 4
