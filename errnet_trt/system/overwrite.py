"""The overwrite policy for every file that a command writes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import Refusal
from .files import replace_atomically, translate_write_errors

FOREIGN_FILE = "errnet-trt did not write it"
type ConflictFinder = Callable[[Path], str | None]
"""Returns why an existing file must not be replaced, as a clause, or None if it is an earlier output of this job."""


class OverwriteConflict(Refusal):
    """An existing file may not be replaced."""


def get_file_version(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes whenever `path` is written or replaced, or None if `path` does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def require_signature(signature: bytes, header_size: int) -> ConflictFinder:
    """Return a `ConflictFinder` that accepts a file with `signature` in its first `header_size` bytes."""

    def find_conflict(path: Path) -> str | None:
        with path.open("rb") as file:
            return None if signature in file.read(header_size) else FOREIGN_FILE

    return find_conflict


def check_writable(directory: Path, option: str) -> None:
    """Raise unless files can be created in `directory`, which need not exist yet."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise Refusal(f"Cannot write in {directory}: {ancestor} is not a writable directory. Choose another {option}.")


class OutputPath:
    """A destination, checked on construction, so that a long job fails early, and again at the rename.

    An absent or empty file is written. One of `inputs`, or anything but a regular file, is never replaced. Any other
    file is replaced if `find_conflict` accepts it, or if `overwrite` is true and the file is unchanged since the first
    check. `overwrite` is None where the command has no `--overwrite`, and `option` is None where it chooses the path.
    """

    def __init__(
        self,
        path: Path,
        option: str | None,
        overwrite: bool | None = None,
        find_conflict: ConflictFinder = lambda _: "may hold data to keep",
        inputs: Iterable[str | Path] = (),
        is_directory: bool = False,
    ) -> None:
        self.path, self._option, self._overwrite = path, option, overwrite
        self._find_conflict, self._is_directory = find_conflict, is_directory
        check_writable(path.parent, option or "working directory")
        self._checked_version = get_file_version(path)
        if self._checked_version and os.path.realpath(path) in map(os.path.realpath, inputs):
            raise OverwriteConflict(f"{path} is an input, so it is never replaced. Choose another {option}.")
        self._check(bool(overwrite))

    def _check(self, overwrite: bool) -> None:
        if not self.path.exists():
            return
        remedy = f"Choose another {self._option}" if self._option else "Move or delete it"
        if not self._is_directory and not self.path.is_file():
            raise OverwriteConflict(f"{self.path} is not a regular file. {remedy}.")
        has_content = self._is_directory or self.path.stat().st_size
        if has_content and not overwrite and (cause := self._find_conflict(self.path)):
            alternative = "" if self._overwrite is None else ", or add --overwrite"
            raise OverwriteConflict(f"{self.path} exists, and {cause}. {remedy}{alternative}.")

    def recheck(self) -> None:
        """Raise `OverwriteConflict` if a file that may not be replaced has been written since the first check."""
        if get_file_version(self.path) != self._checked_version:
            self._check(overwrite=False)

    @contextmanager
    def replace(self) -> Iterator[Path]:
        """Yield a temporary path that replaces the destination at the end. Errors in the block pass unchanged."""
        with replace_atomically(self.path) as temporary_path:
            yield temporary_path
            self.recheck()

    def write_bytes(self, data: bytes) -> None:
        with self.replace() as temporary_path, translate_write_errors(self.path, self._option):
            temporary_path.write_bytes(data)
