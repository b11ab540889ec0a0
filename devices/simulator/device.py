"""The `Device` behind a `SimulatedDevice`, and its memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from flowengine.devices.device import Compilation, Device, ModelOutline, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import Buffer, Data, DeviceArray, Memory
from flowengine.devices.reference import Evaluation, evaluations
from flowengine.devices.simulated import Duration, KnownTimes, SimulatedDevice, as_duration
from flowengine.devices.simulator.program import Part, SimulatedProgram
from flowengine.devices.simulator.steering import Role, steering_of
from flowengine.devices.simulator.workloads import SizedWorkload
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.control import all_workloads
from flowengine.ops.graph import Workload
from flowengine.ops.sizes import Sizes


class Simulator(Device):
    """The device that an engine makes from a `SimulatedDevice`."""

    is_simulated = True

    def __init__(self, spec: SimulatedDevice) -> None:
        name, queue = spec.name, PrioritySemaphore("compute", 1, preemptive=True)
        memory = Memory(name) if spec.bandwidth is None else _OwnMemory(name, spec.bandwidth)
        super().__init__(name, "simulated", queue, memory)
        self._spec = spec
        self._parts: WeakKeyDictionary[Workload, Part] = WeakKeyDictionary()
        self._refusals: WeakKeyDictionary[Workload, str] = WeakKeyDictionary()

    def study(self, model: ModelOutline) -> None:
        seconds, workloads = self._spec.seconds, all_workloads(model.graph)
        is_zeros = self._spec.results == "zeros"
        roles, false_sizes = steering_of(model) if is_zeros else ({}, set())
        times: Mapping[Workload, Duration | str] = {}
        if isinstance(seconds, KnownTimes):
            times = seconds.of_model(model, false_sizes)
        elif not callable(seconds):
            times = dict.fromkeys(workloads, partial(_constant, float(seconds)))
        for workload in workloads:
            if isinstance(time := times.get(workload), str):
                self._refusals[workload] = time
            else:
                self._parts[workload] = Part(model.name, roles.get(workload, Role("compute")), time)

    def refusal(self, workload: Workload) -> str | None:
        supports = self._spec.supports
        is_supported = workload.is_view or supports is None or supports(workload)
        return (
            self._refusals.get(workload) if is_supported else f"no support for {workload.op.name}"
        )

    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        return evaluations(workloads, store)

    def link(self, routines: Sequence[Evaluation]) -> Program:
        return SimulatedProgram(self._spec, routines, [self._parts[r.workload] for r in routines])

    def seconds(self, workload: Workload, sizes: Sizes) -> float:
        part = self._parts[workload]
        if part.seconds:
            try:
                return part.seconds(sizes)
            except DeviceError:  # which a request reports, if it ever gets to this workload
                return 0.0
        assert callable(self._spec.seconds)
        return as_duration(self._spec.seconds(SizedWorkload(workload, sizes, part.model_name)))


def _constant(seconds: float, sizes: Sizes) -> float:
    return seconds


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
