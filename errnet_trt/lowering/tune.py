"""Benchmarks graph rewrites and builder settings on this GPU, and keeps those that are faster and pass parity."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from ..artifacts.engine import BuildDetails, BuiltEngine, Trial
from ..backends.tensorrt.builder import build_with_retries
from ..backends.tensorrt.library import get_library
from ..backends.tensorrt.runner import TensorRTRunner
from ..errors import Refusal, summarize_error
from ..graph import passes
from ..graph.ir import Graph
from ..measure.compare import are_all_within_tolerance, describe_worst_output
from ..measure.timing import make_timing_input, time_interleaved_calls
from ..system.cuda import Gpu
from ..system.progress import log
from .lower import Lowering
from .qdq import find_quantizable_convs

_TRIAL_S = 0.5
_MAX_TIME_RATIO = 0.99
"""A smaller speedup is within measurement noise."""


@dataclass(frozen=True)
class _TuningConfig:
    rewrites: tuple[str, ...] = ()
    settings: BuildDetails = field(default_factory=BuildDetails)
    fp16_sides: tuple[int, ...] = ()
    """In an INT8 engine, layers whose output maps have these side lengths stay in FP16."""


@dataclass(frozen=True)
class _Candidate:
    config: _TuningConfig
    lowered: Graph
    plan: BuiltEngine
    runner: TensorRTRunner


def _generate_search_steps(
    graph: Graph, precision: str
) -> Iterator[tuple[str, Callable[[_TuningConfig], _TuningConfig]]]:
    def add_rewrite(name: str) -> Callable[[_TuningConfig], _TuningConfig]:
        return lambda config: replace(config, rewrites=(*config.rewrites, name))

    def override_settings(**changes: Any) -> Callable[[_TuningConfig], _TuningConfig]:
        return lambda config: replace(config, settings=replace(config.settings, **changes))

    def add_fp16_side(side: int) -> Callable[[_TuningConfig], _TuningConfig]:
        return lambda config: replace(config, fp16_sides=(*config.fp16_sides, side))

    yield from ((name, add_rewrite(name)) for name in passes.CANDIDATE_PASSES)
    if precision == "int8":
        sides = sorted({graph.get_shape(name)[2] for name in find_quantizable_convs(graph)})
        yield from ((f"FP16 on {side}×{side} maps", add_fp16_side(side)) for side in sides)
    yield "four auxiliary streams", override_settings(aux_streams=4)
    yield "optimisation level 5", override_settings(optimization_level=5)


def _apply_rewrites(graph: Graph, config: _TuningConfig) -> Graph:
    """Apply `config.rewrites` in reverse order, so that a later rewrite has priority over an earlier one's layers."""
    return passes.apply_passes(
        graph, (rewrite for name in reversed(config.rewrites) for rewrite in passes.CANDIDATE_PASSES[name])
    )


def tune_engine(lowering: Lowering, batch: int, gpu: Gpu) -> tuple[Graph, BuiltEngine]:
    """Search greedily for the lowest compute time at `batch`. The plan's `details.tuning` lists every trial."""

    def build_candidate(config: _TuningConfig) -> _Candidate:
        graph = _apply_rewrites(lowering.graph, config)
        fp16_layers = [name for name in find_quantizable_convs(graph) if graph.get_shape(name)[2] in config.fp16_sides]
        lowered = lowering.lower_graph(graph, fp16_layers)
        plan = build_with_retries(lowered, batch, gpu, config.settings)
        runner = TensorRTRunner("candidate", plan.data, lowered.info, batch, get_library(), gpu)
        return _Candidate(config, lowered, plan, runner)

    best, trials = build_candidate(_TuningConfig()), []
    inputs = make_timing_input(best.runner, batch)
    for name, step in _generate_search_steps(lowering.graph, lowering.precision):
        config = step(best.config)
        old_passes = _apply_rewrites(lowering.graph, best.config).metadata.passes
        new_passes = _apply_rewrites(lowering.graph, config).metadata.passes
        if name in passes.CANDIDATE_PASSES and old_passes == new_passes:
            trials.append(Trial(name, False, "nothing to rewrite"))
            continue
        try:
            candidate = build_candidate(config)
            differences = lowering.reference.compare_runner(candidate.runner, lowering.limits)
            times = time_interleaved_calls(
                {"ms": candidate.runner.stage_batch(inputs), "against_ms": best.runner.stage_batch(inputs)}, _TRIAL_S
            )
        except Refusal as error:
            trial = Trial(name, False, summarize_error(error))
        else:
            ms, best_ms = median(times["ms"]), median(times["against_ms"])
            timing = f"{ms:.3f} ms against {best_ms:.3f}"
            outcome = (
                timing
                if are_all_within_tolerance(differences)
                else f"failed parity: {describe_worst_output(differences)}"
            )
            trial = Trial(
                name, are_all_within_tolerance(differences) and ms < _MAX_TIME_RATIO * best_ms, outcome, ms, best_ms
            )
            best, candidate = (candidate, best) if trial.kept else (best, candidate)
            candidate.runner.close()
        trials.append(trial)
        log.info("%s %s: %s", "Kept" if trial.kept else "Dropped", name, trial.outcome)
    best.runner.close()
    return best.lowered, replace(best.plan, details=replace(best.plan.details, tuning=tuple(trials)))
