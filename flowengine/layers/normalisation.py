"""Normalisation layers."""

from flowengine.layers import activation, reduction
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import Layout, along_last_axis, channel_axis, channels_last, reshape
from flowengine.layers.numbers import real, stored
from flowengine.layers.terms import trace
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import Pool
from flowengine.ops.sizes import product
from flowengine.ops.types import may_equal, require
from flowengine.ops.window import Window


def _per_channel(x: Value, parameter: Value) -> Value:
    fits = parameter.rank == 0 or (parameter.rank == 1 and may_equal(parameter.dims[0], x.dims[-1]))
    require(fits, f"a parameter must be one number, or {x.dims[-1]}: one for each channel")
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
        centre, spread, shift, scale = (_per_channel(y, p) for p in (mean, variance, beta, gamma))
        factor = scale / activation.sqrt(spread + epsilon)
        return y * factor + (shift - centre * factor)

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

    def normalise(y: Value) -> Value:
        y = y - reduction.mean(y, (1, 2), keep_dims=True)
        y = y * activation.rsqrt(reduction.mean(y * y, (1, 2), keep_dims=True) + epsilon)
        y = y if gamma is None else y * _per_channel(y, gamma)
        return y if beta is None else y + _per_channel(y, beta)

    return stored(channels_last(normalise, real(x), layout), x, quant)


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
    ones, side = (1,) * count, 2 * radius + 1
    window = Window((side,) * count, ones, ones, ((radius, radius),) * count)

    def normalise(y: Value) -> Value:
        cells = y * y if within_channel else reshape(y * y, (product(y.dims[:-1]), y.dims[-1], 1))
        means = reshape(y.graph.emit(Pool(None, "mean", window, window.padding), cells), y.dims)
        return trace(lambda t, m: t * (m * (alpha * side**count) + k).call("pow", -beta), y, means)

    return stored(channels_last(normalise, real(x), layout), x, quant)
