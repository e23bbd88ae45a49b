"""Reads a container's resource limits from cgroup v2 or v1."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def _read_cgroup_values(root: Path, v2_files: str, v1_files: str) -> Iterator[list[int]]:
    """Yield the integers in `v2_files` or `v1_files` (space-separated) for this process's cgroup and each ancestor."""
    with suppress(OSError, ValueError):  # Not Linux.
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            files = (v1_files if controllers else v2_files).split()
            for group in (PurePosixPath(name), *PurePosixPath(name).parents):
                directory = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                with suppress(OSError, ValueError):  # Most cgroups lack the file, or it contains "max".
                    yield [int(token) for file in files for token in (directory / file).read_text().split()]


@cache
def get_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the CPU quota, rounded up to an integer core count, or None if there is none."""
    quotas = _read_cgroup_values(root, "cpu.max", "cpu.cfs_quota_us cpu.cfs_period_us")
    return min((math.ceil(quota / period) for quota, period in quotas if quota > 0), default=None)


@cache
def get_cgroup_memory_limit(root: Path = Path("/")) -> int | None:
    """Return the memory limit in bytes, or None if there is none."""
    return min((limit for (limit,) in _read_cgroup_values(root, "memory.max", "memory.limit_in_bytes")), default=None)
