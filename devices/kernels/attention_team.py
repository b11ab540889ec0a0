"""The kernel for Attention on a GPU, where a team of items shares a few queries.

As in attention.py, each lane of a vector belongs to one query, and the softmax is online. A block
has one key for each member, who scores it. The weights go through local memory, and each member
then mixes the values for its own features. So no item holds an array.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.attention_spec import (
    AttentionSpec,
    gives_zeros,
    shift_for,
    with_sink,
)
from flowengine.devices.kernels.indexing import dot, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Member, Team
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32

_UNROLLED = 8  # keys that are mixed in one round of the loop


@dataclass(frozen=True)
class TeamAttention(Kernel):
    """Attention with a team for each vector of rows. Rows and pointers are `AttentionKernel`'s."""

    spec: AttentionSpec
    team: Team
    tiles: Dim  # in each group of heads

    has_bounded_indices = True

    @property
    def group(self) -> int:
        return self.team.group

    def items(self, target: Target) -> Dim:
        return self.team.items(self.spec.batch * self.spec.groups * self.tiles)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        tile, keys = _Tile(self, item, pointers), k.size(self.spec.keys)
        tile.load_queries()
        for start in k.range(0, keys, self.team.size):
            has_weight = tile.exponentiate(tile.score(start))
            with k.when(has_weight):
                tile.mix(start, k.minimum(keys - start, self.team.size))
        tile.store_results()


class _Tile:
    """One member's part in its team's rows, and the steps of its work."""

    def __init__(self, kernel: TeamAttention, item: Var, pointers: Sequence[Pointer]) -> None:
        k, spec, size = item.k, kernel.spec, kernel.team.size
        self._k, self._spec, self._pointers = k, spec, pointers
        self._member = Member(item, kernel.team)
        extents = [k.size(spec.groups), k.size(kernel.tiles)]
        self._sample, self._group, number = unravel(self._member.task, extents)
        top, rows = number * k.lanes, k.size(spec.queries) * spec.heads
        self._rows = rows - top
        # Rows past the end repeat the last, and are not stored.
        self._places = [self._place(k.minimum(top + n, rows - 1)) for n in range(k.lanes)]

        # Where there are more members than features, several share each feature's keys.
        across = math.gcd(2 ** math.ceil(math.log2(spec.width)), size)
        self._mixer = Member(item, Team(size // across, across))
        self._features = [item % across + first for first in range(0, spec.width, across)]

        self._queries = k.local_array(FLOAT32, spec.depth * k.lanes)
        self._weights = k.local_array(FLOAT32, size * k.lanes)
        self._peak = k.cell(-math.inf, FLOAT32, k.lanes)
        self._total = k.cell(0, FLOAT32, k.lanes)  # of its own keys' weights
        self._sums = [k.cell(0, FLOAT32, k.lanes) for _ in self._features]

    def load_queries(self) -> None:
        k, spec = self._k, self._spec
        rows = [self._pointers[1] + spec.tensors[1].offset(k, *place) for place in self._places]
        for feature in self._member.range(0, spec.depth):
            line = k.vector([row.load(feature) for row in rows])
            self._queries.store(feature * k.lanes, line * spec.scale)
        k.barrier()

    def score(self, start: Var) -> Var:
        """The scores of its own key of a block. A key that all the rows hide is not read."""
        k, spec, key = self._k, self._spec, start + self._member.number
        score = k.cell(-math.inf, FLOAT32, k.lanes)
        with k.when(key < k.size(spec.keys)):
            if spec.bias is None:
                score.set(spec.capped(self._products(key)))
            else:
                score.set(bias := self._bias(key))
                with k.when(k.any(~(bias <= spec.hiding))):
                    score.set(spec.biased(spec.capped(self._products(key)), bias))
        return score.get()

    def exponentiate(self, score: Var) -> Var:
        """Shares a block's weights, and rescales the sums. Says whether any weight is not 0."""
        k, before = self._k, self._peak.get()
        best = self._member.combine(score, k.maximum)
        self._peak.set(k.maximum(before, best))
        shift = shift_for(self._peak.get())
        weight, factor = functions.exp_of_negative(score - shift), functions.exp(before - shift)
        self._total.set(k.fma(self._total.get(), factor, weight))
        for total in self._sums:
            total.set(total.get() * factor)
        self._weights.store(self._member.number * k.lanes, weight)
        k.barrier()
        return k.any(~functions.exp_of_negative(best - shift).equals(0))

    def mix(self, start: Var, keys: Var) -> None:
        """Adds a block's weighted values to the sums."""
        k, spec = self._k, self._spec
        block, stride = self._row(3, start), k.size(spec.tensors[3].strides[2])
        columns = [block + k.minimum(feature, spec.width - 1) for feature in self._features]
        for key, count in self._mixer.rounds(keys, _UNROLLED):
            lines, row = self._weights + key * k.lanes, [each + key * stride for each in columns]
            for n in range(count):
                weights = lines.load(n * k.lanes, k.lanes)
                for value, total in zip(row, self._sums, strict=True):
                    total.set(k.fma(weights, value.load(n * stride), total.get()))

    def store_results(self) -> None:
        k, spec = self._k, self._spec
        total = self._member.combine(self._total.get(), operator.add)
        if spec.has_sinks:
            sinks = k.vector([self._pointers[-1].load(head) for _, head, _ in self._places])
            total = with_sink(total, sinks, self._peak.get())
        is_zero = gives_zeros(spec.zeroes, total, k.size(spec.keys))
        rows = [self._pointers[0] + spec.tensors[0].offset(k, *place) for place in self._places]
        for feature, part in zip(self._features, self._sums, strict=True):
            results = k.select(is_zero, 0, self._mixer.combine(part.get(), operator.add) / total)
            with self._mixer.leading():
                for lane, row in enumerate(rows):
                    with k.when((feature < spec.width) & (self._rows > lane)):
                        row.store(feature, k.extract(results, lane))

    def _place(self, row: Var) -> tuple[Var, Var, Var]:
        """The sample, head and query of one of the group's rows."""
        query, head = unravel(row, [self._spec.heads])
        return self._sample, self._group * self._spec.heads + head, query

    def _row(self, tensor: int, key: Var) -> Pointer:
        """Where a key starts in K or V."""
        place = self._sample, self._group * self._spec.heads, key
        return self._pointers[tensor] + self._spec.tensors[tensor].offset(self._k, *place)

    def _products(self, key: Var) -> Var:
        k, row = self._k, self._row(2, key)
        total = k.cell(0, FLOAT32, k.lanes)
        for column, count in k.vectors(self._spec.depth):
            features, lines = row.load(column, k.lanes, count), self._queries + column * k.lanes
            for lane in range(count if isinstance(count, int) else k.lanes):
                line = lines.load(lane * k.lanes, k.lanes)
                total.set(k.fma(line, k.extract(features, lane), total.get()))
        return total.get()

    def _bias(self, key: Var) -> Var:
        k, spec = self._k, self._spec
        assert spec.bias is not None
        operands = [
            k.vector([operand.load(dot(k, (*place, key), strides)) for place in self._places])
            for operand, strides in zip(self._pointers[4:], spec.bias_strides, strict=False)
        ]
        return k.var(spec.bias.run(functions.FormulaEmitter(k), operands), FLOAT32, k.lanes)
