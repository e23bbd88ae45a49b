"""A benchmarked network, pruned or not, and its exported graphs."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from errnet_trt.artifacts.graph import GraphFile
from errnet_trt.contract import DEFAULT_ARCH, DEFAULT_ENCODER, EXPORT_DIR, MASK
from errnet_trt.graph.ir import Graph
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.model.random_weights import initialize_random_weights
from errnet_trt.model.weights import create_network, save_network
from errnet_trt.system.cache import hash_source_code
from errnet_trt.system.files import hash_file, hash_values
from errnet_trt.workflows.export import export_unoptimized_graph, resolve_checkpoint_path, rewrite_graph

DEFAULT_WIDTHS_PATH = Path(__file__).with_name("pruned-widths.json")


class BenchmarkModel:
    """Exports its graphs lazily to the working directory, and reuses those that are up to date."""

    def __init__(self, weights: str | Path | None, prefix: str = "ours", trained: bool = True) -> None:
        self.weights, self.prefix, self._trained = resolve_checkpoint_path(weights), prefix, trained
        self._cache_key = hash_values(hash_source_code("graph", "model"), self.weights and hash_file(self.weights))
        self._flops: dict[str, int] = {}

    @classmethod
    def create_random_pruned(cls) -> "BenchmarkModel":
        """Create random weights with the widths that `prune` selects by default for the test weights."""
        dimensions, path = json.loads(DEFAULT_WIDTHS_PATH.read_text()), Path("pruned-random.safetensors")
        torch.manual_seed(0)
        network = create_network(DEFAULT_ARCH, DEFAULT_ENCODER, dimensions["widths"])
        network.side = dimensions["side"]
        initialize_random_weights(network)
        save_network(path, network, DEFAULT_ARCH, DEFAULT_ENCODER)
        return cls(path, "ours-pruned", trained=False)

    @cached_property
    def unoptimized_graph(self) -> Graph:
        graph = export_unoptimized_graph(self.weights)
        return graph if self._trained else graph.replace_metadata(info=replace(graph.info, trained=False))

    def get_graph_path(self, variant: str) -> Path:
        """Return the path of `variant`: "plain" (no rewrites), "five" (the default) or "lean" (uint8 in, P_3 out)."""
        path = EXPORT_DIR / f"{self.prefix}-{variant}.onnx"
        if not path.exists() or GraphFile(path).metadata.recipe != self._cache_key:
            options = {"input": "uint8", "outputs": [MASK]} if variant == "lean" else {}
            graph = self.unoptimized_graph
            if variant != "plain":
                graph = rewrite_graph(graph, **options)  # type: ignore[arg-type]
            save_graph(graph.replace_metadata(recipe=self._cache_key), path)
        return path

    def count_flops(self, variant: str) -> int:
        if variant not in self._flops:
            self._flops[variant] = load_graph(self.get_graph_path(variant)).flops
        return self._flops[variant]
