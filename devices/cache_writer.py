"""Writes entries on a thread of its own, at a time when that delays no first answer."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from flowengine.devices.background import giving_way
from flowengine.devices.cache import DiskCache

_PATIENCE = 2.0  # seconds for which an engine must be idle, if a model has not been run yet
_POLL = 0.1  # seconds


class Job(NamedTuple):
    """An entry that waits to be written."""

    write: Callable[[], None]
    awaits_answer: Callable[[], bool]  # whether its model is open, and has yet to give an answer


class EntryWriter:
    """Encoding a model holds Python's lock, which would slow down a load or a first request."""

    def __init__(self, cache: DiskCache, is_busy: Callable[[], bool]) -> None:
        self._cache, self._is_busy = cache, is_busy
        self._jobs: deque[Job] = deque()
        self._thread: threading.Thread | None = None  # while there are jobs
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._last_busy = 0.0

    def add(self, job: Job) -> None:
        with self._lock:
            self._last_busy = time.monotonic()
            self._jobs.append(job)
            if not (self._thread and self._thread.is_alive()):
                # It is no daemon, since a worker of multiprocessing waits for nothing else.
                thread = threading.Thread(target=self._run, name="flowengine-cache", daemon=False)
                thread.start()
                self._thread = thread

    def close(self) -> None:
        """Waits until all is written, and the cache is within its limit."""
        self._closing.set()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()
        self._cache.trim()

    def _run(self) -> None:
        while True:
            while self._jobs:
                job = self._take_next()
                with giving_way():
                    job.write()
                    del job
            self._cache.trim()
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return

    def _take_next(self) -> Job:
        """One whose model has answered, or any once the engine is idle or the program ends."""
        while True:
            is_idle = time.monotonic() >= self._last_busy + _PATIENCE
            is_due = is_idle or self._closing.is_set() or not threading.main_thread().is_alive()
            for job in self._jobs.copy():
                if is_due or not job.awaits_answer():
                    self._jobs.remove(job)
                    return job
            self._closing.wait(_POLL)
            if self._is_busy():
                self._last_busy = time.monotonic()
