"""Lowers a model's workloads to kernel calls, and makes routines of those once they have code."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flowengine.devices.device import Compilation, Library, Store, WeightSources
from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.kernels.kernel import Call, Signature
from flowengine.devices.kernels.lowering import Lowering
from flowengine.devices.kernels.routines import (
    LEAST_SHARED_BYTES,
    MAX_SHARED_ROWS,
    CompiledCall,
    KernelRoutine,
    SharedProduct,
)
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import Tiler
from flowengine.ops.dense import GatherColumns
from flowengine.ops.graph import MOVE_COST, Value, Workload
from flowengine.ops.inline import Branch, flattened
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate, known_divisor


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
        self._products: list[tuple[Workload, int, Gemm]] = []  # with their places among the calls
        self._in_int16: list[Workload] = []
        # A product chooses how its weights are packed, so lookups in those come last.
        ordered = sorted(flattened(workloads), key=lambda each: isinstance(each.op, GatherColumns))
        self._calls = {each: list(self._lowered(each)) for each in ordered}

    def share_products(self) -> None:
        """Gives products with weights their shared forms, if there are enough to be worth it."""
        weights = {self._calls[w][n].places[1].value for w, n, _ in self._products}
        if sum(evaluate(each.type.nbytes, {}) for each in weights) < LEAST_SHARED_BYTES:
            return
        signatures = list(self.signatures)
        for workload, number, product in self._products:
            call = self._calls[workload][number]
            signature = replace(signatures[call.kernel], is_shared=True)
            shared = SharedProduct(
                self.signatures.setdefault(signature, len(self.signatures)),
                product.rows.size,
                evaluate(ceil_div(product.writer.width, product.tile.width), {}),
                product.shared_height(self._target),
                evaluate(call.places[1].value.type.nbytes, {}),
                evaluate(2 * product.run * product.writer.width, {}),
            )
            self._calls[workload][number] = call._replace(shared=shared)

    def compilation(self, library: Library, store: Store) -> Compilation:
        """Weights that were rearranged for the kernels then exist only on the device."""
        constants = store(self._weights())
        routines = {
            workload: KernelRoutine(
                workload, {w: self._calls[w] for w in flattened([workload])}, constants, library
            )
            for workload in self._workloads
        }
        return Compilation(routines, library, self._in_int16)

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
        if any(call.kernel.rounds_to_int16 for call, _ in calls):
            self._in_int16.append(workload)
        for place, (call, (number, arguments, items)) in enumerate(calls):
            if isinstance(call.kernel, Gemm) and _is_shareable(call.kernel, call.places[1].value):
                self._products.append((workload, place, call.kernel))
            is_main = call is calls[-1][0]
            work = workload.work if is_main else MOVE_COST * call.places[0].value.type.size
            work = work if call.work is None else call.work
            yield CompiledCall(
                number, call.places, arguments, items, work, call.kernel.reuses_earlier_items
            )

    def _code(self, call: Call) -> _Code | None:
        """None for a call that never has any items. Most calls are like an earlier one."""
        types = [(place.value.type.dtype, place.value.type.is_halved) for place in call.places]
        code = self._known.get(key := (call.kernel, *types))
        if code is None and (items := call.kernel.items(self._target)) != 0:
            signature, arguments = call.abstracted()
            number = self.signatures.setdefault(signature, len(self.signatures))
            code = self._known[key] = _Code(number, arguments, items)
        return code


def _is_shareable(product: Gemm, b: Value) -> bool:
    may_have_few_rows = known_divisor(product.rows.size) <= MAX_SHARED_ROWS
    return b.is_constant and product.can_be_shared and may_have_few_rows
