"""Model metadata that is independent of the file format."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..contract import INPUT_SIZE, OUTPUTS
from ..errors import Refusal
from .accuracy import LIMITS, Limits


@dataclass(frozen=True)
class ModelInfo:
    """Copied from the checkpoint to each graph and engine derived from it."""

    arch: str
    encoder: str
    weights: str
    """The checkpoint's file name, or STAND_IN. Version 1 of the stored formats has its absolute path."""
    weights_sha256: str
    trained: bool
    precision: str = "fp32"
    input: str = "float"
    outputs: tuple[str, ...] = OUTPUTS
    teacher: str | None = None
    """For a pruned model, the SHA-256 of the checkpoint that it was pruned from."""
    budget: Limits | None = None
    """The error budget that an INT8 model was built with."""

    @property
    def limits(self) -> Limits:
        """The tolerances. An in-graph resize rounds some ties differently from Pillow, an error as large as FP16's."""
        return self.budget or LIMITS["fp16" if (self.input, self.precision) == ("photo", "fp32") else self.precision]

    def get_input_shape(self, batch: int) -> tuple[int, ...]:
        """A `photo` input also accepts any other height and width."""
        return (batch, 3, INPUT_SIZE, INPUT_SIZE) if self.input == "float" else (batch, INPUT_SIZE, INPUT_SIZE, 3)

    @property
    def input_dtype(self) -> str:
        return "float32" if self.input == "float" else "uint8"

    def require_trained(self, model: object) -> None:
        if not self.trained:
            raise Refusal(
                f"{model} has untrained random weights, so its masks and scores would be meaningless. "
                "Export trained weights: errnet-trt export --weights FILE (or --weights official)"
            )

    def require_outputs(self, model: object, required_outputs: Iterable[str]) -> None:
        if missing := [name for name in required_outputs if name not in self.outputs]:
            actual = ", ".join(self.outputs)
            raise Refusal(f"{model} has outputs {actual}, but not {', '.join(missing)}. Export it without --outputs.")
