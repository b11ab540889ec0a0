"""Converters for ONNX's normalisations and its Softmax family."""

from collections.abc import Callable
from functools import partial

from flowengine import layers
from flowengine.importers.onnx.node import CONVERTERS, Converter, Node, converts, in_float32
from flowengine.importers.onnx.protos import dtype_of
from flowengine.importers.onnx.reductions import total
from flowengine.layers.graph import Value
from flowengine.ops.reductions import LayerNorm, Pool, Softmax
from flowengine.ops.sizes import Dim, product
from flowengine.ops.types import FLOAT64, INT64, axis_in, may_equal, require
from flowengine.ops.window import Window


def _over_trailing_axes(
    node: Node, function: Callable[[Value], Value], first: int, x: Value
) -> Value:
    """Applies `function` with the axes from `first` on merged into one."""
    rows = node.reshape(x, (*x.dims[:first], product(x.dims[first:])), "flatten")
    return node.reshape(function(rows), x.dims, "unflatten")


def _per_channel(node: Node, numbers: Value, x: Value, count: Dim | None = None) -> Value:
    dims = (x.dims[1] if count is None else count, *[1] * (x.rank - 2)) if x.rank > 1 else ()
    return node.reshape(node.cast(numbers, x.dtype), dims)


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
) -> list[Value]:
    """Before opset 14, asking for more than one output is what selects training."""
    y, updated = node.unrounded(x), []
    if training_mode or (node.opset < 14 and node.output_count > 1):
        axes = [0, *range(2, x.rank)] if spatial else [0]
        centred = y - layers.mean(y, axes, keep_dims=True)
        batch = layers.mean(y, axes), layers.mean(centred * centred, axes)
        for old, new in zip((mean, variance), batch, strict=True):
            blend = node.cast(old, y.dtype) * momentum + new * (1 - momentum)
            updated.append(node.cast(blend, old.dtype))
        mean, variance = batch
    variance = node.wide(variance)
    scale, mean, shift = (node.cast(value, variance.dtype) for value in (scale, mean, shift))
    factor = node.apply("div", scale, node.apply("sqrt", node.apply("add", variance, epsilon)))
    offset = node.apply("sub", shift, node.apply("mul", mean, factor))
    factor, offset = (
        _per_channel(node, v, y) if spatial else node.reshape(node.cast(v, y.dtype), x.dims[1:])
        for v in (factor, offset)
    )
    return [
        node.rounded(node.apply("add", node.apply("mul", y, factor), offset), x.dtype),
        *updated,
    ]


def _stashed(node: Node, x: Value, stash_type: int) -> Value:
    """Statistics are taken in float32, or in float64 if the input or `stash_type` is."""
    return node.cast(x, FLOAT64) if dtype_of(stash_type) == FLOAT64 else node.unrounded(x)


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
) -> list[Value]:
    first, wide = axis_in(axis, x.rank), _stashed(node, x, stash_type)
    y = _over_trailing_axes(node, partial(node.add, LayerNorm(None, epsilon)), first, wide)
    y = node.apply("mul", y, node.cast(scale, y.dtype))
    y = y if shift is None else node.apply("add", y, node.cast(shift, y.dtype))
    if node.output_count == 1:
        return [node.rounded(y, x.dtype)]
    mean = layers.mean(wide, range(first, x.rank), keep_dims=True)
    statistics = mean, _inverse_root_mean_square(node, wide - mean, first, epsilon)
    return [node.rounded(y, x.dtype), *(node.cast(s, dtype_of(stash_type)) for s in statistics)]


def _inverse_root_mean_square(node: Node, x: Value, first: int, epsilon: float) -> Value:
    means = layers.mean(x * x, range(first, x.rank), keep_dims=True)
    return node.trace(lambda t: 1 / (t + epsilon).call("sqrt"), means)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    node: Node,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    y = _stashed(node, x, stash_type)
    y = y * _inverse_root_mean_square(node, y, axis_in(axis, x.rank), epsilon)
    return node.rounded(y * node.cast(scale, y.dtype), scale.dtype)


@converts("InstanceNormalization")
@in_float32
def instance_normalization(
    node: Node, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    require(x.rank >= 2, f"needs a batch and channels, got {x.type}")
    y = _over_trailing_axes(node, partial(node.add, LayerNorm(None, epsilon)), 2, x)
    return y * _per_channel(node, scale, x) + _per_channel(node, shift, x)


@converts("GroupNormalization")
def group_normalization(
    node: Node,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Before opset 21 there is a scale and a shift for each group, not for each channel."""
    batch, channels, *spatial = x.dims
    fits = num_groups > 0 and may_equal(channels // num_groups * num_groups, channels)
    require(fits, f"{channels} channels do not divide into {num_groups} groups")
    rows = (batch, num_groups, channels // num_groups * product(spatial))
    y = node.add(LayerNorm(None, epsilon), node.reshape(_stashed(node, x, stash_type), rows))
    y = y if node.opset < 21 else node.reshape(y, x.dims)
    y = y * _per_channel(node, scale, y) + _per_channel(node, shift, y)
    return node.rounded(node.reshape(y, x.dims), x.dtype)


@converts("LpNormalization")
@in_float32
def lp_normalization(node: Node, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), f"p must be 1 or 2, got {p}")
    sums = total(node, abs(x) if p == 1 else x * x, [axis_in(axis, x.rank)])
    norms = sums if p == 1 else layers.sqrt(sums)
    return node.trace(lambda t, norm: (t / norm).where(~norm.equals(0), 0), x, norms)


@converts("LRN")
@in_float32
def local_response_normalization(
    node: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    window = Window((size,), (1,), (1,), (((size - 1) // 2, size // 2),))

    def normalise(y: Value) -> Value:
        squares = node.reshape(y * y, (product(y.dims[:-1]), y.dims[-1], 1))
        means = node.reshape(node.add(Pool(None, "mean", window, window.padding), squares), y.dims)
        return node.trace(lambda t, m: t * (m * alpha + bias).call("pow", -beta), y, means)

    return node.along(x, axis_in(1, x.rank), normalise)


def _of_rows(function: Callable[[Node, Value], Value]) -> Converter:
    """Before opset 13, a row is all the axes from `axis` on."""

    @in_float32
    def convert(node: Node, x: Value, *, axis: int | None = None) -> Value:
        if node.opset < 13:
            first = axis_in(1 if axis is None else axis, x.rank)
            return _over_trailing_axes(node, partial(function, node), first, x)
        return node.along(x, axis_in(-1 if axis is None else axis, x.rank), partial(function, node))

    return convert


def _hardmax(node: Node, x: Value) -> Value:
    if x.dims[-1] == 0:
        return x
    winners = layers.expand_dims(layers.argmax(x, dtype=INT64), -1)
    return node.cast(node.apply("equal", winners, node.positions(x.dims[-1])), x.dtype)


CONVERTERS.update(
    Softmax=_of_rows(lambda node, x: node.add(Softmax(), x)),
    LogSoftmax=_of_rows(lambda node, x: layers.log_softmax(x)),
    Hardmax=_of_rows(_hardmax),
)
