"""What the cpu and opencl programs share: a segment as a list of kernel calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowengine.devices.buffers import Buffer, Location
from flowengine.devices.device import Constants, Program, Store
from flowengine.devices.kernels.kernel import Call, Place, Signature
from flowengine.devices.kernels.language import Target
from flowengine.devices.kernels.lowering import STATUS, Lowering
from flowengine.devices.kernels.tiles import Tiler
from flowengine.ops.graph import Value, Workload, constants_in
from flowengine.ops.movement import Concat, Gather, Slice, index_problem
from flowengine.ops.sizes import Dim, Sizes, evaluate

STATUS_BUFFER = -1  # the key of the status words among a launch's buffers
_MOVE_COST = 16  # the arithmetic that a core could do in the time that it moves one element


class Launch(NamedTuple):
    """A call with numbers for its sizes."""

    number: int  # the call's position in its list
    pointers: list[tuple[Buffer | int, int]]  # a constant's buffer or a key, and a byte offset
    arguments: list[int]
    items: int
    work: int


@dataclass(frozen=True)
class _Entry:
    call: Call
    items: Dim
    work: Dim
    only_copies: bool  # from its second pointer to its first


class CallList:
    """The calls of one segment, in order."""

    def __init__(self, workloads: Sequence[Workload], lowering: Lowering, target: Target) -> None:
        self._entries: list[_Entry] = []
        self._checks: list[Workload] = []
        self.scratch: dict[Workload, list[Value]] = {}
        for workload in workloads:
            calls = lowering.calls(workload)
            for call in calls:
                self._append(workload, call, call.kernel.items(target), call is calls[-1])
            used = dict.fromkeys(place.value for call in calls for place in call.places)
            known = (*workload.inputs, *workload.outputs, STATUS)
            self.scratch[workload] = [v for v in used if v.data is None and v not in known]

    def _append(self, workload: Workload, call: Call, items: Dim, is_main: bool) -> None:
        if call.places[-1].value is STATUS:
            call.places[-1] = Place(STATUS, self.status_words)
            self._checks.append(workload)
        if items != 0:
            moved = _MOVE_COST * call.places[0].value.type.size
            work = workload.cost + _MOVE_COST * workload.outputs[0].type.size if is_main else moved
            self._entries.append(_Entry(call, items, work, isinstance(workload.op, Concat | Slice)))

    @property
    def status_words(self) -> int:
        return 2 * len(self._checks)

    @property
    def signatures(self) -> list[Signature]:
        return [entry.call.signature for entry in self._entries]

    @property
    def values(self) -> list[Value]:
        return [place.value for entry in self._entries for place in entry.call.places]

    def launches(
        self, sizes: Sizes, locations: Mapping[Value, Location], constants: Constants
    ) -> Iterator[Launch]:
        def pointer(place: Place) -> tuple[Buffer | int, int]:
            owner = place.value.storage
            skip = evaluate(place.offset, sizes) * place.value.type.stored.itemsize
            buffer, offset = (
                Location(STATUS_BUFFER)
                if owner is STATUS
                else constants.get(owner) or locations[owner]
            )
            return buffer, offset + skip

        for number, entry in enumerate(self._entries):
            call = entry.call
            if items := evaluate(entry.items, sizes):
                arguments = [evaluate(size, sizes) for size in call.arguments]
                pointers = [pointer(place) for place in call.places]
                if entry.only_copies and pointers[0] == pointers[1]:
                    continue  # the plan has made it a view
                yield Launch(number, pointers, arguments, items, evaluate(entry.work, sizes))

    def raise_reported(self, status: Sequence[int], sizes: Sizes) -> None:
        """Raises InputError for the first bad index that a kernel reported."""
        for workload, failed, index in zip(self._checks, status[::2], status[1::2], strict=True):
            if failed:
                assert isinstance(workload.op, Gather)
                extent = evaluate(workload.inputs[0].dims[workload.op.axis], sizes)
                raise workload.input_error(index_problem(index, extent))


class KernelProgram(Program):
    def __init__(self, calls: CallList) -> None:
        self.calls = calls

    def scratch(self, workload: Workload) -> Sequence[Value]:
        return self.calls.scratch[workload]


class LoweredModel:
    """All of a model's segments on one device, with what they share."""

    def __init__(
        self, segments: Sequence[Sequence[Workload]], target: Target, tiler: Tiler
    ) -> None:
        self._lowering = Lowering(target, tiler)
        self.segments = [CallList(workloads, self._lowering, target) for workloads in segments]
        self.signatures = list(
            dict.fromkeys(s for calls in self.segments for s in calls.signatures)
        )

    def store_constants(self, store: Store) -> Constants:
        """Weights that were rearranged for the kernels then exist only on the device."""
        values = (value for calls in self.segments for value in calls.values)
        constants = store(constants_in(values))
        for value in self._lowering.rearranged:
            value.data = None
        return constants
