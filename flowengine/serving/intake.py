"""Bounds what clients can make the server hold: bodies, requests under way, and answers."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from http import HTTPStatus

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from flowengine.serving.protocol import JSON_LENGTH

PIECE = 1 << 16  # the bytes that a client must send or receive in each `Limits.patience`
_LARGEST_BODIES, _LARGEST_ANSWERS = 16, 4  # how many of the maximum size may be held at once


@dataclass(frozen=True)
class Limits:
    """The server's limits on sizes and times, as the options of `flowengine serve` set them."""

    body: int  # bytes
    json: int  # bytes. Parsing holds up the other requests, by 20 to 100 ms for each MB.
    answer: int  # bytes
    queue: int  # requests that wait or run
    patience: float  # seconds that a client may keep the server waiting
    drain: float  # seconds for which a stopped server still works on what it has
    keep_alive: float  # seconds for which an idle connection stays open


class Intake:
    """Admission control: reads request bodies, and refuses whatever would exceed the limits.

    A request counts towards the queue only once its whole body has arrived, so a slow sender holds
    nothing but its bytes. When the memory for bodies or answers is used up, those of at most
    `PIECE` bytes are still accepted.
    """

    def __init__(self, limits: Limits) -> None:
        self.requests = self._received = self._unsent = 0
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
                    self._received += len(chunk)
                    self._check(size, json_length)
                    if size % PIECE < len(chunk):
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
            self._received -= size

    def _check(self, size: int, json_length: int | None) -> None:
        limits, too_large = self._limits, HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if size > limits.body:
            raise HTTPException(too_large, f"a body may have at most {limits.body} bytes")
        if min(size, size if json_length is None else json_length) > limits.json:
            rule = f"a body may have at most {limits.json} bytes of JSON"
            raise HTTPException(too_large, f"{rule}: send large tensors as binary data")
        if self.requests >= limits.queue:
            raise _busy("the queue is full")
        if size > PIECE and self._received > _LARGEST_BODIES * limits.body:
            raise _busy("the server holds too many large bodies")

    def check_answer(self, as_json: int, as_binary: int) -> None:
        if (size := as_json + as_binary) > self._limits.answer:
            problem = f"the answer may take {size} bytes, over {self._limits.answer}"
            advice = ": ask for binary outputs" * bool(as_json)
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem + advice)
        if size > PIECE and self._unsent + size > _LARGEST_ANSWERS * self._limits.answer:
            raise _busy("the server holds too many large answers that clients have not read")

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        self._unsent += size
        try:
            yield
        finally:
            self._unsent -= size


def _busy(cause: str) -> HTTPException:
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, cause, {"Retry-After": "1"})


def _count(request: Request, header: str) -> int | None:
    text = request.headers.get(header)
    if text is not None and not (text.isdecimal() and len(text) < 20):
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"{header} must be a number of bytes")
    return None if text is None else int(text)
