"""Convolutions in a row as one op, so that a device need not store the pictures between them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from flowengine.ops.dense import Conv
from flowengine.ops.errors import ModelError
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim
from flowengine.ops.types import Array, TensorType

T = TypeVar("T")


@dataclass(frozen=True)
class ConvChain(Op):
    """Two-dimensional float convolutions, each of which reads the result of the one before.

    All but the first are depthwise or pointwise. The inputs are x, then each one's other inputs.
    """

    convs: tuple[Conv, ...]
    names: tuple[str, ...]  # of their own workloads, for errors

    @property
    def allow_16_bits(self) -> bool:
        return any(conv.allow_16_bits for conv in self.convs)

    @property
    def is_sensitive(self) -> bool:
        return all(conv.is_sensitive for conv in self.convs)

    def links(self, inputs: Sequence[T]) -> Iterator[tuple[Conv, list[T]]]:
        """Each convolution, with its weights, its bias and the operands of its epilogue."""
        others = iter(inputs[1:])
        for conv in self.convs:
            operands = len(conv.epilogue.inputs) - 1 if conv.epilogue else 0
            yield conv, list(itertools.islice(others, 2 + operands))

    def pictures(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        """The type of x, and then of each convolution's result."""
        types = [inputs[0]]
        for name, (conv, others) in zip(self.names, self.links(inputs), strict=True):
            try:
                types += conv.infer([types[-1], *others])
            except ModelError as error:
                if name == self.names[-1]:  # which is the chain's name too
                    raise
                raise ModelError(f"at {name!r}, which is fused into it, {error}") from None
        return types

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return self.pictures(inputs)[-1:]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x = inputs[0]
        for conv, others in self.links(inputs):
            [x] = conv.evaluate([x, *others])
        return [x]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        steps = zip(self.links(inputs), itertools.pairwise(self.pictures(inputs)), strict=True)
        return sum(conv.cost([x, *others], [y]) for (conv, others), (x, y) in steps)
