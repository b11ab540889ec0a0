"""Converters for ONNX's convolution, pooling and normalisation operators.

ONNX is channels-first and the core is channels-last, so each spatial op stands between two
transposes. The layout pass cancels them.
"""

from collections.abc import Sequence

import numpy as np

from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.graph import Value
from flowengine.ops.dense import Conv
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import axis_last, inverse
from flowengine.ops.op import Op
from flowengine.ops.reductions import LayerNorm, Pool, Reduce, Softmax
from flowengine.ops.sizes import evaluate, product
from flowengine.ops.types import axis_in, require
from flowengine.ops.window import Window


def _along_axis(node: Node, op: Op, axis: int, x: Value, *others: Value) -> Value:
    """Applies `op` with `axis` moved to the end."""
    order = axis_last(x.type.rank, axis)
    y = node.add(op, node.transpose(x, order, "to_last"), *others)
    return node.transpose(y, inverse(order), "from_last")


def _over_trailing_axes(node: Node, op: Op, first: int, x: Value) -> Value:
    """Applies `op` with the axes from `first` on merged into one."""
    rows = node.reshape(x, (*x.dims[:first], product(x.dims[first:])), "flatten")
    return node.reshape(node.add(op, rows), x.dims, "unflatten")


def _window(
    x: Value,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    rank = len(kernel)
    require(
        rank > 0 and x.type.rank == rank + 2, f"a kernel of {list(kernel)} does not fit {x.type}"
    )
    require(len(pads) in (0, 2 * rank), f"pads must have {2 * rank} entries, got {len(pads)}")
    require(auto_pad == "NOTSET" or not any(pads), "pads and auto_pad exclude each other")
    pads = pads or [0] * 2 * rank
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    ones = [1] * rank
    window = Window(tuple(kernel), tuple(strides or ones), tuple(dilations or ones), padding)
    if auto_pad in ("NOTSET", "VALID", ""):
        return window
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"unknown auto_pad {auto_pad!r}")
    return window.padded_same(x.dims[2:], extra_first=auto_pad == "SAME_LOWER")


@converts("Conv")
def conv(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = convolution_window(x, weights, kernel_shape, strides, dilations, pads, auto_pad)
    bias = bias or node.constant(np.zeros(evaluate(weights.dims[0], {})), weights.dtype)
    return convolve(node, Conv(None, window, group), x, weights, bias)


def convolution_window(
    x: Value,
    weights: Value,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    if not weights.type.is_static:
        raise UnsupportedError("weights whose shape varies are not supported")
    require(weights.type.rank == x.type.rank, f"weights {weights.type} do not fit {x.type}")
    return _window(x, kernel or weights.type.shape_at({})[2:], strides, dilations, pads, auto_pad)


def convolve(node: Node, op: Conv, x: Value, weights: Value, bias: Value) -> Value:
    weights = node.transpose(weights, axis_last(weights.type.rank, 1), "weights")
    return _along_axis(node, op, 1, x, weights, bias)


@converts("MaxPool")
def max_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Value:
    """`storage_order` concerns only the second output, which the reader refuses."""
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    op = Pool(None, "max", window.for_pooling(x.dims[2:], bool(ceil_mode)), window.no_padding)
    return _along_axis(node, op, 1, x)


@converts("AveragePool")
def average_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = window.padding if count_include_pad else window.no_padding
    return _along_axis(
        node, Pool(None, "mean", window.for_pooling(x.dims[2:], bool(ceil_mode)), counted), 1, x
    )


@converts("GlobalAveragePool")
def global_average_pool(node: Node, x: Value) -> Value:
    return node.add(Reduce("mean", tuple(range(2, x.type.rank))), x)


@converts("GlobalMaxPool")
def global_max_pool(node: Node, x: Value) -> Value:
    return node.add(Reduce("max", tuple(range(2, x.type.rank))), x)


@converts("BatchNormalization")
def batch_normalization(
    node: Node,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    """`momentum` concerns only training."""
    if training_mode or not spatial:
        raise UnsupportedError("only inference with statistics per channel is supported")
    scale, mean, shift = (node.cast(value, variance.dtype) for value in (scale, mean, shift))
    factor = node.apply("div", scale, node.apply("sqrt", node.apply("add", variance, epsilon)))
    offset = node.apply("sub", shift, node.apply("mul", mean, factor))
    per_channel = (*x.dims[1:2], *[1] * (x.type.rank - 2))
    factor, offset = (node.reshape(node.cast(v, x.dtype), per_channel) for v in (factor, offset))
    return node.apply("add", node.apply("mul", x, factor), offset)


@converts("LayerNormalization")
def layer_normalization(
    node: Node,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if stash_type != 1:
        raise UnsupportedError("only float32 is supported as stash_type")
    y = _over_trailing_axes(node, LayerNorm(None, epsilon), axis_in(axis, x.type.rank), x)
    y = node.apply("mul", y, scale)
    return y if shift is None else node.apply("add", y, shift)


@converts("Softmax")
def softmax(node: Node, x: Value, *, axis: int | None = None) -> Value:
    if node.opset < 13:
        first = axis_in(1 if axis is None else axis, x.type.rank)
        return _over_trailing_axes(node, Softmax(), first, x)
    return _along_axis(node, Softmax(), axis_in(-1 if axis is None else axis, x.type.rank), x)


@converts("Dropout")
def dropout(
    node: Node,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
) -> Value:
    """`ratio` and `seed` concern only training."""
    if training_mode is not None and node.number(training_mode) != 0:
        raise UnsupportedError("training mode is not supported")
    return x
