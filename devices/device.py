"""The interface through which schedulers see every device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from flowengine.devices.buffers import Buffer, Buffers, Location
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.gate import Gate
from flowengine.devices.memory import Memory
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array

# A job runs on one request's buffers, and returns or raises only once the device has finished with
# them. Many threads may call it at once, each holding a slot of the job's queue.
Job: TypeAlias = Callable[[Buffers, Cancellation], None]

# Where each constant is on a device: a buffer, and a byte offset.
Constants: TypeAlias = Mapping[Value, tuple[Buffer, int]]
Store: TypeAlias = Callable[[Mapping[Value, Array]], Constants]


class Program(ABC):
    """A segment, compiled for all values of its named sizes."""

    def scratch(self, workload: Workload) -> Sequence[Value]:
        """Temporary tensors, for which the plan must find room while the workload runs."""
        return ()

    @abstractmethod
    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        """The job for one shape. `locations` has every tensor that is not a constant or a reshape.

        An output may lie on top of one of the op's `pointwise_inputs`. A Concat's inputs may lie
        within its output. A Slice's output may lie within its input, and then must not be written.
        """


class Device(ABC):
    def __init__(self, name: str, description: str, slots: int, memory: Memory) -> None:
        self.name = name
        self.description = description
        self.compute_queue = Gate("compute", slots)
        self.memory = memory

    @abstractmethod
    def refusal(self, workload: Workload) -> str | None:
        """Why the device cannot run the workload, or None if it can."""

    @abstractmethod
    def compile(self, segments: Sequence[Sequence[Workload]], store: Store) -> Sequence[Program]:
        """A program for each of one model's segments.

        `store` copies constants into the device's memory. Their `data` is gone after this call.
        """

    def close(self) -> None:  # noqa: B027
        """Stops the device's threads. No job is running, and none will start."""

    def __repr__(self) -> str:
        return f"<device {self.name}: {self.description}>"
