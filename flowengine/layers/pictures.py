"""Decodes the bytes of a picture file on the host, with Pillow."""

import io
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.ops.deferred import Declared
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, require

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
_BITS_PER_SAMPLE = 258  # the number of that TIFF tag


def decode_picture(data: Value, is_gray: bool) -> Value:
    """As bytes of (height, width, channels), in RGB or gray. Undecodable data gives no pixels."""
    require(data.rank == 1, f"the encoded picture must be a vector, got {data.type}")
    result = Declared(data.dtype, ("height", "width", 1 if is_gray else 3))
    return on_host("decode_picture", partial(_decode, is_gray), [data], [result])[0]


def _decode(is_gray: bool, stream: Array) -> list[Array]:
    picture = _opened(stream.tobytes())
    if picture is None:
        return [np.empty((0, 0, 1 if is_gray else 3))]
    return [np.atleast_3d(np.array(_in_bytes(picture).convert("L" if is_gray else "RGB")))]


def _opened(data: bytes) -> "Image | None":
    from PIL import Image  # few models need it

    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        picture.load()
    except Image.DecompressionBombError as error:
        raise InputError(f"the picture is too large: {error}") from None
    except (EOFError, OSError, SyntaxError, ValueError):  # as Pillow's decoders report damage
        return None
    return picture


def _in_bytes(picture: "Image") -> "Image":
    """Keeps the highest 8 bits of deeper gray samples, which Pillow would clip to 255."""
    from PIL import Image

    if not picture.mode.startswith(("I", "F")):
        return picture
    [bits, *_] = getattr(picture, "tag_v2", {}).get(_BITS_PER_SAMPLE, [16])
    if picture.mode == "F" or (picture.mode == "I" and picture.format == "TIFF"):
        raise InputError("the picture has float, signed or 32-bit samples, whose range is unknown")
    return Image.fromarray((np.array(picture) >> bits - 8).astype(np.uint8))
