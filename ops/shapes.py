"""Ops that turn sizes into data, and the rule for a reshape's target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim, Dims, evaluate, product
from flowengine.ops.types import INT32, INT64, Array, TensorType, format_shape, may_equal, require


@dataclass(frozen=True)
class Shape(Op):
    """The numbers `dims` as an int64 vector. It has no inputs."""

    dims: Dims

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [TensorType(INT64, (len(self.dims),))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.array([evaluate(dim, {}) for dim in self.dims], INT64)]


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on, as an int32 vector. It has no inputs."""

    count: Dim

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [TensorType(INT32, (self.count,))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.arange(evaluate(self.count, {}), dtype=INT32)]


def resolve_shape(source: Dims, target: Sequence[Dim], zero_copies: bool) -> Dims:
    """Fills in a target's -1, and with `zero_copies` takes `source`'s extent for each 0."""
    problem = f"cannot reshape {format_shape(source)} to {format_shape(target)}"
    dims = list(target)
    for axis, dim in enumerate(target):
        require(not isinstance(dim, int) or dim >= -1, problem)
        if dim == 0 and zero_copies:
            require(axis < len(source), problem)
            dims[axis] = source[axis]
    if -1 in dims:
        require(dims.count(-1) == 1 and 0 not in dims, problem)
        dims[dims.index(-1)] = product(source) // product(dim for dim in dims if dim != -1)
    require(may_equal(product(source), product(dims)), problem)
    return tuple(dims)
