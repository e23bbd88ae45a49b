"""`errnet-trt train`."""

import shlex
from dataclasses import fields
from typing import Any

import click

from ..system.install import require_modules
from ..training.recipe import Recipe
from . import options


@click.command()
@click.argument("datasets", nargs=-1, required=True, type=options.PATH, metavar="DATASET...")
@click.option("--out", type=options.PATH, required=True, help="The .safetensors file to write.")
@click.option("--background", type=options.PATH, multiple=True, metavar="DIR", help="Add images without objects.")
@options.create_weights_option("A checkpoint to fine-tune.")
@options.arch
@options.encoder
@click.option("--imagenet", metavar="FILE|NAME|none", help="Initial encoder weights. [default: the paper's, via timm]")
@click.option("--epochs", type=click.IntRange(1), default=Recipe.epochs, help="Passes over the training set.")
@click.option("--batch", type=click.IntRange(2), default=Recipe.batch, help="Images per step, across all processes.")
@click.option("--lr", default=Recipe.lr, help="Adam's learning rate.")
@click.option(
    "--scales", type=options.CommaSeparated(click.FLOAT), default="0.75,1,1.25", help="Each step samples one."
)
@click.option("--validation", default=Recipe.validation, help="The fraction of images to hold out.")
@click.option("--seed", default=Recipe.seed, help="Seed for the heads, the split and the shuffle.")
@click.option("--amp/--no-amp", default=True, help="Mixed precision, if the device supports it.")
@click.option("--compile", is_flag=True, help="Use torch.compile, which takes minutes to start.")
@click.option("--overwrite", is_flag=True, help="Replace --out and its plot if they exist.")
@options.device
def train(**kwargs: Any) -> None:
    """Train with the paper's recipe.

    The same command resumes an interrupted run. For several GPUs: torchrun --nproc-per-node N -m errnet_trt train
    """
    require_modules("Training", "torch", "timm", "safetensors", "matplotlib")
    from ..workflows.train import train

    recipe = Recipe(**{field.name: kwargs.pop(field.name) for field in fields(Recipe)})
    if result := train(recipe=recipe, **kwargs):
        epoch = result.history[result.kept_epoch - 1]
        score = "" if epoch.dice is None else f", validation Dice {epoch.dice:.3f} on {result.validation_photos} photos"
        click.echo(f"Wrote {result.path} (epoch {epoch.number}{score}) and {result.plot}, on {result.ran_on}.")
        click.echo(f"Next: errnet-trt export --weights {shlex.quote(str(result.path))}")
