"""An engine file and its JSON sidecar record, which holds its provenance and runtime requirements."""

import hashlib
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from ..contract import check_format
from ..errors import Refusal
from ..system.files import encode_json, write_atomically
from ..system.overwrite import OutputPath, require_signature
from .accuracy import Difference, create_int8_budget
from .base import Artifact
from .graph import GraphFile
from .info import ModelInfo
from .provenance import Source, cache_source_path, get_cached_source_path, strip_weights_directory

FORMAT = 2


@dataclass(frozen=True)
class Trial:
    """One candidate that `--tune` evaluated."""

    candidate: str
    kept: bool
    outcome: str
    ms: float | None = None
    against_ms: float | None = None


@dataclass(frozen=True)
class BuildDetails:
    optimization_level: int | None = None
    """This and the next three fields are TensorRT builder settings. None selects the library's default."""
    aux_streams: int | None = None
    batch_one_profile: bool = True
    turing: bool = False
    """Whether a plan that was built without a GPU runs on Turing cards too."""
    kernels: dict[int, int] = field(default_factory=dict)
    """A fused engine's kernel launch count, by batch size."""
    tuning: tuple[Trial, ...] = ()
    checked: dict[str, Difference] = field(default_factory=dict)
    """Differences from its graph, by output, on the GPU that built it. Empty if it has not been run."""


@dataclass(frozen=True)
class BuiltEngine:
    """A backend's build result."""

    data: bytes
    library: str
    version: str
    gpu: str | None
    """None for a plan that was built without a GPU, which targets any GPU that its library supports."""
    capability: int | None
    details: BuildDetails = field(default_factory=BuildDetails)


@dataclass(frozen=True)
class EngineRecord:
    info: ModelInfo
    batch: int
    library: str
    version: str
    gpu: str | None
    capability: int | None
    sha256: str
    size: int
    sources: tuple[Source, ...]
    """The exported graph, then the FP16 or INT8 graph, if there is one."""
    options: tuple[str, ...]
    """The command-line arguments after the source graph, with the `--calib` path reduced to its name."""
    details: BuildDetails
    recipe: str | None = None

    @property
    def target(self) -> str:
        return self.gpu or f"any RTX GPU from {'Turing' if self.details.turing else 'Ampere'} on"


def get_record_path(engine_path: Path) -> Path:
    return engine_path.with_name(f"{engine_path.name}.json")


def _read_record(engine_path: Path) -> EngineRecord:
    path = get_record_path(engine_path)
    try:
        fields = json.loads(path.read_bytes())
        check_format(path, fields["format"], FORMAT)
        record = msgspec.convert(fields | {"info": fields["card"]}, EngineRecord, str_keys=True)
    except FileNotFoundError:
        raise Refusal(f"{engine_path} has no {path.name}. Copy that too, or run: errnet-trt build --fp16") from None
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        raise Refusal(f"{path} is damaged. Copy it again, or run: errnet-trt build --fp16") from None
    if record.info.precision == "int8" and not record.info.budget:  # Version 1 has the budget among its options.
        options = dict(zip(record.options, record.options[1:]))
        budget = create_int8_budget(*(float(options.get(f"--budget-{name}", 0)) for name in ("mean", "flipped")))
        return replace(record, info=replace(record.info, budget=budget))
    return record


class EngineFile(Artifact):
    def __init__(self, path: Path) -> None:
        self.record = _read_record(path)
        super().__init__(path, self.record.info, self.record.sources)

    @property
    def digest(self) -> str:
        return self.record.sha256

    @property
    def recipe(self) -> str | None:
        return self.record.recipe

    @property
    def remedy(self) -> str:
        source, options = self.sources[0], list(self.record.options)
        if "--calib" in options and (directory := get_cached_source_path(self.digest)):
            options[options.index("--calib") + 1] = str(directory)
        command = ["errnet-trt", "build", str(source.resolve_path(self.path) or source.path), *options]
        return f"Rebuild it: {shlex.join(command)}"

    def read(self) -> bytes:
        """Return the engine's bytes, after verifying their size and checksum."""
        data = self.path.read_bytes()
        if len(data) < self.record.size:
            raise Refusal(f"{self.path} is truncated: {len(data):,} of {self.record.size:,} bytes. {self.remedy}")
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise Refusal(f"{self.path} is damaged, or does not match its record's SHA-256. {self.remedy}")
        return data

    def verify_checksum(self) -> None:
        self.read()


def check_engine_replaceable(path: Path) -> None:
    """Our engines are recognized by their records, which may be truncated."""
    record = OutputPath(get_record_path(path), None, None, require_signature(b'"card"', 64))
    OutputPath(path, None, None, lambda _: None if record.path.exists() else f"has no {record.path.name}")


def write_engine(
    path: Path,
    built: BuiltEngine,
    batch: int,
    graphs: Sequence[GraphFile],
    options: Sequence[str],
    calib: Path | None,
    recipe: str | None = None,
) -> EngineFile:
    """Write an engine built from `graphs[-1]`, and its record. Neither is replaced until both are written."""
    sources = tuple(graph.to_source(path) for graph in graphs)
    platform = built.library, built.version, built.gpu, built.capability
    digest, info = hashlib.sha256(built.data).hexdigest(), strip_weights_directory(graphs[-1].info)
    size = len(built.data)
    record = EngineRecord(info, batch, *platform, digest, size, sources, tuple(options), built.details, recipe)
    fields = msgspec.to_builtins(record)
    check_engine_replaceable(path)
    with write_atomically(get_record_path(path)) as temporary_record, write_atomically(path) as temporary_engine:
        temporary_engine.write_bytes(built.data)
        temporary_record.write_bytes(encode_json({"format": FORMAT, "card": fields.pop("info"), **fields}))
    if calib:
        cache_source_path(digest, calib)
    return EngineFile(path)
