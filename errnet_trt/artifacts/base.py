"""The interface that graph and engine files have in common."""

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Self

from ..errors import Refusal, Unavailable
from ..system.progress import log
from .info import ModelInfo
from .provenance import Source


class Artifact(ABC):
    """A built file. The constructor reads only its metadata. No check depends on modification times."""

    def __init__(self, path: Path, info: ModelInfo, sources: tuple[Source, ...]) -> None:
        self.path, self.info, self.sources = path, info, sources

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of the content."""

    @property
    @abstractmethod
    def recipe(self) -> str | None:
        """The fingerprint of the inputs, options and code that built the file."""

    @property
    @abstractmethod
    def remedy(self) -> str:
        """A message that tells the user how to rebuild the file."""

    @abstractmethod
    def verify_checksum(self) -> None: ...

    @property
    def stale_reason(self) -> str | None:
        """Why the file is stale, or None. A missing source counts as unchanged, because deployments omit sources."""
        from .graph import matches_source

        for source in self.sources:
            if (path := source.resolve_path(self.path)) and path.is_file() and not matches_source(path, source):
                return f"{self.path} is older than its graph: {path} has changed. {self.remedy}"
        return None

    def check_not_stale(self) -> None:
        if reason := self.stale_reason:
            raise Unavailable(reason)

    @classmethod
    def find_up_to_date(cls, path: Path, recipe: str) -> Self | None:
        """Return the artifact at `path` if `recipe` built it, its sources are unchanged and its checksum matches."""
        with suppress(Refusal, FileNotFoundError):
            artifact = cls(path)  # type: ignore[call-arg]
            if artifact.recipe == recipe and not artifact.stale_reason:
                artifact.verify_checksum()
                log.info("%s is up to date.", path)
                return artifact
        return None
