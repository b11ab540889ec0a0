"""One register-tiled matrix product, for MatMul and for convolution.

B is packed into panels as wide as a tile, so that a tile reads it as one stream. A is read in
place, through strides. That makes a convolution a matrix product without any copy: a row of A is
an output pixel, and its depth is the window's taps, each a contiguous run of channels.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from flowengine.devices.kernels.functions import length_of
from flowengine.devices.kernels.indexing import Grid, dot, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Cell, Count, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Member, Team
from flowengine.devices.kernels.tiles import GPU_STEPS, Tile, estimate
from flowengine.devices.kernels.writer import Row, Writer
from flowengine.ops.sizes import Dim, Dims, ceil_div, known_divisor, product

LINE = 16  # floats in a cache line
_FEW_ROWS = 64
_SHALLOW = 36  # a convolution of at most this depth is unrolled, as its loops would be too short
_SHORT_EPILOGUE = 12  # instructions. A longer one is not repeated for each vector of a tile
_TALLEST = 8  # each row of a tile holds a pointer in a general register
_TALLEST_IN_A_ROW = 16  # of pixels. A taller tile would take long to compile
_SPARE_REGISTERS = 4  # for an element of A, and for whatever else an inner loop needs
_SHORT_HEIGHTS = 1, 2, 4  # of the tiles for the last few rows. Each takes time to compile


def add_outer_product(
    k: Builder, sums: Sequence[Sequence[Cell]], column: Iterable[Pointer], row: Sequence[Var]
) -> None:
    """One step of a product's depth: adds a column of single elements times a row of vectors."""
    for pointer, row_sums in zip(column, sums, strict=True):
        element = k.var(pointer.load(), lanes=k.lanes)
        for vector, total in zip(row, row_sums, strict=True):
            total.set(k.fma(element, vector, total.get()))


def _counts(width: int, lanes: int) -> list[Count]:
    """How many lanes are real in each of the vectors that cover a row."""
    return [None if at + lanes <= width else width - at for at in range(0, width, lanes)]


class Block(NamedTuple):
    """The operands of one group of items, and where one item's tile lies in the group's block."""

    row: Callable[[Index], Pointer]  # of A. Those past the end repeat the last, and are not stored
    b: Pointer  # the panel
    ahead: Pointer  # a part of the next panel, to prefetch
    member: Index  # the item's number in its group
    top: Index  # its first row in the block
    left: Index  # its first column in the panel
    fetches: int  # lines to prefetch at each step of the depth
    team: Member  # of the items that share the tile's depth


@dataclass(frozen=True)
class Gemm(Kernel):
    """A batch of matrix products, in which each item computes one register tile of the result.

    The pointers are A, packed B, then the writer's.
    """

    tile: Tile
    batch: Grid  # where each A and each packed B starts
    rows: Grid  # where each row of an A starts
    taps: Dims  # the depth is these loops, with `tap_strides` in A,
    tap_strides: Dims
    run: Dim  # around one over contiguous elements
    writer: Writer

    element_bytes: ClassVar[int] = 4

    has_bounded_indices = True

    @property
    def group(self) -> int:
        return self.tile.members

    def lanes(self, target: Target) -> int:
        return self.tile.lanes

    def items(self, target: Target) -> Dim:
        row_tiles = ceil_div(self.rows.size, self.tile.rows)
        panels = ceil_div(self.writer.width, self.tile.width)
        return self.batch.size * row_tiles * panels * self.group

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        a, b, *outputs = pointers
        tile, width = self.tile, self.tile.width
        rows: Index = math.prod(map(k.size, self.rows.extents))
        depth = self._panel_depth(k)
        row_tiles = (rows + (tile.rows - 1)) // tile.rows
        panels = (k.size(self.writer.width) + (width - 1)) // width

        team = Member(item, Team(tile.splits, math.prod(tile.group)))
        number, member = unravel(team.task, [math.prod(tile.group)])
        is_alone = self.batch.size == 1  # which saves a division by a run-time count
        matrix, number = (k.var(0), number) if is_alone else unravel(number, [row_tiles * panels])
        down, across = unravel(member, [tile.group[1]])
        row_tile, panel = self._locate(k, number, row_tiles, panels)
        a_start, b_start = self.batch.offsets(k, matrix)
        first = row_tile * tile.rows

        def row(i: Index) -> Pointer:
            if known_divisor(self.rows.extents[-1]) % tile.rows == 0:  # no tile leaves its run
                step = k.size(self.rows.strides[0][-1])
                return a + (a_start + self.rows.offsets(k, first)[0]) + i * step
            return a + (a_start + self.rows.offsets(k, k.minimum(first + i, rows - 1))[0])

        b = replace(b, is_aligned=k.target.is_gpu) + (b_start + panel * depth * width)
        ahead = self._ahead(k, b, row_tile, self._fetches)
        fetches = self._fetches if self._block(k.target) > 1 else 0
        corner = down * tile.height, across * tile.lanes
        block = Block(row, b, ahead, member, *corner, fetches, team)

        top = first + block.top
        count = k.minimum(rows - top, tile.height)
        may_be_few = k.target.unrolls and not (isinstance(rows, int) or self.taps)
        sums = self._multiply_few(k, block, count) if may_be_few else self._multiply(k, block)
        for total in itertools.chain(*sums) if tile.splits > 1 else ():
            total.set(team.combine(total.get(), operator.add))
        with team.leading():
            is_ragged = known_divisor(self.rows.size) % tile.rows > 0
            corner = matrix * rows + top, panel * width + block.left
            self._store(k, sums, outputs, *corner, count, is_ragged)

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
        """Emits `count` rows of the result from row `first` on, inside one item on a CPU.

        `a_row` counts from there. It must also give something readable for the last tile's excess.
        """
        tile = self.tile
        panels = (k.size(self.writer.width) + (tile.width - 1)) // tile.width
        row_tiles = (count + (tile.height - 1)) // tile.height
        for panel, row_tile in k.nested([(0, panels), (0, row_tiles)]):
            top, at = row_tile * tile.height, b + panel * self._panel_depth(k) * tile.width
            ahead = self._ahead(k, at, row_tile, max(fetches, 1))
            block = Block(a_row, at, ahead, 0, top, 0, fetches, Member(top, Team()))
            sums, height = self._multiply(k, block), k.minimum(count - top, tile.height)
            self._store(k, sums, outputs, first + top, panel * tile.width, height, is_ragged=True)

    def emit_all(
        self, k: Builder, pointers: Sequence[Pointer], beside: Callable[[Var], None]
    ) -> None:
        """Emits the whole product inside one item of another kernel. All extents must be fixed.

        `beside` emits more work for each of the product's own items.
        """
        lanes, k.lanes = k.lanes, self.tile.lanes
        for item in k.range(k.size(self.items(k.target))):
            beside(item)
            self.emit(k, item, pointers)
        k.lanes = lanes

    def fitted_to_picture(self, target: Target) -> "Gemm":
        """For a convolution with one vector of filters, a tall tile that divides a row of pixels.

        Such a tile needs only one pointer into A, and loads once what its windows have in common.
        """
        width, tile = self.rows.extents[-1], self.tile
        if not (target.unrolls and self.taps and tile.vectors == 1 and isinstance(width, int)):
            return self
        tallest = min(target.registers - _SPARE_REGISTERS, _TALLEST_IN_A_ROW)
        heights = [n for n in range(_TALLEST - 1, tallest + 1) if width % n == 0]
        return replace(self, tile=replace(tile, height=max(heights, default=tile.height)))

    @property
    def can_be_shared(self) -> bool:
        """Whether it is one plain product, in which only the rows can differ between requests."""
        is_fixed = isinstance(self.run, int) and isinstance(self.writer.width, int)
        return is_fixed and self.batch.size == 1 and not self.taps

    def shared_height(self, target: Target) -> int:
        """A tile that was chosen for a fixed few rows is too short for those of many requests."""
        tile = self.tile
        if not isinstance(self.rows.size, int):
            return tile.height
        tallest = (target.registers - _SPARE_REGISTERS) // tile.vectors - 1
        return max(tile.height, min(tallest, _TALLEST))

    def emit_shared(
        self,
        k: Builder,
        item: Var,
        rows: Var,
        enter: Callable[[Var], tuple[Sequence[Pointer], Var]],
    ) -> None:
        """One tile of a product whose `rows` come from several requests, which have the same B.

        `enter` gives `k` the sizes of the request that a row is from. It returns that request's
        pointers, and the row's number there. The items take the panels in turn.
        """
        tile = replace(self.tile, height=self.shared_height(k.target))
        product, tiles = replace(self, tile=tile), (rows + (tile.height - 1)) // tile.height
        panel, row_tile = unravel(item, [tiles])
        top = row_tile * tile.height
        count = k.minimum(rows - top, tile.height)

        def a_row(i: Index) -> Pointer:
            (a, *_), number = enter(k.minimum(top + i, rows - 1))
            return a + self.rows.offsets(k, number)[0]

        def result_row(i: Var) -> Row:
            (_, _, *outputs), number = enter(top + i)
            return self.writer.row(k, outputs, number)

        (_, b, *_), _ = enter(top)
        b += panel * self._panel_depth(k) * tile.width
        ahead = self._ahead(k, b, row_tile, fetches=1)  # more are slower, even for two row tiles
        block = Block(
            a_row, b, ahead, member=0, top=0, left=0, fetches=1, team=Member(item, Team())
        )
        sums = product._multiply_few(k, block, count)
        product._store_by_rows(k, sums, result_row, count, panel * tile.width)

    def _ahead(self, k: Builder, panel: Pointer, row_tile: Var, fetches: int) -> Pointer:
        """While the row tiles use a panel, they take turns to fetch a part of the next."""
        depth, width = self._panel_depth(k), self.tile.width
        shares = math.ceil(width / LINE / fetches)
        return panel + depth * width + row_tile % shares * depth * (LINE * fetches)

    def _panel_depth(self, k: Builder) -> Index:
        return math.prod(map(k.size, (*self.taps, self.run)))

    @property
    def _fetches(self) -> int:
        """Lines to prefetch at each step of the depth, so that the row tiles cover a panel."""
        row_tiles = math.ceil(estimate(self.rows.size) / self.tile.rows)
        return math.ceil(max(self.tile.width // LINE, 1) / max(row_tiles, 1))

    def _block(self, target: Target) -> int:
        """How many row tiles share a panel before the next panel is started.

        If B stays in the cache, A streams past it. Otherwise a block of A stays, and B streams.
        With few rows B streams too, since they are done before it has arrived.
        """
        depth = self.element_bytes * estimate(product(self.taps) * self.run)
        is_small = depth * estimate(self.writer.width) <= target.cache_bytes
        if (is_small and estimate(self.rows.size) > _FEW_ROWS) or not target.cache_bytes:
            return 1
        # Neighbouring windows overlap, so a row of A adds about one run to what is cached.
        tile_bytes = self.element_bytes * estimate(self.run) * self.tile.rows
        return max(target.cache_bytes // max(tile_bytes, 1), 1)

    def _locate(self, k: Builder, tile: Var, row_tiles: Index, panels: Index) -> list[Var]:
        """The row tile and panel of a tile, in the order: blocks, panels, row tiles."""
        block = self._block(k.target)
        if block == 1:
            return unravel(tile, [panels])
        number, within = unravel(tile, [block * panels])
        panel, row_tile = unravel(within, [k.minimum(row_tiles - number * block, block)])
        return [number * block + row_tile, panel]

    def _multiply_few(self, k: Builder, block: Block, count: Var) -> list[list[Cell]]:
        """The tile's sums, of which only the first `count` rows are wanted.

        An open number of rows may be very few, as in a decoder's step. On a CPU those take a
        shorter tile, on the same panel. A row's sum has the same order in tiles of any height.
        """
        tile, dtype = self.tile, self.writer.formula.inputs[0]
        sums = [[k.cell(0, dtype, k.lanes) for _ in tile.columns] for _ in range(tile.height)]
        heights = [height for height in _SHORT_HEIGHTS if height < tile.height]
        for shorter, height in itertools.pairwise([0, *heights, tile.height]):
            with k.when((count > shorter) & (count <= height)):
                found = replace(self, tile=replace(tile, height=height))._multiply(k, block)
                totals = itertools.chain(*sums[:height])
                for total, each in zip(totals, itertools.chain(*found), strict=True):
                    total.set(each.get())
        return sums

    def _multiply(self, k: Builder, block: Block) -> list[list[Cell]]:
        a_rows = [block.row(block.top + i) for i in range(self.tile.height)]
        sums = [[k.cell(0, block.b.dtype, k.lanes) for _ in self.tile.columns] for _ in a_rows]
        for a_offset, step, count in self._steps(k, block.team):
            self._prefetch(k, block, step)
            b_row = block.b + (step * self.tile.width + block.left)
            a_column = [row + a_offset for row in a_rows]
            for n in range(count):
                self._add_products(k, sums, [a + n for a in a_column], b_row + n * self.tile.width)
        return sums

    def _steps(self, k: Builder, team: Member) -> Iterator[tuple[Index, Index, int]]:
        """Loops over the depth: a step's place in a row of A, its number, and how many to take."""
        extents = [k.size(extent) for extent in (*self.taps, self.run)]
        fixed = [extent for extent in extents if isinstance(extent, int)]
        if (
            k.target.unrolls
            and self.taps
            and len(fixed) == len(extents)
            and math.prod(fixed) <= _SHALLOW
        ):
            strides = [*map(k.size, self.tap_strides), 1]
            for step, place in enumerate(itertools.product(*map(range, fixed))):
                yield sum(map(operator.mul, place, strides)), step, 1
            return
        depth = k.cell(0)
        for tap in k.nested([(0, extent) for extent in extents[:-1]]):
            a_offset, done = dot(k, tap, self.tap_strides), depth.get()
            for i, count in team.rounds(extents[-1], GPU_STEPS if k.target.is_gpu else 1):
                yield a_offset + i, done + i, count
            depth.set(done + extents[-1])

    def _prefetch(self, k: Builder, block: Block, step: Index) -> None:
        """Prefetches a part of the next panel of B.

        A product of one row has no arithmetic to hide that behind, and is 15% faster without it.
        """
        for line in range(block.fetches if self.tile.height > 1 else 0):
            k.prefetch(block.ahead + (step * block.fetches + line) * LINE)

    def _add_products(
        self, k: Builder, sums: Sequence[Sequence[Cell]], a_column: Sequence[Pointer], b: Pointer
    ) -> None:
        """One step of the depth."""
        b_row = [b.load(j, k.lanes) for j in self.tile.columns]
        add_outer_product(k, sums, a_column, b_row)

    def _store(
        self,
        k: Builder,
        sums: Sequence[Sequence[Cell]],
        outputs: Sequence[Pointer],
        top: Var,
        left: Var,
        rows: Var,
        is_ragged: bool,
    ) -> None:
        """Stores the sums. A full tile with a short epilogue goes straight from the registers.

        Unless the result `is_ragged`, every tile has all its rows.
        """
        tile, columns = self.tile, k.size(self.writer.width)

        def result_row(i: Index) -> Row:
            return self.writer.row(k, outputs, top + i)

        if k.target.is_gpu:
            return self._store_by_shifting(k, sums, result_row, rows, left)
        if not k.target.unrolls or length_of(self.writer.formula) > _SHORT_EPILOGUE:
            return self._store_by_rows(k, sums, result_row, rows, left)
        width = columns if isinstance(columns, int) and 0 < columns < tile.width else tile.width
        is_whole = (left + width <= columns) & rows.equals(tile.height)
        with k.when(is_whole):
            for i, row_sums in enumerate(sums):
                row = result_row(i)
                for j, count in enumerate(_counts(width, k.lanes)):
                    row.write(left + j * k.lanes, count, row_sums[j].get())
        if is_ragged or known_divisor(self.writer.width) % width:
            with k.when(~is_whole):
                self._store_by_rows(k, sums, result_row, rows, left)

    def _store_by_shifting(
        self,
        k: Builder,
        sums: Sequence[Sequence[Cell]],
        result_row: Callable[[Var], Row],
        rows: Var,
        left: Var,
    ) -> None:
        """Stores the first row and moves the others up, since a GPU's arrays are in slow memory."""
        for i in k.range(rows):
            row = result_row(i)
            for offset, total in zip(self.tile.columns, sums[0], strict=True):
                for count in k.vector_at(left + offset, k.size(self.writer.width)):
                    row.write(left + offset, count, total.get())
            for upper, lower in itertools.pairwise(sums):
                for total, below in zip(upper, lower, strict=True):
                    total.set(below.get())

    def _store_by_rows(
        self,
        k: Builder,
        sums: Sequence[Sequence[Cell]],
        result_row: Callable[[Var], Row],
        rows: Var,
        left: Var,
    ) -> None:
        """Stores the sums through a private array, so the epilogue is emitted for only one row."""
        tile, columns = self.tile, k.size(self.writer.width)
        spilled = k.array(self.writer.formula.inputs[0], tile.height * tile.vectors * k.lanes)
        for position, total in enumerate(itertools.chain(*sums)):
            spilled.store(position * k.lanes, total.get())

        def result(i: Var, j: Index) -> Var:
            return spilled.load((i * tile.vectors + j) * k.lanes, k.lanes)

        whole = left + (tile.columns[-1] + k.lanes) <= columns
        with k.when(whole):
            for i in k.range(rows):
                row = result_row(i)
                for j, offset in enumerate(tile.columns):
                    row.write(left + offset, None, result(i, j))
        if isinstance(columns, int) and columns % tile.width and k.target.unrolls:
            with k.when(~whole):
                for i in k.range(rows):
                    row = result_row(i)
                    for j, count in enumerate(_counts(columns % tile.width, k.lanes)):
                        row.write(left + j * k.lanes, count, result(i, j))
        elif columns % tile.width != 0:
            with k.when(~whole):
                for i, vector in k.nested([(0, rows), (0, tile.vectors)]):
                    row = result_row(i)
                    column = left + vector * tile.columns.step
                    for count in k.vector_at(column, columns):
                        row.write(column, count, result(i, vector))
