"""A model's compiled workloads and its weights, on each device. All its schedules share them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from flowengine.devices.device import (
    Compilation,
    Constants,
    Device,
    Program,
    Routine,
    WeightSources,
)
from flowengine.devices.host import return_free_memory
from flowengine.devices.mappings import Pages
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.memory.buffers import Buffer, Data, Memory, aligned
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.ops.graph import Graph, Value, Workload, constants_in
from flowengine.ops.inline import flattened
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import evaluate
from flowengine.ops.types import Array
from flowengine.schedulers.tracing.trace import ModelLabel, Owner, Tracer

_STORING = "storing the weights"
_RETURNED_BYTES = 1 << 24  # of originals that are dropped before the system gets them back
_LEAST_PAGED_BYTES = 1 << 22  # fewer are not worth a mapping of their own
_BYTE = np.dtype(np.uint8)


class Contents(NamedTuple):
    """All that a `CompiledModel` holds at one moment. Closing the model takes nothing from it."""

    host_constants: Constants
    compilations: list[tuple[Device, Compilation]]
    weights: list[tuple[Memory, dict[Buffer, Data]]]  # each buffer, with its bytes
    originals: dict[Value, Array]  # the graph's own constants, if more may have to be compiled


class CompiledModel:
    """One graph's routines and weights. A body that the host runs has its own."""

    def __init__(
        self,
        graph: Graph,
        label: ModelLabel,
        host: Device,
        budget: MemoryBudget,
        tracer: Tracer,
        weights: Counter[Memory],
    ) -> None:
        """`host` provides the host memory that no computing device does.

        `weights` counts the bytes of the whole model: its bodies add theirs to it.
        """
        self.graph, self.host, self.budget, self.tracer = graph, host, budget, tracer
        self.model, self.name = label
        self.owner = Owner(model=self.model, model_name=self.name)  # of spans outside requests
        self.weights = weights
        self.host_constants: Constants = {}  # outputs, and what deferred nodes read
        self._compilations: list[tuple[Device, Compilation]] = []
        self._routines: dict[Device, dict[Workload, Routine]] = defaultdict(dict)
        self._stored: dict[Memory, list[tuple[list[Buffer], Lease]]] = defaultdict(list)

    def store_host_constants(self, cancellation: Cancellation) -> None:
        deferred = [w for w in self.graph.workloads if isinstance(w.op, DeferredOp)]
        values = [*self.graph.outputs.values(), *(v for w in deferred for v in w.inputs)]
        self.host_constants = self._store(self.host.memory, cancellation, {**constants_in(values)})

    def compile(
        self,
        work: Mapping[Device, Iterable[Workload]],
        cancellation: Cancellation,
        is_last: bool = False,
    ) -> None:
        """Compiles the workloads that each device has not compiled yet.

        If this `is_last`, it seals the model, and frees each original as soon as it is stored.
        """
        pending = {
            device: missing
            for device, own in work.items()
            if (missing := [w for w in own if not w.is_view and w not in self._routines[device]])
        }

        def store(memory: Memory, sources: WeightSources) -> Constants:
            if is_last:
                self.seal(kept_for=[w for workloads in pending.values() for w in workloads])
            return self._store(memory, cancellation, sources)

        for device in list(pending):
            cancellation.check()
            start = self.tracer.clock()
            compilation = device.compile(pending.pop(device), partial(store, device.memory))
            self._add(device, compilation, start)
        if is_last:
            self.seal()

    def contents(self) -> Contents:
        weights = [
            (memory, {buffer: replace(buffer).data((buffer.nbytes,), _BYTE) for buffer in buffers})
            for memory, stored in self._stored.items()
            for buffers, _ in stored
        ]
        return Contents(self.host_constants, self._compilations[:], weights, self._originals())

    def restore(self, contents: Contents, cancellation: Cancellation) -> None:
        """Takes on contents that were read from the cache. Host memory is used where it lies."""
        self.host_constants = contents.host_constants
        for value, array in contents.originals.items():
            value.data = array
        for memory, weights in contents.weights:
            self._restore_weights(memory, weights, cancellation)
        for device, compilation in contents.compilations:
            self._add(device, compilation, self.tracer.clock())

    def program(self, device: Device, workloads: Sequence[Workload]) -> Program:
        routines = self._routines[device]
        return device.link([routines[w] for w in workloads if not w.is_view])

    def in_int16(self) -> set[tuple[Workload, Device]]:
        """The float products that a device multiplies as 16-bit integers."""
        return {(w, device) for device, each in self._compilations for w in each.in_int16}

    def seal(self, kept_for: Sequence[Workload] = ()) -> None:
        """Drops the graph's own copy of the weights. Only `kept_for` can still be compiled."""
        needed = constants_in(_inputs_of(kept_for))
        for value in self._originals().keys() - needed.keys():
            value.drop_data()

    def free(self) -> None:
        """Idle arenas go too, since they may have been sized for this model."""
        self.seal()
        for memory in list(self._stored):
            self._give_back(memory)
        for _, compilation in self._compilations:
            if compilation.library:
                compilation.library.unload()

    def abandon(self, memory: Memory) -> None:
        """Frees the weights on a device that the model will not use after all."""
        self.weights[memory] -= self._give_back(memory)

    def _originals(self) -> dict[Value, Array]:
        return constants_in([*_inputs_of(self.graph.workloads), *self.graph.outputs.values()])

    def _add(self, device: Device, compilation: Compilation, start: float) -> None:
        self._compilations.append((device, compilation))
        if compilation.library:
            compilation.library.load()
        self._routines[device] |= compilation.routines
        self.tracer.record("compile", "compile", device.name, "compiler", self.owner, start)

    def _give_back(self, memory: Memory) -> int:
        nbytes = 0
        for buffers, lease in self._stored.pop(memory, []):
            for buffer in buffers:
                nbytes += buffer.nbytes
                buffer.discard()
            lease.end()
        self.budget.empty_pool(memory)
        return nbytes

    def _store(
        self, memory: Memory, cancellation: Cancellation, sources: WeightSources
    ) -> Constants:
        """Writes the constants into as few buffers as the device allows."""
        sizes: list[int] = []
        places = {}
        for value in sources:
            nbytes = evaluate(value.type.nbytes, {})
            if not sizes or aligned(sizes[-1]) + nbytes > memory.largest:
                sizes.append(0)
            places[value] = len(sizes) - 1, aligned(sizes[-1]), nbytes
            sizes[-1] = aligned(sizes[-1]) + nbytes
        buffers, dropped = self._allocate(memory, cancellation, sizes), 0
        for value, (number, offset, nbytes) in places.items():
            memory.write(sources.pop(value), value.type, buffers[number], offset)
            if (dropped := dropped + nbytes) > _RETURNED_BYTES:
                return_free_memory()
                dropped = 0
        return {value: (buffers[number], offset) for value, (number, offset, _) in places.items()}

    def _allocate(
        self, memory: Memory, cancellation: Cancellation, sizes: Sequence[int]
    ) -> list[Buffer]:
        """Large weights get `Pages`, which the model's entry in the cache replaces once written.

        Only plain host memory does, since a driver may not follow such a change.
        """
        is_large = min(sizes, default=0) >= _LEAST_PAGED_BYTES
        is_paged = is_large and type(memory) is Memory and Pages.are_replaceable
        buffers, lease = self.budget.allocate(_STORING, memory, sizes, cancellation, is_paged)
        buffers = [Buffer(None, nbytes) for nbytes in sizes] if is_paged else buffers
        self._keep(memory, buffers, lease)
        for buffer in buffers if is_paged else ():
            buffer.take_over(Buffer.of(Pages.allocate(buffer.nbytes)))
        return buffers

    def _restore_weights(
        self, memory: Memory, weights: Mapping[Buffer, Data], cancellation: Cancellation
    ) -> None:
        sizes, exists = [buffer.nbytes for buffer in weights], not memory.isolation
        own, lease = self.budget.allocate(_STORING, memory, sizes, cancellation, exists)
        self._keep(memory, list(weights), lease)
        for number, (buffer, data) in enumerate(weights.items()):
            assert isinstance(data, np.ndarray)
            buffer.take_over(Buffer.of(data) if exists else own[number])
            if not exists:
                memory.upload(data, buffer, 0)

    def _keep(self, memory: Memory, buffers: list[Buffer], lease: Lease) -> None:
        self._stored[memory].append((buffers, lease))
        self.weights[memory] += sum(buffer.nbytes for buffer in buffers)


def _inputs_of(workloads: Sequence[Workload]) -> list[Value]:
    return [
        x
        for workload in dict.fromkeys([*workloads, *flattened(workloads)])
        for x in workload.inputs
    ]
