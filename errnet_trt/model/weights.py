"""Create, save and load networks, and resolve the `--weights` option."""

import json
import os
from pathlib import Path

import torch

from ..artifacts.info import ModelInfo
from ..contract import DEFAULT_ARCH, DEFAULT_ENCODER, ENCODERS, INPUT_SIZE, RANDOM_WEIGHTS
from ..errors import Refusal, summarize_error
from ..system.files import hash_file, hash_values
from .checkpoint import State, get_used_state, load_state, read_state, save_checkpoint
from .layers import STRIDE, Network
from .official import fetch_official_checkpoint
from .paper import PaperNetwork
from .random_weights import initialize_random_weights
from .released import ReleasedNetwork
from .widths import Widths, get_widths, set_widths

_NETWORK_CLASSES = {"released": ReleasedNetwork, "paper": PaperNetwork}


def create_network(arch: str, encoder: str, widths: Widths | None = None) -> Network:
    if arch not in _NETWORK_CLASSES or encoder not in ENCODERS:
        raise Refusal(
            f"arch must be one of {tuple(_NETWORK_CLASSES)} and encoder one of {tuple(ENCODERS)}, "
            f"got {arch!r} and {encoder!r}. Check the names, or upgrade errnet-trt."
        )
    if not widths:
        return _NETWORK_CLASSES[arch](encoder)
    with torch.device("meta"):
        network = _NETWORK_CLASSES[arch](encoder)
    set_widths(network, widths)
    for module in network.modules():  # Allocate the parameters that have no width, such as PReLU's slope.
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_meta:
                setattr(module, name, torch.nn.Parameter(torch.zeros(parameter.shape)))
    return network


def get_width_metadata(network: Network, arch: str, encoder: str) -> dict[str, str]:
    """Return the `widths` and `side` checkpoint metadata of `network`, or `{}` if both have the published values."""
    with torch.device("meta"):
        published_widths = get_widths(_NETWORK_CLASSES[arch](encoder))
    if get_widths(network) == published_widths and network.side == INPUT_SIZE:
        return {}
    return {"widths": json.dumps(get_widths(network)), "side": str(network.side)}


def save_network(
    path: Path, network: Network, arch: str, encoder: str, state: State | None = None, **metadata: str
) -> None:
    """Save a checkpoint that records its own architecture. `state`, if passed, replaces the weights of `network`."""
    width_entries = get_width_metadata(network, arch, encoder)
    save_checkpoint(path, state or get_used_state(network), arch=arch, encoder=encoder, **width_entries, **metadata)


def _create_network_from_metadata(path: Path, arch: str, encoder: str, metadata: dict[str, str]) -> Network:
    try:
        network = create_network(arch, encoder, json.loads(metadata.get("widths", "null")))
        network.side = int(metadata.get("side", INPUT_SIZE))
        if network.side not in range(STRIDE, INPUT_SIZE + 1, STRIDE):
            raise ValueError(f"side is {network.side}, expected a multiple of {STRIDE} from {STRIDE} to {INPUT_SIZE}")
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = summarize_error(error)[:80]
        raise Refusal(f"{path} has invalid network metadata ({cause}). Copy or prune it again.") from None
    return network


def load_network(
    weights: str | os.PathLike[str] | None = None, arch: str | None = None, encoder: str | None = None
) -> tuple[Network, ModelInfo]:
    """Load `weights`: a checkpoint path, "official", or None for random weights. A checkpoint may record its `arch`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if weights is None or weights == RANDOM_WEIGHTS:
            arch, encoder = arch or DEFAULT_ARCH, encoder or DEFAULT_ENCODER
            network = create_network(arch, encoder)
            initialize_random_weights(network)
            # Their low-order bits differ between CPUs, so the hash covers the settings, not the tensor bytes.
            return network, ModelInfo(
                arch, encoder, RANDOM_WEIGHTS, hash_values(RANDOM_WEIGHTS, arch, encoder), trained=False
            )

        path = fetch_official_checkpoint() if weights == "official" else Path(weights)
        state, metadata = read_state(path)
        for option, requested in (("arch", arch), ("encoder", encoder)):
            if requested and metadata.get(option, requested) != requested:
                raise Refusal(f"{path} has {option}={metadata[option]}, got --{option} {requested}. Omit --{option}.")
        arch, encoder = metadata.get("arch", arch or DEFAULT_ARCH), metadata.get("encoder", encoder or DEFAULT_ENCODER)
        network = _create_network_from_metadata(path, arch, encoder, metadata)
    load_state(network, state, path, f"ERRNet ({arch}, {encoder})")
    return network.eval(), ModelInfo(
        arch, encoder, path.name, hash_file(path), trained=True, teacher=metadata.get("teacher")
    )
