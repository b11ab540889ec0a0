"""What the cpu and opencl programs share: workloads as lists of kernel calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowengine.devices.device import Constants, Program, Store
from flowengine.devices.kernels.kernel import Call, Place, Signature
from flowengine.devices.kernels.language import Target
from flowengine.devices.kernels.lowering import STATUS, Lowering
from flowengine.devices.kernels.tiles import Tiler
from flowengine.devices.memory.buffers import Buffer, Location
from flowengine.ops.graph import MOVE_COST, Value, Workload, constants_in
from flowengine.ops.movement import Concat, Gather, Slice, index_problem
from flowengine.ops.sizes import Dim, Sizes, evaluate

STATUS_BUFFER = -1  # the key of the status words among a launch's buffers


class Launch(NamedTuple):
    """A call with numbers for its sizes."""

    workload: Workload
    code: Any  # the device's compiled kernel
    pointers: list[tuple[Buffer | int, int]]  # a constant's buffer or a key, and a byte offset
    arguments: list[int]
    items: int
    work: int


class _Entry(NamedTuple):
    call: Call
    code: Any
    items: Dim
    work: Dim


@dataclass(frozen=True)
class KernelRoutine:
    workload: Workload
    entries: list[_Entry]
    scratch: list[Value]
    constants: Constants


class LoweredModel:
    """Workloads of one model on one device, on their way to being compiled."""

    def __init__(self, workloads: Sequence[Workload], target: Target, tiler: Tiler) -> None:
        self._lowering, self._target = Lowering(target, tiler), target
        self._calls = {
            workload: [c for c in self._lowering.calls(workload) if c.kernel.items(target) != 0]
            for workload in workloads
        }
        self._all = [call for calls in self._calls.values() for call in calls]
        self.signatures = list(dict.fromkeys(call.signature for call in self._all))

    def routines(
        self, code: Mapping[Signature, Any], store: Store
    ) -> dict[Workload, KernelRoutine]:
        """Weights that were rearranged for the kernels then exist only on the device."""
        constants = store(constants_in(p.value for call in self._all for p in call.places))
        for value in self._lowering.rearranged:
            value.drop_data()
        return {workload: self._routine(workload, code, constants) for workload in self._calls}

    def _routine(
        self, workload: Workload, code: Mapping[Signature, Any], constants: Constants
    ) -> KernelRoutine:
        calls, entries = self._calls[workload], []
        for call in calls:
            is_main = call is calls[-1]
            work = workload.work if is_main else MOVE_COST * call.places[0].value.type.size
            work = work if call.work is None else call.work
            entries.append(
                _Entry(call, code[call.signature], call.kernel.items(self._target), work)
            )
        used = dict.fromkeys(place.value for call in calls for place in call.places)
        known = (*workload.inputs, *workload.outputs, STATUS)
        scratch = [value for value in used if not value.is_constant and value not in known]
        return KernelRoutine(workload, entries, scratch, constants)


class KernelProgram(Program):
    def __init__(self, routines: Sequence[KernelRoutine]) -> None:
        self.routines = {routine.workload: routine for routine in routines}
        # Each of these has two status words.
        checked = [workload for workload in self.routines if isinstance(workload.op, Gather)]
        self._status = {workload: 2 * number for number, workload in enumerate(checked)}
        self.status_words = 2 * len(checked)

    def scratch(self, workload: Workload) -> Sequence[Value]:
        return self.routines[workload].scratch

    def launches(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Iterator[Launch]:
        def pointer(place: Place, routine: KernelRoutine) -> tuple[Buffer | int, int]:
            owner = place.value.storage
            if owner is STATUS:
                return STATUS_BUFFER, self._status[routine.workload] * owner.dtype.itemsize
            buffer, offset = routine.constants.get(owner) or locations[owner]
            return buffer, offset + evaluate(place.offset, sizes) * owner.type.stored.itemsize

        for workload, routine in self.routines.items():
            for call, code, count, work in routine.entries:
                if items := evaluate(count, sizes):
                    pointers = [pointer(place, routine) for place in call.places]
                    if isinstance(workload.op, Concat | Slice) and pointers[0] == pointers[1]:
                        continue  # the plan has made it a view
                    arguments = [evaluate(size, sizes) for size in call.arguments]
                    yield Launch(workload, code, pointers, arguments, items, evaluate(work, sizes))

    def raise_reported(self, status: Sequence[int], sizes: Sizes) -> None:
        """Raises InputError for the first bad index that a kernel reported."""
        for workload, first in self._status.items():
            if status[first]:
                assert isinstance(workload.op, Gather)
                extent = evaluate(workload.inputs[0].dims[workload.op.axis], sizes)
                raise workload.input_error(index_problem(status[first + 1], extent))
