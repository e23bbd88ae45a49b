"""Knowledge distillation: train the pruned student to reproduce the teacher's output maps."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...contract import INPUT_SIZE
from ...errors import Refusal
from ...model.layers import Network, downscale_image, resize_like
from ...system.progress import create_progress_bar
from ..data import BatchUnpacker, Examples
from ..losses import compute_weighted_iou_loss
from ..steps import Learner, create_autocast
from .augmentation import augment_images
from .groups import ChannelGroups, RetainedChannels
from .muon import Muon
from .recipe import OUTPUT_WEIGHTS, PruningRecipe
from .tracing import TracedNetwork

_FEATURE_WEIGHT = 10.0
_WARMUP_STEP_COUNT = 10


def compute_map_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """Return cross-entropy on all five logits plus IoU loss on the four masks, at a quarter of the input side.

    With cross-entropy alone, an uncertain `student` predicts soft masks. The IoU term sharpens them.
    """
    terms = []
    for index, (weight, *pair) in enumerate(zip(OUTPUT_WEIGHTS, student, teacher)):
        resized = [F.interpolate(head.float(), INPUT_SIZE // 4, mode="bilinear", align_corners=True) for head in pair]
        logits, target = resized[0], torch.sigmoid(resized[1])
        terms.append(weight * F.binary_cross_entropy_with_logits(logits, target))
        if index > 0:
            terms.append(weight * compute_weighted_iou_loss(logits, target, torch.ones_like(target)))
    return torch.stack(terms).sum()


def compute_feature_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], channels: Sequence[Tensor]) -> Tensor:
    """Return the summed relative squared error of the `TracedNetwork.feature_nodes`, on the retained `channels`."""
    terms = []
    for student_map, teacher_map, retained in zip(student, teacher, channels, strict=True):
        target = resize_like(teacher_map[:, retained].float(), student_map)
        terms.append(F.mse_loss(student_map.float(), target) / (target.square().mean() + 1e-12))
    return torch.stack(terms).sum()


@dataclass
class DistillationProgress:
    losses: list[float] = field(default_factory=list)
    """One loss per completed step."""
    crops: int = 0
    seconds: float = 0.0


class Distiller(Learner):
    """Batch norms keep the teacher's running statistics, which remain nearly correct after channel removal."""

    def __init__(
        self,
        student: Network,
        teacher: TracedNetwork,
        groups: ChannelGroups,
        retained: RetainedChannels,
        recipe: PruningRecipe,
        device: torch.device,
    ) -> None:
        super().__init__(student.requires_grad_(), device, recipe.lr, recipe.amp)
        self._muon = Muon(student.parameters(), recipe.lr, self.dtype or torch.float32)
        self._optimizers.insert(0, self._muon)
        self.recipe, self.progress, self._retained = recipe, DistillationProgress(), retained
        self.batch_size = recipe.batch or (4 if device.type == "cpu" else 32)
        self._student, self._teacher = TracedNetwork(student, student.side), teacher
        self._unpack_batch = BatchUnpacker(device)
        self._feature_channels = [
            groups.get_retained_channels(node, retained).to(device) for node in groups.traced.feature_nodes
        ]

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "position": asdict(self.progress),
            "kept": self._retained,
            "muon": self._muon.state_dict(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.progress = DistillationProgress(**state["position"])
        if "muon" in state:  # A file from 0.2.0 has no Muon state, so the momentum starts from zero.
            self._muon.load_state_dict(state["muon"])

    def run_step(self, batch: Tensor, step_index: int) -> Tensor:
        decay = 1 - self.recipe.compute_progress(step_index, self.progress.seconds)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self.recipe.lr * min(1, (step_index + 1) / _WARMUP_STEP_COUNT) * decay
        image = augment_images(self._unpack_batch(batch)[0], np.random.default_rng([self.recipe.seed, step_index, 1]))
        with create_autocast(self.device, self.dtype):
            with torch.no_grad():
                teacher_features, teacher_logits = self._teacher(downscale_image(image, self._teacher.side))
            features, logits = self._student(downscale_image(image, self._student.side))
        feature_error = compute_feature_loss(features, teacher_features, self._feature_channels)
        return self.step_optimizers(compute_map_loss(logits, teacher_logits) + _FEATURE_WEIGHT * feature_error)

    def run_steps(self, examples: Examples, image_indices: Sequence[int]) -> Iterator[None]:
        """Distil on the `examples` at `image_indices`. Yield whenever `get_state` may be saved.

        A step's images and augmentation depend only on the seed and its index, so a resumed run sees the same inputs.
        """
        recipe, progress, pending = self.recipe, self.progress, list[Tensor]()
        step_count, start_time = len(progress.losses), time.monotonic() - progress.seconds
        rngs = (np.random.default_rng([recipe.seed, index]) for index in count(step_count))
        batches = examples.iter_batches((rng.choice(image_indices, self.batch_size) for rng in rngs), self.device)
        initial_fraction = min(1, recipe.compute_progress(step_count, progress.seconds))
        with create_progress_bar("Distilling", 100, "%", int(100 * initial_fraction)) as bar:
            while (fraction := recipe.compute_progress(step_count, progress.seconds)) < 1:
                bar.update(int(100 * fraction) - bar.n)
                pending.append(self.run_step(next(batches), step_count))
                step_count += 1
                progress.crops += self.batch_size
                progress.seconds = time.monotonic() - start_time
                if self.should_sync_losses(len(pending)) or recipe.compute_progress(step_count, progress.seconds) >= 1:
                    progress.losses += torch.stack(pending).tolist()
                    if not all(map(math.isfinite, progress.losses[-len(pending) :])):
                        raise Refusal(f"The loss became NaN by step {step_count}. Lower --lr, or add --no-amp.")
                    pending.clear()
                    bar.set_postfix(step=step_count, loss=f"{np.mean(progress.losses[-50:]):.3f}", refresh=False)
                    yield
            bar.update(100 - bar.n)
