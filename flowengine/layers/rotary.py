"""Rotary position embeddings, which turn pairs of a vector's elements by given angles."""

from flowengine.layers.creation import constant
from flowengine.layers.graph import Value
from flowengine.layers.movement import concat, expand_dims, pieces, reverse, view


def rotated(x: Value, cosines: Value, sines: Value, is_interleaved: bool) -> Value:
    """Turns as many pairs at the start of the last axis as there are angles along it.

    A pair is two neighbours if `is_interleaved`, or else one element from each half.
    """
    count, last = cosines.dims[-1], x.rank - 1
    if 2 * count != x.dims[last]:
        head, rest = pieces(x, last, [2 * count, x.dims[last] - 2 * count])
        return concat([rotated(head, cosines, sines, is_interleaved), rest])
    axis, split = (-1, (count, 2)) if is_interleaved else (-2, (2, count))
    pairs = view(x, (*x.dims[:-1], *split))
    signs = constant(x.graph, [-1, 1], x.dtype)
    cosines, sines = expand_dims(cosines, axis), expand_dims(sines, axis)
    signs = signs if is_interleaved else view(signs, (2, 1))
    return view(pairs * cosines + reverse(pairs, [axis]) * signs * sines, x.dims)
