import json
import math
import os
import random
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from errnet_trt.errors import Refusal
from errnet_trt.inference.options import PredictOptions
from errnet_trt.results import writer
from errnet_trt.video import clips, sampling
from errnet_trt.workflows.predict import predict
from tests.results.test_recorder import create_pipe, read_lines
from tests.support.models import run_cli
from tests.support.streams import BEEP_INTERVAL, encode_clip, find_beeps, read_frame_times
from tests.video.test_clips import corrupt_packet, create_frame

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
X264 = "keyint=10:scenecut=0:bframes=3:b-adapt=0"
X265 = "log-level=none:pools=none:keyint=10:scenecut=0:bframes=3:b-adapt=0"
ENCODERS = {
    "h264": ("libx264", {"x264-params": X264}),
    "h264_no_b_frames": ("libx264", {"x264-params": f"{X264}:bframes=0"}),
    "h264_open_gop": ("libx264", {"x264-params": f"{X264}:open-gop=1"}),
    "h264_intra_refresh": ("libx264", {"x264-params": f"{X264}:intra-refresh=1"}),
    "h264_interlaced": ("libx264", {"x264-params": f"{X264}:interlaced=1"}),
    "hevc": ("libx265", {"x265-params": f"{X265}:open-gop=0:min-keyint=10:radl=2"}),
    "hevc_open_gop": ("libx265", {"x265-params": f"{X265}:open-gop=1"}),
    "vp9": ("libvpx-vp9", {"g": "10", "cpu-used": "8"}),
    "av1": ("libsvtav1", {"g": "10", "preset": "12"}),
    "mpeg4": ("mpeg4", {"g": "10", "bf": "2"}),
    "mjpeg": ("mjpeg", {}),
}


def write_panning_clip(name, encoder_name="h264", times=range(0, 2400, 40)):
    """`times` are milliseconds. Every frame differs, and is predicted from its neighbors."""
    codec, options = ENCODERS[encoder_name]
    image = create_frame(0)
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.time_base = encoder.time_base = Fraction(1, 25 if name.endswith("avi") else 1000)
        for index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.roll(image, index, 1), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def remux_clip(source, name, edit_packets):
    with av.open(source) as container, av.open(name, "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        for packet in edit_packets([packet for packet in container.demux() if packet.size]):
            packet.stream = stream
            output.mux(packet)


def read_clip(name, every=None):
    """Return each frame's index, exact time and pixel checksum, and the clip's error message."""
    with clips.open_clip(Path(name)) as clip:
        frames = [
            (frame.index, frame.pts * frame.time_base, zlib.crc32(frame.load_pixels()))
            for frame in clip.read_frames(every=every)
        ]
    return frames, clip.error_message


def select_samples(frames, every):
    interval = Fraction(str(every))
    multiples = [count * interval for count in range(frames[-1][1] // interval + 1)]
    return sorted({next(frame for frame in frames if frame[1] >= multiple) for multiple in multiples})


def assert_samples_match_full_decode(name, seed=0):
    frames, error_message = read_clip(name)
    generator = random.Random(seed)
    for every in [0.03, 0.1, 0.4, 100, *(generator.randint(50, 1500) / 1000 for _ in range(5))]:
        assert read_clip(name, every) == (select_samples(frames, every), error_message), every


@pytest.fixture
def decoded_indices(monkeypatch):
    """The frames that the decoder returned, by their index at 25 frames a second."""
    indices, decode_frames = [], clips.Clip._decode_frames

    def record_frames(clip):
        for frame in decode_frames(clip):
            indices.append(round(frame.pts * clip.time_base * 25))
            yield frame

    monkeypatch.setattr(clips.Clip, "_decode_frames", record_frames)
    return indices


@pytest.mark.parametrize("encoder_name", ENCODERS)
def test_samples_match_full_decode_at_constant_and_variable_rate(encoder_name):
    generator = random.Random(encoder_name)
    write_panning_clip("a.mp4", encoder_name)
    write_panning_clip(
        "a.mkv", encoder_name, np.cumsum(generator.choices([17, 33, 40, 300], [3, 3, 3, 1], k=60)).tolist()
    )
    for name in ("a.mp4", "a.mkv"):
        assert_samples_match_full_decode(name, generator.random())


@pytest.mark.parametrize("encoder_name", ["h264", "h264_no_b_frames"])
@pytest.mark.parametrize("name", ["a.avi", "a.h264", "a.ts", "a.flv"])
def test_samples_match_full_decode_in_other_containers(name, encoder_name):
    write_panning_clip(name, encoder_name)
    assert_samples_match_full_decode(name)


@pytest.mark.parametrize("name", ["plain.mp4", "mirrored.mp4", "hdr10.mov", "b_frames.avi", "repeats_at_end.avi"])
def test_samples_match_full_decode_of_real_world_files(shared_directory, name):
    frames, _ = read_clip(path := shared_directory / "inputs/video" / name)
    assert read_clip(path, 0.25) == ([frames[0], frames[3], frames[5]], "")


@pytest.mark.parametrize("encoder_name", ["h264", "hevc_open_gop"])
def test_samples_match_full_decode_of_edited_clips(encoder_name):
    def hide_first_frames(packets):
        for packet in packets:
            packet.pts, packet.dts = (value - round(0.52 / packet.time_base) for value in (packet.pts, packet.dts))
        return packets

    def use_storage_order(packets):
        for packet, pts in zip(packets, sorted(packet.pts for packet in packets)):
            packet.pts = packet.dts = pts
        return packets

    write_panning_clip("a.mp4", encoder_name)
    write_panning_clip("a.ts", encoder_name)
    remux_clip("a.mp4", "trimmed.mp4", hide_first_frames)
    remux_clip("a.mp4", "storage_order.mp4", use_storage_order)
    data = Path("a.ts").read_bytes()
    Path("joined.ts").write_bytes(data * 2)
    Path("cut.ts").write_bytes(data[len(data) // 188 // 4 * 188 :])
    for name in ("trimmed.mp4", "storage_order.mp4", "joined.ts", "cut.ts"):
        assert_samples_match_full_decode(name)


@pytest.mark.parametrize(
    ("encoder_name", "expected"),
    [
        ("h264_no_b_frames", [0, *range(20, 26), 50]),
        ("h264", [0, 20, 21, 22, 23, 24, 25, 26, 28, 50]),
        ("hevc_open_gop", None),
        ("vp9", [0, *range(20, 26), 50]),
        ("mjpeg", [0, 25, 50]),
    ],
)
def test_only_packets_from_a_keyframe_to_a_sample_are_decoded(decoded_indices, encoder_name, expected):
    write_panning_clip("a.mp4", encoder_name)
    read_clip("a.mp4", 1)
    if expected:
        assert decoded_indices == expected
    else:  # The encoder chooses the B-frames around the sample.
        assert {0, 20, 25, 50} <= set(decoded_indices) <= {0, *range(20, 30), 50}


def test_long_gop_is_decoded_instead_of_buffered(decoded_indices, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_PENDING_PACKETS", 20)
    write_panning_clip("a.mp4", "h264_intra_refresh")
    read_clip("a.mp4", 100)
    assert len(decoded_indices) == 60 - 20


def test_corrupt_sample_is_reported_and_replaced_by_the_next_intact_frame():
    write_panning_clip("a.mp4", "h264_no_b_frames")
    corrupt_packet("a.mp4", 20)
    samples, error_message = read_clip("a.mp4", 1)
    assert samples == select_samples(read_clip("a.mp4")[0], 1)
    assert [seconds * 25 for _, seconds, _ in samples] == [0, 30, 50] and "corrupt frames" in error_message


def test_truncation_after_the_last_sample_is_reported():
    write_panning_clip("a.mkv")
    os.truncate("a.mkv", Path("a.mkv").stat().st_size * 2 // 3)
    assert "is truncated" in read_clip("a.mkv", 100)[1]


def test_videos_keep_the_source_times_duration_and_audio(small_graph_path):
    Path("a.mp4").write_bytes(encode_clip("mp4", audio="aac"))
    run_cli("predict a.mp4 --every 0.7 --out out --save mask,overlay --objects o.jsonl")
    assert [(line["frame"], line["seconds"]) for line in read_lines("o.jsonl")] == [(0, 0), (18, 0.72)]
    assert find_beeps("out/a.overlay.mp4") == pytest.approx(np.array([BEEP_INTERVAL]), abs=0.02)
    for name in ("out/a.mp4", "out/a.overlay.mp4"):
        assert read_frame_times(name) == pytest.approx([0, 0.72])
        with av.open(name) as container:
            assert container.streams.video[0].duration * container.streams.video[0].time_base == 1


def test_resume_skips_only_results_of_the_same_interval(small_graph_path):
    write_panning_clip("a.mp4")
    assert [predict("a.mp4", "out", every=every, resume=True).written for every in (1, 1.0, 2)] == [1, 0, 1]
    assert "every" not in PredictOptions().get_result_settings()


def test_resume_continues_after_the_last_journaled_sample(small_graph_path, monkeypatch):
    indices, render_frame = [], writer.render_frame
    write_panning_clip("a.mp4")
    predict("a.mp4", objects="o.jsonl", every=0.5)
    expected = read_lines("o.jsonl")
    (journal_path,) = (path for path in Path().iterdir() if "journal" in path.name)
    lines = journal_path.read_text().splitlines(keepends=True)
    record_indices = [index for index, line in enumerate(lines) if "record" in json.loads(line)]
    journal_path.write_text("".join(lines[: record_indices[2]]))
    Path("o.jsonl").unlink()
    monkeypatch.setattr(writer, "render_frame", lambda *args: indices.append(args[1].index) or render_frame(*args))
    predict("a.mp4", objects="o.jsonl", every=0.5, resume=True)
    assert read_lines("o.jsonl") == expected and sorted(indices) == [25, 38, 50]


def test_live_source_is_sampled(small_graph_path):
    summary = predict(create_pipe(encode_clip("matroska")), "out", objects="o.jsonl", every=0.3).live
    assert [line["frame"] for line in read_lines("o.jsonl")] == [0, 8, 15, 23] and not summary.dropped
    assert read_frame_times(*summary.files) == pytest.approx([0, 0.32, 0.6, 0.92])


@pytest.mark.parametrize("every", [0, -1, math.nan, math.inf])
def test_invalid_interval_is_rejected(every):
    with pytest.raises(Refusal, match="every must be a finite number"):
        predict("a.mp4", "out", every=every)
