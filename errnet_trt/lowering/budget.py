"""Enforcement of an accuracy budget on an INT8 graph, using images held out from calibration."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from ..artifacts.accuracy import Difference, Limits
from ..artifacts.metadata import BudgetRecord, OutputError
from ..backends.onnxruntime.runner import OnnxRunner
from ..datasets.samples import Sample, load_sample_pixels
from ..errors import Refusal
from ..graph.cpu_form import to_cpu_form
from ..graph.ir import Graph
from ..graph.precision import convert_fp16_to_fp32
from ..measure.compare import are_all_within_tolerance, describe_worst_output
from ..measure.reference import Reference
from ..system.progress import log, track_progress
from .half import to_half
from .qdq import CalibrationStatistics, find_quantizable_convs, insert_qdq

TARGET_BUDGET_FRACTION = 0.9
"""The fraction of the budget that the graph targets, since an engine rounds slightly differently."""


@dataclass(frozen=True)
class Quantizer:
    graph: Graph
    """The FP32 graph."""
    statistics: CalibrationStatistics
    keep_fp32: Collection[str]

    @property
    def layers(self) -> list[str]:
        return find_quantizable_convs(self.graph, self.keep_fp32)

    def quantize_graph(self, keep_fp16: Collection[str]) -> Graph:
        """Return the INT8 graph, with the layers in `keep_fp16` left in FP16."""
        layers = [name for name in self.layers if name not in keep_fp16]
        int8_graph = to_half(insert_qdq(self.graph, self.statistics, layers), self.keep_fp32)
        return int8_graph.replace_info(precision="int8").replace_metadata(
            ranges=dict(self.statistics.ranges), int8_layers=tuple(layers), kept_fp16=tuple(keep_fp16)
        )

    def rank_layers_by_sensitivity(self, samples: Sequence[Sample]) -> list[str]:
        """Return the layers in descending order of the output error on `samples` when only that layer is INT8."""
        with OnnxRunner.from_graph(self.graph, "FP32") as fp32_runner:
            # Error is largest where the network is uncertain, so the most uncertain images are the most informative.
            runs = [(pixels, fp32_runner.run_pixels(pixels[None])) for pixels in load_sample_pixels(samples[:12])]
        runs = sorted(runs, key=lambda run: -sum((maps * (1 - maps)).mean() for maps in run[1].values()))[:2]

        def measure_layer_sensitivity(layer: str) -> float:
            with OnnxRunner.from_graph(insert_qdq(self.graph, self.statistics, [layer]), layer) as runner:
                pairs = ((runner.run_pixels(pixels[None]), expected) for pixels, expected in runs)
                errors = (np.abs(actual[name] - expected[name]) for actual, expected in pairs for name in actual)
                return sum(float(error.mean()) for error in errors)

        layers = track_progress(self.layers, "Finding sensitive layers", unit="layer")
        sensitivities = {layer: measure_layer_sensitivity(layer) for layer in layers}
        return sorted(sensitivities, key=lambda layer: -sensitivities[layer])


FormDifferences = dict[str, dict[str, Difference]]


def _compare_forms(graph: Graph, reference: Reference, budget: Limits, check_all: bool) -> FormDifferences:
    """Compare both forms of `graph` with `reference`, the faster first. Stop at a failure unless `check_all` is set.

    The TensorRT form computes in FP32 between Q/DQ pairs, as its INT8 kernels do. On a CPU, FP16 takes twice as long.
    """
    differences = {}
    for form, name, convert in (("cpu", "CPU form", to_cpu_form), ("tensorrt", "TensorRT form", convert_fp16_to_fp32)):
        with OnnxRunner.from_graph(convert(graph), f"INT8, {name}") as runner:
            differences[form] = reference.compare_runner(runner, budget)
        if not check_all and not are_all_within_tolerance(differences[form]):
            break
    return differences


def _is_within_budget(differences: FormDifferences, fraction: float = 1.0) -> bool:
    return all(diff.passed and diff.utilization <= fraction for form in differences.values() for diff in form.values())


def quantize_within_budget(
    quantizer: Quantizer,
    reference: Reference,
    budget: Limits,
    samples: Sequence[Sample],
    keep_fp16: Sequence[str] = (),
    target_fraction: float = TARGET_BUDGET_FRACTION,
) -> Graph:
    """Return the INT8 graph within `target_fraction` of `budget` that adds the fewest FP16 layers to `keep_fp16`.

    If there is none, accept a graph within the full `budget`. With random weights, the budget is only reported.
    """
    enforced = quantizer.graph.info.trained

    @lru_cache(1)
    def quantize_graph(sensitive: tuple[str, ...]) -> Graph:
        return quantizer.quantize_graph([*keep_fp16, *sensitive])

    @cache
    def measure_differences(sensitive: tuple[str, ...]) -> FormDifferences:
        return _compare_forms(quantize_graph(sensitive), reference, budget, check_all=not enforced)

    sensitive: tuple[str, ...] = ()
    if enforced and not _is_within_budget(measure_differences(()), target_fraction):
        worst = describe_worst_output([*measure_differences(()).values()][-1])
        log.warning("The INT8 error exceeds %.0f%% of the budget: %s.", 100 * target_fraction, worst)
        ranked = tuple(layer for layer in quantizer.rank_layers_by_sensitivity(samples) if layer not in keep_fp16)
        max_count = len(ranked) // 2  # With more FP16 layers, the engine is no faster than an FP16 engine.

        def find_min_fp16_count(fraction: float) -> int:
            counts = range(max_count + 1)
            return bisect_left(counts, True, key=lambda n: _is_within_budget(measure_differences(ranked[:n]), fraction))

        count = find_min_fp16_count(target_fraction)
        if count > max_count and (count := find_min_fp16_count(1.0)) > max_count:
            raise Refusal(
                f"INT8 cannot meet the budget, even with its {max_count} most sensitive layers in FP16: "
                f"{describe_worst_output([*measure_differences(ranked[:max_count]).values()][-1])}. "
                "No file was written.\n"
                "Build with --fp16, calibrate on more typical images, or increase --budget-mean and --budget-flipped."
            )
        sensitive = ranked[:count]
    forms = {
        form: {name: OutputError(round(d.mean_abs, 6), round(d.flipped, 6), d.passed) for name, d in outputs.items()}
        for form, outputs in measure_differences(sensitive).items()
    }
    record = BudgetRecord(budget, enforced, len(reference.samples), forms)
    return quantize_graph(sensitive).replace_info(budget=budget).replace_metadata(budget=record, sensitive=sensitive)
