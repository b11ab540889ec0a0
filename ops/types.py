"""Tensor types, and the shape rules that several ops share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from flowengine.ops import sizes
from flowengine.ops.errors import ModelError
from flowengine.ops.sizes import Dim, Dims, Size, Sizes

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")


@dataclass(frozen=True)
class TensorType:
    """The element type and shape of a tensor."""

    dtype: DType
    dims: Dims

    @cached_property
    def shape(self) -> tuple[int | str, ...]:
        """An integer for each fixed axis, and a name or expression for each that varies."""
        return tuple(dim if isinstance(dim, int) else str(dim) for dim in self.dims)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @cached_property
    def size(self) -> Dim:
        return sizes.product(self.dims)

    @cached_property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @cached_property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.dims)

    def shape_at(self, known: Sizes) -> tuple[int, ...]:
        return tuple(sizes.evaluate(dim, known) for dim in self.dims)

    def with_dims(self, dims: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(dims))

    def __repr__(self) -> str:
        return f"{self.dtype}{format_shape(self.dims)}"


def format_shape(dims: Iterable[Dim | str]) -> str:
    return f"({', '.join(map(str, dims))})"


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def may_equal(a: Dim, b: Dim) -> bool:
    """False only if the two surely differ. Doubtful cases are checked again for each shape."""
    difference = a - b
    return isinstance(difference, Size) or difference == 0


def broadcast_dims(shapes: Sequence[Dims]) -> Dims:
    """NumPy's broadcasting rule."""
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            current = result[axis]
            if dim in (1, current):
                continue
            if isinstance(current, Size):
                result[axis] = sizes.broadcast(current, dim) if isinstance(dim, Size) else dim
            elif current == 1:
                result[axis] = dim
            elif isinstance(dim, int):
                listed = " and ".join(map(format_shape, shapes))
                raise ModelError(f"shapes {listed} do not broadcast")
    return tuple(result)
