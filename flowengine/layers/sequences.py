"""Sequences of tensors.

While its length and the positions in it are known at load, a sequence is just a tuple of values,
and costs nothing. Otherwise it is *packed* into the three vectors of ops/sequences.py. Devices can
append to a packed sequence, and read one whose items share a shape. The host does the rest.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from flowengine.layers.creation import constant, full, shape_value
from flowengine.layers.graph import Graph, Value
from flowengine.layers.host import on_host
from flowengine.layers.indexing import gather
from flowengine.layers.known import decide, known_number
from flowengine.layers.movement import concat, expand, pieces, transposed, view
from flowengine.layers.text import AnyTensor, moved
from flowengine.ops.deferred import Declared
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.sequences import pack, unpack
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.text import TEXT
from flowengine.ops.types import INT64, Array, DType, axis_in, require

Pattern: TypeAlias = tuple[Dim | None, ...]  # a shape, with None where items may differ


@dataclass(frozen=True)
class Packed:
    """Any number of tensors, in three vectors. `patterns` has one entry for each of their ranks."""

    elements: Value
    extents: Value
    ranks: Value
    patterns: tuple[Pattern, ...]

    @property
    def parts(self) -> list[Value]:
        return [self.elements, self.extents, self.ranks]

    def pattern(self) -> Pattern:
        require(bool(self.patterns), "the sequence is empty")
        if len(self.patterns) > 1:
            raise UnsupportedError("a rank would depend on which item of a sequence is read")
        return self.patterns[0]

    def stacked(self) -> Value | None:
        """The items along a new first axis, if they are known to share a shape."""
        dims = [dim for dim in self.pattern() if dim is not None]
        is_uniform = len(dims) == len(self.pattern())
        return view(self.elements, (self.ranks.dims[0], *dims)) if is_uniform else None


@dataclass(frozen=True)
class TensorSequence:
    """A list of tensors: those in `head`, if there is one, and then `items`."""

    graph: Graph
    dtype: DType
    items: tuple[AnyTensor, ...] = ()
    head: Packed | None = None

    @staticmethod
    def of(items: Sequence[AnyTensor]) -> "TensorSequence":
        require(len({x.dtype for x in items}) == 1, "the items must have one dtype")
        return TensorSequence(items[0].graph, items[0].dtype, tuple(items))

    @staticmethod
    def of_packed(head: Packed) -> "TensorSequence":
        return TensorSequence(head.elements.graph, head.elements.dtype, (), head)

    @property
    def length(self) -> Dim:
        return len(self.items) + (self.head.ranks.dims[0] if self.head else 0)

    @property
    def is_empty(self) -> bool:
        """Whether that is known at load."""
        return not (self.items or (self.head and self.head.patterns))

    def packed(self) -> Packed:
        if self.head and not self.items:
            return self.head
        _require_numbers(self.dtype)
        items, graph = list(map(_numbers, self.items)), self.graph
        dims = [dim for x in items for dim in x.dims]
        flat = [view(x, [x.type.size]) for x in items] or [constant(graph, [], self.dtype)]
        tail = Packed(
            _joined(flat),
            extents_value(graph, dims),
            constant(graph, [x.rank for x in items], INT64),
            merged(x.dims for x in items),
        )
        return _followed_by(self.head, tail) if self.head else tail


def merged(patterns: Iterable[Pattern]) -> tuple[Pattern, ...]:
    """For each rank, the pattern that fits all the given ones of that rank."""
    groups = itertools.groupby(sorted(patterns, key=len), len)
    return tuple(
        tuple(dims[0] if len(set(dims)) == 1 else None for dims in zip(*group, strict=True))
        for _, group in groups
    )


def extended(sequence: TensorSequence, stack: Value) -> TensorSequence:
    """Appends each entry along the first axis of `stack`."""
    graph, (count, *dims) = stack.graph, stack.dims
    extents = view(expand(extents_value(graph, dims), (count, len(dims))), [count * len(dims)])
    ranks = full(graph, [count], len(dims), INT64)
    new = Packed(view(stack, [stack.type.size]), extents, ranks, (tuple(dims),))
    return TensorSequence.of_packed(
        new if sequence.is_empty else _followed_by(sequence.packed(), new)
    )


def at(sequence: TensorSequence, position: Value) -> AnyTensor:
    if (place := _known_place(sequence, position, len(sequence.items) - 1)) is not None:
        return sequence.items[place]
    packed = sequence.packed()
    if (stack := packed.stacked()) is not None:
        return gather(stack, view(position, ()))
    return _tensor_on_host("sequence_at", _item_at, packed, packed.pattern(), position)


def _item_at(items: list[Array], position: Array) -> Array:
    return items[_place(position.item(), len(items), len(items) - 1)]


def insert(sequence: TensorSequence, x: AnyTensor, position: Value | None) -> TensorSequence:
    """Without a position it appends. A sequence that is known to be empty takes any dtype."""
    if sequence.head is None and not sequence.items:
        sequence = replace(sequence, dtype=x.dtype)
    require(x.dtype == sequence.dtype, f"a sequence of {sequence.dtype} cannot hold {x.type}")
    items = sequence.items
    place = len(items) if position is None else _known_place(sequence, position, len(items))
    if place is not None:
        return replace(sequence, items=(*items[:place], x, *items[place:]))
    assert position is not None
    return rearranged("sequence_insert", _move_last, insert(sequence, x, None), position)


def _move_last(items: list[Array], position: Array) -> list[Array]:
    new = items.pop()
    items.insert(_place(position.item(), len(items), len(items)), new)
    return items


def erase(sequence: TensorSequence, position: Value) -> TensorSequence:
    items = sequence.items
    if (place := _known_place(sequence, position, len(items) - 1)) is not None:
        return replace(sequence, items=items[:place] + items[place + 1 :])
    return rearranged("sequence_erase", _drop_item, sequence, position)


def _drop_item(items: list[Array], position: Array) -> list[Array]:
    del items[_place(position.item(), len(items), len(items) - 1)]
    return items


def split(x: AnyTensor, axis: int, counts: Sequence[Dim]) -> TensorSequence:
    """Into parts of these extents."""
    parts = moved(lambda y: pieces(y, axis, counts), x)
    return TensorSequence(x.graph, x.dtype, tuple(parts))


def unbind(x: AnyTensor, axis: int, keeps_axis: bool) -> TensorSequence:
    """Into the entries along an axis."""
    count, others = x.dims[axis], [n for n in range(x.rank) if n != axis]
    dims = (*x.dims[:axis], *[1] * keeps_axis, *x.dims[axis + 1 :])
    if isinstance(count, int):
        parts = split(x, axis, [1] * count)
        return replace(parts, items=tuple(moved(lambda y: view(y, dims), y) for y in parts.items))
    stack = view(transposed(_numbers(x), (axis, *others)), (count, *dims))
    return extended(TensorSequence(x.graph, x.dtype), stack)


def split_by(x: AnyTensor, axis: int, counts: Value) -> TensorSequence:
    """`counts` has the extent of each part, or as a scalar that of all but the last."""
    pattern = (*x.dims[:axis], None, *x.dims[axis + 1 :])
    cut = partial(_split_and_pack, axis)
    parts = on_host("split_to_sequence", cut, [_numbers(x), counts], _declared(x.dtype))
    return TensorSequence.of_packed(Packed(parts[0], parts[1], parts[2], (pattern,)))


def _split_and_pack(axis: int, x: Array, counts: Array) -> list[Array]:
    sizes = part_sizes(x.shape[axis], counts)
    return pack(np.split(x, np.cumsum(sizes), axis)[:-1], x.dtype)


def part_sizes(extent: int, counts: Array) -> list[int]:
    """What `split_by` means by `counts`."""
    if counts.ndim:
        fits = counts.sum() == extent and (counts >= 0).all()
        require(bool(fits), f"cannot split {extent} into {counts.tolist()}")
        return list(counts.ravel().tolist())
    require(bool(counts > 0), "the size of a part must be positive")
    return [min(int(counts), extent - start) for start in range(0, extent, int(counts))]


def concatenated(sequence: TensorSequence, axis: int, is_new_axis: bool) -> AnyTensor:
    def with_axis(dims: Sequence[Dim | None]) -> list[Dim | None]:
        place = axis_in(axis, len(dims) + is_new_axis)
        return [*dims[:place], *[1] * is_new_axis, *dims[place:]]

    def join(*items: Value) -> Value:
        return concat([view(x, _all_known(with_axis(x.dims))) for x in items], axis)

    if sequence.head is None:
        require(bool(sequence.items), "the sequence is empty")
        whole: AnyTensor = moved(join, *sequence.items)
        return whole
    packed = sequence.packed()
    dims = with_axis(packed.pattern())
    place = axis_in(axis, len(dims))
    if (stack := packed.stacked()) is not None:
        count, known = stack.dims[0], _all_known(dims)
        order = (*range(1, place + 1), 0, *range(place + 1, len(dims) + 1))
        beside = transposed(view(stack, (count, *known)), order)
        return view(beside, (*known[:place], count * known[place], *known[place + 1 :]))
    dims[place] = None
    join_items = partial(_join_items, axis, is_new_axis)
    return _tensor_on_host("concat_from_sequence", join_items, packed, tuple(dims))


def _join_items(axis: int, is_new_axis: bool, items: list[Array]) -> Array:
    require(bool(items), "the sequence is empty")
    return np.stack(items, axis) if is_new_axis else np.concatenate(items, axis)


def common_length(graph: Graph, sequences: Sequence[TensorSequence]) -> Dim:
    """The length that they must all have."""
    lengths = tuple(sequence.length for sequence in sequences)
    return decide(graph, "check_lengths", _one_length, 1, dims=lengths)[0]


def _one_length(lengths: Dims) -> Dims:
    require(len(set(lengths)) == 1, "the sequences differ in length")
    return lengths[:1]


def rearranged(
    label: str, function: Callable[..., list[Array]], sequence: TensorSequence, *operands: Value
) -> TensorSequence:
    """The sequence of those items that `function(items, *operands)` returns, through `on_host`."""
    packed, dtype = sequence.packed(), sequence.dtype
    call = partial(_call_for_sequence, function, dtype)
    parts = on_host(label, call, [*packed.parts, *operands], _declared(dtype))
    return TensorSequence.of_packed(Packed(parts[0], parts[1], parts[2], packed.patterns))


def _call_for_sequence(
    function: Callable[..., list[Array]], dtype: DType, *arrays: Array
) -> list[Array]:
    elements, extents, ranks, *operands = arrays
    return pack(function(unpack(elements, extents, ranks), *operands), dtype)


def _tensor_on_host(
    label: str, function: Callable[..., Array], packed: Packed, pattern: Pattern, *operands: Value
) -> Value:
    dims = tuple(f"axis {axis}" if dim is None else dim for axis, dim in enumerate(pattern))
    call, result = partial(_call_for_tensor, function), Declared(packed.elements.dtype, dims)
    return on_host(label, call, [*packed.parts, *operands], [result])[0]


def _call_for_tensor(function: Callable[..., Array], *arrays: Array) -> list[Array]:
    elements, extents, ranks, *operands = arrays
    return [function(unpack(elements, extents, ranks), *operands)]


def _declared(dtype: DType) -> list[Declared]:
    """The parts of a packed sequence that the host makes."""
    names = {"elements": dtype, "extents": INT64, "ranks": INT64}
    return [Declared(kind, (name,)) for name, kind in names.items()]


def _known_place(sequence: TensorSequence, position: Value, last: int) -> int | None:
    """The place among `sequence.items`, if the position is constant and is not in the head."""
    number, count = known_number(position), len(sequence.items)
    if number is None or (sequence.head and not -count <= number < 0):
        return None
    return _place(int(number), count, last)


def _place(position: int, count: int, last: int) -> int:
    if not -count <= position <= last:
        raise ModelError(f"position {position} is outside a sequence of {count}")
    return position + count * (position < 0)


def _followed_by(first: Packed, second: Packed) -> Packed:
    elements, extents, ranks = map(_joined, zip(first.parts, second.parts, strict=True))
    return Packed(elements, extents, ranks, merged(first.patterns + second.patterns))


def _joined(vectors: Sequence[Value]) -> Value:
    return concat(vectors, 0) if len(vectors) > 1 else vectors[0]


def extents_value(graph: Graph, dims: Sequence[Dim]) -> Value:
    fixed = [dim for dim in dims if isinstance(dim, int)]
    return constant(graph, fixed, INT64) if len(fixed) == len(dims) else shape_value(graph, dims)


def _all_known(dims: Sequence[Dim | None]) -> Dims:
    return tuple(dim for dim in dims if dim is not None)


def _require_numbers(dtype: DType) -> None:
    if dtype == TEXT:
        raise UnsupportedError("a sequence of text must have a fixed length, and be no output")


def _numbers(x: AnyTensor) -> Value:
    _require_numbers(x.dtype)
    assert isinstance(x, Value)
    return x
