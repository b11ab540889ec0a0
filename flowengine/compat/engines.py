"""The engines that a process's sessions share, so that their threads do not outnumber the cores."""

import itertools
import os
import threading
import weakref
from collections.abc import Sequence

from flowengine.devices import host
from flowengine.engine import Engine

# By devices, threads and number. An engine closes when its last user has gone.
_engines = weakref.WeakValueDictionary[tuple[tuple[str, ...], int, int], Engine]()
_turns = itertools.count()
_lock = threading.Lock()


def shared_engine(devices: Sequence[str], threads: int | None = None) -> Engine:
    """An engine with these devices, and so many threads or else one for each core.

    Sessions that ask for a part of the cores are usually meant to run side by side. So they are
    spread over as many engines as the cores have room for. An engine of one thread has no workers
    to share, since its caller computes, so each such session gets its own.
    """
    cores = host.cores()
    threads = threads or cores
    if threads == 1 < cores:
        return Engine(devices, threads=1)
    keys = [(tuple(devices), threads, number) for number in range(max(cores // threads, 1))]
    with _lock:
        key = next((key for key in keys if key not in _engines), keys[next(_turns) % len(keys)])
        engine = _engines[key] = _engines.get(key) or Engine(devices, threads=threads)
        return engine


def _forget() -> None:
    """An engine's threads do not survive fork, and one of the parent's may have held the lock."""
    global _lock
    _lock = threading.Lock()
    _engines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
