"""Translates the engine's workloads into the public form that plug-in devices are offered.

That form never changes, though the op classes may. Whatever it cannot say is not offered.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from flowengine.devices.plugins import interface
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.elementwise import Elementwise, EpilogueOp
from flowengine.ops.formula import Formula, Literal
from flowengine.ops.graph import Value, Workload
from flowengine.ops.movement import Transpose
from flowengine.ops.op import Op
from flowengine.ops.reductions import LayerNorm, Pool, Reduce, Softmax
from flowengine.ops.types import Array

DTYPES = frozenset(map(np.dtype, ("float32", "int32", "int8", "uint8", "bool")))
FUNCTIONS = (
    *("add", "sub", "mul", "div", "min", "max", "equal", "less", "less_equal", "where", "cast"),
    *("neg", "abs", "floor", "ceil", "rint", "sqrt", "exp", "log", "tanh", "sigmoid", "erf"),
    "gelu",
)


class NotOffered(Exception):
    """The public form cannot describe a workload. The message says what a device then lacks."""


def _in_graph(constant: Value) -> Array:
    assert constant.storage.data is not None
    return constant.storage.data.reshape(constant.type.shape_at({})).copy()


def offered(workload: Workload, read: Callable[[Value], Array] = _in_graph) -> interface.Workload:
    """`read` gives a copy of a constant's values. Raises NotOffered."""
    op = workload.op
    name, attributes = _described(op)
    if op.size_names:
        raise NotOffered("no padding that depends on the input's shape")

    def operand(value: Value) -> interface.Operand:
        if (stored := value.type.stored) not in DTYPES:
            raise NotOffered(f"no {stored}")
        shape = tuple(dim if isinstance(dim, int) else None for dim in value.dims)
        is_constant = value.storage.is_constant and value.type.is_static
        return interface.Operand(shape, stored, partial(read, value) if is_constant else None)

    inputs, outputs = (tuple(map(operand, each)) for each in (workload.inputs, workload.outputs))
    steps = _steps_of(op, len(inputs))
    return interface.Workload(
        workload.name, name, MappingProxyType(attributes), steps, inputs, outputs, partial(_run, op)
    )


def _run(op: Op, inputs: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        return [np.array(result) for result in op.evaluate(inputs)]


def _described(op: Op) -> tuple[str, dict[str, Any]]:
    """The op's public name and attributes."""
    match op:
        case Conv():
            own = {"groups": op.groups, "zero_points": op.zero_points, "order": op.order or None}
            return "conv", dataclasses.asdict(op.window) | own
        case MatMul(b_format=None):
            orders = tuple(order or None for order in (*op.orders, op.result_order))
            return "matmul", {"zero_points": op.zero_points, "orders": orders}
        case MatMul():
            raise NotOffered("no narrow weights")
        case Pool(kind="max", zero_point=0):
            return "max_pool", dataclasses.asdict(op.window)
        case Pool(kind="mean"):
            own = {"counted": op.counted, "zero_point": op.zero_point}
            return "mean_pool", dataclasses.asdict(op.window) | own
        case Reduce(kind="sum" | "mean" | "max"):
            return f"reduce_{op.kind}", {"axes": op.axes}
        case LayerNorm():
            return "layer_norm" if op.centres else "rms_norm", {"epsilon": op.epsilon}
        case Softmax():
            return "softmax", {}
        case Transpose():
            return "transpose", {"order": op.order}
        case Elementwise():
            return "elementwise", {}
    raise NotOffered(f"no {op.name}")


def _steps_of(op: Op, count: int) -> tuple[interface.Step, ...]:
    """`count` is the number of the workload's inputs."""
    if isinstance(op, Elementwise):
        return _steps(op.formula, [*range(count + len(op.formula.steps))])
    if isinstance(op, EpilogueOp) and op.epilogue:
        later = range(count + 1, count + 1 + len(op.epilogue.steps))
        return _steps(op.epilogue, [count, *range(op.arity, count), *later])
    return ()


def _steps(formula: Formula, positions: Sequence[int]) -> tuple[interface.Step, ...]:
    """`positions` has the public position for each of the formula's own."""
    steps = []
    for step in formula.steps:
        if step.dtype not in DTYPES:
            raise NotOffered(f"no {step.dtype}")
        if isinstance(step, Literal):
            steps.append(interface.Step("constant", (), step.dtype, step.value[()]))
        elif step.function in FUNCTIONS:
            operands = tuple(positions[each] for each in step.operands)
            steps.append(interface.Step(step.function, operands, step.dtype))
        else:
            raise NotOffered(f"no {step.function}")
    return tuple(steps)
