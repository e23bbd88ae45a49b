import json
import os
import signal
import subprocess
import sys
from pathlib import Path, PurePath

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from errnet_trt import Detector
from errnet_trt.contract import SAVE_KINDS
from errnet_trt.datasets.synthetic import generate_synthetic_image
from errnet_trt.graph.interface import select_outputs
from errnet_trt.graph.storage import save_graph
from errnet_trt.images.preprocessing import Canvas
from errnet_trt.inference.options import PredictOptions
from errnet_trt.inference.prediction import Prediction
from errnet_trt.results.jobs import plan_jobs
from errnet_trt.workflows.predict import predict
from tests.support.models import make_small_graph, read_image_array, run_cli


def write_images(*names):
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_synthetic_image(seed)[0]).resize((90 + seed, 60)).save(name)


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def test_directory_is_traversed_and_non_images_ignored(small_graph_path):
    write_images("in/A [1] é.JPG", "in/deep/er/b.v2.webp", "in/__MACOSX/c.jpg")
    for filename in ("._b.jpg", "Thumbs.db", "notes.txt"):
        Path("in", filename).write_text("x")
    result = run_cli("predict in --out out")
    assert list_files("out") == ["A [1] é.png", "deep/er/b.v2.png"]
    assert "export/errnet.onnx" in result.stdout and "1 × .txt" in result.stderr
    assert np.array_equal(
        read_image_array("out/deep/er/b.v2.png"), np.rint(Detector().predict("in/deep/er/b.v2.webp") * 255)
    )


def test_every_output_kind_is_written(small_graph_path):
    write_images("a.png")
    run_cli(f"predict a.png --out out --save {','.join(SAVE_KINDS)} --threshold 0.4")
    mask, maps = read_image_array("out/a.png"), Detector().maps("a.png")
    assert np.array_equal(read_image_array("out/a.binary.png"), (maps["P_3"] > 0.4) * 255)
    foreground = maps["P_3"] > 0.4
    assert foreground.any() and np.array_equal(
        read_image_array("out/a.cutout.png")[foreground], np.dstack([read_image_array("a.png"), mask])[foreground]
    )
    assert np.array_equal(read_image_array("out/a.edge.png"), np.rint(maps["P_e"] * 255))
    assert np.array_equal(read_image_array("out/a.panel.png")[24:-2, -92:-2], mask)
    assert read_image_array("out/a.overlay.png").shape == (60, 90, 3)
    run_cli("predict a.png --out authors --authors-protocol")
    stretched = (maps["P_g"] - maps["P_g"].min()) / np.ptp(maps["P_g"]) * 255
    np.testing.assert_allclose(read_image_array("authors/a.png"), stretched, atol=0.501)


def test_objects_and_overlay_match_manual_calculation():
    values, image = np.zeros((352, 352), np.float32), np.full((352, 352, 3), 100, np.uint8)
    values[10:20, 30:70], values[100:150, 5:25] = 0.6, 1
    prediction = Prediction({"P_3": values}, Canvas((352, 352)), PredictOptions(), lambda: image)
    assert prediction.to_record()["objects"] == [
        {"box": [5, 100, 25, 150], "area": 1000, "score": 1},
        {"box": [30, 10, 70, 20], "area": 400, "score": 0.6},
    ]
    assert prediction.render_image("overlay")[[300, 125], [300, 15]].tolist() == [[100, 100, 100], [170, 55, 145]]
    assert (
        not Prediction({"P_3": values / 1000}, Canvas((9, 9)), PredictOptions(), lambda: image)
        .render_image("mask")
        .any()
    )


def test_corrupt_images_are_reported_and_valid_images_processed(small_graph_path):
    write_images(*(f"in/{name}.jpg" for name in "abcd"))
    os.truncate("in/b.jpg", 900)
    Path("in/c.jpg").write_text("<html>")
    result = run_cli("predict in gone.jpg --out out --batch 3 --objects found.jsonl", 1)
    assert all(name in result.stderr for name in ("b.jpg", "c.jpg", "gone.jpg"))
    assert list_files("out") == ["a.png", "d.png"] and read_image_array("out/d.png").shape == (60, 93)
    assert [
        (line["source"], line["width"]) for line in map(json.loads, Path("found.jsonl").read_text().splitlines())
    ] == [("in/a.jpg", 90), ("in/d.jpg", 93)]


@pytest.mark.parametrize("out", ["out", "in/out", "in"])
def test_name_collisions_and_reruns_preserve_files(small_graph_path, out):
    write_images("in/x.jpg", "in/x.png", "in/y.jpg")
    original_bytes = {name: Path("in", name).read_bytes() for name in list_files("in")}
    for _ in range(2):
        assert predict("in", out).written == 3
    assert set(list_files(out)) - set(original_bytes) == {"x.jpg.png", "x.png.png", "y.png"}
    assert all(Path("in", name).read_bytes() == data for name, data in original_bytes.items())


path_parts = st.tuples(
    st.sampled_from(["a", "b", "out"]),
    st.sampled_from(["x", "X", "x.jpg", "x.edge"]),
    st.sampled_from([".jpg", ".png"]),
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.sets(path_parts, min_size=1))
def test_result_paths_are_unique_and_distinct_from_inputs(parts):
    inputs = [Path(directory, stem + suffix) for directory, stem, suffix in sorted(parts)]
    targets = [
        str(job.get_result_path(kind)).lower()
        for job in plan_jobs({str(path): path.name for path in inputs}, Path("out"), ["mask", "edge"])
        for kind in ("mask", "edge")
    ]
    assert len(set(targets)) == 2 * len(inputs) and not set(targets) & {str(path).lower() for path in inputs}
    assert all(PurePath(target).parts[0] == "out" for target in targets)


def test_existing_labels_are_replaced_only_with_overwrite(small_graph_path):
    write_images("in/a.jpg", "GT/a.png")
    label = Path("GT/a.png").read_bytes()
    assert "--overwrite" in run_cli("predict in --out GT", 1).stderr and Path("GT/a.png").read_bytes() == label
    run_cli("predict in --out GT --overwrite")
    assert Path("GT/a.png").read_bytes() != label


def test_resume_skips_only_results_with_matching_recipe(small_graph_path):
    write_images("in/a.jpg", "in/b.jpg", "in/c.jpg")

    def resume_prediction(**options):
        return predict("in", "out", resume=True, **options).written

    assert (resume_prediction(objects="o.jsonl"), resume_prediction(objects="o.jsonl")) == (3, 0)
    os.truncate("out/a.png", 400)
    write_images("in/b.jpg")
    assert (resume_prediction(overwrite=True), resume_prediction(), resume_prediction(authors_protocol=True)) == (
        2,
        0,
        3,
    )
    save_graph(make_small_graph(seed=1), small_graph_path)
    assert resume_prediction(authors_protocol=True) == 3


def test_sigkill_during_write_leaves_no_partial_mask(small_graph_path):
    write_images(*(f"in/{index}.jpg" for index in range(6)))
    script = """
import itertools, os, pathlib, signal
from errnet_trt.workflows.predict import predict

original_write_bytes, png_counter = pathlib.Path.write_bytes, itertools.count()

def write_bytes(path, data):
    if data[:4] == b"\\x89PNG" and next(png_counter) == 3:
        original_write_bytes(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    original_write_bytes(path, data)

pathlib.Path.write_bytes = write_bytes
predict("in", "out", device="cpu")
"""
    process = subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert process.returncode == -signal.SIGKILL and len(list(Path("out").glob(".*.partial"))) == 1
    assert [read_image_array(path).shape for path in sorted(Path("out").glob("*.png"))] == [
        (60, 90),
        (60, 91),
        (60, 92),
    ]
    result = predict("in", "out", resume=True, device="cpu")
    assert (result.skipped, result.written) == (3, 3)


def test_graph_prediction_does_not_import_pytorch(small_graph_path):
    write_images("a.jpg")
    script = "import sys, errnet_trt.cli as c; c.main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script, "predict", "a.jpg", "--out", "o"], capture_output=True, text=True, check=True
    ).stdout.split()
    assert Path("o/a.png").exists() and not {"torch", "onnx", "av", "scipy"} & set(modules)


def test_best_model_is_selected(small_graph_path, synthetic_dataset, no_gpu):
    write_images("a.jpg")
    run_cli(f"build --int8 --calib {synthetic_dataset} --graph-only")
    assert "errnet.int8.onnx" in predict("a.jpg", "out").ran_on
    save_graph(make_small_graph(seed=1), small_graph_path)
    assert "export/errnet.onnx" in predict("a.jpg", "out").ran_on


def test_engine_masks_match_graph_masks(small_graph_path, synthetic_dataset, fake_gpu):
    run_cli("build --fp32 --batch 5")
    assert "errnet.fp32.engine" in predict(synthetic_dataset / "Imgs", "engine").ran_on
    predict(synthetic_dataset / "Imgs", "graph", model=small_graph_path, device="cpu")
    assert all(
        np.abs(read_image_array(f"engine/{name}") - read_image_array(f"graph/{name}").astype(int)).max() <= 1
        for name in list_files("graph")
    )


@pytest.mark.parametrize(
    ("graph", "message"),
    [(make_small_graph(trained=False), "untrained"), (select_outputs(make_small_graph(), ["P_e"]), "not P_3")],
)
@pytest.mark.parametrize("option", ["", "--model export/errnet.onnx"])
def test_unusable_models_are_rejected(small_graph_path, graph, message, option):
    write_images("a.jpg")
    save_graph(graph, small_graph_path)
    assert message in run_cli(f"predict a.jpg --out out {option}", 1).stderr and not Path("out").exists()
