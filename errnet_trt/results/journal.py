"""The journal: append-only JSON Lines that hold every outcome as soon as it is known. The lists are views of it.

A line with the key `journal` (the format version) starts a run, and holds the run's recipe. Each other line is an
`Outcome` of the run above it. A source's latest outcome supersedes its earlier ones. A run that writes an object list
ends with a `journal` line that holds only `list_sha256`, so that a later run can detect an edit to that list. Until
then, `journal` lines with `is_list_growing` or `accepted_sha256` describe what a killed run can leave in the list.
"""

import json
import os
import sys
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ..contract import check_format
from ..errors import Refusal
from ..images.preprocessing import Size
from ..system.files import hash_values, translate_write_errors
from ..system.overwrite import FOREIGN_FILE, OutputPath

FORMAT = 1
_SIGNATURE = b'{"journal": '
type Record = dict[str, Any]
"""A photo or a frame with its objects: one line of a JSON Lines list."""


@dataclass(frozen=True)
class Outcome:
    source: str
    status: Literal["running", "done", "partial", "failed", "skipped"]
    """`running` is one frame of a video. `partial` ends a damaged video whose good frames are kept. `skipped` is
    already done, and is stored only while the list grows."""
    sha256: str = ""
    cause: str = ""
    record: Record | None = None
    size: Size | None = None
    """Of a photo that was run. It is not stored."""


@dataclass(slots=True)
class JournalEntry:
    """The latest state of one source. Its records stay on disk, at `offsets`."""

    recipe_hash: str
    sha256: str
    status: str = "running"
    cause: str = ""
    last_frame: int = -1
    last_seconds: float = 0
    offsets: "array[int]" = field(default_factory=lambda: array("q"))


@dataclass
class ListGrowth:
    """The records that an unfinished run has appended to its list, in order."""

    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    required_count: int = 0
    """The number of records before the last outcome's, which a kill may have truncated."""
    sources_by_path: dict[str, str] = field(default_factory=dict)

    def add_outcome(self, source: str, entry: JournalEntry, has_record: bool) -> None:
        path = os.path.abspath(source)  # noqa: PTH100
        if entry.offsets and (has_record or path not in self.sources_by_path):
            self.required_count = len(self.offsets)
            self.offsets += entry.offsets[-1:] if path in self.sources_by_path else entry.offsets
        self.sources_by_path[path] = source


def get_journal_path(list_path: Path) -> Path:
    path = Path(os.path.realpath(list_path)) if list_path.is_symlink() else list_path
    return path.with_name(f"{path.name}.journal")


def _lock_file(file: BinaryIO) -> None:
    """Acquire an exclusive lock, which the system releases when the process ends. Raise `OSError` if it is held."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Journal:
    """The locked journal of the list at `list_path`. Only the driver process opens it."""

    def __init__(self, list_path: Path, option: str) -> None:
        self.path = get_journal_path(list_path)
        self._entries: dict[str, JournalEntry] = {}
        self._run_line: dict[str, Any] = {}
        self._is_run_stored, self._recipe_hash = False, ""
        self.list_sha256 = ""
        """Of the object list that the last run wrote. Empty if that run ended without writing it."""
        self.accepted_hashes: set[str] = set()
        """The SHA-256 of each content that an unedited list can have, apart from `growth`. Empty if unknown."""
        self.growth: ListGrowth | None = None
        OutputPath(self.path, option, None, lambda _: None)  # The content is checked under the lock.
        with translate_write_errors(self.path, option):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            mode = (list_path.stat().st_mode & 0o666 | 0o600) if list_path.exists() else 0o666
            self._file = open(self.path, "a+b", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
            try:
                _lock_file(self._file)
                self._load(option)
            except BaseException as error:
                self._file.close()
                if isinstance(error, BlockingIOError | PermissionError):
                    raise Refusal(f"Another run is writing {list_path}. Wait, or choose another {option}.") from None
                raise

    def _load(self, option: str) -> None:
        self._file.seek(0)
        if not _SIGNATURE.startswith(next(filter(bytes.strip, self._file), b"")[: len(_SIGNATURE)]):
            raise Refusal(f"{self.path} exists, and {FOREIGN_FILE}. Move it, or choose another {option}.")
        offset = self._file.seek(0)
        for line_number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):  # An append that was interrupted.
                self._file.truncate(offset)
                break
            try:
                if line.strip():
                    self._index_line(json.loads(line), offset)
            except (ValueError, TypeError, KeyError, AttributeError):
                # Deleting only that line could leave a clip with a missing frame, or outcomes under another recipe.
                raise Refusal(
                    f"{self.path} is damaged at line {line_number}. Delete that line and all later ones. That "
                    "discards the results that they record: --resume runs those files again, but cannot repeat live "
                    "frames. If the list is then reported as edited, add --overwrite."
                ) from None
            offset += len(line)

    def _index_line(self, line: dict[str, Any], offset: int) -> None:
        if "journal" in line:
            if type(line["journal"]) is not int or line["journal"] < 1:
                raise ValueError("the version is not a positive integer")
            check_format(self.path, line["journal"], FORMAT)
            if "accepted_sha256" in line:
                self.accepted_hashes.add(line["accepted_sha256"])
                return
            self._recipe_hash, self.list_sha256 = hash_values(line), line.get("list_sha256", "")
            if "list_sha256" in line:
                self.accepted_hashes = {self.list_sha256, line.get("initial_sha256", "")} - {""}
                self.growth = ListGrowth() if line.get("is_list_growing") else None
            return
        record, key = line.get("record"), os.path.abspath(line["source"])  # noqa: PTH100
        entry, frame = self._entries.get(key), record.get("frame", -1) if record else sys.maxsize
        if line["status"] == "skipped":
            if self.growth and entry:
                self.growth.add_outcome(line["source"], entry, False)
            return
        state = self._recipe_hash, line["sha256"], "running"
        if not entry or (entry.recipe_hash, entry.sha256, entry.status) != state or frame <= entry.last_frame:
            entry = self._entries[key] = JournalEntry(*state)
        if record:
            entry.offsets.append(offset)
            entry.last_seconds = record.get("seconds", 0)
        entry.status, entry.cause, entry.last_frame = line["status"], line.get("cause", ""), frame
        if self.growth:
            self.growth.add_outcome(line["source"], entry, bool(record))

    def _append_line(self, line: dict[str, Any]) -> None:
        with translate_write_errors(self.path):
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps(line, default=int).encode() + b"\n")
            self._file.flush()
        self._index_line(line, offset)

    def start_run(self, recipe: dict[str, Any]) -> None:
        """Set the recipe of the outcomes that follow. It is stored with the first of them."""
        self._run_line = json.loads(json.dumps({"journal": FORMAT, **recipe}, default=int))

    def append(self, outcome: Outcome) -> None:
        if outcome.status == "skipped":
            if self.growth:
                self._append_line({"source": outcome.source, "status": outcome.status})
            return
        if not self._is_run_stored:
            self._append_line(self._run_line)
            self._is_run_stored = True
        line = {"source": outcome.source, "status": outcome.status, "sha256": outcome.sha256}
        self._append_line(line | {key: value for key in ("cause", "record") if (value := getattr(outcome, key))})

    def start_list(self, initial_sha256: str, is_growing: bool) -> None:
        """Store the list's state before the run's first outcome."""
        line = {"list_sha256": "", "initial_sha256": initial_sha256, "is_list_growing": is_growing}
        self._append_line({"journal": FORMAT, **line})

    def accept_sha256(self, sha256: str) -> None:
        """Add `sha256` to `accepted_hashes`, in case the run is killed before `set_list_sha256`."""
        if sha256 not in self.accepted_hashes:
            self._append_line({"journal": FORMAT, "accepted_sha256": sha256})

    def set_list_sha256(self, sha256: str) -> None:
        """Call it only after a run's last outcome, since the line ends the run above it."""
        if sha256 != self.list_sha256:
            self._append_line({"journal": FORMAT, "list_sha256": sha256})

    def get_entry(self, source: str) -> JournalEntry | None:
        return self._entries.get(os.path.abspath(source))  # noqa: PTH100

    def get_resumable_entry(self, source: str) -> JournalEntry | None:
        """Return the entry of `source` if this run's recipe made it, and it did not fail."""
        entry = self.get_entry(source)
        is_resumable = (
            entry and entry.status in ("running", "done") and entry.recipe_hash == hash_values(self._run_line)
        )
        return entry if is_resumable else None

    def read_records(self, source: str, entry: JournalEntry) -> Iterator[Record]:
        for offset in entry.offsets:
            self._file.seek(offset)
            yield {"source": source, **json.loads(self._file.readline())["record"]}

    def read_appended_records(self, growth: ListGrowth) -> Iterator[Record]:
        for offset in growth.offsets:
            self._file.seek(offset)
            line = json.loads(self._file.readline())
            yield {"source": growth.sources_by_path[os.path.abspath(line["source"])], **line["record"]}  # noqa: PTH100

    def close(self) -> None:
        """Release the lock. An empty journal is deleted."""
        with suppress(OSError), self._file:  # A failed append has been reported, and closing would retry it.
            if not self._file.seek(0, os.SEEK_END):
                self.path.unlink()
