"""The lists of a run: views of its journal, which replace only earlier lists of the same inputs."""

import codecs
import io
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from ..errors import Refusal
from ..images.preprocessing import preprocess_image
from ..system.files import hash_file, translate_write_errors
from ..system.overwrite import FOREIGN_FILE, OutputPath, OverwriteConflict, get_file_version
from ..system.parallel import map_ordered
from ..system.progress import log
from .formats import FORMATS_BY_SUFFIX, ListEntry, ListFormat, select_public_fields
from .gallery import Gallery
from .journal import Journal, ListGrowth, Outcome, Record
from .provenance import SourceFile, is_video

STANDARD_OUTPUT = "-"
_PENDING_CAUSE = "The run stopped before this input was finished."


def _is_other_file(entry: tuple[str, dict[str, str]]) -> bool:
    """Return whether a path now holds another file than the listed one. An unreadable file fails later, by name."""
    path, listed_identity = entry
    with suppress(Refusal, OSError):
        if Path(path).is_file():
            identity = SourceFile.read(path).identity
            # Release 0.2.0 stored no identity for a photo without a capture time.
            if identity != listed_identity and (listed_identity or "taken" in identity):
                return is_video(path) or bool(preprocess_image(path))
    return False


class ListFile:
    """One list. If it has no earlier records to keep, and its format allows, it grows until it is written in full."""

    def __init__(self, path: Path, option: str, list_format: ListFormat) -> None:
        self.path, self.option, self.format = path, option, list_format
        self.written_path = path
        """Differs from `path` if that file was changed during the run."""
        self.sha256 = ""
        """Of an object list as this run found it, and then as this run wrote it in full."""
        self.journal: Journal | None = None
        """Detects edits to an object list. A gallery has none, since it may belong to several journals."""

    @classmethod
    def for_objects(cls, path: Path) -> Self:
        if path.suffix.lower() not in FORMATS_BY_SUFFIX:
            raise Refusal(f"--objects must end in .jsonl, .csv or .json (COCO), or be - to print, got {path}.")
        return cls(path, "--objects", FORMATS_BY_SUFFIX[path.suffix.lower()])

    @classmethod
    def for_gallery(cls, path: Path) -> Self:
        if path.suffix.lower() not in (".html", ".htm"):
            raise Refusal(f"--gallery must end in .html, got {path}.")
        return cls(path, "--gallery", Gallery(path))

    def _read_records(self) -> Iterator[Record]:
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            yield from self.format.read(file)

    def _recover_growing_list(self, journal: Journal, growth: ListGrowth) -> bool:
        """Return whether the list is as a killed run left it. If so, complete that run's last append."""
        header, missing_bytes, keys = self.format.format_header(()), bytearray(), set()
        with self.path.open("rb") as file:
            file.seek(len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0)
            for index, record in enumerate(journal.read_appended_records(growth)):
                expected = (("" if index else header) + self.format.format_record(record)).encode(
                    errors="backslashreplace"
                )
                actual = file.read(len(expected))
                if not expected.startswith(actual) or (actual != expected and index < growth.required_count):
                    return False
                missing_bytes += expected[len(actual) :]
                keys.add((os.path.normpath(record["source"]), record.get("frame")))
            remainder = (header if keys else "") + file.read().decode(errors="surrogateescape")
        if missing_bytes:
            with translate_write_errors(self.path, self.option), self.path.open("ab") as list_file:
                list_file.write(missing_bytes)
        # A journal that lost its last lines lacks the list's last records. Those do not repeat an earlier one.
        later_records = self.format.read(io.StringIO(remainder, newline=""))
        return keys.isdisjoint((os.path.normpath(record["source"]), record.get("frame")) for record in later_records)

    def _is_edited(self) -> bool:
        if not (journal := self.journal) or hash_file(self.path) in journal.accepted_hashes:
            return False
        if journal.growth:
            return not self._recover_growing_list(journal, journal.growth)
        return bool(journal.accepted_hashes)

    def _find_earlier_conflict(self, sources: Collection[str]) -> str | None:
        real_paths, identities = set(map(os.path.realpath, sources)), dict[str, dict[str, str]]()
        try:
            is_edited = self._is_edited()
            for record in self._read_records():
                if os.path.realpath(source := record["source"]) not in real_paths:
                    return f"holds the objects of {source}, which is not an input"
                if "score" in record:  # Release 0.1.0 wrote neither a photo's score nor its identity.
                    identities[source] = {key: record[key] for key in ("taken", "sha256") if key in record}
        except (ValueError, TypeError, LookupError):
            return f"{FOREIGN_FILE}, or it has been edited"
        for source, is_other in zip(identities, map_ordered(_is_other_file, identities.items())):
            if is_other:
                return f"holds the objects of another file named {source}"
        return "has been edited" if is_edited else None

    def _is_unchanged(self) -> bool:
        return self._is_appending or get_file_version(self.path) == self._version

    def open(self, sources: Collection[str], overwrite: bool, is_repeatable: bool) -> None:
        """Check that the list may be replaced by a list of `sources`. `is_repeatable` is false for a live source."""

        def find_conflict(_: Path) -> str | None:
            if is_open:
                return None if self._is_unchanged() else "was changed during the run"
            return self._find_earlier_conflict(sources) if is_repeatable else "a live run cannot remake it"

        is_open, self._is_appending = False, False
        self._output = OutputPath(self.path, self.option, overwrite, find_conflict, sources)
        is_open, self._version = True, get_file_version(self.path)
        self._has_earlier_records = not overwrite and self.path.exists() and self.path.stat().st_size > 0
        self._is_growing = self.format.is_appendable and not self._has_earlier_records
        self._header: str | None = self.format.format_header(sources)
        self.sha256 = hash_file(self.path) if self.journal and self.path.exists() else ""

    def start_run(self) -> None:
        if self.journal:
            self.journal.start_list(self.sha256, self._is_growing)

    def append(self, record: Record) -> None:
        """Append `record` to a growing list. After an error or another program's edit, only the journal grows."""
        self._is_growing = self._is_growing and self._is_unchanged()
        if not self._is_growing:
            return
        self._is_appending, size = True, None  # If a signal interrupts this method, the change is still ours.
        try:
            with self.path.open("ab" if self._header is None else "wb") as file:
                size = file.tell()
                file.write(((self._header or "") + self.format.format_record(record)).encode(errors="backslashreplace"))
        except OSError as error:
            log.warning("Cannot append to %s: %s. It is written when the run ends.", self.path, error.strerror)
            self._is_growing = False
            if size is not None:
                os.truncate(self.path, size)
            if self.journal and self.path.exists():
                self.journal.accept_sha256(hash_file(self.path))
        self._header, self._version, self._is_appending = None, get_file_version(self.path), False

    def _write_to(self, output: OutputPath, entries: Sequence[ListEntry]) -> None:
        with output.replace() as temporary_path, translate_write_errors(output.path, self.option):
            with temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                self.format.write(file, entries)
            if self.journal:
                self.sha256 = hash_file(temporary_path)
                self.journal.accept_sha256(self.sha256)

    def write(
        self,
        get_entries: Callable[[Mapping[str, list[Record]]], Sequence[ListEntry]],
        unfinished_sources: Iterable[str],
    ) -> str | None:
        """Write the whole list. If the file was changed during the run, write beside it, and return that problem.

        `get_entries` receives the earlier list's records of `unfinished_sources`.
        """
        sources_by_path = {os.path.realpath(source): source for source in unfinished_sources}
        earlier_records = defaultdict(list)
        if sources_by_path and self._has_earlier_records and self._is_unchanged():
            for record in self._read_records():
                if source := sources_by_path.get(os.path.realpath(record["source"])):
                    earlier_records[source].append(record | {"source": source})
        try:
            self._write_to(self._output, get_entries(earlier_records))
        except OverwriteConflict:
            paths = (self.path.with_stem(f"{self.path.stem}-{number}") for number in count(2))
            self.written_path = path = next(path for path in paths if not os.path.lexists(path))
            self._write_to(OutputPath(path, self.option), get_entries(earlier_records))
            return f"{self.path} was changed during the run, so it is kept. The new list is {path}."
        return None


class ListWriter:
    """Sends each outcome to the journal, the growing lists and standard output, and writes the lists on exit.

    They are written after an error or a signal too. An input that is not finished keeps its earlier records.
    """

    def __init__(self, files: Sequence[ListFile], prints_records: bool) -> None:
        self._files, self._prints_records = files, prints_records
        self._sources: Sequence[str] = ()
        self._ignored: Mapping[str, str] = {}
        self._reported_sources: set[str] = set()
        self.problems: list[str] = []
        self.journal = Journal(files[0].path, files[0].option) if files else None

    def open(
        self, sources: Sequence[str], ignored: Mapping[str, str], overwrite: bool, is_repeatable: bool = True
    ) -> None:
        """Check each list before the work. `ignored` holds the cause for each ignored file."""
        self._sources, self._ignored = sources, ignored
        if not (journal := self.journal):
            return
        self._files[0].journal = None if isinstance(self._files[0].format, Gallery) else journal
        for file in self._files:
            file.open(sources, overwrite, is_repeatable)
        is_list_written = journal.list_sha256 or self._files[0].format.is_appendable
        if not (is_repeatable or overwrite or is_list_written) and journal.get_entry(sources[0]):
            raise Refusal(
                f"{journal.path} holds a run of {sources[0]} that ended before {self._files[0].path} was written. "
                "Add --resume to write it, or --overwrite to discard that run."
            )

    def add(self, outcome: Outcome) -> None:
        source = outcome.source
        records: Iterable[Record] = [{"source": source, **outcome.record}] if outcome.record else []
        if self.journal:
            if not self._reported_sources:
                self._files[0].start_run()
            self.journal.append(outcome)
            entry = self.journal.get_entry(source)
            if source not in self._reported_sources and entry and len(entry.offsets) > bool(outcome.record):
                records = self.journal.read_records(source, entry)  # They begin with those of an earlier run.
            self._reported_sources.add(source)
        for record in records:
            for file in self._files:
                file.append(record)
            if self._prints_records:
                print(json.dumps(select_public_fields(record)), flush=True)

    def _create_entry(self, source: str, earlier_records: Sequence[Record]) -> ListEntry:
        if not (self.journal and source in self._reported_sources and (entry := self.journal.get_entry(source))):
            return ListEntry(source, "pending", _PENDING_CAUSE, earlier_records)
        status, cause = ("pending", _PENDING_CAUSE) if entry.status == "running" else (entry.status, entry.cause)
        # A live source has no hash. Its earlier list is of another run, unless that list grew with this journal entry.
        is_other_run = entry.offsets and not entry.sha256 and not self._files[0].format.is_appendable
        # A gallery has one record for a clip, so its count does not show how far the earlier run went.
        has_later_frame = any(record.get("seconds", 0) > entry.last_seconds for record in earlier_records)
        if not is_other_run and (has_later_frame or len(entry.offsets) < len(earlier_records)):
            return ListEntry(source, status, cause, earlier_records)
        return ListEntry(source, status, cause, self.journal.read_records(source, entry))

    def _get_entries(self, earlier_records: Mapping[str, list[Record]]) -> list[ListEntry]:
        entries = [self._create_entry(source, earlier_records.get(source, ())) for source in self._sources]
        return entries + [ListEntry(source, "ignored", cause, ()) for source, cause in self._ignored.items()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.journal:
            return
        try:
            if self._reported_sources:
                unfinished_sources = [entry.source for entry in self._get_entries({}) if entry.status != "done"]
                for file in self._files:
                    if problem := file.write(self._get_entries, unfinished_sources):
                        log.error("%s", problem)
                        self.problems.append(problem)
                self.journal.set_list_sha256(self._files[0].sha256)
        finally:
            self.journal.close()
