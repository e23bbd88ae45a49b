import hashlib
import io
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from starlette.datastructures import Headers

from errnet_trt.backends.base import NonFiniteOutput
from errnet_trt.backends.onnxruntime.runner import OnnxRunner
from errnet_trt.contract import SAVE_KINDS
from errnet_trt.graph.storage import save_graph
from errnet_trt.inference.latency import DynamicBatcher
from errnet_trt.inference.options import PredictOptions
from errnet_trt.runners import open_runner
from errnet_trt.serving.http import uploads
from errnet_trt.serving.http.access import AccessPolicy
from errnet_trt.system import install
from errnet_trt.workflows import serve
from errnet_trt.workflows.build import build
from tests.support.models import make_small_graph, make_synthetic_pixels, read_image_array, run_cli
from tests.support.server import open_connection, run_test_server, send_request

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=cut"}


def encode_form(*files):
    head = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
    return b"".join(head + file + b"\r\n" for file in files) + b"--cut--\r\n"


def open_stalled_request(url, length):
    """Send the headers of a request, but not its body of `length` bytes."""
    connection = open_connection(url)
    connection.request("POST", "/mask", headers={"Content-Length": length})
    return closing(connection)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_graph(make_small_graph(), path := tmp_path_factory.mktemp("model") / "small.onnx")
    return path


@pytest.fixture(scope="module")
def url(model):
    with run_test_server(model, max_mb=2) as url:
        yield url


@pytest.fixture
def photo():
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(make_synthetic_pixels(1)[0]).resize((150, 100)).save("a.jpg", exif=exif)
    return Path("a.jpg").read_bytes()


def test_responses_match_predict(url, model, photo):
    run_cli(f"predict a.jpg --model {model} --out m --save {','.join(SAVE_KINDS)} --objects o.jsonl --threshold 0.2")
    for kind in SAVE_KINDS:
        response = send_request(url, f"/mask?kind={kind}&threshold=0.2", photo)[1]
        assert np.array_equal(
            read_image_array(io.BytesIO(response)), read_image_array("m/a.png" if kind == "mask" else f"m/a.{kind}.png")
        )
    record = json.loads(send_request(url, "/objects?threshold=0.2", photo)[1])
    assert record["objects"] and {
        "source": "a.jpg",
        "sha256": hashlib.sha256(photo).hexdigest(),
        **record,
    } == json.loads(Path("o.jsonl").read_text())
    assert (record["width"], record["height"]) == (100, 150)
    assert json.loads(send_request(url, "/objects?threshold=0.2&min_area=15001", photo)[1])["objects"] == []


def test_every_upload_encoding_works_without_writing_to_disk(url, photo, monkeypatch):
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", lambda self: pytest.fail("written to disk"))
    expected = send_request(url, "/mask", photo)
    assert expected[0] == 200
    assert (
        send_request(url, "/mask", photo, {"Content-Type": "application/x-www-form-urlencoded"}) == expected
    )  # As curl sends.
    assert send_request(url, "/mask", iter([photo[:100], photo[100:]])) == expected
    assert send_request(url, "/mask", encode_form(photo + bytes(1_500_000)), FORM_HEADERS) == expected


def test_invalid_requests_return_400_with_the_cause(url, photo):
    for path, body, headers, cause in [
        ("/mask", b"", {}, "no photo"),
        ("/mask", str(Path("a.jpg").resolve()).encode(), {}, "is not one of JPEG"),
        ("/objects", f"{url}/health".encode(), {}, "is not one of JPEG"),
        ("/preview", photo[:-600], {}, "cannot be read"),
        ("/mask", encode_form(photo, photo), FORM_HEADERS, "Send one file"),
        ("/mask", photo, FORM_HEADERS, "Send one file"),
        ("/mask?threshold=nan", photo, {}, "threshold"),
        ("/mask?treshold=0.2", photo, {}, "treshold"),
        ("/mask?kind=draw", photo, {}, "cutout"),
    ]:
        status, response = send_request(url, path, body, headers)
        assert status == 400 and cause in json.loads(response)["detail"]


def test_oversized_body_is_rejected_before_it_is_sent(url):
    with open_stalled_request(url, 2_000_001) as connection:
        assert connection.getresponse().status == 413
    for body, headers in ((iter([bytes(1_000_001)] * 2), {}), (iter([encode_form(bytes(2_000_000))]), FORM_HEADERS)):
        status, response = send_request(url, "/mask", body, headers)
        assert status == 413 and b"2 MB" in response
    assert send_request(url, "/mask", bytes(30_000_000), {"Connection": "close"})[0] == 413  # As urllib sends.


def test_full_queue_returns_503_and_stalled_upload_408(model, photo, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT", 1)
    with run_test_server(model, queue=1) as url, open_stalled_request(url, 10) as connection:
        assert send_request(url, "/health")[0] == 200
        assert send_request(url, "/mask", photo)[0] == 503
        assert connection.getresponse().status == 408
        assert [send_request(url, "/mask", body)[0] for body in (b"broken", photo, photo)] == [400, 200, 200]


def test_health_and_openapi_schema(url):
    health = json.loads(send_request(url, "/health")[1])
    assert (health["status"], health["model"], health["device"]) == ("ok", "small.onnx", "CPU")
    paths = json.loads(send_request(url, "/openapi.json")[1])["paths"]
    assert set(paths) == {"/health", "/mask", "/objects"}
    mask = paths["/mask"]["post"]
    assert {parameter["name"] for parameter in mask["parameters"]} == {"kind", "threshold"}
    assert "image/png" in mask["responses"]["200"]["content"] and len(mask["requestBody"]["content"]) == 2
    assert send_request(url, "/docs")[0] == 404


def test_foreign_host_and_origin_are_rejected_on_loopback(url, photo):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000"):
        assert send_request(url, "/", headers={"Host": host})[0] == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80", ""):
        assert (
            send_request(url, "/", headers={"Host": host})[0]
            == send_request(url, "/mask", photo, {"Host": host})[0]
            == 403
        )
    for headers in ({"Origin": "http://example.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert send_request(url, "/mask", photo, headers)[0] == 403
    assert send_request(url, "/mask", photo, {"Origin": url})[0] == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "''", "192.0.2.1", "example.test"])
def test_non_loopback_host_requires_a_token(host, monkeypatch):
    monkeypatch.setattr(serve, "_create_listener", lambda *_: pytest.fail("it would have listened"))
    monkeypatch.setenv("ERRNET_TRT_TOKEN", "")
    assert "ERRNET_TRT_TOKEN" in run_cli(f"serve --host {host}", 1).stderr
    assert "not empty" in run_cli(f"serve --host {host} --token ''", 1).stderr
    access, headers = AccessPolicy(host, "secret"), {"host": "example.test"}
    assert access.get_rejection("POST", "/mask", Headers(headers)).status_code == 401
    assert access.get_rejection("POST", "/mask", Headers(headers | {"authorization": "Bearer secret"})) is None


def test_token_is_required_except_for_the_page_and_health(model, photo):
    with run_test_server(model, token="secret") as url:
        for authorization, status in (("", 401), ("Bearer secre", 401), ("Bearer é", 401), ("bearer secret", 200)):
            headers = {"Authorization": authorization}
            for path, body in (("/mask", photo), ("/objects", photo), ("/preview", photo), ("/openapi.json", None)):
                assert send_request(url, path, body, headers)[0] == status
            assert (b"small.onnx" in send_request(url, "/health", headers=headers)[1]) == (status == 200)
        assert send_request(url, "/")[0] == send_request(url, "/health")[0] == 200


@pytest.mark.full
def test_concurrent_requests_are_batched_on_a_fake_gpu(small_graph_path, fake_gpu, monkeypatch):
    build()
    photos, batch_sizes, submitted = [], [], []
    for pixels in make_synthetic_pixels(8):
        Image.fromarray(pixels[:40, :60]).save(file := io.BytesIO(), "png")
        photos.append(file.getvalue())
    with open_runner("engines/errnet.fp16.engine") as runner:
        runner_class, run, submit = type(runner), type(runner)._run, DynamicBatcher.submit

    def run_after_all_submitted(self, batch, outputs):
        deadline = time.monotonic() + 10
        while len(submitted) < len(photos) and time.monotonic() < deadline:
            time.sleep(0.01)
        batch_sizes.append(len(batch))
        return run(self, batch, outputs)

    with run_test_server("engines/errnet.fp16.engine") as url, ThreadPoolExecutor(8) as clients:
        sequential_masks = [read_image_array(io.BytesIO(send_request(url, "/mask", photo)[1])) for photo in photos]
        monkeypatch.setattr(runner_class, "_run", run_after_all_submitted)
        monkeypatch.setattr(DynamicBatcher, "submit", lambda *args: (submit(*args), submitted.append(1))[0])
        concurrent_masks = [
            read_image_array(io.BytesIO(body))
            for _, body in clients.map(lambda photo: send_request(url, "/mask", photo), photos)
        ]
    assert sum(batch_sizes) == 8 and len(batch_sizes) <= 3
    assert (
        np.abs(np.int16(sequential_masks) - concurrent_masks).max()
        <= 1
        < np.abs(np.int16(sequential_masks[0]) - sequential_masks[1]).max()
    )


def test_nan_fails_only_its_own_request_in_a_batch():
    runner, start_event = OnnxRunner.from_graph(make_small_graph(), "small"), threading.Event()
    black, run = np.zeros((8, 8, 3), np.uint8), runner._run

    def run_with_nan_for_white(batch, outputs):
        start_event.wait(10)
        return run(np.where(batch > 0, np.float32("nan"), batch), outputs)

    runner._run = run_with_nan_for_white
    with DynamicBatcher(runner, 8) as batcher:
        requests = [(black, "P_3"), (black, "P_e"), (black + 255, "P_3"), (black, "P_g")]
        futures = [batcher.submit(image, PredictOptions(raw_outputs=(name,))) for image, name in requests]
        start_event.set()
    assert isinstance(futures.pop(2).exception(), NonFiniteOutput)
    assert [list(future.result().maps) for future in futures] == [["P_3"], ["P_e"], ["P_g"]]


def test_startup_errors_name_the_cause(model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "another --port" in run_cli(f"serve --model {model} --port {listener.getsockname()[1]}", 1).stderr
    save_graph(make_small_graph(trained=False), Path("random.onnx"))
    assert "untrained" in run_cli("serve --model random.onnx --port 0", 1).stderr
    monkeypatch.setattr(install, "find_spec", lambda name: None)
    assert "needs fastapi" in run_cli("serve", 1).stderr


@pytest.mark.full
def test_cli_serves_on_loopback_until_sigint(small_graph_path, photo):
    command = [sys.executable, "-m", "errnet_trt", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert (
                send_request(re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0], "/mask", photo)[0]
                == 200
            )
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0 and "Traceback" not in process.stderr.read()
