"""The threads on which `run_async` runs.

The pool in `concurrent.futures` refuses work once the main thread has ended, although other
threads and callbacks may still have runs to start.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable

from flowengine.devices import host


def start(run: Callable[[], None]) -> None:
    """Calls it on another thread, for which the process waits before it exits. It may not raise."""
    _queue_of(host.process_id()).add(run)


class _Queue:
    """Runs that wait for one of a limited number of threads. A thread ends when none is left."""

    def __init__(self) -> None:
        self._runs = deque[Callable[[], None]]()
        self._spare_threads = 2 * host.cores()
        self._lock = threading.Lock()

    def add(self, run: Callable[[], None]) -> None:
        with self._lock:
            if self._spare_threads:
                threading.Thread(target=self._serve, name="flowengine-async", daemon=False).start()
                self._spare_threads -= 1
            self._runs.append(run)

    def _serve(self) -> None:
        while run := self._next():
            run()

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._runs:
                return self._runs.popleft()
            self._spare_threads += 1
            return None


@functools.cache
def _queue_of(process: int) -> _Queue:
    return _Queue()
