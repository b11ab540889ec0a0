"""Dequantizes weights in GGUF's block formats, on the host.

A block holds a fixed number of weights, with the scales that they share. Each decoder here takes an
array with a block's bytes in each row, and gives the weights of each block in order. The products
are taken in float32, and in the order that the format defines, so the results are exact.
"""

import functools
import math
import tomllib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import NamedTuple

import ml_dtypes
import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.movement import view
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import FLOAT32, Array, TensorType, may_equal, require

Decoder = Callable[[Array], Array]


class BlockFormat(NamedTuple):
    """How many weights and bytes a block has, and the function that decodes an array of blocks."""

    weights: int
    nbytes: int
    decode: Decoder


FORMATS: dict[str, BlockFormat] = {}
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def dequantize_blocks(data: Value, name: str, shape: Sequence[int]) -> Value:
    """The float32 tensor that a vector of bytes holds in the format of this name, as "q4_0"."""
    if name not in FORMATS:
        raise UnsupportedError(f"GGUF has no format {name!r}: use one of {', '.join(FORMATS)}")
    weights, nbytes, decode = FORMATS[name]
    fits = len(shape) > 0 and min(shape) >= 0 and shape[-1] % weights == 0
    require(fits, f"the shape must end in a multiple of {weights}, got {tuple(shape)}")
    blocks = math.prod(shape) // weights
    fits = data.rank == 1 and may_equal(data.dims[0], blocks * nbytes)
    require(fits, f"{tuple(shape)} takes a vector of {blocks * nbytes} bytes, got {data.type}")

    result = TensorType(FLOAT32, tuple(shape))
    dequantize = functools.partial(_dequantize, decode, tuple(shape))
    return on_host("dequantize_blocks", dequantize, [view(data, (blocks, nbytes))], [result])[0]


def _dequantize(decode: Decoder, shape: tuple[int, ...], blocks: Array) -> list[Array]:
    with np.errstate(invalid="ignore", over="ignore"):  # a scale may be infinite
        return [decode(blocks).reshape(shape) if len(blocks) else np.empty(shape)]


def _format(weights: int, nbytes: int) -> Callable[[Decoder], Decoder]:
    """Registers a decoder under its own name."""

    def register(decode: Decoder) -> Decoder:
        FORMATS[decode.__name__.removeprefix("_")] = BlockFormat(weights, nbytes, decode)
        return decode

    return register


def _read(data: Array, dtype: str) -> Array:
    """Each row's bytes as little-endian numbers."""
    return np.ascontiguousarray(data).view(f"<{dtype}")


def _half(blocks: Array, at: int = 0) -> Array:
    return _read(blocks[:, at : at + 2], "f2").astype(FLOAT32)


def _fields(words: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """Splits each word into fields, lowest first: all that it has room for, or else `count`.

    The words go in runs. The first fields of a whole run come first, then its second ones.
    """
    shifts = np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype) * bits
    fields = words.reshape(len(words), -1, 1, run) >> shifts[:, None] & (1 << bits) - 1
    return np.asarray(fields, np.int16).reshape(len(words), -1)


def _scaled(scales: Array, numbers: Array) -> Array:
    """Each of a block's scales multiplies an equal share of its numbers."""
    shares = numbers.astype(FLOAT32).reshape(*scales.shape, -1)
    products: Array = scales[..., None] * shares
    return products.reshape(len(scales), -1)


def _above_minima(scales: Array, codes: Array, minima: Array) -> Array:
    """`_scaled`, less a number for each scale."""
    lowered: Array = _scaled(scales, codes).reshape(*scales.shape, -1) - minima[..., None]
    return lowered


# Formats with one scale in a block.


def _five_bits(data: Array) -> Array:
    codes: Array = _fields(data[:, 4:], 4, 16) + 16 * _fields(data[:, :4], 1)
    return codes


@_format(128, 18)
def _q1_0(blocks: Array) -> Array:
    return _scaled(_half(blocks), 2 * _fields(blocks[:, 2:], 1) - 1)


@_format(64, 18)
def _q2_0(blocks: Array) -> Array:
    return _scaled(_half(blocks), _fields(blocks[:, 2:], 2) - 1)


@_format(32, 18)
def _q4_0(blocks: Array) -> Array:
    return _scaled(_half(blocks), _fields(blocks[:, 2:], 4, 16) - 8)


@_format(32, 20)
def _q4_1(blocks: Array) -> Array:
    return _above_minima(_half(blocks), _fields(blocks[:, 4:], 4, 16), -_half(blocks, 2))


@_format(32, 22)
def _q5_0(blocks: Array) -> Array:
    return _scaled(_half(blocks), _five_bits(blocks[:, 2:]) - 16)


@_format(32, 24)
def _q5_1(blocks: Array) -> Array:
    return _above_minima(_half(blocks), _five_bits(blocks[:, 4:]), -_half(blocks, 2))


@_format(32, 34)
def _q8_0(blocks: Array) -> Array:
    return _scaled(_half(blocks), _read(blocks[:, 2:], "i1"))


@_format(32, 36)
def _q8_1(blocks: Array) -> Array:
    """Its second field is a sum, which only dot products use."""
    return _scaled(_half(blocks), _read(blocks[:, 4:], "i1"))


@_format(256, 292)
def _q8_k(blocks: Array) -> Array:
    """It ends in sums, which only dot products use."""
    return _scaled(_read(blocks[:, :4], "f4"), _read(blocks[:, 4:260], "i1"))


@_format(32, 18)
def _iq4_nl(blocks: Array) -> Array:
    return _scaled(_half(blocks), _NONLINEAR[_fields(blocks[:, 2:], 4, 16)])


@_format(256, 54)
def _tq1_0(blocks: Array) -> Array:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""

    def digits(run: Array, count: int) -> list[Array]:
        return [(run.astype(np.int32) * 3**place % 256) * 3 // 256 for place in range(count)]

    runs = digits(blocks[:, :32], 5) + digits(blocks[:, 32:48], 5) + digits(blocks[:, 48:52], 4)
    return _scaled(_half(blocks, 52), np.hstack(runs) - 1)


@_format(256, 66)
def _tq2_0(blocks: Array) -> Array:
    return _scaled(_half(blocks, 64), _fields(blocks[:, :64], 2, 32) - 1)


@_format(32, 17)
def _mxfp4(blocks: Array) -> Array:
    halved = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _scaled(halved, _DOUBLED_FLOAT4[_fields(blocks[:, 1:], 4, 16)])


# Formats whose blocks have parts, with a small scale for each part.


@_format(64, 36)
def _nvfp4(blocks: Array) -> Array:
    """The scales are 8-bit floats without a sign or a NaN: code 127 is 0, and code 255 is 480."""
    codes = blocks[:, :4]
    floats = (codes & 127).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32)
    scales = np.select([codes == 127, codes == 255], [np.float32(0), np.float32(480)], floats)
    return _scaled(scales / 2, _DOUBLED_FLOAT4[_fields(blocks[:, 4:], 4, 8)])


@_format(256, 84)
def _q2_k(blocks: Array) -> Array:
    scales = _scaled(_half(blocks, 80), blocks[:, :16] & 15)
    minima = _scaled(_half(blocks, 82), blocks[:, :16] >> 4)
    return _above_minima(scales, _fields(blocks[:, 16:80], 2, 32), minima)


@_format(256, 110)
def _q3_k(blocks: Array) -> Array:
    steps = _fields(blocks[:, 96:104], 4, 8) + 16 * _fields(blocks[:, 104:108], 2, 4) - 32
    codes = _fields(blocks[:, 32:96], 2, 32) + 4 * _fields(blocks[:, :32], 1, 32) - 4
    return _scaled(_scaled(_half(blocks, 108), steps), codes)


def _with_six_bit_scales(blocks: Array, codes: Array) -> Array:
    """Four scales and four minima have a byte each, whose top bits complete the other eight."""
    first, rest = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    low, high = first & 63, rest + 16 * (first >> 6)
    scales = _scaled(_half(blocks), np.hstack([low[:, :4], high[:, :4]]))
    minima = _scaled(_half(blocks, 2), np.hstack([low[:, 4:], high[:, 4:]]))
    return _above_minima(scales, codes, minima)


@_format(256, 144)
def _q4_k(blocks: Array) -> Array:
    return _with_six_bit_scales(blocks, _fields(blocks[:, 16:], 4, 32))


@_format(256, 176)
def _q5_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, 48:], 4, 32) + 16 * _fields(blocks[:, 16:48], 1, 32)
    return _with_six_bit_scales(blocks, codes)


@_format(256, 210)
def _q6_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, :128], 4, 64) + 16 * _fields(blocks[:, 128:192], 2, 32) - 32
    return _scaled(_scaled(_half(blocks, 208), _read(blocks[:, 192:208], "i1")), codes)


@_format(256, 136)
def _iq4_xs(blocks: Array) -> Array:
    steps = _fields(blocks[:, 4:8], 4) + 16 * _fields(blocks[:, 2:4], 2) - 32
    return _scaled(_scaled(_half(blocks), steps), _NONLINEAR[_fields(blocks[:, 8:], 4, 16)])


# Formats whose codes choose rows of a codebook, each of 4 or 8 weights.


@functools.cache
def _codebook(name: str) -> Array:
    text = resources.files(__package__).joinpath("gguf_codebooks.toml").read_text()
    book = tomllib.loads(text)[name]
    digits = [list(map(int, row)) for row in book["rows"].split()]
    return np.take(np.array(book["levels"], np.int8), digits)


def _signed_rows(name: str, rows: Array, is_negative: Array) -> Array:
    magnitudes = _codebook(name)[rows].reshape(is_negative.shape)
    return np.where(is_negative, -magnitudes, magnitudes)


def _even_signs(sevens: Array) -> Array:
    """Eight sign bits from each seven: the last makes the number of negative weights even."""
    return _fields((sevens + 128 * (np.bitwise_count(sevens) & 1)).astype(np.uint8), 1)


def _odd_multiples(unit: Array, steps: Array) -> Array:
    return _scaled(unit, 2 * steps + 1)


@_format(256, 66)
def _iq2_xxs(blocks: Array) -> Array:
    words = _read(blocks[:, 2:], "u4")  # in turn, four rows and then their signs and scale
    rows, extras = _fields(words[:, ::2], 8), words[:, 1::2]
    codes = _signed_rows("iq2_xxs", rows, _even_signs(_fields(extras, 7)))
    return _scaled(_odd_multiples(_half(blocks) / 8, extras >> 28), codes)


@_format(256, 74)
def _iq2_xs(blocks: Array) -> Array:
    words = _read(blocks[:, 2:66], "u2")
    codes = _signed_rows("iq2_xs", words & 511, _even_signs(words >> 9))
    return _scaled(_odd_multiples(_half(blocks) / 8, _fields(blocks[:, 66:], 4)), codes)


@_format(256, 82)
def _iq2_s(blocks: Array) -> Array:
    rows = blocks[:, 2:34] + 256 * _fields(blocks[:, 66:74], 2)
    codes = _signed_rows("iq2_s", rows, _fields(blocks[:, 34:66], 1))
    return _scaled(_odd_multiples(_half(blocks) / 8, _fields(blocks[:, 74:], 4)), codes)


@_format(256, 98)
def _iq3_xxs(blocks: Array) -> Array:
    extras = _read(blocks[:, 66:], "u4")
    codes = _signed_rows("iq3_xxs", blocks[:, 2:66], _even_signs(_fields(extras, 7)))
    return _scaled(_odd_multiples(_half(blocks) / 4, extras >> 28), codes)


@_format(256, 110)
def _iq3_s(blocks: Array) -> Array:
    rows = blocks[:, 2:66] + 256 * _fields(blocks[:, 66:74], 1)
    codes = _signed_rows("iq3_s", rows, _fields(blocks[:, 74:106], 1))
    return _scaled(_odd_multiples(_half(blocks), _fields(blocks[:, 106:], 4)), codes)


def _shifted_rows(rows: Array, is_lowered: Array) -> Array:
    """Rows of the ternary codebook. Each flag moves its share of them an eighth up or down."""
    shares = _codebook("iq1")[rows].reshape(*is_lowered.shape, -1)
    return np.add(shares, np.where(is_lowered, -0.125, 0.125)[..., None], dtype=FLOAT32)


@_format(256, 50)
def _iq1_s(blocks: Array) -> Array:
    extras = _read(blocks[:, 34:], "u2")
    codes = _shifted_rows(blocks[:, 2:34] + 256 * _fields(extras, 3, count=4), extras >> 15)
    return _scaled(_odd_multiples(_half(blocks), extras >> 12 & 7), codes)


@_format(256, 56)
def _iq1_m(blocks: Array) -> Array:
    """The block's float16 scale is spread over the top four bits of four words."""
    extras, words = _fields(blocks[:, 32:48], 4), _read(blocks[:, 48:], "u2")
    unit = _half((words[:, ::2] >> 12 | words[:, 1::2] >> 12 << 4).astype(np.uint8))
    codes = _shifted_rows(blocks[:, :32] + 256 * (extras & 7), extras >> 3)
    return _scaled(_odd_multiples(unit, _fields(words, 3, count=4)), codes)
