"""Directory traversal that tolerates system files, link cycles and unreadable directories."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from .progress import log

_IGNORED = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db", "desktop.ini"}


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden or an operating system's file, such as `._*`, `.DS_Store` or `Thumbs.db`."""
    return name.startswith(".") or name.lower() in _IGNORED


def _warn_unreadable(error: OSError) -> None:
    log.warning("Left out %s, which cannot be listed: %s.", error.filename, error.strerror)


def walk_files(
    root: Path, skip: Callable[[Path], bool] = lambda _: False, on_error: Callable[[OSError], None] = _warn_unreadable
) -> Iterator[Path]:
    """Yield every file below `root` in a stable order. Follow symbolic links, but visit each real directory once."""
    visited: set[Path] = set()
    for parent, subdirectories, file_names in os.walk(root, onerror=on_error, followlinks=True):
        directory = Path(parent)
        if (real_path := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if not is_system_file(name) and not skip(directory / name)
        )
        yield from (directory / name for name in sorted(file_names) if not is_system_file(name))
