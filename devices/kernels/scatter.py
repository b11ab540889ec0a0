"""Kernels that write one element more than once: Scatter and OverlapAdd."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.functions import cast
from flowengine.devices.kernels.indexing import ravel, split_spans
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.ordering import Combination
from flowengine.ops.overlap_add import OverlapAdd
from flowengine.ops.sizes import Dim, Dims, ceil_div, maximum, minimum
from flowengine.ops.types import BOOL, INT32, compute_dtype

# Every band reads all the row numbers, which is worth it only for so many columns of updates.
_COLUMNS_PER_BAND = 128
_MOST_BANDS = 8
_COMBINE: dict[Combination, Callable[[Var, Var], Var]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": lambda old, new: old.k.select(old > new, old, new),
    "min": lambda old, new: old.k.select(old < new, old, new),
}


def bands_for(width: Dim) -> Dim:
    return minimum(maximum(width // _COLUMNS_PER_BAND, 1), _MOST_BANDS)


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    """Updates rows of a matrix in place. The pointers are the matrix, the rows and the updates.

    An item owns one span of one band of the matrix's rows, and applies the updates that fall there
    in their order. So no two items write the same element, and every device gives the same sums.
    """

    kind: Combination
    rows: Dim
    width: Dim
    count: Dim
    bands: Dim

    def items(self, target: Target) -> Dim:
        return self.bands * ceil_div(self.width, target.span)

    def lanes(self, target: Target) -> int:
        return 1 if self.width == 1 else target.lanes

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        matrix, rows, updates = pointers
        width = k.size(self.width)
        band, span = split_spans(item, width)
        first, end = (n * k.size(self.rows) // k.size(self.bands) for n in (band, band + 1))
        for number in k.range(k.size(self.count)):
            row = k.as_index(rows.load(number))
            with k.when((row >= first) & (row < end)):
                source, target = updates + number * width, matrix + row * width
                for column, count in k.vectors(width, span):
                    value = source.load(column, k.lanes, count)
                    if self.kind != "none":
                        value = self._combined(target.load(column, k.lanes, count), value)
                    target.store(column, value, count)

    def _combined(self, old: Var, new: Var) -> Var:
        dtype = INT32 if old.dtype == BOOL else compute_dtype(old.dtype)
        return cast(_COMBINE[self.kind](cast(old, dtype), cast(new, dtype)), old.dtype)


@dataclass(frozen=True)
class OverlapAddKernel(Kernel):
    """The kernel for OverlapAdd. An item is a plane. It adds each cell of all blocks in turn."""

    op: OverlapAdd
    planes: Dim
    counts: Dims

    def items(self, target: Target) -> Dim:
        return self.planes

    def lanes(self, target: Target) -> int:
        return target.lanes if self.op.strides[-1] == 1 else 1

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        op, (output, x) = self.op, pointers
        image, block, counts = (
            list(map(k.size, dims)) for dims in (op.image, op.block, self.counts)
        )
        plane = output + item * math.prod(image)
        for column, count in k.vectors(math.prod(image)):
            plane.store(column, k.var(0, plane.dtype, k.lanes), count)
        for cell in k.nested([(0, extent) for extent in block]):
            # Along each axis: the first block's pixel, and the blocks whose pixel is inside.
            starts, bounds = [], []
            for axis, stride in enumerate(op.strides):
                start = cell[axis] * op.dilations[axis] - k.size(op.padding[axis][0])
                first, end = (
                    (k.maximum(n - start, 0) + stride - 1) // stride for n in (0, image[axis])
                )
                starts.append(start)
                bounds.append((first, k.maximum(k.minimum(end, counts[axis]), first)))
            source, (first, end) = x + ravel([item, *cell], block) * math.prod(counts), bounds[-1]
            for outer in k.nested(bounds[:-1]):
                pixel = [
                    a + n * s for a, n, s in zip(starts, (*outer, first), op.strides, strict=True)
                ]
                row, terms = (
                    plane + ravel(pixel, image[1:]),
                    source + ravel([*outer, first], counts[1:]),
                )
                for column, count in k.vectors(end - first):
                    at = column * op.strides[-1]
                    row.store(
                        at, row.load(at, k.lanes, count) + terms.load(column, k.lanes, count), count
                    )
