"""Works out which workloads a trace's spans stand for, and how they share a segment's time.

A span is named after one workload, or "first .. last" after a segment. A real device may have run
an If or a Loop within a segment, where a simulated one has the host run its bodies.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from flowengine.ops.control import ControlOp, Loop, all_workloads, bodies_of
from flowengine.ops.dense import Conv
from flowengine.ops.graph import Body, Workload
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Sizes, evaluate
from flowengine.schedulers.placement.costs import work_at
from flowengine.schedulers.tracing.samples import Piece

_BETWEEN = " .. "


class _Range(NamedTuple):
    """Positions in a graph's workloads, both included."""

    piece: Piece
    first: int
    last: int


class SpanNames:
    """Matches the names of spans with a model's graph, and with the bodies in it."""

    def __init__(self, graph: Body) -> None:
        self._orders = {each: each.workloads for each in _graphs(graph)}
        self._positions = {
            each: {workload.name: number for number, workload in enumerate(order)}
            for each, order in self._orders.items()
        }
        self._stages = {w: n for each in self._orders for w, n in _stage_numbers(each).items()}
        self._bodies = list(self._orders)[1:]

    def has(self, piece: Piece) -> bool:
        return any(self._range(graph, piece) for graph in self._orders)

    def is_in_body(self, piece: Piece) -> bool:
        return any(self._range(body, piece) for body in self._bodies)

    def members(self, pieces: Collection[Piece]) -> Iterator[tuple[Piece, list[Workload]]]:
        """Deals the workloads among one request's pieces, each to at most one."""
        ranges = {
            graph: [found for piece in pieces if (found := self._range(graph, piece))]
            for graph in self._orders
        }
        for graph in self._orders:
            dealt = defaultdict(list)
            for workload, piece in self._owners(graph, ranges[graph]).items():
                if isinstance(op := workload.op, ControlOp):
                    inner = (each for body in op.bodies for each in _graphs(body))
                    computes = not op.defines and not any(ranges[each] for each in inner)
                else:
                    computes = _computes(workload)
                if computes:
                    dealt[piece].append(workload)
            yield from dealt.items()

    def _owners(self, graph: Body, ranges: Sequence[_Range]) -> dict[Workload, Piece]:
        """A name tells only a segment's ends. What lies between goes to the narrowest around it."""
        order, owners = self._orders[graph], dict[Workload, Piece]()
        segments = sorted((r for r in ranges if r.first < r.last), key=lambda r: r.first - r.last)
        # Devices that run side by side may take the workloads in another order than the graph's.
        if segments and len({each.piece.device for each in ranges}) > 1:
            owners |= dict.fromkeys(order, segments[0].piece)
        for piece, first, last in segments:
            stage = self._stages[order[first]]
            owners |= {w: piece for w in order[first:last] if self._stages[w] == stage}
        owners |= {order[end]: piece for piece, *ends in ranges for end in ends}
        # A real device may have run convolutions as one chain, which has the name of the last.
        for workload in reversed(order):
            if workload in owners and isinstance(workload.op, Conv):
                before = workload.inputs[0].producer
                if before and isinstance(before.op, Conv):
                    owners.setdefault(before, owners[workload])
        return owners

    def _range(self, graph: Body, piece: Piece) -> _Range | None:
        positions, words = self._positions[graph], piece.name.split(_BETWEEN)
        halves = ((words[:n], words[n:]) for n in range(1, len(words)))
        for ends in ((words, words), *halves):
            first, last = (positions.get(_BETWEEN.join(end)) for end in ends)
            if first is not None and last is not None:
                return _Range(piece, min(first, last), max(first, last))
        return None


def weights_at(workloads: Iterable[Workload], sizes: Sizes) -> tuple[dict[Workload, float], float]:
    """The weight of one execution of each workload, in bodies too, and of all the executions.

    Their sum is the same whichever way an If goes, and however long data keeps a Loop going. For
    that, each branch weighs as much as the lightest, and such a Loop weighs nothing.
    """
    weights, total = dict[Workload, float](), 0.0
    for workload in workloads:
        if isinstance(op := workload.op, ControlOp):
            bodies = [weights_at(body.workloads, sizes) for body in op.bodies]
            least, rounds = min((each for _, each in bodies), default=0.0), 1
            if isinstance(op, Loop):
                rounds = 0 if op.rounds is None else max(evaluate(op.rounds, sizes), 0)
            for inner, whole in bodies:
                scale = least / whole if whole and rounds else 0
                weights |= {each: scale * weight for each, weight in inner.items()}
            total += rounds * least
        elif _computes(workload):
            weights[workload] = max(work_at(workload, sizes), 1)
            total += weights[workload]
    return weights, total


def with_bodies(workloads: Sequence[Workload]) -> list[Workload]:
    """Those that a device computes, among these and in their bodies."""
    bodies = (body for w in workloads if isinstance(w.op, ControlOp) for body in w.op.bodies)
    return list(filter(_computes, [*workloads, *(w for b in bodies for w in all_workloads(b))]))


def _computes(workload: Workload) -> bool:
    return not (workload.is_view or isinstance(workload.op, DeferredOp))


def _graphs(graph: Body) -> list[Body]:
    return [graph, *(inner for body in bodies_of(graph) for inner in _graphs(body))]


def _stage_numbers(graph: Body) -> dict[Workload, int]:
    """How many times data must have decided a size before each workload can run."""
    numbers: dict[Workload, int] = {}
    for workload in graph.workloads:
        earlier = graph.predecessors(workload)
        numbers[workload] = max(
            (numbers[w] + (isinstance(w.op, DeferredOp) and bool(w.op.defines)) for w in earlier),
            default=0,
        )
    return numbers
