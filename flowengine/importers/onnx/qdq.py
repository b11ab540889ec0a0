"""Computes a product or a convolution from the codes that its operands were dequantized from."""

from collections.abc import Sequence

from flowengine.importers.onnx.node import Codes, Node
from flowengine.importers.onnx.weight_only import narrow_matrix
from flowengine.layers.graph import Value
from flowengine.layers.movement import along_last_axis, transposed, view
from flowengine.layers.narrow_weights import narrow_matmul
from flowengine.layers.products import integer_convolution, matrix_sums
from flowengine.layers.terms import trace
from flowengine.ops.movement import axis_last
from flowengine.ops.types import FLOAT32
from flowengine.ops.window import Window


def dequantized_product(node: Node, a: Value, b: Value) -> Value | None:
    """From the codes of both operands, or else from narrow weights. None if neither is possible."""
    if b.rank < 2 or not (pair := _operands(node, a, b, b.rank - 1)):
        matrix = narrow_matrix(node, b) if a.dtype == b.dtype == FLOAT32 and a.rank else None
        return narrow_matmul(a, matrix) if matrix else None
    x, w = pair
    sums = matrix_sums(x.codes, x.zero_point, w.codes, w.zero_point)
    return _real(sums, x.scale * view(w.scale, w.scale.dims[-1:]))


def dequantized_convolution(
    node: Node, given: Value, weights: Value, bias: Value | None, window: Window, groups: int
) -> Value | None:
    if not (pair := _operands(node, given, weights, 0)):
        return None
    x, w = pair
    sums = convolved_codes(x.codes, x.zero_point, w.codes, w.zero_point, None, window, groups)
    y = _real(sums, x.scale * view(w.scale, w.scale.dims[:-1]))
    return y + view(bias, (y.dims[1], *[1] * (y.rank - 2))) if bias else y


def convolved_codes(
    x: Value,
    x_zero: Value,
    weights: Value,
    w_zero: Value,
    bias: Value | None,
    window: Window,
    groups: int,
) -> Value:
    """The int32 sums of channels-first operands."""
    filters = transposed(weights, axis_last(weights.rank, 1), "weights")
    return along_last_axis(
        lambda y: integer_convolution(y, x_zero, filters, w_zero, bias, window, groups), x, 1
    )


def transposed_with_codes(node: Node, x: Value, order: Sequence[int], part: str = "") -> Value:
    """A transpose that keeps track of the codes which its input was dequantized from."""
    y = transposed(x, order, part)
    if source := node.origins.codes.get(x):

        def move(value: Value) -> Value:
            whole = view(value, (*[1] * (x.rank - value.rank), *value.dims))
            return transposed(whole, order, part) if value.rank else value

        node.origins.codes[y] = Codes(*map(move, (source.codes, source.scale, source.zero_point)))
    return y


def _operands(node: Node, x: Value, weights: Value, axis: int) -> tuple[Codes, Codes] | None:
    """Their codes, if `x` has one scale, and the weights are constant with a scale a filter."""
    a, b = node.origins.codes.get(x), node.origins.codes.get(weights)
    if not a or not b or a.scale.rank or a.zero_point.rank or not node.is_fixed(b.codes):
        return None
    filters = (weights.dims[axis], *[1] * (weights.rank - 1 - axis))

    def fits(numbers: Value) -> bool:
        leading, rest = numbers.dims[: -len(filters)], numbers.dims[-len(filters) :]
        return not numbers.rank or (rest == filters and set(leading) <= {1})

    return (a, b) if fits(b.scale) and fits(b.zero_point) else None


def _real(sums: Value, unit: Value) -> Value:
    return trace(lambda t, scale: t.cast(FLOAT32) * scale, sums, unit)
