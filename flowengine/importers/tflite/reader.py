"""Walks a TFLite model's subgraphs, and hands each operator to its converter."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from flowengine.importers.graph_ends import add_inputs
from flowengine.importers.interface import InputCase, Interface, OpenShapes, axis_size
from flowengine.importers.tflite.converters import CONVERTERS
from flowengine.importers.tflite.coverage import require_supported
from flowengine.importers.tflite.model import Model, Operator, Subgraph, Tensor
from flowengine.importers.tflite.names import distinct_names, is_resource_key, updated_name
from flowengine.importers.tflite.node import Node
from flowengine.importers.tflite.variable_table import VariableTable
from flowengine.importers.tflite.variables import as_constant, blank, carried_variables, require_fit
from flowengine.layers.bodies import Body
from flowengine.layers.graph import Graph, Value
from flowengine.layers.numbers import relabelled
from flowengine.ops import limits
from flowengine.ops.assumptions import NeedsExample
from flowengine.ops.errors import FlowError, ModelError, UnsupportedError
from flowengine.ops.types import INT32, DType, TensorType, require
from flowengine.ops.value_types import UnrankedType, ValueType

# Options that do not change the numbers: they choose between ways of computing them, promise
# something about the data, or repeat what the tensors say. Hybrid inputs stay float here.
_HINTS = (
    "asymmetric_quantize_inputs",
    "pot_scale_int16",
    "quantized_bias_type",
    "depth_multiplier",
    "in_data_type",
    "out_data_type",
    "indices_are_sorted",
    "unique_indices",
    "validate_indices",
)
# The operators whose quantized result may have another dtype than their quantized operands.
_CHANGING_CODES = ("CAST", "IF", "QUANTIZE", "SOFTMAX", "STABLEHLO_COMPOSITE")


def check_model(model: Model, shapes: OpenShapes | None = None) -> tuple[Interface, VariableTable]:
    """Makes the checks that hold for all inputs, reads the declared types and finds the variables.

    `shapes` replace those of the inputs. The shapes of the variables may follow from them. It
    may also have the keys of resource variables (`names.resource_key`).
    """
    require_supported(model)
    main = model.main
    require(bool(main.outputs), "the model has no outputs")
    given = shapes if isinstance(shapes, Mapping) else {}
    shared = {key: shape for key, shape in given.items() if is_resource_key(key)}
    if shared:
        shapes = {name: shape for name, shape in given.items() if name not in shared}
    inputs: dict[str, ValueType] = {}
    for name, number in main.inputs:
        require(name not in inputs, f"there are two inputs named {name!r}")
        tensor = main.tensors[number]
        shape = [axis_size(name, axis) if n == -1 else n for axis, n in enumerate(tensor.shape)]
        inputs[name] = TensorType.of(shape, tensor.dtype, tensor.quant)
        if not shape and name in given:  # a file writes an unknown rank as it does a scalar's
            inputs[name] = TensorType.of([1] * _rank_of(given[name]), tensor.dtype, tensor.quant)
    outputs = {name: UnrankedType(main.tensors[number].dtype) for name, number in main.outputs}
    interface = Interface(inputs, {}, outputs).with_shapes(shapes)

    table = VariableTable(model, shared)
    initial = _initial_values(model, table, Graph())

    def next_types(types: Mapping[str, TensorType]) -> dict[str, TensorType]:
        graph = Graph()
        add_inputs(graph, interface, interface.usual_case())
        for name, kind in types.items():
            graph.input(name, kind.dims, kind.dtype, quant=kind.quant)
        return {name: y.type for name, y in _add_run(model, table, graph)[1].items()}

    return replace(
        interface, variables=carried_variables(table, initial, next_types, shared)
    ), table


def _rank_of(shape: object) -> int:
    """`with_shapes` reports one that is no sequence."""
    return len(shape) if isinstance(shape, Sequence) else 0


def build_graph(model: Model, table: VariableTable, interface: Interface, case: InputCase) -> Graph:
    """A variable that is among the case's parts is an input, and its next value an output."""
    graph = Graph()
    add_inputs(graph, interface.with_variables(), case)
    outputs, variables = _add_run(model, table, graph)
    for (name, _), value in zip(model.main.outputs, outputs, strict=True):
        graph.output(name, value)
    for name, variable in interface.variables.items():
        if name in graph.inputs:
            require_fit(name, variable, variables[name].type)
            graph.output(variable.output, variables[name])
    return graph


def _add_run(
    model: Model, table: VariableTable, graph: Graph
) -> tuple[list[Value], dict[str, Value]]:
    """Converts the main subgraph on the graph's inputs. Gives its outputs, and the variables."""
    initial = _initial_values(model, table, graph)
    variables = {name: graph.inputs.get(name, value) for name, value in initial.items()}
    reader = _Reader(model, table, model.main, graph, graph, itertools.count(1), variables)
    return reader.read([graph.inputs[name] for name, _ in model.main.inputs]), variables


def _initial_values(model: Model, table: VariableTable, graph: Graph) -> dict[str, Value]:
    """Each variable as a constant of `graph`, as it is once the CALL_ONCE subgraphs have run."""
    scratch, converted = Graph(), itertools.count(1)
    variables = {name: blank(scratch, name, tensor) for name, tensor in table.tensors.items()}
    for source in table.initialisers:
        _Reader(model, table, source, scratch, scratch, converted, variables).read([])
    return {name: as_constant(graph, name, value) for name, value in variables.items()}


@dataclass
class _Reader:
    """Converts one use of a subgraph, operator by operator."""

    model: Model
    table: VariableTable
    source: Subgraph
    root: Graph
    graph: Graph  # the root, or the body of an If or a Loop in it
    converted: Iterator[int]  # counts all the nodes, since a loop's body may be built many times
    variables: dict[str, Value]  # their current values, which operators replace
    within: tuple[str, ...] = ()  # the nodes that run it, nearest first
    rounds: tuple[Value, ...] = ()
    values: dict[int, Value] = field(default_factory=dict)

    def read(self, inputs: Sequence[Value]) -> list[Value]:
        source, graph = self.source, self.graph
        self.values = {n: x for (_, n), x in zip(source.inputs, inputs, strict=True)}
        before, graph.within = graph.within, self.within
        try:
            for operator in source.operators:
                self._add_node(operator)
        finally:
            graph.within = before
        if not self.within:
            self._name_apart()
            for _, number in source.inputs:
                if source.tensors[number].is_variable:
                    graph.name_tensor(updated_name(number), self.values[number])
        return [self._value(number) for _, number in source.outputs]

    def _name_apart(self) -> None:
        """Lets `outputs=` ask for each of several results that have the same name."""
        tensors = self.source.tensors
        for number, name in enumerate(distinct_names([tensor.name for tensor in tensors])):
            if name != tensors[number].name and number in self.values:
                self.graph.name_tensor(name, self.values[number])

    def _call(
        self,
        caller: str,
        assigned: Sequence[str],
        number: int,
        inputs: Sequence[Value],
        *rounds: Value,
    ) -> list[Value]:
        """The values of the `assigned` variables follow the inputs, and then the outputs."""
        source, graph = self.model.subgraphs[number], self.graph.innermost
        formals = [source.tensors[each] for _, each in source.inputs]
        count = len(inputs) - len(assigned)
        wanted, given = [_dtype(x).name for x in formals], [x.dtype.name for x in inputs[:count]]
        require(wanted == given, f"subgraph {number} takes {wanted}, and is given {given}")
        within, rounds = (caller, *self.within), (*self.rounds, *rounds)
        inner = replace(self, source=source, graph=graph, within=within, rounds=rounds)
        if isinstance(graph, Body):  # so that names which it gives to their elements stay inside it
            inputs = list(map(graph.own, inputs))
        inner.variables = self.variables | dict(zip(assigned, inputs[count:], strict=True))
        operands = zip(inputs[:count], formals, strict=True)
        outputs = inner.read([relabelled(x, tensor.quant) for x, tensor in operands])
        return [*outputs, *(inner.variables[name] for name in assigned)]

    def _add_node(self, operator: Operator) -> None:
        name = self.source.name_of(operator)
        where = f"node {name!r} ({operator.kind})"
        limits.require_within(next(self.converted), limits.NODES, "the number of nodes")
        try:
            with self.graph.node(name):
                self._convert(operator, name)
        except ModelError as error:
            raise ModelError(f"{where}: {error}") from None
        except NeedsExample as error:
            raise NeedsExample(f"{where}: {error}") from None
        except UnsupportedError as error:
            raise UnsupportedError(f"{where}: {error}") from None
        except FlowError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{where}: an operand or option does not fit ({error})") from error
        if self.graph is not self.root:
            self.root.node_names.append(name)

    def _convert(self, operator: Operator, name: str) -> None:
        tensors = self.source.tensors
        declared = [tensors[number] for number in operator.outputs]
        assigned = self.table.assigned_by(operator)
        has_effect = declared or operator.callees or operator.kind == "ASSIGN_VARIABLE"
        require(bool(has_effect), "it has no outputs")
        operands = [None if number == -1 else tensors[number] for number in operator.inputs]
        node = Node(
            self.graph,
            name,
            operands,
            declared,
            self.model,
            partial(self._call, name, assigned),
            self.rounds,
            [tensors[number] for number in operator.intermediates],
            self.variables,
            [self.table.name_at(self.source, number) for number in operator.inputs],
            updated={},
        )
        inputs = [None if number == -1 else self._value(number) for number in operator.inputs]
        codes = {x.dtype for x in inputs if x is not None and x.quant}
        is_changed = codes and declared and node.quant and declared[0].dtype not in codes
        if is_changed and operator.kind not in _CHANGING_CODES:
            raise UnsupportedError(
                f"a result of {declared[0].dtype} from other codes is not supported"
            )

        inputs += [self.variables[variable] for variable in assigned]
        results = _apply_converter(operator, node, inputs)
        count = len(results) - len(assigned)
        require(count == len(declared), f"it has {count} outputs, not {len(declared)}")
        self.values |= {operator.inputs[position]: x for position, x in node.updated.items()}
        for variable, value in zip(assigned, results[count:], strict=True):
            if self.table.is_resource(variable):
                self.variables[variable] = value
        for number, tensor, value in zip(operator.outputs, declared, results[:count], strict=True):
            if value.dtype != _dtype(tensor):
                raise UnsupportedError(f"a result of {tensor.type_name} is not supported here")
            # An operator that only moves codes keeps them, whatever scale its output declares.
            self.values[number] = relabelled(value, tensor.quant)
            if not (self.within or tensor.is_handle):
                self.graph.name_tensor(tensor.name, self.values[number])

    def _value(self, number: int) -> Value:
        tensor = self.source.tensors[number]
        if number in self.values:
            return self.values[number]
        if tensor.is_variable and (name := self.table.name_at(self.source, number)):
            return self.variables[name]
        require(tensor.is_constant, f"nothing produces tensor {tensor.name!r}")
        self.values[number] = self.graph.constant(tensor.data, quant=tensor.quant, name=tensor.name)
        return self.values[number]


def _dtype(tensor: Tensor) -> DType:
    """A handle's value is a placeholder: the `VariableTable` knows what it refers to."""
    return INT32 if tensor.is_handle else tensor.dtype


def _apply_converter(
    operator: Operator, node: Node, inputs: Sequence[Value | None]
) -> Sequence[Value]:
    converter = CONVERTERS[operator.kind]
    signature = inspect.signature(converter)
    options = {}
    for option, value in operator.options.items():
        if option in signature.parameters:
            options[option] = value
        elif option not in _HINTS and value != operator.defaults.get(option):
            raise UnsupportedError(f"option {option} = {value!r} is not supported")
    try:
        call = signature.bind(node, *inputs, **options)
    except TypeError as error:
        raise ModelError(f"its operands or options do not fit: {error}") from None
    for key, given in call.arguments.items():
        absent = given is None or (isinstance(given, tuple) and None in given)
        is_optional = "None" in str(signature.parameters[key].annotation)
        require(not absent or is_optional, f"operand {key} is missing")
    result = converter(*call.args, **call.kwargs)
    return [result] if isinstance(result, Value) else result
