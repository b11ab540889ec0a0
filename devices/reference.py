"""The reference device: each op's NumPy definition. It is the last fallback, and the oracle."""

from collections.abc import Mapping, Sequence

import numpy as np

from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Device, Job, Program
from flowengine.devices.errors import OutOfMemoryError
from flowengine.devices.memory import Buffers, Location, host_view
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes


class ReferenceDevice(Device):
    def __init__(self, slots: int) -> None:
        super().__init__("reference", f"NumPy {np.__version__}", slots)

    def refusal(self, workload: Workload) -> None:
        return None

    def compile(self, segments: Sequence[Sequence[Workload]]) -> list[Program]:
        return [_Interpreter(workloads) for workloads in segments]


class _Interpreter(Program):
    def __init__(self, workloads: Sequence[Workload]) -> None:
        self._workloads = [workload for workload in workloads if not workload.is_view]

    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        def run(buffers: Buffers, cancellation: Cancellation) -> None:
            for workload in self._workloads:
                cancellation.check()
                _evaluate(workload, sizes, locations, buffers)

        return run


def _evaluate(
    workload: Workload, sizes: Sizes, locations: Mapping[Value, Location], buffers: Buffers
) -> None:
    inputs = [host_view(value, sizes, locations, buffers) for value in workload.inputs]
    try:
        results = workload.evaluate(inputs, sizes)
    except MemoryError as error:
        raise OutOfMemoryError(f"node {workload.name!r}: {error}") from None
    for value, result in zip(workload.outputs, results, strict=True):
        np.copyto(host_view(value, sizes, locations, buffers), result, casting="no")
