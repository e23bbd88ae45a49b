"""Images and labels, decoded once at the network's input size, so that batching is a copy and never stalls a GPU."""

import hashlib
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..contract import INPUT_SIZE, MEAN, STD
from ..datasets.masks import read_ground_truth, read_mask
from ..datasets.pairs import Pair
from ..images.preprocessing import load_input_pixels
from ..system.parallel import map_ordered
from ..system.progress import track_progress


def compute_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the pixels on both sides of the boundary of the boolean `mask`."""
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0


def _resize_labels(labels: np.ndarray) -> np.ndarray:
    return cv2.resize(labels.view(np.uint8) * np.uint8(255), (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_AREA)


def load_example(pair: Pair | Path) -> np.ndarray:
    """Return uint8 [352, 352, 5]: RGB, mask and edge. If `pair` is a path, it is a background image with no object."""
    if isinstance(pair, Path):
        return np.dstack([load_input_pixels(pair)[0], np.zeros((INPUT_SIZE, INPUT_SIZE, 2), np.uint8)])
    pixels, size = load_input_pixels(pair.source)
    mask = _resize_labels(read_ground_truth(pair, size))
    edge = _resize_labels(read_mask(pair.edge)) > 0 if pair.edge else compute_boundary(mask > 127)
    return np.dstack([pixels, mask, edge.view(np.uint8) * np.uint8(255)])


def split_train_validation(
    pairs: Sequence[Pair], validation_fraction: float, seed: int
) -> tuple[list[Pair], list[Pair]]:
    """Return the training and validation pairs. A seeded `validation_fraction` of `pairs` is held out."""
    shuffled, validation_count = random.Random(seed).sample(pairs, len(pairs)), round(validation_fraction * len(pairs))
    return shuffled[validation_count:], shuffled[:validation_count]


def make_batch_indices(example_count: int, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return shuffled batches. A final batch of one joins the previous: batch norm cannot train on one pooled value."""
    return np.split(rng.permutation(example_count), range(batch_size, example_count - 1, batch_size))


class Examples:
    """The results of `load` for `items`, each uint8 [352, 352, planes], in a memory-mapped temporary file."""

    def __init__[T](self, items: Sequence[T], load: Callable[[T], np.ndarray], directory: Path, label: str) -> None:
        digest, first_indices = hashlib.sha256(), dict[bytes, int]()
        with tempfile.TemporaryFile(dir=directory) as file:
            for index, values in enumerate(track_progress(map_ordered(load, items), label, len(items))):
                file.write(data := values.tobytes())
                digest.update(data)
                first_indices.setdefault(hashlib.sha256(data).digest(), index)
            file.flush()
            self._values = np.memmap(file, np.uint8, "r").reshape(len(items), INPUT_SIZE, INPUT_SIZE, -1)
        self.digest = digest.hexdigest()
        self.unique_indices = list(first_indices.values())
        """The indices of the examples that do not duplicate an earlier one."""

    def __len__(self) -> int:
        return len(self._values)

    def iter_batches(self, indices: Iterable[np.ndarray], device: torch.device) -> Iterator[Tensor]:
        def gather_batch(selected: np.ndarray) -> Tensor:
            batch = torch.empty(
                (len(selected), *self._values.shape[1:]), dtype=torch.uint8, pin_memory=device.type == "cuda"
            )
            np.take(self._values, selected, 0, batch.numpy(), "clip")
            return batch

        return (batch.to(device, non_blocking=True) for batch in map_ordered(gather_batch, indices, 2))


class BatchUnpacker:
    """Convert a batch of examples to the normalized input, the mask and the edge, on `device` and resized to `side`."""

    def __init__(self, device: torch.device) -> None:
        self._mean, self._std = (torch.tensor(values, device=device)[:, None, None] for values in (MEAN, STD))

    def __call__(self, batch: Tensor, side: int = INPUT_SIZE) -> tuple[Tensor, Tensor, Tensor]:
        values = batch.permute(0, 3, 1, 2) / 255
        if side != INPUT_SIZE:
            values = F.interpolate(values, (side, side), mode="bilinear", align_corners=True)
        image = ((values[:, :3] - self._mean) / self._std).contiguous(memory_format=torch.channels_last)
        return image, values[:, 3:4].contiguous(), values[:, 4:].contiguous()
