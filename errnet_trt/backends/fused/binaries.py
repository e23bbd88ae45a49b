"""Compiles kernels to cached cubins, in parallel and without a GPU. Triton runs in `worker` subprocesses."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Self

from ...errors import Refusal, Unavailable
from ...system.cache import get_cache_dir
from ...system.cpu import get_core_count
from ...system.files import hash_file, hash_values, write_atomically
from ...system.parallel import map_ordered
from ...system.progress import create_progress_bar
from ...system.subprocesses import get_python_path
from .engine import Binary
from .launches import Kernel


@dataclass(frozen=True)
class CompiledKernel:
    binary: Binary
    ptx: str
    registers: int
    spill_bytes: int
    """Per thread, as is `registers`."""

    def write_file(self, path: Path) -> None:
        metadata = vars(self) | {
            "binary": {name: value for name, value in vars(self.binary).items() if name != "cubin"}
        }
        with (
            write_atomically(path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.writestr("cubin", self.binary.cubin)
            archive.writestr("facts.json", json.dumps(metadata))

    @classmethod
    def read_file(cls, path: Path) -> Self | None:
        """Return `None` if `path` is missing or corrupt."""
        try:
            with zipfile.ZipFile(path) as archive:
                metadata = json.loads(archive.read("facts.json"))
                return cls(Binary(archive.read("cubin"), **metadata.pop("binary")), **metadata)
        except (OSError, KeyError, zipfile.BadZipFile, zlib.error):
            return None


@dataclass(frozen=True)
class CompileFailure:
    reason: str


@cache
def get_compiler_fingerprint() -> str:
    sources = (Path(__file__).with_name(name) for name in ("kernels.py", "worker.py"))
    return hash_values(version("triton"), *map(hash_file, sources))


def _run_worker(*arguments: str, kernels: Sequence[Kernel] = ()) -> Iterator[dict[str, str]]:
    """Yield the worker's JSON responses. If it crashes, the last is `{"crash": its last output line}`."""
    with tempfile.TemporaryDirectory() as temp_directory, tempfile.TemporaryFile("w+") as request:
        json.dump([vars(kernel) for kernel in kernels], request)
        request.seek(0)
        environment = {
            "TRITON_CACHE_DIR": temp_directory,
            "TRITON_INTERPRET": "0",
            "TRITON_DEFAULT_FP_FUSION": "1",  # The epilogue needs FMAs, which Triton 3.10 disables by default.
            "TRITON_DISABLE_LINE_INFO": "1",
        }
        last_line = ""
        with subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", *arguments],
            stdin=request,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | environment | {"PYTHONPATH": get_python_path()},
            cwd=temp_directory,
            text=True,
        ) as worker:
            for line in worker.stdout or ():
                if line.startswith('{"'):
                    yield json.loads(line)
                else:
                    last_line = line.strip() or last_line
    if worker.returncode:
        yield {"crash": last_line or f"exit status {worker.returncode}"}


def _create_worker_error(reason: str) -> Unavailable:
    return Unavailable(f"Triton {version('triton')} cannot run: {reason}. Reinstall it, or use --backend tensorrt.")


@cache
def get_toolkit_major(capability: int) -> int:
    """Return the major version of the CUDA assembler that Triton uses for compute `capability`."""
    response = list(_run_worker("toolkit", str(capability)))[-1]
    if "crash" in response:
        raise _create_worker_error(response["crash"])
    return int(response["version"].partition(".")[0])


def try_compile_kernels(kernels: Iterable[Kernel]) -> dict[str, CompiledKernel | CompileFailure]:
    """Return each result by kernel key. A compile error or a crash in one of `kernels` does not stop the others."""
    directory, kernel_by_key = (
        (get_cache_dir() / "kernels" / get_compiler_fingerprint()).absolute(),
        {kernel.key: kernel for kernel in kernels},
    )
    results: dict[str, CompiledKernel | CompileFailure] = {
        key: cached for key in kernel_by_key if (cached := CompiledKernel.read_file(directory / key))
    }
    missing_keys = [key for key in kernel_by_key if key not in results]
    if not missing_keys:
        return results
    with create_progress_bar("Compiling", len(missing_keys), "kernel") as progress:

        def compile_shard(keys: list[str]) -> None:
            while pending := [kernel_by_key[key] for key in keys if key not in results]:
                current_key = None
                for response in _run_worker("compile", str(directory), kernels=pending):
                    if "started" in response:
                        current_key = response["started"]
                        continue
                    if current_key is None:
                        raise _create_worker_error(response["crash"])
                    reason = response.get("error") or response.get("crash") or "its cache file cannot be read"
                    results[current_key], current_key = (
                        CompiledKernel.read_file(directory / current_key) or CompileFailure(reason),
                        None,
                    )
                    progress.update()

        worker_count = min(get_core_count(), len(missing_keys))
        list(map_ordered(compile_shard, (missing_keys[index::worker_count] for index in range(worker_count))))
    return results


def compile_kernels(kernels: Iterable[Kernel]) -> dict[str, Binary]:
    """Return each binary by kernel key. Raise `Refusal` if any of `kernels` fails to compile."""
    binaries = {}
    for key, result in sorted(try_compile_kernels(kernels).items()):
        if isinstance(result, CompileFailure):
            raise Refusal(f"Triton {version('triton')} failed to compile kernel {key}: {result.reason}")
        binaries[key] = result.binary
    return binaries
