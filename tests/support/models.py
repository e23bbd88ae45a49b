"""Small graphs and data sets, and helpers that run them."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from errnet_trt.artifacts.info import ModelInfo
from errnet_trt.backends.onnxruntime.runner import OnnxRunner
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.cli import main
from errnet_trt.contract import INPUT, INPUT_SIZE, OUTPUTS
from errnet_trt.datasets.synthetic import generate_synthetic_image
from errnet_trt.graph.ir import BATCH, Graph, GraphEditor, TensorSpec

ROOT = Path(__file__).parents[2]
BILINEAR = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}


def can_build_int8():
    """Return whether the installed TensorRT builds INT8. `tensorrt_rtx` 1.6, which an H100 uses, does not."""
    return bool(trt.list_installed_libraries()) and not (
        trt.get_library().is_rtx and trt.get_library().release < (1, 7)
    )


def run_cli(command, status=0):
    """Run `command` in this process and assert its exit `status`. An unhandled exception fails the test."""
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def create_graph_editor(outputs, **shapes):
    inputs = {name: TensorSpec(np.dtype(np.float32), (BATCH, *shape)) for name, shape in shapes.items()}
    return GraphEditor(Graph((), {}, inputs, tuple(outputs)))


def make_conv_weights(rng, out_channels, in_channels, size):
    weight = (
        rng.standard_normal((out_channels, in_channels, size, size), np.float32) * (2 / in_channels / size**2) ** 0.5
    )
    return weight, 0.1 * rng.standard_normal(out_channels, np.float32)


def add_resize_node(editor, output_name, x, scale):
    return editor.add_node("Resize", output_name, x, "", np.array([1, 1, scale, scale], np.float32), **BILINEAR)


def make_small_graph(seed=0, trained=True, gain=1.0, outlier=1.0):
    """Return a graph with a stem, three residual blocks, a product of two maps, and five heads.

    `gain` scales the product, and `outlier` scales one input channel of `block1.b`. In exact arithmetic, neither
    changes the outputs.
    """
    rng = np.random.default_rng(seed)
    editor = create_graph_editor(OUTPUTS, **{INPUT: (3, INPUT_SIZE, INPUT_SIZE)})
    x = editor.add_conv("stem", INPUT, *make_conv_weights(rng, 16, 3, 16), strides=[16, 16], pads=[0] * 4)
    x = editor.add_node("Relu", "stem/relu", x)
    for block in range(3):
        (weight_a, bias), (weight_b, bias_b) = make_conv_weights(rng, 16, 16, 3), make_conv_weights(rng, 16, 16, 1)
        if block == 1:
            weight_a[0], bias[0], weight_b[:, 0] = (
                weight_a[0] * outlier,
                (bias[0] + 1) * outlier,
                weight_b[:, 0] / outlier,
            )
        y = editor.add_node("Relu", f"block{block}.a/relu", editor.add_conv(f"block{block}.a", x, weight_a, bias))
        y = editor.add_node(
            "Add", f"block{block}.b/add", editor.add_conv(f"block{block}.b", y, weight_b / 3, bias_b), x
        )
        x = editor.add_node("Relu", f"block{block}.b/relu", y)
    left, right = (
        editor.add_conv(name, x, *(gain / 3 * array for array in make_conv_weights(rng, 16, 16, 1)))
        for name in ("left", "right")
    )
    weight, bias = make_conv_weights(rng, 16, 16, 1)
    y = editor.add_conv("mix", editor.add_node("Mul", "product", left, right), weight / np.float32(3 * gain**2), bias)
    x = editor.add_node("Add", "mix/add", y, x)
    for name in OUTPUTS:
        weight, bias = make_conv_weights(rng, 1, 16, 1)
        head = editor.add_conv(f"head.{name}", x, 1.5 * (weight - weight.mean()), bias - 1.5)
        editor.add_node("Sigmoid", name, add_resize_node(editor, f"head.{name}/resize", head, 16))
    info = ModelInfo("released", "resnet50", "small.pth", f"small-{seed}", trained)
    return editor.build_graph().replace_metadata(info=info)


def make_synthetic_pixels(count):
    return np.stack([generate_synthetic_image(seed)[0] for seed in range(count)])


def run_graph(graph, pixels):
    return OnnxRunner.from_graph(graph, "graph").run_pixels(pixels)


def replace_matching_nodes(graph, predicate, **changes):
    """Return `graph` with `changes` applied to the nodes that match `predicate`."""
    return replace(graph, nodes=tuple(replace(node, **changes) if predicate(node) else node for node in graph.nodes))


def link_project(graph_path):
    path = Path("export/errnet.onnx")
    path.parent.mkdir(exist_ok=True)
    os.link(graph_path, path)
    return path


def write_dataset(root, count, photos="Imgs", masks="GT", name="scene-{}", size=(160, 120)):
    for seed in range(count):
        pixels, mask = generate_synthetic_image(seed)
        for directory, image, suffix in ((photos, pixels, "jpg"), (masks, mask.astype(np.uint8) * 255, "png")):
            path = Path(root, directory, f"{name.format(seed)}.{suffix}")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).resize(size, Image.Resampling.NEAREST).save(path)
    return Path(root)


def read_image_array(path):
    with Image.open(path) as image:
        return np.asarray(image)
