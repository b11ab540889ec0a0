"""Walks an ONNX model, and hands each node to its converter."""

import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import networkx as nx
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto

from flowengine.importers.onnx.node import CONVERTERS, Converter, Node
from flowengine.importers.onnx.protos import array_of, attribute_value, input_type
from flowengine.importers.operands import unsupported_operators
from flowengine.layers.graph import Graph, Value
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.partial import PartialEvaluator

_DEFAULT_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7
_signature = functools.cache(inspect.signature)


def read_bytes(data: bytes, path: Path | None) -> Graph:
    subject = "the data" if path is None else repr(str(path))
    problem = f"{subject} is not an ONNX or TFLite model, or is truncated ({len(data)} bytes)"
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelError(problem) from None
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(problem)
    return read_proto(model, None if path is None else path.parent)


def read_proto(model: object, folder: Path | None) -> Graph:
    if not isinstance(model, ModelProto):
        kinds = "a path, bytes, an onnx.ModelProto or a Graph"
        raise ModelError(f"a model must be {kinds}, got {type(model).__name__}")
    _require_converters(model.graph.node)
    return _Reader(model, folder).read()


class _Reader:
    def __init__(self, model: ModelProto, folder: Path | None) -> None:
        self._source = model.graph
        self._folder = folder
        self._opset = _opset(model)
        self._graph = Graph()
        self._read = {name for node in model.graph.node for name in node.input}
        self._read |= {info.name for info in model.graph.output}
        self._evaluator = PartialEvaluator()
        self._checker = onnx.checker.C.CheckerContext()
        self._checker.ir_version = onnx.IR_VERSION
        self._checker.opset_imports = dict.fromkeys(_DEFAULT_DOMAINS, self._opset)

    def read(self) -> Graph:
        graph = self._graph
        if self._source.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        for tensor in self._source.initializer:
            data = array_of(tensor, self._folder)
            graph.tensors[tensor.name] = graph.constant(data, name=tensor.name)
        for info in self._source.input:
            if info.name not in graph.tensors:  # older exporters list the weights as inputs too
                graph.input(info.name, *input_type(info))
        for proto in _in_order(self._source.node):
            graph.node_names.append(_name(proto))
            try:
                self._convert(proto)
            except (ModelError, UnsupportedError) as error:
                raise type(error)(f"node {_name(proto)!r} ({proto.op_type}): {error}") from None
        if not self._source.output:
            raise ModelError("the model has no outputs")
        for info in self._source.output:
            graph.output(info.name, self._value(info.name))
        return graph

    def _convert(self, proto: NodeProto) -> None:
        attributes = {a.name: attribute_value(a, self._folder) for a in proto.attribute}
        converter = CONVERTERS[_operator(proto)]
        parameters = _signature(converter).parameters
        if unknown := [name for name in attributes if name not in parameters]:
            raise UnsupportedError(f"attribute {unknown[0]!r} is not supported")
        if proto.domain not in _DEFAULT_DOMAINS:  # the checker does not know it
            _require_inputs(proto, converter)
        elif proto.op_type != "Constant":  # the checker would only copy its tensor
            try:
                onnx.checker.check_node(proto, self._checker)
            except onnx.checker.ValidationError as error:
                raise ModelError(str(error).splitlines()[0]) from None
        node = Node(self._graph, self._evaluator, _name(proto), self._opset, len(proto.output))
        inputs = [self._value(name) if name else None for name in proto.input]
        if None in inputs and any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
            raise ModelError("an input has no name")
        result = converter(node, *inputs, **attributes)
        values = [result] if isinstance(result, Value) else result
        for index, name in enumerate(proto.output):
            if not name or (index >= len(values) and name not in self._read):
                continue
            if index >= len(values):
                raise UnsupportedError(f"output {index} ({name!r}) is not supported")
            if name in self._graph.tensors:
                raise ModelError(f"tensor {name!r} is defined twice")
            self._graph.tensors[name] = values[index]

    def _value(self, name: str) -> Value:
        if name not in self._graph.tensors:
            raise ModelError(f"nothing produces tensor {name!r}")
        return self._graph.tensors[name]


def _name(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def _operator(node: NodeProto) -> str:
    return str(node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}")


def _require_inputs(node: NodeProto, converter: Converter) -> None:
    """An input may be left out only if the converter takes None for it."""
    _, *parameters = _signature(converter).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    for name, parameter in itertools.zip_longest(node.input, positional):
        if parameter is None:
            raise ModelError(f"it takes at most {len(positional)} inputs")
        if not name and parameter.annotation is Value:
            raise ModelError(f"input {parameter.name!r} is missing")


def _opset(model: ModelProto) -> int:
    versions = [int(o.version) for o in model.opset_import if o.domain in _DEFAULT_DOMAINS]
    if not versions:
        raise ModelError("the model does not say which ONNX opset it uses")
    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= versions[0] <= newest:
        raise UnsupportedError(
            f"opset {versions[0]} is not supported: use one from {_OLDEST_OPSET} to {newest}"
        )
    return versions[0]


def _require_converters(nodes: Sequence[NodeProto]) -> None:
    missing = defaultdict(list)
    for node in nodes:
        if _operator(node) not in CONVERTERS:
            missing[_operator(node)].append(_name(node))
    if missing:
        raise unsupported_operators(missing)


def _in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The file's order, corrected where a node stands before one that it needs."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    dag: nx.DiGraph[int] = nx.DiGraph()
    for index, node in enumerate(nodes):
        dag.add_node(index)
        dag.add_edges_from((producers[name], index) for name in node.input if name in producers)
    try:
        return [nodes[index] for index in nx.lexicographical_topological_sort(dag)]
    except nx.NetworkXUnfeasible:
        names = " -> ".join(repr(_name(nodes[edge[0]])) for edge in nx.find_cycle(dag))
        raise ModelError(f"the graph has a cycle: {names}") from None
