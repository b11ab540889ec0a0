"""A device that computes real results, but takes the time that it is told to."""

import math
import random
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from flowengine.devices.device import Compilation, Device, Job, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import Buffer, Buffers, Data, DeviceArray, Locations, Memory
from flowengine.devices.reference import Evaluation, Interpreter, evaluations
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Workload
from flowengine.ops.sizes import Sizes


@dataclass(frozen=True)
class SimulatedDevice:
    """Describes a device for an engine's `devices`. Any number of engines may use one.

    `seconds` is a workload's duration: a number, or a function of the workload. With `bandwidth`,
    in bytes a second, the device has memory of its own. `supports` and `fail` are predicates on a
    workload; `fail` is asked at each execution, and true raises DeviceError in that request alone.
    With `seed`, each execution takes a random multiple of its duration, from 0.1 to 10.
    """

    name: str
    _: KW_ONLY
    seconds: float | Callable[[Workload], float]
    supports: Callable[[Workload], bool] | None = None
    bandwidth: float | None = None
    fail: Callable[[Workload], bool] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name in ("", "reference", "host"):
            raise InputError(f"a simulated device cannot be named {self.name!r}")
        if not callable(self.seconds):
            _duration(self.seconds)
        if not (
            self.bandwidth is None or (isinstance(self.bandwidth, Real) and self.bandwidth > 0)
        ):
            raise InputError(f"bandwidth must be bytes a second, or None, got {self.bandwidth!r}")
        if not all(each is None or callable(each) for each in (self.supports, self.fail)):
            raise InputError("supports and fail must be functions of a workload, or None")


def _duration(seconds: Any) -> float:
    if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
        raise InputError(f"a duration must be a number of seconds, got {seconds!r}")
    return float(seconds)


class Simulator(Device):
    """The device that an engine makes from a `SimulatedDevice`."""

    is_simulated = True

    def __init__(self, spec: SimulatedDevice) -> None:
        name, queue = spec.name, PrioritySemaphore("compute", 1, preemptive=True)
        memory = Memory(name) if spec.bandwidth is None else _OwnMemory(name, spec.bandwidth)
        super().__init__(name, "simulated", queue, memory)
        self._spec = spec

    def refusal(self, workload: Workload) -> str | None:
        supports = self._spec.supports
        is_supported = workload.is_view or supports is None or supports(workload)
        return None if is_supported else f"no support for {workload.op.name}"

    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        return evaluations(workloads, store)

    def link(self, routines: Sequence[Evaluation]) -> Program:
        return _Program(self, routines)

    def seconds(self, workload: Workload) -> float:
        seconds = self._spec.seconds
        return _duration(seconds(workload) if callable(seconds) else seconds)

    def take_time(self, workload: Workload, request: int) -> Iterator[float]:
        seconds, spec = self.seconds(workload), self._spec
        if spec.seed is not None:  # the same in whatever order the requests run
            chance = random.Random(f"{spec.seed} {self.name} {request} {workload.name}")
            seconds *= 10 ** chance.uniform(-1, 1)
        yield seconds
        if spec.fail and spec.fail(workload):
            raise DeviceError(f"{self.name}: simulated failure in {workload.name!r}")


class _Program(Interpreter):
    """Takes each workload's time before it evaluates it, and can be overtaken between two."""

    def __init__(self, device: Simulator, routines: Sequence[Evaluation]) -> None:
        super().__init__(routines)
        self._device = device

    def bind(self, sizes: Sizes, locations: Locations) -> Job:
        places = self.places(locations)

        def run(buffers: Buffers, context: JobContext) -> Generator[float, None, None]:
            remaining = context.state = context.state or deque(self._routines)
            while remaining:
                routine, start = remaining.popleft(), context.clock()
                try:
                    yield from self._device.take_time(routine.workload, context.rank.number)
                    routine.run(sizes, places, buffers)
                finally:
                    if context.timings is not None:
                        context.timings.append(Timing(routine.workload, start, context.clock()))
                if context.outranked[0]:
                    break
            context.is_finished = not remaining

        return run


class _OwnMemory(Memory):
    """Host memory that acts as a discrete device's, so that tensors must be copied to it."""

    def __init__(self, name: str, bandwidth: float) -> None:
        super().__init__(name)
        self.isolation = f"{name} has memory of its own"
        self.simulated_bandwidth = bandwidth

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(Buffer.on_host(nbytes).native, nbytes, owner=self)

    def export(self, data: Data) -> Any:
        assert isinstance(data, DeviceArray)
        return data.buffer.array(0, data.shape, data.dtype)

    def duplicate(self, source: Buffer, target: Buffer, nbytes: int) -> None:
        target.native[:nbytes] = source.native[:nbytes]

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        return a.buffer is b.buffer and a.nbytes > 0
