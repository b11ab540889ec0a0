"""A stop signal that any thread can raise, and that native code can poll."""

import _signal  # type: ignore[import-not-found]  # `signal` takes 4 µs a call to try for an enum
import signal
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

_SIGINT, _USUAL_HANDLER = int(signal.SIGINT), signal.default_int_handler

Flag: TypeAlias = "array[int]"
new_flag = array("q", [0]).__copy__


class Interrupted(BaseException):
    """Unwinds work whose result nobody wants any more."""


class Cancellation:
    """Says that some work should stop, and with which exception."""

    def __init__(
        self, timeout: float | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.flag = new_flag()
        self.timeout = timeout
        self._clock, self._started = clock, clock()
        self._reason: Callable[[], BaseException] | None = None
        self._lock = threading.RLock()  # a signal handler may cancel while its thread holds it
        self._listeners: list[Callable[[], object]] = []

    def cancel(self, reason: Callable[[], BaseException] = Interrupted) -> None:
        """From now on `check` raises `reason()`. The first reason stands."""
        with self._lock:
            if self._reason is not None:
                return
            self._reason = reason
            self.flag[0] = 1
            for listener in tuple(self._listeners):
                listener()

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the request took more than {self.timeout} s")

    def remaining(self) -> float | None:
        """Seconds until the timeout, if there is one."""
        if self.timeout is None:
            return None
        return min(max(self._started + self.timeout - self._clock(), 0), threading.TIMEOUT_MAX)

    def check(self) -> None:
        if self.timeout is not None and self.remaining() == 0:
            self.cancel(self.timeout_error)
        if self._reason is not None:
            raise self._reason()

    @contextmanager
    def listening(self, listener: Callable[[], object]) -> Iterator[None]:
        """Calls `listener` on cancellation within the block, or at once if that has happened."""
        with self._lock:
            self._listeners.append(listener)
            if self._reason is not None:
                listener()
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)


class CtrlCCancels:
    """Turns the first Ctrl-C into a cancellation, and raises KeyboardInterrupt after the block.

    Raised at just any bytecode, it could strand a queue's slot, and hang every later request.
    """

    __slots__ = ("_cancellation", "_is_armed", "_was_pressed")

    def __init__(self, cancellation: Cancellation) -> None:
        self._cancellation, self._was_pressed = cancellation, False

    def __enter__(self) -> None:
        self._is_armed = on_main_thread() and _signal.getsignal(_SIGINT) is _USUAL_HANDLER
        if self._is_armed:
            _signal.signal(_SIGINT, self._handle)

    def __exit__(self, *exception: object) -> None:
        if self._is_armed:
            _signal.signal(_SIGINT, _USUAL_HANDLER)
            if self._was_pressed:
                raise KeyboardInterrupt from None

    def _handle(self, *_: object) -> None:
        self._was_pressed = True
        _signal.signal(_SIGINT, _USUAL_HANDLER)
        self._cancellation.cancel()


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
