"""Values that are not tensors of numbers, and how each is taken apart into some that are.

Those *parts* are what a graph takes and gives, and what If and Loop carry.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from flowengine.layers import sequences
from flowengine.layers.creation import constant
from flowengine.layers.graph import Graph, Value
from flowengine.layers.known import known_number
from flowengine.layers.movement import view
from flowengine.layers.sequences import Packed, TensorSequence
from flowengine.layers.text import AnyTensor, Text
from flowengine.ops.sizes import Dim
from flowengine.ops.text import TEXT
from flowengine.ops.types import BOOL, INT64, Array, TensorType, require
from flowengine.ops.value_types import (
    MapType,
    OptionalType,
    RecordsType,
    SequenceType,
    Tensorlike,
    UnrankedType,
    ValueType,
    VaryingRankType,
    input_parts,
    is_numeric,
    members_of,
    output_parts,
)


@dataclass(frozen=True)
class Map:
    """A dict, as two vectors of one length."""

    keys: AnyTensor
    values: AnyTensor


@dataclass(frozen=True)
class Records:
    """A dict for each row of a matrix, from the key of each column to the number in it."""

    keys: tuple[int | str, ...]
    rows: Value


@dataclass(frozen=True)
class Optional:
    """A tensor or a sequence that may be absent. A tensor is held as a sequence of one or none."""

    is_present: Value
    sequence: TensorSequence
    holds_tensor: bool

    @staticmethod
    def of(x: AnyTensor | TensorSequence) -> "Optional":
        sequence = x if isinstance(x, TensorSequence) else TensorSequence.of([x])
        return Optional(constant(x.graph, True, BOOL), sequence, sequence is not x)

    @staticmethod
    def absent(graph: Graph, kind: Tensorlike | SequenceType) -> "Optional":
        assert kind.dtype is not None
        empty = TensorSequence(graph, kind.dtype)
        return Optional(constant(graph, False, BOOL), empty, isinstance(kind, Tensorlike))

    def content(self) -> AnyTensor | TensorSequence:
        known, sequence = known_number(self.is_present), self.sequence
        require(known != 0, "the optional is empty")
        if known is None:
            sequence = sequences.rearranged("get_element", _if_present, sequence, self.is_present)
        first = constant(sequence.graph, 0, INT64)
        return sequences.at(sequence, first) if self.holds_tensor else sequence


def _if_present(items: list[Array], is_present: Array) -> list[Array]:
    require(bool(is_present), "the optional is empty")
    return items


@dataclass(frozen=True)
class VaryingRank:
    """A tensor as two vectors, so that branches which give it different ranks agree on a type."""

    elements: Value
    extents: Value

    @staticmethod
    def of(x: Value) -> "VaryingRank":
        return VaryingRank(view(x, [x.type.size]), sequences.extents_value(x.graph, x.dims))


Structure: TypeAlias = AnyTensor | TensorSequence | Optional | Map | Records | VaryingRank


def type_of(x: Structure) -> ValueType:
    match x:
        case TensorSequence():
            return SequenceType(x.dtype)
        case Optional(_, sequence, holds_tensor):
            return OptionalType((UnrankedType if holds_tensor else SequenceType)(sequence.dtype))
        case Map(keys, values):
            return MapType(keys.dtype, values.dtype)
        case VaryingRank(elements):
            return VaryingRankType(elements.dtype)
        case Records(keys, rows):
            is_text = any(isinstance(key, str) for key in keys)
            return RecordsType(MapType(TEXT if is_text else INT64, rows.dtype), keys)
    return x.type


def packed(x: Structure) -> Structure:
    """The same value with its sequence packed, so that its type alone decides its parts."""
    if isinstance(x, Optional):
        return replace(x, sequence=TensorSequence.of_packed(x.sequence.packed()))
    return TensorSequence.of_packed(x.packed()) if isinstance(x, TensorSequence) else x


def parts_of(x: Structure) -> list[Value]:
    match x:
        case Text(first, second) | VaryingRank(first, second):
            return [first, second]
        case TensorSequence():
            return x.packed().parts
        case Optional(is_present, sequence):
            return [is_present, *parts_of(sequence)]
        case Map(keys, values):
            return [*parts_of(keys), *parts_of(values)]
        case Records(_, rows):
            return [rows]
    return [x]


def rebuilt(like: Structure, parts: Iterator[Value]) -> Structure:
    """Undoes `parts_of`, with other values as the parts."""

    def tensor(x: AnyTensor) -> AnyTensor:
        return Text(next(parts), next(parts)) if isinstance(x, Text) else next(parts)

    def sequence(x: TensorSequence) -> TensorSequence:
        head = Packed(next(parts), next(parts), next(parts), x.packed().patterns)
        return TensorSequence.of_packed(head)

    match like:
        case TensorSequence():
            return sequence(like)
        case Optional():
            return Optional(next(parts), sequence(like.sequence), like.holds_tensor)
        case Map(keys, values):
            return Map(tensor(keys), tensor(values))
        case VaryingRank():
            return VaryingRank(next(parts), next(parts))
        case Records(keys):
            return Records(keys, next(parts))
    return tensor(like)


def widened(x: Structure, other: Structure, is_known: Callable[[Dim], bool]) -> Structure:
    """Packed `x`, with patterns that also fit the items of `other`.

    `is_known` says which of the extents in `other` mean anything where `x` is.
    """
    if isinstance(x, Optional) and isinstance(other, Optional):
        sequence = widened(x.sequence, other.sequence, is_known)
        assert isinstance(sequence, TensorSequence)
        return replace(x, sequence=sequence)
    if not (isinstance(x, TensorSequence) and isinstance(other, TensorSequence)):
        is_same = type(x) is type(other) and (
            isinstance(x, AnyTensor) or type_of(x) == type_of(other)
        )
        require(is_same, f"a value cannot be both {type_of(x)} and {type_of(other)}")
        return x
    added = [
        tuple(dim if dim is not None and is_known(dim) else None for dim in pattern)
        for pattern in other.packed().patterns
    ]
    head = x.packed()
    return replace(x, head=replace(head, patterns=sequences.merged([*head.patterns, *added])))


def add_input(
    graph: Graph, name: str, kind: ValueType, length: int, types: Mapping[str, TensorType]
) -> Structure:
    """Declares the parts of an input, with these types. `length` is that of a sequence."""

    def tensor(member: str, declared: Tensorlike) -> AnyTensor:
        parts = [_input(graph, n, types[n]) for n in input_parts(member, declared)]
        return Text(*parts) if declared.dtype == TEXT else parts[0]

    if not is_numeric(kind):
        graph.structured_inputs.setdefault(name, kind)
    if isinstance(kind, OptionalType):
        content = add_input(graph, name, kind.content, length, types)
        assert isinstance(content, AnyTensor | TensorSequence)
        return Optional.of(content)
    members = [tensor(*member) for member in members_of(name, kind, length).items()]
    if isinstance(kind, SequenceType):
        return TensorSequence(graph, kind.dtype, tuple(members))
    return Map(*members) if isinstance(kind, MapType) else members[0]


def _input(graph: Graph, name: str, tensor: TensorType) -> Value:
    return graph.input(name, tensor.dims, tensor.dtype, quant=tensor.quant)


def add_name(graph: Graph, name: str, x: Structure) -> None:
    """Lets `outputs=` ask for it, unless it is a sequence or an optional, which need packing."""
    kind = type_of(x)
    if not isinstance(x, Value):
        graph.structured_results[name] = kind
    if not isinstance(x, TensorSequence | Optional):
        for part_name, part in zip(output_parts(name, kind), parts_of(x), strict=True):
            graph.name_tensor(part_name, part)


def add_output(graph: Graph, name: str, x: Structure) -> None:
    add_name(graph, name, x)
    for part_name, part in zip(output_parts(name, type_of(x)), parts_of(x), strict=True):
        graph.output(part_name, part)
