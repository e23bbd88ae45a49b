"""The `.fused` file format: an uncompressed ZIP of a JSON manifest, the packed weights and each kernel's cubin."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import msgspec

from ...contract import check_format

FORMAT = 1
WEIGHTS, ARENA = "weights", "arena"


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    function: str
    threads: int
    shared_memory: int
    parameters: int
    """Parameter count: the pointers, the image count, then null pointers for Triton's unused scratch memory."""


@dataclass(frozen=True)
class Call:
    name: str
    kernel: str
    pointers: tuple[tuple[str, int], ...]
    """Pairs of a base (`WEIGHTS`, `ARENA`, or a graph input or output name) and an offset in bytes."""
    grid: tuple[int, ...]
    """Pixels per image, pixels per program, programs along the channel axis, and the split-K factor."""
    stream: int = 0
    waits: tuple[int, ...] = ()
    dependent: bool = False
    """Whether it may start before the previous kernel on its stream ends (programmatic dependent launch)."""


def is_safe_triton_release(version: str, capability: int) -> bool:
    """Return whether this Triton `version` compiles the kernels correctly for a compute `capability`.

    The assembler in 3.8 can reuse registers that an asynchronous `wgmma` still reads (triton-lang/triton#11781), and
    releases before 3.9 mispipeline chained products for sm_100 (#10821). Of the earlier ones, only 3.6 is tested.
    """
    release = tuple(map(int, version.split(".")[:2]))
    return release >= (3, 9) or (release == (3, 6) and capability < 100)


def compute_grid_size(grid: Sequence[int], image_count: int) -> tuple[int, int]:
    """Return the CUDA grid's x and y dimensions for `grid`, a `Call.grid`, and `image_count` images."""
    pixels, pixels_per_program, columns, splits = grid
    return -(-image_count * pixels // pixels_per_program) * columns, splits


@dataclass(frozen=True)
class Engine:
    kernels: Mapping[str, Binary]
    weights: bytes
    arena: int
    schedules: Mapping[int, tuple[Call, ...]]
    """Keyed by maximum batch size."""

    def get_schedule(self, batch: int) -> tuple[Call, ...]:
        return self.schedules[min(max_batch for max_batch in self.schedules if max_batch >= batch)]

    def to_bytes(self) -> bytes:
        manifest = {
            "format": FORMAT,
            "arena": self.arena,
            "kernels": {
                key: {k: v for k, v in vars(binary).items() if k != "cubin"} for key, binary in self.kernels.items()
            },
            "schedules": {batch: [asdict(call) for call in calls] for batch, calls in self.schedules.items()},
        }
        members = {"manifest.json": json.dumps(manifest).encode(), "weights.bin": self.weights}
        members |= {f"kernels/{key}.cubin": binary.cubin for key, binary in self.kernels.items()}
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, path: Path) -> Self:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            check_format(path, manifest["format"], FORMAT)
            for key, fields in manifest["kernels"].items():
                fields["cubin"] = archive.read(f"kernels/{key}.cubin")
            return msgspec.convert(manifest | {"weights": archive.read("weights.bin")}, cls, str_keys=True)
