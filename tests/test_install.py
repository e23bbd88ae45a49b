"""The installed package."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import metadata
from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest
from packaging.requirements import Requirement

from errnet_trt.system import install
from tests.support.environments import get_environment_python
from tests.support.models import ROOT, make_synthetic_pixels, read_image_array, run_cli

UV = sys.executable, "-m", "uv"


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_runs_outside_the_checkout(source, small_graph_path, synthetic_dataset):
    if source == "wheel":
        run_command(*UV, "build", "--wheel", "--out-dir", "dist", ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    origin = next(Path("dist").glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run_command(*UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", "site", origin)
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    script = "import errnet_trt; print(errnet_trt)"
    assert "/site/errnet_trt" in run_command(sys.executable, "-c", script, env=environment)
    for command in (
        "build --fp16",
        "bench --seconds 0.01",
        f"predict {synthetic_dataset}/Imgs --out masks",
        f"package {small_graph_path} --out repo",
    ):
        run_command("site/bin/errnet-trt", *command.split(), env=environment)
    assert len(list(Path("masks").iterdir())) == 24 and Path("repo/errnet/config.pbtxt").exists()


@pytest.mark.full
@pytest.mark.parametrize("python_version", ["3.14", "3.12"])
def test_wheel_without_extras_in_a_new_environment(small_graph_path, synthetic_dataset, python_version):
    """With the newest libraries that pip finds. NVIDIA's containers and JetPack 7 have Python 3.12."""
    python = sys.executable if python_version == "3.14" else get_environment_python("gpu-host")
    options = [] if python_version == "3.14" else ["--ignore-requires-python", "--only-binary=:all:"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    run_command(*UV, "build", "--wheel", "--out-dir", "dist", ROOT)
    run_command(python, "-m", "venv", "env")
    wheel = next(Path("dist").glob("*.whl"))
    run_command("env/bin/pip", "install", "--no-compile", *options, wheel, env=environment)
    Path("inputs").mkdir()
    shutil.copy(synthetic_dataset / "Imgs/scene-0.jpg", "inputs")
    with av.open("inputs/clip.mp4", "w") as clip:
        stream = clip.add_stream("libx264", 25, width=352, height=352)
        for frame in (*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in make_synthetic_pixels(3)), None):
            clip.mux(stream.encode(frame))
    for command in ("doctor", f"build --int8 --graph-only --calib {synthetic_dataset}", "predict inputs --out masks"):
        run_command("env/bin/errnet-trt", *command.split(), env=environment)
    run_cli("predict inputs/scene-0.jpg --out expected --model export/errnet.int8.onnx")
    assert (
        np.abs(read_image_array("masks/scene-0.png").astype(int) - read_image_array("expected/scene-0.png")).mean() < 1
    )
    with av.open("masks/clip.mp4") as clip:
        assert len(list(clip.decode(video=0))) == 3
    shutil.rmtree("env")


def test_exactly_one_onnxruntime_and_no_pytorch_by_default():
    project = metadata("errnet-trt")
    requirements = [Requirement(line) for line in project.get_all("Requires-Dist") if "extra ==" not in line]
    assert not {"torch", "timm", "triton", "tensorrt"} & {requirement.name for requirement in requirements}
    assert {*install._EXTRA_BY_MODULE.values(), "cuda", "rtx", "tensorrt"} == set(project.get_all("Provides-Extra"))
    markers = [requirement.marker for requirement in requirements if requirement.name.startswith("onnxruntime")]
    for system, machine in product(("linux", "darwin", "win32"), ("x86_64", "AMD64", "aarch64", "arm64")):
        environment = {"sys_platform": system, "platform_machine": machine}
        assert sum(marker.evaluate(environment) for marker in markers) == 1


@pytest.mark.parametrize("command", ["export", "deploy", "train set --out w.safetensors", "bench w.pth"])
def test_missing_extra_error_includes_install_command(command, monkeypatch):
    Path("w.pth").touch()
    monkeypatch.setattr(install, "find_spec", lambda name: None)
    assert '"torch>=2.16"' in run_cli(command, 1).stderr


def test_help_imports_no_heavy_modules():
    script = "import sys, errnet_trt.cli as c; c.main(['--help'], standalone_mode=False); print(*sys.modules)"
    assert not {"numpy", "torch", "onnx", "cv2", "tqdm"} & set(run_command(sys.executable, "-c", script).split())


@pytest.mark.parametrize(
    "command",
    [
        "build",
        "build --fp16 --int8",
        "bench --batch 0",
        "parity --device gpu",
        "eval x --device gpu",
        "predict x --out m --model a --model=b",
    ],
)
def test_usage_error_exits_with_status_2(command):
    assert "Error" in run_cli(command, 2).stderr


def test_onnxruntime_telemetry_is_disabled(small_graph_path):
    """Telemetry queues events in the home directory. The control run shows that only our setting prevents that."""
    unset_variables = ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI")

    def find_telemetry(home, *command):
        Path(home).mkdir()
        environment = {key: value for key, value in os.environ.items() if key not in unset_variables}
        run_command(*command, env=environment | {"HOME": str(Path(home).resolve())})
        return list(Path(home).rglob("Microsoft"))

    assert not find_telemetry("ours", sys.executable, "-m", "errnet_trt", "bench", "--seconds", "0.01")
    offline = ["unshare", "--map-root-user", "--net"]  # So that the control's events are not sent.
    if not shutil.which("unshare") or subprocess.run([*offline, "true"], capture_output=True).returncode:
        pytest.skip("the control needs a network namespace")
    script = f"import onnxruntime as o; o.InferenceSession('{small_graph_path}')"
    assert find_telemetry("control", *offline, sys.executable, "-c", script)
