"""Rounds the operands of a float product to 16-bit integers, so that no sum can overflow.

Each row of A and each column of B has a scale of its own, chosen for its Euclidean norm. By Cauchy
and Schwarz, a dot product and all its partial sums are then at most the product of the two norms.
Rounding adds at most √depth / 2 to a norm, and (32,700 + 128) · (65,000 + 128) is below 2³¹.

The deeper a product, the smaller such a norm leaves each integer. So a long depth is cut into a few
*blocks*, whose sums are added as floats. Only each block's norm must then be within the bound.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.indexing import Grid, dot, ravel, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import SHORT, Builder, Count, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import FLOAT32, INT32, Array

MAX_DEPTH = 1 << 16
ROW_NORM = 32_700  # so every element fits 16 bits, and nobody has to look for the largest
COLUMN_NORM = 65_000
LARGEST_WEIGHT = 1e25  # with larger ones, a sum times its column's scale might overflow
_LARGEST_CODE = 32_767
_LEAST_COLUMN_SCALE = 1e-37  # a normal float
_MOST_BLOCKS, _LEAST_BLOCK = 4, 128  # in a shorter block, adding the floats would take too long
_PITCH = 16  # codes. Each row starts at a multiple of it
_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in its low bits
_CHAINS = 4  # sums of squares that do not wait for each other
# A sum of squares outside this range may have underflowed or overflowed. It is taken again, of the
# row times one of these factors, and then has this floor, which keeps a row's scale a normal float.
_SQUARES, _RESCALING, _LEAST_SQUARES = (1e-30, 1e37), (2.0**90, 2.0**-74), 1e-12


def block_count(depth: Sequence[int]) -> int:
    """For a depth of taps and then a run. The blocks are the first taps, or parts of the run."""
    counts = depth[:1] if len(depth) > 1 else range(_MOST_BLOCKS, 1, -1)
    steps = math.prod(depth)
    return next((n for n in counts if steps % (2 * n) == 0 and steps >= n * _LEAST_BLOCK), 1)


def shape_of_words(shape: Sequence[int]) -> tuple[int, ...]:
    *batch, depth, columns = shape
    return *batch, 1 + math.ceil(depth / 2), columns


def rounded_columns(matrices: Array, blocks: int) -> Array:
    """B, of shape (..., depth, columns), as int32 rows: the scales, then two codes a word."""
    *batch, depth, columns = matrices.shape
    parts = matrices.reshape(*batch, blocks, depth // blocks, columns)
    norms = np.sqrt(np.einsum("...ij,...ij->...j", parts, parts, dtype=np.float64).max(-2))
    peaks = np.maximum(matrices.max(-2), -matrices.min(-2))
    scales = np.maximum(norms / COLUMN_NORM, peaks / _LARGEST_CODE)
    scales = np.maximum(scales, _LEAST_COLUMN_SCALE).astype(FLOAT32)[..., None, :]
    words = np.zeros(shape_of_words(matrices.shape), INT32)
    words[..., :1, :] = scales.view(INT32)
    codes = words.view(SHORT)[..., 1:, :]
    codes[..., 0::2] = np.rint(matrices[..., 0::2, :] / scales)
    codes[..., : depth // 2, 1::2] = np.rint(matrices[..., 1::2, :] / scales)
    return words


@dataclass(frozen=True)
class RowFormat:
    """Where a row of A has its floats, and the code that rounds them.

    A rounded row is its codes side by side, a zero if their number is odd, and then its scale.
    """

    taps: tuple[int, ...]
    tap_strides: Dims
    run: int
    blocks: int  # if there are several, they are the first taps

    @staticmethod
    def of(taps: Sequence[int], tap_strides: Dims, run: int) -> "RowFormat":
        blocks = block_count((*taps, run))
        if taps or blocks == 1:
            return RowFormat(tuple(taps), tap_strides, run, blocks)
        return RowFormat((blocks,), (run // blocks,), run // blocks, blocks)

    @property
    def depth(self) -> int:
        return math.prod(self.taps) * self.run

    @property
    def pairs(self) -> int:
        return math.ceil(self.depth / 2)

    @property
    def pitch(self) -> int:
        """The int16 elements from one rounded row to the next."""
        return math.ceil(2 * (self.pairs + 1) / _PITCH) * _PITCH

    def row(self, rounded: Pointer, number: Index) -> Pointer:
        return rounded + number * self.pitch

    def scale(self, row: Pointer) -> Var:
        return row.k.reinterpret(row.load(2 * self.pairs, 2), FLOAT32)

    def round(self, k: Builder, a: Pointer, row: Pointer) -> None:
        """A NaN or an infinity makes the scale NaN, and so all the row's results."""
        squares = self._squares(k, a, None)
        scale = k.cell(k.apply("sqrt", squares) * (1 / ROW_NORM), FLOAT32)
        with k.when(~((squares > _SQUARES[0]) & (squares < _SQUARES[1]))):
            factor = k.select(squares < 1, *(k.var(each, FLOAT32) for each in _RESCALING))
            again = k.maximum(self._squares(k, a, factor), _LEAST_SQUARES)
            scale.set(k.apply("sqrt", again + again * 0) * (1 / ROW_NORM) / factor)

        factor = 1 / scale.get()
        for source, target, counts in self._vectors(k, 1):
            rounded = k.fma(a.load(source, k.lanes, counts[0]), factor, _ROUNDER)
            row.store(target, k.convert(k.reinterpret(rounded, INT32), SHORT), counts[0])
        if self.depth % 2:
            row.store(self.depth, k.var(0, SHORT))
        row.store(2 * self.pairs, k.reinterpret(scale.get(), SHORT))

    def _squares(self, k: Builder, a: Pointer, factor: Var | None) -> Var:
        """The largest of the blocks' sums of squares, or NaN if one of them is."""
        if self.blocks > 1:
            block = RowFormat(self.taps[1:], self.tap_strides[1:], self.run, blocks=1)
            largest = k.cell(0, FLOAT32)
            for number in k.range(self.blocks):
                own = block._squares(k, a + number * k.size(self.tap_strides[0]), factor)
                largest.set(functions.maximum(largest.get(), own))
            return largest.get()
        chains = 1 if factor is not None else min(math.ceil(self.run / k.lanes), _CHAINS)
        sums = [k.cell(0, FLOAT32, k.lanes) for _ in range(chains)]
        for source, _, counts in self._vectors(k, chains):
            for n, (count, total) in enumerate(zip(counts, sums, strict=False)):
                x = a.load(source + n * k.lanes, k.lanes, count)
                x = x if factor is None else x * factor
                total.set(k.fma(x, x, total.get()))
        first, *others = (total.get() for total in sums)
        return k.fold(sum(others, first), lambda x, y: x + y)

    def _vectors(self, k: Builder, together: int) -> Iterator[tuple[Var, Index, Sequence[Count]]]:
        """Covers a row, some vectors at a time: their place in A and in the depth, and lengths."""
        step = together * k.lanes
        whole, (vectors, rest) = self.run // step * step, divmod(self.run % step, k.lanes)
        for tap in k.nested([(0, extent) for extent in self.taps]):
            source, target = dot(k, tap, self.tap_strides), ravel([k.var(0), *tap], self.taps)
            for at in k.range(0, whole, step):
                yield source + at, target * self.run + at, [None] * together
            if last := [None] * vectors + [rest] * (rest > 0):
                yield source + whole, target * self.run + whole, last


@dataclass(frozen=True)
class RoundRows(Kernel):
    """Rounds all of A. An item does one row. The pointers are the rounded rows, and A."""

    batch: Grid  # where each A starts
    rows: Grid  # where each of its rows starts
    form: RowFormat

    def items(self, target: Target) -> Dim:
        return self.batch.size * self.rows.size

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        rounded, a = pointers
        matrix, row = unravel(item, [math.prod(map(k.size, self.rows.extents))])
        a += self.batch.offsets(k, matrix)[0] + self.rows.offsets(k, row)[0]
        self.form.round(k, a, self.form.row(rounded, item))
