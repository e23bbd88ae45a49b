"""Runs `predict`'s jobs on one runner, writes their result files, and yields their outcomes."""

import os
import stat
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..backends.base import Runner
from ..errors import Refusal
from ..images import jpeg, png
from ..images.decoding import EncodedImage
from ..images.rendering import encode_thumbnail
from ..inference.latency import DynamicBatcher
from ..inference.options import PredictOptions
from ..inference.prediction import Prediction
from ..inference.stages import call_catching_errors, translate_errors
from ..inference.throughput import map_predictions
from ..system.cpu import get_core_count
from ..system.overwrite import OutputPath
from ..system.parallel import ConcurrentChain, map_ordered
from ..system.progress import log, track_progress
from .jobs import Job
from .journal import Outcome, Record
from .provenance import Recipe, SourceFile, Stamp

if TYPE_CHECKING:  # PyAV is loaded only for video.
    from ..video.clips import Frame

type RenderedFrame = tuple[Frame, list[np.ndarray], Record | None]

_MAX_CONCURRENT_CLIPS = 8
"""Each has its own decoder and encoders in memory."""
_MAX_BUFFERED_OUTCOMES = 2048
"""Per clip. Outcomes are yielded in order, so a clip pauses at this count until the clips before it have finished."""


class _PhotoReader:
    """Reads a job's photo, again if a view needs it, which costs less than holding every queued photo in memory."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.source: SourceFile | None = None
        """Describes the bytes that were decoded first."""

    def __str__(self) -> str:
        return self.job.source

    def read(self) -> EncodedImage:
        encoded = EncodedImage.from_path(self.job.source)
        if self.source:
            _check_unchanged(self.source, encoded.compute_sha256())
        self.source = self.source or SourceFile.from_encoded(encoded)
        return encoded


def _check_unchanged(source: SourceFile, sha256: str) -> None:
    if sha256 != source.sha256:
        raise Refusal(f"{source.path} changed while it was being read. Run again with --resume.")


def _check_is_file(source: str) -> None:
    try:
        mode = Path(source).stat().st_mode
    except FileNotFoundError:
        raise Refusal(f"There is no file or directory at {source}.") from None
    if stat.S_ISDIR(mode):
        os.scandir(source).close()  # Listing it failed during planning, and this raises the cause.
    if not stat.S_ISREG(mode):
        raise Refusal(f"{source} is not a regular file.")


def _encode_image(pixels: np.ndarray, stamp: Stamp, path: Path) -> bytes:
    if path.suffix == ".png":
        return png.encode_png(pixels, stamp)
    if max(pixels.shape) > jpeg.MAX_SIDE:
        raise Refusal(f"{path} would be over JPEG's limit of {jpeg.MAX_SIDE:,} pixels a side. Save it as PNG.")
    return jpeg.encode_jpeg(pixels, stamp)


def _to_outcome(job: Job, result: Outcome | Refusal) -> Outcome:
    return Outcome(job.source, "failed", cause=str(result)) if isinstance(result, Refusal) else result


def render_frame(kinds: Iterable[str], frame: "Frame", prediction: Prediction) -> RenderedFrame:
    """Return `frame`, its image for each of `kinds`, and its record if objects are listed."""
    position = {"frame": frame.index, "seconds": frame.seconds}
    record = position | prediction.to_record() if prediction.options.lists_objects else None
    return frame, [prediction.render_image(kind) for kind in kinds], record


class ResultWriter:
    def __init__(self, runner: Runner, recipe: Recipe, options: PredictOptions, resume: bool, overwrite: bool) -> None:
        self._runner, self._recipe, self._options = runner, recipe, options
        self._resume, self._overwrite = resume, overwrite

    def _get_paths(self, job: Job) -> dict[str, Path]:
        kinds = self._options.get_video_kinds(job.source) if job.is_video else self._options.kinds
        return {kind: job.get_result_path(kind) for kind in kinds}

    def _create_outputs(self, job: Job, source: SourceFile) -> dict[str, tuple[OutputPath, Stamp]]:
        return {
            kind: (
                OutputPath(path, "--out", self._overwrite, partial(self._recipe.find_conflict, source, kind)),
                self._recipe.create_stamp(source, kind, path),
            )
            for kind, path in self._get_paths(job).items()
        }

    def _check_job(self, job: Job) -> Outcome | None:
        """Return the outcome of a job that is already done or must not run, and None for a job to run."""

        def find_outcome() -> Outcome | None:
            _check_is_file(job.source)
            paths = self._get_paths(job)
            if not job.journaled_sha256 and not any(path.exists() for path in paths.values()):
                return None
            source = SourceFile.read(job.source)
            has_records = job.journaled_sha256 == source.sha256 and job.next_frame is None
            may_skip = self._resume and (has_records or not self._options.lists_objects)
            if may_skip and all(self._recipe.is_up_to_date(source, kind, path) for kind, path in paths.items()):
                return Outcome(job.source, "skipped")
            self._create_outputs(job, source)
            return None

        result = call_catching_errors(job, find_outcome)
        return None if result is None else _to_outcome(job, result)

    def _write_photo(self, reader: _PhotoReader, prediction: Prediction) -> Outcome:
        source = reader.source
        assert source
        outputs, size = self._create_outputs(reader.job, source), prediction.canvas.size
        with prediction.reserve_memory():
            record = source.identity | prediction.to_record() if self._options.lists_objects else None
            if record and "thumbnail" in self._options.details:
                record["thumbnail"] = prediction.encode_thumbnail()
            files = [
                (output, _encode_image(prediction.render_image(kind), stamp, output.path))
                for kind, (output, stamp) in outputs.items()
            ]
            del prediction  # Frees its full-size views before the next large photo is admitted.
        for output, data in files:
            output.write_bytes(data)
        return Outcome(source.path, "done", source.sha256, record=record, size=size)

    def _run_photos(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """Yield one outcome for each job, in order."""
        queue: deque[tuple[Job, Outcome | None]] = deque()

        def generate_readers() -> Iterator[_PhotoReader]:
            for job, outcome in map_ordered(lambda job: (job, self._check_job(job)), jobs):
                queue.append((job, outcome))
                if not outcome:
                    yield _PhotoReader(job)

        for result in map_predictions(
            self._runner, generate_readers(), _PhotoReader.read, self._write_photo, self._options
        ):
            while (entry := queue.popleft())[1]:
                yield entry[1]
            yield _to_outcome(entry[0], result)
        yield from (outcome for _, outcome in queue if outcome)

    def _write_clip(
        self, job: Job, batcher: DynamicBatcher | None, get_clip_count: Callable[[], int]
    ) -> Iterator[Outcome | None]:
        """Yield each frame's outcome, or None if it has no record, and then the clip's outcome."""
        from ..video.audio import AudioTranscoder
        from ..video.clips import Frame, open_clip
        from ..video.encoding import write_clip

        source, options, best_score = SourceFile.read(job.source), self._options, -1.0
        outputs = self._create_outputs(job, source)
        if "cutout" in options.kinds:
            log.warning("%s is a video, so it gets no cutout.", job.source)
        # A video file and a running mean both need every frame.
        can_continue = job.journaled_sha256 == source.sha256 and not outputs and options.smooth == 1
        tracks = {kind: AudioTranscoder() for kind in outputs if kind == "overlay"}
        with open_clip(Path(job.source)) as clip, ExitStack() as stack:
            writers = [
                stack.enter_context(write_clip(output, clip, stamp, tracks.get(kind)))
                for kind, (output, stamp) in outputs.items()
            ]
            frames = islice(
                clip.read_frames(tracks.get("overlay"), every=options.every),
                job.next_frame if can_continue else 0,
                None,
            )
            results = map_predictions(
                self._runner,
                frames,
                Frame.load_pixels,
                partial(render_frame, outputs),
                options,
                batcher,
                get_clip_count,
            )
            stack.enter_context(closing(results))
            for result in track_progress(
                results, Path(job.source).name, None if options.every else clip.stream.frames or None, "frame"
            ):
                if isinstance(result, Refusal):
                    raise Refusal(f"{job.source}: {result}")
                frame, images, record = result
                for writer, pixels in zip(writers, images):
                    writer.write(pixels, frame)
                if record and "thumbnail" in options.details and record["score"] > best_score:  # The best is shown.
                    best_score, record["thumbnail"] = record["score"], encode_thumbnail(frame.load_pixels())
                yield Outcome(job.source, "running", source.sha256, record=source.identity | record) if record else None
            _check_unchanged(source, SourceFile.read(job.source).sha256)
        yield Outcome(job.source, "partial" if clip.error_message else "done", source.sha256, clip.error_message)

    def _run_clip(
        self, job: Job, batcher: DynamicBatcher | None = None, get_clip_count: Callable[[], int] = lambda: 1
    ) -> Generator[Outcome | None, None, None]:
        if outcome := self._check_job(job):
            yield outcome
            return
        try:
            with translate_errors(job):
                yield from self._write_clip(job, batcher, get_clip_count)
        except Refusal as refusal:
            yield _to_outcome(job, refusal)

    def run_jobs(self, jobs: Sequence[Job]) -> Generator[Outcome, None, None]:
        """Yield the outcomes of the photos, then those of the clips, each preceded by those of its frames."""
        yield from self._run_photos(job for job in jobs if not job.is_video)
        clips = [job for job in jobs if job.is_video]
        worker_count = min(len(clips), get_core_count(), _MAX_CONCURRENT_CLIPS)
        if worker_count < 2 or self._options.tile:  # One frame's tiles already fill batches.
            for job in clips:
                with closing(self._run_clip(job)) as outcomes:
                    yield from filter(None, outcomes)
            return
        chain = ConcurrentChain(worker_count, _MAX_BUFFERED_OUTCOMES)
        with DynamicBatcher(self._runner, self._options.batch) as batcher:
            yield from chain.iterate_values(self._run_clip(job, batcher, chain.get_active_count) for job in clips)
