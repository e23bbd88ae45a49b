"""Runs the fused backend's kernels on the CPU, through Triton's interpreter, as modules of the fake GPU."""

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from errnet_trt.backends.fused import binaries, candidates, tune
from errnet_trt.backends.fused.binaries import CompiledKernel
from errnet_trt.backends.fused.candidates import list_tilings
from errnet_trt.backends.fused.engine import Binary
from errnet_trt.backends.fused.launches import (
    Tiling,
    get_chain_input_width,
    get_chain_output_width,
    get_tile_size,
    next_power_of_2,
)

_POINTER_DTYPES = {"*fp32": np.float32, "*fp16": np.float16, "*i8": np.int8, "*u8": np.uint8, "*i32": np.int32}


def fake_compile_kernels(kernels):
    """Return binaries whose `cubin` is the kernel's JSON description instead of machine code."""
    fields_by_key = {
        k.key: (json.dumps(vars(k)).encode(), k.function, 32 * k.warps, 0, len(k.pointers) + 3) for k in kernels
    }
    return {key: CompiledKernel(Binary(*fields), "", 0, 0) for key, fields in fields_by_key.items()}


def convert_lists_to_tuples(value):
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list) else value


def interpret_kernel(kernel, grid, arrays, image_count):
    """Run `kernel`, a dict of `Kernel` fields, modifying `arrays` in place."""
    from triton.runtime import interpreter

    from errnet_trt.backends.fused import kernels

    patched, patch_language = {}, interpreter._patch_lang

    def patch_once(function):
        """The interpreter patches `triton.language` on every function call, which dominates its run time."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    constants = {name: convert_lists_to_tuples(value) for name, value in kernel["constants"].items()} | {"PDL": False}
    builder = interpreter.interpreter_builder
    with (
        np.errstate(all="ignore"),
        patch.object(interpreter, "_patch_lang", patch_once),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),  # Unused unless debugging.
    ):
        getattr(kernels, kernel["function"])[grid](tuple(map(torch.from_numpy, arrays)), image_count, **constants)


def run_fake_cubin(cubin, grid, arguments, device):
    kernel = json.loads(cubin)
    pointer_count = len(kernel["pointers"])
    assert arguments[pointer_count + 1 :] == (0, 0)
    arrays = [
        device.view_allocation_from(address).view(_POINTER_DTYPES[pointer_type])
        for address, pointer_type in zip(arguments, kernel["pointers"])
    ]
    interpret_kernel(kernel, grid, arrays, arguments[pointer_count])


def list_large_tilings(step, batch, gpu, count):
    """The interpreter's cost is per operation, so use far larger tiles than a GPU would."""
    (height, width, channels), window = step.shape, step.operands.get("WINDOW")
    tile_width, chunk, depth = min(get_tile_size(channels), 512), 0, 0
    if step.kernel in ("average", "attend"):
        return [list_tilings(step, batch, gpu, 1)[0]._replace(channels=tile_width)]
    if step.chain:
        tile_width, chunk = (
            get_chain_input_width(step),
            max(32, min(next_power_of_2(step.chain[0].filters.channels), 256)),
        )
    elif not window:
        tile_width = min(next_power_of_2(channels), 512)
        return [Tiling(min(next_power_of_2(batch * height * width), 2**19 // tile_width), tile_width)]
    if window:
        depth = max(32, min(next_power_of_2(window.size**2 * window.channels), 1024 if height * width <= 512 else 128))
    pixels = min(
        get_tile_size(batch * height * width), 2**20 // max(128, tile_width, chunk, depth, get_chain_output_width(step))
    )
    if step.kernel == "convolve_and_pool":
        return [Tiling(pixels, tile_width, get_tile_size(window.size * window.channels), rows=5)]
    if window and window.size == 3 and window.channels % 256 == 0 and not step.chain:
        return [Tiling(min(pixels, 4096), tile_width, 256, split=3)]
    return [Tiling(pixels, tile_width, depth, chunk=chunk)]


def skip_verification(monkeypatch):
    """The reference tiling is far too small for the interpreter to run a network with."""
    monkeypatch.setattr(tune, "_select_correct_tiling", lambda fusion, ranking, *_: next(iter(ranking), None))


def install_interpreter(monkeypatch):
    """Mock a launch's time as its step's output size, regardless of fusion, so the tuner selects every fusion."""
    pytest.importorskip("triton")
    monkeypatch.setattr("errnet_trt.backends.fused.runner._PREQUEUED_IMAGE_COUNT", 0)
    monkeypatch.setattr("errnet_trt.backends.fused.runner.PROFILE_RUN_COUNT", 1)
    monkeypatch.setattr(binaries, "try_compile_kernels", fake_compile_kernels)
    monkeypatch.setattr("errnet_trt.backends.fused.builder.get_toolkit_major", lambda capability: 12)
    monkeypatch.setattr(tune, "try_compile_kernels", fake_compile_kernels)
    monkeypatch.setattr(candidates, "list_tilings", list_large_tilings)
    skip_verification(monkeypatch)
    monkeypatch.setattr(tune, "_time_launches", lambda gpu, launcher, group, *_: float(np.prod(group[0].step.shape)))
