"""The stamp inside each result file, which decides whether the file is up to date and whether it may be replaced."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

from ..contract import VIDEO_SUFFIXES
from ..images import jpeg, png
from ..images.decoding import EncodedImage
from ..inference.options import PredictOptions
from ..system.cache import hash_source_code
from ..system.files import hash_file, hash_values
from ..system.overwrite import FOREIGN_FILE

FORMAT = 2
"""Version 2 adds `source` and `origin`."""
type Stamp = dict[str, Any]
_EXIF_TIME = re.compile(r"(?!0000)(\d{4})\D(\d\d)\D(\d\d)\D(\d\d:\d\d:\d\d)", re.ASCII)


def is_video(path: str | Path) -> bool:
    return PurePath(path).suffix.lower() in VIDEO_SUFFIXES


def read_stamp(path: Path) -> Stamp | None:
    """Return None for any file that `predict` did not write."""
    if path.suffix == ".mp4":
        from ..video import encoding

        return encoding.read_metadata(path)
    if path.suffix == ".jpg":
        return jpeg.read_metadata(path)
    return png.read_metadata(path) if path.suffix == ".png" else None


@dataclass(frozen=True)
class SourceFile:
    path: str
    sha256: str
    capture_time: str = ""
    """The EXIF capture time, which distinguishes an edited photo from another memory card's photo at that path."""

    @classmethod
    def from_encoded(cls, encoded: EncodedImage) -> Self:
        return cls(encoded.name, encoded.compute_sha256(), encoded.read_capture_time())

    @classmethod
    def read(cls, path: str) -> Self:
        return cls(path, hash_file(Path(path))) if is_video(path) else cls.from_encoded(EncodedImage.from_path(path))

    @property
    def identity(self) -> dict[str, str]:
        """The fields of a record that distinguish this file from another at its path: capture time, or else hash."""
        match = _EXIF_TIME.match(self.capture_time)
        return {"taken": match.expand(r"\1-\2-\3T\4")} if match else {"sha256": self.sha256}

    def compute_origin(self, result_path: Path) -> str:
        """Hash the capture time and the path relative to `result_path`, so that the two files can move together."""
        path, directory = os.path.realpath(self.path), os.path.realpath(result_path.parent)
        if Path(path).anchor == Path(directory).anchor:
            path = os.path.relpath(path, directory)
        return hash_values(path, self.capture_time)


@dataclass(frozen=True)
class Recipe:
    """Everything but the source file that determines a result."""

    model: str
    """The SHA-256 of the model file."""
    code: str
    options: dict[str, Any]

    @classmethod
    def create(cls, model_path: Path, options: PredictOptions) -> Self:
        code = hash_source_code("images", "video", "inference", "results", "backends")
        return cls(hash_file(model_path), code, options.get_result_settings())

    def _compute_made_by(self, source: SourceFile, kind: str) -> str:
        return hash_values(self.model, self.code, self.options, source.sha256, kind)

    def create_stamp(self, source: SourceFile, kind: str, path: Path) -> Stamp:
        made_by = self._compute_made_by(source, kind)
        return {"format": FORMAT, "made_by": made_by, "source": source.sha256, "origin": source.compute_origin(path)}

    def is_up_to_date(self, source: SourceFile, kind: str, path: Path) -> bool:
        stamp = read_stamp(path) if path.is_file() else None
        return bool(stamp and stamp["whole"] and stamp.get("made_by") == self._compute_made_by(source, kind))

    def find_conflict(self, source: SourceFile, kind: str, path: Path) -> str | None:
        """Return why `path` is not a result of `source`, or of the same photo before an edit. Return None if it is."""
        if not (stamp := read_stamp(path)):
            return FOREIGN_FILE
        if "source" not in stamp:  # Version 1 has only `made_by`, and only release 0.1.0 wrote it.
            recipe = self.model, self.options["threshold"], self.options["authors_protocol"], "0.1.0"
            is_replaceable = not stamp["whole"] or stamp.get("made_by") == hash_values(recipe, source.sha256, kind)
            return None if is_replaceable else "does not record its source file"
        # A path alone identifies no file, since cameras reuse names. A damaged clip's new copy is the exception.
        can_match_origin = not stamp["whole"] if is_video(path) else "taken" in source.identity
        if stamp["source"] == source.sha256 or (
            can_match_origin and stamp.get("origin") == source.compute_origin(path)
        ):
            return None
        return f"is the result of another file than {source.path}"
