"""Blocking streams: one thread reads the items, and starts a thread's work on each."""

import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

import trio

from flowengine.devices.errors import ClosedError
from flowengine.devices.sync.cancellation import Cancellation

T = TypeVar("T")

# The streams whose functions this code is inside, outermost first.
_enclosing: contextvars.ContextVar[tuple[Cancellation, ...]] = contextvars.ContextVar(
    "enclosing streams", default=()
)
_NO_STREAM = nullcontext()


def within_stream(cancellation: Cancellation) -> AbstractContextManager[None]:
    """If a stream called this code, leaving that stream cancels `cancellation` too."""
    streams = _enclosing.get()
    return streams[-1].listening(cancellation.cancel) if streams else _NO_STREAM


class Stream(Generic[T]):
    """An iterator of (item, result), and a context manager.

    Leaving the block, or `close` from any thread, cancels the work that is in flight and waits for
    it to stop. Dropping the stream cancels it too.
    """

    def __init__(
        self,
        function: Callable[[T], Any],
        items: Iterable[T],
        max_in_flight: int,
        ordered: bool,
        drops: bool,
        return_exceptions: bool,
    ) -> None:
        self._flow = _Flow(function, iter(items), max_in_flight, ordered, drops)
        self._return_exceptions = return_exceptions
        self._process = os.getpid()
        weakref.finalize(self, self._flow.stop)

    @property
    def dropped(self) -> int:
        """How many items a newer one has replaced, under `when_full="drop_oldest"`."""
        return self._flow.dropped

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[T, Any]:
        if os.getpid() != self._process:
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
        if os.getpid() == self._process:
            self._flow.stop()
            self._flow.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass
class _Entry(Generic[T]):
    item: T
    context: contextvars.Context
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class _Flow(Generic[T]):
    """The state that a stream's threads share. One lock guards all of it."""

    def __init__(
        self,
        function: Callable[[T], Any],
        items: Iterator[T],
        max_in_flight: int,
        ordered: bool,
        drops: bool,
    ) -> None:
        self._function, self._items, self._ordered = function, items, ordered
        # Waking a thread for nothing takes time from a core that is computing.
        lock = threading.RLock()
        self._changed, self._has_room = threading.Condition(lock), threading.Condition(lock)
        self._cancellation = Cancellation()
        self._entries: deque[_Entry[T]] = deque()  # in the order in which they will be taken
        self._room, self._drops = max_in_flight, drops
        self._newest: _Entry[T] | None = None  # read, and waiting for room
        self.dropped = 0
        self._running = 0
        self._started = self._stopped = False
        self._ending: BaseException | None = None  # what the items ended with

    def take(self) -> _Entry[T]:
        """The next finished entry. Asking for it gives back the room that the last one held."""
        waiting = Cancellation()
        with within_stream(waiting), waiting.listening(self.stop), self._changed:
            if self._started:
                self._room += 1
                self._start_newest()
                self._has_room.notify()
            else:
                self._started = True
                # The feeder is never waited for: it may be blocked inside the caller's iterator.
                feed = partial(contextvars.copy_context().run, self._feed)
                threading.Thread(target=feed, name="flowengine-feed", daemon=True).start()
            self._changed.wait_for(self._has_news)
            waiting.check()
            if self._stopped:
                raise StopIteration
            if self._entries:
                return self._entries.popleft()
            assert self._ending is not None
            raise self._ending

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._has_room.notify()
            self._changed.notify_all()
        self._cancellation.cancel()

    def wait(self) -> None:
        if self._cancellation not in _enclosing.get():  # the function cannot wait for itself
            with self._changed:
                self._changed.wait_for(lambda: not self._running)

    def _has_news(self) -> bool:
        if self._stopped or self._entries:
            return self._stopped or self._entries[0].done
        return self._ending is not None and not self._running

    def _feed(self) -> None:
        try:
            while self._may_read():
                entry = _Entry(next(self._items), contextvars.copy_context())
                with self._changed:
                    self.dropped += self._newest is not None
                    self._newest = entry
                    self._start_newest()
        except BaseException as error:
            with self._changed:
                self._ending = error
                self._changed.notify_all()

    def _may_read(self) -> bool:
        with self._changed:
            self._has_room.wait_for(lambda: self._drops or self._room or self._stopped)
            return not self._stopped

    def _start_newest(self) -> None:
        if self._newest is None or not self._room or self._stopped:
            return
        entry, self._newest = self._newest, None
        # These are cached daemon threads, so an abandoned stream does not hold up the exit.
        work = partial(entry.context.run, self._work, entry)
        trio.lowlevel.start_thread_soon(work, lambda _: self._finish(entry), "flowengine-stream")
        self._room -= 1
        self._running += 1
        if self._ordered:
            self._entries.append(entry)

    def _work(self, entry: _Entry[T]) -> None:
        _enclosing.set((*_enclosing.get(), self._cancellation))
        try:
            entry.result = self._function(entry.item)
        except StopIteration as error:  # which would look like the end of the stream
            entry.error = RuntimeError("the stream's function raised StopIteration")
            entry.error.__cause__ = error
        except BaseException as error:
            entry.error = error

    def _finish(self, entry: _Entry[T]) -> None:
        with self._changed:
            entry.done = True
            self._running -= 1
            if not self._ordered:
                self._entries.append(entry)
            if self._has_news():
                self._changed.notify_all()
