"""The items of a stream, as the scheduler and traces see them: their times, tags and deadlines.

Both kinds of stream use these. A request finds the item that it is made for in a context variable.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from flowengine.devices.sync.cancellation import Cancellation, Interrupted
from flowengine.schedulers.execution.nesting import Caller, callers
from flowengine.schedulers.execution.overload import Slack, Throttle, WaitingTime
from flowengine.schedulers.routing.groups import StreamWindow
from flowengine.schedulers.tracing.records import ItemRecord
from flowengine.schedulers.tracing.trace import Tracer

_current: ContextVar[Item | None] = ContextVar("item", default=None)


def current_item() -> Item | None:
    """The innermost item whose function is running here."""
    item = _current.get()
    return item if item and item.end is None else None


class ItemSource:
    """Makes an `Item` of each thing that one stream reads, and counts those that are dropped."""

    def __init__(
        self,
        tracer: Tracer,
        window: StreamWindow,
        deadline: float | None,
        tag: Callable[[Any], object] | None,
    ) -> None:
        self.tracer, self.window, self.deadline, self._tag = tracer, window, deadline, tag
        self._throttle = Throttle(deadline or math.inf, window.items, tracer.clock)
        self.number, self.dropped = next(tracer.stream_numbers), 0
        self.slack = None if deadline is None else Slack(deadline)
        self.unsettled: dict[Item, None] = {}  # neither yielded nor dropped yet
        self.lock = threading.Lock()

    def read(self, value: object) -> Item:
        item = Item(self, None if self._tag is None else str(self._tag(value)))
        self.unsettled[item] = None
        return item

    def note_end(self, start: float, waiting: WaitingTime, is_in_time: bool) -> None:
        """For an item with a deadline."""
        seconds = waiting.active
        assert self.slack
        with self.lock:
            self.slack.note_end(seconds, waiting.lost_to_sharing, is_in_time)
            self._throttle.note_end(start, seconds - waiting.lost_to_sharing, is_in_time)

    def free_place(self) -> int:
        """How many more items may start, now that one has given up its place in the window."""
        return self._throttle.free_place()

    def close(self) -> None:
        """Records the items that the stream was left with."""
        for item in self.unsettled.copy():
            item.settle()


class Item:
    """One item, from being read until it is yielded or dropped.

    The stream calls its function inside `with item:`. The runs made there take on the item's tag
    and deadline, and stop when it is dropped. Within another stream's function, an item inherits
    the outer item's tag, and its deadline if that is earlier.
    """

    def __init__(self, source: ItemSource, tag: str | None) -> None:
        tracer, outer = source.tracer, current_item()
        self._source, self._outer, self._clock = source, outer, tracer.clock
        self.number, self._requests = next(tracer.item_numbers), list[int]()
        self.tag: str | None = outer.tag if outer and tag is None else tag
        self._read = tracer.clock()
        self._start: float | None = None
        self.end: float | None = None
        self._outcome, self.is_dropped = "dropped", False
        self._own_due = math.inf if source.deadline is None else self._read + source.deadline
        self.due: float = min(self._own_due, outer.due if outer else math.inf)
        self._caller: Caller | None = None
        self._own_waiting: WaitingTime | None = None
        if source.slack:
            self._caller = Caller(Cancellation(source.deadline, tracer.clock))
            self._own_waiting = WaitingTime(source.slack, self._caller.cancellation, tracer.clock)
        is_inherited = outer is not None and outer.due < self._own_due
        self.waiting_time: WaitingTime | None = (
            outer.waiting_time if outer and is_inherited else self._own_waiting
        )

    def add_request(self, number: int) -> None:
        if self._source.tracer.is_on and self._requests[-1:] != [number]:
            self._requests.append(number)
        if self._outer:
            self._outer.add_request(number)

    def remaining(self) -> float:
        """Seconds until its stream's deadline for it."""
        return max(self._own_due - self._clock(), 0)

    def is_late(self) -> bool:
        """A failure is never late, so that it is not lost."""
        return bool(self._caller) and self._outcome != "failed" and self._clock() > self._own_due

    def may_start(self) -> bool:
        """Ask when the stream has room for it. It is dropped if it has waited too long for that."""
        if self._own_waiting:
            self._own_waiting.end_wait()
            if self.is_late() or self._own_waiting.gives_up():
                self.drop()
        return not self.is_dropped

    def __enter__(self) -> None:
        self._start = self._clock()
        _current.set(self)  # each item has a context of its own
        if self._caller:
            callers.set((*callers.get(), self._caller))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """It suppresses an error that follows from being dropped."""
        self.end = self._clock()
        is_stopped = self._is_stopped()
        if not (is_stopped or (error and self._outer and self._outer._is_stopped())):
            is_failure = isinstance(error, Exception)
            self._outcome = "failed" if is_failure else "dropped" if error else "done"
        if self._caller and self._own_waiting and self._start is not None:
            self._caller.is_active = False
            is_late = is_stopped or self.is_late()
            if is_late or self._outcome == "done":
                self._source.note_end(self._start, self._own_waiting, not is_late)
            if is_late:
                self.drop()
        if isinstance(error, BaseExceptionGroup):
            return self.is_dropped and error.split((Exception, Interrupted))[1] is None
        return self.is_dropped and isinstance(error, Exception | Interrupted)

    def _is_stopped(self) -> bool:
        return bool(self._caller and self._caller.cancellation.flag[0])

    def drop(self) -> None:
        """Counts it as dropped, and stops its runs."""
        with self._source.lock:
            self._source.dropped += not self.is_dropped
            self.is_dropped = True
        if self._caller and self._source.slack:
            self._source.slack.note_drop()
            self._caller.cancellation.time_out()
        self.settle()

    def settle(self) -> None:
        """Adds it to the open traces, once."""
        source = self._source
        if source.unsettled.pop(self, True) is None and source.tracer.is_on:
            outcome = "dropped" if self.is_dropped else self._outcome
            end = self._clock() if self.end is None or self.is_dropped else self.end
            who, times = (self.number, source.number, self.tag), (self._read, self._start, end)
            record = ItemRecord(*who, *times, tuple(self._requests), outcome, source.deadline)
            source.tracer.record_item(record)
