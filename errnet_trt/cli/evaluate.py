"""`errnet-trt eval`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from tabulate import tabulate

from ..contract import MASK, OUTPUTS
from ..system import spreadsheets
from . import options
from .output import format_table, report_result

if TYPE_CHECKING:
    from ..workflows.evaluate import Evaluation

SCORE_LABELS = {
    "s_measure": "S-measure",
    "e_measure": "mean E",
    "max_e": "max E",
    "weighted_f": "weighted F",
    "max_f": "max F",
    "mae": "MAE",
    "dice": "Dice",
    "iou": "IoU",
}


def _iterate_rows(result: Evaluation) -> Iterator[dict[str, Any]]:
    """Yield rows by data set, with the published row last. A single result is also broken down by class."""
    for name in dict.fromkeys(scores.dataset for scores in result.results):
        yield from (asdict(scores) for scores in result.results if scores.dataset == name)
        yield from (asdict(scores) | {"quoted": True} for scores in result.published if scores.dataset == name)
    for class_name, scores in result.results[0].by_class.items() if len(result.results) == 1 else ():
        yield asdict(scores) | {"dataset": f"{scores.dataset}: {class_name}"}


def _format_cell(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    if isinstance(value, float):
        return f"{value:.{3 if 'quoted' in row else 4}f}"
    return "" if value is None else str(value)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _format_scores(result: Evaluation, table_format: str) -> str:
    columns = {"images": "images"} | SCORE_LABELS
    if any(scores.empty_images for scores in result.results):
        columns |= {"empty_images": "empty", "false_alarms": "false alarms", "auc": "AUC"}
    if table_format == "csv":
        values = [
            [*(spreadsheets.escape_path(row[key]) for key in ("dataset", "model")), *map(row.get, columns)]
            for row in _iterate_rows(result)
        ]
        header = spreadsheets.format_header(["dataset", "model", *columns], map(str, values))
        return header + spreadsheets.format_rows(values).rstrip("\n")
    headers = ["set", "model", *columns.values()]
    cells = [[_format_cell(row, key) for key in ("dataset", "model", *columns)] for row in _iterate_rows(result)]
    if table_format == "markdown":
        return tabulate([list(map(_escape_markdown, row)) for row in cells], headers, "github", disable_numparse=True)
    return format_table(headers, cells)


def _format_notes(result: Evaluation) -> Iterator[str]:
    yield from (f"{result.output} of {runner}" for runner in result.ran_on)
    yield (
        "Each map was min-max stretched first, as in published tables. --no-stretch scores them as they are."
        if result.stretched
        else "Maps were not stretched, so these scores do not compare with published tables."
    )
    if result.published:
        yield "Quoted rows are from the paper, not measured here: the authors' weights, on each whole test set."
    if any(scores.empty_images for scores in result.results):
        yield "False alarms are the fraction of empty images with a detected object. They and AUC use unstretched maps."
    if result.non_camouflaged:
        yield f"Left out {result.non_camouflaged} NonCAM photos, as the benchmark does."
    if not result.complete:
        yield f"INCOMPLETE: {len(result.unpaired)} unpaired and {len(result.failed)} failed, named above."


@click.command("eval")
@click.argument("datasets", nargs=-1, required=True, type=options.PATH, metavar="DATASET...")
@click.option(
    "--model", type=options.PATH, multiple=True, help="A model to score. Repeatable. [default: as for predict]"
)
@click.option("--maps", type=options.PATH, multiple=True, help="A directory of saved maps. Repeatable.")
@click.option("--output", type=click.Choice(OUTPUTS[1:], case_sensitive=False), default=MASK, help="Output to score.")
@click.option("--stretch/--no-stretch", default=True, help="Min-max normalize each map, as published tables do.")
@click.option(
    "--format", "table_format", type=click.Choice(["text", "csv", "markdown"]), default="text", help="Format."
)
@click.option("--per-photo", type=options.PATH, metavar="FILE.csv", help="Also write per-image scores.")
@click.option("--curves", type=options.PATH, metavar="FILE.png", help="Also plot precision-recall curves.")
@click.option("--overwrite", is_flag=True, is_eager=True, help="Replace existing --per-photo, --curves and --json.")
@options.device
@options.json
def evaluate(json_path: Path | None, table_format: str, **kwargs: Any) -> None:
    """Score masks with the paper's metrics, on data sets or on a directory of them."""
    from ..workflows.evaluate import evaluate

    result = evaluate(**kwargs)
    for message in (*(f"Unpaired: {path}" for path in result.unpaired), *result.failed):
        click.echo(message, err=True)
    text, notes = _format_scores(result, table_format), "\n".join(_format_notes(result))
    if table_format == "csv":
        click.echo(notes, err=True)
    report_result(text if table_format == "csv" else f"{text}\n\n{notes}", result, json_path, result.complete)
