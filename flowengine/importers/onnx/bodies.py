"""Builds the graphs that If and Loop hold, and the ops that hold them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from flowengine.importers.onnx.node import Node
from flowengine.layers.graph import Graph, Value
from flowengine.ops import graph as core
from flowengine.ops.control import Loop
from flowengine.ops.deferred import Declared
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import Concat
from flowengine.ops.op import Op
from flowengine.ops.shapes import Shape
from flowengine.ops.sizes import Dim, Dims, Size, names_in
from flowengine.ops.types import BOOL, INT64, DType, may_equal, require

# Up to this many rounds are written out, counting those of the loops around. That lets passes fuse
# across rounds, and costs a copy of the body for each.
_UNROLLED_ROUNDS = 32


class Body(Graph):
    """A graph inside a node. A value from outside becomes an input as soon as it is used."""

    def __init__(self, outer: Node) -> None:
        super().__init__()
        self.label = f"{outer.graph.label}{outer.name}#{len(outer.graph.defined_sizes)}/"
        self.current_node, self.within = outer.name, outer.graph.within
        self.builder = replace(outer, graph=self)
        self.captured: list[Value] = []  # in the order of the inputs that they became
        self.own_sizes: set[str] = set()  # those that its states have
        self._twins: dict[Value, Value] = {}

    def parameter(self, dims: Sequence[Dim | str], dtype: DType) -> Value:
        self.own_sizes.update(dim for dim in dims if isinstance(dim, str))
        return self.input(f"input {len(self.inputs)}", dims, dtype)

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
        return super().add(op, [self.own(cast(Value, x)) for x in inputs], name, sources, pin)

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
        node = self.builder
        known = node.evaluator.known(value)
        if known is None:
            self.captured.append(value)
            return self.parameter(value.dims, value.dtype)
        if known.dtype != object:
            return self.constant(known, name=value.name)
        return node.cast(node.reshape(node.add(Shape(tuple(known.flat))), value.dims), value.dtype)


def needs_of(bodies: Collection[Body]) -> Dims:
    return tuple(map(Size.named, sorted(set().union(*(body.outer_sizes for body in bodies)))))


def declare(
    node: Node, results: Sequence[tuple[DType, Sequence[Dim | None]]]
) -> tuple[tuple[str, ...], tuple[Declared, ...]]:
    """New names for the extents that are None, and the results' types with those names."""
    names = node.graph.new_sizes(node.name, sum(dim is None for _, dims in results for dim in dims))
    unused = iter(names)
    return names, tuple(
        Declared(dtype, tuple(next(unused) if dim is None else dim for dim in dims))
        for dtype, dims in results
    )


class Round(NamedTuple):
    """What one round of a loop gives."""

    states: Sequence[Value]
    entries: Sequence[Value]  # to be stacked
    goes_on: Value | None = None


# A function of a node to build with, the round's number, the states, and the scanned entries.
RoundBuilder: TypeAlias = Callable[[Node, Value, Sequence[Value], Sequence[Value]], Round]


def scan(
    node: Node, step: RoundBuilder, states: Sequence[Value], scanned: Sequence[Value]
) -> list[Value]:
    """A round for each entry along the first axis of `scanned`. Gives the states and the stacks."""
    require(all(x.rank for x in scanned), "a scalar cannot be scanned")
    length = scanned[0].dims[0]
    require(all(may_equal(x.dims[0], length) for x in scanned), "the sequences differ in length")
    scanned = [node.reshape(x, (length, *x.dims[1:]), "check") for x in scanned]
    if not (isinstance(length, int) and 0 < length * node.copies <= _UNROLLED_ROUNDS):
        return _Looping(node, step, states, scanned).add(node.size(length), None, length)
    rounds, node = [], replace(node, copies=length * node.copies)
    for number in range(length):
        entries = [node.pick(x, 0, number) for x in scanned]
        rounds.append(step(node, node.constant(number, INT64), states, entries))
        states = rounds[-1].states
    return [*states, *stacks_of(node, [each.entries for each in rounds])]


def stacks_of(node: Node, rounds: Sequence[Sequence[Value]]) -> list[Value]:
    return [
        node.add(Concat(0), *(node.reshape(entry, (1, *entry.dims)) for entry in entries))
        for entries in zip(*rounds, strict=True)
    ]


def loop(
    node: Node,
    step: RoundBuilder,
    states: Sequence[Value],
    limit: Value | None,
    starts: Value | None,
) -> list[Value]:
    """Rounds until `limit`, or until one says to stop. Gives the states and the stacks."""
    length = None
    if limit is None:
        limit = node.constant(np.iinfo(INT64).max, INT64)
    elif node.is_known(limit) and (starts is None or node.number(starts)):
        [rounds] = node.dims(node.apply("max", limit, 0), "the trip count")
        length = rounds
    return _Looping(node, step, states, ()).add(limit, starts, length)


@dataclass
class _Looping:
    """Builds the body of one loop from a function that builds a round, and adds the node."""

    node: Node
    step: RoundBuilder
    states: Sequence[Value]
    scanned: Sequence[Value]

    def add(self, limit: Value, starts: Value | None, length: Dim | None) -> list[Value]:
        """`length` is the number of rounds, unless one of them says to stop."""
        node = self.node
        body, states, last = self._body()
        may_stop = last.goes_on is not None and not node.number(last.goes_on)
        flags = (
            [body.builder.reshape(last.goes_on, ())]
            if last.goes_on is not None and may_stop
            else []
        )
        body.finish([*last.states, *last.entries, *flags])

        def outer(dims: Dims) -> list[Dim | None]:
            return [dim if body.is_outer(dim) else None for dim in dims]

        names, results = declare(
            node,
            [
                *((x.dtype, outer(x.dims)) for x in states),
                *((y.dtype, [None if may_stop else length, *outer(y.dims)]) for y in last.entries),
            ],
        )
        counts = len(states), len(self.scanned)
        rounds = None if may_stop else length
        op = Loop(names, results, (body,), needs_of([body]), *counts, may_stop, rounds)
        starts = node.constant(True, BOOL) if starts is None else starts
        header = node.reshape(limit, ()), node.reshape(starts, ())
        return node.add_all(op, *header, *self.states, *self.scanned, *body.captured)

    def _body(self) -> tuple[Body, list[Value], Round]:
        """Starts with the states' first shapes, and opens each axis that a round changes."""
        shapes: list[list[Dim | str]] = [list(x.dims) for x in self.states]
        numbers = itertools.count()
        while True:
            body = Body(self.node)
            number = body.parameter((), INT64)
            states = [body.parameter(s, x.dtype) for s, x in zip(shapes, self.states, strict=True)]
            entries = [body.parameter(x.dims[1:], x.dtype) for x in self.scanned]
            last, is_settled = self.step(body.builder, number, states, entries), True
            require(len(last.states) == len(states), f"the body must give {len(states)} states")
            for shape, old, new in zip(shapes, states, last.states, strict=True):
                require(old.dtype == new.dtype, f"a state changes from {old.type} to {new.type}")
                if old.rank != new.rank:
                    raise UnsupportedError(f"a state's rank changes: {old.type} to {new.type}")
                for axis, dim in enumerate(new.dims):
                    if not isinstance(shape[axis], str) and dim != shape[axis]:
                        shape[axis], is_settled = f"{body.label}state:{next(numbers)}", False
            if is_settled:
                return body, states, last
