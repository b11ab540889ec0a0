"""Converters for the TFLite operators that run other subgraphs."""

from collections.abc import Sequence
from functools import partial

from flowengine.importers.tflite.node import Node, converts
from flowengine.layers import control
from flowengine.layers.graph import Value
from flowengine.layers.known import known_number
from flowengine.ops.types import require


@converts("IF")
def if_(
    node: Node, condition: Value, *inputs: Value, then_subgraph_index: int, else_subgraph_index: int
) -> list[Value]:
    sides = (partial(node.call, n, inputs) for n in (then_subgraph_index, else_subgraph_index))
    return control.branch(condition, *sides)


@converts("WHILE")
def while_(
    node: Node, *inputs: Value, cond_subgraph_index: int, body_subgraph_index: int
) -> list[Value]:
    """All that the body reads is an operand. One that it only passes on is not made a state, so
    that weights stay constants."""
    body = node.model.subgraphs[body_subgraph_index]
    count = len(node.inputs)  # variables follow
    fits = len(body.inputs) == len(body.outputs) == count
    require(fits, f"its body must take and give {count} tensors")
    flags = len(node.model.subgraphs[cond_subgraph_index].outputs)
    require(flags == 1, f"its condition must give one bool, got {flags} tensors")
    changing = [n for n in range(count) if body.inputs[n][1] != body.outputs[n][1]]
    tensors = len(changing)
    changing += range(count, len(inputs))

    def operands(states: Sequence[Value]) -> list[Value]:
        current = dict(zip(changing, states, strict=True))
        return [current.get(position, x) for position, x in enumerate(inputs)]

    def check(states: Sequence[Value], *rounds: Value) -> tuple[Value, list[Value]]:
        """Whether the condition holds, and the states after it, since it may assign variables."""
        flag, *variables = node.call(cond_subgraph_index, operands(states), *rounds)
        control.require_flag(flag)
        return flag, [*states[:tensors], *variables]

    def step(number: Value, states: Sequence[Value], _: Sequence[Value]) -> control.Round:
        results = node.call(body_subgraph_index, operands(states), number)
        goes_on, states = check([results[position] for position in changing], number)
        require(bool(changing) and not known_number(goes_on), "its loop would never end")
        return control.Round(states, (), goes_on)

    starts, firsts = check([inputs[position] for position in changing])
    if known_number(starts) == 0:
        return operands(firsts)
    return operands(control.loop(node.graph, step, firsts, None, starts))


@converts("STABLEHLO_COMPOSITE")
def composite(
    node: Node,
    *inputs: Value,
    decomposition_subgraph_index: int,
    name: bytes | None,
    version: int,
    composite_attributes: Sequence[int],
    composite_attributes_format: int,
) -> list[Value]:
    """The decomposition defines it. The other options describe that, for a kernel that knows it."""
    return node.call(decomposition_subgraph_index, inputs)
