"""Clips with audio, and fake cameras that stream them on the loopback interface."""

import io
import socketserver
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from errnet_trt.datasets.synthetic import generate_synthetic_image

FRAME_RATE = 25
BEEP_INTERVAL = 0.4, 0.6
"""Start and end, in seconds from the first frame."""


def create_frame(index):
    return np.asarray(Image.fromarray(generate_synthetic_image(index % 4)[0]).resize((96, 64)))


def encode_clip(format, frame_count=FRAME_RATE, codec="libx264", audio=None, sample_rate=48_000, start=0):
    """`audio` is a codec name. The first frame's timestamp is `start` seconds."""
    images = [create_frame(index) for index in range(4)]
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(
            codec, FRAME_RATE, {"tune": "zerolatency", "g": "5"} if codec == "libx264" else {}
        )
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio_stream = audio and container.add_stream(audio, sample_rate, layout="mono")
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(images[index % 4], "rgb24")
            frame.pts, frame.time_base = start * FRAME_RATE + index, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
            if audio_stream:
                times = index / FRAME_RATE + np.arange(sample_rate // FRAME_RATE) / sample_rate
                wave = (
                    0.5 * np.sin(2 * np.pi * 440 * times) * ((BEEP_INTERVAL[0] <= times) & (times < BEEP_INTERVAL[1]))
                )
                block = av.AudioFrame.from_ndarray(np.float32([wave]), "fltp", "mono")
                block.sample_rate, block.time_base = sample_rate, Fraction(1, sample_rate)
                block.pts = frame.pts * sample_rate // FRAME_RATE
                container.mux(audio_stream.encode(block))
        container.mux([*stream.encode(), *(audio_stream.encode() if audio_stream else ())])
    return file.getvalue()


def find_beeps(path):
    """Return the start and end of every beep, in seconds from the first frame."""
    with av.open(str(path)) as container:
        start = next(container.decode(video=0)).time
    with av.open(str(path)) as container:
        beep_times = np.concatenate(
            [
                frame.time - start + np.flatnonzero(np.abs(frame.to_ndarray()[0]) > 0.2) / frame.sample_rate
                for frame in container.decode(audio=0)
            ]
        )
    return [(part[0], part[-1]) for part in np.split(beep_times, np.flatnonzero(np.diff(beep_times) > 0.1) + 1)]


def read_frame_times(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


def encode_mjpeg_part(index):
    """Return a frame as an MJPEG multipart part."""
    Image.fromarray(create_frame(index)).save(file := io.BytesIO(), "jpeg")
    return b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (file.tell(), file.getvalue())


def _read_headers(reader):
    lines = []
    while line := reader.readline().decode().strip():
        lines.append(line)
    return lines


@contextmanager
def _run_server(handle_request, tls=None):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle_request(self.rfile, self.wfile)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def serve_http_camera(*bodies, headers="", requests=None, tls=None):
    """Send each connection the next of `bodies` (iterables of bytes), then status 503. Yields the address."""
    pending_bodies = list(bodies)

    def handle_request(reader, writer):
        (requests if requests is not None else []).extend(_read_headers(reader))
        if not pending_bodies:
            return writer.write(b"HTTP/1.0 503 Gone\r\n\r\n")
        writer.write(f"HTTP/1.0 200 OK\r\n{headers}\r\n".encode())
        for chunk in pending_bodies.pop(0):
            writer.write(chunk)

    return _run_server(handle_request, tls)


def serve_rtsp_camera(transport_stream, login):
    """Serve MPEG-TS over interleaved RTP to a client that sends the Basic credentials `login`."""
    description = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\na=control:track\r\n"
    replies = {
        "DESCRIBE": f"Content-Type: application/sdp\r\nContent-Length: {len(description)}\r\n\r\n{description}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }

    def handle_request(reader, writer):
        while lines := _read_headers(reader):
            method, sequence_header = lines[0].split()[0], next(line for line in lines if line.startswith("CSeq"))
            if f"Authorization: Basic {login}" not in lines:
                writer.write(
                    f'RTSP/1.0 401 No\r\n{sequence_header}\r\nWWW-Authenticate: Basic realm="x"\r\n\r\n'.encode()
                )
                continue
            writer.write((f"RTSP/1.0 200 OK\r\n{sequence_header}\r\n" + replies.get(method, "\r\n")).encode())
            if method == "PLAY":
                for index, offset in enumerate(range(0, len(transport_stream), 7 * 188)):
                    packet = (
                        b"\x80\x21" + index.to_bytes(2, "big") + bytes(8) + transport_stream[offset : offset + 7 * 188]
                    )
                    writer.write(b"$\0" + len(packet).to_bytes(2, "big") + packet)
                return

    return _run_server(handle_request)
