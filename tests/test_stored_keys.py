"""Stored keys and public Python names, as string literals.

Most stored keys are dataclass field names, so renaming a field changes a file format. If a test here fails after a
rename, revert the rename or add a migration.
"""

import ast
import dataclasses
import inspect
import io
import json
import pkgutil
import typing
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from errnet_trt.artifacts.engine import BuiltEngine, EngineFile, write_engine
from errnet_trt.artifacts.graph import GraphFile
from errnet_trt.artifacts.metadata import GraphMetadata
from errnet_trt.artifacts.project import ModelSelection
from errnet_trt.backends.fused.engine import Engine
from errnet_trt.graph.storage import load_graph, save_graph
from errnet_trt.measure import saved_reference
from errnet_trt.measure.environment import describe_environment
from errnet_trt.model.checkpoint import read_state
from errnet_trt.model.weights import create_network
from errnet_trt.training.pruning.recipe import PruningRecipe
from errnet_trt.training.recipe import Recipe
from errnet_trt.training.resume import ResumeFile
from errnet_trt.workflows.prune import prune
from errnet_trt.workflows.train import train
from tests.support.models import ROOT, write_dataset
from tests.support.pruning import patch_pruning_limits

SAMPLE_PROJECT = ROOT / "tests/data/format-2/project"


def make_schema(leaf_keys, **nested_schemas):
    """Return a dict that maps the space-separated `leaf_keys` to `{}`, merged with `nested_schemas`."""
    return {key: {} for key in leaf_keys.split()} | nested_schemas


def get_schema(annotation):
    """Return the nested field names of the dataclass in `annotation`, looking inside containers and unions."""
    if dataclasses.is_dataclass(annotation):
        return {field.name: get_schema(field.type) for field in dataclasses.fields(annotation)}
    return {key: schema for argument in typing.get_args(annotation) for key, schema in get_schema(argument).items()}


def get_result_type(function_name):
    return inspect.signature(pkgutil.resolve_name(f"errnet_trt.{function_name}")).return_annotation


def assert_keys_equal(mapping, expected_keys):
    assert set(mapping) == set(expected_keys.split())


TOLERANCE = make_schema("max_abs mean_abs flipped")
LIMITS = make_schema("", mask=TOLERANCE, others=TOLERANCE)
MODEL_INFO = make_schema("arch encoder weights weights_sha256 trained precision input outputs teacher", budget=LIMITS)
SOURCE = make_schema("path sha256 checksum external")
DIFFERENCE = make_schema("max_abs mean_abs flipped iou worst resembles passed nan", tolerance=TOLERANCE)
LATENCY = make_schema("p50 p90 p99")
SKIPPED_MODEL = make_schema("model reason broken")
MEAN_SCORES = make_schema(
    "model dataset images s_measure e_measure weighted_f mae dice iou max_f max_e empty_images false_alarms auc "
    "by_class"
)
EPOCH_KEYS = "number loss photos_per_second dice mae"
JSON_RESULTS = {
    "bench.bench": make_schema(
        "notes seconds environment",
        files=make_schema("model device items items_per_second stages_ms shares bottleneck failed"),
        skipped=SKIPPED_MODEL,
        results=make_schema(
            "model runtime device precision trained batch fps compute_fps runs quantiles_ms load_s "
            "host_memory_mb gpu_memory_mb layers_ms",
            latency_ms=LATENCY,
            compute_ms=LATENCY,
        ),
    ),
    "parity.parity": make_schema(
        "images environment",
        skipped=SKIPPED_MODEL,
        results=make_schema("model runtime device precision trained reference passed problem note", outputs=DIFFERENCE),
    ),
    "evaluate.evaluate": make_schema(
        "ran_on output stretched unpaired failed non_camouflaged environment",
        results=MEAN_SCORES,
        published=make_schema("dataset model s_measure e_measure weighted_f mae dice iou"),
    ),
    "prune.prune": make_schema(
        "path plot timed photos held_out steps crops minutes failed environment",
        results=make_schema("model side macs parameters latency_ms", scores=MEAN_SCORES),
        agreement=make_schema("mean_abs flipped iou"),
    ),
    "doctor.doctor": make_schema("environment", results=make_schema("name status detail")),
}
# Parameters after `*` are keyword-only, so their order may change.
PUBLIC_SIGNATURES = {
    "Detector": "model device",
    "Detector.predict": "self photos output * tile",
    "Detector.maps": "self photo outputs * tile",
    "Detector.objects": "self photo threshold min_area * tile",
    "Detector.stream": "self photos output batch smooth * tile",
    "Detector.close": "self",
    "runners.open_runner": "model device",
    "runners.Runner.run_pixels": "self pixels outputs",
    "lowering.lower.Calibration": "folder method photos seed budget",
    "training.recipe.Recipe": "epochs batch lr scales validation seed amp",
    "training.pruning.recipe.PruningRecipe": "flops minutes steps side batch lr seed amp",
    "workflows.export.export": "weights * arch encoder optimize input outputs out overwrite reuse",
    "workflows.build.build": "graph precision * calibration batch backend tune graph_only reuse device",
    "workflows.parity.parity": "models * weights images reference save_reference reference_photos device",
    "workflows.bench.bench": "models * batches seconds profile files device",
    "workflows.predict.predict": "inputs out * model save objects gallery overlay_format tile threshold min_area "
    "authors_protocol smooth reconnect resume overwrite batch ray device",
    "workflows.evaluate.evaluate": "datasets * model maps output stretch per_photo curves overwrite device",
    "workflows.train.train": "datasets out recipe * background weights arch encoder imagenet compile overwrite device",
    "workflows.prune.prune": "photos weights out recipe * data arch encoder overwrite device",
    "workflows.deploy.deploy": "weights * calib data arch encoder batch seconds overwrite device",
    "workflows.package.package": "model out * name python workers overwrite",
    "workflows.doctor.doctor": "",
    "workflows.serve.serve": "model * host port token max_mb queue device",
}
PUBLIC_RESULT_FIELDS = {
    "Detector.objects": "score objects",
    "workflows.export.export": "path info passes",
    "workflows.build.build": "graph metadata convolutions engine record cpu_graph",
    "workflows.predict.predict": "ran_on out written skipped failed seconds live",
    "workflows.train.train": "path plot ran_on photos validation_photos kept_epoch history",
    "workflows.deploy.deploy": "info built skipped parity bench scores scored_on hashes worst folders",
    "workflows.package.package": "repository network photo backend needs",
    "workflows.serve.serve": "url ran_on",
}


def test_graph_metadata_keys():
    assert get_schema(GraphMetadata) == make_schema(
        "passes recipe kept_fp32 int8_layers kept_fp16 sensitive ranges portable cpu_form",
        info=MODEL_INFO,
        source=SOURCE,
        typed=SOURCE,
        calibration=make_schema("origin photos digest method seed"),
        budget=make_schema("enforced photos", limits=LIMITS, forms=make_schema("mean_abs flipped passed")),
    )
    metadata = {}
    for name in ("tiny.int8.onnx", "tiny.cpu.int8.onnx"):
        save_graph(load_graph(SAMPLE_PROJECT / "export" / name), Path(name))
        metadata |= {entry.key: entry.value for entry in onnx.load(name).metadata_props}
    expected_keys = (
        "format card preprocessing outputs passes recipe source kept_fp32 portable ranges calibration budget "
        "int8_layers kept_fp16 sensitive cpu_form typed checksum"
    )
    assert set(metadata) == {f"errnet_trt.{key}" for key in expected_keys.split()}
    assert_keys_equal(json.loads(metadata["errnet_trt.preprocessing"]), "colours resize float uint8 photo mean std")


def test_engine_record_keys():
    graphs = [GraphFile(SAMPLE_PROJECT / "export/tiny.onnx")]
    engine_file = write_engine(Path("a.engine"), BuiltEngine(b"plan", "tensorrt", "1", None, None), 1, graphs, [], None)
    assert_keys_equal(
        json.loads(Path("a.engine.json").read_text()),
        "format card batch library version gpu capability sha256 size sources options details recipe",
    )
    assert get_schema(type(engine_file.record)) == make_schema(
        "batch library version gpu capability sha256 size options recipe",
        info=MODEL_INFO,
        sources=SOURCE,
        details=make_schema(
            "optimization_level aux_streams batch_one_profile turing kernels",
            tuning=make_schema("candidate kept outcome ms against_ms"),
            checked=DIFFERENCE,
        ),
    )


def test_model_selection_keys():
    ModelSelection("a.onnx", "digest", False, {}).write()
    assert_keys_equal(json.loads(Path("export/choice.json").read_text()), "format model digest on_gpu rejected")


def test_fused_manifest_keys():
    path = SAMPLE_PROJECT / "engines/tiny.fp16.fused"
    with zipfile.ZipFile(io.BytesIO(Engine.from_bytes(EngineFile(path).read(), path).to_bytes())) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        kernel_members = {f"kernels/{key}.cubin" for key in manifest["kernels"]}
        assert set(archive.namelist()) == {"manifest.json", "weights.bin", *kernel_members}
    assert_keys_equal(manifest, "format arena kernels schedules")
    assert_keys_equal(next(iter(manifest["kernels"].values())), "function threads shared_memory parameters")
    assert_keys_equal(manifest["schedules"]["1"][0], "name kernel pointers grid stream waits dependent")


def test_reference_archive_keys():
    reference, origin = saved_reference.read_reference(SAMPLE_PROJECT / "reference.npz")
    with np.load(io.BytesIO(saved_reference.encode_reference(reference, origin))) as arrays:
        assert_keys_equal(arrays, "format origin names image P_e P_g P_5 P_4 P_3")
        assert_keys_equal(json.loads(str(arrays["origin"])), "info runtime images")


@pytest.mark.parametrize(
    ("arch", "expected_modules"),
    [
        (
            "released",
            {
                "ASPP_Global": "conv bn_x conv2d_0 bn_0 conv2d_1 bn_1 conv2d_2 bn_2 conv2d_3 bn_3 bottleneck bn prelu "
                "sa conv51 conv_out",
                "ASPP_Global.sa": "gamma query_conv key_conv value_conv",
                "sea": "conv1h conv2h conv3h conv4h conv1v conv2v conv3v conv4v conv5 conv_out",
                "sea.conv5": "conv bn",
                "rru_2": "ra_conv1 ra_conv2 ra_conv3 ra_out",
                "": "resnet ASPP_Global sea rru_4 rru_3 rru_2",
            },
        ),
        (
            "paper",
            {
                "prior": "branches merge out",
                "edge": "a b w aw bw merge out",
                "edge.merge": "conv bn",
                "unit3": "out",
                "": "resnet prior edge unit5 unit4 unit3",
            },
        ),
    ],
)
def test_state_dict_keys(arch, expected_modules):
    with torch.device("meta"):
        network = create_network(arch, "resnet50")
    for name, expected_keys in expected_modules.items():
        assert_keys_equal([key.partition(".")[0] for key in network.get_submodule(name).state_dict()], expected_keys)


@pytest.fixture
def resume_path(monkeypatch):
    """The resume file of a run that writes `w.safetensors`. It is not deleted when the run finishes."""
    monkeypatch.setattr(ResumeFile, "delete_file", lambda self: None)
    return Path("w.safetensors.resume")


def test_training_checkpoint_and_resume_keys(narrow_weights, resume_path):
    recipe = Recipe(epochs=1, batch=2, scales=(0.18,), validation=0)
    train([write_dataset("set", 2)], "w.safetensors", recipe, weights=str(narrow_weights), device="cpu")
    metadata = read_state(Path("w.safetensors"))[1]
    assert_keys_equal(metadata, "errnet_trt.format arch encoder from training widths side")
    record = json.loads(metadata["training"])
    assert_keys_equal(record, "recipe kept_epoch history")
    assert_keys_equal(record["recipe"], "epochs batch lr scales validation seed amp")
    assert_keys_equal(record["history"][0], EPOCH_KEYS)
    state = torch.load(resume_path)
    assert_keys_equal(state, "format run network optimizer scaler position best")
    assert_keys_equal(state["position"], "history step loss best_epoch")
    assert_keys_equal(state["position"]["history"][0], EPOCH_KEYS)


def test_pruning_checkpoint_and_resume_keys(narrow_weights, resume_path, monkeypatch):
    monkeypatch.setattr("errnet_trt.training.resume.SAVE_INTERVAL_S", 0)
    monkeypatch.setattr("errnet_trt.training.resume.MAX_SAVE_TIME_FRACTION", float("inf"))
    recipe = PruningRecipe(flops=0.9, side=160, steps=1, batch=1)
    with patch_pruning_limits():
        prune([write_dataset("set", 8)], narrow_weights, "w.safetensors", recipe, device="cpu")
    metadata = read_state(Path("w.safetensors"))[1]
    assert_keys_equal(metadata, "errnet_trt.format arch encoder widths side teacher pruning")
    record = json.loads(metadata["pruning"])
    assert_keys_equal(record, "recipe photos steps crops seconds")
    assert_keys_equal(record["recipe"], "flops minutes steps side batch lr seed amp")
    state = torch.load(resume_path)
    assert_keys_equal(state, "format run network optimizer scaler position kept muon")
    assert_keys_equal(state["position"], "losses crops seconds")
    assert_keys_equal(state["muon"]["state"][0], "momentum")
    # Channel groups are named after `torch.fx` nodes, and so after module attributes and traced functions.
    assert {"image", "network_resnet_conv1", "network_sea_conv5_conv"} <= set(state["kept"])


@pytest.mark.parametrize("function_name", JSON_RESULTS)
def test_json_result_keys(function_name):
    assert get_schema(get_result_type(f"workflows.{function_name}")) == JSON_RESULTS[function_name]


def test_json_environment_keys():
    assert_keys_equal(describe_environment(), "date errnet-trt python system cpu gpus packages")


@pytest.mark.parametrize("name", PUBLIC_SIGNATURES)
def test_public_function_parameters(name):
    positional_names, _, keyword_names = (part.split() for part in PUBLIC_SIGNATURES[name].partition("*"))
    parameters = inspect.signature(pkgutil.resolve_name(f"errnet_trt.{name}")).parameters
    positional_parameters = [key for key, value in parameters.items() if value.kind == value.POSITIONAL_OR_KEYWORD]
    assert positional_parameters[: len(positional_names)] == positional_names
    assert set(keyword_names) <= set(parameters)


@pytest.mark.parametrize("function_name", PUBLIC_RESULT_FIELDS)
def test_public_result_fields(function_name):
    assert set(PUBLIC_RESULT_FIELDS[function_name].split()) <= set(get_schema(get_result_type(function_name)))


def test_detected_object_fields():
    assert {"box", "area", "score", "mask"} <= set(get_schema(get_result_type("Detector.objects"))["objects"])


@pytest.mark.parametrize(
    "name",
    [
        "Refusal",
        "__version__",
        "Detector.device",
        "Detector.outputs",
        "Detector.__enter__",
        "Detector.__exit__",
        "workflows.serve.Server.run",
    ],
)
def test_public_name_is_importable(name):
    assert pkgutil.resolve_name(f"errnet_trt.{name}")


@pytest.mark.parametrize("module_name", ["network", "photo"])
def test_triton_model_import_paths(module_name):
    """These modules import only inside Triton Inference Server, so their source is parsed instead."""
    module = ast.parse((ROOT / f"errnet_trt/serving/{module_name}.py").read_bytes())
    assert "TritonPythonModel" in [node.name for node in module.body if isinstance(node, ast.ClassDef)]
