"""Finds the narrow constant that a float product's weights were cast or dequantized from.

The product then reads that constant. The workloads that would widen it are left unread, and are
dropped before constants are folded.
"""

import ml_dtypes
import numpy as np

from flowengine.importers.onnx.node import Codes, Node
from flowengine.layers.conversion import is_half_matrix
from flowengine.layers.graph import Value
from flowengine.layers.known import known_array
from flowengine.layers.narrow_weights import NarrowMatrix, in_blocks, in_halves, packed_codes
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.movement import Transpose
from flowengine.ops.types import FLOAT32, Array, DType, kind_of, widened
from flowengine.ops.weight_formats import Blocks

_LEAST_BLOCK = 8  # with fewer weights to a scale, blocks would save little memory and no time


def code_bits(dtype: DType) -> int | None:
    """The width of an integer of a byte or less."""
    is_code = kind_of(dtype) in "iu" and dtype.itemsize == 1
    return int(ml_dtypes.iinfo(dtype).bits) if is_code else None


def narrow_matrix(node: Node, b: Value) -> NarrowMatrix | None:
    """None if `b` has no such source. Products with the same weights get the same matrix."""
    is_transposed, origins = False, node.origins
    while b.rank == 2 and b not in origins.weights and (workload := b.producer):
        op, source = workload.op, workload.inputs[:1]
        if isinstance(op, Transpose):
            is_transposed ^= op.order == (1, 0)
        elif not (isinstance(op, Elementwise) and _widens(op)):
            return None
        assert isinstance(source[0], Value)
        b = source[0]
    if (b, is_transposed) not in origins.matrices:
        origins.matrices[b, is_transposed] = _stored(node, b, is_transposed)
    return origins.matrices[b, is_transposed]


def _widens(op: Elementwise) -> bool:
    formula = op.formula
    is_cast = formula.plain_function == "cast" and formula.dtype == FLOAT32
    return is_cast and kind_of(formula.inputs[0]) == "f"


def _stored(node: Node, b: Value, is_transposed: bool) -> NarrowMatrix | None:
    if b.data is not None and is_half_matrix(b):
        return in_halves(b, b.data.T if is_transposed else b.data)
    if b in node.origins.weights:
        return _in_blocks(*node.origins.weights[b], is_transposed)
    return None


def _in_blocks(source: Codes, block: int, is_transposed: bool) -> NarrowMatrix | None:
    """None unless each scale belongs to a run of one column. A `block` of 0 is a whole column."""
    arrays = [known_array(x) for x in (source.codes, source.scale, source.zero_point)]
    by_column = [
        np.atleast_2d(a) if is_transposed else np.atleast_2d(a).T for a in arrays if a is not None
    ]
    if len(by_column) < len(arrays):
        return None
    codes, scales, zero_points = by_column
    (columns, depth), bits = codes.shape, code_bits(codes.dtype)
    size = min(block or depth, depth)
    if bits is None or size < _LEAST_BLOCK:
        return None
    count = -(-depth // size)
    if not {scales.shape, zero_points.shape} <= {(1, 1), (columns, count)}:
        return None
    middle = 2 ** (bits - 1)
    offset = middle * (kind_of(codes.dtype) == "i")  # which makes signed codes unsigned
    centres = widened(zero_points).astype(FLOAT32) + offset
    form = Blocks(depth, bits, size, has_zero_points=bool((centres != middle).any()))

    def packed(some: slice) -> Array:
        padded = np.pad(codes[some].view(np.uint8) ^ offset, ((0, 0), (0, -depth % size)))
        return packed_codes(padded.reshape(len(padded), count, size), bits)

    return in_blocks(source.codes, form, packed, np.broadcast_to(scales, (columns, count)), centres)
