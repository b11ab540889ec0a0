"""The public `Graph`, its values with their Python operators, and the `layer` decorator."""

from __future__ import annotations

import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from flowengine.ops import graph as core
from flowengine.ops.assumptions import Assumptions
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.movement import Concat, Reshape, Slice, Transpose
from flowengine.ops.op import Op
from flowengine.ops.partial import PartialEvaluator
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import evaluate
from flowengine.ops.types import BOOL, FLOAT32, Array, TensorType, require
from flowengine.ops.value_types import ValueType

if TYPE_CHECKING:
    from flowengine.importers import Source
    from flowengine.importers.interface import Variable

P = ParamSpec("P")
R = TypeVar("R")

# Every layer by its name, filled in by `@layer`. The operators of `Value` find their layers here,
# because the modules that define those import this one.
_LAYERS: dict[str, Callable[..., Any]] = {}
_FOLDED = Concat, Elementwise, Reshape, Slice, Transpose


def _operator(name: str, swapped: bool = False) -> Callable[..., Value]:
    def method(*operands: Value | ArrayLike) -> Value:
        result: Value = _LAYERS[name](*(reversed(operands) if swapped else operands))
        return result

    return method


class Value(core.Value):
    """A tensor in a `Graph`. Python's arithmetic and ordering operators add layers to the graph.

    `==` compares identity: use `layers.equal` to compare the elements.
    """

    graph: Graph
    __array_ufunc__ = None  # so that `array + value` comes here, not to NumPy

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __matmul__, __rmatmul__ = _operator("batch_matmul"), _operator("batch_matmul", swapped=True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("logical_not")

    def __bool__(self) -> bool:
        require(self.dtype != BOOL, "a value cannot steer Python: use &, | or layers.select")
        return True

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank


class _Inputs(UserDict[str, Value]):
    """A graph's inputs by name. One may be renamed, but workloads cannot be given another."""

    def __setitem__(self, name: str, value: Value) -> None:
        is_input = isinstance(value, Value) and not (value.producer or value.is_constant)
        require(
            is_input and self.get(name, value) is value,
            f"input {name!r} cannot be assigned: the layers that read an input are fixed when they "
            "are added. Declare inputs with graph.input, and prepare them in a model of their own",
        )
        super().__setitem__(name, value)


class Graph(core.BaseGraph[Value]):
    """A network. Declare inputs and constants, apply `flowengine.layers`, and name the outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs = _Inputs()
        self.current_node: str | None = None
        self.evaluator = PartialEvaluator()  # which its bodies share
        self.assumptions = Assumptions(self.inputs)  # likewise
        # The inputs and the named results that are not tensors of numbers. `inputs`, `outputs` and
        # `tensors` have their parts, under the names that ops/value_types.py gives them.
        self.structured_inputs: dict[str, ValueType] = {}
        self.structured_results: dict[str, ValueType] = {}
        # The state of the models that it calls. `inputs` has each, and `outputs` its next value.
        self.variables: dict[str, Variable] = {}
        self.open_body: Graph | None = None  # of the If or Loop that is being built
        self.copies = 1  # how many times unrolling repeats what is added next

    @property
    def innermost(self) -> Graph:
        """The graph that new workloads go to: this one, unless a body in it is being built."""
        return self if self.open_body is None else self.open_body.innermost

    def constant(
        self, data: ArrayLike, *, quant: Quant | None = None, name: str = "constant"
    ) -> Value:
        """Copies the data, unless it is read-only. Python floats become float32."""
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ModelError(f"a constant must be an array of numbers: {error}") from None
        if array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(FLOAT32)
        elif array.flags.writeable:
            array = array.copy()
        return super().constant(array, quant=quant, name=name)

    def output(self, name: str, value: Value) -> None:
        require(getattr(value, "graph", None) is self, f"output {name!r} is no value of this graph")
        super().output(name, value)
        self._keep_apart(name)

    def call(
        self,
        source: Source,
        inputs: Mapping[str, Value | ArrayLike] | Value,
        *,
        name: str | None = None,
        batched: bool = False,
    ) -> dict[str, Value]:
        """Adds a copy of another model or `Graph` to this one, and gives its outputs by name.

        `source` is anything that an engine can load, and is read now. Plain integers may stand for
        quantized codes of the same dtype. The model's nodes get `name/` as a prefix, by default
        from the file's stem. With `batched`, a model for a batch of 1 takes any number of rows.
        """
        from flowengine.calling import call  # which needs the importers, as they need this module

        return call(self, source, inputs, name, batched)

    def name_tensor(self, name: str, value: Value) -> None:
        """Lets `outputs=` ask for the value by this name, unless another has the name already."""
        self.tensors.setdefault(name, value)
        self._keep_apart(name)

    def _keep_apart(self, name: str) -> None:
        """Renames a workload whose result has a tensor's name, but is only a step towards it."""
        workload = self._workloads.get(name) or self._workloads.get(name.rpartition(":")[0])
        results = workload.outputs if workload else ()
        if workload and any(y.name == name and y is not self.tensors[name] for y in results):
            old, workload.name = workload.name, f"{workload.name}#1"
            for y in results:
                y.name = workload.name + y.name.removeprefix(old)

    @contextmanager
    def node(self, name: str) -> Iterator[None]:
        """Groups the workloads that the block adds into one named node. An error removes them."""
        before, self.current_node = self.current_node, name
        try:
            with self.attempt():
                yield
            self.node_names.append(name)
        finally:
            self.current_node = before

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An error removes the workloads that the block has added."""
        count = len(self._workloads)
        try:
            yield
        except BaseException:
            while len(self._workloads) > count:
                self._workloads.popitem()
            raise

    def emit(self, op: Op, *inputs: Value, quant: Quant | None = None, part: str = "") -> Value:
        """Adds an op of one output to the current node, and labels its result with `quant`.

        `part` names a workload that only helps the node's main one. Weights are rearranged and
        converted at once, so that a layer can tell that they are constant.
        """
        arrays = [value.data for value in inputs if value.data is not None]
        if len(arrays) == len(inputs) and isinstance(op, _FOLDED) and not op.size_names:
            [tensor] = op.infer([value.type for value in inputs])
            size, given = evaluate(tensor.size, {}), [array.size for array in arrays]
            if size <= sum(given) and self.evaluator.may_grow(size, given):
                with np.errstate(all="ignore"):
                    data = _read_only(op.evaluate(arrays)[0], tensor.shape_at({}))
                return super().constant(data, quant=quant, name=inputs[0].name)
        [result] = self.emit_all(op, *inputs, part=part)
        if quant or result.quant:
            result.type = result.type.with_quant(quant)
        return result

    def emit_all(self, op: Op, *inputs: Value, part: str = "") -> list[Value]:
        """Adds a workload to the current node, even if its operands are all constant."""
        graph = self.innermost
        node = graph.current_node
        assert node is not None
        workload = graph.add(op, inputs, f"{node}/{part}" if part else node, [node])
        return cast("list[Value]", list(workload.outputs))

    def fresh_sizes(self, count: int) -> tuple[str, ...]:
        """Names for the sizes that the current node is about to define."""
        graph = self.innermost
        return graph.new_sizes(str(graph.current_node), count)

    def dismantle(self) -> None:
        super().dismantle()
        self.evaluator = PartialEvaluator()

    def _new_value(self, name: str, tensor: TensorType) -> Value:
        value = Value(name, tensor)
        value.graph = self
        return value


def layer(function: Callable[P, R]) -> Callable[P, R]:
    """Makes the call one named node of its operands' graph, and says which node an error is about.

    An array becomes a constant where a `Value` is expected. A layer that another one calls is a
    part of that one's node.
    """
    signature, kind = inspect.signature(function), function.__name__
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}

    @functools.wraps(function)
    def apply(*args: P.args, **kwargs: P.kwargs) -> R:
        if args and isinstance(args[0], Value) and args[0].graph.current_node is not None:
            return function(*args, **kwargs)  # the same as below, but quicker
        call = signature.bind(*args, **kwargs)
        operands = list(_values_in(list(call.arguments.values())))
        require(bool(operands), f"{kind} needs a value of a graph among its operands")
        graph = operands[0].graph
        if graph.current_node is not None:
            return function(*args, **kwargs)
        name = call.arguments.get("name") or f"{kind}_{len(graph.node_names)}"
        try:
            with graph.node(name):
                require(all(v.graph is graph for v in operands), "the operands are of two graphs")
                for key, given in call.arguments.items():
                    if annotations[key] in (Value, Value | None) and given is not None:
                        call.arguments[key] = _as_value(given, operands[0])
                    elif annotations[key] == Sequence[Value]:
                        call.arguments[key] = [_as_value(each, operands[0]) for each in given]
                operands = list(_values_in(list(call.arguments.values())))
                result = function(*call.args, **call.kwargs)
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{_describe(name, kind, operands)}: {error}") from None
        except (AttributeError, TypeError, ValueError) as error:
            problem = f"an argument is of the wrong kind ({error})"
            raise ModelError(f"{_describe(name, kind, operands)}: {problem}") from error
        for number, value in enumerate(_values_in(result)):
            graph.name_tensor(f"{name}:{number}" if number else name, value)
        return result

    _LAYERS.setdefault(kind, apply)
    return apply


def _read_only(array: Array, shape: tuple[int, ...]) -> Array:
    """A read-only view, broadcast to this shape."""
    if array.shape != shape:
        return np.broadcast_to(array, shape)
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _as_value(given: Any, like: Value) -> Value:
    """Python floats take the float dtype of `like`."""
    if isinstance(given, Value):
        return given
    value = like.graph.constant(given)
    is_plain = not isinstance(given, np.ndarray | np.generic)
    if is_plain and value.dtype.kind == like.dtype.kind == "f":
        return like.graph.constant(np.asarray(given, like.dtype))
    return value


def _describe(name: str, kind: str, operands: Sequence[Value]) -> str:
    return f"layer {name!r} ({kind} of {', '.join(f'{v.name!r} {v.type}' for v in operands)})"


def _values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, Sequence) and not isinstance(tree, str):
        for branch in tree:
            yield from _values_in(branch)
