import argparse
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from errnet_trt import Refusal
from errnet_trt.model import checkpoint, official
from errnet_trt.model.layers import ConvNorm
from errnet_trt.model.weights import load_network


@pytest.fixture
def state():
    torch.manual_seed(0)
    return {key: value.half().to(value.dtype) for key, value in ConvNorm(4, 4).state_dict().items()}


def load_module_state(path):
    module = ConvNorm(4, 4)
    checkpoint.load_state(module, checkpoint.read_state(Path(path))[0], Path(path), "the module")
    return module.state_dict()


def add_key_prefix(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def save_as_cuda(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)
    data = Path(path).read_bytes()
    assert b"X\x03\x00\x00\x00cpu" in data
    Path(path).write_bytes(data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1"))


def save_averaged(state, path):
    (module := ConvNorm(4, 4)).load_state_dict(state)
    torch.save(torch.optim.swa_utils.AveragedModel(module).state_dict(), path)


SAVE_FUNCTIONS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "cuda tensors": save_as_cuda,
    "data parallel": lambda state, path: torch.save(add_key_prefix(state, "module."), path),
    "compiled": lambda state, path: torch.save(add_key_prefix(state, "_orig_mod.module."), path),
    "any prefix": lambda state, path: torch.save(add_key_prefix(state, "student.generator."), path),
    "counted by THOP": lambda state, path: torch.save(
        add_key_prefix({**state, "total_ops": torch.zeros(1), "conv.total_params": torch.zeros(1)}, "net."), path
    ),
    "averaged": save_averaged,
    "with the version": lambda state, path: torch.save({"model": state, "torch": torch.__version__}, path),
    "half": lambda state, path: torch.save({key: value.half() for key, value in state.items()}, path),
    "safetensors, misnamed": safetensors.torch.save_file,
    "with the classifier": lambda state, path: torch.save({**state, "resnet.fc.bias": torch.zeros(9)}, path),
    "training checkpoint": lambda state, path: torch.save(
        {
            "epoch": 3,
            "best": np.float64(0.1),
            "losses": np.zeros(3),
            "args": argparse.Namespace(out=Path("x")),
            "optimizer": {"state": {0: {"exp_avg": torch.zeros(2)}}},
            "ema": {key: value * 0 for key, value in state.items()},
            "state_dict": add_key_prefix(state, "model."),
        },
        path,
    ),
}


@pytest.mark.parametrize("save_format", SAVE_FUNCTIONS)
def test_common_save_formats_load(state, save_format):
    SAVE_FUNCTIONS[save_format](state, "w.pth")
    assert torch.equal(load_module_state("w.pth")["conv.weight"], state["conv.weight"])


@pytest.mark.parametrize("save_format", ["zip", "legacy", "safetensors, misnamed"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.99])
def test_truncated_checkpoint_is_rejected(state, save_format, fraction):
    SAVE_FUNCTIONS[save_format](state, "w.pth")
    os.truncate("w.pth", int(Path("w.pth").stat().st_size * fraction))
    with pytest.raises(Refusal, match=r"w\.pth is truncated"):
        load_module_state("w.pth")


@pytest.mark.parametrize(
    ("mutate_state", "message"),
    [
        (lambda state: state.pop("bn.bias"), "1 missing: bn.bias"),
        (lambda state: state.update({"bn.bias": torch.zeros(5)}), r"bn.bias is \[5\], expected \[4\]"),
        (lambda state: state.update({"bn.bias": torch.full((4,), torch.nan)}), "NaN or infinite: bn.bias"),
        (lambda state: state.update({"head.weight": torch.zeros(1)}), "unexpected: head.weight"),
    ],
)
def test_error_names_mismatched_keys(state, mutate_state, message):
    mutate_state(state)
    torch.save(state, "w.pth")
    with pytest.raises(Refusal, match=message):
        load_module_state("w.pth")


def test_checkpoint_of_another_model_is_rejected(state):
    torch.save(state, "w.pth")
    with pytest.raises(Refusal, match="another model's weights"):
        load_network("w.pth")


def test_two_state_dicts_are_ambiguous(state):
    torch.save({"teacher": state, "student": state}, "w.pth")
    with pytest.raises(Refusal, match="'teacher', 'student'"):
        load_module_state("w.pth")


def test_html_file_is_rejected():
    Path("w.pth").write_text("\ufeff\n<!DOCTYPE html><title>Google Drive - Virus scan warning</title>")
    with pytest.raises(Refusal, match="saved web page"):
        load_module_state("w.pth")


@pytest.mark.parametrize(("is_zip_format", "message"), [(True, r"would run code.*mkdir"), (False, "would run code")])
def test_loading_never_executes_pickled_code(state, is_zip_format, message):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("created",)

    torch.save({"state_dict": state, "extra": Payload()}, "w.pth", _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(Refusal, match=message):
        load_module_state("w.pth")
    assert not Path("created").exists()


@pytest.fixture
def server(monkeypatch, tmp_path):
    pytest.importorskip("gdown")

    class Handler(BaseHTTPRequestHandler):
        body, request_count = b"", 0

        def do_GET(self):
            Handler.request_count += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()
            self.wfile.write(self.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        monkeypatch.setattr(official, "URL", f"http://127.0.0.1:{http_server.server_port}/weights")
        monkeypatch.setenv("ERRNET_TRT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Handler
        http_server.shutdown()


def test_official_checkpoint_is_downloaded_once_and_logs_its_terms(server, state, caplog):
    torch.save(state, "w.pth")
    server.body = Path("w.pth").read_bytes()
    assert official.fetch_official_checkpoint().read_bytes() == server.body
    request_count = server.request_count
    official.fetch_official_checkpoint()
    assert server.request_count == request_count
    assert caplog.text.count("research and education") == 2


def test_quota_error_page_is_not_cached(server):
    server.body = b"<html>Too many users have viewed this file</html>"
    with pytest.raises(Refusal, match=r"could not be downloaded.*web page"):
        official.fetch_official_checkpoint()
    assert not list(Path("cache").iterdir())


def save_legacy_checkpoint(content):
    torch.save(content, "legacy.pth", _use_new_zipfile_serialization=False)
    return Path("legacy.pth")


def test_legacy_checkpoint_preserves_dtypes_and_views():
    base_tensor = torch.arange(24.0).reshape(4, 6)
    state = {
        "a.weight": base_tensor[1:, ::2].T,
        "a.bias": torch.nn.Parameter(base_tensor),
        "b.half": base_tensor.half(),
        "b.count": torch.tensor(3),
        "b.none": torch.zeros(0),
    }
    extra_entries = {
        "options": argparse.Namespace(out=Path("x")),
        "best": np.float64(0.7),
        "curve": np.ones(3),
        "version": torch.__version__,
    }
    actual = checkpoint.read_checkpoint(save_legacy_checkpoint({"state_dict": state, **extra_entries}))[0]["state_dict"]
    assert all(actual[key].dtype == value.dtype and torch.equal(actual[key], value) for key, value in state.items())


def test_legacy_checkpoint_executes_no_code_and_detects_every_truncation():
    class FileCreatingPayload:
        def __reduce__(self):
            return open, ("created", "w")

    with pytest.raises(Refusal, match="would run code"):
        checkpoint.read_checkpoint(save_legacy_checkpoint({"a.weight": torch.ones(2), "extra": FileCreatingPayload()}))
    assert not Path("created").exists()
    data = (path := save_legacy_checkpoint({"a.weight": torch.ones(9)})).read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(Refusal, match="truncated"):
            checkpoint.read_checkpoint(path)
