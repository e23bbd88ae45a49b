"""Write a model repository for Triton Inference Server."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..artifacts.base import Artifact
from ..artifacts.engine import EngineFile, get_record_path
from ..artifacts.graph import GraphFile
from ..artifacts.project import read_artifact
from ..backends import get_backend_for_model
from ..backends.base import EngineBackend
from ..contract import DEFAULT_BATCH, MASK
from ..errors import Refusal
from ..graph.cpu_form import to_cpu_form
from ..graph.storage import load_graph, save_graph
from ..system.overwrite import OutputPath
from ..templates import render_template


@dataclass(frozen=True)
class PackageResult:
    repository: Path
    network: str
    photo: str
    backend: str
    needs: str


def _write_python_model(directory: Path, module: str) -> None:
    (directory / "model.py").write_text(f"from errnet_trt.serving.{module} import TritonPythonModel  # noqa: F401\n")


def _get_instance_kind(artifact: Artifact, backend: str) -> str:
    """ONNX Runtime has integer kernels only for the CPU."""
    if not isinstance(artifact, GraphFile):
        return "KIND_GPU"
    on_cpu = artifact.metadata.cpu_form or (artifact.info.precision, backend) == ("int8", "onnxruntime")
    return "KIND_CPU" if on_cpu else "KIND_AUTO"


def package(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    name: str = "errnet",
    python: bool = False,
    workers: int = 4,
    overwrite: bool = False,
) -> PackageResult:
    """Write the Triton models `name` (the network) and `name`_photo. With `python`, errnet-trt runs the network.

    For Triton's ONNX Runtime backend, an INT8 graph is converted to its CPU form.
    """
    path, out = Path(model), Path(out)
    artifact, runtime = read_artifact(path), get_backend_for_model(path)
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise Refusal(f"--name must be letters, digits, dots, dashes and underscores, got {name!r}.")
    info, record, requirements = artifact.info, None, "errnet-trt in the server's Python"
    info.require_trained(path)
    info.require_outputs(path, [MASK])
    artifact.verify_checksum()
    artifact.check_not_stale()
    backend, file = (
        runtime.triton_backend if runtime.triton_backend and not python else ("python", f"errnet{path.suffix}")
    )
    if isinstance(artifact, EngineFile) and isinstance(runtime, EngineBackend):
        record, requirements = artifact.record, f"{requirements}, and {runtime.describe_requirements(artifact.record)}"
        if not python:
            runtime.check_servable(artifact)
    names = name, f"{name}_photo"
    outputs = [OutputPath(out / entry, "--name or --out", overwrite, is_directory=True) for entry in names]

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".errnet-", dir=out) as staging:
        network, photo = (Path(staging, entry, "1") for entry in names)
        batch, kind = record.batch if record else DEFAULT_BATCH, _get_instance_kind(artifact, backend)
        context = {"name": name, "info": info, "backend": backend, "batch": batch, "file": file, "workers": workers}
        for directory, template in ((network, "network.pbtxt"), (photo, "photo.pbtxt")):
            directory.mkdir(parents=True)
            directory.with_name("config.pbtxt").write_text(render_template(template, kind=kind, **context))
        if (info.precision, backend) == ("int8", "onnxruntime"):
            save_graph(to_cpu_form(load_graph(path)), network / file)
        else:
            shutil.copyfile(path, network / file)
        if record:
            shutil.copyfile(get_record_path(path), get_record_path(network / file))
        if backend == "python":
            _write_python_model(network, "network")
        _write_python_model(photo, "photo")
        for output in outputs:
            output.recheck()
        for entry in names:
            if (out / entry).exists():
                (out / entry).rename(Path(staging, f"old {entry}"))
            Path(staging, entry).rename(out / entry)
    return PackageResult(out, *names, backend, requirements)
