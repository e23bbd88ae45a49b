"""Transcoding of a video's audio for its overlay."""

import threading
from collections import deque
from fractions import Fraction
from typing import Any

import av

from ..system.progress import log

_SAMPLE_RATE, _BLOCK_SIZE, _FORMAT = 48_000, 1024, "fltp"
_MAX_DRIFT = _SAMPLE_RATE // 20
"""Samples by which audio may drift from its timestamps before it is resynchronized."""


def _configure_encoder(encoder: Any, layout: str) -> None:
    encoder.sample_rate, encoder.layout, encoder.format = _SAMPLE_RATE, layout, _FORMAT
    encoder.bit_rate, encoder.time_base = 96_000 * encoder.layout.nb_channels, Fraction(1, _SAMPLE_RATE)


class AudioTranscoder:
    """Transcodes audio to AAC as it is read, since MP4 does not support many camera codecs. Any thread may mux it."""

    def __init__(self) -> None:
        self._encoder: Any = None
        self._resampler: Any = None
        self._input_format: object = None
        """The resampler's input format, layout and sample rate."""
        self._fifo = av.AudioFifo()
        self._pts: int | None = None
        """Timestamp of the first sample in `_fifo`."""
        self._packets: deque[av.Packet] = deque()
        self._lock, self._finished, self._warned = threading.Lock(), False, False

    def open_encoder(self, stream: Any, name: object) -> None:
        """Create the encoder. Call this before the first frame of a source that has audio."""
        if not stream.codec_context:
            self._warn_once(name)
        elif not self._encoder:
            self._encoder = av.CodecContext.create("aac", "w")
            _configure_encoder(self._encoder, {1: "mono", 6: "5.1"}.get(stream.codec_context.channels, "stereo"))

    def _warn_once(self, name: object) -> None:
        if not self._warned:
            log.warning("Some or all of the audio of %s cannot be decoded, and is omitted.", name)
        self._warned = True

    def _encode_block(self, block: Any) -> None:
        block.pts, block.time_base = self._pts, self._encoder.time_base
        self._pts += block.samples
        self._packets += self._encoder.encode(block)

    def _append_frame(self, frame: av.AudioFrame, seconds: float | None) -> None:
        next_sample = (self._pts or 0) + self._fifo.samples
        gap = 0 if seconds is None else round(seconds * _SAMPLE_RATE) - next_sample
        if gap < (0 if self._pts is None else -_MAX_DRIFT):
            return
        self._pts = (self._pts or 0) + (gap if self._pts is None or gap > _MAX_DRIFT else 0)
        if self._input_format != (input_format := (frame.format.name, frame.layout.name, frame.sample_rate)):
            self._resampler = av.AudioResampler(_FORMAT, self._encoder.layout, _SAMPLE_RATE)
            self._input_format = input_format
        frame.pts = None
        for converted in self._resampler.resample(frame):
            converted.pts, converted.time_base = None, self._encoder.time_base
            self._fifo.write(converted)
        for block in self._fifo.read_many(_BLOCK_SIZE):
            self._encode_block(block)

    def add_packet(self, packet: Any, offset: float, name: object) -> None:
        """`offset` converts the timestamps of `packet` to the overlay's, in seconds."""
        with self._lock:
            try:
                for frame in packet.decode() if packet.stream.codec_context and not self._finished else ():
                    self._append_frame(frame, None if frame.time is None else frame.time + offset)
            except av.FFmpegError:
                self._warn_once(name)

    def add_stream(self, container: Any) -> Any:
        """Return None if the source has no audio."""
        if not self._encoder:
            return None
        stream = container.add_stream("aac", _SAMPLE_RATE)
        _configure_encoder(stream.codec_context, self._encoder.layout.name)
        return stream

    def flush_encoder(self) -> None:
        with self._lock:
            if self._pts is not None and not self._finished:
                if remainder := self._fifo.read():
                    self._encode_block(remainder)
                self._packets += self._encoder.encode(None)
            self._finished = True

    def mux_packets(self, container: Any, stream: Any) -> None:
        """Mux the packets encoded so far, or discard them if the file was started without an audio `stream`."""
        while self._packets:
            packet = self._packets.popleft()
            if stream:
                packet.stream = stream
                container.mux(packet)
