"""Rotary position embeddings, which turn pairs of a vector's elements by given angles."""

from flowengine.layers.graph import Value
from flowengine.layers.movement import concat, pieces
from flowengine.ops.attention import Rotary


def rotated(x: Value, cosines: Value, sines: Value, is_interleaved: bool) -> Value:
    """Turns as many pairs at the start of the last axis as there are angles along it.

    A pair is two neighbours if `is_interleaved`, or else one element from each half.
    """
    count, last = cosines.dims[-1], x.rank - 1
    if 2 * count != x.dims[last]:
        head, rest = pieces(x, last, [2 * count, x.dims[last] - 2 * count])
        return concat([rotated(head, cosines, sines, is_interleaved), rest])
    return x.graph.emit(Rotary(((),), (), is_interleaved), x, cosines, sines)
