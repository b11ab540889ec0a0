"""Checks a request's sizes against all the type rules of some workloads, without running them."""

from collections.abc import Hashable, Iterable

from flowengine.ops.graph import Workload
from flowengine.ops.guards import Guard
from flowengine.ops.op import DeferredOp
from flowengine.ops.size_table import SizeTable
from flowengine.ops.sizes import Sizes


class GuardTable:
    """Each distinct guard of the workloads, with the first workload that relies on it."""

    def __init__(self, workloads: Iterable[Workload]) -> None:
        self.blamed: dict[Guard, Workload] = {}
        # Layers repeat, and the same op on the same types has the same guards.
        distinct: dict[Hashable, Workload] = {}
        for workload in workloads:
            types = [value.type for value in workload.inputs + workload.outputs]
            if not isinstance(workload.op, DeferredOp):  # which has none
                distinct.setdefault((workload.op, *types), workload)
        for workload in distinct.values():
            for guard in workload.guards():
                self.blamed.setdefault(guard, workload)
        self._table = SizeTable()
        self._holds = [self._table.add_guards([each]) for each in self.blamed]

    def hold(self, sizes: Sizes) -> bool:
        return not self.blamed or all(map(self._table.numbers(sizes).__getitem__, self._holds))

    def check(self, sizes: Sizes) -> None:
        """Raises InputError for the first guard that fails, in its type rule's own words."""
        if not self.hold(sizes):
            first = int(self._table.evaluate(sizes)[self._holds].argmin())
            workload = list(self.blamed.values())[first]
            workload.check(sizes)
            raise AssertionError(f"a guard of {workload} is stricter than its type rule")
