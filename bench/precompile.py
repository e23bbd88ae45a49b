"""Fill the caches that the timed stages of `bench.gpu_check` read, so that those stages do not wait for a compiler."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import click

from bench.baselines import PyTorch
from bench.benchmark_model import BenchmarkModel
from bench.kernels import GPUS_BY_CAPABILITY
from bench.suite import Suite
from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.fused.prepare import rewrite_for_nhwc
from errnet_trt.backends.fused.tune import precompile_candidates
from errnet_trt.cli import options
from errnet_trt.graph.storage import load_graph
from errnet_trt.system.cuda import select_gpu
from errnet_trt.workflows.export import resolve_checkpoint_path

weights_option = options.create_weights_option("The checkpoint. [default: random weights]")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@weights_option
@click.option("--calib", type=options.PATH, help="Photos to calibrate INT8 on.")
@click.option("--batch", "batches", type=options.CommaSeparated(options.BATCH), required=True)
@click.option("--layers", "layer_count", type=click.IntRange(1), help="Compile only this many layers.")
def fused(weights: str | None, calib: Path | None, batches: Sequence[int], layer_count: int | None) -> None:
    """Write the FP16 and INT8 graphs, and compile their candidate kernels. Without a GPU, compile for an H100."""
    subject, gpu = BenchmarkModel(weights), select_gpu("auto")
    suite = Suite(subject, [], calib, gpu, max(batches))
    subject.get_graph_path("five")
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(suite.build_graph, subject, "five", precision) for precision in ("fp16", "int8")]
        subject.get_graph_path("plain")
        for future in as_completed(futures):  # One at a time: each uses every core.
            steps = convert_graph_to_steps(rewrite_for_nhwc(load_graph(path := future.result())))[:layer_count]
            click.echo(f"{path}: {precompile_candidates(steps, batches, gpu or GPUS_BY_CAPABILITY[90])} kernels")


@main.command()
@weights_option
@click.option("--batch", type=options.BATCH, required=True)
def inductor(weights: str | None, batch: int) -> None:
    """Run `torch.compile` once."""
    PyTorch(resolve_checkpoint_path(weights), select_gpu("auto"), batch, tuned=True, compiled=True).close()


if __name__ == "__main__":
    main()
