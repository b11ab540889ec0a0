"""TFLite's sparse tensors, and how to make them dense.

The stored elements are the leaves of a tree with one level for each axis, in any order. An axis
may be cut into blocks, and then has a second level for the position within a block.
"""

import math
from dataclasses import dataclass

import numpy as np

from flowengine.ops.types import INT64, Array, require


@dataclass(frozen=True)
class Level:
    """One level of the tree. A dense one gives each parent `size` children.

    A compressed one gives parent `n` those at `indices[segments[n] : segments[n + 1]]`.
    """

    size: int
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True)
class Sparsity:
    """Where a sparse tensor's stored elements belong."""

    order: list[int]  # each level's axis. Past the tensor's rank, it is an entry of `blocked`
    blocked: list[int]  # the axes that are cut into blocks
    levels: list[Level]

    def dense(self, stored: Array, shape: tuple[int, ...]) -> Array:
        """Elements that are not stored are 0."""
        places = np.zeros(1, INT64)  # in the flat result, of each node on the current level
        most = max([stored.size, *(len(x.segments) for x in self.levels if x.segments is not None)])
        for level, (extent, stride) in zip(self.levels, self._axes(shape), strict=True):
            segments, indices = level.segments, level.indices
            if segments is None or indices is None:
                require(level.size == extent, f"a level of {level.size} is for an axis of {extent}")
                require(places.size * extent <= most, "it has too few elements")
                places = (places[:, None] + np.arange(extent) * stride).ravel()
                continue
            fits = len(segments) == places.size + 1 and segments[0] == 0
            fits = fits and segments[-1] == len(indices) and (np.diff(segments) >= 0).all()
            require(bool(fits), "its segments do not divide its indices among its rows")
            inside = (indices >= 0) & (indices < extent)
            require(bool(inside.all()), f"an index is outside an axis of {extent}")
            places = places.repeat(np.diff(segments)) + indices * stride
        require(places.size == stored.size, f"it has {stored.size} elements, not {places.size}")
        result = np.zeros(math.prod(shape), stored.dtype)
        result[places] = stored
        return result.reshape(shape)

    def _axes(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Each level's extent, and its stride in the flat result."""
        count = len(shape) + len(self.blocked)
        fits = sorted(self.order) == list(range(count)) and len(self.levels) == count
        require(fits, f"its {len(self.levels)} levels do not take each of {count} axes once")
        axes = [(extent, math.prod(shape[axis + 1 :])) for axis, extent in enumerate(shape)]
        for axis in self.blocked:
            size = self.levels[self.order.index(len(axes))].size
            fits = 0 <= axis < len(shape) and size > 0 and axes[axis][0] % size == 0
            require(fits, f"blocks of {size} do not divide axis {axis} of {shape}")
            extent, stride = axes[axis]
            axes[axis] = extent // size, stride * size
            axes.append((size, stride))
        return [axes[axis] for axis in self.order]
