"""ImageNet weights for the encoder."""

from pathlib import Path

import timm

from ..contract import CHECKPOINT_SUFFIXES
from ..errors import Refusal, summarize_error
from .checkpoint import get_used_state, load_state, read_state
from .layers import TIMM_NAMES, Network


def load_imagenet_weights(network: Network, encoder: str, source: str | None) -> None:
    """Load `source` into the encoder: a file path, a timm model name, "none", or None for the paper's weights."""
    source = source or TIMM_NAMES[encoder]
    if source == "none":
        return
    if Path(source).exists() or source.lower().endswith(CHECKPOINT_SUFFIXES):
        state = read_state(Path(source))[0]
    else:
        try:
            state = get_used_state(timm.create_model(source, pretrained=True))
        except Exception as error:  # The Hugging Face Hub client raises many exception types.
            raise Refusal(
                f"timm could not download --imagenet {source}: {summarize_error(error)[:120]}\n"
                "Set --imagenet to a local file of ImageNet weights, or to 'none' for random initialization."
            ) from None
    encoder_state = {key: value for key, value in state.items() if not key.startswith("fc.")}
    load_state(network.resnet, encoder_state, Path(source), f"the {encoder} encoder")
