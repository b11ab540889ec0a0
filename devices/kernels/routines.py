"""Routines: a model's workloads as kernel calls, compiled once for a device and for all sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowengine.devices.device import Constants, Store
from flowengine.devices.kernels.kernel import Call, Signature
from flowengine.devices.kernels.language import Target
from flowengine.devices.kernels.lowering import STATUS, Lowering
from flowengine.devices.kernels.tiles import Tiler
from flowengine.ops.graph import MOVE_COST, Value, Workload, constants_in
from flowengine.ops.inline import Branch, flattened
from flowengine.ops.sizes import Dim


class CompiledCall(NamedTuple):
    """A kernel call, with the device's code for it."""

    call: Call
    code: Any
    items: Dim
    work: Dim


@dataclass(frozen=True)
class KernelRoutine:
    """One workload's calls. They are listed by workload, since an inlined If or Loop has many."""

    workload: Workload
    calls: dict[Workload, list[CompiledCall]]
    constants: Constants

    def scratch(self, workload: Workload) -> list[Value]:
        """The tensors that only the workload's own calls know of."""
        used = dict.fromkeys(p.value for each in self.calls[workload] for p in each.call.places)
        known = (*workload.inputs, *workload.outputs, STATUS)
        return [value for value in used if not value.is_constant and value not in known]


class LoweredModel:
    """Workloads of one model on one device, on their way to being compiled."""

    def __init__(self, workloads: Sequence[Workload], target: Target, tiler: Tiler) -> None:
        self._lowering, self._target = Lowering(target, tiler), target
        self._workloads = workloads
        self._calls = {
            workload: [c for c in self._lowering.calls(workload) if c.kernel.items(target) != 0]
            for workload in flattened(workloads)
        }
        self._all = [call for calls in self._calls.values() for call in calls]
        self.signatures = list(dict.fromkeys(call.signature for call in self._all))

    def routines(
        self, code: Mapping[Signature, Any], store: Store
    ) -> dict[Workload, KernelRoutine]:
        """Weights that were rearranged for the kernels then exist only on the device."""
        flags = [x for w in self._calls if isinstance(w.op, Branch) for x in w.inputs]
        operands = (place.value for call in self._all for place in call.places)
        constants = store(constants_in([*operands, *flags]))
        for value in self._lowering.rearranged:
            value.drop_data()
        return {
            workload: KernelRoutine(
                workload,
                {each: list(self._compiled(each, code)) for each in flattened([workload])},
                constants,
            )
            for workload in self._workloads
        }

    def _compiled(
        self, workload: Workload, code: Mapping[Signature, Any]
    ) -> Iterator[CompiledCall]:
        calls = self._calls[workload]
        for call in calls:
            is_main = call is calls[-1]
            work = workload.work if is_main else MOVE_COST * call.places[0].value.type.size
            work = work if call.work is None else call.work
            yield CompiledCall(call, code[call.signature], call.kernel.items(self._target), work)
