"""Charts, drawn with no global state and no display."""

import io
from collections.abc import Collection, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def create_subplots(*titles: str, width: float = 5.2, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    figure = Figure((width * len(titles), height), layout="constrained")
    axes = [figure.add_subplot(1, len(titles), index + 1) for index in range(len(titles))]
    for subplot, title in zip(axes, titles):
        subplot.set_title(title, loc="left", fontsize=11)
        subplot.spines[["top", "right"]].set_visible(False)
        subplot.grid(alpha=0.25)
        subplot.set_axisbelow(True)
    return figure, axes


def draw_grouped_bars(
    axes: Axes, names: Collection[str], series: Mapping[str, Sequence[float]], label_format: str
) -> None:
    """Draw a grouped bar chart of `series`, with one group per entry of `names` and value labels in `label_format`."""
    width = 0.8 / len(series)
    for index, (label, values) in enumerate(series.items()):
        positions = [x + (index + 0.5) * width - 0.4 for x in range(len(names))]
        axes.bar_label(axes.bar(positions, values, width, label=label), fmt=label_format, fontsize=9)
    axes.set_xticks(range(len(names)), list(names))
    axes.grid(False, axis="x")
    axes.margins(y=0.1)
    if len(series) > 1:
        axes.legend(frameon=False)


def escape_label(text: str) -> str:
    """Escape `text`: Matplotlib parses `$` as mathtext, and hides a legend entry that starts with `_`."""
    return " " + text.replace("$", r"\$")


def encode_figure(figure: Figure, file_format: str) -> bytes:
    metadata = {"Date": None} if file_format == "svg" else None
    figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=110, metadata=metadata)
    return buffer.getvalue()
