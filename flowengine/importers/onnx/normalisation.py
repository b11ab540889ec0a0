"""Converters for ONNX's normalisations and its Softmax family."""

import typing
from collections.abc import Callable, Sequence

from flowengine import layers
from flowengine.importers.onnx.node import CONVERTERS, Converter, Node, converts, in_float32
from flowengine.importers.onnx.protos import dtype_of
from flowengine.importers.onnx.reductions import total
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import constant
from flowengine.layers.elements import one_hot
from flowengine.layers.graph import Value
from flowengine.layers.movement import along_last_axis, view
from flowengine.layers.normalisation import (
    batch_factors,
    inverse_root_mean_square,
    response_normalised,
    standardised,
)
from flowengine.layers.terms import apply, trace
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.sizes import Dim, product
from flowengine.ops.types import FLOAT32, FLOAT64, axis_in, may_equal, require


def _per_channel(numbers: Value, x: Value, count: Dim | None = None) -> Value:
    dims = (x.dims[1] if count is None else count, *[1] * (x.rank - 2)) if x.rank > 1 else ()
    return view(cast(numbers, x.dtype), dims)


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
            blend = cast(old, y.dtype) * momentum + new * (1 - momentum)
            updated.append(cast(blend, old.dtype))
        mean, variance = batch
    variance = wide(variance)
    scale, mean, shift = (cast(value, variance.dtype) for value in (scale, mean, shift))
    factor, offset = batch_factors(mean, variance, scale, shift, epsilon)
    factor, offset = (
        _per_channel(v, y) if spatial else view(cast(v, y.dtype), x.dims[1:])
        for v in (factor, offset)
    )
    return [
        node.rounded(apply("add", apply("mul", y, factor), offset), x.dtype),
        *updated,
    ]


def _stashed(node: Node, x: Value, stash_type: int) -> Value:
    """Statistics are taken in float32, or in float64 if the input or `stash_type` is."""
    return cast(x, FLOAT64) if dtype_of(stash_type) == FLOAT64 else node.unrounded(x)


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
    axes, stashed = range(axis_in(axis, x.rank), x.rank), _stashed(node, x, stash_type)
    y = standardised(stashed, axes, epsilon)
    y = apply("mul", y, cast(scale, y.dtype))
    y = y if shift is None else apply("add", y, cast(shift, y.dtype))
    if node.output_count == 1:
        return [node.rounded(y, x.dtype)]
    mean = layers.mean(stashed, axes, keep_dims=True)
    statistics = mean, inverse_root_mean_square(stashed - mean, axes, epsilon)
    return [node.rounded(y, x.dtype), *(cast(s, dtype_of(stash_type)) for s in statistics)]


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
    axes = range(axis_in(axis, x.rank), x.rank)
    y = standardised(_stashed(node, x, stash_type), axes, epsilon, centres=False)
    return node.rounded(y * cast(scale, y.dtype), scale.dtype)


@converts("InstanceNormalization")
@in_float32
def instance_normalization(
    node: Node, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    require(x.rank >= 2, f"needs a batch and channels, got {x.type}")
    y = standardised(x, range(2, x.rank), epsilon)
    return y * _per_channel(scale, x) + _per_channel(shift, x)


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
    y = standardised(view(_stashed(node, x, stash_type), rows), [2], epsilon)
    y = y if node.opset < 21 else view(y, x.dims)
    y = y * _per_channel(scale, y) + _per_channel(shift, y)
    return node.rounded(view(y, x.dims), x.dtype)


@converts("MeanVarianceNormalization")
@in_float32
def mean_variance_normalization(
    node: Node,
    x: Value,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    """The last two attributes are those of the experiment that it was before opset 9."""
    chosen = node.axes(range(x.rank) if across_channels or not axes else axes, x.rank)
    centred = x - layers.mean(x, chosen, keep_dims=True)
    if not normalize_variance:
        return centred
    return centred / (layers.sqrt(layers.mean(centred * centred, chosen, keep_dims=True)) + epsilon)


@converts("LpNormalization")
@in_float32
def lp_normalization(node: Node, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), f"p must be 1 or 2, got {p}")
    sums = total(abs(x) if p == 1 else x * x, [axis_in(axis, x.rank)])
    norms = sums if p == 1 else layers.sqrt(sums)
    return trace(lambda t, norm: (t / norm).where(~norm.equals(0), 0), x, norms)


@converts("LRN")
@in_float32
def local_response_normalization(
    node: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    padding = [((size - 1) // 2, size // 2)]
    return along_last_axis(lambda y: response_normalised(y, padding, alpha, beta, bias), x, 1)


def _of_rows(function: Callable[[Value], Value]) -> Converter:
    """Before opset 13, a row is all the axes from `axis` on."""

    @in_float32
    def convert(node: Node, x: Value, *, axis: int | None = None) -> Value:
        if node.opset >= 13:
            return along_last_axis(function, x, -1 if axis is None else axis)
        first = axis_in(1 if axis is None else axis, x.rank)
        rows = view(x, (*x.dims[:first], product(x.dims[first:])), "flatten")
        return view(function(rows), x.dims, "unflatten")

    return convert


def _hardmax(x: Value) -> Value:
    if x.dims[-1] == 0:
        return x
    on, off = (constant(x.graph, number, x.dtype) for number in (1, 0))
    return one_hot(layers.argmax(x), x.dims[-1], on, off, -1)


@converts("Softmax")
def softmax(node: Node, x: Value, *, axis: int | None = None) -> Value:
    """Half-precision models cast their scores to float32 for it. Those pass unrounded too."""
    if x.dtype == FLOAT32 and (source := _cast_from(x)) in node.origins.floats:
        x = node.origins.floats[source]
    y: Value = _of_rows(layers.softmax)(node, x, axis=axis)
    node.origins.probabilities.add(y)
    return y


def _cast_from(x: Value) -> Value:
    """The value itself, unless it is a cast."""
    op, inputs = (x.producer.op, x.producer.inputs) if x.producer else (None, ())
    is_cast = isinstance(op, Elementwise) and op.formula.plain_function == "cast"
    return typing.cast(Value, inputs[0]) if is_cast else x


CONVERTERS.update(
    LogSoftmax=_of_rows(layers.log_softmax),
    Hardmax=_of_rows(_hardmax),
)
