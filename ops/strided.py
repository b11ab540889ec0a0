"""Moves: the reshapes, transposes, slices and broadcasts that an op applies to an operand itself.

A kernel makes no copy for them. It reads the operand's source through the strides that they give.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import ClassVar, NamedTuple, TypeAlias

from flowengine.ops.composite import AddOp, Composite
from flowengine.ops.dense import Order, in_order
from flowengine.ops.graph import Value
from flowengine.ops.movement import Broadcast, Reshape, Slice, Transpose
from flowengine.ops.sizes import Dim, Dims, minimum, product
from flowengine.ops.types import TensorType

Move: TypeAlias = Broadcast | Reshape | Slice | Transpose
Moves: TypeAlias = tuple[Move, ...]


class _Run(NamedTuple):
    """Evenly spaced elements."""

    extent: Dim
    stride: Dim


# An axis is runs within each other, outermost first. One of extent 1 has none.
_Axis: TypeAlias = list[_Run]


@dataclass(frozen=True)
class Layout:
    """Where a moved tensor's elements lie in its source.

    Index `i` of an axis is at `i // repeats * stride`, so neighbours may share their elements.
    """

    offset: Dim
    strides: Dims
    repeats: tuple[int, ...]


@dataclass(frozen=True)
class StridedOp(Composite):
    """An op that makes `moves` on its first `arity` operands, and transposes its result.

    All of them keep their last axis contiguous.
    """

    arity: ClassVar[int]
    moves: tuple[Moves, ...]
    result_order: Order

    def can_read(self, layout: Layout) -> bool:
        """Whether its kernel can read an operand in this layout."""
        return layout.strides[-1] == 1 and set(layout.repeats) == {1}

    def moved_types(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [*map(_moved_type, inputs, self.moves), *inputs[self.arity :]]

    def layouts(self, inputs: Sequence[TensorType]) -> list[Layout]:
        layouts = [layout for layout in map(layout_of, inputs, self.moves) if layout]
        assert len(layouts) == self.arity, "an op takes only the moves that strides can express"
        return layouts

    def _moved(self, add: AddOp, inputs: Sequence[Value]) -> list[Value]:
        own = (
            reduce(lambda y, move: add(move, y), moves, x)
            for x, moves in zip(inputs, self.moves, strict=False)
        )
        return [*own, *inputs[self.arity :]]

    def _ordered(self, add: AddOp, y: Value) -> list[Value]:
        return [add(Transpose(self.result_order), y) if self.result_order else y]


class StridedCopy(StridedOp):
    """Several moves in one copy."""

    arity = 1

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = self.moved_types(inputs)
        return [x.with_dims(in_order(x.dims, self.result_order))]

    def expand(self, add: AddOp, inputs: Sequence[Value]) -> list[Value]:
        return self._ordered(add, *self._moved(add, inputs))


def _moved_type(x: TensorType, moves: Moves) -> TensorType:
    for move in moves:
        [x] = move.infer([x])
    return x


@lru_cache(maxsize=256)  # since layers repeat
def layout_of(x: TensorType, moves: Moves) -> Layout | None:
    """None if strides cannot express the moves."""
    axes = [_axis(dim, product(x.dims[n + 1 :])) for n, dim in enumerate(x.dims)]
    offset: Dim = 0
    for move in moves:
        before, [x] = x.dims, move.infer([x])
        changed: list[_Axis | None]
        if isinstance(move, Transpose):
            changed = [axes[axis] for axis in move.order]
        elif isinstance(move, Reshape):
            changed = _regrouped([run for axis in axes for run in axis], x.dims)
        elif isinstance(move, Broadcast):
            added = x.rank - len(before)
            changed = [*map(_stretched, [[]] * added + axes, x.dims)]
        else:
            offset += sum(n * a[0].stride for n, a in zip(move.starts, axes, strict=True) if a)
            changed = [*map(_cut, axes, move.starts, move.steps, move.counts)]
        if None in changed:
            return None
        axes = [axis or [] for axis in changed]
    return _layout(offset, axes)


def _layout(offset: Dim, axes: list[_Axis]) -> Layout | None:
    repeats = []
    for axis in axes:
        match axis:
            case [] | [_]:
                repeats.append(1)
            case [_, _Run(int(copies), 0)]:
                repeats.append(copies)
            case _:
                return None
    return Layout(offset, tuple(axis[0].stride if axis else 0 for axis in axes), tuple(repeats))


def _axis(extent: Dim, stride: Dim) -> _Axis:
    return [] if extent == 1 else [_Run(extent, stride)]


def _stretched(axis: _Axis, extent: Dim) -> _Axis | None:
    if product(run.extent for run in axis) == extent:
        return axis
    if len(axis) > 1:
        return None
    # An extent that is not known to be the target's may turn out to be 1.
    return _axis(extent, axis[0].stride * minimum(axis[0].extent - 1, 1) if axis else 0)


def _cut(axis: _Axis, start: Dim, step: Dim, count: Dim) -> _Axis | None:
    if (start, step, count) == (0, 1, product(run.extent for run in axis)):
        return axis
    return None if len(axis) > 1 else _axis(count, axis[0].stride * step if axis else 0)


def _regrouped(runs: list[_Run], dims: Dims) -> list[_Axis | None]:
    """Deals the runs to new axes, from the innermost. One may be split between two axes."""
    axes: list[_Axis | None] = []
    for dim in reversed(dims):
        axis: _Axis = []
        while dim != 1 and runs:
            run = runs.pop()
            if rest := _quotient(dim, run.extent):
                dim = rest
            elif rest := _quotient(run.extent, dim):
                runs.append(_Run(rest, run.stride * dim))
                run, dim = _Run(dim, run.stride), 1
            else:
                return [None]
            if axis and run.stride == axis[0].extent * axis[0].stride:
                axis[0] = _Run(run.extent * axis[0].extent, axis[0].stride)
            else:
                axis.insert(0, run)
        axes.insert(0, axis if dim == 1 else None)
    return [None] if runs else axes


def _quotient(a: Dim, b: Dim) -> Dim:
    """0 unless `b` is known to divide `a`."""
    if a == b:
        return 1
    return a // b if b != 0 and a // b * b == a else 0
