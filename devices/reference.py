"""The reference device: each op's NumPy definition. It is the last fallback, and the oracle."""

from collections.abc import Mapping, Sequence

import numpy as np

from flowengine.devices.buffers import Buffers, Location
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Constants, Device, Job, Program, Store
from flowengine.devices.errors import OutOfMemoryError
from flowengine.devices.memory import Memory
from flowengine.ops.graph import Value, Workload, constants_in
from flowengine.ops.movement import Slice
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array


class ReferenceDevice(Device):
    def __init__(self, slots: int) -> None:
        super().__init__("reference", f"NumPy {np.__version__}", slots, Memory("reference"))

    def refusal(self, workload: Workload) -> None:
        return None

    def compile(self, segments: Sequence[Sequence[Workload]], store: Store) -> list[Program]:
        computing = [[w for w in workloads if not w.is_view] for workloads in segments]
        constants = store(constants_in(v for part in computing for w in part for v in w.inputs))
        return [_Interpreter(workloads, constants) for workloads in computing]


class _Interpreter(Program):
    def __init__(self, workloads: Sequence[Workload], constants: Constants) -> None:
        self._workloads = workloads
        self._constants = constants

    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        def view(value: Value, buffers: Buffers) -> Array:
            if value.storage in self._constants:
                buffer, offset = self._constants[value.storage]
            else:
                key, offset = locations[value.storage]
                buffer = buffers[key]
            return buffer.array(offset, value.type.shape_at(sizes), value.type.stored)

        def run(buffers: Buffers, cancellation: Cancellation) -> None:
            for workload in self._workloads:
                cancellation.check()
                inputs = [view(v, buffers).astype(v.dtype, copy=False) for v in workload.inputs]
                try:
                    results = workload.evaluate(inputs, sizes)
                except MemoryError as error:
                    raise OutOfMemoryError(f"node {workload.name!r}: {error}") from None
                for value, result in zip(workload.outputs, results, strict=True):
                    target = view(value, buffers)
                    if not (isinstance(workload.op, Slice) and np.may_share_memory(target, result)):
                        _write(target, result, value)

        return run


def _write(target: Array, result: Array, value: Value) -> None:
    with np.errstate(over="ignore"):
        np.copyto(target, result, casting="same_kind" if value.type.is_halved else "no")
