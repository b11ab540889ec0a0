"""Async streams, under trio or asyncio: a task reads the items, and starts a task for each."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import anyio

from flowengine.devices.errors import ClosedError
from flowengine.ops.errors import FlowError
from flowengine.schedulers.execution.awaiting import ungrouped

T = TypeVar("T")


@dataclass
class _Entry(Generic[T]):
    """One item of a stream, and its result or error once `done` is set."""

    item: T
    done: anyio.Event = field(default_factory=anyio.Event)
    result: Any = None
    error: Exception | None = None


@asynccontextmanager
async def open_stream(
    function: Callable[[T], Awaitable[Any]],
    items: Iterable[T] | AsyncIterable[T],
    max_in_flight: int,
    ordered: bool,
    drops: bool,
    return_exceptions: bool,
) -> AsyncIterator["AsyncFlow[T]"]:
    """Leaving the block cancels the work that is in flight, and waits for it to stop."""
    flow = AsyncFlow(function, max_in_flight, ordered, drops, return_exceptions)
    with ungrouped(), flow.sender, flow.receiver:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(flow.feed, items)
            yield flow
            tasks.cancel_scope.cancel()


class AsyncFlow(Generic[T]):
    """An open async stream: an async iterator of (item, result).

    Each item holds one of `max_in_flight` slots, from its start until the consumer asks for the
    next result. `dropped` counts the items that a newer one replaced while they waited for a slot.
    """

    def __init__(
        self,
        function: Callable[[T], Awaitable[Any]],
        max_in_flight: int,
        ordered: bool,
        drops: bool,
        return_exceptions: bool,
    ) -> None:
        self._function, self._ordered = function, ordered
        self._return_exceptions = return_exceptions
        self._room, self._drops = anyio.Semaphore(max_in_flight), drops
        self._newest: _Entry[T] | None = None  # read, and waiting for a slot
        self.dropped = 0
        # This channel only wakes the consumer, and entries pass through `_ready`, because a
        # cancellation under asyncio can lose an object that a channel is handing over.
        self.sender, self.receiver = anyio.create_memory_object_stream[None](1)
        self._ready: deque[_Entry[T]] = deque()
        self._next: _Entry[T] | None = None  # kept, so that a cancelled wait loses nothing
        self._lent = False  # whether the item last given to the consumer still holds its slot
        self._ending: Exception | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[T, Any]:
        if self._lent:
            self._lent = False
            self._room.release()
        try:
            with suppress(anyio.WouldBlock, anyio.EndOfStream):
                self.receiver.receive_nowait()
            while not (self._next or self._ready):
                await self.receiver.receive()
            self._next = self._next or self._ready.popleft()
        except anyio.ClosedResourceError:
            raise ClosedError("a stream can be read only inside its `async with` block") from None
        except anyio.EndOfStream:
            pass
        if self._next is None:
            raise self._ending or StopAsyncIteration
        await self._next.done.wait()
        entry, self._next, self._lent = self._next, None, True
        if entry.error is not None and not self._return_exceptions:
            raise entry.error
        return entry.item, entry.result if entry.error is None else entry.error

    async def feed(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        async with anyio.create_task_group() as workers:

            async def start_newest() -> None:
                await self._room.acquire()
                assert self._newest is not None
                start(self._newest)
                self._newest = None

            def start(entry: _Entry[T]) -> None:
                workers.start_soon(self._work, entry)
                if self._ordered:
                    self._send(entry)

            async def offer(item: T) -> None:
                """Starts or holds an item. Unless the stream drops, its slot is already taken."""
                if not self._drops:
                    start(_Entry(item))
                    return await self._room.acquire()
                if self._newest is not None:
                    self._newest = _Entry(item)
                    self.dropped += 1
                elif self._room.value:
                    self._room.acquire_nowait()
                    start(_Entry(item))
                else:
                    self._newest = _Entry(item)
                    workers.start_soon(start_newest)
                await anyio.lowlevel.checkpoint()

            try:
                if not self._drops:
                    await self._room.acquire()
                if isinstance(items, AsyncIterable):
                    async for item in items:
                        await offer(item)
                else:
                    for item in items:
                        await offer(item)
            except Exception as error:
                self._ending = error
        self.sender.close()

    def _send(self, entry: _Entry[T]) -> None:
        self._ready.append(entry)
        with suppress(anyio.WouldBlock):
            self.sender.send_nowait(None)

    async def _work(self, entry: _Entry[T]) -> None:
        try:
            entry.result = await self._function(entry.item)
        except Exception as error:
            entry.error = error
        except anyio.get_cancelled_exc_class():
            # Under asyncio the function can be cancelled alone, while the stream goes on.
            entry.error = FlowError("the stream's function was cancelled")
            raise
        finally:
            entry.done.set()
            if not self._ordered:
                self._send(entry)
