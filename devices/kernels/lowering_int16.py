"""Decides whether a float product gains from 16-bit integers, and where its rows are rounded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flowengine.devices.kernels.indexing import Grid, strides_of
from flowengine.devices.kernels.int16_gemm import Int16Gemm, RoundingGemm
from flowengine.devices.kernels.int16_rows import LARGEST_WEIGHT, MAX_DEPTH, RoundRows, RowFormat
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.language import SHORT
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import Tile, estimate
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Dim, Dims, evaluate, known_divisor, product
from flowengine.ops.types import FLOAT32, Array, TensorType

# Costs are in multiply-adds of whole vectors.
_ROW_COST = 16  # to find a row's scale
_ROUNDING_COST = 5  # for each vector of a row
_SCALING_COST = 2  # for each vector of results
_WORTHWHILE = 0.75  # int16 is used below this share of float32's cost
_BLOCK_TILES = 8  # so many tiles of rows share each fetch of a large B
_LEAST_BLOCKS = 16  # for the threads to share
_FEW_ROWS = 64


def int16_share(depth: Sequence[int], columns: int, target: Target) -> float:
    """A product's cost in int16, as a share of that in float32. `depth` ends with the run."""
    *taps, run = depth
    steps, vectors = math.prod(depth), math.ceil(columns / target.lanes)
    rounding = _ROW_COST + _ROUNDING_COST * math.prod(taps) * math.ceil(run / target.lanes)
    return (rounding + (math.ceil(steps / 2) + _SCALING_COST) * vectors) / max(steps * vectors, 1)


def suits_int16(weights: Array, depth: Dims, target: Target) -> bool:
    """For weights of shape (..., depth, columns). NaN and huge weights are multiplied as floats."""
    if not (target.gains_from_int16 and weights.dtype == FLOAT32 and weights.size):
        return False
    share = int16_share([evaluate(extent, {}) for extent in depth], weights.shape[-1], target)
    if share >= _WORTHWHILE or weights.shape[-2] > MAX_DEPTH:
        return False
    return bool(weights.min() > -LARGEST_WEIGHT and weights.max() < LARGEST_WEIGHT)


def int16_product(
    tile: Tile, batch: Grid, rows: Grid, taps: Dims, tap_strides: Dims, run: Dim, writer: Writer
) -> Int16Gemm:
    """The product as it reads an A of floats. `int16_calls` makes calls of that."""
    form = RowFormat.of([evaluate(n, {}) for n in taps], tap_strides, evaluate(run, {}))
    return Int16Gemm(tile, batch, rows, (), (), form.depth, writer, form)


def rounding_gemm(gemm: Int16Gemm, target: Target) -> RoundingGemm:
    """If B stays in the cache, so can a block of a few rows. Otherwise many share each fetch."""
    is_small = 2 * gemm.form.depth * estimate(gemm.writer.width) <= target.cache_bytes
    tiles, fetches = (2, 0) if is_small else (_BLOCK_TILES, 1)
    fields: dict[str, Any] = vars(gemm)
    return RoundingGemm(**fields, block_rows=tiles * gemm.tile.height, fetches=fetches)


def int16_calls(
    gemm: Int16Gemm, tensors: Sequence[Value], may_be_one_row: bool, target: Target
) -> list[Call]:
    """One kernel, if its items can each take a block of rows and all of B.

    If the rows are too few for that, they are rounded first, and the items share out B. `tensors`
    are A, packed B, then the writer's.
    """
    a, b, *outputs = tensors
    form = gemm.form
    rows = known_divisor(gemm.rows.size) if may_be_one_row else estimate(gemm.rows.size)
    whole = rounding_gemm(gemm, target)
    is_enough = rows >= _LEAST_BLOCKS * whole.block_rows if whole.fetches else rows > _FEW_ROWS
    if is_enough and 2 * whole.block_rows * form.pitch <= target.workspace:
        return [Call(whole, *tensors)]

    dims = (*gemm.batch.extents, gemm.rows.size, form.pitch)
    rounded = Value("scratch", TensorType(SHORT, (product(dims[:-1]), form.pitch)))
    rounding = RoundRows(Grid(gemm.batch.extents, gemm.batch.strides[:1]), gemm.rows, form)
    batch = Grid(gemm.batch.extents, (strides_of(dims)[:-2], gemm.batch.strides[1]))
    gemm = replace(gemm, batch=batch, rows=Grid((gemm.rows.size,), ((form.pitch,),)))
    return [Call(rounding, rounded, a), Call(gemm, rounded, b, *outputs)]
