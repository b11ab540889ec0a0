"""The op that puts sliding blocks back into a picture: the adjoint of im2col."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim, Dims, evaluate, product
from flowengine.ops.types import Array, TensorType, format_shape, may_equal, require
from flowengine.ops.window import Padding, Window


@dataclass(frozen=True)
class OverlapAdd(Op):
    """Sums (planes, cells of a block, blocks) into (planes, *image). What falls on padding is lost.

    Its fields are those of a `Window`, but the block's extents may be named sizes.
    """

    image: Dims
    block: Dims
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @property
    def counts(self) -> Dims:
        """How many blocks there are along each axis."""
        axes = zip(self.image, self.block, self.strides, self.dilations, self.padding, strict=True)
        return tuple((n + a + b - (k - 1) * d - 1) // s + 1 for n, k, s, d, (a, b) in axes)

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x], sizes = inputs, (product(self.block), product(self.counts))
        fits = all(may_hold(at_least(n, 1)) for n in (*self.block, *self.counts))
        blocks = f"blocks of {format_shape(self.block)} in an image of {format_shape(self.image)}"
        require(fits and all(map(may_equal, x.dims[1:], sizes)), f"{x} does not hold the {blocks}")
        return [x.with_dims((x.dims[0], *self.image))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        image, block = (tuple(evaluate(n, {}) for n in dims) for dims in (self.image, self.block))
        pixels = np.arange(np.prod(image)).reshape(1, *image, 1)
        y = np.zeros((len(x), pixels.size + 1), x.dtype)  # the last column takes the padding
        taps = Window(block, self.strides, self.dilations, self.padding).taps(pixels, -1)
        for number, (_, places) in enumerate(taps):
            y[:, places.ravel()] += x[:, number]
        return [y[:, :-1].reshape(len(x), *image)]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 8 * inputs[0].size
