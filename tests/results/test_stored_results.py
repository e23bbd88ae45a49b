"""Lists, galleries, masks and journals that earlier releases stored."""

import json
import shutil
from pathlib import Path

import pytest

from errnet_trt.results.journal import Journal
from errnet_trt.results.provenance import read_stamp
from errnet_trt.workflows.predict import predict
from tests.support.media import write_image
from tests.support.models import ROOT, run_cli

LISTS = [("objects", "objects.jsonl"), ("objects", "objects.csv"), ("objects", "objects.json")]


@pytest.fixture(autouse=True)
def stored_survey(small_graph_path):
    """As release 0.2.0 wrote it, with `--threshold 0.2`."""
    shutil.copytree(ROOT / "tests/data/format-2/survey", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(("option", "name"), [*LISTS, ("gallery", "gallery.html")])
def test_stored_list_is_recognized_merged_and_resumed(option, name):
    assert "not an input" in run_cli(f"predict card/a.jpg --{option} {name}", 1).stderr
    photo = Path("card/a.jpg").read_bytes()
    write_image("card/a.jpg", 2, "2024:05:02 09:00:00")
    assert "another file" in run_cli(f"predict card --{option} {name}", 1).stderr
    Path("card/a.jpg").write_bytes(photo[:-100])
    assert "2 written, 0 already done, 1 failed" in run_cli(f"predict card --{option} {name} --resume", 1).stdout
    assert "0.3007" in Path(name).read_text()  # The stored score of a.jpg.
    Path("card/a.jpg").write_bytes(photo)
    assert "1 written, 2 already done" in run_cli(f"predict card --{option} {name} --resume").stdout


def test_stored_masks_are_recognized():
    assert read_stamp(Path("masks/a.png"))["found"]["score"] == 0.3007
    write_image("card/a.jpg", 2, "2024:05:01 10:00:00")  # An edit, which only `origin` can match.
    results = [predict("card", "masks", resume=True) for _ in range(2)]
    assert [(result.written, result.failed) for result in results] == [(3, ()), (0, ())]


def test_stored_journal_loads_every_entry():
    shutil.copytree(ROOT / "tests/data/journal-1", ".", dirs_exist_ok=True)
    journal = Journal(Path("objects.csv"), "--objects")
    journal.start_run(json.loads(Path("objects.csv.journal").read_text().splitlines()[0]))
    entries = {name: journal.get_resumable_entry(f"card/{name}") for name in ("a.jpg", "b.jpg", "c.mp4")}
    scores = {
        name: [record["score"] for record in journal.read_records(name, entry)] for name, entry in entries.items()
    }
    assert scores == {"a.jpg": [0.3007], "b.jpg": [0.2], "c.mp4": [0.2988, 0.2]}
    assert "no file" in journal.get_entry("missing.jpg").cause and not journal.get_resumable_entry("missing.jpg")
    journal.close()
    stored = Path("objects.csv.journal").read_bytes()
    assert not predict("card", objects="objects.csv", resume=True).failed
    assert Path("objects.csv.journal").read_bytes().startswith(stored)
