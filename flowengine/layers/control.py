"""Branches and loops. What can be decided while the graph is built leaves no If or Loop behind."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowengine.layers.bodies import Body, declare, needs_of
from flowengine.layers.creation import constant, size_value
from flowengine.layers.graph import Graph, Value
from flowengine.layers.known import known_number, known_size
from flowengine.layers.movement import pick, stack, view
from flowengine.layers.terms import apply
from flowengine.ops.control import If, Loop
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import BOOL, INT64, may_equal, require

# Up to this many rounds are written out, counting those of the loops around. That lets passes fuse
# across rounds, and costs a copy of the body for each.
UNROLLED_ROUNDS = 32


class RankConflict(UnsupportedError):
    """The branches of an If give different ranks, so no one type describes its result."""

    def __init__(self, problem: str, condition: Value) -> None:
        super().__init__(problem)
        self.condition = condition
        self.path: tuple[str, ...] = ()  # where the If is, for an importer to fill in


def require_flag(condition: Value) -> None:
    fits = condition.dtype == BOOL and all(not isinstance(n, int) or n == 1 for n in condition.dims)
    require(fits, f"a condition must be one bool, got {condition.type}")


def branch(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Each function adds one side's work, and gives its results."""
    require_flag(condition)
    if (known := known_number(condition)) is not None:
        return list(then() if known else otherwise())
    graph = condition.graph.innermost
    built: list[Body] = []
    sides: list[int | str] = []
    for side in (otherwise, then):
        body = Body(graph, f"{len(sides)}/")
        try:
            with body.open():
                body.finish(side())
        except ModelError as error:  # a branch may be meant for other shapes than this model's
            if sides and not built:
                raise
            sides.append(str(error))
        else:
            sides.append(len(built))
            built.append(body)

    results, firsts = [], list(built[0].outputs.values())
    counts = {len(body.outputs) for body in built}
    require(len(counts) == 1, "the branches give different numbers of results")
    for first, last in zip(firsts, built[-1].outputs.values(), strict=True):
        require(first.dtype == last.dtype, f"the branches give {first.type} and {last.type}")
        if first.rank != last.rank:
            problem = f"node {graph.current_node!r} (If): a rank depends on the branch"
            raise RankConflict(f"{problem}: {first.type} or {last.type}", condition)
        dims: list[Dim | None] = [
            a if a == b and built[0].is_outer(a) else None
            for a, b in zip(first.dims, last.dims, strict=True)
        ]
        results.append((first.dtype, dims))
    op = If(*declare(graph, results), tuple(built), needs_of(built), (sides[0], sides[1]))
    captured = [value for body in built for value in body.captured]
    return _quantized_like(graph.emit_all(op, view(condition, ()), *captured), firsts)


class Round(NamedTuple):
    """What one round of a loop gives."""

    states: Sequence[Any]  # values, or in structured_control.py any structures
    entries: Sequence[Value]  # to be stacked
    goes_on: Value | None = None


# Adds one round's work, given its number, the states, and the scanned entries.
RoundBuilder: TypeAlias = Callable[[Value, Sequence[Value], Sequence[Value]], Round]


def scan(
    step: RoundBuilder, states: Sequence[Value], scanned: Sequence[Value], may_unroll: bool = True
) -> list[Value]:
    """A round for each entry along the first axis of `scanned`. Gives the states and the stacks."""
    require(all(x.rank for x in scanned), "a scalar cannot be scanned")
    length, graph = scanned[0].dims[0], scanned[0].graph.innermost
    require(all(may_equal(x.dims[0], length) for x in scanned), "the sequences differ in length")
    scanned = [view(x, (length, *x.dims[1:]), "check") for x in scanned]
    most = UNROLLED_ROUNDS if may_unroll else 0
    if not (isinstance(length, int) and 0 < length * graph.copies <= most):
        return _Looping(graph, step, states, scanned).add(size_value(graph, length), None, length)
    rounds = []
    graph.copies *= length
    try:
        for number in range(length):
            entries = [pick(x, 0, number) for x in scanned]
            rounds.append(step(constant(graph, number, INT64), states, entries))
            states = rounds[-1].states
    finally:
        graph.copies //= length
    return [*states, *stacks_of(rounds)]


def stacks_of(rounds: Sequence[Round]) -> list[Value]:
    return [stack(entries) for entries in zip(*(each.entries for each in rounds), strict=True)]


def loop(
    graph: Graph,
    step: RoundBuilder,
    states: Sequence[Value],
    limit: Value | None,
    starts: Value | None,
) -> list[Value]:
    """Rounds until `limit`, or until one says to stop. Gives the states and the stacks."""
    length = None
    if limit is None:
        limit = constant(graph, np.iinfo(INT64).max, INT64)
    elif starts is None or known_number(starts):
        length = known_size(apply("max", view(limit, ()), 0))
    return _Looping(graph.innermost, step, states, ()).add(limit, starts, length)


@dataclass
class _Looping:
    """Builds the body of one loop from a function that builds a round, and adds the node."""

    graph: Graph
    step: RoundBuilder
    states: Sequence[Value]
    scanned: Sequence[Value]

    def add(self, limit: Value, starts: Value | None, length: Dim | None) -> list[Value]:
        """`length` is the number of rounds, unless one of them says to stop."""
        body, states, last = self._body()
        flags = [] if last.goes_on is None or known_number(last.goes_on) else [last.goes_on]
        with body.open():
            body.finish([*last.states, *last.entries, *(view(flag, ()) for flag in flags)])

        def outer(dims: Dims) -> list[Dim | None]:
            return [dim if body.is_outer(dim) else None for dim in dims]

        rounds = None if flags else length
        types = [(x.dtype, outer(x.dims)) for x in states]
        types += [(y.dtype, [rounds, *outer(y.dims)]) for y in last.entries]
        counts = len(states), len(self.scanned)
        op = Loop(
            *declare(self.graph, types), (body,), needs_of([body]), *counts, bool(flags), rounds
        )
        starts = constant(self.graph, True, BOOL) if starts is None else starts
        header = view(limit, ()), view(starts, ())
        results = self.graph.emit_all(op, *header, *self.states, *self.scanned, *body.captured)
        return _quantized_like(results, [*states, *last.entries])

    def _body(self) -> tuple[Body, list[Value], Round]:
        """Starts with the states' first shapes, and opens each axis that a round changes."""
        shapes: list[list[Dim | str]] = [list(x.dims) for x in self.states]
        numbers = itertools.count()
        while True:
            body = Body(self.graph)
            number = body.parameter((), INT64)
            pairs = zip(shapes, self.states, strict=True)
            states = [body.parameter(shape, x.dtype, x.quant) for shape, x in pairs]
            entries = [body.parameter(x.dims[1:], x.dtype, x.quant) for x in self.scanned]
            with body.open():
                last, is_settled = self.step(number, states, entries), True
            require(len(last.states) == len(states), f"the body must give {len(states)} states")
            for shape, old, new in zip(shapes, states, last.states, strict=True):
                require(old.dtype == new.dtype, f"a state changes from {old.type} to {new.type}")
                if old.rank != new.rank:
                    raise UnsupportedError(f"a state's rank changes: {old.type} to {new.type}")
                for axis, dim in enumerate(new.dims):
                    if not isinstance(shape[axis], str) and dim != shape[axis]:
                        shape[axis], is_settled = f"{body.label}state:{next(numbers)}", False
            if is_settled:
                return body, states, last


def _quantized_like(results: list[Value], models: Sequence[Value]) -> list[Value]:
    for result, model in zip(results, models, strict=True):
        result.type = result.type.with_quant(model.quant)
    return results
