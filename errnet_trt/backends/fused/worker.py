"""Runs Triton in a subprocess, so that the parent imports neither Triton nor PyTorch and survives compiler crashes.

    python -m errnet_trt.backends.fused.worker compile DIRECTORY  reads a JSON list of kernels from stdin
    python -m errnet_trt.backends.fused.worker toolkit CAPABILITY

Each response is one line of JSON on stdout.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource
from triton.language import constexpr

from ...errors import summarize_error
from . import kernels
from .binaries import CompiledKernel
from .engine import Binary
from .launches import Kernel

_TENSOR_MEMORY_COLUMNS = 512


def _wrap_constexpr(value: Any) -> Any:
    """Wrap `value` recursively: Triton 3.6 passes a tuple element to a function only if it is a `constexpr` too."""
    return constexpr(tuple(map(_wrap_constexpr, value)) if isinstance(value, list | tuple) else value)


def run_cuobjdump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _compile_kernel(kernel: Kernel) -> CompiledKernel:
    function = getattr(kernels, kernel.function)
    signature = {
        "p": tuple(kernel.pointers),
        "image_count": "i32",
        **dict.fromkeys(function.arg_names[2:], "constexpr"),
    }
    constants = {name: _wrap_constexpr(value).value for name, value in kernel.constants.items()}
    alignment = {(0, index): [["tt.divisibility", 16]] for index in range(len(kernel.pointers))}
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    result = triton.compile(
        ASTSource(function, signature, constants, alignment), GPUTarget("cuda", kernel.capability, 32), options
    )
    meta, cubin, ptx = result.metadata, result.asm["cubin"], result.asm["ptx"]
    if meta.global_scratch_size or meta.profile_scratch_size or (meta.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise ValueError(
            f"expected no scratch memory and at most {_TENSOR_MEMORY_COLUMNS} tensor memory columns, got "
            f"{meta.global_scratch_size} + {meta.profile_scratch_size} bytes and {meta.tmem_size} columns"
        )
    parameter_count = len(re.findall(r"\.param\b", ptx.partition(".entry")[2].partition(")")[0]))
    usage = dict(re.findall(r"(REG|STACK):(\d+)", run_cuobjdump(cubin, "--dump-resource-usage")))
    binary = Binary(cubin, meta.name, 32 * meta.num_warps, meta.shared, parameter_count)
    return CompiledKernel(binary, ptx, int(usage["REG"]), int(usage["STACK"]))


def _send_response(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _compile_requested_kernels(directory: Path) -> None:
    for fields in json.load(sys.stdin):
        kernel = Kernel(**fields)
        _send_response(started=kernel.key)
        try:
            compiled = _compile_kernel(kernel)
        except Exception as error:  # Triton raises many exception types, and the innermost names the cause.
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            _send_response(finished=kernel.key, error=getattr(cause, "error_message", None) or summarize_error(cause))
        else:
            compiled.write_file(directory / kernel.key)
            _send_response(finished=kernel.key)


if __name__ == "__main__":
    if sys.argv[1] == "toolkit":
        _send_response(version=get_ptxas(int(sys.argv[2])).version)
    else:
        _compile_requested_kernels(Path(sys.argv[2]))
