"""The environment of this package's worker processes."""

import os
import sys
from pathlib import Path


def get_python_path() -> str:
    """Return a `PYTHONPATH` with which a child process, in any directory, imports the same modules as this one."""
    return os.pathsep.join([str(Path(__file__).parents[2]), *map(os.path.abspath, filter(None, sys.path))])
