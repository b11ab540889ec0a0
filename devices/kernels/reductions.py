"""Kernels that combine many elements: reductions, Softmax and LayerNorm.

On a GPU a team of items shares each long reduction (teams.py).
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.indexing import Grid, dot, unravel
from flowengine.devices.kernels.language import Builder, Count, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Member, TeamKernel
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.formula import Formula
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
_UNROLLED = 4  # vectors that a core reads in one step
_BLOCK = 512  # vectors that a float sum adds up before it adds them to its total


class _Accumulator:
    """A running reduction over vectors.

    Long float sums are taken in blocks, so that their late terms are not lost to rounding.
    """

    def __init__(self, k: Builder, kind: Reduction, dtype: DType, terms: Count = None) -> None:
        """`terms` is how many elements it will get, if that is known."""
        is_short = isinstance(terms, int) and terms <= _BLOCK
        self._has_blocks = dtype == FLOAT32 and kind in ("sum", "mean") and not is_short
        self.identity = identity_of(kind, dtype)
        self._k, self._combine = k, _COMBINE[kind]
        self._total, self._block = (k.cell(self.identity, dtype, k.lanes) for _ in range(2))
        self._terms = k.cell(0)

    def add(self, vector: Var) -> None:
        self._block.set(self._combine(self._block.get(), vector))
        if not self._has_blocks:
            return
        self._terms.set(self._terms.get() + 1)
        with self._k.when((self._terms.get() % _BLOCK).equals(0)):
            self._total.set(self.vector())
            self._block.set(self.identity)

    def vector(self) -> Var:
        return self._combine(self._total.get(), self._block.get())

    def lanewise(self, team: Member) -> Var:
        return team.combine(self.vector(), self._combine)

    def scalar(self, team: Member) -> Var:
        return team.fold(self.vector(), self._combine)


@dataclass(frozen=True)
class ReduceKernel(TeamKernel):
    """The kernel for Reduce: reduces over the `reduced` axes, at each position of the `kept` ones.

    Vectors run along the input's last `width` elements. `keeps_width` says whether those are kept,
    or reduced too. Each element passes through `formula` first.
    """

    kind: Reduction
    formula: Formula
    kept: Grid
    reduced: Grid
    width: Dim
    keeps_width: bool

    def items(self, target: Target) -> Dim:
        across = ceil_div(self.width, self._vectors(target) * target.lanes)
        return self.team.items(self.kept.size * (across if self.keeps_width else 1))

    def _vectors(self, target: Target) -> int:
        """How many kept vectors an item has. A core reads runs of a few cache lines faster."""
        fits = isinstance(self.width, int) and self.width % (_UNROLLED * target.lanes) == 0
        return _UNROLLED if target.unrolls and fits else 1

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x = pointers
        width = k.size(self.width)
        bounds = [(0, k.size(extent)) for extent in self.reduced.extents]
        terms = k.var(math.prod(extent for _, extent in bounds))
        if self.keeps_width:
            step = self._vectors(k.target) * k.lanes
            across = (width + (step - 1)) // step
            team = Member(item, self.team, math.prod(map(k.size, self.kept.extents)) * across)
            row, number = unravel(team.task, [across])
            x += self.kept.offsets(k, row)[0]
            columns = [number * step + lane for lane in range(0, step, k.lanes)]
            for count in team.vector_at(columns[0], width):
                totals = [_Accumulator(k, self.kind, self.formula.dtype) for _ in columns]
                for place in team.nested(bounds):
                    source = x + dot(k, place, *self.reduced.strides)
                    for column, total in zip(columns, totals, strict=True):
                        total.add(self._terms(source, column, count))
                for column, total in zip(columns, totals, strict=True):
                    result = self._finish(total.lanewise(team), terms)
                    with team.leading():
                        output.store(row * width + column, result, count)
        else:
            team = Member(item, self.team)
            x += self.kept.offsets(k, team.task)[0]
            total = _Accumulator(k, self.kind, self.formula.dtype)
            if self.team.size > 1 and self.reduced.size != 1:
                self._add_rows(total, team, x, bounds, width)
            else:
                for place in k.nested(bounds):
                    self._add_row(total, team, x + dot(k, place, *self.reduced.strides), width)
            result = self._finish(total.scalar(team), terms * width)
            with team.leading():
                output.store(team.task, result)

    def _add_rows(
        self,
        total: _Accumulator,
        team: Member,
        x: Pointer,
        bounds: Sequence[tuple[Index, Index]],
        width: Index,
    ) -> None:
        """A row may be too short for the whole team, which shares the vectors of all of them."""
        k = x.k
        for *place, number in team.nested([*bounds, (0, (width + (k.lanes - 1)) // k.lanes)]):
            row, column = x + dot(k, place, *self.reduced.strides), number * k.lanes
            for count in k.vector_at(column, width):
                total.add(self._terms(row, column, count))

    def _add_row(self, total: _Accumulator, team: Member, row: Pointer, width: Index) -> None:
        """A core combines a few vectors first, so that it need not wait for the total each time."""
        k, combine, step = row.k, _COMBINE[self.kind], _UNROLLED * row.k.lanes
        unrolled = width // step * step if k.target.unrolls else 0
        if unrolled != 0:
            for start in k.range(0, unrolled, step):
                a, b, c, d = (self._terms(row, start + n, None) for n in range(0, step, k.lanes))
                total.add(combine(combine(a, b), combine(c, d)))
        for column, count in team.vectors(width - unrolled):
            total.add(self._terms(row + unrolled, column, count))

    def _terms(self, row: Pointer, column: Var, count: Count) -> Var:
        """The lanes past `count` leave the result as it is."""
        k, loaded = row.k, row.load(column, row.k.lanes, count)
        terms = k.var(self.formula.run(functions.FormulaEmitter(k), [loaded]), lanes=k.lanes)
        if count is None:
            return terms
        return k.select(k.first_lanes(count), terms, identity_of(self.kind, terms.dtype))

    def _finish(self, total: Var, terms: Var) -> Var:
        k = total.k
        return total / k.convert(k.maximum(terms, 1), FLOAT32) if self.kind == "mean" else total


@dataclass(frozen=True)
class CumulativeKernel(TeamKernel):
    """Running totals along the middle axis of (outer, extent, width).

    In a team, each member has a chunk of that axis, and starts from the earlier chunks' total.
    """

    function: str
    outer: Dim
    extent: Dim
    width: Dim

    def items(self, target: Target) -> Dim:
        return self.team.items(self.outer * ceil_div(self.width, target.span))

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        extent, width = k.size(self.extent), k.size(self.width)
        spans = (width + (k.target.span - 1)) // k.target.span
        team = Member(item, self.team, k.size(self.outer) * spans)
        outer, span = unravel(team.task, [spans])
        output, x = (pointer + outer * extent * width for pointer in pointers)
        combine, identity = partial(k.apply, self.function), int(self.function == "mul")
        for column, count in team.span(width, span):
            total = k.cell(identity, x.dtype, k.lanes)
            if self.team.size > 1:
                for step in team.chunk(extent):
                    total.set(combine(total.get(), x.load(step * width + column, k.lanes, count)))
                total.set(team.scan(total.get(), combine, identity))
            for step in team.chunk(extent):
                at = step * width + column
                total.set(combine(total.get(), x.load(at, k.lanes, count)))
                output.store(at, total.get(), count)


@dataclass(frozen=True)
class RowSoftmax(TeamKernel):
    """Softmax along the last axis, with one team for each row."""

    rows: Dim
    width: Dim

    def items(self, target: Target) -> Dim:
        return self.team.items(self.rows)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        width, team = k.size(self.width), Member(item, self.team)
        output, x = (pointer + team.task * width for pointer in pointers)
        peak = _peak(team, x, width)

        total = _Accumulator(k, "sum", FLOAT32, width)
        for column, count in team.vectors(width):
            power = functions.exp_of_negative(x.load(column, k.lanes, count, -math.inf) - peak)
            output.store(column, power, count)
            total.add(power)

        scale = 1 / total.scalar(team)
        for column, count in team.vectors(width):
            output.store(column, output.load(column, k.lanes, count) * scale, count)


@dataclass(frozen=True)
class RowLogSoftmax(RowSoftmax):
    """The kernel for LogSoftmax."""

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        width, team = k.size(self.width), Member(item, self.team)
        output, x = (pointer + team.task * width for pointer in pointers)
        peak = _peak(team, x, width)

        others, peaks = (_Accumulator(k, "sum", FLOAT32, width) for _ in range(2))
        for column, count in team.vectors(width):
            shifted = x.load(column, k.lanes, count, -math.inf) - peak
            others.add(k.select(shifted.equals(0), 0, functions.exp(shifted)))
            peaks.add(functions.cast(shifted.equals(0), FLOAT32))

        logarithm = functions.log1p(others.scalar(team) + (peaks.scalar(team) - 1))
        for column, count in team.vectors(width):
            output.store(column, x.load(column, k.lanes, count) - peak - logarithm, count)


def _peak(team: Member, row: Pointer, width: Index) -> Var:
    k = row.k
    peaks = k.cell(-math.inf, FLOAT32, k.lanes)
    for column, count in team.vectors(width):
        peaks.set(k.maximum(peaks.get(), row.load(column, k.lanes, count, -math.inf)))
    return team.fold(peaks.get(), k.maximum)


@dataclass(frozen=True)
class RowNorm(TeamKernel):
    """LayerNorm along the last axis, with one team for each row.

    The pointers are x, then the writer's.
    """

    epsilon: float
    centres: bool
    writer: Writer

    def items(self, target: Target) -> Dim:
        return self.team.items(self.writer.rows.size)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        width, team = k.size(self.writer.width), Member(item, self.team)
        x, terms = pointers[0] + team.task * width, k.convert(k.var(width), FLOAT32)

        mean = k.var(0, FLOAT32)
        if self.centres:
            total = _Accumulator(k, "sum", FLOAT32, width)
            for column, count in team.vectors(width):
                total.add(x.load(column, k.lanes, count))
            mean = total.scalar(team) / terms

        squares = _Accumulator(k, "sum", FLOAT32, width)
        for column, count in team.vectors(width):
            centred = x.load(column, k.lanes, count, mean) - mean
            squares.add(centred * centred)
        scale = 1 / k.apply("sqrt", squares.scalar(team) / terms + self.epsilon)

        row = self.writer.row(k, pointers[1:], team.task)
        for column, count in team.vectors(width):
            row.write(column, count, (x.load(column, k.lanes, count) - mean) * scale)
