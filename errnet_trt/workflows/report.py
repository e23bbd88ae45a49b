"""Render a deployment as a self-contained HTML page."""

import base64
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from ..contract import MASK, OUTPUTS
from ..images import png
from ..images.preprocessing import to_gray_levels
from ..measure.charts import create_subplots, encode_figure, escape_label
from ..system.cache import get_cache_dir
from ..system.overwrite import OutputPath, require_signature
from ..templates import render_template
from .deploy import Deployment, WorstImage

_THUMBNAIL_SIZE = 224, 224


def _to_data_uri(data: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"


def _render_thumbnails(image: WorstImage, trained: bool) -> dict[str, str]:
    """Return data URIs by caption. Random weights produce no meaningful mask, so omit the masks unless `trained`."""
    error = np.abs(image.actual - image.expected)
    heatmap = cv2.applyColorMap(to_gray_levels(error / max(error.max(), 1e-9)), cv2.COLORMAP_INFERNO)[:, :, ::-1]
    masks = {"PyTorch's": image.expected, "this model's": image.actual}
    masks = {f"{label} {image.output}": to_gray_levels(values) for label, values in masks.items()}
    panels = {"input": image.pixels, **(masks if trained else {}), f"difference, 0 to {error.max():.2g}": heatmap}
    resized = {key: cv2.resize(pixels, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for key, pixels in panels.items()}
    return {caption: _to_data_uri(png.encode_png(pixels), "png") for caption, pixels in resized.items()}


def _render_charts(deployment: Deployment) -> str:
    figure, (fps_axis, cdf_axis) = create_subplots("Speed against accuracy", "Latency for one photo, host to host")
    differences = {row.model: row.outputs[MASK].mean_abs for row in deployment.parity.results}
    for row in (row for row in deployment.bench.results if row.batch == 1):
        fps_axis.plot(row.fps, max(differences[row.model], 1e-9), "o", label=escape_label(Path(row.model).name))
        cdf_axis.plot(row.quantiles_ms, range(101))
    fps_axis.set(xlabel="FPS for one photo", ylabel="mean difference from PyTorch on P_3", yscale="log")
    fps_axis.set_xlim(0, fps_axis.get_xlim()[1] * 1.05)
    cdf_axis.set(xlabel="milliseconds", ylabel="% of runs that were faster")
    cdf_axis.set_xlim(0)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return _to_data_uri(encode_figure(figure, "svg"), "svg+xml")


def _redact_paths(message: str, deployment: Deployment) -> str:
    """Return `message` with this machine's directory paths replaced by short names."""
    names = {str(path): root.resolve().name for root in deployment.folders for path in (root, root.resolve())}
    names = {str(Path.cwd()): ".", str(get_cache_dir()): "the cache", str(Path.home()): "~", **names}
    for directory in sorted((path for path in names if len(Path(path).parts) > 1), key=len, reverse=True):
        message = message.replace(directory, names[directory])
    return message


def create_report_output(path: Path, overwrite: bool) -> OutputPath:
    signature = b"<title>errnet-trt deployment report</title>"
    return OutputPath(path, "--report", overwrite, require_signature(signature, 1024))


def write_report(deployment: Deployment, output: OutputPath) -> None:
    thumbnails = {
        model: [(image.name, _render_thumbnails(image, deployment.info.trained)) for image in images]
        for model, images in deployment.worst.items()
    }
    skipped = [
        replace(entry, model=_redact_paths(entry.model, deployment), reason=_redact_paths(entry.reason, deployment))
        for entry in deployment.skipped
    ]
    context = {"skipped": skipped, "outputs": OUTPUTS, "charts": _render_charts(deployment), "thumbnails": thumbnails}
    page = render_template("report.html", deployment=deployment, **context)
    output.write_bytes(page.encode(errors="replace"))
