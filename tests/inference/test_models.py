"""Model selection when no model is named."""

import os
from pathlib import Path

import pytest

from errnet_trt import Detector, Refusal
from errnet_trt.artifacts.project import SELECTION_PATH, ModelSelection, read_artifact
from errnet_trt.graph.storage import save_graph
from errnet_trt.inference.models import open_trained_model
from tests.support.models import make_small_graph, run_cli

FP16, INT8, ENGINE = "export/errnet.fp16.onnx", "export/errnet.int8.onnx", "engines/errnet.fp16.engine"


def get_default_model(device="auto"):
    with open_trained_model(None, device, ["P_3"]) as runner:
        return runner.name


def write_selection(model, *rejected, on_gpu=False):
    digests = {name: read_artifact(Path(name)).digest for name in (model, *rejected)}
    ModelSelection(model, digests[model], on_gpu, {digests[name]: name for name in rejected}).write()


@pytest.mark.parametrize("older_stem", ["errnet", "other"])
def test_different_weights_raise_regardless_of_mtime(small_graph_path, older_stem):
    save_graph(make_small_graph(seed=1), Path("export/other.onnx"))
    os.utime(f"export/{older_stem}.onnx", (0, 0))
    with pytest.raises(Refusal, match=r"(?s)different weights.*errnet\.onnx.*other\.onnx"):
        Detector()
    write_selection("export/other.onnx")
    assert get_default_model("cpu") == "export/other.onnx"


def test_untrained_outdated_and_pruned_models_cause_no_ambiguity(small_graph_path, no_gpu):
    run_cli("build --fp16 --graph-only")
    save_graph(make_small_graph(seed=1), small_graph_path)
    save_graph(make_small_graph(seed=2, trained=False), Path("export/a.onnx"))
    save_graph(make_small_graph(seed=3).replace_info(teacher="small-1"), Path("export/b.onnx"))
    assert get_default_model() == str(small_graph_path)
    small_graph_path.unlink()
    Path(FP16).unlink()
    assert "pruned" in repr(Detector())


def test_selected_model_is_used_and_rejected_model_is_not(small_graph_path, synthetic_dataset, fake_gpu, caplog):
    run_cli("build --fp16")
    run_cli(f"build --int8 --calib {synthetic_dataset}")
    assert (get_default_model(), get_default_model("cpu")) == (ENGINE, INT8)
    write_selection("engines/errnet.int8.engine", INT8, on_gpu=True)
    assert (get_default_model(), get_default_model("cpu")) == ("engines/errnet.int8.engine", str(small_graph_path))
    write_selection(FP16, ENGINE)
    assert (get_default_model(), get_default_model("cpu")) == ("engines/errnet.int8.engine", FP16)
    save_graph(make_small_graph(seed=1), small_graph_path)
    assert get_default_model("cpu") == str(small_graph_path) and "which deploy selected" in caplog.text


def test_cpu_fallback_selects_int8(small_graph_path, synthetic_dataset, fake_gpu, caplog):
    if fake_gpu.has_gpu:
        pytest.skip("CUDA initializes on this machine")
    run_cli("build --fp16 --graph-only")
    run_cli(f"build --int8 --calib {synthetic_dataset} --graph-only")
    assert get_default_model() == INT8 and "runs on the CPU" in caplog.text
    with pytest.raises(Refusal, match="onnxruntime-gpu"):
        get_default_model("cuda")


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": 9}'])
def test_invalid_selection_file_raises(small_graph_path, content):
    SELECTION_PATH.write_text(content)
    with pytest.raises(Refusal, match=r"choice\.json"):
        get_default_model()
