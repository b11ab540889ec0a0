"""Ops that move or select elements without changing them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from flowengine.ops.errors import InputError
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dims, evaluate, product
from flowengine.ops.types import (
    Array,
    TensorType,
    broadcast_dims,
    format_shape,
    may_equal,
    require,
)
from flowengine.ops.window import Padding, pad_array, require_padding

T = TypeVar("T")


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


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
    steps: tuple[int, ...]
    counts: Dims

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [inputs[0].with_dims(self.counts)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        for axis, (start, count) in enumerate(
            zip(_numbers(self.starts), _numbers(self.counts), strict=True)
        ):
            whole = (slice(None),) * axis
            x = x[(*whole, slice(start, None, self.steps[axis]))][(*whole, slice(count))]
        return [x]

    def permuted(self, order: Sequence[int]) -> Op:
        return Slice(
            _unpermute(self.starts, order),
            _unpermute(self.steps, order),
            _unpermute(self.counts, order),
        )


@dataclass(frozen=True)
class Concat(Op):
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


@dataclass(frozen=True)
class Gather(Op):
    """Picks slices along `axis`. Negative indices count from the end."""

    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, indices = inputs
        require(indices.dtype.kind == "i", f"indices must be signed integers, got {indices.dtype}")
        return [x.with_dims((*x.dims[: self.axis], *indices.dims, *x.dims[self.axis + 1 :]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, indices = inputs
        extent = x.shape[self.axis]
        bad = indices[(indices < -extent) | (indices >= extent)]
        if bad.size:
            raise InputError(index_problem(int(bad[0]), extent))
        return [np.asarray(np.take(x, indices, self.axis), x.dtype)]


def index_problem(index: int, extent: int) -> str:
    return f"index {index} is out of range for an axis of {extent} entries"
