"""Bounds what clients can make the server hold: bodies, and requests that await their answer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from flowengine.serving.protocol import JSON_LENGTH

_LARGEST_BODIES = 16  # that fit in memory together


@dataclass(frozen=True)
class Limits:
    body: int  # bytes
    json: int  # bytes. Parsing holds up the other requests, by about 20 ms for each MB.
    answer: int  # bytes
    queue: int  # requests that wait or run
    patience: float  # seconds that a client may keep the server waiting
    drain: float  # seconds for which a stopped server still works on what it has


class Intake:
    """A request takes its place once its body is whole, so slow senders keep nobody out."""

    def __init__(self, limits: Limits) -> None:
        self.requests = self.bytes = 0
        self._limits = limits

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[tuple[bytes, int]]:
        """Gives the body, and the length of the JSON at its start."""
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send the body uncompressed")
        json_length, size = _count(request, JSON_LENGTH), 0
        self._check(_count(request, "Content-Length") or 0, json_length)
        try:
            chunks = []
            with trio.move_on_after(self._limits.patience) as wait:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self.bytes += len(chunk)
                    self._check(size, json_length)
                    wait.relative_deadline = self._limits.patience
            if wait.cancelled_caught:
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "the body stopped arriving")
            if (json_length or 0) > size:
                raise HTTPException(HTTPStatus.BAD_REQUEST, f"{JSON_LENGTH} exceeds the body")
            body = b"".join(chunks)
            chunks.clear()
            self.requests += 1
            try:
                yield body, size if json_length is None else json_length
            finally:
                self.requests -= 1
        finally:
            self.bytes -= size

    def _check(self, size: int, json_length: int | None) -> None:
        limits, too_large = self._limits, HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if size > limits.body:
            raise HTTPException(too_large, f"a body may have at most {limits.body} bytes")
        if min(size, size if json_length is None else json_length) > limits.json:
            rule = f"a body may have at most {limits.json} bytes of JSON"
            raise HTTPException(too_large, f"{rule}: send large tensors as binary data")
        if self.requests >= limits.queue or self.bytes > _LARGEST_BODIES * limits.body:
            advice = {"Retry-After": "1"}
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "the queue is full", advice)


def _count(request: Request, header: str) -> int | None:
    text = request.headers.get(header)
    if text is not None and not (text.isdecimal() and len(text) < 20):
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"{header} must be a number of bytes")
    return None if text is None else int(text)
