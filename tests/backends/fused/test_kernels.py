"""Compares each kernel with PyTorch on odd shapes, with GPU-sized tiles. "fake" is Triton's interpreter."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from errnet_trt.backends.fused.candidates import list_tilings
from errnet_trt.backends.fused.launches import Tiling, create_launches
from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.fused.prepare import rewrite_for_nhwc
from errnet_trt.graph.ir import make_int64_array
from errnet_trt.system import cuda
from tests.support.bottlenecks import build_bottlenecks, complete_cover, get_steps_and_fusions
from tests.support.fake_gpu import GPU
from tests.support.fused import run_launches
from tests.support.interpreter import list_large_tilings
from tests.support.models import add_resize_node, create_graph_editor, make_conv_weights

rng = np.random.default_rng(0)


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "fake":
        request.getfixturevalue("interpreted_gpu")
    return cuda.select_gpu("cuda")


@pytest.fixture
def run_graph(gpu):
    def execute_graph(editor, x, tiling=None):
        graph = editor.build_graph()
        steps = convert_graph_to_steps(rewrite_for_nhwc(graph))
        tilings = {
            s: tiling if tiling and s.kernel == "convolve" else list_tilings(s, len(x), gpu, 1)[0] for s in steps
        }
        execute_graph.kernels = [step.kernel for step in steps]
        all_launches = [launch for step in steps for launch in create_launches(step, tilings[step], gpu)]
        return torch.tensor(run_launches(all_launches, x, y=graph.get_shape("y")[1:])["y"])

    return execute_graph


def create_test_inputs(*shape, batch=2):
    x = rng.standard_normal((batch, *shape), np.float32)
    return create_graph_editor(["y"], x=shape), x, torch.tensor(x)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "size", "stride", "dilation", "tiling"),
    [
        (3, 20, 7, 2, 1, None),
        (32, 1, 3, 1, 1, None),
        (26, 26, 3, 2, 1, Tiling(32, 16, 64, stages=2)),
        (64, 40, 1, 2, 1, Tiling(16, 32, 32, 2, stages=2)),
        (32, 17, 3, 1, 4, Tiling(64, 16, 32, 3, stages=3)),
        (3, 20, 7, 2, 1, Tiling(16, 32, 16, stages=2, rows=2)),
        (48, 20, 3, 1, 1, Tiling(16, 32, 32, stages=2, rows=4)),
        (64, 16, 3, 2, 1, Tiling(16, 16, 32, 3, stages=2, rows=2)),
    ],
)
def test_fp16_convolution(run_graph, in_channels, out_channels, size, stride, dilation, tiling):
    editor, x, tensor = create_test_inputs(in_channels, 7, 5)
    weight, bias = (array.astype(np.float16) for array in make_conv_weights(rng, out_channels, in_channels, size))
    pad = size // 2 * dilation
    y = editor.add_conv(
        "conv",
        editor.add_cast("half", "x", np.float16),
        weight,
        bias,
        strides=[stride] * 2,
        dilations=[dilation] * 2,
        pads=[pad] * 4,
    )
    editor.add_cast("y", editor.add_node("PRelu", "prelu", y, np.full((1, 1, 1), 0.25, np.float16)), np.float32)
    expected = F.conv2d(
        tensor.half().float(), torch.tensor(weight).float(), torch.tensor(bias).float(), stride, pad, dilation
    )
    assert_close(run_graph(editor, x, tiling), F.leaky_relu(expected, 0.25), 2e-3)


@pytest.mark.parametrize("split", [1, 9])
def test_int8_convolution_with_residual_and_requantization(run_graph, split):
    editor, x, tensor = create_test_inputs(32, 5, 3)
    int8_weights, scales = (
        rng.integers(-127, 128, (32, 32, 3, 3), np.int8),
        rng.choice([2**-11, 2**-12], 32).astype(np.float32),
    )

    def add_qdq(out, name):
        qparams = np.array(1 / 64, np.float32), np.zeros((), np.int8)
        return editor.add_node(
            "DequantizeLinear", out, editor.add_node("QuantizeLinear", f"{out}/q", name, *qparams), *qparams
        )

    def fake_quantize(values):
        return (values * 64).round().clamp(-128, 127) / 64

    weights = editor.add_node("DequantizeLinear", "w", int8_weights, scales, np.zeros(32, np.int8), axis=0)
    y = editor.add_node(
        "Conv", "conv", add_qdq("in", "x"), weights, strides=[1, 1], dilations=[1, 1], pads=[1] * 4, group=1
    )
    add_qdq("y", editor.add_node("Add", "sum", y, "in"))
    expected = F.conv2d(
        fake_quantize(tensor).double(), torch.tensor(int8_weights * scales[:, None, None, None]).double(), padding=1
    )
    # Every scale is a power of two, so even ties and saturation must agree exactly.
    assert torch.equal(
        run_graph(editor, x, Tiling(16, 16, 32, split, stages=2)),
        fake_quantize(expected.float() + fake_quantize(tensor)),
    )


@pytest.mark.parametrize("scale", [0.25, 2, 3])
def test_resize(run_graph, scale):
    editor, x, tensor = create_test_inputs(5, 4, 12)
    add_resize_node(editor, "y", "x", scale)
    assert_close(run_graph(editor, x), F.interpolate(tensor, scale_factor=scale, mode="bilinear", align_corners=True))


@pytest.mark.parametrize(("op", "reference_pool"), [("MaxPool", F.max_pool2d), ("AveragePool", F.avg_pool2d)])
def test_pooling(run_graph, op, reference_pool):
    editor, x, tensor = create_test_inputs(5, 7, 9)
    attributes = {"count_include_pad": 1} if op == "AveragePool" else {}
    editor.add_node(op, "y", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, **attributes)
    assert_close(run_graph(editor, x), reference_pool(tensor, 3, 2, 1))


def test_mean_and_lookup(run_graph):
    editor, x, tensor = create_test_inputs(21, 13, 11)
    indices = rng.integers(0, 3, (4, 5), np.int32)
    table = editor.add_node(
        "Reshape",
        "table",
        editor.add_node("ReduceMean", "mean", "x", make_int64_array(-1, -2)),
        make_int64_array(-1, 7, 3),
    )
    editor.add_node("Gather", "y", table, indices, axis=2)
    assert_close(run_graph(editor, x), tensor.mean((2, 3)).view(2, 7, 3)[:, :, torch.tensor(indices).long()])


def test_gate_split_and_concatenation(run_graph):
    editor, x, tensor = create_test_inputs(7, 3, 5)
    editor.add_node("Split", ["p", "e"], "x", make_int64_array(1, 6), axis=1)
    gate = editor.add_node("Sub", "gate", np.ones((), np.float32), editor.add_node("Sigmoid", "s", "p"))
    editor.add_node(
        "Concat", "y", editor.add_node("Mul", "gated", gate, "e"), editor.add_node("Relu", "r", "x"), axis=1
    )
    assert_close(run_graph(editor, x), torch.cat([(1 - tensor[:, :1].sigmoid()) * tensor[:, 1:], tensor.relu()], 1))
    assert run_graph.kernels == ["pointwise"] * 2


@pytest.mark.parametrize("gain", [0.7, 200])
def test_attention(run_graph, gain):
    editor, x, tensor = create_test_inputs(44, 5, 7)
    gains = np.repeat([gain, gain, 1], [12, 12, 20]).astype(np.float32)[:, None, None]
    editor.add_node(
        "Split", list("qkv"), editor.add_node("Mul", "large", "x", gains), make_int64_array(12, 12, 20), axis=1
    )
    q, k, v = (
        editor.add_node("Reshape", f"{name}/flat", name, make_int64_array(-1, size, 35))
        for name, size in zip("qkv", (12, 12, 20))
    )
    scores = editor.add_node("MatMul", "scores", editor.add_node("Transpose", "qt", q, perm=[0, 2, 1]), k)
    weights = editor.add_node("Transpose", "wt", editor.add_node("Softmax", "w", scores, axis=-1), perm=[0, 2, 1])
    editor.add_node("Reshape", "y", editor.add_node("MatMul", "attended", v, weights), make_int64_array(-1, 20, 5, 7))
    q, k, v = (tensor * torch.tensor(gains)).flatten(2).transpose(1, 2).split([12, 12, 20], 2)
    assert_close(
        run_graph(editor, x),
        F.scaled_dot_product_attention(q, k, v, scale=1).transpose(1, 2).reshape(2, 20, 5, 7),
        1e-3,
    )


FUSION_TILINGS = {
    "stem pool": Tiling(32, 32, 32, stages=2, rows=5),
    "stem input pool": Tiling(64, 16, 16, stages=2, rows=3),
    "stem input": Tiling(64, 32, 32, stages=2, rows=2),
    "a3 shortcut": Tiling(32, 64, 32, stages=2),
    "a2 a3 shortcut b1": Tiling(32, 64, 64, stages=2, chunk=32),
    "*a3 shortcut b1": Tiling(64, 64, stages=2, chunk=64),
    "b2 b3": Tiling(32, 32, 32, 2, stages=2, chunk=64),
    "*b3": Tiling(32, 64, stages=2, chunk=32),
}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_fused_kernels_match_unfused_kernels(gpu, precision):
    editor, x = build_bottlenecks(precision), np.rint(8 * rng.standard_normal((2, 3, 28, 20), np.float32)) / 8
    steps, fusions_by_name = get_steps_and_fusions(editor)

    def run_fusions(*names):
        tilings = {fusions_by_name[name]: FUSION_TILINGS[name] for name in names}
        for fusion in complete_cover(steps, fusions_by_name, list(tilings)):
            # The interpreter's large tiles exceed a GPU's shared memory.
            get_tilings = list_large_tilings if gpu == GPU else list_tilings
            tilings.setdefault(fusion, get_tilings(fusion.step, 2, gpu, 1)[0])
        all_launches = [
            launch for fusion, tiling in tilings.items() for launch in create_launches(fusion.step, tiling, gpu)
        ]
        return run_launches(all_launches, x, y=(16, 4, 3))["y"]

    expected = run_fusions()
    assert expected.std() > 0.5
    for names in (
        ["stem pool", "a2 a3 shortcut b1", "b2 b3"],
        ["stem input pool", "*a3 shortcut b1", "*b3"],
        ["stem input", "a3 shortcut"],
    ):
        # INT8 sums are exact in any order. FP16 ones are not.
        np.testing.assert_allclose(
            run_fusions(*names), expected, rtol=0, atol=0 if precision == "int8" else 0.01, err_msg=names
        )
