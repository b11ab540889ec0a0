"""The count of one device's bytes, its pool of idle buffers, and leases on lasting memory."""

from collections.abc import Callable
from dataclasses import dataclass

from flowengine.devices.memory.buffers import Buffer, Memory


@dataclass(frozen=True)
class MemoryUsage:
    """A device's memory at one moment, in bytes."""

    in_use: int  # in handles, weights and running requests
    pooled: int  # idle, and kept for later requests
    peak: int  # the most that has been in use
    limit: int | None  # on `in_use` and `pooled` together
    bytes_copied: int  # into, out of and within the device's memory, since the engine opened


class DevicePool:
    """One device's byte counts and idle buffers. The budget's lock guards it."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.lasting = 0  # in weights and handles
        self.running = 0  # in requests
        self.peak = 0
        self.idle: list[Buffer] = []

    @property
    def room(self) -> float:
        return self.limit - self.lasting - self.running

    @property
    def pooled(self) -> int:
        return sum(buffer.nbytes for buffer in self.idle)

    def charge(self, held: dict[Memory, int], memory: Memory, nbytes: int) -> None:
        """Counts the bytes here, and in a reservation's `held`."""
        held[memory] = held.get(memory, 0) + nbytes
        self.running += nbytes
        if self.lasting + self.running > self.peak:
            self.peak = self.lasting + self.running

    def reuse(self, nbytes: int, slack: float) -> Buffer | None:
        """The smallest idle buffer that is large enough, and at most `slack` bytes too large.

        If there is none the oldest is dropped, so the pool never holds more buffers than have been
        in use at one time.
        """
        # Of equal buffers the last one returned is the likeliest to be in the cache still.
        if self.idle and self.idle[-1].nbytes == nbytes:
            return self.idle.pop()
        fitting = [b for b in reversed(self.idle) if 0 <= b.nbytes - nbytes <= slack]
        if not fitting:
            del self.idle[:1]
            return None
        best = min(fitting, key=lambda buffer: buffer.nbytes)
        self.idle.remove(best)
        return best

    def trim(self, most: float) -> None:
        """Drops idle buffers until they take at most so many bytes."""
        while self.pooled > most:
            del self.idle[0]


class Lease:
    """Keeps some memory for its holders, and calls `end` when the last of them lets go.

    `end` must do no harm if it is repeated, since Ctrl-C may cut it short. The lease has no
    finalizer, in which Python would drop a Ctrl-C: its maker watches for it to be collected.
    """

    __slots__ = ("__weakref__", "_holders", "end")

    def __init__(self, end: Callable[[], object]) -> None:
        self.end = end
        self._holders: set[int] = set()

    def hold(self, holder: object) -> None:
        self._holders.add(id(holder))

    def let_go(self, holder: object) -> None:
        self._holders.discard(id(holder))
        if not self._holders:
            self.end()
