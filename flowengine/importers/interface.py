"""What a model file declares about its inputs and outputs, and the cases of those inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowengine.ops.assumptions import NeedsExample, Squeezed
from flowengine.ops.errors import InputError
from flowengine.ops.sizes import Size, Sizes, names_in
from flowengine.ops.types import Array, TensorType
from flowengine.ops.value_types import (
    OptionalType,
    SequenceType,
    Tensorlike,
    UnrankedType,
    ValueType,
    input_parts,
)

OpenShapes: TypeAlias = Mapping[str, Sequence[int | str | None]]
# The inputs that a request gives, each with its number of arrays if it is a sequence, and else 0.
Given: TypeAlias = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class InputCase:
    """One way in which a model can be given its inputs. A graph is built for one such case.

    `parts` are the graph's inputs. `example` has the sizes of a request, if there has been one.
    """

    given: Given
    parts: Mapping[str, TensorType]
    example: Sizes | None = None
    squeezed: Squeezed = ()
    constants: Mapping[str, Array] = field(default_factory=dict)  # inputs that are not given


class Variable(NamedTuple):
    """A tensor that a file itself keeps from one run to the next.

    If a case has the variable's name among its parts, the graph has that input, and gives the next
    value as `output`. Otherwise the graph starts from `initial`, and has neither.
    """

    type: TensorType
    output: str
    initial: Array
    origin: int | str | None = None  # a TFLite variable tensor's number, or a resource's key


class Overrides(NamedTuple):
    """Changes to an ONNX file, which are made as it is read. ONNX Runtime's options ask for them.

    They may be meant for several models, so a name that this one lacks is no mistake, unless it is
    among the `required` initializers.
    """

    axes_by_name: Mapping[str, int]  # extents for the inputs' open axes
    axes_by_denotation: Mapping[str, int]  # likewise, in lower case
    initializers: Mapping[str, Array]  # contiguous, and never changed
    required: Sequence[str]


class Header(NamedTuple):
    """What an ONNX file says of itself, and its graph does not keep."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int | None
    properties: Mapping[str, str]
    # As they are written, for the inputs in their order and then the outputs.
    shapes: Mapping[str, Sequence[int | str | None]]


@dataclass(frozen=True)
class Interface:
    """The types of a model's inputs and outputs. An optional input may be left out."""

    inputs: Mapping[str, ValueType]
    optional_inputs: Mapping[str, ValueType]
    outputs: Mapping[str, ValueType]
    callers_names: frozenset[str] = field(default_factory=frozenset)  # of sizes, from `shapes=`
    is_for_one_cpu: bool = False  # whether its weights are in a layout that may have to be guessed
    variables: Mapping[str, Variable] = field(default_factory=dict)  # not among the inputs
    constants: Mapping[str, Array] = field(default_factory=dict)  # no longer among the inputs
    carried: Mapping[str, str] = field(default_factory=dict)  # inputs, each with its output
    initial: Mapping[str, Array] = field(default_factory=dict)  # the file's, of carried inputs
    header: Header | None = None

    @property
    def all_inputs(self) -> dict[str, ValueType]:
        return {**self.inputs, **self.optional_inputs}

    @property
    def repeats_names(self) -> bool:
        """Whether the file gives one name to several axes, which a request may still set apart."""
        types = [kind for kind in self.inputs.values() if isinstance(kind, TensorType)]
        sizes = [dim for kind in types for dim in kind.dims if isinstance(dim, Size)]
        names = [str(size) for size in sizes if str(size) not in self.callers_names]
        return len(set(names)) < len(names)

    def parts(self, given: Given) -> dict[str, Tensorlike]:
        types = self.all_inputs
        each = (input_parts(name, types[name], length) for name, length in given)
        return {name: part for parts in each for name, part in parts.items()}

    def usual_case(self) -> InputCase:
        """No optional input is given, and the others are as they are declared."""
        return self.case_giving(self.inputs)

    def case_giving(self, inputs: Mapping[str, ValueType]) -> InputCase:
        for name, kind in inputs.items():
            content = kind.content if isinstance(kind, OptionalType) else kind
            if isinstance(content, UnrankedType | SequenceType):
                raise NeedsExample(f"input {name!r} is {kind}, of a shape that only a run gives")
        given = tuple((name, 0) for name in inputs)
        parts = self.parts(given).items()
        return InputCase(given, {n: part for n, part in parts if isinstance(part, TensorType)})

    def with_variables(self) -> "Interface":
        """With each variable as one more input, and its next value as one more output."""
        inputs = {name: variable.type for name, variable in self.variables.items()}
        outputs = {variable.output: variable.type for variable in self.variables.values()}
        return replace(self, inputs={**self.inputs, **inputs}, outputs={**self.outputs, **outputs})

    def with_shapes(self, shapes: OpenShapes | None) -> "Interface":
        """With these shapes in place of the declared ones."""
        if not isinstance(shapes, Mapping | None):
            raise InputError(f"shapes must be a dict from input names to shapes, got {shapes!r}")
        types, names = self.all_inputs, set[str]()
        for name, shape in (shapes or {}).items():
            if name not in types:
                inputs = ", ".join(map(repr, types))
                raise InputError(f"shapes names no input {name!r}: the model takes {inputs}")
            kind = types[name]
            new = _reshaped(name, kind.content if isinstance(kind, OptionalType) else kind, shape)
            types[name] = OptionalType(new) if isinstance(kind, OptionalType) else new
            names |= names_in(new.dims)
        required, optional = (
            {n: types[n] for n in each} for each in (self.inputs, self.optional_inputs)
        )
        return replace(
            self, inputs=required, optional_inputs=optional, callers_names=frozenset(names)
        )


class Carry(NamedTuple):
    """How one graph treats the carried inputs, by name."""

    first_axes: Mapping[str, int]  # of those that it appends to, which are stored with that first
    next_types: Mapping[str, TensorType]  # of their next values, with the axes as declared


def next_of(name: str) -> str:
    """The name of the graph's output that has a carried input's next value."""
    return f"{name} (next)"


def axis_size(name: str, axis: int) -> Size:
    """The size of an open axis that has no name, or that cannot keep the one it has."""
    return Size.named(f"{name}[{axis}]")


def _reshaped(name: str, declared: ValueType, shape: Any) -> TensorType:
    subject = f"shapes[{name!r}]"
    if not isinstance(declared, Tensorlike) or declared.dtype is None:
        raise InputError(f"{subject} cannot be given: that input is a {declared}")
    if not isinstance(shape, Sequence | np.ndarray) or isinstance(shape, str | bytes):
        raise InputError(f"{subject} must be a tuple such as ('batch', 3), got {shape!r}")
    if isinstance(declared, TensorType) and len(shape) != declared.rank:
        raise InputError(f"{subject} must have as many axes as {declared}, got {tuple(shape)}")
    dims: list[int | Size] = []
    for axis, extent in enumerate(shape):
        is_number = isinstance(extent, int | np.integer) and not isinstance(extent, bool)
        if is_number and extent >= 0:
            dims.append(int(extent))
        elif extent is None or (is_number and extent == -1):
            dims.append(axis_size(name, axis))
        elif isinstance(extent, str) and extent:
            dims.append(Size.named(extent))
        else:
            raise InputError(f"{subject} has the axis {extent!r}: give an extent, a name or None")
    return TensorType(declared.dtype, tuple(dims), declared.quant)
