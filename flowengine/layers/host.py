"""Layers that run as Python functions, on the reference device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from flowengine.layers.graph import Value, layer
from flowengine.layers.known import known_array
from flowengine.layers.movement import as_dims
from flowengine.ops.deferred import Declared, DynamicHostOp
from flowengine.ops.host import HostFunction, refusing_odd_data
from flowengine.ops.sizes import names_in
from flowengine.ops.types import Array, DType, TensorType, require


def on_host(
    label: str,
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    results: Sequence[Declared | TensorType],
    is_pure: bool = True,
) -> list[Value]:
    """Calls our own `function(*arrays)`. A string among the extents is one that only it tells.

    The op is stored with a compiled model, as plain data and the names of functions, and restored
    in a process that loads no importer. So `function` must be defined at the top level of a module
    of the layers, or be a `functools.partial` of such a function: no lambda, closure, method or
    function of another library. Bind only numbers, text, dtypes, arrays, other such functions, and
    plain containers or classes of ours that hold those, and never a `Value` or a `Graph`. What
    cannot be stored, or changes as it runs, belongs in a `functools.cached_property`, which is left
    out and made again.
    """
    graph = inputs[0].graph
    call = partial(_call_own, function, tuple(result.dtype for result in results))
    labels = list(dict.fromkeys(d for r in results for d in r.dims if isinstance(d, str)))
    if not labels:
        types = tuple(TensorType.of(result.dims, result.dtype) for result in results)
        return graph.emit_all(HostFunction(label, call, types, is_pure), *inputs)
    arrays = [array for array in map(known_array, inputs) if array is not None]
    if is_pure and len(arrays) == len(inputs):
        return [graph.constant(array, name=label) for array in call(arrays)]
    names = dict(zip(labels, graph.fresh_sizes(len(labels)), strict=True))
    declared = tuple(
        Declared(r.dtype, tuple(names[d] if isinstance(d, str) else d for d in r.dims))
        for r in results
    )
    op = DynamicHostOp(tuple(names.values()), declared, label, call)
    return graph.emit_all(op, *inputs)


def _call_own(
    function: Callable[..., Sequence[Any]], dtypes: Sequence[DType], arrays: Sequence[Array]
) -> list[Array]:
    with refusing_odd_data():
        found = zip(function(*arrays), dtypes, strict=True)
        return [np.asarray(y).astype(dtype, copy=False) for y, dtype in found]


def _call_user(
    label: str,
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    outputs: Sequence[TensorType],
) -> list[Value]:
    """It is called in every run. Its errors pass as they are, and its results are not converted."""

    def call(arrays: Sequence[Array]) -> list[Array]:
        return [np.asarray(result) for result in function(*arrays)]

    return inputs[0].graph.emit_all(HostFunction(label, call, tuple(outputs), False), *inputs)


@overload
def custom(
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    output_types: TensorType,
    *,
    name: str | None = None,
) -> Value: ...
@overload
def custom(
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    output_types: Sequence[TensorType],
    *,
    name: str | None = None,
) -> list[Value]: ...
@layer
def custom(
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    output_types: TensorType | Sequence[TensorType],
    *,
    name: str | None = None,
) -> Value | list[Value]:
    """Makes `fn(*arrays)` a workload. It gets copies, and may be called from several threads.

    It returns an array for each output type, and those are checked in every run.
    """
    require(callable(fn), f"fn must be a function, got {fn!r}")
    types = [output_types] if isinstance(output_types, TensorType) else list(output_types)
    require(
        bool(types) and all(isinstance(t, TensorType) for t in types),
        "needs a TensorType for each output",
    )
    for tensor in types:  # every named size must be one that a run will know
        as_dims(sorted(names_in(tensor.dims) - names_in(tuple(x.dims for x in inputs))), inputs[0])

    def call(*arrays: Array) -> Sequence[Any]:
        result = fn(*(array.copy() for array in arrays))
        return result if isinstance(result, tuple | list) else [result]

    results = _call_user("custom", call, inputs, types)
    return results[0] if isinstance(output_types, TensorType) else results


@layer
def debug(
    x: Value,
    callback: Callable[[str, tuple[int, ...], float, float], object],
    *,
    name: str | None = None,
) -> Value:
    """Passes `x` through, and in each run calls `callback(name, shape, minimum, maximum)`."""
    label = str(x.graph.innermost.current_node)

    def report(array: Array) -> list[Array]:
        values = x.type.dequantize(array) if x.quant else array
        low, high = (values.min(), values.max()) if values.size else (np.nan, np.nan)
        callback(label, array.shape, float(low), float(high))
        return [array]

    return _call_user("debug", report, [x], [x.type])[0]
