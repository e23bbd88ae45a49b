import base64
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errnet_trt.backends.onnxruntime.runner import OnnxRunner
from errnet_trt.errors import Refusal
from errnet_trt.system.parallel import map_eagerly
from errnet_trt.video import feed, sources
from errnet_trt.video.sources import LiveSource, parse_live_source
from errnet_trt.workflows.build import build
from errnet_trt.workflows.predict import predict
from tests.support.models import run_cli
from tests.support.streams import (
    BEEP_INTERVAL,
    FRAME_RATE,
    encode_clip,
    encode_mjpeg_part,
    find_beeps,
    read_frame_times,
    serve_http_camera,
    serve_rtsp_camera,
)

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
MJPEG = "Content-Type: multipart/x-mixed-replace; boundary=frame\r\n"
PREDICT = [sys.executable, "-m", "errnet_trt", "predict"]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def create_pipe(data, name="pipe"):
    os.mkfifo(name)
    os.link(name, alias := Path(f".{uuid4()}").absolute())  # The test may unlink `name` before the writer opens it.
    threading.Thread(target=alias.write_bytes, args=[data], daemon=True).start()
    return name


def throttle_chunks(chunks, seconds=1 / FRAME_RATE):
    for chunk in chunks:
        yield chunk
        time.sleep(seconds)


@pytest.fixture
def slow_model(small_graph_path, monkeypatch):
    """A model slow enough that queued frames exceed `MAX_FRAME_AGE_SECONDS`."""
    run = OnnxRunner._run
    monkeypatch.setattr(OnnxRunner, "_run", lambda *args: time.sleep(0.02) or run(*args))
    monkeypatch.setattr(feed, "MAX_FRAME_AGE_SECONDS", 0.001)
    monkeypatch.setattr(feed, "_MAX_QUEUE_SIZE", 2)


@pytest.mark.parametrize(
    ("container_format", "codec"), [("mpegts", "libx264"), ("matroska", "libx264"), ("avi", "mjpeg")]
)
def test_pipe_drops_no_frame_and_matches_a_file(slow_model, container_format, codec):
    Path("clip.mkv").write_bytes(data := encode_clip(container_format, 8, codec))
    predict("clip.mkv", "file", objects="file.jsonl", threshold=0.2, smooth=3)
    summary = predict(create_pipe(data), "out", objects="pipe.jsonl", threshold=0.2, smooth=3).live
    assert (summary.frames, summary.dropped, summary.problems) == (8, 0, ())
    assert read_lines("pipe.jsonl") == [
        {key: value for key, value in line.items() if key != "sha256"} | {"source": "pipe"}
        for line in read_lines("file.jsonl")
    ]
    assert read_frame_times(*summary.files) == pytest.approx(np.arange(8) / FRAME_RATE)
    assert 20 <= summary.latency_ms.p50 < summary.latency_ms.p99 and 0 < summary.fps < 50


@pytest.mark.full
def test_frames_stay_in_order_on_a_fake_gpu(small_graph_path, fake_gpu):
    build()
    Path("clip.mkv").write_bytes(data := encode_clip("matroska", 12))
    for name in ("clip.mkv", create_pipe(data)):
        assert "engine" in predict(name, objects=f"{name}.jsonl", smooth=3).ran_on
    expected, scores = ([line["score"] for line in read_lines(f"{name}.jsonl")] for name in ("clip.mkv", "pipe"))
    assert scores == pytest.approx(expected, abs=2e-3) and np.ptp(expected) > 0.01


def test_live_stream_drops_oldest_frames_and_http_file_drops_none(slow_model):
    data = encode_clip("matroska", 12)
    with serve_http_camera([data]) as address:
        summary = predict(f"http://{address}/live", "out", objects="a.jsonl", reconnect=0).live
    frame_indices = [line["frame"] for line in read_lines("a.jsonl")]
    assert (
        summary.dropped > 0
        and summary.frames + summary.dropped == 12
        and frame_indices[-1] == 11
        and not summary.problems
    )
    assert read_frame_times(*summary.files) == pytest.approx(np.array(frame_indices) / FRAME_RATE, abs=1e-3)
    with serve_http_camera([data], headers=f"Content-Length: {len(data)}\r\n") as address:
        summary = predict(f"http://{address}/clip.mkv", "out").live
    assert (summary.frames, summary.dropped, summary.problems) == (12, 0, ())


def test_reconnects_after_disconnect_and_stall_and_redacts_the_password(small_graph_path, monkeypatch):
    def generate_then_stall():
        yield from throttle_chunks(map(encode_mjpeg_part, range(3)))
        time.sleep(5)

    monkeypatch.setattr(feed, "READ_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(feed, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(feed, "MAX_FRAME_AGE_SECONDS", 60)
    requests, bodies = (
        [],
        [
            throttle_chunks(map(encode_mjpeg_part, range(3))),
            [],
            generate_then_stall(),
            throttle_chunks(map(encode_mjpeg_part, range(3))),
        ],
    )
    with serve_http_camera(*bodies, headers=MJPEG, requests=requests) as address:
        url = f"http://admin:hunter2@{address}/cam?key=hunter2"
        output = run_cli(f"predict {url} --out out --objects objects.jsonl --reconnect 0.4", 1).output
    assert "9 frames done, 0 dropped, 2 reconnections" in output and "did not reconnect" in output
    assert "frames a second" in output and "p99" in output and "GET /cam?key=hunter2 HTTP/1.1" in requests
    (recording,) = Path("out").iterdir()
    records = read_lines("objects.jsonl")
    assert [(line["source"], line["frame"]) for line in records] == [(f"http://{address}/cam", n) for n in range(9)]
    assert read_frame_times(recording) == pytest.approx([line["seconds"] for line in records], abs=1e-3)
    assert records[6]["seconds"] - records[5]["seconds"] > 0.4
    assert b"hunter2" not in f"{output}{recording}{records}".encode() + recording.read_bytes()


def test_rtsp_authenticates_with_url_credentials(small_graph_path):
    with serve_rtsp_camera(encode_clip("mpegts", 12), base64.b64encode(b"admin:hunter2").decode()) as address:
        summary = predict(f"rtsp://admin:hunter2@{address}/cam", "out", reconnect=0).live
        assert summary.source == f"rtsp://{address}/cam" and summary.frames + summary.dropped >= 11
        assert len(read_frame_times(*summary.files)) == summary.frames
        output = run_cli(f"predict rtsp://admin:hunter3@{address}/cam --out refused", 1).output
    assert "401" in output and "hunter" not in output and not list(Path().glob("refused/*"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_checks_the_certificate(small_graph_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    )
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("cert", "key")
    with serve_http_camera([encode_clip("matroska", 3)], tls=tls) as address:
        with pytest.raises(Refusal, match="cannot be read"):
            predict(f"https://{address}/", "out", reconnect=0)
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        assert predict(f"https://{address}/", "out", reconnect=0).live.frames


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(
    st.text("@/?#:&=%x ", max_size=4),
    st.sampled_from(["u:{}@cam/a", "u:{}@cam/a?b=c@d", "cam/a?token={}", "cam/user=u_password={}_channel=1"]),
)
def test_source_name_contains_no_part_of_the_password(middle, template):
    source = parse_live_source(["rtsp://" + template.format(f"SECRET{middle}SECRET")])
    assert "SECRET" not in f"{source} {source!r} {source.stem}"


def test_errors_preserve_files_and_redact_the_password(small_graph_path):
    Path("objects.jsonl").write_text("earlier")
    os.mkfifo("unread")
    with serve_http_camera() as address:
        for arguments, cause in [
            (f"ftp://u:hunter2@{address}/a", "not one of rtsp"),
            (f"a.jpg http://u:hunter2@{address}/a", "only input"),
            (f"http://u:hunter2@{address}/a", "Check the source"),
            ("unread --resume", "Omit --resume"),
            ("unread --save cutout", "no alpha"),
            ("unread --objects objects.jsonl", "--overwrite"),
            (create_pipe(b"no video here"), "MPEG-TS"),
            ("9999", "no camera 9999"),
        ]:
            output = run_cli(f"predict {arguments} --out out", 1).stderr
            assert cause in output and "hunter2" not in output
    assert Path("objects.jsonl").read_text() == "earlier" and not list(Path().glob("out/*"))
    Path("0").mkdir()
    assert parse_live_source(["0"]) is parse_live_source(["0", "9999", "unread"]) is None
    assert parse_live_source([Path("rtsp://u:hunter2@cam/a")]).name == "rtsp://cam/a"


def test_camera_is_read_as_a_device(small_graph_path, monkeypatch):
    """FFmpeg's test pattern replaces the camera."""
    pattern = LiveSource("camera 0", "camera0", "testsrc=size=96x64:duration=0.2", {}, "lavfi")
    monkeypatch.setattr(sources, "_create_camera_source", lambda index: pattern)
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    runs = [predict("0", "out", reconnect=0).live for _ in range(2)]
    assert [summary.frames + summary.dropped for summary in runs] == [5, 5]
    assert [str(*summary.files) for summary in runs] == ["out/camera0-now.mp4", "out/camera0-now-2.mp4"]


def test_truncated_pipe_keeps_its_frames_and_fails(small_graph_path):
    data = encode_clip("matroska", 2 * FRAME_RATE)
    assert "truncated" in run_cli(f"predict {create_pipe(data[: len(data) // 4])} --out out", 1).stderr
    assert read_frame_times(*Path("out").iterdir())


@pytest.mark.full
def test_audio_continues_across_a_reconnection(small_graph_path, monkeypatch):
    monkeypatch.setattr(feed, "_RETRY_SECONDS", 0.02)
    clips = [
        encode_clip("mpegts", audio="aac", start=start, sample_rate=rate) for start, rate in ((9, 8000), (3, 48000))
    ]
    with serve_http_camera(*([clip] for clip in clips)) as address:
        summary = predict(f"http://{address}/", "out", save=["overlay"], objects="a.jsonl", reconnect=0.1).live
    second_start = read_lines("a.jsonl")[-1]["seconds"] - (FRAME_RATE - 1) / FRAME_RATE
    assert find_beeps(*summary.files) == pytest.approx(
        np.add([BEEP_INTERVAL], [[0], [second_start]]) - read_frame_times(*summary.files)[0], abs=0.06
    )


@pytest.mark.full
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_records_are_flushed_per_frame_and_signals_leave_a_playable_file(small_graph_path, signal_number):
    command = [*PREDICT, "-", "--objects", "-", "--out", "out", "--save", "mask,overlay"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        (watchdog := threading.Timer(60, process.kill)).start()
        camera = av.open(process.stdin.raw, "w", "nut", container_options={"flush_packets": "1"})
        with suppress(BrokenPipeError), camera as container:
            stream = container.add_stream("rawvideo", 2, width=96, height=64)
            for index in range(6):
                container.mux(stream.encode(av.VideoFrame(96, 64)))
                assert json.loads(process.stdout.readline())["frame"] == index
            process.send_signal(signal_number)
            status = process.wait()
            watchdog.cancel()
        output = process.stderr.read().decode()
    frame_counts = [len(read_frame_times(path)) for path in Path("out").iterdir()]
    if signal_number == signal.SIGKILL:
        assert len(frame_counts) == 2 and min(frame_counts) >= 2
    else:
        assert status == 0 and frame_counts == [6, 6] and "6 frames done" in output and "Traceback" not in output


def test_eager_map_yields_immediately_and_bounds_prefetch():
    semaphore, actual = threading.Semaphore(0), []

    def generate_items():
        for index in range(5):
            yield index
            assert semaphore.acquire(timeout=10)
        raise KeyError

    with pytest.raises(KeyError):
        for result in map_eagerly(str, generate_items(), 3):
            actual.append(result)
            semaphore.release()
    assert actual == list("01234")
    results = map_eagerly(str, source := count(), 3)
    assert next(results) == "0"
    results.close()
    assert next(source) <= 4


def test_clip_records_are_printed_before_the_last_frame_runs(small_graph_path, capsys, monkeypatch):
    Path("clip.mkv").write_bytes(encode_clip("matroska", 24))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # So that few frames are in flight.
    outputs, run = [], OnnxRunner._run
    monkeypatch.setattr(OnnxRunner, "_run", lambda *args: outputs.append(capsys.readouterr().out) or run(*args))
    predict("clip.mkv", objects="-", batch=1)
    assert '"frame": 10,' in "".join(outputs)


def test_stall_advances_seconds_by_its_full_duration(small_graph_path, monkeypatch):
    """The demuxer holds back an MPEG-TS stream's last frame until the read times out."""

    def generate_clip_then_silence():
        yield encode_clip("mpegts", FRAME_RATE)
        time.sleep(4)

    monkeypatch.setattr(feed, "READ_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(feed, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(feed, "MAX_FRAME_AGE_SECONDS", 60)
    with serve_http_camera(generate_clip_then_silence(), [encode_clip("mpegts", 3)]) as address:
        predict(f"http://{address}/", objects="a.jsonl", reconnect=0.1)
    assert np.diff([line["seconds"] for line in read_lines("a.jsonl")]).max() > 1.5


def test_full_output_disk_is_named_and_the_list_is_kept(small_graph_path, monkeypatch):
    open_container = av.open

    def open_on_full_disk(name, mode="r", *arguments, **options):
        return open_container("/dev/full" if mode == "w" else name, mode, *arguments, **options)

    source = create_pipe(encode_clip("matroska", 2 * FRAME_RATE))
    monkeypatch.setattr(av, "open", open_on_full_disk)
    stderr = run_cli(f"predict {source} --out out --objects o.jsonl", 1).stderr
    assert "Cannot write out/pipe-" in stderr and "No space" in stderr and "--out" in stderr and "o.jsonl" not in stderr
    assert read_lines("o.jsonl")
