"""`predict` replaces only its own results, and one failed file does not stop the others."""

import errno
import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from errnet_trt import Refusal
from errnet_trt.images import png
from errnet_trt.images.decoding import EncodedImage
from errnet_trt.images.preprocessing import Canvas
from errnet_trt.inference.options import PredictOptions
from errnet_trt.inference.prediction import Prediction
from errnet_trt.results import provenance
from errnet_trt.system import memory
from errnet_trt.system.files import hash_file, hash_values
from errnet_trt.workflows.predict import predict
from tests.support.media import write_image
from tests.support.models import ROOT, read_image_array, run_cli

pytestmark = pytest.mark.usefixtures("small_graph_path")


@pytest.mark.parametrize("second_directory", ["day2", "card"])
def test_photo_from_another_card_does_not_replace_a_mask(second_directory):
    write_image("card/IMG_0001.jpg", 0, "2024:05:01 10:00:00")
    predict("card", "m", objects="o.jsonl")
    original = Path("m/IMG_0001.png").read_bytes(), Path("o.jsonl").read_text()
    write_image(f"{second_directory}/IMG_0001.jpg", 1, "2024:05:02 09:00:00")
    write_image(f"{second_directory}/IMG_0002.jpg")
    assert (
        "another file" in run_cli(f"predict {second_directory} --out m", 1).stderr and Path("m/IMG_0002.png").exists()
    )
    run_cli(f"predict {second_directory} --out m --objects o.jsonl", 1)
    assert Path("m/IMG_0001.png").read_bytes() == original[0] and original[1] in Path("o.jsonl").read_text()
    run_cli(f"predict {second_directory} --out m --overwrite")
    assert Path("m/IMG_0001.png").read_bytes() != original[0]


def test_moved_or_edited_photo_is_the_same_source(tmp_path):
    write_image("work/in/a.jpg", 0, "2024:05:01 10:00:00")
    predict("work/in", "work/out")
    Path("work").rename("moved")
    write_image("moved/in/a.jpg", 1, "2024:05:01 10:00:00")
    assert predict("moved/in", "moved/out", resume=True).written == 1
    Path("moved/in").rename("renamed")
    assert predict("renamed", "moved/out", threshold=0.3).written == 1
    assert tmp_path.name.encode() not in Path("moved/out/a.png").read_bytes()


def test_code_change_invalidates_results(monkeypatch):
    write_image("a.jpg")
    assert [predict("a.jpg", "out", resume=True).written for _ in range(2)] == [1, 0]
    monkeypatch.setattr(provenance, "hash_source_code", lambda *_: "changed")
    assert predict("a.jpg", "out", resume=True).written == 1


def test_format_1_result_is_replaced_only_if_its_source_matches(small_graph_path):
    write_image("in/a.jpg")
    write_image("in/mask.jpg")
    made_by = hash_values((hash_file(small_graph_path), 0.5, False, "0.1.0"), hash_file(Path("in/a.jpg")), "mask")
    Path("in/a.png").write_bytes(png.encode_png(np.zeros((60, 90), np.uint8), {"format": 1, "made_by": made_by}))
    shutil.copy(ROOT / "tests/data/format-1/mask.png", "in")
    result = predict("in", "in", resume=True)
    assert result.written == 1 and read_image_array("in/a.png").any()
    assert len(result.failed) == 1 and "does not record its source file" in result.failed[0]


@pytest.mark.parametrize("text", ['{"source": "a.jpg", "species": "moth"}\n', "[1]\n", "name,label\n", "\xff"])
def test_foreign_files_are_not_replaced(text):
    write_image("a.jpg")
    Path("out").mkdir()
    for name in ("labels.jsonl", "out/a.png"):
        Path(name).write_text(text, "latin-1")
    assert "--overwrite" in run_cli("predict a.jpg --out new --objects labels.jsonl", 1).stderr
    assert "--overwrite" in run_cli("predict a.jpg --out out", 1).stderr
    assert Path("labels.jsonl").read_text("latin-1") == Path("out/a.png").read_text("latin-1") == text
    for options in ("--overwrite", ""):
        run_cli(f"predict a.jpg --out out --objects labels.jsonl {options}")
        assert json.loads(Path("labels.jsonl").read_text())["width"] == 90


def call_after_first_read(monkeypatch, name, callback):
    """Call `callback` immediately after the first read of the file `name`."""
    original_read, pending_callbacks = EncodedImage.from_path, [callback]

    def read_then_call(path):
        encoded = original_read(path)
        if Path(path).name == name and pending_callbacks:
            pending_callbacks.pop()()
        return encoded

    monkeypatch.setattr(EncodedImage, "from_path", read_then_call)


@pytest.mark.parametrize("save", [["mask"], ["mask", "overlay"]])
def test_photo_modified_during_a_run_is_rerun_on_resume(monkeypatch, save):
    write_image("a.jpg", 0, capture_time := "2024:05:01 10:00:00")
    call_after_first_read(monkeypatch, "a.jpg", lambda: write_image("a.jpg", 1, capture_time, (50, 40)))
    assert len(predict("a.jpg", "out", save=save).failed) == len(save) - 1
    assert predict("a.jpg", "out", save=save, resume=True).written == 1 and read_image_array("out/a.png").shape == (
        40,
        50,
    )


@pytest.mark.parametrize(("threshold", "outline_row"), [(0.5, 100), (0.2, 200)])
def test_cutout_holds_nothing_beyond_two_pixels_outside_the_outline(threshold, outline_row):
    values, pixels = np.full((352, 352), 0.1, np.float32), np.full((352, 352, 4), 200, np.uint8)
    values[:100], values[100:200] = 1, 0.4
    options = PredictOptions(threshold=threshold)
    cutout = Prediction({"P_3": values}, Canvas((352, 352)), options, lambda: pixels).render_image("cutout")
    assert (cutout[:100] == 200).all() and (cutout[100:outline_row] == [200, 200, 200, 102]).all()
    assert cutout[outline_row, 0, 3] > cutout[outline_row + 1, 0, 3] > 0 and not cutout[outline_row + 2 :].any()


@pytest.mark.parametrize("capture_time", [None, "0000:00:00 00:00:00"])
@pytest.mark.parametrize("name", ["o.jsonl", "o.csv", "o.json", "o.html"])
def test_second_card_without_capture_times_is_rejected(name, capture_time):
    option = f"--gallery {name}" if name == "o.html" else f"--objects {name}"
    write_image("card/IMG_0001.jpg", 0, capture_time)
    run_cli(f"predict card --out m {option}")
    expected = Path("m/IMG_0001.png").read_bytes(), Path(name).read_bytes()
    write_image("card/IMG_0001.jpg", 1, capture_time)
    for options in ("--out m", option, f"--out m {option} --resume"):
        assert "another file" in run_cli(f"predict card {options}", 1).stderr
    assert (Path("m/IMG_0001.png").read_bytes(), Path(name).read_bytes()) == expected


def test_transparent_half_is_empty_in_every_result(shared_directory):
    predict(shared_directory / "inputs/photos/half_erased.png", "out", save=["mask", "cutout", "overlay"])
    for name in ("half_erased.png", "half_erased.cutout.png"):
        assert read_image_array(f"out/{name}")[:, :240].any() and not read_image_array(f"out/{name}")[:, 240:].any()
    assert np.ptp(read_image_array("out/half_erased.overlay.png")[:, 245:], axis=(0, 1)).max() == 0


def test_photos_inside_the_output_directory_are_processed():
    write_image("in/a.jpg")
    write_image("in/out/b.HIF")
    assert [predict("in", "in/out").written for _ in range(2)] == [2, 2]
    assert Path("in/out/out/b.png").exists()


def test_failed_file_does_not_stop_the_others(monkeypatch):
    long_stem = "n" * 245
    for name in ("deleted.jpg", f"{long_stem}.jpg", "good.jpg", "locked/a.jpg", "lost+found/a.jpg", "\udcff.jpg"):
        write_image(f"in/{name}")
    Image.new("L", (1_000_001, 1)).save("in/wide.tif")
    Path("in/loop.jpg").symlink_to("loop.jpg")
    os.mkfifo("in/pipe.jpg")
    scandir = os.scandir

    def scan_directory(path):  # Root bypasses file permissions.
        if Path(path).name in ("locked", "lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied", os.fspath(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    call_after_first_read(monkeypatch, "deleted.jpg", Path("in/deleted.jpg").unlink)
    for deleted_names in (["deleted.jpg"], []):
        result = predict("in", "out", save=["mask", "overlay"], objects="o.jsonl")
        expected_parts = [
            *deleted_names,
            "loop.jpg",
            long_stem,
            "pipe.jpg",
            "1,000,000 pixels per side",
            "locked: Permission denied",
        ]
        assert result.written == 2 and all(
            part in message for part, message in zip(expected_parts, result.failed, strict=True)
        )


@pytest.mark.parametrize("error", [MemoryError(), cv2.error("failed")])
def test_encoding_error_names_the_photo(monkeypatch, error):
    write_image("in/a.jpg")
    write_image("in/b.jpg", size=(50, 40))
    encode = png.encode_png

    def encode_or_raise(pixels, stamp):
        if len(pixels) == 60:
            raise error
        return encode(pixels, stamp)

    monkeypatch.setattr(png, "encode_png", encode_or_raise)
    result = predict("in", "out")
    assert result.written == 1 and "a.jpg" in result.failed[0]


def test_photo_over_the_cgroup_memory_limit_is_rejected_before_decoding(monkeypatch):
    write_image("in/a.jpg")
    Image.new("1", (8000, 5000)).save("in/large.png")
    monkeypatch.setattr(memory, "get_cgroup_memory_limit", lambda: 1 << 28)
    result = predict("in", "out")
    assert result.written == 1 and "large.png needs more memory" in result.failed[0]


def test_unwritable_output_directory_is_rejected_before_inference(monkeypatch):
    write_image("a.jpg")
    Path("loop").symlink_to("loop")
    for out in ("loop", "loop/below", "a.jpg/below"):
        with pytest.raises(Refusal, match="--out"):
            predict("a.jpg", out, model="never-opened.onnx")

    monkeypatch.setattr(os, "access", lambda *_: False)  # Root bypasses file permissions.
    with pytest.raises(Refusal, match="not a writable directory"):
        predict("a.jpg", "out", model="never-opened.onnx")
