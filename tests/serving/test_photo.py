"""The photo model's logic, against a mock of Triton's Python backend. `test_package.py` runs a real server."""

import io
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

from errnet_trt import Detector
from errnet_trt.runners import open_runner
from tests.support.media import write_image
from tests.support.models import read_image_array


def test_mask_matches_the_detector_and_errors_are_responses(small_graph_path, monkeypatch):
    def create_request(inputs, **_):
        outputs = runner.run(inputs[0][1], ["P_3"])
        response = SimpleNamespace(has_error=lambda: is_failing, error=lambda: "network error", outputs=outputs)
        return SimpleNamespace(exec=lambda: response)

    triton = MagicMock(InferenceRequest=create_request, Tensor=lambda *arguments: arguments)
    triton.InferenceResponse = lambda tensors=(), error=None: dict(tensors) or error
    triton.TritonError.side_effect = lambda message, *_: message
    triton.get_input_tensor_by_name = lambda data, _: SimpleNamespace(as_numpy=lambda: [data])
    triton.get_output_tensor_by_name = lambda response, name: SimpleNamespace(as_numpy=lambda: response.outputs[name])
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton)
    model = runpy.run_module("errnet_trt.serving.photo")["TritonPythonModel"]()
    parameters = {"network": {"string_value": "errnet"}, "input": {"string_value": "float"}}
    model.initialize({"model_config": json.dumps({"parameters": parameters})})
    write_image("a.jpg")
    runner, is_failing = open_runner(small_graph_path, "cpu"), False
    response, error = model.execute([Path("a.jpg").read_bytes(), b"not a photo"])
    assert np.array_equal(
        read_image_array(io.BytesIO(response["mask"][0])),
        np.rint(Detector(small_graph_path, "cpu").predict("a.jpg") * 255),
    )
    assert "is corrupt" in error
    is_failing = True
    assert model.execute([Path("a.jpg").read_bytes()]) == ["network error"]
