"""Formats in which the constant right operand of a float product takes 16 bits or fewer a weight.

The operand is then a matrix of integers with the same columns, each of which holds all that is
known of one column of weights. So columns can be cut, joined and packed into panels as any are.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from flowengine.ops.types import FLOAT16, FLOAT32, INT32, Array, DType

WORD_BYTES = 4
LARGEST_CODE = 127  # of a quantized activation
LEAST_PEAK = 1e-36  # a block of smaller activations counts as this large, so its scale is normal


@dataclass(frozen=True)
class Halves:
    """Weights of float16 or bfloat16. Each is stored as the int16 with the same bits."""

    depth: int
    kind: Literal["float16", "bfloat16"]

    dtype: ClassVar[DType] = np.dtype("int16")

    @property
    def stored_depth(self) -> int:
        return self.depth

    def decode(self, stored: Array) -> Array:
        """The weights, in float32."""
        if self.kind == "float16":
            return stored.view(FLOAT16).astype(FLOAT32)
        return np.asarray(stored.astype(INT32) << 16).view(FLOAT32)

    def multiply(self, a: Array, stored: Array) -> Array:
        result: Array = a @ self.decode(stored)
        return result

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Blocks:
    """Weights as unsigned codes of 2, 4 or 8 bits. A weight is (code - zero point) * scale.

    A column is cut into blocks of `size` weights, of which the last may be short. A block is stored
    as int32 words: its float32 scale, its float32 zero point if blocks have their own, and then its
    codes. A word's first four codes are in the low bits of its four bytes, the next four above
    those, and so on. So a shift and a mask give the operand of a dot product of bytes.

    With `quantizes_input`, the product first rounds each block of a row of A to 8 bits.
    """

    depth: int
    bits: int
    size: int
    has_zero_points: bool  # if not, they are all `middle`
    quantizes_input: bool = False

    dtype: ClassVar[DType] = INT32

    @property
    def count(self) -> int:
        """The blocks in a column."""
        return math.ceil(self.depth / self.size)

    @property
    def is_whole(self) -> bool:
        """Whether there are blocks, and no block or word has room for more codes."""
        return self.depth > 0 and self.depth % self.size == self.size % len(self.shifts) == 0

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    @property
    def shifts(self) -> list[int]:
        """The lowest bit of each of a word's codes."""
        return [8 * byte + low for low in range(0, 8, self.bits) for byte in range(WORD_BYTES)]

    @property
    def header(self) -> int:
        """The words of a block that come before its codes."""
        return 1 + self.has_zero_points

    @property
    def words(self) -> int:
        """All the words of a block."""
        return self.header + math.ceil(self.size / len(self.shifts))

    @property
    def stored_depth(self) -> int:
        return self.count * self.words

    def encode(self, packed: Array, scales: Array, zero_points: Array) -> Array:
        """The stored form of some columns, as (columns, blocks, words).

        `packed` is (columns, blocks, bytes), with each byte's first code in its low bits. The
        others are (columns, blocks).
        """
        stored = np.zeros((*scales.shape, self.words), INT32)
        stored.view(FLOAT32)[..., 0] = scales
        if self.has_zero_points:
            stored.view(FLOAT32)[..., 1] = zero_points
        in_order = np.zeros((*scales.shape, self.words - self.header), np.uint32)
        in_order.view(np.uint8)[..., : packed.shape[-1]] = packed
        codes = np.zeros_like(in_order)
        for number, shift in enumerate(self.shifts):
            codes |= (in_order >> number * self.bits & self.mask) << shift
        stored[..., self.header :] = codes.view(INT32)
        return stored

    def decode(self, stored: Array) -> Array:
        """The weights, in float32."""
        columns = stored.shape[-1]
        blocks = stored.reshape(self.count, self.words, columns)
        fields = blocks[:, self.header :, None] >> np.array(self.shifts, INT32)[:, None] & self.mask
        padded = (self.words - self.header) * len(self.shifts)
        codes = fields.reshape(self.count, padded, columns)[:, : self.size].astype(FLOAT32)
        zero_points = blocks[:, 1:2].view(FLOAT32) if self.has_zero_points else self.middle
        weights: Array = (codes - zero_points) * blocks[:, :1].view(FLOAT32)
        return weights.reshape(self.count * self.size, columns)[: self.depth]

    def multiply(self, a: Array, stored: Array) -> Array:
        result: Array = (self._rounded(a) if self.quantizes_input else a) @ self.decode(stored)
        return result

    def _rounded(self, a: Array) -> Array:
        """Each block in whole steps, of which its largest element has `LARGEST_CODE`."""
        padded = np.zeros((*a.shape[:-1], self.count * self.size), FLOAT32)
        padded[..., : self.depth] = a
        blocks = padded.reshape(*a.shape[:-1], self.count, self.size)
        peak = np.maximum(np.abs(blocks).max(-1, keepdims=True), LEAST_PEAK)
        rounded: Array = np.rint(blocks * (LARGEST_CODE / peak)) * (peak / LARGEST_CODE)
        return rounded.reshape(padded.shape)[..., : self.depth]

    def __str__(self) -> str:
        text = f"{self.bits} bits in blocks of {self.size}"
        text += " with zero points" * self.has_zero_points
        return text + ", times 8-bit activations" * self.quantizes_input


WeightFormat: TypeAlias = Halves | Blocks
