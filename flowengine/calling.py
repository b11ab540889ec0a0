"""`Graph.call`: reads a model, checks the values that it is given, and copies it in."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from flowengine.importers import ModelSource, Source
from flowengine.importers.interface import InputCase, Interface, axis_size
from flowengine.inputs import as_array, by_name
from flowengine.layers.batching import copy_for_rows
from flowengine.layers.copying import Copies, Renaming, copy_workloads
from flowengine.layers.graph import Graph, Value
from flowengine.layers.known import decide, require_extents
from flowengine.layers.movement import view
from flowengine.layers.numbers import relabelled
from flowengine.ops.assumptions import NeedsExample
from flowengine.ops.errors import InputError, ModelError, UnsupportedError
from flowengine.ops.sizes import Dim, Dims, Size
from flowengine.ops.types import TensorType, format_shape, require
from flowengine.ops.value_types import OptionalType, Tensorlike, ValueType, is_numeric


def call(
    graph: Graph, source: Source, inputs: Any, name: str | None, batched: bool
) -> dict[str, Value]:
    """An error leaves the graph as it was."""
    name = _unused_name(graph, source) if name is None else name
    try:
        require(isinstance(name, str) and name != "", "the name must be text")
        require(name not in graph.node_names, "the graph already has a node of that name")
        require(source is not graph, "a graph cannot call itself")
        with graph.node(name):
            return _add_call(graph, source, inputs, name, batched)
    except (InputError, ModelError) as error:
        raise ModelError(f"call {name!r}: {error}") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"call {name!r}: {error}") from None


def _unused_name(graph: Graph, source: Source) -> str:
    stem = PurePath(source).stem if isinstance(source, str | os.PathLike) else "model"
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in graph.node_names)


def _add_call(
    graph: Graph, source: Source, inputs: Any, name: str, batched: bool
) -> dict[str, Value]:
    is_list = isinstance(inputs, list | tuple) and any(isinstance(x, Value) for x in inputs)
    require(not is_list, "the inputs must be a dict by name or one bare value, not a list")
    interface, build, _ = ModelSource(source).parse()
    if batched and interface.variables:
        raise UnsupportedError(
            "it cannot be batched: it keeps one state from run to run. "
            "To start each row from the file's initial state, call fe.read_graph(path)"
        )
    types = interface.all_inputs
    given = {
        key: _operand(graph, key, x, _tensor_type(key, types[key]))
        for key, x in by_name(inputs, interface.inputs, interface.optional_inputs).items()
    }
    batches = {key for key, x in given.items() if batched and _has_rows(x, types[key])}
    shapes = {key: (1, *x.dims[1:]) if key in batches else x.dims for key, x in given.items()}
    for key, dims in shapes.items():
        _require_shape(key, dims, given[key], _tensor_type(key, types[key]))

    case = _case_of(given, shapes, batches)
    if interface.variables and not isinstance(source, Graph):  # whose shapes follow the inputs'
        opened = {key: part.shape for key, part in case.parts.items()}
        interface, build, _ = ModelSource(source, shapes=opened).parse()
    try:
        callee = build(_with_variables(case, interface))
    except NeedsExample as error:
        raise UnsupportedError(f"{error}: give it inputs of fixed shapes") from None
    for key in callee.outputs.keys() | callee.structured_results.keys():
        if (kind := callee.structured_results.get(key)) and key in interface.outputs:
            raise UnsupportedError(f"its output {key!r} is {kind}, and a graph holds only tensors")

    renaming = Renaming(name, _bound_sizes(callee, shapes))
    _keep_assumptions(graph, callee, renaming)
    states = {
        key: Value(renaming.name(key), renaming.resized(variable.type))
        for key, variable in interface.variables.items()
    }
    for state in states.values():
        state.graph = graph
    shared: Copies = {callee.inputs[key]: x for key, x in (given | states).items()}
    rows: Copies = {callee.inputs[k]: shared.pop(callee.inputs[k]) for k in given if k in batches}
    if rows:
        outputs, copies = copy_for_rows(callee, graph, shared, _of_one_length(rows), renaming)
    else:
        copies = copy_workloads(callee, graph, shared, renaming)
        outputs = {key: copies[y] for key, y in callee.outputs.items()}
        if batched:
            outputs = {key: _as_one_row(y) for key, y in outputs.items()}

    for key, state in states.items():
        old = interface.variables[key]
        new = old._replace(type=state.type, output=renaming.name(old.output))
        graph.inputs[state.name], graph.variables[state.name] = state, new
        graph.output(new.output, outputs.pop(old.output))
    graph.node_names += map(renaming.name, callee.node_names)
    inner = {key: copies[y] for key, y in callee.tensors.items() if y in copies}
    for key, y in (inner | outputs).items():
        graph.name_tensor(renaming.name(key), y)
    return outputs


def _tensor_type(name: str, kind: ValueType) -> Tensorlike:
    content = kind.content if isinstance(kind, OptionalType) else kind
    if not (isinstance(content, Tensorlike) and is_numeric(content)):
        raise UnsupportedError(f"its input {name!r} is {kind}, and a graph holds only tensors")
    return content


def _operand(graph: Graph, name: str, given: Any, wanted: Tensorlike) -> Value:
    """With the quantization that the model declares. An array becomes a constant."""
    x = given if isinstance(given, Value) else graph.constant(as_array(name, given, wanted))
    require(x.graph is graph, f"input {name!r} is a value of another graph")
    problem = f"input {name!r} must be {wanted}, got {x.type}"
    if x.dtype != wanted.dtype or x.quant not in (None, wanted.quant):
        if wanted.quant and (x.quant or x.dtype.kind == "f"):
            raise ModelError(f"{problem}: use layers.quantize")
        raise ModelError(f"{problem}: use layers.{'dequantize' if x.quant else 'cast'}")
    return relabelled(x, wanted.quant)


def _has_rows(x: Value, kind: ValueType) -> bool:
    """Otherwise all rows share it: it has just one, or the model has no batch axis for it."""
    content = kind.content if isinstance(kind, OptionalType) else kind
    first = content.dims[:1] if isinstance(content, TensorType) else x.dims[:1] and (1,)
    return x.dims[:1] not in ((), (1,)) and any(n == 1 or isinstance(n, Size) for n in first)


def _require_shape(name: str, dims: Dims, x: Value, wanted: Tensorlike) -> None:
    """An extent that the model fixes must be known to fit."""
    if not isinstance(wanted, TensorType):
        return
    problem = f"input {name!r} must have shape {format_shape(wanted.dims)}"
    problem += f", got {format_shape(x.dims)}"
    require(len(dims) == wanted.rank, problem)
    pairs = enumerate(zip(wanted.dims, dims, strict=True))
    wrong = [axis for axis, (a, b) in pairs if isinstance(a, int) and a != b]
    if wrong == [0] and wanted.dims[0] == 1:
        problem += ": pass batched=True to run the model on each row"
    elif any(isinstance(dims[axis], Size) for axis in wrong):
        problem += ": fix the open axes first, with layers.resize or layers.reshape"
    require(not wrong, problem)


def _case_of(
    given: Mapping[str, Value], shapes: Mapping[str, Dims], batches: set[str]
) -> InputCase:
    """The caller's open extents get names of the model's own, which cannot clash with others."""
    names: dict[Dim, Dim] = {}
    parts, constants = {}, {}
    for key, x in given.items():
        dims = (
            dim if isinstance(dim, int) else names.setdefault(dim, axis_size(key, axis))
            for axis, dim in enumerate(shapes[key])
        )
        if x.data is not None and key not in batches:  # the importer can then decide an If
            constants[key] = np.asarray(x.data)
        else:
            parts[key] = TensorType(x.dtype, tuple(dims), x.quant)
    return InputCase(tuple((key, 0) for key in parts), parts, constants=constants)


def _with_variables(case: InputCase, interface: Interface) -> InputCase:
    types = {key: variable.type for key, variable in interface.variables.items()}
    given = (*case.given, *((key, 0) for key in types))
    return replace(case, given=given, parts={**case.parts, **types})


def _bound_sizes(callee: Graph, shapes: Mapping[str, Dims]) -> dict[str, Dim]:
    """The caller's extent for each named size of the called graph's inputs."""
    sizes: dict[str, Dim] = {}
    for key, dims in shapes.items():
        for own, dim in zip(callee.inputs[key].dims, dims, strict=True):
            if isinstance(own, Size) and (first := sizes.setdefault(str(own), dim)) != dim:
                raise ModelError(f"size {str(own)!r} is {first} elsewhere, but {dim} in {key!r}")
    return sizes


def _keep_assumptions(graph: Graph, callee: Graph, renaming: Renaming) -> None:
    """The caller has no other variant to turn to, so each run checks them."""
    graph.assumptions.checks_data |= callee.assumptions.checks_data
    if assumed := callee.assumptions.values:
        problem = "these shapes change a rank in the model: give it inputs of fixed shapes"
        check = partial(require_extents, list(assumed.values()), problem)
        decide(graph, "check_sizes", check, 0, dims=renaming.resized(tuple(assumed)), is_check=True)


def _of_one_length(batches: Copies) -> Copies:
    """Where two numbers of rows are open, each run checks that they are equal."""
    counts = [x.dims[0] for x in batches.values()]
    fixed = {count for count in counts if isinstance(count, int)}
    require(len(fixed) <= 1, f"the inputs must have one number of rows, got {format_shape(counts)}")
    rows = fixed.pop() if fixed else counts[0]
    return {old: view(x, (rows, *x.dims[1:]), "check") for old, x in batches.items()}


def _as_one_row(y: Value) -> Value:
    return y if y.dims[:1] == (1,) else view(y, (1, *y.dims))
