"""Samples a picture at positions that come from data, as a weighted sum of looked-up pixels."""

import itertools

from flowengine.layers.conversion import cast
from flowengine.layers.creation import positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.indexing import flat_rows, rows_of
from flowengine.layers.movement import along_last_axis, pick, view
from flowengine.layers.resizing import filter_weight
from flowengine.layers.terms import Term, apply, trace
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import FLOAT32, INT64, may_equal, require

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_CUBIC_COEFFICIENT = -0.75


def grid_sample(x: Value, grid: Value, mode: str, padding_mode: str, align_corners: bool) -> Value:
    """`x` is channels-first. The grid has positions from -1 to 1, the last axis first."""
    graph, count = x.graph, x.rank - 2
    require(mode in _OFFSETS, f"unknown mode {mode!r}")
    require(padding_mode in ("zeros", "border", "reflection"), f"unknown padding {padding_mode!r}")
    fits = count > 0 and grid.rank == x.rank and may_equal(grid.dims[-1], count)
    require(fits and may_equal(grid.dims[0], x.dims[0]), f"grid {grid.type} does not fit {x.type}")
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT32
    grid = cast(view(grid, (x.dims[0], *grid.dims[1:-1], count)), dtype)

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
        extent = size_value(graph, dim, dtype)
        places = trace(pixel, pick(grid, grid.rank - 1, count - 1 - axis), extent)
        nearest = apply("rint" if mode == "nearest" else "floor", places)
        return [_tap(places, nearest + offset, extent) for offset in _OFFSETS[mode]]

    def _tap(places: Value, at: Value, extent: Value) -> tuple[Value, Value]:
        def weight(place: Term, tap: Term, n: Term) -> Term:
            cubic = _CUBIC_COEFFICIENT if mode == "cubic" else None
            share = place.number(1) if mode == "nearest" else filter_weight(tap - place, cubic)
            return share.where((tap >= 0) & (tap < n), 0) if padding_mode == "zeros" else share

        def coordinate(tap: Term, n: Term) -> Term:
            inside = folded(tap, n)
            return inside.where((inside >= 0) & (inside < n), 0).cast(INT64)

        return trace(coordinate, at, extent), trace(weight, places, at, extent)

    def sample(cells: Value) -> Value:
        batch, parts = positions(graph, x.dims[0], count), []
        for corner in itertools.product(*map(taps, range(count), x.dims[2:])):
            coordinates, (weights, *others) = zip(*corner, strict=True)
            for other in others:
                weights = weights * other
            pixels = rows_of(cells, count + 1, flat_rows(cells.dims, [batch, *coordinates]))
            parts.append(weighted(pixels, view(weights, (*weights.dims, 1))))
        return sum(parts[1:], parts[0])

    return cast(along_last_axis(sample, cast(x, dtype), 1), x.dtype)


def affine_grid(theta: Value, extents: Dims, align_corners: bool) -> Value:
    """The grid that matrices of (batch, axes, axes + 1) make of a picture's pixels."""
    graph, count = theta.graph, len(extents)
    fits = theta.rank == 3 and all(map(may_equal, theta.dims[1:], (count, count + 1)))
    require(fits, f"matrices {theta.type} do not fit {count} axes")
    matrices = view(theta, (theta.dims[0], *[1] * count, count, count + 1))

    def centre(pixel: Term, extent: Term) -> Term:
        if align_corners:  # a lone pixel is at 1, as in ONNX Runtime
            return (2 * pixel / (extent - 1) - 1).where(extent > 1, 1)
        return (2 * pixel + 1) / extent - 1

    grid = pick(matrices, count + 2, count)
    for axis, extent in enumerate(extents):
        pixels = positions(graph, extent, count - axis, theta.dtype)
        places = trace(centre, pixels, size_value(graph, extent, theta.dtype))
        grid = grid + pick(matrices, count + 2, count - 1 - axis) * places
    return grid


def weighted(pixels: Value, weights: Value) -> Value:
    """A pixel that has no weight adds nothing, even if it is infinite or NaN."""
    return trace(lambda t, w: (t * w).where(~w.equals(0), 0), pixels, weights)
