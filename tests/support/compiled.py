"""Runs single launches on the CPU: their source in Triton's interpreter, and their compiled PTX in the emulator."""

import numpy as np

from errnet_trt.backends.fused.engine import compute_grid_size
from tests.support import emulator, interpreter


def create_launch_arrays(launch, image_count):
    """Return an array for each buffer of `launch`: constants copied, inputs random, outputs NaN or -1."""

    def create_array(buffer):
        if buffer.data is not None:
            return buffer.data.ravel().copy()
        if buffer not in launch.step.reads:
            return np.full(buffer.count_bytes(image_count), 0xFF, np.uint8).view(buffer.dtype)
        rng, count = np.random.default_rng(buffer.elements), buffer.elements * image_count
        return (
            (rng.standard_normal(count) * (1 if buffer.dtype.kind == "f" else 40)).clip(-128, 127).astype(buffer.dtype)
        )

    return [create_array(buffer) for buffer in launch.buffers]


def emulate_kernel(compiled, grid, arrays, image_count):
    """Run the PTX of `compiled`, and return the bytes of global memory read and written."""
    binary = compiled.binary
    arguments = [*arrays, image_count, *[0] * (binary.parameters - len(arrays) - 1)]
    return emulator.run_ptx(compiled.ptx, grid, binary.threads, binary.shared_memory, arguments)


def _assert_arrays_close(actual, expected, tolerance, label):
    """Compiled code uses FMAs and another summation order, so a few values round differently."""
    if actual.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=f"{label} differs")
    else:
        error = np.abs(actual.astype(int) - expected)
        assert error.max() <= 1 and np.count_nonzero(error) <= 1 + np.count_nonzero(expected != -1) // 500, (
            f"{label} differs"
        )


def assert_ptx_matches_interpreter(launch, compiled, image_count, max_blocks=None):
    block_count, splits = compute_grid_size(launch.grid, image_count)
    grid = min(block_count, max_blocks or block_count), splits
    actual, expected = create_launch_arrays(launch, image_count), create_launch_arrays(launch, image_count)
    emulate_kernel(compiled, grid, actual, image_count)
    interpreter.interpret_kernel(vars(launch.kernel), grid, expected, image_count)
    has_fp16_rounding = any(array.dtype == np.float16 for array in actual) or launch.step.chain
    for pair in zip(actual, expected):
        _assert_arrays_close(*pair, 2e-3 if has_fp16_rounding else 2e-5, f"{launch.step.name} with {launch.tiling}")
    assert any(
        not np.array_equal(a, b, equal_nan=True) for a, b in zip(actual, create_launch_arrays(launch, image_count))
    ), "The kernel modified no buffer."
