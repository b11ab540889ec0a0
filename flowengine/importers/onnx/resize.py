"""The converter for Resize and Upsample.

It works out where each output lies among the input's pixels. `layers/resizing.py` does the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.conversion import cast
from flowengine.layers.creation import positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.known import known_array, known_number
from flowengine.layers.movement import pick, transposed, view
from flowengine.layers.resizing import interpolated, rounded_extents, scaled_extents, taken
from flowengine.layers.terms import Term, apply, trace
from flowengine.ops.movement import axis_last, inverse
from flowengine.ops.sizes import Dim, Dims, never_negative
from flowengine.ops.types import FLOAT32, may_equal, require

_MAPPINGS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = {
    "round_prefer_floor": lambda t: (t - 0.5).call("ceil"),
    "round_prefer_ceil": lambda t: (t + 0.5).call("floor"),
    "floor": lambda t: t.call("floor"),
    "ceil": lambda t: t.call("ceil"),
}
_EXACT_DENOMINATOR = 256  # float32 does not round the product of such a scale and an extent


class _Ratio(NamedTuple):
    """A scale as a fraction, since positions from a rounded one would miss exact ties."""

    above: Value
    below: Value

    @property
    def value(self) -> Value:
        return self.above / self.below


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized."""

    number: int
    count: Dim  # of the outputs
    scale: _Ratio
    crop: tuple[Value, Value]  # the region's start and end, from 0 to 1


@converts("Resize", "Upsample")
@in_float32
def resize(
    node: Node,
    x: Value,
    *operands: Value | None,
    scales: Sequence[float] = (),
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    mapping, mode = coordinate_transformation_mode, "linear" if mode == "bilinear" else mode
    given = [each if each is None or each.type.size != 0 else None for each in operands]
    if node.opset < 11:
        given = [None, node.constant(scales, FLOAT32) if scales else given[0]]
        mapping, nearest_mode = "asymmetric", "old"
    roi, factors, sizes = (*given, None, None, None)[:3]
    require(mode in ("nearest", "linear", "cubic"), f"unknown mode {mode!r}")
    require(mapping in _MAPPINGS, f"unknown coordinate_transformation_mode {mapping!r}")
    require(nearest_mode in _ROUNDINGS or node.opset < 11, f"unknown nearest_mode {nearest_mode!r}")
    chosen = node.axes(axes or range(x.rank), x.rank)
    if factors is not None and sizes is None:
        counts, ratios = _by_scales(node, [x.dims[axis] for axis in chosen], factors)
    else:
        require(sizes is not None and factors is None, "needs either scales or sizes")
        assert sizes is not None
        extents = tuple(x.dims[axis] for axis in chosen)
        counts, ratios = _by_sizes(node, extents, sizes, keep_aspect_ratio_policy)

    is_cropped = mapping == "tf_crop_and_resize" and roi is not None
    bounds = node.constant([0] * len(chosen) + [1] * len(chosen), FLOAT32)
    bounds = view(cast(roi, FLOAT32), bounds.dims) if roi and is_cropped else bounds
    changed = []
    for number, (axis, count, ratio) in enumerate(zip(chosen, counts, ratios, strict=True)):
        crop = pick(bounds, 0, number), pick(bounds, 0, len(chosen) + number)
        if (count, *map(known_number, (*ratio, *crop))) != (x.dims[axis], 1, 1, 0, 1):
            changed.append(_Axis(axis, count, ratio, crop))

    order = axis_last(x.rank, 1) if x.rank > 2 else tuple(range(x.rank))  # as convolutions have it
    y = transposed(x, order, "to_last")
    y = y if mode == "nearest" or x.dtype.kind == "f" else cast(y, FLOAT32)
    outside = []
    for each in sorted(changed, key=partial(_turn, x.dims)):
        axis, extent = order.index(each.number), x.dims[each.number]
        places = _places(node, each, extent, mapping)
        if mode == "nearest":
            y = taken(y, axis, _nearest(places, each.scale.value, nearest_mode))
        else:
            scale = apply("min", each.scale.value, 1) if antialias else None
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = interpolated(y, axis, places, cubic, scale, bool(exclude_outside))
        if is_cropped:
            places = view(places, (each.count, *[1] * (x.rank - 1 - axis)))
            last = size_value(node.graph, extent - 1, FLOAT32)
            outside.append(trace(lambda t, n: (t < 0) | (t > n), places, last))
    for flags in outside:
        y = apply("where", flags, extrapolation_value, y)
    if y.dtype != x.dtype:
        limits = np.iinfo(x.dtype)
        y = trace(lambda t: t.call("rint").max(limits.min).min(limits.max).cast(x.dtype), y)
    return transposed(y, inverse(order), "from_last")


def _turn(dims: Dims, axis: _Axis) -> tuple[bool, int]:
    """The last axis has the shortest runs to copy, so its turn is when the tensor is smallest."""
    shrinks = never_negative(dims[axis.number] - axis.count - 1)
    return not shrinks, axis.number if shrinks else -axis.number


def _one(node: Node) -> Value:
    return node.constant(1, FLOAT32)


def _by_scales(node: Node, extents: Sequence[Dim], scales: Value) -> tuple[list[Dim], list[_Ratio]]:
    fits = scales.rank == 1 and may_equal(scales.dims[0], len(extents))
    require(fits, f"needs {len(extents)} scales, got {scales.type}")
    scales = view(scales, [len(extents)])
    ratios = [_Ratio(pick(scales, 0, number), _one(node)) for number in range(len(extents))]
    known = known_array(scales)
    if known is None:
        return scaled_extents(tuple(extents), scales), ratios
    counts: list[Dim] = []
    for extent, factor in zip(extents, known, strict=True):
        exact = Fraction(float(factor)) if 0 < factor < math.inf else None
        if exact and exact.denominator <= _EXACT_DENOMINATOR:
            counts.append(extent * exact.numerator // exact.denominator)
        else:
            counts += scaled_extents((extent,), node.constant([factor]))
    return counts, ratios


def _by_sizes(
    node: Node, extents: Dims, sizes: Value, policy: str
) -> tuple[list[Dim], list[_Ratio]]:
    counts = node.extents(sizes, "sizes")
    require(len(counts) == len(extents), f"needs {len(extents)} sizes, got {len(counts)}")
    ratios = [
        _Ratio(_one(node), _one(node))
        if new == old
        else _Ratio(size_value(node.graph, new, FLOAT32), size_value(node.graph, old, FLOAT32))
        for new, old in zip(counts, extents, strict=True)
    ]
    if policy == "stretch":
        return counts, ratios
    require(policy in ("not_larger", "not_smaller"), f"unknown keep_aspect_ratio_policy {policy!r}")
    ratio = ratios[0]
    for other in ratios[1:]:
        wins = other.value < ratio.value if policy == "not_larger" else other.value > ratio.value
        ratio = _Ratio(*(apply("where", wins, a, b) for a, b in zip(other, ratio, strict=True)))
    return rounded_extents(extents, ratio.value), [ratio] * len(extents)


def _places(node: Node, axis: _Axis, extent: Dim, mapping: str) -> Value:
    """Where each output lies among the input's pixels."""

    def place(
        i: Term, above: Term, below: Term, old: Term, new: Term, start: Term, end: Term
    ) -> Term:
        def unscaled(t: Term) -> Term:
            return t * below / above

        centred = unscaled(i + 0.5) - 0.5
        match mapping:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return unscaled(i + 0.5 - new / 2) + (old - 1) / 2
            case "pytorch_half_pixel":
                return centred.where(new > 1, 0)
            case "align_corners":
                return i * (old - 1) / (new - 1).max(1)
            case "asymmetric":
                return unscaled(i)
            case "tf_half_pixel_for_nn":  # it must not shift an axis that is not resized
                return i.where(above.equals(below), unscaled(i + 0.5))
        spread = start * (old - 1) + i * (end - start) * (old - 1) / (new - 1)
        return spread.where(new > 1, 0.5 * (start + end) * (old - 1))

    sizes = size_value(node.graph, extent, FLOAT32), size_value(node.graph, axis.count, FLOAT32)
    return trace(
        place, positions(node.graph, axis.count, 0, FLOAT32), *axis.scale, *sizes, *axis.crop
    )


def _nearest(places: Value, scale: Value, rounding: str) -> Value:
    if rounding in _ROUNDINGS:
        return trace(_ROUNDINGS[rounding], places)
    return trace(lambda t, s: t.call("ceil").where(s < 1, t.call("floor")), places, scale)
