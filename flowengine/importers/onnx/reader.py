"""Walks an ONNX model, and converts each node.

A node goes to its converter if it has one, or else is replaced by its function body: the model's
own, or the standard's.
"""

import enum
import functools
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto

from flowengine.importers.graph_ends import add_inputs
from flowengine.importers.interface import InputCase, Interface
from flowengine.importers.onnx import protos, schemas
from flowengine.importers.onnx.control import Subgraph, if_
from flowengine.importers.onnx.declarations import interface_of
from flowengine.importers.onnx.microsoft_weight_only import tied_scales
from flowengine.importers.onnx.nchwc_layout import has_blocks, with_block_size
from flowengine.importers.onnx.node import CONVERTERS, Node, Origins, check_call
from flowengine.importers.onnx.scope import Scope
from flowengine.importers.onnx.structure import check_structure, in_order, tensors_in
from flowengine.importers.onnx.views import FunctionKey, GraphView, NodeView
from flowengine.importers.onnx.wire import TensorData
from flowengine.layers.control import RankConflict
from flowengine.layers.graph import Graph, Value
from flowengine.layers.movement import view
from flowengine.layers.structures import Structure, VaryingRank, add_name, add_output
from flowengine.layers.text import any_constant, moved
from flowengine.ops import limits
from flowengine.ops.errors import FlowError, ModelError, UnsupportedError
from flowengine.ops.types import Array, require

_REPEATING = ("Loop", "Scan", "SequenceMap")
# These only move elements, so they can move text by its codes.
_MOVERS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
    *("Concat", "Split", "Slice", "Pad", "Expand", "Tile", "ReverseSequence", "Trilu", "OneHot"),
    *("Gather", "GatherElements", "GatherND", "Compress", "Where"),
}
_MOST_FORKS = 8  # each may double the work of loading


class CheckedModel(NamedTuple):
    """A model whose structure has been checked, as far as building its graph needs it."""

    interface: Interface  # as the file declares it
    graph: GraphView
    functions: Mapping[FunctionKey, FunctionProto]
    versions: Mapping[str, int]  # of each domain's opset
    data: TensorData


def check_model(model: Any, data: TensorData) -> CheckedModel:
    """Makes the checks that hold for all inputs, and reads the declared types."""
    if not isinstance(model, ModelProto):
        kinds = "a path, bytes, an onnx.ModelProto or a Graph"
        raise ModelError(f"a model must be {kinds}, got {type(model).__name__}")
    versions = schemas.versions_of(model.opset_import)
    if (version := versions.get("", 0)) > onnx.defs.onnx_opset_version():
        raise schemas.unsupported_opset(version)
    require(bool(model.graph.output), "the model has no outputs")
    graph = GraphView(model.graph)
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    for inner in check_structure(graph, functions, _is_supported):
        for tensor in tensors_in(inner):
            with suppress(UnsupportedError):  # which matters only if its branch can be taken
                protos.array_of(tensor, data)
    protos.find_external_data(tensors_in(graph), data.file)
    interface = replace(interface_of(model), is_for_one_cpu=has_blocks(graph))
    return CheckedModel(interface, graph, functions, versions, data)


def build_graph(model: CheckedModel, interface: Interface, case: InputCase) -> Graph:
    """Where an If's branches differ in rank, it takes the first remedy that works."""
    model = model._replace(graph=with_block_size(model.graph, model.data))
    for remedy in _Remedy:
        try:
            return _Reader(model, remedy).read(interface, case)
        except RankConflict as conflict:
            problem = str(conflict)
    raise UnsupportedError(problem)


def default_of(model: CheckedModel, name: str) -> Array:
    """The value of an input that may be left out."""
    graph = model.graph.proto
    if dense := [tensor for tensor in graph.initializer if tensor.name == name]:
        return protos.array_of(dense[0], model.data)
    sparse = next(each for each in graph.sparse_initializer if each.values.name == name)
    return protos.dense_array_of(sparse, model.data)


class _Remedy(enum.IntEnum):
    """For an If whose branches differ in rank. Each includes those before it."""

    FORK = enum.auto()  # convert the rest for each branch, which works if the outputs agree again
    ASSUME = enum.auto()  # convert just the branch that this case's shapes choose
    FLATTEN = enum.auto()  # fork, and let the model's outputs have any rank


class _Unforkable(RankConflict):
    """A conflict that converting the remaining nodes twice cannot settle."""


class _Reader:
    """Converts one ONNX model into a `Graph`, node by node."""

    def __init__(self, model: CheckedModel, remedy: _Remedy) -> None:
        self._model, self._remedy = model, remedy
        self._graph = Graph()
        self._node_names: dict[str, None] = {}
        self._origins = Origins(tied=tied_scales(model.graph.nodes))
        self._converted = itertools.count(1)

    def read(self, interface: Interface, case: InputCase) -> Graph:
        source, graph = self._model.graph, self._graph
        scope = Scope(graph, ChainMap(), self._model.versions)
        self._define_constants(source.proto, scope)
        scope.names.update(add_inputs(graph, interface, case))
        outputs = [info.name for info in source.proto.output]
        results = self._convert_all(source.nodes, outputs, scope)
        for name, x in scope.names.maps[0].items():
            if isinstance(x, Value):
                graph.name_tensor(name, x)
            elif isinstance(x, Structure):
                add_name(graph, name, x)
        for name, result in zip(outputs, results, strict=True):
            graph.current_node = name
            try:
                add_output(graph, name, result)
            except UnsupportedError as error:
                raise UnsupportedError(f"output {name!r}: {error}") from None
        graph.current_node = None
        graph.node_names += self._node_names
        return graph

    def _define_constants(self, source: GraphProto, scope: Scope) -> None:
        for tensor in source.initializer:
            data = protos.array_of(tensor, self._model.data)
            scope.names[tensor.name] = any_constant(scope.graph, data, tensor.name)
        for sparse in source.sparse_initializer:
            data, name = protos.dense_array_of(sparse, self._model.data), sparse.values.name
            scope.names[name] = scope.graph.constant(data, name=name)

    def _convert_all(
        self, nodes: list[NodeView], outputs: Sequence[str], scope: Scope
    ) -> list[Any]:
        ordered, graph = in_order(nodes), scope.graph
        before, graph.within = (graph.current_node, graph.within), scope.within
        try:
            for position, source in enumerate(ordered):
                try:
                    self._convert_and_define(source, scope)
                except _Unforkable:
                    raise
                except RankConflict as conflict:
                    return self._fork(conflict, ordered[position:], outputs, scope)
            return [scope.find(name) if name else None for name in outputs]
        finally:
            graph.current_node, graph.within = before

    def _fork(
        self,
        conflict: RankConflict,
        nodes: list[NodeView],
        outputs: Sequence[str],
        scope: Scope,
    ) -> list[Any]:
        """Converts all the remaining nodes twice: once for each branch of the If in the first."""
        is_repeated = nodes[0].op_type in _REPEATING
        if (
            conflict.condition.graph is not scope.graph
            or is_repeated
            or len(scope.assumed) == _MOST_FORKS
        ):
            raise _Unforkable(str(conflict), conflict.condition)

        def rest(taken: bool, _: Sequence[Any], *rounds: Value) -> list[Any]:
            assumed = {**scope.assumed, conflict.path: taken}
            inner = replace(
                scope, graph=scope.graph.innermost, names=scope.names.new_child(), assumed=assumed
            )
            results = self._convert_all(nodes, list(filter(None, outputs)), inner)
            if self._remedy < _Remedy.FLATTEN or scope.path:  # which is empty in the main graph
                return results
            return [VaryingRank.of(y) if isinstance(y, Value) else y for y in results]

        then, otherwise = (Subgraph(functools.partial(rest, taken)) for taken in (True, False))
        node = self._node(nodes[0], scope)
        try:
            found = iter(if_(node, conflict.condition, then_branch=then, else_branch=otherwise))
        except _Unforkable:
            raise
        except RankConflict:
            raise conflict from None
        return [next(found) if name else None for name in outputs]

    def _node(self, source: NodeView, scope: Scope) -> Node:
        name = scope.graph.current_node = scope.owner or scope.prefix + source.name
        opset = scope.versions.get("", schemas.OLDEST_OPSET)
        context = self._origins, scope.rounds, self._remedy >= _Remedy.ASSUME
        return Node(scope.graph, name, opset, len(source.outputs), *context)

    def _convert_and_define(self, source: NodeView, scope: Scope) -> None:
        node, kind = self._node(source, scope), source.op_type
        where = f"its {kind}" if scope.owner else f"node {node.name!r} ({kind})"
        try:
            results = self._convert(source, node, scope)
            results = results if isinstance(results, list) else [results]
            for number, output in enumerate(source.outputs):
                if output and number < len(results) and results[number] is not None:
                    scope.define(output, results[number])
                elif output:
                    scope.define(output, UnsupportedError(f"{where} has no output {number}"))
        except RankConflict as conflict:
            conflict.path = conflict.path or scope.path_of(source)
            raise
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{where}: {error}") from None
        except FlowError:
            raise
        except MemoryError as error:
            raise UnsupportedError(f"{where}: it is too large ({error})") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{where}: an operand or attribute does not fit ({error})") from error

    def _convert(self, source: NodeView, node: Node, scope: Scope) -> Any:
        name, inputs = node.name, [scope.find(each) if each else None for each in source.inputs]
        if source.op_type == "If" and (path := scope.path_of(source)) in scope.assumed:
            inputs = [node.constant(scope.assumed[path])]
        limits.require_within(next(self._converted), limits.NODES, "the number of nodes")
        self._node_names[name] = None
        if function := self._model.functions.get(source.function_key):
            schemas.check_attributes(source, function)
            inner = replace(scope.inside(source, name), prefix=f"{name}/")
            return self._call(function, source, inputs, inner)
        schema = schemas.schema_of(source, scope.versions)
        if schema and not scope.owner:
            schemas.check_node(source, schema, inputs)
        if converter := CONVERTERS.get(source.operator):
            attributes = self._attributes(source, name, scope)

            def call(*operands: Any) -> Any:
                check_call(converter, operands, attributes)
                return converter(node, *operands, **attributes)

            return moved(call, *inputs) if source.operator in _MOVERS else call(*inputs)
        assert schema is not None
        if function := schemas.function_of(source, schema, scope.versions[schema.domain], inputs):
            inner = replace(scope.inside(source, name), owner=name)
            return self._call(function, source, inputs, inner)
        raise UnsupportedError("this version of the operator is not supported")

    def _call(
        self, function: FunctionProto, call: NodeView, inputs: Sequence[Any], outer: Scope
    ) -> list[Any]:
        require(
            len(inputs) <= len(function.input), f"it takes at most {len(function.input)} inputs"
        )
        names = ChainMap(dict(itertools.zip_longest(function.input, inputs)))
        versions = {**outer.versions, **schemas.versions_of(function.opset_import)}
        scope = replace(outer, names=names, versions=versions)
        wanted = [
            name if used else "" for name, used in zip(function.output, call.outputs, strict=False)
        ]
        return self._convert_all(schemas.called_nodes(function, call), wanted, scope)

    def _attributes(self, holder: NodeView, name: str, scope: Scope) -> dict[str, Any]:
        values = {}
        for key, attribute in holder.attributes.items():
            if attribute.type == AttributeProto.GRAPH:
                codes = [info.type.tensor_type.elem_type for info in attribute.g.output]
                context = holder, GraphView(attribute.g), scope.inside(holder, name)
                values[key] = Subgraph(functools.partial(self._subgraph, *context), codes)
            else:
                values[key] = protos.attribute_value(attribute, self._model.data)
        return values

    def _subgraph(
        self,
        holder: NodeView,
        subgraph: GraphView,
        outer: Scope,
        inputs: Sequence[Any],
        *rounds: Value,
    ) -> list[Any]:
        source, graph, names = subgraph.proto, outer.graph.innermost, outer.names.new_child()
        scope = replace(outer, graph=graph, names=names, rounds=(*outer.rounds, *rounds))
        self._define_constants(source, scope)
        formals = [info.name for info in source.input if info.name not in scope.names.maps[0]]
        require(len(formals) == len(inputs), f"its graph must take {len(inputs)} inputs")
        scope.names.update(zip(formals, inputs, strict=True))
        if holder.op_type == "Loop":  # its round and its condition may be declared as vectors
            for info in source.input[:2]:
                rank = len(info.type.tensor_type.shape.dim)
                scope.names[info.name] = view(scope.names[info.name], [1] * rank)
        return self._convert_all(subgraph.nodes, [info.name for info in source.output], scope)


def _is_supported(node: NodeView) -> bool:
    return node.operator in CONVERTERS or schemas.has_body(node)
