"""Frames of a live source, read on a background thread across reconnections."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self

import av

from ..errors import Refusal
from ..system.progress import log
from . import clips
from .audio import AudioTranscoder
from .sampling import Sampler
from .sources import LiveSource

MAX_FRAME_AGE_SECONDS = 0.2
"""Seconds after which a queued frame is dropped for newer ones. It allows bursts that the model can absorb."""
_CATCH_UP_SECONDS = 5.0
"""After a drop, only the newest frame is queued for this long, so that a slow model does not add latency."""
READ_TIMEOUT_SECONDS = 10.0
"""Seconds without data after which the connection counts as lost."""
_MAX_QUEUE_SIZE = 32
_TIME_BASE = Fraction(1, 90_000)
_RETRY_SECONDS = 0.5


def _is_finite(container: Any) -> bool:
    """Return whether a URL serves a file rather than a broadcast."""
    if container.format.name in ("hls", "dash", "rtsp"):
        return bool(container.duration)
    return container.format.name != "mpjpeg" and (container.size or 0) > 0  # MJPEG cameras may fake a length.


class Feed:
    """A pipe or a file blocks while the queue is full. A camera or a broadcast cannot, so its oldest frames drop."""

    def __init__(
        self,
        source: LiveSource,
        reconnect_seconds: float,
        audio: AudioTranscoder | None = None,
        every: float | None = None,
    ) -> None:
        """With `every`, one frame is queued per that many seconds. All are decoded, since skipping needs lookahead."""
        self._sampler = Sampler(every)
        self._source, self._reconnect_seconds, self._audio = source, reconnect_seconds, audio
        self.dropped_count = self.reconnection_count = 0
        self.error_message = ""
        """Why the feed ended early, or what was corrupt in a pipe or a file."""
        self._frames: deque[clips.Frame] = deque()
        self._condition, self._stopped = threading.Condition(), False
        self._error: Exception | None = None
        self._is_lossless, self._catch_up_deadline = source.is_pipe, 0.0
        self._last_frame: clips.Frame | None = None
        self._start_time = math.inf
        """`time.perf_counter()` at timestamp 0, from the frame with the least delay. A stall delays the last frame."""
        self._reader = threading.Thread(target=self._run_reader, daemon=True)  # Pipe reads are uninterruptible.

    def _drop_stale_frames(self) -> None:
        frames, now = self._frames, time.perf_counter()
        if self._is_lossless or len(frames) < 2:
            return
        if len(frames) > _MAX_QUEUE_SIZE or frames[0].arrival_time < now - MAX_FRAME_AGE_SECONDS:
            self._catch_up_deadline = now + _CATCH_UP_SECONDS
        while len(frames) > 1 and now < self._catch_up_deadline:
            frames.popleft()
            self.dropped_count += 1

    def _enqueue_frame(self, frame: clips.Frame) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: self._stopped or not self._is_lossless or len(self._frames) < _MAX_QUEUE_SIZE
            )
            if not self._stopped:
                self._frames.append(frame)
                self._drop_stale_frames()
                self._condition.notify_all()

    def _retime_frame(self, frame: clips.Frame, seconds: float) -> clips.Frame:
        """Keep indices and timestamps increasing across connections."""
        index, min_pts = (self._last_frame.index + 1, self._last_frame.pts + 1) if self._last_frame else (0, 0)
        pts, duration = max(min_pts, round(seconds / _TIME_BASE)), round(frame.duration * frame.time_base / _TIME_BASE)
        return replace(frame, index=index, pts=pts, duration=duration, time_base=_TIME_BASE)

    def _read_connection(self) -> None:
        source, previous_frame = self._source, self._last_frame
        timeout = None if source.is_pipe else READ_TIMEOUT_SECONDS
        with clips.open_container(source.address, source.options, source.format, timeout) as container:
            self._is_lossless = source.is_pipe or (not previous_frame and not source.format and _is_finite(container))
            use_arrival_time = not self._is_lossless and container.format.flags & av.format.Flags.no_timestamps.value
            start = time.perf_counter() - self._start_time if previous_frame else 0
            clip, first_frame = clips.Clip(source.name, container, is_live=True), None
            for frame in clip.read_frames(self._audio, start):
                if not first_frame and previous_frame:
                    self.reconnection_count += 1
                    log.warning("Reconnected to %s.", source)
                first_frame = first_frame or frame
                seconds = frame.arrival_time - first_frame.arrival_time if use_arrival_time else frame.seconds
                self._last_frame = self._retime_frame(frame, start + seconds)
                self._start_time = min(self._start_time, frame.arrival_time - self._last_frame.seconds)
                if self._sampler.select_frame(self._last_frame.pts * _TIME_BASE):
                    self._enqueue_frame(self._last_frame)
                if self._stopped:
                    return
            if self._is_lossless and not self._stopped:
                self.error_message = clip.error_message
            elif clip.corrupt_count:
                log.warning("%s had %d corrupt frames, which were skipped.", source, clip.corrupt_count)

    def _try_connection(self) -> str:
        """Read until the connection ends, and return the cause. FFmpeg's own messages contain the full URL."""
        try:
            self._read_connection()
        except av.ExitError:
            return f"{self._source} sent no data for {READ_TIMEOUT_SECONDS:g} seconds."
        except av.FFmpegError as error:
            return f"{self._source} cannot be read as video: {error.strerror}."
        except Refusal as refusal:
            return str(refusal)
        return f"{self._source} disconnected."

    def _read_with_retries(self) -> None:
        cause = self._try_connection()
        if not self._last_frame:
            remedy = "Pipe a format that needs no seeking, such as MPEG-TS or Matroska."
            raise Refusal(f"{cause} {remedy if self._source.is_pipe else 'Check the source, and any password.'}")
        last_frame, deadline = None, 0.0
        while self._reconnect_seconds and not self._is_lossless and not self._stopped:
            if self._last_frame is not last_frame:
                last_frame, deadline = self._last_frame, time.perf_counter() + self._reconnect_seconds
                log.warning("%s Reconnecting for up to %g seconds.", cause, self._reconnect_seconds)
            elif time.perf_counter() > deadline:
                self.error_message = (
                    f"{cause} It did not reconnect within --reconnect {self._reconnect_seconds:g} seconds."
                )
                return
            with self._condition:
                if self._condition.wait_for(lambda: self._stopped, _RETRY_SECONDS):
                    return
            cause = self._try_connection()

    def _run_reader(self) -> None:
        try:
            self._read_with_retries()
        except Exception as error:  # Re-raised by `__iter__`.
            self._error = None if self._stopped else error
        finally:
            self.stop()

    def __iter__(self) -> Iterator[clips.Frame]:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._frames or self._stopped)
                if not self._frames:
                    break
                self._drop_stale_frames()
                frame = self._frames.popleft()
                self._condition.notify_all()
            yield frame
        if self._error:
            raise self._error

    def stop(self) -> None:
        """End the iteration after the frames that are already queued."""
        with self._condition:
            self._stopped = True
            self._condition.notify_all()

    def __enter__(self) -> Self:
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._reader.join(_RETRY_SECONDS)
