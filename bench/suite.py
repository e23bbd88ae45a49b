"""The cases of the comparison benchmark, and their runner factories. They write to the working directory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from bench.baselines import OpenVino, PyTorch
from bench.benchmark_model import BenchmarkModel
from bench.openvino_tools import quantize_with_nncf
from errnet_trt.artifacts.engine import BuildDetails
from errnet_trt.artifacts.graph import GraphFile
from errnet_trt.backends import get_engine_backend
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.backends.tensorrt.builder import build_plan
from errnet_trt.backends.tensorrt.runner import TensorRTRunner
from errnet_trt.errors import Unavailable
from errnet_trt.graph.ir import serialize_graph
from errnet_trt.lowering.calibration import CalibrationSet, select_calibration_images, select_synthetic_images
from errnet_trt.lowering.half import to_half
from errnet_trt.lowering.lower import Calibration
from errnet_trt.runners import Runner, open_runner
from errnet_trt.system.cuda import Gpu, require_gpu
from errnet_trt.workflows.build import build

TENSORRT_BASELINE = "plain-tensorrt-fp16"
NNCF_BASELINE = "openvino-nncf-int8"


@dataclass(frozen=True)
class Case:
    name: str
    model: BenchmarkModel
    variant: str
    """The graph variant of `model` whose FLOP count applies to this row."""
    open_runner: Callable[[int], Runner]
    """Creates the runner for a batch size."""


class Suite:
    def __init__(
        self,
        full_model: BenchmarkModel,
        pruned_models: Sequence[BenchmarkModel],
        calibration_dir: Path | None,
        gpu: Gpu | None,
        max_batch: int,
    ) -> None:
        self.full_model, self.pruned_models, self.calibration_dir = full_model, pruned_models, calibration_dir
        self.gpu, self.max_batch, self.device = gpu, max_batch, f"cuda:{gpu.index}" if gpu else "cpu"

    @cached_property
    def calibration_set(self) -> CalibrationSet:
        """The calibration and held-out images of `build --int8`, so that every quantizer uses the same ones."""
        directory = self.calibration_dir
        return (
            select_calibration_images(directory, Calibration.photos, Calibration.seed)
            if directory
            else select_synthetic_images()
        )

    def _require_gpu(self) -> Gpu:
        return require_gpu(self.device, "This case")

    def _open_pytorch(self, batch: int, on_gpu: bool | None = None, **options: bool) -> Runner:
        return PyTorch(self.full_model.weights, self._require_gpu() if on_gpu else self.gpu, batch, **options)

    def _open_tensorrt_baseline(self, batch: int) -> Runner:
        """Build with every layer in FP16, for the single size `batch`, with TensorRT's default settings."""
        gpu, fp16_graph = self._require_gpu(), to_half(self.full_model.unoptimized_graph, [])
        plan = build_plan(
            serialize_graph(fp16_graph), fp16_graph.info, batch, gpu, BuildDetails(batch_one_profile=False)
        )
        return TensorRTRunner(TENSORRT_BASELINE, plan.data, fp16_graph.info, batch, trt.get_library(), gpu)

    def _open_onnxruntime_cuda(self, batch: int) -> Runner:
        self._require_gpu()
        return open_runner(self.build_graph(self.full_model, "plain", "fp16"), self.device)

    def build_graph(self, model: BenchmarkModel, variant: str, precision: str) -> Path:
        calibration = Calibration(self.calibration_dir if precision == "int8" else None)
        return build(model.get_graph_path(variant), precision, calibration=calibration, graph_only=True).graph

    def _open_engine(
        self, model: BenchmarkModel, variant: str, precision: str, backend: str, tune: bool, batch: int
    ) -> Runner:
        self._require_gpu()
        get_engine_backend(backend).check_build_support(self.device)
        calibration = Calibration(self.calibration_dir if precision == "int8" else None)
        built = build(
            model.get_graph_path(variant),
            precision,
            calibration=calibration,
            batch=self.max_batch if batch == 1 and not tune else batch,  # Every engine is also tuned for batch 1.
            reuse=True,
            backend=backend,
            tune=tune,
            device=self.device,
        )
        assert built.engine
        return open_runner(built.engine, self.device)

    def _open_on_cpu(
        self, model: BenchmarkModel, variant: str, precision: str, batch: int, device: str = "cpu"
    ) -> Runner:
        return open_runner(self.build_graph(model, variant, precision), device)

    def _open_openvino(self, force_fp32: bool, batch: int) -> Runner:
        path = self.full_model.get_graph_path("plain")
        return OpenVino(path, GraphFile(path).info, batch, force_fp32)

    def _open_nncf(self, batch: int) -> Runner:
        path = self.full_model.get_graph_path("plain")
        info = GraphFile(path).info
        if info.trained and not self.calibration_dir:
            raise Unavailable("NNCF needs calibration images for trained weights. Add --calib DIRECTORY.")
        quantized_path = quantize_with_nncf(
            path, info.weights_sha256, self.calibration_set.calibration, self.calibration_set.digest
        )
        return OpenVino(quantized_path, info, batch, force_fp32=False)

    def _generate_baseline_cases(self) -> Iterator[Case]:
        def make_case(name: str, open_runner: Callable[[int], Runner]) -> Case:
            return Case(name, self.full_model, "plain", open_runner)

        yield make_case("pytorch-fp32-eager", self._open_pytorch)
        yield make_case("pytorch-fp16-graph", partial(self._open_pytorch, on_gpu=True, tuned=True))
        yield make_case("torch-compile", partial(self._open_pytorch, tuned=True, compiled=True))
        yield make_case("onnxruntime-cuda-fp16", self._open_onnxruntime_cuda)
        yield make_case(TENSORRT_BASELINE, self._open_tensorrt_baseline)
        if not self.gpu:
            yield make_case("onnxruntime-cpu-fp32", partial(self._open_on_cpu, self.full_model, "plain", "fp32"))
            yield make_case("openvino-fp32", partial(self._open_openvino, True))
            yield make_case("openvino-default", partial(self._open_openvino, False))
            yield make_case(NNCF_BASELINE, self._open_nncf)

    def _generate_project_cases(self, model: BenchmarkModel, tune: bool) -> Iterator[Case]:
        engines = [(backend, precision) for backend in ("tensorrt", "fused") for precision in ("fp16", "int8")]
        for variant, suffix in {"five": "", "lean": "-lean"}.items():
            for precision in () if self.gpu else ("fp32", "int8"):
                name = f"{model.prefix}-onnxruntime-{precision}{suffix}"
                yield Case(name, model, variant, partial(self._open_on_cpu, model, variant, precision))
            if not self.gpu:
                name = f"{model.prefix}-openvino-int8{suffix}"
                yield Case(name, model, variant, partial(self._open_on_cpu, model, variant, "int8", device="openvino"))
            for backend, precision in [("tensorrt", "fp32")] * (model is self.full_model) + engines:
                name = f"{model.prefix}-{backend}-{precision}{suffix}"
                open_engine = partial(self._open_engine, model, variant, precision, backend)
                yield Case(name, model, variant, partial(open_engine, False))
                if tune and backend == "tensorrt" and precision != "fp32":
                    yield Case(f"{name}-tuned", model, variant, partial(open_engine, True))

    def generate_cases(self, tune: bool) -> Iterator[Case]:
        yield from self._generate_baseline_cases()
        for model in (self.full_model, *self.pruned_models):
            yield from self._generate_project_cases(model, tune)
