"""Checks a model's structure before any node is converted: its names, order and operators."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from flowengine.importers.onnx.protos import require_dense_room
from flowengine.importers.operands import unsupported_operators
from flowengine.ops import limits
from flowengine.ops.errors import ModelError
from flowengine.ops.types import require

DEFAULT_DOMAINS = ("", "ai.onnx")
FunctionKey = tuple[str, str, str]  # domain, name and overload


def name_of(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def operator_of(node: NodeProto) -> str:
    return str(node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}")


def function_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [a.g for a in node.attribute if a.type == AttributeProto.GRAPH and not a.ref_attr_name]


def given_names(graph: GraphProto) -> set[str]:
    """The tensors that a graph has before its first node."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {x.name for x in graph.input} | {x.name for x in (*graph.initializer, *sparse)}


def reads_of(node: NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from around them."""
    return set(filter(None, node.input)).union(*map(free_names, subgraphs_of(node)))


def free_names(graph: GraphProto) -> set[str]:
    read = {info.name for info in graph.output}.union(*map(reads_of, graph.node))
    return read - given_names(graph) - {name for node in graph.node for name in node.output}


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The file's order, corrected where a node stands before one that it needs."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    edges = [
        (producers[name], index)
        for index, node in enumerate(nodes)
        for name in reads_of(node)
        if name in producers
    ]
    if all(earlier < later for earlier, later in edges):
        return list(nodes)
    import networkx as nx

    dag: nx.DiGraph[int] = nx.DiGraph()
    dag.add_nodes_from(range(len(nodes)))
    dag.add_edges_from(edges)
    try:
        return [nodes[index] for index in nx.lexicographical_topological_sort(dag)]
    except nx.NetworkXUnfeasible:
        names = " -> ".join(repr(name_of(nodes[edge[0]])) for edge in nx.find_cycle(dag))
        raise ModelError(f"the graph has a cycle: {names}") from None


def check_structure(
    graph: GraphProto,
    functions: Mapping[FunctionKey, FunctionProto],
    is_supported: Callable[[NodeProto], bool],
) -> None:
    """Covers all branches and called functions, even those that no run will ever reach."""
    limits.require_within(
        _count(graph.node, functions, (), {}), limits.NODES, "the number of nodes"
    )
    missing = defaultdict(list)
    nodes = list(_all_nodes(graph.node, functions, set()))
    inner_graphs = list(_inner_graphs(nodes, functions))
    for inner in (graph, *inner_graphs):
        _require_text(inner)
    sparse = [t for g in (graph, *inner_graphs) for t in g.sparse_initializer]
    sparse += [a.sparse_tensor for n in nodes for a in n.attribute if a.HasField("sparse_tensor")]
    require_dense_room(sparse)
    for node in nodes:
        if function_key(node) not in functions and not is_supported(node):
            missing[operator_of(node)].append(name_of(node))
    if missing:
        raise unsupported_operators(missing)
    for whole in (graph, *map(_as_graph, _called(nodes, functions))):
        for name in sorted(free_names(whole)):
            inside = _all_nodes(whole.node, {}, set())
            readers = (f"node {name_of(n)!r} ({n.op_type}): " for n in inside if name in n.input)
            raise ModelError(f"{next(readers, '')}nothing produces tensor {name!r}")
    for inner in inner_graphs:
        in_order(inner.node)
        written = (name for node in inner.node for name in node.output if name)
        for name, count in Counter([*given_names(inner), *written]).items():
            if count > 1:
                raise ModelError(f"tensor {name!r} is defined twice")


def _require_text(graph: GraphProto) -> None:
    """protobuf gives bytes for a string that is not UTF-8."""
    names: list[object] = [*given_names(graph), *(info.name for info in graph.output)]
    for node in graph.node:
        names += *function_key(node), *node.input, *node.output
    for name in names:
        require(isinstance(name, str), f"the name {name!r} is not UTF-8")


def inner_tensors(
    graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]
) -> Iterator[TensorProto]:
    """Those in all its subgraphs and called functions."""
    for inner in _inner_graphs(list(_all_nodes(graph.node, functions, set())), functions):
        yield from inner.initializer
        yield from (a.t for node in inner.node for a in node.attribute if a.HasField("t"))


def _inner_graphs(
    nodes: Sequence[NodeProto], functions: Mapping[FunctionKey, FunctionProto]
) -> Iterator[GraphProto]:
    yield from (subgraph for node in nodes for subgraph in subgraphs_of(node))
    yield from map(_as_graph, _called(nodes, functions))


def _called(
    nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]
) -> list[FunctionProto]:
    return [functions[key] for key in dict.fromkeys(map(function_key, nodes)) if key in functions]


def _as_graph(function: FunctionProto) -> GraphProto:
    ends = function.input, function.output
    inputs, outputs = ([{"name": str(name)} for name in names] for names in ends)
    return GraphProto(node=function.node, input=inputs, output=outputs)


def _count(
    nodes: Sequence[NodeProto],
    functions: Mapping[FunctionKey, FunctionProto],
    around: tuple[FunctionKey | None, ...],
    known: dict[tuple[FunctionKey, int], int],
) -> int:
    """With each call counted as its function's body too. It checks the depth on its way."""
    limits.require_within(len(around), limits.DEPTH, "the depth of subgraphs and functions")
    total = len(nodes)
    for node in nodes:
        total += sum(_count(g.node, functions, (*around, None), known) for g in subgraphs_of(node))
        if (key := function_key(node)) in around:
            raise ModelError(f"function {operator_of(node)} calls itself")
        if key in functions:
            if (call := (key, len(around))) not in known:
                known[call] = _count(functions[key].node, functions, (*around, key), known)
            total += known[call]
    return total


def _all_nodes(
    nodes: Sequence[NodeProto],
    functions: Mapping[FunctionKey, FunctionProto],
    seen: set[FunctionKey],
) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for subgraph in subgraphs_of(node):
            yield from _all_nodes(subgraph.node, functions, seen)
        if (key := function_key(node)) in functions and key not in seen:
            seen.add(key)
            yield from _all_nodes(functions[key].node, functions, seen)
