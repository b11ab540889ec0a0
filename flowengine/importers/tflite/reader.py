"""Walks a TFLite model's subgraphs, and hands each operator to its converter."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from flowengine.importers.graph_ends import add_inputs
from flowengine.importers.interface import InputCase, Interface, axis_size
from flowengine.importers.tflite.coverage import require_supported
from flowengine.importers.tflite.model import Model, Operator, Subgraph, Tensor
from flowengine.importers.tflite.node import CONVERTERS, Node
from flowengine.layers.bodies import Body
from flowengine.layers.graph import Graph, Value
from flowengine.layers.numbers import relabelled
from flowengine.ops import limits
from flowengine.ops.assumptions import NeedsExample
from flowengine.ops.errors import FlowError, ModelError, UnsupportedError
from flowengine.ops.types import TensorType, require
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
_CHANGING_CODES = ("CAST", "IF", "QUANTIZE", "STABLEHLO_COMPOSITE")


def check_model(model: Model) -> Interface:
    """Makes the checks that hold for all inputs, and reads the declared types."""
    require_supported(model)
    main = model.main
    require(bool(main.outputs), "the model has no outputs")
    inputs: dict[str, ValueType] = {}
    for name, number in main.inputs:
        require(name not in inputs, f"there are two inputs named {name!r}")
        tensor = main.tensors[number]
        shape = [axis_size(name, axis) if n == -1 else n for axis, n in enumerate(tensor.shape)]
        inputs[name] = TensorType.of(shape, tensor.dtype, tensor.quant)
    return Interface(inputs, {}, {n: UnrankedType(main.tensors[k].dtype) for n, k in main.outputs})


def build_graph(model: Model, interface: Interface, case: InputCase) -> Graph:
    graph = Graph()
    add_inputs(graph, interface, case)
    reader = _Reader(model, model.main, graph, graph, itertools.count(1))
    outputs = reader.read(list(graph.inputs.values()))
    for (name, _), value in zip(model.main.outputs, outputs, strict=True):
        graph.output(name, value)
    return graph


@dataclass
class _Reader:
    """Converts one use of a subgraph, operator by operator."""

    model: Model
    source: Subgraph
    root: Graph
    graph: Graph  # the root, or the body of an If or a Loop in it
    converted: Iterator[int]  # counts all the nodes, since a loop's body may be built many times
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
        return [self._value(number) for _, number in source.outputs]

    def _call(
        self, caller: str, number: int, inputs: Sequence[Value], *rounds: Value
    ) -> list[Value]:
        source, graph = self.model.subgraphs[number], self.graph.innermost
        formals = [source.tensors[each] for _, each in source.inputs]
        wanted, given = [x.dtype.name for x in formals], [x.dtype.name for x in inputs]
        require(wanted == given, f"subgraph {number} takes {wanted}, and is given {given}")
        within, rounds = (caller, *self.within), (*self.rounds, *rounds)
        inner = replace(self, source=source, graph=graph, within=within, rounds=rounds)
        if isinstance(graph, Body):  # so that names which it gives to their elements stay inside it
            inputs = list(map(graph.own, inputs))
        return inner.read([relabelled(x, t.quant) for x, t in zip(inputs, formals, strict=True)])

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
        require(bool(declared), "it has no outputs")
        operands = [None if number == -1 else tensors[number] for number in operator.inputs]
        call = partial(self._call, name)
        node = Node(self.graph, name, operands, declared, self.model, call, self.rounds)
        inputs = [None if number == -1 else self._value(number) for number in operator.inputs]
        codes = {x.dtype for x in inputs if x is not None and x.quant}
        is_changed = codes and node.quant and declared[0].dtype not in codes
        if is_changed and operator.kind not in _CHANGING_CODES:
            raise UnsupportedError(
                f"a result of {declared[0].dtype} from other codes is not supported"
            )

        results = _apply_converter(operator, node, inputs)
        require(
            len(results) == len(declared), f"it has {len(results)} outputs, not {len(declared)}"
        )
        for number, tensor, value in zip(operator.outputs, declared, results, strict=True):
            if value.dtype != tensor.dtype:
                raise UnsupportedError(f"a result of {tensor.dtype} is not supported here")
            # An operator that only moves codes keeps them, whatever scale its output declares.
            self.values[number] = relabelled(value, tensor.quant)
            if not self.within:
                self.graph.name_tensor(tensor.name, self.values[number])

    def _value(self, number: int) -> Value:
        tensor = self.source.tensors[number]
        if tensor.is_variable:
            self._require_unshared(number)
        if number not in self.values:
            data = _initial_state(tensor) if tensor.is_variable else None
            require(
                data is not None or tensor.is_constant, f"nothing produces tensor {tensor.name!r}"
            )
            self.values[number] = self.graph.constant(
                tensor.data if data is None else data, quant=tensor.quant, name=tensor.name
            )
        return self.values[number]

    def _require_unshared(self, number: int) -> None:
        """A recurrent operator changes its variables in place, which a later reader would see."""
        if number in self.values or self.rounds:
            name = self.source.tensors[number].name
            raise UnsupportedError(f"variable {name!r} is used more than once in a run")


def _initial_state(tensor: Tensor) -> Any:
    require(min(tensor.shape, default=0) >= 0, f"variable {tensor.name!r} has shape {tensor.shape}")
    zero = np.array(tensor.quant.zero_point if tensor.quant else 0).astype(tensor.dtype)
    return np.broadcast_to(zero, tensor.shape)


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
