from contextlib import ExitStack, contextmanager
from unittest.mock import patch

_REDUCED_LIMITS = {
    "training.pruning.pruner.MOMENT_IMAGE_COUNT": 4,
    "training.pruning.pruner.REFIT_IMAGE_COUNT": 4,
    "workflows.prune.MIN_IMAGE_COUNT": 8,
    "workflows.prune.HELD_OUT_COUNT_RANGE": (2, 2),
    "workflows.prune.TIMING_DURATION_S": 0.01,
}


@contextmanager
def patch_pruning_limits():
    """Reduce pruning's image counts from hundreds to a few, and shorten its latency measurement."""
    with ExitStack() as stack:
        for name, value in _REDUCED_LIMITS.items():
            stack.enter_context(patch(f"errnet_trt.{name}", value))
        yield
