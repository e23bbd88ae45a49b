"""GPU time is scarce, so none of it may be lost to an error in the commands."""

import importlib
import json
import os
import subprocess
from pathlib import Path

import click
import psutil
import pytest
from click.testing import CliRunner

from bench import gpu_check
from bench.stages import FIRST_RUN, STAGES, Stage
from errnet_trt.cli import main
from errnet_trt.system import cuda
from scripts import gpu_bundle
from tests.support.environments import get_environment_python
from tests.support.fake_gpu import GPU
from tests.support.models import ROOT

ALL_STAGES = ",".join(STAGES)


@pytest.fixture
def commands(monkeypatch):
    """The commands that would have run on a GPU."""
    commands = []
    monkeypatch.setattr(gpu_check, "list_gpus", lambda: ((GPU,), ""))
    monkeypatch.setattr(gpu_check, "_write_scenes", lambda directory, count: None)
    monkeypatch.setattr(gpu_check, "run_command", lambda command, *_: commands.append(command) or "passed")
    return commands


def invoke_check(*arguments):
    return CliRunner().invoke(gpu_check.main, ["--out", "a directory", *arguments], catch_exceptions=False)


def read_stages():
    return json.loads(Path("a directory/gpu-check.json").read_text())["stages"]


@pytest.mark.parametrize("arguments", [[], ["--rehearse"], ["--weights", "my weights.pth", "--calib", "scenes"]])
def test_every_command_parses(commands, arguments):
    for name in (
        "scenes/a",
        "my weights.pth",
        "scenes.safetensors",
        "engines/lean.fp16.engine",
        "export/lean.fp16.onnx",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    invoke_check("--stages", ALL_STAGES, *arguments)
    assert len(commands) == sum(len(stage.commands) for stage in STAGES.values())
    for command in commands:
        module, *words = command[command.index("-m") + 1 :]
        if module == "pytest":
            assert all(Path(word).exists() for word in words if word.startswith(str(ROOT)))
            continue
        program = main if module == "errnet_trt" else importlib.import_module(module).main
        if isinstance(program, click.Group):
            name, *words = (word for word in words if word != "-q")
            program = program.get_command(click.Context(program), name)
        assert program.make_context(module, words)


def test_first_run_cannot_exceed_eight_minutes():
    concurrent_seconds = max(stage.timeout for stage in FIRST_RUN.values() if stage.is_concurrent)
    assert concurrent_seconds + sum(stage.timeout for stage in FIRST_RUN.values() if not stage.is_concurrent) < 480


def test_without_tensorrt_the_fused_backend_is_used(commands, monkeypatch):
    monkeypatch.setattr(gpu_check.trt, "list_installed_libraries", list)
    assert invoke_check("--stages", ALL_STAGES).exit_code == 0
    assert read_stages()["tensorrt-fp16"]["status"] == "skipped: TensorRT is not installed"
    assert {command[command.index("--backend") + 1] for command in commands if "--backend" in command} == {"fused"}


def test_without_a_gpu_nothing_passes_for_a_gpu_run(commands, monkeypatch):
    monkeypatch.setattr(gpu_check, "list_gpus", lambda: ((), "no driver"))
    assert invoke_check().exit_code == 1 and not commands
    assert "This was a rehearsal." in invoke_check("--rehearse", "--stages", "comparison").output


def test_stage_that_fails_or_times_out_stops_no_other(monkeypatch):
    replacements = {
        "doctor": Stage(("no-such-program",), 0.5, is_concurrent=True),
        "all-peers": Stage(("sh -c 'sleep 600 & echo $! > child.pid; wait'",), 0.5),
        "tune": Stage(("sh -c 'echo broke; exit 1'", "touch not-reached"), 60),
        "deploy": Stage(("sh -c 'echo [1] > $1' --json result.json",), 60),
    }
    monkeypatch.setattr(gpu_check, "STAGES", replacements)
    result = invoke_check("--rehearse", "--stages", ",".join(replacements), "--work", "work", "--timeout-scale", "1")
    assert result.exit_code == 1 and not Path("work/not-reached").exists()
    assert [stage["status"] for stage in read_stages().values()] == ["FAILED", "TIMED OUT", "FAILED", "passed"]
    assert read_stages()["deploy"]["result"] == [1]
    assert sorted(path.name for path in Path("a directory").iterdir()) == ["gpu-check.json", "gpu-check.log"]
    assert all(text in Path("a directory/gpu-check.log").read_text() for text in ("broke\n", "not on the PATH"))
    child_id = int(Path("work/child.pid").read_text())
    assert not psutil.pid_exists(child_id) or psutil.Process(child_id).status() == psutil.STATUS_ZOMBIE


@pytest.mark.full
@pytest.mark.skipif(bool(cuda.list_gpus()[0]), reason="there is a GPU to run it on")
def test_rehearsal_with_the_gpu_hosts_versions(commands, narrow_weights, synthetic_dataset):
    """On Python 3.12, with the bundle's small packages only: no TensorRT, PyAV, FastAPI or pycocotools."""
    python = get_environment_python("gpu-host")
    subprocess.run([python, "-m", "compileall", "-q", *(ROOT / name for name in ("errnet_trt", "bench", "scripts"))],
                   env=os.environ | {"PYTHONPYCACHEPREFIX": str(Path("bytecode").absolute())}, check=True)  # fmt: skip
    gpu_bundle.main(["pack", "bundle", "--sets", "packages"])
    subprocess.run([python, "-m", "scripts.gpu_bundle", "unpack", "bundle", "host"], check=True)
    Path("host/site/av").rename("av-removed")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(Path("host/site").absolute())])}

    invoke_check("--stages", "kernels,tests")  # Collect the selections that a GPU would run.
    for command in commands:
        collected = subprocess.run([python, *command[1:], "--collect-only"], capture_output=True, env=variables)
        assert collected.returncode == 0, collected.stdout

    arguments = ["--rehearse", "--out", "a directory", "--weights", narrow_weights, "--calib", synthetic_dataset]
    arguments += ["--stages", ALL_STAGES]
    process = subprocess.run([python, "-m", "bench.gpu_check", *arguments], env=variables)
    assert process.returncode == 0, Path("a directory/gpu-check.log").read_text()
    skipped_names = {name for name, stage in read_stages().items() if stage["status"] != "passed"}
    assert skipped_names == {"inductor-1", "inductor-32", "tensorrt-fp16", "sanitizer"}
    assert read_stages()["fused-int8"]["parity-fused-int8"]["environment"]["packages"]["triton"] == "3.6.0"
