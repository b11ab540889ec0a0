"""Keeps the threads that lead requests on different cores, and on big ones.

When one request hands its slot to the next, every core is busy, so Linux often wakes the next
leader on the core of a third. The first core then idles until the balancer notices, which costs a
stream of short requests a tenth of its speed.

Many Arm chips have big and little cores. A helper on a little one just takes fewer chunks, but a
leader runs all of a request's small steps, and Linux will not move it to a big core that a helper
keeps busy.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

NO_CORE = -1
_CORES = Path("/sys/devices/system/cpu")

if sys.platform == "linux":
    _current_core = ctypes.PyDLL(None).sched_getcpu

    @functools.cache
    def _little_cores() -> frozenset[int]:
        """Those that Linux rates at under two thirds of the fastest."""
        files = _CORES.glob("cpu[0-9]*/cpu_capacity") if os.uname().machine == "aarch64" else ()
        rated = {}
        with suppress(OSError):  # a sandbox may hide them, and then all cores count as big
            rated = {int(file.parent.name[3:]): int(file.read_text()) for file in files}
        return frozenset(core for core, own in rated.items() if 3 * own < 2 * max(rated.values()))

    def step_aside(taken: Collection[int]) -> int:
        """Moves this thread off those cores, to a big one if it can. Returns its core.

        The thread is not pinned there.
        """
        core: int = _current_core()
        if core not in taken and core not in _little_cores():
            return core
        allowed = os.sched_getaffinity(0)
        free = allowed.difference(taken, _little_cores()) or allowed.difference(taken)
        if free and core not in free:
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
