"""Converters for sequences and optionals."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx import TensorProto, TypeProto

from flowengine.importers.onnx.control import Subgraph
from flowengine.importers.onnx.declarations import value_type
from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.protos import element_type
from flowengine.layers import sequences, structured_control
from flowengine.layers.control import Round
from flowengine.layers.creation import size_value
from flowengine.layers.graph import Value
from flowengine.layers.known import known_array, known_fill, known_number
from flowengine.layers.movement import view
from flowengine.layers.sequences import TensorSequence
from flowengine.layers.structures import Optional, Structure
from flowengine.layers.text import AnyTensor, moved
from flowengine.ops.sizes import Dim
from flowengine.ops.types import BOOL, INT64, axis_in, require
from flowengine.ops.value_types import SequenceType, Tensorlike


@converts("SequenceEmpty")
def empty(node: Node, *, dtype: int = TensorProto.FLOAT) -> TensorSequence:
    return TensorSequence(node.graph, element_type(dtype))


@converts("SequenceConstruct")
def construct(node: Node, *inputs: AnyTensor) -> TensorSequence:
    return TensorSequence.of(inputs)


@converts("SequenceLength")
def length(node: Node, sequence: TensorSequence) -> Value:
    return size_value(node.graph, sequence.length)


@converts("SequenceAt")
def at(node: Node, sequence: TensorSequence, position: Value) -> AnyTensor:
    return sequences.at(sequence, position)


@converts("SequenceInsert")
def insert(
    node: Node, sequence: TensorSequence, x: AnyTensor, position: Value | None = None
) -> TensorSequence:
    return sequences.insert(sequence, x, position)


@converts("SequenceErase")
def erase(node: Node, sequence: TensorSequence, position: Value | None = None) -> TensorSequence:
    return sequences.erase(sequence, position or node.constant(-1, INT64))


@converts("SplitToSequence")
def split(
    node: Node, x: AnyTensor, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = axis_in(axis, x.rank)
    if split is None or (not split.rank and known_number(split) == 1):
        return sequences.unbind(x, axis, keeps_axis=bool(keepdims or split))
    if split.rank and not split.type.is_static and known_fill(split) == 1:
        return sequences.unbind(moved(partial(_with_extent, axis, split.dims[0]), x), axis, True)
    if split.rank and split.type.is_static:
        return sequences.split(x, axis, node.extents(split, "sizes"))
    if isinstance(extent := x.dims[axis], int) and (each := known_array(split)) is not None:
        return sequences.split(x, axis, sequences.part_sizes(extent, each))
    return sequences.split_by(x, axis, split)


def _with_extent(axis: int, extent: Dim, x: Value) -> Value:
    return view(x, (*x.dims[:axis], extent, *x.dims[axis + 1 :]))


@converts("ConcatFromSequence")
def concat(node: Node, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> AnyTensor:
    return sequences.concatenated(sequence, axis, bool(new_axis))


@converts("SequenceMap")
def map_(node: Node, first: TensorSequence, *others: Any, body: Subgraph) -> Sequence[Structure]:
    inputs = first, *others
    lists = [x for x in inputs if isinstance(x, TensorSequence)]
    count = sequences.common_length(node.graph, lists)

    def step(number: Value, results: Sequence[TensorSequence]) -> Round:
        items = [sequences.at(x, number) if isinstance(x, TensorSequence) else x for x in inputs]
        pairs = zip(results, body(items, number), strict=False)
        return Round([sequences.insert(done, y, None) for done, y in pairs], ())

    dtypes = [element_type(code) if code else first.dtype for code in body.element_types]
    results: Sequence[Any] = [TensorSequence(node.graph, dtype) for dtype in dtypes]
    if not isinstance(count, int):
        return structured_control.loop(
            node.graph, step, results, size_value(node.graph, count), None
        )
    for number in range(count):
        results = step(node.constant(number, INT64), results).states
    return list(results)


@converts("Optional")
def optional(node: Node, x: Any = None, *, type: TypeProto | None = None) -> Optional:
    if x is not None:
        return Optional.of(x)
    kind = value_type(node.name, type or TypeProto())
    fits = isinstance(kind, Tensorlike | SequenceType) and kind.dtype is not None
    require(fits, "an empty optional needs the type of a tensor or a sequence")
    assert isinstance(kind, Tensorlike | SequenceType)
    return Optional.absent(node.graph, kind)


@converts("OptionalHasElement")
def has_element(node: Node, x: Any = None) -> Value:
    return x.is_present if isinstance(x, Optional) else node.constant(x is not None, BOOL)


@converts("OptionalGetElement")
def get_element(node: Node, x: Any) -> Any:
    return x.content() if isinstance(x, Optional) else x
