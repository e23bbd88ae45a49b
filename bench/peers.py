"""Comparison benchmark: times every runtime interleaved on one device, and checks parity in the same run."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median

import click
import torch

if not __package__:  # Run by its path, from a tree that may not be installed.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bench.benchmark_model import BenchmarkModel
from bench.parameters import EXISTING_PATH
from bench.suite import NNCF_BASELINE, TENSORRT_BASELINE, Case, Suite
from errnet_trt.cli import options
from errnet_trt.cli.output import format_environment, format_table
from errnet_trt.datasets.samples import create_synthetic_samples
from errnet_trt.errors import Refusal, summarize_error
from errnet_trt.measure.compare import are_all_within_tolerance, describe_worst_output
from errnet_trt.measure.environment import describe_environment
from errnet_trt.measure.reference import Reference
from errnet_trt.measure.timing import make_timing_input, time_interleaved_calls
from errnet_trt.runners import open_checkpoint
from errnet_trt.system.cuda import Gpu, select_gpu
from errnet_trt.system.files import write_json

TARGETS: list[tuple[str, str, dict[int, float]]] = [
    ("ours-tensorrt-.*-lean.*", TENSORRT_BASELINE, {1: 2, 32: 1.5}),
    ("ours-tensorrt-.*-lean.*", "torch-compile", {1: 1, 8: 1, 32: 1}),
    ("ours-tensorrt-[^-]*(-tuned)?", "torch-compile", {1: 1, 8: 1, 32: 1}),
    ("ours-fused-fp16-lean", "", {1: 2, 32: 1.5}),
    ("ours-fused-int8-lean", "", {1: 3, 32: 3}),
    ("ours-(onnxruntime|openvino)-int8", NNCF_BASELINE, {1: 1.15}),
    ("ours-pruned-(onnxruntime|openvino)-int8", NNCF_BASELINE, {1: 2}),
]
"""(Row name pattern, baseline name or "" for the fastest peer, target speedup by batch size.)"""
PRUNED_GOALS_MS = {1: 0.20, 32: 1.0}
"""On an H100, by batch size."""


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    host_ms: float
    compute_ms: float
    parity_passed: bool
    parity: str
    tflops: float
    runtime: str


def _measure_peak_tflops(gpu: Gpu | None) -> dict[str, float]:
    """Return the TFLOP/s of a large matrix multiplication, by precision."""
    size, device = (8192, f"cuda:{gpu.index}") if gpu else (2048, "cpu")
    values = torch.randn(size, size, device=device)
    # Run it as a 1×1 convolution, which uses the faster library on a CPU.
    feature_map = values[None, :, :, None].contiguous(memory_format=torch.channels_last)
    matmuls = {"fp32": partial(torch.conv2d, feature_map, values[:, :, None, None])}
    if gpu:
        fp16, int8 = values.half(), (values * 30).to(torch.int8)
        matmuls = {"fp16": partial(torch.mm, fp16, fp16), "int8": partial(torch._int_mm, int8, int8.T)}
    calls = {name: lambda matmul=matmul: matmul()[0, 0].sum().item() for name, matmul in matmuls.items()}
    return {name: 2 * size**3 / median(times) / 1e9 for name, times in time_interleaved_calls(calls, 0.5).items()}


@contextmanager
def use_working_directory(directory: Path | None) -> Iterator[None]:
    """Change to `directory`, or to a temporary directory if it is None."""
    with tempfile.TemporaryDirectory() as temp_directory:
        (directory := directory or Path(temp_directory)).mkdir(parents=True, exist_ok=True)
        with chdir(directory):
            yield


def _benchmark_batch_size(
    cases: Sequence[Case],
    batch: int,
    get_reference: Callable[[BenchmarkModel], Reference],
    seconds: float,
    skip_reasons: dict[str, str],
) -> list[Row]:
    parity_results, calls = {}, dict[tuple[str, str], Callable[[], object]]()
    with ExitStack() as stack:
        for case in cases:
            try:
                runner = stack.enter_context(case.open_runner(batch))
                differences, inputs = get_reference(case.model).compare_runner(runner), make_timing_input(runner, batch)
                calls |= {
                    (case.name, "host"): partial(runner.run, inputs),
                    (case.name, "compute"): runner.stage_batch(inputs),
                }
            except (Refusal, RuntimeError) as error:
                skip_reasons[case.name] = summarize_error(error)
                continue
            parity_results[case] = (
                are_all_within_tolerance(differences),
                describe_worst_output(differences),
                runner.runtime,
            )
            click.echo(f"Ready at batch {batch}: {case.name}", err=True)
        times = {key: median(samples) for key, samples in time_interleaved_calls(calls, seconds).items()}
    return [
        Row(
            case.name,
            batch,
            times[case.name, "host"],
            ms := times[case.name, "compute"],
            passed,
            parity,
            case.model.count_flops(case.variant) * batch / ms / 1e9,
            runtime,
        )
        for case, (passed, parity, runtime) in parity_results.items()
    ]


def _find_fastest_row(rows: Sequence[Row], pattern: str, batch: int) -> Row | None:
    """Return the fastest row at `batch` that passed parity and matches `pattern` ("" matches every peer)."""
    eligible_rows = (
        row
        for row in rows
        if row.parity_passed and row.batch == batch and re.fullmatch(pattern or "(?!ours-).*", row.name)
    )
    return min(eligible_rows, key=lambda row: row.compute_ms, default=None)


def _format_speedup(row: Row, baseline: Row | None) -> str:
    return (
        f"{baseline.compute_ms / row.compute_ms:.2f}× / {baseline.host_ms / row.host_ms:.2f}×"
        if baseline and row.parity_passed
        else ""
    )


def _format_report(rows: Sequence[Row]) -> Iterator[str]:
    headers = ["name", "batch", "compute, ms", "host, ms", "TFLOP/s", "parity", "vs plain TensorRT", "vs fastest peer"]
    titles = {
        False: "Float input, five outputs: the same interface as the peers.",
        True: "Lean: uint8 input, P_3 output only. The peers return all five outputs.",
    }
    for is_lean, title in titles.items():
        yield f"\n{title} Ratios are compute / host to host."
        yield format_table(
            headers,
            (
                (
                    row.name,
                    row.batch,
                    f"{row.compute_ms:.3f}",
                    f"{row.host_ms:.3f}",
                    f"{row.tflops:.2f}",
                    "pass" if row.parity_passed else "FAIL",
                    *(
                        _format_speedup(row, _find_fastest_row(rows, baseline, row.batch))
                        for baseline in (TENSORRT_BASELINE, "")
                    ),
                )
                for row in rows
                if ("-lean" in row.name) == is_lean
            ),
        )
    if any(row.name.startswith("ours-pruned") for row in rows):
        yield "A pruned row is a different model, with different masks. Its parity reference is its own checkpoint."
    yield from (f"{row.name} failed at batch {row.batch}: {row.parity}" for row in rows if not row.parity_passed)
    for pattern, baseline_name, speedups in TARGETS:
        for batch, speedup in speedups.items():
            if (row := _find_fastest_row(rows, pattern, batch)) and (
                baseline := _find_fastest_row(rows, baseline_name, batch)
            ):
                is_met = baseline.compute_ms >= speedup * row.compute_ms and (
                    not baseline_name or baseline.host_ms >= speedup * row.host_ms
                )
                summary = f"{row.name} at batch {batch} is {_format_speedup(row, baseline)} {baseline.name}"
                yield f"Target of {speedup}× {'met' if is_met else 'MISSED'}: {summary}."
    for batch, goal in PRUNED_GOALS_MS.items():
        if row := _find_fastest_row(rows, "ours-pruned-(tensorrt|fused)-.*", batch):
            yield f"{row.name} takes {row.compute_ms:.3f} ms at batch {batch}. Its goal on an H100 is {goal} ms."


def _create_pruned_models(checkpoints: Sequence[Path], weights: str | None) -> list[BenchmarkModel]:
    """Return the pruned models. The first is named `ours-pruned`, without a suffix, and `TARGETS` apply to it."""
    if not checkpoints and not weights:
        return [BenchmarkModel.create_random_pruned()]
    return [
        BenchmarkModel(path, "ours-pruned" + f"-{path.stem}" * bool(index)) for index, path in enumerate(checkpoints)
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@options.create_weights_option("The checkpoint. [default: random weights]")
@click.option(
    "--pruned",
    "pruned_paths",
    type=EXISTING_PATH,
    multiple=True,
    help="A checkpoint from prune. [default: random weights, without --weights]",
)
@click.option(
    "--calib",
    "calibration_dir",
    type=EXISTING_PATH,
    help="INT8 calibration images for trained weights. Parity uses the held-out ones.",
)
@click.option(
    "--work",
    "work_dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Directory in which to keep graphs for the next run.",
)
@click.option("--batch", "batches", type=options.CommaSeparated(options.BATCH), default="1,8,32")
@click.option(
    "--only", "name_pattern", default="", metavar="REGEX", help="Run only the rows whose names contain a match."
)
@click.option("--tune", is_flag=True, help="Add TensorRT engines built with --tune.")
@options.seconds
@options.device
@options.json
def main(
    weights: str | None,
    pruned_paths: Sequence[Path],
    calibration_dir: Path | None,
    work_dir: Path | None,
    batches: Sequence[int],
    name_pattern: str,
    tune: bool,
    seconds: float,
    device: str,
    json_path: Path | None,
) -> None:
    gpu, json_path = select_gpu(device), json_path and json_path.resolve()
    weights = str(Path(weights).resolve()) if weights and weights != "official" else weights
    click.echo(f"Benchmarking on {gpu}." if gpu else "No GPU is in use: benchmarking on the CPU.")
    rows: list[Row] = []
    skip_reasons: dict[str, str] = {}
    with use_working_directory(work_dir):
        suite = Suite(
            BenchmarkModel(weights), _create_pruned_models(pruned_paths, weights), calibration_dir, gpu, max(batches)
        )
        cases = [case for case in suite.generate_cases(tune) if re.search(name_pattern, case.name)]
        peak_tflops = _measure_peak_tflops(gpu)
        metadata = {
            "ceiling_tflops": peak_tflops,
            "weights": Path(weights or "stand-in").name,
            "seconds": seconds,
            "environment": describe_environment(),
        }
        samples = create_synthetic_samples(max(9, min(max(batches), 32) + 1) if gpu else 9)

        @cache
        def get_reference(model: BenchmarkModel) -> Reference:
            """A pruned model has different outputs, so its reference is its own checkpoint."""
            with open_checkpoint(model.weights, device) as pytorch:
                return Reference.from_runner(pytorch, suite.calibration_set.held_out if calibration_dir else samples)

        for batch in batches:
            rows += _benchmark_batch_size(cases, batch, get_reference, seconds, skip_reasons)
            if json_path:  # Write after each batch size, so that an interrupted run keeps its results.
                skipped = [{"name": name, "reason": reason} for name, reason in skip_reasons.items()]
                write_json(json_path, {"results": [asdict(row) for row in rows], "skipped": skipped, **metadata})
    peak_summary = ", ".join(f"{value:.2f} in {name}" for name, value in peak_tflops.items())
    lines = [*_format_report(rows), *(f"Not run: {name}. {reason}" for name, reason in skip_reasons.items())]
    click.echo("\n".join([*lines, f"Peak matmul TFLOP/s: {peak_summary}.", format_environment(describe_environment())]))
    sys.exit(not rows or any(row.name.startswith("ours-") and not row.parity_passed for row in rows))


if __name__ == "__main__":
    main()
