"""Converters for ONNX's pools."""

import math
from collections.abc import Sequence
from functools import partial

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.quantization import on_codes
from flowengine.importers.onnx.windows import window_over
from flowengine.layers.creation import full, positions, size_value
from flowengine.layers.elements import scatter_rows
from flowengine.layers.graph import Value
from flowengine.layers.indexing import checked
from flowengine.layers.movement import along_last_axis, view
from flowengine.layers.spatial import peak_places, pool
from flowengine.layers.terms import apply, trace
from flowengine.ops.sizes import Dims, product
from flowengine.ops.types import require
from flowengine.ops.window import Window


@converts("MaxPool")
@in_float32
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
) -> list[Value]:
    def window(dims: Dims) -> Window:
        return window_over(dims, kernel_shape, strides, dilations, pads, auto_pad)

    maxima = partial(pool, kind="max", window=window(x.dims), ceil=bool(ceil_mode))
    y = on_codes(node, x, lambda cells: along_last_axis(maxima, cells, 1))
    if node.output_count == 1:
        return [y]

    whole = window(x.dims).for_pooling(x.dims[2:], bool(ceil_mode))
    find = partial(peak_places, window=whole, is_column_major=bool(storage_order))
    planes = view(positions(node.graph, product(x.dims[:2])), (*x.dims[:2], *[1] * (x.rank - 2)))
    starts = planes * size_value(node.graph, product(x.dims[2:]))
    return [
        y,
        trace(lambda t, start: (t + start).where(t >= 0, t), along_last_axis(find, x, 1), starts),
    ]


@converts("MaxUnpool")
def max_unpool(
    node: Node,
    x: Value,
    places: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = window_over(x.dims, kernel_shape, strides, (), pads)
    parts = zip(x.dims[2:], window.strides, window.kernel, window.padding, strict=True)
    dims = [*x.dims[:2], *((n - 1) * stride + size - a - b for n, stride, size, (a, b) in parts)]
    dims = dims if output_shape is None else node.extents(output_shape, "sizes")
    require(len(dims) == x.rank, f"output_shape must have {x.rank} entries")
    return scatter_rows(
        full(node.graph, dims, 0, x.dtype), x.rank, checked(places, product(dims)), x
    )


@converts("AveragePool")
@in_float32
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
    window = window_over(x.dims, kernel_shape, strides, dilations, pads, auto_pad)
    means = partial(pool, ceil=bool(ceil_mode), counts_padding=bool(count_include_pad))
    return along_last_axis(lambda y: means(y, "mean", window), x, 1)


@converts("LpPool")
@in_float32
def lp_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = window_over(x.dims, kernel_shape, strides, dilations, pads, auto_pad)
    window = window.for_pooling(x.dims[2:], bool(ceil_mode))
    powers = _powers(x, p)
    means = along_last_axis(lambda y: pool(y, "mean", window, counts_padding=True), powers, 1)
    return trace(lambda t: (t * math.prod(kernel_shape)).call("pow", 1 / p), means)


def _powers(x: Value, p: int) -> Value:
    require(p > 0, f"p must be positive, got {p}")
    return trace(lambda t: t * t if p == 2 else t.call("abs").call("pow", p), x)


@converts("GlobalLpPool")
@in_float32
def global_lp_pool(node: Node, x: Value, *, p: int = 2) -> Value:
    sums = layers.reduce_sum(_powers(x, p), range(2, x.rank), keep_dims=True)
    return apply("pow", sums, 1 / p)


@converts("GlobalAveragePool")
@in_float32
def global_average_pool(node: Node, x: Value) -> Value:
    return layers.mean(x, range(2, x.rank), keep_dims=True)


@converts("GlobalMaxPool")
@in_float32
def global_max_pool(node: Node, x: Value) -> Value:
    return layers.reduce_max(x, range(2, x.rank), keep_dims=True)
