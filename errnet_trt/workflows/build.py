"""Lower an exported graph to the target precision, and build an engine from it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..artifacts.engine import BuiltEngine, EngineFile, EngineRecord, check_engine_replaceable, write_engine
from ..artifacts.graph import GraphFile, create_graph_output
from ..artifacts.metadata import GraphMetadata
from ..backends import get_engine_backend
from ..backends.base import EngineBackend
from ..backends.cpu_graph import prepare_cpu_model
from ..contract import DEFAULT_BATCH, DEFAULT_GRAPH, ENGINE_DIR, EXPORT_DIR, GRAPH_SUFFIX, MASK, MAX_BATCH, PRECISIONS
from ..errors import Refusal
from ..graph.cpu_form import to_cpu_form
from ..graph.ir import Graph
from ..graph.storage import load_graph, save_graph
from ..lowering.budget import TARGET_BUDGET_FRACTION
from ..lowering.lower import Calibration, Lowering
from ..lowering.tune import tune_engine as tune_graph
from ..measure.compare import are_all_within_tolerance, describe_worst_output
from ..system.cache import hash_source_code
from ..system.cuda import Gpu, require_gpu, select_gpu
from ..system.files import hash_values
from ..system.progress import log

_MAX_ROUNDING_ERROR = 0.05
"""A larger mean absolute difference cannot be caused by rounding."""


@dataclass(frozen=True)
class BuildResult:
    graph: Path
    metadata: GraphMetadata
    convolutions: int
    engine: Path | None = None
    record: EngineRecord | None = None
    cpu_graph: Path | None = None
    """The CPU form of an INT8 graph."""


@dataclass(frozen=True)
class LoweredGraph:
    graph: Graph
    file: GraphFile
    cpu_graph: Path | None = None

    def to_result(self, engine: EngineFile | None = None) -> BuildResult:
        built = BuildResult(
            self.file.path, self.file.metadata, len(self.graph.find_nodes("Conv")), cpu_graph=self.cpu_graph
        )
        return replace(built, engine=engine.path, record=engine.record) if engine else built


def _format_filename(lowering: Lowering, suffix: str, variant: str = "") -> str:
    stem = lowering.source.path.stem.removesuffix(f".{lowering.source.info.precision}")
    return f"{stem}{variant}.{lowering.precision}{suffix}"


def _write_graph(lowering: Lowering, graph: Graph, variant: str = "") -> LoweredGraph:
    """Save `graph` in export/. A device- or library-specific `variant` does not replace the default graph."""
    path = create_graph_output(EXPORT_DIR / _format_filename(lowering, GRAPH_SUFFIX, variant)).path
    graph = graph.replace_metadata(source=lowering.source.to_source(path), recipe=lowering.recipe)
    return LoweredGraph(graph, save_graph(graph, path))


def _lower_graph(lowering: Lowering) -> LoweredGraph:
    source = lowering.source
    if source.info.precision == lowering.precision:
        source.check_not_stale()
        return LoweredGraph(lowering.graph, source)
    path = create_graph_output(EXPORT_DIR / _format_filename(lowering, GRAPH_SUFFIX)).path
    if file := GraphFile.find_up_to_date(path, lowering.recipe):
        return LoweredGraph(load_graph(path), file)
    return _write_graph(lowering, lowering.lower_graph())


def _lower_for_cpu(lowering: Lowering, lowered: LoweredGraph) -> Path:
    path = EXPORT_DIR / _format_filename(lowering, GRAPH_SUFFIX, ".cpu")
    source = lowered.file.to_source(path)
    if GraphFile.find_up_to_date(path, lowering.recipe):
        return path
    return _write_graph(lowering, to_cpu_form(lowered.graph).replace_metadata(typed=source), ".cpu").file.path


def write_lowered_graphs(lowering: Lowering) -> LoweredGraph:
    """Write export/NAME.PRECISION.onnx, unless it is up to date or the source already has that precision.

    For INT8, also write export/NAME.cpu.int8.onnx.
    """
    lowered = _lower_graph(lowering)
    return replace(lowered, cpu_graph=_lower_for_cpu(lowering, lowered)) if lowering.precision == "int8" else lowered


def _measure_engine_parity(
    built: BuiltEngine, lowering: Lowering, graph: Graph, backend: EngineBackend, batch: int, gpu: Gpu
) -> BuiltEngine:
    with backend.load("the new engine", built.data, graph.info, batch, gpu) as runner:
        differences = lowering.reference.compare_runner(runner, lowering.limits)
    return replace(built, details=replace(built.details, checked=differences))


def _compute_retry_budget_fraction(built: BuiltEngine, lowering: Lowering, graph: Graph) -> float | None:
    """Return the budget fraction to target when requantizing, or `None` unless rounding put `built` over budget."""
    diffs, budget = built.details.checked, graph.metadata.budget
    if are_all_within_tolerance(diffs) or not budget or not budget.enforced or lowering.source.info.precision != "fp32":
        return None
    if any(diff.mean_abs > _MAX_ROUNDING_ERROR or diff.resembles for diff in diffs.values()):
        return None
    return TARGET_BUDGET_FRACTION * budget.utilization / max(diff.utilization for diff in diffs.values())


def _check_engine_parity(built: BuiltEngine, graph: Graph, gpu: Gpu) -> None:
    if not are_all_within_tolerance(differences := built.details.checked):
        message = f"Engine parity check failed on {gpu}: {describe_worst_output(differences)}."
        is_exempt = graph.info.precision == "int8" and not graph.info.trained
        if not is_exempt or any(diff.mean_abs > _MAX_ROUNDING_ERROR for diff in differences.values()):
            raise Refusal(f"{message} No engine was written. Try another precision or backend.")
        log.warning("%s With random weights, the budget is not enforced.", message)


def compile_engine(
    lowering: Lowering,
    lowered: LoweredGraph,
    backend: EngineBackend,
    batch: int,
    device: str,
    *,
    tune: bool = False,
    reuse: bool = False,
    built: BuiltEngine | None = None,
) -> BuildResult:
    """Write the engine, after a parity check if there is a GPU. `built` is an engine already built by tuning."""
    path = ENGINE_DIR / _format_filename(lowering, backend.suffix)
    gpu, library = select_gpu(device), backend.check_build_support(device)
    options = [f"--{lowering.precision}", "--batch", str(batch), "--backend", backend.name, *["--tune"] * tune]
    options += lowering.calibration.to_cli_options()
    backend_version = hash_source_code(f"backends/{backend.name}")
    recipe = hash_values(lowered.file.digest, options, gpu and gpu.name, library, backend_version)
    if reuse and (engine := EngineFile.find_up_to_date(path, recipe)):
        return lowered.to_result(engine)
    check_engine_replaceable(path)
    built = built or backend.build(lowered.graph, batch, gpu, tune)
    if gpu:
        built = _measure_engine_parity(built, lowering, lowered.graph, backend, batch, gpu)
        if fraction := _compute_retry_budget_fraction(built, lowering, lowered.graph):
            log.warning("Engine over budget; using more FP16 layers: %s.", describe_worst_output(built.details.checked))
            requantized = _write_graph(lowering, lowering.lower_graph(fraction=fraction), f".{backend.name}")
            lowered = replace(requantized, cpu_graph=lowered.cpu_graph)
            built = backend.build(lowered.graph, batch, gpu, tune)
            built = _measure_engine_parity(built, lowering, lowered.graph, backend, batch, gpu)
        _check_engine_parity(built, lowered.graph, gpu)
    graphs = list(dict.fromkeys([lowering.source, lowered.file]))
    return lowered.to_result(write_engine(path, built, batch, graphs, options, lowering.calibration.folder, recipe))


def build(
    graph: str | os.PathLike[str] = DEFAULT_GRAPH,
    precision: str = "fp16",
    *,
    calibration: Calibration | None = None,
    batch: int = DEFAULT_BATCH,
    backend: str = "tensorrt",
    tune: bool = False,
    graph_only: bool = False,
    reuse: bool = False,
    device: str = "auto",
) -> BuildResult:
    """Write export/NAME.PRECISION.onnx, then the engine in engines/. A `graph` at `precision` is used unchanged.

    An up-to-date lowered graph is always reused. An up-to-date engine is reused only if `reuse` is true.
    """
    if precision not in PRECISIONS:
        raise Refusal(f"precision must be one of {PRECISIONS}, got {precision!r}.")
    if not 1 <= batch <= MAX_BATCH:
        raise Refusal(f"batch must be in [1, {MAX_BATCH}], got {batch}.")
    compiler, gpu, source = get_engine_backend(backend), select_gpu(device), GraphFile(Path(graph))
    if source.info.input == "photo" and (tune or not graph_only):
        raise Refusal(
            f"{graph} has input='photo', whose size is dynamic; an engine requires a fixed size. "
            "Add --graph-only, without --tune, or export with --input uint8."
        )
    lowering, built = Lowering(source, precision, calibration or Calibration()), None
    if tune and compiler.tunes_graph:
        if source.info.precision != "fp32":
            raise Refusal(f"{graph} is already {source.info.precision}; --tune expects fp32. Pass the exported graph.")
        gpu = require_gpu(device, "--tune")
        compiler.check_build_support(device)
        tuned, built = tune_graph(lowering, batch, gpu)
        lowered = _write_graph(lowering, tuned, ".tuned")
    else:
        lowered = write_lowered_graphs(lowering)
    if precision == "int8" and not gpu and MASK in lowered.graph.outputs:
        prepare_cpu_model(lowered.file, [MASK])  # Cached, so that the first `predict` starts quickly.
    if graph_only:
        return lowered.to_result()
    try:
        return compile_engine(lowering, lowered, compiler, batch, device, tune=tune, reuse=reuse, built=built)
    except Refusal as refusal:
        raise type(refusal)(f"{refusal}\nThere is no new engine, but {lowered.file.path} is ready to run.") from None
