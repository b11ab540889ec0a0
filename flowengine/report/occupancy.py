"""Who was using a device, or any other resource, in any stretch of time."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from flowengine.ops.types import Array

K = TypeVar("K", bound=Hashable)


class Occupancy(Generic[K]):
    """A resource's use over time, by its users. Those that use it at once have equal shares."""

    def __init__(self, uses: Iterable[tuple[float, float, K]]) -> None:
        """Each use has a start, an end and a user."""
        listed = list(uses)
        times = np.array([use[:2] for use in listed], float).reshape(-1, 2)
        self._moments = np.unique(np.append(times, 0))
        self._edges = np.searchsorted(self._moments, times)
        self._rows: dict[K, list[int]] = {}
        for row, (_, _, user) in enumerate(listed):
            self._rows.setdefault(user, []).append(row)
        self._counts = self._active(self._edges)
        self._each = np.diff(self._moments) / np.maximum(self._counts, 1)

    def busy(self, starts: Any, ends: Any) -> Any:
        """The seconds in which it was in use. The bounds are numbers, or lists of them."""
        return self._sum(self._each * self._counts, starts, ends).tolist()

    def one_share(self, starts: Sequence[float], ends: Sequence[float]) -> list[float]:
        """For each stretch, the seconds that fell to one use which lasted throughout."""
        return list(self._sum(self._each, starts, ends).tolist())

    def shares(self, starts: Sequence[float], ends: Sequence[float]) -> list[dict[K, float]]:
        """For each stretch, the seconds that fell to each user."""
        found: list[dict[K, float]] = [{} for _ in starts]
        bounds = np.array(starts, float), np.array(ends, float)
        for user, rows in self._rows.items():
            seconds = self._sum(self._each * self._active(self._edges[rows]), *bounds)
            for number in np.flatnonzero(seconds > 1e-9).tolist():
                found[number][user] = float(seconds[number])
        return found

    def _active(self, edges: Array) -> Array:
        """How many of these uses are under way, between each moment and the next."""
        begun, ended = (np.bincount(each, minlength=len(self._moments)) for each in edges.T)
        return np.cumsum(begun - ended)[:-1]

    def _sum(self, amounts: Array, starts: Any, ends: Any) -> Array:
        before = np.concatenate([[0], np.cumsum(amounts)])
        first, last = (np.interp(each, self._moments, before) for each in (starts, ends))
        return np.asarray(last - first)
