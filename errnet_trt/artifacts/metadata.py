"""Graph metadata, and its serialization as ONNX `metadata_props`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from ..contract import INPUT_SIZE, MEAN, OUTPUT_DESCRIPTIONS, STD
from .accuracy import Limits
from .info import ModelInfo
from .provenance import Source

PREFIX = "errnet_trt."
_PREPROCESSING = {
    "colours": "RGB",
    "resize": f"stretched to {INPUT_SIZE}x{INPUT_SIZE} with Pillow's antialiased bilinear filter",
    "float": "(pixel / 255 - mean) / std, as [batch, 3, height, width]",
    "uint8": "plain pixels, as [batch, height, width, 3]",
    "photo": "the same as uint8, upright and at any size: the graph resizes it",
    "mean": MEAN,
    "std": STD,
}


@dataclass(frozen=True)
class CalibrationRecord:
    origin: str
    """The directory's name."""
    photos: int
    digest: str
    method: str
    seed: int


@dataclass(frozen=True)
class OutputError:
    mean_abs: float
    flipped: float
    passed: bool


@dataclass(frozen=True)
class BudgetRecord:
    limits: Limits
    enforced: bool
    photos: int
    forms: dict[str, dict[str, OutputError]]
    """Errors by graph form (CPU or TensorRT), then by output."""

    @property
    def utilization(self) -> float:
        """The largest fraction of the budget that any output uses."""
        errors = (entry for outputs in self.forms.values() for entry in outputs.items())
        return max(
            self.limits.get_tolerance(name).compute_utilization(error.mean_abs, error.flipped) for name, error in errors
        )


@dataclass(frozen=True)
class GraphMetadata:
    info: ModelInfo | None = None
    """None for a graph that is not a model, such as a single operator."""
    passes: tuple[str, ...] = ()
    source: Source | None = None
    recipe: str | None = None
    """A fingerprint of the settings, images and code. The same source and `recipe` produce the same graph."""
    kept_fp32: tuple[str, ...] = ()
    int8_layers: tuple[str, ...] = ()
    kept_fp16: tuple[str, ...] = ()
    sensitive: tuple[str, ...] = ()
    """The subset of `kept_fp16` that stays in FP16 to meet the budget."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    calibration: CalibrationRecord | None = None
    budget: BudgetRecord | None = None
    portable: bool = False
    """Whether third-party runtimes run this FP16 or INT8 graph correctly. False in format 1."""
    cpu_form: bool = False
    typed: Source | None = None
    """The INT8 graph that a CPU form was derived from."""

    def encode(self) -> dict[str, str]:
        """Return the entries, with descriptions of the input and outputs for programs that have only the file."""
        if not self.info:
            return {}
        fields = msgspec.to_builtins(self)
        fields |= {"card": fields.pop("info"), "preprocessing": _PREPROCESSING}
        fields["outputs"] = {name: OUTPUT_DESCRIPTIONS[name] for name in self.info.outputs}
        return {
            PREFIX + key: json.dumps(value, sort_keys=True)
            for key, value in sorted(fields.items())
            if value is not None
        }

    @classmethod
    def decode(cls, entries: Mapping[str, str]) -> "GraphMetadata":
        fields = {key.removeprefix(PREFIX): json.loads(text) for key, text in entries.items() if key.startswith(PREFIX)}
        metadata = msgspec.convert(fields | {"info": fields.get("card")}, cls)
        if metadata.info and metadata.budget:  # Version 1 has the budget only in its `BudgetRecord`.
            return replace(metadata, info=replace(metadata.info, budget=metadata.budget.limits))
        return metadata
