"""The initial values of a TFLite model's variables, and the types that they are carried in."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from flowengine.importers.interface import OpenShapes, Variable, axis_size
from flowengine.importers.tflite.model import Tensor
from flowengine.importers.tflite.variable_table import VariableTable
from flowengine.layers.graph import Graph, Value
from flowengine.layers.known import known_array, known_fill
from flowengine.ops import limits
from flowengine.ops.assumptions import NeedsExample
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.types import Array, TensorType, may_equal, require

# The variables' types after a run. Those that it is not given start from their initial values.
NextTypes: TypeAlias = Callable[[Mapping[str, TensorType]], Mapping[str, TensorType]]


def blank(graph: Graph, name: str, tensor: Tensor) -> Value:
    """A variable that nothing has assigned yet holds zeros, or the code for zero."""
    fits = not tensor.is_variable or min(tensor.shape, default=0) >= 0
    require(fits, f"variable {name!r} has shape {tensor.shape}")
    shape = [max(n, 0) for n in tensor.shape]
    limits.require_within(len(shape), limits.RANK, "a variable's rank")
    nbytes = math.prod(filter(None, shape)) * tensor.dtype.itemsize
    limits.require_within(nbytes, limits.TENSOR_BYTES, "a variable's size in bytes")
    kind = TensorType.of(shape, tensor.dtype, tensor.quant)
    return graph.constant(_zeros(kind), quant=kind.quant, name=name)


def as_constant(graph: Graph, name: str, value: Value) -> Value:
    """An initial value, which another graph has computed."""
    return graph.constant(_contents(name, value), quant=value.quant, name=name)


def carried_variables(
    table: VariableTable, initial: Mapping[str, Value], next_types: NextTypes, shared: OpenShapes
) -> dict[str, Variable]:
    """Each variable that a run may change, with a type that holds it in all runs.

    A variable tensor takes the shape that its operator gives it, and so follows the batch. A
    resource variable starts with the shape of its initial value, or the one that `shared` has for
    its key, and each axis that a run changes is opened.
    """
    variables = {
        name: Variable(
            initial[name].type, output, _contents(name, initial[name]), table.origins[name]
        )
        for name, output in table.carried.items()
    }
    resources = [name for name in variables if table.is_resource(name)]
    for name in resources:
        if (shape := shared.get(str(table.origins[name]))) is not None:
            variables[name] = _reshaped(name, variables[name], shape)
    is_settled = not variables
    # A model that cannot be built for its usual inputs keeps these types. `build_graph` says why.
    with suppress(ModelError, NeedsExample, UnsupportedError):
        while not is_settled:
            given = {name: variables[name].type for name in resources}
            results = next_types(given)
            for name, variable in variables.items():
                fit = _opened if name in resources else _following
                variables[name] = fit(name, variable, results[name])
            is_settled = all(variables[name].type == kind for name, kind in given.items())
    return variables


def require_fit(name: str, variable: Variable, result: TensorType) -> None:
    """Checks that a variable's next value can be the next run's input."""
    pairs = zip(variable.type.dims, result.dims, strict=False)
    fits = all(may_equal(old, new) for old, new in pairs if isinstance(old, int))
    if variable.type.rank != result.rank or not fits:
        raise UnsupportedError(f"variable {name!r} changes from {variable.type} to {result}")


def _reshaped(name: str, variable: Variable, shape: Sequence[int | str | None]) -> Variable:
    """Another signature gives its value, so the initial one need only have the right shape."""
    dims = tuple(n if isinstance(n, int) else axis_size(name, a) for a, n in enumerate(shape))
    kind = replace(variable.type, dims=dims)
    return variable._replace(type=kind, initial=_zeros(kind))


def _opened(name: str, variable: Variable, result: TensorType) -> Variable:
    if variable.type.rank != result.rank:
        return variable
    pairs = enumerate(zip(variable.type.dims, result.dims, strict=True))
    dims = tuple(old if old == new else axis_size(name, axis) for axis, (old, new) in pairs)
    return variable._replace(type=replace(variable.type, dims=dims))


def _following(name: str, variable: Variable, result: TensorType) -> Variable:
    """An open axis starts at 1, which the recurrent operators broadcast to their batch."""
    if variable.type == result:
        return variable
    dims = tuple(n if isinstance(n, int) else axis_size(name, a) for a, n in enumerate(result.dims))
    return variable._replace(type=replace(result, dims=dims), initial=_zeros(result))


def _zeros(kind: TensorType) -> Array:
    zero = np.asarray(kind.quant.zero_point if kind.quant else 0, kind.dtype)
    return np.broadcast_to(zero, [n if isinstance(n, int) else 1 for n in kind.dims])


def _contents(name: str, value: Value) -> Array:
    if value.type.is_static and (fill := known_fill(value)) is not None:
        return np.broadcast_to(np.asarray(fill, value.dtype), value.type.shape_at({}))
    data = known_array(value)
    if data is None:
        raise UnsupportedError(f"the initial value of variable {name!r} cannot be computed at load")
    return data.copy() if any(data.strides) else data  # a view would keep the whole file in memory
