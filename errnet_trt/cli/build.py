"""`errnet-trt build`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .. import contract
from . import options
from .output import format_table, format_untrained_note

if TYPE_CHECKING:
    from ..artifacts.metadata import GraphMetadata
    from ..workflows.build import BuildResult


def _format_budget(metadata: GraphMetadata, convolution_count: int) -> Iterator[str]:
    if not (budget := metadata.budget) or not (calibration := metadata.calibration):
        return
    yield f"Calibrated ({calibration.method}) on {calibration.photos} from {calibration.origin}."
    yield f"{len(metadata.int8_layers)} of {convolution_count} convolutions are INT8."
    if metadata.sensitive:
        yield f"Kept in FP16 to meet the budget: {', '.join(metadata.sensitive)}."
    yield f"Against FP32 on {budget.photos} held out{'' if budget.enforced else ' (budget not enforced)'}:"
    rows = (
        (form, name, f"{error.mean_abs:.4f}", f"{error.flipped:.2%}", "within" if error.passed else "OVER")
        for form, outputs in budget.forms.items()
        for name, error in outputs.items()
    )
    yield format_table(["form", "output", "mean", "flipped", "budget"], rows)


def _format_summary(result: BuildResult) -> str:
    metadata, record, lines = result.metadata, result.record, [f"Graph: {result.graph}"]
    assert metadata.info
    if result.cpu_graph:
        lines.append(f"Graph for a CPU: {result.cpu_graph}")
    if metadata.info.precision != "fp32":
        lines.append(f"Kept in FP32 for their range: {', '.join(metadata.kept_fp32) or 'none'}.")
    lines += _format_budget(metadata, result.convolutions)
    if record:
        builder = f"{record.library} {record.version} for {record.target}"
        lines.append(f"Engine: {result.engine} ({record.size / 1e6:.0f} MB, batches up to {record.batch}, {builder})")
        if trials := record.details.tuning:
            rows = ((trial.candidate, "kept" if trial.kept else "", trial.outcome) for trial in trials)
            lines.append(format_table(["tried", "", "outcome"], rows))
        ran = record.details.checked
        lines.append("It was run and checked against its graph." if ran else "It has not been run: no GPU is in use.")
    return "\n".join(lines + format_untrained_note(metadata.info.trained))


@click.command()
@click.argument("graph", type=options.PATH, default=contract.DEFAULT_GRAPH, metavar="[ONNX]")
@click.option("--fp16", is_flag=True, help="Half precision. Nodes that risk overflow stay in FP32.")
@click.option("--int8", is_flag=True, help="INT8, within an error budget. Requires --calib.")
@click.option("--fp32", is_flag=True, help="Full precision.")
@click.option("--calib", type=options.PATH, help="Calibration images: a directory or a data set.")
@click.option("--method", type=click.Choice(contract.CALIBRATION_METHODS), default="mse", help="Calibration method.")
@click.option("--calib-photos", type=click.IntRange(16), default=contract.CALIBRATION_IMAGES, help="Sample size.")
@click.option("--seed", default=0, help="Seed for sampling the calibration images.")
@options.add_budget_options
@click.option("--batch", type=options.BATCH, default=contract.DEFAULT_BATCH, help="The engine's maximum batch size.")
@click.option("--backend", type=click.Choice(list(contract.ENGINE_SUFFIXES)), default="tensorrt", help="Engine type.")
@click.option("--tune", is_flag=True, help="Time more candidates on this GPU at --batch, and keep the fastest.")
@click.option("--graph-only", is_flag=True, help="Write the graph, which suffices for a CPU, but no engine.")
@options.device
def build(
    graph: Path,
    calib: Path | None,
    method: str,
    calib_photos: int,
    seed: int,
    budget_mean: float | None,
    budget_flipped: float | None,
    **kwargs: Any,
) -> None:
    """Build an FP16, INT8 or FP32 engine from a graph."""
    precisions = [precision for precision in contract.PRECISIONS if kwargs.pop(precision)]
    if len(precisions) != 1:
        raise click.UsageError(f"Pass exactly one of --fp16, --int8 and --fp32, got {len(precisions)}.")
    from ..artifacts.accuracy import create_int8_budget
    from ..lowering.lower import Calibration
    from ..workflows.build import build

    calibration = Calibration(calib, method, calib_photos, seed, create_int8_budget(budget_mean, budget_flipped))
    click.echo(_format_summary(build(graph, precisions[0], calibration=calibration, **kwargs)))
