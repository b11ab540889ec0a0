"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from flowengine.engine import Model
from flowengine.importers.interface import Header
from flowengine.ops.types import DType, TensorType
from flowengine.ops.value_types import (
    MapType,
    OptionalType,
    RecordsType,
    SequenceType,
    Tensorlike,
    ValueType,
)

T = TypeVar("T")
Shape = list[int | str | None]

_ELEMENTS = {"float32": "float", "float64": "double", "object": "string"}


class _Copied(Generic[T]):
    """A field that gives each reader a copy. Programs change these, as ONNX Runtime lets them."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:  # which tells `dataclass` that there is no default
            raise AttributeError(self._name)
        value: T = vars(instance)[self._name]
        return copy.copy(value)

    def __set__(self, instance: object, value: T) -> None:
        vars(instance)[self._name] = value


@dataclass(frozen=True)
class NodeArg:
    """The name, type and shape of a model's input or output, as ONNX Runtime describes them."""

    name: str
    type: str
    shape: _Copied[Shape] = _Copied()

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class ModelMetadata:
    """The descriptive fields of an ONNX file, as `get_modelmeta` returns them."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: _Copied[dict[str, str]] = _Copied()


class Description(NamedTuple):
    """All that a session says of its model. Libraries ask for some of it before every run."""

    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable_initializers: list[NodeArg]
    metadata: ModelMetadata


def describe(model: Model, header: Header) -> Description:
    def described(types: Mapping[str, ValueType]) -> list[NodeArg]:
        return [_node_arg(name, kind, list(header.shapes[name])) for name, kind in types.items()]

    optional = model.optional_inputs
    defaulted = {name: kind for name, kind in optional.items() if isinstance(kind, Tensorlike)}
    types = {**model.inputs, **optional}
    inputs = {n: types[n] for n in header.shapes if n in types and n not in defaulted}
    version = 2**63 - 1 if header.version is None else header.version  # as ONNX Runtime has it
    metadata = ModelMetadata(*header[:5], version, dict(header.properties))
    return Description(described(inputs), described(model.outputs), described(defaulted), metadata)


def _node_arg(name: str, kind: ValueType, declared: Shape) -> NodeArg:
    """An open axis has the name that the file gives it, or None."""
    if not isinstance(kind, TensorType):
        return NodeArg(name, _type_name(kind), declared)
    names = declared + [None] * kind.rank
    shape = [e if isinstance(e, int) else n for e, n in zip(kind.shape, names, strict=False)]
    return NodeArg(name, _type_name(kind), shape)


def _type_name(kind: ValueType) -> str:
    match kind:
        case SequenceType(dtype):
            return f"seq(tensor({element_name(dtype)}))"
        case OptionalType(content):
            return f"optional({_type_name(content)})"
        case MapType(key, value):
            return f"map({element_name(key)},tensor({element_name(value)}))"
        case RecordsType(row):
            return f"seq({_type_name(row)})"
    return f"tensor({element_name(kind.dtype)})"


def element_name(dtype: DType | None) -> str:
    """ONNX's name, in lower case. It drops the suffix of a float that comes in only one form."""
    if dtype is None:
        return "undefined"
    return _ELEMENTS.get(dtype.name) or re.sub(r"_|(?<=e2m1|e2m3|e3m2|e8m0)fnu?", "", dtype.name)
