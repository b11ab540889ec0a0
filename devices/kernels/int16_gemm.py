"""Float products that multiply 16-bit integers, two to a lane. `int16_rows.py` has the rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from flowengine.devices.kernels.gemm import Block, Gemm
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.int16_rows import RowFormat
from flowengine.devices.kernels.language import SHORT, Builder, Cell, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.types import FLOAT32, INT32


@dataclass(frozen=True)
class Int16Gemm(Gemm):
    """The GEMM for rows that `RoundRows` has written. It replaces only `Gemm`'s inner loop."""

    form: RowFormat

    element_bytes: ClassVar[int] = 2

    rounds_to_int16 = True

    def _panel_depth(self, k: Builder) -> Index:
        return 1 + self.form.pairs

    def _multiply(self, k: Builder, block: Block) -> list[list[Cell]]:
        tile, form = self.tile, self.form
        a_rows = [block.row(block.top + i) for i in range(tile.height)]
        if form.blocks == 1:
            sums = self._sum_block(k, block, a_rows, 0)
        else:
            totals = k.array(FLOAT32, tile.height * tile.width)  # as the registers are all in use
            places = range(0, tile.height * tile.width, k.lanes)
            for place in places:
                totals.store(place, k.var(0, FLOAT32, k.lanes))
            for number in k.range(form.blocks):
                for place, x in zip(places, self._sum_block(k, block, a_rows, number), strict=True):
                    totals.store(place, totals.load(place, k.lanes) + x)
            sums = [totals.load(place, k.lanes) for place in places]

        b_scales = [k.reinterpret(block.b.load(j, k.lanes), FLOAT32) for j in tile.columns]
        each = iter(sums)
        return [
            [k.cell(next(each) * b_scale * a_scale, FLOAT32, k.lanes) for b_scale in b_scales]
            for a_scale in map(form.scale, a_rows)
        ]

    def _sum_block(
        self, k: Builder, block: Block, a_rows: Sequence[Pointer], number: Index
    ) -> list[Var]:
        """The tile's sums over one block of the depth, row by row, as floats."""
        tile, pairs = self.tile, self.form.pairs // self.form.blocks
        sums = [[k.cell(0, INT32, k.lanes) for _ in tile.columns] for _ in a_rows]
        for pair in k.range(number * pairs, (number + 1) * pairs):
            self._prefetch(k, block, pair)
            b_row = [block.b.load((pair + 1) * tile.width + j, k.lanes) for j in tile.columns]
            for a, row_sums in zip(a_rows, sums, strict=True):
                a_word = k.var(k.reinterpret(a.load(2 * pair, 2), INT32), lanes=k.lanes)
                for b_words, total in zip(b_row, row_sums, strict=True):
                    total.set(k.apply("dot_shorts", total.get(), a_word, b_words))
        return [k.convert(total.get(), FLOAT32) for row_sums in sums for total in row_sums]


@dataclass(frozen=True)
class RoundingGemm(Int16Gemm):
    """The same product of an A of floats, with no pass through memory to round it.

    An item rounds a block of rows into its thread's workspace, and multiplies that by all of B.
    """

    block_rows: int
    fetches: int  # lines of the next panel to prefetch at each step of the depth

    @property
    def can_be_shared(self) -> bool:
        return False

    def items(self, target: Target) -> Dim:
        return self.batch.size * ceil_div(self.rows.size, self.block_rows)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        a, b, *outputs = pointers
        rows: Index = math.prod(map(k.size, self.rows.extents))
        matrix, number = unravel(item, [(rows + (self.block_rows - 1)) // self.block_rows])
        a_start, b_start = self.batch.offsets(k, matrix)
        first = number * self.block_rows

        def a_row(n: Index) -> Pointer:
            return a + (a_start + self.rows.offsets(k, first + n)[0])

        count = k.minimum(rows - first, self.block_rows)
        self.emit_rows(k, a_row, b + b_start, outputs, matrix * rows + first, count, self.fetches)

    def emit_rows(
        self,
        k: Builder,
        a_row: Callable[[Index], Pointer],
        b: Pointer,
        outputs: Sequence[Pointer],
        first: Var,
        count: Var,
        fetches: int = 0,
    ) -> None:
        rounded = partial(self.form.row, k.workspace(self.block_rows * self.form.pitch, SHORT))
        for top in k.range(0, count, self.block_rows):
            rows = k.minimum(count - top, self.block_rows)
            for n in k.range(rows):
                self.form.round(k, a_row(top + n), rounded(n))
            super().emit_rows(k, rounded, b, outputs, first + top, rows, fetches)
