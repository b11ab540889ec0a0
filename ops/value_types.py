"""The types of a model's inputs and outputs, including those that are not tensors of numbers.

Graphs and devices know only tensors of numbers. Any other value is held in a few of those, which
are called its *parts*. Text is a `TensorType` whose dtype is `object`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

from flowengine.ops.sizes import Size
from flowengine.ops.text import TABLE, TEXT
from flowengine.ops.types import INT64, DType, TensorType, dtype_name


@dataclass(frozen=True)
class UnrankedType:
    """A tensor whose rank is not known at load. `dtype` is None if the file does not give it."""

    dtype: DType | None
    shape = quant = None

    def __repr__(self) -> str:
        return f"{'tensor' if self.dtype is None else dtype_name(self.dtype)}(...)"


class VaryingRankType(UnrankedType):
    """An output whose rank a branch decides. Its parts are its elements and its extents."""


@dataclass(frozen=True)
class SequenceType:
    """A list of arrays, which may differ in shape."""

    dtype: DType

    def __repr__(self) -> str:
        return f"list of {dtype_name(self.dtype)} arrays"


@dataclass(frozen=True)
class MapType:
    """A dict from integers or strings to numbers or strings."""

    key_dtype: DType
    value_dtype: DType

    def __repr__(self) -> str:
        return f"dict from {dtype_name(self.key_dtype)} to {dtype_name(self.value_dtype)}"


@dataclass(frozen=True)
class RecordsType:
    """A list with a dict for each row of a matrix. `keys` name the columns, if they are known."""

    row: MapType
    keys: tuple[int | str, ...] = ()

    def __repr__(self) -> str:
        return f"list of {self.row}"


@dataclass(frozen=True)
class OptionalType:
    """None, or a value of type `content`."""

    content: Tensorlike | SequenceType

    def __repr__(self) -> str:
        return f"optional {self.content}"


Tensorlike: TypeAlias = TensorType | UnrankedType
ValueType: TypeAlias = Tensorlike | SequenceType | MapType | RecordsType | OptionalType


def is_numeric(kind: ValueType) -> bool:
    """Whether it is a tensor of numbers, and so is its own only part."""
    return isinstance(kind, Tensorlike) and _part_count(kind) == 1


def is_sequence(kind: ValueType) -> bool:
    return isinstance(kind.content if isinstance(kind, OptionalType) else kind, SequenceType)


def output_parts(name: str, kind: ValueType) -> list[str]:
    """The names under which a graph gives an output's parts. The first keeps the output's name."""
    return [name, *(f"{name}<{number}>" for number in range(1, _part_count(kind)))]


def _part_count(kind: ValueType) -> int:
    match kind:
        case VaryingRankType():
            return 2
        case SequenceType():
            return 3
        case OptionalType():  # whether it is there, and then a sequence
            return 4
        case MapType(key, value):
            return 2 + (key == TEXT) + (value == TEXT)
    return 2 if isinstance(kind, Tensorlike) and kind.dtype == TEXT else 1


def input_parts(name: str, kind: ValueType, length: int = 0) -> dict[str, Tensorlike]:
    """The graph inputs that hold an input. A sequence has some for each of its `length` arrays."""
    if isinstance(kind, Tensorlike):
        if kind.dtype != TEXT:
            return {name: kind}
        table = f"{name}<table>"
        return {name: replace(kind, dtype=INT64), table: TensorType.of([f"{table}[0]"], TABLE)}
    members = members_of(name, kind, length).items()
    return {n: part for member in members for n, part in input_parts(*member).items()}


def members_of(name: str, kind: ValueType, length: int = 0) -> dict[str, Tensorlike]:
    """The tensors of numbers or of text that an input consists of."""
    match kind:
        case OptionalType(content):
            return members_of(name, content, length)
        case SequenceType(dtype):
            return {f"{name}[{number}]": UnrankedType(dtype) for number in range(length)}
        case MapType(key, value):
            dims = (Size.named(f"len({name})"),)
            return {
                f"{name}<keys>": TensorType(key, dims),
                f"{name}<values>": TensorType(value, dims),
            }
    assert isinstance(kind, Tensorlike), "records are only ever outputs"
    return {name: kind}
