"""The share of a process's CPU time during which the GIL is held. It needs Linux and a C compiler.

`ITIMER_PROF` raises SIGPROF on the running thread at fixed intervals of CPU time. The handler is native, so that it
runs at once and takes no lock, and it counts the samples in which `PyGILState_Check` is true. That includes native
code that does not release the GIL, and excludes waiting for it. Other processes' load is not sampled.
"""

import ctypes
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_SOURCE = """
#include <signal.h>
int PyGILState_Check(void);
_Atomic long counts[2];
static void count_sample(int number) { counts[PyGILState_Check() != 0]++; }
void install_handler(void) {
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = count_sample, .sa_flags = SA_RESTART}, 0);
}
"""
_INTERVAL_SECONDS = 0.001
"""The kernel rounds it up to one tick."""


@dataclass(frozen=True)
class GilUsage:
    cpu_ms: float
    held_ms: float
    standard_error_ms: float


def measure_gil_usage(process_items: Callable[[], object], item_count: int, min_samples: int) -> GilUsage:
    """Call `process_items` until there are `min_samples`, and return the times per item."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sampler.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=_SOURCE, text=True, check=True)
        library = ctypes.CDLL(str(path))
    counts, call_count, start_time = (ctypes.c_long * 2).in_dll(library, "counts"), 0, time.process_time()
    library.install_handler()
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL_SECONDS, _INTERVAL_SECONDS)
    try:
        while sum(counts) < min_samples:
            process_items()
            call_count += 1
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    cpu_ms, share = 1e3 * (time.process_time() - start_time) / (call_count * item_count), counts[1] / sum(counts)
    return GilUsage(cpu_ms, share * cpu_ms, (share * (1 - share) / sum(counts)) ** 0.5 * cpu_ms)
