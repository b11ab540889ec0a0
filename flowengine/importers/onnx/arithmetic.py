"""Converters for ONNX's elementwise operators, reductions and matrix products."""

import functools
import math

import numpy as np

from flowengine.importers.onnx.node import CONVERTERS, Converter, Node, converts
from flowengine.importers.onnx.protos import dtype_of
from flowengine.importers.operands import Integers
from flowengine.layers.graph import Value
from flowengine.ops.dense import MatMul
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.reductions import Reduce, Reduction
from flowengine.ops.types import BOOL, INT32, require


def _direct(function: str) -> Converter:
    return lambda node, *inputs: node.apply(function, *inputs)


def _swapped(function: str) -> Converter:
    return lambda node, a, b: node.apply(function, b, a)


def _variadic(function: str) -> Converter:
    return lambda node, *inputs: functools.reduce(functools.partial(node.apply, function), inputs)


def _reduction(kind: Reduction) -> Converter:
    def convert(
        node: Node,
        x: Value,
        axes: Integers | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = sorted(node.axes(axes or (), x.type.rank))
        if not chosen and noop_with_empty_axes:
            return x
        chosen = chosen or list(range(x.type.rank))
        numbers = node.cast(x, INT32) if x.dtype == BOOL else x
        y = node.cast(node.add(Reduce(kind, tuple(chosen)), numbers), x.dtype)
        kept = [dim for axis, dim in enumerate(y.dims) if keepdims or axis not in chosen]
        return node.reshape(y, kept, "squeeze")

    return convert


_SAME_NAME = (
    "Abs Add And Ceil Div Equal Erf Exp Floor Less Log Mul Neg Not Or Sigmoid Sqrt Sub Tanh Where"
)
CONVERTERS.update({operator: _direct(operator.lower()) for operator in _SAME_NAME.split()})
CONVERTERS.update(
    LessOrEqual=_direct("less_equal"),
    Greater=_swapped("less"),
    GreaterOrEqual=_swapped("less_equal"),
    Max=_variadic("max"),
    Min=_variadic("min"),
    Sum=_variadic("add"),
    ReduceMax=_reduction("max"),
    ReduceMean=_reduction("mean"),
    ReduceMin=_reduction("min"),
    ReduceSum=_reduction("sum"),
)


@converts("Cast")
def cast(node: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats, which `dtype_of` refuses."""
    return node.cast(x, dtype_of(to))


@converts("Pow")
def power(node: Node, x: Value, exponent: Value) -> Value:
    if exponent.type.rank <= x.type.rank and (number := node.number(exponent)) in (2, 3):
        square = node.apply("mul", x, x)
        return square if number == 2 else node.apply("mul", square, x)
    if x.dtype.kind != "f":
        raise UnsupportedError(f"powers of {x.dtype} are not supported, except squares and cubes")
    return node.apply("pow", x, node.cast(exponent, x.dtype))


@converts("Reciprocal")
def reciprocal(node: Node, x: Value) -> Value:
    return node.apply("div", 1, x)


@converts("Relu")
def relu(node: Node, x: Value) -> Value:
    return node.apply("max", x, 0)


@converts("LeakyRelu")
def leaky_relu(node: Node, x: Value, *, alpha: float = 0.01) -> Value:
    return node.apply("where", node.apply("less", x, 0), node.apply("mul", x, alpha), x)


@converts("Clip")
def clip(
    node: Node, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    if node.opset < 11:  # the bounds were attributes, with float32's range as their default
        largest = float(np.finfo(np.float32).max)
        min, max = -largest if min is None else min, largest if max is None else max
    for function, bound in (("max", min), ("min", max)):
        if bound is not None:
            scalar = node.reshape(bound, (), "bound") if isinstance(bound, Value) else bound
            x = node.apply(function, x, scalar)
    return x


@converts("HardSigmoid")
def hard_sigmoid(node: Node, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(node, node.apply("add", node.apply("mul", x, alpha), beta), 0, 1)


@converts("HardSwish")
def hard_swish(node: Node, x: Value) -> Value:
    return node.apply("mul", x, hard_sigmoid(node, x, alpha=1 / 6))


@converts("Gelu")
def gelu(node: Node, x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f"unknown approximation {approximate!r}")
    if approximate == "none":
        return node.apply("gelu", x)
    slope = node.apply("add", node.apply("mul", node.apply("mul", x, x), 0.044715), 1)
    inner = node.apply("mul", node.apply("mul", x, slope), math.sqrt(2 / math.pi))
    gate = node.apply("add", node.apply("tanh", inner), 1)
    return node.apply("mul", node.apply("mul", x, 0.5), gate)


@converts("MatMul")
def matmul(node: Node, a: Value, b: Value) -> Value:
    return multiply_matrices(node, MatMul(None), a, b)


def multiply_matrices(node: Node, op: MatMul, a: Value, b: Value) -> Value:
    """A vector takes part as a matrix of one row or column, and that axis is dropped again."""
    left = node.reshape(a, (1, *a.dims), "row") if a.type.rank == 1 else a
    right = node.reshape(b, (*b.dims, 1), "column") if b.type.rank == 1 else b
    y = node.add(op, left, right)
    rows = y.dims[-2:-1] if left is a else ()
    columns = y.dims[-1:] if right is b else ()
    return node.reshape(y, y.dims[:-2] + rows + columns, "squeeze")


@converts("Gemm")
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
    require(b.type.rank == 2, f"B must be a matrix, got {b.type}")
    if transA and a.type.rank != 2:
        raise UnsupportedError(f"transA is not supported for {a.type}")
    if a.dtype.kind != "f" and not (alpha.is_integer() and beta.is_integer()):
        raise UnsupportedError(f"a fractional alpha or beta is not supported for {a.dtype}")
    a = node.transpose(a, (1, 0), "transpose_a") if transA else a
    b = node.transpose(b, (1, 0), "transpose_b") if transB else b
    y = matmul(node, a, b)
    if alpha != 1:
        y = node.apply("mul", y, alpha)
    if c is None or beta == 0:
        return y
    require(c.type.rank <= y.type.rank, f"C {c.type} does not broadcast to the product {y.type}")
    return node.apply("add", y, c if beta == 1 else node.apply("mul", c, beta))
