"""The graphs that If and Loop hold, and how they take values and sizes from around them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import cast as as_type

from flowengine.layers.conversion import cast
from flowengine.layers.creation import shape_value
from flowengine.layers.graph import Graph, Value
from flowengine.layers.movement import view
from flowengine.ops import graph as core
from flowengine.ops.deferred import Declared
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.errors import ModelError
from flowengine.ops.formula import Formula, Recorder
from flowengine.ops.op import Op
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import Dim, Dims, Size, names_in
from flowengine.ops.types import DType


class Body(Graph):
    """A graph inside a node. A value from outside becomes an input as soon as it is used."""

    def __init__(self, outer: Graph, suffix: str = "") -> None:
        super().__init__()
        self.label = f"{outer.label}{outer.current_node}#{len(outer.defined_sizes)}/{suffix}"
        self.current_node, self.within = outer.current_node, outer.within
        self.evaluator, self.copies = outer.evaluator, outer.copies
        self.assumptions = outer.assumptions
        self.captured: list[Value] = []  # in the order of the inputs that they became
        self.own_sizes: set[str] = set()  # those that its states have
        self._outer = outer
        self._twins: dict[Value, Value] = {}

    @contextmanager
    def open(self) -> Iterator[None]:
        """Within the block, layers add to this body, whichever graph their operands are from."""
        self._outer.open_body = self
        try:
            yield
        finally:
            self._outer.open_body = None

    def parameter(
        self, dims: Sequence[Dim | str], dtype: DType, quant: Quant | None = None
    ) -> Value:
        self.own_sizes.update(dim for dim in dims if isinstance(dim, str))
        return self.input(f"input {len(self.inputs)}", dims, dtype, quant=quant)

    def own(self, value: Value) -> Value:
        if value.graph is not self and value not in self._twins:
            self._twins[value] = self._twin(value)
        return self._twins.get(value, value)

    def finish(self, results: Sequence[Value]) -> None:
        for number, value in enumerate(results):
            self.output(f"output {number}", self.own(value))

    def add(
        self,
        op: Op,
        inputs: Sequence[core.Value],
        name: str,
        sources: Sequence[str] = (),
        pin: str | None = None,
    ) -> core.Workload:
        return super().add(op, [self.own(as_type(Value, x)) for x in inputs], name, sources, pin)

    def is_outer(self, dim: Dim) -> bool:
        """Whether the extent is known before the body runs."""
        return names_in(dim).isdisjoint(self.own_sizes | self.defined_sizes)

    @property
    def outer_sizes(self) -> set[str]:
        ends = (*self.inputs.values(), *self.outputs.values())
        names = names_in(tuple(value.dims for value in ends))
        names = names.union(*(workload.op.size_names for workload in self.workloads))
        return names - self.own_sizes - self.defined_sizes

    def _twin(self, value: Value) -> Value:
        known = self.evaluator.known(value)
        if known is None:
            self.captured.append(value)
            return self.parameter(value.dims, value.dtype, value.quant)
        if known.dtype != object:
            return self.constant(known, quant=value.quant, name=value.name)
        return cast(view(shape_value(self, known.flat), value.dims), value.dtype)


def needs_of(bodies: Collection[Body]) -> Dims:
    return tuple(map(Size.named, sorted(set().union(*(body.outer_sizes for body in bodies)))))


def declare(
    graph: Graph, results: Sequence[tuple[DType, Sequence[Dim | None]]]
) -> tuple[tuple[str, ...], tuple[Declared, ...]]:
    """New names for the extents that are None, and the results' types with those names."""
    names = graph.fresh_sizes(sum(dim is None for _, dims in results for dim in dims))
    unused = iter(names)
    return names, tuple(
        Declared(dtype, tuple(next(unused) if dim is None else dim for dim in dims))
        for dtype, dims in results
    )


def as_formula(
    graph: Graph, function: Callable[..., Value], dtypes: Sequence[DType]
) -> Formula | None:
    """A function of matrices as one formula, if it is elementwise and adds only scalars."""
    body, recorder = Body(graph.innermost), Recorder(dtypes)
    operands = [body.parameter(("rows", "columns"), dtype) for dtype in dtypes]
    try:
        with body.open():
            result = function(*operands)
    except ModelError:  # it needs real extents
        return None
    places: dict[core.Value, int] = {x: number for number, x in enumerate(operands)}
    for workload in body.workloads:
        for x in workload.inputs:
            if x not in places and x.data is not None and x.type.rank == 0:
                places[x] = recorder.literal(x.data)
        if not isinstance(workload.op, Elementwise) or not set(workload.inputs) <= places.keys():
            return None
        given = [places[x] for x in workload.inputs]
        places[workload.outputs[0]] = workload.op.formula.run(recorder, given)
    formula = recorder.formula()
    return formula if places.get(result) == len(formula.dtypes) - 1 else None
