"""Where GroupQueryAttention puts new keys and values in its cache, which data decides.

A cache is *full* if it holds just the earlier tokens. New ones are then appended, which a state
does in place. One with *spare room* keeps its length, and in a *padded* one some samples are
shorter than others. Those two are copied in each run, so a graph is built for a full cache unless
shapes or an earlier attempt at the request have shown otherwise.
"""

from dataclasses import dataclass

from flowengine import layers
from flowengine.importers.onnx.indexing import tensor_scatter
from flowengine.importers.onnx.node import Node
from flowengine.layers.attention import appended, required
from flowengine.layers.conditions import is_positive
from flowengine.layers.conversion import cast
from flowengine.layers.creation import positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.known import known_size
from flowengine.layers.movement import view
from flowengine.layers.padding import padded
from flowengine.layers.terms import apply
from flowengine.ops.attention import FullCache, Requirement
from flowengine.ops.errors import CacheNotFull
from flowengine.ops.sizes import Dim
from flowengine.ops.types import INT32

_LENGTHS = (
    "total_sequence_length must be the cache's length plus the number of new tokens, or at most "
    "the cache's length, and a bias must be that long. Each seqlens_k + 1 must be within it, and "
    "must count the new tokens, except in a first prompt"
)


@dataclass(frozen=True)
class CacheLayout:
    """Where one run's tokens lie in the caches of keys and of values."""

    node: Node
    is_full: bool
    capacity: Dim  # the length of the caches after the run
    is_first: Value  # whether there are no earlier tokens
    starts: Value  # each sample's number of earlier tokens, as (batch, 1, 1, 1)
    lengths: Value  # likewise of all its tokens, without a first prompt's padding

    def with_new(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        """As `appended`. Beyond a sample's new tokens the cache is zero, whatever it held."""
        if self.is_full or past is None:
            return appended(past, new)
        past = view(past, (*new.dims[:2], past.dims[2], new.dims[3]), "check")
        is_earlier = positions(past.graph, self.capacity, 1, INT32) < self.starts
        cache = apply("where", is_earlier, self._filled(past, 2), 0)
        present = tensor_scatter(self.node, cache, new, layers.cast(self.starts, "int64"))
        return present, present

    def bias(self, given: Value) -> Value:
        """With a column for each place in the cache."""
        return given if self.is_full else self._filled(given, given.rank - 1)

    def _filled(self, x: Value, axis: int) -> Value:
        missing = self.capacity - x.dims[axis]
        padding = tuple((0, missing if n == axis else 0) for n in range(x.rank))
        return x if missing == 0 else padded(x, padding, 0)


def cache_layout(
    node: Node, batch: Dim, past: Dim, new: Dim, last_keys: Value, total: Value, bias: Value | None
) -> CacheLayout:
    """`last_keys` is the operand seqlens_k. A run whose lengths make no sense fails."""

    def size(dim: Dim) -> Value:
        return size_value(node.graph, dim, INT32)

    room = _spare_room(node, past, total, bias)
    lengths, longest = cast(view(last_keys, (batch,)), INT32) + 1, cast(view(total, ()), INT32)
    is_first, grows = layers.equal(longest, size(new)), layers.equal(longest, size(past + new))
    if room is None and past != 0:
        is_full = grows & (layers.equal(lengths, longest) | is_first)
        lengths = required(lengths, is_full, FullCache(1, False))
    fits = (grows | (longest <= size(past))) & (longest >= size(new))
    fits &= (lengths > 0) & (lengths <= longest) & (is_first | (lengths >= size(new)))
    if bias is not None:
        fits &= layers.equal(longest, size(bias.dims[-1]))
    lengths = view(required(lengths, fits, Requirement(1, False, _LENGTHS)), (batch, 1, 1, 1))
    starts, capacity = layers.maximum(lengths - size(new), 0), past + new * (1 - (room or 0))
    return CacheLayout(node, room is None, capacity, is_first, starts, lengths)


def _spare_room(node: Node, past: Dim, total: Value, bias: Value | None) -> Dim | None:
    """1 if the new tokens fit within the cache's length, else 0, or None if it is taken to be full.

    A cache whose length is fixed is expected to have room, and one whose length is open to be full.
    """
    if past == 0:
        return None
    assumptions, is_fixed = node.graph.assumptions, isinstance(past, int)
    may_be_full = CacheNotFull.KEY not in dict(assumptions.squeezed)
    longest = bias.dims[-1] if bias else known_size(total)
    if longest is None and (is_fixed or not may_be_full):
        [longest] = node.extents(total, "total_sequence_length")
    room = 0 if longest is None else 1 - is_positive(longest - past)
    if assumptions.covers(room):
        room = assumptions.likely(room, usual=int(is_fixed))
    if room != 0 or not may_be_full:
        return room
    assumptions.checks_data = True
    return None
