"""Walks a TFLite subgraph, and hands each operator to its converter."""

import inspect
from collections import defaultdict

import numpy as np

from flowengine.importers.operands import unsupported_operators
from flowengine.importers.tflite.flatbuffer import Operator, Subgraph, parse
from flowengine.importers.tflite.node import CONVERTERS, Node
from flowengine.layers.graph import Graph, Value
from flowengine.layers.numbers import relabelled
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.types import require

# Options that choose between ways of computing the same numbers. Hybrid inputs stay float here,
# and the multiplier and the types follow from the tensors.
_HINTS = (
    "asymmetric_quantize_inputs",
    "pot_scale_int16",
    "quantized_bias_type",
    "depth_multiplier",
    "in_data_type",
    "out_data_type",
)


def read_model(data: bytes, subject: str, signature: str | None) -> Graph:
    source = parse(data, subject, signature)
    _require_converters(source)
    return _Reader(source).read()


class _Reader:
    """Converts one TFLite subgraph into a `Graph`, operator by operator."""

    def __init__(self, source: Subgraph) -> None:
        self._source = source
        self._graph = Graph()
        self._values: dict[int, Value] = {}

    def read(self) -> Graph:
        source, graph = self._source, self._graph
        for name, number in source.inputs.items():
            tensor = source.tensors[number]
            shape = [
                f"{name}[{axis}]" if dim == -1 else dim for axis, dim in enumerate(tensor.shape)
            ]
            self._values[number] = graph.input(name, shape, tensor.dtype, quant=tensor.quant)
        for operator in source.operators:
            name = _name(source, operator)
            try:
                with graph.node(name):
                    self._convert(operator, name)
            except (ModelError, UnsupportedError) as error:
                raise type(error)(f"node {name!r} ({operator.kind}): {error}") from None
        require(bool(source.outputs), "the model has no outputs")
        for name, number in source.outputs.items():
            graph.output(name, self._value(number))
        return graph

    def _convert(self, operator: Operator, name: str) -> None:
        converter = CONVERTERS[operator.kind]
        signature = inspect.signature(converter)
        options = {}
        for option, value in operator.options.items():
            if option in signature.parameters:
                options[option] = value
            elif option not in _HINTS and value != operator.defaults.get(option):
                raise UnsupportedError(f"option {option} = {value!r} is not supported")

        declared = [self._source.tensors[number] for number in operator.outputs]
        node = Node(self._graph, name, declared)
        inputs = [None if number == -1 else self._value(number) for number in operator.inputs]
        try:
            call = signature.bind(node, *inputs, **options)
        except TypeError as error:
            raise ModelError(f"its operands or options do not fit: {error}") from None
        for key, given in call.arguments.items():
            parameter = signature.parameters[key]
            absent = given is None or (isinstance(given, tuple) and None in given)
            require(not absent or "None" in str(parameter.annotation), f"operand {key} is missing")
        require(bool(declared), "it has no outputs")
        codes = {x.dtype for x in inputs if x is not None and x.quant}
        if codes and node.quant and declared[0].dtype not in codes and operator.kind != "QUANTIZE":
            raise UnsupportedError(
                f"a result of {declared[0].dtype} from other codes is not supported"
            )

        result = converter(*call.args, **call.kwargs)
        results = [result] if isinstance(result, Value) else result
        require(
            len(results) == len(declared), f"it has {len(results)} outputs, not {len(declared)}"
        )
        for number, tensor, value in zip(operator.outputs, declared, results, strict=True):
            if value.dtype != tensor.dtype:
                raise UnsupportedError(f"a result of {tensor.dtype} is not supported here")
            # An operator that only moves codes keeps them, whatever scale its output declares.
            self._values[number] = relabelled(value, tensor.quant)
            self._graph.tensors.setdefault(tensor.name, self._values[number])

    def _value(self, number: int) -> Value:
        if number not in self._values:
            tensor = self._source.tensors[number]
            if tensor.is_variable and tensor.shape:  # a recurrent state, at zero in every run
                zeros = np.broadcast_to(np.float32(0), (1, max(tensor.shape[-1], 0)))
                self._values[number] = self._graph.constant(zeros, name=tensor.name)
            else:
                require(
                    bool(tensor.raw) or 0 in tensor.shape,
                    f"nothing produces tensor {tensor.name!r}",
                )
                self._values[number] = self._graph.constant(
                    tensor.data(), quant=tensor.quant, name=tensor.name
                )
        return self._values[number]


def _name(source: Subgraph, operator: Operator) -> str:
    return source.tensors[operator.outputs[0]].name if operator.outputs else operator.kind


def _require_converters(source: Subgraph) -> None:
    missing = defaultdict(list)
    for operator in source.operators:
        if operator.kind not in CONVERTERS:
            missing[operator.kind].append(_name(source, operator))
    if not missing:
        return
    advice = []
    if any(kind.startswith("Flex") for kind in missing):
        advice.append("Flex operators need TensorFlow itself: convert without SELECT_TF_OPS.")
    if "edgetpu-custom-op" in missing:
        advice.append(
            "The model is compiled for an Edge TPU: use the file that it was compiled from."
        )
    raise unsupported_operators(missing, *advice)
