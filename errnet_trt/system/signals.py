"""Signal handlers that let a command finish its files."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none.


def get_stop_signals() -> list[int]:
    """Return SIGTERM, and SIGHUP unless it is ignored, as under `nohup`."""
    return [signal.SIGTERM, *([_SIGHUP] if _SIGHUP and signal.getsignal(_SIGHUP) != signal.SIG_IGN else [])]


@contextmanager
def preserve_handlers(signal_numbers: Iterable[int]) -> Iterator[dict[int, Callable[..., object] | int | None]]:
    """Yield the current handlers, and reinstall them on exit. Only the main thread has any."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signal_numbers if is_main_thread}
    try:
        yield handlers
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def handle_signals(signal_numbers: Iterable[int], on_signal: Callable[[int], object]) -> Iterator[None]:
    """Call `on_signal` for the first signal. Later ones go to the previous handlers, except SIGHUP, which is ignored
    because a closing terminal sends it twice."""

    def handle(signal_number: int, _: object) -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_IGN if number == _SIGHUP else handler)
        on_signal(signal_number)

    with preserve_handlers(signal_numbers) as previous_handlers:
        for number in previous_handlers:
            signal.signal(number, handle)
        yield
