"""Converters for If, Loop and Scan. What can be decided at load leaves no such op behind."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers import control
from flowengine.layers.control import Round, require_flag
from flowengine.layers.graph import Value
from flowengine.layers.known import known_number
from flowengine.layers.movement import transposed
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import inverse
from flowengine.ops.types import BOOL, INT64, axis_in, require

_MOST_WRITTEN_ROUNDS = 4096


class Subgraph(Protocol):
    """Converts a graph attribute on these inputs, and gives its outputs.

    `rounds` are the iteration numbers of the loops that the node itself puts around it.
    """

    def __call__(self, inputs: Sequence[Any], *rounds: Value) -> list[Any]: ...


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(value, Value) for value in values):
        raise UnsupportedError(
            "a sequence or an optional must not depend on a branch or a loop that data decides"
        )
    return list(values)


@converts("If")
def if_(node: Node, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    require_flag(condition)
    if (known := known_number(condition)) is not None:
        return (then_branch if known else else_branch)(())
    return control.branch(
        condition, lambda: _tensors(then_branch(())), lambda: _tensors(else_branch(()))
    )


@converts("Loop")
def loop(
    node: Node,
    limit: Value | None = None,
    starts: Value | None = None,
    *states: Any,
    body: Subgraph,
) -> list[Any]:
    def step(number: Value, current: Sequence[Any], _: Sequence[Value]) -> Round:
        goes_on, *results = body([number, node.constant(True, BOOL), *current], number)
        require_flag(goes_on)
        return Round(results[: len(states)], _tensors(results[len(states) :]), goes_on)

    if starts is not None:
        require_flag(starts)
    if not all(isinstance(state, Value) for state in states):
        return _written_out(node, step, states, limit, starts)
    try:
        return control.loop(node.graph, step, states, limit, starts)
    except UnsupportedError:  # the body may need its round's number, as a position in a sequence
        if limit is not None and known_number(limit):
            with suppress(UnsupportedError):
                return _written_out(node, step, states, limit, starts)
        raise


def _written_out(
    node: Node,
    step: control.RoundBuilder,
    states: Sequence[Any],
    limit: Value | None,
    starts: Value | None,
) -> list[Any]:
    """A copy of the body for each round, where no one body could serve them all."""

    def decided(number: Value | None, default: int) -> int:
        known = default if number is None else known_number(number)
        if known is None:
            raise UnsupportedError("a loop over a sequence needs a fixed number of rounds")
        return int(known)

    rounds: list[Round] = []
    while len(rounds) < decided(limit, _MOST_WRITTEN_ROUNDS + 1) and decided(starts, True):
        if len(rounds) == _MOST_WRITTEN_ROUNDS:
            raise UnsupportedError(f"a loop over a sequence may have {len(rounds)} rounds at most")
        rounds.append(step(node.constant(len(rounds), INT64), states, ()))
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
