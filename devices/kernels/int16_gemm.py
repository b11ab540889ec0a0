"""Float products that multiply 16-bit integers, two to a lane. `int16_rows.py` has the rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from flowengine.devices.kernels.gemm import Block, Gemm
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.int16_rows import RowFormat
from flowengine.devices.kernels.language import SHORT, Builder, Cell, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Member, Team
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
        tile = self.tile
        a_rows = [block.row(i) for i in range(tile.height)]
        sums = [[k.cell(0, INT32, k.lanes) for _ in tile.columns] for _ in a_rows]
        for pair in k.range(self.form.pairs):
            self._prefetch(k, block, pair)
            b_row = [block.b.load((pair + 1) * tile.width + j, k.lanes) for j in tile.columns]
            for a, row_sums in zip(a_rows, sums, strict=True):
                a_word = k.var(k.reinterpret(a.load(2 * pair, 2), INT32), lanes=k.lanes)
                for b_words, total in zip(b_row, row_sums, strict=True):
                    total.set(k.apply("dot_shorts", total.get(), a_word, b_words))

        b_scales = [k.reinterpret(block.b.load(j, k.lanes), FLOAT32) for j in tile.columns]
        return [
            [
                k.cell(k.convert(total.get(), FLOAT32) * b_scale * a_scale, FLOAT32, k.lanes)
                for total, b_scale in zip(row_sums, b_scales, strict=True)
            ]
            for row_sums, a_scale in zip(sums, map(self.form.scale, a_rows), strict=True)
        ]


@dataclass(frozen=True)
class RoundingGemm(Int16Gemm):
    """The same product of an A of floats, with no pass through memory to round it.

    An item rounds a block of rows into its thread's workspace, and multiplies that by all of B.
    """

    block_rows: int

    @property
    def can_be_shared(self) -> bool:
        return False

    def items(self, target: Target) -> Dim:
        return self.batch.size * ceil_div(self.rows.size, self.block_rows)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        a, b, *outputs = pointers
        tile, form = self.tile, self.form
        rows: Index = math.prod(map(k.size, self.rows.extents))
        matrix, number = unravel(item, [(rows + (self.block_rows - 1)) // self.block_rows])
        a_start, b_start = self.batch.offsets(k, matrix)
        first = number * self.block_rows
        count = k.minimum(rows - first, self.block_rows)

        rounded = k.workspace(self.block_rows * form.pitch, SHORT)
        for n in k.range(count):
            form.round(k, a + (a_start + self.rows.offsets(k, first + n)[0]), form.row(rounded, n))

        panels = (k.size(self.writer.width) + (tile.width - 1)) // tile.width
        row_tiles = (count + (tile.height - 1)) // tile.height
        fetches = math.ceil(tile.vectors * tile.height / self.block_rows) * (self.block_rows > 32)
        for panel, row_tile in k.nested([(0, panels), (0, row_tiles)]):
            top = row_tile * tile.height
            at = b + (b_start + panel * self._panel_depth(k) * tile.width)
            ahead = self._ahead(k, at, row_tile, max(fetches, 1))
            row = partial(form.row, rounded + top * form.pitch)
            block = Block(row, at, ahead, 0, 0, 0, fetches, Member(item, Team()))
            sums, height = self._multiply(k, block), k.minimum(count - top, tile.height)
            self._store(k, sums, outputs, matrix * rows + first + top, height, panel * tile.width)
