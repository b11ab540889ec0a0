"""Lays out the tensors of one device and stage in one buffer.

Two tensors share bytes only if every use of the first is an ancestor of the second's writer.
Lifetimes read off one topological order would be wrong, since independent steps run at once.
Which tensors conflict does not depend on the sizes, so it is worked out once for a model.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flowengine.devices.memory import ALIGNMENT
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Sizes, evaluate


class Use(NamedTuple):
    step: int  # one past the last step means that a later stage uses the tensor
    position: int  # within the step, whose workloads form a chain


@dataclass(eq=False)
class Slot:
    value: Value
    uses: list[Use]  # in the stage's order, so the writer is first
    conflicts: list["Slot"] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Layout:
    offsets: dict[Value, int]
    nbytes: int
    lower_bound: int  # the most bytes live at once, if the steps run in the stage's order
    unshared: int  # what the tensors would take with no reuse


class Arena:
    def __init__(self, key: int, slots: Sequence[Slot], ancestors: Sequence[int]) -> None:
        """`slots` are in their writers' order. `ancestors` has a bit mask for each step."""
        self.key = key
        self._slots = slots

        def is_over(slot: Slot, now: Use, finished: int) -> bool:
            return all(
                use.position < now.position if use.step == now.step else finished >> use.step & 1
                for use in slot.uses
            )

        # The steps that precede every writer in a later step. Their tensors need no more attention.
        settled, common = {}, -1
        for step in sorted({slot.uses[0].step for slot in slots}, reverse=True):
            settled[step] = common
            common &= ancestors[step]

        watched: list[Slot] = []
        for slot in slots:
            now = slot.uses[0]
            slot.conflicts = [s for s in watched if not is_over(s, now, ancestors[now.step])]
            for other in slot.conflicts:
                other.conflicts.append(slot)
            later = settled[now.step]
            watched = [
                other
                for other in watched
                if other.conflicts[-1:] == [slot]
                or not all(later >> u.step & 1 for u in other.uses)
            ]
            watched.append(slot)

    def lay_out(self, sizes: Sizes) -> Layout:
        """Largest first, each at the lowest offset that is clear of its conflicts."""
        lengths = {slot: _aligned(evaluate(slot.value.type.nbytes, sizes)) for slot in self._slots}
        offsets: dict[Slot, int] = {}
        for slot in sorted(self._slots, key=lengths.__getitem__, reverse=True):
            offset = 0
            for start, length in sorted(
                (offsets[s], lengths[s]) for s in slot.conflicts if s in offsets
            ):
                if start >= offset + lengths[slot]:
                    break
                offset = max(offset, start + length)
            offsets[slot] = offset

        changes = [(slot.uses[0], 0, length) for slot, length in lengths.items()]
        changes += [(slot.uses[-1], 1, -length) for slot, length in lengths.items()]
        return Layout(
            {slot.value: offset for slot, offset in offsets.items()},
            max(offset + lengths[slot] for slot, offset in offsets.items()),
            max(itertools.accumulate(change for *_, change in sorted(changes))),
            sum(lengths.values()),
        )


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
