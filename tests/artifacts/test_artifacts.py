"""Artifact integrity, staleness and path privacy."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from errnet_trt import Refusal
from errnet_trt.artifacts.engine import EngineFile
from errnet_trt.artifacts.graph import CHECKSUM_KEY, GraphFile
from errnet_trt.artifacts.provenance import find_checkpoint
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.lowering import lower
from errnet_trt.runners import open_runner
from errnet_trt.system.files import hash_file
from tests.support.models import ROOT, make_small_graph, make_synthetic_pixels, run_cli

FP16_GRAPH = Path("export/errnet.fp16.onnx")


def test_zeroed_bytes_are_detected_at_any_offset(small_graph_path):
    data = small_graph_path.read_bytes()
    for start in (*np.random.default_rng(0).integers(0, len(data) - 4096, 12), 0, len(data) - 4096):
        small_graph_path.write_bytes(data[:start] + bytes(4096) + data[start + 4096 :])
        for open_graph in (open_runner, load_graph):
            with pytest.raises(Refusal, match="Copy it again"):
                open_graph(small_graph_path)
        assert "Copy it again" in run_cli(f"package {small_graph_path} --out repo", 1).stderr


def test_checksum_accepts_resaved_graph_and_rejects_edited_graph(small_graph_path):
    onnx.save(model := onnx.load(small_graph_path), small_graph_path)
    GraphFile(small_graph_path).verify_checksum()
    model.graph.name = "edited"
    onnx.save(model, small_graph_path)
    with pytest.raises(Refusal, match=CHECKSUM_KEY):
        open_runner(small_graph_path)
    assert model.metadata_props.pop().key == CHECKSUM_KEY
    onnx.save(model, small_graph_path)
    assert open_runner(small_graph_path).info.trained


def test_stale_graph_is_reported_and_not_packaged(small_graph_path, no_gpu):
    run_cli("build --fp16 --graph-only")
    status = small_graph_path.stat()
    save_graph(make_small_graph(seed=1), small_graph_path)
    os.utime(small_graph_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "older than its graph" in run_cli(f"bench {FP16_GRAPH} --seconds 0.01").stderr
    for command in (f"package {FP16_GRAPH} --out repo", f"build {FP16_GRAPH} --fp16"):
        assert "older than its graph" in run_cli(command, 1).stderr
    Path("elsewhere").mkdir()
    copy = shutil.copy(FP16_GRAPH, "elsewhere")
    assert "older" not in run_cli(f"bench {copy} --seconds 0.01").stderr
    run_cli(f"package {copy} --out repo")


def test_code_change_invalidates_fp16_graph(small_graph_path, monkeypatch):
    run_cli("build --fp16 --graph-only")
    assert "up to date" in run_cli("build --fp16 --graph-only").stderr
    monkeypatch.setattr(lower, "hash_source_code", lambda *_: "another quantizer")
    assert "up to date" not in run_cli("build --fp16 --graph-only").stderr


def test_truncated_cache_entries_are_recomputed(small_graph_path, synthetic_dataset, no_gpu, monkeypatch):
    monkeypatch.setenv("ERRNET_TRT_CACHE", "cache")
    run_cli(f"build --int8 --calib {synthetic_dataset} --graph-only")
    graph, pixels = Path("export/errnet.int8.onnx"), make_synthetic_pixels(1)
    expected = open_runner(graph, required_outputs=["P_3"]).run_pixels(pixels)
    entries = {path: path.read_bytes() for path in Path("cache").glob("c*/*")}
    assert {path.parent.name for path in entries} == {"cpu", "calibration"}
    for path, content in entries.items():
        path.write_bytes(content[: len(content) // 2])
    graph.unlink()
    assert run_cli(f"build --int8 --calib {synthetic_dataset} --graph-only").stderr.count("will be recomputed") == 2
    assert np.array_equal(open_runner(graph, required_outputs=["P_3"]).run_pixels(pixels)["P_3"], expected["P_3"])


def test_artifacts_contain_no_directory_names(synthetic_dataset, fake_gpu, tmp_path, monkeypatch):
    home = tmp_path / "home/alex"
    shutil.copytree(synthetic_dataset, home / "photos")
    save_graph(make_small_graph(), source := home / "net.onnx")
    Path("project").mkdir()
    monkeypatch.chdir("project")
    run_cli(f"build {source} --int8 --calib {home}/photos")
    assert not [path for path in Path().glob("*/*") if b"alex" in path.read_bytes()]
    save_graph(make_small_graph(seed=1), source)
    assert (
        f"build {source} --int8 --batch 8 --backend tensorrt --calib {home}/photos"
        in EngineFile(Path("engines/net.int8.engine")).stale_reason
    )


def test_format_1_checkpoint_path_is_not_propagated():
    (checkpoint := Path("alex.pth").resolve()).write_text("weights")
    old_graph = load_graph(ROOT / "tests/data/format-1/tiny.onnx")
    info = replace(old_graph.info, weights=str(checkpoint), weights_sha256=hash_file(checkpoint))
    saved = save_graph(old_graph.replace_metadata(info=info), Path("new.onnx"))
    os.chdir("..")
    assert saved.info.weights == "alex.pth" and find_checkpoint(saved.info, saved) == str(checkpoint)
