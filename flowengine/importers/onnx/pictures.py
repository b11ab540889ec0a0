"""The converter for ImageDecoder."""

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.graph import Value
from flowengine.layers.pictures import decode_picture
from flowengine.ops.types import require


@converts("ImageDecoder")
def image_decoder(node: Node, data: Value, *, pixel_format: str = "RGB") -> Value:
    require(pixel_format in ("RGB", "BGR", "Grayscale"), f"unknown pixel_format {pixel_format!r}")
    pixels = decode_picture(data, is_gray=pixel_format == "Grayscale")
    return layers.reverse(pixels, [2]) if pixel_format == "BGR" else pixels
