"""Options common to several commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..contract import ARCHITECTURES, DEFAULT_ARCH, DEFAULT_ENCODER, ENCODERS, MAX_BATCH
from ..errors import Refusal
from ..system.cuda import parse_device_index
from .output import create_json_output

PATH = click.Path(path_type=Path, readable=False)
_FILE = click.Path(path_type=Path, dir_okay=False)
BATCH = click.IntRange(1, MAX_BATCH)


class CommaSeparated(click.ParamType):
    """A comma-separated list of `item_type` values."""

    name = "A,B,..."

    def __init__(self, item_type: click.ParamType) -> None:
        self.item_type = item_type

    def convert(self, value: Any, param: click.Parameter | None, context: click.Context | None) -> tuple[Any, ...]:
        items = value.replace(",", " ").split() if isinstance(value, str) else value
        if not items:
            self.fail(f"expected at least one item, got {value!r}", param, context)
        return tuple(dict.fromkeys(self.item_type.convert(item, param, context) for item in items))


def _parse_device(context: click.Context, param: click.Parameter, value: str) -> str:
    try:
        parse_device_index(value.lower())
    except Refusal as refusal:
        raise click.BadParameter(str(refusal)) from None
    return value.lower()


def _check_json_path(context: click.Context, param: click.Parameter, value: Path | None) -> Path | None:
    try:
        return value and create_json_output(value, context).path
    except Refusal as refusal:
        raise click.ClickException(str(refusal)) from None


json = click.option("--json", "json_path", type=_FILE, callback=_check_json_path, help="Write the results as JSON.")
device = click.option(
    "--device", default="auto", metavar="auto|cpu|openvino|cuda[:N]", callback=_parse_device, help="Target device."
)
seconds = click.option(
    "--seconds", type=click.FloatRange(0, 600, min_open=True), default=2.0, help="Duration of each measurement."
)
models = click.argument("models", nargs=-1, type=PATH, metavar="[MODEL]...")
model = click.option(
    "--model", type=PATH, help="A checkpoint, graph or engine. [default: deploy's choice, else the best]"
)
overwrite_trained = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace files that are not errnet-trt's, and let random weights replace trained ones.",
)
arch = click.option(
    "--arch", type=click.Choice(ARCHITECTURES), help=f"[default: the checkpoint's, else {DEFAULT_ARCH}]"
)
encoder = click.option(
    "--encoder", type=click.Choice(ENCODERS), help=f"[default: the checkpoint's, else {DEFAULT_ENCODER}]"
)


def create_weights_option(help: str) -> Callable[[Any], Any]:
    def check_not_empty(context: click.Context, param: click.Parameter, value: str | None) -> str | None:
        if value == "":  # An unset shell variable must not select random weights.
            raise click.BadParameter("expected a file or 'official', got an empty string")
        return value

    return click.option("--weights", metavar="FILE|official", callback=check_not_empty, help=help)


def add_budget_options(command: Any) -> Any:
    fraction = click.FloatRange(0, 1, min_open=True)
    note = "Other outputs get 1.5 times as much. [default: 0.008]"
    mean_option = click.option("--budget-mean", type=fraction, help=f"INT8's maximum mean error on P_3. {note}")
    flipped_option = click.option("--budget-flipped", type=fraction, help=f"Fraction of P_3 that INT8 may flip. {note}")
    return mean_option(flipped_option(command))
