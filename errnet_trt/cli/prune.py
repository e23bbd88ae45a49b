"""`errnet-trt prune`."""

from __future__ import annotations

import shlex
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ..system.install import require_modules
from ..training.pruning.recipe import PruningRecipe
from . import options
from .evaluate import SCORE_LABELS
from .output import format_table, report_result

if TYPE_CHECKING:
    from ..workflows.prune import PruneResult


def _format_summary(result: PruneResult) -> str:
    teacher, pruned = result.results
    costs = {
        "GMAC": [model.macs / 1e9 for model in result.results],
        "size in FP32, MB": [4 * model.parameters / 1e6 for model in result.results],
        "latency, ms": [model.latency_ms for model in result.results],
    }
    rows = [("side inside", teacher.side, pruned.side, "")]
    changes = [(name, f"{old:.2f}", f"{new:.2f}", f"{new / old - 1:+.0%}") for name, (old, new) in costs.items()]
    for key in ("s_measure", "e_measure", "weighted_f", "mae", "dice", "iou") if pruned.scores else ():
        old, new = (getattr(model.scores, key) for model in result.results)
        changes.append((SCORE_LABELS[key], f"{old:.4f}", f"{new:.4f}", f"{new - old:+.4f}"))
    agreement = (
        (name, f"{error.mean_abs:.4f}", f"{error.flipped:.2%}", f"{error.iou:.3f}")
        for name, error in result.agreement.items()
    )
    score_note = f" Scores are P_3's, on {pruned.scores.images} photos." if pruned.scores else ""
    return "\n".join(
        [
            format_table(["", "teacher", "pruned", "change"], [*rows, *changes]),
            f"Latency is {result.timed}.{score_note}\n",
            format_table(
                [f"{result.held_out} photos held out", "mean difference", "flipped", "IoU with the teacher"], agreement
            ),
            f"\nDistilled for {result.minutes:.1f} minutes: {result.steps} steps, {result.crops} crops of "
            f"{result.photos} photos. It is another model, and its masks differ from its teacher's.",
            "P_3 is the mask. For one closer to the teacher's, raise --flops or --minutes.",
            f"Wrote {result.path} and {result.plot}.",
            f"Next: errnet-trt deploy --weights {shlex.quote(str(result.path))} --calib PHOTOS",
        ]
    )


@click.command()
@click.argument("photos", nargs=-1, required=True, type=options.PATH, metavar="PHOTOS...")
@options.create_weights_option("The checkpoint to prune, and to distil from.  [required]")
@click.option("--out", type=options.PATH, required=True, help="The .safetensors file to write.")
@click.option("--flops", default=PruningRecipe.flops, metavar="FRACTION", help="The fraction of FLOPs to keep.")
@click.option("--minutes", default=PruningRecipe.minutes, help="Duration of distillation.")
@click.option("--steps", type=int, help="Distil for this many steps instead, which is reproducible.")
@click.option("--data", type=options.PATH, metavar="DATASET", help="Also score both models on its test split.")
@click.option("--side", type=int, help="Downscale images to this size inside the network. [default: the teacher's]")
@click.option("--batch", type=int, help="Crops per step. [default: 4 on a CPU, 32 on a GPU]")
@click.option("--lr", default=PruningRecipe.lr, help="The initial learning rate, which decays to zero.")
@click.option("--seed", default=PruningRecipe.seed, help="Seed for the held-out split and the crops.")
@click.option("--amp/--no-amp", default=True, help="Mixed precision, if the device supports it.")
@click.option("--overwrite", is_flag=True, is_eager=True, help="Replace --out, its plot and --json if they exist.")
@options.arch
@options.encoder
@options.device
@options.json
def prune(json_path: Path | None, **kwargs: Any) -> None:
    """Make a smaller, faster model from unlabeled images.

    It removes channels, then distils from the original. The same command resumes an interrupted run.
    """
    if kwargs["weights"] is None:
        raise click.UsageError("--weights is required: pass the checkpoint to prune.")
    has_minutes = click.get_current_context().get_parameter_source("minutes") != ParameterSource.DEFAULT
    if has_minutes and kwargs["steps"] is not None:
        raise click.UsageError("--minutes cannot be combined with --steps. Pass only one.")
    recipe = PruningRecipe(**{field.name: kwargs.pop(field.name) for field in fields(PruningRecipe)})
    require_modules("Pruning", "torch", "timm", "safetensors", "matplotlib")
    from ..workflows.prune import prune

    result = prune(recipe=recipe, **kwargs)
    for message in result.failed:
        click.echo(message, err=True)
    report_result(_format_summary(result), result, json_path, not result.failed)
