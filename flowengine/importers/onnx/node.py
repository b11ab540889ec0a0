"""The table of converters, and the node that a converter builds with.

A converter is a function of a `Node`, then the operator's inputs, then its attributes as keywords.
An attribute that it has no keyword for is refused, so none is ever ignored.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, TypeAlias, TypeVar

from flowengine.importers.operands import SourceNode
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import constant
from flowengine.layers.graph import Value
from flowengine.layers.narrow_weights import NarrowMatrix
from flowengine.layers.sequences import TensorSequence
from flowengine.layers.structures import Map
from flowengine.layers.text import AnyTensor, Text
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import (
    FLOAT16,
    FLOAT32,
    Array,
    DType,
    is_small_type,
    require,
)

Converter: TypeAlias = Callable[..., Any]  # gives one result, or a list
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
_KINDS = {TensorSequence: "a sequence", Map: "a map", Text: "text", AnyTensor: "a tensor"}


def converts(*operators: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def check_call(converter: Converter, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    """An input may be left out, or be text or a structure, only if the converter takes that."""
    _check_classes(converter, tuple(map(type, inputs)), tuple(attributes))


@functools.lru_cache(maxsize=1024)  # since a model calls a converter in few ways
def _check_classes(
    converter: Converter, inputs: tuple[type, ...], attributes: tuple[str, ...]
) -> None:
    _, *parameters = inspect.signature(converter).parameters.values()
    passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)  # to one that does refuse them
    if not passes_on and (unknown := set(attributes) - {p.name for p in parameters}):
        raise UnsupportedError(f"attribute {min(unknown)!r} is not supported")
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    rest = [p for p in parameters if p.kind is p.VAR_POSITIONAL]
    if not rest:
        require(len(inputs) <= len(positional), f"it takes at most {len(positional)} inputs")
    for parameter, x in zip(positional, itertools.chain(inputs, itertools.repeat(NoneType))):  # noqa: B905
        is_missing = x is NoneType and parameter.annotation is Value
        require(not is_missing, f"input {parameter.name!r} is missing")
    others = itertools.product(rest, dict.fromkeys(inputs[len(positional) :]))
    for parameter, x in (*zip(positional, inputs, strict=False), *others):
        if parameter.annotation in (Value, Value | None) and not issubclass(x, Value | None):
            raise UnsupportedError(f"input {parameter.name!r} must be a tensor of numbers")
        if kind := _KINDS.get(parameter.annotation):
            require(issubclass(x, parameter.annotation), f"input {parameter.name!r} must be {kind}")
        if issubclass(x, Text) and not _takes_text(parameter.annotation):
            raise UnsupportedError(f"input {parameter.name!r} cannot be text")


def _takes_text(annotation: Any) -> bool:
    return annotation in (Any, Text) or Text in typing.get_args(annotation)


def is_narrow_float(dtype: DType) -> bool:
    return dtype == FLOAT16 or (is_small_type(dtype) and "float" in dtype.name)


def in_float32(converter: C) -> C:
    """Lets a converter see narrow floats as float32, and rounds its results.

    From one such converter to the next, a result passes unrounded, as it does in ONNX Runtime.
    """

    @functools.wraps(converter)
    def convert(node: Node, *inputs: Value | None, **attributes: Any) -> Any:
        result = converter(
            node, *(x if x is None else node.unrounded(x) for x in inputs), **attributes
        )
        dtype = typing.cast(Value, inputs[0]).dtype

        def narrowed(y: Value) -> Value:
            return node.rounded(y, dtype) if y.dtype == FLOAT32 and is_narrow_float(dtype) else y

        return narrowed(result) if isinstance(result, Value) else list(map(narrowed, result))

    return typing.cast(C, convert)


@dataclass(frozen=True)
class Codes:
    """The quantized tensor that a float tensor was dequantized from.

    The scale and the zero point are shaped to broadcast against it.
    """

    codes: Value
    scale: Value
    zero_point: Value


@dataclass(frozen=True)
class Origins:
    """Where converted values came from, so that a later converter can use the source instead.

    `codes` has the quantized form of each dequantized value. `floats` has the float32 value that
    each narrow float was rounded from. `weights` has the codes and the block size of each
    dequantized constant matrix, and `matrices` the form in which products read it. `tied` names
    the scales that both a lookup and a product read, and `blocks` has the latest matrix of each
    shape that they read, with the arrays that it was made from.
    """

    codes: dict[Value, Codes] = field(default_factory=dict)
    floats: dict[Value, Value] = field(default_factory=dict)  # before they were rounded
    weights: dict[Value, tuple[Codes, int]] = field(default_factory=dict)
    matrices: dict[tuple[Value, bool], NarrowMatrix | None] = field(default_factory=dict)
    probabilities: set[Value] = field(default_factory=set)  # the results of Softmax
    tied: frozenset[str] = frozenset()
    blocks: dict[object, tuple[NarrowMatrix, Sequence[Array]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Node(SourceNode):
    """The ONNX node that is being converted."""

    opset: int
    output_count: int
    origins: Origins
    rounds: tuple[Value, ...] = ()  # the iteration number of each enclosing loop
    assumes_branches: bool = False  # whether shapes may choose an If's branch for the whole graph

    def unrounded(self, x: Value) -> Value:
        """A narrow float as float32: the one that it was rounded from, if there is one."""
        return self.origins.floats.get(x) or wide(x) if is_narrow_float(x.dtype) else x

    def rounded(self, y: Value, dtype: DType) -> Value:
        narrow = cast(y, dtype)
        if y.dtype == FLOAT32 and is_narrow_float(dtype):
            self.origins.floats[narrow] = y
        return narrow

    def constant(self, data: Array | float | Sequence[float], dtype: DType | None = None) -> Value:
        return constant(self.graph, data, dtype)
