"""Copies one graph's workloads into another, under new names and with that graph's sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from flowengine.layers.graph import Graph, Value
from flowengine.ops import graph as core
from flowengine.ops.control import ControlOp
from flowengine.ops.deferred import Declared, OpenResults
from flowengine.ops.op import DeferredOp, Op
from flowengine.ops.sizes import Dim, Size, map_sizes, names_in, substitute

T = TypeVar("T")
Copies: TypeAlias = dict[core.Value, Value]
# Adds the copy of a workload, given its op and the copies of its inputs. Gives the results.
AddCopy: TypeAlias = Callable[[core.Workload, Op, Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True)
class Renaming:
    """How a called graph's names and sizes read in its caller."""

    call: str  # the name of the call, which becomes a prefix
    sizes: Mapping[str, Dim]  # the caller's extent for each size of the called graph's inputs

    def name(self, name: str) -> str:
        return f"{self.call}/{name}"

    def resized(self, tree: T) -> T:
        """With the caller's extents. A size that the called graph defines gets the prefix."""
        return map_sizes(tree, lambda size: substitute(size, self._size))

    def op(self, op: Op) -> Op:
        op = self.resized(op) if op.size_names else op
        if isinstance(op, DeferredOp):
            op = replace(op, defines=tuple(map(self.name, op.defines)))
        if isinstance(op, OpenResults):
            op = replace(op, results=tuple(map(self._declared, op.results)))
        if isinstance(op, ControlOp):
            needs = tuple(map(Size.named, sorted(names_in(op.needs))))
            op = replace(op, bodies=tuple(map(self._body, op.bodies)), needs=needs)
        return op

    def _size(self, name: str) -> Dim:
        return self.sizes.get(name, Size.named(self.name(name)))

    def _declared(self, result: Declared) -> Declared:
        dims = (self.name(dim) if isinstance(dim, str) else dim for dim in result.dims)
        return replace(result, dims=tuple(dims))

    def _body(self, source: core.Body) -> Graph:
        body = Graph()
        inputs = {
            x: body.input(name, self.resized(x.dims), x.dtype, quant=x.quant)
            for name, x in source.inputs.items()
        }
        copies = copy_workloads(source, body, inputs, self)
        for name, y in source.outputs.items():
            body.output(name, copies[y])
        return body


def copy_workloads(
    source: core.Body, graph: Graph, inputs: Copies, renaming: Renaming, add: AddCopy | None = None
) -> Copies:
    """Gives the copy of each value, from those of the inputs. The weights are shared."""
    copies = dict(inputs)

    def copy_of(value: core.Value) -> Value:
        if value not in copies:
            assert value.data is not None
            copies[value] = graph.constant(
                value.data, quant=value.quant, name=renaming.name(value.name)
            )
        return copies[value]

    for workload in source.workloads:
        op, operands = renaming.op(workload.op), list(map(copy_of, workload.inputs))
        if add:
            results = add(workload, op, operands)
        else:
            results = add_like(graph, workload, renaming, op, operands)
        copies.update(zip(workload.outputs, results, strict=True))
    for value in source.outputs.values():
        copy_of(value)
    return copies


def add_like(
    graph: Graph, workload: core.Workload, renaming: Renaming, op: Op, inputs: Sequence[Value]
) -> list[Value]:
    """Adds an op in the place of a called graph's workload, with its names and quantization."""
    sources = list(map(renaming.name, workload.sources))
    copy = graph.add(op, inputs, renaming.name(workload.stem), sources)
    copy.within = (*map(renaming.name, workload.within), renaming.call, *copy.within)
    results = []
    for new, old in zip(copy.outputs, workload.outputs, strict=True):
        assert isinstance(new, Value)
        new.type = replace(new.type, quant=old.quant)
        results.append(new)
    return results
