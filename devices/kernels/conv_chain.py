"""The kernel for ConvChain, which takes a picture through its convolutions a row at a time.

Each convolution but the last writes into a ring buffer in the thread's workspace, which has just as
many rows as the next one's window. A row is computed when the next convolution first needs it.
Pictures that are too wide for the workspace are cut into strips of columns.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.windows import Depthwise
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate
from flowengine.ops.window import Window

_OVERHANG = 8  # pixels past a strip's end that a kernel may compute, and then does not store


def ring_shapes(
    windows: Sequence[Window], channels: Sequence[int], strip: int
) -> list[tuple[int, int]]:
    """For strips of so many columns, each ring buffer's rows, and the floats in one of those.

    A ring has so many `channels`, and is read through one of the `windows`.
    """
    shapes = []
    for window, count in reversed(list(zip(windows, channels, strict=True))):
        strip = (strip - 1) * window.strides[1] + window.reach[1]
        shapes.append((window.reach[0], (strip + _OVERHANG * window.strides[1]) * count))
    return shapes[::-1]


@dataclass(frozen=True)
class Stage:
    """One of the convolutions."""

    kernel: Gemm | Depthwise
    window: Window
    source: Dims
    result: Dims
    pointer_count: int  # its weights, and the operands of its epilogue

    def needs(self, axis: int, first: Var, end: Var) -> tuple[Var, Var]:
        """The rows or columns of its input that those from `first` to `end` are computed from."""
        k, window = first.k, self.window
        stride, before = window.strides[axis], k.size(window.padding[axis][0])
        low, high = first * stride - before, (end - 1) * stride - before + window.reach[axis]
        return k.maximum(low, 0), k.minimum(high, k.size(self.source[1 + axis]))


@dataclass(frozen=True)
class ConvChainKernel(Kernel):
    """An item is one row of a strip of the result. The pointers are y, x, then each stage's."""

    stages: tuple[Stage, ...]
    strip: int  # columns of the result

    @property
    def rounds_to_int16(self) -> bool:
        return any(stage.kernel.rounds_to_int16 for stage in self.stages)

    @property
    def reuses_earlier_items(self) -> bool:
        return any(stage.window.reach[0] > 1 for stage in self.stages[1:])

    def lanes(self, target: Target) -> int:
        return max(stage.kernel.lanes(target) for stage in self.stages)

    def items(self, target: Target) -> Dim:
        batch, height, width, _ = self.stages[-1].result
        return batch * ceil_div(width, self.strip) * height

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        self.emit_items(k, [item], pointers)

    def emit_items(self, k: Builder, items: Iterable[Var], pointers: Sequence[Pointer]) -> None:
        rows = _Rows(k, self, pointers)
        _, height, width, _ = map(k.size, self.stages[-1].result)
        for item in items:
            image, strip, y = unravel(item, [(width + (self.strip - 1)) // self.strip, height])
            with k.when(y.equals(0)):
                rows.forget()
            left = strip * self.strip
            rows.compute(len(self.stages) - 1, image, y, left, k.minimum(left + self.strip, width))
        k.lanes = self.lanes(k.target)  # the printer takes the function's vector width from it


class _Ring(NamedTuple):
    """The last few rows of a strip of one stage's result."""

    start: Pointer
    rows: int
    pitch: int
    channels: int

    def row(self, left: Var, y: Var) -> Pointer:
        """Where the row would begin if it were whole. The strip begins at column `left`."""
        return self.start + (y % self.rows * self.pitch - left * self.channels)


class _Rows:
    """Emits the code for a row of each stage, and keeps count of the rows that the rings hold."""

    def __init__(self, k: Builder, chain: ConvChainKernel, pointers: Sequence[Pointer]) -> None:
        self._k, self._stages = k, chain.stages
        self._y, self._x, *others = pointers
        channels = [evaluate(stage.source[-1], {}) for stage in chain.stages[1:]]
        shapes = ring_shapes([stage.window for stage in chain.stages[1:]], channels, chain.strip)
        self._rings = [
            _Ring(k.workspace(rows * pitch), rows, pitch, count)
            for (rows, pitch), count in zip(shapes, channels, strict=True)
        ]
        self._next_rows = [k.cell(0) for _ in self._rings]
        self._pointers = []
        for stage in chain.stages:
            self._pointers.append(others[: stage.pointer_count])
            others = others[stage.pointer_count :]

    def forget(self) -> None:
        for cell in self._next_rows:
            cell.set(0)

    def compute(self, number: int, image: Var, y: Var, left: Var, right: Var) -> None:
        """Columns `left` to `right` of a stage's row, after the rows of the stage before it."""
        k, stage = self._k, self._stages[number]
        source = None
        if number:
            (top, bottom), columns = stage.needs(0, y, y + 1), stage.needs(1, left, right)
            next_row = self._next_rows[number - 1]
            with k.when(columns[0] < columns[1]):  # or else it reads only padding
                for row in k.range(k.maximum(top, next_row.get()), bottom):
                    self.compute(number - 1, image, row, *columns)
            next_row.set(bottom)
            source = partial(self._rings[number - 1].row, columns[0])

        _, height, width, channels = map(k.size, stage.result)
        pixel, result = (image * height + y) * width, self._y
        if number < len(self._rings):  # its writer will add the pixel's place in the whole picture
            result = self._rings[number].row(left, y) + -pixel * channels
        weights, *operands = self._pointers[number]
        kernel, outputs = stage.kernel, [result, *operands]
        k.lanes = kernel.lanes(k.target)
        if isinstance(kernel, Depthwise):
            source = source or partial(kernel.row_of, self._x, image)
            for start in k.range(left, right, kernel.strip):
                kernel.emit_strip(k, source, weights, outputs, (image, y, start), right)
            return

        step = k.size(kernel.rows.strides[0][-1])
        a = source(y) + left * step if source else self._x + kernel.rows.offsets(k, pixel + left)[0]

        def a_row(n: Index) -> Pointer:
            """A ring has room for the last tile's excess, and x may not."""
            return a + (n if source else k.minimum(n, right - left - 1)) * step

        kernel.emit_rows(k, a_row, weights, outputs, pixel + left, right - left)
