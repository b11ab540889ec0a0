"""Normalisation layers."""

from collections.abc import Sequence

from flowengine.layers import reduction
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import Layout, along_last_axis, channel_axis, channels_last, view
from flowengine.layers.numbers import real, stored
from flowengine.layers.spatial import pool
from flowengine.layers.terms import apply, trace
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import LayerNorm
from flowengine.ops.sizes import Dim, product
from flowengine.ops.types import may_equal, require
from flowengine.ops.window import Window


def standardised(x: Value, axes: Sequence[int], epsilon: float, centres: bool = True) -> Value:
    """With mean 0 and variance 1 over these axes, which are counted from the front.

    Unless it `centres`, it only divides by the root mean square.
    """
    first = x.rank - len(axes)
    if list(axes) == list(range(first, x.rank)):
        rows = view(x, (*x.dims[:first], product(x.dims[first:])), "flatten")
        return view(x.graph.emit(LayerNorm(None, epsilon, centres), rows), x.dims, "unflatten")
    centred = x - reduction.mean(x, axes, keep_dims=True) if centres else x
    return centred * inverse_root_mean_square(centred, axes, epsilon)


def inverse_root_mean_square(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    means = reduction.mean(x * x, axes, keep_dims=True)
    return trace(lambda t: 1 / (t + epsilon).call("sqrt"), means)


def batch_factors(
    mean: Value, variance: Value, scale: Value, shift: Value, epsilon: float
) -> tuple[Value, Value]:
    """Batch normalisation as a factor and an offset, which a convolution can absorb."""
    factor = scale / apply("sqrt", variance + epsilon)
    return factor, shift - mean * factor


def response_normalised(
    x: Value, padding: Sequence[tuple[int, int]], alpha: float, beta: float, bias: float
) -> Value:
    """x / (bias + alpha * mean of x² in a window)^beta, for a channels-last `x`.

    `padding` is how far the window reaches either way: across the channels, or along each of the
    picture's two axes.
    """
    ones, sides = (1,) * len(padding), tuple(before + 1 + after for before, after in padding)
    window = Window(sides, ones, ones, tuple(padding))
    squares = x * x if len(padding) == 2 else view(x * x, (product(x.dims[:-1]), x.dims[-1], 1))
    means = view(pool(squares, "mean", window, counts_padding=True), x.dims)
    return trace(lambda t, m: t * (m * alpha + bias).call("pow", -beta), x, means)


def _per_channel(channels: Dim, parameter: Value) -> Value:
    fits = parameter.rank == 0 or (parameter.rank == 1 and may_equal(parameter.dims[0], channels))
    require(fits, f"a parameter must be one number, or {channels}: one for each channel")
    return real(parameter)


@layer
def batch_normalization(
    x: Value,
    mean: Value,
    variance: Value,
    beta: Value,
    gamma: Value,
    *,
    epsilon: float = 1e-4,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """gamma * (x - mean) / sqrt(variance + epsilon) + beta"""

    def normalise(y: Value) -> Value:
        centre, spread, shift, scale = (
            _per_channel(y.dims[-1], p) for p in (mean, variance, beta, gamma)
        )
        factor, offset = batch_factors(centre, spread, scale, shift, epsilon)
        return y * factor + offset

    return stored(along_last_axis(normalise, real(x), channel_axis(layout)), x, quant)


@layer
def instance_normalization(
    x: Value,
    gamma: Value | None = None,
    beta: Value | None = None,
    *,
    epsilon: float = 1e-12,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """Gives each channel of each picture mean `beta` and deviation `gamma`."""
    require(x.rank == 4, "the input must have rank 4")
    is_last = channel_axis(layout) == -1
    y = standardised(real(x), (1, 2) if is_last else (2, 3), epsilon)
    for function, parameter in (("mul", gamma), ("add", beta)):
        if parameter is not None:
            numbers = _per_channel(y.dims[channel_axis(layout)], parameter)
            y = apply(function, y, numbers if is_last else view(numbers, (*numbers.dims, 1, 1)))
    return stored(y, x, quant)


@layer
def l2_normalization(
    x: Value,
    *,
    epsilon: float = 1e-12,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """x / sqrt(max(sum of x² over the channels, epsilon))"""
    y = real(x)
    squares = reduction.reduce_sum(y * y, channel_axis(layout), keep_dims=True)
    return stored(y / trace(lambda t: t.max(epsilon).call("sqrt"), squares), x, quant)


@layer
def local_response_normalization(
    x: Value,
    size: int,
    *,
    alpha: float = 1,
    beta: float = 0.5,
    k: float = 1,
    within_channel: bool = False,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """x / (k + alpha * sum of x² in a window)^beta. Unlike ONNX's, alpha is not divided by `size`.

    The window reaches `size // 2` either way: across the channels, or over the picture.
    """
    require(size > 0, "the size must be positive")
    count, radius = 2 if within_channel else 1, size // 2
    padding, cells = [(radius, radius)] * count, (2 * radius + 1) ** count

    def normalise(y: Value) -> Value:
        return response_normalised(y, padding, alpha * cells, beta, k)

    return stored(channels_last(normalise, real(x), layout), x, quant)
