"""A model's compiled workloads and its weights, on each device. All its schedules share them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from flowengine.devices.device import Constants, Device, Program, Routine
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.memory.buffers import Buffer, Memory, aligned
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.ops.graph import Graph, Value, Workload, constants_in
from flowengine.ops.inline import flattened
from flowengine.ops.op import DeferredOp
from flowengine.ops.types import Array
from flowengine.schedulers.tracing.trace import Owner, Tracer


class CompiledModel:
    """One graph's routines and weights. A body that the host runs has its own."""

    def __init__(
        self,
        graph: Graph,
        host: Device,
        budget: MemoryBudget,
        tracer: Tracer,
        weights: Counter[Memory],
    ) -> None:
        """`host` provides the host memory that no computing device does.

        `weights` counts the bytes of the whole model: its bodies add theirs to it.
        """
        self.graph, self.host, self.budget, self.tracer = graph, host, budget, tracer
        self.model = next(tracer.model_numbers)
        self.weights = weights
        self.host_constants: Constants = {}  # outputs, and what deferred nodes read
        self._routines: dict[Device, dict[Workload, Routine]] = defaultdict(dict)
        self._stored: dict[Memory, list[tuple[list[Buffer], Lease]]] = defaultdict(list)

    def store_host_constants(self, cancellation: Cancellation) -> None:
        deferred = [w for w in self.graph.workloads if isinstance(w.op, DeferredOp)]
        values = [*self.graph.outputs.values(), *(v for w in deferred for v in w.inputs)]
        self.host_constants = self._store(self.host.memory, cancellation, constants_in(values))

    def compile(
        self, device: Device, workloads: Iterable[Workload], cancellation: Cancellation
    ) -> None:
        """Those that the device has not compiled yet."""
        routines, start = self._routines[device], self.tracer.clock()
        if missing := [w for w in workloads if not w.is_view and w not in routines]:
            cancellation.check()
            routines |= device.compile(missing, partial(self._store, device.memory, cancellation))
            self.tracer.record(
                "compile", "compile", device.name, "compiler", Owner(self.model), start
            )

    def program(self, device: Device, workloads: Sequence[Workload]) -> Program:
        return device.link([self._routines[device][w] for w in workloads if not w.is_view])

    def seal(self) -> None:
        """Drops the graph's own copy of the weights. Nothing more can be compiled."""
        values = [
            v for w in (*self.graph.workloads, *flattened(self.graph.workloads)) for v in w.inputs
        ]
        for value in constants_in([*values, *self.graph.outputs.values()]):
            value.drop_data()

    def free(self) -> None:
        """Idle arenas go too, since they may have been sized for this model."""
        self.seal()
        for memory in list(self._stored):
            self._give_back(memory)

    def abandon(self, memory: Memory) -> None:
        """Frees the weights on a device that the model will not use after all."""
        self.weights[memory] -= self._give_back(memory)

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
        self, memory: Memory, cancellation: Cancellation, arrays: Mapping[Value, Array]
    ) -> Constants:
        """Copies the arrays into as few buffers as the device allows."""
        sizes: list[int] = []
        places = {}
        for value, array in arrays.items():
            if not sizes or aligned(sizes[-1]) + array.nbytes > memory.largest:
                sizes.append(0)
            places[value] = len(sizes) - 1, aligned(sizes[-1])
            sizes[-1] = aligned(sizes[-1]) + array.nbytes
        buffers, lease = self.budget.allocate("storing the weights", memory, sizes, cancellation)
        self._stored[memory].append((buffers, lease))
        self.weights[memory] += sum(sizes)
        for value, (number, offset) in places.items():
            memory.upload(arrays[value], buffers[number], offset)
        return {value: (buffers[number], offset) for value, (number, offset) in places.items()}
