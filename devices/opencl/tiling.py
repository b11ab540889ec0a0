"""Which tiles an OpenCL device may use for a matrix product, and which it is likely to run best."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from flowengine.devices.kernels.staged_gemm import local_bytes
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import GPU_STEPS, Product, Tile, core_tiles, estimate
from flowengine.ops.types import is_byte

Kind: TypeAlias = Literal["cpu", "integrated", "discrete"]

# Mobile and integrated GPUs have few registers, and local memory that is no faster than the cache.
_DIRECT = (
    *(Tile(4, 1, 4, group) for group in ((8, 8), (16, 4), (4, 16), (32, 2))),
    *(Tile(4, 2, 4, group) for group in ((8, 8), (16, 4))),
    Tile(4, 1, 4, (4, 4)),
    Tile(4, 1, 4),  # fits any device
)
_STAGED = (
    Tile(8, 2, 4, (16, 16), 8),
    Tile(8, 1, 4, (16, 16), 8),
    *(Tile(4, 1, 4, group, 16) for group in ((16, 16), (16, 8), (8, 8))),
)
# For products with too few results to give a GPU its items.
_SPLIT = (
    Tile(4, 1, 4, (4, 16), splits=4),
    Tile(4, 1, 4, (1, 16), splits=16),
)
# These use each element of B only once, and so wait for memory.
_ONE_ROW = (
    Tile(1, 1, 4, (1, 64)),
    Tile(1, 1, 4, (1, 16), splits=16),
    Tile(1, 1, 4, (1, 4), splits=64),
)
# Tried only by `flowengine tune`, since they win on only some devices.
_FOR_TUNING = (
    Tile(2, 1, 4, (4, 16)),
    Tile(2, 1, 4, (8, 16), 16),
    Tile(4, 1, 4, (32, 4), 16),
    Tile(8, 1, 4, (8, 8)),
    Tile(8, 2, 4, (8, 8)),
    Tile(4, 1, 8, (8, 8)),
    Tile(2, 1, 16, (16, 4)),
    Tile(8, 2, 4, (16, 16), 16),
    Tile(8, 2, 4, (16, 8), 8),
    Tile(8, 2, 4, (8, 8), 8),
    Tile(4, 2, 4, (16, 16), 16),
    Tile(4, 1, 4, (16, 16), 32),
)
GPU_TILES = _DIRECT + _STAGED + _SPLIT + _ONE_ROW + _FOR_TUNING

_BUSY_ITEMS = 128  # with fewer resident, a compute unit waits for memory
_MOST_SPLIT_ITEMS = 512  # for each unit. A product with more has no need to split its depth
_GLOBAL_LOAD, _LOCAL_LOAD = 2.0, 0.5  # the cost of an element, relative to a multiply-add
_COMBINING_STEPS = 16  # of the depth, that take as long as it takes a team to add up its sums


@dataclass(frozen=True)
class Tiling:
    """An OpenCL device's limits, and the ranking of GEMM tiles that follows from them."""

    kind: Kind
    target: Target
    units: int
    max_group: int  # work items
    local_memory: int  # bytes

    def limited_to(self, max_group: int) -> "Tiling":
        target = replace(self.target, team=min(self.target.team, max_group))
        return replace(self, target=target, max_group=max_group)

    def defaults(self, product: Product) -> list[Tile]:
        """The tiles to use where none has been tuned, best first."""
        if self.kind == "cpu":
            return list(core_tiles(self.target, product))
        tiles = _DIRECT + _STAGED * (self.kind == "discrete") + _SPLIT
        ranked = self._ranked(product, tiles + _ONE_ROW * (estimate(product.rows) < 4))
        most = _MOST_SPLIT_ITEMS * self.units
        return [t for t in ranked if t.splits == 1 or product.blocks(t) * t.members <= most]

    def candidates(self, product: Product) -> list[Tile]:
        """All the tiles that the tuner may try on the device, the most promising first."""
        if self.kind == "cpu":
            narrower = [lanes for lanes in (8, 4) if lanes < self.target.lanes]
            return list(core_tiles(self.target, product, tuple(narrower)))
        return self._ranked(product, GPU_TILES)

    def _ranked(self, product: Product, tiles: tuple[Tile, ...]) -> list[Tile]:
        def fits(tile: Tile) -> bool:
            if tile.staging and (is_byte(product.dtype) or product.b_format):
                return False
            return tile.members <= self.max_group and local_bytes(tile) <= self.local_memory

        def steps(tile: Tile) -> int:
            """A team shares each contiguous run of the depth, a few steps at a time."""
            *taps, run = map(estimate, product.depth)
            if tile.splits == 1:
                return math.prod(taps) * run
            share = math.ceil(run / (tile.splits * GPU_STEPS)) * GPU_STEPS
            return math.prod(taps) * share + _COMBINING_STEPS

        def time(tile: Tile) -> float:
            """Each unit runs its share of the groups, padded to whole subgroups."""
            items = math.ceil(product.blocks(tile) / self.units) * max(tile.members, 32)
            width = tile.vectors * tile.lanes
            loading = _GLOBAL_LOAD * (tile.height + width)
            if tile.staging:
                shared = _GLOBAL_LOAD * (tile.rows + tile.width) / tile.members
                loading = shared + _LOCAL_LOAD * (tile.height + width)
            return max(items, _BUSY_ITEMS) * (tile.height * width + loading) * steps(tile)

        return sorted(filter(fits, tiles), key=lambda tile: (time(tile), -tile.members))
