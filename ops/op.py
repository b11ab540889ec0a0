"""The interface of an op: frozen attributes, a type rule and a NumPy definition."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from flowengine.ops.sizes import Dim, Sizes, evaluate, map_sizes, names_in
from flowengine.ops.types import Array, TensorType


@dataclass(frozen=True)
class Op:
    """A computation with its attributes: a rule for its result types, and a NumPy definition.

    It is abstract, but no `ABC`: that would make `isinstance` several times slower, and loading
    asks each op for its class dozens of times.
    """

    @property
    def name(self) -> str:
        return _snake_case(type(self).__name__)

    @abstractmethod
    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        """The output types. Raises ModelError if the inputs do not fit."""

    @abstractmethod
    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs by definition. The op must be bound, and must not change its inputs."""

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        """Roughly how many arithmetic operations or moved elements the op takes."""
        return sum(tensor.size for tensor in outputs)

    def permuted(self, order: Sequence[int]) -> Op | None:
        """The op that gives this one's result when it runs before `transpose(order)`, not after."""
        return None

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        """Those of `count` inputs that the output may overwrite, if it has the same extents.

        No element of one is read after the output's element at the same place has been written.
        """
        return ()

    @cached_property
    def size_names(self) -> frozenset[str]:
        """The named sizes in the op's attributes."""
        return frozenset(names_in(self))

    def bind(self, sizes: Sizes) -> Op:
        """The op with numbers in place of its named sizes."""
        return map_sizes(self, lambda size: evaluate(size, sizes)) if self.size_names else self


@dataclass(frozen=True)
class DeferredOp(Op):
    """An op that runs on the host, and whose result gives new named sizes their values."""

    defines: tuple[str, ...]

    @abstractmethod
    def sizes_from(self, outputs: Sequence[Array]) -> dict[str, int]:
        """The value of each name in `defines`."""


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
