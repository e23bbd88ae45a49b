"""The backend for TensorRT plans."""

from typing import TYPE_CHECKING

from ...artifacts.engine import BuildDetails, BuiltEngine, EngineFile, EngineRecord
from ...artifacts.info import ModelInfo
from ...errors import Refusal, Unavailable
from ...system.cuda import Gpu, select_gpu
from ..base import EngineBackend, Runner
from . import library as trt
from .builder import build_with_retries
from .runner import TensorRTRunner

if TYPE_CHECKING:
    from ...graph.ir import Graph


class TensorRT(EngineBackend):
    name, tunes_graph, triton_backend = "tensorrt", True, ("tensorrt", "model.plan")

    def check_build_support(self, device: str) -> str:
        library = trt.get_library()
        if gpu := select_gpu(device):
            library.check_gpu_support(gpu)
        elif not library.is_rtx:
            raise Unavailable(
                f"{library} requires the target GPU to build, and device={device!r} selects none. Build on that GPU, "
                "or use tensorrt_rtx."
            )
        return str(library)

    def build(self, graph: "Graph", batch: int, gpu: Gpu | None, tune: bool = False) -> BuiltEngine:
        return build_with_retries(graph, batch, gpu, BuildDetails())

    def load(self, name: str, data: bytes, info: ModelInfo, batch: int, gpu: Gpu) -> Runner:
        return TensorRTRunner(name, data, info, batch, trt.get_library(), gpu)

    def _load_engine_file(self, engine: EngineFile, data: bytes, gpu: Gpu) -> Runner:
        record, installed = engine.record, trt.list_installed_libraries()
        library = trt.get_library(record.library if record.library in installed or not installed else None)
        if str(library) != (builder_version := f"{record.library} {record.version}"):
            raise Unavailable(
                f"{engine.path} was built by {builder_version}, and this machine has {library}. {engine.remedy}"
            )
        return TensorRTRunner(str(engine.path), data, record.info, record.batch, library, gpu, engine.remedy)

    def _is_compatible_with_gpu(self, record: EngineRecord, gpu: Gpu) -> bool:
        if not record.gpu:
            return record.details.turing or gpu.capability > 75
        return super()._is_compatible_with_gpu(record, gpu) and (
            record.library == "tensorrt_rtx" or record.gpu == gpu.name
        )

    def check_servable(self, engine: EngineFile) -> None:
        if engine.record.library == "tensorrt_rtx":
            raise Refusal(
                f"{engine.path} is a tensorrt_rtx plan, which the full TensorRT in Triton's backend cannot load.\n"
                "Build it with tensorrt inside the Triton container, or add --python to serve it through our runner."
            )

    def describe_requirements(self, record: EngineRecord) -> str:
        return f"{super().describe_requirements(record)} with {record.library} {record.version}"


BACKEND = TensorRT()
