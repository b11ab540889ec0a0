"""The reference device: each op's NumPy definition. It is the last fallback, and the oracle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.devices.device import Constants, Device, Job, Program, Store
from flowengine.devices.errors import OutOfMemoryError
from flowengine.devices.memory.buffers import Buffers, Location
from flowengine.devices.memory.spaces import Memory
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Value, Workload, constants_in
from flowengine.ops.movement import Slice
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array


@dataclass(frozen=True)
class Evaluation:
    workload: Workload
    constants: Constants

    def run(self, sizes: Sizes, locations: Mapping[Value, Location], buffers: Buffers) -> None:
        def view(value: Value) -> Array:
            if value.storage in self.constants:
                buffer, offset = self.constants[value.storage]
            else:
                key, offset = locations[value.storage]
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


def evaluations(workloads: Sequence[Workload], store: Store) -> dict[Workload, Evaluation]:
    constants = store(constants_in(value for workload in workloads for value in workload.inputs))
    return {workload: Evaluation(workload, constants) for workload in workloads}


class ReferenceDevice(Device):
    uses_our_threads = True

    def __init__(self, slots: int) -> None:
        description = f"NumPy {np.__version__}"
        super().__init__(
            "reference", description, PrioritySemaphore("compute", slots), Memory("reference")
        )

    def refusal(self, workload: Workload) -> None:
        return None

    def compile(self, workloads: Sequence[Workload], store: Store) -> dict[Workload, Evaluation]:
        return evaluations(workloads, store)

    def link(self, routines: Sequence[Evaluation]) -> Program:
        return _Interpreter(routines)


class _Interpreter(Program):
    def __init__(self, routines: Sequence[Evaluation]) -> None:
        self._routines = routines

    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        def run(buffers: Buffers, context: JobContext) -> None:
            for routine in self._routines:
                context.cancellation.check()
                start = context.clock()
                routine.run(sizes, locations, buffers)
                if context.timings is not None:
                    context.timings.append(Timing(routine.workload, start, context.clock()))

        return run
