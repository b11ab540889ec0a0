"""Ops that combine the elements along some axes or in a window."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from flowengine.ops.dense import widened
from flowengine.ops.elementwise import Elementwise, EpilogueOp
from flowengine.ops.formula import Formula
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim, product
from flowengine.ops.types import FLOAT32, INT64, Array, DType, TensorType, is_byte, require
from flowengine.ops.window import Padding, Window, pad_array

Reduction = Literal["sum", "mean", "product", "max", "min"]


def identity_of(kind: Reduction, dtype: DType) -> float:
    """The element that leaves a reduction's result as it is."""
    if kind not in ("max", "min"):
        return int(kind == "product")
    if dtype.kind == "f":
        return -np.inf if kind == "max" else np.inf
    return int(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max)


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces `axes`, which stay in the result with extent 1.

    The mean of nothing is 0, as in ONNX Runtime. PyTorch's export of an empty bag relies on that.
    """

    kind: Reduction
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"reduce_{self.kind}"

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        require(x.dtype.kind in "fiu", f"{self.name} is not defined for {x.dtype}")
        return [x.with_dims(1 if axis in self.axes else dim for axis, dim in enumerate(x.dims))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        if self.kind in ("max", "min"):
            extreme = np.max if self.kind == "max" else np.min
            start = identity_of(self.kind, x.dtype)
            return [np.asarray(extreme(x, self.axes, keepdims=True, initial=start))]
        combine = np.prod if self.kind == "product" else np.sum
        total = combine(x, self.axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)
        if self.kind == "mean":
            total = total / np.prod([x.shape[axis] or 1 for axis in self.axes])
        return [np.asarray(total).astype(x.dtype)]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return inputs[0].size

    def permuted(self, order: Sequence[int]) -> Op:
        return replace(self, axes=tuple(sorted(order[axis] for axis in self.axes)))


@dataclass(frozen=True)
class MappedReduce(Op):
    """A reduction that passes each element through a formula first, as a sum of squares does."""

    formula: Formula
    reduce: Reduce

    @property
    def name(self) -> str:
        return self.reduce.name

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return self.reduce.infer(Elementwise(self.formula).infer(inputs))

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        return self.reduce.evaluate([np.broadcast_to(self.formula.evaluate([x]), x.shape)])

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return inputs[0].size * (1 + len(self.formula.steps))


@dataclass(frozen=True)
class Pool(EpilogueOp):
    """Max or mean pooling of a channels-last tensor.

    A mean divides by the number of input cells in the window, plus those of the `counted` padding.
    The mean of 8-bit codes is their integer sum, less `zero_point` for each, divided in float32.
    """

    arity = 1
    kind: Literal["max", "mean"]
    window: Window
    counted: Padding
    zero_point: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}_pool"

    def infer_core(self, inputs: Sequence[TensorType]) -> TensorType:
        [x] = inputs
        kinds = "fiu" if self.kind == "max" or is_byte(x.dtype) else "f"
        require(x.dtype.kind in kinds, f"{self.name} is not defined for {x.dtype}")
        dtype = FLOAT32 if self.kind == "mean" and is_byte(x.dtype) else x.dtype
        return TensorType(dtype, (x.dims[0], *self.window.output_dims(x.dims), x.dims[-1]))

    def evaluate_core(self, inputs: Sequence[Array]) -> Array:
        [x] = inputs
        taps = self.window.taps(widened(x, self.zero_point), identity_of(self.kind, x.dtype))
        combine = np.maximum if self.kind == "max" else np.add
        result = functools.reduce(combine, (cells for _, cells in taps))
        return result / self._divisors(x.shape[1:-1]) if self.kind == "mean" else result

    def _divisors(self, spatial: Sequence[int]) -> Array:
        ones = pad_array(np.ones(spatial), self.counted, 1)[None, ..., None]
        pairs = zip(self.window.padding, self.counted, strict=True)
        rest = tuple((pads[0] - counted[0], pads[1] - counted[1]) for pads, counted in pairs)
        taps = replace(self.window, padding=rest).taps(ones, 0)
        return functools.reduce(np.add, (cells for _, cells in taps))

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return outputs[0].size * product(self.window.kernel)


@dataclass(frozen=True)
class PeakPlaces(Op):
    """Which pixel of its picture each result of a max pool comes from, or -1 if none does.

    Among equals it is the window's first, and a NaN counts as the largest.
    """

    window: Window
    is_column_major: bool  # how the pixels are numbered

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        return [TensorType(INT64, (x.dims[0], *self.window.output_dims(x.dims), x.dims[-1]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x], spatial = inputs, inputs[0].shape[1:-1]
        pixels = np.arange(math.prod(spatial))
        pixels = pixels.reshape(spatial, order="F" if self.is_column_major else "C")[
            None, ..., None
        ]
        values, places = (
            np.stack([cells for _, cells in self.window.taps(tensor, fill)])
            for tensor, fill in ((x, identity_of("max", x.dtype)), (pixels, -1))
        )
        wins = ((values == values.max(0)) | (values != values)) & (places >= 0)
        return [np.take_along_axis(places, wins.argmax(0)[None], 0)[0]]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 4 * outputs[0].size * product(self.window.kernel)


class Softmax(Op):
    """Softmax along the last axis."""

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [_float_rows(inputs[0])]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x = widened(inputs[0])
        powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
        return [(powers / powers.sum(-1, keepdims=True)).astype(inputs[0].dtype)]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 16 * outputs[0].size

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        return (0,)


class LogSoftmax(Op):
    """The logarithm of Softmax along the last axis.

    The largest power is exactly 1. It is summed apart, so that tiny ones still count beside it.
    """

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [_float_rows(inputs[0])]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x = widened(inputs[0])
        shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
        peaks = (shifted == 0).sum(-1, keepdims=True)
        others = np.where(shifted == 0, 0, np.exp(shifted)).sum(-1, keepdims=True)
        return [(shifted - np.log1p(others + (peaks - 1))).astype(inputs[0].dtype)]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 16 * outputs[0].size

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        return (0,)


@dataclass(frozen=True)
class LayerNorm(EpilogueOp):
    """Gives the last axis mean 0 and variance 1. A scale and a shift go in the epilogue.

    Unless it `centres`, it only divides by the root mean square.
    """

    arity = 1
    epsilon: float
    centres: bool = True

    @property
    def name(self) -> str:
        return "layer_norm" if self.centres else "rms_norm"

    def infer_core(self, inputs: Sequence[TensorType]) -> TensorType:
        return _float_rows(inputs[0])

    def evaluate_core(self, inputs: Sequence[Array]) -> Array:
        x = widened(inputs[0])
        centred = x - x.sum(-1, keepdims=True) / x.shape[-1] if self.centres else x
        variance = np.square(centred).sum(-1, keepdims=True) / x.shape[-1]
        return np.asarray(centred / np.sqrt(variance + self.epsilon))

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 8 * outputs[0].size

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        return range(count)


def _float_rows(x: TensorType) -> TensorType:
    require(x.dtype.kind == "f" and x.rank > 0, f"needs floats with at least one axis, got {x}")
    return x
