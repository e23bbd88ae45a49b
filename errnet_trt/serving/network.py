"""A Triton model that calls a `Runner`, for files that Triton has no backend for."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from ..contract import INPUT
from ..errors import Refusal
from ..runners import open_runner


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        file_name = json.loads(arguments["model_config"])["parameters"]["file"]["string_value"]
        on_gpu = arguments["model_instance_kind"] == "GPU"
        path = Path(arguments["model_repository"], arguments["model_version"], file_name)
        self._runner = open_runner(path, f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu")

    def execute(self, requests: list[Any]) -> list[Any]:
        batches = [triton.get_input_tensor_by_name(request, INPUT).as_numpy() for request in requests]
        output_names = [request.requested_output_names() for request in requests]
        try:
            results = self._runner.run(np.concatenate(batches), (name for names in output_names for name in names))
        except Refusal as refusal:
            if len(requests) > 1:  # One client's NaN must not fail the others in its batch.
                return [self.execute([request])[0] for request in requests]
            return [triton.InferenceResponse(error=triton.TritonError(str(refusal)))]
        ends = np.cumsum([len(batch) for batch in batches])
        return [
            triton.InferenceResponse([triton.Tensor(name, results[name][end - len(batch) : end]) for name in names])
            for batch, names, end in zip(batches, output_names, ends)
        ]

    def finalize(self) -> None:
        self._runner.close()
