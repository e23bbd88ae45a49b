"""Click parameter types that the benchmarks share."""

from pathlib import Path

import click

EXISTING_PATH = click.Path(exists=True, resolve_path=True, path_type=Path)
