import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from errnet_trt import Refusal
from errnet_trt.datasets.pairs import find_pairs
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.model.checkpoint import get_used_state, read_state
from errnet_trt.model.imagenet import load_imagenet_weights
from errnet_trt.model.weights import create_network, load_network
from errnet_trt.training import loop, resume
from errnet_trt.training.data import (
    BatchUnpacker,
    compute_boundary,
    load_example,
    make_batch_indices,
    split_train_validation,
)
from errnet_trt.training.loop import Trainer
from errnet_trt.training.recipe import Recipe
from errnet_trt.workflows.train import train
from tests.support.models import run_cli, write_dataset

QUICK_RECIPE = Recipe(epochs=2, batch=2, scales=(0.18, 0.27), validation=0.2)
QUICK_OPTIONS = "--epochs 1 --scales 0.18 --arch paper --imagenet none"


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(2, 200), st.integers(2, 40))
def test_batches_cover_each_index_once_and_have_at_least_two(example_count, batch_size):
    batches = make_batch_indices(example_count, batch_size, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(example_count))
    assert all(2 <= len(batch) <= batch_size + 1 for batch in batches)


def test_validation_split_is_seeded_and_disjoint():
    training, validation = split_train_validation(range(100), 0.05, 0)
    assert len(validation) == 5 and sorted(training + validation) == list(range(100))
    assert (
        validation == split_train_validation(range(100), 0.05, 0)[1] != split_train_validation(range(100), 0.05, 1)[1]
    )


def test_edge_labels_are_derived_from_the_mask_or_read_from_a_file():
    assert compute_boundary(np.array([[0, 0, 1, 1, 1, 0, 0]], bool)).tolist() == [[0, 1, 1, 0, 1, 1, 0]]
    root = write_dataset("set", 1)
    derived = load_example(find_pairs(root, "train").pairs[0])
    image, mask, edge = BatchUnpacker(torch.device("cpu"))(torch.tensor(derived[None]))
    np.testing.assert_allclose(image[0], to_model_input(derived[:, :, :3], "float"), atol=1e-6)
    assert 0 < edge.sum() < mask.sum() / 3
    (root / "Edge").mkdir()
    Image.new("L", (160, 120)).save(root / "Edge/scene-0.png")
    assert not load_example(find_pairs(root, "train").pairs[0])[:, :, 4].any()


def test_background_images_have_empty_labels():
    write_dataset("set", 2)
    background_directory = write_dataset("site", 3) / "Imgs"
    planes = load_example(background_directory / "scene-0.jpg")
    assert planes.shape == (352, 352, 5) and planes[:, :, :3].any() and not planes[:, :, 3:].any()
    assert "has a mask" in run_cli(f"train set --background set/Imgs --out w.safetensors {QUICK_OPTIONS}", 1).stderr
    assert (
        "on 5 photos"
        in run_cli(f"train set --background {background_directory} --out w.safetensors {QUICK_OPTIONS}").stderr
    )


@pytest.mark.full
def test_training_overfits_four_images():
    root = write_dataset("set", 4)
    recipe = Recipe(epochs=25, batch=4, lr=1e-3, scales=(0.27,), validation=0)
    result = train([root], "w.safetensors", recipe, imagenet="none")
    assert result.history[-1].loss < 0.5 * result.history[0].loss
    batch = torch.tensor(np.stack([load_example(pair) for pair in find_pairs(root, "train").pairs]))
    image, mask, _ = BatchUnpacker(torch.device("cpu"))(batch, 96)
    with torch.no_grad():  # 25 steps are too few for batch norm's running statistics, so use batch statistics.
        predicted, target = load_network("w.safetensors")[0].train()(image)[-1] > 0.5, mask > 0.5
    assert 2 * (predicted & target).sum() / (predicted.sum() + target.sum()) > 0.9


def test_interrupted_run_resumes_to_identical_weights(monkeypatch):
    """Of six images, one is held out for validation, which leaves a final batch of one."""
    root, options = write_dataset("set", 6), {"imagenet": "none", "device": "cpu"}
    uninterrupted = train([root], "uninterrupted.safetensors", QUICK_RECIPE, **options)
    monkeypatch.setattr(resume, "SAVE_INTERVAL_S", 0)
    calls, run_step = [], Trainer.run_step

    def interrupt_second_step(*args):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run_step(*args)

    monkeypatch.setattr(Trainer, "run_step", interrupt_second_step)
    with pytest.raises(KeyboardInterrupt):
        train([root], "resumed.safetensors", QUICK_RECIPE, **options)
    with pytest.raises(Refusal, match="other data or settings"):
        train([root], "resumed.safetensors", replace(QUICK_RECIPE, lr=1), **options)
    resumed = train([root], "resumed.safetensors", QUICK_RECIPE, **options)
    assert len(calls) == 5
    assert [epoch.loss for epoch in resumed.history] == [epoch.loss for epoch in uninterrupted.history]
    actual, expected = (read_state(result.path)[0] for result in (resumed, uninterrupted))
    assert all(torch.equal(actual[key], expected[key]) for key in expected) and not list(Path().glob("*.resume"))


@pytest.mark.parametrize(("min_validation_count", "expected_epoch"), [(1, 2), (2, 4)])
def test_checkpoint_has_the_best_epoch_or_the_last_if_validation_is_too_small(
    monkeypatch, min_validation_count, expected_epoch
):
    """Epoch 4 beats epochs 1 and 3 on Dice, and every epoch on MAE, but epoch 2 has the highest Dice."""
    scores, epoch_states = iter([(0.5, 0.3), (0.8, 0.2), (0.4, 0.4), (0.7, 0.1)]), []

    def validate_with_scripted_scores(trainer, examples):
        epoch_states.append({key: value.clone() for key, value in get_used_state(trainer.network).items()})
        return next(scores)

    monkeypatch.setattr(Trainer, "_compute_validation_scores", validate_with_scripted_scores)
    monkeypatch.setattr(loop, "MIN_VALIDATION_IMAGE_COUNT", min_validation_count)
    recipe = Recipe(epochs=4, batch=2, scales=(0.18,), validation=0.3)
    result = train([write_dataset("set", 3)], "w.safetensors", recipe, imagenet="none", device="cpu")
    assert (result.validation_photos, result.kept_epoch) == (1, expected_epoch)
    actual = read_state(result.path)[0]
    matches = [all(torch.equal(actual[key], value) for key, value in state.items()) for state in epoch_states]
    assert matches == [epoch == expected_epoch for epoch in range(1, 5)]


def test_checkpoint_records_its_architecture_and_can_be_fine_tuned():
    write_dataset("set/Train", 4, "images", "masks")
    run_cli(f"train set --out a.safetensors {QUICK_OPTIONS}")
    assert Image.open("a.training.png").width > 400
    assert "--overwrite" in run_cli(f"train set --out a.safetensors {QUICK_OPTIONS}", 1).stderr
    run_cli("train set --weights a.safetensors --out b.safetensors --epochs 1 --scales 0.18 --lr 1e-6")
    (first, info), (second, tuned_info) = load_network("a.safetensors"), load_network("b.safetensors")
    assert (info.arch, tuned_info.arch, tuned_info.trained) == ("paper", "paper", True)
    assert 0 < (first.unit3.out.weight - second.unit3.out.weight).abs().max() < 2e-6
    with pytest.raises(Refusal, match="has arch=paper, got --arch released"):
        load_network("a.safetensors", "released")


@pytest.mark.full
def test_train_command_runs_in_two_cpu_processes():
    write_dataset("set", 7)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m errnet_trt"
    command = f"{launcher} train set --out w.safetensors --batch 4 --device cpu {QUICK_OPTIONS}"
    process = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Wrote w.safetensors") == 1 and "2 × cpu" in process.stdout
    assert np.isfinite(json.loads(read_state(Path("w.safetensors"))[1]["training"])["history"][0]["loss"])


def test_imagenet_weights_load_from_a_file_or_from_timm(monkeypatch):
    source, network = timm.create_model("resnet50"), create_network("paper", "resnet50")
    torch.save(source.state_dict(), "resnet50.pth")
    load_imagenet_weights(network, "resnet50", "resnet50.pth")
    assert torch.equal(network.resnet.layer4[2].conv3.weight, source.layer4[2].conv3.weight)
    with pytest.raises(Refusal, match="res2net50 encoder"):
        load_imagenet_weights(create_network("paper", "res2net50"), "res2net50", "resnet50.pth")
    requests = []
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: requests.append((name, pretrained)) or 1 / 0)
    with pytest.raises(Refusal, match="--imagenet"):
        load_imagenet_weights(network, "resnet50", None)
    assert requests == [("resnet50.tv_in1k", True)]


def test_corrupt_image_is_rejected_before_training():
    (write_dataset("set", 4) / "Imgs/scene-3.jpg").write_text("")
    assert "scene-3.jpg" in run_cli(f"train set --out w.safetensors {QUICK_OPTIONS}", 1).stderr


@pytest.mark.gpu
def test_training_runs_on_a_gpu():
    result = train(
        [write_dataset("set", 12)], "w.safetensors", Recipe(epochs=8, batch=5, lr=5e-4), imagenet="none", device="cuda"
    )
    assert "cuda" in result.ran_on and result.history[-1].loss < result.history[0].loss
