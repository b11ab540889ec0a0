"""Async streams, under trio or asyncio: a task reads the items, and starts a task for each."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Self, TypeVar

import anyio

from flowengine.devices.errors import ClosedError
from flowengine.devices.sync.wait import Wait
from flowengine.ops.errors import FlowError
from flowengine.schedulers.execution.awaiting import ungrouped
from flowengine.schedulers.execution.items import Item, ItemSource
from flowengine.schedulers.routing.groups import on_following

T = TypeVar("T")


@dataclass(eq=False)
class _Entry(Generic[T]):
    """One item of a stream, and its result or error once `done` is set."""

    item: T
    status: Item  # its times, its deadline, and whether it is dropped
    done: anyio.Event = field(default_factory=anyio.Event)
    holds_room: bool = True  # or else one of the window's places for followers
    result: Any = None
    error: Exception | None = None


@asynccontextmanager
async def open_stream(
    function: Callable[[T], Awaitable[Any]],
    items: Iterable[T] | AsyncIterable[T],
    source: ItemSource,
    ordered: bool,
    drops: bool,
    return_exceptions: bool,
) -> AsyncIterator["AsyncFlow[T]"]:
    """Leaving the block cancels the work that is in flight, and waits for it to stop."""
    flow = AsyncFlow(function, source, ordered, drops, return_exceptions)
    with ungrouped(), closing(source), flow.sender, flow.receiver:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(flow.feed, items)
            tasks.start_soon(flow.make_room)
            yield flow
            tasks.cancel_scope.cancel()


class AsyncFlow(Generic[T]):
    """An open async stream: an async iterator of (item, result).

    Each item holds one of `max_in_flight` slots, from its start until the consumer asks for the
    next result.
    """

    def __init__(
        self,
        function: Callable[[T], Awaitable[Any]],
        source: ItemSource,
        ordered: bool,
        drops: bool,
        return_exceptions: bool,
    ) -> None:
        self._function, self._ordered, self._source = function, ordered, source
        self._return_exceptions, window = return_exceptions, source.window
        self._room, self._drops = anyio.Semaphore(window.items - window.is_on_demand), drops
        self._follower_room = 0 if drops else window.followers
        self._followers: deque[_Entry[T]] = deque()  # to which any thread may add
        self._has_followers = Wait()
        self._newest: _Entry[T] | None = None  # read, and waiting for a slot
        # This channel only wakes the consumer, and entries pass through `_ready`, because a
        # cancellation under asyncio can lose an object that a channel is handing over.
        self.sender, self.receiver = anyio.create_memory_object_stream[None](1)
        self._ready: deque[_Entry[T]] = deque()
        self._next: _Entry[T] | None = None  # kept, so that a cancelled wait loses nothing
        # `holds_room` of the item last given to the consumer, whose next call gives that back.
        self._lent: bool | None = window.is_on_demand or None
        self._ending: Exception | None = None

    @property
    def dropped(self) -> int:
        """How many items have missed the deadline, or were replaced under "drop_oldest"."""
        return self._source.dropped

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[T, Any]:
        if self._lent is not None:
            self._give_back(self._lent)
        self._lent = None
        while (entry := await self._take()).status.is_dropped or entry.status.is_late():
            if entry.done.is_set() and not entry.status.is_dropped:  # or else `_work` does this
                self._give_back(entry.holds_room)
            entry.status.drop()
        entry.status.settle()
        self._lent = entry.holds_room
        if entry.error is not None and not self._return_exceptions:
            raise entry.error
        return entry.item, entry.result if entry.error is None else entry.error

    def _give_back(self, is_room: bool) -> None:
        if is_room:
            for _ in range(self._source.free_place()):
                self._room.release()
        else:
            self._follower_room += 1

    async def _take(self) -> _Entry[T]:
        """The next entry, once it is done or dropped."""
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
        with anyio.move_on_after(self._next.status.remaining()):
            await self._next.done.wait()
        if not self._next.done.is_set():
            self._next.status.drop()
        entry, self._next = self._next, None
        return entry

    async def feed(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        async with anyio.create_task_group() as workers:

            async def start_newest() -> None:
                await self._room.acquire()
                assert self._newest is not None
                start(self._newest)
                self._newest = None

            def start(entry: _Entry[T]) -> None:
                if not entry.status.may_start():
                    return self._room.release()
                workers.start_soon(self._work, entry)
                if self._ordered:
                    self._send(entry)

            async def offer(item: T) -> None:
                """Starts or holds an item. Unless the stream drops, its slot is already taken."""
                entry = _Entry(item, self._source.read(item))
                if not self._drops:
                    start(entry)
                    del entry  # or its result would be kept
                    return await self._room.acquire()
                if self._newest is not None:
                    self._newest.status.drop()
                    self._newest = entry
                elif self._room.value:
                    self._room.acquire_nowait()
                    start(entry)
                else:
                    self._newest = entry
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

    async def make_room(self) -> None:
        """Each item that runs in lock-step with others lets one more in."""
        while True:
            self._has_followers = wait = Wait()
            while self._followers:
                entry = self._followers.popleft()
                if entry.holds_room and self._follower_room and not entry.done.is_set():
                    entry.holds_room = False
                    self._follower_room -= 1
                    self._room.release()
                del entry  # or its result would be kept
            await wait.pause()

    def _note_follower(self, entry: _Entry[T]) -> None:
        if entry.holds_room and self._follower_room:
            self._followers.append(entry)
            self._has_followers.wake()

    def _send(self, entry: _Entry[T]) -> None:
        self._ready.append(entry)
        with suppress(anyio.WouldBlock):
            self.sender.send_nowait(None)

    async def _work(self, entry: _Entry[T]) -> None:
        on_following.set(partial(self._note_follower, entry))
        try:
            with entry.status:
                entry.result = await self._call(entry)
        except Exception as error:
            entry.error = error
        except anyio.get_cancelled_exc_class():
            # Under asyncio the function can be cancelled alone, while the stream goes on.
            entry.error = FlowError("the stream's function was cancelled")
            raise
        finally:
            entry.done.set()
            if entry.status.is_dropped:
                with suppress(ValueError):
                    self._ready.remove(entry)
                self._give_back(entry.holds_room)
            elif not self._ordered:
                self._send(entry)

    async def _call(self, entry: _Entry[T]) -> Any:
        if self._source.deadline is None:
            return await self._function(entry.item)
        with anyio.move_on_after(entry.status.remaining()):
            return await self._function(entry.item)
        return entry.status.drop()
