"""The scope in which an ONNX node is converted."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from flowengine.importers.onnx.views import NodeView
from flowengine.layers.bodies import Body
from flowengine.layers.graph import Graph, Value
from flowengine.ops.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class Scope:
    """The context of a node: the graph that it adds to, and the tensor names that it can see.

    Subgraphs and function bodies get scopes of their own, which also record the nodes around them.
    """

    graph: Graph
    names: ChainMap[str, Any]  # a value or another structure, or None if left out
    versions: Mapping[str, int]  # of each domain's opset
    prefix: str = ""  # for the names of the nodes, in a function of the model's own
    owner: str | None = None  # the node whose standard function this is, and whose name all take
    within: tuple[str, ...] = ()  # the names of the nodes around it, nearest first
    path: tuple[str, ...] = ()  # their first outputs, outermost first
    rounds: tuple[Value, ...] = ()  # the iteration number of each enclosing loop
    # The branch that is assumed for each If at which the conversion has forked, by the If's path.
    assumed: Mapping[tuple[str, ...], bool] = field(default_factory=dict)

    def find(self, name: str) -> Any:
        try:
            found = self.names[name]
        except KeyError:
            raise ModelError(f"nothing produces tensor {name!r}") from None
        if isinstance(found, UnsupportedError):  # an output that matters only if it is read
            raise found
        is_foreign = isinstance(self.graph, Body) and isinstance(found, Value)
        return cast(Body, self.graph).own(found) if is_foreign else found

    def define(self, name: str, value: Any) -> None:
        own = self.names.maps[0]
        if name in own:
            raise ModelError(f"tensor {name!r} is defined twice")
        own[name] = value

    def path_of(self, node: NodeView) -> tuple[str, ...]:
        return (*self.path, *node.outputs[:1])

    def inside(self, node: NodeView, name: str) -> "Scope":
        """The start of a scope for a subgraph or the function of a node, which has this name."""
        return replace(self, within=(name, *self.within), path=self.path_of(node))
