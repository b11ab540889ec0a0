"""The reference device: each op's NumPy definition. It is the last fallback, and the oracle."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from flowengine.devices.device import Compilation, Constants, Device, Job, Program, Store
from flowengine.devices.errors import OutOfMemoryError
from flowengine.devices.memory.buffers import Buffers, Locations, Memory
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Value, Workload, constants_in
from flowengine.ops.movement import Slice
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array

Places: TypeAlias = Mapping[Value, tuple[int, int]]  # a key of a buffer, and a byte offset


class Evaluation(NamedTuple):
    """A workload that is run by its NumPy definition."""

    workload: Workload
    constants: Constants

    def run(self, sizes: Sizes, places: Places, buffers: Buffers) -> None:
        def view(value: Value) -> Array:
            if value.storage in self.constants:
                buffer, offset = self.constants[value.storage]
            else:
                key, offset = places[value.storage]
                buffer = buffers[key]
            return buffer.array(offset, value.type.shape_at(sizes), value.type.stored)

        workload = self.workload
        inputs = [view(value).astype(value.dtype, copy=False) for value in workload.inputs]
        try:
            results = workload.evaluate(inputs, sizes)
        except MemoryError as error:
            raise OutOfMemoryError(f"node {workload.name!r}: {error}") from None
        for value, result in zip(workload.outputs, results, strict=True):
            target = view(value)
            if not (isinstance(workload.op, Slice) and np.may_share_memory(target, result)):
                with np.errstate(over="ignore"):
                    np.copyto(target, result, "same_kind" if value.type.is_halved else "no")


def evaluations(workloads: Sequence[Workload], store: Store) -> Compilation:
    constants = store({**constants_in(x for workload in workloads for x in workload.inputs)})
    return Compilation({workload: Evaluation(workload, constants) for workload in workloads})


class ReferenceDevice(Device):
    """Runs any workload, slowly. `slots` is how many requests it serves at once."""

    uses_our_threads = True
    seconds_per_workload, seconds_per_operation = 3e-5, 5e-10

    def __init__(self, slots: int) -> None:
        description = f"NumPy {np.__version__}"
        super().__init__(
            "reference", description, PrioritySemaphore("compute", slots), Memory("reference")
        )

    @property
    def code_identity(self) -> str:
        return self.description

    def refusal(self, workload: Workload) -> None:
        return None

    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        return evaluations(workloads, store)

    def link(self, routines: Sequence[Evaluation]) -> Program:
        return Interpreter(routines)


class Interpreter(Program):
    """A segment as a list of evaluations."""

    def __init__(self, routines: Sequence[Evaluation]) -> None:
        self._routines = routines
        used = (v.storage for r in routines for v in (*r.workload.inputs, *r.workload.outputs))
        self.tensors = [value for value in dict.fromkeys(used) if not value.is_constant]

    def places(self, locations: Locations) -> Places:
        pairs = zip(locations.buffers.tolist(), locations.offsets.tolist(), strict=True)
        return dict(zip(self.tensors, pairs, strict=True))

    def bind(self, sizes: Sizes, locations: Locations) -> Job:
        places = self.places(locations)

        def run(buffers: Buffers, context: JobContext) -> None:
            for routine in self._routines:
                context.cancellation.check()
                start = context.clock()
                routine.run(sizes, places, buffers)
                if context.timings is not None:
                    context.timings.append(Timing(routine.workload, start, context.clock()))

        return run
