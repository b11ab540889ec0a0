"""Converters for ONNX's matrix products, Einsum and Det."""

from flowengine.importers.onnx import qdq
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers import products
from flowengine.layers.determinants import determinant
from flowengine.layers.einsum import einsum
from flowengine.layers.graph import Value
from flowengine.layers.terms import apply
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import axis_last
from flowengine.ops.types import require


@converts("MatMul")
@in_float32
def matmul(node: Node, a: Value, b: Value) -> Value:
    if (y := qdq.dequantized_product(node, a, b)) is not None:
        return y
    return products.matmul(a, b)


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
        a = qdq.transposed_with_codes(node, a, axis_last(a.rank, a.rank - 2), "transpose_a")
    b = qdq.transposed_with_codes(node, b, (1, 0), "transpose_b") if transB else b
    y = matmul(node, a, b)
    if alpha != 1:
        y = apply("mul", y, alpha)
    if c is None or beta == 0:
        return y
    require(c.rank <= y.rank, f"C {c.type} does not broadcast to the product {y.type}")
    return apply("add", y, c if beta == 1 else apply("mul", c, beta))


@converts("Det")
@in_float32
def det(node: Node, x: Value) -> Value:
    return determinant(x)


@converts("Einsum")
@in_float32
def einsum_(node: Node, *inputs: Value, equation: str) -> Value:
    return einsum(equation, inputs)
