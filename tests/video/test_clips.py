import json
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from errnet_trt import Detector
from errnet_trt.datasets.synthetic import generate_synthetic_image
from errnet_trt.video import clips
from errnet_trt.workflows.predict import predict
from tests.support.media import to_hdr_signal
from tests.support.models import run_cli

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
VARIABLE_RATE_TIMES = [0, 40, 80, 200, 240, 500, 533, 566]


IMAGES = [Image.fromarray(generate_synthetic_image(seed)[0]) for seed in range(4)]


def create_frame(index, size=(96, 64)):
    return np.asarray(IMAGES[index % 4].resize(size))


def write_clip(
    name,
    times=VARIABLE_RATE_TIMES,
    size=(96, 64),
    matrix=None,
    codec="libx264",
    options=None,
    codec_options=None,
    hdr_transfer=None,
):
    """`times` are milliseconds."""
    with av.open(name, "w", options=options or {}) as container:
        stream = container.add_stream(
            codec, 25, {"crf": "10"} | (codec_options or {}) if codec == "libx264" else codec_options or {}
        )
        encoder = stream.codec_context
        encoder.width, encoder.height = size
        encoder.pix_fmt = {"mjpeg": "yuvj420p"}.get(codec, "yuv444p" if size[0] % 2 else "yuv420p")
        stream.time_base = encoder.time_base = Fraction(1, 25 if name.endswith("avi") else 1000)
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        if hdr_transfer:
            encoder.pix_fmt, encoder.color_primaries, encoder.colorspace, encoder.color_trc = (
                "yuv444p10le",
                9,
                9,
                hdr_transfer,
            )
        for index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(create_frame(index, size), "rgb24")
            if hdr_transfer:
                signal = np.rint(to_hdr_signal(create_frame(index, size), hdr_transfer) * 65535).astype(np.uint16)
                frame = av.VideoFrame.from_ndarray(signal, "rgb48le").reformat(format=encoder.pix_fmt, dst_colorspace=9)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_clip(name):
    """Return the frame times in milliseconds, the frames' pixels, and the clip's error message."""
    with clips.open_clip(Path(name)) as clip:
        decoded = [(round(1000 * frame.pts * clip.time_base), frame.load_pixels()) for frame in clip.read_frames()]
    return [time for time, _ in decoded], [pixels for _, pixels in decoded], clip.error_message


def measure_error(pixels, expected):
    return np.abs(pixels.astype(int) - expected).mean()


def decode_frames(name):
    with av.open(name) as container:
        return [
            (frame.time, np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90))
            for frame in container.decode(video=0)
        ]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.MOV", {"matrix": (0, 1, -1, 0)}),
        ("a.mkv", {"size": (95, 63)}),
        ("a.avi", {"codec": "mpeg4", "times": range(0, 200, 40)}),
    ],
)
def test_output_preserves_frame_count_timing_and_rotation(small_graph_path, name, options):
    write_clip(name, **options)
    run_cli(f"predict {name} --out out --save mask,overlay --objects o.jsonl")
    source, masks, overlays = decode_frames(name), decode_frames("out/a.mp4"), decode_frames("out/a.overlay.mp4")
    for output in (masks, overlays):
        assert [time for time, _ in output] == pytest.approx([time for time, _ in source], abs=1e-3)
        assert output[0][1].shape == source[0][1].shape
    for expected, (_, mask) in zip(Detector().predict([image for _, image in source]), masks):
        assert np.abs(mask[:, :, 0] - expected * 255).mean() < 4
    assert [json.loads(line)["frame"] for line in Path("o.jsonl").read_text().splitlines()] == list(range(len(source)))


@pytest.mark.parametrize(
    ("matrix", "transpose"),
    {
        (1, 0, 0, 1): None,
        (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
        (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
        (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
        (0, 1, -1, 0): Image.Transpose.ROTATE_270,
        (0, -1, 1, 0): Image.Transpose.ROTATE_90,
        (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
        (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    }.items(),
)
def test_display_matrix_is_applied(matrix, transpose):
    write_clip("a.mp4", [0], matrix=matrix)
    expected = create_frame(0) if transpose is None else Image.fromarray(create_frame(0)).transpose(transpose)
    assert measure_error(read_clip("a.mp4")[1][0], expected) < 4


@pytest.mark.parametrize("transfer", [16, 18])
def test_tone_mapped_hdr_matches_sdr(transfer):
    write_clip("a.mov", [0], hdr_transfer=transfer)
    assert (
        measure_error(read_clip("a.mov")[1][0], create_frame(0))
        < 5
        < measure_error(decode_frames("a.mov")[0][1], create_frame(0))
    )


@pytest.mark.parametrize("name", ["a.avi", "a.h264", "a.ts", "a.flv", "a.mkv"])
def test_reordered_or_missing_timestamps(name):
    write_clip(name, range(0, 800, 40), codec_options={"x264-params": "bframes=3:b-adapt=0:scenecut=0"})
    times, images, error_message = read_clip(name)
    assert (times, error_message) == (list(range(0, 800, 40)), "")
    assert all(measure_error(pixels, create_frame(index)) < 5 for index, pixels in enumerate(images))


def test_timestamps_increase_across_concatenated_recordings():
    write_clip("a.ts", range(0, 200, 40))
    Path("both.ts").write_bytes(Path("a.ts").read_bytes() * 2)
    assert read_clip("both.ts")[0] == list(range(0, 400, 40))


OPEN_GOP = {"x265-params": "log-level=none:keyint=8:min-keyint=8:scenecut=0:repeat-headers=1:open-gop=1"}


def test_stream_starting_between_keyframes_is_not_corrupt():
    write_clip("a.ts", range(0, 1200, 40), codec="libx265", codec_options=OPEN_GOP)
    data = Path("a.ts").read_bytes()
    Path("a.ts").write_bytes(data[len(data) // 188 // 3 * 188 :])
    times, _, error_message = read_clip("a.ts")
    assert not error_message and len(times) in (14, 22) and set(np.diff(times)) == {40}


def test_open_gop_recovers_at_next_keyframe():
    write_clip("a.mp4", range(0, 1200, 40), codec="libx265", codec_options=OPEN_GOP)
    with av.open("a.mp4") as container, Path("a.mp4").open("r+b") as file:
        file.seek(list(container.demux())[2].pos)
        file.write(b"\xff" * 4)
    times, _, error_message = read_clip("a.mp4")
    assert "corrupt" in error_message and times[0] == 0 and times[-22:] == list(range(320, 1200, 40))


def test_empty_chunks_repeat_a_frame():
    write_clip("a.avi", [0, 40, 400, 440], codec="mjpeg")
    assert read_clip("a.avi")[::2] == ([0, 40, 400, 440], "")


@pytest.mark.parametrize("name", ["plain.mp4", "mirrored.mp4", "hdr10.mov", "b_frames.avi", "repeats_at_end.avi"])
def test_real_world_files(shared_directory, name):
    times, images, error_message = read_clip(shared_directory / "inputs/video" / name)
    assert (times, error_message) == ([0, 100, 200, 300, 400, 500], "")
    assert all(measure_error(pixels, Image.open(shared_directory / "inputs/clean.png")) < 4 for pixels in images)


def corrupt_packet(name, index):
    with av.open(name) as container:
        packet = bytes([packet for packet in container.demux() if packet.size][index])
    middle = len(packet) // 2
    corrupted = packet[:middle] + (b"\xff\xd9" + b"\xff" * middle)[: len(packet) - middle]
    Path(name).write_bytes(Path(name).read_bytes().replace(packet, corrupted, 1))


@pytest.mark.parametrize(
    ("name", "codec", "lost_indices"),
    [("a.avi", "mjpeg", [5]), ("a.mp4", "libx264", [5, 6, 7]), ("a.mkv", "mpeg4", [5, 6, 7])],
)
def test_intact_frames_are_written_and_corrupt_frames_reported(small_graph_path, name, codec, lost_indices):
    no_scene_cuts = {"mpeg4": {"sc_threshold": "1000000000"}, "libx264": {"sc_threshold": "0"}}.get(codec, {})
    write_clip(name, range(0, 480, 40), codec=codec, codec_options={"g": "4", "bf": "0", **no_scene_cuts})
    original = Path(name).read_bytes()
    corrupt_packet(name, 5)
    for _ in range(2):
        assert f"{len(lost_indices)} corrupt frame" in run_cli(f"predict {name} --out out --resume", 1).stderr
    assert read_clip("out/a.mp4")[0] == [40 * index for index in range(12) if index not in lost_indices]
    Path(name).write_bytes(original)
    assert predict(name, "out").written == 1


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_truncated_clip_is_reported_and_partially_written(small_graph_path, name, options):
    write_clip(name, range(0, 1200, 40), codec="mpeg4", options=options)
    os.truncate(name, Path(name).stat().st_size * 2 // 3)
    assert "truncated" in run_cli(f"predict {name} --out out --objects o.jsonl", 1).stderr
    assert 5 < len(decode_frames("out/a.mp4")) == len(Path("o.jsonl").read_text().splitlines()) < 25


def test_clip_without_index_is_reported_and_writes_no_output(small_graph_path):
    write_clip("a.mp4")
    os.truncate("a.mp4", Path("a.mp4").stat().st_size // 2)
    assert "truncated" in run_cli("predict a.mp4 --out out --objects o.jsonl", 1).stderr
    assert not list(Path("out").glob("*")) and not Path("o.jsonl").read_text()


def test_directory_clips_are_processed_and_resume_rejects_changed_clip(small_graph_path):
    Path("in").mkdir()
    for name in ("a.ts", "b.3gp", "c.flv"):
        write_clip(f"in/{name}", [0, 40])
    assert predict("in", "out").written == 3
    write_clip("in/a.ts", [0, 40, 80])
    (error_message,) = predict("in", "out", resume=True).failed
    assert "another file" in error_message and len(decode_frames("out/a.mp4")) == 2


def test_resume_in_input_directory_does_not_overwrite_clip(small_graph_path):
    write_clip("a.mp4")
    original = Path("a.mp4").read_bytes()
    assert [predict("a.mp4", ".", resume=True).written for _ in range(2)] == [1, 0]
    assert Path("a.mp4").read_bytes() == original and len(decode_frames("a.mp4.mp4")) == len(VARIABLE_RATE_TIMES)


def test_cutout_is_unsupported_for_clips(shared_directory, small_graph_path):
    command = f"predict {shared_directory}/inputs/video/plain.mp4 --out out --save"
    assert "no alpha" in run_cli(f"{command} cutout", 1).stderr
    assert "gets no cutout" in run_cli(f"{command} cutout,mask").stderr
    assert [path.name for path in Path("out").iterdir()] == ["plain.mp4"]
    assert "1 already done" in run_cli(f"{command} cutout,mask --resume").stdout


def test_piped_avi_timestamps_match_file(shared_directory):
    with clips.open_clip(path := shared_directory / "inputs/video/b_frames.avi") as clip:
        expected = [frame.seconds for frame in clip.read_frames()]
    with av.open(path) as container:
        assert [frame.seconds for frame in clips.Clip("-", container, is_live=True).read_frames()] == expected
