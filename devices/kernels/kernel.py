"""The interface of a kernel, a call of one, and the signature under which its code is cached."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.routines import Place
from flowengine.devices.kernels.target import Target
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Dim, Dims, Size, map_sizes
from flowengine.ops.types import DType


@dataclass(frozen=True)
class Kernel(ABC):
    """A description of a computation, divided into independent work items.

    A subclass is a frozen dataclass that says how many items there are, and emits the code for one.
    Its int fields are compiled in. Its `Size` fields become arguments, given at run time.
    """

    @property
    def has_bounded_indices(self) -> bool:
        """Whether no index comes from data, or exceeds a few times its sizes and tensors' lengths.

        A GPU may then compute the indices in 32 bits.
        """
        return False

    @property
    def rounds_to_int16(self) -> bool:
        """Whether it multiplies floats as 16-bit integers."""
        return False

    @property
    def reuses_earlier_items(self) -> bool:
        """Whether an item costs less after the one before it, so a thread should take many."""
        return False

    @property
    def group(self) -> int:
        """How many consecutive items must run together. The number of items is a multiple of it."""
        return 1

    def lanes(self, target: Target) -> int:
        return target.lanes

    @abstractmethod
    def items(self, target: Target) -> Dim: ...

    @abstractmethod
    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        """The code for one item."""

    def emit_items(self, k: Builder, items: Iterable[Var], pointers: Sequence[Pointer]) -> None:
        """`items` is a loop over consecutive items, or just one."""
        for item in items:
            self.emit(k, item, pointers)


@dataclass(frozen=True)
class Signature:
    """Everything that determines a kernel's code, and so the key for compiled code.

    Calls that differ only in named sizes have the same signature.
    """

    kernel: Kernel  # with placeholders for its sizes
    dtypes: tuple[DType, ...]
    halved: tuple[bool, ...]  # for each pointer, as are the dtypes
    argument_count: int
    is_shared: bool = False  # whether it is the form of a product that takes many requests' rows

    def set_arguments(self, k: Builder, arguments: Sequence[Var]) -> None:
        k.arguments = {_placeholder(number): value for number, value in enumerate(arguments)}

    def emit(
        self,
        k: Builder,
        pointers: Sequence[Pointer],
        arguments: Sequence[Var],
        items: Iterable[Var],
    ) -> None:
        self.set_arguments(k, arguments)
        k.lanes = self.kernel.lanes(k.target)
        self.kernel.emit_items(k, items, pointers)


class Call:
    """A kernel together with the tensors that it runs on. A workload lowers to a list of these."""

    def __init__(self, kernel: Kernel, *operands: Value | Place, work: Dim | None = None) -> None:
        """`work` is the call's share of its workload's arithmetic.

        By default a workload's last call has all of it, and each earlier one counts as a copy.
        """
        self.kernel, self.work = kernel, work
        self.places = tuple([Place(x) if isinstance(x, Value) else x for x in operands])

    def abstracted(self) -> tuple[Signature, Dims]:
        """Its signature, and the sizes that its code takes as arguments."""
        arguments: list[Size] = []

        def as_argument(size: Size) -> Size:
            arguments.append(size)
            return _placeholder(len(arguments) - 1)

        kernel = map_sizes(self.kernel, as_argument)
        dtypes = tuple(place.value.dtype for place in self.places)
        halved = tuple(place.value.type.is_halved for place in self.places)
        return Signature(kernel, dtypes, halved, len(arguments)), tuple(arguments)


def _placeholder(number: int) -> Size:
    return Size.named(f"argument{number}")
