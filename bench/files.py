"""CPU milliseconds per item outside the network: errnet-trt against a plain OpenCV script, on one core. Linux only.

MODEL runs once on each input, and its maps are then replayed, so no GPU is needed. The two sides alternate, and the
median of --repeats is reported. Ours includes the startup of `predict`, and the server rows include the client.
The gil rows sample which share of `predict`'s CPU time holds the GIL: bench/gil.py describes the method.
"""

import io
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import mean, median
from typing import Any

import click
import cv2
import numpy as np
from PIL import Image, ImageCms, ImageOps

from errnet_trt import Detector
from errnet_trt.cli.output import format_environment, format_table
from errnet_trt.contract import INPUT_SIZE, MASK
from errnet_trt.inference.models import open_trained_model
from errnet_trt.measure.environment import describe_environment
from errnet_trt.system.files import encode_json
from errnet_trt.system.progress import log
from errnet_trt.workflows.predict import predict
from errnet_trt.workflows.serve import serve

from .gil import measure_gil_usage
from .media import write_clip, write_large_photo
from .opencv_script import OpenCvScript, read_images
from .replay import ReplayRunner

type Task = Callable[[Sequence[Path], Path], object]
"""Processes the input paths into an empty output directory."""

_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_TARGET_SPEEDUPS = {
    "large-mask": 2,
    "large-objects": 3,
    "large-gallery": 4,
    "large-overlay": 0.9,
    "cod10k-mask": 1.3,
    "cod10k-objects": 1.6,
    "clip-objects": 1.7,
}
_API_TASKS = ("detector-predict", "detector-objects", "server-mask", "server-objects")
_ROW_NAMES = (*_TARGET_SPEEDUPS, *(f"{kind}-{task}" for kind in ("large", "cod10k") for task in _API_TASKS))
_ROW_NAMES += ("clip-live-objects", "gil-mask", "gil-objects")
_MAX_GIL_MS = 0.3
_MAX_MEAN_FLIPPED, _MAX_FLIPPED = 0.001, 0.002


class Tasks:
    """Each task as errnet-trt runs it, and as the script does. `stack` stops the server."""

    def __init__(self, runner: ReplayRunner, stack: ExitStack) -> None:
        self._model, self._stack = runner.name, stack
        detector = Detector(runner.name)
        script = OpenCvScript(
            lambda pixels: runner.replay_outputs(pixels, (MASK,))[MASK][0, 0], runner.info.input == "float"
        )
        self.pairs: dict[str, tuple[Task, Task]] = {
            "mask": (self._run_predict, script.write_masks),
            "objects": (self._write_objects, script.write_objects),
            "gallery": (self._write_gallery, script.write_gallery),
            "overlay": (partial(self._run_predict, save=["overlay"], overlay_format="jpeg"), script.write_overlays),
            "detector-predict": (
                lambda paths, _: [detector.predict(path).shape for path in paths],
                lambda paths, _: [script.predict_probabilities(image).shape for image in read_images(paths)],
            ),
            "detector-objects": (
                lambda paths, _: [detector.objects(path) for path in paths],
                lambda paths, _: [script.find_objects(image) for image in read_images(paths)],
            ),
            "server-mask": (partial(self._post_photos, "/mask"), script.write_masks),
            "server-objects": (partial(self._post_photos, "/objects"), script.write_objects),
            "live-objects": (self._pipe_clip, script.write_objects),
        }

    def _run_predict(self, paths: Sequence[Path], output_directory: Path | None, **kwargs: Any) -> None:
        if failures := predict(paths, output_directory, model=self._model, **kwargs).failed:
            raise click.ClickException(failures[0])

    def _write_objects(self, paths: Sequence[Path], output_directory: Path, gallery: Path | None = None) -> None:
        self._run_predict(paths, None, objects=output_directory / "objects.jsonl", gallery=gallery)

    def _write_gallery(self, paths: Sequence[Path], output_directory: Path) -> None:
        self._write_objects(paths, output_directory, output_directory / "gallery.html")

    def _pipe_clip(self, paths: Sequence[Path], output_directory: Path) -> None:
        os.mkfifo(pipe := output_directory / "pipe")
        threading.Thread(target=pipe.write_bytes, args=[paths[0].read_bytes()], daemon=True).start()
        self._write_objects([pipe], output_directory)

    @cached_property
    def _server_address(self) -> str:
        server = self._stack.enter_context(serve(self._model, port=0))
        self._stack.enter_context(ThreadPoolExecutor(1)).submit(server.run)
        self._stack.callback(server.stop)
        return server.url.removeprefix("http://")

    def _post_photos(self, route: str, paths: Sequence[Path], output_directory: Path) -> None:
        with closing(HTTPConnection(self._server_address, timeout=60)) as connection:
            for index, path in enumerate(paths):
                connection.request("POST", route, path.read_bytes())
                if (response := connection.getresponse()).status != 200:
                    raise click.ClickException(f"{route} returned {response.status} for {path}: {response.read()!r}")
                (output_directory / str(index)).write_bytes(response.read())


@dataclass(frozen=True)
class Row:
    name: str
    item_count: int
    ours_ms: float
    script_ms: float
    speedup: float
    target: float | None
    is_met: bool | None


def _measure_cpu_seconds(task: Task, paths: Sequence[Path]) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.process_time()
        task(paths, Path(output_directory))
        return time.process_time() - start_time


def _measure_row(name: str, pair: tuple[Task, Task], paths: Sequence[Path], item_count: int, repeats: int) -> Row:
    # The first pass records the maps, and is discarded.
    passes = [[_measure_cpu_seconds(task, paths) for task in pair] for _ in range(repeats + 1)][1:]
    ours_ms, script_ms = (1e3 * median(seconds) / item_count for seconds in zip(*passes))
    speedup, target = script_ms / ours_ms, _TARGET_SPEEDUPS.get(name)
    return Row(name, item_count, ours_ms, script_ms, speedup, target, speedup >= target if target else None)


def _measure_gil(name: str, task: Task, photos: Sequence[Path], min_samples: int) -> dict[str, Any]:
    _measure_cpu_seconds(task, photos)  # Records the maps.
    with tempfile.TemporaryDirectory() as directory:
        # Copies make the job long enough that the startup of `predict` is negligible.
        paths = [
            shutil.copyfile(photo, Path(directory, f"{index}.jpg"))
            for index, photo in enumerate(list(photos) * max(1, min_samples // 4 // len(photos)))
        ]
        usage = measure_gil_usage(partial(_measure_cpu_seconds, task, paths), len(paths), min_samples)
    return {"name": name, **asdict(usage), "is_met": usage.held_ms < _MAX_GIL_MS}


def _format_gil(result: dict[str, Any]) -> str:
    return (
        "{name}: the GIL is held for {held_ms:.2f} ± {standard_error_ms:.2f} of {cpu_ms:.1f} ms per COD10K photo. "
    ).format_map(result) + _format_target(f"Target of {_MAX_GIL_MS} ms", result["is_met"])


def _format_target(target: str, is_met: bool | None) -> str:
    return "" if is_met is None else f"{target} {'met' if is_met else 'MISSED'}"


def _format_rows(rows: Sequence[Row]) -> str:
    cells = (
        [
            *(row.name, row.item_count, f"{row.ours_ms:.1f}", f"{row.script_ms:.1f}", f"{row.speedup:.2f}×"),
            _format_target(f"{row.target}×", row.is_met),
        ]
        for row in rows
    )
    return format_table(["row", "items", "ours, ms", "script, ms", "speedup", "target"], cells)


def _compute_exact_mask(runner: ReplayRunner, path: Path) -> np.ndarray:
    """Use Pillow's full decode and bilinear resize, and a float enlargement. No code is shared with `predict`'s."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if profile := image.info.get("icc_profile"):
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    pixels = np.asarray(image.convert("RGB").resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR))
    return cv2.resize(runner.source.run_pixels(pixels[None], [MASK])[MASK][0, 0], image.size) > 0.5


def _measure_flips(runner: ReplayRunner, write_masks: Task, kind: str, paths: Sequence[Path]) -> dict[str, Any]:
    def generate_shares() -> Iterator[tuple[str, float]]:
        for path in paths:
            runner.recordings.clear()
            with tempfile.TemporaryDirectory() as output_directory:
                write_masks([path], Path(output_directory))
                mask = np.asarray(Image.open(Path(output_directory, f"{path.stem}.png"))) > 127
            yield path.name, float(np.mean(mask != _compute_exact_mask(runner, path)))

    shares = dict(generate_shares())
    mean_share, max_share = mean(shares.values()), max(shares.values())
    is_met = mean_share <= _MAX_MEAN_FLIPPED and max_share <= _MAX_FLIPPED
    return {"name": kind, "mean": mean_share, "max": max_share, "is_met": is_met, "photos": shares}


def _format_flips(results: Sequence[dict[str, Any]]) -> str:
    cells = (
        [
            *(result["name"], len(result["photos"]), f"{result['mean']:.3%}", f"{result['max']:.3%}"),
            max(result["photos"], key=result["photos"].get),
            _format_target(f"{_MAX_MEAN_FLIPPED:.1%} and {_MAX_FLIPPED:.1%}", result["is_met"]),
        ]
        for result in results
    )
    return format_table(["inputs", "photos", "mean flipped", "max flipped", "worst photo", "targets"], cells)


def _sample_photos(directory: Path, count: int) -> list[Path]:
    if not (paths := sorted(path for path in directory.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))):
        raise click.ClickException(f"There are no JPEG files in {directory}.")
    count = min(count, len(paths))
    return [paths[index * len(paths) // count] for index in range(count)]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("cod10k", type=_DIRECTORY)
@click.option("--large", type=_DIRECTORY, help="Large JPEGs. [default: 12-megapixel ones, made from COD10K]")
@click.option("--only", default="", metavar="REGEX", help=f"Select rows from: {', '.join(_ROW_NAMES)}.")
@click.option("--flips", is_flag=True, help="Compare saved masks with the exact path's, in rows cod10k and large.")
@click.option("--count", type=click.IntRange(1), default=48, help="COD10K photos.")
@click.option("--large-count", type=click.IntRange(1), default=4, help="Large photos.")
@click.option("--frames", "frame_count", type=click.IntRange(1), default=30, help="Frames in the clip.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Timed passes per side.")
@click.option("--gil-samples", type=click.IntRange(1), default=1500, help="Minimum samples per gil row.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the results as JSON.")
def main(
    model: Path,
    cod10k: Path,
    large: Path | None,
    only: str,
    flips: bool,
    count: int,
    large_count: int,
    frame_count: int,
    repeats: int,
    gil_samples: int,
    json_path: Path | None,
) -> None:
    if not (names := [name for name in (("cod10k", "large") if flips else _ROW_NAMES) if re.search(only, name)]):
        raise click.ClickException(f"--only {only!r} matches no row.")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Thread pools, FFmpeg's too, are sized by the affinity.
    cv2.setNumThreads(1)
    log.setLevel(logging.ERROR)
    document: dict[str, Any] = {"model": model.name, "environment": describe_environment()}
    with ExitStack() as stack:
        input_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runner = ReplayRunner(stack.enter_context(open_trained_model(model, "cpu", [MASK])))
        stack.enter_context(runner.patch_open_runner())
        pairs = Tasks(runner, stack).pairs

        @cache
        def get_inputs(kind: str) -> list[Path]:
            if kind == "cod10k":
                return _sample_photos(cod10k, count)
            if kind == "clip":
                return [write_clip(_sample_photos(cod10k, 1)[0], input_directory / "clip.mkv", frame_count)]
            paths = _sample_photos(large or cod10k, large_count)
            return paths if large else [write_large_photo(path, input_directory / path.name) for path in paths]

        if flips:
            document["flips"] = [_measure_flips(runner, pairs["mask"][0], kind, get_inputs(kind)) for kind in names]
            click.echo(_format_flips(document["flips"]))
        else:
            rows, document["gil"] = [], []
            for name in names:
                kind, _, task = name.partition("-")
                if kind == "gil":
                    document["gil"].append(_measure_gil(name, pairs[task][0], get_inputs("cod10k"), gil_samples))
                    continue
                item_count = frame_count if kind == "clip" else len(get_inputs(kind))
                rows.append(_measure_row(name, pairs[task], get_inputs(kind), item_count, repeats))
            document["rows"] = [asdict(row) for row in rows]
            click.echo("\n".join([_format_rows(rows), *map(_format_gil, document["gil"])]))
    click.echo(format_environment(document["environment"]))
    if json_path:
        json_path.write_bytes(encode_json(document))


if __name__ == "__main__":
    main()
