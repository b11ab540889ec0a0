"""Pictures as model inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from flowengine.cli.levels import Samples, to_8_bits, undecodable
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, TensorType


@dataclass(frozen=True)
class Normalisation:
    """The --mean and --std options: a pixel from 0 to 255 becomes (pixel - mean) / std.

    Each is one number, or one for each channel. Before that, in a picture with more than 8 bits,
    the level given as --white becomes 255.
    """

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    white: float | None = None

    @staticmethod
    def parse(mean: str | None, std: str | None, white: float | None) -> "Normalisation":
        try:
            means, stds = (
                [float(n) for n in text.split(",")] if text else None for text in (mean, std)
            )
        except ValueError:
            raise InputError(
                "--mean and --std take one number, or three like 124,116,104"
            ) from None
        if not np.isfinite([*(means or ()), *(stds or ())]).all() or 0 in (stds or ()):
            raise InputError("--mean and --std must be finite, and --std must not be 0")
        if white is not None and not 0 < white < np.inf:
            raise InputError(f"--white must be finite and above 0, got {white:g}")
        return Normalisation(means, stds, white)

    @property
    def is_given(self) -> bool:
        return self != Normalisation()

    def apply(self, pixels: Array, tensor: TensorType) -> Array:
        """With no mean or std, an 8-bit input gets the pixels as codes, and a float one -1 to 1."""
        is_plain = self.mean is None and self.std is None
        if is_plain and tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 1:
            return (pixels + np.iinfo(tensor.dtype).min).astype(tensor.dtype)
        mean, std = ([127.5], [127.5]) if is_plain else (self.mean or [0], self.std or [1])
        if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
            raise InputError(f"--mean and --std need one number, or {pixels.shape[-1]}")
        numbers = (pixels - np.array(mean)) / np.array(std)
        if tensor.quant:
            return tensor.quantize(numbers)
        if tensor.dtype.kind != "f":
            raise InputError(f"normalised pixels do not fit an input of {tensor.dtype}")
        return np.asarray(numbers, tensor.dtype)


def read_picture(path: Path, name: str, tensor: TensorType, normalisation: Normalisation) -> Array:
    """The picture, stretched to the input's size where that is fixed, and in the input's layout."""
    shape = tensor.shape
    if len(shape) == 4 and shape[3] in (1, 3):
        (height, width, channels), order = shape[1:], (0, 1, 2)
    elif len(shape) == 4 and shape[1] in (1, 3):
        (channels, height, width), order = shape[1:], (2, 0, 1)
    elif len(shape) == 3:
        (height, width), channels, order = shape[1:], 1, (0, 1, 2)
    else:
        raise InputError(
            f"{str(path)!r} is no NumPy file, and input {name!r}, {tensor}, takes no picture"
        )
    picture = _decode(path, normalisation.white)
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    size = [
        n if isinstance(n, int) else own
        for n, own in zip((width, height), picture.size, strict=True)
    ]
    picture = picture.convert("RGB" if channels == 3 else "L")
    pixels = np.atleast_3d(
        np.asarray(picture.resize((size[0], size[1]), Image.Resampling.BILINEAR), int)
    )
    batch = normalisation.apply(pixels, tensor).transpose(order)[None]
    return batch if len(shape) == 4 else batch[..., 0]


def _decode(path: Path, white: float | None) -> Image.Image:
    """The picture, upright and with 8 bits a sample."""
    subject = repr(str(path))
    try:
        with Image.open(path) as opened:
            samples = Samples.of(opened)
            picture = ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError) and Samples.of_unreadable(path)
        if unknown and unknown.bits > 8:
            raise undecodable(subject, unknown) from None
        raise InputError(f"{subject} is no NumPy file, nor a whole picture: {error}") from None
    return to_8_bits(picture, samples, white, subject)
