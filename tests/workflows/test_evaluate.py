import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from errnet_trt.graph.storage import save_graph
from errnet_trt.measure.published import get_published_scores
from errnet_trt.workflows.evaluate import evaluate
from tests.support.models import make_small_graph, run_cli, write_dataset


def test_scores_match_matlab_toolbox(shared_directory):
    stdout = run_cli(
        f"eval {shared_directory}/data/metrics --maps {shared_directory}/data/metrics/Pred --json e.json"
    ).stdout
    (result,) = json.loads(Path("e.json").read_text())["results"]
    scores = [result[name] for name in ("images", "s_measure", "e_measure", "weighted_f", "mae")]
    assert scores == pytest.approx([3, 0.960, 0.972, 0.956, 0.023], abs=6e-4)
    assert "stretched" in stdout and list(result["by_class"]) == ["Aquatic"]


def test_model_scores_equal_saved_map_scores(small_graph_path, synthetic_dataset):
    run_cli(f"predict {synthetic_dataset}/Imgs --out maps")
    (direct,), (saved,) = evaluate(synthetic_dataset).results, evaluate(synthetic_dataset, maps="maps").results
    assert (direct.images, direct.s_measure, direct.dice) == (24, saved.s_measure, saved.dice)
    assert evaluate(synthetic_dataset, stretch=False).results[0].mae != direct.mae


def test_invalid_pairs_are_reported_and_valid_pairs_scored(small_graph_path):
    root = write_dataset("set", 4)
    (root / "GT/scene-0.png").unlink()
    os.truncate(root / "Imgs/scene-1.jpg", 900)
    Image.open(root / "GT/scene-2.png").resize((77, 50)).save(root / "GT/scene-2.png")
    result = run_cli("eval set --json e.json", 1)
    assert "scene-0.jpg" in result.stderr and "scene-1.jpg" in result.stderr
    assert json.loads(Path("e.json").read_text())["results"][0]["images"] == 2


def test_suffixed_masks_are_paired_and_ambiguous_values_rejected(shared_directory):
    root = shared_directory / "inputs/sets"
    assert evaluate(root / "suffix", maps=root / "maps").results[0].iou == 1
    assert "both 1 and 255" in run_cli(f"eval {root}/void255 --maps {root}/maps", 1).stderr


def test_rotated_mask_is_not_scored(small_graph_path):
    root = write_dataset("set", 2)
    Image.open(root / "GT/scene-0.png").transpose(Image.Transpose.ROTATE_90).save(root / "GT/scene-0.png")
    result = evaluate(root)
    assert result.results[0].images == 1 and "Rotate one of them" in result.failed[0]


def test_untrained_weights_are_rejected(small_graph_path, synthetic_dataset):
    save_graph(make_small_graph(trained=False), small_graph_path)
    assert "untrained" in run_cli(f"eval {synthetic_dataset}", 1).stderr


@pytest.fixture
def datasets():
    """Write two datasets in one directory, and saved maps for each that equal the ground truth masks."""
    for name in ("CAMO", "=mine|1"):
        shutil.copytree(write_dataset(f"sets/{name}/Test", 2) / "GT", f"perfect/{name.lower()}")
    Path("sets/notes").mkdir()
    write_dataset("sets/TrainDataset", 1)


def test_multiple_datasets_and_models_produce_one_table(small_graph_path, datasets):
    save_graph(make_small_graph(seed=1), Path("b.onnx"))
    result = run_cli(f"eval sets --model {small_graph_path} --model b.onnx --maps perfect --format csv --json e.json")
    rows, models = list(csv.DictReader(io.StringIO(result.stdout))), [str(small_graph_path), "b.onnx", "perfect"]
    assert [(row["dataset"], row["model"]) for row in rows] == [
        *(("./=mine|1", model) for model in models),
        *(("CAMO", model) for model in [*models, "ERRNet paper (quoted)"]),
    ]
    assert (rows[-1]["s_measure"], rows[-1]["images"], rows[-2]["max_f"]) == ("0.761", "", "1.0")
    assert float(rows[4]["s_measure"]) == evaluate("sets/CAMO", model="b.onnx").results[0].s_measure
    assert "sets/notes" in result.stderr and len(json.loads(Path("e.json").read_text())["results"]) == 6
    table = run_cli("eval sets/CAMO sets/=mine|1 --maps perfect --format markdown").stdout.split("\n\n")[0].splitlines()
    assert len(table) == 5 and table[4].startswith(r"| =mine\|1 ")
    assert "no subdirectory named" in run_cli("eval sets --maps perfect/camo", 1).stderr


def test_published_scores_appear_only_for_matching_test_sets():
    assert all(
        map(get_published_scores, ["COD10K-v3", "CAMO-V.1.0-CVIU2019", "CVC-ClinicDB", "Kvasir-SEG", "CHAMELEON"])
    )
    assert not any(map(get_published_scores, ["camouflage", "CAMO++", "COD10K-subset", "NC4K"]))
    root = write_dataset("COD10K/Train", 1)
    result = evaluate(root, maps=root / "GT")
    assert result.results[0].dataset == "COD10K/Train" and not result.published


def test_per_image_scores_and_curves_respect_overwrite_policy(datasets):
    command = "eval sets --maps perfect --per-photo p.csv --curves pr.png"
    run_cli(command)
    rows = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert [(Path(row["source"]).name, row["iou"]) for row in rows] == [
        ("scene-0.png", "1.0"),
        ("scene-1.png", "1.0"),
    ] * 2
    assert Image.open("pr.png").width > 2 * Image.open("pr.png").height
    Path("p.csv").write_text("mine")
    assert "--overwrite" in run_cli(command, 1).stderr and Path("p.csv").read_text() == "mine"
    assert (
        "an input" in run_cli("eval sets --maps perfect --curves sets/CAMO/Test/GT/scene-0.png --overwrite", 1).stderr
    )


def test_false_alarms_and_auc_with_empty_masks():
    for name, (truth, level) in enumerate([(255, 250), (255, 150), (0, 200), (0, 100), (0, 3), (0, 0)]):
        for directory, value in (("GT", truth), ("maps", level)):
            Path(directory).mkdir(exist_ok=True)
            Image.fromarray(np.pad(np.full((8, 8), value, np.uint8), 4)).save(f"{directory}/{name}.png")
    (result,) = evaluate("GT", maps="maps").results
    assert (result.empty_images, result.false_alarms, result.auc) == (4, 1 / 4, 7 / 8)
    assert "0.8750" in run_cli("eval GT --maps maps").stdout
