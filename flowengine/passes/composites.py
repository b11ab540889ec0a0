"""Replaces each composite op that some device lacks a kernel for with its expansion."""

from collections.abc import Callable, Sequence

from flowengine.ops.composite import Composite
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.passes.rewrite import Rewriter, drop_dead_nodes, renumbered


def expand_composites(graph: Graph, runs_whole: Callable[[Workload], bool]) -> Graph:
    """It comes before the other passes, so that they can fuse the parts with their neighbours."""

    def rule(rewriter: Rewriter, workload: Workload) -> Sequence[Value] | None:
        if not isinstance(workload.op, Composite) or runs_whole(workload):
            return None
        return workload.op.expand(lambda op, *xs: rewriter.add(op, xs, workload), workload.inputs)

    if all(runs_whole(w) for w in graph.workloads if isinstance(w.op, Composite)):
        return graph
    drop_dead_nodes(graph)
    Rewriter(graph).run(rule)
    return renumbered(graph)
