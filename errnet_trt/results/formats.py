"""The formats of an object list. Each has a reader too, which distinguishes our lists from a user's files."""

import csv
import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TextIO

from ..system import spreadsheets
from .journal import Record

_OPTIONAL_FIELDS = {"taken": str, "frame": int, "seconds": float, "sha256": str}
_IMAGE_FIELDS = ("source", *_OPTIONAL_FIELDS, "width", "height", "score")
_OBJECT_FIELDS = ("box", "area", "score")
_PROBLEM_STATUSES = ("partial", "failed", "pending", "ignored")
_CAPTURE_TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)?")
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
"""A byte of a file name that is not UTF-8, as `backslashreplace` writes it."""


@dataclass(frozen=True)
class ListEntry:
    """One input file."""

    source: str
    status: str
    """`done`, or one of `_PROBLEM_STATUSES`."""
    cause: str
    records: Iterable[Record]


def select_fields(record: Record, keys: Collection[str]) -> Record:
    return {key: record[key] for key in keys if key in record}


def select_public_fields(record: Record) -> Record:
    """Return `record` as a JSON Lines list stores it."""
    objects = [select_fields(detection, _OBJECT_FIELDS) for detection in record["objects"]]
    return select_fields(record, _IMAGE_FIELDS) | {"objects": objects}


class ListFormat(ABC):
    details: tuple[str, ...] = ()
    """The optional record fields that it needs."""
    is_appendable = False
    """Whether `format_header`, followed by `format_record` for each record, is a valid list."""

    def format_header(self, names: Iterable[str]) -> str:
        return ""

    def format_record(self, record: Record) -> str:
        raise NotImplementedError

    @abstractmethod
    def write(self, file: TextIO, entries: Sequence[ListEntry]) -> None: ...

    @abstractmethod
    def read(self, file: TextIO) -> Iterator[Record]:
        """Raise `ValueError`, `TypeError` or `LookupError` for content that no release's `write` produces."""


class JsonLines(ListFormat):
    is_appendable = True

    def format_record(self, record: Record) -> str:
        return json.dumps(select_public_fields(record)) + "\n"

    def write(self, file: TextIO, entries: Sequence[ListEntry]) -> None:
        file.writelines(self.format_record(record) for entry in entries for record in entry.records)

    def read(self, file: TextIO) -> Iterator[Record]:
        for record in map(json.loads, filter(str.strip, file)):
            if select_public_fields(record) != record or not {"source", "width", "height"} <= set(record):
                raise ValueError("unexpected keys")
            yield record


class Csv(ListFormat):
    """A row for each object, best first. An image with no object, and a file with no record, get one row each."""

    is_appendable = True
    _BOX_COLUMNS = ("left", "top", "right", "bottom")
    _COLUMNS_1 = ("source", "photo_score", "score", *_BOX_COLUMNS, "area", "width", "height", *_OPTIONAL_FIELDS)
    _COLUMNS = (*_COLUMNS_1, "status", "cause")
    """The header is the format's version. Version 2 adds the last two columns."""

    def format_header(self, names: Iterable[str]) -> str:
        return spreadsheets.format_header(self._COLUMNS, names)

    def format_record(self, record: Record, status: str = "done", cause: str = "") -> str:
        image = record | {"source": spreadsheets.escape_path(record["source"]), "photo_score": record.get("score", "")}
        image |= {"score": "", "status": status, "cause": cause and spreadsheets.escape_path(cause)}
        detections = sorted(record.get("objects", ()), key=lambda detection: -detection["score"])
        rows = [image | detection | dict(zip(self._BOX_COLUMNS, detection["box"])) for detection in detections]
        return spreadsheets.format_rows([row.get(column, "") for column in self._COLUMNS] for row in rows or [image])

    def write(self, file: TextIO, entries: Sequence[ListEntry]) -> None:
        scored_rows: list[tuple[float, str]] = []
        for entry in entries:
            rows = [
                (record["score"], self.format_record(record, entry.status, entry.cause)) for record in entry.records
            ]
            scored_rows += rows or [(-1, self.format_record({"source": entry.source}, entry.status, entry.cause))]
        file.write(self.format_header(entry.source + entry.cause for entry in entries))
        file.writelines(text for _, text in sorted(scored_rows, key=lambda row: -row[0]))

    def _read_rows(self, file: TextIO) -> Iterator[dict[str, str]]:
        """Yield the rows that belong to a record."""
        try:
            table = csv.reader(file)
            if (columns := tuple(next(table, ()))) not in (self._COLUMNS_1, self._COLUMNS):
                raise ValueError("unexpected columns")
            for row in (dict(zip(columns, values, strict=True)) for values in table if values):
                status, cause = row.get("status", "done"), row.get("cause")
                if status not in _PROBLEM_STATUSES and (status != "done" or cause):
                    raise ValueError("unexpected status")
                if not _CAPTURE_TIME.fullmatch(row["taken"]):  # A spreadsheet reformats it on saving.
                    raise ValueError("unexpected capture time")
                if row["width"] or status == "done":
                    yield row
        except csv.Error as error:
            raise ValueError(error) from None

    def read(self, file: TextIO) -> Iterator[Record]:
        for _, grouped_rows in groupby(self._read_rows(file), lambda row: (row["source"], row["frame"])):
            first_row, *_ = rows = list(grouped_rows)
            yield {
                "source": _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), first_row["source"]),
                **{key: parse(first_row[key]) for key, parse in _OPTIONAL_FIELDS.items() if first_row[key]},
                **{key: int(first_row[key]) for key in ("width", "height")},
                "score": float(first_row["photo_score"]),
                "objects": [
                    {
                        "box": [int(row[side]) for side in self._BOX_COLUMNS],
                        "area": int(row["area"]),
                        "score": float(row["score"]),
                    }
                    for row in rows
                    if row["area"]
                ],
            }


class Coco(ListFormat):
    """A COCO data set with one category. Its `annotations` alone are COCO results."""

    details = ("segmentation",)

    @staticmethod
    def _build_document(records: Iterable[Record]) -> Record:
        images: list[Record] = []
        annotations: list[Record] = []
        for image_id, record in enumerate(records, 1):
            images.append({"id": image_id, "file_name": record["source"], **select_fields(record, _IMAGE_FIELDS[1:])})
            for detection in record["objects"]:
                left, top, right, bottom = detection["box"]
                size = [record["height"], record["width"]]
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": 1,
                        "iscrowd": 0,
                        "bbox": [left, top, right - left, bottom - top],
                        **select_fields(detection, ("area", "score")),
                        "segmentation": {"size": size, "counts": detection["segmentation"]},
                    }
                )
        return {
            "info": {"description": "Objects found by errnet-trt", "version": "1"},
            "licenses": [],
            "categories": [{"id": 1, "name": "object", "supercategory": "object"}],
            "images": images,
            "annotations": annotations,
        }

    def write(self, file: TextIO, entries: Sequence[ListEntry]) -> None:
        print(json.dumps(self._build_document(record for entry in entries for record in entry.records)), file=file)

    def read(self, file: TextIO) -> Iterator[Record]:
        document, objects = json.load(file), defaultdict(list)
        for annotation in document["annotations"]:
            left, top, width, height = annotation["bbox"]
            box, counts = [left, top, left + width, top + height], annotation["segmentation"]["counts"]
            objects[annotation["image_id"]].append(annotation | {"box": box, "segmentation": counts})
        images = document["images"]
        records = [image | {"source": image["file_name"], "objects": objects[image["id"]]} for image in images]
        if self._build_document(records) != document:
            raise ValueError("edited document")
        return iter(records)


FORMATS_BY_SUFFIX = {".jsonl": JsonLines(), ".ndjson": JsonLines(), ".csv": Csv(), ".json": Coco()}
