"""The cores and memory that this process may use, within any container's cgroup limits."""

import ctypes
import functools
import gc
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_pauses: set[object] = set()  # of the collector


def cores() -> int:
    """The number of usable cores.

    A fractional CPU quota is rounded down, since threads beyond it would stall all the others.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    quotas = *_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = [max(quota // period, 1) for quota, period in quotas]
    return min([len(allowed) or os.cpu_count() or 1, *shares])


def memory() -> int:
    """The bytes of memory that are installed, or that a cgroup allows if that is less."""
    limits = *_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")
    return min([_installed_memory(), *(limit for [limit] in limits)])


def _installed_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, then the total
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[1])
    return math.prod(map(os.sysconf, ("SC_PAGE_SIZE", "SC_PHYS_PAGES")))


def return_free_memory() -> None:
    """glibc keeps what loading has freed, several times the model's size, unless it is asked."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports and loads make many lasting objects, which the collector would walk many times."""
    pause = object()
    try:
        if gc.isenabled():
            _pauses.add(pause)
            gc.disable()
        yield
    finally:
        if pause in _pauses:
            gc.enable()
            _pauses.discard(pause)


def _resume_collector() -> None:
    """In the child of a fork, which lacks the thread that would have done so."""
    if _pauses:
        gc.enable()
        _pauses.clear()


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, from each of the process's cgroups that sets the limit.

    Version 1 of control groups has a tree for each controller. Version 2 has one, with no name.
    """
    for folder in _groups(controller):
        with suppress(OSError):
            words = [word for name in names for word in (folder / name).read_text().split()]
            if all(word.isdecimal() for word in words):  # "max" and -1 mean that there is none
                yield list(map(int, words))


def _groups(controller: str) -> Iterator[Path]:
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (_GROUPS / controller / each for each in (group, *group.parents))


# Asking the system each time would add a twentieth to the shortest run.
process_id = functools.cache(os.getpid)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process_id.cache_clear)
    os.register_at_fork(after_in_child=_resume_collector)
