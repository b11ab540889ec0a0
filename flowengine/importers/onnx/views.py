"""ONNX's nodes and graphs as Python objects, with the fields that the importer reads many times.

protobuf makes a new object each time a field is read, which takes far longer than an attribute.
"""

from collections.abc import Iterable
from functools import cached_property

from onnx import AttributeProto, GraphProto, NodeProto

DEFAULT_DOMAINS = ("", "ai.onnx")
FunctionKey = tuple[str, str, str]  # domain, name and overload
_GRAPH = AttributeProto.GRAPH


class NodeView:
    """A node's fields, as they were when the view was made."""

    def __init__(self, proto: NodeProto) -> None:
        self.proto = proto
        self.op_type: str = proto.op_type
        self.domain: str = proto.domain
        self.function_key: FunctionKey = self.domain, self.op_type, proto.overload
        self.inputs: list[str] = proto.input[:]
        self.outputs: list[str] = proto.output[:]
        self.name = str(proto.name or next(filter(None, self.outputs), self.op_type))
        is_default = self.domain in DEFAULT_DOMAINS
        self.operator = str(self.op_type) if is_default else f"{self.domain}.{self.op_type}"
        self.attributes: dict[str, AttributeProto] = {}
        self.subgraphs: list[GraphView] = []
        for attribute in proto.attribute[:]:
            name = attribute.name
            if name[:2] != "__":  # which marks a tool's note, and means nothing
                self.attributes[name] = attribute
            if attribute.type == _GRAPH and not attribute.ref_attr_name:
                self.subgraphs.append(GraphView(attribute.g))


class GraphView:
    """A graph, whose nodes are read when they are first needed."""

    def __init__(self, proto: GraphProto) -> None:
        self.proto = proto

    @cached_property
    def nodes(self) -> list[NodeView]:
        return views_of(self.proto.node)

    @cached_property
    def given_names(self) -> set[str]:
        """The tensors that it has before its first node."""
        sparse = (tensor.values for tensor in self.proto.sparse_initializer)
        return {x.name for each in (self.proto.input, self.proto.initializer, sparse) for x in each}

    @cached_property
    def free_names(self) -> set[str]:
        """The tensors that it takes from around it."""
        read = {name for node in self.nodes for name in reads_of(node)}
        read.update(info.name for info in self.proto.output)
        return read - self.given_names - {name for node in self.nodes for name in node.outputs}


def views_of(nodes: Iterable[NodeProto]) -> list[NodeView]:
    return list(map(NodeView, nodes))


def reads_of(node: NodeView) -> list[str]:
    """Its inputs, and what its subgraphs take from around them."""
    names = list(filter(None, node.inputs))
    for subgraph in node.subgraphs:
        names += subgraph.free_names
    return names
