"""Serve masks over HTTP, with a demo page."""

import os
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..contract import DEFAULT_HOST, DEFAULT_PORT, MAX_QUEUE, MAX_UPLOAD_MB
from ..errors import Refusal
from ..inference.latency import DynamicBatcher
from ..inference.models import open_trained_model
from ..system.cpu import get_core_count
from ..system.install import require_modules

if TYPE_CHECKING:
    import uvicorn


@dataclass(frozen=True)
class Server:
    url: str
    ran_on: str
    _uvicorn: "uvicorn.Server"
    _socket: socket.socket

    def run(self) -> None:
        """Handle requests until SIGINT, SIGTERM or `stop`, then finish the requests in flight."""
        with suppress(KeyboardInterrupt):
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # `TypeError` means that `host` cannot be encoded.
        cause = getattr(error, "strerror", None) or error
        raise Refusal(f"Cannot listen on {host!r}, port {port}: {cause}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Else a small response waits 40 ms for an ACK.
    return listener


@contextmanager
def serve(
    model: str | os.PathLike[str] | None = None,
    *,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    token: str | None = None,
    max_mb: float = MAX_UPLOAD_MB,
    queue: int = MAX_QUEUE,
    device: str = "auto",
) -> Iterator[Server]:
    """Yield a listening server with `model` loaded. `port=0` selects a free port."""
    require_modules("serve", "fastapi", "uvicorn", "python_multipart")
    import uvicorn

    from ..serving.http.access import AccessPolicy
    from ..serving.http.app import create_app
    from ..serving.http.service import PredictionService
    from ..serving.http.uploads import UploadQueue

    access = AccessPolicy(host, token)
    with (
        _create_listener(host, port) as listener,
        open_trained_model(model, device, ()) as runner,
        DynamicBatcher(runner) as batcher,
        ThreadPoolExecutor(get_core_count()) as executor,
    ):
        runner.run(np.zeros(runner.info.get_input_shape(1), runner.info.input_dtype))  # Warm up: the first run is slow.
        app = create_app(PredictionService(runner, batcher, executor), UploadQueue(round(max_mb * 1e6), queue), access)
        config = uvicorn.Config(app, ws="none", log_level="warning", access_log=False, timeout_graceful_shutdown=10)
        address = f"[{host}]" if ":" in host else host
        yield Server(f"http://{address}:{listener.getsockname()[1]}", str(runner), uvicorn.Server(config), listener)
