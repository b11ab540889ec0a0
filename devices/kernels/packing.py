"""Packs B, the right operand of a matrix product, into panels as wide as a tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.indexing import Grid, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.types import Array

_STRIP_VECTORS = 4  # on a CPU, an item packs this many rows for each lane of a vector


def packed_shape(shape: Sequence[int], width: int) -> tuple[int, ...]:
    """From (..., depth, columns) to (..., panels, depth, width)."""
    *batch, depth, columns = shape
    return *batch, math.ceil(columns / width), depth, width


def pack(matrices: Array, packed: Array) -> None:
    """Fills an array of `packed_shape`, whose last panel is padded with zeros."""
    width = packed.shape[-1]
    for panel, start in enumerate(range(0, matrices.shape[-1], width)):
        part = matrices[..., start : start + width]
        packed[..., panel, :, : part.shape[-1]] = part
        packed[..., panel, :, part.shape[-1] :] = 0


@dataclass(frozen=True)
class Pack(Kernel):
    """The kernel form of `pack`, for a B that is not constant.

    Each item copies a strip of a panel, one vector wide.
    """

    matrices: Grid  # where each starts
    depth: Dim
    columns: Dim
    pitch: Dim  # from one row of B to the next, or if it is transposed from one column to the next
    is_transposed: bool
    width: int
    vector: int  # lanes

    has_bounded_indices = True

    def lanes(self, target: Target) -> int:
        return min(self.vector, target.lanes)

    def _rows(self, target: Target) -> int:
        """The rows in an item's strip: few on a GPU, where its neighbours take the next vectors."""
        return self.lanes(target) * (1 if target.is_gpu else _STRIP_VECTORS)

    def items(self, target: Target) -> Dim:
        vectors = ceil_div(self.columns, self.width) * (self.width // self.lanes(target))
        return self.matrices.size * ceil_div(self.depth, self._rows(target)) * vectors

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        packed, b = pointers
        depth, columns, pitch = map(k.size, (self.depth, self.columns, self.pitch))
        padded, rows = (columns + (self.width - 1)) // self.width * self.width, self._rows(k.target)
        matrix, strip, vector = unravel(item, [(depth + (rows - 1)) // rows, padded // k.lanes])
        column, first, end = vector * k.lanes, strip * rows, k.minimum((strip + 1) * rows, depth)
        b += self.matrices.offsets(k, matrix)[0]
        packed += (
            matrix * padded + column // self.width * self.width
        ) * depth + column % self.width

        if not self.is_transposed:
            for row in k.range(first, end):
                cells = k.cell(0, b.dtype, k.lanes)
                for count in k.vector_at(column, columns):
                    cells.set(b.load(row * pitch + column, k.lanes, count))
                packed.store(row * self.width, cells.get())
            return
        # Columns past the end repeat the last, and their results are not stored.
        sources = [b + k.minimum(column + n, columns - 1) * pitch for n in range(k.lanes)]
        for row in k.range(first, end, k.lanes):
            for count in k.vector_at(row, depth):
                square = k.transposed([source.load(row, k.lanes, count) for source in sources])
                for n, line in enumerate(square):
                    with k.when(k.var(n) < (k.lanes if count is None else count)):
                        packed.store((row + n) * self.width, line)
