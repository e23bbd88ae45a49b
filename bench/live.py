"""Live latency: `Detector.stream` against `Detector.predict`, and `predict` on an MJPEG camera on loopback."""

import io
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import click
import numpy as np
from PIL import Image

from bench.parameters import EXISTING_PATH
from errnet_trt import Detector
from errnet_trt.cli.output import format_environment, format_table
from errnet_trt.images.preprocessing import load_upright_pixels
from errnet_trt.measure.environment import describe_environment
from errnet_trt.workflows.predict import predict

_FRAME_SIZE = 1280, 720


def _measure_latencies(frame: np.ndarray, model: Path, frame_count: int) -> list[float]:
    """Return the median latencies of `stream` and `predict` in ms. They alternate, each at two frames per second."""
    arrivals, stream_times, predict_times = [], [], []

    def generate_frames() -> Iterator[np.ndarray]:
        for _ in range(frame_count):
            time.sleep(0.25)
            arrivals.append(time.perf_counter())
            yield frame

    with Detector(model) as detector:
        for index, _ in enumerate(detector.stream(generate_frames(), batch=1)):
            stream_times.append(time.perf_counter() - arrivals[index])
            time.sleep(0.25)
            start = time.perf_counter()
            detector.predict(frame)
            predict_times.append(time.perf_counter() - start)
    return [1e3 * median(times) for times in (stream_times, predict_times)]


def _serve_mjpeg(listener: socket.socket, jpeg: bytes, rate: int, seconds: int) -> None:
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
    with listener.accept()[0] as connection, suppress(ConnectionError):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        start = time.perf_counter()
        for index in range(rate * seconds):
            time.sleep(max(0, start + index / rate - time.perf_counter()))
            connection.sendall(part)


def _measure_camera(jpeg: bytes, model: Path, rate: int, seconds: int, smooth: int) -> list[object]:
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as directory:
        threading.Thread(target=_serve_mjpeg, args=(listener, jpeg, rate, seconds), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        live = predict(url, model=model, objects=Path(directory, "objects.jsonl"), smooth=smooth, reconnect=0).live
    assert live and live.latency_ms
    ms = live.latency_ms
    return [rate, smooth, f"{live.fps:.1f}", f"{live.dropped} of {rate * seconds}", f"{ms.p50:.0f}", f"{ms.p99:.0f}"]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("image", type=EXISTING_PATH)
@click.argument("model", type=EXISTING_PATH)
@click.option("--seconds", default=5, help="Duration of each measurement.")
def main(image: Path, model: Path, seconds: int) -> None:
    frame = Image.fromarray(load_upright_pixels(image)).convert("RGB").resize(_FRAME_SIZE)
    stream_ms, predict_ms = _measure_latencies(np.asarray(frame), model, 2 * seconds)
    ratio = stream_ms / predict_ms
    click.echo(f"stream {stream_ms:.1f} ms, predict {predict_ms:.1f} ms: {ratio:.2f}×. Target: 1.3× at most.\n")
    frame.save(file := io.BytesIO(), "jpeg")
    cases = (10, 1), (10, 8), (30, 1)
    rows = [_measure_camera(file.getvalue(), model, rate, seconds, smooth) for rate, smooth in cases]
    headers = ["input FPS", "--smooth", "output FPS", "dropped", "p50 ms", "p99 ms"]
    click.echo(f"{format_table(headers, rows)}\n{format_environment(describe_environment())}")


if __name__ == "__main__":
    main()
