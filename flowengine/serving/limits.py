"""Bounds what clients can make the server hold: bodies, requests under way, and answers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

from flowengine.serving.errors import Refusal

PIECE = 1 << 16  # the bytes that an HTTP client must send or receive in each `Limits.patience`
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
    sequences: int  # that are open at once
    sequence_idle: float  # seconds with no request, after which a sequence expires


class Tally:
    """A total that several threads change."""

    def __init__(self) -> None:
        self.total, self._lock = 0, threading.Lock()

    def add(self, amount: int) -> int:
        """Returns the new total."""
        with self._lock:
            self.total += amount
            return self.total

    @contextmanager
    def holding(self, amount: int) -> Iterator[int]:
        """Adds the amount for the length of a block, and gives the new total."""
        total = self.add(amount)
        try:
            yield total
        finally:
            self.add(-amount)


class Admission:
    """Admission control: counts what the server holds, and refuses whatever exceeds the limits.

    A request counts towards the queue only once its whole body has arrived, so a slow sender holds
    nothing but its bytes. When the memory for bodies or answers is used up, those of at most
    `PIECE` bytes are still accepted.
    """

    def __init__(self, limits: Limits) -> None:
        self.requests, self.body_bytes, self.unsent_bytes = Tally(), Tally(), Tally()
        self._limits = limits

    def check_request(self, size: int) -> None:
        """For a body of which at least `size` bytes have come or will come."""
        limits = self._limits
        if size > limits.body:
            problem = f"a body may have at most {limits.body} bytes"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
        if self.requests.total >= limits.queue:
            raise _busy("the queue is full")
        if size > PIECE and self.body_bytes.total > _LARGEST_BODIES * limits.body:
            raise _busy("the server holds too many large bodies")

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Holds a place in the queue."""
        with self.requests.holding(1) as length:
            if length > self._limits.queue:
                raise _busy("the queue is full")
            yield

    def check_answer(self, as_json: int, as_binary: int) -> None:
        if (size := as_json + as_binary) > self._limits.answer:
            problem = f"the answer may take {size} bytes, over {self._limits.answer}"
            advice = ": ask for binary outputs" * bool(as_json)
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem + advice)
        if size > PIECE and self.unsent_bytes.total + size > _LARGEST_ANSWERS * self._limits.answer:
            raise _busy("the server holds too many large answers that clients have not read")


def _busy(cause: str) -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, cause)
