"""`errnet-trt export`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from .. import contract
from . import options
from .output import format_untrained_note

if TYPE_CHECKING:
    from ..workflows.export import ExportResult


def _format_summary(result: ExportResult) -> str:
    info = result.info
    lines = [
        f"Wrote {result.path}: ERRNet ({info.arch}, {info.encoder}), {info.input} in, {', '.join(info.outputs)} out.",
        f"Rewrites: {', '.join(result.passes) or 'none'}.",
    ]
    if info.teacher:
        lines.append("It is pruned, so its masks differ from its teacher's.")
        lines.append("If an unpruned model is also here, give --model to use this one, or let deploy choose it.")
    return "\n".join(lines + format_untrained_note(info.trained))


@click.command()
@options.create_weights_option("The checkpoint. [default: random weights]")
@options.arch
@options.encoder
@click.option("--optimize/--no-optimize", default=True, help="Apply the graph passes, which preserve the outputs.")
@click.option(
    "--input",
    type=click.Choice(contract.INPUT_KINDS),
    default="float",
    help="uint8 takes unnormalized pixels; photo takes them at any size, but cannot be built into an engine.",
)
@click.option(
    "--outputs",
    type=options.CommaSeparated(click.Choice(contract.OUTPUTS, case_sensitive=False)),
    default=",".join(contract.OUTPUTS),
    help="The outputs to keep.",
)
@click.option("--out", type=options.PATH, default=contract.DEFAULT_GRAPH, help="The graph to write.")
@options.overwrite_trained
def export(**kwargs: Any) -> None:
    """Export a checkpoint as an ONNX graph."""
    from ..workflows.export import export

    click.echo(_format_summary(export(**kwargs)))
