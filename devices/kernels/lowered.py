"""Lowers a model's workloads to kernel calls, and makes routines of those once they have code."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from flowengine.devices.device import Compilation, Library, Store, WeightSources
from flowengine.devices.kernels.kernel import Call, Signature
from flowengine.devices.kernels.lowering import Lowering
from flowengine.devices.kernels.routines import CompiledCall, KernelRoutine
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import Tiler
from flowengine.ops.graph import MOVE_COST, Workload
from flowengine.ops.inline import Branch, flattened
from flowengine.ops.sizes import Dim, Dims


class _Code(NamedTuple):
    """What calls of one kernel have in common, whichever tensors they run on."""

    number: int
    arguments: Dims
    items: Dim


class LoweredModel:
    """Workloads of one model on one device, on their way to being compiled."""

    def __init__(self, workloads: Sequence[Workload], target: Target, tiler: Tiler) -> None:
        self._lowering, self._target = Lowering(target, tiler), target
        self._workloads = workloads
        self.signatures: dict[Signature, int] = {}  # with the numbers that a library must give them
        self._known: dict[Hashable, _Code] = {}
        self._calls = {each: list(self._lowered(each)) for each in flattened(workloads)}

    def compilation(self, library: Library, store: Store) -> Compilation:
        """Weights that were rearranged for the kernels then exist only on the device."""
        constants = store(self._weights())
        routines = {
            workload: KernelRoutine(
                workload, {w: self._calls[w] for w in flattened([workload])}, constants, library
            )
            for workload in self._workloads
        }
        return Compilation(routines, library)

    def _weights(self) -> WeightSources:
        flags = [x for w in self._calls if isinstance(w.op, Branch) for x in w.inputs]
        calls = (call for calls in self._calls.values() for call in calls)
        return self._lowering.dense.take_sources(
            [*(place.value for call in calls for place in call.places), *flags]
        )

    def _lowered(self, workload: Workload) -> Iterator[CompiledCall]:
        calls = [
            (call, code) for call in self._lowering.calls(workload) if (code := self._code(call))
        ]
        for call, (number, arguments, items) in calls:
            is_main = call is calls[-1][0]
            work = workload.work if is_main else MOVE_COST * call.places[0].value.type.size
            work = work if call.work is None else call.work
            yield CompiledCall(number, call.places, arguments, items, work)

    def _code(self, call: Call) -> _Code | None:
        """None for a call that never has any items. Most calls are like an earlier one."""
        types = [(place.value.type.dtype, place.value.type.is_halved) for place in call.places]
        code = self._known.get(key := (call.kernel, *types))
        if code is None and (items := call.kernel.items(self._target)) != 0:
            signature, arguments = call.abstracted()
            number = self.signatures.setdefault(signature, len(self.signatures))
            code = self._known[key] = _Code(number, arguments, items)
        return code
