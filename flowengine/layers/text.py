"""Tensors of strings. Moving them moves their codes, and all else is done on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from flowengine.layers.creation import size_value
from flowengine.layers.graph import Graph, Value
from flowengine.layers.host import on_host
from flowengine.layers.movement import concat
from flowengine.ops.deferred import Declared
from flowengine.ops.sizes import Dims
from flowengine.ops.text import TABLE, TEXT, decode, encode
from flowengine.ops.types import INT64, Array, TensorType


@dataclass(frozen=True)
class Text:
    """A tensor of strings, as the codes and the table that ops/text.py describes."""

    codes: Value
    table: Value
    dtype = TEXT

    @property
    def graph(self) -> Graph:
        return self.codes.graph

    @property
    def dims(self) -> Dims:
        return self.codes.dims

    @property
    def rank(self) -> int:
        return self.codes.rank

    @property
    def type(self) -> TensorType:
        return TensorType(TEXT, self.dims)


AnyTensor: TypeAlias = Value | Text


def any_constant(graph: Graph, data: Array, name: str = "constant") -> AnyTensor:
    """A constant of numbers, or of strings if the array's dtype is `TEXT`."""
    if data.dtype != TEXT:
        return graph.constant(data, name=name)
    return Text(*(graph.constant(part, name=name) for part in encode(data)))


def moved(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function that only moves elements, and gives one tensor or a list of them.

    If some operands are `Text` it sees their codes, and its results are `Text` too.
    """
    tables = list(dict.fromkeys(x.table for x in operands if isinstance(x, Text)))
    if not tables:
        return function(*operands)
    table = concat(tables, 0) if len(tables) > 1 else tables[0]

    def codes(x: Text) -> Value:
        start = sum(earlier.dims[0] for earlier in tables[: tables.index(x.table)])
        return x.codes + size_value(x.graph, start) if start else x.codes

    result = function(*(codes(x) if isinstance(x, Text) else x for x in operands))
    return Text(result, table) if isinstance(result, Value) else [Text(y, table) for y in result]


def on_text(
    label: str,
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[AnyTensor],
    results: Sequence[Declared | TensorType],
) -> list[Any]:
    """`on_host` for operands and results that may be text. `function` has those as arrays of `str`.

    A result is a `Text` if its declared dtype is `TEXT`, and otherwise a `Value`.
    """
    declared: list[Declared | TensorType] = []
    for number, result in enumerate(results):
        table = Declared(TABLE, (f"table {number}",))
        declared += [replace(result, dtype=INT64), table] if result.dtype == TEXT else [result]

    takes_text = tuple(isinstance(x, Text) for x in inputs)
    gives_text = tuple(result.dtype == TEXT for result in results)
    call = partial(_call_with_strings, function, takes_text, gives_text)
    operands = [v for x in inputs for v in ((x.codes, x.table) if isinstance(x, Text) else (x,))]
    made = iter(on_host(label, call, operands, declared))
    return [Text(next(made), next(made)) if y.dtype == TEXT else next(made) for y in results]


def _call_with_strings(
    function: Callable[..., Sequence[Any]],
    takes_text: Sequence[bool],
    gives_text: Sequence[bool],
    *parts: Array,
) -> list[Array]:
    """Decodes the operands that are text, and encodes the results that are."""
    unread = iter(parts)
    arrays = [decode(next(unread), next(unread)) if text else next(unread) for text in takes_text]
    return [
        part
        for y, text in zip(function(*arrays), gives_text, strict=True)
        for part in (encode(np.asarray(y, TEXT)) if text else [y])
    ]
