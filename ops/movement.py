"""Ops that move or select elements without changing them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import numpy as np

from flowengine.ops.errors import InputError
from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate, maximum, minimum, product
from flowengine.ops.types import (
    INT64,
    Array,
    TensorType,
    broadcast_dims,
    format_shape,
    may_equal,
    require,
)
from flowengine.ops.window import Padding, pad_array, require_padding

T = TypeVar("T")
Cut: TypeAlias = tuple[Dim, Dim, Dim]  # start, step and count

FAR = 2**31 - 1  # as a slice's bound, this or more means "to the end", as exporters write it


def cut_of(
    extent: Dim, first: Dim, last: Dim, step: int, lowest_start: int = 0
) -> tuple[Dim, int, Dim]:
    """What `first:last:step` selects. Backwards, a start is clamped to `lowest_start`."""
    require(step != 0, "a step must not be 0")
    if step > 0:
        start = _position(first, extent, 0, extent)
        distance = _position(last, extent, 0, extent) - start
    else:
        start = _position(first, extent, lowest_start, extent - 1)
        distance = start - _position(last, extent, -1, extent - 1)
    step = max(-FAR, min(step, FAR))
    return start, step, ceil_div(maximum(distance, 0), abs(step))


def _position(index: Dim, extent: Dim, low: int, high: Dim) -> Dim:
    """A slice bound, counted from the end if negative, and clamped."""
    if isinstance(index, int) and abs(index) >= FAR:
        return high if index > 0 else minimum(low, high)
    is_negative = minimum(maximum(-index, 0), 1)
    return minimum(maximum(index + extent * is_negative, low), high)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def to_front(axis: int, rank: int) -> tuple[int, ...]:
    """The order that moves one axis to the start."""
    return tuple(sorted(range(rank), key=lambda each: each != axis))


def axis_last(rank: int, axis: int) -> tuple[int, ...]:
    """The order that moves one axis to the end."""
    return (*range(axis), *range(axis + 1, rank), axis)


def around(dims: Dims, axis: int) -> tuple[Dim, Dim, Dim]:
    """The shape as three axes: those before `axis`, itself, and those after it."""
    return product(dims[:axis]), dims[axis], product(dims[axis + 1 :])


def _unpermute(entries: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(entries[axis] for axis in inverse(order))


def _numbers(dims: Dims) -> list[int]:
    return [evaluate(dim, {}) for dim in dims]


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements under another shape. It is a view: no device moves any data for it."""

    dims: Dims

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        fits = may_equal(x.size, product(self.dims))
        require(fits, f"cannot reshape {format_shape(x.dims)} to {format_shape(self.dims)}")
        return [x.with_dims(self.dims)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [inputs[0].reshape(_numbers(self.dims))]


@dataclass(frozen=True)
class Transpose(Op):
    """Output axis `i` is input axis `order[i]`."""

    order: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        require(sorted(self.order) == list(range(x.rank)), f"{self.order} does not permute {x}")
        return [x.with_dims(x.dims[axis] for axis in self.order)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [inputs[0].transpose(self.order)]


@dataclass(frozen=True)
class Broadcast(Op):
    """Broadcasts the input against `dims`."""

    dims: Dims

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [inputs[0].with_dims(broadcast_dims([inputs[0].dims, self.dims]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        return [np.broadcast_to(x, np.broadcast_shapes(x.shape, _numbers(self.dims)))]


@dataclass(frozen=True)
class Slice(Op):
    """Along each axis, `counts` elements from `starts`, `steps` apart. All must be in range."""

    starts: Dims
    steps: Dims
    counts: Dims

    @staticmethod
    def of(dims: Dims, cuts: Mapping[int, Cut]) -> "Slice":
        """Cuts some axes, and keeps the others whole."""
        every = [cuts.get(axis, (0, 1, dim)) for axis, dim in enumerate(dims)]
        return Slice(*zip(*every, strict=True)) if every else Slice((), (), ())

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        for dim, start, step, count in zip(
            x.dims, self.starts, self.steps, self.counts, strict=True
        ):
            if (start, step, count) == (0, 1, dim):
                continue
            is_empty = at_least(0, count)
            fits = all(
                may_hold(is_empty, at_least(end, 0)) and may_hold(is_empty, at_least(dim - 1, end))
                for end in (start, start + (count - 1) * step)
            )
            require(fits, f"{count} elements from position {start} do not fit an axis of {dim}")
        return [x.with_dims(self.counts)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        for axis, (start, count) in enumerate(
            zip(_numbers(self.starts), _numbers(self.counts), strict=True)
        ):
            whole = (slice(None),) * axis
            x = x[(*whole, slice(start, None, evaluate(self.steps[axis], {})))][
                (*whole, slice(count))
            ]
        return [x]

    def permuted(self, order: Sequence[int]) -> Op:
        return Slice(
            _unpermute(self.starts, order),
            _unpermute(self.steps, order),
            _unpermute(self.counts, order),
        )


@dataclass(frozen=True)
class Concat(Op):
    """Joins its inputs along one axis."""

    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        first = inputs[0]
        for x in inputs:
            fits = (x.dtype, x.rank) == (first.dtype, first.rank) and all(
                axis == self.axis or may_equal(dim, first.dims[axis])
                for axis, dim in enumerate(x.dims)
            )
            require(fits, f"cannot join {first} and {x} along axis {self.axis}")
        dims = list(first.dims)
        dims[self.axis] = sum(x.dims[self.axis] for x in inputs)
        return [first.with_dims(dims)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.concatenate(inputs, self.axis)]

    def permuted(self, order: Sequence[int]) -> Op:
        return Concat(order[self.axis])


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds the input with `fill`."""

    padding: Padding
    fill: float

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        require(len(self.padding) == x.rank, f"the padding does not cover the axes of {x}")
        require_padding(self.padding)
        return [x.with_dims(d + a + b for d, (a, b) in zip(x.dims, self.padding, strict=True))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [pad_array(inputs[0], self.padding, self.fill)]

    def permuted(self, order: Sequence[int]) -> Op:
        return replace(self, padding=_unpermute(self.padding, order))


class Lookup(Op):
    """An op whose last input holds indices into an axis. Negative ones count from the end.

    An index that is out of range fails the request.
    """

    @abstractmethod
    def extent(self, inputs: Sequence[TensorType]) -> Dim:
        """The extent of that axis."""

    def error(self, index: int, extent: int) -> InputError:
        return InputError(f"index {index} is out of range for an axis of {extent} entries")

    def _check_range(self, indices: Array, extent: int, wraps: bool = True) -> None:
        bad = indices[(indices < (-extent if wraps else 0)) | (indices >= extent)]
        if bad.size:
            raise self.error(int(bad[0]), extent)


@dataclass(frozen=True)
class Gather(Lookup):
    """Picks slices along `axis`."""

    axis: int

    def extent(self, inputs: Sequence[TensorType]) -> Dim:
        return inputs[0].dims[self.axis]

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, indices = inputs
        _require_indices(indices)
        return [x.with_dims((*x.dims[: self.axis], *indices.dims, *x.dims[self.axis + 1 :]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, indices = inputs
        self._check_range(indices, x.shape[self.axis])
        return [np.asarray(np.take(x, indices, self.axis), x.dtype)]


class GatherElements(Lookup):
    """NumPy's `take_along_axis`, along the middle one of three axes."""

    def extent(self, inputs: Sequence[TensorType]) -> Dim:
        return inputs[0].dims[1]

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, indices = inputs
        _require_indices(indices)
        fits = x.rank == indices.rank == 3 and all(map(may_equal, x.dims[::2], indices.dims[::2]))
        require(fits, f"indices {indices} do not fit {x}")
        return [x.with_dims(indices.dims)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, indices = inputs
        self._check_range(indices, x.shape[1])
        return [np.take_along_axis(x, indices, 1)]


@dataclass(frozen=True)
class CheckIndices(Lookup):
    """Gives indices into an axis of `count` entries as int64, counted from the front.

    Unless it `wraps`, a negative index is out of range too.
    """

    count: Dim
    wraps: bool = True

    def extent(self, inputs: Sequence[TensorType]) -> Dim:
        return self.count

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        _require_indices(inputs[0])
        return [TensorType(INT64, inputs[0].dims)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        indices, extent = inputs[0].astype(INT64), evaluate(self.count, {})
        self._check_range(indices, extent, self.wraps)
        return [np.where(indices < 0, indices + extent, indices)]

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        return (0,)


def _require_indices(indices: TensorType) -> None:
    require(indices.dtype.kind == "i", f"indices must be signed integers, got {indices.dtype}")
