"""Layers that change how numbers are stored."""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from flowengine.layers import numbers
from flowengine.layers.graph import Value, layer
from flowengine.layers.host import on_host
from flowengine.layers.movement import view
from flowengine.layers.terms import trace, trace_later
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import product
from flowengine.ops.types import (
    FLOAT32,
    Array,
    DType,
    TensorType,
    arithmetic_dtype,
    is_small_type,
    require,
)


@layer
def cast(x: Value, dtype: DTypeLike, *, name: str | None = None) -> Value:
    """Converts what is stored, such as float16 to float32. Floats round towards zero."""
    require(x.quant is None, "the tensor is quantized: use layers.dequantize")
    wanted = TensorType.of((), dtype).dtype
    if wanted == x.dtype:
        return x
    if is_small_type(wanted) and is_small_type(x.dtype):  # NumPy has no direct way
        x = wide(x)
    return _converted(x, wanted)


def is_half_matrix(x: Value) -> bool:
    """Whether it is a constant matrix of 16-bit floats, which a product can read as it is."""
    is_matrix = x.data is not None and x.rank == 2 and min(x.data.shape) > 1
    return is_matrix and x.dtype.name in ("float16", "bfloat16")


def _converted(x: Value, dtype: DType) -> Value:
    """A constant is converted at once, unless a product may go on to read it as it is."""
    is_deferred = dtype == FLOAT32 and is_half_matrix(x)
    return (trace_later if is_deferred else trace)(lambda term: term.cast(dtype), x)


def bit_cast(x: Value, dtype: DType) -> Value:
    """The same bytes as another dtype. A narrower one adds a last axis, a wider one drops it."""
    dims = x.dims
    if dtype.itemsize < x.dtype.itemsize:
        dims = (*dims, x.dtype.itemsize // dtype.itemsize)
    elif dtype.itemsize > x.dtype.itemsize:
        parts = dtype.itemsize // x.dtype.itemsize
        require(dims[-1:] == (parts,), f"{dtype} needs a last axis of {parts}, got {x.type}")
        dims = dims[:-1]
    result = TensorType(dtype, (product(dims),))
    return view(on_host("bit_cast", partial(_reinterpret, dtype), [x], [result])[0], dims)


def _reinterpret(dtype: DType, x: Array) -> list[Array]:
    return [x.ravel().view(dtype)]


def round_to_power(x: Value, dtype: DType, saturates: bool, rounding: str) -> Value:
    """To the 8-bit float that is only an exponent. `rounding` is "up", "down" or "nearest".

    The sign is dropped. What is out of range gives the nearest end if it `saturates`, or else NaN.
    """
    function = partial(_round_to_power, dtype, saturates, rounding)
    return on_host("round_to_power", function, [x], [TensorType.of(x.dims, dtype)])[0]


def _round_to_power(dtype: DType, saturates: bool, rounding: str, x: Array) -> list[Array]:
    """The codes are the biased exponents, in which 255 is NaN."""
    fraction, exponent = np.frexp(np.abs(x))  # the fraction is from 0.5 up to 1
    goes_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[rounding]
    codes = np.select([x == 0, np.isinf(x)], [-1, 255], exponent + 126 + goes_up)
    fitted = np.clip(codes, 0, 254)
    is_nan = np.isnan(x) | ((codes != fitted) & (not saturates))
    return [np.where(is_nan, 255, fitted).astype(np.uint8).view(dtype)]


def wide(x: Value) -> Value:
    """What is stored, in a dtype that arithmetic is done in."""
    dtype = arithmetic_dtype(x.dtype)
    return x if dtype == x.dtype else _converted(x, dtype)


@layer
def quantize(
    x: Value, quant: Quant, dtype: DTypeLike = "int8", *, name: str | None = None
) -> Value:
    """From floats, or from other codes. Ties round away from zero."""
    require(x.dtype.kind == "f" or x.quant is not None, "only floats and codes can be quantized")
    result = TensorType.of(x.dims, dtype, quant)
    require(result.quant is not None, "quant must be a Quant")
    return numbers.quantized(numbers.real(x), result.dtype, quant)


@layer
def dequantize(x: Value, dtype: DTypeLike = "float32", *, name: str | None = None) -> Value:
    require(x.quant is not None or x.dtype == np.float16, "the tensor is not quantized")
    return cast(numbers.real(x), dtype)


@layer
def fake_quantization(
    x: Value, minimum: float, maximum: float, *, name: str | None = None
) -> Value:
    """The uint8 code that `x` has in this range, as a float. It is not dequantized again."""
    require(minimum <= 0 <= maximum and minimum < maximum, "the range must hold 0 and more")
    require(x.dtype.kind == "f", "only floats can be quantized")
    quant = Quant((maximum - minimum) / 255, int(-minimum * 255 / (maximum - minimum)))
    byte = np.dtype("uint8")
    return trace(
        lambda t: numbers.encoded(t.cast(FLOAT32) / numbers.scale_of(quant), byte, quant).cast(
            x.dtype
        ),
        x,
    )
