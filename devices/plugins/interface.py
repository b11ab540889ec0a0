"""What the maker of a device sees. All of it is public, as `flowengine.plugins`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, DType


@dataclass(frozen=True, eq=False)
class Operand:
    """An input or output of a workload. In `shape`, None is an axis that differs between runs."""

    shape: tuple[int | None, ...]
    dtype: DType
    _read: Callable[[], Array] | None = field(default=None, repr=False)

    @property
    def is_constant(self) -> bool:
        return self._read is not None

    def read(self) -> Array:
        """A copy of a constant's values. Call it only during `refusal` or `compile`."""
        if self._read is None:
            raise InputError("only a constant operand can be read")
        return self._read()


@dataclass(frozen=True, eq=False)
class Step:
    """A scalar function that is applied to each element, and gives a result of `dtype`.

    `operands` are positions in a list of values: the workload's inputs, then its op's result unless
    that is "elementwise", then each step's. The function "constant" has none, and gives `value`.
    """

    function: str
    operands: tuple[int, ...]
    dtype: DType
    value: Any = None


@dataclass(frozen=True, eq=False)
class Workload:
    """One op of an optimised model, with the elementwise `steps` that are fused after it."""

    name: str
    op: str
    attributes: Mapping[str, Any]
    steps: tuple[Step, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    _evaluate: Callable[[Sequence[Array]], list[Array]] = field(repr=False)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """The right outputs for these arrays, computed slowly with NumPy."""
        return self._evaluate(inputs)


@dataclass(frozen=True, eq=False)
class Region:
    """A C-contiguous tensor in a device's own memory. It starts `offset` bytes into the block."""

    block: Any
    offset: int
    shape: tuple[int, ...]
    dtype: DType


class Memory(ABC):
    """A device's own memory. Any threads may call it at once, even while a kernel runs.

    `data` is always a flat array of uint8, and a copy returns only once it is done.
    """

    # In bytes, if they are known. Requests that need more go to other devices.
    largest: int | None = None  # one block
    capacity: int | None = None  # all blocks together

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A new block, as any object. Raises MemoryError if there is no room."""

    @abstractmethod
    def free(self, block: Any) -> None:
        """Takes back a block that nothing uses any more."""

    @abstractmethod
    def upload(self, data: Array, block: Any, offset: int) -> None:
        """Copies `data` into the block, from byte `offset` on."""

    @abstractmethod
    def download(self, block: Any, offset: int, data: Array) -> None:
        """Fills `data` from the block, from byte `offset` on."""


# Takes the inputs and the outputs: NumPy arrays, or `Region`s if the device has a `memory`.
Kernel: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], object]


class Device(ABC):
    """The base class of a device that another package provides."""

    name: str  # lower-case letters, digits and underscores
    description = ""  # of the hardware, for people
    # It must change whenever the device's refusals or speed do. With None, no model is cached.
    version: str | None = None
    memory: Memory | None = None  # None if its kernels work in the host's memory

    @abstractmethod
    def refusal(self, workload: Workload) -> str | None:
        """None if the device can run the workload. Otherwise what it lacks, as "no groups"."""

    @abstractmethod
    def compile(self, workload: Workload) -> Kernel:
        """The function that runs a workload, at any extents of its open axes.

        It fills the outputs, which overlap nothing, and returns only once the device has finished.
        An engine calls one kernel at a time, from any thread, and may compile others meanwhile.
        """

    def self_test(self) -> None:  # noqa: B027
        """Raises if the hardware has stopped working. The engine then stops using the device.

        It is called after a failure, from any thread, and perhaps while a kernel runs.
        """

    def close(self) -> None:  # noqa: B027
        """Lets go of the hardware. An engine calls it if it opened the device by name."""
