"""Converts between a tensor's stored form and the real numbers that it stands for.

Layers compute in float32 or int32. Quantized, float16 and narrow integer tensors are widened on the
way in and narrowed on the way out, by formulas that fuse into the kernels on either side.
"""

from collections.abc import Callable

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.terms import Term, trace
from flowengine.ops.errors import ModelError
from flowengine.ops.movement import Reshape
from flowengine.ops.quant import ALMOST_HALF, Quant
from flowengine.ops.types import BOOL, FLOAT32, INT32, Array, DType, compute_dtype, is_byte, require


def is_byte_code(x: Value) -> bool:
    """Whether it is quantized to 8 bits with one scale, as the integer kernels need."""
    return x.quant is not None and x.quant.axis is None and is_byte(x.dtype)


def scale_of(quant: Quant | None) -> float:
    assert quant is not None
    require(quant.axis is None, "this tensor must have one scale, not one for each slice")
    return float(quant.scales())


def centred(codes: Term, quant: Quant | None, dtype: DType = INT32) -> Term:
    assert quant is not None
    return codes.cast(dtype) - quant.zero_point if quant.zero_point else codes.cast(dtype)


def encoded(steps: Term, dtype: DType, quant: Quant) -> Term:
    """The codes of numbers that have been divided by the scale already."""
    require(dtype.kind in "iu" and dtype.itemsize <= 2, f"a result cannot be quantized to {dtype}")
    quant.check_dtype(dtype)
    limits, zero = np.iinfo(dtype), quant.zero_point
    bounded = steps.max(limits.min - zero).min(limits.max - zero)
    rounded = bounded.nearest() if zero > limits.min else (bounded + ALMOST_HALF).cast(INT32)
    return (rounded + zero if zero else rounded).cast(dtype)


def result_quant(like: Value, quant: Quant | None, inherits: bool = False) -> Quant | None:
    """How the result of a layer on `like` is quantized, given what the caller asked for."""
    if like.quant is None:
        require(quant is None, "quant= needs quantized operands: use layers.quantize on floats")
        return None
    if quant is None and not inherits:
        raise ModelError("quantized operands need quant= for the result, or layers.dequantize")
    require(isinstance(quant, Quant | None), f"quant must be a Quant, got {quant!r}")
    return quant or like.quant


def real(x: Value) -> Value:
    """The numbers that the tensor stands for, in a dtype that kernels compute in."""
    if x.quant is None:
        dtype = compute_dtype(x.dtype)
        return x if dtype == x.dtype else trace(lambda term: term.cast(dtype), x)
    scales = x.graph.constant(x.quant.scales(x.rank))
    return trace(lambda codes, scale: centred(codes, x.quant, FLOAT32) * scale, x, scales)


def quantized(y: Value, dtype: DType, quant: Quant) -> Value:
    """Real numbers as codes."""
    scales = y.graph.constant(quant.fitted(dtype, y.dims).scales(y.rank))
    return trace(
        lambda t, scale: encoded(t.cast(FLOAT32) / scale, dtype, quant), y, scales, quant=quant
    )


def stored(y: Value, like: Value, quant: Quant | None, inherits: bool = False) -> Value:
    """Undoes `real`: `y` in the dtype of `like`."""
    if quant := result_quant(like, quant, inherits):
        return quantized(y, like.dtype, quant)
    return y if y.dtype == like.dtype else trace(lambda term: term.cast(like.dtype), y)


def requantized(sums: Value, scales: Array | float, like: Value, quant: Quant | None) -> Value:
    """From numbers in units of `scales`, which may vary along the last axis, straight to codes."""
    result = result_quant(like, quant)
    assert result is not None
    factors = sums.graph.constant((np.asarray(scales, float) / scale_of(result)).astype(FLOAT32))
    return trace(
        lambda t, factor: encoded(t.cast(FLOAT32) * factor, like.dtype, result),
        sums,
        factors,
        quant=result,
    )


def converted(x: Value, dtype: DType, quant: Quant | None) -> Value:
    """An operand that is to be mixed with codes of `quant`, as such codes."""
    if quant is None:
        require(x.quant is None, "the first operand is not quantized, and another one is")
        return x
    scale_of(quant)
    return x if (x.dtype, x.quant) == (dtype, quant) else quantized(real(x), dtype, quant)


def relabelled(x: Value, quant: Quant | None) -> Value:
    """The same codes under another quantization."""
    return x if x.quant == quant else x.graph.emit(Reshape(x.dims), x, quant=quant)


def pointwise(
    function: Callable[..., Term],
    *operands: Value,
    quant: Quant | None = None,
    inherits: bool = False,
) -> Value:
    """Applies a function to the numbers that the operands stand for, in one workload."""
    like = next((x for x in operands if x.quant), operands[0])
    if like.quant is None:
        listed = " and ".join(str(x.dtype) for x in operands)
        require(
            len({x.dtype for x in operands}) == 1, f"operands must have one dtype, got {listed}"
        )
    values = [real(x) if x.quant and x.quant.axis is not None else x for x in operands]
    result: Quant | None = None

    def formula(*terms: Term) -> Term:
        nonlocal result
        y = function(*map(_decoded, terms, values))
        if y.dtype == BOOL:
            return y
        result = result_quant(like, quant, inherits)
        return encoded(y / scale_of(result), like.dtype, result) if result else y.cast(like.dtype)

    return _labelled(trace(formula, *values), result)


def _labelled(new: Value, quant: Quant | None) -> Value:
    """Gives its quantization to a value that has just been made."""
    new.type = new.type.with_quant(quant)
    return new


def _decoded(term: Term, x: Value) -> Term:
    if x.quant is None:
        return term.cast(compute_dtype(x.dtype))
    return centred(term, x.quant, FLOAT32) * scale_of(x.quant)
