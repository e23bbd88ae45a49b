"""Artifact provenance. Artifacts get shared, so they store only names and hashes. Full paths go in the local cache."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..contract import RANDOM_WEIGHTS
from ..errors import Refusal
from ..system.cache import get_cache_dir, read_cache, write_cache
from ..system.files import hash_file, hash_values
from .info import ModelInfo


def cache_source_path(key: str, path: Path) -> None:
    write_cache(get_cache_dir() / "locations" / hash_values(key), os.fsencode(path.resolve()), max_entries=4096)


def get_cached_source_path(key: str) -> Path | None:
    data = read_cache(get_cache_dir() / "locations" / hash_values(key))
    return Path(os.fsdecode(data)) if data else None


@dataclass(frozen=True)
class Source:
    """The graph that a graph or an engine was built from."""

    path: str
    """Relative to the artifact's directory, so that a project is relocatable. Only a file name if `external`."""
    sha256: str
    checksum: str | None = None
    """The checksum in the graph's metadata, which can be read without hashing the file."""
    external: bool = False

    @classmethod
    def from_graph(cls, graph: Path, checksum: str | None, artifact: Path) -> "Source":
        graph, directory, digest = graph.resolve(), artifact.resolve().parent, hash_file(graph)
        if graph.is_relative_to(directory.parent):
            return cls(Path(os.path.relpath(graph, directory)).as_posix(), digest, checksum)
        cache_source_path(digest, graph)
        return cls(graph.name, digest, checksum, external=True)

    def resolve_path(self, artifact: Path) -> Path | None:
        """Return the source's path, or None for an external source on another machine."""
        return (
            get_cached_source_path(self.sha256)
            if self.external
            else Path(os.path.relpath(artifact.resolve().parent / self.path))
        )


def strip_weights_directory(info: ModelInfo) -> ModelInfo:
    """Reduce `info.weights` to a file name. Format version 1 stores an absolute path, which must not propagate."""
    if (path := Path(info.weights)).is_absolute():
        cache_source_path(info.weights_sha256, path)
    return replace(info, weights=path.name)


def find_checkpoint(info: ModelInfo, model: object) -> str:
    """Return `--weights` for `model`: the exported checkpoint, or a local file with the same name and hash."""
    if info.weights == RANDOM_WEIGHTS:
        return RANDOM_WEIGHTS
    candidates = [path for path in (get_cached_source_path(info.weights_sha256), Path(info.weights)) if path]
    existing = [path for path in candidates if path.is_file()]
    if match := next((path for path in existing if hash_file(path) == info.weights_sha256), None):
        return str(match)
    path, state = (existing[0], "has changed since") if existing else (candidates[0], "is not on this machine")
    raise Refusal(f"{model} was exported from {path}, which {state}. Pass the same weights with --weights FILE.")
