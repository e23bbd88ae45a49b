"""Formatting and output shared by the commands."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from tabulate import tabulate

from ..contract import UNTRAINED_NOTE
from ..system.files import encode_json
from ..system.overwrite import FOREIGN_FILE, OutputPath

if TYPE_CHECKING:
    from ..inference.models import SkippedItem


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return tabulate(list(rows), headers, disable_numparse=True)


def format_verdict(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def format_skipped_models(skipped: Iterable[SkippedItem]) -> Iterator[str]:
    return (f"{'BROKEN' if entry.broken else 'Left out'}: {entry.model}. {entry.reason}" for entry in skipped)


def format_untrained_note(*trained: bool) -> list[str]:
    return [] if all(trained) else [f"Made from {UNTRAINED_NOTE}."]


def format_environment(environment: Mapping[str, Any]) -> str:
    return "; ".join([*environment["gpus"], environment["cpu"], f"Python {environment['python']}"])


def _find_json_conflict(path: Path) -> str | None:
    try:
        document = json.loads(path.read_bytes())
        return None if "results" in document and "errnet-trt" in document["environment"] else FOREIGN_FILE
    except (ValueError, TypeError, KeyError):
        return FOREIGN_FILE


def create_json_output(path: Path, context: click.Context) -> OutputPath:
    """Return the destination of `--json`. A command's `--overwrite` must be eager, so that it is parsed first."""
    return OutputPath(path, "--json", context.params.get("overwrite"), _find_json_conflict)


def report_result(text: str, result: Any, json_path: Path | None, passed: bool = True) -> None:
    """Print `text`, write `result` to `json_path` if set, and exit with status 1 unless `passed`."""
    click.echo(text)
    if json_path:
        create_json_output(json_path, click.get_current_context()).write_bytes(encode_json(asdict(result)))
    if not passed:
        raise click.exceptions.Exit(1)
