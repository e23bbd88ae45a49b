"""A Triton model from an encoded photo to its mask, with the same stages as `predict`."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from ..contract import INPUT, MASK
from ..errors import Refusal
from ..images import png
from ..inference.latency import predict_image
from ..inference.options import PredictOptions


class _NetworkError(Exception):
    """Holds the `TritonError` of a failed request to the network's model."""


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._network, self._input_kind = (parameters[key]["string_value"] for key in ("network", "input"))

    def _run_network(self, batch: np.ndarray, outputs: Collection[str]) -> dict[str, np.ndarray]:
        response = triton.InferenceRequest(
            model_name=self._network,
            inputs=[triton.Tensor(INPUT, batch)],
            requested_output_names=[MASK],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise _NetworkError(response.error())
        values = triton.get_output_tensor_by_name(response, MASK).as_numpy()
        if np.isnan(values.max()):
            raise _NetworkError(triton.TritonError(f"{self._network} returned NaN in {MASK}."))
        return {MASK: values}

    def _handle_request(self, request: Any) -> Any:
        (data,) = triton.get_input_tensor_by_name(request, "photo").as_numpy()
        try:  # Always bytes, so never a path on the server.
            prediction = predict_image(self._run_network, self._input_kind, bytes(data), PredictOptions(("mask",)))
        except Refusal as refusal:
            return triton.InferenceResponse(error=triton.TritonError(str(refusal), triton.TritonError.INVALID_ARG))
        except _NetworkError as error:
            return triton.InferenceResponse(error=error.args[0])
        return triton.InferenceResponse(
            [triton.Tensor("mask", np.array([png.encode_png(prediction.render_image("mask"))], object))]
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._handle_request(request) for request in requests]
