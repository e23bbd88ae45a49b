"""Tests of the comparison benchmark: its target checks, and a small end-to-end run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from bench import peers
from bench.benchmark_model import DEFAULT_WIDTHS_PATH
from bench.suite import NNCF_BASELINE
from errnet_trt.model.weights import create_network
from errnet_trt.training.pruning.pruner import count_macs
from errnet_trt.training.pruning.recipe import PruningRecipe
from tests.support.models import ROOT


def test_pruned_row_has_its_own_target_and_is_not_a_baseline():
    times = {NNCF_BASELINE: 25, "openvino-default": 40, "ours-onnxruntime-int8": 24, "ours-pruned-onnxruntime-int8": 10}
    rows = [peers.Row(name, 1, ms, ms, True, "", 1, "") for name, ms in times.items()]
    target_lines = [line.partition(" at ")[0] for line in peers._format_report(rows) if line.startswith("Target")]
    assert target_lines == [
        "Target of 1.15× MISSED: ours-onnxruntime-int8",
        "Target of 2× met: ours-pruned-onnxruntime-int8",
    ]
    assert peers._find_fastest_row(rows, "", 1).name == NNCF_BASELINE


@pytest.mark.full
def test_random_pruned_model_has_default_flops_fraction():
    pruned = create_network("released", "resnet50", json.loads(DEFAULT_WIDTHS_PATH.read_text())["widths"])
    macs_fraction = count_macs(pruned) / count_macs(create_network("released", "resnet50"))
    assert macs_fraction == pytest.approx(PruningRecipe.flops, abs=0.01)


@pytest.mark.full
def test_no_telemetry_is_loaded():
    code = (
        "import sys; from bench.openvino_tools import import_without_telemetry;"
        "import_without_telemetry('openvino'); import_without_telemetry('nncf');"
        "print([name for name, module in sys.modules.items() if module and name.startswith('openvino_telemetry')],"
        "type(sys.modules['nncf.telemetry.wrapper'].telemetry).__name__)"
    )
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert process.stdout.endswith("[] MagicMock\n")  # NNCF replaces its telemetry client with a mock.


@pytest.mark.full
def test_benchmark_checks_each_model_against_its_own_checkpoint(narrow_weights, synthetic_dataset):
    pruned = ROOT / "tests/data/format-2/pruned.safetensors"
    arguments = f"--weights {narrow_weights} --pruned {pruned} --calib {synthetic_dataset}"
    arguments += " --batch 1 --seconds 0.01 --device cpu --only nncf|ours.*onnxruntime-fp32$ --json results.json"
    assert CliRunner().invoke(peers.main, arguments.split(), catch_exceptions=False).exit_code == 0
    passed = {row["name"]: row["parity_passed"] for row in json.loads(Path("results.json").read_text())["results"]}
    assert NNCF_BASELINE in passed and passed["ours-onnxruntime-fp32"] and passed["ours-pruned-onnxruntime-fp32"]
