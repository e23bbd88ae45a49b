"""`errnet-trt deploy`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..contract import DEFAULT_BATCH, MASK
from ..system.install import require_modules
from . import options
from .output import format_skipped_models, format_table, format_verdict, report_result

if TYPE_CHECKING:
    from ..workflows.deploy import Deployment


def _format_summary(result: Deployment) -> str:
    fps_by_model = {timing.model: f"{timing.fps:.1f}" for timing in result.bench.results if timing.batch == 1}
    scores = {model: f"{means.s_measure:.4f}" for model, means in result.scores.items()}
    rows = (
        (
            parity.model,
            f"{parity.runtime}, {parity.device}",
            format_verdict(parity.passed),
            f"{parity.outputs[MASK].mean_abs:.1e}",
            fps_by_model.get(parity.model),
            *[scores.get(parity.model)] * bool(scores),
        )
        for parity in result.parity.results
    )
    headers = ["model", "ran on", "parity", "mean difference", "FPS at batch 1", *["S-measure"] * bool(scores)]
    lines = [*result.bench.notes, format_table(headers, rows), *format_skipped_models(result.skipped)]
    return "\n".join([*lines, result.headline, result.recommendation])


@click.command()
@options.create_weights_option("The checkpoint. [default: random weights]")
@click.option("--calib", type=options.PATH, help="INT8 calibration images: a directory or a data set.")
@click.option("--data", type=options.PATH, help="Data set for parity and scores. [default: --calib, if it has masks]")
@options.arch
@options.encoder
@click.option("--batch", type=options.BATCH, default=DEFAULT_BATCH, help="The engines' maximum batch size.")
@options.seconds
@click.option("--report", type=options.PATH, default="report.html", help="The HTML report to write.")
@options.overwrite_trained
@options.device
def deploy(report: Path, **kwargs: Any) -> None:
    """Export, build, check parity, evaluate and benchmark, and write one report."""
    if report.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"expected a name that ends in .html, got {report.name}", param_hint="--report")
    require_modules("deploy", "torch", "matplotlib")
    from ..workflows.deploy import deploy
    from ..workflows.report import create_report_output, write_report

    report_output = create_report_output(report, kwargs["overwrite"])
    result = deploy(**kwargs)
    write_report(result, report_output)
    report_result(f"{_format_summary(result)}\nReport: {report}", result, None, result.passed)
