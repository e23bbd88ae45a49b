import sys
from pathlib import Path

import pytest

from errnet_trt.system import install


@pytest.mark.parametrize(
    ("extra", "expected"),
    [("torch", '"torch>=2.16"'), ("rtx", '"tensorrt-rtx>='), ("fused", '"triton>=3.9"'), ("ray", '"ray[data]')],
)
def test_install_command_does_not_require_repository_clone(extra, expected):
    command = install.get_install_command(extra)
    assert expected in command and ".[" not in command and "errnet" not in command


def test_windows_installs_torch_from_pytorch_index(fake_gpu, monkeypatch):
    assert "pytorch.org" not in install.get_install_command("torch")
    monkeypatch.setattr(sys, "platform", "win32")
    assert "pytorch.org/whl/cu13" in install.get_install_command("torch")


def test_jetson_installs_tensorrt_from_jetpack(no_gpu, monkeypatch):
    monkeypatch.setattr(install, "_JETSON_RELEASE_PATH", Path(__file__))
    assert "python3-libnvinfer" in install.get_install_command("tensorrt")
