"""How a matrix product is cut into tiles, and the tiles that suit a CPU core."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, Dims, Size, known_divisor, map_sizes
from flowengine.ops.types import FLOAT32, DType, format_shape, is_byte
from flowengine.ops.weight_formats import Blocks, WeightFormat

GPU_STEPS = 8  # of the depth in one round of a GPU's loop, which share their addresses
_MAX_HEIGHT = 8  # each row of a tile holds a pointer in a general register
_MAX_VECTORS = 4
_BUSY_ACCUMULATORS = 8  # with fewer, a multiply-add waits for the one before
_LOAD_COST = 0.25  # relative to a multiply-add
_UNPACKING_COST = 1.5  # of a vector of weights, likewise
_UNPACKING_REGISTERS = 2
_SHORT_PRODUCT_REGISTERS = 16  # in which plain NEON has products on their way to the sums
_TYPICAL_EXTENT = 128  # stands in for an extent about which too little is known


@dataclass(frozen=True)
class Tile:
    """A GEMM's blocking: each work item keeps `height` rows of `vectors` vectors in registers.

    A `group` of items, so many down and so many across, covers a block of the result. With
    `staging`, they load that many steps of the depth into local memory together. With `splits`,
    each tile has a team of so many items, which share the depth.
    """

    height: int
    vectors: int
    lanes: int
    group: tuple[int, int] = (1, 1)
    staging: int = 0
    splits: int = 1

    @property
    def members(self) -> int:
        return self.group[0] * self.group[1] * self.splits

    @property
    def rows(self) -> int:
        """The rows in the group's block."""
        return self.height * self.group[0]

    @property
    def width(self) -> int:
        """The columns in the group's block, and so in a panel of B."""
        return self.vectors * self.lanes * self.group[1]

    @property
    def columns(self) -> range:
        """Where an item's vectors start. They alternate with its neighbours', to coalesce loads."""
        return range(0, self.width, self.lanes * self.group[1])

    def __str__(self) -> str:
        group = f" in groups of {self.group[0]}x{self.group[1]}" if self.members > 1 else ""
        staging = f", staging {self.staging}" if self.staging else ""
        splits = f", split {self.splits}" if self.splits > 1 else ""
        return f"{self.height}x{self.vectors}x{self.lanes}{group}{staging}{splits}"


@dataclass(frozen=True)
class Product:
    """The shape and type of a matrix product: everything that the choice of a tile depends on."""

    dtype: DType  # in which B is stored
    batch: Dim
    rows: Dim
    depth: Dims  # a convolution's taps, then the contiguous run
    columns: Dim
    sums_rows: bool = False  # whether each row needs one more accumulator
    b_format: WeightFormat | None = None

    def blocks(self, tile: Tile) -> int:
        """Roughly how many groups it takes."""
        batch, rows, columns = self._extents
        return batch * math.ceil(rows / tile.rows) * math.ceil(columns / tile.width)

    @cached_property
    def _extents(self) -> tuple[int, int, int]:
        return known_divisor(self.batch), estimate(self.rows), estimate(self.columns)

    @property
    def key(self) -> str:
        """The product as text for the tuning file, without the model's own names for open axes."""
        return str(map_sizes(self, lambda size: known_divisor(size) * Size.named("n")))

    def __str__(self) -> str:
        extents = format_shape((self.batch, self.rows, self.columns))
        text = f"{self.dtype}{'+' * self.sums_rows}{extents} over {format_shape(self.depth)}"
        return f"{text}, {self.b_format}" if self.b_format else text


# The tiles that can compute a product, best first.
Tiler: TypeAlias = Callable[[Product], Iterable[Tile]]


@lru_cache(maxsize=1024)  # a model has the same few products in many layers
def core_tiles(target: Target, product: Product, widths: tuple[int, ...] = ()) -> tuple[Tile, ...]:
    """The tiles that fit a CPU core's registers, fastest first by their estimated cycles.

    The estimate counts the work wasted where a tile overhangs the result. `widths` are lane counts
    to consider besides the target's own.
    """
    registers = target.registers
    if is_byte(product.dtype):  # without a dot product, both operands are held in pieces
        registers -= 1 if target.byte_dot else 5
    if product.dtype == np.int16:  # without VNNI, a register holds products on their way to a sum
        registers -= not target.byte_dot
    holds_rows = is_byte(product.dtype) and target.is_neon  # a vector of each row of A
    row_step = 2 if holds_rows and target.byte_dot == "smmla" else 1

    # Weights in blocks are unpacked from one more register for each vector, with a few constants.
    unpacks = isinstance(product.b_format, Blocks)
    registers -= _UNPACKING_REGISTERS * unpacks
    rounds_a = isinstance(product.b_format, Blocks) and product.b_format.quantizes_input
    if target.byte_dot == "smull" and (holds_rows or rounds_a):
        registers -= _SHORT_PRODUCT_REGISTERS

    def accumulators(tile: Tile) -> int:
        return math.ceil(tile.height / row_step) * row_step * (tile.vectors + product.sums_rows)

    def cycles(tile: Tile) -> float:
        # A lone row would wait for each of its sums, if its panel had only one vector.
        unpacking = _UNPACKING_COST * max(tile.vectors, 2) * unpacks
        return product.blocks(tile) * (step_cycles(target, tile, accumulators(tile)) + unpacking)

    def fits(tile: Tile) -> bool:
        operands = tile.vectors * (1 + unpacks) + tile.height * holds_rows
        return accumulators(tile) + operands < registers

    widths = (
        (*widths, target.lanes // 2)
        if target.pairs_halves and product.dtype.kind == "f"
        else widths
    )
    shapes = itertools.product(range(1, _MAX_HEIGHT + 1), range(1, _MAX_VECTORS + 1))
    own = target.lanes_for(product.columns) if product.dtype == FLOAT32 else target.lanes
    tiles = [Tile(*shape, n) for n, shape in itertools.product((own, *widths), shapes)]
    return tuple(sorted(filter(fits, tiles), key=cycles))


def step_cycles(target: Target, tile: Tile, accumulators: int) -> float:
    """A tile's time for one step of the depth, in multiply-adds of whole vectors."""
    share = 0.5 if target.pairs_halves and tile.lanes < target.lanes else 1
    busy = max(accumulators, _BUSY_ACCUMULATORS) * share
    return busy + _LOAD_COST * (tile.height + tile.vectors)


def estimate(extent: Dim) -> int:
    """A number to plan with, for an extent that may not be known until run time."""
    divisor = known_divisor(extent)
    return divisor if isinstance(extent, int) or divisor >= _MAX_HEIGHT else _TYPICAL_EXTENT
