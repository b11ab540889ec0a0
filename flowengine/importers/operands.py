"""What importers share: reading the operands that decide shapes, and refusing operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from flowengine.layers.graph import Graph, Value
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.partial import PartialEvaluator
from flowengine.ops.shapes import ResolveShape, resolve_shape
from flowengine.ops.sizes import Dim, Dims, Size
from flowengine.ops.types import axis_in, require

# Formats give some operands as tensors in one version, and as attributes in another.
Integers: TypeAlias = Value | Sequence[int]


def unsupported_operators(nodes: Mapping[str, Sequence[str]], *advice: str) -> UnsupportedError:
    """Lists each operator with the names of its nodes."""
    lines = [f"  {kind}: {', '.join(map(repr, names))}" for kind, names in sorted(nodes.items())]
    return UnsupportedError("\n".join(["these operators are not supported:", *lines, *advice]))


@dataclass(frozen=True)
class SourceNode:
    """A node of the model that is being converted."""

    graph: Graph
    evaluator: PartialEvaluator
    name: str

    def dims(self, operand: Integers, what: str) -> list[Dim]:
        """An operand that must follow from the model's constants and its inputs' shapes."""
        if not isinstance(operand, Value):
            return list(operand)
        require(operand.dtype.kind == "i", f"{what} must be integers, got {operand.dtype}")
        known = self.evaluator.known(operand)
        if known is None:
            raise UnsupportedError(
                f"{what} must follow from constants and shapes by integer arithmetic, "
                "not from input data"
            )
        return list(known.ravel().tolist())

    def integers(self, operand: Integers, what: str) -> list[int]:
        dims = self.dims(operand, what)
        numbers = [dim for dim in dims if isinstance(dim, int)]
        if len(numbers) < len(dims):
            raise UnsupportedError(f"{what} that vary with the input shapes are not supported")
        return numbers

    def axes(self, operand: Integers, rank: int) -> list[int]:
        axes = [axis_in(axis, rank) for axis in self.integers(operand, "axes")]
        require(len(set(axes)) == len(axes), f"axes {axes} name one axis twice")
        return axes

    def number(self, value: Value) -> float | None:
        """The value's only element, if it has just one and that is constant."""
        known = self.evaluator.known(value) if value.type.size == 1 else None
        return None if known is None or known.dtype == object else known.item()

    def reshape_target(self, x: Value, shape: Value, zero_copies: bool) -> Dims:
        """The extents that `shape` gives to `x`. Those that depend on data get new names."""
        if self.evaluator.known(shape) is not None:
            return resolve_shape(x.dims, self.dims(shape, "sizes"), zero_copies)
        rank = shape.type.size
        if not isinstance(rank, int):
            raise UnsupportedError("a result whose rank varies is not supported")
        op = ResolveShape(self.graph.new_sizes(self.name, rank), x.dims, zero_copies)
        self.graph.add(op, [shape], f"{self.name}/shape", [self.name])
        return tuple(map(Size.named, op.defines))
