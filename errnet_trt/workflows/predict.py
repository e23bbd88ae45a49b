"""Predict masks for images, directories and video."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..contract import MIN_AREA, OVERLAY_FORMATS, RECONNECT_SECONDS, SUGGESTED_TILE
from ..errors import Refusal
from ..inference.models import open_trained_model
from ..inference.options import PredictOptions
from ..inference.stages import translate_errors
from ..inference.tiles import SizeWarning
from ..results.jobs import Job, find_sources, plan_jobs
from ..results.journal import Journal, Outcome, get_journal_path
from ..results.lists import STANDARD_OUTPUT, ListFile, ListWriter
from ..results.processes import run_locally
from ..results.provenance import Recipe
from ..results.worker import WorkerConfig
from ..results.writer import ResultWriter
from ..system.overwrite import check_writable
from ..system.progress import create_progress_bar, log
from ..video.sources import LiveSource, parse_live_source

if TYPE_CHECKING:  # PyAV is loaded only for video.
    from ..results.recorder import LiveSummary


@dataclass(frozen=True)
class PredictResult:
    ran_on: str
    out: Path | None
    written: int
    skipped: int
    failed: tuple[str, ...]
    seconds: float
    live: "LiveSummary | None" = None
    list_paths: Mapping[Path, Path] = field(default_factory=dict)
    """The file written for each requested list. It is another file if the list was changed during the run."""


@dataclass(frozen=True)
class _RunConfig:
    """The validated arguments of `predict`."""

    model: str | os.PathLike[str] | None
    device: str
    output_directory: Path | None
    options: PredictOptions
    resume: bool
    overwrite: bool


def _start_journal(
    journal: Journal | None, model_path: Path, options: PredictOptions, **extra_fields: object
) -> Recipe:
    with translate_errors("--model"):
        recipe = Recipe.create(model_path, options)
    if journal:
        journal.start_run(asdict(recipe) | {"details": options.details} | extra_fields)
    return recipe


def _add_progress(job: Job, journal: Journal) -> Job:
    if not (entry := journal.get_resumable_entry(job.source)):
        return job
    next_frame = None if entry.status == "done" else len(entry.offsets)
    return replace(job, journaled_sha256=entry.sha256, next_frame=next_frame)


def _create_remote_writer(run: _RunConfig, recipe: Recipe, device: str) -> ResultWriter:
    runner = open_trained_model(run.model, device, run.options.outputs)
    return ResultWriter(runner, recipe, run.options, run.resume, run.overwrite)


def _predict_files(run: _RunConfig, jobs: Sequence[Job], lists: ListWriter, ray: str | None) -> PredictResult:
    options, counts, failures = run.options, Counter[str](), []
    with ExitStack() as stack:
        if ray and run.model:  # Only the workers open it, since the driver may have no GPU.
            model_path = Path(run.model)
        else:
            runner = stack.enter_context(open_trained_model(run.model, run.device, options.outputs))
            model_path = Path(runner.name)
            if ray:
                runner.close()
        recipe = _start_journal(lists.journal, model_path, options)
        if run.resume and lists.journal:
            jobs = [_add_progress(job, lists.journal) for job in jobs]
        if ray:
            from ..results.cluster import run_on_ray

            create_writer = partial(_create_remote_writer, replace(run, model=model_path.absolute()), recipe)
            ran_on, outcomes = f"{model_path} on Ray ({ray})", run_on_ray(ray, run.device, create_writer, jobs)
        else:
            config = WorkerConfig(runner.name, runner.info, recipe, options, run.resume, run.overwrite)
            ran_on, outcomes = str(runner), run_locally(runner, config, jobs)
        size_warning = SizeWarning(f"--tile {SUGGESTED_TILE}")
        progress = stack.enter_context(create_progress_bar("Predicting", len(jobs), "file"))
        for outcome in stack.enter_context(closing(outcomes)):
            lists.add(outcome)
            counts[outcome.status] += 1
            progress.update(outcome.status != "running")
            if outcome.size and not options.tile:
                size_warning.check_size(outcome.source, outcome.size)
            if outcome.cause:
                log.error("%s", outcome.cause)
                failures.append(outcome.cause)
    return PredictResult(ran_on, run.output_directory, counts["done"], counts["skipped"], tuple(failures), 0)


def _predict_live(run: _RunConfig, source: LiveSource, lists: ListWriter, reconnect: float) -> PredictResult:
    from ..results.recorder import record_live_source

    if run.resume:
        if not (lists.journal and lists.journal.get_entry(source.name)):
            raise Refusal(f"{source} is live, and no journal records an earlier run of it. Omit --resume.")
        log.warning("%s is live, so --resume only writes the lists of its last run, and reads no frame.", source)
        lists.add(Outcome(source.name, "skipped"))
        return PredictResult(str(lists.journal.path), run.output_directory, 0, 1, (), 0)
    with open_trained_model(run.model, run.device, run.options.outputs, streams=False) as runner:
        if lists.journal:
            _start_journal(lists.journal, Path(runner.name), run.options, started=time.time())
        summary = record_live_source(runner, source, run.output_directory, run.options, reconnect, lists.add)
    for error in summary.problems:
        log.error("%s", error)
    return PredictResult(str(runner), run.output_directory, len(summary.files), 0, summary.problems, 0, summary)


def predict(
    inputs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    save: Sequence[str] | None = None,
    objects: str | os.PathLike[str] | None = None,
    gallery: str | os.PathLike[str] | None = None,
    overlay_format: str = "png",
    tile: int | None = None,
    threshold: float = 0.5,
    min_area: int = MIN_AREA,
    authors_protocol: bool = False,
    smooth: int = 1,
    every: float | None = None,
    reconnect: float = RECONNECT_SECONDS,
    resume: bool = False,
    overwrite: bool = False,
    batch: int | None = None,
    ray: str | None = None,
    device: str = "auto",
) -> PredictResult:
    """Process `inputs`, listing errors in the result's `failed` and continuing. `ray` is an address or "local"."""
    start_time, output_directory = time.perf_counter(), None if out is None else Path(out)
    prints_records = objects is not None and os.fspath(objects) == STANDARD_OUTPUT
    files = [ListFile.for_objects(Path(objects))] if objects and not prints_records else []
    files += [ListFile.for_gallery(Path(gallery))] if gallery else []
    if output_directory:
        check_writable(output_directory, "--out")
    elif save or not (files or (prints_records and not resume)):
        raise Refusal("Specify --out. Masks and --save require it, and --resume requires it or a list file.")
    if overlay_format not in OVERLAY_FORMATS:
        raise Refusal(f"--overlay-format must be one of {OVERLAY_FORMATS}, got {overlay_format!r}.")
    if overlay_format != "png" and "overlay" not in (save or ()):
        raise Refusal(f"--overlay-format {overlay_format} requires --save overlay.")
    options = PredictOptions(
        kinds=tuple(save or ["mask"]) if output_directory else (),
        lists_objects=bool(objects or gallery),
        details=tuple(detail for file in files for detail in file.format.details),
        threshold=threshold,
        min_area=min_area,
        authors_protocol=authors_protocol,
        smooth=smooth,
        every=every,
        tile=tile,
        batch=batch,
    )
    run = _RunConfig(model, device, output_directory, options, resume, overwrite)
    input_paths = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if source := parse_live_source(input_paths):
        if tile or gallery or ray:
            raise Refusal(f"{source} is live, and --tile, --gallery and --ray require files. Record it first.")
        with ListWriter(files, prints_records) as lists:
            lists.open([source.name], {}, overwrite, is_repeatable=resume)
            result = _predict_live(run, source, lists, reconnect)
    else:
        list_paths = [path for file in files for path in (file.path, get_journal_path(file.path))]
        sources, ignored = find_sources([Path(path) for path in input_paths], list_paths)
        jobs = plan_jobs(sources, output_directory, options.kinds, overlay_format == "jpeg")
        try:
            with ListWriter(files, prints_records) as lists:
                lists.open([job.source for job in sorted(jobs, key=lambda job: job.is_video)], ignored, overwrite)
                result = _predict_files(run, jobs, lists, ray)
        except (KeyboardInterrupt, SystemExit):  # The command line raises `SystemExit` for SIGTERM and SIGHUP.
            remedy = "with --resume to finish them" if files or output_directory else "to get them all"
            log.warning("The run was stopped, so its results are incomplete. Repeat the command %s.", remedy)
            raise
    result = replace(result, list_paths={file.path: file.written_path for file in files})
    return replace(result, failed=(*result.failed, *lists.problems), seconds=time.perf_counter() - start_time)
