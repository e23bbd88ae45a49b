import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from errnet_trt import Refusal
from errnet_trt.artifacts.engine import BuildDetails
from errnet_trt.backends.tensorrt import builder
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.graph.storage import save_graph
from errnet_trt.runners import open_runner
from errnet_trt.system import cuda
from errnet_trt.system.cache import get_cache_dir
from errnet_trt.system.files import hash_file
from tests.support.fake_gpu import GPU
from tests.support.models import can_build_int8, link_project, make_small_graph, run_cli

ENGINE_PATH, RECORD_PATH = Path("engines/errnet.fp16.engine"), Path("engines/errnet.fp16.engine.json")
pytestmark = pytest.mark.skipif(not trt.list_installed_libraries(), reason="needs a TensorRT library")


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("graph_fixture", "min_size"),
    [("random_graph_path", 1e6), pytest.param("trained_graph_path", 90e6, marks=pytest.mark.full)],
)
def test_builds_real_plan_of_full_network(request, graph_fixture, min_size, precision):
    graph_path = link_project(request.getfixturevalue(graph_fixture))
    assert ("untrained" in run_cli(f"build --{precision} --batch 4").stdout) == (graph_fixture == "random_graph_path")
    engine_path = Path(f"engines/errnet.{precision}.engine")
    record = json.loads(Path(f"{engine_path}.json").read_text())
    assert engine_path.stat().st_size == record["size"] > min_size
    assert record["gpu"] or record["details"]["turing"] or precision == "fp32"
    assert (record["sha256"], record["sources"][0]["sha256"]) == (hash_file(engine_path), hash_file(graph_path))
    assert (record["version"], record["batch"], record["card"]["precision"]) == (
        trt.get_library().version,
        4,
        precision,
    )


def test_fp16_graph_builds_without_its_source(small_graph_path):
    run_cli("build --fp16 --graph-only")
    small_graph_path.unlink()
    assert not ENGINE_PATH.exists()
    run_cli("build export/errnet.fp16.onnx --fp16")
    assert ENGINE_PATH.exists()
    assert "already fp16" in run_cli("build export/errnet.fp16.onnx --int8", 1).stderr


def test_rebuild_preserves_graph_hash(small_graph_path):
    run_cli("build --fp16 --graph-only")
    original_hash = hash_file(Path("export/errnet.fp16.onnx"))
    os.utime(small_graph_path)
    run_cli("build --fp16 --graph-only")
    assert hash_file(Path("export/errnet.fp16.onnx")) == original_hash


def edit_record(**fields):
    RECORD_PATH.write_text(json.dumps(json.loads(RECORD_PATH.read_text()) | fields))


@pytest.mark.parametrize(
    ("invalidate_engine", "expected_message"),
    [
        (lambda: os.truncate(ENGINE_PATH, 1000), "truncated"),
        (lambda: ENGINE_PATH.write_bytes(ENGINE_PATH.read_bytes()[::-1]), "damaged"),
        (lambda: edit_record(version="0.9"), r"built by \S+ 0.9"),
        (lambda: edit_record(gpu="NVIDIA T4", capability=75), r"another GPU \(NVIDIA T4\)"),
        (lambda: save_graph(make_small_graph(seed=1), Path("export/errnet.onnx")), "older than its graph"),
    ],
)
def test_invalid_engine_error_includes_cause_and_rebuild_command(
    small_graph_path, fake_gpu, invalidate_engine, expected_message
):
    run_cli("build --fp16 --batch 3")
    invalidate_engine()
    with pytest.raises(Refusal, match=expected_message) as exc_info:
        open_runner(ENGINE_PATH)
    run_cli(shlex.join(shlex.split(str(exc_info.value).partition("Rebuild it: ")[2])[1:]))
    assert open_runner(ENGINE_PATH).max_batch == 3


def test_engine_requires_its_record_but_not_its_graphs(small_graph_path, fake_gpu):
    run_cli("build --fp16")
    shutil.rmtree("export")
    assert open_runner(ENGINE_PATH).info.precision == "fp16"
    RECORD_PATH.unlink()
    with pytest.raises(Refusal, match=r"has no errnet\.fp16\.engine\.json"):
        open_runner(ENGINE_PATH)


def test_plan_without_turing_target_is_rejected_on_turing(small_graph_path, fake_gpu, monkeypatch):
    run_cli("build --fp16 --device cpu")
    monkeypatch.setattr(cuda, "list_gpus", lambda: ((replace(GPU, capability=75),), ""))
    assert open_runner(ENGINE_PATH).gpu.capability == 75
    edit_record(details={})
    with pytest.raises(Refusal, match="from Ampere on"):
        open_runner(ENGINE_PATH)


def test_full_disk_preserves_existing_engine(small_graph_path, monkeypatch):
    run_cli("build --fp16")
    original_files, write_bytes = {path: path.read_bytes() for path in Path("engines").iterdir()}, Path.write_bytes

    def write_until_full(path, data):
        if path.parent.name == "engines" and data.startswith(b"{"):
            write_bytes(path, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert "No space left" in run_cli("build --fp16 --batch 2", 1).stderr
    assert {path: path.read_bytes() for path in Path("engines").iterdir()} == original_files


@pytest.mark.full
def test_sigint_writes_no_engine(trained_graph_path):
    link_project(trained_graph_path)
    command = [sys.executable, "-m", "errnet_trt", "build", "--fp32"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        stderr = b""
        while b"Building with" not in stderr and (chunk := process.stderr.read1()):
            stderr += chunk
        process.send_signal(signal.SIGINT)
        stderr += process.stderr.read()
    assert process.returncode == 1 and b"Traceback" not in stderr
    assert not list(Path("engines").glob("*"))


def test_engine_that_fails_parity_is_not_written(small_graph_path, fake_gpu, monkeypatch):
    save_graph(make_small_graph(seed=1), Path("other.onnx"))
    monkeypatch.setattr(builder, "_build_serialized_network", lambda *_: Path("other.onnx").read_bytes())
    assert "Engine parity check failed" in run_cli("build --fp16", 1).stderr
    assert not ENGINE_PATH.exists()


def test_runtime_creation_failure_raises(small_graph_path, fake_gpu, monkeypatch):
    def raise_null_pointer_error(logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    run_cli("build --fp16")
    monkeypatch.setattr(trt.get_library().api, "Runtime", raise_null_pointer_error)
    with pytest.raises(Refusal, match="could not start"):
        open_runner(ENGINE_PATH)


@pytest.mark.parametrize("options", ["", "--tune --batch 1"])
def test_int8_build_retries_with_fp32_scales(small_graph_path, synthetic_dataset, fake_gpu, monkeypatch, options):
    def fake_build(library, graph, *args):
        if any(
            tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in onnx.load_from_string(graph).graph.initializer
        ):
            raise builder.BuildFailed("Could not infer output types for operation: dequantize")
        assert not can_build_int8() or fake_gpu.real_build(library, graph, *args[:2], None, *args[3:])
        return graph

    monkeypatch.setattr(builder, "_build_serialized_network", fake_build)
    monkeypatch.setattr("errnet_trt.lowering.tune._generate_search_steps", lambda *_: ())
    assert "FP32 scales" in run_cli(f"build --int8 --calib {synthetic_dataset} {options}").stderr
    assert open_runner("engines/errnet.int8.engine").info.precision == "int8"


def test_graph_is_written_when_tensorrt_is_missing(small_graph_path, monkeypatch):
    monkeypatch.setattr(trt, "list_installed_libraries", list)
    assert 'pip install "tensorrt>=' in run_cli("build --fp16", 1).stderr
    assert Path("export/errnet.fp16.onnx").exists()


@pytest.mark.skipif("tensorrt_rtx" not in trt.list_installed_libraries(), reason="needs tensorrt_rtx")
class TestLibraries:
    def test_rtx_on_hopper_suggests_full_library(self, small_graph_path, fake_gpu, monkeypatch):
        monkeypatch.setattr(cuda, "list_gpus", lambda: ((replace(GPU, capability=90),), ""))
        monkeypatch.setattr(trt.get_library(), "release", (1, 7))
        assert '"tensorrt>=' in run_cli("build --fp16", 1).stderr

    def test_old_rtx_cannot_build_int8(self, small_graph_path, synthetic_dataset, monkeypatch):
        library = trt.get_library()
        monkeypatch.setattr(library, "release", (1, 6))
        monkeypatch.setattr(library.api.Builder, "build_serialized_network", lambda *_: None)
        assert "cannot build INT8" in run_cli(f"build --int8 --calib {synthetic_dataset}", 1).stderr
        assert Path("export/errnet.int8.onnx").exists()

    @pytest.mark.parametrize("gpu", [None, GPU])
    def test_plans_are_capturable_and_target_every_rtx_gpu(self, gpu):
        library = trt.get_library()
        config = builder._create_builder_config(
            library, library.create_object("Builder"), make_small_graph().info, 2, gpu, BuildDetails(turing=True)
        )
        targets = {config.get_compute_capability(index).name for index in range(config.num_compute_capabilities)}
        assert config.get_flag(library.api.BuilderFlag.REQUIRE_USER_ALLOCATION)
        assert targets == {"CURRENT"} if gpu else targets >= {"SM75", "SM86", "SM89", "SM120"}

    @pytest.mark.parametrize(("batch", "expected"), [(1, [1]), (4, [4, 1])])
    def test_profile_zero_covers_every_batch_size(self, monkeypatch, batch, expected):
        library, profiles = trt.get_library(), []
        add_profile = library.api.IBuilderConfig.add_optimization_profile
        monkeypatch.setattr(
            library.api.IBuilderConfig,
            "add_optimization_profile",
            lambda config, profile: profiles.append(profile.get_shape("image")) or add_profile(config, profile),
        )
        builder._create_builder_config(
            library, library.create_object("Builder"), make_small_graph().info, batch, None, BuildDetails()
        )
        assert [[shape[0] for shape in shapes] for shapes in profiles] == [[1, size, size] for size in expected]

    @pytest.mark.parametrize(("precision", "is_rtx"), [("fp32", True), ("fp32", False), ("fp16", False)])
    def test_tf32_is_disabled(self, monkeypatch, precision, is_rtx):
        library, info = trt.get_library(), replace(make_small_graph().info, precision=precision)
        trt_builder = library.create_object("Builder")
        (config := trt_builder.create_builder_config()).set_flag(library.api.BuilderFlag.TF32)
        monkeypatch.setattr(library.api.Builder, "create_builder_config", lambda _: config)
        monkeypatch.setattr(library, "is_rtx", is_rtx)
        builder._create_builder_config(library, trt_builder, info, 1, None, BuildDetails())
        assert not config.get_flag(library.api.BuilderFlag.TF32)

    def test_full_library_build_writes_timing_cache(self, small_graph_path, fake_gpu, monkeypatch):
        """Uses the `tensorrt_rtx` builder, which has the same API."""
        monkeypatch.setattr(trt.get_library(), "is_rtx", False)
        monkeypatch.setattr(builder, "_build_serialized_network", fake_gpu.real_build)
        for _ in range(2):
            assert builder.build_plan(small_graph_path.read_bytes(), make_small_graph().info, 2, GPU).gpu == GPU.name
        assert len(list((get_cache_dir() / "timing").iterdir())) >= 1


def test_retry_without_turing_logs_only_a_notice(monkeypatch, caplog):
    def fake_build_plan(graph, info, batch, gpu, settings):
        if settings.turing:
            raise builder.BuildFailed("could not build the engine: Myelin")
        return settings

    monkeypatch.setattr(builder, "build_plan", fake_build_plan)
    assert not builder.build_with_retries(make_small_graph(), 1, None, BuildDetails()).turing
    assert caplog.messages == ["Building again without Turing cards, which lack some FP32 operators."]
