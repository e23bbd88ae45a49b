"""The default backend for ONNX graphs."""

from collections.abc import Collection
from pathlib import Path

from ...errors import Unavailable
from ...system.cuda import select_gpu
from ...system.progress import log
from ..base import Backend, Runner
from ..cpu_graph import open_graph, prepare_cpu_model
from .runner import OnnxRunner


class OnnxRuntime(Backend):
    triton_backend = "onnxruntime", "model.onnx"

    def open(self, path: Path, device: str, required_outputs: Collection[str] | None, for_throughput: bool) -> Runner:
        graph = open_graph(path)
        if graph.metadata.cpu_form and device.startswith("cuda"):
            raise Unavailable(
                f"{path} is a CPU-only graph, got device={device!r}. Use --device cpu, or the INT8 graph beside it."
            )
        if not graph.metadata.cpu_form and (gpu := select_gpu(device)):
            try:
                return OnnxRunner(str(path), graph.info, path, gpu)
            except Unavailable as error:
                if device != "auto":
                    raise
                log.warning("%s runs on the CPU. %s", path, error)
        info, model = prepare_cpu_model(graph, required_outputs)
        return OnnxRunner(
            str(path), info, model, for_throughput=for_throughput, integer_kernels=info.precision == "int8"
        )


BACKEND = OnnxRuntime()
