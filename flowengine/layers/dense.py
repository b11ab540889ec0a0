"""The layers for matrix products. `products.py` says how quantized operands are computed."""

from flowengine.layers.determinants import adjugate
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import reshape, transpose
from flowengine.layers.numbers import real, stored
from flowengine.layers.products import Operands, operands_of
from flowengine.layers.terms import trace
from flowengine.ops.movement import inverse
from flowengine.ops.quant import Quant
from flowengine.ops.types import FLOAT32, broadcast_dims, may_equal, require


def _multiply(a: Value, b: Value, bias: Value | None = None) -> tuple[Value, Operands]:
    require(min(a.rank, b.rank) >= 2, "both operands must have at least two axes")
    given = operands_of(a, b, bias, b.rank - 1)
    return given.matrix_sums(), given


@layer
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are (out, in). An input with another last extent is cut into rows of `in`."""
    require(weights.rank == 2, "the weights must be (out, in)")
    if x.rank < 2 or not may_equal(x.dims[-1], weights.dims[1]):
        x = reshape(x, (-1, weights.dims[1]))
    sums, given = _multiply(x, transpose(weights, (1, 0)), bias)
    return given.finish(sums, x, quant)


@layer
def batch_matmul(
    x: Value,
    y: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    adjoint_x: bool = False,
    adjoint_y: bool = False,
    layout: str | None = None,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """Multiplies the last two axes, or in a channels-last layout the two before the last.

    The other axes are aligned on the right, and broadcast. An adjoint is the adjugate.
    """
    layouts = (None, "NCHW", "NCDHW", "NHWC", "NDHWC")
    require(layout in layouts, f"layout must be one of {layouts}")
    matrices_last = layout is None or not layout.endswith("C")

    def prepared(operand: Value, transposed: bool, adjoint: bool) -> Value:
        require(not (transposed and adjoint), "an operand cannot be both transposed and adjoint")
        require(operand.rank >= 3 - matrices_last, "an operand has too few axes for the layout")
        order = list(range(operand.rank) if matrices_last else _channels_forward(operand.rank))
        order[-2:] = order[:-3:-1] if transposed else order[-2:]
        operand = transpose(operand, order)
        return adjugate(real(operand)) if adjoint else operand

    a, b = prepared(x, transpose_x, adjoint_x), prepared(y, transpose_y, adjoint_y)
    sums, given = _multiply(*(map(real, (a, b)) if adjoint_x or adjoint_y else (a, b)))
    result = given.finish(sums, x, quant)
    return result if matrices_last else transpose(result, inverse(_channels_forward(result.rank)))


def _channels_forward(rank: int) -> tuple[int, ...]:
    return (*range(rank - 3), rank - 1, rank - 3, rank - 2)


@layer
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """alpha * a @ b + beta * c"""
    y, given = _multiply(a, b)
    if given.unit is not None:
        y = trace(
            lambda t, unit: t.cast(FLOAT32) * unit, y, a.graph.constant(given.unit.astype(FLOAT32))
        )
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        fits = c.rank <= y.rank and all(map(may_equal, broadcast_dims([y.dims, c.dims]), y.dims))
        require(fits, "c must broadcast to the shape of the product")
        y = y + (real(c) if beta == 1 else real(c) * beta)
    return stored(y, a, quant)
