"""Reads a condition on shapes, such as `shape(x)[0] == 1`, as a size expression that is 0 or 1."""

from collections.abc import Callable, Sequence
from typing import cast

from flowengine.layers.graph import Value
from flowengine.layers.known import known_size
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.sizes import Dim, maximum, minimum
from flowengine.ops.types import Array, DType


def is_positive(dim: Dim) -> Dim:
    return minimum(maximum(dim, 0), 1)


def is_equal(a: Dim, b: Dim) -> Dim:
    return 1 - is_positive(maximum(a - b, b - a))


_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "equal": is_equal,
    "less": lambda a, b: is_positive(b - a),
    "less_equal": lambda a, b: 1 - is_positive(a - b),
    "not": lambda a: 1 - a,
    "and": minimum,
    "or": maximum,
    "xor": lambda a, b: 1 - is_equal(a, b),
    "cast": lambda a: 1 - is_equal(a, 0),
}


class _Logic:
    """Carries out a formula's comparisons and logic on sizes. None is a result that is unknown."""

    def literal(self, value: Array) -> Dim | None:
        return int(value) if value.dtype.kind in "biu" else None

    def call(self, function: str, operands: Sequence[Dim | None], dtype: DType) -> Dim | None:
        if function not in _ON_SIZES or None in operands or dtype.kind != "b":
            return None
        return _ON_SIZES[function](*operands)


def as_size(x: Value) -> Dim | None:
    """Its only element, if shapes decide it through arithmetic and logic."""
    if x.type.size != 1:
        return None
    if (known := known_size(x)) is not None or x.producer is None:
        return known
    operands = [as_size(cast(Value, each)) for each in x.producer.inputs]
    if isinstance(op := x.producer.op, Elementwise):
        return op.formula.run(_Logic(), operands)
    return operands[0] if x.producer.is_view else None
