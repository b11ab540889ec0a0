"""What a trace keeps of each request, and of each item that a stream read.

Times are in seconds since the trace began.
"""

from typing import NamedTuple


class RequestRecord(NamedTuple):
    """One call of `run`, from the call to its result."""

    number: int  # as in `Span.request`
    model: int
    model_name: str
    tag: str | None
    priority: float
    item: int | None  # the number of the stream item that it was made for
    start: float
    end: float
    outcome: str  # done, failed or cancelled. A timeout counts as cancelled


class ItemRecord(NamedTuple):
    """One item of a stream, from being read until its result was ready or it was dropped."""

    number: int  # as in `Span.item`
    stream: int  # numbered in the order in which the engine's streams were made
    tag: str | None
    read: float
    start: float | None  # when the stream's function was called on it, if it ever was
    end: float
    requests: tuple[int, ...]
    outcome: str  # done, dropped or failed
    deadline: float | None  # in seconds from `read`
