"""Layers that turn sound into the spectrograms that speech models take."""

from typing import Literal, TypeAlias

import numpy as np

from flowengine.layers import signals
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import constant
from flowengine.layers.dense import batch_matmul
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import view
from flowengine.ops.sizes import product
from flowengine.ops.types import INT64, Array, require

MelScale: TypeAlias = Literal["htk", "slaney"]

# Slaney's scale is linear up to a bend, and logarithmic above it.
_BEND_HERTZ, _BEND_MELS, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


@layer
def stft(
    x: Value,
    frame_length: int,
    frame_step: int,
    *,
    window: Value | None = None,
    name: str | None = None,
) -> Value:
    """The short-time Fourier transform of (..., samples), as (..., frames, bins, 2).

    There are `frame_length // 2 + 1` bins, each with a real and an imaginary part. A frame starts
    every `frame_step` samples, and nothing is padded. `window` weighs a frame's samples, and is by
    default a periodic Hann window.
    """
    require(x.rank > 0 and x.dtype.kind == "f", "the samples must be floats along the last axis")
    counts = all(isinstance(n, int | np.integer) and n > 0 for n in (frame_length, frame_step))
    require(counts, "frame_length and frame_step must be positive integers")
    *outer, length = x.dims
    is_short = isinstance(length, int) and length < frame_length
    require(not is_short, f"there are fewer than the {frame_length} samples of one frame")
    samples = view(wide(x), (product(outer), length, 1))
    if window is None:
        window = constant(x.graph, np.hanning(frame_length + 1)[:-1], samples.dtype)
    fits = window.dims == (frame_length,) and window.dtype.kind == "f"
    require(fits, f"the window must be {frame_length} floats, got {window.type}")
    step = constant(x.graph, frame_step, INT64)
    y = signals.stft(samples, step, int(frame_step), cast(window, samples.dtype), is_onesided=True)
    return cast(view(y, (*outer, *y.dims[1:])), x.dtype)


@layer
def mel_filterbank(
    spectrum: Value,
    bands: int,
    sample_rate: float,
    *,
    low: float = 0,
    high: float | None = None,
    scale: MelScale = "htk",
    normalize: bool = False,
    name: str | None = None,
) -> Value:
    """Sums powers or magnitudes of (..., bins) into (..., bands), with triangular filters.

    The bins run from 0 to half the `sample_rate`. The filters are evenly spaced on the mel `scale`,
    from `low` to `high` hertz. They peak at 1, or with `normalize` all have the same area. The
    defaults are torchaudio's. librosa's and Whisper's are `scale="slaney", normalize=True`.
    """
    bins = spectrum.dims[-1] if spectrum.rank else 0
    require(isinstance(bins, int) and bins > 2, "the last axis must be a fixed number of bins")
    assert isinstance(bins, int)
    require(spectrum.dtype.kind == "f", "the spectrum must be floats")
    require(scale in ("htk", "slaney"), f"scale must be 'htk' or 'slaney', got {scale!r}")
    require(bands > 0, "needs at least one band")
    high = sample_rate / 2 if high is None else high
    require(0 <= low < high <= sample_rate / 2, "needs 0 <= low < high <= sample_rate / 2")
    edges = _hertz(np.linspace(_mels(low, scale), _mels(high, scale), bands + 2), scale)
    hertz = np.linspace(0, sample_rate / 2, bins)
    filters = np.stack([np.interp(hertz, edges[n : n + 3], (0, 1, 0)) for n in range(bands)], 1)
    if normalize:
        filters *= 2 / (edges[2:] - edges[:-2])
    rows = view(wide(spectrum), (product(spectrum.dims[:-1]), bins))
    y = batch_matmul(rows, constant(spectrum.graph, filters, rows.dtype))
    return cast(view(y, (*spectrum.dims[:-1], bands)), spectrum.dtype)


def _mels(hertz: float, scale: MelScale) -> float:
    if scale == "htk":
        return float(2595 * np.log10(1 + hertz / 700))
    if hertz < _BEND_HERTZ:
        return hertz * _BEND_MELS / _BEND_HERTZ
    return float(_BEND_MELS + np.log(hertz / _BEND_HERTZ) / _LOG_STEP)


def _hertz(mels: Array, scale: MelScale) -> Array:
    if scale == "htk":
        return 700 * (10 ** (mels / 2595) - 1)
    above = _BEND_HERTZ * np.exp((mels - _BEND_MELS) * _LOG_STEP)
    return np.where(mels < _BEND_MELS, mels * _BEND_HERTZ / _BEND_MELS, above)
