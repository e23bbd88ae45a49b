"""One self-contained page of thumbnails with their objects' outlines, best first."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO
from urllib.parse import quote, unquote_to_bytes

from ..templates import render_template
from .formats import ListEntry, ListFormat, select_fields
from .journal import Record

_GENERATOR = "errnet-trt gallery 1"
_INDEX = re.compile(r'<script type="application/json" id="photos">(.*)</script>')
_THUMBNAIL = re.compile(r'<script type="text/plain" id="thumbnail-\d+">(.*)</script>')
_CARD_FIELDS = ("taken", "seconds", "sha256", "width", "height", "score")


class Gallery(ListFormat):
    """The index precedes the thumbnails, so the page works while most of it is still loading."""

    details = ("outline", "thumbnail")

    def __init__(self, path: Path) -> None:
        self._directory = os.path.realpath(path.parent)

    def _get_link(self, source: str) -> str:
        """Return a URL relative to the page. A file on another drive gets only its name."""
        path = Path(source).parent.resolve() / Path(source).name
        is_same_drive = path.anchor == Path(self._directory).anchor
        return quote(
            os.fsencode(Path(os.path.relpath(path, self._directory) if is_same_drive else path.name).as_posix())
        )

    def write(self, file: TextIO, entries: Sequence[ListEntry]) -> None:
        cards: list[tuple[Record, int]] = []
        problems = []
        # Thumbnails are spooled on the page's file system, since a large survey's would fill memory or TMPDIR.
        with tempfile.TemporaryFile(dir=Path(file.name).parent) as spool:
            for entry in entries:
                if entry.status != "done":
                    name, cause = Path(entry.source).name, entry.cause.replace(entry.source, Path(entry.source).name)
                    problems.append(
                        {"name": name, "link": self._get_link(entry.source), "status": entry.status, "cause": cause}
                    )
                if best_record := max(entry.records, key=lambda record: record["score"], default=None):
                    objects = [select_fields(detection, ("score", "outline")) for detection in best_record["objects"]]
                    card = select_fields(best_record, _CARD_FIELDS) | {
                        "link": self._get_link(entry.source),
                        "objects": objects,
                    }
                    cards.append((card | ({} if entry.status == "done" else {"status": entry.status}), spool.tell()))
                    spool.write(best_record["thumbnail"].encode() + b"\n")
            cards.sort(key=lambda card: -card[0]["score"])
            file.write(
                render_template(
                    "gallery.html", generator=_GENERATOR, photos=[card for card, _ in cards], problems=problems
                )
            )
            for rank, (_, offset) in enumerate(cards):
                spool.seek(offset)
                thumbnail = spool.readline().decode().strip()
                file.write(f'<script type="text/plain" id="thumbnail-{rank}">{thumbnail}</script>\n')

    def read(self, file: TextIO) -> Iterator[Record]:
        if f'content="{_GENERATOR}"' not in file.read(400):
            raise ValueError("unexpected generator")
        if not (index := next(filter(None, map(_INDEX.match, file)), None)):
            raise ValueError("missing index")
        for card, thumbnail in zip(json.loads(index[1]), filter(None, map(_THUMBNAIL.match, file)), strict=True):
            source = os.path.relpath(Path(self._directory, os.fsdecode(unquote_to_bytes(card["link"]))))
            yield card | {"source": source, "thumbnail": thumbnail[1]}
