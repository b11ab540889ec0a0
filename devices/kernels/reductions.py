"""Kernels that combine many elements: reductions, Softmax and LayerNorm."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.indexing import Grid, dot, split_spans
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Target, Var
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.reductions import Reduction, identity_of
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.types import FLOAT32, DType

_COMBINE: dict[Reduction, Callable[[Var, Var], Var]] = {
    "sum": operator.add,
    "mean": operator.add,
    "product": operator.mul,
    "max": functions.maximum,
    "min": functions.minimum,
}
_BLOCK = 512


class _Accumulator:
    """Combines vectors in blocks, so that a long sum does not lose its late terms to rounding."""

    def __init__(self, k: Builder, kind: Reduction, dtype: DType) -> None:
        self.identity = identity_of(kind, dtype)
        self._k, self._combine = k, _COMBINE[kind]
        self._total, self._block = (k.cell(self.identity, dtype, k.lanes) for _ in range(2))
        self._terms = k.cell(0)

    def add(self, vector: Var) -> None:
        self._block.set(self._combine(self._block.get(), vector))
        self._terms.set(self._terms.get() + 1)
        with self._k.when((self._terms.get() % _BLOCK).equals(0)):
            self._total.set(self.vector())
            self._block.set(self.identity)

    def vector(self) -> Var:
        return self._combine(self._total.get(), self._block.get())

    def scalar(self) -> Var:
        return self._k.fold(self.vector(), self._combine)


@dataclass(frozen=True)
class Reducing(Kernel):
    """Reduces over the `reduced` axes, at each place of the `kept` ones.

    Vectors run along the input's last `width` elements, which are kept or else reduced too.
    """

    kind: Reduction
    kept: Grid
    reduced: Grid
    width: Dim
    keeps_width: bool

    def items(self, target: Target) -> Dim:
        return self.kept.size * (ceil_div(self.width, target.span) if self.keeps_width else 1)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x = pointers
        width = k.size(self.width)
        bounds = [(0, k.size(extent)) for extent in self.reduced.extents]
        terms = k.var(math.prod(extent for _, extent in bounds))
        if self.keeps_width:
            row, span = split_spans(item, width)
            x += self.kept.offsets(k, row)[0]
            for column, count in k.vectors(width, span):
                total = _Accumulator(k, self.kind, x.dtype)
                for place in k.nested(bounds):
                    total.add(x.load(dot(k, place, *self.reduced.strides) + column, k.lanes, count))
                output.store(row * width + column, self._finish(total.vector(), terms), count)
        else:
            x += self.kept.offsets(k, item)[0]
            total = _Accumulator(k, self.kind, x.dtype)
            for place in k.nested(bounds):
                start = dot(k, place, *self.reduced.strides)
                for column, count in k.vectors(width):
                    total.add(x.load(start + column, k.lanes, count, total.identity))
            output.store(item, self._finish(total.scalar(), terms * width))

    def _finish(self, total: Var, terms: Var) -> Var:
        return total / total.k.convert(terms, FLOAT32) if self.kind == "mean" else total


@dataclass(frozen=True)
class RowSoftmax(Kernel):
    """An item is a row."""

    rows: Dim
    width: Dim

    def items(self, target: Target) -> Dim:
        return self.rows

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        width = k.size(self.width)
        output, x = (pointer + item * width for pointer in pointers)

        peaks = k.cell(-math.inf, FLOAT32, k.lanes)
        for column, count in k.vectors(width):
            peaks.set(k.maximum(peaks.get(), x.load(column, k.lanes, count, -math.inf)))
        peak = k.fold(peaks.get(), k.maximum)

        total = _Accumulator(k, "sum", FLOAT32)
        for column, count in k.vectors(width):
            power = functions.exp(x.load(column, k.lanes, count, -math.inf) - peak)
            output.store(column, power, count)
            total.add(power)

        scale = 1 / total.scalar()
        for column, count in k.vectors(width):
            output.store(column, output.load(column, k.lanes, count) * scale, count)


@dataclass(frozen=True)
class RowNorm(Kernel):
    """LayerNorm. An item is a row. The pointers are x, then the writer's."""

    epsilon: float
    writer: Writer

    def items(self, target: Target) -> Dim:
        return self.writer.rows.size

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        width = k.size(self.writer.width)
        x, terms = pointers[0] + item * width, k.convert(k.var(width), FLOAT32)

        total = _Accumulator(k, "sum", FLOAT32)
        for column, count in k.vectors(width):
            total.add(x.load(column, k.lanes, count))
        mean = total.scalar() / terms

        squares = _Accumulator(k, "sum", FLOAT32)
        for column, count in k.vectors(width):
            centred = x.load(column, k.lanes, count, mean) - mean
            squares.add(centred * centred)
        scale = 1 / k.apply("sqrt", squares.scalar() / terms + self.epsilon)

        row = self.writer.row(k, pointers[1:], item)
        for column, count in k.vectors(width):
            row.write(column, count, (x.load(column, k.lanes, count) - mean) * scale)
