"""One register-tiled matrix product, for MatMul and for convolution.

B is packed into panels as wide as a tile, so that a tile reads it as one stream. A is read in
place, through strides. That makes a convolution a matrix product without any copy: a row of A is
an output pixel, and its depth is the window's taps, each a contiguous run of channels.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from flowengine.devices.buffers import Buffer
from flowengine.devices.kernels.indexing import Grid, dot, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Cell, Index, Pointer, Target, Var
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.sizes import Dim, Dims, ceil_div, known_divisor, product
from flowengine.ops.types import Array

_MAX_HEIGHT = 8  # each row of a tile holds a pointer in a general register
_MAX_VECTORS = 4
_BUSY_ACCUMULATORS = 8  # with fewer, a multiply-add waits for the one before
_LOAD_COST = 0.25  # relative to a multiply-add
_TYPICAL_EXTENT = 128  # stands in for an extent about which too little is known
LINE = 16  # floats in a cache line


@dataclass(frozen=True)
class Tile:
    height: int
    width: int

    @staticmethod
    def choose(
        target: Target, rows: Dim, columns: Dim, width: int | None, extra: int = 0
    ) -> "Tile":
        """The tile that covers the result in the fewest cycles, counting what hangs over.

        `width` may be settled already. Each row has `extra` accumulators besides its columns'.
        """
        m, n = _estimate(rows), _estimate(columns)

        def cycles(shape: tuple[int, int]) -> float:
            height, vectors = shape
            tiles = math.ceil(m / height) * math.ceil(n / (vectors * target.lanes))
            loads = height + vectors
            return tiles * (
                max(height * (vectors + extra), _BUSY_ACCUMULATORS) + _LOAD_COST * loads
            )

        choices = [width // target.lanes] if width else range(1, _MAX_VECTORS + 1)
        shapes = itertools.product(range(1, _MAX_HEIGHT + 1), choices)
        height, vectors = min(
            ((h, v) for h, v in shapes if h * (v + extra) + v < target.registers), key=cycles
        )
        return Tile(height, vectors * target.lanes)


def _estimate(extent: Dim) -> int:
    divisor = known_divisor(extent)
    return divisor if isinstance(extent, int) or divisor >= _MAX_HEIGHT else _TYPICAL_EXTENT


def pack(matrices: Array, width: int) -> Array:
    """From (..., depth, columns) to (..., panels, depth, width), with the last panel padded."""
    *batch, depth, columns = matrices.shape
    shape = (*batch, math.ceil(columns / width), depth, width)
    packed = Buffer.on_host(math.prod(shape) * matrices.itemsize).array(0, shape, matrices.dtype)
    packed[..., -1, :, :] = 0
    for panel, start in enumerate(range(0, columns, width)):
        part = matrices[..., start : start + width]
        packed[..., panel, :, : part.shape[-1]] = part
    return packed


@dataclass(frozen=True)
class Pack(Kernel):
    """`pack`, for a B that is not constant. An item is a row of B."""

    matrices: Dim
    depth: Dim
    columns: Dim
    width: int

    def items(self, target: Target) -> Dim:
        return self.matrices * self.depth

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        packed, b = pointers
        depth, columns = k.size(self.depth), k.size(self.columns)
        padded = (columns + (self.width - 1)) // self.width * self.width
        matrix, row = unravel(item, [depth])
        packed += matrix * padded * depth + row * self.width

        def store(column: Var, vector: Var) -> None:
            packed.store(column // self.width * self.width * depth + column % self.width, vector)

        for column, count in k.vectors(columns):
            store(column, b.load(item * columns + column, k.lanes, count))
        for column in k.range((columns + (k.lanes - 1)) // k.lanes * k.lanes, padded, k.lanes):
            store(column, k.var(0, b.dtype, k.lanes))


@dataclass(frozen=True)
class Gemm(Kernel):
    """A batch of products. An item is one tile. The pointers are A, packed B, then the writer's."""

    tile: Tile
    batch: Grid  # where each A and each packed B starts
    rows: Grid  # where each row of an A starts
    taps: Dims  # the depth is these loops, with `tap_strides` in A,
    tap_strides: Dims
    run: Dim  # around one over contiguous elements
    writer: Writer

    element_bytes: ClassVar[int] = 4

    def items(self, target: Target) -> Dim:
        row_tiles = ceil_div(self.rows.size, self.tile.height)
        return self.batch.size * row_tiles * ceil_div(self.writer.width, self.tile.width)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        a, b, *outputs = pointers
        height, width = self.tile.height, self.tile.width
        rows: Index = math.prod(map(k.size, self.rows.extents))
        depth = self._panel_depth(k)
        row_tiles = (rows + (height - 1)) // height
        panels = (k.size(self.writer.width) + (width - 1)) // width

        matrix, tile = unravel(item, [row_tiles * panels])
        row_tile, panel = self._locate(k, tile, row_tiles, panels)
        a_start, b_start = self.batch.offsets(k, matrix)
        top = row_tile * height
        # Rows past the end repeat the last one, and are not stored.
        starts = [self.rows.offsets(k, k.minimum(top + i, rows - 1))[0] for i in range(height)]
        b += b_start + panel * depth * width
        # While a block's tiles use this panel, they take turns to fetch a part of the next.
        turns = max(width // LINE, 1)
        ahead = b + depth * width + row_tile % turns * depth * LINE

        sums = self._multiply(k, [a + (a_start + start) for start in starts], b, ahead)
        self._store(k, sums, outputs, matrix * rows + top, k.minimum(rows - top, height), panel)

    def _panel_depth(self, k: Builder) -> Index:
        return math.prod(map(k.size, (*self.taps, self.run)))

    def _block(self, target: Target) -> int:
        """How many row tiles share a panel before the next panel is started.

        If B stays in the cache, A streams past it. Otherwise a block of A stays, and B streams.
        """
        depth = self.element_bytes * _estimate(product(self.taps) * self.run)
        if depth * _estimate(self.writer.width) <= target.cache_bytes or not target.cache_bytes:
            return 1
        # Neighbouring windows overlap, so a row of A adds about one run to what is cached.
        tile_bytes = self.element_bytes * _estimate(self.run) * self.tile.height
        return max(target.cache_bytes // tile_bytes, 1)

    def _locate(self, k: Builder, tile: Var, row_tiles: Index, panels: Index) -> list[Var]:
        """The row tile and panel of a tile, in the order: blocks, panels, row tiles."""
        block = self._block(k.target)
        if block == 1:
            return unravel(tile, [panels])
        number, within = unravel(tile, [block * panels])
        panel, row_tile = unravel(within, [k.minimum(row_tiles - number * block, block)])
        return [number * block + row_tile, panel]

    def _multiply(
        self, k: Builder, a_rows: Sequence[Pointer], b: Pointer, ahead: Pointer
    ) -> list[list[Cell]]:
        columns = range(0, self.tile.width, k.lanes)
        sums = [[k.cell(0, b.dtype, k.lanes) for _ in columns] for _ in a_rows]
        depth = k.cell(0)
        for tap in k.nested([(0, k.size(extent)) for extent in self.taps]):
            a_offset, done = dot(k, tap, self.tap_strides), depth.get()
            for i in k.range(k.size(self.run)):
                b_row = [b.load((done + i) * self.tile.width + j, k.lanes) for j in columns]
                if self._block(k.target) > 1:
                    k.prefetch(ahead + (done + i) * LINE)
                for a_row, row_sums in zip(a_rows, sums, strict=True):
                    a_element = k.var(a_row.load(a_offset + i), lanes=k.lanes)
                    for b_vector, total in zip(b_row, row_sums, strict=True):
                        total.set(k.fma(a_element, b_vector, total.get()))
            depth.set(done + k.size(self.run))
        return sums

    def _store(
        self,
        k: Builder,
        sums: Sequence[Sequence[Cell]],
        outputs: Sequence[Pointer],
        top: Var,
        rows: Var,
        panel: Var,
    ) -> None:
        """The sums pass through memory, so that the epilogue is emitted for just one row."""
        width, columns = self.tile.width, k.size(self.writer.width)
        spilled = k.array(self.writer.formula.inputs[0], self.tile.height * width)
        for position, total in enumerate(itertools.chain(*sums)):
            spilled.store(position * k.lanes, total.get())

        left = panel * width
        whole = left + width <= columns
        with k.when(whole):
            for i in k.range(rows):
                row = self.writer.row(k, outputs, top + i)
                for j in range(0, width, k.lanes):
                    row.write(left + j, None, spilled.load(i * width + j, k.lanes))
        if columns % width != 0:
            with k.when(~whole):
                for i in k.range(rows):
                    row = self.writer.row(k, outputs, top + i)
                    for at, count in k.vectors(columns % width):
                        row.write(left + at, count, spilled.load(i * width + at, k.lanes))
