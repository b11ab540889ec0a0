"""Applies `constants=` and `carry=` to a model: first to its interface, and then to its graph.

A carried tensor stays an input of the graph, and its next value is an output under the name that
`next_of` gives. One that the model only lengthens is stored with that axis first. Its next value
then begins with its present bytes, so that a run can append to it in place.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from flowengine.importers.interface import Interface, next_of
from flowengine.inputs import as_array, listed, require_shape
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Concat, Transpose, inverse, to_front
from flowengine.ops.sizes import names_in
from flowengine.ops.types import Array, TensorType
from flowengine.ops.value_types import UnrankedType, ValueType, is_numeric
from flowengine.passes.rewrite import Rewriter


def with_constants(interface: Interface, given: Mapping[str, Any]) -> Interface:
    """Without these inputs, whose values it notes instead."""
    types, constants = interface.all_inputs, dict[str, Array]()
    for name, value in given.items():
        if name not in types:
            raise InputError(f"constants names no input {name!r}: the model takes {listed(types)}")
        kind = types[name]
        if not (isinstance(kind, TensorType | UnrankedType) and is_numeric(kind)):
            raise InputError(f"constants[{name!r}] cannot be given: that input is {kind}")
        array = constants[name] = np.array(as_array(name, value, kind), kind.dtype, order="C")
        array.flags.writeable = False
        if isinstance(kind, TensorType):
            require_shape(name, array.shape, kind)
    return replace(_without(interface, constants), constants=constants)


def with_carry(interface: Interface, patterns: Mapping[str, str]) -> Interface:
    """The carried inputs come first, and are all required. A file's own variables are included."""
    carried = {name: variable.output for name, variable in interface.variables.items()}
    for name, output in _pairs(interface, patterns):
        if carried.setdefault(name, output) != output:
            raise InputError(f"carry feeds input {name!r} both {carried[name]!r} and {output!r}")
    interface = interface.with_variables()
    types = {name: interface.all_inputs[name] for name in carried}
    for name, kind in types.items():
        if not (isinstance(kind, TensorType) and is_numeric(kind)):
            advice = ": give its shape with shapes=" * isinstance(kind, UnrankedType)
            raise InputError(f"input {name!r} is {kind}, which cannot be carried{advice}")
        require_fit(name, kind, carried[name], interface.outputs[carried[name]])
    others = _without(interface, carried)
    initial = {name: variable.initial for name, variable in interface.variables.items()}
    return replace(others, inputs={**types, **others.inputs}, carried=carried, initial=initial)


def require_fit(name: str, wanted: TensorType, output: str, given: ValueType) -> None:
    """As far as the output's type tells, it can be the input of the next run."""
    if isinstance(given, TensorType):
        pairs = zip(wanted.dims, given.dims, strict=False)
        fixed = all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
        fits = fixed and (wanted.dtype, wanted.rank) == (given.dtype, given.rank)
        fits &= None in (wanted.quant, given.quant) or wanted.quant == given.quant
    else:
        fits = isinstance(given, UnrankedType) and (not given.dtype or given.dtype == wanted.dtype)
    if not fits:
        raise InputError(
            f"cannot carry output {output!r}, which is {given}, to input {name!r}, {wanted}"
        )


def _pairs(interface: Interface, patterns: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each input that the patterns name, with its output."""
    inputs = interface.all_inputs
    for source, target in patterns.items():
        if source.count("*") != target.count("*"):
            raise InputError(f"carry needs as many * in {source!r} as in {target!r}")
        pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
        matches = [match for match in map(pattern.fullmatch, interface.outputs) if match]
        if not matches:
            problem = f"the model gives {listed(interface.outputs)}"
            problem = "the output goes first, and then the input" if source in inputs else problem
            raise InputError(f"carry matches no output with {source!r}: {problem}")
        for match in matches:
            pieces = zip(target.split("*"), [*match.groups(), ""], strict=True)
            name = "".join(map("".join, pieces))
            if name not in inputs:
                problem = f"carry names no input {name!r}, for output {match.string!r}"
                raise InputError(f"{problem}: the model takes {listed(inputs)}")
            yield name, match.string


def _without(interface: Interface, names: Collection[str]) -> Interface:
    required, optional = (
        {name: kind for name, kind in inputs.items() if name not in names}
        for inputs in (interface.inputs, interface.optional_inputs)
    )
    return replace(interface, inputs=required, optional_inputs=optional)


def fix_constants(graph: Graph, constants: Mapping[str, Array]) -> None:
    """An importer has built on their values already, but a caller's own `Graph` has not."""
    for name, array in constants.items():
        value = graph.inputs.pop(name)
        if not value.type.is_static:
            advice = "declare its shape in full, or make it with graph.constant"
            raise InputError(f"constants cannot fix a Graph's input {name!r}: {advice}")
        value.data = array


def next_type(graph: Graph, name: str) -> TensorType:
    """A file may leave an axis open that only one extent fits: that of the part which is added."""
    y = graph.outputs[next_of(name)]
    if not (y.producer and isinstance(y.producer.op, Concat)):
        return y.type
    added, axis = y.producer.inputs[-1].dims, y.producer.op.axis
    fixed = {n: dim for n, dim in enumerate(added) if n != axis and isinstance(dim, int)}
    return y.type.with_dims(fixed.get(n, dim) for n, dim in enumerate(y.dims))


def store_growing_axes_first(graph: Graph, carried: Collection[str]) -> dict[str, int]:
    """Transposes each carried tensor that the graph only lengthens. Returns that axis, by name."""
    joins = _appends(graph, carried)
    axes = {name: join.op.axis for join, name in joins.items() if isinstance(join.op, Concat)}
    joins = {join: name for join, name in joins.items() if axes[name]}
    orders = {name: to_front(axes[name], graph.inputs[name].type.rank) for name in joins.values()}
    declared = {graph.inputs[name]: name for name in orders}
    for x, name in declared.items():
        dims = tuple(x.dims[axis] for axis in orders[name])
        graph.inputs[name] = Value(x.name, x.type.with_dims(dims))

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        def transposed(x: Value, order: tuple[int, ...]) -> Value:
            return rewriter.add(Transpose(order), [x], workload, part="transpose")

        def as_declared(x: Value) -> Value:
            name = declared.get(x)
            return x if name is None else transposed(graph.inputs[name], inverse(orders[name]))

        if (name := joins.get(workload)) is None:
            workload.inputs = tuple(map(as_declared, workload.inputs))
            return None
        new = [transposed(as_declared(x), orders[name]) for x in workload.inputs[1:]]
        whole = rewriter.add(Concat(0), [graph.inputs[name], *new], workload)
        graph.outputs[next_of(name)] = whole
        return transposed(whole, inverse(orders[name]))

    if joins:
        Rewriter(graph).run(rule)
    return axes


def note_appends(graph: Graph, names: Collection[str]) -> None:
    """Lets each of these tensors share a buffer with its next value, if the passes left it so."""
    for join, name in _appends(graph, names).items():
        if join.op == Concat(0):
            graph.appends[next_of(name)] = name


def _appends(graph: Graph, names: Collection[str]) -> dict[Workload, str]:
    """The Concats that add to one of these inputs a length that is known before the run."""
    known = names_in(tuple(x.dims for x in graph.inputs.values()))
    returned, found = {y.storage for y in graph.outputs.values()}, {}
    for name in names:
        x, y = graph.inputs[name], graph.outputs[next_of(name)]
        join = y.producer
        is_append = join and isinstance(join.op, Concat) and join.inputs[0] is x
        if join and is_append and x not in returned and names_in(y.dims) <= known:
            found[join] = name
    return found
