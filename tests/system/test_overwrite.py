"""The overwrite policy, and each command's use of it."""

import json
import os
import stat
from pathlib import Path

import pytest

from errnet_trt import Refusal
from errnet_trt.system.cache import hash_source_code
from errnet_trt.system.overwrite import OutputPath
from errnet_trt.workflows import build
from tests.support.models import run_cli

ANNOTATIONS = '{"images": [], "annotations": [], "results": []}'


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("annotations.json", "eval missing --json annotations.json"),
        ("annotations.json", "parity --json annotations.json"),
        ("annotations.json", "doctor --json annotations.json"),
        ("notes.html", "deploy --weights missing.pth --report notes.html"),
        ("export/choice.json", "deploy --weights missing.pth"),
        ("mine.onnx", "export --weights missing.pth --out mine.onnx"),
        ("export/errnet.fp16.onnx", "build --fp16 --graph-only"),
        ("engines/errnet.fp32.engine", "build --fp32"),
        ("engines/errnet.fp32.engine.json", "build --fp32"),
        ("a.training.png", "train missing --out a.safetensors"),
        ("a.pruning.png", "prune missing --weights missing.pth --out a.safetensors"),
        ("repo/errnet/config.pbtxt", "package export/errnet.onnx --out repo"),
    ],
)
def test_foreign_file_is_rejected_before_processing(small_graph_path, fake_gpu, name, command):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(ANNOTATIONS)
    assert " exists, and " in run_cli(command, 1).stderr and Path(name).read_text() == ANNOTATIONS


def test_json_replaces_foreign_file_with_overwrite_then_own_file_without(small_graph_path, synthetic_dataset):
    Path("a.json").write_text(ANNOTATIONS)
    for option in ("--overwrite", ""):
        run_cli(f"eval {synthetic_dataset} --maps {synthetic_dataset}/GT --json a.json {option}")
        assert json.loads(Path("a.json").read_text())["results"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_file_created_after_first_check_is_preserved(overwrite):
    output = OutputPath(Path("a.txt"), "--out", overwrite)
    Path("a.txt").write_text("mine")
    with pytest.raises(Refusal, match="--out"):
        output.write_bytes(b"result")
    assert os.listdir() == ["a.txt"] and Path("a.txt").read_text() == "mine"  # noqa: PTH208


def test_input_and_directory_are_never_replaced():
    Path("a.txt").write_text("input")
    Path("link.txt").symlink_to("a.txt")
    for name, cause in (("link.txt", "is an input"), (".", "not a regular file")):
        with pytest.raises(Refusal, match=cause):
            OutputPath(Path(name), "--out", True, inputs=["a.txt"])


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o666])
def test_symbolic_link_is_followed_and_mode_is_preserved(mode):
    Path("target").write_text("old")
    Path("target").chmod(mode)
    Path("link").symlink_to("target")
    OutputPath(Path("link"), "--out", True).write_bytes(b"new")
    assert Path("target").read_text() == "new" and stat.S_IMODE(Path("target").stat().st_mode) == mode


def test_backend_code_change_invalidates_engine(small_graph_path, fake_gpu, monkeypatch):
    def get_engine_inode():
        return build.build(reuse=True).engine.stat().st_ino

    inode = get_engine_inode()
    assert get_engine_inode() == inode
    monkeypatch.setattr(build, "hash_source_code", lambda *_: "another builder")
    assert get_engine_inode() != inode


def test_code_version_of_a_missing_directory_raises():
    with pytest.raises(ValueError, match="missing"):
        hash_source_code("images", "missing")
