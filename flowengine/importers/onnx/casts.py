"""Converters that change a tensor's dtype."""

import ml_dtypes

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.protos import dtype_of, element_type
from flowengine.layers import strings
from flowengine.layers.conversion import bit_cast, cast, round_to_power, wide
from flowengine.layers.graph import Value
from flowengine.layers.terms import trace
from flowengine.layers.text import AnyTensor, Text
from flowengine.ops.text import TEXT
from flowengine.ops.types import (
    FLOAT32,
    FLOAT64,
    INT32,
    DType,
    arithmetic_dtype,
    is_small_type,
    require,
)

_POWER_OF_TWO = "float8_e8m0fnu"  # it has only an exponent, from -127 to 127, and NaN


@converts("Cast")
def cast_(
    node: Node, x: AnyTensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> AnyTensor:
    """What a half-precision model casts back from a Softmax passes on unrounded."""
    dtype = element_type(to)
    is_narrowing = x.dtype == FLOAT32 and dtype.name in ("float16", "bfloat16")
    if is_narrowing and isinstance(x, Value) and x in node.origins.probabilities:
        return node.rounded(x, dtype)
    return any_converted(x, dtype, saturate, round_mode)


@converts("CastLike")
def cast_like(
    node: Node, x: AnyTensor, like: AnyTensor, *, saturate: int = 1, round_mode: str = "up"
) -> AnyTensor:
    return any_converted(x, like.dtype, saturate, round_mode)


def any_converted(
    x: AnyTensor, dtype: DType, saturate: int = 1, round_mode: str = "up"
) -> AnyTensor:
    """`converted`, from and to text too."""
    if dtype == TEXT:
        return x if isinstance(x, Text) else strings.formatted(wide(x))
    if isinstance(x, Text):
        x = strings.parsed(x, arithmetic_dtype(dtype) if is_small_type(dtype) else dtype)
    return converted(x, dtype, saturate, round_mode)


def converted(x: Value, dtype: DType, saturate: int, round_mode: str = "up") -> Value:
    """`saturate` concerns only 8-bit floats, and `round_mode` only the one without a fraction."""
    if x.dtype == dtype or not (is_small_type(dtype) or is_small_type(x.dtype)):
        return cast(x, dtype)
    if "int" in dtype.name and is_small_type(dtype):  # the higher bits are dropped
        return cast(cast(wide(x), INT32), dtype)
    if not is_small_type(dtype):
        return cast(wide(x), dtype)
    x = x if x.dtype == FLOAT64 else cast(wide(x), FLOAT32)
    if dtype.name == _POWER_OF_TWO:
        require(round_mode in ("up", "down", "nearest"), f"unknown round_mode {round_mode!r}")
        return round_to_power(x, dtype, bool(saturate), round_mode)
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)
        x = trace(lambda t: t.max(-largest).min(largest), x)
    return cast(x, dtype)


@converts("BitCast")
def bit_cast_(node: Node, x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    require(_bits(dtype) == _bits(x.dtype), f"{x.dtype} and {dtype} differ in width")
    return bit_cast(x, dtype)


def _bits(dtype: DType) -> int:
    if not is_small_type(dtype):
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits)
