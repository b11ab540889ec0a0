"""The interface through which schedulers see every device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import Buffer, Buffers, Locations, Memory
from flowengine.devices.sync.cancellation import Flag
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.devices.sync.wait import Wait
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array
from flowengine.ops.value_types import ValueType

# A job runs on one request's buffers, and returns or raises only once the device has finished with
# them. Many threads may call it at once, each holding a slot of the job's queue. A simulated
# device's jobs are generators, which yield a Wait for the time that is to pass.
Job: TypeAlias = Callable[[Buffers, JobContext], Generator[Wait, None, None] | None]

# Where each constant is on a device: a buffer, and a byte offset.
Constants: TypeAlias = Mapping[Value, tuple[Buffer, int]]
# For each constant its data, or a function that writes the data into an array of its shape.
WeightSources: TypeAlias = dict[Value, Array | Callable[[Array], None]]
Store: TypeAlias = Callable[[WeightSources], Constants]  # which empties the dict as it goes

Routine: TypeAlias = Any  # a compiled workload, in the device's own form


class Library(ABC):
    """The code of some kernels. It is plain data, which is loaded into the process on first use."""

    @cached_property
    def kernels(self) -> Sequence[Any]:
        """What the device's programs call."""
        return self._load()

    def load(self) -> None:
        """Does that now. Raises DeviceError if the device refuses the code."""
        _ = self.kernels

    def unload(self) -> None:
        """Gives the loaded code back. No job may be running it."""
        vars(self).pop("kernels", None)

    @abstractmethod
    def _load(self) -> Sequence[Any]: ...


class Compilation(NamedTuple):
    """Some workloads' routines, and the code that they call."""

    routines: Mapping[Workload, Routine]
    library: Library | None = None
    in_int16: Sequence[Workload] = ()  # the float products that multiply 16-bit integers


class ModelOutline(NamedTuple):
    """A model that is about to be placed."""

    graph: Graph
    name: str
    number: int  # in the order of loading
    outputs: Mapping[str, ValueType]  # as its caller sees them
    carried: Mapping[Value, Value]  # inputs, and the outputs that they will be in the next run
    devices: Sequence[str]  # all the engine's


class Program(ABC):
    """A segment, compiled for all values of its named sizes."""

    tensors: Sequence[Value]  # all that it reads or writes, apart from constants and reshapes

    def scratch(self, workload: Workload) -> Sequence[Value]:
        """Temporary tensors, for which the plan must find room while the workload runs."""
        return ()

    @abstractmethod
    def bind(self, sizes: Sizes, locations: Locations) -> Job:
        """The job for one shape. `locations` are those of `tensors`. This must be quick.

        An output may lie on top of one of the op's `pointwise_inputs`. A Concat's inputs may lie
        within its output. A Slice's output may lie within its input, and then must not be written.
        """


class LockstepJob(ABC):
    """A job that is bound by reading weights, and can share that with its program's other jobs.

    It can also be called like any job. A request's position is in its context's `state`.
    """

    program: Program
    load: float  # its share of the most that one group should take on

    @abstractmethod
    def __call__(self, buffers: Buffers, context: JobContext) -> None: ...

    @abstractmethod
    def begin(self, buffers: Buffers, context: JobContext) -> None:
        """Puts a request at the first step."""

    @abstractmethod
    def lead(self, group: Sequence[JobContext], stop: Flag) -> None:
        """Runs the requests together. The first is this job's, and holds a slot of the queue.

        It returns soon after any is over or cancelled, the first is outranked, or `stop` goes up.
        It raises only for the first.
        """

    @abstractmethod
    def progress(self, state: Any) -> float:
        """The share of the weights that a request is past. Any thread may ask at any time.

        `state` is what `begin` put in its context, which the request's next job may replace.
        """

    @abstractmethod
    def is_over(self, context: JobContext) -> bool: ...

    @abstractmethod
    def conclude(self, context: JobContext) -> None:
        """Raises the error that a request has met, if any."""


class Device(ABC):
    """Something that compiles and runs workloads. It has a compute queue and a memory."""

    is_simulated = False
    is_plugin = False
    is_slow_to_compile = False
    runs_control = False  # whether it can run an If or a Loop as the steps of ops/inline.py
    uses_our_threads = False  # so that feeding other devices takes time from it
    allows_aliases = True  # whether a result may share bytes with an input, as `Program.bind` says
    # Rough times, which decide only whether some work is worth handing to another thread.
    seconds_per_workload = math.inf
    seconds_per_operation = 0.0

    def __init__(
        self, name: str, description: str, queue: PrioritySemaphore, memory: Memory
    ) -> None:
        self.name = name
        self.description = description
        self.compute_queue = queue
        self.memory = memory

    @property
    def identity(self) -> str:
        """All that the device's speed depends on."""
        return f"{self.description}, {self.compute_queue.slots} slots"

    @property
    def code_identity(self) -> str | None:
        """All that its routines and programs depend on, or None if they must not be cached."""
        return None

    @property
    def live_parts(self) -> Sequence[object]:
        """What its routines and programs may refer to, besides plain data."""
        return self, self.memory

    @abstractmethod
    def refusal(self, workload: Workload) -> str | None:
        """Why the device cannot run the workload, or None if it can."""

    @abstractmethod
    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        """None of them is a view. `store` copies constants into the device's memory."""

    @abstractmethod
    def link(self, routines: Sequence[Routine]) -> Program:
        """This is quick, so that one compilation serves any way of cutting a model."""

    def release_compiler(self) -> None:  # noqa: B027
        """Gives back the memory that only compiling needs. The device can still compile."""

    def study(self, model: ModelOutline) -> None:  # noqa: B027
        """Shows the device a whole model before it is placed. A simulated one needs that."""

    def seconds(self, workload: Workload, sizes: Sizes) -> float:
        """How long a simulated device takes. Real ones are measured."""
        raise NotImplementedError

    def self_test(self) -> None:
        """Raises DeviceError if the device has stopped working. The engine then stops using it.

        It is called after each failure on the device, while other jobs may be running. This version
        only copies a few bytes there and back.
        """
        buffer, sent = self.memory.allocate(8), np.arange(1, 9, dtype=np.uint8)
        self.memory.upload(sent, buffer, 0)
        self.memory.download(buffer, 0, received := np.zeros_like(sent))
        if (received != sent).any():
            raise DeviceError(f"{self.name}: its memory does not keep what is written to it")

    def close(self) -> None:  # noqa: B027
        """Stops the device's threads. No job is running, and none will start."""

    def __repr__(self) -> str:
        return f"<device {self.name}: {self.description}>"
