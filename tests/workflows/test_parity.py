import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from errnet_trt.artifacts.accuracy import LIMITS, Tolerance
from errnet_trt.backends.onnxruntime.runner import OnnxRunner
from errnet_trt.contract import OUTPUTS
from errnet_trt.datasets.samples import create_synthetic_samples
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.lowering.half import to_half
from errnet_trt.measure import saved_reference
from errnet_trt.measure.compare import Comparison
from errnet_trt.measure.reference import Reference
from errnet_trt.runners import open_checkpoint
from errnet_trt.workflows import parity
from tests.support.models import link_project, make_small_graph, replace_matching_nodes, run_cli
from tests.support.narrow import write_narrow_checkpoint


@pytest.fixture(autouse=True)
def small_sample_counts(monkeypatch):
    monkeypatch.setattr(parity, "SYNTHETIC_IMAGE_COUNT", 3)
    monkeypatch.setattr(parity, "_CHUNK_SIZE", 2)


@pytest.fixture(scope="module")
def reference():
    return open_checkpoint(None)


def test_differences_match_manual_calculation():
    comparison = Comparison()
    expected = np.array([[0.9, 0.6, 0.1, 0.0], [0.9, 0.9, 0.9, 0.9]]).reshape(2, 1, 1, 4)
    actual = np.array([[0.9, 0.4, 0.1, 0.1], [0.9, 0.9, 0.9, 0.9]]).reshape(2, 1, 1, 4)
    comparison.add_batch(["a", "b"], {"P_3": actual}, {"P_3": expected})
    diff = comparison.compute_differences(LIMITS["fp16"])["P_3"]
    assert (diff.max_abs, diff.mean_abs, diff.flipped, diff.iou) == pytest.approx((0.2, 0.3 / 8, 1 / 8, 5 / 6))
    assert diff.worst[0][0] == "a" and not diff.passed


def swap_outputs(graph):
    names = {"P_4": "P_3", "P_3": "P_4"}
    return replace(
        graph,
        nodes=tuple(replace(node, outputs=(names[node.name],)) if node.name in names else node for node in graph.nodes),
    )


def change_resize_mode(graph):
    return replace_matching_nodes(graph, lambda node: node.op == "Resize", attrs={"mode": "linear"})


def inject_nan(graph):
    bias = graph.producers["rru_2.ra_out"].inputs[2]
    return replace(graph, constants={**graph.constants, bias: graph.constants[bias] * np.nan})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("corrupt_graph", "expected_failures"),
    [(swap_outputs, {"P_4", "P_3"}), (change_resize_mode, set(OUTPUTS)), (inject_nan, set(OUTPUTS))],
)
def test_corrupted_graph_fails_parity(random_graph_path, reference, precision, corrupt_graph, expected_failures):
    graph = corrupt_graph(load_graph(random_graph_path))
    result = parity.check_parity(
        [OnnxRunner.from_graph(to_half(graph, []) if precision == "fp16" else graph, "corrupted")],
        reference,
        create_synthetic_samples(3),
    )[0]
    assert not result.passed and {name for name, diff in result.outputs.items() if not diff.passed} == expected_failures


def test_swapped_outputs_fail_within_tolerance():
    maps = np.full((1, 1, 9, 9), 0.1)
    comparison = Comparison()
    comparison.add_batch(["a"], {"P_3": maps + 0.001}, {"P_3": maps, "P_4": maps + 0.001})
    diff = comparison.compute_differences(LIMITS["int8"])["P_3"]
    assert (diff.passed, diff.resembles) == (False, "P_4")


def test_default_checks_runnable_models_and_reports_skipped(random_weights_project, no_gpu):
    run_cli("build --fp16")
    stdout = run_cli("parity --json p.json").stdout
    report = json.loads(Path("p.json").read_text())
    assert [(entry["model"], entry["passed"]) for entry in report["results"]] == [
        ("export/errnet.onnx", True),
        ("export/errnet.fp16.onnx", True),
    ]
    assert report["results"][0]["outputs"]["P_e"].keys() >= {"max_abs", "mean_abs", "flipped", "passed"}
    assert "Left out: engines/errnet.fp16.engine" in stdout and "untrained" in stdout and report["environment"]["cpu"]
    os.truncate("engines/errnet.fp16.engine", 10)
    Path("export/errnet.fp16.onnx").unlink()
    assert "BROKEN: engines/errnet.fp16.engine" in run_cli("parity", 1).stdout


def test_weights_mismatch_fails_parity(random_weights_project):
    write_narrow_checkpoint(Path("w.safetensors"), seed=1)
    assert "weights differ" in run_cli("parity --weights w.safetensors", 1).stdout


def test_checkpoint_is_located_from_model_metadata(narrow_graph_path, synthetic_dataset):
    link_project(narrow_graph_path)
    Path("photos").mkdir()
    os.link(synthetic_dataset / "Imgs/scene-0.jpg", "photos/a.jpg")
    assert "against narrow.safetensors" in run_cli("parity --images photos").stdout


def test_model_is_checked_against_its_build_budget(random_weights_project, fake_gpu):
    run_cli("build --int8 --budget-mean 0.3 --budget-flipped 0.2")
    for result in parity.parity(["export/errnet.int8.onnx", "engines/errnet.int8.engine"]).results:
        assert result.outputs["P_3"].tolerance == Tolerance(1.0, 0.3, 0.2)


def test_missing_or_modified_checkpoint_is_reported(small_graph_path):
    assert "not on this machine" in run_cli("parity", 1).stderr
    Path("small.pth").touch()
    assert "has changed since" in run_cli("parity", 1).stderr


def test_nan_outputs_produce_valid_json(random_weights_project):
    save_graph(inject_nan(load_graph(random_weights_project)), random_weights_project)
    assert "NaN" in run_cli("parity --json p.json", 1).stdout
    assert json.loads(Path("p.json").read_text(), parse_constant=pytest.fail)["results"][0]["passed"] is False


def test_saved_reference_checks_parity_without_pytorch(narrow_graph_path, synthetic_dataset, monkeypatch):
    monkeypatch.setattr(parity, "_DEFAULT_REFERENCE_IMAGES", 6)
    monkeypatch.setattr(parity, "_MAX_REFERENCE_BYTES", 3_000_000)
    run_cli(f"parity {narrow_graph_path} --images {synthetic_dataset} --save-reference r.npz --json saved.json")
    assert 500_000 < Path("r.npz").stat().st_size < 3_000_000
    with np.load("r.npz", allow_pickle=False) as arrays:
        assert (
            1 < len(arrays["image"]) < 6
            and str(synthetic_dataset.parent) not in f"{arrays['names']} {arrays['origin']}"
        )
    script = "import sys; sys.modules['torch'] = None; from errnet_trt.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "parity", narrow_graph_path, "--reference", "r.npz", "--json", "loaded.json"],
        check=True,
    )
    saved, loaded = (json.loads(Path(name).read_text()) for name in ("saved.json", "loaded.json"))
    assert (
        saved["results"] == loaded["results"]
        and loaded["results"][0]["passed"]
        and "of the 24 photos" in loaded["images"]
    )

    graph = load_graph(narrow_graph_path)
    save_graph(swap_outputs(graph), Path("swapped.onnx"))
    save_graph(graph.replace_info(weights="other.pth", weights_sha256="f" * 64), Path("other.onnx"))
    assert "looks like P_4" in run_cli("parity swapped.onnx --reference r.npz", 1).stdout
    assert (
        "weights differ from the reference: got other.pth (ffffffff)"
        in run_cli("parity other.onnx --reference r.npz", 1).stdout
    )
    assert (
        "one set of weights, got 2"
        in run_cli(f"parity other.onnx {narrow_graph_path} --save-reference r.npz", 1).stderr
    )


@pytest.mark.parametrize("seed", range(3))
def test_saved_reference_round_trip(seed):
    rng = np.random.default_rng(seed)
    outputs = {name: rng.normal(0.5, 1, (1, 1, 352, 352)).clip(0, 1).astype(np.float32) for name in OUTPUTS}
    reference = Reference(["a/é.jpg"], rng.integers(0, 256, (1, 352, 352, 3), np.uint8), outputs)
    origin = saved_reference.ReferenceOrigin(make_small_graph().info, "pytorch", "1 photo")
    Path("r.npz").write_bytes(saved_reference.encode_reference(reference, origin))
    actual, actual_origin = saved_reference.read_reference(Path("r.npz"))
    assert (actual_origin, actual.samples) == (origin, reference.samples) and np.array_equal(
        actual.pixels, reference.pixels
    )
    assert all(np.abs(actual.outputs[name] - maps).max() < 8e-6 for name, maps in outputs.items())


def test_invalid_reference_files_are_rejected(small_graph_path):
    np.savez("mine.npz", format=np.array({"pickled": 1}))
    np.savez("newer.npz", format=2)
    Path("cut.npz").write_bytes((original_bytes := Path("mine.npz").read_bytes())[:-30])
    for name, cause in (
        ("mine", "not from parity"),
        ("cut", "damaged"),
        ("newer", "Upgrade"),
        ("none", "No such file"),
    ):
        assert cause in run_cli(f"parity --reference {name}.npz", 1).stderr
    assert (
        "exists" in run_cli("parity --save-reference mine.npz", 1).stderr
        and Path("mine.npz").read_bytes() == original_bytes
    )
    assert "omit --weights" in run_cli("parity --reference mine.npz --images photos", 1).stderr
