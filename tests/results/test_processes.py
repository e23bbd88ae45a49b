"""Photos in worker processes, on the fake GPU."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from errnet_trt import Refusal
from errnet_trt.backends.cuda_graph import CudaGraphRunner
from errnet_trt.inference.options import PredictOptions
from errnet_trt.results import processes
from errnet_trt.system import memory
from errnet_trt.workflows.predict import predict
from tests.results.test_concurrent_clips import read_files
from tests.results.test_journal import read_lines
from tests.support.media import write_image
from tests.support.models import run_cli
from tests.video.test_clips import write_clip

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="worker processes need Linux")

CRASHING_WORKER = """
import os, runpy
from errnet_trt.results.writer import _PhotoReader

read = _PhotoReader.read
_PhotoReader.read = lambda self: os.kill(os.getpid(), 9) if self.job.source == "card/1.jpg" else read(self)
runpy.run_module("errnet_trt.results.worker", run_name="__main__")
"""
BLOCKING_WORKER = """
import runpy, sys, time
from errnet_trt.results.writer import _PhotoReader

_PhotoReader.read = lambda self: (print("blocked", file=sys.stderr, flush=True), time.sleep(600))
runpy.run_module("errnet_trt.results.worker", run_name="__main__")
"""
SCRIPT_WITHOUT_MAIN_GUARD = """
import sys, time
import pytest
from errnet_trt.cli import main
from errnet_trt.results import lists, processes
from tests.support.fake_gpu import install_fake_driver

install_fake_driver(pytest.MonkeyPatch())
processes._get_worker_count, processes._PHOTOS_PER_TASK = lambda *_: 2, 2
add = lists.ListWriter.add
lists.ListWriter.add = lambda *arguments: (add(*arguments), print("started", flush=True), time.sleep(60))
main(sys.argv[1:])
"""


@pytest.fixture
def engine_project(small_graph_path, fake_gpu):
    run_cli("build --fp32 --batch 4")
    for seed in range(6):
        write_image(f"card/{seed}.jpg", seed)


def use_workers(monkeypatch, worker_count, photos_per_task=5):
    monkeypatch.setattr(processes, "_get_worker_count", lambda *_: worker_count)
    monkeypatch.setattr(processes, "_PHOTOS_PER_TASK", photos_per_task)


def count_memory_files():
    process = psutil.Process()
    paths = [mapping.path for mapping in process.memory_maps()]
    return sum("memfd:errnet" in path for path in [*paths, *map(os.path.realpath, Path("/proc/self/fd").iterdir())])


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_exit(children):
    deadline = time.monotonic() + 10
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_results_and_failures_match_the_threaded_path(engine_project, monkeypatch):
    Path("card/2-broken.jpg").write_text("x")
    Image.new("RGB", (40, 40), "white").save("card/3-nan.png")
    write_clip("card/clip.mp4", [0, 40])
    run, children = CudaGraphRunner._run, psutil.Process().children()

    def run_with_nan_for_white(runner, batch, outputs):
        is_white = batch.min((1, 2, 3), keepdims=True) > 2
        return {name: np.where(is_white, np.nan, maps) for name, maps in run(runner, batch, outputs).items()}

    monkeypatch.setattr(CudaGraphRunner, "_run", run_with_nan_for_white)
    results = []
    for worker_count in (0, 2):
        use_workers(monkeypatch, worker_count)
        arguments = {"out": f"out{worker_count}", "save": ["mask", "edge", "overlay"], "threshold": 0.2}
        arguments |= {"objects": f"out{worker_count}/o.json", "gallery": f"out{worker_count}/g.html"}
        result = predict("card", **arguments)
        results.append((result.written, result.failed, read_files(arguments["out"])))
    assert results[0] == results[1]
    assert (result.written, len(result.failed)) == (7, 2) and "card/3-nan.png: engines" in result.failed[1]
    assert (psutil.Process().children(), count_memory_files()) == (children, 0)


@pytest.mark.full
def test_resume_skips_finished_photos(engine_project, monkeypatch):
    use_workers(monkeypatch, 1)
    predict("card", "out", objects="o.jsonl")
    Path("out/2.png").unlink()
    result = predict("card", "out", objects="o.jsonl", resume=True)
    assert (result.written, result.skipped, len(read_lines("o.jsonl"))) == (1, 5, 6)


def test_worker_crash_fails_only_the_photo_that_causes_it(engine_project, monkeypatch):
    use_workers(monkeypatch, 1, 3)
    monkeypatch.setattr(processes, "_WORKER_COMMAND", (sys.executable, "-c", CRASHING_WORKER))
    (cause,) = predict("card", "out").failed
    assert cause.startswith("card/1.jpg crashed its worker process (status -9)")
    assert sorted(path.stem for path in Path("out").glob("*.png")) == list("02345")


def test_worker_startup_failure_ends_the_run(engine_project, monkeypatch):
    use_workers(monkeypatch, 2)
    monkeypatch.setattr(processes, "_WORKER_COMMAND", (sys.executable, "-c", "exit(3)"))
    with pytest.raises(Refusal, match="status 3 during startup"):
        predict("card", "out")


def test_runner_error_ends_the_run_and_its_workers(engine_project, monkeypatch):
    use_workers(monkeypatch, 1)
    children = psutil.Process().children()
    monkeypatch.setattr(CudaGraphRunner, "_run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predict("card", "out")
    assert psutil.Process().children() == children


@pytest.mark.full
@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGINT, 1), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_signal_to_the_driver_leaves_no_worker(engine_project, signal_number, exit_status):
    for seed in range(6, 16):
        write_image(f"card/{seed}.jpg", seed)
    Path("script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    command = [sys.executable, "script.py", "predict", "card", "--out", "out", "--objects", "o.jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        assert driver.stdout.readline() == "started\n"
        children = psutil.Process(driver.pid).children()  # tqdm's lock may add a resource tracker.
        worker_count = sum("errnet_trt.results.worker" in child.cmdline() for child in children)
        driver.send_signal(signal_number)
        _, errors = driver.communicate(timeout=30)  # The workers hold standard error open until they exit.
    assert (driver.returncode, worker_count, len(read_lines("o.jsonl"))) == (exit_status, 2, 1)
    wait_for_exit(children)
    assert "Traceback" not in errors and not list(Path("out").glob(".*"))


@pytest.mark.full
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_blocked_worker_exits_with_the_driver(engine_project, signal_number):
    override = f"processes._WORKER_COMMAND = sys.executable, '-c', {BLOCKING_WORKER!r}\n"
    script = SCRIPT_WITHOUT_MAIN_GUARD.replace("main(", override + "main(")
    command = [sys.executable, "-c", script, "-q", "predict", "card", "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        assert any("blocked" in line for line in driver.stderr)
        children = psutil.Process(driver.pid).children()
        driver.send_signal(signal_number)
        driver.communicate(timeout=30)
    wait_for_exit(children)


@pytest.mark.parametrize(
    ("gpu", "core_count", "photo_count", "options", "expected"),
    [
        ("gpu", 16, 5000, {}, 16),
        ("gpu", 16, 300, {}, 4),
        ("gpu", 16, 200, {}, 0),
        ("gpu", 2, 5000, {}, 0),
        ("gpu", 16, 5000, {"smooth": 2}, 0),
        ("gpu", 16, 5000, {"tile": 500}, 0),
        (None, 16, 5000, {}, 0),
    ],
)
def test_workers_need_a_gpu_many_cores_and_many_photos(monkeypatch, gpu, core_count, photo_count, options, expected):
    monkeypatch.setattr(processes, "get_core_count", lambda: core_count)
    assert processes._get_worker_count(SimpleNamespace(gpu=gpu), PredictOptions(**options), photo_count) == expected


def test_reservation_of_a_large_image_is_visible_to_other_processes(monkeypatch):
    monkeypatch.setattr(memory, "_MAX_RESERVED_BYTES", 50_000_000)
    command = [sys.executable, "-c", "import fcntl; fcntl.lockf(open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1)"]
    with Path("lock").open("w") as lock_file:
        monkeypatch.setattr(memory, "_lock_descriptor", lock_file.fileno())
        with memory.reserve_memory((8000, 5000), 1):
            assert b"BlockingIOError" in subprocess.run(command, capture_output=True).stderr
        assert subprocess.run(command).returncode == 0
