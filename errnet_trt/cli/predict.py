"""`errnet-trt predict`."""

from typing import Any

import click

from ..contract import MIN_AREA, MIN_TILE, OVERLAY_FORMATS, SAVE_KINDS, SUGGESTED_TILE
from . import live, options


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True), metavar="INPUT...")
@options.model
@click.option("--out", type=options.PATH, help="The output directory. Optional with --objects or --gallery.")
@click.option(
    "--save",
    type=options.CommaSeparated(click.Choice(SAVE_KINDS)),
    help=f"Any of {', '.join(SAVE_KINDS)}. [default: mask]",
)
@click.option("--overlay-format", type=click.Choice(OVERLAY_FORMATS), default="png", help="JPEG is far smaller.")
@click.option(
    "--objects",
    type=options.PATH,
    metavar="FILE|-",
    help="List each image's score and objects: .jsonl, .csv or COCO .json, or - for JSON Lines on standard output.",
)
@click.option("--gallery", type=options.PATH, metavar="FILE.html", help="A page of outlined thumbnails, best first.")
@click.option(
    "--tile",
    type=click.IntRange(MIN_TILE),
    metavar="PIXELS",
    help=f"Find small objects in large images, in overlapping tiles of this size. Try {SUGGESTED_TILE}.",
)
@click.option("--min-area", type=click.IntRange(0), default=MIN_AREA, help="Minimum object area, in pixels.")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.5,
    help="For binary masks, outlines and objects.",
)
@click.option("--authors-protocol", is_flag=True, help="Save P_g, min-max stretched, as the authors' test script does.")
@live.add_options
@click.option("--resume", is_flag=True, help="Skip inputs already processed with the same model and options.")
@click.option(
    "--overwrite", is_flag=True, help="Replace files that are not earlier results of the same source. Never inputs."
)
@click.option("--batch", type=options.BATCH, help="[default: 1 on a CPU, else the engine's, up to 32]")
@click.option(
    "--ray",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Run on a Ray cluster. With no address, start a local one.",
)
@options.device
def predict(**kwargs: Any) -> None:
    """Predict masks for images, directories and video, or live: a camera index, a stream URL, a pipe or -."""
    if not (destinations := [kwargs[name] for name in ("out", "objects", "gallery") if kwargs[name]]):
        raise click.UsageError("Pass at least one of --out, --objects and --gallery.")
    from ..workflows.predict import predict

    result = predict(**kwargs)
    counts = f"{result.written} written, {result.skipped} already done, {len(result.failed)} failed"
    written_paths = ", ".join(str(result.list_paths.get(path, path)) for path in destinations)
    summary = f"{written_paths}: {counts}, in {result.seconds:.1f} s with {result.ran_on}."
    if result.live:
        summary = live.format_summary(result.live, result.ran_on)
    click.echo(summary, err=str(kwargs["objects"]) == "-")
    if result.failed:
        raise click.exceptions.Exit(1)
