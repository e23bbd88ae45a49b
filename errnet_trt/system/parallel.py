"""Ordered, bounded parallel maps, on threads: Pillow, OpenCV, SciPy and the runtimes all release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

from .cpu import get_core_count


def map_ordered[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    worker_count: int | None = None,
    get_stream_count: Callable[[], int] = lambda: 1,
) -> Generator[R, None, None]:
    """Like `map`, but on threads, with at most `2 * worker_count` items in flight.

    Concurrent calls divide that limit between them by `get_stream_count()`, down to 2 items each.
    """
    worker_count = worker_count or get_core_count()
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while len(pending) >= max(2, 2 * worker_count // get_stream_count()) or (pending and pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class ConcurrentChain:
    """Like `itertools.chain`, but runs up to `worker_count` generators at once, on threads.

    A generator blocks once `buffer_size` of its values are unread. It is cancelled only at a `yield`, so one that has
    no value for a long time yields None, which is dropped.
    """

    def __init__(self, worker_count: int, buffer_size: int) -> None:
        self._worker_count, self._buffer_size = worker_count, buffer_size
        self._active_thread_ids: set[int] = set()

    def get_active_count(self) -> int:
        """Return the number of generators that are running and not blocked on their buffers, and at least 1."""
        return max(1, len(self._active_thread_ids))

    def iterate_values[R](self, generators: Iterable[Generator[R | None, None, None]]) -> Generator[R, None, None]:
        pending: deque[tuple[Future[None], SimpleQueue[R | None], threading.Semaphore]] = deque()
        pool, closed, active_ids = ThreadPoolExecutor(self._worker_count), threading.Event(), self._active_thread_ids

        def fill_buffer(
            generator: Generator[R | None, None, None], buffer: SimpleQueue[R | None], capacity: threading.Semaphore
        ) -> None:
            active_ids.add(thread_id := threading.get_ident())
            try:
                with closing(generator):
                    for value in generator:
                        if closed.is_set():
                            break
                        if value is not None:
                            buffer.put(value)
                            if not capacity.acquire(blocking=False):
                                active_ids.discard(thread_id)
                                capacity.acquire()
                                active_ids.add(thread_id)
            finally:
                active_ids.discard(thread_id)
                buffer.put(None)

        def drain_first_buffer() -> Iterator[R]:
            future, buffer, capacity = pending[0]
            while (value := buffer.get()) is not None:
                capacity.release()
                yield value
            pending.popleft()
            future.result()

        try:
            for generator in generators:
                buffer, capacity = SimpleQueue[R | None](), threading.Semaphore(self._buffer_size - 1)
                pending.append((pool.submit(fill_buffer, generator, buffer, capacity), buffer, capacity))
                if len(pending) == 2 * self._worker_count:
                    yield from drain_first_buffer()
            while pending:
                yield from drain_first_buffer()
        finally:
            closed.set()
            pool.shutdown(wait=False, cancel_futures=True)
            for _, _, capacity in pending:
                capacity.release()
            pool.shutdown()


def map_eagerly[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> Generator[R, None, None]:
    """Like `map_ordered`, for slow `items`: a result is yielded without waiting for the next item.

    An item is read only when a thread is idle. `close` blocks until the next item, so end `items` first.
    """
    pending: SimpleQueue[Future[R] | None] = SimpleQueue()
    idle_workers, closed = threading.Semaphore(worker_count - 1), threading.Event()

    def submit_items() -> None:
        try:
            for item in items:
                pending.put(pool.submit(function, item))
                idle_workers.acquire()
                if closed.is_set():
                    break
        finally:
            pending.put(None)

    with ThreadPoolExecutor(worker_count + 1) as pool:
        producer = pool.submit(submit_items)
        try:
            while future := pending.get():
                result = future.result()
                idle_workers.release()
                yield result
            producer.result()
        finally:
            closed.set()
            idle_workers.release()
