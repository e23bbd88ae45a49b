"""The scheduler for live sources, servers and single `Detector` calls: no image waits for a later one."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Self

from ..backends.base import Runner
from ..images.preprocessing import ImageSource
from ..system.cpu import get_core_count
from ..system.parallel import map_eagerly
from .options import PredictOptions
from .prediction import Prediction
from .smoothing import Smoother
from .stages import Request, RunModel, create_request, get_batch_size, get_result, infer_batch, smooth_maps


def predict_image(
    run_model: RunModel, input_kind: str, image: ImageSource, options: PredictOptions, smoother: Smoother | None = None
) -> Prediction:
    """Run the stages on the calling thread. Frames of one video share a `smoother`."""
    prediction: Prediction = get_result(infer_batch(run_model, [create_request(lambda: image, input_kind, options)])[0])
    return smooth_maps(smoother, prediction) if smoother else prediction


class DynamicBatcher:
    """Runs all pending requests as one batch whenever the device is idle."""

    def __init__(self, runner: Runner, batch: int | None = None) -> None:
        self._runner, self._batch_size = runner, get_batch_size(runner, batch)
        self._executor, self._lock = ThreadPoolExecutor(runner.concurrency), threading.Lock()
        self._pending: deque[tuple[Request, Future[Prediction]]] = deque()

    def submit(self, image: ImageSource, options: PredictOptions) -> Future[Prediction]:
        """Preprocess `image` on the calling thread, and queue it for inference."""
        return self.submit_request(create_request(lambda: image, self._runner.info.input, options))

    def submit_request(self, request: Request) -> Future[Prediction]:
        future = Future[Prediction]()
        self._pending.append((request, future))
        self._executor.submit(self._run_pending)
        return future

    def _run_pending(self) -> None:
        with self._lock:
            batch = [self._pending.popleft() for _ in range(min(self._batch_size, len(self._pending)))]
        batch = [(request, future) for request, future in batch if future.set_running_or_notify_cancel()]
        results: list[Prediction | Exception]
        try:
            results = [*infer_batch(self._runner.run, [request for request, _ in batch])]
        except Exception as error:  # Each future raises it.
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()


def map_live_predictions[T, R](
    runner: Runner,
    frames: Iterable[T],
    load_image: Callable[[T], ImageSource],
    postprocess: Callable[[T, Prediction], R],
    options: PredictOptions,
) -> Generator[R, None, None]:
    """Yield `postprocess(frame, prediction)` for each frame in order. End `frames` before closing the generator."""
    smoother = Smoother(options.smooth)
    # A CPU has the least latency with all its cores on one frame.
    worker_count = min(get_core_count(), 8) if runner.gpu else 1

    def infer_frame(frame: T) -> tuple[T, Prediction]:
        return frame, batcher.submit(load_image(frame), options).result()

    with (
        DynamicBatcher(runner, options.batch) as batcher,
        closing(map_eagerly(infer_frame, frames, worker_count)) as predictions,
    ):
        smoothed = ((frame, smooth_maps(smoother, prediction)) for frame, prediction in predictions)
        yield from map_eagerly(lambda entry: postprocess(*entry), smoothed, worker_count)
