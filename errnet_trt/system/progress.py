"""Logging and progress bars, all on standard error."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("errnet_trt")


def _get_bar_options() -> dict[str, Any]:
    """Enable bars if the `errnet_trt` logger is at INFO, as on the command line. Redraw rarely in a log file."""
    is_tty = sys.stderr.isatty()
    return {"leave": not is_tty, "disable": not log.isEnabledFor(logging.INFO), "mininterval": 0.1 if is_tty else 10}


def track_progress[T](items: Iterable[T], label: str, total: int | None = None, unit: str = "photo") -> Iterable[T]:
    return tqdm(items, label, total, unit=unit, **_get_bar_options())


def create_progress_bar(label: str, total: int | None = None, unit: str = "photo", initial: int = 0) -> "tqdm[Any]":
    """Return a bar that the caller updates. The `initial` count is excluded from its rate."""
    return tqdm(desc=label, total=total, unit=unit, initial=initial, **_get_bar_options())
