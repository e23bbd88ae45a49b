"""Export a checkpoint as an ONNX graph."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..artifacts.graph import GraphFile, create_graph_output
from ..artifacts.info import ModelInfo
from ..artifacts.project import list_project_models, read_artifact
from ..artifacts.provenance import cache_source_path
from ..contract import DEFAULT_ARCH, DEFAULT_ENCODER, DEFAULT_GRAPH, GRAPH_SUFFIX, INPUT_KINDS, OUTPUTS, RANDOM_WEIGHTS
from ..errors import Refusal
from ..graph import passes
from ..graph.interface import convert_input_to_uint8, select_outputs
from ..graph.ir import Graph
from ..graph.storage import save_graph
from ..system.cache import hash_source_code
from ..system.files import hash_file, hash_values
from ..system.install import require_modules
from ..system.progress import log


@dataclass(frozen=True)
class ExportResult:
    path: Path
    info: ModelInfo
    passes: tuple[str, ...]


def resolve_checkpoint_path(weights: str | os.PathLike[str] | None) -> Path | None:
    """Return the path of `weights`, downloading it if necessary, or `None` for random weights."""
    if weights == "official":
        from ..model.official import fetch_official_checkpoint

        return fetch_official_checkpoint()
    return None if weights in (None, RANDOM_WEIGHTS) else Path(weights or "")


def export_unoptimized_graph(
    weights: str | os.PathLike[str] | None = None, arch: str | None = None, encoder: str | None = None
) -> Graph:
    """Return the unoptimized graph from PyTorch's exporter."""
    from ..graph.trace import trace_network
    from ..model.weights import load_network

    weights = resolve_checkpoint_path(weights)
    network, info = load_network(weights, arch, encoder)
    if weights:
        cache_source_path(info.weights_sha256, weights)
    log.info("Exporting ERRNet (%s, %s)", info.arch, info.encoder)
    return trace_network(network, info)


def rewrite_graph(
    graph: Graph, optimize: bool = True, input: str = "float", outputs: Collection[str] = OUTPUTS
) -> Graph:
    """Return `graph` with the requested `input` and `outputs`, and with the default passes applied if `optimize`."""
    graph = passes.apply_passes(select_outputs(graph, outputs), passes.DEFAULT_PASSES if optimize else ())
    return graph if input == "float" else convert_input_to_uint8(graph).replace_info(input=input)


def _matches_architecture(info: ModelInfo, arch: str | None, encoder: str | None) -> bool:
    """An omitted `arch` or `encoder` means the checkpoint's own, or the default for random weights."""
    defaults = (info.arch, info.encoder) if info.trained else (DEFAULT_ARCH, DEFAULT_ENCODER)
    return (info.arch, info.encoder) == (arch or defaults[0], encoder or defaults[1])


def _check_no_trained_weights(out: Path) -> None:
    """Raise `Refusal` if `out`, or an up-to-date model derived from it, contains trained weights."""
    for path in (out, *list_project_models()):
        try:
            model = read_artifact(path)
        except Refusal:
            continue
        sources = (source.resolve_path(path) for source in model.sources)
        affected = path == out or any(source and source.resolve() == out.resolve() for source in sources)
        if affected and model.info.trained and (path == out or not model.stale_reason):
            raise Refusal(
                f"{path} contains trained weights ({model.info.weights}), which random weights would replace. "
                "Pass --weights FILE, or add --overwrite."
            )


def export(
    weights: str | os.PathLike[str] | None = None,
    *,
    arch: str | None = None,
    encoder: str | None = None,
    optimize: bool = True,
    input: str = "float",
    outputs: Collection[str] = OUTPUTS,
    out: str | os.PathLike[str] = DEFAULT_GRAPH,
    overwrite: bool = False,
    reuse: bool = False,
) -> ExportResult:
    """Write a self-contained FP32 graph to `out`. With `reuse`, an up-to-date graph is not rewritten.

    Without `weights`, the graph has random weights, which replace trained weights only if `overwrite` is true.
    """
    out = Path(out)
    if out.suffix.lower() != GRAPH_SUFFIX:
        raise Refusal(f"--out must end in .onnx, by which other commands recognize a graph, got {out}.")
    if input not in INPUT_KINDS:
        raise Refusal(f"input must be one of {INPUT_KINDS}, got {input!r}.")
    if not outputs or set(outputs) - set(OUTPUTS):
        raise Refusal(f"outputs must be a non-empty subset of {OUTPUTS}, got {outputs!r}.")
    require_modules("Export", "torch", "timm", "onnxscript", "safetensors")
    output = create_graph_output(out, "--out", overwrite)
    if not (path := resolve_checkpoint_path(weights)) and not overwrite:
        _check_no_trained_weights(out)
    checkpoint = path and path.is_file() and (path.name, hash_file(path))
    recipe = hash_values(hash_source_code("graph", "model"), checkpoint, optimize, input, sorted(set(outputs)))
    if reuse and (file := GraphFile.find_up_to_date(out, recipe)) and _matches_architecture(file.info, arch, encoder):
        if path:
            cache_source_path(file.info.weights_sha256, path)
        return ExportResult(out, file.info, file.metadata.passes)
    graph = rewrite_graph(export_unoptimized_graph(path, arch, encoder), optimize, input, outputs)
    output.recheck()
    save_graph(graph.replace_metadata(recipe=recipe), out)
    return ExportResult(out, graph.info, graph.metadata.passes)
