"""What a graph takes for granted about its inputs' sizes.

A rank, or the size of a kernel, must be a number when a graph is built. Where a model lets one
depend on its input shapes, the graph is built for an example of those, and notes what it relied on.
A request that breaks such an assumption is the example for another graph.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

from flowengine.ops.errors import UnsupportedError
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Dim, Sizes, evaluate, names_in

# Without an example, each size is taken to be this: large enough that no layer shrinks it to 1.
USUAL_SIZE = 1 << 12


# The Squeezes with no axes that drop some because of data: each node's name, and those axes.
# `CacheNotFull.KEY` may be among the names.
Squeezed: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]


class NeedsExample(UnsupportedError):
    """The graph cannot be built until the shapes of a request are known."""


class Assumptions:
    """Size expressions over a graph's inputs, each with the value that the graph was built for."""

    def __init__(self, inputs: Mapping[str, Value]) -> None:
        self.values: dict[Dim, int] = {}
        self.example: Sizes | None = None  # of the sizes, which whoever reads a model may give
        self.squeezed: Squeezed = ()  # likewise
        self.checks_data = False  # whether a run may raise RankChanged
        self._inputs = inputs

    def covers(self, dim: Dim) -> bool:
        """Whether the inputs' shapes alone decide it."""
        return names_in(dim) <= names_in(tuple(value.dims for value in self._inputs.values()))

    def likely(self, dim: Dim, usual: int | None = None) -> int:
        """Assumes its value in the example, or without one `usual`, or its value at usual sizes."""
        if isinstance(dim, int):
            return dim
        if self.example is None and usual is not None:
            return self.values.setdefault(dim, usual)
        sizes = defaultdict(lambda: USUAL_SIZE) if self.example is None else self.example
        return self.values.setdefault(dim, evaluate(dim, sizes))

    def exact(self, dim: Dim, problem: str) -> int:
        """Assumes its value in the example. `problem` is the error if that cannot be done."""
        if not isinstance(dim, int):
            if not self.covers(dim):
                raise UnsupportedError(problem)
            if self.example is None:
                raise NeedsExample(problem)
        return self.likely(dim)
