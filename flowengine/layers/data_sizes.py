"""Reads sizes from a tensor's elements. Where data decides one, it becomes a new named size.

`places` are flat positions in the tensor: those of the elements that are not known at load.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.known import decide
from flowengine.ops.shapes import resolve_shape
from flowengine.ops.sizes import Dim, Dims, evaluate
from flowengine.ops.types import Array, require


def sizes_at(x: Value, places: Sequence[int]) -> list[Dim]:
    """These elements, which must not be negative."""
    return decide(x.graph, "read_sizes", partial(_elements, list(places)), len(places), x)


def _elements(places: list[int], _: Dims, x: Array) -> list[int]:
    return list(x.ravel()[places].tolist())


def signed_at(x: Value, places: Sequence[int]) -> list[Dim]:
    """These elements, each as a difference of two sizes, since it may be negative."""
    parts = decide(x.graph, "read_sizes", partial(_signed_parts, list(places)), 2 * len(places), x)
    return [a - b for a, b in zip(parts[::2], parts[1::2], strict=True)]


def _signed_parts(places: list[int], _: Dims, x: Array) -> list[int]:
    return [max(sign * int(n), 0) for n in x.ravel()[places] for sign in (1, -1)]


def reshaped_at(source: Dims, shape: Value, places: Sequence[int], zero_copies: bool) -> list[Dim]:
    """These extents of a tensor that is reshaped from `source` to `shape`, which may hold a -1."""
    resolve = partial(_resolve, list(places), zero_copies)
    return decide(shape.graph, "resolve_shape", resolve, len(places), shape, dims=source)


def _resolve(places: list[int], zero_copies: bool, source: Dims, shape: Array) -> list[int]:
    resolved = resolve_shape(source, shape.ravel().tolist(), zero_copies)
    return [evaluate(resolved[place], {}) for place in places]


def clamped_size(limit: Value) -> Dim:
    """Its only element, or 0 if that is negative."""
    return decide(limit.graph, "read_limit", _clamp, 1, limit)[0]


def _clamp(_: Dims, limit: Array) -> list[int]:
    return [max(limit.item(), 0)]


def segment_count(ids: Value) -> Dim:
    """One more than the last of a vector of segment ids, which must be in order."""
    require(ids.rank == 1, f"the segment ids must be a vector, got {ids.type}")
    return decide(ids.graph, "count_segments", _count_segments, 1, ids)[0]


def _count_segments(_: Dims, ids: Array) -> list[int]:
    in_order = (np.diff(ids, prepend=0) >= 0).all()
    require(bool(in_order), "the segment ids must be in order, and not negative")
    return [ids.max(initial=-1).item() + 1]
