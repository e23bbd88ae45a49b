"""Tests of the tuning search, on a fake GPU with mocked timings."""

import json
from pathlib import Path

import pytest

from errnet_trt.artifacts.graph import GraphFile
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.graph import passes
from errnet_trt.lowering import tune
from tests.support.models import replace_matching_nodes, run_cli


def replace_resize_with_nearest(graph):
    return replace_matching_nodes(graph, lambda node: node.op == "Resize", attrs={"mode": "nearest"})


@pytest.fixture
def time_ratios(small_graph_path, fake_gpu, monkeypatch):
    ratios, names = [], ["merged siblings", "merged shortcuts", "resizes as matrices"]
    monkeypatch.setattr(
        passes,
        "CANDIDATE_PASSES",
        {"wrong": (replace_resize_with_nearest,)} | {name: passes.CANDIDATE_PASSES[name] for name in names},
    )
    monkeypatch.setattr(
        tune, "time_interleaved_calls", lambda *_: {"ms": [ratios.pop(0) if ratios else 1], "against_ms": [1]}
    )
    return ratios


def read_build_details(precision):
    return json.loads(Path(f"engines/errnet.{precision}.engine.json").read_text())["details"]


def test_keeps_only_faster_candidates_that_pass_parity(time_ratios):
    time_ratios += [0.1, 0.9, 1.2, 0.8, 0.995]
    stdout = run_cli("build --fp16 --tune --batch 1").stdout
    details = read_build_details("fp16")
    assert [trial["candidate"] for trial in details["tuning"] if trial["kept"]] == [
        "merged siblings",
        "four auxiliary streams",
    ]
    assert "failed parity" in details["tuning"][0]["outcome"] and "nothing to rewrite" in stdout
    assert details["aux_streams"] == 4 and details["optimization_level"] is None
    assert GraphFile(Path("export/errnet.tuned.fp16.onnx")).metadata.passes == ("merge_siblings",)


def test_layers_stay_fp16_where_int8_is_slower(time_ratios, synthetic_dataset, monkeypatch):
    monkeypatch.setattr(passes, "CANDIDATE_PASSES", {})
    time_ratios += [0.5]
    run_cli(f"build --int8 --tune --calib {synthetic_dataset}")
    assert (
        read_build_details("int8")["tuning"][0]["kept"]
        and not GraphFile(Path("export/errnet.tuned.int8.onnx")).metadata.int8_layers
    )


def test_tune_requires_gpu(small_graph_path, no_gpu):
    assert "--tune needs an NVIDIA GPU" in run_cli("build --fp16 --tune", 1).stderr


@pytest.mark.gpu
@pytest.mark.skipif(not trt.list_installed_libraries(), reason="needs TensorRT")
def test_tune_records_timings_on_real_gpu(small_graph_path):
    run_cli("build --fp16 --tune --batch 1")
    assert any(trial["ms"] for trial in read_build_details("fp16")["tuning"])
