"""Products and lookups whose constant weights stay in 16 bits or fewer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.movement import cut, view
from flowengine.layers.terms import trace
from flowengine.ops.dense import GatherColumns, MatMul
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT16, INT32, Array
from flowengine.ops.weight_formats import Blocks, Halves, WeightFormat

_AT_ONCE = 1 << 19  # weights that are rearranged together. More would not stay in the cache


@dataclass(frozen=True)
class NarrowMatrix:
    """A constant matrix of floats, and the format that it is stored in."""

    stored: Value
    form: WeightFormat


def narrow_matmul(a: Value, b: NarrowMatrix) -> Value:
    """NumPy's `matmul`, of float32 activations."""
    left = view(a, (1, *a.dims), "row") if a.rank == 1 else a
    y = a.graph.emit(MatMul(None, b_format=b.form), left, b.stored)
    return view(y, (*a.dims[:-1], y.dims[-1]), "squeeze")


def narrow_columns(matrix: NarrowMatrix, indices: Value) -> Value:
    """Some columns of a matrix in whole blocks, each as a row of float32."""
    assert isinstance(matrix.form, Blocks)
    return indices.graph.emit(GatherColumns(matrix.form), matrix.stored, indices)


def in_halves(like: Value, weights: Array) -> NarrowMatrix:
    """`weights` is a matrix of float16 or bfloat16. `like` lends its graph and its name."""
    form = Halves(len(weights), "float16" if weights.dtype == FLOAT16 else "bfloat16")
    return NarrowMatrix(_constant(like, weights.view(form.dtype)), form)


def in_blocks(
    like: Value, form: Blocks, packed: Callable[[slice], Array], scales: Array, zero_points: Array
) -> NarrowMatrix:
    """`packed` gives the codes of some of the columns. `Blocks.encode` describes the arrays."""
    columns, step = len(scales), max(_AT_ONCE // max(form.depth, 1), 1)
    zero_points = np.broadcast_to(zero_points, scales.shape)
    stored = np.empty((columns, form.count, form.words), form.dtype)
    for start in range(0, columns, step):
        some = slice(start, start + step)
        stored[some] = form.encode(packed(some), scales[some], zero_points[some])
    return NarrowMatrix(_constant(like, stored.reshape(columns, form.stored_depth).T), form)


def _constant(like: Value, array: Array) -> Value:
    array.flags.writeable = False  # so that it is not copied
    return like.graph.constant(array, name=like.name)


def packed_codes(codes: Array, bits: int) -> Array:
    """The low bits of one-byte integers, with as many of the last axis in each byte as fit."""
    per_byte, fields = 8 // bits, codes.view(np.uint8)
    packed = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // per_byte)), np.uint8)
    for number in range(per_byte):
        part = fields[..., number::per_byte] & (2**bits - 1)
        packed[..., : part.shape[-1]] |= part << number * bits
    return packed


def unpacked_codes(packed: Value, bits: int, count: Dim, is_signed: bool = False) -> Value:
    """The inverse of `packed_codes`, as int32. `count` is the extent of the last axis."""
    shifts = packed.graph.constant(np.arange(0, 8, bits, dtype=INT32))
    sign = is_signed << (bits - 1)
    fields = trace(
        lambda t, shift: (
            (t.cast(INT32).call("shift_right", shift) & 2**bits - 1).call("xor", sign) - sign
        ),
        view(packed, (*packed.dims, 1)),
        shifts,
    )
    rows = view(fields, (*packed.dims[:-1], packed.dims[-1] * (8 // bits)))
    return cut(rows, {packed.rank - 1: (0, 1, count)})
