"""The kernel for SquaredDistances."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.indexing import split_spans
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.types import FLOAT32

# The rows that share each load of the columns. Their sums are independent, and so overlap.
_ROWS = 4


@dataclass(frozen=True)
class DistanceKernel(Kernel):
    """From (rows, depth) and (depth, columns). An item is a span of a few rows of the result."""

    rows: Dim
    depth: Dim
    columns: Dim

    def items(self, target: Target) -> Dim:
        return ceil_div(self.rows, _ROWS) * ceil_div(self.columns, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        y, a, b = pointers
        depth, columns = k.size(self.depth), k.size(self.columns)
        block, span = split_spans(item, columns)
        # The last block repeats the last row.
        rows = [k.minimum(block * _ROWS + n, k.size(self.rows) - 1) for n in range(_ROWS)]
        for column, count in k.vectors(columns, span):
            sums = [k.cell(0, FLOAT32, k.lanes) for _ in rows]
            for feature in k.range(depth):
                others = b.load(feature * columns + column, k.lanes, count)
                for row, total in zip(rows, sums, strict=True):
                    difference = others - a.load(row * depth + feature)
                    total.set(k.fma(difference, difference, total.get()))
            for row, total in zip(rows, sums, strict=True):
                y.store(row * columns + column, total.get(), count)
