"""The kernel for TreeEnsemble."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.functions import FormulaEmitter, cast
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.trees import FEATURE, NEUTRAL, THRESHOLD, TreeEnsemble
from flowengine.ops.types import FLOAT32, INT64

# Each step of a walk waits for the one before, so several trees are walked side by side, without
# branches. More of them hide more of the waiting, but all go on until the deepest has ended.
_TREES_AT_ONCE = 8
# An item's rows all go through the same few trees while those are in the cache. A target with a
# short span gets one row for each item.
_SPAN_PER_ROW = 32


@dataclass(frozen=True)
class TreeKernel(Kernel):
    """An item is a block of rows. It combines the leaves in the trees' order, in the output."""

    op: TreeEnsemble
    rows: Dim
    columns: Dim
    trees: Dim
    width: Dim  # the weights of a leaf

    def items(self, target: Target) -> Dim:
        return ceil_div(self.rows, _block(target))

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        y, x, nodes, roots, weights, first_targets = pointers
        trees, width, targets = k.size(self.trees), k.size(self.width), self.op.targets
        assert isinstance(trees, int) and isinstance(width, int)
        start = item * _block(k.target)
        stop = k.minimum(start + _block(k.target), k.size(self.rows))
        for cell in k.range(start * targets, stop * targets):
            y.store(cell, k.var(NEUTRAL[self.op.aggregate], FLOAT32))

        def add_trees(first: Index, count: int) -> None:
            for row in k.range(start, stop):
                tops = [cast(roots.load(first + tree), INT64) for tree in range(count)]
                for leaf in _walk(k, nodes, x + row * k.size(self.columns), tops):
                    target = 0 if width == targets else cast(first_targets.load(leaf), INT64)
                    self._combine(k, y + (row * targets + target), weights + leaf * width, width)

        whole, rest = divmod(trees, _TREES_AT_ONCE)
        if whole:
            for group in k.range(whole):
                add_trees(group * _TREES_AT_ONCE, _TREES_AT_ONCE)
        if rest:
            add_trees(trees - rest, rest)

    def _combine(self, k: Builder, scores: Pointer, weights: Pointer, width: int) -> None:
        """The tail is done in scalars: a load that follows a masked store has to wait for it."""

        def combine(at: Index, lanes: int) -> None:
            operands = [scores.load(at, lanes), weights.load(at, lanes)]
            scores.store(at, FormulaEmitter(k).call(self.op.aggregate, operands, FLOAT32))

        whole = width - width % k.lanes
        if whole:
            for column in k.range(0, whole, k.lanes):
                combine(column, k.lanes)
        for last in range(whole, width):
            combine(last, 1)


def _block(target: Target) -> int:
    return max(target.span // _SPAN_PER_ROW, 1)


def _walk(k: Builder, nodes: Pointer, features: Pointer, roots: Sequence[Var]) -> list[Var]:
    """The leaf that each tree gives. A walk that has ended reads node 0, and stays where it is."""
    places = [k.cell(root) for root in roots]
    with k.forever():
        all_ended = k.var(-1)
        for place in places:
            all_ended &= place.get()
        with k.when(all_ended < 0):
            k.leave()
        for place in places:
            at = place.get()
            ended = k.apply("shift_right", at, 63)  # all ones at a leaf
            node = nodes + (at & (ended ^ -1)) * (THRESHOLD + 1)
            value = features.load(cast(node.load(FEATURE), INT64))
            threshold = k.reinterpret(node.load(THRESHOLD), FLOAT32)
            side = cast(value <= threshold, INT64) + 2 * cast(value >= threshold, INT64)
            place.set((at & ended) | (cast(node.load(side), INT64) & (ended ^ -1)))
    return [place.get() ^ -1 for place in places]
