"""Convolution and matrix multiplication, and a lookup in the weights of a product.

The first two also take 8-bit operands. Those have their `zero_points` subtracted, and sum to
int32. An `Order` says how an operand is transposed before use, so that it need not be copied.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from flowengine.ops.elementwise import EpilogueOp
from flowengine.ops.movement import Gather, Lookup
from flowengine.ops.sizes import Dim, product
from flowengine.ops.types import (
    FLOAT32,
    INT32,
    Array,
    DType,
    TensorType,
    broadcast_dims,
    is_byte,
    may_equal,
    require,
)
from flowengine.ops.weight_formats import Blocks, WeightFormat
from flowengine.ops.window import Window

Order: TypeAlias = tuple[int, ...]  # empty if the axes stay as they are
T = TypeVar("T")
MAX_DEPTHWISE_WIDTH = 15  # of a window that has a kernel of its own, in which a row is unrolled


def in_order(entries: tuple[T, ...], order: Order) -> tuple[T, ...]:
    return tuple(entries[axis] for axis in order) if order else entries


def _turned(x: TensorType, order: Order) -> TensorType:
    return x.with_dims(in_order(x.dims, order))


def _turned_array(x: Array, order: Order) -> Array:
    return x.transpose(order) if order else x


@dataclass(frozen=True)
class Conv(EpilogueOp):
    """Channels-last convolution.

    Takes x (batch, *spatial, in), weights (out, *kernel, in / groups) and a bias (out).
    """

    arity = 3
    window: Window
    groups: int
    zero_points: tuple[int, int] = (0, 0)
    order: Order = ()  # of x
    allow_winograd: bool = False  # whether a device may use Winograd's method
    is_direct: bool = False  # if so, Winograd's method is never allowed
    allow_16_bits: bool = False  # whether a device may round the factors, under precision="fast"
    is_sensitive: bool = False  # if so, precision="fast" has chosen not to allow that

    def is_depthwise(self, x: TensorType, y: TensorType) -> bool:
        """Whether each channel of a channels-last x has one filter of its own."""
        return self.groups == x.dims[-1] == y.dims[-1] and not self.order

    def infer_core(self, inputs: Sequence[TensorType]) -> TensorType:
        x, weights, bias = _turned(inputs[0], self.order), *inputs[1:]
        spatial = self.window.output_dims(x.dims)
        dtype = _sum_dtype(x, weights)
        require(bias.dtype == dtype, f"the bias must be {dtype}, got {bias.dtype}")
        require(
            weights.dims[1:-1] == self.window.kernel, "the weights do not match the kernel size"
        )
        filters, depth = weights.dims[0], weights.dims[-1]
        require(
            self.groups > 0 and may_equal(filters // self.groups * self.groups, filters),
            f"{filters} filters do not divide into {self.groups} groups",
        )
        require(
            may_equal(x.dims[-1], depth * self.groups),
            f"the weights expect {depth * self.groups} channels, got {x.dims[-1]}",
        )
        require(bias.dims == (filters,), f"the bias must have {filters} elements, got {bias}")
        return TensorType(dtype, (x.dims[0], *spatial, filters))

    def evaluate_core(self, inputs: Sequence[Array]) -> Array:
        x, weights, bias = map(widened, inputs, (*self.zero_points, 0))
        filters, depth = weights.shape[0], weights.shape[-1]
        total = bias
        for tap, cells in self.window.taps(_turned_array(x, self.order), 0):
            pixels = int(np.prod(cells.shape[:-1]))
            a = cells.reshape(pixels, self.groups, depth).transpose(1, 0, 2)
            b = np.moveaxis(weights, 0, -2)[tap].reshape(self.groups, filters // self.groups, depth)
            products = (a @ b.transpose(0, 2, 1)).transpose(1, 0, 2)
            total = total + products.reshape(*cells.shape[:-1], filters)
        return total

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * outputs[0].size * product(inputs[1].dims[1:])


@dataclass(frozen=True)
class MatMul(EpilogueOp):
    """(..., M, K) times (..., K, N), with the leading axes broadcast.

    With a `b_format`, A is float32, and B is one matrix of integers that stand for float weights.
    """

    arity = 2
    zero_points: tuple[int, int] = (0, 0)
    orders: tuple[Order, Order] = ((), ())
    result_order: Order = ()  # applied to the product, before the epilogue
    b_format: WeightFormat | None = None
    allow_16_bits: bool = False  # as for Conv
    is_sensitive: bool = False

    @property
    def name(self) -> str:
        return "matmul"

    def infer_core(self, inputs: Sequence[TensorType]) -> TensorType:
        a, b = map(_turned, inputs, self.orders)
        if form := self.b_format:
            fits = b.dtype == form.dtype and b.dims[:-1] == (form.stored_depth,)
            require(fits, f"{b} does not hold weights of {form}")
            b = TensorType(FLOAT32, (form.depth, b.dims[-1]))
        fits = min(a.rank, b.rank) >= 2 and may_equal(a.dims[-1], b.dims[-2])
        require(fits, f"cannot multiply {a} by {b}")
        batch = broadcast_dims([a.dims[:-2], b.dims[:-2]])
        dims = (*batch, a.dims[-2], b.dims[-1])
        return TensorType(_sum_dtype(a, b), in_order(dims, self.result_order))

    def evaluate_core(self, inputs: Sequence[Array]) -> Array:
        a, b = map(widened, map(_turned_array, inputs, self.orders), self.zero_points)
        y = self.b_format.multiply(a, b) if self.b_format else a @ b
        return _turned_array(y, self.result_order)

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * outputs[0].size * in_order(inputs[0].dims, self.orders[0])[-1]


@dataclass(frozen=True)
class GatherColumns(Lookup):
    """Picks columns of a matrix that is stored in blocks, and gives each as a row of float32.

    So a table of embeddings can be the same constant as the weights of a model's last product.
    """

    form: Blocks

    def extent(self, inputs: Sequence[TensorType]) -> Dim:
        return inputs[0].dims[1]

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        require(self.form.is_whole, f"the blocks of {self.form} must be whole words, and all full")
        [words] = Gather(1).infer(inputs)
        return [TensorType(FLOAT32, (*words.dims[1:], self.form.depth))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        stored, indices = inputs
        [words] = Gather(1).evaluate([stored, indices.ravel()])
        return [self.form.decode(words).T.reshape(*indices.shape, self.form.depth)]


def _sum_dtype(a: TensorType, b: TensorType) -> DType:
    if is_byte(a.dtype) and is_byte(b.dtype):
        return INT32
    require(a.dtype == b.dtype, f"operands must have one dtype, got {a.dtype} and {b.dtype}")
    require(a.dtype.kind in "fiu", f"products are not defined for {a.dtype}")
    return a.dtype


def widened(x: Array, zero_point: int = 0) -> Array:
    """`x` in a type in which its sums can be taken. Sums of bytes are exact in float64."""
    if is_byte(x.dtype):
        return x.astype(np.float64) - zero_point
    return x.astype(np.float32) if x.dtype == np.float16 else x
