"""What is known of a value when its graph is built, and sizes that only a run can tell."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from flowengine.layers.graph import Graph, Value
from flowengine.ops.deferred import Decision, checked_sizes
from flowengine.ops.movement import Broadcast
from flowengine.ops.sizes import Dim, Dims, Size, names_in
from flowengine.ops.types import Array, require


def known_elements(x: Value) -> Array | None:
    """Its contents, if constants and shapes decide them. With named sizes the dtype is object."""
    if x.type.size == 0 and x.type.is_static:
        return np.empty(x.type.shape_at({}), x.dtype)
    return x.graph.evaluator.known(x)


def known_array(x: Value) -> Array | None:
    """Its contents, if constants alone decide them."""
    known = known_elements(x)
    return None if known is None or known.dtype == object else known


def known_number(x: Value) -> float | None:
    """Its only element, if it has just one and that is constant."""
    known = known_array(x) if x.type.size == 1 else None
    return None if known is None else known.item()


def known_fill(x: Value) -> float | None:
    """The constant that all its elements are, if it is a broadcast of one."""
    if x.producer and isinstance(x.producer.op, Broadcast):
        return known_number(cast(Value, x.producer.inputs[0]))
    return None


def known_size(x: Value) -> Dim | None:
    """Its only element, if constants and shapes decide it and it has no fraction."""
    known = known_elements(x)
    number = None if known is None else known.item()
    if isinstance(number, float):
        return int(number) if number.is_integer() else None
    return number


def settled(x: Value) -> Value:
    """As a constant if it follows from constants, so that a device can pack it as weights."""
    data = None if x.data is not None else known_array(x)
    return x if data is None else x.graph.constant(data, quant=x.quant, name=x.name)


def decide(
    graph: Graph,
    label: str,
    function: Callable[..., Sequence[Any]],
    count: int,
    *operands: Value,
    dims: Dims = (),
    is_check: bool = False,
) -> list[Dim]:
    """Computes `count` sizes as `function(dims, *operands)`: now if it can, or else in each run.

    The op is stored with a compiled model, as plain data and the names of functions, and restored
    in a process that loads no importer. So `function` must be defined at the top level of a module
    of the layers, or be a `functools.partial` that binds plain data to such a function. `on_host`
    has the rule in full.
    """
    arrays = [known_array(x) for x in operands]
    if not names_in(dims) and all(array is not None for array in arrays):
        return list(checked_sizes(function(dims, *arrays)))
    op = Decision(graph.fresh_sizes(count), label, function, dims, is_check)
    graph.emit_all(op, *operands, part="shape")
    return list(map(Size.named, op.defines))


def require_extents(expected: Sequence[int], problem: str, extents: Dims) -> list[int]:
    """A function for `decide` that only checks."""
    require(list(extents) == list(expected), problem)
    return []
