"""A worker process of `processes`: it runs a `ResultWriter` whose runner forwards each batch to the driver process.

    python -m errnet_trt.results.worker SOCKET_DESCRIPTOR BUFFER_DESCRIPTOR LOCK_DESCRIPTOR

Messages are pickled. The driver sends a `WorkerConfig`, and the worker replies with None. Then, for each list of jobs,
the worker sends the size of each batch that it has stored in the `SharedBuffer`, and finally the list of outcomes. The
reply to a size is None once the maps are in the buffer, or a `NonFiniteOutput`.
"""

import mmap
import os
import select
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

import numpy as np

from ..artifacts.info import ModelInfo
from ..backends.base import Outputs, Runner
from ..contract import INPUT_SIZE
from ..inference.options import PredictOptions
from ..system.memory import share_reservations
from .provenance import Recipe
from .writer import ResultWriter

WORKER_BATCH_SIZE = 4
"""Photos per message. The driver merges the workers' batches."""
EXIT_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class WorkerConfig:
    model_name: str
    info: ModelInfo
    recipe: Recipe
    options: PredictOptions
    resume: bool
    overwrite: bool


class SharedBuffer:
    """One batch's uint8 pixels and its maps of `outputs`, in the memory file `descriptor`."""

    def __init__(self, descriptor: int, outputs: tuple[str, ...]) -> None:
        fields = [(name, np.float32, (WORKER_BATCH_SIZE, 1, INPUT_SIZE, INPUT_SIZE)) for name in outputs]
        layout = np.dtype([("pixels", np.uint8, (WORKER_BATCH_SIZE, INPUT_SIZE, INPUT_SIZE, 3)), *fields])
        os.ftruncate(descriptor, layout.itemsize)
        arrays = np.ndarray((), layout, mmap.mmap(descriptor, layout.itemsize))
        self.pixels, self.maps = arrays["pixels"], {name: arrays[name] for name in outputs}


class _ProxyRunner(Runner):
    max_batch = WORKER_BATCH_SIZE

    def __init__(self, config: WorkerConfig, connection: Connection, buffer: SharedBuffer) -> None:
        super().__init__(config.model_name, replace(config.info, input="uint8"), "the driver process", None)
        self._connection, self._buffer, self._lock = connection, buffer, threading.Lock()

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        with self._lock:
            self._buffer.pixels[: len(batch)] = batch
            self._connection.send(len(batch))
            if error := self._connection.recv():
                raise error
            return {name: self._buffer.maps[name][: len(batch)].copy() for name in outputs}

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        raise NotImplementedError("Only the driver process can time the model.")

    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        raise NotImplementedError("Only the driver process can profile the model.")


def _exit_after_disconnect(socket_descriptor: int) -> None:
    """End this process even if its main thread is blocked. The timeout lets it finish the files that it is writing."""
    poller = select.poll()
    poller.register(socket_descriptor, select.POLLHUP)
    poller.poll()
    time.sleep(EXIT_TIMEOUT_SECONDS)
    os._exit(1)


def _serve_driver(socket_descriptor: int, buffer_descriptor: int, lock_descriptor: int) -> None:
    threading.Thread(target=_exit_after_disconnect, args=[socket_descriptor], daemon=True).start()
    warnings.filterwarnings("ignore", module="PIL")  # We enforce our own pixel limit and report bad files.
    share_reservations(lock_descriptor)
    connection = Connection(socket_descriptor)
    with suppress(EOFError, ConnectionError):
        config: WorkerConfig = connection.recv()
        runner = _ProxyRunner(config, connection, SharedBuffer(buffer_descriptor, config.options.outputs))
        options = replace(config.options, batch=WORKER_BATCH_SIZE)
        writer = ResultWriter(runner, config.recipe, options, config.resume, config.overwrite)
        connection.send(None)
        while True:
            connection.send(list(writer.run_jobs(connection.recv())))


if __name__ == "__main__":
    _serve_driver(*map(int, sys.argv[1:]))
