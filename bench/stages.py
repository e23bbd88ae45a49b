"""The stages of `bench.gpu_check`: their commands, and the values that fill them in on a GPU and in a rehearsal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    commands: tuple[str, ...]
    timeout: float
    """In seconds, for all of `commands`, on 16 cores. A stage also gets the time that earlier stages left unused."""
    is_concurrent: bool = False
    """Whether it times nothing, and so runs at the start, together with the other such stages."""
    needs_tensorrt: bool = False
    needs_gpu: bool = False
    """Whether a rehearsal skips it."""


_CLI = "{python} -m errnet_trt -q"
_PYTEST = "{python} -m pytest -p no:cacheprovider -q"
_PEERS = "{python} -m bench.peers {weights} {calib} --work . --seconds {seconds}"
_INDUCTOR = "{python} -m bench.precompile inductor {weights} --batch"
_SANITIZER = "compute-sanitizer --report-api-errors no --error-exitcode 1 --tool"
_KERNEL_TESTS = "{root}/tests/backends/fused/test_kernels.py"


def _define_engine_stage(backend: str, precision: str, timeout: float) -> Stage:
    calibration = "{calib}" if precision == "int8" else ""
    build = f"build export/ours-five.onnx --{precision} {calibration} --backend {backend} --batch {{batch}} {{build}}"
    parity = f"parity {{{backend}_{precision}}} {{weights}} {{images}} --json parity-{backend}-{precision}.json"
    return Stage((f"{_CLI} {build}", f"{_CLI} {parity}"), timeout, needs_tensorrt=backend == "tensorrt")


FIRST_RUN = {
    "compile": Stage(("{python} -m bench.precompile fused {weights} {calib} --batch 1,{batch} {layers}",), 160, True),
    "inductor-1": Stage((f"{_INDUCTOR} 1",), 160, True, needs_gpu=True),
    "inductor-32": Stage((f"{_INDUCTOR} {{batch}}",), 160, True, needs_gpu=True),
    "doctor": Stage((f"{_CLI} doctor --json doctor.json",), 160, True),
    "kernels": Stage((f"{_PYTEST} {{kernel_tests}} {_KERNEL_TESTS}",), 160, True),
    "tensorrt-fp16": _define_engine_stage("tensorrt", "fp16", 40),
    "fused-fp16": _define_engine_stage("fused", "fp16", 70),
    "fused-int8": _define_engine_stage("fused", "int8", 70),
    "comparison": Stage((f"{_PEERS} --batch {{batches}} --only {{first_rows}} --json comparison.json",), 110),
    "profile": Stage(
        (f"{_CLI} bench {{profiled}} --profile --batch {{batches}} --seconds 0.2 --json profile.json",), 22
    ),
}
"""Its timeouts add up to less than eight minutes."""

LATER_RUNS = {
    "tests": Stage((f"{_PYTEST} {{other_tests}} {{gpu_test_files}}",), 300, True),
    "sanitizer": Stage(
        tuple(f"{_SANITIZER} {tool} {_PYTEST} -m gpu {_KERNEL_TESTS}" for tool in ("memcheck", "racecheck")),
        240,
        needs_gpu=True,
    ),
    "lean": Stage((f"{_PEERS} --batch {{batches}} --only {{lean_rows}} --json lean.json",), 360),
    "all-peers": Stage((f"{_PEERS} --batch {{batches}} --only {{all_rows}} --json all-peers.json",), 570),
    "tune": Stage((f"{_PEERS} --tune --batch 1 --only {{tuned_rows}} --json tune.json",), 570),
    "deploy": Stage((f"{_CLI} deploy {{weights}} {{calib}} --seconds {{seconds}}",), 420),
    "train": Stage((f"{_CLI} train scenes --out scenes.safetensors --imagenet none --overwrite {{training}}",), 150),
    "directory": Stage(
        (
            f"{_CLI} export --weights {{trained_weights}} --input uint8 --outputs P_3 --out export/lean.onnx",
            f"{_CLI} build export/lean.onnx --fp16 --backend {{backend}} --batch {{batch}} {{build}}",
            "{python} -m bench.directory {photos} {lean} --weights {trained_weights} {directory} --json directory.json",
        ),
        240,
    ),
}
STAGES = FIRST_RUN | LATER_RUNS

GPU_VALUES = {
    "batch": "32",
    "batches": "1,32",
    "seconds": "0.5",
    "build": "",
    "layers": "",
    "kernel_tests": "-m gpu --numprocesses 4",
    "other_tests": "-m gpu --numprocesses 4 -k 'not test_kernels'",
    "tensorrt_fp16": "engines/ours-five.fp16.engine",
    "fused_fp16": "engines/ours-five.fp16.fused",
    "fused_int8": "engines/ours-five.int8.fused",
    "profiled": "engines/ours-five.fp16.fused engines/ours-five.int8.fused",
    "first_rows": "'torch-compile|plain-|ours-(tensorrt-fp16|fused-fp16|fused-int8)$'",
    "lean_rows": "'torch-compile|plain-|ours-(tensorrt-fp16|fused-fp16|fused-int8)-lean'",
    "all_rows": ".",
    "tuned_rows": "'plain-|ours-tensorrt-fp16-lean'",
    "training": "--epochs 3",
    "directory": "--count 2000 --repeats 1",
}
REHEARSAL_VALUES = {
    "batch": "2",
    "batches": "1",
    "seconds": "0.02",
    "build": "--graph-only",
    "layers": "--layers 1",
    "kernel_tests": "-k 'fake and (convolution or attention)'",
    "other_tests": "-k 'test_contract and fake and batch'",
    "tensorrt_fp16": "export/ours-five.fp16.onnx",
    "fused_fp16": "export/ours-five.fp16.onnx",
    "fused_int8": "export/ours-five.int8.onnx",
    "profiled": "export/ours-five.fp16.onnx",
    "first_rows": "'eager|ours-onnxruntime-fp32$'",
    "lean_rows": "ours-onnxruntime-fp32-lean",
    "all_rows": "eager",
    "tuned_rows": "eager",
    "training": "--epochs 1 --scales 0.25",
    "directory": "--count 4 --repeats 1",
}
