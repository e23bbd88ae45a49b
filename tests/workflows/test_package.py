"""Tests with Triton's protobuf schema and a real server, from the environment that `make test-full` creates."""

import io
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from errnet_trt.artifacts.graph import GraphFile
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.runners import open_runner
from errnet_trt.workflows.build import build
from errnet_trt.workflows.predict import predict
from tests.support.environments import get_environment_python
from tests.support.models import ROOT, make_small_graph, make_synthetic_pixels, read_image_array, run_cli
from tests.support.third_party_runtimes import run_with_default_settings

HTTP_CLIENT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PARSE_CONFIG_SCRIPT = """
import sys
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
print(json_format.MessageToJson(text_format.Parse(open(sys.argv[1]).read(), ModelConfig())))
"""


def parse_config(name):
    return json.loads(
        subprocess.check_output(
            [get_environment_python("triton-server"), "-c", PARSE_CONFIG_SCRIPT, f"repo/{name}/config.pbtxt"]
        )
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "file"), [("onnxruntime", "model.onnx"), ("tensorrt", "model.plan"), ("python", "errnet.fused")]
)
def test_configs_are_valid(small_graph_path, interpreted_gpu, monkeypatch, backend, file):
    monkeypatch.setattr(trt.get_library(), "name", "tensorrt")
    model = (
        small_graph_path
        if backend == "onnxruntime"
        else build(batch=2, backend=backend.replace("python", "fused")).engine
    )
    run_cli(f"package {model} --out repo")
    network = parse_config("errnet")
    assert network["backend"] == backend and "dynamicBatching" in network and len(network["output"]) == 5
    assert Path("repo/errnet/1", file).read_bytes() == model.read_bytes()
    assert (backend == "tensorrt") == network.get("optimization", {}).get("cuda", {}).get("graphs", False)
    assert parse_config("errnet_photo")["input"][0]["dataType"] == "TYPE_STRING"


def test_invalid_models_names_and_overwrites_are_rejected(small_graph_path, no_gpu):
    assert "tensorrt_rtx plan" in run_cli(f"package {build().engine} --out repo", 1).stderr
    assert "letters" in run_cli(f"package {small_graph_path} --out repo --name 'a\" b'", 1).stderr
    assert not Path("repo").exists()
    run_cli(f"package {small_graph_path} --out repo")
    assert "--overwrite" in run_cli(f"package {small_graph_path} --out repo --python", 1).stderr
    run_cli(f"package {small_graph_path} --out repo --python --overwrite")
    assert sorted(path.name for path in Path("repo").iterdir()) == ["errnet", "errnet_photo"]
    save_graph(make_small_graph(trained=False), small_graph_path)
    assert "untrained" in run_cli(f"package {small_graph_path} --out other", 1).stderr


@pytest.mark.parametrize("model", ["export/errnet.int8.onnx", "format 1"])
def test_int8_graph_is_packaged_in_cpu_form(small_graph_path, synthetic_dataset, model):
    if model == "format 1":
        legacy_graph = load_graph(ROOT / "tests/data/format-1/tiny.int8.onnx")
        model = save_graph(legacy_graph.replace_info(trained=True), Path("old.int8.onnx")).path
    else:
        run_cli(f"build --int8 --graph-only --calib {synthetic_dataset} --calib-photos 16")
    run_cli(f"package {model} --out repo")
    packaged_path, image = Path("repo/errnet/1/model.onnx"), to_model_input(make_synthetic_pixels(1), "float")
    assert GraphFile(packaged_path).metadata.cpu_form and "KIND_CPU" in Path("repo/errnet/config.pbtxt").read_text()
    with open_runner(model, "cpu") as runner:
        assert np.array_equal(
            run_with_default_settings("onnxruntime", packaged_path, image, ["P_3"])["P_3"], runner.run(image)["P_3"]
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        save_graph(make_small_graph(), Path("small.onnx"))
        run_cli("package small.onnx --out repo --python --workers 3")
    python = get_environment_python("triton-server")
    (site_packages,) = python.parents[1].glob("lib/python*/site-packages")
    triton_root = site_packages / "pytriton/tritonserver"
    backend = directory / "backends/python"
    backend.mkdir(parents=True)
    for file in (
        *(triton_root / "backends/python").iterdir(),
        triton_root / "python_backend_stubs" / site_packages.parent.name[6:] / "triton_python_backend_stub",
    ):
        if not (backend / file.name).exists():
            (backend / file.name).symlink_to(file)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    libraries = [python.resolve().parents[1] / "lib", site_packages / "nvidia_pytriton.libs"]
    environment = os.environ | {
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "PATH": f"{python.parent}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    options = (
        f"--http-address=127.0.0.1 --http-port={port} --allow-grpc=false --allow-metrics=false --exit-timeout-secs=5"
    )
    command = [
        triton_root / "bin/tritonserver",
        "--model-repository=repo",
        f"--backend-directory={backend.parent}",
        *options.split(),
    ]
    url, log = f"http://127.0.0.1:{port}/v2", directory / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=directory, env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            for _ in range(600):
                assert process.poll() is None, log.read_text()
                with suppress(OSError):
                    HTTP_CLIENT.open(f"{url}/health/ready", timeout=5).close()
                    break
                time.sleep(0.1)
            yield url, directory / "small.onnx"
        finally:
            process.terminate()


def request_mask(url, image):
    """Send `image` using Triton's binary extension: a JSON header, then length-prefixed strings."""
    tensor = {"name": "photo", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": len(image) + 4}}
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    body = header + len(image).to_bytes(4, "little") + image
    request = urllib.request.Request(
        f"{url}/models/errnet_photo/infer", body, {"Inference-Header-Content-Length": str(len(header))}
    )
    try:
        with HTTP_CLIENT.open(request, timeout=60) as response:
            return read_image_array(
                io.BytesIO(response.read()[int(response.headers["Inference-Header-Content-Length"]) + 4 :])
            )
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]


@pytest.mark.full
def test_concurrent_clients_and_invalid_uploads(server, synthetic_dataset):
    url, model = server
    images = sorted((synthetic_dataset / "Imgs").iterdir())
    predict(images, "masks", model=model, device="cpu")
    invalid_uploads = [b"", b"<html>", images[0].read_bytes()[:900], str(images[0]).encode()]
    uploads = [
        upload for index, image in enumerate(images) for upload in (image.read_bytes(), invalid_uploads[index % 4])
    ]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda upload: request_mask(url, upload), uploads))
    for image, mask, (status, message) in zip(images, responses[::2], responses[1::2]):
        assert np.abs(mask.astype(int) - read_image_array(f"masks/{image.stem}.png")).max() <= 1
        assert status == 400 and "the encoded photo" in message
