"""The graph traversal that the passes share.

A pass visits the workloads in order, and changes the graph in place. Its rule sees each one with
its inputs already rewritten, and may return a value to use in place of the workload's result.
Whatever that leaves unread is dead, and is dropped at the end. So a pass that finds nothing to do
costs little more than a call of its rule for each workload.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TypeAlias

from flowengine.ops.deferred import Decision
from flowengine.ops.graph import Body, Graph, Value, Workload
from flowengine.ops.op import Op


class Rewriter:
    """One pass in progress: the workloads that it has kept or added, and who reads each value."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._before = graph.workloads
        self._after: list[Workload] = []
        self._replacements: dict[Value, Value] = {}

    def add(
        self, op: Op, inputs: Sequence[Value], like: Workload, *absorbed: Workload, part: str = ""
    ) -> Value:
        """Adds a workload with the name and pin of `like`, which also does `absorbed`'s work.

        `part` names a workload that only helps `like`.
        """
        sources = {name: None for each in (like, *absorbed) for name in each.sources}
        stem = f"{like.stem}/{part}" if part else like.stem
        workload = self.graph.add(op, inputs, stem, tuple(sources), like.pin)
        self._after.append(workload)
        return workload.outputs[0]

    def private_producer(self, value: Value) -> Workload | None:
        """The value's producer, if only one workload reads the value and it is not an output."""
        return value.producer if self._only_reader.get(value) else None

    def run(self, rule: Callable[["Rewriter", Workload], Value | Sequence[Value] | None]) -> None:
        """The rule gives a value for each of the workload's results, or None to keep it."""
        graph, replacements = self.graph, self._replacements
        for workload in self._before:
            if replacements and not replacements.keys().isdisjoint(workload.inputs):
                self._redirect(workload)
            results = rule(self, workload)
            if results is None:
                self._after.append(workload)
            else:
                self._replace(workload, [results] if isinstance(results, Value) else results)
        if self._after != self._before:
            graph.outputs = {name: replacements.get(y, y) for name, y in graph.outputs.items()}
            graph.keep_only(_live(graph, self._after))

    @cached_property
    def _only_reader(self) -> dict[Value, Workload | None]:
        """Of each computed value, as the pass found it: None for several, or for an output.

        It is first needed before anything has changed, since `_replace` uses it.
        """
        readers: dict[Value, Workload | None] = dict.fromkeys(self.graph.outputs.values())
        for workload in self._before:
            for value in workload.inputs:
                if value.producer and readers.setdefault(value, workload) is not workload:
                    readers[value] = None
        return readers

    def _redirect(self, workload: Workload) -> None:
        before = workload.inputs
        workload.inputs = tuple([self._replacements.get(value, value) for value in before])
        for value in before:
            if self._only_reader.get(value) is workload:  # so that a folded constant can be freed
                self._replacements.pop(value, None)

    def _replace(self, workload: Workload, results: Sequence[Value]) -> None:
        readers = self._only_reader
        for old, new in zip(workload.outputs, results, strict=True):
            self._replacements[old] = new
            if new.producer and old in readers:
                reader = readers[old]
                readers[new] = reader if readers.get(new, reader) is reader else None
        workload.discard()


Rule: TypeAlias = Callable[[Rewriter, Workload], Value | None]


def rewrite(graph: Graph, rule: Rule) -> None:
    """Applies a rule to the workloads that have one result, and keeps the others."""

    def on_single(rewriter: Rewriter, workload: Workload) -> Value | None:
        return rule(rewriter, workload) if len(workload.outputs) == 1 else None

    Rewriter(graph).run(on_single)


def drop_dead_nodes(graph: Graph) -> None:
    graph.keep_only(_live(graph, graph.workloads))


def _live(graph: Graph, workloads: Sequence[Workload]) -> list[Workload]:
    """Those of the workloads that the outputs or the checks depend on, in order."""
    needed = {value.producer for value in graph.outputs.values()}
    live = []
    for workload in reversed(workloads):
        if workload in needed or (isinstance(workload.op, Decision) and workload.op.is_check):
            live.append(workload)
            needed.update(graph.predecessors(workload))
    return live[::-1]


def copy_graph(
    source: Body,
    outputs: Mapping[str, Value],
    pin_of: Callable[[Workload], str | None] = attrgetter("pin"),
) -> Graph:
    """A copy with these outputs, which shares only ops, types and arrays with the source.

    Workloads that ask for one name are numbered afresh, in their order.
    """
    graph = Graph()
    copies: dict[Value, Value] = {}

    def copy_of(value: Value) -> Value:
        if value not in copies:  # an input or a constant
            copies[value] = Value(value.name, value.type, value.data)
        return copies[value]

    graph.inputs.update({name: copy_of(value) for name, value in source.inputs.items()})
    for workload in source.workloads:
        twin = graph.copy(workload, tuple(map(copy_of, workload.inputs)), pin_of(workload))
        copies.update(zip(workload.outputs, twin.outputs, strict=True))
    for name, value in outputs.items():
        graph.output(name, copy_of(value))
    return graph


def renumbered(graph: Graph) -> Graph:
    """A copy whose names do not show what passes have added and dropped. It empties the graph."""
    copy = copy_graph(graph, graph.outputs)
    graph.dismantle()
    return copy


def may_absorb(workload: Workload, neighbour: Workload) -> bool:
    """Whether `workload` can take over a neighbour's work without breaking the neighbour's pin."""
    return neighbour.pin in (None, workload.pin)
