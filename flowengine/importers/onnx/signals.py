"""Converters for Fourier transforms. They run on the host, in NumPy.

A signal's last axis holds a real number, or a real and an imaginary part.
"""

import numpy as np

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers.conversion import wide
from flowengine.layers.creation import full
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.known import decide, known_array
from flowengine.layers.movement import view
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import INT64, Array, TensorType, axis_in, require


def _complex(x: Array) -> Array:
    require(x.shape[-1] in (1, 2), f"a signal's last extent must be 1 or 2, got {x.shape[-1]}")
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def _parts(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1)


@converts("DFT")
@in_float32
def dft(
    node: Node,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if not isinstance(axis, Value):
        axis = node.constant((1 if node.opset < 20 else -2) if axis is None else axis, INT64)
    lengths = [length] if length else []

    def points(dims: Dims, along: int, given: list[Dim]) -> tuple[int, Dim]:
        along = axis_in(along, len(dims))
        require(along < len(dims) - 1, "the last axis holds the parts of a number")
        return along, given[0] if given else 2 * (
            dims[along] - 1
        ) if inverse and onesided else dims[along]

    def shape(dims: Dims, along: Array, *given: Array) -> list[Dim]:
        which, count = points(dims, along.item(), [each.item() for each in given])
        count = count // 2 + 1 if onesided and not inverse else count
        return [*dims[:which], count, *dims[which + 1 : -1]]

    def transform(signal: Array, along: Array, *given: Array) -> list[Array]:
        which, count = points(signal.shape, along.item(), [each.item() for each in given])
        assert isinstance(count, int)
        if inverse and onesided:
            return [np.fft.irfft(_complex(signal), count, which)[..., None]]
        require(not onesided or signal.shape[-1] == 1, "a one-sided transform needs a real signal")
        function = np.fft.rfft if onesided else np.fft.ifft if inverse else np.fft.fft
        return [_parts(function(_complex(signal), count, which))]

    arrays = [array for array in map(known_array, (axis, *lengths)) if array is not None]
    if len(arrays) > len(lengths):
        dims = shape(x.dims, *arrays)
    else:
        dims = decide(node.graph, "read_axes", shape, x.rank - 1, axis, *lengths, dims=x.dims)
    result = TensorType(x.dtype, (*dims, 1 if inverse and onesided else 2))
    return on_host("dft", transform, [x, axis, *lengths], [result])[0]


@converts("STFT")
@in_float32
def stft(
    node: Node,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    def transform(signal: Array, hop: Array, weights: Array) -> list[Array]:
        require(hop.item() > 0, "frame_step must be positive")
        require(not onesided or signal.shape[-1] == 1, "a one-sided transform needs a real signal")
        frames = np.lib.stride_tricks.sliding_window_view(_complex(signal), len(weights), 1)
        return [
            _parts((np.fft.rfft if onesided else np.fft.fft)(frames[:, :: hop.item()] * weights))
        ]

    x = view(x, (*x.dims, 1)) if x.rank == 2 else x
    require(x.rank == 3, f"the signal must be (batch, samples, parts), got {x.type}")
    [size] = node.extents(length, "sizes") if length else [window.dims[0] if window else x.dims[1]]
    weights = view(window, (size,)) if window else full(node.graph, [size], 1, x.dtype)
    [hop] = node.extents(step, "steps")
    frames, bins = (x.dims[1] - size) // hop + 1, size // 2 + 1 if onesided else size
    result = TensorType(x.dtype, (x.dims[0], frames, bins, 2))
    return on_host("stft", transform, [x, step, weights], [result])[0]


@converts("MelWeightMatrix")
def mel_weight_matrix(
    node: Node,
    bands: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    def triangles(count: Array, size: Array, hertz: Array, low: Array, high: Array) -> list[Array]:
        first, last = (np.log10(1 + edge.item() / 700) for edge in (low, high))
        mels = np.linspace(first, last, count.item() + 2, endpoint=False)
        edges = (size.item() + 1) * 700 * (10**mels - 1) // hertz.item()
        left, centre, right = edges[:-2], edges[1:-1], edges[2:]
        bins = np.arange(size.item() // 2 + 1)[:, None]
        rising = np.where(
            centre > left, (bins - left) / np.maximum(centre - left, 1), bins == centre
        )
        falling = (right - bins) / np.maximum(right - centre, 1)
        return [np.maximum(np.where(bins <= centre, rising, falling), 0)]

    [count], [size] = node.extents(bands, "bands"), node.extents(length, "sizes")
    result = TensorType(dtype_of(output_datatype), (size // 2 + 1, count))
    operands = [bands, length, rate, wide(lowest), wide(highest)]
    return on_host("mel_weight_matrix", triangles, operands, [result])[0]
