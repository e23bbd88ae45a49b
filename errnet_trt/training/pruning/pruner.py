"""Create the student network and its `Distiller`, from the teacher or from the state of an interrupted run."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import Refusal
from ...model.layers import Network, downscale_image
from ...system.progress import track_progress
from ..data import BatchUnpacker, Examples
from ..steps import get_autocast_dtype
from .augmentation import augment_images
from .distillation import Distiller
from .groups import ChannelGroups, RetainedChannels
from .moments import measure_moments
from .recipe import OUTPUT_WEIGHTS, PruningRecipe
from .refit import refit_convolutions
from .selection import select_channels
from .student import create_student_network, remove_channels
from .tracing import TracedNetwork

MOMENT_IMAGE_COUNT, REFIT_IMAGE_COUNT = 192, 128
_BATCH_SIZE = 4


def count_macs(network: Network) -> int:
    groups = ChannelGroups(TracedNetwork(network, network.side))
    return groups.count_macs(groups.widths)


class Pruner:
    def __init__(self, teacher: Network, recipe: PruningRecipe, device: torch.device) -> None:
        """Raise `Refusal` if `recipe.flops` is below the smallest reachable fraction of the MACs of `teacher`."""
        self.teacher, self.recipe, self.device = teacher.requires_grad_(False).to(device), recipe, device
        self._groups = ChannelGroups(TracedNetwork(teacher, recipe.side or teacher.side))
        teacher_macs = count_macs(teacher)
        self._max_macs = recipe.flops * teacher_macs
        if self._max_macs < self._groups.min_macs:
            min_fraction = math.ceil(100 * self._groups.min_macs / teacher_macs) / 100
            raise Refusal(
                f"--flops must be at least {min_fraction} for this network at --side {self._groups.traced.side}, "
                f"got {recipe.flops}. Raise --flops, or lower --side."
            )
        self._dtype = get_autocast_dtype(device) if recipe.amp else None

    def _iter_augmented_batches(self, examples: Examples, indices: Sequence[int], image_count: int) -> Iterator[Tensor]:
        rng, unpack_batch = np.random.default_rng([self.recipe.seed, image_count, 2]), BatchUnpacker(self.device)
        for batch in examples.iter_batches(np.resize(indices, (image_count // _BATCH_SIZE, _BATCH_SIZE)), self.device):
            yield downscale_image(augment_images(unpack_batch(batch)[0], rng), self._groups.traced.side)

    def _create_distiller(self, student: Network, retained: RetainedChannels) -> Distiller:
        teacher = TracedNetwork(self.teacher, self.teacher.side)
        teacher.freeze_weights(self._dtype)
        return Distiller(student, teacher, self._groups, retained, self.recipe, self.device)

    def _remove_channels(self, images: Iterable[Tensor], dtype: torch.dtype | None) -> tuple[Network, RetainedChannels]:
        moments = measure_moments(self._groups, images, OUTPUT_WEIGHTS, dtype)
        retained = select_channels(self._groups, moments, self._max_macs)
        return remove_channels(self.teacher, self._groups, retained, moments), retained

    def start_distillation(self, examples: Examples, image_indices: Sequence[int]) -> Distiller:
        dtype = self._dtype if self._dtype == torch.bfloat16 else None  # Unscaled gradients would underflow FP16.
        self._groups.traced.freeze_weights(dtype)
        torch.manual_seed(self.recipe.seed)
        batches = self._iter_augmented_batches(examples, image_indices, MOMENT_IMAGE_COUNT)
        progress_bar = track_progress(batches, "Scoring channels", MOMENT_IMAGE_COUNT // _BATCH_SIZE, "batch")
        student, retained = self._remove_channels(progress_bar, dtype)
        student.to(self.device).to(memory_format=torch.channels_last)
        batches = self._iter_augmented_batches(examples, image_indices[::-1], REFIT_IMAGE_COUNT)
        refit_convolutions(TracedNetwork(student, student.side), self._groups, retained, batches, dtype)
        return self._create_distiller(student, retained)

    def resume_distillation(self, state: dict[str, Any]) -> Distiller:
        student = create_student_network(self.teacher, self._groups, state["kept"])
        distiller = self._create_distiller(student, state["kept"])
        distiller.restore_state(state)
        return distiller
