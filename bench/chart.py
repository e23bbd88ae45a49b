"""Plots the batch-1 results of a comparison benchmark."""

import json
from pathlib import Path

import click

from errnet_trt.measure.charts import create_subplots, encode_figure
from errnet_trt.system.files import write_bytes

COLORS = {"ours-pruned": "#d98e04", "ours": "#1f6feb", "": "#9aa4af"}


@click.command(help=__doc__)
@click.argument("results_path", type=click.Path(exists=True, path_type=Path))
@click.argument("output_path", type=click.Path(path_type=Path))
def main(results_path: Path, output_path: Path) -> None:
    report = json.loads(results_path.read_text())
    rows = sorted(
        (row for row in report["results"] if row["batch"] == 1 and row["parity_passed"]),
        key=lambda row: -row["host_ms"],
    )
    device = [*report["environment"]["gpus"], report["environment"]["cpu"]][0]
    figure, (axes,) = create_subplots(
        f"Images per second at batch size 1 ({device})", width=7.5, height=0.8 + 0.26 * len(rows)
    )
    colors = [next(COLORS[prefix] for prefix in COLORS if row["name"].startswith(prefix)) for row in rows]
    bars = axes.barh([row["name"] for row in rows], [1e3 / row["host_ms"] for row in rows], color=colors)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.margins(x=0.1)
    axes.grid(False, axis="y")
    write_bytes(output_path, encode_figure(figure, "png"))


if __name__ == "__main__":
    main()
