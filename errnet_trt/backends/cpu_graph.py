"""Prepares a graph for a CPU runtime."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ..artifacts.graph import GraphFile
from ..artifacts.info import ModelInfo
from ..system.cache import get_cache_dir, hash_source_code, read_cache, write_cache
from ..system.cpu import get_core_count
from ..system.files import hash_values
from ..system.progress import log


def get_cpu_concurrency(for_throughput: bool) -> int:
    """Return the number of concurrent runs. One image per core has higher throughput than all cores on one image."""
    return min(get_core_count(), 16) if for_throughput else 1


def open_graph(path: Path) -> GraphFile:
    """Open the graph at `path` and verify its checksum. An outdated graph still runs, so it only logs a warning."""
    graph = GraphFile(path)
    graph.verify_checksum()
    if reason := graph.stale_reason:
        log.warning("%s", reason)
    return graph


def prepare_cpu_model(graph: GraphFile, required_outputs: Collection[str] | None) -> tuple[ModelInfo, Path | bytes]:
    """Return the info and the model to load for `graph`.

    An INT8 graph is converted to its CPU form, with only `required_outputs`. That takes a second, so it is cached.
    """
    info = graph.info
    if info.precision == "int8" and required_outputs and set(required_outputs) <= set(info.outputs):
        info = replace(info, outputs=tuple(name for name in info.outputs if name in required_outputs))
    if info.precision != "int8" or (graph.metadata.cpu_form and info == graph.info):
        return info, graph.path
    key = hash_values(graph.digest, info.outputs, hash_source_code("graph"))
    if not (data := read_cache(cache_path := get_cache_dir() / "cpu" / key)):
        from ..graph.cpu_form import to_cpu_form
        from ..graph.dynamic_resize import add_dynamic_resize
        from ..graph.ir import serialize_graph
        from ..graph.storage import load_graph

        data = serialize_graph(
            add_dynamic_resize(to_cpu_form(load_graph(graph.path).extract_subgraph(info.outputs))), False
        )
        write_cache(cache_path, data, max_entries=8)
    return info, data
