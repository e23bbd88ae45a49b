"""A run that stops at any point keeps its finished records, and `--resume` completes it."""

import csv
import json
import os
import random
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import chdir, suppress
from itertools import count
from pathlib import Path

import pytest

from errnet_trt import Refusal
from errnet_trt.backends.onnxruntime.runner import OnnxRunner
from errnet_trt.results.gallery import Gallery
from errnet_trt.results.journal import Journal
from errnet_trt.results.lists import ListWriter
from errnet_trt.results.writer import render_frame
from errnet_trt.workflows.predict import predict
from tests.results.test_recorder import create_pipe
from tests.support.media import write_image
from tests.support.models import run_cli
from tests.support.streams import encode_clip
from tests.video.test_clips import write_clip

pytestmark = pytest.mark.usefixtures("small_graph_path")
LIST_NAMES = ["o.jsonl", "o.csv", "o.json"]


def write_card(photo_count=4):
    for seed in range(photo_count):
        write_image(f"card/{seed}.jpg", seed, "2024:05:01 10:00:00" if seed % 2 else None)
    write_clip("card/clip.mp4", [0, 40, 80, 120])
    Path("card/broken.jpg").write_text("x")
    Path("card/raw.cr2").write_text("x")


def read_rows(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def call_after_outcome(monkeypatch, index, callback):
    add, indices = ListWriter.add, count()

    def add_then_call(self, outcome):
        add(self, outcome)
        if next(indices) == index:
            callback()

    monkeypatch.setattr(ListWriter, "add", add_then_call)


def skip_final_write(monkeypatch):
    """Simulate SIGKILL, after which `ListWriter` writes no list."""
    monkeypatch.setattr(ListWriter, "__exit__", lambda self, *_: self.journal.close())


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("seed", range(6))
def test_run_stopped_at_random_points_resumes_to_the_same_files(small_graph_path, monkeypatch, seed):
    """A simulated SIGKILL skips the final write of the lists, and may leave a partial line in the journal."""
    rng, name = random.Random(seed), LIST_NAMES[seed % 3]
    write_card()
    arguments = {"objects": name, "gallery": "g.html", "model": small_graph_path.absolute(), "threshold": 0.2}
    arguments |= {"out": "masks"} if seed % 2 else {}
    shutil.copytree("card", "unbroken/card")
    with chdir("unbroken"):
        expected = predict("card", **arguments)
    for _ in range(3):
        is_killed = rng.random() < 0.6
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            call_after_outcome(patch, rng.randrange(9), raise_interrupt)
            if is_killed:
                skip_final_write(patch)
            predict("card", resume=True, **arguments)
        if is_killed:
            os.truncate(f"{name}.journal", max(0, Path(f"{name}.journal").stat().st_size - rng.randrange(200)))
    actual = predict("card", resume=True, **arguments)
    assert (actual.written + actual.skipped, actual.failed) == (expected.written, expected.failed)
    assert actual.skipped > 0
    for path in [Path(name), Path("g.html"), *Path().glob("masks/*.png")]:
        assert path.read_bytes() == Path("unbroken", path).read_bytes()


KILL_AFTER_THREE = """
import itertools, os, sys
from errnet_trt.cli import main
from errnet_trt.results.lists import ListWriter

add, indices = ListWriter.add, itertools.count(1)
ListWriter.add = lambda *arguments: (add(*arguments), next(indices) == 3 and os.kill(os.getpid(), int(sys.argv[1])))
main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("signal_number", "exit_status"),
    [(signal.SIGINT, 1), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_signal_keeps_finished_records(signal_number, exit_status):
    for seed in range(5):
        write_image(f"card/{seed}.jpg", seed)
    command = [sys.executable, "-c", KILL_AFTER_THREE, str(signal_number), "-q", "predict", "card"]
    process = subprocess.run([*command, "--objects", "o.jsonl"], capture_output=True, text=True)
    assert process.returncode == exit_status
    assert len(re.findall("incomplete.*--resume", process.stderr)) == (signal_number != signal.SIGKILL)
    assert len(read_lines("o.jsonl")) == 3
    assert "2 written, 3 already done" in run_cli("predict card --objects o.jsonl --resume").stdout
    assert Path("o.jsonl").read_text() == run_cli("predict card --objects -").stdout


def test_clip_resumes_at_its_first_missing_frame(monkeypatch):
    write_clip("a.mp4", range(0, 240, 40))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_outcome(patch, 3, raise_interrupt)
        predict("a.mp4", objects="o.csv", batch=1)
    assert {(row["frame"], row["status"]) for row in read_rows("o.csv")} == {(str(n), "pending") for n in range(4)}
    calls, run = [], OnnxRunner._run
    monkeypatch.setattr(OnnxRunner, "_run", lambda *arguments: calls.append(1) or run(*arguments))
    assert [predict("a.mp4", objects="o.csv", batch=1, resume=True).skipped for _ in range(2)] == [0, 1]
    assert len(calls) == 2


def test_resume_reruns_after_options_or_content_change():
    write_image("a.jpg", 0, "2024:05:01 10:00:00")
    assert [predict("a.jpg", objects="o.jsonl", resume=True, threshold=0.2).written for _ in range(2)] == [1, 0]
    assert predict("a.jpg", objects="o.jsonl", resume=True, min_area=9999).written == 1
    assert not read_lines("o.jsonl")[0]["objects"]
    write_image("a.jpg", 1, "2024:05:01 10:00:00")
    assert predict("a.jpg", objects="o.jsonl", resume=True, min_area=9999).written == 1


def test_second_run_into_one_list_is_rejected(monkeypatch):
    def start_second_run():
        with pytest.raises(Refusal, match=r"Another run is writing o\.json"):
            predict("b.jpg", objects="o.json", overwrite=True)

    for name in ("a.jpg", "b.jpg"):
        write_image(name)
    call_after_outcome(monkeypatch, 0, start_second_run)
    assert predict("a.jpg", objects="o.json").written == 1 and "a.jpg" in Path("o.json").read_text()


@pytest.mark.parametrize("options", ["", "--overwrite"])
@pytest.mark.parametrize("has_earlier_list", [False, True])
def test_list_edited_during_a_run_is_kept_beside_the_new_one(monkeypatch, has_earlier_list, options):
    for seed in range(3):
        write_image(f"card/{seed}.jpg", seed)
    if has_earlier_list:
        predict("card", objects="o.csv")
    call_after_outcome(monkeypatch, 0, lambda: Path("o.csv").write_text("source,species\n"))
    result = run_cli(f"predict card --objects o.csv {options}", 1)
    assert "The new list is o-2.csv" in result.stderr and result.stdout.startswith("o-2.csv: 3 written")
    assert Path("o.csv").read_text() == "source,species\n" and len({row["source"] for row in read_rows("o-2.csv")}) == 3


def test_csv_and_gallery_are_sorted_and_name_every_problem():
    write_card()
    os.truncate("card/0.jpg", 700)
    write_clip("card/cut.mkv", range(0, 1200, 40), codec="mpeg4")
    os.truncate("card/cut.mkv", Path("card/cut.mkv").stat().st_size // 2)
    Path("=1+1.jpg").write_text("x")
    for _ in range(2):  # The second run finds the lists among its inputs.
        predict(["card", "=1+1.jpg"], objects="card/o.csv", gallery="card/g.html", threshold=0.2)
        rows, page = read_rows("card/o.csv"), Path("card/g.html").read_text()
        scores = [float(row["photo_score"] or -1) for row in rows]
        assert scores == sorted(scores, reverse=True) and len(set(scores)) > 3
        problems = {Path(row["source"]).name: (row["status"], row["cause"]) for row in rows if row["status"] != "done"}
        expected = {"0.jpg": "failed", "broken.jpg": "failed", "=1+1.jpg": "failed", "cut.mkv": "partial"}
        assert {name: status for name, (status, _) in problems.items()} == expected | {"raw.cr2": "ignored"}
        assert all("truncated" in problems[name][1].lower() for name in ("0.jpg", "cut.mkv"))
        assert "export it as JPEG or TIFF" in problems["raw.cr2"][1]
        assert ".cr2" in problems["raw.cr2"][1] and problems["=1+1.jpg"][1].startswith("./=")
        assert all(f"{name}</a> <b>{status}</b>" in page for name, (status, _) in problems.items())
        assert "cut.mkv is truncated" in page


@pytest.mark.parametrize("name", LIST_NAMES)
def test_symbolic_link_is_followed_and_mode_is_kept(name):
    write_image("a.jpg")
    Path("private").mkdir()
    (target := Path("private", name)).touch(0o600)
    Path(name).symlink_to(target)
    for _ in range(2):
        predict("a.jpg", objects=name)
    assert Path(name).is_symlink() and "a.jpg" in target.read_text()
    assert [stat.S_IMODE(path.stat().st_mode) for path in Path("private").iterdir()] == [0o600, 0o600]


def test_latin_1_name_leaves_the_csv_valid_utf_8():
    write_image(name := os.fsdecode(b"card/caf\xe9.jpg"))
    assert [predict("card", objects="o.csv", resume=True).skipped for _ in range(2)] == [0, 1]
    assert {row["source"] for row in read_rows("o.csv")} == {name.encode(errors="backslashreplace").decode()}


def test_clip_deleted_during_a_run_is_named_as_the_cause(monkeypatch):
    write_clip("a.mp4")
    call_after_outcome(monkeypatch, 0, Path("a.mp4").unlink)
    (cause,) = predict("a.mp4", "out", objects="o.jsonl").failed
    assert cause.startswith("a.mp4: No such file") and not Path("o.jsonl").read_text()


def test_closed_pipe_is_not_reported_as_a_result_file_error(monkeypatch):
    write_clip("a.mp4")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with suppress(BrokenPipeError), os.fdopen(write_descriptor, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(BrokenPipeError):
            predict("a.mp4", "out", objects="-", gallery="g.html")
    assert "<b>pending</b>" in Path("g.html").read_text() and not list(Path("out").iterdir())


def test_temporary_directory_is_not_needed(monkeypatch):
    write_clip("a.mp4")
    monkeypatch.setattr("tempfile.tempdir", "/missing")
    assert predict("a.mp4", "out", objects="o.csv", gallery="g.html").written == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "did not write"),
        ('{"journal": 2}\n', "Upgrade"),
        ('{"journal": 1}\n\n[\n{}\n', "line 3.*discards the results"),
        *((f'{{"journal": {version}}}\n', "damaged at line 1") for version in ("1.0", '"1"', "true", "null", "0")),
    ],
)
def test_unusable_journal_is_rejected_and_kept(content, cause):
    Path("o.csv.journal").write_text(content)
    with pytest.raises(Refusal, match=cause):
        Journal(Path("o.csv"), "--objects")
    assert Path("o.csv.journal").read_text() == content


def test_rejected_run_leaves_no_journal():
    write_image("a.jpg")
    run_cli("predict a.jpg --objects o.csv --model missing.onnx", 1)
    assert not list(Path().glob("o.*"))


@pytest.mark.parametrize(
    ("name", "signal_number"),
    [
        ("o.jsonl", signal.SIGKILL),
        ("o.csv", signal.SIGHUP),
        pytest.param("o.json", signal.SIGKILL, marks=pytest.mark.full),
    ],
)
def test_live_list_grows_and_survives_a_signal(name, signal_number):
    import av

    growing_path = Path("o.json.journal" if name == "o.json" else name)
    command = [sys.executable, "-m", "errnet_trt", "predict", "-", "--objects", name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        camera = av.open(process.stdin.raw, "w", "nut", container_options={"flush_packets": "1"})
        with suppress(BrokenPipeError), camera as container:
            stream, deadline = container.add_stream("rawvideo", 2, width=96, height=64), time.monotonic() + 60
            for _ in range(3):
                container.mux(stream.encode(av.VideoFrame(96, 64)))
            last_frame = ",2,1.0," if name == "o.csv" else '"frame": 2'
            while not growing_path.exists() or last_frame not in growing_path.read_text():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            process.send_signal(signal_number)
            assert process.wait() == (0 if signal_number == signal.SIGHUP else -signal_number)
    assert name == "o.json" or last_frame in Path(name).read_text()
    Path(name).unlink(missing_ok=True)
    subprocess.run([*command, "--resume"], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    assert last_frame in Path(name).read_text()


@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
@pytest.mark.parametrize("is_edited_during_run", [False, True])
def test_list_with_a_deleted_row_is_not_replaced(monkeypatch, name, is_edited_during_run):
    def delete_last_row():
        Path(name).write_bytes(b"".join(Path(name).read_bytes().splitlines(keepends=True)[:-1]))

    for seed in range(3):
        write_image(f"card/{seed}.jpg", seed)
    if is_edited_during_run:
        call_after_outcome(monkeypatch, 2, delete_last_row)
    assert len(predict("card", objects=name).failed) == is_edited_during_run
    if not is_edited_during_run:
        delete_last_row()
    expected = Path(name).read_bytes()
    for options in ("", "--resume"):
        assert "has been edited" in run_cli(f"predict card --objects {name} {options}", 1).stderr
    assert Path(name).read_bytes() == expected
    for options in ("--resume --overwrite", "--resume"):
        assert "3 already done" in run_cli(f"predict card --objects {name} {options}").stdout


def test_deleted_list_is_rebuilt_after_a_killed_resume(monkeypatch):
    for seed in range(3):
        write_image(f"card/{seed}.jpg", seed)
    predict("card", objects="o.jsonl")
    expected = Path("o.jsonl").read_text()
    Path("o.jsonl").unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_outcome(patch, 0, raise_interrupt)
        skip_final_write(patch)
        predict("card", objects="o.jsonl", resume=True)
    assert predict("card", objects="o.jsonl", resume=True).skipped == 3 and Path("o.jsonl").read_text() == expected


def predict_pipe(frame_count, **options):
    """Return the number of frames in the COCO list `o.json` after a run on a pipe."""
    Path("pipe").unlink(missing_ok=True)
    predict(create_pipe(encode_clip("matroska", frame_count)), objects="o.json", **options)
    return len(json.loads(Path("o.json").read_text())["images"]) if Path("o.json").exists() else 0


def test_new_live_run_does_not_supersede_records_that_only_the_journal_has(monkeypatch):
    with monkeypatch.context() as patch:
        skip_final_write(patch)
        assert predict_pipe(5) == 0
    with pytest.raises(Refusal, match="--resume"):
        predict_pipe(2)
    assert predict_pipe(2, resume=True) == 5
    Path("o.json").rename("first.json")
    assert predict_pipe(2) == 2


def test_resume_writes_a_killed_live_run_over_the_longer_list_that_it_was_overwriting(monkeypatch):
    assert predict_pipe(5) == 5
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_outcome(patch, 1, raise_interrupt)
        skip_final_write(patch)
        predict_pipe(5, overwrite=True)
    assert predict_pipe(5, resume=True) == 2


def test_stopped_rerun_keeps_the_gallery_card_of_a_frame_that_it_did_not_reach(monkeypatch):
    def read_card():
        with Path("g.html").open() as file:
            (card,) = Gallery(Path("g.html")).read(file)
        return card["seconds"], card["score"], card["thumbnail"]

    def render_with_rising_score(kinds, frame, prediction):
        frame, images, record = render_frame(kinds, frame, prediction)
        return frame, images, record | {"score": frame.index / 10}

    monkeypatch.setattr("errnet_trt.results.writer.render_frame", render_with_rising_score)
    write_clip("a.mp4", range(0, 240, 40))
    predict("a.mp4", gallery="g.html")
    expected = read_card()
    call_after_outcome(monkeypatch, 0, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        predict("a.mp4", gallery="g.html")
    assert expected[0] > 0 and read_card() == expected


def run_until_killed(monkeypatch, outcome_index, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_outcome(patch, outcome_index, raise_interrupt)
        skip_final_write(patch)
        predict("card", **options)


@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
@pytest.mark.parametrize("run_kind", ["first", "rerun", "rebuild"])
def test_list_edited_after_a_kill_is_rejected_and_an_unedited_one_resumes(monkeypatch, name, run_kind):
    for seed in range(4):
        write_image(f"card/é{seed}.jpg", seed)
    if run_kind != "first":
        predict("card", objects=name)
    run_until_killed(monkeypatch, 2, objects=name, resume=run_kind == "rebuild", overwrite=run_kind == "rebuild")
    original, journal = Path(name).read_bytes(), Path(f"{name}.journal").read_bytes()
    lines = original.splitlines(keepends=True)
    for edited in (b"".join(lines[:1] + lines[2:]), re.sub(rb"([ ,])0\.", rb"\g<1>1.", original), original + lines[-1]):
        Path(name).write_bytes(edited)
        with pytest.raises(Refusal, match="has been edited"):
            predict("card", objects=name, resume=True)
        assert Path(name).read_bytes() == edited
    results = set()
    for missing_size in [0] if run_kind == "rerun" else [0, 9, len(lines[-1])]:
        Path(name).write_bytes(original[: len(original) - missing_size])
        Path(f"{name}.journal").write_bytes(journal)
        run_until_killed(monkeypatch, 0, objects=name, resume=True)
        assert predict("card", objects=name, resume=True).skipped >= 3
        results.add(Path(name).read_bytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", LIST_NAMES)
def test_run_killed_after_replacing_its_list_resumes(monkeypatch, name):
    write_image("a.jpg")
    for threshold in (0.5, 0.2):
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "set_list_sha256", lambda *_: None)
            predict("a.jpg", objects=name, threshold=threshold)
        assert predict("a.jpg", objects=name, threshold=threshold, resume=True).skipped == 1


def test_blank_journal_lines_are_ignored():
    write_clip("a.mp4", [0, 40])
    predict("a.mp4", objects="o.csv")
    expected, path = Path("o.csv").read_bytes(), Path("o.csv.journal")
    path.write_bytes(b"\n" + path.read_bytes().replace(b"\n", b"\n\n \r\n"))
    assert predict("a.mp4", objects="o.csv", resume=True).skipped == 1 and Path("o.csv").read_bytes() == expected
