"""Converters that quantize and dequantize. Ties round to even.

Scales and zero points are operands here, not parts of a type.
"""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from flowengine import layers
from flowengine.importers.onnx.casts import converted
from flowengine.importers.onnx.node import Codes, Node, converts, is_narrow_float
from flowengine.importers.onnx.protos import dtype_of
from flowengine.importers.onnx.weight_only import code_bits
from flowengine.layers.conversion import cast, wide
from flowengine.layers.gguf import dequantize_blocks
from flowengine.layers.graph import Value
from flowengine.layers.known import known_number
from flowengine.layers.movement import cut, view
from flowengine.layers.padding import padded
from flowengine.layers.terms import Term, apply, trace, trace_later
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import ceil_div
from flowengine.ops.types import (
    FLOAT32,
    INT32,
    DType,
    axis_in,
    format_shape,
    is_byte,
    may_equal,
    require,
)

_ROUNDER = 1.5 * 2**23  # a float32 this large has no bits for a fraction
_INT8, _UINT8 = np.dtype("int8"), np.dtype("uint8")
_REAL = ("float16", "bfloat16", "float32", "float64")


def along(numbers: Value, like: Value, axis: int) -> Value:
    """One number, or one for each slice of `like` along `axis`, shaped to broadcast."""
    if numbers.type.size == 1:
        return view(numbers, ())
    axis = axis_in(axis, like.rank)
    fits = numbers.rank == 1 and may_equal(numbers.dims[0], like.dims[axis])
    require(fits, f"{numbers.type} does not fit axis {axis} of {like.type}")
    return view(numbers, (*numbers.dims, *[1] * (like.rank - 1 - axis)))


def zero_of(node: Node, given: Value | None, dtype: DType) -> Value:
    require(given is None or given.dtype == dtype, f"the zero point must be {dtype}")
    return given or node.constant(0, dtype)


def encoded(steps: Value, zero_point: Value) -> Value:
    """The nearest codes. NaN gives the lowest."""
    dtype = zero_point.dtype
    require("int" in dtype.name and dtype.itemsize <= 2, f"{dtype} holds no codes")
    limits = ml_dtypes.iinfo(dtype)

    def nearest(t: Term, zero: Term) -> Term:
        low = float(limits.min) - zero
        return t.where(t > low, low).min(float(limits.max) - zero) + _ROUNDER - _ROUNDER + zero

    codes = trace(nearest, steps, cast(wide(zero_point), FLOAT32))
    return converted(codes, dtype, saturate=0)


def scaled(
    function: Callable[[Value, Value, Value], Value],
    operands: Sequence[Value],
    axis: int,
    block: int,
) -> Value:
    """Calls `function` on the tensor, its scale and its zero point, shaped to broadcast."""
    x, *numbers = operands
    if not block:
        return function(x, *(along(each, x, axis) for each in numbers))
    axis = axis_in(axis, x.rank)
    before, extent, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    blocks = ceil_div(extent, block)
    wanted = (*before, blocks, *after)
    for n in numbers:
        fits = not n.rank or (n.rank == x.rank and all(map(may_equal, n.dims, wanted)))
        require(fits, f"blocks of {block} need numbers of {format_shape(wanted)}, got {n.type}")
    padding = tuple((0, blocks * block - extent if n == axis else 0) for n in range(x.rank))
    x = x if blocks * block == extent else padded(x, padding, 0)
    spread = (n if not n.rank else view(n, (*before, blocks, 1, *after)) for n in numbers)
    y = function(view(x, (*before, blocks, block, *after)), *spread)
    return cut(view(y, x.dims), {axis: (0, 1, extent)})


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(
    node: Node,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else zero_point.dtype if zero_point else _UINT8
    working = dtype_of(precision) if precision else scale.dtype
    working = working if working.name in _REAL else FLOAT32

    def quantize(real: Value, step: Value, zero: Value) -> Value:
        real, step = (wide(cast(each, working)) for each in (real, step))
        steps = cast(cast(apply("div", real, step), working), FLOAT32)
        if not is_narrow_float(dtype):
            return encoded(steps, zero)
        return converted(steps + wide(zero) if zero_point else steps, dtype, saturate)

    return scaled(quantize, (x, scale, zero_of(node, zero_point, dtype)), axis, block_size)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(
    node: Node,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    def dequantize(codes: Value, step: Value, zero: Value) -> Value:
        y = real_numbers(node, Codes(codes, cast(wide(step), FLOAT32), zero))
        return cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)

    zero, bits = zero_of(node, zero_point, x.dtype), code_bits(x.dtype)
    if x.data is None or x.rank != 2 or bits is None:
        return scaled(dequantize, (x, scale, zero), axis, block_size)
    # These may be a product's weights, which it reads as they are. So nothing is widened yet.
    codes = x
    if bits < 8:
        codes, zero = trace_later(lambda t: t.cast(_INT8), x), cast(zero, _INT8)
    y = scaled(dequantize, (codes, scale, zero), axis, block_size)
    numbers = (each if block_size else along(each, x, axis) for each in (scale, zero))
    node.origins.weights[y] = Codes(x, *numbers), block_size
    return y


@converts("DequantizePacked")
def dequantize_packed(
    node: Node, x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    family, _, name = format.partition(":")
    if family != "gguf":
        raise UnsupportedError(f"format {format!r} is not supported: only GGUF's are, as gguf:q4_0")
    dtype = dtype_of(output_dtype)
    require(dtype.name in _REAL, f"output_dtype must be one of {', '.join(_REAL)}, got {dtype}")
    return cast(dequantize_blocks(x, name, shape), dtype)


def real_numbers(node: Node, source: Codes) -> Value:
    """Dequantizes, and records the codes, so that a later MatMul or Conv can run on integers."""
    dtype = FLOAT32 if is_narrow_float(source.codes.dtype) else INT32
    codes, zero = (
        x if is_byte(x.dtype) else cast(wide(x), dtype) for x in (source.codes, source.zero_point)
    )
    # Weights whose codes a product goes on to use are never needed as floats.
    y = trace_later(
        lambda t, z, s: (t.cast(dtype) - z.cast(dtype)).cast(FLOAT32) * s, codes, zero, source.scale
    )
    if is_byte(source.codes.dtype):
        node.origins.codes[y] = source
    return y


def on_codes(node: Node, x: Value, select: Callable[[Value], Value]) -> Value:
    """Applies a function that keeps the order of numbers to the codes of `x`, if it has some."""
    source = node.origins.codes.get(x)
    if source is None or source.zero_point.rank or not (known_number(source.scale) or 0) > 0:
        return select(x)
    return real_numbers(node, Codes(select(source.codes), source.scale, source.zero_point))


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Value) -> list[Value]:
    def step(low: Term, high: Term) -> Term:
        span = high.max(0) - low.min(0)
        return (span / 255).where(~span.equals(0), 1)

    lowest = layers.reduce_min(x)
    scale = trace(step, lowest, layers.reduce_max(x))
    shift = trace(lambda low, s: 0 - low.min(0) / s, lowest, scale)
    zero = encoded(shift, node.constant(0, _UINT8))
    return [encoded(x / scale, zero), scale, zero]
