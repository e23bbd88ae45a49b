"""`errnet-trt parity`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import options
from .output import format_skipped_models, format_table, format_untrained_note, format_verdict, report_result

if TYPE_CHECKING:
    from ..workflows.parity import ModelParity, ParityResult


def _format_model_parity(result: ModelParity) -> str:
    rows = (
        (
            name,
            f"{difference.max_abs:.1e}",
            f"{difference.mean_abs:.1e} / {difference.tolerance.mean_abs:g}",
            f"{difference.flipped:.3%} / {difference.tolerance.flipped:.2%}",
            f"{difference.iou:.4f}",
            format_verdict(difference.passed)
            + (f": looks like {difference.resembles}" if difference.resembles else ""),
            difference.worst[0][0] if difference.worst else "",
        )
        for name, difference in result.outputs.items()
    )
    verdict = format_verdict(result.passed).upper()
    lines = [
        f"{verdict} {result.model} ({result.precision}, {result.runtime} on {result.device})",
        f"against {result.reference}",
        format_table(["output", "largest", "mean / limit", "flipped / limit", "IoU", "", "worst photo"], rows),
        *filter(None, [result.problem, result.note]),
    ]
    return "\n".join(lines + format_untrained_note(result.trained))


def _format_summary(result: ParityResult) -> str:
    summary = f"Parity {'passed' if result.passed else 'FAILED'} on {result.images}."
    footer = "\n".join([*format_skipped_models(result.skipped), summary])
    return "\n\n".join([*map(_format_model_parity, result.results), footer])


@click.command()
@options.models
@options.create_weights_option("The reference. [default: the checkpoint that each model records]")
@click.option("--images", type=options.PATH, help="A directory or a data set. [default: synthetic images]")
@click.option("--save-reference", type=options.PATH, metavar="FILE.npz", help="Save PyTorch's outputs for --reference.")
@click.option("--reference-photos", type=click.IntRange(1), help="Images to save. [default: up to 64, within 30 MB]")
@click.option("--reference", type=options.PATH, metavar="FILE.npz", help="Compare with saved outputs, without PyTorch.")
@options.device
@options.json
def parity(json_path: Path | None, **kwargs: Any) -> None:
    """Compare each output of each model with PyTorch FP32.

    With no MODEL, uses every model in export/ and engines/ that this machine can run.
    """
    from ..workflows.parity import parity

    result = parity(**kwargs)
    report_result(_format_summary(result), result, json_path, result.passed)
