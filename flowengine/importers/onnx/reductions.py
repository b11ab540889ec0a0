"""Converters for ONNX's reductions and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from flowengine import layers
from flowengine.importers.onnx.node import CONVERTERS, Converter, Node, converts, in_float32
from flowengine.importers.operands import Integers
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import size_value
from flowengine.layers.from_data import Reducer, reduce_by_data
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.layers.reduction import cumulative
from flowengine.layers.terms import Term, apply, trace
from flowengine.ops.sizes import maximum, product
from flowengine.ops.types import FLOAT64, INT64, axis_in


def _reduction(reduce: Reducer) -> Converter:
    @in_float32
    def convert(
        node: Node,
        x: Value,
        axes: Integers | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        if isinstance(axes, Value) and not node.is_fixed(axes):
            if keepdims or node.length(axes, "axes"):
                dropped = 0 if keepdims else node.length(axes, "axes")
                return reduce_by_data(reduce, x, axes, dropped, not noop_with_empty_axes)
            axes = None
        chosen = node.axes(axes or (), x.rank)
        chosen = chosen if chosen or noop_with_empty_axes else list(range(x.rank))
        y = reduce(x, chosen)
        kept = [dim for axis, dim in enumerate(y.dims) if keepdims or axis not in chosen]
        return view(y, kept, "squeeze")

    return convert


def _plain(layer: Callable[..., Value]) -> Reducer:
    return lambda x, axes: layer(x, axes, keep_dims=True) if axes else x


total, peak = _plain(layers.reduce_sum), _plain(layers.reduce_max)


def _real(reduce: Reducer) -> Reducer:
    """Integers take part as float64, and the result is rounded towards zero."""

    def convert(x: Value, axes: Sequence[int]) -> Value:
        floats = x if x.dtype.kind == "f" else cast(x, FLOAT64)
        return cast(reduce(floats, axes), x.dtype)

    return convert


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """Integers are divided before they are added, so that the result is exact and in range."""
    if x.dtype.kind == "f" or not axes:
        return _plain(layers.mean)(x, axes)

    def towards_zero(whole: Term, rest: Term, n: Term) -> Term:
        carried = rest.call("floor_div", n)
        floor = whole + carried
        return (floor + 1).where((floor < 0) & (carried * n < rest), floor).cast(x.dtype)

    whole = x if x.dtype.itemsize == 8 else cast(x, INT64)
    count = size_value(x.graph, maximum(product(x.dims[axis] for axis in axes), 1), whole.dtype)
    shares = apply("floor_div", whole, count)
    sums = (total(part, axes) for part in (shares, whole - shares * count))
    return trace(towards_zero, *sums, count)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return total(apply("mul", x, x), axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    shift = trace(lambda t: t.where(t.call("abs") < math.inf, 0), peak(x, axes))
    powers = trace(lambda t, s: (t - s).call("exp"), x, shift)
    return trace(lambda t, s: t.call("log") + s, total(powers, axes), shift)


_REDUCERS: dict[str, Reducer] = {
    "Sum": total,
    "Max": peak,
    "Min": _plain(layers.reduce_min),
    "Mean": _mean,
    "Prod": _plain(layers.reduce_product),
    "SumSquare": _sum_of_squares,
    "L1": lambda x, axes: total(apply("abs", x), axes),
    "L2": _real(lambda x, axes: apply("sqrt", _sum_of_squares(x, axes))),
    "LogSum": _real(lambda x, axes: apply("log", total(x, axes))),
    "LogSumExp": _real(_log_sum_exp),
}
CONVERTERS.update({f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCERS.items()})


def _position_of(first_extreme: Callable[..., Value]) -> Converter:
    def convert(
        node: Node, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        x, axis = wide(x), axis_in(axis, x.rank)
        y = first_extreme(layers.reverse(x, [axis]) if select_last_index else x, axis, dtype=INT64)
        if select_last_index:
            y = apply("sub", size_value(node.graph, x.dims[axis] - 1), y)
        return layers.expand_dims(y, axis) if keepdims else y

    return convert


CONVERTERS.update(ArgMax=_position_of(layers.argmax), ArgMin=_position_of(layers.argmin))


def _running(kind: Literal["add", "mul"]) -> Converter:
    @in_float32
    def convert(
        node: Node, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
    ) -> Value:
        return cumulative(x, kind, axis, bool(exclusive), bool(reverse))

    return convert


converts("CumSum")(_running("add"))
converts("CumProd")(_running("mul"))
