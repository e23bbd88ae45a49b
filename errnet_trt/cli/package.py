"""`errnet-trt package`."""

import shlex
from typing import Any

import click

from . import options


@click.command()
@click.argument("model", type=options.PATH)
@click.option("--out", type=options.PATH, required=True, help="The model repository.")
@click.option("--name", default="errnet", help="The network's name. NAME_photo takes encoded images.")
@click.option("--python", is_flag=True, help="Serve the network through our own runner, in Triton's Python backend.")
@click.option("--workers", type=click.IntRange(1, 256), default=4, help="Decoding and encoding instances.")
@click.option("--overwrite", is_flag=True, help="Replace these two models if the repository has them.")
def package(**kwargs: Any) -> None:
    """Write a Triton Inference Server model repository."""
    from ..workflows.package import package

    result = package(**kwargs)
    click.echo(f"Wrote {result.network} ({result.backend} backend) and {result.photo}. They need {result.needs}.")
    click.echo(f"Serve them: tritonserver --model-repository {shlex.quote(str(result.repository))}")
