"""The table of converters, and the node that a converter builds with.

A converter is a function of a `Node`, then the operator's inputs, then its attributes as keywords.
An attribute that it has no keyword for is refused, so none is ever ignored.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from flowengine.importers.operands import SourceNode
from flowengine.layers.graph import Value
from flowengine.layers.terms import Term, record
from flowengine.ops.deferred import Declared, DynamicHostOp
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.host import HostFunction, refusing_odd_data
from flowengine.ops.movement import Broadcast, Cut, Reshape, Slice, Transpose, axis_last, inverse
from flowengine.ops.op import Op
from flowengine.ops.shapes import Iota, Shape
from flowengine.ops.sizes import Dim
from flowengine.ops.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT64,
    Array,
    DType,
    TensorType,
    compute_dtype,
    is_small_type,
    require,
)

Converter: TypeAlias = Callable[..., Any]  # gives one result, or a list
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
_signature = functools.cache(inspect.signature)


def converts(*operators: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def check_call(converter: Converter, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    """An input may be left out only if the converter takes None for it."""
    _, *parameters = _signature(converter).parameters.values()
    passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)  # to one that does refuse them
    if not passes_on and (unknown := attributes.keys() - {p.name for p in parameters}):
        raise UnsupportedError(f"attribute {min(unknown)!r} is not supported")
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        require(len(inputs) <= len(positional), f"it takes at most {len(positional)} inputs")
    for parameter, x in zip(positional, itertools.chain(inputs, itertools.repeat(None))):  # noqa: B905
        is_missing = x is None and parameter.annotation is Value
        require(not is_missing, f"input {parameter.name!r} is missing")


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
        dtype = cast(Value, inputs[0]).dtype

        def narrowed(y: Value) -> Value:
            return node.rounded(y, dtype) if y.dtype == FLOAT32 and is_narrow_float(dtype) else y

        return narrowed(result) if isinstance(result, Value) else list(map(narrowed, result))

    return cast(C, convert)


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
    each narrow float was rounded from.
    """

    codes: dict[Value, Codes] = field(default_factory=dict)
    floats: dict[Value, Value] = field(default_factory=dict)  # before they were rounded


@dataclass(frozen=True)
class Node(SourceNode):
    """The ONNX node that is being converted, with helpers that add its workloads to the graph."""

    opset: int
    output_count: int
    origins: Origins
    rounds: tuple[Value, ...] = ()  # the iteration number of each enclosing loop
    copies: int = 1  # how many copies of it the unrolling of those loops makes

    def in_round(self, number: Value) -> Node:
        return replace(self, rounds=(*self.rounds, number))

    def add(self, op: Op, *inputs: Value, part: str = "") -> Value:
        """Adds a workload. `part` names one that only helps the node's main workload."""
        return self.add_all(op, *inputs, part=part)[0]

    def add_all(self, op: Op, *inputs: Value, part: str = "") -> list[Value]:
        name = f"{self.name}/{part}" if part else self.name
        return cast(list[Value], list(self.graph.add(op, inputs, name, [self.name]).outputs))

    def apply(self, function: str, *operands: Value | float) -> Value:
        """Applies a scalar function. Numbers take the last tensor operand's dtype."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        if function == "where":
            return self.trace(lambda condition, a, b: a.where(condition, b), *values)
        return self.compute(lambda first, *others: first.call(function, *others), *values)

    def compute(self, function: Callable[..., Term], *values: Value) -> Value:
        """Like `trace`, but narrow types are widened for it, and its result is narrowed again."""

        def formula(*terms: Term) -> Term:
            y = function(*(term.cast(_wide(term.dtype)) for term in terms))
            return y if y.dtype == BOOL else y.cast(values[0].dtype)

        return self.trace(formula, *values)

    def trace(self, function: Callable[..., Term], *values: Value) -> Value:
        """Applies a function of terms."""
        return self.add(record(function, values), *values)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if is_small_type(dtype) and is_small_type(x.dtype):  # NumPy has no direct way
            x = self.wide(x)
        return self.rearrange(record(lambda term: term.cast(dtype), [x]), x)

    def wide(self, x: Value) -> Value:
        """In a dtype that arithmetic is done in."""
        return self.cast(x, _wide(x.dtype))

    def unrounded(self, x: Value) -> Value:
        """A narrow float as float32: the one that it was rounded from, if there is one."""
        return self.origins.floats.get(x) or self.wide(x) if is_narrow_float(x.dtype) else x

    def rounded(self, y: Value, dtype: DType) -> Value:
        narrow = self.cast(y, dtype)
        if y.dtype == FLOAT32 and is_narrow_float(dtype):
            self.origins.floats[narrow] = y
        return narrow

    def constant(self, data: Array | float | Sequence[float], dtype: DType | None = None) -> Value:
        with np.errstate(over="ignore"):
            return self.graph.constant(np.asarray(data, dtype), name=self.name)

    def settled(self, x: Value) -> Value:
        """As a constant, if it follows from constants."""
        data = self.array(x)
        return x if data is None or x.data is not None else self.constant(data)

    def full(self, dims: Iterable[Dim], fill: float, dtype: DType) -> Value:
        return self.add(Broadcast(tuple(dims)), self.constant(fill, dtype))

    def size(self, dim: Dim, dtype: DType = INT64) -> Value:
        """A size as a scalar tensor."""
        if isinstance(dim, int):
            return self.constant(dim, dtype)
        return self.cast(self.reshape(self.add(Shape((dim,))), ()), dtype)

    def positions(self, count: Dim, trailing: int = 0, dtype: DType = INT64) -> Value:
        """0, 1, 2 and so on, along an axis that has `trailing` more after it."""
        return self.reshape(self.cast(self.add(Iota(count)), dtype), (count, *[1] * trailing))

    def reshape(self, x: Value, dims: Iterable[Dim], part: str = "") -> Value:
        op = Reshape(tuple(dims))
        return x if op.dims == x.dims else self.rearrange(op, x, part)

    def transpose(self, x: Value, order: Iterable[int], part: str = "") -> Value:
        op = Transpose(tuple(order))
        return x if op.order == tuple(range(x.type.rank)) else self.rearrange(op, x, part)

    def cut(self, x: Value, cuts: Mapping[int, Cut], part: str = "") -> Value:
        return self.rearrange(Slice.of(x.dims, cuts), x, part)

    def reverse(self, x: Value, *axes: int) -> Value:
        return self.cut(x, {axis: (x.dims[axis] - 1, -1, x.dims[axis]) for axis in axes})

    def pick(self, x: Value, axis: int, position: int) -> Value:
        """One entry along an axis, without that axis."""
        entry = self.cut(x, {axis: (position, 1, 1)})
        return self.reshape(entry, x.dims[:axis] + x.dims[axis + 1 :])

    def along(self, x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
        """Applies `function` with `axis` moved to the end."""
        order = axis_last(x.rank, axis)
        y = function(self.transpose(x, order, "to_last"))
        return self.transpose(y, inverse(order), "from_last")

    def rearrange(self, op: Op, x: Value, part: str = "") -> Value:
        """Weights are rearranged at once, so that devices can pack them even without passes."""
        if x.data is None or op.size_names:
            return self.add(op, x, part=part)
        op.infer([x.type])
        with np.errstate(all="ignore"):
            [data] = op.evaluate([x.data])
        data.flags.writeable = False  # or the graph would copy it
        return self.graph.constant(data, name=x.name)

    def on_host(
        self,
        label: str,
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[Value],
        results: Sequence[Declared | TensorType],
        is_pure: bool = True,
        library: str | None = None,
    ) -> list[Value]:
        """Calls `function(*arrays)`. A string among the extents is one that only the call tells."""

        def call(arrays: Sequence[Array]) -> list[Array]:
            with refusing_odd_data():
                found = zip(function(*arrays), results, strict=True)
                return [np.asarray(y).astype(result.dtype, copy=False) for y, result in found]

        labels = list(dict.fromkeys(d for r in results for d in r.dims if isinstance(d, str)))
        if not labels:
            types = tuple(TensorType.of(result.dims, result.dtype) for result in results)
            return self.add_all(HostFunction(label, call, types, is_pure, library), *inputs)
        arrays = [array for array in map(self.array, inputs) if array is not None]
        if is_pure and len(arrays) == len(inputs):
            return list(map(self.constant, call(arrays)))
        names = dict(zip(labels, self.graph.new_sizes(self.name, len(labels)), strict=True))
        declared = tuple(
            Declared(r.dtype, tuple(names[d] if isinstance(d, str) else d for d in r.dims))
            for r in results
        )
        return self.add_all(
            DynamicHostOp(tuple(names.values()), declared, label, call, library), *inputs
        )


def _wide(dtype: DType) -> DType:
    if is_small_type(dtype):
        return FLOAT32 if is_narrow_float(dtype) else np.dtype("int32")
    return compute_dtype(dtype)
