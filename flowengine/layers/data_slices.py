"""Slices whose bounds or steps come from data, so that each run reads them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from flowengine.layers.from_data import distinct_axes
from flowengine.layers.graph import Value
from flowengine.layers.known import decide
from flowengine.layers.movement import cut
from flowengine.ops.movement import FAR, Cut, cut_of
from flowengine.ops.sizes import Dim, Dims, maximum
from flowengine.ops.types import Array, require

# A start, a step and a count for each axis that is cut.
_Cuts: TypeAlias = list[tuple[Dim, int, Dim]]


def require_one_length(lengths: Iterable[int]) -> None:
    require(len(set(lengths)) <= 1, "starts, ends, axes and steps must have one length")


def slice_by_data(
    x: Value,
    affected: Sequence[int],
    starts: Value,
    ends: Value,
    axes: Value | None,
    steps: Value | None,
    *,
    is_dense: bool,
) -> Value:
    """Even the number of bounds may vary. With no `axes` they are for the first few.

    `affected` has every axis that may be cut. `is_dense` says that all steps are known to be 1.
    """
    rule = partial(_listed_cuts, list(affected), axes is not None, steps is not None)
    operands = [each for each in (starts, ends, axes, steps) if each is not None]
    return _cut_by_rule(x, affected, rule, operands, is_dense)


def _listed_cuts(
    affected: Sequence[int], has_axes: bool, has_steps: bool, dims: Dims, *operands: Array
) -> _Cuts:
    require_one_length(map(len, operands))
    starts, ends, *more = operands
    axes = more[0] if has_axes else np.arange(len(starts))
    steps = more[-1].tolist() if has_steps else [1] * len(starts)
    bounds = zip(starts.tolist(), ends.tolist(), steps, strict=True)
    given = dict(zip(distinct_axes(axes, len(dims)), bounds, strict=True))
    return [cut_of(dims[a], *given.get(a, (0, dims[a], 1))) for a in affected]


def strided_slice_by_data(
    x: Value, axes: dict[int, int], bounds: Sequence[Value], begin_mask: int, end_mask: int
) -> Value:
    """`bounds` are the starts, ends and steps, and `axes` has the axis for each entry that counts.

    The masks are those of `strided_slice`.
    """
    rule = partial(_masked_cuts, axes, begin_mask, end_mask)
    return _cut_by_rule(x, list(axes.values()), rule, bounds, is_dense=False) if axes else x


def _masked_cuts(
    axes: dict[int, int], begin_mask: int, end_mask: int, dims: Dims, *bounds: Array
) -> _Cuts:
    starts, ends, steps = bounds
    found = []
    for entry, axis in axes.items():
        step = int(steps[entry])
        far = FAR if step > 0 else -FAR
        first = -far if begin_mask >> entry & 1 else int(starts[entry])
        last = far if end_mask >> entry & 1 else int(ends[entry])
        found.append(cut_of(dims[axis], first, last, step, lowest_start=-1))
    return found


def _cut_by_rule(
    x: Value,
    axes: Sequence[int],
    rule: Callable[..., _Cuts],
    operands: Sequence[Value],
    is_dense: bool,
) -> Value:
    """`rule(extents, *operands)` gives a cut for each of `axes`. Dense ones have a step of 1."""
    read = partial(_cuts_as_sizes, rule)
    sizes = decide(x.graph, "read_bounds", read, 4 * len(axes), *operands, dims=x.dims)
    cuts: dict[int, Cut] = {}
    for number, axis in enumerate(axes):
        start, count, forwards, backwards = sizes[4 * number : 4 * number + 4]
        cuts[axis] = start, 1 if is_dense else forwards - backwards, count
    return cut(x, cuts)


def _cuts_as_sizes(rule: Callable[..., _Cuts], dims: Dims, *operands: Array) -> list[Dim]:
    """For each axis a start, a count, and the step as a difference of two sizes."""
    return [
        n
        for start, step, count in rule(dims, *operands)
        for n in (maximum(start, 0), count, max(step, 0), max(-step, 0))
    ]
