"""One-node ONNX models with seeded data, in which the operator benchmark's cases are written."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import onnx

from tests.support.nets import Net

Shape = tuple[int, ...]
Draw = Callable[[np.random.Generator], Any]
# How results are compared: element by element, as codes that may be a step apart, as samples of
# one distribution, or by direction where the peer rounds its activations to 8 bits and we do not.
Check = Literal["close", "codes", "distribution", "direction"]


@dataclass(frozen=True)
class Tensor:
    """An operand whose data is drawn when its model is built. It is an input, unless constant."""

    draw: Draw
    dtype: str = "float32"
    is_constant: bool = False

    @property
    def constant(self) -> "Tensor":
        return replace(self, is_constant=True)

    def add_to(self, net: Net) -> Any:
        data = np.asarray(self.draw(net.random)).astype(self.dtype)
        return data if self.is_constant else net.input(data.shape, self.dtype, values=data)


@dataclass(frozen=True)
class Items:
    """An operand that is a sequence of so many inputs."""

    item: Tensor
    count: int

    def add_to(self, net: Net) -> Any:
        return net.SequenceConstruct(*(self.item.add_to(net) for _ in range(self.count)))


def words(count: int, length: int) -> Tensor:
    """So many strings, each of `length` words from a vocabulary of 5,000."""

    def draw(random: np.random.Generator) -> Any:
        return [" ".join(f"w{n}" for n in row) for row in random.integers(0, 5000, (count, length))]

    return Tensor(draw, "object")


def normal(*shape: int, scale: float = 1, dtype: str = "float32") -> Tensor:
    return Tensor(lambda random: random.standard_normal(shape) * scale, dtype)


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return Tensor(lambda random: random.uniform(low, high, shape))


def integers(low: int, high: int, *shape: int, dtype: str = "int64") -> Tensor:
    return Tensor(lambda random: random.integers(low, high, shape), dtype)


def flags(*shape: int) -> Tensor:
    return integers(0, 2, *shape, dtype="bool")


def weights(*shape: int, scale: float = 0.05) -> Tensor:
    return normal(*shape, scale=scale).constant


def shuffled(count: int, *shape: int) -> Tensor:
    """Indices below `count` that do not repeat along the last axis."""

    def draw(random: np.random.Generator) -> Any:
        return random.random((*shape[:-1], count)).argsort()[..., : shape[-1]]

    return Tensor(draw, "int64")


def boxes(side: int, *shape: int) -> Tensor:
    """Pairs of corners in a square picture. A box's sides are up to a third of the picture's."""

    def draw(random: np.random.Generator) -> Any:
        corners = random.uniform(0, 2 * side / 3, (*shape, 2))
        return np.concatenate([corners, corners + random.uniform(2, side / 3, corners.shape)], -1)

    return Tensor(draw)


@dataclass(frozen=True)
class Case:
    """One use of an operator. An operand is a `Tensor`, a constant, or "" if it is left out."""

    operator: str  # a vendor's has its domain in front
    operands: tuple[Any, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    note: str = ""  # sets it apart from the operator's other cases
    opset: int = 22
    outputs: int = 1
    check: Check = "close"
    captured: tuple[Tensor, ...] = ()  # inputs that only its bodies read, as x0, x1 and so on

    @property
    def name(self) -> str:
        return f"{self.operator}, {self.note}" if self.note else self.operator

    def build(self) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """The model and its inputs."""
        net, (domain, _, operator) = Net(self.opset), self.operator.rpartition(".")
        for tensor in self.captured:
            tensor.add_to(net)
        operands = [x.add_to(net) if isinstance(x, Tensor | Items) else x for x in self.operands]
        node = getattr(net, operator)
        names = node(*operands, outputs=self.outputs, domain=domain, **self.attributes)
        return net.model(*([names] if self.outputs == 1 else names)), net.feed
