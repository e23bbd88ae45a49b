"""Memory reservations, which bound the memory that large images use regardless of the thread count."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ..errors import Refusal
from .cgroups import get_cgroup_memory_limit

_LARGE_PIXEL_COUNT = 32_000_000
_MAX_RESERVED_BYTES = 2 << 30
"""The total for concurrent large images. An image that needs more is processed alone."""
_condition = threading.Condition()
_reserved: dict[int, int] = {}
"""Reserved bytes, by thread ID."""
_lock_descriptor: int | None = None
_file_lock = threading.Lock()
"""File locks belong to a process, so only one of its threads may hold one."""


def create_memory_error(name: object) -> Refusal:
    return Refusal(f"{name} needs more memory than is available. Downscale it, or raise the memory limit.")


def _get_free_bytes() -> int:
    limit = min(filter(None, [get_cgroup_memory_limit(), psutil.virtual_memory().total]))
    return limit - psutil.Process().memory_info().rss


def share_reservations(lock_descriptor: int) -> None:
    """Apply `_MAX_RESERVED_BYTES` to the total of all processes that pass a descriptor of the same file. POSIX only."""
    global _lock_descriptor
    _lock_descriptor = lock_descriptor


@contextmanager
def _reserve_across_processes(byte_count: int) -> Iterator[None]:
    """Lock `byte_count` of the shared file's first `_MAX_RESERVED_BYTES` bytes. A crash releases the lock."""
    if _lock_descriptor is None:
        yield
        return
    import fcntl

    start = os.getpid() % max(1, min(_MAX_RESERVED_BYTES, _get_free_bytes()) // byte_count) * byte_count
    with _file_lock:
        fcntl.lockf(_lock_descriptor, fcntl.LOCK_EX, byte_count, start)
        try:
            yield
        finally:
            fcntl.lockf(_lock_descriptor, fcntl.LOCK_UN, byte_count, start)


@contextmanager
def reserve_memory(size: tuple[int, int], bytes_per_pixel: int) -> Iterator[None]:
    """Block until `width * height * bytes_per_pixel` bytes can be reserved. Small images skip the reservation.

    Raise `MemoryError` if the request exceeds free memory, since the system would otherwise kill the process.
    """
    byte_count, thread_id = size[0] * size[1] * bytes_per_pixel, threading.get_ident()
    if size[0] * size[1] <= _LARGE_PIXEL_COUNT or thread_id in _reserved:
        yield
        return
    with _condition:
        _condition.wait_for(
            lambda: not _reserved or sum(_reserved.values()) + byte_count <= min(_MAX_RESERVED_BYTES, _get_free_bytes())
        )
        if byte_count > _get_free_bytes():
            raise MemoryError
        _reserved[thread_id] = byte_count
    try:
        with _reserve_across_processes(byte_count):
            yield
    finally:
        with _condition:
            del _reserved[thread_id]
            _condition.notify_all()
