"""Tensor types, and the shape rules that several ops share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from flowengine.ops import sizes
from flowengine.ops.errors import InputError, ModelError
from flowengine.ops.guards import equal, may_hold
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import Dim, Dims, Size, Sizes

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

# Kernels compute in the first group. The second they only load, store and convert.
COMPUTE_DTYPES = (FLOAT32, INT32, INT64, BOOL)
NARROW_DTYPES = tuple(map(np.dtype, ("float16", "int16", "int8", "uint8")))


def compute_dtype(dtype: DType) -> DType:
    """The dtype to which a narrow one is widened for arithmetic."""
    return dtype if dtype not in NARROW_DTYPES else FLOAT32 if dtype.kind == "f" else INT32


def is_small_type(dtype: DType) -> bool:
    """Whether it is bfloat16, or has 8 bits or fewer, and comes from ml_dtypes.

    Ops only move and convert those. NumPy's kind says nothing about them.
    """
    return dtype.type.__module__ == "ml_dtypes"


def arithmetic_dtype(dtype: DType) -> DType:
    """`compute_dtype`, for the small types too."""
    if is_small_type(dtype):
        return FLOAT32 if kind_of(dtype) == "f" else INT32
    return compute_dtype(dtype)


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the kind, as it would be for the small types too."""
    if not is_small_type(dtype):
        return dtype.kind
    return "f" if "float" in dtype.name else "u" if dtype.name.startswith("u") else "i"


def widened(array: Array) -> Array:
    """The same numbers, in a type of NumPy's own."""
    if not is_small_type(array.dtype):
        return array
    return array.astype(FLOAT32 if kind_of(array.dtype) == "f" else np.int8)


def is_byte(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 1


@dataclass(frozen=True)
class TensorType:
    """The element type, shape and quantization of a tensor.

    Ops see only codes. Layers read `quant`, put its numbers into the ops, and label the results.
    """

    dtype: DType
    dims: Dims
    quant: Quant | None = None
    is_halved: bool = False  # float32 that is stored as float16; only within a loaded model

    @staticmethod
    def of(
        shape: Iterable[Any], dtype: DTypeLike = "float32", quant: Quant | None = None
    ) -> TensorType:
        """Each axis is an integer, or the name of a size that varies."""
        try:
            element = _element_type(np.dtype(dtype))
        except TypeError:
            raise ModelError(f"{dtype!r} is not a dtype") from None
        tensor = TensorType(element, tuple(map(_dim, shape)))
        return tensor if quant is None else tensor.with_quant(quant)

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

    @property
    def stored(self) -> DType:
        return FLOAT16 if self.is_halved else self.dtype

    @cached_property
    def nbytes(self) -> Dim:
        return self.size * self.stored.itemsize

    @cached_property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.dims)

    def shape_at(self, known: Sizes) -> tuple[int, ...]:
        return tuple(sizes.evaluate(dim, known) for dim in self.dims)

    def with_dims(self, dims: Iterable[Dim]) -> TensorType:
        """The same dtype, without quantization."""
        return TensorType(self.dtype, tuple(dims))

    def with_quant(self, quant: Quant | None) -> TensorType:
        if not (quant is None or isinstance(quant, Quant)):
            raise ModelError(f"quant must be a Quant, got {quant!r}")
        return TensorType(self.dtype, self.dims, quant and quant.fitted(self.dtype, self.dims))

    def quantize(self, floats: ArrayLike) -> Array:
        """The nearest codes, with ties away from zero. What is out of range saturates."""
        quant, limits = self._quant(), np.iinfo(self.dtype)
        steps = np.asarray(np.asarray(floats, FLOAT32) / quant.scales(self.rank), np.float64)
        if np.isnan(steps).any():
            raise InputError("NaN has no quantized code")
        codes = np.trunc(steps + np.copysign(0.5, steps)) + quant.zero_point
        return np.asarray(np.clip(codes, limits.min, limits.max), self.dtype)

    def dequantize(self, codes: ArrayLike) -> Array:
        quant = self._quant()
        return np.asarray((np.asarray(codes, FLOAT32) - quant.zero_point) * quant.scales(self.rank))

    def _quant(self) -> Quant:
        if self.quant is None:
            raise InputError(f"{self} is not quantized")
        return self.quant

    def __repr__(self) -> str:
        quant = f" {self.quant}" if self.quant else ""
        return f"{dtype_name(self.dtype)}{format_shape(self.dims)}{quant}"


def _element_type(dtype: DType) -> DType:
    element = dtype if dtype.isnative else dtype.newbyteorder("=")
    if element.kind not in "biufc" and not is_small_type(element):
        raise ModelError(f"a tensor must hold numbers, got {element}")
    return element


def _dim(axis: object) -> Dim:
    if type(axis) is int and axis >= 0:
        return axis
    if isinstance(axis, str | Size):
        return Size.named(axis) if isinstance(axis, str) else axis
    if not isinstance(axis, int | np.integer) or axis < 0:
        raise ModelError(f"an axis must be a non-negative integer or a name, got {axis!r}")
    return int(axis)


@lru_cache(maxsize=64)  # NumPy is slow to spell a dtype
def dtype_name(dtype: DType) -> str:
    return "text" if dtype.hasobject else str(dtype)


def format_shape(dims: Iterable[Dim | str]) -> str:
    return f"({', '.join(map(str, dims))})"


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def axis_in(axis: int, rank: int) -> int:
    """The axis, counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def may_equal(a: Dim, b: Dim) -> bool:
    """False only if the two surely differ. In a type rule, a doubtful case becomes a guard."""
    return may_hold(equal(a, b))


def broadcast_dims(shapes: Sequence[Dims]) -> Dims:
    """NumPy's broadcasting rule."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            current = result[axis]
            if dim in (1, current):
                continue
            if current != 1 and not may_hold(equal(current, dim), equal(current, 1), equal(dim, 1)):
                listed = " and ".join(map(format_shape, shapes))
                raise ModelError(f"shapes {listed} do not broadcast")
            if isinstance(current, Size) and isinstance(dim, Size):
                result[axis] = sizes.broadcast(current, dim)
            elif isinstance(current, Size) or current == 1:
                result[axis] = dim
    return tuple(result)
