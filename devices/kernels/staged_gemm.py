"""The matrix product for GPUs with fast local memory.

A group copies a few steps of the depth, of both its A rows and its B panel, into local memory. Each
element is then read from global memory once a group, not once an item.
"""

import math
from dataclasses import dataclass

from flowengine.devices.kernels.gemm import Block, Gemm
from flowengine.devices.kernels.indexing import dot, unravel
from flowengine.devices.kernels.language import Builder, Cell, Index, Pointer, Var
from flowengine.devices.kernels.tiles import GPU_STEPS, Tile

_SKEW = 4  # padding between the steps of staged A, so that they start in different memory banks


def local_bytes(tile: Tile) -> int:
    if tile.splits > 1:  # a vector of sums for each item
        return 4 * tile.members * tile.lanes
    return 4 * tile.staging * (tile.rows + _SKEW + tile.width)


@dataclass(frozen=True)
class StagedGemm(Gemm):
    """A GEMM that reads its operands through local memory. It replaces only `Gemm`'s inner loop.

    The size of a group must be a multiple of the tile's `staging`.
    """

    def _multiply(self, k: Builder, block: Block) -> list[list[Cell]]:
        tile, run, dtype = self.tile, k.size(self.run), block.b.dtype
        pitch = tile.rows + _SKEW
        a_local = k.local_array(dtype, tile.staging * pitch)  # transposed: a step's rows are a run
        b_local = k.local_array(dtype, tile.staging * tile.width)

        # Neighbouring items fetch neighbouring steps of one row of A, and then take further rows.
        first_row, step = unravel(k.var(block.member), [tile.staging])
        rows = [first_row + n for n in range(0, tile.rows, tile.members // tile.staging)]
        sources = [block.row(row) + step for row in rows]

        sums = [[k.cell(0, dtype, k.lanes) for _ in tile.columns] for _ in range(tile.height)]
        depth = k.cell(0)
        for tap in k.nested([(0, k.size(extent)) for extent in self.taps]):
            a_offset, done = dot(k, tap, self.tap_strides), depth.get()
            for start in k.range(0, run, tile.staging):
                is_even = isinstance(run, int) and run % tile.staging == 0
                steps = tile.staging if is_even else k.minimum(run - start, tile.staging)
                for row, source in zip(rows, sources, strict=True):
                    with k.when((step < steps) & (row < tile.rows)):
                        a_local.store(step * pitch + row, source.load(a_offset + start))
                self._stage_b(k, block, block.b + (done + start) * tile.width, b_local, steps)
                k.barrier()
                for i, count in block.team.rounds(steps, tile.staging if is_even else GPU_STEPS):
                    a = a_local + (i * pitch + block.top)
                    b = b_local + (i * tile.width + block.left)
                    for n in range(count):
                        a_column = [a + (n * pitch + row) for row in range(tile.height)]
                        self._add_products(k, sums, a_column, b + n * tile.width)
                k.barrier()
            depth.set(done + run)
        return sums

    def _stage_b(
        self, k: Builder, block: Block, source: Pointer, target: Pointer, steps: Index
    ) -> None:
        """Copies the panel's next steps, which are contiguous, into local memory."""
        stride = self.tile.members * k.lanes
        for turn in range(math.ceil(self.tile.staging * self.tile.width / stride)):
            at: Var = k.var(block.member) * k.lanes + turn * stride
            with k.when(at < steps * self.tile.width):
                target.store(at, source.load(at, k.lanes))
