"""The converter for GridSample: a weighted sum of looked-up pixels."""

import itertools

from flowengine.importers.onnx.indexing import flat_rows, rows_of
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.resize import filter_weight, weighted
from flowengine.layers.graph import Value
from flowengine.layers.terms import Term
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32, INT64, may_equal, require

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_CUBIC_COEFFICIENT = -0.75


@converts("GridSample")
@in_float32
def grid_sample(
    node: Node,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode, count = mode.removeprefix("bi"), x.rank - 2
    require(mode in _OFFSETS, f"unknown mode {mode!r}")
    require(padding_mode in ("zeros", "border", "reflection"), f"unknown padding {padding_mode!r}")
    fits = count > 0 and grid.rank == x.rank and may_equal(grid.dims[-1], count)
    require(fits and may_equal(grid.dims[0], x.dims[0]), f"grid {grid.type} does not fit {x.type}")
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT32
    grid = node.cast(node.reshape(grid, (x.dims[0], *grid.dims[1:-1], count)), dtype)

    def folded(place: Term, extent: Term) -> Term:
        """Brought back into the picture, as the padding says."""
        if padding_mode == "reflection":
            low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
            turn = (place - low).call("abs").call("fmod", 2 * span)
            place = (turn.min(2 * span - turn) + low).where(span > 0, 0)
        return place if padding_mode == "zeros" else place.min(extent - 1).max(0)

    def pixel(t: Term, extent: Term) -> Term:
        place = (t + 1) / 2 * (extent - 1) if align_corners else ((t + 1) * extent - 1) / 2
        return folded(place, extent) if mode == "linear" else place  # or else its taps are folded

    def taps(axis: int, dim: Dim) -> list[tuple[Value, Value]]:
        """Each tap's coordinates and weights. The grid names the last axis first."""
        extent = node.size(dim, dtype)
        places = node.trace(pixel, node.pick(grid, grid.rank - 1, count - 1 - axis), extent)
        nearest = node.apply("rint" if mode == "nearest" else "floor", places)
        return [_tap(places, nearest + offset, extent) for offset in _OFFSETS[mode]]

    def _tap(places: Value, at: Value, extent: Value) -> tuple[Value, Value]:
        def weight(place: Term, tap: Term, n: Term) -> Term:
            cubic = _CUBIC_COEFFICIENT if mode == "cubic" else None
            share = place.number(1) if mode == "nearest" else filter_weight(tap - place, cubic)
            return share.where((tap >= 0) & (tap < n), 0) if padding_mode == "zeros" else share

        def coordinate(tap: Term, n: Term) -> Term:
            inside = folded(tap, n)
            return inside.where((inside >= 0) & (inside < n), 0).cast(INT64)

        return node.trace(coordinate, at, extent), node.trace(weight, places, at, extent)

    def sample(cells: Value) -> Value:
        batch, parts = node.positions(x.dims[0], count), []
        for corner in itertools.product(*map(taps, range(count), x.dims[2:])):
            coordinates, (weights, *others) = zip(*corner, strict=True)
            for other in others:
                weights = weights * other
            pixels = rows_of(
                node, cells, count + 1, flat_rows(node, cells.dims, [batch, *coordinates])
            )
            parts.append(weighted(node, pixels, node.reshape(weights, (*weights.dims, 1))))
        return sum(parts[1:], parts[0])

    return node.cast(node.along(node.cast(x, dtype), 1, sample), x.dtype)
