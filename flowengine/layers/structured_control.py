"""Branches and loops whose results and states may be any structure, such as a sequence."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, cast

from flowengine.layers import control, sequences
from flowengine.layers.bodies import Body
from flowengine.layers.control import Round
from flowengine.layers.graph import Graph, Value
from flowengine.layers.movement import stack, view
from flowengine.layers.sequences import Packed, TensorSequence
from flowengine.layers.structures import Optional, Structure, packed, parts_of, rebuilt, widened
from flowengine.ops.sizes import Dim
from flowengine.ops.types import require

Side = Callable[[], Sequence[Structure]]
# Adds one round's work, given its number and the states. The new states may be structures too.
Step = Callable[[Value, Sequence[Any]], Round]


def branch(condition: Value, then: Side, otherwise: Side) -> list[Structure]:
    """`control.branch`, for a condition that is not constant."""
    sides: list[tuple[list[Structure], Callable[[Dim], bool]]] = []

    def taken_apart(side: Side) -> list[Value]:
        results = list(map(packed, side()))
        sides.append((results, _open_body(condition.graph).is_outer))
        return _all_parts(results)

    parts = iter(
        control.branch(condition, lambda: taken_apart(then), lambda: taken_apart(otherwise))
    )
    models = sides[0][0]
    for results, is_outer in sides:
        require(len(results) == len(models), "the branches give different numbers of results")
        models = [widened(x, y, is_outer) for x, y in zip(models, results, strict=True)]
    return [rebuilt(model, parts) for model in models]


def loop(
    graph: Graph, step: Step, states: Sequence[Structure], limit: Value | None, starts: Value | None
) -> list[Structure]:
    """`control.loop`. It gives the last states and the stacks."""
    arguments = graph, step, states, limit, starts
    return appending_loop(*arguments) or _carrying_loop(*arguments)


def appending_loop(
    graph: Graph, step: Step, states: Sequence[Structure], limit: Value | None, starts: Value | None
) -> list[Structure] | None:
    """`loop`, or None unless it has sequences and only appends items of one shape to each."""
    if any(isinstance(state, TensorSequence) for state in states):
        with suppress(_NotOnlyAppended):
            return _stacking_loop(graph, step, states, limit, starts)
    return None


class _Widened(Exception):
    """A round has shown that a sequence holds more kinds of item than its body was built for."""

    def __init__(self, states: list[Structure]) -> None:
        self.states = states


def _carrying_loop(
    graph: Graph, step: Step, states: Sequence[Structure], limit: Value | None, starts: Value | None
) -> list[Structure]:
    """Each part of each state is a state of the Loop."""
    models = list(map(packed, states))

    def flat_step(number: Value, parts: Sequence[Value], _: Sequence[Value]) -> Round:
        unread = iter(parts)
        given = step(number, [rebuilt(model, unread) for model in models])
        require(len(given.states) == len(models), f"the body must give {len(models)} states")
        pairs = [(x, packed(_like(x, y))) for x, y in zip(models, given.states, strict=True)]
        wider = [widened(x, y, _open_body(graph).is_outer) for x, y in pairs]
        if wider != models:
            raise _Widened(wider)
        return given._replace(states=_all_parts([y for _, y in pairs]))

    while True:
        try:
            results = iter(control.loop(graph, flat_step, _all_parts(models), limit, starts))
        except _Widened as found:
            models = found.states
        else:
            return [*(rebuilt(model, results) for model in models), *results]


class _NotOnlyAppended(Exception):
    """A loop's body does more with a sequence than to append items of one shape."""


class _Unread:
    """Stands for a sequence's earlier items, in a body that is expected never to look at them."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotOnlyAppended


def _stacking_loop(
    graph: Graph, step: Step, states: Sequence[Structure], limit: Value | None, starts: Value | None
) -> list[Structure]:
    """What is appended is stacked, as a scan's outputs are. So no round copies earlier items."""
    lists = {n: x for n, x in enumerate(states) if isinstance(x, TensorSequence)}
    heads = {n: cast(Packed, _Unread()) for n in lists}

    def appended(place: int, y: object) -> Value:
        if not (isinstance(y, TensorSequence) and y.head is heads[place]):
            raise _NotOnlyAppended
        items = [x for x in y.items if isinstance(x, Value)]
        if len({x.dims for x in items}) != 1:
            raise _NotOnlyAppended
        if not all(map(_open_body(graph).is_outer, items[0].dims)):
            raise _NotOnlyAppended
        return stack(items)

    def stacking_step(number: Value, others: Sequence[Any]) -> Round:
        current = list(others)
        for place, x in lists.items():
            current.insert(place, replace(x, items=(), head=heads[place]))
        given = step(number, current)
        require(len(given.states) == len(states), f"the body must give {len(states)} states")
        entries = [appended(place, given.states[place]) for place in lists]
        kept = [y for place, y in enumerate(given.states) if place not in lists]
        return Round(kept, [*given.entries, *entries], given.goes_on)

    others = [x for place, x in enumerate(states) if place not in lists]
    results = _carrying_loop(graph, stacking_step, others, limit, starts)
    results, stacks = results[: -len(lists)], cast(list[Value], results[-len(lists) :])
    for (place, x), y in zip(lists.items(), stacks, strict=True):
        results.insert(place, sequences.extended(x, view(y, (y.dims[0] * y.dims[1], *y.dims[2:]))))
    return results


def _like(state: Structure, new: Any) -> Structure:
    """A body may give an optional state's content in its place."""
    is_content = isinstance(state, Optional) and not isinstance(new, Optional)
    return Optional.of(new) if is_content else cast(Structure, new)


def _all_parts(values: Sequence[Structure]) -> list[Value]:
    return [part for value in values for part in parts_of(value)]


def _open_body(graph: Graph) -> Body:
    return cast(Body, graph.innermost)
