"""Counts a fused engine's launches, memory traffic and spills for GRAPH, from its compiled kernels. Needs no GPU.

These are counts, not timings. It uses the fusions and tilings that the compiler's cost model ranks first; a build,
which times them on a GPU, may select others.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np

from errnet_trt.backends.fused.binaries import CompiledKernel, try_compile_kernels
from errnet_trt.backends.fused.builder import assemble_engine
from errnet_trt.backends.fused.candidates import list_candidates
from errnet_trt.backends.fused.costs import (
    compute_footprint,
    compute_workload,
    count_programs,
    count_resident_blocks,
    estimate_step_ns,
)
from errnet_trt.backends.fused.fusions import FusionCandidate, list_fusions, select_cheapest_cover
from errnet_trt.backends.fused.launches import Launch, Tiling
from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.fused.prepare import rewrite_for_nhwc
from errnet_trt.backends.fused.program import Step, find_operators, sort_topologically
from errnet_trt.backends.fused.tune import filter_usable_tilings
from errnet_trt.cli.output import format_table
from errnet_trt.errors import Refusal
from errnet_trt.graph.storage import load_graph
from errnet_trt.system.cuda import Gpu
from errnet_trt.system.files import write_json
from errnet_trt.system.parallel import map_ordered

GPUS_BY_CAPABILITY = {
    capability: Gpu(0, name, capability, multiprocessors, shared_memory, (13, 0))
    for name, capability, multiprocessors, shared_memory in [
        ("A100", 80, 108, 166_912),
        ("RTX 3090", 86, 82, 101_376),
        ("RTX 4090", 89, 128, 101_376),
        ("H100", 90, 132, 232_448),
        ("B200", 100, 148, 232_448),
        ("RTX 5090", 120, 170, 101_376),
    ]
}
_HEAVY_FRACTION = 1 / 50
"""A kernel is heavy if its launches compute at least this fraction of all products."""

Candidates = dict[FusionCandidate, dict[Tiling, list[Launch]]]


@dataclass(frozen=True)
class EngineCounts:
    card: str
    capability: int
    batch: int
    launches: int
    serial_launches: int
    """Launches on the critical path."""
    fewest_serial_launches: int
    """The minimum, if the tuner selected the candidates with the fewest launches."""
    late_starts: int | None
    """Main-stream launches where a cross-stream wait disables dependent launch. `None` if the GPU lacks it."""
    l2_bytes: int
    """All loads and stores, assuming no L1 hits."""
    operand_l2_bytes: int
    """The part of `l2_bytes` that is convolution operands: pixels and weights."""
    fewest_operand_l2_bytes: int
    """The minimum, if the tuner selected the candidates with the lowest `operand_l2_bytes`."""
    dram_bytes: int
    """Each launch's buffers counted once, assuming no L2 hits across launches."""
    spill_bytes: int
    """Per thread, summed over the kernels."""
    spilling_kernels: int
    heavy_kernels: int
    heavy_kernels_with_one_block: int
    """Heavy kernels with one resident block per multiprocessor."""
    epilogue_instructions: float | None
    """Per output element of an unfused INT8 convolution that uses wgmma and stores INT8."""
    residual_epilogue_instructions: float | None
    """The same, for convolutions that also read a residual."""


def select_by_cost_model(steps: Sequence[Step], candidates: Candidates, batch: int, gpu: Gpu) -> dict[Launch, float]:
    """Return what `tune_steps` would if the cost model were exact. Only the selected candidates are compiled."""
    remaining = {fusion: dict(tilings) for fusion, tilings in candidates.items()}
    while True:
        first = {fusion: next(iter(tilings)) for fusion, tilings in remaining.items() if tilings}
        costs = {fusion: estimate_step_ns(fusion.step, tiling, batch, gpu) for fusion, tiling in first.items()}
        selected = {
            fusion: {first[fusion]: remaining[fusion][first[fusion]]} for fusion in select_cheapest_cover(steps, costs)
        }
        compiled = try_compile_kernels(
            launch.kernel for fusion in selected for launch in remaining[fusion][first[fusion]]
        )
        required = {fusion: fusion.is_unfused and len(remaining[fusion]) == 1 for fusion in selected}
        rejected = [
            fusion
            for fusion in selected
            if not filter_usable_tilings(selected[fusion], compiled, gpu, required[fusion])
        ]
        if not rejected:
            groups = {fusion: remaining[fusion][first[fusion]] for fusion in selected}
            return {launch: costs[fusion] / len(group) for fusion, group in groups.items() for launch in group}
        for fusion in rejected:
            if required[fusion]:
                raise Refusal(f"No tiling of {fusion.step.name} both compiles and fits {gpu.name}.")
            del remaining[fusion][first[fusion]]


def _minimize_cost(
    steps: Sequence[Step], candidates: Candidates, cost: Callable[[list[Launch]], float]
) -> list[Launch]:
    best = {fusion: min(tilings.values(), key=cost) for fusion, tilings in candidates.items() if tilings}
    return [
        launch
        for fusion in select_cheapest_cover(steps, {fusion: cost(group) for fusion, group in best.items()})
        for launch in best[fusion]
    ]


def count_serial_launches(launches: Iterable[Launch]) -> int:
    lengths: dict[Step, int] = {}
    for step, dependencies in sort_topologically(launch.step for launch in launches).items():
        lengths[step] = 1 + max((lengths[other] for other in dependencies), default=0)
    return max(lengths.values())


def sum_workload(launches: Iterable[Launch], batch: int, field: str) -> int:
    """Return `field` of `costs.Workload`, summed over all programs of `launches`."""
    return round(
        sum(
            getattr(compute_workload(launch.step, launch.tiling), field)
            * count_programs(launch.step, launch.tiling, batch)
            for launch in launches
        )
    )


def count_epilogue_instructions(launch: Launch, compiled: CompiledKernel) -> float:
    """Return the number of SASS instructions after the last matrix product, per output element."""
    from errnet_trt.backends.fused.worker import run_cuobjdump

    listing = run_cuobjdump(compiled.binary.cubin, "--dump-sass")
    opcodes = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\w+)", listing, re.MULTILINE)
    last = max(index for index, opcode in enumerate(opcodes) if opcode.endswith("MMA"))
    outputs = launch.tiling.pixels * launch.tiling.rows * launch.tiling.channels / compiled.binary.threads
    return sum(opcode != "NOP" for opcode in opcodes[last + 1 :]) / outputs


def _average_epilogue_instructions(
    launches: Iterable[Launch], compiled: Mapping[str, CompiledKernel], input_count: int
) -> float | None:
    """Return the mean, weighted by output size, over unfused INT8 convolutions that read `input_count` activations.

    Only wgmma kernels count. In the others, the assembler interleaves the epilogue with the last products.
    """
    outputs: dict[str, int] = {}
    examples = {}
    for launch in launches:
        step = launch.step
        if step.kernel != "convolve" or step.chain or [buffer.dtype for buffer in step.writes] != [np.int8]:
            continue
        if "wgmma" not in compiled[launch.kernel.key].ptx:
            continue
        unfused = "convolution" not in find_operators(step.stores[0].expression)
        if (
            unfused
            and step.operands["W"].buffer.dtype == np.int8
            and sum(b.data is None for b in step.reads) == input_count
        ):
            outputs[launch.kernel.key] = outputs.get(launch.kernel.key, 0) + math.prod(step.shape)
            examples[launch.kernel.key] = launch
    counts = list(map_ordered(lambda key: count_epilogue_instructions(examples[key], compiled[key]), outputs))
    return round(float(np.average(counts, weights=list(outputs.values()))), 1) if outputs else None


def compute_counts(steps: Sequence[Step], batch: int, gpu: Gpu) -> EngineCounts:
    candidates = {fusion: list_candidates(fusion, batch, gpu) for fusion in list_fusions(steps)}
    selected = select_by_cost_model(steps, candidates, batch, gpu)
    calls = assemble_engine({batch: selected}).get_schedule(batch)
    compiled = {
        key: result
        for key, result in try_compile_kernels(launch.kernel for launch in selected).items()
        if isinstance(result, CompiledKernel)
    }
    products = {
        key: sum_workload((launch for launch in selected if launch.kernel.key == key), batch, "products")
        for key in compiled
    }
    heavy = [compiled[key] for key in compiled if products[key] >= _HEAVY_FRACTION * sum(products.values())]
    blocks = [
        count_resident_blocks(gpu, kernel.binary.threads, kernel.registers, kernel.binary.shared_memory)
        for kernel in heavy
    ]
    min_traffic = _minimize_cost(steps, candidates, lambda group: sum_workload(group, batch, "operand_bytes"))
    late_count = sum(not call.stream and bool(call.waits) for call in calls)
    return EngineCounts(
        card=gpu.name,
        capability=gpu.capability,
        batch=batch,
        launches=len(calls),
        serial_launches=count_serial_launches(selected),
        fewest_serial_launches=count_serial_launches(_minimize_cost(steps, candidates, len)),
        late_starts=late_count if any(call.dependent for call in calls) else None,
        l2_bytes=sum_workload(selected, batch, "l2_bytes"),
        operand_l2_bytes=sum_workload(selected, batch, "operand_bytes"),
        fewest_operand_l2_bytes=sum_workload(min_traffic, batch, "operand_bytes"),
        dram_bytes=sum(compute_footprint(launch.step, batch) for launch in selected),
        spill_bytes=sum(result.spill_bytes for result in compiled.values()),
        spilling_kernels=sum(result.spill_bytes > 0 for result in compiled.values()),
        heavy_kernels=len(heavy),
        heavy_kernels_with_one_block=blocks.count(1),
        epilogue_instructions=_average_epilogue_instructions(selected, compiled, input_count=1),
        residual_epilogue_instructions=_average_epilogue_instructions(selected, compiled, input_count=2),
    )


@click.command(help=__doc__)
@click.argument("graph", type=click.Path(path_type=Path))
@click.option(
    "--capability",
    "capabilities",
    type=click.Choice(GPUS_BY_CAPABILITY),
    multiple=True,
    default=[89, 90],
    show_default=True,
)
@click.option("--batch", "batches", type=click.IntRange(1, 256), multiple=True, default=[1, 32], show_default=True)
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Write the counts here too.")
def main(graph: Path, capabilities: Sequence[int], batches: Sequence[int], json_path: Path | None) -> None:
    try:
        steps = convert_graph_to_steps(rewrite_for_nhwc(load_graph(graph)))
        results = [
            asdict(compute_counts(steps, batch, GPUS_BY_CAPABILITY[capability]))
            for capability in capabilities
            for batch in batches
        ]
        if json_path:
            write_json(
                json_path,
                {"results": [{"model": graph.name, **result} for result in results], "triton": version("triton")},
            )
    except Refusal as refusal:
        raise click.ClickException(str(refusal)) from None
    names = list(results[0])[1:]
    rows = ([name, *("-" if result[name] is None else f"{result[name]:,}" for result in results)] for name in names)
    click.echo(format_table(["counts, not timings", *(result["card"] for result in results)], rows))


if __name__ == "__main__":
    main()
