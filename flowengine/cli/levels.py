"""Brings a picture with more than 8 bits a sample to levels from 0 to 255.

That needs the level of white, which the width of a sample does not tell: cameras and scanners put
8 to 14 bits of data in 16- or 32-bit samples, and floats have no fixed range. So white comes from
the --white option, from the file's tags, or from levels that only 16-bit data can have.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from flowengine.ops.errors import InputError
from flowengine.ops.types import Array

_Tag = ExifTags.Base
_SAMPLE_FORMATS = {1: "unsigned", 2: "signed", 3: "float"}
_WHITE_16 = 2**16 - 1
# Data that stays below this may have 14 bits or fewer. A higher bound would refuse more pictures
# that are merely dark.
_SURELY_16_BITS = 2**14
# In colour, a larger share of samples at the top is taken for white, and a smaller one for faults.
_FAULTY_SHARE = 0.01
_CONVERT = "save it with 8 bits a sample, or pass it as an .npy file"


@dataclass(frozen=True)
class Samples:
    """How a file stores its pixels, which Pillow forgets as it decodes them."""

    bits: int = 8
    format: str = "unsigned"
    white: int | None = None  # if the file states it
    is_inverted: bool = False
    is_misread: bool = False  # by Pillow, which gives noise and no error

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.format} samples"

    @staticmethod
    def of(file: ImageFile.ImageFile) -> "Samples":
        """`file` must not have been decoded yet."""
        if isinstance(file, TiffImagePlugin.TiffImageFile):
            return Samples._of_tiff(file.tag_v2, file.tag_v2.prefix == b"MM")
        decoder, *_, arguments = file.tile[0] if file.tile else ("", None)
        layout, *more = arguments if arguments and isinstance(arguments, tuple) else [arguments]
        if file.format == "PPM" and decoder != "raw" and more and more != [_WHITE_16]:
            # Pillow stretches these from the white in their header.
            return Samples(16, white=_WHITE_16) if file.mode == "I" else Samples()
        if file.mode == "F":
            return Samples(32, "float")
        is_deep = str(layout).endswith(";16B") or more == [_WHITE_16] or decoder == "SGI16"
        return Samples(16 if is_deep or file.mode.startswith("I") else 8)

    @staticmethod
    def of_unreadable(path: Path) -> "Samples | None":
        """The samples of a TIFF that Pillow has no mode for, or None if it is no such file."""
        tags = Image.Exif()
        try:
            with path.open("rb") as file:
                tags.load_from_fp(file)
                return Samples._of_tiff(tags) if _Tag.BitsPerSample in tags else None
        except (OSError, SyntaxError, ValueError, struct.error):
            return None

    @staticmethod
    def _of_tiff(tags: Mapping[int, Any], is_big_endian: bool = False) -> "Samples":
        def number(tag: int, default: int) -> int:
            return int(np.max(tags.get(tag, default)))  # some have a value for each channel

        bits, stated = number(_Tag.BitsPerSample, 1), number(_Tag.MaxSampleValue, 0)
        format = _SAMPLE_FORMATS.get(number(_Tag.SampleFormat, 1), "other")
        # Writers also fill MaxSampleValue with their brightest pixel, or with the sample's range.
        is_white = format != "float" and stated in [2**n - 1 for n in range(8, min(bits, 17))]
        packed_white = 2**bits - 1 if 8 < bits < 16 else None
        white = stated if is_white else packed_white
        if number(_Tag.Compression, 1) == 1:
            has_planes = number(_Tag.PlanarConfiguration, 1) == 2
            is_misread = has_planes and number(_Tag.SamplesPerPixel, 1) > 1
        else:
            is_misread = is_big_endian and format != "unsigned"
        is_inverted = number(_Tag.PhotometricInterpretation, 1) == 0
        return Samples(bits, format, white, is_inverted, is_misread and bits > 8)


def undecodable(subject: str, samples: Samples) -> InputError:
    return InputError(f"{subject} is a TIFF whose layout of {samples} cannot be read: {_CONVERT}")


def to_8_bits(
    picture: Image.Image, samples: Samples, white: float | None, subject: str
) -> Image.Image:
    """`white` is the --white option. A picture of 8 bits or fewer stays as it is."""
    if samples.is_misread:
        raise undecodable(subject, samples)
    if samples.bits == 8 and samples.format == "signed":  # which Pillow takes for unsigned
        _require_no_negatives(np.asarray(picture).view(np.int8), subject)
    if samples.bits <= 8:
        return picture
    if not picture.mode.startswith(("I", "F")):
        _require_all_16_bits(picture, white or samples.white, subject)
        return picture
    levels = np.asarray(picture)
    if levels.dtype.kind == "i" and samples.format == "unsigned":
        levels = levels.astype(np.uint32)  # Pillow's 32-bit integers are all signed
    _require_no_negatives(levels, subject)
    white = white or _white_of(levels, samples, subject)
    greys = np.minimum(levels.astype(float) * 256 / white, 255).astype(np.uint8)
    if samples.is_inverted:
        greys = 255 - greys
    if "transparency" in picture.info:
        greys = np.dstack([greys, np.where(levels == picture.info["transparency"], 0, 255)])
    return Image.fromarray(greys.astype(np.uint8))


def _require_no_negatives(levels: Array, subject: str) -> None:
    if not np.isfinite(levels).all() or levels.min() < 0:
        raise InputError(
            f"a picture's levels must be finite and not negative, but those of {subject} go from "
            f"{levels.min():g} to {levels.max():g}: scale them, and pass them as an .npy file"
        )


def _white_of(levels: Array, samples: Samples, subject: str) -> int:
    top = levels.max()
    if samples.white and top <= samples.white:
        return samples.white
    if samples.format == "float" or top > _WHITE_16:
        problem = "has neither 8 nor 16 bits"
    else:
        brightest = levels[levels != _WHITE_16].max(initial=0)  # 65535 also marks faulty pixels
        can_reach_white = samples.bits > 16 or samples.format == "unsigned"
        is_stretched = not (levels % 257).any()  # from 8 bits, or it is all black
        if is_stretched or (can_reach_white and brightest >= _SURELY_16_BITS):
            return _WHITE_16
        problem = f"is dark, or has only {max(int(brightest).bit_length(), 8)} bits of data"
        top = brightest
    raise InputError(
        f"{subject} {problem}: its {samples} reach {top:g}, and it does not say which level is "
        "white. Give that to `run` as --white (255 for 8 bits, 4095 for 12, 65535 for 16, often 1 "
        f"for floats), or {_CONVERT}"
    )


def _require_all_16_bits(picture: Image.Image, white: float | None, subject: str) -> None:
    """With several channels, Pillow decodes only the upper byte of each sample."""
    is_colour = [band != "A" for band in picture.getbands()]
    upper = np.atleast_3d(np.asarray(picture))[..., is_colour]
    rule = "of 16-bit samples in colour or with alpha, only the upper 8 bits are read"
    if white and white < _WHITE_16 - 255:
        raise InputError(f"{rule}, but white in {subject} is {white:g}: {_CONVERT}")
    brightest = int(upper[upper != 255].max(initial=0)) * 256
    is_two_level = not brightest and (upper == 255).mean() > _FAULTY_SHARE
    if not white and brightest <= _SURELY_16_BITS and not is_two_level:
        raise InputError(
            f"{subject} is dark, or has fewer than 16 bits of data: its levels are below "
            f"{brightest + 256}, and {rule}. If white is {_WHITE_16}, give that to `run` as "
            f"--white. Otherwise {_CONVERT}"
        )
