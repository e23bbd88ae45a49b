"""The options and summary of `errnet-trt predict` for video and live sources."""

from typing import TYPE_CHECKING, Any

import click

from ..contract import RECONNECT_SECONDS

if TYPE_CHECKING:
    from ..results.recorder import LiveSummary


def add_options(command: Any) -> Any:
    smooth = click.option(
        "--smooth",
        type=click.IntRange(1),
        default=1,
        metavar="FRAMES",
        help="Smooth a video's masks by averaging over this many frames. Try 8.",
    )
    every = click.option(
        "--every",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help="Process one video frame per interval. [default: all frames]",
    )
    reconnect = click.option(
        "--reconnect",
        type=click.FloatRange(0),
        default=RECONNECT_SECONDS,
        metavar="SECONDS",
        help="Timeout for reconnecting to a camera or stream: 0 to inf.",
    )
    return every(smooth(reconnect(command)))


def format_summary(live: "LiveSummary", ran_on: str) -> str:
    counts = f"{live.frames} frames done, {live.dropped} dropped, {live.reconnections} reconnections"
    lines = [f"{live.source}: {counts}, with {ran_on}."]
    if ms := live.latency_ms:
        latency = f"p50 {ms.p50:.0f} ms, p90 {ms.p90:.0f} ms, p99 {ms.p99:.0f} ms"
        lines.append(f"{live.fps:.1f} frames a second. Latency from arrival to mask: {latency}.")
    return "\n".join([*lines, *(f"Wrote {path}" for path in live.files)])
