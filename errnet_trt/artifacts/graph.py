"""An ONNX graph file, whose metadata is read without parsing its weights."""

import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import msgspec

from ..contract import check_format
from ..errors import Refusal
from ..system.files import hash_file
from ..system.overwrite import OutputPath, require_signature
from .base import Artifact
from .metadata import PREFIX, GraphMetadata
from .provenance import Source

FORMAT = 2
FORMAT_KEY = PREFIX + "format"
CHECKSUM_KEY = PREFIX + "checksum"
"""The last entry: the SHA-256 of every byte before it."""
_METADATA_PROPS = 14  # The field's number in ONNX's ModelProto.


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError


def _read_metadata_entries(file: BinaryIO, size: int) -> Iterator[tuple[str, str, int]]:
    """Yield each metadata entry's key, value and offset. Parsing the other fields would take about 0.1 s."""
    while (offset := file.tell()) < size:
        field_number, wire_type = divmod(_read_varint(file), 8)
        value = _read_varint(file)
        end = file.tell() + (value if wire_type == 2 else 0)
        if not field_number or wire_type not in (0, 2) or end > size:
            raise ValueError
        if field_number == _METADATA_PROPS:
            strings = {}
            while file.tell() < end:
                entry_field = _read_varint(file) // 8
                strings[entry_field] = file.read(min(_read_varint(file), size)).decode()
            yield strings.get(1, ""), strings.get(2, ""), offset
        file.seek(end)


class GraphFile(Artifact):
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise Refusal(f"There is no graph at {path}. Create one with: errnet-trt export")
        try:
            with path.open("rb") as file:
                entries = list(_read_metadata_entries(file, os.fstat(file.fileno()).st_size))
            values = {key: value for key, value, _ in entries}
            if FORMAT_KEY in values:
                check_format(path, values[FORMAT_KEY], FORMAT)
            self.metadata = GraphMetadata.decode(values)
            self.checksum: str | None = json.loads(values.get(CHECKSUM_KEY, "null"))
        except (ValueError, msgspec.ValidationError):
            raise Refusal(
                f"{path} is truncated or is not an ONNX graph. Copy it again, or run: errnet-trt export"
            ) from None
        if FORMAT_KEY not in values or not self.metadata.info:
            raise Refusal(f"{path} has no errnet-trt metadata to identify its weights. Run: errnet-trt export")
        self._checksum_offset = next((offset for key, _, offset in entries if key == CHECKSUM_KEY), 0)
        super().__init__(path, self.metadata.info, tuple(filter(None, (self.metadata.source, self.metadata.typed))))

    @cached_property
    def digest(self) -> str:
        return self.checksum or hash_file(self.path)

    @property
    def recipe(self) -> str | None:
        return self.metadata.recipe

    @property
    def remedy(self) -> str:
        return f"Run again: errnet-trt {f'build --{self.info.precision}' if self.sources else 'export'}"

    def verify_checksum(self) -> None:
        """Format version 1 has no checksum, so it always passes."""
        if self.checksum and hash_file(self.path, self._checksum_offset) != self.checksum:
            raise Refusal(
                f"{self.path} is damaged: it does not match its checksum. Copy it again. {self.remedy}\n"
                f"If you edited it intentionally, delete {CHECKSUM_KEY} from its metadata."
            )

    def to_source(self, artifact_path: Path) -> Source:
        return Source.from_graph(self.path, self.checksum, artifact_path)


def create_graph_output(path: Path, option: str | None = None, overwrite: bool | None = None) -> OutputPath:
    """Our graphs are recognized by ONNX's `producer_name` field, which a truncated file still has."""
    return OutputPath(path, option, overwrite, require_signature(b"\x12\x0aerrnet-trt", 16))


def matches_source(path: Path, source: Source) -> bool:
    try:
        return GraphFile(path).checksum == source.checksum if source.checksum else hash_file(path) == source.sha256
    except Refusal:
        return False
