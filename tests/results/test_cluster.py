"""Tests marked `full` run on a real local Ray cluster, each in a subprocess."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from errnet_trt.graph.storage import save_graph
from errnet_trt.results.cluster import _allocate_actors
from errnet_trt.workflows.predict import predict
from tests.support.models import make_small_graph

ARGUMENTS = "-q predict in --model export/errnet.onnx --device cpu"
COMMAND = [sys.executable, "-m", "errnet_trt", *ARGUMENTS.split()]


def get_child_command_lines(process):
    command_lines = {}
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            command_lines[child] = " ".join(child.cmdline())
    return command_lines


@pytest.mark.full
def test_results_match_a_local_run_after_a_worker_is_killed(small_graph_path, synthetic_dataset):
    Path("in").mkdir()
    for index in range(400):
        os.link(synthetic_dataset / f"Imgs/scene-{index % 24}.jpg", f"in/{index}.jpg")
    Path("in/broken.jpg").write_text("x")
    predict("in", "local", model=small_graph_path, objects="local.jsonl", device="cpu")
    process = psutil.Popen(
        [*COMMAND, "--out", "ray", "--objects", "ray.jsonl", "--ray"], stderr=subprocess.PIPE, text=True
    )
    try:
        deadline = time.monotonic() + 180
        while len(list(Path("ray").glob("*.png"))) < 20:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        children = get_child_command_lines(process)
        assert not any("dashboard/dashboard.py" in line for line in children.values()), "it would probe the network"
        next(child for child, line in children.items() if line.startswith("ray::") and "_Worker" in line).kill()
        assert len(list(Path("ray").glob("*.png"))) < 400
        stderr = process.communicate(timeout=240)[1]
    finally:
        with suppress(psutil.Error):
            process.terminate()
    assert process.returncode == 1 and "\nin/broken.jpg" in f"\n{stderr}"
    assert all(Path("ray", path.name).read_bytes() == path.read_bytes() for path in Path("local").iterdir())
    assert Path("ray.jsonl").read_text() == Path("local.jsonl").read_text()


@pytest.mark.full
def test_worker_error_is_reported_without_a_traceback(small_graph_path, synthetic_dataset):
    save_graph(make_small_graph(trained=False), small_graph_path)
    Path("in").symlink_to(synthetic_dataset / "Imgs")
    result = subprocess.run([*COMMAND, "--out", "ray", "--ray"], capture_output=True, text=True, timeout=240)
    assert result.returncode == 1 and "untrained" in result.stderr and "Traceback" not in result.stderr


CRASH_HOOK = """
import os, signal, sys

def handle_event(event, arguments):
    if event == "open" and str(arguments[0]).endswith("fatal.jpg") and "--ray" not in sys.argv:  # In an actor.
        from errnet_trt.system.cpu import get_core_count
        import ray

        with open(os.environ["CRASH_LOG"], "a") as file:
            print(get_core_count(), int(ray.get_runtime_context().get_assigned_resources()["CPU"]), file=file)
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(handle_event)
"""


@pytest.mark.full
def test_file_that_crashes_its_actor_fails_and_the_others_finish(small_graph_path, synthetic_dataset, tmp_path):
    shutil.copytree(synthetic_dataset / "Imgs", "in")
    Path("in/scene-3.jpg").rename("in/scene-3-fatal.jpg")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(CRASH_HOOK)
    paths = os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]])
    env = os.environ | {"PYTHONPATH": paths, "CRASH_LOG": str(tmp_path / "crashes")}
    result = subprocess.run([*COMMAND, "--out", "ray", "--ray"], capture_output=True, text=True, timeout=240, env=env)
    assert (
        result.returncode == 1
        and "fatal.jpg killed its Ray actor" in result.stderr
        and "Traceback" not in result.stderr
    )
    assert len(list(Path("ray").glob("*.png"))) == 23
    crashes = [line.split() for line in Path("crashes").read_text().splitlines()]
    assert 2 <= len(crashes) <= 3 and all(used == reserved for used, reserved in crashes)


@pytest.mark.parametrize(
    ("nodes", "on_gpus", "expected"),
    [
        ([{"CPU": 2}], False, (1, 2)),
        ([{"memory": 1}, {"CPU": 64}, {"CPU": 12}], False, (19, 4)),
        ([{"CPU": 4}, {"CPU": 24, "GPU": 4}, {"CPU": 96, "GPU": 2}], True, (6, 6)),
        ([{"CPU": 2, "GPU": 4}], True, (2, 1)),
    ],
)
def test_actors_fit_their_nodes(nodes, on_gpus, expected):
    assert _allocate_actors(nodes, on_gpus) == expected


@pytest.mark.full
def test_sigterm_exits_143_and_the_run_resumes(small_graph_path, synthetic_dataset):
    Path("in").mkdir()
    for index in range(400):
        os.link(synthetic_dataset / f"Imgs/scene-{index % 24}.jpg", f"in/{index}.jpg")
    command = [*COMMAND, "--objects", "ray.jsonl", "--ray"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 180
        while not Path("ray.jsonl").exists() and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.02)
        process.terminate()
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 143 and "SIGTERM" not in stderr and "Traceback" not in stderr
    finished_count = len(Path("ray.jsonl").read_text().splitlines())
    stdout = subprocess.run([*command, "--resume"], capture_output=True, text=True, timeout=240, check=True).stdout
    assert 0 < finished_count < 400 and f"{400 - finished_count} written, {finished_count} already done" in stdout
