"""The backend for `.fused` engines. Only a build imports the compiler and Triton; inference needs neither."""

from importlib.metadata import version
from typing import TYPE_CHECKING

from ...artifacts.engine import BuiltEngine, EngineFile
from ...artifacts.info import ModelInfo
from ...system.cuda import Gpu, require_gpu
from ...system.progress import log
from ..base import EngineBackend, Runner
from .engine import is_safe_triton_release
from .runner import FusedRunner

if TYPE_CHECKING:
    from ...graph.ir import Graph


class FusedBackend(EngineBackend):
    name = "fused"

    def check_build_support(self, device: str) -> str:
        from .builder import check_requirements

        check_requirements(require_gpu(device, "The fused backend"))
        return f"triton {version('triton')}"

    def build(self, graph: "Graph", batch: int, gpu: Gpu | None, tune: bool = False) -> BuiltEngine:
        from .builder import build_fused_engine

        assert gpu
        return build_fused_engine(graph, batch, gpu, wide_search=tune)

    def load(self, name: str, data: bytes, info: ModelInfo, batch: int, gpu: Gpu) -> Runner:
        return FusedRunner(name, data, info, batch, gpu)

    def _load_engine_file(self, engine: EngineFile, data: bytes, gpu: Gpu) -> Runner:
        if not is_safe_triton_release(triton_version := engine.record.version, gpu.capability):
            message = "%s was built by Triton %s, which can miscompile its kernels; expected 3.9 or later. %s"
            log.warning(message, engine.path, triton_version, engine.remedy)
        return super()._load_engine_file(engine, data, gpu)


BACKEND = FusedBackend()
