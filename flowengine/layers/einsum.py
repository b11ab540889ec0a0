"""Einsum, as diagonals, sums and batches of matrix products."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from flowengine.layers.conversion import cast, wide
from flowengine.layers.graph import Value
from flowengine.layers.movement import cut, expand, transposed, view
from flowengine.layers.products import matmul
from flowengine.layers.reduction import reduce_sum
from flowengine.ops.movement import axis_last
from flowengine.ops.sizes import Dims, product
from flowengine.ops.types import broadcast_dims, is_byte, may_equal, require


class _Labelled(NamedTuple):
    """An Einsum operand, with a label for each axis.

    The axes under an ellipsis are numbered from its end.
    """

    value: Value
    labels: list[str]

    def extents(self, labels: list[str]) -> Dims:
        return tuple(self.value.dims[self.labels.index(label)] for label in labels)

    def arranged(self, labels: list[str]) -> Value:
        return transposed(self.value, map(self.labels.index, labels))


def einsum(equation: str, inputs: Sequence[Value]) -> Value:
    terms, arrow, wanted = equation.replace(" ", "").partition("->")
    require(len(terms.split(",")) == len(inputs), f"{equation!r} is not for {len(inputs)} inputs")
    operands = [
        _Labelled(wide(x) if is_byte(x.dtype) else x, _labels(term, x.rank))
        for x, term in zip(inputs, terms.split(","), strict=True)
    ]
    counts = Counter(label for operand in operands for label in operand.labels)
    if not arrow:
        wanted = "..." + "".join(sorted(n for n in counts if n.isalpha() and counts[n] == 1))
    spread = sum(not label.isalpha() for label in counts) * ("..." in wanted)
    result = _labels(wanted, len(wanted.replace("...", "")) + spread)
    fits = len(set(result)) == len(result) and set(result) <= counts.keys()
    require(fits, f"the result of {equation!r} must have distinct labels of the inputs")

    y, *rest = (_without_repeats(operand) for operand in operands)
    while rest:
        x, *rest = rest
        y = _contracted(y, x, {*result, *(n for later in rest for n in later.labels)})
    return cast(_summed(y, set(result)).arranged(result), inputs[0].dtype)


def _labels(term: str, rank: int) -> list[str]:
    require(bool(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term)), f"{term!r} is not a term")
    before, ellipsis, after = term.partition("...")
    spread = rank - len(before + after)
    require(spread >= 0 if ellipsis else not spread, f"{term!r} does not fit {rank} axes")
    return [*before, *map(str, range(spread, 0, -1)), *after]


def _without_repeats(x: _Labelled) -> _Labelled:
    """Takes the diagonal for each label that occurs twice."""
    while repeated := [label for label, count in Counter(x.labels).items() if count > 1]:
        y, labels = x.value, list(x.labels)
        for _ in range(2):
            axis = labels.index(repeated[0])
            y = transposed(y, axis_last(y.rank, axis))
            labels.append(labels.pop(axis))
        *others, rows, columns = y.dims
        require(may_equal(rows, columns), f"label {repeated[0]!r} has extents {rows} and {columns}")
        flat = view(y, (*others, rows * rows))
        x = _Labelled(cut(flat, {len(others): (0, rows + 1, rows)}), labels[:-1])
    return x


def _summed(x: _Labelled, needed: set[str]) -> _Labelled:
    kept = [label for label in x.labels if label in needed]
    axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
    return _Labelled(view(reduce_sum(x.value, axes) if axes else x.value, x.extents(kept)), kept)


def _contracted(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    """One batch of matrix products."""
    a, b = _summed(a, needed | {*b.labels}), _summed(b, needed | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([n for n in x.labels if n not in batch + inner] for x in (a, b))
    depth = broadcast_dims([a.extents(inner), b.extents(inner)])

    def matrices(x: _Labelled, first: list[str], second: list[str]) -> Value:
        down, across = (depth if side is inner else x.extents(side) for side in (first, second))
        y = x.arranged(batch + first + second)
        if x.extents(inner) != depth:
            y = expand(y, down + across)
        return view(y, (*x.extents(batch), product(down), product(across)))

    y = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    dims = (*y.dims[:-2], *a.extents(rows), *b.extents(columns))
    return _Labelled(view(y, dims), batch + rows + columns)
