"""What the importers share: reading operands that decide shapes, and refusing operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from flowengine.layers.data_sizes import reshaped_at, signed_at, sizes_at
from flowengine.layers.graph import Graph, Value
from flowengine.layers.known import known_array, known_elements
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.shapes import resolve_shape
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import axis_in, require

# Formats give some operands as tensors in one version, and as attributes in another.
Integers: TypeAlias = Value | Sequence[int]

_MOST_SIZES = 4096  # that one operand may give from data; a damaged file can declare billions


def unsupported_operators(nodes: Mapping[str, Sequence[str]], *advice: str) -> UnsupportedError:
    """Lists each operator with the names of its nodes."""
    lines = [f"  {kind}: {', '.join(map(repr, names))}" for kind, names in sorted(nodes.items())]
    return UnsupportedError("\n".join(["these operators are not supported:", *lines, *advice]))


@dataclass(frozen=True)
class SourceNode:
    """A node of the model file, during its conversion. Each importer's `Node` extends it.

    Its methods read operands such as shapes and axes: at load where they follow from constants and
    input shapes, and otherwise through a deferred op that gives them new named sizes in each run.
    """

    graph: Graph
    name: str

    def is_known(self, operand: Integers | None) -> bool:
        """Whether it follows from the model's constants and its inputs' shapes."""
        return not isinstance(operand, Value) or known_elements(operand) is not None

    def is_fixed(self, operand: Integers | None) -> bool:
        """Whether it follows from the model's constants alone."""
        return not isinstance(operand, Value) or known_array(operand) is not None

    def dims(self, operand: Integers, what: str) -> list[Dim]:
        """Reads an operand that must be known at load, as numbers or symbolic sizes."""
        if not isinstance(operand, Value):
            return list(operand)
        require(operand.dtype.kind == "i", f"{what} must be integers, got {operand.dtype}")
        known = known_elements(operand)
        if known is None:
            raise UnsupportedError(
                f"{what} must follow from constants and shapes by integer arithmetic, "
                "not from input data"
            )
        return list(known.ravel().tolist())

    def extents(self, operand: Integers, what: str) -> list[Dim]:
        """Reads non-negative numbers. Each that depends on data becomes a new named size."""
        if not isinstance(operand, Value) or self.is_known(operand):
            return self.dims(operand, what)
        given = self._elements(operand, what)
        gaps = [position for position, element in enumerate(given) if element is None]
        read = sizes_at(operand, gaps)
        self.graph.evaluator.assume(operand, _filled(given, read))
        return _filled(given, read)

    def signed(self, operand: Integers, what: str) -> list[Dim]:
        """Reads signed numbers. Each that depends on data becomes a difference of two sizes."""
        if not isinstance(operand, Value) or self.is_known(operand):
            return self.dims(operand, what)
        given = self._elements(operand, what)
        gaps = [position for position, element in enumerate(given) if element is None]
        return _filled(given, signed_at(operand, gaps))

    def length(self, operand: Integers, what: str) -> int:
        """How many numbers an operand has, where that decides a rank or a count of axes."""
        if not isinstance(operand, Value):
            return len(operand)
        require(operand.dtype.kind in "if", f"{what} must be numbers, got {operand.dtype}")
        problem = f"the number of {what} must be fixed, got {operand.type}"
        return self.graph.assumptions.exact(operand.type.size, problem)

    def integers(self, operand: Integers, what: str) -> list[int]:
        problem = f"{what} must be fixed"
        return [self.graph.assumptions.exact(dim, problem) for dim in self.dims(operand, what)]

    def axes(self, operand: Integers, rank: int) -> list[int]:
        axes = [axis_in(axis, rank) for axis in self.integers(operand, "axes")]
        require(len(set(axes)) == len(axes), f"axes {axes} name one axis twice")
        return axes

    def reshape_target(self, x: Value, shape: Value, zero_copies: bool) -> Dims:
        """The extents that `shape` gives to `x`. Those that depend on data get new names."""
        if self.is_known(shape):
            return resolve_shape(x.dims, self.dims(shape, "sizes"), zero_copies)
        given = [None if n in (0, -1) else n for n in self._elements(shape, "sizes")]
        gaps = [position for position, element in enumerate(given) if element is None]
        return tuple(_filled(given, reshaped_at(x.dims, shape, gaps, zero_copies)))

    def _elements(self, value: Value, what: str) -> list[Dim | None]:
        require(value.dtype.kind == "i", f"{what} must be integers, got {value.dtype}")
        length, partly = self.length(value, what), self.graph.evaluator.partly_known(value)
        require(length <= _MOST_SIZES, f"{length} {what} are too many")
        return [None] * length if partly is None else list(partly.ravel().tolist())


def _filled(given: Sequence[Dim | None], gaps: Sequence[Dim]) -> list[Dim]:
    fillers = iter(gaps)
    return [next(fillers) if element is None else element for element in given]
