"""Connects a model's declared inputs and outputs with those of its graph."""

from collections.abc import Mapping, Sequence

from flowengine.importers.interface import InputCase, Interface
from flowengine.layers.graph import Graph
from flowengine.layers.structures import Optional, Structure, add_input
from flowengine.ops.types import TensorType
from flowengine.ops.value_types import OptionalType, ValueType, input_parts, output_parts


def interface_of_graph(graph: Graph) -> Interface:
    inputs: dict[str, ValueType] = {name: x.type for name, x in graph.inputs.items()}
    for name, kind in graph.structured_inputs.items():
        inputs = _folded(inputs, list(input_parts(name, kind)), name, kind)
    outputs = output_types(graph)
    for name, variable in graph.variables.items():
        del inputs[name], outputs[variable.output]
    return Interface(inputs, {}, outputs, variables=dict(graph.variables))


def add_inputs(graph: Graph, interface: Interface, case: InputCase) -> dict[str, Structure]:
    """Declares the given and constant inputs. The result also has each absent `OptionalType`."""
    graph.assumptions.example, graph.assumptions.squeezed = case.example, case.squeezed
    types = interface.all_inputs
    values: dict[str, Structure] = {
        name: Optional.absent(graph, kind.content)
        for name, kind in types.items()
        if isinstance(kind, OptionalType)
    }
    given = dict(case.given)
    for name, kind in types.items():
        if name in given:
            values[name] = add_input(graph, name, kind, given[name], case.parts)
        elif (array := case.constants.get(name)) is not None:
            quant = kind.quant if isinstance(kind, TensorType) else None
            values[name] = constant = graph.input(name, array.shape, array.dtype, quant=quant)
            constant.data = array
    return values


def output_types(graph: Graph) -> dict[str, ValueType]:
    """With each structure in place of its parts."""
    outputs: dict[str, ValueType] = {name: y.type for name, y in graph.outputs.items()}
    for name, kind in graph.structured_results.items():
        outputs = _folded(outputs, output_parts(name, kind), name, kind)
    return outputs


def _folded(
    types: Mapping[str, ValueType], parts: Sequence[str], name: str, kind: ValueType
) -> dict[str, ValueType]:
    """The structure stands where its first part stood."""
    return dict((name, kind) if each in parts else (each, types[each]) for each in types)
