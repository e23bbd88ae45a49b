"""OpenVINO's INT8 baseline: NNCF with default settings, on the unoptimized export."""

import os
import tempfile
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from errnet_trt.backends.openvino.runner import import_openvino
from errnet_trt.datasets.samples import Sample
from errnet_trt.errors import Unavailable
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.system.cache import get_cache_dir
from errnet_trt.system.files import hash_values, write_bytes


def import_without_telemetry(name: str) -> ModuleType:
    """Import `name`, which is "openvino" or "nncf", with the telemetry of both disabled."""
    if not find_spec(name):
        raise Unavailable(f"{name} is not installed. Run: pip install {name}")
    os.environ["NNCF_CI"] = "1"
    import_openvino()
    return import_module(name)


def quantize_with_nncf(graph_path: Path, weights_sha256: str, samples: Sequence[Sample], samples_digest: str) -> Path:
    """Return the path of the quantized model. Quantization takes minutes, so the result is cached."""
    openvino, nncf = import_without_telemetry("openvino"), import_without_telemetry("nncf")
    key = hash_values(weights_sha256, samples_digest, version("openvino"), version("nncf"))
    path = get_cache_dir() / "nncf" / f"{key}.xml"
    if not path.exists():
        model = openvino.Core().read_model(graph_path)
        inputs = nncf.Dataset(samples, lambda sample: to_model_input(sample.load_pixels()[None], "float"))
        quantized = nncf.quantize(model, inputs)
        with tempfile.TemporaryDirectory() as temp_directory:
            openvino.save_model(quantized, Path(temp_directory, path.name), compress_to_fp16=False)
            for output_path in (path.with_suffix(".bin"), path):
                write_bytes(output_path, Path(temp_directory, output_path.name).read_bytes())
    return path
