"""Keeps the threads that lead requests on different cores.

When one request hands its slot to the next, every core is busy, so Linux often wakes the next
leader on the core of a third. The first core then idles until the balancer notices, which costs a
stream of short requests a tenth of its speed.
"""

import ctypes
import os
import sys
from collections.abc import Collection
from contextlib import suppress

NO_CORE = -1

if sys.platform == "linux":
    _current_core = ctypes.PyDLL(None).sched_getcpu

    def step_aside(taken: Collection[int]) -> int:
        """Moves this thread off those cores, without pinning it. Returns its core."""
        core: int = _current_core()
        if core in taken and (free := (allowed := os.sched_getaffinity(0)).difference(taken)):
            with suppress(OSError):  # a sandbox may forbid it, which costs only speed
                try:
                    os.sched_setaffinity(0, free)
                    core = _current_core()
                finally:
                    os.sched_setaffinity(0, allowed)
        return core

else:

    def step_aside(taken: Collection[int]) -> int:
        """Other systems have no way to move a thread."""
        return NO_CORE
