"""Walks an ONNX model, and converts each node.

A node goes to its converter if it has one, or else is replaced by its function body: the model's
own, or the standard's. What is left is borrowed from `onnx.reference`.
"""

import functools
import inspect
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from flowengine.importers.onnx import protos, schemas
from flowengine.importers.onnx.bodies import Body
from flowengine.importers.onnx.borrowed import borrow
from flowengine.importers.onnx.control import RankConflict, if_
from flowengine.importers.onnx.node import CONVERTERS, Converter, Node, Origins
from flowengine.importers.onnx.sequences import Tensors
from flowengine.importers.onnx.structure import (
    check_structure,
    function_key,
    in_order,
    name_of,
    operator_of,
)
from flowengine.layers.graph import Graph, Value
from flowengine.ops.errors import FlowError, ModelError, UnsupportedError
from flowengine.ops.partial import PartialEvaluator
from flowengine.ops.types import require

_REPEATING = ("Loop", "Scan", "SequenceMap")
_MOST_FORKS = 8  # each may double the work of loading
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
    return read_proto(model, path)


def read_proto(model: object, path: Path | None) -> Graph:
    if not isinstance(model, ModelProto):
        kinds = "a path, bytes, an onnx.ModelProto or a Graph"
        raise ModelError(f"a model must be {kinds}, got {type(model).__name__}")
    return _Reader(model, path).read()


@dataclass(frozen=True)
class _Scope:
    graph: Graph
    names: ChainMap[str, Any]  # a value, a sequence, an empty optional, or None if left out
    versions: Mapping[str, int]  # of each domain's opset
    prefix: str = ""  # for the names of the nodes, in a function of the model's own
    owner: str | None = None  # the node whose standard function this is, and whose name all take
    path: tuple[str, ...] = ()  # the first outputs of the nodes around it
    assumed: Mapping[tuple[str, ...], bool] = field(default_factory=dict)  # of Ifs, by their paths

    def find(self, name: str) -> Any:
        require(name in self.names, f"nothing produces tensor {name!r}")
        found = self.names[name]
        if isinstance(found, UnsupportedError):  # an output that matters only if it is read
            raise found
        if not isinstance(self.graph, Body):
            return found
        if isinstance(found, Tensors):
            return Tensors(tuple(map(self.graph.own, found.items)))
        return self.graph.own(found) if isinstance(found, Value) else found

    def define(self, name: str, value: Any) -> None:
        require(name not in self.names.maps[0], f"tensor {name!r} is defined twice")
        self.names[name] = value


class _Reader:
    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self._model, self._path = model, path
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._graph = Graph()
        self._node_names: dict[str, None] = {}
        self._evaluator = PartialEvaluator()
        self._origins = Origins()

    def read(self) -> Graph:
        source, graph = self._model.graph, self._graph
        scope = _Scope(graph, ChainMap(), schemas.versions_of(self._model.opset_import))
        if scope.versions.get("", 0) > onnx.defs.onnx_opset_version():
            raise schemas.unsupported_opset(scope.versions[""])
        require(bool(source.output), "the model has no outputs")
        for side, infos in (("input", source.input), ("output", source.output)):
            for info in infos:
                protos.require_tensor(info, side)
        check_structure(source, self._functions, _is_supported)

        self._define_constants(source, scope)
        for info in source.input:
            if info.name not in scope.names:  # older exporters list the weights as inputs too
                scope.define(info.name, graph.input(info.name, *protos.input_type(info)))
        outputs = [info.name for info in source.output]
        try:
            results = self._convert_all(source.node, outputs, scope)
        except RankConflict as conflict:
            raise UnsupportedError(str(conflict)) from None
        graph.tensors.update({n: x for n, x in scope.names.items() if isinstance(x, Value)})
        graph.node_names += self._node_names
        for name, value in zip(outputs, results, strict=True):
            if not isinstance(value, Value):
                raise UnsupportedError(f"output {name!r} is a sequence or an optional")
            graph.output(name, value)
        return graph

    def _define_constants(self, source: GraphProto, scope: _Scope) -> None:
        for tensor in source.initializer:
            data = protos.array_of(tensor, self._path)
            scope.names[tensor.name] = scope.graph.constant(data, name=tensor.name)
        for sparse in source.sparse_initializer:
            data, name = protos.dense_array_of(sparse, self._path), sparse.values.name
            scope.names[name] = scope.graph.constant(data, name=name)

    def _convert_all(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Any]:
        ordered, outer_name = in_order(nodes), scope.graph.current_node
        try:
            for position, proto in enumerate(ordered):
                try:
                    self._convert_and_define(proto, scope)
                except RankConflict as conflict:
                    return self._fork(conflict, ordered[position:], outputs, scope)
            return [scope.find(name) if name else None for name in outputs]
        finally:
            scope.graph.current_node = outer_name

    def _fork(
        self,
        conflict: RankConflict,
        nodes: Sequence[NodeProto],
        outputs: Sequence[str],
        scope: _Scope,
    ) -> list[Any]:
        """Converts all the remaining nodes twice: once for each branch of the If in the first."""
        is_repeated = nodes[0].op_type in _REPEATING
        if (
            conflict.condition.graph is not scope.graph
            or is_repeated
            or len(scope.assumed) == _MOST_FORKS
        ):
            raise UnsupportedError(str(conflict))

        def rest(taken: bool, node: Node, _: Sequence[Any]) -> list[Any]:
            assumed = {**scope.assumed, conflict.path: taken}
            inner = replace(scope, graph=node.graph, names=scope.names.new_child(), assumed=assumed)
            return self._convert_all(nodes, list(filter(None, outputs)), inner)

        then, otherwise = (functools.partial(rest, taken) for taken in (True, False))
        node = self._node(nodes[0], scope)
        try:
            found = iter(if_(node, conflict.condition, then_branch=then, else_branch=otherwise))
        except RankConflict:
            raise conflict from None
        return [next(found) if name else None for name in outputs]

    def _node(self, proto: NodeProto, scope: _Scope) -> Node:
        name = scope.graph.current_node = scope.owner or scope.prefix + name_of(proto)
        opset = scope.versions.get("", schemas.OLDEST_OPSET)
        return Node(scope.graph, self._evaluator, name, opset, len(proto.output), self._origins)

    def _convert_and_define(self, proto: NodeProto, scope: _Scope) -> None:
        node, path = self._node(proto, scope), (*scope.path, *proto.output[:1])
        where = f"its {proto.op_type}" if scope.owner else f"node {node.name!r} ({proto.op_type})"
        try:
            results = self._convert(proto, node, replace(scope, path=path))
            results = results if isinstance(results, list) else [results]
            for number, output in enumerate(proto.output):
                if output and number < len(results) and results[number] is not None:
                    scope.define(output, results[number])
                elif output:
                    scope.define(output, UnsupportedError(f"{where} has no output {number}"))
        except RankConflict as conflict:
            conflict.path = conflict.path or path
            raise
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{where}: {error}") from None
        except FlowError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{where}: an operand or attribute does not fit ({error})") from error

    def _convert(self, proto: NodeProto, node: Node, scope: _Scope) -> Any:
        name, inputs = node.name, [scope.find(each) if each else None for each in proto.input]
        if proto.op_type == "If" and scope.path in scope.assumed:
            inputs = [node.constant(scope.assumed[scope.path])]
        if function := self._functions.get(function_key(proto)):
            return self._call(function, proto, inputs, replace(scope, prefix=f"{name}/"))
        schema = schemas.schema_of(proto, scope.versions)
        if schema and not scope.owner:
            schemas.check_node(proto, schema, inputs)
        if converter := CONVERTERS.get(operator_of(proto)):
            attributes = {a.name: self._attribute(a, scope) for a in proto.attribute}
            _check_call(converter, inputs, attributes)
            results = converter(node, *inputs, **attributes)
        else:
            assert schema is not None
            version = scope.versions[schema.domain]
            if function := schemas.function_of(proto, schema, version, inputs):
                results = self._call(function, proto, inputs, replace(scope, owner=name))
            else:
                results = borrow(node, proto, schema, scope.versions, inputs)
        self._node_names[name] = None
        return results

    def _call(
        self, function: FunctionProto, call: NodeProto, inputs: Sequence[Any], outer: _Scope
    ) -> list[Any]:
        require(
            len(inputs) <= len(function.input), f"it takes at most {len(function.input)} inputs"
        )
        names = ChainMap(dict(itertools.zip_longest(function.input, inputs)))
        versions = {**outer.versions, **schemas.versions_of(function.opset_import)}
        scope = replace(outer, names=names, versions=versions)
        wanted = [
            name if used else "" for name, used in zip(function.output, call.output, strict=False)
        ]
        return self._convert_all(schemas.called_nodes(function, call), wanted, scope)

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            return functools.partial(self._subgraph, attribute.g, scope)
        return protos.attribute_value(attribute, self._path)

    def _subgraph(
        self, source: GraphProto, outer: _Scope, node: Node, inputs: Sequence[Any]
    ) -> list[Any]:
        scope = replace(outer, graph=node.graph, names=outer.names.new_child())
        self._define_constants(source, scope)
        formals = [info.name for info in source.input if info.name not in scope.names.maps[0]]
        require(len(formals) == len(inputs), f"its graph must take {len(inputs)} inputs")
        scope.names.update(zip(formals, inputs, strict=True))
        return self._convert_all(source.node, [info.name for info in source.output], scope)


def _is_supported(node: NodeProto) -> bool:
    return operator_of(node) in CONVERTERS or schemas.is_standard(node)


def _check_call(converter: Converter, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    """An input may be left out only if the converter takes None for it."""
    _, *parameters = _signature(converter).parameters.values()
    passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)  # to one that does refuse them
    if not passes_on and (unknown := attributes.keys() - {p.name for p in parameters}):
        raise UnsupportedError(f"attribute {min(unknown)!r} is not supported")
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        require(len(inputs) <= len(positional), f"it takes at most {len(positional)} inputs")
    for parameter, x in zip(positional, itertools.chain(inputs, itertools.repeat(None))):  # noqa: B905
        is_missing = x is None and parameter.annotation is Value
        require(not is_missing, f"input {parameter.name!r} is missing")
