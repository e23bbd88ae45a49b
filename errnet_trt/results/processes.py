"""`predict`'s photos in worker processes, since on a GPU host the GIL would limit threads to a few cores.

Only this process, the driver, opens the model. `multiprocessing` is not used to start workers: it would either fork
after CUDA has started, or import the caller's script again. Shared memory is anonymous, and a worker exits when its
socket is closed, so neither outlives the driver, even after SIGKILL.
"""

import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from itertools import batched
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import BinaryIO

import numpy as np

from ..backends.base import NonFiniteOutput, Runner
from ..contract import INPUT_SIZE
from ..errors import Refusal
from ..images.preprocessing import to_model_input
from ..inference.latency import DynamicBatcher
from ..inference.options import PredictOptions
from ..inference.stages import Request, create_request
from ..system.cpu import get_core_count
from ..system.parallel import ConcurrentChain
from ..system.subprocesses import get_python_path
from .jobs import Job
from .journal import Outcome
from .worker import EXIT_TIMEOUT_SECONDS, SharedBuffer, WorkerConfig
from .writer import ResultWriter

_MIN_WORKERS, _MAX_WORKERS = 4, 32
_MIN_PHOTOS_PER_WORKER = 64
"""Fewer would not repay a worker's startup."""
_PHOTOS_PER_TASK = 32
_POLL_INTERVAL_SECONDS = 0.2
_MFD_CLOEXEC = 1
_WORKER_COMMAND = (sys.executable, "-P", "-m", f"{__package__}.worker")


def _create_memory_file() -> BinaryIO:
    """Unlike /dev/shm, it has no name to leak, and no 64 MB limit in Docker. uv's Python lacks `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"errnet-trt", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "rb")


class _WorkerExited(Exception):
    """The message is the process's exit status."""


class _Worker:
    """The driver's handle to one process, which starts on first use and after a crash. One thread uses it at a time."""

    def __init__(self, config: WorkerConfig, batcher: DynamicBatcher, lock_descriptor: int) -> None:
        self._config, self._batcher, self._lock_descriptor = config, batcher, lock_descriptor
        self._process: subprocess.Popen[bytes] | None = None
        blank_pixels = np.zeros((INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
        self._empty_prediction = create_request(lambda: blank_pixels, "uint8", config.options).prediction

    def _start_process(self) -> None:
        environment = {"PYTHONPATH": get_python_path(), "OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
        driver_socket, worker_socket = socket.socketpair()
        with driver_socket, worker_socket, _create_memory_file() as buffer_file:
            self._buffer = SharedBuffer(buffer_file.fileno(), self._config.options.outputs)
            descriptors = worker_socket.fileno(), buffer_file.fileno(), self._lock_descriptor
            self._process = subprocess.Popen(
                [*_WORKER_COMMAND, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | environment,
                pass_fds=descriptors,
                start_new_session=True,  # A terminal's signals reach only the driver, which stops the workers.
            )
            self._connection = Connection(driver_socket.detach())

    def disconnect(self) -> None:
        if self._process:
            self._connection.close()

    def stop_process(self) -> int | None:
        """Return the exit status, or None if no process was running."""
        self.disconnect()
        process, self._process = self._process, None
        if not process:
            return None
        del self._buffer
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_TIMEOUT_SECONDS)
        process.kill()
        return process.wait()

    def _exchange_messages(self, message: object) -> Generator[None, None, object]:
        """Send `message`, and return the reply. Yield while waiting, so that the caller can be cancelled."""
        try:
            self._connection.send(message)
            yield
            while not self._connection.poll(_POLL_INTERVAL_SECONDS):
                yield
            return self._connection.recv()
        except (EOFError, OSError):
            raise _WorkerExited(self.stop_process()) from None

    def _infer_batch(self, size: int) -> NonFiniteOutput | None:
        inputs = [to_model_input(pixels, self._config.info.input) for pixels in self._buffer.pixels[:size]]
        futures = [self._batcher.submit_request(Request(values, self._empty_prediction)) for values in inputs]
        error = None
        for index, future in enumerate(futures):  # The worker may reuse the buffer only when all have finished.
            try:
                for name, values in future.result().maps.items():
                    self._buffer.maps[name][index, 0] = values
            except NonFiniteOutput as non_finite_output:
                error = non_finite_output
        return error

    def run_jobs(self, jobs: Sequence[Job]) -> Generator[Outcome | None, None, None]:
        """Yield the outcomes of `jobs`. After a crash, run them one at a time, so that only its cause fails."""
        if not self._process:
            self._start_process()
            try:
                yield from self._exchange_messages(self._config)
            except _WorkerExited as status:
                raise Refusal(
                    f"A worker process exited with status {status} during startup. "
                    f"Set OMP_NUM_THREADS={_MIN_WORKERS - 1} to run without worker processes."
                ) from None
        try:
            reply = yield from self._exchange_messages(jobs)
            while isinstance(reply, int):
                reply = yield from self._exchange_messages(self._infer_batch(reply))
            assert isinstance(reply, list)
            yield from reply
        except _WorkerExited as status:
            if len(jobs) == 1:
                cause = f"{jobs[0]} crashed its worker process (status {status}). It may be damaged, or too large."
                yield Outcome(jobs[0].source, "failed", cause=cause)
            else:
                for job in jobs:
                    yield from self.run_jobs([job])


def _get_worker_count(runner: Runner, options: PredictOptions, photo_count: int) -> int:
    """Return the number of worker processes, or 0 for threads. Only Linux has `memfd_create`."""
    count = min(get_core_count(), photo_count // _MIN_PHOTOS_PER_WORKER, _MAX_WORKERS)
    has_independent_photos = not options.tile and options.smooth == 1
    is_supported = runner.gpu and has_independent_photos and sys.platform == "linux"
    return count if is_supported and count >= _MIN_WORKERS else 0


def _run_in_workers(
    runner: Runner, config: WorkerConfig, photos: Sequence[Job], worker_count: int
) -> Generator[Outcome, None, None]:
    idle_workers = SimpleQueue[_Worker]()

    def run_task(jobs: Sequence[Job]) -> Generator[Outcome | None, None, None]:
        worker = idle_workers.get()
        try:
            yield from worker.run_jobs(jobs)
        except BaseException:
            worker.stop_process()  # It is still running `jobs`.
            raise
        finally:
            idle_workers.put(worker)

    with ExitStack() as stack:
        lock_file = stack.enter_context(_create_memory_file())
        batcher = stack.enter_context(DynamicBatcher(runner, config.options.batch))
        workers = [_Worker(config, batcher, lock_file.fileno()) for _ in range(worker_count)]
        for worker in workers:
            stack.callback(worker.stop_process)
            idle_workers.put(worker)
        for worker in workers:  # These callbacks run first, so that the processes exit concurrently.
            stack.callback(worker.disconnect)
        chain = ConcurrentChain(worker_count, _PHOTOS_PER_TASK + 1)
        yield from chain.iterate_values(map(run_task, batched(photos, _PHOTOS_PER_TASK)))


def run_locally(runner: Runner, config: WorkerConfig, jobs: Sequence[Job]) -> Generator[Outcome, None, None]:
    """Like `ResultWriter.run_jobs`, with the photos in worker processes if there are enough photos and cores."""
    photos = [job for job in jobs if not job.is_video]
    if worker_count := _get_worker_count(runner, config.options, len(photos)):
        yield from _run_in_workers(runner, config, photos, worker_count)
        jobs = [job for job in jobs if job.is_video]
    yield from ResultWriter(runner, config.recipe, config.options, config.resume, config.overwrite).run_jobs(jobs)
