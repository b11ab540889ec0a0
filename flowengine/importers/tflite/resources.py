"""Converters for TFLite's operators on resource variables."""

import numpy as np

from flowengine.importers.tflite.node import Node, converts
from flowengine.layers.graph import Value


@converts("VAR_HANDLE")
def var_handle(node: Node, *, container: bytes | None, shared_name: bytes | None) -> Value:
    """A placeholder. The `VariableTable` has read the options, and follows the handle."""
    return node.graph.constant(np.int32(0))


@converts("READ_VARIABLE")
def read_variable(node: Node, handle: Value) -> Value:
    return node.variables[str(node.variable_names[0])]


@converts("ASSIGN_VARIABLE")
def assign_variable(node: Node, handle: Value, value: Value) -> list[Value]:
    node.assign(0, value)
    return []


@converts("CALL_ONCE")
def call_once(node: Node, *, init_subgraph_index: int) -> list[Value]:
    """Its subgraph has been evaluated at load, and gave the variables their initial values."""
    return []
