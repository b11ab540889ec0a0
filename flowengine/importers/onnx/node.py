"""The table of converters, and the node that a converter builds with.

A converter is a function of a `Node`, then the operator's inputs, then its attributes as keywords.
An attribute that it has no keyword for is refused, so none is ever ignored.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import numpy as np

from flowengine.importers.operands import SourceNode
from flowengine.layers.graph import Value
from flowengine.layers.terms import Term, record
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula
from flowengine.ops.movement import Reshape, Transpose
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim
from flowengine.ops.types import Array, DType

Converter: TypeAlias = Callable[..., Value | list[Value]]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


def converts(operator: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS[operator] = converter
        return converter

    return register


@dataclass(frozen=True)
class Node(SourceNode):
    opset: int
    output_count: int

    def add(self, op: Op, *inputs: Value, part: str = "") -> Value:
        """Adds a workload. `part` names one that only helps the node's main workload."""
        name = f"{self.name}/{part}" if part else self.name
        return cast(Value, self.graph.add(op, inputs, name, [self.name]).outputs[0])

    def apply(self, function: str, *operands: Value | float) -> Value:
        """Applies a scalar function. Numbers take the last tensor operand's dtype."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        return self.add(Elementwise(Formula.of(function, [v.dtype for v in values])), *values)

    def trace(self, function: Callable[..., Term], *values: Value) -> Value:
        """Applies a function of terms."""
        return self.add(record(function, values), *values)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        return self.add(Elementwise(Formula.of("cast", [x.dtype], dtype)), x)

    def constant(self, data: Array | float | Sequence[float], dtype: DType | None = None) -> Value:
        with np.errstate(over="ignore"):
            return self.graph.constant(np.asarray(data, dtype), name=self.name)

    def reshape(self, x: Value, dims: Iterable[Dim], part: str = "") -> Value:
        op = Reshape(tuple(dims))
        return x if op.dims == x.dims else self._rearrange(op, x, part)

    def transpose(self, x: Value, order: Iterable[int], part: str = "") -> Value:
        op = Transpose(tuple(order))
        return x if op.order == tuple(range(x.type.rank)) else self._rearrange(op, x, part)

    def _rearrange(self, op: Op, x: Value, part: str) -> Value:
        """Weights are rearranged at once, so that devices can pack them even without passes."""
        if x.data is None or op.size_names:
            return self.add(op, x, part=part)
        op.infer([x.type])
        return self.graph.constant(op.evaluate([x.data])[0], name=x.name)
