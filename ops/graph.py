"""Graphs of workloads.

A workload is added after those that it needs, and a pass keeps to that, so the workloads are always
in a topological order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flowengine.ops import limits
from flowengine.ops.errors import InputError, ModelError, RankChanged, UnsupportedError
from flowengine.ops.guards import Guard, at_least, may_hold, recording
from flowengine.ops.movement import Reshape
from flowengine.ops.op import DeferredOp, Op
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import Dim, Dims, Sizes, maximum, product
from flowengine.ops.types import Array, DType, TensorType, require

if TYPE_CHECKING:
    import networkx as nx

MOVE_COST = 16  # the arithmetic that a core could do in the time that it moves one element
_MOST_ELEMENTS = 2**59 - 1  # so that the bytes of any tensor can be counted in an int64


@dataclass(eq=False)
class Value:
    """A tensor in a graph: an input, a constant (with `data`) or a workload's output."""

    name: str
    type: TensorType
    data: Array | None = field(default=None, repr=False)
    producer: Workload | None = field(default=None, repr=False)
    _had_data: bool = field(default=False, init=False, repr=False)

    @property
    def is_constant(self) -> bool:
        return self._had_data or self.data is not None

    def drop_data(self) -> None:
        """For a constant that the devices have stored."""
        self._had_data, self.data = self.is_constant, None

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.type.dims

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def quant(self) -> Quant | None:
        return self.type.quant

    @property
    def storage(self) -> Value:
        """The value that owns this one's bytes: itself, unless it is a view."""
        value = self
        while value.producer is not None and value.producer.is_view:
            value = value.producer.inputs[0]
        return value


@dataclass(eq=False, repr=False)
class Workload:
    """A node of the DAG: one op bound to its input and output values."""

    stem: str  # the name that it asks for
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    sources: tuple[str, ...]  # the model's nodes that it came from
    pin: str | None = None  # the device that the user asked for
    name: str = ""  # the stem, with a suffix if the graph already had that name
    within: tuple[str, ...] = ()  # the nodes whose subgraph or function it was in, nearest first

    @property
    def is_view(self) -> bool:
        return isinstance(self.op, Reshape)

    @cached_property
    def work(self) -> Dim:
        """Its arithmetic, and the writing of its results counted as arithmetic too."""
        inputs, outputs = ([v.type for v in values] for values in (self.inputs, self.outputs))
        return self.op.cost(inputs, outputs) + MOVE_COST * sum(tensor.size for tensor in outputs)

    def guards(self) -> list[Guard]:
        """What the op's type rule asks of the named sizes."""
        if isinstance(self.op, DeferredOp):  # whose results are checked once they exist
            return []
        if not self.op.size_names and all(value.type.is_static for value in self.inputs):
            return []
        with recording() as guards:
            for tensor in self.op.infer([v.type.with_dims(v.dims) for v in self.inputs]):
                guards += _guards_of_extents(tensor.dims)
        return guards

    def check(self, sizes: Sizes) -> None:
        """Applies the op's type rule to real extents. That is slow, but its errors say the most."""
        with self.blaming_inputs():
            types = [v.type.with_dims(v.type.shape_at(sizes)) for v in self.inputs]
            _infer(self.op.bind(sizes), types)

    def evaluate(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        with self.blaming_inputs(), np.errstate(all="ignore"):
            return self.op.bind(sizes).evaluate(inputs)

    def discard(self) -> None:
        """Lets go of its values, so that they and their weights need not wait for the collector."""
        self.inputs = self.outputs = ()

    def input_error(self, problem: object) -> InputError:
        return InputError(f"the inputs do not fit node {self.name!r}: {problem}")

    @contextmanager
    def blaming_inputs(self) -> Iterator[None]:
        try:
            yield
        except RankChanged:
            raise
        except (InputError, ModelError, UnsupportedError) as error:
            raise self.input_error(error) from None

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.name!r}>"


def constants_in(values: Iterable[Value]) -> dict[Value, Array]:
    """The constants that the values are, or are views of."""
    owners = (value.storage for value in values)
    return {owner: owner.data for owner in owners if owner.data is not None}


V = TypeVar("V", bound=Value)


class BaseGraph(ABC, Generic[V]):
    """A network: named inputs and outputs, and the workloads between them.

    `V` is the class of its values.
    """

    label = ""  # sets the names of a body's sizes apart from those of the graphs around it

    def __init__(self) -> None:
        self.inputs: MutableMapping[str, V] = {}
        self.outputs: dict[str, V] = {}
        self.tensors: dict[str, V] = {}  # by their names in the source model
        self.node_names: list[str] = []  # the source model's, even of nodes that need no workload
        self.within: tuple[str, ...] = ()  # for the workloads that are added next
        self._workloads: dict[str, Workload] = {}
        self._repeats: dict[str, int] = {}
        self._definers: dict[str, Workload] = {}

    @property
    def workloads(self) -> list[Workload]:
        """All workloads, each after those that it needs."""
        return list(self._workloads.values())

    @property
    def dag(self) -> nx.DiGraph[Workload]:
        """A read-only DAG of the workloads as they stand, with an edge for each dependency."""
        import networkx as nx  # it takes a tenth of a second, and most runs never need it

        dag: nx.DiGraph[Workload] = nx.DiGraph()
        for workload in self._workloads.values():
            dag.add_node(workload)
            dag.add_edges_from((needed, workload) for needed in self.predecessors(workload))
        nx.freeze(dag)
        return dag

    def predecessors(self, workload: Workload) -> list[Workload]:
        """The workloads that produce its inputs, or define the sizes in its attributes."""
        needed = [value.producer for value in workload.inputs]
        if self._definers:
            needed += map(self._definers.get, sorted(workload.op.size_names))
        return list(filter(None, needed))

    def input(
        self,
        name: str,
        shape: Iterable[Any],
        dtype: DTypeLike = "float32",
        *,
        quant: Quant | None = None,
    ) -> V:
        """Declares an input. Each axis is an integer, or the name of a size that varies."""
        require(name not in self.inputs, f"there are two inputs named {name!r}")
        value = self._new_value(name, _limited(TensorType.of(shape, dtype, quant)))
        self.inputs[name] = self.tensors[name] = value
        return value

    def constant(self, data: ArrayLike, *, quant: Quant | None = None, name: str = "constant") -> V:
        """A constant that shares the array's memory."""
        array = np.asarray(data)
        value = self._new_value(name, _limited(TensorType.of(array.shape, array.dtype, quant)))
        value.data = array.astype(value.dtype, copy=False)
        return value

    def output(self, name: str, value: V) -> None:
        require(name not in self.outputs, f"there are two outputs named {name!r}")
        self.outputs[name] = self.tensors[name] = value

    def add(
        self,
        op: Op,
        inputs: Sequence[Value],
        name: str,
        sources: Sequence[str] = (),
        pin: str | None = None,
    ) -> Workload:
        """Appends a workload, after checking its types. A name in use gets a suffix."""
        types = self.result_types(op, inputs)
        workload = Workload(name, op, tuple(inputs), (), tuple(sources), pin, "", self.within)
        return self._append(workload, types)

    def result_types(self, op: Op, inputs: Sequence[Value]) -> list[TensorType]:
        """Applies the op's type rule. Layers repeat, so the graph remembers the answers."""
        given = [value.type for value in inputs]
        if isinstance(op, DeferredOp):  # which never repeats, since it defines names of its own
            return _checked_types(op, given)
        key = (op, *given)
        return self._inferred.get(key) or self._inferred.setdefault(key, _checked_types(op, given))

    def copy(self, workload: Workload, inputs: tuple[Value, ...], pin: str | None) -> Workload:
        """Appends a twin of another graph's workload, which reads these values of this graph."""
        twin = Workload(
            workload.stem, workload.op, inputs, (), workload.sources, pin, "", workload.within
        )
        return self._append(twin, [value.type for value in workload.outputs])

    def keep_only(self, workloads: Sequence[Workload]) -> None:
        """Keeps these of its workloads, in this order, and discards the others."""
        kept = set(workloads)
        for workload in self._workloads.values():
            if workload not in kept:
                workload.discard()
        self._workloads = {workload.name: workload for workload in workloads}
        self._definers = {size: each for size, each in self._definers.items() if each in kept}

    def new_sizes(self, owner: str, count: int) -> tuple[str, ...]:
        """Names for the sizes that a deferred op is about to define."""
        first = len(self._definers)
        return tuple(f"{self.label}{owner}:{number}" for number in range(first, first + count))

    @property
    def defined_sizes(self) -> set[str]:
        """The names to which its deferred ops give values."""
        return set(self._definers)

    def dismantle(self) -> None:
        """Empties a graph that nobody needs, so that its weights do not wait for the collector."""
        for workload in self._workloads.values():
            workload.discard()
        for table in (self.inputs, self.outputs, self.tensors, self._workloads, self._definers):
            table.clear()
        self._inferred.clear()

    @cached_property
    def _inferred(self) -> dict[Hashable, list[TensorType]]:
        return {}

    @abstractmethod
    def _new_value(self, name: str, tensor: TensorType) -> V: ...

    def _append(self, workload: Workload, types: Sequence[TensorType]) -> Workload:
        name = stem = workload.stem
        while name in self._workloads:
            count = self._repeats[stem] = self._repeats.get(stem, 1) + 1
            name = f"{stem}#{count}"
        workload.name, workload.sources = name, workload.sources or (stem,)
        outputs: list[Value] = []
        for tensor in types:
            value = self._new_value(f"{name}:{len(outputs)}" if outputs else name, tensor)
            value.producer = workload
            outputs.append(value)
        workload.outputs = tuple(outputs)
        self._workloads[name] = workload
        if isinstance(workload.op, DeferredOp):
            self._definers.update(dict.fromkeys(workload.op.defines, workload))
        return workload


Body: TypeAlias = BaseGraph[Any]  # a whole model, or the body of an If or a Loop


class Graph(BaseGraph[Value]):
    """The graph that passes and schedulers work on."""

    def __init__(self) -> None:
        super().__init__()
        # The outputs that begin with all the bytes of an input, and may share its buffer.
        self.appends: dict[str, str] = {}

    def _new_value(self, name: str, tensor: TensorType) -> Value:
        return Value(name, tensor)


def _infer(op: Op, inputs: Sequence[TensorType]) -> list[TensorType]:
    outputs = op.infer(inputs)
    for tensor in outputs:
        if any(isinstance(dim, int) and dim < 0 for dim in tensor.dims):
            raise ModelError(f"the result would have a negative extent: {tensor}")
        if _fixed_elements(tensor) > _MOST_ELEMENTS:
            raise ModelError(f"the result would be too large to address: {tensor}")
    return outputs


def _checked_types(op: Op, inputs: Sequence[TensorType]) -> list[TensorType]:
    return list(map(_limited, _infer(op, inputs)))


@lru_cache(maxsize=1024)
def _guards_of_extents(dims: Dims) -> list[Guard]:
    """What `_infer` asks of a result, for named sizes."""
    with recording() as guards:
        for dim in dims:
            may_hold(at_least(dim, 0))
        may_hold(at_least(_MOST_ELEMENTS, product(maximum(dim, 1) for dim in dims)))
    return guards


def _limited(tensor: TensorType) -> TensorType:
    limits.require_within(tensor.rank, limits.RANK, "a tensor's rank")
    nbytes = _fixed_elements(tensor) * tensor.dtype.itemsize
    limits.require_within(nbytes, limits.TENSOR_BYTES, "a tensor's size in bytes")
    return tensor


def _fixed_elements(tensor: TensorType) -> int:
    """An empty axis does not excuse the others, since strides are still made of them."""
    return math.prod([dim for dim in tensor.dims if isinstance(dim, int) and dim])
