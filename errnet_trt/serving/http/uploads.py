"""Reads a request's photo into memory, never to disk, within the server's limits."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...images.decoding import EncodedImage

UPLOAD_TIMEOUT = 120.0
"""In seconds, so that a stalled client does not keep its slot in the queue."""
_LINGER_TIMEOUT = 5


@dataclass
class UploadQueue:
    max_bytes: int
    max_queue: int
    _request_count: int = 0

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            limit = f"{self.max_bytes / 1e6:g} MB"
            raise HTTPException(413, f"The body is over the limit of {limit}. Shrink the photo, or raise --max-mb.")

    async def _read_chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in request.stream():
            self._check_size(size := size + len(chunk))
            yield chunk

    async def _read_form_file(self, request: Request) -> bytes:
        parser = MultiPartParser(request.headers, self._read_chunks(request), max_files=1, max_fields=0)
        parser.spool_max_size = self.max_bytes  # A larger file would go to disk.
        remedy = "Send one file, in a field of any name, and put options in the query."
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise HTTPException(400, f"The form cannot be read: {str(error).rstrip('.')}. {remedy}") from None
        try:
            return b"".join([await file.read() for file in form.values() if isinstance(file, UploadFile)])
        finally:
            await form.close()

    async def _read_body(self, request: Request) -> bytes:
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return await self._read_form_file(request)
        return b"".join([chunk async for chunk in self._read_chunks(request)])

    @asynccontextmanager
    async def receive_photo(self, request: Request) -> AsyncIterator[EncodedImage]:
        """Yield the photo of `request`, which occupies a slot in the queue until the block ends."""
        self._check_size(int(request.headers.get("content-length", 0)))
        if self._request_count >= self.max_queue:
            raise HTTPException(503, f"The queue of {self.max_queue} is full. Try again.", {"Retry-After": "1"})
        self._request_count += 1
        try:
            try:
                data = await asyncio.wait_for(self._read_body(request), UPLOAD_TIMEOUT)
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(408, f"The photo did not arrive within {UPLOAD_TIMEOUT:g} seconds.") from None
            if not data:
                raise HTTPException(400, "The request contains no photo. Send its bytes as the body, or in a form.")
            yield EncodedImage(data, "The photo")
        finally:
            self._request_count -= 1


class LingerMiddleware:
    """After an early response, discards the rest of the body before the connection closes.

    Many clients read nothing until they have sent everything, and would see a connection reset instead of the response.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more_body = scope.get("method") == "POST"

        async def receive_message() -> Message:
            nonlocal has_more_body
            message = await receive()
            has_more_body = message.get("more_body", False)
            return message

        async def discard_body() -> None:
            while has_more_body:
                await receive_message()

        async def send_message(message: Message) -> None:
            if has_more_body and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(discard_body(), _LINGER_TIMEOUT)
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_message, send_message)
