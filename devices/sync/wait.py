"""One pause of a thread, or of a trio or asyncio task, that any thread may end."""

import math
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from flowengine.devices.sync.cancellation import Cancellation, on_main_thread

_SIGNAL_SECONDS = 0.05  # the longest that a wait on Windows holds up Ctrl-C


class Wait:
    """It ends on `wake`, on cancellation or its timeout, or after `seconds`, and is used once.

    It raises for none of these: whoever waited looks at what it was waiting for, and at the
    cancellation. Code that returns or yields a Wait thus serves threads and tasks alike.
    """

    __slots__ = ("_cancellation", "_notify", "_seconds", "is_woken")

    def __init__(self, cancellation: Cancellation | None = None, seconds: float = math.inf) -> None:
        self.is_woken = False
        self._cancellation, self._seconds = cancellation, seconds
        self._notify: Callable[[], object] | None = None

    def wake(self) -> None:
        self.is_woken = True
        if notify := self._notify:
            with suppress(RuntimeError):  # the event loop has ended
                notify()

    def block(self) -> None:
        # Unlike an Event, this queue survives Ctrl-C, and a signal handler may use it.
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            seconds, times_out = self._start(partial(woken.put, None))
            if not self.is_woken:
                _take(woken, seconds)
            self._note_timeout(times_out)
        finally:
            self._stop_listening()

    async def pause(self) -> None:
        """As `block`, for a task. The task's own cancellation is raised as usual."""
        import asyncio  # blocking callers need none of these

        import anyio
        import trio

        event: trio.Event | asyncio.Event
        call_soon: Callable[..., object]
        limit: Callable[[float], AbstractContextManager[object]]
        if trio.lowlevel.in_trio_task():
            event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
            limit = trio.move_on_after
        else:
            event, call_soon = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe
            limit = anyio.move_on_after
        try:
            seconds, times_out = self._start(partial(call_soon, event.set))
            if self.is_woken:
                event.set()
            if not seconds:
                await anyio.lowlevel.checkpoint()
            else:
                with nullcontext() if seconds == math.inf else limit(seconds):
                    await event.wait()
            self._note_timeout(times_out)
        finally:
            self._stop_listening()

    def _start(self, notify: Callable[[], object]) -> tuple[float, bool]:
        """The longest that it may last, and whether the cancellation's timeout decides that."""
        self._notify = notify
        if self._cancellation is None:
            return self._seconds, False
        self._cancellation.listen(self.wake)
        remaining = self._cancellation.remaining()
        return min(remaining, self._seconds), remaining <= self._seconds

    def _note_timeout(self, times_out: bool) -> None:
        """The clock that ended the wait may be a little ahead of the cancellation's."""
        if self._cancellation and times_out and not self.is_woken:
            self._cancellation.time_out()

    def _stop_listening(self) -> None:
        if self._cancellation:
            self._cancellation.listeners.discard(self.wake)


def _take(woken: "queue.SimpleQueue[None]", seconds: float) -> None:
    """On Windows no signal interrupts a wait, so there the main thread makes many short ones."""
    if sys.platform == "win32" and on_main_thread():
        end = time.perf_counter() + seconds
        while (seconds := max(end - time.perf_counter(), 0)) > _SIGNAL_SECONDS:
            with suppress(queue.Empty):
                return woken.get(timeout=_SIGNAL_SECONDS)
    with suppress(queue.Empty):
        woken.get(timeout=None if seconds > threading.TIMEOUT_MAX else seconds)
