"""Converters for If, Loop and Scan. What can be decided at load leaves no such op behind."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers import conditions, control, structured_control
from flowengine.layers.control import RankConflict, Round, require_flag
from flowengine.layers.graph import Value
from flowengine.layers.known import known_number
from flowengine.layers.movement import transposed
from flowengine.layers.structured_control import Step, appending_loop
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import inverse
from flowengine.ops.types import BOOL, INT64, axis_in, require

_MOST_WRITTEN_ROUNDS = 4096


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it converts it on some inputs, and gives its outputs.

    After the inputs come the iteration numbers of the loops that the node itself puts around it.
    """

    convert: Callable[..., list[Any]]
    element_types: Sequence[int] = ()  # of its outputs, or 0 where they are not declared

    def __call__(self, inputs: Sequence[Any], *rounds: Value) -> list[Any]:
        return self.convert(inputs, *rounds)


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(value, Value) for value in values):
        raise UnsupportedError("only tensors of numbers can be scanned or stacked")
    return list(values)


@converts("If")
def if_(node: Node, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    require_flag(condition)
    if (known := known_number(condition)) is not None:
        return (then_branch if known else else_branch)(())
    try:
        return structured_control.branch(
            condition, lambda: then_branch(()), lambda: else_branch(())
        )
    except RankConflict:
        holds, assumptions = conditions.as_size(condition), node.graph.assumptions
        if not node.assumes_branches or holds is None or not assumptions.covers(holds):
            raise
    return (then_branch if assumptions.likely(holds) else else_branch)(())


@converts("Loop")
def loop(
    node: Node,
    limit: Value | None = None,
    starts: Value | None = None,
    *states: Any,
    body: Subgraph,
) -> list[Any]:
    def step(number: Value, current: Sequence[Any]) -> Round:
        goes_on, *results = body([number, node.constant(True, BOOL), *current], number)
        require_flag(goes_on)
        return Round(results[: len(states)], _tensors(results[len(states) :]), goes_on)

    if starts is not None:
        require_flag(starts)
    count = int(known_number(limit) or 0) if limit else 0
    can_write_out = 0 < count <= _MOST_WRITTEN_ROUNDS
    has_structures = not all(isinstance(state, Value) for state in states)
    if can_write_out and has_structures:
        with suppress(UnsupportedError):
            is_long = count > control.UNROLLED_ROUNDS
            if is_long and (found := appending_loop(node.graph, step, states, limit, starts)):
                return found
        with suppress(UnsupportedError):  # so that its sequences keep a known length
            return _written_out(node, step, states, count, starts)
    try:
        return structured_control.loop(node.graph, step, states, limit, starts)
    except UnsupportedError:  # a rank may depend on the round
        if can_write_out and not has_structures:
            with suppress(UnsupportedError):
                return _written_out(node, step, states, count, starts)
        raise


def _written_out(
    node: Node, step: Step, states: Sequence[Any], count: int, starts: Value | None
) -> list[Any]:
    """A copy of the body for each round."""
    rounds: list[Round] = []
    for number in range(count):
        goes_on = True if starts is None else known_number(starts)
        if goes_on is None or not (goes_on or rounds):
            raise UnsupportedError("its rounds are not known at load")
        if not goes_on:
            break
        rounds.append(step(node.constant(number, INT64), states))
        states, _, starts = rounds[-1]
    return [*states, *control.stacks_of(rounds)]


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

    def whole(given: Sequence[Value], *rounds: Value) -> list[Value]:
        def step(number: Value, states: Sequence[Value], entries: Sequence[Value]) -> Round:
            results = _tensors(body([*states, *entries], *rounds, number))
            return Round(results[:count], results[count:])

        scanned = []
        backwards = directions or scan_input_directions
        for x, axis, is_reversed in _with_options(given[count:], scan_input_axes, backwards):
            x = transposed(x, _axis_first(x.rank, axis))
            scanned.append(layers.reverse(x, [0] * is_reversed))
        results = control.scan(step, given[:count], scanned)
        stacks = _with_options(results[count:], scan_output_axes, scan_output_directions)
        return results[:count] + [
            transposed(layers.reverse(y, [0] * is_reversed), inverse(_axis_first(y.rank, axis)))
            for y, axis, is_reversed in stacks
        ]

    if node.opset >= 9:
        return whole(operands)
    if inputs[0] is not None:
        raise UnsupportedError("sequence_lens is not supported")
    # Opset 8 has a batch axis before all others, and scans each entry of the batch apart.
    return control.scan(lambda number, _, each: Round((), whole(each, number)), (), operands)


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
