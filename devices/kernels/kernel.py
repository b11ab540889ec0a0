"""Kernels, their calls, and the signatures by which compiled code is shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowengine.devices.kernels.language import Builder, Pointer, Target, Var
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Dim, Size, map_sizes
from flowengine.ops.types import DType


@dataclass(frozen=True)
class Kernel(ABC):
    """Work that is cut into independent items.

    A field that is an int is compiled in. One that is a `Size` becomes an argument.
    """

    @property
    def group(self) -> int:
        """How many neighbouring items must run together. It divides their number."""
        return 1

    def lanes(self, target: Target) -> int:
        return target.lanes

    @abstractmethod
    def items(self, target: Target) -> Dim: ...

    @abstractmethod
    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        """The code for one item."""


class Place(NamedTuple):
    """A pointer into a tensor."""

    value: Value
    offset: Dim = 0  # in elements


@dataclass(frozen=True)
class Signature:
    """All that decides a kernel's code. Calls that differ only in named sizes share one."""

    kernel: Kernel  # with placeholders for its sizes
    dtypes: tuple[DType, ...]
    halved: tuple[bool, ...]  # for each pointer, as are the dtypes
    argument_count: int

    def emit(
        self,
        k: Builder,
        pointers: Sequence[Pointer],
        arguments: Sequence[Var],
        items: Iterable[Var],
    ) -> None:
        """`items` is the loop over the items, or just one."""
        k.arguments = {_placeholder(number): value for number, value in enumerate(arguments)}
        k.lanes = self.kernel.lanes(k.target)
        for item in items:
            self.kernel.emit(k, item, pointers)


class Call:
    def __init__(self, kernel: Kernel, *operands: Value | Place, work: Dim | None = None) -> None:
        """Without `work`, a workload's last call has all of it, and each other is like a copy."""
        self.kernel, self.work = kernel, work
        self.places = [Place(x) if isinstance(x, Value) else x for x in operands]
        self.arguments: list[Size] = []
        dtypes = tuple(place.value.dtype for place in self.places)
        halved = tuple(place.value.type.is_halved for place in self.places)
        abstract = map_sizes(kernel, self._abstract)
        self.signature = Signature(abstract, dtypes, halved, len(self.arguments))

    def _abstract(self, size: Size) -> Size:
        self.arguments.append(size)
        return _placeholder(len(self.arguments) - 1)


def _placeholder(number: int) -> Size:
    return Size.named(f"argument{number}")
