"""The table of converters, and the node that a converter is given.

A converter is a function of a `Node`, then the operator's inputs, then its options as keywords. An
option that it has no keyword for must have its default value, so none is ever ignored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, TypeVar

import numpy as np

from flowengine import layers
from flowengine.importers.operands import SourceNode
from flowengine.importers.tflite.model import Model, Tensor
from flowengine.layers.conversion import wide
from flowengine.layers.graph import Value
from flowengine.layers.known import known_array
from flowengine.layers.numbers import relabelled
from flowengine.layers.terms import trace
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import Dim
from flowengine.ops.types import DType, require

Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}

_CODE_DTYPES = ("uint8", "int8", "int16")
# By their numbers in ActivationFunctionType.
_CLAMPS: dict[int, Callable[[Value], Value]] = {
    0: lambda x: x,
    1: layers.relu,
    2: lambda x: layers.bounded_relu(x, 1, -1),
    3: layers.bounded_relu,
}
_TANH = 4


def converts(*operators: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


class Call(Protocol):
    """Converts a subgraph on these inputs, and gives its outputs.

    The variables that the node's subgraphs may assign follow both, as they follow the node's own
    operands and results. `rounds` are the iteration numbers of the loops that the node itself puts
    around it.
    """

    def __call__(self, number: int, inputs: Sequence[Value], *rounds: Value) -> list[Value]: ...


@dataclass(frozen=True)
class Node(SourceNode):
    """The TFLite operator that is being converted, with its tensors as the file declares them."""

    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    model: Model
    call: Call
    rounds: Sequence[Value]  # the iteration numbers of the loops around it
    intermediates: Sequence[Tensor]
    variables: dict[str, Value]  # the current value of each of the model's variables
    variable_names: Sequence[str | None]  # for each input, the variable that it is or refers to
    updated: dict[int, Value]  # by position, the new values of variable tensors not carried

    @property
    def quant(self) -> Quant | None:
        return self.outputs[0].quant

    def assign(self, position: int, value: Value) -> None:
        """Gives a new value to the variable of this input. Any other tensor stays as it is."""
        if name := self.variable_names[position]:
            old = self.variables[name]
            fits = value.dtype == old.dtype
            require(fits, f"variable {name!r} holds {old.dtype}, and is given {value.dtype}")
            self.variables[name] = relabelled(value, old.quant)
        elif (tensor := self.inputs[position]) and tensor.is_variable:  # an input of the subgraph
            self.updated[position] = relabelled(value, tensor.quant)

    def same_codes(self, x: Value) -> Value:
        """For operators that work on an input's codes as if they were the output's."""
        if x.quant or (x.dtype.name in _CODE_DTYPES and self.outputs[0].dtype == x.dtype):
            return relabelled(x, self.quant or Quant(1))
        return x

    def integer(self, operand: Value, what: str) -> int:
        numbers = self.integers(operand, what)
        require(len(numbers) == 1, f"{what} must be one number")
        return numbers[0]

    def extent(self, operand: Value, what: str) -> Dim:
        """Reads one non-negative number, which may come from data."""
        numbers = self.extents(operand, what)
        require(len(numbers) == 1, f"{what} must be one number")
        return numbers[0]

    def pairs(self, operand: Value) -> list[list[Dim]]:
        """Reads the widths before and after each axis, which may come from data."""
        dims = self.extents(operand, "paddings")
        return [dims[start : start + 2] for start in range(0, len(dims), 2)]


def counted_from_zero(indices: Value) -> Value:
    """TFLite has no negative indices, where the layers count those from the end of an axis."""
    require(indices.dtype.kind == "i", f"indices must be signed integers, got {indices.dtype}")
    indices = wide(relabelled(indices, None))
    if (known := known_array(indices)) is not None:
        require(known.min(initial=0) >= 0, f"index {known.min(initial=0)} is negative")
        return indices
    return trace(lambda t: t.where(t >= 0, np.iinfo(t.dtype).min), indices)


def activation(code: int) -> Callable[[Value], Value]:
    """A fused one. LiteRT's kernels can only clamp, and pass over any other without a word."""
    if code not in _CLAMPS:
        raise UnsupportedError(f"fused activation {code} is not supported")
    return _CLAMPS[code]


def recurrent_activation(code: int) -> Callable[[Value], Value]:
    return layers.tanh if code == _TANH else activation(code)


def padding_name(code: int) -> Literal["same", "valid"]:
    require(code in (0, 1), f"{code} is no kind of padding")
    return "valid" if code else "same"


def signed_weights(activations: DType, weights: Value) -> Value:
    """Old converters stored a float model's symmetric int8 weights under the type uint8."""
    is_hybrid = activations.kind == "f" and weights.dtype == "uint8"
    if not is_hybrid or not weights.quant or weights.data is None:
        return weights
    quant = Quant(weights.quant.scale, 0, weights.quant.axis)
    return weights.graph.constant(weights.data.view("int8"), quant=quant, name=weights.name)
