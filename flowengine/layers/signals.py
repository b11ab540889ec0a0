"""Fourier transforms, and what goes with them. They run on the host, in NumPy.

A *signal* is a tensor of floats whose last axis holds a real number, or a real and an imaginary
part. Only `rfft2d` and `part_of_complex` use the dtype complex64 instead.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from flowengine.layers.conversion import wide
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.known import decide, known_array
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import FLOAT32, Array, TensorType, axis_in, require

ComplexPart: TypeAlias = Literal["complex_abs", "real", "imag"]

_COMPLEX64 = np.dtype("complex64")


def dft(x: Value, axis: Value, length: Value | None, is_inverse: bool, is_onesided: bool) -> Value:
    """The discrete Fourier transform of a signal along an axis, which is cut or padded to `length`.

    A one-sided spectrum is that of a real signal, without the half that mirrors the other.
    """
    operands = [axis, length] if length else [axis]
    extents = partial(_dft_extents, is_inverse, is_onesided)
    arrays = [array for array in map(known_array, operands) if array is not None]
    if len(arrays) == len(operands):
        dims = extents(x.dims, *arrays)
    else:
        dims = decide(x.graph, "read_axes", extents, x.rank - 1, *operands, dims=x.dims)
    result = TensorType(x.dtype, (*dims, 1 if is_inverse and is_onesided else 2))
    return on_host("dft", partial(_dft, is_inverse, is_onesided), [x, *operands], [result])[0]


def _dft_points(is_half: bool, dims: Dims, axis: Array, length: Array | None) -> tuple[int, Dim]:
    """The axis, and how many points are transformed. The input `is_half` if it is one-sided."""
    along, count = axis.item(), None if length is None else length.item()
    along = axis_in(along, len(dims))
    require(along < len(dims) - 1, "the last axis holds the parts of a number")
    if count is None:
        count = 2 * (dims[along] - 1) if is_half else dims[along]
    return along, count


def _dft_extents(
    is_inverse: bool, is_onesided: bool, dims: Dims, axis: Array, length: Array | None = None
) -> list[Dim]:
    """Those of the result, without its last."""
    along, count = _dft_points(is_inverse and is_onesided, dims, axis, length)
    count = count // 2 + 1 if is_onesided and not is_inverse else count
    return [*dims[:along], count, *dims[along + 1 : -1]]


def _dft(
    is_inverse: bool, is_onesided: bool, signal: Array, axis: Array, length: Array | None = None
) -> list[Array]:
    along, count = _dft_points(is_inverse and is_onesided, signal.shape, axis, length)
    assert isinstance(count, int)
    if is_inverse and is_onesided:
        return [np.fft.irfft(_complex(signal), count, along)[..., None]]
    require(not is_onesided or signal.shape[-1] == 1, "a one-sided transform needs a real signal")
    transform = np.fft.rfft if is_onesided else np.fft.ifft if is_inverse else np.fft.fft
    return [_parts(transform(_complex(signal), count, along))]


def stft(x: Value, step: Value, hop: Dim, window: Value, is_onesided: bool) -> Value:
    """The spectrum of each frame of a (batch, samples, parts) signal, times the window's weights.

    Frames start `step` samples apart, and `hop` is that number as a size.
    """
    [size] = window.dims
    frames, bins = (x.dims[1] - size) // hop + 1, size // 2 + 1 if is_onesided else size
    result = TensorType(x.dtype, (x.dims[0], frames, bins, 2))
    return on_host("stft", partial(_stft, is_onesided), [x, step, window], [result])[0]


def _stft(is_onesided: bool, signal: Array, step: Array, window: Array) -> list[Array]:
    require(step.item() > 0, "frame_step must be positive")
    length, size = signal.shape[1], len(window)
    require(length >= size, f"{length} samples are fewer than the {size} of one frame")
    require(not is_onesided or signal.shape[-1] == 1, "a one-sided transform needs a real signal")
    frames = np.lib.stride_tricks.sliding_window_view(_complex(signal), len(window), 1)
    transform = np.fft.rfft if is_onesided else np.fft.fft
    # In float64 the products are exact. Rounded ones can cancel to 0 in both parts of a faint bin,
    # and a model that takes its phase as atan(imaginary / real) would then give NaN.
    return [_parts(transform(frames[:, :: step.item()] * window.astype(np.float64)))]


def _complex(x: Array) -> Array:
    require(x.shape[-1] in (1, 2), f"a signal's last extent must be 1 or 2, got {x.shape[-1]}")
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def _parts(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1)


def mel_weights(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, result: TensorType
) -> Value:
    """The (bins, bands) matrix that sums a one-sided spectrum into triangles on the mel scale.

    The spectrum is of `length` samples. Their `rate` and the outermost edges are in hertz.
    """
    operands = [bands, length, rate, wide(lowest), wide(highest)]
    return on_host("mel_weight_matrix", _mel_triangles, operands, [result])[0]


def _mel_triangles(bands: Array, size: Array, rate: Array, low: Array, high: Array) -> list[Array]:
    first, last = (np.log10(1 + edge.item() / 700) for edge in (low, high))
    mels = np.linspace(first, last, bands.item() + 2, endpoint=False)
    edges = (size.item() + 1) * 700 * (10**mels - 1) // rate.item()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(size.item() // 2 + 1)[:, None]
    rising = np.where(centre > left, (bins - left) / np.maximum(centre - left, 1), bins == centre)
    falling = (right - bins) / np.maximum(right - centre, 1)
    return [np.maximum(np.where(bins <= centre, rising, falling), 0)]


def rfft2d(x: Value, lengths: Sequence[int]) -> Value:
    """The one-sided spectrum of the last two axes, which are cut or padded to these lengths."""
    fits = x.rank >= 2 and x.dtype == FLOAT32 and len(lengths) == 2 and min(lengths) > 0
    require(fits, "needs float32 of two axes or more, and two positive lengths")
    result = TensorType(_COMPLEX64, (*x.dims[:-2], lengths[0], lengths[1] // 2 + 1))
    return on_host("rfft2d", partial(_rfft2d, tuple(lengths)), [x], [result])[0]


def _rfft2d(lengths: Sequence[int], x: Array) -> list[Array]:
    return [np.fft.rfft2(x.astype(float), lengths)]


def part_of_complex(x: Value, part: ComplexPart) -> Value:
    """The magnitude, the real part or the imaginary part of each number."""
    require(x.dtype == _COMPLEX64, f"needs complex64, got {x.dtype}")
    return on_host(part, partial(_part_of_complex, part), [x], [TensorType(FLOAT32, x.dims)])[0]


def _part_of_complex(part: ComplexPart, x: Array) -> list[Array]:
    return [x.real if part == "real" else x.imag if part == "imag" else np.abs(x)]
