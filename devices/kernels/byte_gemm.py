"""The 8-bit matrix product: unsigned A times signed B, four steps of the depth at a time.

Operands of the other sign are shifted by 128, and so are their zero points. Then

    Σ (a - za)(b - zb) = Σ a·b - zb·Σ a - za·Σ (b - zb)

The last term is constant, and is packed as the first row of each panel, where the sums start.
The middle one costs each row of a tile one more accumulator, and only when zb is not 0.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flowengine.devices.kernels.gemm import Block, Gemm
from flowengine.devices.kernels.indexing import dot, ravel
from flowengine.devices.kernels.language import SIGN_BITS, Builder, Cell, Count, Index, Pointer, Var
from flowengine.ops.types import INT32, Array, DType

_WORD = 4  # bytes that one lane multiplies at a time
_ONES = 0x01010101


@dataclass(frozen=True)
class ByteForm:
    """The zero points of an 8-bit product, once A is shifted to unsigned and B to signed."""

    a_zero: int
    b_zero: int

    @staticmethod
    def of(a: DType, b: DType, zero_points: tuple[int, int]) -> "ByteForm":
        return ByteForm(
            zero_points[0] + 128 * (a.kind == "i"), zero_points[1] - 128 * (b.kind == "u")
        )

    @staticmethod
    def shape_of_words(shape: Sequence[int], run: int) -> tuple[int, ...]:
        *batch, depth, columns = shape
        return *batch, 1 + depth // max(run, 1) * math.ceil(run / _WORD), columns

    def words(self, matrices: Array, run: int) -> Array:
        """Packs B, of shape (..., depth, columns), into int32 rows of four weights a word.

        The first row is the constant term. Each contiguous run of the depth is padded to whole
        words.
        """
        *batch, depth, columns = matrices.shape
        signed = matrices.astype(INT32) - 128 * (matrices.dtype.kind == "u")
        start = -self.a_zero * (signed - self.b_zero).sum(-2, INT32, keepdims=True)
        taps, length = depth // max(run, 1), math.ceil(run / _WORD)
        padded = np.zeros((*batch, columns, taps, length * _WORD), np.int8)
        padded[..., :run] = signed.swapaxes(-1, -2).reshape(*batch, columns, taps, run)
        words = padded.view(INT32).reshape(*batch, columns, taps * length).swapaxes(-1, -2)
        return np.concatenate([start, words], -2)


@dataclass(frozen=True)
class ByteGemm(Gemm):
    """The GEMM for 8-bit operands, with int32 sums. It replaces only `Gemm`'s inner loop."""

    form: ByteForm

    element_bytes: ClassVar[int] = 1

    def _panel_depth(self, k: Builder) -> Index:
        return 1 + math.prod(map(k.size, self.taps)) * ((k.size(self.run) + _WORD - 1) // _WORD)

    def _multiply(self, k: Builder, block: Block) -> list[list[Cell]]:
        columns, run, b = self.tile.columns, k.size(self.run), block.b + block.left
        a_rows = [block.row(block.top + i) for i in range(self.tile.height)]
        sums = [[k.cell(b.load(j, k.lanes), INT32, k.lanes) for j in columns] for _ in a_rows]
        a_sums = [k.cell(0, INT32, k.lanes) for _ in a_rows]
        depth, team = k.cell(1), block.team
        if self.tile.splits > 1:  # only one of the team starts with the constant term
            for total in itertools.chain(*sums):
                total.set(k.select(k.var(team.number).equals(0), total.get(), 0))

        def accumulate(at: Var, count: Count) -> None:
            b_row = [b.load(depth.get() * self.tile.width + j, k.lanes) for j in columns]
            self._prefetch(k, block, depth.get())
            for a_row, row_sums, a_sum in zip(a_rows, sums, a_sums, strict=True):
                a_word = _unsigned_word(k, a_row + at, count)
                for b_vector, total in zip(b_row, row_sums, strict=True):
                    total.set(k.dot_bytes(total.get(), a_word, b_vector))
                if self.form.b_zero:
                    a_sum.set(k.dot_bytes(a_sum.get(), a_word, k.var(_ONES, INT32, k.lanes)))
            depth.set(depth.get() + self.tile.splits)

        for tap in k.nested([(0, k.size(extent)) for extent in self.taps]):
            a_offset, whole = dot(k, tap, self.tap_strides), run // _WORD * _WORD
            if self.tile.splits > 1:
                before = ravel([k.var(0), *tap], list(map(k.size, self.taps)))
                depth.set(1 + before * ((run + _WORD - 1) // _WORD) + team.number)
            for i in team.range(0, whole, _WORD):
                accumulate(a_offset + i, None)
            if run % _WORD:
                with team.at_turn(run // _WORD):
                    accumulate(a_offset + whole, run % _WORD)

        for row_sums, a_sum in zip(sums, a_sums, strict=True):
            correction = a_sum.get() * self.form.b_zero
            for total in row_sums:
                total.set(total.get() - correction)
        return sums


def _unsigned_word(k: Builder, a: Pointer, count: Count) -> Var:
    """Four bytes of A in every lane. Those past `count` are 0."""
    is_signed = a.dtype.kind == "i"
    word = k.reinterpret(a.load(0, _WORD, count, fill=-128 if is_signed else 0), INT32)
    every_lane = k.var(word, lanes=k.lanes)
    return every_lane ^ SIGN_BITS if is_signed else every_lane
