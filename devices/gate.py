"""A semaphore that threads and trio tasks share, and that admits waiters in order of rank."""

import bisect
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import trio

from flowengine.devices.cancellation import Cancellation

Rank: TypeAlias = tuple[float, int]  # lowest first


@dataclass(eq=False)
class _Ticket:
    rank: Rank
    wake: Callable[[], object] | None = None  # set only while the holder waits
    granted: bool = False


class Gate:
    def __init__(self, name: str, slots: int) -> None:
        self.name = name
        self.slots = slots
        self._free = slots
        self._waiting: list[_Ticket] = []
        self._lock = threading.Lock()

    @contextmanager
    def slot(self, rank: Rank, cancellation: Cancellation) -> Iterator[None]:
        """Blocks until a slot is free. Cancellation, or its timeout, ends the wait."""
        ticket = _Ticket(rank)
        try:
            if not self._enter(ticket):
                # Unlike an Event, this queue may be used by a signal handler on the same thread.
                woken: queue.SimpleQueue[None] = queue.SimpleQueue()
                wake = partial(woken.put, None)
                self._enter(ticket, wake)
                with cancellation.listening(wake):
                    while not ticket.granted:
                        cancellation.check()
                        with suppress(queue.Empty):
                            woken.get(timeout=cancellation.remaining())
            cancellation.check()
            yield
        finally:
            self._leave(ticket)

    @asynccontextmanager
    async def async_slot(self, rank: Rank) -> AsyncIterator[None]:
        """The same for a trio task, whose own cancellation ends the wait."""
        ticket, woken = _Ticket(rank), trio.Event()
        try:
            if not self._enter(ticket, threadsafe(woken.set)):
                await woken.wait()
            yield
        finally:
            self._leave(ticket)

    def _enter(self, ticket: _Ticket, wake: Callable[[], object] | None = None) -> bool:
        """Takes a free slot. If there is none, joins the queue, provided `wake` is given."""
        with self._lock:
            if self._free:
                self._free -= 1
                ticket.granted = True
            elif wake is not None:
                ticket.wake = wake
                bisect.insort(self._waiting, ticket, key=lambda waiter: waiter.rank)
            return ticket.granted

    def _leave(self, ticket: _Ticket) -> None:
        with self._lock:
            if not ticket.granted:
                if ticket.wake is not None:
                    self._waiting.remove(ticket)
            elif self._waiting:
                heir = self._waiting.pop(0)
                heir.granted = True
                assert heir.wake is not None
                heir.wake()
            else:
                self._free += 1


def threadsafe(function: Callable[[], object]) -> Callable[[], None]:
    """A function that any thread may call to have `function` run in the current trio loop."""
    token = trio.lowlevel.current_trio_token()

    def schedule() -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(function)

    return schedule
