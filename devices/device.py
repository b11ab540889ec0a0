"""The interface through which schedulers see every device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from flowengine.devices.cancellation import Cancellation
from flowengine.devices.gate import Gate
from flowengine.devices.memory import Buffer, BufferPool, Buffers, Location
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array

# A job runs on one request's buffers, and returns or raises only once the device has finished with
# them. Many threads may call it at once, each holding a slot of the job's queue.
Job: TypeAlias = Callable[[Buffers, Cancellation], None]


class Program(ABC):
    """A segment, compiled for all values of its named sizes."""

    def scratch(self, workload: Workload) -> Sequence[Value]:
        """Temporary tensors, for which the plan must find room while the workload runs."""
        return ()

    @abstractmethod
    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        """The job for one shape. `locations` has every tensor that is not a constant or a view."""


class Device(ABC):
    """A device that computes in host memory, unless it is a `DiscreteDevice`."""

    def __init__(self, name: str, description: str, slots: int) -> None:
        self.name = name
        self.description = description
        self.compute_queue = Gate("compute", slots)
        self.arenas = BufferPool(self.allocate)

    @abstractmethod
    def refusal(self, workload: Workload) -> str | None:
        """Why the device cannot run the workload, or None if it can."""

    @abstractmethod
    def compile(self, segments: Sequence[Sequence[Workload]]) -> Sequence[Program]:
        """A program for each of one model's segments."""

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer.on_host(nbytes)

    def close(self) -> None:
        """Frees threads and memory. No job is running, and none will start."""
        self.arenas.clear()

    def __repr__(self) -> str:
        return f"<device {self.name}: {self.description}>"


class DiscreteDevice(Device):
    """A device with memory of its own. Copies block, and have their own queues."""

    def __init__(self, name: str, description: str, slots: int) -> None:
        super().__init__(name, description, slots)
        self.upload_queue = Gate("upload", 1)
        self.download_queue = Gate("download", 1)

    @abstractmethod
    def upload(self, source: Array, target: Buffer, offset: int) -> None: ...

    @abstractmethod
    def download(self, source: Buffer, offset: int, target: Array) -> None: ...
