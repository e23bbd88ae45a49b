"""`errnet-trt bench`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import options
from .output import format_environment, format_skipped_models, format_table, format_untrained_note, report_result

if TYPE_CHECKING:
    from ..workflows.bench import BenchResult, Timing
    from ..workflows.bench_files import FileTiming

_BOTTLENECK_DESCRIPTIONS = {
    "decoding": "decoding, on the CPU. Use more cores or smaller photos",
    "network": "the network. Use a faster model or device",
    "writing": "writing masks, on the CPU and the disk. Use more cores or smaller photos",
}


def _format_profile(timing: Timing) -> Iterator[str]:
    if layers := timing.layers_ms:
        total_ms, names = sum(layers.values()), sorted(layers, key=lambda name: -layers[name])
        yield f"\n{timing.model} at batch {timing.batch}: {len(layers)} layers, {total_ms:.3f} ms when timed one by one"
        rows = ((f"{layers[name]:.4f}", f"{layers[name] / total_ms:.1%}", name) for name in names)
        yield format_table(["ms", "share", "layer"], rows)


def _format_file_timings(timings: Sequence[FileTiming]) -> Iterator[str]:
    if not timings:
        return
    rows = (
        (
            timing.model,
            timing.items,
            f"{timing.items_per_second:.1f}",
            *(f"{share:.0%} ({timing.stages_ms[stage]:.2f} ms)" for stage, share in timing.shares.items()),
        )
        for timing in timings
    )
    yield "\nFrom file to mask:"
    yield format_table(["model", "photos", "photos per second", *timings[0].shares], rows)
    for timing in timings:
        yield f"{timing.model} is limited by {_BOTTLENECK_DESCRIPTIONS[timing.bottleneck]}."
    yield from dict.fromkeys(f"Not timed: {cause}" for timing in timings for cause in timing.failed)


def _format_summary(result: BenchResult) -> str:
    rows = (
        (
            timing.model,
            f"{timing.precision}, {timing.runtime}, {timing.device}",
            timing.batch,
            f"{timing.fps:.1f}",
            *(f"{ms.p50:.3f} / {ms.p90:.3f} / {ms.p99:.3f}" for ms in (timing.latency_ms, timing.compute_ms)),
            timing.runs,
            f"{timing.load_s:.2f}",
            f"{timing.host_memory_mb:.0f}" + (f" + {timing.gpu_memory_mb:.0f} GPU" if timing.gpu_memory_mb else ""),
        )
        for timing in result.results
    )
    headers = ["model", "ran as", "batch", "FPS", "host to host, ms\np50 / p90 / p99", "compute, ms\np50 / p90 / p99"]
    lines = [
        *result.notes,
        format_table([*headers, "runs", "load, s", "MB"], rows),
        format_environment(result.environment),
    ]
    lines += [line for timing in result.results for line in _format_profile(timing)]
    lines += _format_file_timings(result.files)
    lines += format_skipped_models(result.skipped)
    return "\n".join(lines + format_untrained_note(*(timing.trained for timing in result.results)))


@click.command()
@options.models
@click.option("--batch", "batches", type=options.CommaSeparated(options.BATCH), default="1", help="Batch sizes.")
@options.seconds
@click.option("--profile", is_flag=True, help="Also list each layer's time.")
@click.option("--files", type=options.PATH, metavar="DIR", help="Also time predict on these photos, from file to mask.")
@options.device
@options.json
def bench(json_path: Path | None, **kwargs: Any) -> None:
    """Measure latency and FPS.

    With no MODEL, uses every model in export/ and engines/ that this machine can run.
    """
    from ..workflows.bench import bench

    result = bench(**kwargs)
    report_result(_format_summary(result), result, json_path, not any(entry.broken for entry in result.skipped))
