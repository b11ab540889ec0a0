"""Converters for Fourier transforms and the mel scale."""

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers import signals
from flowengine.layers.creation import full
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.ops.types import INT64, TensorType, require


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
    return signals.dft(x, axis, length, bool(inverse), bool(onesided))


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
    x = view(x, (*x.dims, 1)) if x.rank == 2 else x
    require(x.rank == 3, f"the signal must be (batch, samples, parts), got {x.type}")
    [size] = node.extents(length, "sizes") if length else [window.dims[0] if window else x.dims[1]]
    weights = view(window, (size,)) if window else full(node.graph, [size], 1, x.dtype)
    [hop] = node.extents(step, "steps")
    return signals.stft(x, step, hop, weights, bool(onesided))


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
    [count], [size] = node.extents(bands, "bands"), node.extents(length, "sizes")
    result = TensorType(dtype_of(output_datatype), (size // 2 + 1, count))
    return signals.mel_weights(bands, length, rate, lowest, highest, result)
