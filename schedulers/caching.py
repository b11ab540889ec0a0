"""A bounded cache that threads share without a lock, so that reading it is one dict lookup."""

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(cache: dict[K, V], key: K, value: V, most: int) -> None:
    """Adds an entry, and drops the oldest ones if there are then more than `most`."""
    cache[key] = value
    with suppress(RuntimeError):  # another thread is changing it, and will do the same
        while len(cache) > most:
            cache.pop(next(iter(cache)), None)
