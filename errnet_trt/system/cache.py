"""The cache directory, which holds only data that can be recomputed or downloaded again."""

import os
import zlib
from functools import cache
from pathlib import Path

from ..errors import Refusal
from .files import hash_file, hash_values, write_atomically
from .progress import log

_PACKAGE_DIR = Path(__file__).parents[1]


def get_cache_dir() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ERRNET_TRT_CACHE") or root / "errnet-trt")


@cache
def hash_source_code(*subpackages: str) -> str:
    """Return a hash of the source of `subpackages`, so that a code change invalidates their cached results."""
    if missing := [name for name in subpackages if not (_PACKAGE_DIR / name).is_dir()]:
        raise ValueError(f"{missing} are not directories of {_PACKAGE_DIR}.")
    return hash_values(
        [hash_file(path) for name in subpackages for path in sorted((_PACKAGE_DIR / name).rglob("*.py"))]
    )


def _compute_checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, 1).to_bytes(4, "little")


def write_cache(path: Path, data: bytes | memoryview, max_entries: int = 64) -> None:
    """Write an entry, and evict all but the newest `max_entries` in its directory. A failure is only logged."""
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines([_compute_checksum(data), data])
        for old_path in sorted(path.parent.glob("[!.]*"), key=lambda entry: entry.stat().st_mtime_ns)[:-max_entries]:
            old_path.unlink(missing_ok=True)
    except (Refusal, OSError) as error:
        log.warning("Cache write failed, so the next run repeats this work (see ERRNET_TRT_CACHE). %s", error)


def read_cache(path: Path) -> bytes | None:
    """Return the data that `write_cache` stored at `path`, or None if it is missing or corrupt."""
    try:
        with path.open("rb", buffering=0) as file:
            checksum, data = file.read(4), file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(data):
        log.warning("The cache entry %s is damaged, and will be recomputed.", path)
        return None
    return data
