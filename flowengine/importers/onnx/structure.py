"""Checks a model's structure before any node is converted: its names, order and operators."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from onnx import FunctionProto, GraphProto, TensorProto

from flowengine.importers.onnx.protos import require_dense_room
from flowengine.importers.onnx.views import FunctionKey, GraphView, NodeView, reads_of
from flowengine.importers.operands import unsupported_operators
from flowengine.ops import limits
from flowengine.ops.errors import ModelError


def in_order(nodes: list[NodeView]) -> list[NodeView]:
    """The file's order, corrected where a node stands before one that it needs."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    edges = [
        (producers[name], index)
        for index, node in enumerate(nodes)
        for name in reads_of(node)
        if name in producers
    ]
    if all(earlier < later for earlier, later in edges):
        return nodes
    import networkx as nx

    dag: nx.DiGraph[int] = nx.DiGraph()
    dag.add_nodes_from(range(len(nodes)))
    dag.add_edges_from(edges)
    try:
        return [nodes[index] for index in nx.lexicographical_topological_sort(dag)]
    except nx.NetworkXUnfeasible:
        names = " -> ".join(repr(nodes[edge[0]].name) for edge in nx.find_cycle(dag))
        raise ModelError(f"the graph has a cycle: {names}") from None


def check_structure(
    graph: GraphView,
    functions: Mapping[FunctionKey, FunctionProto],
    is_supported: Callable[[NodeView], bool],
) -> list[GraphView]:
    """Covers all branches and called functions, even those that no run will ever reach.

    It returns those inner graphs.
    """
    bodies = {key: _as_graph(function) for key, function in functions.items()}
    limits.require_within(_count(graph, bodies, (), {}), limits.NODES, "the number of nodes")
    nodes = list(_all_nodes(graph, bodies, set()))
    called = [bodies[key] for key in {n.function_key: None for n in nodes} if key in bodies]
    inner_graphs = [subgraph for node in nodes for subgraph in node.subgraphs] + called
    for inner in (graph, *inner_graphs):
        _require_text(inner)
    sparse = [t for g in (graph, *inner_graphs) for t in g.proto.sparse_initializer]
    attributes = (attribute for node in nodes for attribute in node.attributes.values())
    sparse += [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
    require_dense_room(sparse)
    missing = defaultdict(list)
    for node in nodes:
        if node.function_key not in functions and not is_supported(node):
            missing[node.operator].append(node.name)
    if missing:
        raise unsupported_operators(missing)
    for whole in (graph, *called):
        for name in sorted(whole.free_names):
            inside = _all_nodes(whole, {}, set())
            readers = (f"node {n.name!r} ({n.op_type}): " for n in inside if name in n.inputs)
            raise ModelError(f"{next(readers, '')}nothing produces tensor {name!r}")
    for inner in inner_graphs:
        in_order(inner.nodes)
        written = (name for node in inner.nodes for name in node.outputs if name)
        for name, count in Counter([*inner.given_names, *written]).items():
            if count > 1:
                raise ModelError(f"tensor {name!r} is defined twice")
    return inner_graphs


def _require_text(graph: GraphView) -> None:
    """protobuf gives bytes for a string that is not UTF-8."""
    names: list[object] = [*graph.given_names, *(info.name for info in graph.proto.output)]
    for node in graph.nodes:
        names += *node.function_key, *node.inputs, *node.outputs
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the name {name!r} is not UTF-8")


def tensors_in(graph: GraphView) -> Iterator[TensorProto]:
    """Its initializers, and the tensors in its own nodes' attributes."""
    yield from graph.proto.initializer
    attributes = [each for node in graph.nodes for each in node.attributes.values()]
    yield from (each.t for each in attributes if each.HasField("t"))
    in_nodes = (each.sparse_tensor for each in attributes if each.HasField("sparse_tensor"))
    for sparse in (*graph.proto.sparse_initializer, *in_nodes):
        yield from (sparse.values, sparse.indices)


def _as_graph(function: FunctionProto) -> GraphView:
    ends = function.input, function.output
    inputs, outputs = ([{"name": str(name)} for name in names] for names in ends)
    return GraphView(GraphProto(node=function.node, input=inputs, output=outputs))


def _count(
    graph: GraphView,
    bodies: Mapping[FunctionKey, GraphView],
    around: tuple[FunctionKey | None, ...],
    known: dict[tuple[FunctionKey, int], int],
) -> int:
    """With each call counted as its function's body too. It checks the depth on its way."""
    limits.require_within(len(around), limits.DEPTH, "the depth of subgraphs and functions")
    total = len(graph.nodes)
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            total += _count(subgraph, bodies, (*around, None), known)
        if (key := node.function_key) in around:
            raise ModelError(f"function {node.operator} calls itself")
        if key in bodies:
            if (call := (key, len(around))) not in known:
                known[call] = _count(bodies[key], bodies, (*around, key), known)
            total += known[call]
    return total


def _all_nodes(
    graph: GraphView, bodies: Mapping[FunctionKey, GraphView], seen: set[FunctionKey]
) -> Iterator[NodeView]:
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from _all_nodes(subgraph, bodies, seen)
        if (key := node.function_key) in bodies and key not in seen:
            seen.add(key)
            yield from _all_nodes(bodies[key], bodies, seen)
