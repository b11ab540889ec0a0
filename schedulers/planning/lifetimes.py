"""When each tensor of a stage is used, and which ones may never share bytes.

Two tensors are kept apart unless every use of the first is an ancestor of the second's writer.
Lifetimes read off one topological order would be wrong, since independent steps run at once.
None of this depends on the sizes, so it is worked out once for a model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Dim

# The search is quadratic in the tensors that are alive at once. Past this many, the oldest get
# bytes of their own, for good.
MOST_ALIVE = 128


class Use(NamedTuple):
    """A moment in a stage at which a tensor is read or written."""

    step: int  # one past the last step means after the stage
    position: int  # within the step, whose workloads form a chain
    inner: int = 0  # among the steps of an inlined If or Loop


@dataclass(eq=False)
class Slot:
    """A tensor in one memory."""

    value: Value
    uses: list[Use]  # in the stage's order, so the writer is first
    writer: Workload | None = None  # None for scratch, and for a copy
    port: int | None = None  # the key of its buffer, if it is an input or an output
    is_apart: bool = False  # if so its conflicts are not all known
    rewritten: Use | None = None  # its last write, if an inlined If or Loop gives it several

    @property
    def nbytes(self) -> Dim:
        return self.value.type.nbytes


def precedes(use: Use, now: Use, ancestors: Sequence[int]) -> bool:
    """`ancestors` has a bit mask for each step."""
    if use.step == now.step:
        return use < now
    return bool(ancestors[now.step] >> use.step & 1)


def find_conflicts(slots: Sequence[Slot], ancestors: Sequence[int]) -> dict[Slot, list[Slot]]:
    """For each slot, the earlier ones that it may not overlap. They are in their writers' order."""
    # The steps that precede every writer in a later step. Their tensors need no more attention.
    settled, common = {}, -1
    for step in sorted({slot.uses[0].step for slot in slots}, reverse=True):
        settled[step] = common
        common &= ancestors[step]

    conflicts: dict[Slot, list[Slot]] = {}
    watched: list[Slot] = []
    for slot in slots:
        now, later = slot.uses[0], settled[slot.uses[0].step]
        found = conflicts[slot] = [
            other
            for other in watched
            if other.uses[-1] >= now or not all(precedes(u, now, ancestors) for u in other.uses)
        ]
        if len(found) < len(watched):
            live = set(found)
            watched = [
                other
                for other in watched
                if other in live or not all(later >> u.step & 1 for u in other.uses)
            ]
        watched.append(slot)
        if len(watched) > MOST_ALIVE:
            watched.pop(0).is_apart = True
    return conflicts
