"""ONNX models of one small recurrent layer with seeded weights, at batch 1, and their input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 64  # both of the input and of the state

Layer = tuple[onnx.NodeProto, dict[str, tuple[int, ...]]]  # from x to y, and its weights' shapes


def _floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def _gated(op: str, gates: int, **attributes: int) -> Layer:
    rows = gates * WIDTH
    shapes = {"w": (1, rows, WIDTH), "r": (1, rows, WIDTH), "b": (1, 2 * rows)}
    return helper.make_node(op, ["x", *shapes], ["y"], hidden_size=WIDTH, **attributes), shapes


def _scan() -> Layer:
    """Each step computes h = tanh(x w + h r + b)."""
    nodes = [
        helper.make_node("MatMul", ["row", "w"], ["from_row"]),
        helper.make_node("MatMul", ["h", "r"], ["from_h"]),
        helper.make_node("Add", ["from_row", "from_h"], ["both"]),
        helper.make_node("Add", ["both", "b"], ["biased"]),
        helper.make_node("Tanh", ["biased"], ["next_h"]),
        helper.make_node("Identity", ["next_h"], ["result"]),
    ]
    inputs = [_floats("h", 1, WIDTH), _floats("row", 1, WIDTH)]
    outputs = [_floats("next_h", 1, WIDTH), _floats("result", 1, WIDTH)]
    body = helper.make_graph(nodes, "step", inputs, outputs)
    node = helper.make_node("Scan", ["first_h", "x"], ["last_h", "y"], body=body, num_scan_inputs=1)
    return node, {"w": (WIDTH, WIDTH), "r": (WIDTH, WIDTH), "b": (WIDTH,), "first_h": (1, WIDTH)}


CELLS: dict[str, Callable[[], Layer]] = {
    "LSTM": partial(_gated, "LSTM", 4),
    "GRU": partial(_gated, "GRU", 3),
    "GRU linear before reset": partial(_gated, "GRU", 3, linear_before_reset=1),
    "Scan": _scan,
}


def model(cell: str, steps: int | str) -> bytes:
    """The file's contents. Its output is every step's state. A name for `steps` leaves it open."""
    (node, shapes), random, bound = CELLS[cell](), np.random.default_rng(0), WIDTH**-0.5
    weights = [
        numpy_helper.from_array(random.uniform(-bound, bound, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    directions = () if node.op_type == "Scan" else (1,)
    x, y = _floats("x", steps, 1, WIDTH), _floats("y", steps, *directions, 1, WIDTH)
    graph = helper.make_graph([node], cell, [x], [y], weights)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def sequence(steps: int) -> dict[str, Any]:
    return {"x": np.random.default_rng(1).standard_normal((steps, 1, WIDTH), np.float32)}
