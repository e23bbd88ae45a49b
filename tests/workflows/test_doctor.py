import json
import sys
from contextlib import nullcontext
from pathlib import Path

import cv2
import pytest

from errnet_trt import Refusal
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.workflows import doctor
from tests.support.models import run_cli


def run_doctor(exit_code=0):
    run_cli("doctor --json d.json", exit_code)
    return {result["name"]: result for result in json.loads(Path("d.json").read_text())["results"]}


def test_missing_dependency_reports_install_command(no_gpu, monkeypatch):
    monkeypatch.setattr(trt, "list_installed_libraries", list)
    results = run_doctor()
    assert results["ONNX Runtime, CPU"]["status"] == "ok" and results["driver and GPU"]["status"] == "missing"
    assert 'pip install "tensorrt-rtx>=' in results["TensorRT"]["detail"]


def test_each_engine_backend_is_checked(interpreted_gpu):
    results = run_doctor()
    assert all("ran a tiny graph on Fake GPU" in results[name]["detail"] for name in ("TensorRT", "fused backend"))


def patch_package_versions(monkeypatch, **versions):
    versions = {name.replace("_", "-"): version for name, version in versions.items()}
    monkeypatch.setattr(
        doctor, "get_package_versions", lambda names: {name: versions[name] for name in names if name in versions}
    )


def test_conflicting_onnxruntime_packages_are_reported(no_gpu, monkeypatch):
    patch_package_versions(monkeypatch, onnxruntime="1", onnxruntime_gpu="1")
    assert "pip uninstall -y onnxruntime onnxruntime-gpu," in run_doctor(1)["packages"]["detail"]


def test_duplicate_opencv_packages_pass_unless_broken(no_gpu, monkeypatch):
    patch_package_versions(monkeypatch, opencv_python="4", opencv_python_headless="4")
    assert run_doctor()["photos"]["status"] == "ok"
    monkeypatch.setattr(cv2, "resize", None)
    assert run_doctor(1)["photos"]["status"] == "broken"


@pytest.mark.parametrize("driver", [12090, 13000])
def test_cuda_12_driver_is_reported_as_too_old(fake_gpu, driver):
    fake_gpu.device.version = driver
    with pytest.raises(Refusal, match=r"CUDA 12\.9 driver.*580 or later") if driver < 13000 else nullcontext():
        assert "Fake GPU" in doctor._check_driver()


def test_video_check_reports_ok_broken_and_missing(no_gpu, monkeypatch):
    monkeypatch.setattr(trt, "list_installed_libraries", list)
    assert run_doctor()["video"]["status"] == "ok"
    monkeypatch.setattr("av.open", None)
    assert run_doctor(1)["video"]["status"] == "broken"
    monkeypatch.setitem(sys.modules, "av", None)
    assert run_doctor()["video"]["status"] == "missing"
