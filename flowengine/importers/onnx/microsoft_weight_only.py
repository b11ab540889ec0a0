"""The converter for com.microsoft.MatMulNBits: float activations times 2, 4 or 8-bit weights."""

from typing import Any

import numpy as np

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.products import matmul
from flowengine.layers.graph import Value
from flowengine.layers.known import known_array
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import FLOAT32


@converts("com.microsoft.MatMulNBits")
@in_float32
def matmul_n_bits(
    node: Node,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """The weights are dequantized at load. `accuracy_level` allows less precision than that has."""
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for one kind of GPU are not supported")
    packed, steps = known_array(b), known_array(scales)
    centres = np.array(2 ** (bits - 1), FLOAT32) if zeros is None else known_array(zeros)
    if packed is None or steps is None or centres is None or groups is not None or 8 % bits:
        raise UnsupportedError(
            "only constant weights of 2, 4 or 8 bits are supported, without g_idx"
        )

    def unpacked(data: Any) -> Any:
        fields = data.reshape(N, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
        return fields.reshape(N, -1).astype(FLOAT32)

    steps = steps.reshape(N, -1, 1)
    if zeros is not None:
        rows = unpacked(centres) if centres.dtype == np.uint8 else centres.reshape(N, -1)
        centres = rows[:, : steps.shape[1], None]
    weights = ((unpacked(packed).reshape(N, -1, block_size) - centres) * steps).reshape(N, -1)
    y = matmul(node, a, node.constant(weights[:, :K].T))
    return y + bias if bias else y
