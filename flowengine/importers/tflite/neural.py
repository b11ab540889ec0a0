"""Converters for TFLite's convolution, pooling and normalisation operators."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Literal

from flowengine import layers
from flowengine.importers.tflite.node import (
    CONVERTERS,
    Converter,
    Node,
    activation,
    converts,
    padding_name,
    signed_weights,
)
from flowengine.layers.convolution import transpose_convolution
from flowengine.layers.graph import Value
from flowengine.layers.numbers import relabelled
from flowengine.ops.types import require


def _bias(x: Value, bias: Value | None) -> Value | None:
    """Beside quantized operands, a bias has their scales' product whatever the file says."""
    return bias and layers.reshape(relabelled(bias, None) if x.quant else bias, (-1,))


def _convolution(depthwise: bool) -> Converter:
    def convert(
        node: Node,
        x: Value,
        weights: Value,
        bias: Value | None = None,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        dilation_h_factor: int,
        dilation_w_factor: int,
        fused_activation_function: int,
    ) -> Value:
        require(x.rank == weights.rank == 4 and weights.type.size != 0, "needs operands of rank 4")
        function: Callable[..., Value] = layers.depthwise_convolution2d
        if not depthwise:
            groups = x.dims[-1] // weights.dims[-1]
            function = partial(
                layers.convolution2d, groups=groups if isinstance(groups, int) else 1
            )
        y = function(
            x,
            signed_weights(x.dtype, weights),
            _bias(x, bias),
            stride=(stride_h, stride_w),
            dilation=(dilation_h_factor, dilation_w_factor),
            padding=padding_name(padding),
            quant=node.quant,
        )
        return activation(fused_activation_function)(y)

    return convert


def _pool(kind: Literal["max", "average", "l2"]) -> Converter:
    def convert(
        node: Node,
        x: Value,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        filter_height: int,
        filter_width: int,
        fused_activation_function: int,
    ) -> Value:
        size, stride = (filter_height, filter_width), (stride_h, stride_w)
        x = node.same_codes(x)
        y = layers.pooling2d(
            x, kind, size, stride=stride, padding=padding_name(padding), quant=x.quant
        )
        return activation(fused_activation_function)(y)

    return convert


def _resize(method: Literal["bilinear", "nearest"]) -> Converter:
    def convert(
        node: Node,
        x: Value,
        size: Value,
        *,
        align_corners: bool = False,
        half_pixel_centers: bool = False,
    ) -> Value:
        x = node.same_codes(x)
        return layers.resize(
            x,
            node.extents(size, "sizes"),
            method,
            align_corners=align_corners,
            half_pixel_centers=half_pixel_centers,
            quant=x.quant,
        )

    return convert


CONVERTERS.update(
    CONV_2D=_convolution(depthwise=False),
    DEPTHWISE_CONV_2D=_convolution(depthwise=True),
    AVERAGE_POOL_2D=_pool("average"),
    MAX_POOL_2D=_pool("max"),
    L2_POOL_2D=_pool("l2"),
    RESIZE_BILINEAR=_resize("bilinear"),
    RESIZE_NEAREST_NEIGHBOR=_resize("nearest"),
)


@converts("CONV_3D")
def conv_3d(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    y = layers.convolution3d(
        x,
        layers.transpose(weights, (4, 0, 1, 2, 3)),
        _bias(x, bias),
        stride=(stride_d, stride_h, stride_w),
        dilation=(dilation_d_factor, dilation_h_factor, dilation_w_factor),
        padding=padding_name(padding),
        quant=node.quant,
    )
    return activation(fused_activation_function)(y)


@converts("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    node: Node,
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    require(x.rank == 5, "the input must have rank 5")
    y = transpose_convolution(
        x,
        layers.transpose(weights, (3, 0, 1, 2, 4)),
        _bias(x, bias),
        stride=(stride_d, stride_h, stride_w),
        dilation=(dilation_d_factor, dilation_h_factor, dilation_w_factor),
        padding=padding_name(padding),
        output_size=node.extents(shape, "sizes")[1:4],
        quant=node.quant,
    )
    return activation(fused_activation_function)(y)


@converts("TRANSPOSE_CONV")
def transpose_conv(
    node: Node,
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int,
) -> Value:
    y = layers.transpose_convolution2d(
        x,
        weights,
        _bias(x, bias),
        stride=(stride_h, stride_w),
        padding=padding_name(padding),
        output_size=node.extents(shape, "sizes")[1:3],
        quant=node.quant,
    )
    return activation(fused_activation_function)(y)


@converts("Convolution2DTransposeBias")
def transpose_conv_bias(
    node: Node, x: Value, weights: Value, bias: Value, *, custom: bytes
) -> Value:
    """MediaPipe's. Its options are three int32: padding (1 is same), then strides, x first."""
    require(len(custom) >= 12, "its options are too short")
    padding, across, down = struct.unpack_from("<3i", custom)
    # Several sizes of result fit a strided input. The file tells which, for its own input size.
    declared = node.outputs[0].shape[1:3]
    is_as_declared = node.inputs[0] is not None and x.dims[1:3] == node.inputs[0].shape[1:3]
    return layers.transpose_convolution2d(
        x,
        weights,
        bias,
        stride=(down, across),
        padding=padding_name(padding - 1),
        output_size=declared if declared and is_as_declared else None,
    )


@converts("FULLY_CONNECTED")
def fully_connected(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    keep_num_dims: bool = False,
    fused_activation_function: int = 0,
) -> Value:
    require(weights.rank == 2, "the weights must be a matrix")
    rows = x if keep_num_dims else layers.reshape(x, (-1, weights.dims[1]))
    y = layers.fully_connected(
        rows, signed_weights(x.dtype, weights), _bias(x, bias), quant=node.quant
    )
    if keep_num_dims:
        y = layers.reshape(y, (*x.dims[:-1], weights.dims[0]))
    return activation(fused_activation_function)(y)


@converts("BATCH_MATMUL")
def batch_matmul(
    node: Node, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False
) -> Value:
    """TFLite's adjoint is the plain transpose."""
    return layers.batch_matmul(x, y, transpose_x=adj_x, transpose_y=adj_y, quant=node.quant)


@converts("L2_NORMALIZATION")
def l2_normalization(node: Node, x: Value) -> Value:
    return layers.l2_normalization(x, quant=node.quant)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    node: Node, x: Value, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    return layers.local_response_normalization(
        x, 2 * radius + 1, alpha=alpha, beta=beta, k=bias, quant=node.quant
    )
