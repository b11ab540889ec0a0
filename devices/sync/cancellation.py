"""A stop signal that any thread can raise, and that native code can poll."""

import math
import threading
import time
from array import array
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

Flag: TypeAlias = "array[int]"
new_flag = array("q", [0]).__copy__


class Interrupted(BaseException):
    """Unwinds work whose result nobody wants any more."""


class Cancellation:
    """Says that some work should stop, and with which exception.

    It takes no lock, so a signal handler may use it. A listener may be called more than once.
    """

    __slots__ = (
        "_clock",
        "_deadline",
        "_outers",
        "_reasons",
        "_timed_by",
        "flag",
        "listeners",
        "timeout",
    )

    def __init__(
        self, timeout: float | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.flag = new_flag()
        self.timeout = timeout
        self.listeners: set[Callable[[], object]] = set()
        self._clock, self._deadline = clock, math.inf if timeout is None else clock() + timeout
        self._reasons: list[Callable[[], BaseException]] = []
        self._timed_by: Cancellation | None = None  # the one whose deadline it has taken on
        self._outers: tuple[Cancellation, ...] = ()  # all that it follows

    def cancel(self, reason: Callable[[], BaseException] = Interrupted) -> None:
        """From now on `check` raises `reason()`. The first reason stands."""
        if not self._reasons:
            self._reasons.append(reason)
        self.flag[0] = 1
        for listener in self.listeners.copy():
            listener()

    def fail(self, error: BaseException) -> None:
        """Stops the rest of the work because one part of it has raised this."""
        self.cancel(lambda: error)

    def forget_reason(self) -> None:
        """For work that has ended. An error's traceback would keep the work's arrays alive."""
        self._reasons[:] = [Interrupted]

    def time_out(self) -> None:
        self.cancel(partial(TimeoutError, f"the request took more than {self.timeout} s"))
        if self._timed_by:
            self._timed_by.time_out()

    def listen(self, listener: Callable[[], object]) -> None:
        """Adds it to `listeners`, and calls it at once if it comes too late."""
        self.listeners.add(listener)
        if self._reasons:
            listener()

    def follow(self, outer: "Cancellation") -> None:
        """Stops when `outer` does, and by its deadline at the latest."""
        if (remaining := outer.remaining()) < self.remaining():
            self.timeout, self._deadline = outer.timeout, self._clock() + remaining
            self._timed_by = outer
        self._outers += (outer,)
        outer.listen(self.stop_with_outer)

    def stop_with_outer(self) -> None:
        """The listener that `follow` adds. It passes on a timeout, but no other reason."""
        reasons = [reason for outer in self._outers for reason in outer._reasons[:1]]
        timeouts = (r for r in reasons if isinstance(r, partial) and r.func is TimeoutError)
        self.cancel(next(timeouts, Interrupted))

    def remaining(self) -> float:
        """Seconds until the timeout."""
        return math.inf if self.timeout is None else max(self._deadline - self._clock(), 0)

    def check(self) -> None:
        if self.timeout is not None and not self.remaining():
            self.time_out()
        if self._reasons:
            raise self._reasons[0]()


def on_main_thread() -> bool:
    """Python runs signal handlers there, so only that thread can get a KeyboardInterrupt."""
    return threading.get_ident() == threading.main_thread().ident
