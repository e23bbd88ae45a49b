"""CPU thread count and model name."""

import os
import platform
from pathlib import Path

from .cgroups import get_cpu_quota


def get_core_count() -> int:
    """Return the thread count: the minimum of the CPU affinity, the cgroup quota and `OMP_NUM_THREADS`."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    omp_threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(filter(None, [cpu_count, get_cpu_quota(), int(omp_threads) if omp_threads.isdecimal() else None]))


def get_cpu_info(field: str = "model name") -> str:
    """Return `field` from /proc/cpuinfo, or `platform.processor()` if it is absent."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith(field)), "") or platform.processor()
