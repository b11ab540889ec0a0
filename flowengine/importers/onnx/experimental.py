"""Converters for operators that early ONNX had as experiments, and that ONNX Runtime still runs."""

from collections.abc import Sequence

from flowengine.importers.onnx.named_activations import activation
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.slicing import slice_
from flowengine.layers.graph import Value
from flowengine.layers.movement import cut, view
from flowengine.ops.types import may_equal, require


@converts("Affine")
@in_float32
def affine(node: Node, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return activation("Affine", (alpha, beta))(x)


@converts("ParametricSoftplus")
@in_float32
def parametric_softplus(node: Node, x: Value, *, alpha: float, beta: float) -> Value:
    return activation("ParametricSoftplus", (alpha, beta))(x)


@converts("ScaledTanh")
@in_float32
def scaled_tanh(node: Node, x: Value, *, alpha: float, beta: float) -> Value:
    return activation("ScaledTanh", (alpha, beta))(x)


@converts("Scale")
@in_float32
def scale_(node: Node, x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@converts("ImageScaler")
@in_float32
def image_scaler(node: Node, x: Value, *, bias: Sequence[float] = (), scale: float = 1.0) -> Value:
    require(x.rank == 4, f"the input must have rank 4, got {x.type}")
    if not bias:
        return x * scale
    require(may_equal(x.dims[1], len(bias)), f"{len(bias)} biases do not fit {x.type}")
    return x * scale + view(node.constant(bias, x.dtype), (x.dims[1], 1, 1))


@converts("Crop")
def crop(node: Node, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the height and width to keep, in place of the bottom and right borders."""
    require(x.rank == 4, f"the input must have rank 4, got {x.type}")
    require(len(border) == 4 and min(border) >= 0, "border must have 4 entries, none negative")
    require(len(scale) in (0, 2), "scale must be a height and a width")
    left, top, right, bottom = border
    height, width = scale or (x.dims[2] - top - bottom, x.dims[3] - left - right)
    return cut(x, {2: (top, 1, height), 3: (left, 1, width)})


@converts("DynamicSlice")
def dynamic_slice(
    node: Node, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    return slice_(node, x, starts, ends, axes)
