"""The graph traversal that the passes share.

A pass copies the live workloads into a new graph, in order. Its rule sees each one with its inputs
already rewritten, and may return a value to use in place of the workload's result. Whatever that
leaves unread is dead, and the next walk drops it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from flowengine.ops.deferred import Decision
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.op import Op


class Rewriter:
    """One pass in progress: the new graph that a rule adds to, and who reads each value."""

    def __init__(self, source: Graph) -> None:
        self.graph = Graph()
        self._readers: dict[Value, set[Workload | None]] = defaultdict(set)
        self._copies: dict[Value, Value] = {}
        self._source = source

    def add(self, op: Op, inputs: Sequence[Value], like: Workload, *absorbed: Workload) -> Value:
        """Adds a workload with the name and pin of `like`, which also does `absorbed`'s work."""
        sources = dict.fromkeys(name for part in (like, *absorbed) for name in part.sources)
        return self.graph.add(op, inputs, like.stem, list(sources), like.pin).outputs[0]

    def private_producer(self, value: Value) -> Workload | None:
        """The value's producer, if only one workload reads the value and it is not an output."""
        readers = self._readers[value]
        return value.producer if len(readers) == 1 and None not in readers else None

    def run(self, rule: Callable[["Rewriter", Workload], Sequence[Value] | None]) -> Graph:
        """The rule gives a value for each of the workload's results, or None to keep it."""
        live = live_workloads(self._source)
        for workload in live:
            for value in workload.inputs:
                self._readers[value].add(workload)
        for value in self._source.outputs.values():
            self._readers[value].add(None)

        self.graph.inputs.update(self._source.inputs)
        for workload in live:
            current = replace(workload, inputs=tuple(map(self._copy_of, workload.inputs)))
            results = rule(self, current) or self.graph.copy(current).outputs
            for old, new in zip(workload.outputs, results, strict=True):
                self._copies[old] = new
                self._readers[new] |= self._readers[old]
        for name, value in self._source.outputs.items():
            self.graph.output(name, self._copy_of(value))
        return self.graph

    def _copy_of(self, value: Value) -> Value:
        return self._copies.get(value, value)


Rule: TypeAlias = Callable[[Rewriter, Workload], Value | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Applies a rule to the workloads that have one result, and keeps the others."""

    def on_single(rewriter: Rewriter, workload: Workload) -> list[Value] | None:
        result = rule(rewriter, workload) if len(workload.outputs) == 1 else None
        return None if result is None else [result]

    return Rewriter(graph).run(on_single)


def live_workloads(graph: Graph) -> list[Workload]:
    """The workloads that the outputs or the checks depend on, in order."""
    live = {value.producer for value in graph.outputs.values()}
    live.update(w for w in graph.workloads if isinstance(w.op, Decision) and w.op.is_check)
    for workload in reversed(graph.workloads):
        if workload in live:
            live.update(graph.predecessors(workload))
    return [workload for workload in graph.workloads if workload in live]


def may_absorb(workload: Workload, neighbour: Workload) -> bool:
    """Whether `workload` can take over a neighbour's work without breaking the neighbour's pin."""
    return neighbour.pin in (None, workload.pin)
