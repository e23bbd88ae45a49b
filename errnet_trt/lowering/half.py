"""Conversion of an FP32 graph to FP16. TensorRT's strongly typed networks take their precision from the graph only."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import numpy as np

from ..contract import INPUT_SIZE
from ..datasets.synthetic import generate_synthetic_image
from ..graph.ir import Graph, GraphEditor
from .ranges import measure_peak_magnitudes

MAX_SAFE_PEAK = 65504 / 16
"""Headroom for activations 4× the largest observed, which the edge module's product squares."""
MIN_SAFE_PEAK = 2.0**-10
"""A tensor whose peak magnitude is below this consists mostly of FP16 subnormals."""
MAX_SAFE_LOGIT = 128.0
"""Above this, FP16 values are 1/8 apart, which a softmax turns into errors of 6%."""


def generate_probe_images() -> Iterator[np.ndarray]:
    """Yield synthetic scenes, then inputs more extreme than real images: full contrast, stripes, black and white."""
    scenes = [generate_synthetic_image(20_000 + seed)[0] for seed in range(6)]
    y, x = np.mgrid[:INPUT_SIZE, :INPUT_SIZE]
    patterns = [x // 4 % 2, (x // 16 + y // 16) % 2, x < 0, x >= 0]
    extremes = [pixels > pixels.mean() for pixels in scenes[:2]] + [np.dstack([pattern] * 3) for pattern in patterns]
    return chain(scenes, ((frame * 255).astype(np.uint8) for frame in extremes))


def find_fp16_unsafe_nodes(
    graph: Graph, images: Iterable[np.ndarray], known_peaks: Mapping[str, float] | None = None
) -> list[str]:
    """Return the nodes with an input or output near the limits of FP16, on `images` or in `known_peaks`."""
    maxima = {
        name: max(peak, (known_peaks or {}).get(name, 0.0))
        for name, peak in measure_peak_magnitudes(graph, images).items()
    }
    unsafe = {name for name, peak in maxima.items() if peak > MAX_SAFE_PEAK or 0 < peak < MIN_SAFE_PEAK}
    unsafe |= {name for name, value in graph.constants.items() if max(value.max(), -value.min()) > MAX_SAFE_PEAK}
    unsafe |= {node.inputs[0] for node in graph.find_nodes("Softmax") if maxima[node.inputs[0]] > MAX_SAFE_LOGIT}
    return [node.name for node in graph.nodes if unsafe.intersection(node.inputs + node.outputs)]


def to_half(graph: Graph, keep_fp32: Iterable[str]) -> Graph:
    """Convert all nodes to FP16 except `keep_fp32` and input normalization. Inputs and outputs keep their dtypes."""
    fp32_nodes = set(keep_fp32)
    edit = GraphEditor(graph)
    converted: dict[str, tuple[str, np.dtype]] = {name: (name, spec.dtype) for name, spec in graph.inputs.items()}
    casts: dict[tuple[str, np.dtype], str] = {}

    def cast_input(name: str, dtype: np.dtype) -> str | np.ndarray:
        if not name or graph.specs[name].dtype.kind != "f":
            return name
        if name in graph.constants:
            return graph.constants[name].astype(dtype, copy=False)
        source, source_dtype = converted[name]
        if source_dtype != dtype and (name, dtype) not in casts:
            casts[name, dtype] = edit.add_cast(f"{name}/{dtype}", source, dtype)
        return casts.get((name, dtype), source)

    for node in graph.nodes:
        dtype = np.dtype(np.float32 if node.name in fp32_nodes or node.name.startswith("image/") else np.float16)
        cast_count = 1 if node.op == "Resize" else len(node.inputs)  # The scales of a Resize are always FP32.
        outputs = [f"{name}/half" if name in graph.outputs and dtype == np.float16 else name for name in node.outputs]
        inputs = [cast_input(name, dtype) for name in node.inputs[:cast_count]]
        edit.add_node(node.op, outputs, *inputs, *node.inputs[cast_count:], **node.attrs)
        for name, output in zip(node.outputs, outputs):
            converted[name] = output, dtype
            if output != name:
                edit.add_cast(name, output, np.float32)
    return (
        edit.build_graph()
        .replace_info(precision="fp16")
        .replace_metadata(kept_fp32=tuple(sorted(fp32_nodes)), portable=True)
    )
