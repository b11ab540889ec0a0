"""Blocking streams: one thread reads the items, and a pool of threads works on them."""

import contextvars
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, Self, TypeVar

from flowengine.devices.cancellation import Cancellation

T = TypeVar("T")

_enclosing: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar(
    "enclosing stream", default=None
)


def within_stream(cancellation: Cancellation) -> AbstractContextManager[None]:
    """If a stream called this code, leaving that stream cancels `cancellation` too."""
    stream = _enclosing.get()
    return nullcontext() if stream is None else stream.listening(cancellation.cancel)


class Stream(Generic[T]):
    """An iterator of (item, result), and a context manager.

    Leaving the block, calling `close` or dropping the stream cancels the work that is in flight.
    """

    def __init__(
        self,
        function: Callable[[T], Any],
        items: Iterable[T],
        max_in_flight: int,
        ordered: bool,
        return_exceptions: bool,
    ) -> None:
        flow = _Flow(function, iter(items), max_in_flight, ordered)
        self._results = flow.results(return_exceptions)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[T, Any]:
        return next(self._results)

    def close(self) -> None:
        self._results.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Flow(Generic[T]):
    def __init__(
        self, function: Callable[[T], Any], items: Iterator[T], max_in_flight: int, ordered: bool
    ) -> None:
        self._function, self._items, self._ordered = function, items, ordered
        self._room = threading.Semaphore(max_in_flight)
        self._workers = ThreadPoolExecutor(max_in_flight, "flowengine-stream")
        self._cancellation = Cancellation()
        # Entries for the consumer. The last is None, or the exception that ended the items.
        self._entries: queue.SimpleQueue[tuple[T, Future[Any]] | BaseException | None] = (
            queue.SimpleQueue()
        )

    def results(self, return_exceptions: bool) -> Generator[tuple[T, Any], None, None]:
        context = contextvars.copy_context()
        context.run(_enclosing.set, self._cancellation)
        # The feeder is never joined: it may be blocked inside the caller's iterator.
        threading.Thread(
            target=context.run, args=[self._feed], name="flowengine-feed", daemon=True
        ).start()
        try:
            while True:
                with within_stream(self._cancellation):
                    entry = self._entries.get()
                    if entry is None:
                        return
                    if isinstance(entry, BaseException):
                        raise entry
                    item, future = entry
                    error = future.exception()
                yield (
                    item,
                    error
                    if return_exceptions and isinstance(error, Exception)
                    else future.result(),
                )
                self._room.release()
        finally:
            self._cancellation.cancel()
            self._room.release()
            self._workers.shutdown(cancel_futures=True)

    def _feed(self) -> None:
        ending = None
        try:
            self._room.acquire()
            for item in self._items:
                self._start(item)
                self._room.acquire()
                self._cancellation.check()
        except BaseException as error:
            ending = error
        self._workers.shutdown()
        self._entries.put(ending)

    def _start(self, item: T) -> None:
        future = self._workers.submit(contextvars.copy_context().run, self._function, item)
        if self._ordered:
            self._entries.put((item, future))
        else:
            future.add_done_callback(lambda done: self._entries.put((item, done)))
