import numpy as np

from errnet_trt.backends.fused.builder import assemble_engine, build_fused_engine
from errnet_trt.backends.fused.engine import ARENA, WEIGHTS
from errnet_trt.backends.fused.launcher import Launcher
from errnet_trt.backends.fused.runner import FusedRunner
from errnet_trt.datasets.samples import create_synthetic_samples
from errnet_trt.lowering.budget import Quantizer
from errnet_trt.lowering.calibration import CalibrationSet, calibrate_graph
from errnet_trt.lowering.half import to_half
from errnet_trt.system import cuda
from tests.support.models import make_synthetic_pixels, run_graph


def lower_to_precision(graph, precision, keep_fp32=(), keep_fp16=()):
    if precision == "fp16":
        return to_half(graph, keep_fp32)
    statistics = calibrate_graph(graph, CalibrationSet(tuple(create_synthetic_samples(3)), (), "three", ""), "mse")
    return Quantizer(graph, statistics, keep_fp32).quantize_graph(keep_fp16)


def assert_fused_matches_onnxruntime(graph, batch=1):
    gpu, pixels = cuda.select_gpu("cuda"), make_synthetic_pixels(batch)
    with FusedRunner("fused", build_fused_engine(graph, batch, gpu).data, graph.info, batch, gpu) as runner:
        actual = runner.run_pixels(pixels)
    # FP16 rounding between layers flips INT8 levels, so two INT8 runs differ about as much as each does from FP32.
    # `test_every_int8_value_is_correctly_rounded` is the strict test.
    mean_limit, max_limit = {"fp32": (1e-5, 1e-4), "fp16": (6e-4, 0.02), "int8": (1e-2, 0.3)}[graph.info.precision]
    for name, expected in run_graph(graph, pixels).items():
        error = np.abs(actual[name] - expected)
        assert error.mean() < mean_limit and error.max() < max_limit, (name, error.mean(), error.max())


def run_launches(launches, x, **shapes):
    """Run `launches` on `x` as an engine schedule, on the real or fake GPU. Return FP32 outputs of `shapes`."""
    gpu, batch = cuda.select_gpu("cuda"), len(x)
    engine = assemble_engine({batch: dict.fromkeys(launches, 1.0)})
    outputs = {name: np.full((batch, *shape), np.nan, np.float32) for name, shape in shapes.items()}
    input_names = {buffer.io_name for launch in launches for buffer in launch.buffers} - {None, *outputs}
    contents = {input_names.pop(): x, WEIGHTS: np.frombuffer(engine.weights + bytes(4), np.uint8), **outputs}
    with gpu.use_context():
        resources, launcher = cuda.CudaResources(gpu), Launcher(gpu, engine.kernels)
        stream, addresses, host_arrays = (
            resources.create_stream(),
            {ARENA: resources.allocate_memory(engine.arena + 4)},
            {},
        )
        for name, values in contents.items():
            host_arrays[name] = np.frombuffer(cuda.allocate_pinned_memory(gpu, values.nbytes), values.dtype).reshape(
                values.shape
            )
            host_arrays[name][:], addresses[name] = values, resources.allocate_memory(values.nbytes)
            cuda.call_driver("cuMemcpyHtoDAsync", addresses[name], host_arrays[name].ctypes.data, values.nbytes, stream)
        launcher.create_enqueuer(engine.get_schedule(batch), addresses, batch, resources, stream)()
        for name in outputs:
            cuda.call_driver(
                "cuMemcpyDtoHAsync", host_arrays[name].ctypes.data, addresses[name], host_arrays[name].nbytes, stream
            )
        cuda.call_driver("cuStreamSynchronize", stream)
    return {name: host_arrays[name].copy() for name in outputs}
