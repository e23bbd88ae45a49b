"""The training loop: steps, epochs, validation, and the state from which a run resumes at any step."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import Refusal
from ..measure.metrics import compute_dice
from ..model.checkpoint import State, get_used_state
from ..model.layers import Network
from ..system.progress import log, track_progress
from .data import BatchUnpacker, Examples, make_batch_indices
from .distributed import DistributedContext
from .losses import compute_total_loss
from .recipe import Recipe
from .steps import Learner, create_autocast

MIN_VALIDATION_IMAGE_COUNT = 16
"""With fewer validation images, the ranking of epochs is mostly noise, so the last epoch is selected."""


@dataclass(frozen=True)
class Epoch:
    number: int
    loss: float
    photos_per_second: float
    dice: float | None
    mae: float | None


@dataclass
class TrainingProgress:
    history: list[Epoch] = field(default_factory=list)
    step: int = 0
    """The step index in the epoch after `history`. `loss` is the running sum over that epoch."""
    loss: float = 0.0
    best_epoch: int = 0


class _LogitsModule(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return self.network.compute_logits(image)


class Trainer(Learner):
    def __init__(self, network: Network, recipe: Recipe, context: DistributedContext, compile: bool = False) -> None:
        super().__init__(network, context.device, recipe.lr, recipe.amp)
        self.recipe, self.context = recipe, context
        self._model: Callable[[Tensor], tuple[Tensor, ...]] = _LogitsModule(network)
        if context.world_size > 1:
            self._model = nn.parallel.DistributedDataParallel(self._model, gradient_as_bucket_view=True)
        self._compute_loss = compute_total_loss
        if compile:
            self._model = torch.compile(self._model, dynamic=False)
            self._compute_loss = torch.compile(compute_total_loss, dynamic=False)
        self._unpack_batch = BatchUnpacker(context.device)
        self.progress, self.best_state = TrainingProgress(), State()

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"position": asdict(self.progress), "best": self.best_state}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        history = [Epoch(**fields) for fields in state["position"]["history"]]
        self.progress, self.best_state = TrainingProgress(**state["position"] | {"history": history}), state["best"]

    def run_step(self, batch: Tensor, side: int) -> Tensor:
        image, mask, edge = self._unpack_batch(batch, side)
        with create_autocast(self.device, self.dtype):
            logits = self._model(image)
        return self.step_optimizers(self._compute_loss(logits, mask, edge))

    @torch.no_grad()
    def _compute_validation_scores(self, examples: Examples) -> tuple[float, float]:
        """Return the mean Dice and MAE of P_3 over `examples`, at the network's input size."""
        self.network.eval()
        scores = []
        indices = np.split(np.arange(len(examples)), range(16, len(examples), 16))
        for batch in examples.iter_batches(indices, self.device):
            image, masks, _ = self._unpack_batch(batch)
            with create_autocast(self.device, self.dtype):
                maps = self.network(image)[-1].float()
            for prediction, mask in zip(maps.cpu().numpy(), masks.cpu().numpy()):
                scores.append((compute_dice(prediction > 0.5, mask > 0.5), abs(prediction - mask).mean()))
        mean_dice, mae = np.mean(scores, 0).tolist()
        return mean_dice, mae

    def _finish_epoch(self, loss: float, throughput: float, validation: Examples | None) -> str:
        progress = self.progress
        mean_dice, mae = self._compute_validation_scores(validation) if validation else (None, None)
        epoch = Epoch(len(progress.history) + 1, loss, throughput, mean_dice, mae)
        best_dice = max((previous.dice or 0 for previous in progress.history), default=0)
        is_best = len(validation or ()) < MIN_VALIDATION_IMAGE_COUNT or (mean_dice or 0) >= best_dice
        if self.context.is_primary and is_best:
            self.best_state = {key: value.to("cpu", copy=True) for key, value in get_used_state(self.network).items()}
            progress.best_epoch = epoch.number
        progress.history.append(epoch)
        progress.step, progress.loss = 0, 0.0
        score_text = "" if mean_dice is None else f", validation Dice {mean_dice:.3f}, MAE {mae:.3f}"
        return f"Epoch {epoch.number}: loss {loss:.3f}{score_text}, {throughput:.1f} photos/s"

    def run_epochs(self, examples: Examples, validation: Examples | None) -> Iterator[None]:
        """Train to the last epoch. Yield whenever `get_state` may be saved: every few steps, and after each epoch.

        A step's images, scale and dropout depend only on the seed and its index, so a resumed run is reproducible.
        """
        recipe, context, progress = self.recipe, self.context, self.progress
        while (epoch := len(progress.history)) < recipe.epochs:
            rng = np.random.default_rng([recipe.seed, epoch])
            indices = make_batch_indices(len(examples), math.ceil(recipe.batch / context.world_size), rng)
            sides, seeds = rng.choice(recipe.sides, len(indices)), rng.integers(2**62, size=len(indices))
            remaining, losses, start_time = indices[progress.step :], [], time.perf_counter()
            self.network.train()
            batches = examples.iter_batches(remaining, context.device)
            for batch in track_progress(batches, f"Epoch {epoch + 1}/{recipe.epochs}", len(remaining), "step"):
                torch.manual_seed(int(seeds[progress.step]) + context.rank)
                losses.append(self.run_step(batch, int(sides[progress.step])))
                progress.step += 1
                if self.should_sync_losses(len(losses)) or progress.step == len(indices):
                    progress.loss += float(torch.stack(losses).sum())
                    losses.clear()
                    if not math.isfinite(progress.loss):
                        raise Refusal(f"The loss became NaN in epoch {epoch + 1}. Lower --lr, or add --no-amp.")
                    if progress.step < len(indices):
                        yield
            throughput = sum(map(len, remaining)) * context.world_size / (time.perf_counter() - start_time)
            summary = self._finish_epoch(progress.loss / len(indices), throughput, validation)
            yield
            log.info("%s", summary)
