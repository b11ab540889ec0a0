"""Blocking streams: one thread reads the items, and starts a thread's work on each."""

import contextvars
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

from flowengine.devices import host
from flowengine.devices.errors import ClosedError
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.threads import start_thread_soon
from flowengine.devices.sync.wait import Wait
from flowengine.devices.sync.work_group import WorkGroup
from flowengine.schedulers.execution.items import Item, ItemSource
from flowengine.schedulers.execution.nesting import Caller, callers
from flowengine.schedulers.routing.groups import on_following

T = TypeVar("T")


class Stream(Generic[T]):
    """An iterator of (item, result), and a context manager.

    Leaving the block, or `close` from any thread, cancels the work that is in flight and waits for
    it to stop. Dropping the stream cancels it too.
    """

    def __init__(
        self,
        function: Callable[[T], Any],
        items: Iterable[T],
        source: ItemSource,
        ordered: bool,
        drops: bool,
        return_exceptions: bool,
    ) -> None:
        self._flow = _Flow(function, iter(items), source, ordered, drops)
        self._return_exceptions = return_exceptions
        self._process = host.process_id()
        weakref.finalize(self, self._flow.abandon)

    @property
    def dropped(self) -> int:
        """How many items have missed the deadline, or were replaced under "drop_oldest"."""
        return self._flow.source.dropped

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[T, Any]:
        if host.process_id() != self._process:
            raise ClosedError("a stream's threads do not survive fork: start one in this process")
        try:
            entry = self._flow.take()
            if entry.error is None:
                return entry.item, entry.result
            if self._return_exceptions and isinstance(entry.error, Exception):
                return entry.item, entry.error
            raise entry.error
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if host.process_id() == self._process:
            self._flow.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(eq=False)
class _Entry(Generic[T]):
    """One item of a stream, and its result or error once it is done."""

    item: T
    status: Item  # its times, its deadline, and whether it is dropped
    context: contextvars.Context
    done: bool = False
    holds_room: bool = True  # or else one of the window's places for followers
    result: Any = None
    error: BaseException | None = None


class _Flow(Generic[T]):
    """The state that a stream's threads share.

    Stopping takes no lock, so a signal handler or the collector may do it at any point.
    """

    def __init__(
        self,
        function: Callable[[T], Any],
        items: Iterator[T],
        source: ItemSource,
        ordered: bool,
        drops: bool,
    ) -> None:
        self._function, self._items, self._ordered = function, items, ordered
        self.source, window = source, source.window
        self._lock = threading.Lock()
        self._consumers: set[Wait] = set()  # that wait for a result
        self._feeder = Wait()  # that waits for room
        self._cancellation = Cancellation()
        self._workers: WorkGroup[_Entry[T]] = WorkGroup()
        self._entries: deque[_Entry[T]] = deque()  # in the order in which they will be taken
        self._room, self._drops = window.items, drops
        self._follower_room = 0 if drops else window.followers
        self._followers_taken = 0  # whose places have not been given back
        self._newest: _Entry[T] | None = None  # read, and waiting for room
        self._running = 0
        self._started = self._stopped = False
        self._ending: BaseException | None = None  # what the items ended with

    def take(self) -> _Entry[T]:
        """The next finished entry. Asking for it gives back the room that the last one held."""
        with self._lock:
            if self._started:
                is_follower = self._followers_taken > 0
                self._followers_taken -= is_follower
                self._give_back(not is_follower)
            else:
                self._started = True
                # The feeder is never waited for: it may be blocked inside the caller's iterator.
                feed = partial(contextvars.copy_context().run, self._feed)
                start_thread_soon(feed, "flowengine-feed")
        active = [caller.cancellation for caller in callers.get() if caller.is_active]
        outer = active[-1] if active else Cancellation()
        while True:
            outer.check()
            with self._lock:
                self._consumers.add(wait := Wait(outer, self._drop_late()))
                if self._has_news():
                    self._consumers.remove(wait)
                    if self._entries and not self._stopped:
                        self._followers_taken += not self._entries[0].holds_room
                        self._entries[0].status.settle()
                        return self._entries.popleft()
                    raise StopIteration if self._stopped or not self._ending else self._ending
            wait.block()
            self._consumers.remove(wait)

    def stop(self) -> None:
        self._stopped = True
        self._cancellation.cancel()
        self._feeder.wake()
        self._wake_consumers()

    def abandon(self) -> None:
        self.stop()
        self.source.close()

    def close(self) -> None:
        """Stops the stream, and blocks until its function's calls have ended."""
        self.stop()
        ended = self._workers.closed()
        # The function cannot wait for itself.
        if not any(c.is_active and c.cancellation is self._cancellation for c in callers.get()):
            ended.block()
        self.source.close()

    def _drop_late(self) -> float:
        """Drops late entries from the front. Returns the seconds until it should look again."""
        while self._entries and self._entries[0].status.is_late():
            entry = self._entries.popleft()
            entry.status.drop()
            if entry.done:
                self._give_back(entry.holds_room)
        is_running = self._entries and not self._entries[0].done
        seconds = self._entries[0].status.remaining() if is_running else self.source.deadline
        return math.inf if seconds is None else seconds

    def _give_back(self, is_room: bool) -> None:
        if is_room:
            self._room += self.source.free_place()
        else:
            self._follower_room += 1
        self._start_newest()
        self._feeder.wake()

    def _has_news(self) -> bool:
        if self._stopped or self._entries:
            return self._stopped or self._entries[0].done
        return self._ending is not None and not self._running

    def _wake_consumers(self) -> None:
        """Only if there is news: waking a thread takes time from a core that is computing."""
        if self._has_news():
            for wait in self._consumers.copy():
                wait.wake()

    def _feed(self) -> None:
        try:
            while self._may_read():
                item = next(self._items)
                entry = _Entry(item, self.source.read(item), contextvars.copy_context())
                del item  # or it would be kept while the next one is awaited
                with self._lock:
                    if self._newest:
                        self._newest.status.drop()
                    self._newest = entry
                    self._start_newest()
        except BaseException as error:
            with self._lock:
                self._ending = error
                self._wake_consumers()

    def _may_read(self) -> bool:
        while True:
            with self._lock:
                self._feeder = wait = Wait()
                if self._drops or self._room or self._stopped:
                    return not self._stopped
            wait.block()

    def _start_newest(self) -> None:
        if self._newest is None or not self._room or self._stopped:
            return
        entry, self._newest = self._newest, None
        if not entry.status.may_start():
            return self._wake_consumers()
        # These are cached daemon threads, so an abandoned stream does not hold up the exit.
        work = partial(entry.context.run, self._work, entry)
        start_thread_soon(work, "flowengine-stream", partial(self._finish, entry))
        self._room -= 1
        self._running += 1
        if self._ordered:
            self._entries.append(entry)

    def _work(self, entry: _Entry[T]) -> None:
        callers.set((*callers.get(), caller := Caller(self._cancellation)))
        # The entry has this context, so the hook is taken out again, or the two would be a cycle.
        hook = on_following.set(partial(self._make_room, entry))
        try:
            if self._workers.join(entry):
                with entry.status:
                    entry.result = self._function(entry.item)
        except StopIteration as error:  # which would look like the end of the stream
            entry.error = RuntimeError("the stream's function raised StopIteration")
            entry.error.__cause__ = error
        except BaseException as error:
            entry.error = error
        finally:
            caller.is_active = False
            on_following.reset(hook)
            self._workers.leave(entry)

    def _make_room(self, entry: _Entry[T]) -> None:
        """An item that runs in lock-step with others lets one more in."""
        with self._lock:
            if entry.holds_room and self._follower_room and not entry.done:
                entry.holds_room = False
                self._room, self._follower_room = self._room + 1, self._follower_room - 1
                self._feeder.wake()

    def _finish(self, entry: _Entry[T]) -> None:
        with self._lock:
            entry.done = True
            self._running -= 1
            if entry.status.is_dropped:
                with suppress(ValueError):
                    self._entries.remove(entry)
                self._give_back(entry.holds_room)
            elif not self._ordered:
                self._entries.append(entry)
            self._wake_consumers()
