"""Which files `predict` reads, and the paths of their results."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePath

from ..contract import VIDEO_SUFFIXES
from ..errors import Refusal
from ..images.decoding import IMAGE_SUFFIXES
from ..system.directories import walk_files
from ..system.progress import log
from .provenance import is_video, read_stamp


@dataclass(frozen=True, slots=True)
class Job:
    source: str
    result_stem: str = ""
    """The path of its results, without their suffixes."""
    jpeg_overlay: bool = False
    journaled_sha256: str = ""
    """The hash of the file whose records the journal holds for `--resume`, if any."""
    next_frame: int | None = None
    """The first frame that the journal lacks, or None if its records are complete."""

    def __str__(self) -> str:
        return self.source

    @property
    def is_video(self) -> bool:
        return is_video(self.source)

    def get_result_path(self, kind: str) -> Path:
        suffix = ".mp4" if self.is_video else ".jpg" if kind == "overlay" and self.jpeg_overlay else ".png"
        return Path(self.result_stem + ("" if kind == "mask" else f".{kind}") + suffix)


def find_sources(
    inputs: Sequence[Path], excluded_paths: Collection[Path] = ()
) -> tuple[dict[str, str], dict[str, str]]:
    """Return each source's path relative to its input directory, and the cause for each ignored file.

    Earlier results and `excluded_paths` are in neither. A directory that cannot be listed is a source, and fails later.
    """
    sources: dict[str, tuple[str, str]] = {}
    ignored, ignored_counts, excluded = {}, Counter[str](), set(map(os.path.realpath, excluded_paths))

    def add_source(path: Path, relative_path: PurePath | str) -> None:
        sources.setdefault(os.path.abspath(path), (str(path), str(relative_path)))  # noqa: PTH100

    for input_path in inputs:
        if not os.path.isdir(input_path):  # noqa: PTH112
            add_source(input_path, input_path.name or "unnamed")
            continue
        errors: list[OSError] = []
        for path in walk_files(input_path, on_error=errors.append):
            if (suffix := path.suffix.lower()) not in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
                if os.path.realpath(path) not in excluded:
                    ignored[str(path)] = (
                        f"Passed over: {suffix or 'no suffix'} is not a supported photo or video type. "
                        "If it is a photo, export it as JPEG or TIFF."
                    )
                    ignored_counts[suffix or "no suffix"] += 1
            elif os.path.isfile(path) and read_stamp(path):  # noqa: PTH113
                ignored_counts["earlier results"] += 1
            else:
                add_source(path, path.relative_to(input_path))
        for index, error in enumerate(errors):
            add_source(Path(error.filename), f"unlisted-{index}")
    if ignored_counts:
        log.warning("Passed over: %s.", ", ".join(f"{total} × {kind}" for kind, total in ignored_counts.most_common()))
    if not sources:
        raise Refusal(f"There are no photos or videos in {', '.join(map(str, inputs))}.")
    relative_paths = dict(sources.values())
    return relative_paths, {path: cause for path, cause in ignored.items() if path not in relative_paths}


def _normalize_path(path: str | Path) -> str:
    """Return a key that is equal for paths that any common file system treats as one file."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def _generate_alternative_names(source: str, relative_path: PurePath) -> Iterator[PurePath]:
    yield relative_path
    yield PurePath(os.path.realpath(source)).parent.name / relative_path
    yield from (relative_path.with_name(f"{relative_path.name}-{number}") for number in count(2))


def plan_jobs(
    sources: dict[str, str], output_directory: Path | None, kinds: Sequence[str], jpeg_overlay: bool = False
) -> list[Job]:
    """Name the results so that none collides with another or with an input. Colliding stems keep their suffixes."""
    if not output_directory:
        return [Job(source) for source in sources]

    def create_job(source: str, name: PurePath) -> tuple[Job, list[str]]:
        job = Job(source, str(output_directory / name), jpeg_overlay)
        return job, [_normalize_path(job.get_result_path(kind)) for kind in kinds]

    defaults = [
        create_job(source, PurePath(relative_path).with_suffix("")) for source, relative_path in sources.items()
    ]
    default_counts = Counter(key for _, keys in defaults for key in keys)
    used_keys, jobs = set(map(_normalize_path, sources)), []
    for job, keys in defaults:
        if any(default_counts[key] > 1 or key in used_keys for key in keys):
            for name in _generate_alternative_names(job.source, PurePath(sources[job.source])):
                job, keys = create_job(job.source, name)
                if not any(key in default_counts or key in used_keys for key in keys):
                    break
            log.warning("%s is written as %s, as its default name is in use.", job, job.get_result_path(kinds[0]))
        used_keys.update(keys)
        jobs.append(job)
    return jobs
