"""Finds the tensors that can lie on top of each other, for one set of sizes.

A contiguous Slice lies within its input. The inputs of a contiguous Concat are written straight
into its output. An elementwise result overwrites an input that nothing else needs any more.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from flowengine.ops.graph import Value, Workload
from flowengine.ops.movement import Concat, Slice
from flowengine.ops.sizes import Sizes, evaluate
from flowengine.schedulers.planning.lifetimes import MOST_ALIVE, Slot, precedes

Kind: TypeAlias = Literal["view", "in place"]


@dataclass(eq=False)
class Group:
    """Tensors at fixed offsets from each other."""

    offsets: dict[Slot, int]
    nbytes: int
    port: int | None  # if it has one, the group lies in that buffer and needs no room in the arena
    current: list[Slot]  # the members that have not been overwritten

    @property
    def is_apart(self) -> bool:
        return any(slot.is_apart for slot in self.offsets)


class Aliasing:
    def __init__(self, slots: Sequence[Slot], ancestors: Sequence[int], sizes: Sizes) -> None:
        """`slots` are one arena's, in the order of their first uses."""
        self.lengths = {slot: evaluate(slot.value.type.nbytes, sizes) for slot in slots}
        self.kinds: dict[Workload, Kind] = {}
        self._slots: Mapping[Value, Slot] = {slot.value: slot for slot in slots}
        self._ancestors, self._sizes = ancestors, sizes
        self._groups: dict[Slot, Group] = {}
        for slot, length in self.lengths.items():
            self._groups[slot] = Group({slot: 0}, length, slot.port, [slot])
            if not slot.writer or not length:
                continue
            if isinstance(slot.writer.op, Concat):
                self._gather_parts(slot, slot.writer, slot.writer.op)
            elif slot.port is None and isinstance(slot.writer.op, Slice):
                self._look_into(slot, slot.writer, slot.writer.op)
            elif slot.port is None:
                self._overwrite(slot, slot.writer)

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self._groups.values()))

    def _gather_parts(self, whole: Slot, workload: Workload, op: Concat) -> None:
        if math.prod(whole.value.type.shape_at(self._sizes)[: op.axis]) != 1:
            return
        target, offset = self._groups[whole], 0
        for value in workload.inputs:
            length = evaluate(value.type.size, self._sizes) * whole.value.type.stored.itemsize
            part = self._slots.get(value.storage)
            group = self._groups[part] if part and _stored_alike(part, whole) else target
            if group is not target and group.port is None and group.nbytes == length:
                self._move(group, target, offset)
                self.kinds[workload] = "view"
            offset += length

    def _look_into(self, part: Slot, workload: Workload, op: Slice) -> None:
        [x] = workload.inputs
        whole, first = self._slots.get(x.storage), _start_of_run(op, x, self._sizes)
        if whole and first is not None and _stored_alike(part, whole):
            group = self._groups[whole]
            offset = group.offsets[whole] + first * x.type.stored.itemsize
            self._move(self._groups[part], group, offset)
            self.kinds[workload] = "view"

    def _overwrite(self, result: Slot, workload: Workload) -> None:
        candidates, now = list(self._pointwise(result, workload)), result.uses[0]

        def is_finished_with(other: Slot, lines_up: bool) -> bool:
            """Each use is an ancestor, or is this workload reading in step with its writing."""
            in_step = lines_up and other in candidates
            return all(
                precedes(u, now, self._ancestors) or (in_step and u == now) for u in other.uses
            )

        for slot in candidates:
            group = self._groups[slot]
            if len(group.current) > MOST_ALIVE:
                continue
            spans = {
                s: (group.offsets[s], group.offsets[s] + self.lengths[s]) for s in group.current
            }
            start, end = group.offsets[slot], group.offsets[slot] + self.lengths[slot]
            touched = [(s, a == start) for s, (a, b) in spans.items() if a < end and start < b]
            if group.port is None and all(is_finished_with(*each) for each in touched):
                group.current = [s for s, (a, b) in spans.items() if a < start or b > end]
                self._move(self._groups[result], group, start)
                self.kinds[workload] = "in place"
                return

    def _pointwise(self, result: Slot, workload: Workload) -> Iterator[Slot]:
        """The tensors that the workload reads only in step with writing its result."""
        owners = [value.storage for value in workload.inputs]
        positions = workload.op.pointwise_inputs(len(owners))
        others = [owner for position, owner in enumerate(owners) if position not in positions]
        for owner in owners:
            slot = self._slots.get(owner)
            if (
                slot
                and owner not in others
                and owner.type.stored.itemsize == result.value.type.stored.itemsize
                and self.lengths[slot] == self.lengths[result]
            ):
                yield slot

    def _move(self, group: Group, target: Group, offset: int) -> None:
        for slot, start in group.offsets.items():
            target.offsets[slot] = offset + start
            self._groups[slot] = target
        target.current += group.current


def _stored_alike(a: Slot, b: Slot) -> bool:
    return a.value.type.stored == b.value.type.stored


def _start_of_run(op: Slice, x: Value, sizes: Sizes) -> int | None:
    """The position of the slice's first element, if the others follow it without a gap."""
    first, stride, run = 0, 1, 1
    axes = zip(x.type.shape_at(sizes), op.starts, op.steps, op.counts, strict=True)
    for extent, start, step, dim in reversed(list(axes)):
        count = evaluate(dim, sizes)
        if count > 1 and evaluate(step, sizes) * stride != run:
            return None
        first += evaluate(start, sizes) * stride
        stride, run = stride * extent, run * count
    return first
