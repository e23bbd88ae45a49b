"""Lower an exported graph to the precision at which an engine is built. No GPU is required."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from ..artifacts.accuracy import LIMITS, Limits
from ..artifacts.graph import GraphFile
from ..artifacts.metadata import CalibrationRecord
from ..backends.onnxruntime.runner import OnnxRunner
from ..contract import CALIBRATION_IMAGES, CALIBRATION_METHODS, DEFAULT_GRAPH
from ..datasets.samples import create_synthetic_samples, load_sample_pixels
from ..errors import Refusal
from ..graph.ir import Graph
from ..graph.storage import load_graph
from ..measure.reference import Reference
from ..system.cache import hash_source_code
from ..system.files import hash_values
from ..system.progress import track_progress
from .budget import TARGET_BUDGET_FRACTION, Quantizer, quantize_within_budget
from .calibration import (
    MIN_CALIBRATION_IMAGE_COUNT,
    CalibrationSet,
    calibrate_graph,
    select_calibration_images,
    select_synthetic_images,
)
from .half import find_fp16_unsafe_nodes, generate_probe_images, to_half


@dataclass(frozen=True)
class Calibration:
    folder: Path | None = None
    method: str = CALIBRATION_METHODS[0]
    photos: int = CALIBRATION_IMAGES
    seed: int = 0
    budget: Limits = LIMITS["int8"]

    def __post_init__(self) -> None:
        if self.method not in CALIBRATION_METHODS:
            raise Refusal(f"method must be one of {CALIBRATION_METHODS}, got {self.method!r}.")
        if self.photos < MIN_CALIBRATION_IMAGE_COUNT:
            raise Refusal(f"photos must be at least {MIN_CALIBRATION_IMAGE_COUNT}, got {self.photos}.")

    def to_cli_options(self) -> list[str]:
        """Return the equivalent non-default command-line options, with `folder` reduced to its base name."""
        values = {
            "--calib": (self.folder and self.folder.resolve().name, None),
            "--method": (self.method, Calibration.method),
            "--calib-photos": (self.photos, Calibration.photos),
            "--seed": (self.seed, Calibration.seed),
            "--budget-mean": (self.budget.mask.mean_abs, Calibration.budget.mask.mean_abs),
            "--budget-flipped": (self.budget.mask.flipped, Calibration.budget.mask.flipped),
        }
        return [token for flag, (value, default) in values.items() if value != default for token in (flag, str(value))]


class Lowering:
    """A source graph and a target precision, with the calibration images and the reference for parity checks."""

    def __init__(self, source: GraphFile, precision: str, calibration: Calibration) -> None:
        if source.metadata.cpu_form:
            raise Refusal(f"{source.path} is a CPU form, ready to run. Build from the graph it was derived from.")
        if source.info.precision not in ("fp32", precision):
            raise Refusal(f"{source.path} is already {source.info.precision}; expected fp32. Pass the exported graph.")
        self.source, self.precision, self.calibration = source, precision, calibration
        self.selection: CalibrationSet | None = None
        if calibration.folder:
            self.selection = select_calibration_images(calibration.folder, calibration.photos, calibration.seed)
        elif precision == "int8" and source.info.precision == "fp32":
            if source.info.trained:
                raise Refusal("INT8 requires representative images. Add --calib DIRECTORY, such as COD10K's root.")
            self.selection = select_synthetic_images()

    @cached_property
    def graph(self) -> Graph:
        return load_graph(self.source.path)

    @property
    def limits(self) -> Limits:
        """The parity limits. A lowered source keeps the budget that it was built with, unless another is specified."""
        is_custom = self.precision == "int8" and self.calibration.budget != Calibration.budget
        return self.calibration.budget if is_custom else self.source.info.budget or LIMITS[self.precision]

    @property
    def recipe(self) -> str:
        """A fingerprint of the inputs that determine the lowered graph."""
        selection, settings = self.selection, self.calibration
        names = [Path(str(image)).name for image in selection.held_out] if selection else []
        images = selection and (selection.digest, selection.origin, names)
        code = hash_source_code("graph", "lowering", "backends/onnxruntime")
        source = self.source.to_source(DEFAULT_GRAPH)
        return hash_values(code, source, self.precision, images, settings.method, settings.seed, self.limits)

    @cached_property
    def reference(self) -> Reference:
        with OnnxRunner.from_graph(self.graph, "the source graph") as runner:
            return Reference.from_runner(
                runner, self.selection.held_out if self.selection else create_synthetic_samples(8)
            )

    def _find_fp32_nodes(self, graph: Graph) -> list[str]:
        images = load_sample_pixels(self.selection.calibration[:16] if self.selection else ())
        return find_fp16_unsafe_nodes(graph, track_progress(chain(generate_probe_images(), images), "Measuring ranges"))

    def _create_quantizer(self, graph: Graph) -> Quantizer:
        assert self.selection
        statistics = calibrate_graph(graph, self.selection, self.calibration.method)
        probes = track_progress(generate_probe_images(), "Measuring ranges")
        return Quantizer(graph, statistics, find_fp16_unsafe_nodes(graph, probes, statistics.peaks))

    def lower_graph(
        self, rewritten: Graph | None = None, keep_fp16: Sequence[str] = (), fraction: float = TARGET_BUDGET_FRACTION
    ) -> Graph:
        """Return the source graph, or its exact rewrite `rewritten`, lowered to `self.precision`."""
        graph = rewritten or self.graph
        if graph.info.precision == self.precision:
            return graph
        if self.precision == "fp16":
            return to_half(graph, self._find_fp32_nodes(graph))
        assert self.selection
        images, settings = self.selection, self.calibration
        quantizer = self._create_quantizer(graph)
        graph = quantize_within_budget(quantizer, self.reference, self.limits, images.calibration, keep_fp16, fraction)
        fields = images.origin, len(images.calibration), images.digest, settings.method, settings.seed
        return graph.replace_metadata(calibration=CalibrationRecord(*fields))
