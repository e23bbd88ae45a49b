"""`predict --gallery`, and overlays as JPEG."""

import base64
import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from errnet_trt import Detector
from errnet_trt.images import jpeg
from errnet_trt.images.rendering import encode_thumbnail
from errnet_trt.results.formats import ListEntry
from errnet_trt.results.gallery import Gallery
from errnet_trt.results.provenance import read_stamp
from errnet_trt.workflows.predict import predict
from tests.support.browser import launch_chromium
from tests.support.media import write_image
from tests.support.models import make_synthetic_pixels, read_image_array, run_cli
from tests.video.test_clips import write_clip

SPECIAL_NAME = "<img src=x onerror=alert(1)> #1 100% é.jpg"


def read_cards(name):
    with Path(name).open() as file:
        return list(Gallery(Path(name)).read(file))


def test_photos_and_best_clip_frames_are_sorted_by_score(small_graph_path, tmp_path):
    for seed, name in enumerate(["a.jpg", "b.jpg", SPECIAL_NAME, "\udcff.jpg"]):
        write_image(f"in/{name}", seed, size=(600, 300))
    write_clip("in/c.mp4", [0, 40, 80])
    predict(tmp_path / "in", gallery="pages/g.html", objects="o.jsonl", threshold=0.2)
    cards, page = read_cards("pages/g.html"), Path("pages/g.html").read_text()
    assert len(cards) == 5 and [card["score"] for card in cards] == sorted(
        (card["score"] for card in cards), reverse=True
    )
    photo_card = next(card for card in cards if card["source"] == "in/a.jpg")
    assert photo_card["score"] == Detector().objects("in/a.jpg", 0.2).score and photo_card["objects"][0]["outline"]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(photo_card["thumbnail"])))
    assert np.abs(np.asarray(thumbnail, int) - Image.open("in/a.jpg").resize((256, 128))).mean() < 8
    assert tmp_path.name not in page and "onerror=" not in page and "outline" not in Path("o.jsonl").read_text()


def test_gallery_replaces_only_a_gallery_of_the_same_photos(small_graph_path):
    write_image("card/a.jpg", 0, "2024:05:01 10:00:00")
    write_image("card/b.jpg", 1)
    predict("card", "out", gallery="g.html")
    thumbnails = [card["thumbnail"] for card in read_cards("g.html")]
    assert set(read_stamp(Path("out/a.png"))) == {"format", "made_by", "source", "origin", "whole"}
    os.truncate("card/b.jpg", 700)
    result = predict("card", "out", gallery="g.html", resume=True)
    assert (result.skipped, len(result.failed)) == (1, 1)
    assert [card["thumbnail"] for card in read_cards("g.html")] == thumbnails
    page = Path("g.html").read_text()
    write_image("card/a.jpg", 2, "2024:05:02 09:00:00")
    assert "another file" in run_cli("predict card --gallery g.html", 1).stderr and Path("g.html").read_text() == page
    Path("mine.html").write_text("<h1>Mine</h1>")
    assert "did not write" in run_cli("predict card --gallery mine.html", 1).stderr


def test_jpeg_overlay_is_resumed_and_protected(small_graph_path):
    def predict_overlay(**options):
        return predict("in", "in", save=["overlay"], overlay_format="jpeg", **options)

    write_image("in/a.jpg", 0, "2024:05:01 10:00:00", (600, 400))
    predict("in", "png", save=["overlay"])
    assert (predict_overlay().written, predict_overlay(resume=True).skipped) == (1, 1)
    assert sorted(path.name for path in Path("in").iterdir()) == ["a.jpg", "a.overlay.jpg"]
    assert np.abs(read_image_array("in/a.overlay.jpg") - read_image_array("png/a.overlay.png").astype(int)).mean() < 4
    os.truncate("in/a.overlay.jpg", 2000)
    assert predict_overlay(resume=True).written == 1
    write_image("in/a.jpg", 1, "2024:05:02 09:00:00")
    assert "another file" in predict_overlay().failed[0]
    write_image("out/a.overlay.jpg")
    assert "did not write" in run_cli("predict in --out out --save overlay --overlay-format jpeg", 1).stderr


def test_jpeg_stamp_can_span_several_comment_segments():
    stamp = {"found": "x" * 150_000}
    Path("a.jpg").write_bytes(jpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8), stamp))
    assert read_stamp(Path("a.jpg")) == stamp | {"whole": True} and not read_image_array("a.jpg").any()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.mark.full
def test_browser_renders_ten_thousand_photos(browser):
    names = [SPECIAL_NAME, *(f"{number}.jpg" for number in range(1, 10_000))]
    write_image(f"in/{SPECIAL_NAME}")
    record = {"width": 90, "height": 60, "thumbnail": encode_thumbnail(make_synthetic_pixels(1)[0, :40, :60])}
    list_entries = []
    for rank, name in reversed(list(enumerate(names))):
        objects = [{"score": score, "outline": [5, 5, 40, 5, 40, 40]} for score in (1 - rank / 10_000, 0.6)]
        list_entries.append(
            ListEntry(f"in/{name}", "done", "", [record | {"score": objects[0]["score"], "objects": objects}])
        )
    with Path("g.html").open("w") as file:
        Gallery(Path("g.html")).write(
            file, [*list_entries, ListEntry(f"raw/{SPECIAL_NAME}.cr2", "ignored", f"{SPECIAL_NAME} is raw.", ())]
        )
    page, errors = browser.new_page(), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda error: errors.append(error))
    page.goto(Path("g.html").absolute().as_uri())
    assert page.inner_text("#problems li") == f"{SPECIAL_NAME}.cr2 ignored: {SPECIAL_NAME} is raw."
    cards = page.locator("main a")
    assert page.inner_text("#count") == "10,000 of 10,000 shown" and 0 < cards.count() < 60
    assert cards.locator("span").all_inner_texts()[:3] == names[:3]
    assert cards.first.locator("polygon:visible").count() == 2
    assert cards.first.locator("image").get_attribute("href").endswith(record["thumbnail"])
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.get_by_text("9999.jpg").wait_for()
    assert cards.count() < 60
    page.fill("#threshold", "0.9")
    page.evaluate("scrollTo(0, 0)")
    assert page.inner_text("#count") == "1,001 of 10,000 shown"
    cards.get_by_text(SPECIAL_NAME).wait_for()
    assert cards.first.locator("polygon:visible").count() == 1 and not errors
    with page.expect_popup() as popup:
        cards.first.click()
    assert popup.value.wait_for_function("document.images[0]?.naturalWidth").json_value() == 90
