"""Keeps long work in Python, such as a load, from delaying the requests that run meanwhile.

It could delay them in two ways. Each time that a request's thread needs the GIL, it waits for the
interpreter's switch interval, which is 5 ms. And the objects that the work makes set off a full
garbage collection, which stops every thread for tens or hundreds of milliseconds.
"""

import gc
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_INTERVAL = 0.00025  # seconds
_NEVER = 2**30  # as the threshold for full collections
_MOST_POSTPONED = 16  # times in a row, so that the garbage of old models is collected in the end
_OWN_FROZEN = 10_000  # objects. The interpreter may freeze a few itself, and a program far more


class _Settings:
    """Changes the interpreter's settings while any such work is going on."""

    def __init__(self) -> None:
        self._works: set[object] = set()
        self._before: tuple[float, int] | None = None  # the interval and the threshold
        self._count = self._postponed = 0  # the first is towards a full collection, before the work
        self._lock = threading.RLock()

    def begin(self, work: object) -> None:
        with self._lock:
            self._works.add(work)
            self._count = self._count if self._before else gc.get_count()[2]
            young, middle, old = gc.get_threshold()
            interval, _ = self._before = self._before or (sys.getswitchinterval(), old)
            sys.setswitchinterval(min(interval, _SWITCH_INTERVAL))
            gc.set_threshold(young, middle, _NEVER)

    def end(self, work: object) -> None:
        with self._lock:
            self._works.discard(work)
            is_last = self._before and not self._works
        try:
            # Without the lock. Collecting an engine waits for its threads, which may need that.
            if is_last:
                self._postpone_collection()
        finally:
            with self._lock:
                if not self._works:
                    self._restore()

    def reset(self) -> None:
        """In the child of a fork, which lacks the threads that would have ended the work."""
        self._works, self._lock = set(), threading.RLock()
        self._restore()

    def _restore(self) -> None:
        """A setting that the program has changed meanwhile stays as it is."""
        if self._before:
            if math.isclose(sys.getswitchinterval(), _SWITCH_INTERVAL, rel_tol=0.01):
                sys.setswitchinterval(self._before[0])
            if gc.get_threshold()[2] == _NEVER:
                gc.set_threshold(*gc.get_threshold()[:2], self._before[1])
            self._before = None

    def _postpone_collection(self) -> None:
        """Freezing starts the count towards the next full collection again, and walks nothing."""
        if gc.get_count()[2] <= self._count or gc.get_freeze_count() > _OWN_FROZEN:
            return
        self._postponed = (self._postponed + 1) % _MOST_POSTPONED
        if self._postponed:
            gc.collect(1)  # or young garbage would become old
            gc.freeze()
            gc.unfreeze()


_settings = _Settings()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_settings.reset)


@contextmanager
def giving_way() -> Iterator[None]:
    """Other threads get the GIL quickly during the block, and it causes no full collection."""
    work = object()
    try:
        _settings.begin(work)
        yield
    finally:
        _settings.end(work)
