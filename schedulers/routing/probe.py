"""Measures a model's workloads on real devices, and caches what it finds.

A device runs all the workloads that it could be given as one segment, on zeros. So weights come
from as far away as they do in a request, and no Python function of the user's is called.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np

from flowengine.devices.cache import DiskCache, cache_key
from flowengine.devices.device import Device, Program
from flowengine.devices.errors import DeviceError, OutOfMemoryError
from flowengine.devices.memory.reservation import BufferSpec, Demand, Reservation
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext, Rank, Timing
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Value, Workload
from flowengine.ops.guard_table import GuardTable
from flowengine.ops.host import HostFunction
from flowengine.ops.inline import InlinedControl, flattened
from flowengine.ops.size_table import SizeTable
from flowengine.ops.sizes import Sizes, names_in
from flowengine.schedulers.placement.costs import Speeds, work_at
from flowengine.schedulers.planning.arena import Arena
from flowengine.schedulers.planning.compiled import CompiledModel
from flowengine.schedulers.planning.lifetimes import Slot, Use
from flowengine.schedulers.planning.slots import accesses_in
from flowengine.schedulers.planning.stages import Segment

_ROUNDS, _ENOUGH_SECONDS = 7, 1.5  # it stops at either, after two rounds at least
_HAND_OFF = 1e-4  # seconds in which one thread wakes another
_LARGE_COPY = 2**20


def measure(
    compiled: CompiledModel,
    workloads: Mapping[Device, Sequence[Workload]],
    sizes: Sizes,
    cache: DiskCache,
    rank: Rank,
    cancellation: Cancellation,
    on_failure: Callable[[Device, DeviceError], None],
    outer: Reservation | None = None,
) -> dict[Device, Speeds]:
    """Every kernel is run at least once, since some drivers finish compiling it only then.

    The result leaves out a device that has no room for these sizes, and one that fails. A shortage
    under `memory_limit` counts as a failure, so that the user hears of it.
    A body is measured while its request holds memory. `outer` is that request's reservation.
    """
    probes: dict[Device, _Probe] = {}
    speeds: dict[Device, Speeds] = {}

    @contextmanager
    def using(device: Device) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            probes.pop(device, None)
            memory, limit = device.memory, compiled.budget.limit or math.inf
            is_own_limit = memory.can_fill_up and min(memory.largest, memory.capacity) <= limit
            if not (isinstance(error, OutOfMemoryError) and is_own_limit):
                on_failure(device, error)

    with ExitStack() as stack:
        for device, own in workloads.items():
            reservation = Reservation("measuring", rank, compiled.weights, outer, is_patient=False)
            stack.callback(compiled.budget.settle, reservation)
            with using(device):
                probe = _Probe(compiled, device, own, sizes, reservation, cancellation)
                probes[device] = probe
                compiled.budget.claim(reservation, probe.demand, cancellation)
                probe.run()
        entries = {device: cache.get("costs", probe.key) for device, probe in probes.items()}
        found = {d: Speeds.from_bytes(e.tobytes()) for d, e in entries.items() if e is not None}
        if len(found) == len(probes):
            return found
        # The devices take turns, so that a drift in the machine's speed affects them alike.
        start = time.perf_counter()
        for number in range(_ROUNDS):
            if number < 2 or time.perf_counter() - start < _ENOUGH_SECONDS:
                for device, probe in list(probes.items()):
                    with using(device):
                        probe.run()
        for device, probe in list(probes.items()):
            with using(device):
                speeds[device] = probe.speeds()
    for device, probe in probes.items():
        cache.put("costs", probe.key, speeds[device].to_bytes())
    return speeds


class _Probe:
    """Times one device on all the workloads that it could be given."""

    def __init__(
        self,
        compiled: CompiledModel,
        device: Device,
        workloads: Sequence[Workload],
        sizes: Sizes,
        reservation: Reservation,
        cancellation: Cancellation,
    ) -> None:
        self._device, self._sizes, self._tracer = device, sizes, compiled.tracer
        self._owner = compiled.owner
        self._reservation, self._cancellation = reservation, cancellation
        workloads = [workload for workload in workloads if _is_measurable(workload, sizes)]
        described = [
            (w.name, w.op, [v.type for v in w.inputs + w.outputs]) for w in flattened(workloads)
        ]
        magnitudes = {name: size.bit_length() for name, size in sizes.items()}
        self.key = cache_key(device.identity, device.memory.isolation, described, magnitudes)

        program = compiled.program(device, workloads)
        GuardTable(workloads).check(sizes)
        table, slots = SizeTable(), _slots(Segment(device, workloads), program)
        arena = Arena(0, slots, [0], table, device.allows_aliases)
        layout = arena.lay_out(table.evaluate(sizes))
        rows = {slot.value: row for row, slot in enumerate(slots)}
        locations = layout.locations.select(np.array([rows[x] for x in program.tensors], np.intp))
        self._zeros = np.zeros(layout.nbytes, np.uint8)
        self.demand = Demand([BufferSpec(0, device.memory, layout.nbytes, is_pooled=False)])
        self._job = program.bind(sizes, locations)
        self._least: dict[Workload, float] = {}
        self._launch = math.inf

    def run(self) -> None:
        """The least of each workload's times is kept."""
        device, timings = self._device, list[Timing]()
        context = JobContext(
            self._reservation.rank,
            self._cancellation,
            timings=timings,
            per_workload=True,
            times_bodies=False,
        )
        device.memory.upload(self._zeros, self._reservation.buffers[0], 0)
        seconds: dict[Workload, float] = {}
        with suppress(InputError):  # zeros may make a bad index
            while True:
                timings.clear()
                elapsed = device.compute_queue.call(context, partial(self._time_job, context))
                for workload, first, last in timings:
                    assert workload is not None
                    seconds[workload] = (
                        seconds.get(workload, 0) + (last - first) / context.most_holders
                    )
                if timings:
                    self._launch = min(self._launch, elapsed - (timings[-1].end - timings[0].start))
                if context.is_finished:
                    break
        for workload, each in seconds.items():
            self._least[workload] = min(self._least.get(workload, math.inf), each)

    def _time_job(self, context: JobContext) -> float:
        began, start = self._tracer.clock(), time.perf_counter()
        self._job(self._reservation.buffers, context)
        elapsed = time.perf_counter() - start
        self._tracer.record("measure", "compile", self._device.name, "compute", self._owner, began)
        return elapsed

    def speeds(self) -> Speeds:
        work = {workload: work_at(workload, self._sizes) for workload in self._least}
        speeds = Speeds({w.name: seconds / work[w] for w, seconds in self._least.items()})
        if work:
            speeds.typical = sum(self._least.values()) / sum(work.values())
            speeds.launch = max(self._launch, 0) + _HAND_OFF
        if self._device.memory.isolation and self._zeros.size:
            large = min(self._zeros.size, _LARGE_COPY)
            latency, whole = (min(self._copy(n) for _ in range(5)) for n in (1, large))
            speeds.copy_latency, speeds.copy_per_byte = latency, max(whole - latency, 0) / large
        return speeds

    def _copy(self, nbytes: int) -> float:
        """The mean of both ways."""
        memory, buffer, start = (
            self._device.memory,
            self._reservation.buffers[0],
            time.perf_counter(),
        )
        memory.upload(self._zeros[:nbytes], buffer, 0)
        memory.download(buffer, 0, self._zeros[:nbytes])
        return (time.perf_counter() - start) / 2


def _slots(segment: Segment, program: Program) -> list[Slot]:
    """What no workload of the segment writes is there from the start."""
    slots: dict[Value, Slot] = {}
    scratch = {value for w in flattened(segment.workloads) for value in program.scratch(w)}
    for value, _, use, writer in accesses_in(segment, 0, program):
        if not value.is_constant:
            is_given = not writer and value not in scratch
            slots.setdefault(value, Slot(value, [Use(0, -1)] * is_given)).uses.append(use)
    return sorted(slots.values(), key=lambda slot: slot.uses[0])


def _is_measurable(workload: Workload, sizes: Sizes) -> bool:
    if isinstance(workload.op, InlinedControl) and not workload.op.is_bounded:
        return False  # on zeros it might never end
    values = (*workload.inputs, *workload.outputs)
    names = workload.op.size_names | names_in(tuple(v.dims + v.storage.dims for v in values))
    return names <= sizes.keys() and not isinstance(workload.op, HostFunction)
