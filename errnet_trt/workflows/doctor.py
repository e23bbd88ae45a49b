"""Diagnose the installation and suggest remedies. This module must work even when other commands cannot run."""

import io
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends import get_engine_backend
from ..backends.tensorrt import library as trt
from ..errors import Refusal, Unavailable, summarize_error
from ..measure.environment import describe_environment, get_package_versions
from ..system import cuda
from ..system.install import get_install_command, require_modules

if TYPE_CHECKING:
    from ..graph.ir import Graph
    from ..runners import Runner


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: str
    """ok, missing or broken."""
    detail: str


@dataclass(frozen=True)
class DoctorResult:
    results: tuple[CheckResult, ...]
    environment: dict[str, Any]

    @property
    def passed(self) -> bool:
        return all(result.status != "broken" for result in self.results)


def _create_tiny_graph() -> "Graph":
    """Return a graph whose P_3 output is the sum of the three input channels."""
    import numpy as np

    from ..artifacts.info import ModelInfo
    from ..contract import INPUT, MASK, RANDOM_WEIGHTS
    from ..graph.ir import BATCH, Graph, GraphEditor, TensorSpec

    info = ModelInfo("tiny", "none", RANDOM_WEIGHTS, "", trained=False, outputs=(MASK,))
    inputs = {INPUT: TensorSpec(np.dtype(np.float32), info.get_input_shape(BATCH))}
    editor = GraphEditor(Graph((), {}, inputs, info.outputs))
    editor.add_conv(MASK, INPUT, np.ones((1, 3, 1, 1), np.float32))
    return editor.build_graph().replace_metadata(info=info)


def _check_runner(runner: "Runner") -> str:
    import numpy as np

    with runner:
        if not (runner.run(np.full(runner.info.get_input_shape(1), 0.5, np.float32))["P_3"] == 1.5).all():
            raise Refusal(f"{runner.runtime} returned a wrong result for a tiny graph; expected 1.5. Reinstall it.")
    return f"{runner.runtime} ran a tiny graph on {runner.gpu or 'the CPU'}"


def _check_driver() -> str:
    gpus, reason = cuda.list_gpus()
    if not gpus:
        remedy = "Engines need one: see nvidia.com/drivers" if find_spec("cuda") else "Run: pip install cuda-bindings"
        raise Unavailable(f"No GPU: {reason}. {remedy}")
    description = "; ".join(gpu.description for gpu in gpus)
    if gpus[0].driver < (13, 0):
        raise Refusal(f"{description}. Expected a CUDA 13 driver, version 580 or later. Update it: nvidia.com/drivers")
    return description


def _check_package_conflicts() -> str:
    """Conflicting OpenCV packages usually still work, so `_check_image_io` tests OpenCV instead."""
    if len(get_package_versions(("onnxruntime", "onnxruntime-gpu"))) > 1:
        raise Refusal(
            "onnxruntime and onnxruntime-gpu overwrite each other. "
            f"Run: pip uninstall -y onnxruntime onnxruntime-gpu, then {get_install_command('cuda')}"
        )
    return "no conflicts"


def _check_image_io() -> str:
    import cv2
    import numpy as np
    from PIL import Image

    from ..images.preprocessing import load_input_pixels, resize_map

    Image.new("RGB", (48, 32), "white").save(encoded := io.BytesIO(), "JPEG")
    pixels, size = load_input_pixels(encoded.getvalue())
    if not np.allclose(resize_map(pixels[:, :, 0] / np.float32(255), size), np.ones((32, 48))):
        raise Refusal("Decoding and resizing changed a white image's values; expected 1. Reinstall Pillow and OpenCV.")
    return f"Pillow {Image.__version__} and OpenCV {cv2.__version__} decoded and resized an image"


def _check_video_io() -> str:
    if not find_spec("av"):  # A source tree on an offline host can run without it.
        raise Unavailable("Only video needs PyAV, which is not installed. Run: pip install av")
    import av

    from ..system.overwrite import OutputPath
    from ..video.clips import open_clip
    from ..video.encoding import read_metadata, write_clip

    with tempfile.TemporaryDirectory() as directory:
        source, copy = Path(directory, "source.y4m"), Path(directory, "copy.mp4")
        source.write_bytes(b"YUV4MPEG2 W32 H32 F25:1 C420\n" + 2 * (b"FRAME\n" + b"\x80" * (32 * 32 * 3 // 2)))
        with open_clip(source) as clip, write_clip(OutputPath(copy, None), clip, {"format": 1}) as writer:
            for frame in clip.read_frames():
                writer.write(frame.load_pixels(), frame)
        with open_clip(copy) as clip:
            if len(list(clip.read_frames())) != 2 or not read_metadata(copy):
                raise Refusal("A 2-frame clip failed a write/read round trip. Run: pip install --force-reinstall av")
    return f"PyAV {av.__version__} wrote and read an H.264 clip"


def _list_providers() -> str:
    return ", ".join(import_module("onnxruntime").get_available_providers())


def _check_onnxruntime(device: str) -> str:
    from ..backends.onnxruntime.runner import OnnxRunner
    from ..graph.ir import serialize_graph

    graph, gpu = _create_tiny_graph(), cuda.require_gpu("auto", "This provider") if device == "cuda" else None
    return _check_runner(OnnxRunner("the tiny graph", graph.info, serialize_graph(graph), gpu))


def _check_engine_backend(name: str) -> str:
    backend, graph, gpu = get_engine_backend(name), _create_tiny_graph(), cuda.select_gpu("auto")
    library = backend.check_build_support("auto")
    built = backend.build(graph, 1, gpu)
    if not gpu:
        return f"{library} built a tiny graph; running it needs a GPU"
    return _check_runner(backend.load("the tiny graph", built.data, graph.info, 1, gpu))


def _check_tensorrt() -> str:
    detail, library = _check_engine_backend("tensorrt"), trt.get_library().name
    return detail + "".join(
        f"; ERRNET_TRT_LIBRARY={name} selects the other" for name in trt.list_installed_libraries() if name != library
    )


def _check_pytorch() -> str:
    require_modules("Exporting and training", "torch", "timm", "onnxscript", "safetensors")
    torch, timm = import_module("torch"), import_module("timm")
    if cuda.list_gpus()[0] and not torch.cuda.is_available():
        raise Unavailable(
            f"PyTorch {torch.__version__} cannot use the GPU. Uninstall it, then run: {get_install_command('torch')}"
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.nn.Conv2d(3, 1, 1, device=device)(torch.ones(1, 3, 2, 2, device=device))
    return f"torch {torch.__version__} with timm {timm.__version__} ran a convolution on {device}"


def _check_ray() -> str:
    if not find_spec("ray"):
        raise Unavailable(f"Only predict --ray needs it. Run: {get_install_command('ray')}")
    return f"ray {get_package_versions(['ray']).get('ray')} is installed"


def _run_checks() -> Iterator[CheckResult]:
    checks: dict[str, Callable[[], str]] = {
        "driver and GPU": _check_driver,
        "packages": _check_package_conflicts,
        "photos": _check_image_io,
        "video": _check_video_io,
        "ONNX Runtime providers": _list_providers,
        "ONNX Runtime, CPU": partial(_check_onnxruntime, "cpu"),
        "ONNX Runtime, CUDA": partial(_check_onnxruntime, "cuda"),
        "TensorRT": _check_tensorrt,
        "fused backend": partial(_check_engine_backend, "fused"),
        "PyTorch": _check_pytorch,
        "Ray": _check_ray,
    }
    for name, check in checks.items():
        try:
            yield CheckResult(name, "ok", check())
        except Refusal as refusal:
            yield CheckResult(name, "missing" if isinstance(refusal, Unavailable) else "broken", str(refusal))
        except Exception as error:  # A corrupt installation can raise any exception.
            yield CheckResult(name, "broken", f"{summarize_error(error)}. Reinstall errnet-trt in a new environment.")


def doctor() -> DoctorResult:
    return DoctorResult(tuple(_run_checks()), describe_environment())
