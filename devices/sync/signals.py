"""One-shot events that any thread may set, for a thread or a trio or asyncio task to wait for."""

import asyncio
import math
import queue
from collections.abc import Callable
from contextlib import suppress

import anyio
import trio

from flowengine.devices.sync.cancellation import Cancellation


class ThreadSignal:
    def __init__(self) -> None:
        # Unlike an Event, this queue may be used by a signal handler on the same thread.
        self._queue: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._queue.put(None)

    def wait(self, cancellation: Cancellation, patience: float = math.inf) -> None:
        """Raises on cancellation or its timeout. It returns after `patience` seconds at most."""
        with cancellation.listening(self.set), suppress(queue.Empty):
            self._queue.get(timeout=_pause(cancellation, patience))
        cancellation.check()


class TaskSignal:
    """It belongs to the event loop in which it is made."""

    def __init__(self) -> None:
        self._event: trio.Event | asyncio.Event
        if trio.lowlevel.in_trio_task():
            self._event, self._call = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
        else:
            loop = asyncio.get_running_loop()
            self._event, self._call = asyncio.Event(), loop.call_soon_threadsafe  # type: ignore[assignment]

    def set(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._call(self._event.set)

    async def wait(self, cancellation: Cancellation, patience: float = math.inf) -> None:
        """As `ThreadSignal.wait`. The task's own cancellation ends it too."""
        with cancellation.listening(self.set), anyio.move_on_after(_pause(cancellation, patience)):
            await self._event.wait()
        cancellation.check()

    @trio.lowlevel.enable_ki_protection
    async def wait_out(self, stop: Callable[[], object]) -> None:
        """If the task is cancelled this calls `stop`, and still waits before it passes that on."""
        try:
            await self._event.wait()
        except BaseException:
            stop()
            with anyio.CancelScope(shield=True):
                while not self._event.is_set():
                    with suppress(asyncio.CancelledError):  # which no shield keeps out
                        await self._event.wait()
            raise


def _pause(cancellation: Cancellation, patience: float) -> float | None:
    remaining = cancellation.remaining()
    pause = patience if remaining is None else min(patience, remaining)
    return None if pause == math.inf else pause
