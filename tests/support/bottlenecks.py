"""A few ResNet layers of any width, in which the fused compiler finds every kind of fusion."""

import numpy as np

from errnet_trt.backends.fused.fusions import list_fusions, select_cheapest_cover
from errnet_trt.backends.fused.match import convert_graph_to_steps
from errnet_trt.backends.fused.prepare import rewrite_for_nhwc
from tests.support.models import create_graph_editor, make_conv_weights


def build_bottlenecks(precision, size=(28, 20), stem=32, inner=48, outer=80):
    """Return a stem, a pool, blocks `a` (with a projection shortcut) and `b`, and a head, pruned by default."""
    rng, editor = np.random.default_rng(0), create_graph_editor(["y"], x=(3, *size))

    def add_qdq(x):
        if precision == "fp16":
            return x
        qparams = np.float16(rng.uniform(3, 6) / 127), np.zeros((), np.int8)
        return editor.add_node(
            "DequantizeLinear", f"{x}/dq", editor.add_node("QuantizeLinear", f"{x}/q", x, *qparams), *qparams
        )

    def add_conv(name, x, out_channels, in_channels, kernel_size, stride=1):
        weight, bias = (
            array.astype(np.float16) for array in make_conv_weights(rng, out_channels, in_channels, kernel_size)
        )
        if name == "stem":  # Multiples of 1/64, so that sums over a similarly rounded input are exact in any order.
            weight = np.rint(weight * 64) / 64
        elif precision == "int8":
            scales = np.abs(weight).max((1, 2, 3)) / np.float16(126)
            levels = np.rint(weight / scales[:, None, None, None]).astype(np.int8)
            weight = editor.add_node(
                "DequantizeLinear", f"{name}/w", levels, scales, np.zeros(out_channels, np.int8), axis=0
            )
        window = {"strides": [stride] * 2, "dilations": [1, 1], "pads": [kernel_size // 2] * 4, "group": 1}
        return editor.add_node("Conv", name, x, weight, bias, **window)

    def add_relu(x):
        return editor.add_node("Relu", f"{x}/relu", x)

    def add_block(name, x, in_channels, shortcut):
        y = add_qdq(add_relu(add_conv(f"{name}1", x, inner, in_channels, 1)))
        y = add_qdq(add_relu(add_conv(f"{name}2", y, inner, inner, 3)))
        return add_qdq(
            add_relu(editor.add_node("Add", f"{name}/sum", add_conv(f"{name}3", y, outer, inner, 1), shortcut))
        )

    x = add_relu(add_conv("stem", editor.add_cast("half", "x", np.float16), stem, 3, 7, 2))
    x = add_qdq(editor.add_node("MaxPool", "pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    x = add_block("a", x, stem, add_qdq(add_conv("shortcut", x, outer, stem, 1)))
    editor.add_cast("y", add_conv("head", add_block("b", x, outer, x), 16, outer, 3, 2), np.float32)
    return editor


def get_steps_and_fusions(editor):
    """Return the steps, and the fusion candidates by the names of the steps they replace. `*` marks resident input."""
    steps = convert_graph_to_steps(rewrite_for_nhwc(editor.build_graph()))

    def format_name(fusion):
        parts = (step.name.removeprefix("stem/").partition("/")[0] for step in fusion.replaces)
        return "*" * (fusion.step.kernel == "pointwise" and not fusion.is_unfused) + " ".join(parts)

    return steps, {format_name(fusion): fusion for fusion in list_fusions(steps)}


def complete_cover(steps, fusions_by_name, required):
    """Return the `required` fusions, plus the unfused candidate of every other step."""
    selected = select_cheapest_cover(
        steps,
        {
            fusion: 1 - 9 * (fusion in required)
            for fusion in fusions_by_name.values()
            if fusion.is_unfused or fusion in required
        },
    )
    assert set(required) <= set(selected)
    return selected
