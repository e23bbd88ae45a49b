"""`predict --objects`, in each format."""

import csv
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from errnet_trt import Detector, Refusal
from errnet_trt.images.objects import find_objects
from errnet_trt.workflows.predict import predict
from tests.support.media import write_image
from tests.support.models import run_cli
from tests.video.test_clips import write_clip

LIST_NAMES = ["o.jsonl", "o.csv", "o.json"]
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_rows(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_small_components_are_dropped_and_photos_with_objects_rank_first():
    values = np.full((40, 40), 0.1, np.float32)
    assert find_objects(values, 0.5, 16).score == 0.1
    values[0, 0] = 1
    single_pixel = find_objects(values, 0.5, 16)
    assert (single_pixel.score, single_pixel.objects) == (0.5, ()) and find_objects(values, 0.5, 1).score == 1
    values[10:14, 10:14], values[20:30, 20:30] = 0.9, 0.6
    detections = find_objects(values, 0.5, 16)
    assert detections.score == 0.9 and [detection.area for detection in detections.objects] == [100, 16]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)))
def test_segmentation_matches_pycocotools(cells):
    binary_mask = np.kron(cells, np.ones((13, 5), bool))
    detections, coverage = find_objects(binary_mask.astype(np.float32), 0.5, 0), np.zeros(binary_mask.shape, int)
    for detection, record in zip(detections.objects, detections.to_record(["segmentation", "outline"])["objects"]):
        left, top, right, bottom = detection.box
        full_mask = np.zeros(binary_mask.shape, np.uint8, "F")
        full_mask[top:bottom, left:right] = detection.mask
        assert record["segmentation"] == coco_masks.encode(full_mask)["counts"].decode()
        assert full_mask[record["outline"][1::2], record["outline"][::2]].all()
        coverage += full_mask
    assert np.array_equal(coverage, binary_mask)


def test_every_format_and_the_detector_agree(small_graph_path):
    write_image("in/a.jpg", 0, "2024:05:01 10:00:00")
    write_image("in/tiny.jpg", 1, size=(3, 3))
    result = run_cli("predict in --objects - --threshold 0.2")
    for name in LIST_NAMES:
        run_cli(f"predict in --objects {name} --threshold 0.2")
    assert (
        sorted(map(str, Path().iterdir()))
        == sorted(["export", "in", *LIST_NAMES, *(f"{name}.journal" for name in LIST_NAMES)])
        and "2 written" in result.stderr
    )
    assert result.stdout == Path("o.jsonl").read_text()
    (record, empty_record), detections = parse_lines(result.stdout), Detector().objects("in/a.jpg", 0.2)
    assert detections.objects and record == {
        "source": "in/a.jpg",
        "taken": "2024-05-01T10:00:00",
        **detections.to_record(),
    }
    assert not empty_record["objects"]

    *object_rows, last_row = read_rows("o.csv")
    assert (last_row["source"], last_row["area"], float(last_row["photo_score"])) == (
        "in/tiny.jpg",
        "",
        empty_record["score"],
    )
    boxes = [tuple(int(row[side]) for side in ("left", "top", "right", "bottom")) for row in object_rows]
    assert boxes == [detection.box for detection in sorted(detections.objects, key=lambda detection: -detection.score)]

    coco = COCO("o.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["in/a.jpg", "in/tiny.jpg"]
    for annotation, detection in zip(coco.anns.values(), detections.objects, strict=True):
        left, top, right, bottom = detection.box
        assert np.array_equal(coco.annToMask(annotation)[top:bottom, left:right], detection.mask)
        assert coco_masks.toBbox(annotation["segmentation"]).tolist() == annotation["bbox"]
    assert len(coco.loadRes(coco.dataset["annotations"]).anns) == len(detections.objects)


def test_names_stay_text_in_a_spreadsheet(small_graph_path):
    names = ["=1+1.jpg", "+a.jpg", "@b.jpg", "-c.jpg", "\t=d.jpg", 'é,"f";=1\n.jpg', "\udcff.jpg"]
    for name in names:
        write_image(name, capture_time="=1+1", size=(3, 3))
    for _ in range(2):
        predict(names, objects="o.csv")
    assert Path("o.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    for name, row in zip(names, read_rows("o.csv"), strict=True):
        assert (
            row["source"][0] in ".é"
            and Path(row["source"]) == Path(name.replace("\udcff", "\\udcff"))
            and not row["taken"]
        )


@pytest.mark.parametrize("name", LIST_NAMES)
def test_list_replaces_only_a_list_of_the_same_photos(small_graph_path, name):
    def assert_rejected(cause, inputs="card"):
        original = Path(name).read_bytes()
        with pytest.raises(Refusal, match=cause):
            predict(inputs, objects=name)
        assert Path(name).read_bytes() == original

    write_image("card/a.jpg", 0, "2024:05:01 10:00:00")
    write_image("card/b.jpg", 1)
    predict("card", objects=name, threshold=0.2)
    original_text = Path(name).read_text()
    os.truncate("card/b.jpg", 700)
    assert predict("card", objects=name, threshold=0.2).failed
    assert re.sub('"failed",".*"', '"done",""', Path(name).read_text()) == original_text
    assert_rejected("not an input", "card/a.jpg")
    write_image("card/a.jpg", 2, "2024:05:02 09:00:00")
    assert_rejected("another file named card/a.jpg")
    write_image("card/a.jpg", 2, "2024:05:01 10:00:00")
    assert predict("card", objects=name).written == 1
    Path(name).write_text(
        original_text.replace('"area":', '"species": "moth", "area":').replace(",area", ",area,species")
    )
    assert_rejected("edited")
    if name == "o.csv":
        Path(name).write_text(original_text.replace("2024-05-01T10:00:00", "5/1/2024 10:00"))
        assert_rejected("edited")
    for text in ("name,label\n", '{"images": [], "annotations": []}', "[1]", "\0" * 200_000):
        Path(name).write_text(text)
        assert_rejected("did not write")


@pytest.mark.parametrize("name", LIST_NAMES)
def test_clip_frames_are_listed_and_not_replaced_by_another_clip(small_graph_path, name):
    write_clip("a.mp4", [0, 40])
    assert [predict("a.mp4", objects=name).written for _ in range(2)] == [1, 1] and "0.04" in Path(name).read_text()
    write_clip("a.mp4", [0, 40, 80])
    assert "another file" in run_cli(f"predict a.mp4 --objects {name}", 1).stderr


def test_list_from_release_0_1_is_replaced(small_graph_path):
    write_image("a.jpg", capture_time="2024:05:01 10:00:00")
    Path("o.jsonl").write_text('{"source": "a.jpg", "width": 90, "height": 60, "objects": []}\n')
    assert predict("a.jpg", objects="o.jsonl").written == 1


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("", 2, "--out"),
        ("--objects o.txt", 1, ".csv"),
        ("--objects - --save overlay", 1, "--out"),
        ("--objects - --resume", 1, "list file"),
    ],
)
def test_invalid_options_are_rejected_before_inference(options, status, expected):
    assert expected in run_cli(f"predict a.jpg {options}", status).stderr
