"""How `make` chooses its interpreter and its TensorRT."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.models import ROOT


def run_make(*arguments, **programs):
    """Run a copy of the Makefile, with each of `programs` on the PATH as a shell script."""
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, name)
    Path("bin").mkdir()
    for name, script in programs.items():
        (path := Path("bin", name.replace("_", "-"))).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    variables = {"PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["make", *arguments], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("listing", "extra"), [("", "rtx"), ("NVIDIA-SMI has failed", "rtx"), ("8.9\n9.0", "rtx"), ("9.0", "tensorrt")]
)
def test_each_gpu_gets_a_tensorrt_that_runs_on_it(listing, extra):
    result = run_make("environment", uv='echo "$@"', nvidia_smi=f"echo '{listing}'")
    assert result.stdout.splitlines()[-1] == f"sync --locked --extra {extra}"


def test_missing_interpreter_is_named_before_anything_is_installed():
    result = run_make("test", uv='[ "$1" = python ] || touch installed; exit 1')
    assert result.returncode and "Python 3.14 is not installed" in result.stderr and not Path("installed").exists()


def test_bundle_has_the_locked_versions():
    locked = {
        f"{entry['name']}=={entry.get('version')}" for entry in tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    }
    assert set((ROOT / "requirements/bundle-packages.txt").read_text().split()) <= locked
