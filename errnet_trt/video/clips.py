"""Video decoding through PyAV."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from ..errors import Refusal
from ..images import color
from ..images.decoding import check_size
from .audio import AudioTranscoder
from .sampling import PacketSelector, Sampler, can_skip_packets

_MAX_B_FRAMES = 8
_FLIP_CODES = {(1, -1): 0, (-1, 1): 1, (-1, -1): -1}
"""The argument of `cv2.flip`, by column step and row step."""


def open_container(
    address: str, options: Mapping[str, str], format: str | None = None, timeout: float | None = None
) -> Any:
    return av.open(address, format=format, container_options=dict(options), timeout=timeout)


def open_file(path: Path) -> Any:
    """Network protocols are disabled, because a file with any suffix may be a playlist."""
    return open_container(str(path.resolve()), {"protocol_whitelist": "file"})


@dataclass(frozen=True)
class Orientation:
    """One of the eight right-angle rotations and reflections: an optional transpose, then a step per axis."""

    transposed: bool = False
    column_step: int = 1
    row_step: int = 1
    """A step of -1 reverses its axis."""

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> "Orientation":
        """A display matrix maps the pixel at (x, y) to (ax + cy, bx + dy)."""
        matrix: Any = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        x_scale, y_scale = (c, b) if (transposed := abs(b) > abs(a)) else (a, d)
        return cls(transposed, -1 if x_scale < 0 else 1, -1 if y_scale < 0 else 1)

    def orient_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """OpenCV moves whole pixels, where NumPy would copy each channel separately."""
        pixels = cv2.transpose(pixels) if self.transposed else pixels
        flip_code = _FLIP_CODES.get((self.column_step, self.row_step))
        return np.ascontiguousarray(pixels) if flip_code is None else cv2.flip(pixels, flip_code)


@dataclass(frozen=True)
class Frame:
    index: int
    pts: int
    duration: int
    """`pts`, from the clip's start, and `duration` are in `time_base` units."""
    time_base: Fraction
    rate: Fraction
    pixel_aspect: Fraction | None
    """Pixel width divided by pixel height."""
    decoded: av.VideoFrame
    orientation: Orientation
    arrival_time: float
    """`time.perf_counter()` when its packet was read."""

    @property
    def seconds(self) -> float:
        return round(float(self.pts * self.time_base), 6)

    def __str__(self) -> str:
        return f"frame {self.index}"

    def load_pixels(self) -> np.ndarray:
        """Return upright 8-bit sRGB pixels, with alpha if the clip has it."""
        frame, codes = self.decoded, (self.decoded.color_primaries, self.decoded.color_trc)
        options: dict[str, Any] = {"src_color_range": frame.color_range, "threads": 1}  # Frames run in parallel.
        if color.is_srgb(*codes):
            has_alpha = any(component.is_alpha for component in frame.format.components)
            pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", **options)
        else:
            pixels = color.from_codes(frame.to_ndarray(format="rgb48le", **options), *codes)
        return self.orientation.orient_pixels(pixels)


def _sort_timestamps(frames: Iterator[av.VideoFrame], window: int) -> Iterator[tuple[int | None, av.VideoFrame]]:
    """Decoders return frames in display order, but AVI and remuxed raw streams have timestamps in storage order."""
    buffered: list[av.VideoFrame] = []
    timestamps: list[int] = []
    last_pts = None
    for frame in frames:
        if frame.pts is None or frame.pts in timestamps or (last_pts is not None and frame.pts <= last_pts):
            yield from zip(sorted(timestamps), buffered)  # The clock has restarted.
            buffered, timestamps, last_pts = [], [], None
        if frame.pts is None:
            yield None, frame
            continue
        buffered.append(frame)
        heapq.heappush(timestamps, frame.pts)
        if len(buffered) > window:
            yield (last_pts := heapq.heappop(timestamps)), buffered.pop(0)
    yield from zip(sorted(timestamps), buffered)


class Clip:
    def __init__(self, path: Path | str, container: Any, is_live: bool = False) -> None:
        """If `is_live`, `path` is only a name, and frames are buffered for reordering only in an AVI."""
        self.path, self._container, self._is_live = path, container, is_live
        self.stream = container.streams.best("video")
        if not self.stream or not self.stream.codec_context:
            raise Refusal(f"{path} has no decodable video stream.")
        check_size(path, (self.stream.codec_context.width, self.stream.codec_context.height))
        self.rate = self.stream.guessed_rate or self.stream.average_rate or Fraction(25)
        self.time_base = self.stream.time_base
        self.duration = (container.duration or 0) / av.time_base
        """In seconds, as declared by the container."""
        self.error_message = ""
        """Set after the frames have been read, if any were corrupt or missing."""
        self._start_pts: int | None = None
        self._end_pts = 0
        self._selector: PacketSelector | None = None
        self._end_time, self.corrupt_count, self._demux_failed, self._arrival_time = 0.0, 0, False, 0.0
        self._audio_stream = container.streams.best("audio")
        self._on_audio: Callable[[av.Packet], None] = lambda packet: None

    def _demux_packets(self) -> Iterator[av.Packet]:
        """Skip empty packets, which only repeat a frame, and which a decoder treats as the end of the stream."""
        try:
            for packet in self._container.demux():
                if (pts := packet.dts if packet.pts is None else packet.pts) is not None:
                    self._end_time = max(self._end_time, float((pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is self.stream and packet.size:
                    if self._start_pts is None and pts is not None:
                        self._start_pts = max(0, pts)
                    if pts is not None and not packet.is_discard:
                        self._end_pts = max(self._end_pts, pts + (packet.duration or 0))
                    self._arrival_time = time.perf_counter()
                    yield packet
                elif packet.stream is self._audio_stream:
                    self._on_audio(packet)
        except av.FFmpegError:
            self._demux_failed = True

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """After a packet fails, resume at the next keyframe, since the frames before that depend on it.

        With several threads, FFmpeg misses most H.264 corruption, and does not attribute errors to packets.
        """
        decoder, needs_keyframe = self.stream.codec_context, False
        decoder.options, decoder.thread_count = {"err_detect": "explode"}, 1
        is_broadcast = self._container.format.name in ("mpegts", "mpeg")  # Cut and joined at any point.
        packets: Iterator[Any] = dropwhile(lambda item: is_broadcast and not item.is_keyframe, self._demux_packets())
        if self._selector:
            packets = self._selector.select_packets(packets, lambda pts: self._to_relative_pts(pts) * self.time_base)
        for packet in packets:
            if packet is None:
                yield from self._flush_decoder()
                needs_keyframe = True
                continue
            if needs_keyframe and not packet.is_keyframe:
                self.corrupt_count += 1
                continue
            frames = None
            if is_broadcast or not packet.is_corrupt:
                with suppress(av.FFmpegError):
                    frames = decoder.decode(packet)
            if needs_keyframe := frames is None:
                self.corrupt_count += 1
                frames = [frame for frame in self._flush_decoder() if frame.pts is None or frame.pts != packet.pts]
            yield from frames or ()
        yield from self._flush_decoder()

    def _flush_decoder(self) -> list[av.VideoFrame]:
        """Return the decoder's buffered frames, and reset it."""
        decoder, frames = self.stream.codec_context, []
        try:
            frames = decoder.decode(None)
        except av.FFmpegError:
            self.corrupt_count += 1
        decoder.flush_buffers()
        return frames

    def _decode_intact_frames(self) -> Iterator[av.VideoFrame]:
        """Skip frames in which the decoder silently concealed errors, and the frames that depend on them."""
        is_corrupt = False
        for frame in self._decode_frames():
            is_concealed = frame.is_corrupt or bool(frame.decode_error_flags)
            is_corrupt = is_concealed or (is_corrupt and not frame.key_frame)
            self.corrupt_count += is_corrupt
            if not is_corrupt:
                yield frame

    def _is_truncated(self) -> bool:
        if self._container.format.name == "avi":  # Its duration includes empty chunks, which are not demuxed.
            if self._is_live:
                return False
            with Path(self.path).open("rb") as file:
                return int.from_bytes(file.read(8)[4:], "little") > self._container.size
        return self._end_time < self.duration - 0.25 - 2 / self.rate

    def _to_relative_pts(self, timestamp: int) -> int:
        return timestamp - (self._start_pts or 0)

    def _read_decoded_frames(self, audio: AudioTranscoder | None, start: float) -> Iterator[Frame]:
        step, index, pts, orientation = max(1, round(1 / (self.rate * self.time_base))), 0, -1, None
        can_buffer = not self._is_live or self._container.format.name == "avi"  # AVI has no reliable timestamps.
        window = _MAX_B_FRAMES if self.stream.codec_context.has_b_frames and can_buffer else 0
        timing = self.time_base, self.rate, self.stream.sample_aspect_ratio
        pending_audio: list[av.Packet] = []  # The audio offset is unknown until the first frame.
        if audio and self._audio_stream:
            audio.open_encoder(self._audio_stream, self.path)
            self._on_audio = pending_audio.append
        for timestamp, decoded in _sort_timestamps(self._decode_intact_frames(), window):
            relative_pts = -1 if timestamp is None else self._to_relative_pts(timestamp)
            if self._selector and timestamp is not None:
                index += self._selector.pop_skipped_count(timestamp)
            pts = relative_pts if relative_pts > pts else pts + step if index else 0
            if audio:
                offset = start + float((0 if timestamp is None else pts - timestamp) * self.time_base)
                self._on_audio = partial(audio.add_packet, offset=offset, name=self.path)
                while pending_audio:
                    self._on_audio(pending_audio.pop(0))
            orientation = orientation or Orientation.from_frame(decoded)
            yield Frame(index, pts, decoded.duration or step, *timing, decoded, orientation, self._arrival_time)
            index += 1

    def _sample_frames(self, frames: Iterator[Frame], every: float) -> Iterator[Frame]:
        """Each sample lasts until the next one, and the last one until the clip ends."""
        sampler, sample, end_pts = Sampler(every), None, 0
        for frame in frames:
            end_pts = frame.pts + frame.duration
            if sampler.select_frame(frame.pts * frame.time_base):
                if sample:
                    yield replace(sample, duration=frame.pts - sample.pts)
                sample = frame
        if sample:
            yield replace(sample, duration=max(end_pts, self._to_relative_pts(self._end_pts)) - sample.pts)

    def read_frames(
        self, audio: AudioTranscoder | None = None, start: float = 0, every: float | None = None
    ) -> Iterator[Frame]:
        """Yield intact frames in order, or raise `Refusal` if there are none. Audio goes to `audio`, from `start` s.

        With `every`, yield only the first frame at or after each multiple of that many seconds.
        """
        if every and can_skip_packets(self.stream):
            self._selector = PacketSelector(self.stream, every, lambda: self.corrupt_count > 0)
        frames, frame_count = self._read_decoded_frames(audio, start), 0
        for frame in self._sample_frames(frames, every) if every else frames:
            frame_count += 1
            yield frame
        count = self.corrupt_count
        errors = [f"has at least {count} corrupt frame{'s' * (count > 1)}"] * bool(count)
        errors += [f"is truncated at {self._end_time:.1f} seconds"] * (self._demux_failed or self._is_truncated())
        remedy = "" if self._is_live else " Copy it again."
        if not frame_count and self._is_live:
            raise Refusal(f"No frame of {self.path} can be read.")
        if not frame_count:
            raise Refusal(f"{self.path} {' and '.join(errors) or 'is truncated'}. No frame can be read.{remedy}")
        if errors:
            processed = f"{frame_count} intact {'samples' if every else 'frames'}"
            self.error_message = f"{self.path} {' and '.join(errors)}. Its {processed} were processed.{remedy}"


@contextmanager
def open_clip(path: Path) -> Iterator[Clip]:
    try:
        with open_file(path) as container:
            yield Clip(path, container)
    except av.FFmpegError as error:
        raise Refusal(f"{path} cannot be read as video: {error.strerror}. It may be truncated.") from None
