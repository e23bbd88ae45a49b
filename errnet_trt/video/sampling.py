"""Selection of one frame per interval, and of the packets that must be decoded for those frames."""

import heapq
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import av

_CODECS = ("h264", "hevc", "vp9", "av1")
"""Each packet of these codecs is one frame, if it is progressive."""
_PTS_FORMATS = ("mov", "matroska", "mpegts", "flv")
"""Containers that store presentation timestamps. FFmpeg guesses those of other containers."""
_PROGRESSIVE_FIELD_ORDERS = (0, 1)
_IDR_FILTER = "filter_units=pass_types=5"
_MAX_REORDER_DEPTH = 16
_MAX_PENDING_PACKETS = 512


class Sampler:
    """Selects the first frame at or after each multiple of `every` seconds, or all frames if it is None."""

    def __init__(self, every: float | None) -> None:
        self._interval = None if every is None else Fraction(str(every))  # The float 0.1 exceeds 1/10.
        self._next_seconds = Fraction(0)

    def select_frame(self, seconds: Fraction) -> bool:
        """Return whether the frame at `seconds` is a sample. Call it in display order."""
        if (is_sample := seconds >= self._next_seconds) and self._interval:
            self._next_seconds = (seconds // self._interval + 1) * self._interval
        return is_sample


def can_skip_packets(stream: Any) -> bool:
    """Return whether the packets of `stream` determine the count and the timestamps of its frames."""
    decoder = stream.codec_context
    return (
        (decoder.codec.canonical_name in _CODECS or decoder.codec.intra_only)
        and decoder.field_order in _PROGRESSIVE_FIELD_ORDERS
        and (not decoder.has_b_frames or stream.container.format.name.startswith(_PTS_FORMATS))
    )


class PacketSelector:
    """Skips the packets between a GOP's last sample and the keyframe before the next sample.

    From the first irregular timestamp or corrupt frame on it skips nothing, since only decoding then finds the samples.
    """

    def __init__(self, stream: Any, every: float, is_damaged: Callable[[], bool]) -> None:
        self._stream, self._sampler, self._is_damaged = stream, Sampler(every), is_damaged
        self._codec = stream.codec_context.codec.canonical_name
        self._pending: list[Any] = []
        """The packets that are neither decoded nor skipped yet, in storage order."""
        self._skipped_pts: list[int] = []

    def pop_skipped_count(self, pts: int) -> int:
        """Return the number of frames skipped before the timestamp `pts`, since the previous call."""
        count = 0
        while self._skipped_pts and self._skipped_pts[0] < pts:
            heapq.heappop(self._skipped_pts)
            count += 1
        return count

    def _is_entry_point(self, packet: Any) -> bool:
        """An H.264 keyframe other than an IDR picture may be followed by references to the pictures before it."""
        if not packet.is_keyframe or self._codec != "h264":
            return packet.is_keyframe
        try:
            return bool(av.BitStreamFilterContext(_IDR_FILTER, self._stream).filter(av.Packet(packet)))
        except av.FFmpegError:
            return False

    def _skip_to(self, keyframe: Any) -> None:
        """The leading pictures of an HEVC keyframe are skipped too, since they may depend on the previous GOP."""
        index = self._pending.index(keyframe)
        skipped, remaining, self._pending = self._pending[:index], self._pending[index:], []
        for packet in remaining:
            is_leading = self._codec == "hevc" and packet.pts < keyframe.pts and not packet.is_discard
            (skipped if is_leading else self._pending).append(packet)
        for packet in skipped:
            if not packet.is_discard:
                heapq.heappush(self._skipped_pts, packet.pts)

    def _process_frame(self, packet: Any, is_required: bool) -> Iterator[Any]:
        """Call it in display order, so that every earlier sample has already left `_pending`."""
        if packet in self._pending[1:] and self._is_entry_point(packet):
            yield None  # Flushing can reveal damage.
            if not self._is_damaged():
                self._skip_to(packet)
        # B-frames before a sample are stored after it. They are decoded too, since they count toward its index.
        while is_required and any(other.pts <= packet.pts for other in self._pending):
            yield self._pending.pop(0)
        while len(self._pending) > _MAX_PENDING_PACKETS:
            yield self._pending.pop(0)

    def select_packets(self, packets: Iterator[Any], to_seconds: Callable[[int], Fraction]) -> Iterator[Any]:
        """Yield the packets to decode, and None where the decoder must be flushed. `to_seconds` converts a `pts`."""
        window: dict[int, Any] = {}  # By pts, until no packet can come before them in display order.
        min_pts, has_display_timestamps = None, not self._stream.codec_context.has_b_frames

        def process_next_frame() -> Iterator[Any]:
            packet = window.pop(min(window))
            is_sample = self._sampler.select_frame(to_seconds(packet.pts))
            # With B-frames, timestamps that never decrease may be in storage order, and then identify no frame.
            yield from self._process_frame(packet, is_sample or not has_display_timestamps)

        for packet in packets:
            self._pending.append(packet)
            if packet.pts is None or packet.is_corrupt or packet.has_sidedata("new_extradata") or self._is_damaged():
                break
            if min_pts is None:
                if not self._is_entry_point(packet):
                    break
                min_pts = packet.pts
            if packet.is_discard:  # An edit list hides its frame.
                continue
            is_reordered = packet.pts <= max(window, default=-math.inf)
            is_restart = packet.pts < min_pts or packet.pts in window or (is_reordered and packet.is_keyframe)
            if is_restart or to_seconds(packet.pts) < 0:
                break
            window[packet.pts], has_display_timestamps = packet, has_display_timestamps or is_reordered
            if len(window) > _MAX_REORDER_DEPTH:
                min_pts = min(window) + 1
                yield from process_next_frame()
        else:
            while window:
                yield from process_next_frame()
            if not self._is_damaged():
                return
        yield from self._pending
        yield from packets
