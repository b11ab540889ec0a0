"""Converters for sequences and optionals. Both exist only at load, as Python objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flowengine import layers
from flowengine.importers.onnx.control import Subgraph
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.graph import Value
from flowengine.layers.movement import pieces, view
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import Dim
from flowengine.ops.types import BOOL, INT64, axis_in, require


@dataclass(frozen=True)
class TensorSequence:
    """An ONNX sequence of tensors, whose length is known at load."""

    items: tuple[Value, ...]


@dataclass(frozen=True)
class EmptyOptional:
    """An ONNX optional with no element. One that has an element is represented by that element."""


def _place(node: Node, position: Value, length: int, last: int) -> int:
    if not node.is_fixed(position):
        raise UnsupportedError("a position in a sequence must follow from constants")
    [place] = node.integers(position, "positions")
    require(-length <= place <= last, f"position {place} is outside a sequence of {length}")
    return place + length * (place < 0)


@converts("SequenceEmpty")
def empty(node: Node, *, dtype: int = 1) -> TensorSequence:
    """The tensors that are inserted later bring their dtype with them."""
    return TensorSequence(())


@converts("SequenceConstruct")
def construct(node: Node, *inputs: Value) -> TensorSequence:
    return TensorSequence(inputs)


@converts("SequenceLength")
def length(node: Node, sequence: TensorSequence) -> Value:
    return node.constant(len(sequence.items), INT64)


@converts("SequenceAt")
def at(node: Node, sequence: TensorSequence, position: Value) -> Value:
    items = sequence.items
    return items[_place(node, position, len(items), len(items) - 1)]


@converts("SequenceInsert")
def insert(
    node: Node, sequence: TensorSequence, x: Value, position: Value | None = None
) -> TensorSequence:
    items, count = sequence.items, len(sequence.items)
    place = count if position is None else _place(node, position, count, count)
    return TensorSequence((*items[:place], x, *items[place:]))


@converts("SequenceErase")
def erase(node: Node, sequence: TensorSequence, position: Value | None = None) -> TensorSequence:
    items, count = sequence.items, len(sequence.items)
    place = _place(node, position or node.constant(-1, INT64), count, count - 1)
    return TensorSequence(items[:place] + items[place + 1 :])


@converts("SplitToSequence")
def split(
    node: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = axis_in(axis, x.rank)
    extent, counts = x.dims[axis], list[Dim]()
    if split is not None and split.rank:
        counts = node.extents(split, "sizes")
    elif isinstance(extent, int) and node.is_fixed(split):
        [each] = node.integers(split or [1], "sizes")
        require(each > 0, "the size of a part must be positive")
        counts = [min(each, extent - start) for start in range(0, extent, each)]
    else:
        raise UnsupportedError("the length of a sequence must not vary")
    parts = pieces(x, axis, counts)
    if split is None and not keepdims:
        parts = [view(part, x.dims[:axis] + x.dims[axis + 1 :]) for part in parts]
    return TensorSequence(tuple(parts))


@converts("ConcatFromSequence")
def concat(node: Node, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    items: Sequence[Value] = sequence.items
    require(bool(items), "the sequence is empty")
    axis = axis_in(axis, items[0].rank + bool(new_axis))
    if new_axis:
        items = [view(x, (*x.dims[:axis], 1, *x.dims[axis:])) for x in items]
    return layers.concat(items, axis)


@converts("SequenceMap")
def map_(node: Node, first: TensorSequence, *others: Any, body: Subgraph) -> list[TensorSequence]:
    count = len(first.items)
    columns = [x.items if isinstance(x, TensorSequence) else [x] * count for x in (first, *others)]
    require(all(len(column) == count for column in columns), "the sequences differ in length")
    rows = [
        body(inputs, node.constant(number, INT64))
        for number, inputs in enumerate(zip(*columns, strict=True))
    ]
    return [
        TensorSequence(tuple(row[number] for row in rows)) for number in range(node.output_count)
    ]


@converts("Optional")
def optional(node: Node, x: Any = None, *, type: object = None) -> Any:
    """Nothing can be done with an empty optional, so its `type` does not matter."""
    return EmptyOptional() if x is None else x


@converts("OptionalHasElement")
def has_element(node: Node, x: Any = None) -> Value:
    return node.constant(not isinstance(x, EmptyOptional | None), BOOL)


@converts("OptionalGetElement")
def get_element(node: Node, x: Any) -> Any:
    require(not isinstance(x, EmptyOptional), "the optional is empty")
    return x
