import os

import pytest

from tests.support.models import ROOT


def get_environment_python(name):
    """Return the Python 3.12 of the environment that `make test-full` creates from requirements/`name`.txt."""
    directory = ROOT / f".venv-{name}"
    if not (directory / "ready").exists():
        (pytest.fail if os.environ.get("ERRNET_TRT_NEED_SHARED") else pytest.skip)(
            f"needs: make {directory.name}/ready"
        )
    return directory / "bin/python"
