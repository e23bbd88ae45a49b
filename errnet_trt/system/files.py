"""Atomic writes and content hashes."""

import hashlib
import json
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import Refusal


@contextmanager
def translate_write_errors(path: Path, option: str | None = None) -> Iterator[None]:
    """Raise an `OSError` in the block as a `Refusal` that names `path`. The block must do no I/O on other files."""
    try:
        yield
    except OSError as error:
        remedy = f"Free space, or choose another {option or 'path'}."
        raise Refusal(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path that replaces `path` if the block finishes. Errors in the block pass unchanged.

    If `path` is a symbolic link, its target is replaced. An existing file's permissions are kept.
    """
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".errnet-{secrets.token_hex(6)}.partial")
    with translate_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        if mode := target.exists() and stat.S_IMODE(target.stat().st_mode):
            temporary_path.touch(mode | stat.S_IWUSR)
    try:
        yield temporary_path
        with translate_write_errors(path):
            if mode and mode != stat.S_IMODE(temporary_path.stat().st_mode):  # FAT rejects any chmod.
                temporary_path.chmod(mode)
            temporary_path.replace(target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """`replace_atomically` for a block that only writes the temporary path, so that any `OSError` concerns `path`."""
    with replace_atomically(path) as temporary_path, translate_write_errors(path):
        yield temporary_path


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def encode_json(value: object) -> bytes:
    return json.dumps(value, indent=2, default=str, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: object) -> None:
    write_bytes(path, encode_json(value))


def hash_file(path: Path, length: int = sys.maxsize) -> str:
    """Return the hex digest of the first `length` bytes of `path`, by default all of them."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(1 << 20, length - file.tell())):
            digest.update(block)
    return digest.hexdigest()


def hash_values(*values: object) -> str:
    """Return a short, stable hash of `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]
