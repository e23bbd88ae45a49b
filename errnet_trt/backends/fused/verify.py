"""Checks a tuned kernel against unfused kernels with a conservative tiling, on random activations."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from ...system.cuda import Gpu, call_driver, synchronize_device
from .candidates import get_reference_tiling
from .engine import Binary, Call
from .fusions import FusionCandidate
from .launcher import Launcher
from .launches import Launch, create_launches
from .program import Buffer, sort_topologically

_MAX_IMAGE_COUNT = 2
"""The batch size is a run-time argument, and two images already produce tiles that span an image boundary."""
_NOISE_PERIOD = 65537
"""A prime, so that the noise repeats along no stride."""
_RELATIVE_TOLERANCE, _INT8_TOLERANCE = 0.01, 2
"""A fraction of a buffer's largest magnitude, and INT8 levels. Another summation order changes a rare rounding."""


def create_reference_launches(fusion: FusionCandidate, gpu: Gpu) -> list[Launch]:
    """Return one launch for each step that `fusion` replaces, in dependency order."""
    return [
        launch
        for step in sort_topologically(fusion.replaces)
        for launch in create_launches(step, get_reference_tiling(step), gpu)
    ]


@cache
def _generate_noise(dtype: np.dtype) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal(_NOISE_PERIOD)
    return (noise if dtype.kind == "f" else (40 * noise).clip(-127, 127).astype(np.int8)).astype(dtype)


def run_on_noise(
    group: Sequence[Launch], outputs: Sequence[Buffer], binaries: Mapping[str, Binary], batch: int, gpu: Gpu
) -> list[np.ndarray]:
    """Run `group` with its real weights and with noise in all other buffers, and return the contents of `outputs`."""
    image_count = min(batch, _MAX_IMAGE_COUNT)
    launcher = Launcher(gpu, {launch.kernel.key: binaries[launch.kernel.key] for launch in group})
    try:
        addresses = {}
        for buffer in dict.fromkeys(buffer for launch in group for buffer in launch.buffers):
            if (values := buffer.data) is None:
                noise = np.roll(_generate_noise(buffer.dtype), buffer.elements)
                values = np.resize(noise, buffer.elements * image_count)
            values, addresses[buffer] = np.ascontiguousarray(values), launcher.allocate_memory(values.nbytes)
            call_driver("cuMemcpyHtoD", addresses[buffer], values.ctypes.data, values.nbytes)
        synchronize_device()  # A copy from pageable memory may return before the transfer completes.
        stream = launcher.create_stream()
        for launch in group:
            pointers = tuple(("absolute", addresses[buffer]) for buffer in launch.buffers)
            kernel_call = Call(launch.step.name, launch.kernel.key, pointers, launch.grid)
            launcher.launch_kernel(kernel_call, {"absolute": 0}, image_count, stream)
        call_driver("cuStreamSynchronize", stream)
        results = [np.empty(buffer.elements * image_count, buffer.dtype) for buffer in outputs]
        for buffer, values in zip(outputs, results):
            call_driver("cuMemcpyDtoH", values.ctypes.data, addresses[buffer], values.nbytes)
        return results
    finally:
        launcher.close()


def is_within_tolerance(actual: np.ndarray, expected: np.ndarray) -> bool:
    if np.array_equal(actual.view(np.uint8), expected.view(np.uint8)):
        return True
    is_integer, actual, expected = actual.dtype.kind != "f", actual.astype(np.float32), expected.astype(np.float32)
    max_magnitude = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    tolerance = _INT8_TOLERANCE if is_integer else _RELATIVE_TOLERANCE * max_magnitude
    return np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
