"""H.264 in MP4, with the source's timestamps and metadata in the comment tag."""

import json
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..system.cpu import get_core_count
from ..system.files import translate_write_errors
from ..system.overwrite import OutputPath
from .audio import AudioTranscoder
from .clips import Clip, Frame, open_file

_TAG_PREFIX = "errnet-trt "
_BT709 = 1
_COMPLETE_FLAG, _INCOMPLETE_FLAG = b'"whole": true ', b'"whole": false'
_MAX_FRAME_TICKS = 2**31 - 2
"""MP4 cannot store a longer interval between two frames."""
_LIVE_OPTIONS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "1000000", "flush_packets": "1"}
_LIVE_MAX_GAP_SECONDS = 7 * 24 * 3600


class VideoWriter:
    """Writes to `file_path`, and names `path` in errors. Frames are stored upright, so that no player rotates them.

    The time base is coarsened until `max_gap_seconds` fits between two frames. A longer gap repeats the last frame.
    """

    def __init__(
        self,
        path: Path,
        file_path: Path,
        metadata: dict[str, Any],
        audio: AudioTranscoder | None,
        max_gap_seconds: float,
        is_live: bool,
    ) -> None:
        self._path, self._audio, self._max_gap_seconds, self._is_live = path, audio, max_gap_seconds, is_live
        options = _LIVE_OPTIONS if is_live else {}
        self._container = av.open(str(file_path.resolve()), "w", "mp4", container_options=options)
        self._container.metadata["comment"] = f"{_TAG_PREFIX}{json.dumps(metadata)[:-1]}, {_COMPLETE_FLAG.decode()}}}"
        self._stream: Any = None
        self._audio_stream: Any = None
        self._last_frame: Any = None
        self._durations: dict[int, int] = {}

    def _add_streams(self, pixels: np.ndarray, source: Frame) -> None:
        height, width = pixels.shape[:2]
        options = {"crf": "10" if pixels.ndim == 2 else "18", "preset": "veryfast", "bf": "0"}
        if self._is_live:  # Otherwise the encoder buffers the last seconds, and SIGKILL loses them.
            options["tune"] = "zerolatency"
        self._stream = stream = self._container.add_stream("libx264", source.rate, options)
        encoder = stream.codec_context
        encoder.width, encoder.height = width, height
        encoder.thread_count, encoder.colorspace = get_core_count(), _BT709
        encoder.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        timescale = source.time_base.denominator
        while timescale > 1000 and timescale * self._max_gap_seconds > _MAX_FRAME_TICKS:
            # An exact division, where there is one, keeps more timestamps exact.
            timescale //= next((factor for factor in (2, 3, 5) if timescale % factor == 0), 2)
        stream.time_base = encoder.time_base = self._time_base = Fraction(1, timescale)
        self._container.container_options["video_track_timescale"] = str(timescale)
        if aspect := source.pixel_aspect:
            encoder.sample_aspect_ratio = 1 / aspect if source.orientation.transposed else aspect
        self._audio_stream = self._audio and self._audio.add_stream(self._container)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 1)
            self._container.mux(packet)
        if self._audio:
            self._audio.mux_packets(self._container, self._audio_stream)

    def write(self, pixels: np.ndarray, source: Frame) -> None:
        with translate_write_errors(self._path, "--out"):
            if not self._stream:
                self._add_streams(pixels, source)
            frame = av.VideoFrame.from_ndarray(np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels, "rgb24")
            encoder, scale = self._stream.codec_context, source.time_base / self._time_base
            frame = frame.reformat(encoder.width, encoder.height, encoder.pix_fmt, dst_colorspace="ITU709", threads=1)
            pts = max(round(source.pts * scale), self._last_frame.pts + 1 if self._last_frame else 0)
            while self._last_frame and pts - self._last_frame.pts > _MAX_FRAME_TICKS:
                self._last_frame.pts += _MAX_FRAME_TICKS
                self._encode_frame(self._last_frame)
            frame.pts, frame.time_base, self._last_frame = pts, self._time_base, frame
            self._durations[pts] = min(math.ceil(source.duration * scale), _MAX_FRAME_TICKS)
            self._encode_frame(frame)

    def close(self) -> None:
        with translate_write_errors(self._path, "--out"), self._container:
            if self._audio:
                self._audio.flush_encoder()
            if self._stream:
                self._encode_frame(None)


@contextmanager
def _close_on_exit(writer: VideoWriter) -> Iterator[VideoWriter]:
    """Like `contextlib.closing`, but an error in closing never hides the error that ended the block."""
    try:
        yield writer
    except BaseException:
        with suppress(Exception):
            writer.close()
        raise
    writer.close()


@contextmanager
def write_clip(
    output: OutputPath, clip: Clip, metadata: dict[str, Any], audio: AudioTranscoder | None = None
) -> Iterator[VideoWriter]:
    """Write a result of `clip` atomically. The tag is written first, so `whole` is patched if frames were lost."""
    with output.replace() as temporary_path:
        with _close_on_exit(VideoWriter(output.path, temporary_path, metadata, audio, clip.duration, False)) as writer:
            yield writer
        if clip.error_message:
            with (
                translate_write_errors(output.path),
                temporary_path.open("r+b") as file,
                mmap.mmap(file.fileno(), 0) as data,
            ):
                data.seek(data.rfind(_COMPLETE_FLAG))
                data.write(_INCOMPLETE_FLAG)


@contextmanager
def write_recording(
    path: Path, metadata: dict[str, Any], audio: AudioTranscoder | None = None
) -> Iterator[VideoWriter]:
    """Write a new file in place, playable at any moment, since a live source cannot be read again.

    It grows by one-second fragments, and becomes an ordinary MP4 when it is closed. With no frame, it is deleted.
    """
    with translate_write_errors(path, "--out"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    try:
        with _close_on_exit(VideoWriter(path, path, metadata, audio, _LIVE_MAX_GAP_SECONDS, True)) as writer:
            yield writer
    finally:
        if path.exists() and not path.stat().st_size:
            path.unlink()


def read_metadata(path: Path) -> dict[str, Any] | None:
    try:
        with open_file(path) as container:
            prefix, separator, text = container.metadata.get("comment", "").partition(_TAG_PREFIX)
        return {"whole": True, **json.loads(text)} if separator and not prefix else None
    except (av.FFmpegError, TypeError, ValueError):
        return None
