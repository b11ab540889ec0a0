"""Composite ops, which a device runs whole if it has a kernel, and otherwise as simpler ops."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from flowengine.ops.graph import Graph, Value
from flowengine.ops.op import Op
from flowengine.ops.types import Array


class AddOp(Protocol):
    """Adds an op of one output to the graph that a composite is being expanded into."""

    def __call__(self, op: Op, *inputs: Value) -> Value: ...


class Composite(Op):
    """An op that is defined by its expansion into ops that are not composite."""

    @abstractmethod
    def expand(self, add: AddOp, inputs: Sequence[Value]) -> list[Value]:
        """Adds the ops that compute the same, and returns their results."""

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        graph = Graph()

        def compute(op: Op, *operands: Value) -> Value:
            [result] = op.evaluate([_data(x) for x in operands])
            return graph.constant(result)

        return [_data(y) for y in self.expand(compute, [graph.constant(x) for x in inputs])]


def _data(constant: Value) -> Array:
    assert constant.data is not None
    return constant.data
