"""`errnet-trt doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click
from tabulate import tabulate

from . import options
from .output import format_environment, report_result

if TYPE_CHECKING:
    from ..workflows.doctor import DoctorResult


def _format_summary(result: DoctorResult) -> str:
    rows = (
        (check.name, check.status.upper() if check.status == "broken" else check.status, check.detail)
        for check in result.results
    )
    return f"{tabulate(list(rows), tablefmt='plain')}\n{format_environment(result.environment)}"


@click.command()
@options.json
def doctor(json_path: Path | None) -> None:
    """Test each runtime, and report what to install."""
    from ..workflows.doctor import doctor

    result = doctor()
    report_result(_format_summary(result), result, json_path, result.passed)
