"""The backend for ONNX graphs with `--device openvino`."""

from collections.abc import Collection
from pathlib import Path

from ...system.install import require_modules
from ..base import Backend, Runner
from ..cpu_graph import open_graph, prepare_cpu_model
from .runner import OpenVinoRunner


class OpenVino(Backend):
    def open(self, path: Path, device: str, required_outputs: Collection[str] | None, for_throughput: bool) -> Runner:
        require_modules("--device openvino", "openvino")
        info, model = prepare_cpu_model(open_graph(path), required_outputs)
        return OpenVinoRunner(str(path), info, model, for_throughput)


BACKEND = OpenVino()
