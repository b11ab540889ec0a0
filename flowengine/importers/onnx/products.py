"""Converters for ONNX's matrix products, Einsum and Det."""

import functools
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from flowengine.importers.onnx import integer_sums
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.reductions import total
from flowengine.layers.graph import Value
from flowengine.ops.dense import MatMul
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import Broadcast, axis_last
from flowengine.ops.sizes import Dims, product
from flowengine.ops.types import TensorType, broadcast_dims, is_byte, may_equal, require


@converts("MatMul")
@in_float32
def matmul(node: Node, a: Value, b: Value) -> Value:
    if (y := integer_sums.dequantized_product(node, a, b)) is not None:
        return y
    return integer_sums.as_matrices(node, functools.partial(node.add, MatMul(None)), a, b)


@converts("Gemm")
@in_float32
def gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(b.rank == 2, f"B must be a matrix, got {b.type}")
    if a.dtype.kind != "f" and not (alpha.is_integer() and beta.is_integer()):
        raise UnsupportedError(f"a fractional alpha or beta is not supported for {a.dtype}")
    if transA and a.rank > 1:
        a = integer_sums.transposed(node, a, axis_last(a.rank, a.rank - 2), "transpose_a")
    b = integer_sums.transposed(node, b, (1, 0), "transpose_b") if transB else b
    y = matmul(node, a, b)
    if alpha != 1:
        y = node.apply("mul", y, alpha)
    if c is None or beta == 0:
        return y
    require(c.rank <= y.rank, f"C {c.type} does not broadcast to the product {y.type}")
    return node.apply("add", y, c if beta == 1 else node.apply("mul", c, beta))


@converts("Det")
@in_float32
def determinant(node: Node, x: Value) -> Value:
    require(x.rank >= 2 and may_equal(*x.dims[-2:]), f"needs square matrices, got {x.type}")
    result = TensorType(x.dtype, x.dims[:-2])
    return node.on_host("determinant", lambda a: [np.linalg.det(a)], [x], [result])[0]


class _Labelled(NamedTuple):
    """An Einsum operand, with a label for each axis.

    The axes under an ellipsis are numbered from its end.
    """

    value: Value
    labels: list[str]

    def extents(self, labels: list[str]) -> Dims:
        return tuple(self.value.dims[self.labels.index(label)] for label in labels)

    def arranged(self, node: Node, labels: list[str]) -> Value:
        return node.transpose(self.value, map(self.labels.index, labels))


@converts("Einsum")
@in_float32
def einsum(node: Node, *inputs: Value, equation: str) -> Value:
    terms, arrow, wanted = equation.replace(" ", "").partition("->")
    require(len(terms.split(",")) == len(inputs), f"{equation!r} is not for {len(inputs)} inputs")
    operands = [
        _Labelled(node.wide(x) if is_byte(x.dtype) else x, _labels(term, x.rank))
        for x, term in zip(inputs, terms.split(","), strict=True)
    ]
    counts = Counter(label for operand in operands for label in operand.labels)
    if not arrow:
        wanted = "..." + "".join(sorted(n for n in counts if n.isalpha() and counts[n] == 1))
    spread = sum(not label.isalpha() for label in counts) * ("..." in wanted)
    result = _labels(wanted, len(wanted.replace("...", "")) + spread)
    fits = len(set(result)) == len(result) and set(result) <= counts.keys()
    require(fits, f"the result of {equation!r} must have distinct labels of the inputs")

    y, *rest = (_without_repeats(node, operand) for operand in operands)
    while rest:
        x, *rest = rest
        y = _contracted(node, y, x, {*result, *(n for later in rest for n in later.labels)})
    return node.cast(_summed(node, y, set(result)).arranged(node, result), inputs[0].dtype)


def _labels(term: str, rank: int) -> list[str]:
    require(bool(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term)), f"{term!r} is not a term")
    before, ellipsis, after = term.partition("...")
    spread = rank - len(before + after)
    require(spread >= 0 if ellipsis else not spread, f"{term!r} does not fit {rank} axes")
    return [*before, *map(str, range(spread, 0, -1)), *after]


def _without_repeats(node: Node, x: _Labelled) -> _Labelled:
    """Takes the diagonal for each label that occurs twice."""
    while repeated := [label for label, count in Counter(x.labels).items() if count > 1]:
        y, labels = x.value, list(x.labels)
        for _ in range(2):
            axis = labels.index(repeated[0])
            y = node.transpose(y, axis_last(y.rank, axis))
            labels.append(labels.pop(axis))
        *others, rows, columns = y.dims
        require(may_equal(rows, columns), f"label {repeated[0]!r} has extents {rows} and {columns}")
        flat = node.reshape(y, (*others, rows * rows))
        x = _Labelled(node.cut(flat, {len(others): (0, rows + 1, rows)}), labels[:-1])
    return x


def _summed(node: Node, x: _Labelled, needed: set[str]) -> _Labelled:
    kept = [label for label in x.labels if label in needed]
    axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
    return _Labelled(node.reshape(total(node, x.value, axes), x.extents(kept)), kept)


def _contracted(node: Node, a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    """One batch of matrix products."""
    a, b = _summed(node, a, needed | {*b.labels}), _summed(node, b, needed | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([n for n in x.labels if n not in batch + inner] for x in (a, b))
    depth = broadcast_dims([a.extents(inner), b.extents(inner)])

    def matrices(x: _Labelled, first: list[str], second: list[str]) -> Value:
        down, across = (depth if side is inner else x.extents(side) for side in (first, second))
        y = x.arranged(node, batch + first + second)
        if x.extents(inner) != depth:
            y = node.add(Broadcast(down + across), y)
        return node.reshape(y, (*x.extents(batch), product(down), product(across)))

    y = node.add(MatMul(None), matrices(a, rows, inner), matrices(b, inner, columns))
    dims = (*y.dims[:-2], *a.extents(rows), *b.extents(columns))
    return _Labelled(node.reshape(y, dims), batch + rows + columns)
