import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from errnet_trt import Refusal
from errnet_trt.artifacts.graph import GraphFile
from errnet_trt.backends.onnxruntime.runner import OnnxRunner
from errnet_trt.datasets.pairs import find_pairs, get_category
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.inference.models import open_trained_model
from errnet_trt.lowering import calibration
from errnet_trt.lowering.calibration import select_calibration_images
from errnet_trt.runners import open_runner
from errnet_trt.workflows import build as workflow
from errnet_trt.workflows.evaluate import score_runner
from tests.support.models import link_project, make_small_graph, make_synthetic_pixels, run_cli, write_dataset

INT8_PATH = Path("export/errnet.int8.onnx")


def test_selection_is_seeded_stratified_and_disjoint_from_held_out():
    write_dataset("set/Train", 44, name="COD10K-CAM-1-Aquatic-3-Crab-{}")
    for seed in range(4):
        Path(f"set/Train/Imgs/COD10K-CAM-1-Aquatic-3-Crab-{seed}.jpg").rename(
            f"set/Train/Imgs/COD10K-CAM-3-Flying-{seed}-Rare{seed}-1.jpg"
        )
    write_dataset("set/Test", 2)
    selection, same_seed, other_seed = (select_calibration_images(Path("set"), 16, seed) for seed in (0, 0, 1))
    assert selection == same_seed and selection.digest != other_seed.digest
    assert (len(selection.calibration), len(selection.held_out)) == (16, 5)
    assert not set(selection.calibration) & set(selection.held_out)
    paths = [sample.source for sample in selection.calibration + selection.held_out]
    assert len(Counter(map(get_category, paths))) == 5 and {path.parent for path in paths} == {Path("set/Train/Imgs")}


UNUSABLE_IMAGE_FACTORIES = {
    "blank": lambda rng: np.full((99, 99, 3), rng.integers(255), np.uint8),
    "noise": lambda rng: rng.integers(0, 255, (352, 352, 3), np.uint8),
    "a mask": lambda rng: np.kron(rng.random((4, 4)) > 0.5, np.ones((88, 88), bool)),
    "a duplicate": lambda rng: np.kron(
        np.random.default_rng(0).integers(0, 255, (9, 9), np.uint8), np.ones((9, 9), np.uint8)
    ),
}


@pytest.mark.parametrize("reason", UNUSABLE_IMAGE_FACTORIES)
def test_unusable_calibration_images_are_rejected(reason):
    rng = np.random.default_rng(0)
    for index in range(20):
        Image.fromarray(UNUSABLE_IMAGE_FACTORIES[reason](rng)).save(f"{index}.png")
    with pytest.raises(Refusal, match=f"too few.* is {reason}"):
        select_calibration_images(Path(), 16, 0)


def test_int8_build_requires_calibration_images(small_graph_path):
    Path("none").mkdir()
    assert "--calib" in run_cli("build --int8", 1).stderr
    assert "no photos" in run_cli("build --int8 --calib none", 1).stderr
    assert not INT8_PATH.exists()


def test_cpu_form_is_a_standalone_model(small_graph_path, synthetic_dataset, no_gpu):
    cpu_path, pixels = Path("export/errnet.cpu.int8.onnx"), make_synthetic_pixels(1)
    assert str(cpu_path) in run_cli(f"build --int8 --graph-only --calib {synthetic_dataset} --calib-photos 16").stdout
    expected = open_runner(INT8_PATH).run_pixels(pixels)["P_3"]
    assert np.array_equal(open_runner(cpu_path).run_pixels(pixels)["P_3"], expected)
    with open_trained_model(None, "openvino", ["P_3"]) as runner:
        assert "openvino" in runner.runtime and np.abs(runner.run_pixels(pixels)["P_3"] - expected).mean() < 0.004
    assert "ready to run" in run_cli(f"build {cpu_path} --int8", 1).stderr
    INT8_PATH.unlink()
    assert open_trained_model(None, "auto", ["P_3"]).name == str(cpu_path)
    save_graph(make_small_graph(seed=1), small_graph_path)
    assert GraphFile(cpu_path).stale_reason


def test_ranges_are_cached_by_content(small_graph_path, synthetic_dataset, monkeypatch):
    monkeypatch.setenv("ERRNET_TRT_CACHE", "cache")
    calls, original = [], calibration.collect_tensor_statistics
    monkeypatch.setattr(calibration, "collect_tensor_statistics", lambda *args: calls.append(1) or original(*args))

    def build_int8(options):
        run_cli(f"build --int8 --graph-only {options}")
        return len(calls), GraphFile(INT8_PATH).metadata.ranges

    first_result = build_int8(f"--calib {synthetic_dataset}")
    shutil.copytree(synthetic_dataset, "copy")
    assert build_int8("--calib copy") == first_result
    call_count, ranges = build_int8("--calib copy --method max --budget-mean 0.1 --budget-flipped 0.1")
    assert call_count == 1 and ranges != first_result[1]
    for path in Path("copy/Imgs").iterdir():
        Image.open(path).rotate(180).save(path)
    assert build_int8("--calib copy")[0] == 2
    save_graph(make_small_graph(seed=1), small_graph_path)
    assert build_int8("--calib copy --budget-mean 0.1 --budget-flipped 0.1")[0] == 3


def test_over_budget_graph_keeps_only_sensitive_layer_in_fp16(small_graph_path, synthetic_dataset):
    save_graph(make_small_graph(outlier=300), small_graph_path)
    command = f"build --int8 --calib {synthetic_dataset} --graph-only"
    assert "meet the budget: block1.b." in run_cli(command).stdout
    metadata = GraphFile(INT8_PATH).metadata
    assert metadata.sensitive == ("block1.b",) and len(metadata.int8_layers) == 8


def test_layer_search_leaves_budget_margin_for_engine(small_graph_path, synthetic_dataset):
    command = f"build --int8 --calib {synthetic_dataset} --graph-only"
    run_cli(command)
    tight_limit = 0.008 * GraphFile(INT8_PATH).metadata.budget.utilization * 1.02
    run_cli(f"{command} --budget-mean {tight_limit} --budget-flipped {tight_limit}")
    assert GraphFile(INT8_PATH).metadata.sensitive and GraphFile(INT8_PATH).metadata.budget.utilization <= 0.9


def test_engine_slightly_over_budget_is_rebuilt_with_more_fp16_layers(
    small_graph_path, synthetic_dataset, fake_gpu, monkeypatch
):
    check_engine, excess_factors = workflow._measure_engine_parity, [1.05]

    def fail_first_check(*args):
        result = check_engine(*args)
        if excess_factors:
            difference = result.details.checked["P_3"]
            mean_abs = excess_factors.pop() * difference.tolerance.mean_abs
            result.details.checked["P_3"] = replace(difference, mean_abs=mean_abs, passed=False)
        return result

    monkeypatch.setattr(workflow, "_measure_engine_parity", fail_first_check)
    assert "using more FP16 layers" in run_cli(f"build --int8 --calib {synthetic_dataset}").stderr
    retry_metadata = GraphFile(Path("export/errnet.tensorrt.int8.onnx")).metadata
    assert retry_metadata.sensitive and not GraphFile(INT8_PATH).metadata.sensitive
    assert open_runner("engines/errnet.int8.engine").info.precision == "int8"


def test_infeasible_budget_writes_no_files(small_graph_path, synthetic_dataset):
    assert "cannot meet the budget" in run_cli(f"build --int8 --calib {synthetic_dataset} --budget-mean 1e-6", 1).stderr
    assert not INT8_PATH.exists() and not Path("engines").exists()


def test_random_weights_use_synthetic_images_and_unenforced_budget(small_graph_path):
    save_graph(make_small_graph(trained=False), small_graph_path)
    stdout = run_cli("build --int8 --budget-mean 1e-6 --graph-only").stdout
    assert "generated scenes" in stdout and "not enforced" in stdout and "OVER" in stdout


def test_engine_is_checked_against_budget(small_graph_path, synthetic_dataset, fake_gpu):
    run_cli(f"build --int8 --calib {synthetic_dataset}")
    difference = json.loads(Path("engines/errnet.int8.engine.json").read_text())["details"]["checked"]["P_3"]
    assert 0 < difference["mean_abs"] <= difference["tolerance"]["mean_abs"] == 0.008


@pytest.mark.full
def test_int8_meets_cod10k_accuracy_targets(shared_directory, trained_graph_path, no_gpu):
    """Uses the default settings, except for fewer calibration images."""
    link_project(trained_graph_path)
    run_cli(f"build --int8 --calib {shared_directory}/data/COD10K --calib-photos 64")
    graph = load_graph(INT8_PATH)
    assert len(graph.metadata.int8_layers) >= 0.75 * len(graph.find_nodes("Conv"))
    assert Path("engines/errnet.int8.engine").stat().st_size > 50e6
    pairs = find_pairs(shared_directory / "data/COD10K", "test").pairs
    fp32_scores, *int8_scores = (
        score_runner(runner, pairs)[0]
        for runner in (
            open_runner(trained_graph_path),
            open_runner(INT8_PATH),
            OnnxRunner.from_graph(graph, "as written"),
        )
    )
    assert (fp32_scores.s_measure, fp32_scores.e_measure, fp32_scores.weighted_f, fp32_scores.mae) == pytest.approx(
        (0.7285, 0.777, 0.510, 0.072), abs=5e-4
    )
    for scores in int8_scores:
        assert scores.s_measure >= fp32_scores.s_measure - 0.003 and scores.mae <= fp32_scores.mae + 0.001
