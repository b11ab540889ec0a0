"""Converters for If, Loop and Scan. What can be decided at load leaves no such op behind."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from flowengine.importers.onnx import bodies
from flowengine.importers.onnx.bodies import Body, Round, declare, needs_of
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.graph import Value
from flowengine.ops.control import If
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.movement import inverse
from flowengine.ops.sizes import Dim
from flowengine.ops.types import BOOL, INT64, axis_in, require

# Converts a graph attribute into the node's graph, on these inputs, and gives its outputs.
Subgraph: TypeAlias = Callable[[Node, Sequence[Any]], list[Any]]

_MOST_WRITTEN_ROUNDS = 4096


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(value, Value) for value in values):
        raise UnsupportedError(
            "a sequence or an optional must not depend on a branch or a loop that data decides"
        )
    return list(values)


def _require_flag(condition: Value) -> None:
    fits = condition.dtype == BOOL and all(not isinstance(n, int) or n == 1 for n in condition.dims)
    require(fits, f"a condition must be one bool, got {condition.type}")


class RankConflict(UnsupportedError):
    """The branches give different ranks. What follows them may still agree, within each branch."""

    def __init__(self, problem: str, condition: Value) -> None:
        super().__init__(problem)
        self.condition = condition
        self.path: tuple[str, ...] = ()  # to the If, by the first outputs of the nodes around it


@converts("If")
def if_(node: Node, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    _require_flag(condition)
    if (known := node.number(condition)) is not None:
        return (then_branch if known else else_branch)(node, ())
    built: list[Body] = []
    branches: list[int | str] = []
    for branch in (else_branch, then_branch):
        body = Body(node)
        body.label += f"{len(branches)}/"
        try:
            body.finish(_tensors(branch(body.builder, ())))
        except ModelError as error:  # a branch may be meant for other shapes than this model's
            if branches and not built:
                raise
            branches.append(str(error))
        else:
            branches.append(len(built))
            built.append(body)

    results = []
    counts = {len(body.outputs) for body in built}
    require(len(counts) == 1, "the branches give different numbers of results")
    for values in zip(*(body.outputs.values() for body in built), strict=True):
        first, last = values[0], values[-1]
        require(first.dtype == last.dtype, f"the branches give {first.type} and {last.type}")
        if first.rank != last.rank:
            problem = f"node {node.name!r} (If): a rank depends on the branch"
            raise RankConflict(f"{problem}: {first.type} or {last.type}", condition)
        dims: list[Dim | None] = [
            a if a == b and built[0].is_outer(a) else None
            for a, b in zip(first.dims, last.dims, strict=True)
        ]
        results.append((first.dtype, dims))
    op = If(*declare(node, results), tuple(built), needs_of(built), (branches[0], branches[1]))
    captured = [value for body in built for value in body.captured]
    return node.add_all(op, node.reshape(condition, ()), *captured)


@converts("Loop")
def loop(
    node: Node,
    limit: Value | None = None,
    starts: Value | None = None,
    *states: Any,
    body: Subgraph,
) -> list[Any]:
    def step(inner: Node, number: Value, current: Sequence[Any], _: Sequence[Value]) -> Round:
        goes_on, *results = body(
            inner.in_round(number), [number, inner.constant(True, BOOL), *current]
        )
        _require_flag(goes_on)
        return Round(results[: len(states)], _tensors(results[len(states) :]), goes_on)

    if starts is not None:
        _require_flag(starts)
    if not all(isinstance(state, Value) for state in states):
        return _written_out(node, step, states, limit, starts)
    try:
        return bodies.loop(node, step, states, limit, starts)
    except UnsupportedError:  # the body may need its round's number, as a position in a sequence
        if limit is not None and node.number(limit):
            with suppress(UnsupportedError):
                return _written_out(node, step, states, limit, starts)
        raise


def _written_out(
    node: Node,
    step: bodies.RoundBuilder,
    states: Sequence[Any],
    limit: Value | None,
    starts: Value | None,
) -> list[Any]:
    """A copy of the body for each round, where no one body could serve them all."""

    def decided(number: Value | None, default: int) -> int:
        known = default if number is None else node.number(number)
        if known is None:
            raise UnsupportedError("a loop over a sequence needs a fixed number of rounds")
        return int(known)

    rounds: list[Round] = []
    while len(rounds) < decided(limit, _MOST_WRITTEN_ROUNDS + 1) and decided(starts, True):
        if len(rounds) == _MOST_WRITTEN_ROUNDS:
            raise UnsupportedError(f"a loop over a sequence may have {len(rounds)} rounds at most")
        rounds.append(step(node, node.constant(len(rounds), INT64), states, ()))
        states, _, starts = rounds[-1]
    return [*states, *bodies.stacks_of(node, [each.entries for each in rounds])]


@converts("Scan")
def scan(
    node: Node,
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    operands = _tensors(inputs[node.opset < 9 :])
    require(0 < num_scan_inputs <= len(operands), f"{num_scan_inputs} inputs cannot be scanned")
    count = len(operands) - num_scan_inputs

    def step(
        inner: Node, number: Value, states: Sequence[Value], entries: Sequence[Value]
    ) -> Round:
        results = _tensors(body(inner.in_round(number), [*states, *entries]))
        return Round(results[:count], results[count:])

    def whole(outer: Node, given: Sequence[Value]) -> list[Value]:
        scanned = []
        backwards = directions or scan_input_directions
        for x, axis, is_reversed in _with_options(given[count:], scan_input_axes, backwards):
            x = outer.transpose(x, _axis_first(x.rank, axis))
            scanned.append(outer.reverse(x, 0) if is_reversed else x)
        results = bodies.scan(outer, step, given[:count], scanned)
        stacks = _with_options(results[count:], scan_output_axes, scan_output_directions)
        return results[:count] + [
            outer.transpose(outer.reverse(y, 0) if back else y, inverse(_axis_first(y.rank, axis)))
            for y, axis, back in stacks
        ]

    if node.opset >= 9:
        return whole(node, operands)
    if inputs[0] is not None:
        raise UnsupportedError("sequence_lens is not supported")
    # Opset 8 has a batch axis before all others, and scans each entry of the batch apart.
    return bodies.scan(
        node, lambda inner, n, _, each: Round((), whole(inner.in_round(n), each)), (), operands
    )


def _with_options(
    values: Sequence[Value], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Value, int, int]]:
    fits = {len(axes), len(directions)} <= {0, len(values)}
    require(fits, f"needs an axis and a direction for each of {len(values)} sequences")
    zeros = [0] * len(values)
    return list(zip(values, axes or zeros, directions or zeros, strict=True))


def _axis_first(rank: int, axis: int) -> tuple[int, ...]:
    axis = axis_in(axis, rank)
    return (axis, *range(axis), *range(axis + 1, rank))
