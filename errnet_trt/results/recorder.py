"""Runs a camera, a stream or a pipe, and stores each frame's results as soon as they are known."""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from ..backends.base import Runner
from ..inference.latency import map_live_predictions
from ..inference.options import PredictOptions
from ..measure.timing import Latency
from ..system.progress import create_progress_bar, log
from ..system.signals import get_stop_signals, handle_signals
from ..video.audio import AudioTranscoder
from ..video.clips import Frame
from ..video.encoding import write_recording
from ..video.feed import Feed
from ..video.sources import LiveSource
from .jobs import Job
from .journal import Outcome
from .provenance import FORMAT
from .writer import render_frame


@dataclass(frozen=True)
class LiveSummary:
    source: str
    frames: int
    dropped: int
    reconnections: int
    fps: float
    latency_ms: Latency | None
    """From a frame's arrival to its mask. None if there was no frame."""
    files: tuple[Path, ...]
    problems: tuple[str, ...]


class _LatencyHistogram:
    """Rounds to three significant digits, so that its size does not grow with the length of a run."""

    def __init__(self) -> None:
        self._counts_by_ms = Counter[float]()
        self.frame_count, self._start_time, self._end_time = 0, 0.0, 0.0

    def add(self, frame: Frame) -> None:
        self.frame_count += 1
        self._start_time, self._end_time = self._start_time or frame.arrival_time, time.perf_counter()
        self._counts_by_ms[float(f"{(self._end_time - frame.arrival_time) * 1e3:.3g}")] += 1

    def compute_fps(self) -> float:
        return self.frame_count / (self._end_time - self._start_time) if self.frame_count else 0

    def compute_latency(self) -> Latency | None:
        if not self.frame_count:
            return None
        values, counts = zip(*sorted(self._counts_by_ms.items()))
        indices = np.searchsorted(np.cumsum(counts), np.multiply((0.5, 0.9, 0.99), self.frame_count))
        return Latency(*(values[index] for index in indices))


def _choose_recording_paths(source: LiveSource, output_directory: Path, kinds: tuple[str, ...]) -> dict[str, Path]:
    """Return unused, timestamped paths, since a recording cannot be reproduced and must replace nothing."""
    stem = f"{source.stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    jobs = (Job(f"{stem}.mp4", str(output_directory / (stem + f"-{number}" * (number > 1)))) for number in count(1))
    candidates = ({kind: job.get_result_path(kind) for kind in kinds} for job in jobs)
    return next(paths for paths in candidates if not any(map(os.path.lexists, paths.values())))


def record_live_source(
    runner: Runner,
    source: LiveSource,
    output_directory: Path | None,
    options: PredictOptions,
    reconnect_seconds: float,
    report_outcome: Callable[[Outcome], None],
) -> LiveSummary:
    """Run until `source` ends, or until the first SIGINT, SIGTERM or SIGHUP, which is the normal way to stop."""
    if (kinds := options.get_video_kinds(source)) != options.kinds:
        log.warning("%s is a video, so it gets no cutout.", source)
    paths = _choose_recording_paths(source, output_directory, kinds) if output_directory else {}
    tracks, histogram = {kind: AudioTranscoder() for kind in paths if kind == "overlay"}, _LatencyHistogram()
    feed = Feed(source, reconnect_seconds, tracks.get("overlay"), options.every)
    stamp = {"format": FORMAT, "source": "live"}
    with ExitStack() as stack:
        writers = [stack.enter_context(write_recording(path, stamp, tracks.get(kind))) for kind, path in paths.items()]
        results = map_live_predictions(runner, feed, Frame.load_pixels, partial(render_frame, paths), options)
        stack.enter_context(closing(results))
        stack.enter_context(handle_signals([signal.SIGINT, *get_stop_signals()], lambda _: feed.stop()))
        stack.enter_context(feed)  # Last, so that it stops before the threads that wait for it are joined.
        progress = stack.enter_context(create_progress_bar(source.name, unit="frame"))
        for frame, images, record in results:
            histogram.add(frame)
            if record:
                report_outcome(Outcome(source.name, "running", record=record))
            for writer, pixels in zip(writers, images):
                writer.write(pixels, frame)
            progress.update()
    if histogram.frame_count:
        report_outcome(Outcome(source.name, "partial" if feed.error_message else "done", cause=feed.error_message))
    counts = histogram.frame_count, feed.dropped_count, feed.reconnection_count
    files, problems = tuple(paths.values()) if histogram.frame_count else (), tuple(filter(None, [feed.error_message]))
    return LiveSummary(source.name, *counts, histogram.compute_fps(), histogram.compute_latency(), files, problems)
