"""The `prune` command, from images to a checkpoint."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from errnet_trt import Refusal
from errnet_trt.model.checkpoint import read_state
from errnet_trt.model.weights import load_network
from errnet_trt.system.files import hash_file
from errnet_trt.training import resume
from errnet_trt.training.pruning.distillation import Distiller
from errnet_trt.training.pruning.recipe import PruningRecipe
from errnet_trt.workflows.prune import prune
from tests.support.models import run_cli, write_dataset
from tests.support.pruning import patch_pruning_limits

QUICK_RECIPE = PruningRecipe(flops=0.7, steps=3, batch=2)


@pytest.fixture(autouse=True)
def reduced_limits():
    with patch_pruning_limits():
        yield


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Eight images without labels."""
    root = write_dataset(tmp_path_factory.mktemp("set"), 8)
    return shutil.move(root / "Imgs", tmp_path_factory.mktemp("photos") / "unlabelled")


def test_prune_command_writes_a_checkpoint_that_can_be_fine_tuned(image_directory, narrow_weights):
    write_dataset("set", 2)
    options = "--flops 0.4 --side 288 --minutes 0.002 --batch 1 --data set --json p.json"
    stdout = run_cli(f"prune {image_directory} --weights {narrow_weights} --out p.safetensors {options}").stdout
    result = json.loads(Path("p.json").read_text())
    teacher, pruned = result["results"]
    assert 0.3 < pruned["macs"] / teacher["macs"] <= 0.4 and pruned["parameters"] < teacher["parameters"]
    assert (result["photos"], result["held_out"], pruned["scores"]["images"]) == (6, 2, 2)
    assert result["steps"] >= 1 and result["minutes"] >= 0.002 and 0 < result["agreement"]["P_3"]["mean_abs"] < 0.5
    assert all(label in stdout for label in ("GMAC", "latency", "weighted F", "P_e", "another model"))
    assert Image.open("p.pruning.png").width > 1000 and not list(Path().glob("*.resume"))

    run_cli("train set --weights p.safetensors --out t.safetensors --epochs 1 --scales 0.25 --validation 0")
    for name in ("p.safetensors", "t.safetensors"):
        network, info = load_network(name)
        assert (network.side, info.teacher) == (288, hash_file(narrow_weights))
        assert read_state(Path(name))[1]["errnet_trt.format"] == "2"


def test_interrupted_run_resumes_to_identical_weights(image_directory, narrow_weights, monkeypatch, caplog, capsys):
    prune([image_directory], narrow_weights, "uninterrupted.safetensors", QUICK_RECIPE, device="cpu")
    monkeypatch.setattr(resume, "SAVE_INTERVAL_S", 0)
    monkeypatch.setattr(resume, "MAX_SAVE_TIME_FRACTION", float("inf"))
    step_indices, run_step = [], Distiller.run_step

    def interrupt_third_step(self, batch, step_index):
        step_indices.append(step_index)
        if len(step_indices) == 3:
            raise KeyboardInterrupt
        return run_step(self, batch, step_index)

    monkeypatch.setattr(Distiller, "run_step", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        prune([image_directory], narrow_weights, "resumed.safetensors", QUICK_RECIPE, device="cpu")
    assert not Path("resumed.safetensors").exists()
    with pytest.raises(Refusal, match="other data or settings"):
        prune([image_directory], narrow_weights, "resumed.safetensors", replace(QUICK_RECIPE, seed=1), device="cpu")
    capsys.readouterr()
    with caplog.at_level("INFO", "errnet_trt"):
        assert prune([image_directory], narrow_weights, "resumed.safetensors", QUICK_RECIPE, device="cpu").crops == 6
    assert re.findall(r"Distilling: +(\d+)%", capsys.readouterr().err)[0] == "66"
    actual, expected = (read_state(Path(f"{name}.safetensors"))[0] for name in ("resumed", "uninterrupted"))
    assert step_indices == [0, 1, 2, 2] and all(torch.equal(actual[key], expected[key]) for key in expected)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--weights stand-in", "untrained"),
        ("--flops 1", "below 1"),
        ("--flops nan", "below 1"),
        ("--flops 0.01", "--flops must be at least 0."),
        ("--side 300", "multiple of 32"),
        ("--minutes -1", "0 or more"),
        ("--data nowhere", "no directory"),
        ("--out p.pth", ".safetensors"),
        ("--out teacher.safetensors", "is an input"),
        ("--out teacher.safetensors --overwrite", "is an input"),
    ],
)
def test_invalid_options_are_rejected_without_writing_files(image_directory, narrow_weights, options, expected_message):
    shutil.copy(narrow_weights, "teacher.safetensors")
    defaults = {"--weights": "teacher.safetensors", "--out": "p.safetensors"}
    default_options = " ".join(f"{name} {value}" for name, value in defaults.items() if name not in options)
    assert expected_message in run_cli(f"prune {image_directory} {default_options} {options}", 1).stderr
    assert [path.name for path in Path().iterdir()] == ["teacher.safetensors"]
    assert hash_file(Path("teacher.safetensors")) == hash_file(narrow_weights)


def test_duplicate_and_evaluation_images_are_excluded(image_directory, narrow_weights):
    options = f"--weights {narrow_weights} --out p.safetensors --flops 0.7"
    Path("copies").mkdir()
    for index in range(12):
        shutil.copy(image_directory / f"scene-{index % 3}.jpg", f"copies/{index}.jpg")
    assert "unique images, got 3" in run_cli(f"prune copies {options}", 1).stderr
    write_dataset("set", 8)
    stderr = run_cli(f"prune set copies/0.jpg --data set {options}", 1).stderr
    assert "Excluded 8 images" in stderr and "got 1" in stderr


@pytest.mark.gpu
def test_pruning_runs_on_a_gpu(image_directory, narrow_weights):
    result = prune([image_directory], narrow_weights, "p.safetensors", replace(QUICK_RECIPE, steps=25), device="cuda")
    assert "batch 32" in result.timed and result.steps == 25 and result.agreement["P_3"].mean_abs < 0.2
