"""The baseline of `bench.files`: the script that a competent user would write, neither handicapped nor tuned."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from errnet_trt.contract import INPUT_SIZE, MEAN, MIN_AREA, STD

_MEAN, _STD = np.array(MEAN, np.float32), np.array(STD, np.float32)
_THUMBNAIL_SIDE = 256


def read_images(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    for path in paths:
        if path.suffix == ".mkv":
            capture = cv2.VideoCapture(str(path))
            while (result := capture.read())[0]:
                yield result[1]
        else:
            image = cv2.imread(str(path))
            assert image is not None, f"OpenCV cannot read {path}."
            yield image


@dataclass(frozen=True)
class OpenCvScript:
    run_model: Callable[[np.ndarray], np.ndarray]
    """Maps one network input to its [352, 352] probabilities."""
    has_float_input: bool

    def predict_probabilities(self, image: np.ndarray) -> np.ndarray:
        pixels = cv2.cvtColor(cv2.resize(image, (INPUT_SIZE, INPUT_SIZE)), cv2.COLOR_BGR2RGB)
        if self.has_float_input:
            pixels = np.ascontiguousarray(((pixels.astype(np.float32) / 255 - _MEAN) / _STD).transpose(2, 0, 1))
        return cv2.resize(self.run_model(pixels), (image.shape[1], image.shape[0]))

    def find_objects(self, image: np.ndarray) -> list[dict[str, Any]]:
        probabilities = self.predict_probabilities(image)
        _, labels, stats, _ = cv2.connectedComponentsWithStats((probabilities > 0.5).astype(np.uint8))
        objects = []
        for label, (x, y, width, height, area) in enumerate(stats.tolist()):
            if label and area >= MIN_AREA:
                window = np.s_[y : y + height, x : x + width]
                score = float(probabilities[window][labels[window] == label].mean())
                objects.append({"box": [x, y, width, height], "area": area, "score": score})
        return objects

    def write_masks(self, paths: Sequence[Path], output_directory: Path) -> None:
        for index, image in enumerate(read_images(paths)):
            mask = (self.predict_probabilities(image) * 255).astype(np.uint8)
            cv2.imwrite(str(output_directory / f"{index}.png"), mask)

    def write_overlays(self, paths: Sequence[Path], output_directory: Path) -> None:
        for index, image in enumerate(read_images(paths)):
            mask = (self.predict_probabilities(image) > 0.5).astype(np.uint8)
            tint = np.zeros_like(image)
            tint[..., 2] = 255
            overlay = cv2.copyTo(cv2.addWeighted(image, 0.6, tint, 0.4, 0), mask, image)
            cv2.imwrite(str(output_directory / f"{index}.jpg"), overlay)

    def write_objects(self, paths: Sequence[Path], output_directory: Path) -> None:
        with (output_directory / "objects.jsonl").open("w") as file:
            for image in read_images(paths):
                print(json.dumps(self.find_objects(image)), file=file)

    def write_gallery(self, paths: Sequence[Path], output_directory: Path) -> None:
        with (
            (output_directory / "objects.jsonl").open("w") as file,
            (output_directory / "gallery.html").open("w") as page,
        ):
            for image in read_images(paths):
                print(json.dumps(self.find_objects(image)), file=file)
                scale = _THUMBNAIL_SIDE / max(image.shape)
                thumbnail = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
                data = base64.b64encode(cv2.imencode(".jpg", thumbnail)[1].tobytes()).decode()
                print(f'<img src="data:image/jpeg;base64,{data}">', file=page)
