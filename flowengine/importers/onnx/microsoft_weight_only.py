"""Converters for com.microsoft's operators on float activations and weights of 2, 4 or 8 bits."""

import math
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.quantization import scaled
from flowengine.importers.onnx.views import NodeView
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import size_value
from flowengine.layers.graph import Value
from flowengine.layers.known import known_array
from flowengine.layers.narrow_weights import (
    NarrowMatrix,
    in_blocks,
    narrow_columns,
    narrow_matmul,
    packed_codes,
    unpacked_codes,
)
from flowengine.layers.terms import trace
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.types import FLOAT32, INT32, Array, axis_in, format_shape, kind_of, require
from flowengine.ops.weight_formats import Blocks

_BYTE_ACTIVATIONS = 4  # the `accuracy_level` that asks for them
_LEAST_BLOCK = 16
_NIBBLES = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)


@converts("com.microsoft.MatMulNBits")
@in_float32
def matmul_n_bits(
    node: Node,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` 2 and 3 allow activations of 16 bits. They get float32, which is better."""
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for one kind of GPU are not supported")
    if groups is not None or bits not in (2, 4, 8):
        raise UnsupportedError("only weights of 2, 4 or 8 bits are supported, without g_idx")
    is_power = block_size >= _LEAST_BLOCK and block_size.bit_count() == 1
    require(is_power, f"block_size must be a power of two from {_LEAST_BLOCK}, got {block_size}")
    require(b.dtype == np.uint8, f"B must be uint8, got {b.dtype}")
    form = Blocks(K, bits, block_size, False, accuracy_level == _BYTE_ACTIVATIONS)
    y = narrow_matmul(a, _matrix(node, form, N, b, scales, zeros))
    return y + bias if bias else y


def tied_scales(nodes: Sequence[NodeView]) -> frozenset[str]:
    """The scales that both a lookup and a product read, as a decoder's embeddings are."""
    lookups, products = (
        frozenset(name for n in nodes if n.op_type == kind for name in n.inputs[2:3])
        for kind in ("GatherBlockQuantized", "MatMulNBits")
    )
    return lookups & products


def _matrix(
    node: Node, form: Blocks, columns: int, b: Value, scales: Value, zeros: Value | None
) -> NarrowMatrix:
    """The operands decide `has_zero_points`. A node that repeats a matrix shares its constant."""
    blocks, bits = form.count, form.bits
    packed = _weights(b, "B", columns, blocks, form.size * bits // 8)
    if zeros is None:
        centres = np.array(form.middle)
    elif zeros.dtype == np.uint8:
        rows = _weights(zeros, "zero_points", columns, -(-blocks * bits // 8), 1)
        fields = rows >> np.arange(0, 8, bits, dtype=np.uint8) & form.mask
        centres = fields.reshape(columns, rows.shape[1] * 8 // bits)[:, :blocks]
    else:
        centres = _weights(zeros, "zero_points", columns, blocks)
    form = replace(form, has_zero_points=bool((centres != form.middle).any()))
    steps = _weights(scales, "scales", columns, blocks)
    key, arrays = (b.graph, replace(form, quantizes_input=False), columns), (steps, centres, packed)
    known = node.origins.blocks.get(key)
    if known and all(map(np.array_equal, known[1], arrays)):
        return replace(known[0], form=form)
    matrix = in_blocks(b, form, packed.__getitem__, steps, centres)
    node.origins.blocks[key] = matrix, arrays
    return matrix


def _weights(x: Value, name: str, *shape: int) -> Array:
    """A constant operand, which the file may hold flat."""
    if (array := known_array(x)) is None:
        raise UnsupportedError(f"only constant weights are supported, and {name} is not constant")
    fits = min(shape) >= 0 and array.size == math.prod(shape)
    require(fits, f"{name} must have as many elements as {format_shape(shape)}, got {x.type}")
    return array.reshape(shape)


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    node: Node,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """Only the entries that it picks are unpacked and dequantized."""
    along, axis = axis_in(gather_axis, table.rank), axis_in(quantize_axis, table.rank)
    last, is_packed = table.rank - 1, table.dtype == np.uint8
    if is_packed:
        require(bits in (2, 4, 8), f"bits must be 2, 4 or 8, got {bits}")
        fits = along == 0 and axis == last > 0
        require(fits, "uint8 data must be gathered on its first axis, and quantized on its last")
    else:
        require(table.dtype in _NIBBLES, f"data must be int4, uint4 or uint8, got {table.dtype}")
        require(bits == 4, f"bits must be 4 for {table.dtype}, got {bits}")
    require(block_size > 0, f"block_size must be positive, got {block_size}")
    require(zeros is None or zeros.dtype == table.dtype, f"zero_points must be {table.dtype}")
    dims = (*table.dims[:-1], table.dims[-1] * (8 // bits if is_packed else 1))
    blocks = (*dims[:axis], ceil_div(dims[axis], block_size), *dims[axis + 1 :])
    require(scales.dims == blocks, f"scales must be {format_shape(blocks)}, got {scales.type}")
    if zeros:
        wanted = (*blocks[:-1], ceil_div(blocks[-1], 8 // bits if is_packed else 1))
        require(
            zeros.dims == wanted, f"zero_points must be {format_shape(wanted)}, got {zeros.type}"
        )

    if is_packed and (matrix := _tied_matrix(node, bits, block_size, table, scales, zeros)):
        return cast(narrow_columns(matrix, indices), scales.dtype)

    def codes_at(x: Value, places: Value, count: Dim) -> Value:
        """As int32. `count` is the extent of the last axis, unpacked."""
        is_signed = kind_of(x.dtype) == "i"
        if not is_packed and x.data is not None and along != last:
            x = node.constant(packed_codes(x.data, bits))
        elif not is_packed:
            return wide(layers.gather(cast(x, "int8"), places, along))
        return unpacked_codes(layers.gather(x, places, along), bits, count, is_signed)

    owners = indices
    if along == axis:
        extent = size_value(node.graph, dims[axis], indices.dtype)
        owners = trace(lambda i, n: (i + n).where(i < 0, i) / block_size, indices, extent)
    codes = codes_at(table, indices, dims[-1])
    steps = cast(wide(layers.gather(scales, owners, along)), FLOAT32)
    default = node.constant(2 ** (bits - 1) * is_packed, INT32)
    operands = codes, steps, codes_at(zeros, owners, blocks[-1]) if zeros else default

    def dequantize(*values: Value) -> Value:
        return trace(lambda code, step, zero: (code - zero).cast(FLOAT32) * step, *values)

    if along == axis:
        return cast(dequantize(*operands), scales.dtype)
    moved = axis + (indices.rank - 1) * (along < axis)
    return cast(scaled(dequantize, operands, moved, block_size), scales.dtype)


def _tied_matrix(
    node: Node, bits: int, block_size: int, table: Value, scales: Value, zeros: Value | None
) -> NarrowMatrix | None:
    """The table as a product stores it, if one reads it too."""
    is_tied = scales.name in node.origins.tied and table.rank == 2
    if not is_tied or any(known_array(x) is None for x in (table, scales, zeros) if x):
        return None
    rows, nbytes = table.type.shape_at({})
    form = Blocks(nbytes * 8 // bits, bits, block_size, False)
    return _matrix(node, form, rows, table, scales, zeros) if rows and form.is_whole else None
