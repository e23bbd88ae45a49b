"""Run the GPU tests and timings. Without --stages, run those of the first run, which takes under eight minutes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click
import numpy as np
from PIL import Image

from bench.parameters import EXISTING_PATH
from bench.stages import FIRST_RUN, GPU_VALUES, REHEARSAL_VALUES, STAGES
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.cli import options
from errnet_trt.contract import ENGINE_SUFFIXES
from errnet_trt.datasets.synthetic import generate_synthetic_image
from errnet_trt.measure.environment import describe_environment
from errnet_trt.system.cache import get_cache_dir
from errnet_trt.system.cpu import get_core_count
from errnet_trt.system.cuda import list_gpus
from errnet_trt.system.files import write_json

ROOT = Path(__file__).resolve().parents[1]
DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@dataclass(frozen=True)
class StageResult:
    name: str
    status: str
    """passed, FAILED, TIMED OUT, or skipped with the reason."""
    seconds: float = 0
    log: str = ""
    reports: dict[str, Any] | None = None
    """The contents of each file that a command wrote with --json."""


def _write_scenes(directory: Path, count: int) -> None:
    """Write a labelled set of generated scenes, at the size of a typical COD10K photo."""
    for seed in range(count):
        pixels, mask = generate_synthetic_image(seed)
        for name, values in ((f"Imgs/{seed}.jpg", pixels), (f"GT/{seed}.png", mask.astype(np.uint8) * 255)):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).resize((1024, 704)).save(directory / name)


def _get_template_values(weights: Path | None, calib: Path | None, rehearse: bool) -> dict[str, str]:
    def format_option(flag: str, path: Path | None) -> str:
        return shlex.join([flag, str(path)]) if path else ""

    backend = "tensorrt" if trt.list_installed_libraries() else "fused"
    # Other test modules import packages that a GPU host may lack, which would stop pytest at collection.
    test_files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    return (REHEARSAL_VALUES if rehearse else GPU_VALUES) | {
        "python": shlex.quote(sys.executable),
        "root": shlex.quote(str(ROOT)),
        "weights": format_option("--weights", weights),
        "calib": format_option("--calib", calib),
        "images": format_option("--images", calib),
        "backend": backend,
        "lean": "export/lean.fp16.onnx" if rehearse else f"engines/lean.fp16{ENGINE_SUFFIXES[backend]}",
        "trained_weights": shlex.quote(str(weights or "scenes.safetensors")),  # Random weights give no masks.
        "photos": shlex.quote(str(calib or "scenes")),
        "gpu_test_files": shlex.join(test_files),
    }


def run_command(command: Sequence[str], directory: Path, log_file: IO[str], timeout: float) -> str:
    """Return the status of `command`. Kill it and its child processes after `timeout` seconds."""
    print("$", shlex.join(command), file=log_file, flush=True)
    python_path = [str(ROOT), *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    cache = str(get_cache_dir().absolute())
    variables = {"PYTHONPATH": os.pathsep.join(python_path), "PYTHONUNBUFFERED": "1"}
    variables |= {"ERRNET_TRT_CACHE": cache, "ERRNET_TRT_TEST_CACHE": cache}
    try:
        process = subprocess.Popen(
            command, cwd=directory, env=os.environ | variables, stdout=log_file, stderr=log_file, process_group=0
        )
    except FileNotFoundError:
        print(f"{command[0]} is not on the PATH.", file=log_file, flush=True)
        return "FAILED"
    try:
        return "FAILED" if process.wait(timeout) else "passed"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _run_stage(name: str, values: Mapping[str, str], directory: Path, deadline: float) -> StageResult:
    stage, start, status = STAGES[name], time.monotonic(), "passed"
    if stage.needs_tensorrt and not trt.list_installed_libraries():
        return StageResult(name, "skipped: TensorRT is not installed")
    if stage.needs_gpu and not list_gpus()[0]:
        return StageResult(name, "skipped: it needs a GPU")
    commands = [shlex.split(command.format(**values)) for command in stage.commands]
    report_paths = [directory / command[-1] for command in commands if "--json" in command[-2:]]
    for path in report_paths:
        path.unlink(missing_ok=True)
    with tempfile.TemporaryFile("a+", errors="replace") as log_file:
        for command in commands:
            if (status := run_command(command, directory, log_file, deadline - time.monotonic())) != "passed":
                break
        log_file.seek(0)
        reports = {path.stem: json.loads(path.read_bytes()) for path in report_paths if path.exists()}
        return StageResult(name, status, round(time.monotonic() - start, 1), log_file.read(), reports)


def _run_stages(
    names: Sequence[str], values: Mapping[str, str], directory: Path, timeout_scale: float
) -> Iterator[StageResult]:
    """Run the concurrent stages together, and then each timed stage with the machine to itself."""
    concurrent_names = [name for name in names if STAGES[name].is_concurrent]
    deadline = time.monotonic() + timeout_scale * max((STAGES[name].timeout for name in concurrent_names), default=0)
    with ThreadPoolExecutor(len(STAGES)) as pool:
        futures = [pool.submit(_run_stage, name, values, directory, deadline) for name in concurrent_names]
        yield from (future.result() for future in as_completed(futures))
    for name in (name for name in names if name not in concurrent_names):
        deadline += timeout_scale * STAGES[name].timeout
        yield _run_stage(name, values, directory, deadline)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--stages", type=options.CommaSeparated(click.Choice(list(STAGES))), default=",".join(FIRST_RUN))
@click.option("--out", "output_directory", type=DIRECTORY, default="gpu-check", help="For the log and the results.")
@click.option("--work", "work_directory", type=DIRECTORY, help="Keep graphs and engines here, for a later run.")
@click.option("--weights", type=EXISTING_PATH, help="A checkpoint, with --calib. [default: random weights]")
@click.option("--calib", type=EXISTING_PATH, help="Photos or a data set, to calibrate INT8 and check parity on.")
@click.option("--timeout-scale", type=click.FloatRange(0), help="Multiplies each timeout. [default: 16 / cores, or 1]")
@click.option("--rehearse", is_flag=True, help="Run smaller commands on a CPU. That checks nothing of a GPU.")
def main(
    stages: Sequence[str],
    output_directory: Path,
    work_directory: Path | None,
    weights: Path | None,
    calib: Path | None,
    timeout_scale: float | None,
    rehearse: bool,
) -> None:
    gpus, no_gpu_reason = list_gpus()
    if not gpus and not rehearse:
        raise click.ClickException(f"There is no GPU: {no_gpu_reason}. To try the commands on a CPU, add --rehearse.")
    if weights and not calib:
        raise click.UsageError("--weights needs --calib: trained weights are calibrated on real photos.")
    # The timed stages of the first run read the graphs that `compile` writes, and `directory` needs trained weights.
    prerequisites = ["compile"] * any(name in FIRST_RUN and not STAGES[name].is_concurrent for name in stages)
    prerequisites += ["train"] * ("directory" in stages and not weights)
    names = [name for name in STAGES if name in (*stages, *prerequisites)]
    values, summary = _get_template_values(weights, calib, rehearse), dict[str, Any]()
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (output_directory / "gpu-check.log").open("w") as log_file:
        (directory := work_directory or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if "train" in names:
            _write_scenes(directory / "scenes", 4 if rehearse else 380)
        for result in _run_stages(names, values, directory, timeout_scale or max(1, 16 / get_core_count())):
            click.echo(line := f"{result.name}: {result.status} ({result.seconds:.0f} s)")
            print(f"==== {line}\n{result.log}", file=log_file, flush=True)
            summary[result.name] = {"status": result.status, "seconds": result.seconds, **(result.reports or {})}
            report = {"rehearsal": rehearse, "environment": describe_environment(), "stages": summary}
            write_json(output_directory / "gpu-check.json", report)  # Now, so that an interrupted run keeps it.
    click.echo(f"{'This was a rehearsal' if rehearse else f'On {gpus[0]}'}. The results are in {output_directory}.")
    sys.exit(any(entry["status"] in ("FAILED", "TIMED OUT") for entry in summary.values()))


if __name__ == "__main__":
    main()
