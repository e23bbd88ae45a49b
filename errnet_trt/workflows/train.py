"""Train on labeled images and write a checkpoint for `export`."""

import json
import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..contract import DEFAULT_ARCH, DEFAULT_ENCODER
from ..datasets.pairs import Pair, find_images, find_pairs
from ..errors import Refusal
from ..measure.charts import create_subplots, encode_figure
from ..model.imagenet import load_imagenet_weights
from ..model.layers import Network
from ..model.weights import create_network, load_network, save_network
from ..system.files import hash_values
from ..system.overwrite import OutputPath
from ..system.progress import log
from ..training.data import Examples, load_example, split_train_validation
from ..training.distributed import DistributedContext, init_distributed
from ..training.loop import Epoch, Trainer
from ..training.recipe import Recipe
from ..training.resume import ResumeFile, create_outputs


@dataclass(frozen=True)
class TrainResult:
    path: Path
    plot: Path
    ran_on: str
    photos: int
    validation_photos: int
    kept_epoch: int
    history: tuple[Epoch, ...]


def _collect_pairs(datasets: Iterable[str | os.PathLike[str]]) -> list[Pair]:
    pairs: dict[Path, Pair] = {}
    for dataset in datasets:
        pairing = find_pairs(Path(dataset), "train")
        for path in pairing.unpaired:
            log.warning("Skipping unpaired file: %s", path)
        pairs |= {pair.source.resolve(): pair for pair in pairing.pairs}
    return list(pairs.values())


def _find_backgrounds(directories: Iterable[str | os.PathLike[str]], pairs: Sequence[Pair]) -> list[Path]:
    images = {path.resolve(): path for root in directories for path in find_images(Path(root), "train")}
    if labeled := next((pair for pair in pairs if pair.source.resolve() in images), None):
        raise Refusal(f"{labeled} has a mask, and is also in --background. Expected only images without objects.")
    return list(images.values())


def _plot_history(history: Sequence[Epoch], output: OutputPath) -> None:
    has_scores = history[0].dice is not None
    figure, axes = create_subplots("Training loss", *["Validation scores of P_3"] * has_scores)
    epochs = [epoch.number for epoch in history]
    axes[0].plot(epochs, [epoch.loss for epoch in history], ".-")
    if has_scores:
        for name, label in (("dice", "Dice"), ("mae", "MAE")):
            axes[1].plot(epochs, [getattr(epoch, name) for epoch in history], ".-", label=label)
        axes[1].legend(frameon=False)
    for axis in axes:
        axis.set_xlabel("epoch")
        axis.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    output.write_bytes(encode_figure(figure, "png"))


def _read_resume_state(resume_file: ResumeFile) -> dict[str, Any] | Refusal | None:
    """Return a `Refusal` instead of raising it, so that it can be broadcast and raised on every rank."""
    try:
        return resume_file.read_run_state()
    except Refusal as refusal:
        return refusal


def _initialize_network(
    weights: str | None, arch: str | None, encoder: str | None, seed: int
) -> tuple[Network, dict[str, str]]:
    if weights:
        network, info = load_network(weights, arch, encoder)
        teacher = {"teacher": info.teacher} if info.teacher else {}
        return network, {"arch": info.arch, "encoder": info.encoder, "from": info.weights_sha256, **teacher}
    torch.manual_seed(seed)
    metadata = {"arch": arch or DEFAULT_ARCH, "encoder": encoder or DEFAULT_ENCODER}
    return create_network(metadata["arch"], metadata["encoder"]), metadata


def _get_shard(pairs: Sequence[Pair | Path], world: DistributedContext) -> list[Pair | Path]:
    """Return this rank's shard of `pairs`. Indices wrap around, because all ranks must run equally many steps."""
    shard_size = math.ceil(len(pairs) / world.world_size)
    return [pairs[(world.rank + index * world.world_size) % len(pairs)] for index in range(shard_size)]


def train(
    datasets: Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    background: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    weights: str | None = None,
    arch: str | None = None,
    encoder: str | None = None,
    imagenet: str | None = None,
    compile: bool = False,
    overwrite: bool = False,
    device: str = "auto",
) -> TrainResult | None:
    """Train on `datasets`. Repeat the call to resume an interrupted run. Only rank 0 returns a result."""
    out, recipe = Path(out), recipe or Recipe()
    checkpoint_output, plot_output = create_outputs(out, ".training.png", overwrite)
    if weights and imagenet:
        raise Refusal("--weights already contains an encoder. Omit --imagenet.")
    with init_distributed(device) as world, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        if not world.is_primary:
            log.setLevel(logging.ERROR)
        labeled, held_out = split_train_validation(pairs := _collect_pairs(datasets), recipe.validation, recipe.seed)
        negatives = _find_backgrounds([background] if isinstance(background, str | os.PathLike) else background, pairs)
        training: list[Pair | Path] = [*labeled, *negatives]
        if min(len(training), recipe.batch) < 2 * world.world_size:
            actual = f"{len(training)} training images and batch={recipe.batch}"
            raise Refusal(f"Batch norm requires 2 images per step on each of {world.world_size} ranks, got {actual}.")
        network, metadata = _initialize_network(weights, arch, encoder, recipe.seed)
        out.parent.mkdir(parents=True, exist_ok=True)
        examples = Examples(_get_shard(training, world), load_example, out.parent, "Reading")
        validates = held_out and world.is_primary
        validation = Examples(held_out, load_example, out.parent, "Reading validation") if validates else None

        digests = world.gather_objects(examples.digest)
        resume_file = ResumeFile(out, hash_values(asdict(replace(recipe, epochs=1)), metadata, imagenet, digests))
        state = world.broadcast_object(_read_resume_state(resume_file) if world.is_primary else None)
        if isinstance(state, Refusal):
            raise state
        if not weights and not state and world.is_primary:  # DDP broadcasts the weights to the other ranks.
            load_imagenet_weights(network, metadata["encoder"], imagenet)
        trainer = Trainer(network, recipe, world, compile)
        if state:
            trainer.restore_state(state)
            log.info("Resuming at epoch %d, step %d.", len(trainer.progress.history) + 1, trainer.progress.step + 1)
        dtype = str(trainer.dtype or torch.float32).removeprefix("torch.")
        ran_on = f"{world.world_size} × {world.device.type}, {dtype}"
        log.info("Training on %d photos, with %d held out, on %s.", len(training), len(held_out), ran_on)
        try:
            for _ in trainer.run_epochs(examples, validation):
                if world.is_primary:
                    resume_file.save_state_if_due(trainer, ignore_interval=not trainer.progress.step)
        except torch.OutOfMemoryError:
            raise Refusal(f"{world.device} ran out of memory. Lower --batch, or use more GPUs with torchrun.") from None
    if not world.is_primary:
        return None
    history, best_epoch = tuple(trainer.progress.history), trainer.progress.best_epoch
    record = {"recipe": asdict(recipe), "kept_epoch": best_epoch, "history": [asdict(epoch) for epoch in history]}
    checkpoint_output.recheck()
    save_network(out, network, state=trainer.best_state, **metadata, training=json.dumps(record))
    _plot_history(history, plot_output)
    resume_file.delete_file()
    return TrainResult(out, plot_output.path, ran_on, len(training), len(held_out), best_epoch, history)
