"""The kernel with which a loop reads its round's entry of a tensor, or writes it."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, ceil_div


@dataclass(frozen=True)
class RowKernel(Kernel):
    """Copies a row out of a matrix, or into it. The pointers are: row, matrix, the row's number."""

    rows: Dim
    width: Dim
    writes_matrix: bool

    def items(self, target: Target) -> Dim:
        return ceil_div(self.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        row, matrix, number = pointers[0], pointers[1], pointers[2].load()
        width = k.size(self.width)
        place = matrix + number * width
        source, target = (row, place) if self.writes_matrix else (place, row)
        with k.when(number < k.size(self.rows)):
            for column, count in k.vectors(width, item):
                target.store(column, source.load(column, k.lanes, count), count)
