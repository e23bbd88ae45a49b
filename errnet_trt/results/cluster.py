"""`predict`'s jobs on Ray Data, with an actor for each GPU or each few CPUs. Every node must see the same paths."""

import json
import logging
import os
import signal
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from ..contract import CPU_DEVICES
from ..errors import Refusal, summarize_error
from ..system.cpu import get_core_count
from ..system.install import require_modules
from ..system.signals import preserve_handlers
from .jobs import Job
from .journal import Outcome
from .writer import ResultWriter

LOCAL = "local"
_MAX_PHOTOS_PER_TASK = 64
_MAX_CPUS_PER_ACTOR, _MAX_CPUS_PER_GPU = 8, 16
_MAX_ACTOR_CRASHES = 2
"""A file fails after this many actors have crashed while running it alone."""


class _AttemptTracker:
    """Ray actor that counts unfinished attempts per tuple of sources, so that a restarted worker finds the cause."""

    def __init__(self) -> None:
        self._attempt_counts: Counter[tuple[str, ...]] = Counter()

    def begin_attempt(self, sources: tuple[str, ...]) -> int:
        """Return the number of earlier attempts that did not end."""
        self._attempt_counts[sources] += 1
        return self._attempt_counts[sources] - 1

    def end_attempt(self, sources: tuple[str, ...]) -> None:
        del self._attempt_counts[sources]


class _Worker:
    """A task may be repeated after a crash, harmlessly: each file is written atomically, with the same content."""

    def __init__(self, create_writer: Callable[[], ResultWriter], cpu_count: int, tracker: Any) -> None:
        os.environ["OMP_NUM_THREADS"] = str(cpu_count)
        # Opened on first use, since Ray restarts an actor whose constructor raises.
        self._get_writer, self._tracker = cache(create_writer), tracker

    def _run_jobs(self, jobs: list[Job]) -> list[Outcome]:
        """After a crash, run `jobs` one at a time to identify the file that caused it."""
        import ray

        sources = tuple(job.source for job in jobs)
        crash_count = ray.get(self._tracker.begin_attempt.remote(sources))
        if crash_count and len(jobs) > 1:
            return [outcome for job in jobs for outcome in self._run_jobs([job])]
        if crash_count >= _MAX_ACTOR_CRASHES:
            cause = f"{sources[0]} killed its Ray actor {crash_count} times. It may be damaged, or need more memory."
            return [Outcome(sources[0], "failed", cause=cause)]
        outcomes = list(self._get_writer().run_jobs(jobs))
        ray.get(self._tracker.end_attempt.remote(sources))
        return outcomes

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
        jobs = [Job(*fields) for task in batch["jobs"] for fields in json.loads(task)]
        try:
            return {"result": [json.dumps({"outcomes": [astuple(outcome) for outcome in self._run_jobs(jobs)]})]}
        except Refusal as refusal:
            return {"result": [json.dumps({"refusal": str(refusal)})]}


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected. A local cluster listens on loopback only, and reports no usage."""
    require_modules("--ray", "ray")
    if address == LOCAL:
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    import ray

    if ray.is_initialized():
        yield ray
        return
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        with preserve_handlers([signal.SIGTERM]):  # Ray's native handler would print a stack dump.
            if address == LOCAL:
                # Even with the dashboard and usage statistics off, Ray's API server probes cloud metadata addresses.
                with patch.object(ray._private.node.Node, "start_api_server"):
                    ray.init(
                        LOCAL, num_cpus=get_core_count(), include_dashboard=False, _node_ip_address="127.0.0.1", **quiet
                    )
            else:
                ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise Refusal(f"There is no Ray cluster at {address}: {summarize_error(error)}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _make_absolute(job: Job) -> Job:
    return replace(job, source=str(Path(job.source).absolute()), result_stem=str(Path(job.result_stem).absolute()))


def _split_into_tasks(jobs: Sequence[Job], actor_count: int) -> list[dict[str, str]]:
    photos = [job for job in jobs if not job.is_video]
    size = max(1, min(_MAX_PHOTOS_PER_TASK, len(photos) // (4 * actor_count)))
    groups = [*batched(photos, size), *([job] for job in jobs if job.is_video)]
    return [{"jobs": json.dumps([astuple(_make_absolute(job)) for job in group])} for group in groups]


def _allocate_actors(nodes: Sequence[dict[str, float]], on_gpus: bool) -> tuple[int, int]:
    """Return the number of actors that fit on `nodes`, and the number of CPUs that each reserves and uses."""
    if on_gpus:
        gpu_nodes = [(int(node.get("CPU", 0)), int(node["GPU"])) for node in nodes if node.get("GPU", 0) >= 1]
        cpus = max(1, min(_MAX_CPUS_PER_GPU, *(cpus // gpus for cpus, gpus in gpu_nodes)))
        return max(1, sum(min(gpus, node_cpus // cpus) for node_cpus, gpus in gpu_nodes)), cpus
    counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    cpus = max(range(1, min(_MAX_CPUS_PER_ACTOR, *counts) + 1), key=lambda n: (sum(c - c % n for c in counts), n))
    return sum(count // cpus for count in counts), cpus


def run_on_ray(
    address: str, device: str, create_writer: Callable[[str], ResultWriter], jobs: Sequence[Job]
) -> Generator[Outcome, None, None]:
    """Yield the outcomes of `jobs` in order. Each actor calls `create_writer` with its device."""
    if ":" in device:
        raise Refusal(f"With --ray, --device must be auto, cuda or cpu, got {device}. Ray assigns each actor's GPU.")
    original_sources = {_make_absolute(job).source: job.source for job in jobs}
    with _connect(address) as ray:
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars, context.execution_options.preserve_order = False, True
        gpus = 0 if device in CPU_DEVICES else int(ray.cluster_resources().get("GPU", 0))
        if device == "cuda" and not gpus:
            raise Refusal("--device is cuda, but the Ray cluster has no GPU. Use --device auto.")
        actor_device = "cuda" if gpus else device if device in CPU_DEVICES else "cpu"
        actor_count, cpus = _allocate_actors([node["Resources"] for node in ray.nodes() if node["Alive"]], bool(gpus))
        tracker = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_AttemptTracker).remote()
        tasks = _split_into_tasks(jobs, actor_count)
        results = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Worker,
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=actor_count),
            fn_constructor_args=(partial(create_writer, actor_device), cpus, tracker),
            num_gpus=int(bool(gpus)),
            num_cpus=cpus,
        )
        for row in results.iter_rows():
            result = json.loads(row["result"])
            if "refusal" in result:
                raise Refusal(f"A Ray worker failed: {result['refusal']}")
            for path, status, sha256, cause, record, size in result["outcomes"]:
                source = original_sources[path]
                yield Outcome(source, status, sha256, cause.replace(path, source), record, size)
