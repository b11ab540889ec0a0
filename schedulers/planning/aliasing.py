"""Finds the tensors that can lie inside others, so that no copy or new memory is needed.

A contiguous Slice lies within its input. The inputs of a contiguous Concat are written straight
into its output. An elementwise result overwrites an input that nothing else needs any more.

This is decided once, for all sizes. Whether a slice is contiguous can depend on them, as when it
needs a batch of 1. Such an alias has guards, and where they fail the tensor gets bytes of its own.
The search assumes that all guards hold, which is the case that allows the least.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from flowengine.ops.graph import Value, Workload
from flowengine.ops.guards import Guard, at_least, equal, may_hold, recording
from flowengine.ops.movement import Concat, Slice
from flowengine.ops.sizes import Dim, known_divisor, never_negative, product
from flowengine.schedulers.planning.lifetimes import MOST_ALIVE, Slot, precedes

Kind: TypeAlias = Literal["view", "in place"]

_MOST_NESTED = 8  # guarded aliases within each other. Each adds to the work of a layout


class Alias(NamedTuple):
    """Says that a tensor lies within another, at a byte offset, if the guards hold."""

    parent: Slot
    offset: Dim
    guards: Sequence[Guard]
    workload: Workload  # that is spared a copy, or a buffer
    kind: Kind


@dataclass(eq=False)
class _Group:
    """A tensor, and all that lie within it."""

    root: Slot
    offsets: dict[Slot, Dim]  # from the root's start
    current: list[Slot]  # the members that have not been overwritten
    nesting: int = 0  # of guarded aliases


def find_aliases(slots: Sequence[Slot], ancestors: Sequence[int]) -> dict[Slot, Alias]:
    """`slots` are one arena's, in the order of their first uses."""
    search = _Search(slots, ancestors)
    for slot in slots:
        search.add(slot)
    return search.aliases


class _Search:
    """Looks at each tensor as it is written, and joins its group to those of its inputs."""

    def __init__(self, slots: Sequence[Slot], ancestors: Sequence[int]) -> None:
        self.aliases: dict[Slot, Alias] = {}
        self._slots: Mapping[Value, Slot] = {slot.value: slot for slot in slots}
        self._ancestors = ancestors
        self._groups: dict[Slot, _Group] = {}
        self._guarded: set[Slot] = set()  # those that lie in their group only if guards hold

    def add(self, slot: Slot) -> None:
        self._groups[slot] = _Group(slot, {slot: 0}, [slot])
        if not slot.writer or slot.nbytes == 0:
            return
        if isinstance(slot.writer.op, Concat):
            self._gather_parts(slot, slot.writer, slot.writer.op)
        elif slot.port is None and isinstance(slot.writer.op, Slice):
            self._look_into(slot, slot.writer, slot.writer.op)
        elif slot.port is None:
            self._overwrite(slot, slot.writer)

    def _gather_parts(self, whole: Slot, workload: Workload, op: Concat) -> None:
        rows = product(whole.value.dims[: op.axis])
        with recording() as guards:
            if known_divisor(rows) != 1 or not may_hold(equal(rows, 1)):
                return
            if whole.uses[0].inner and not _may_fill(workload.inputs, whole.value):
                return
        offset: Dim = 0
        for value in workload.inputs:
            part = self._movable(value, whole)
            if part and part not in self._guarded:
                root = self._groups[part].root
                if root is not whole and root.port is None and root.nbytes == part.nbytes:
                    self._join(root, Alias(whole, offset, guards, workload, "view"))
            offset += value.type.size * whole.value.type.stored.itemsize

    def _look_into(self, part: Slot, workload: Workload, op: Slice) -> None:
        [x] = workload.inputs
        with recording() as guards:
            first = _start_of_run(op, x)
            may_hold(at_least(part.nbytes, 1))  # an empty slice may start anywhere
        if first is not None and (whole := self._movable(x, part)):
            offset = first * x.type.stored.itemsize
            self._join(part, Alias(whole, offset, guards, workload, "view"))

    def _movable(self, value: Value, result: Slot) -> Slot | None:
        """The input's slot, if the result may share its bytes. A loop's state may still change."""
        slot = self._slots.get(value.storage)
        if not slot or slot.value.type.stored != result.value.type.stored:
            return None
        is_final = not slot.rewritten or precedes(slot.rewritten, result.uses[0], self._ancestors)
        return slot if is_final and self._groups[slot].nesting < _MOST_NESTED else None

    def _overwrite(self, result: Slot, workload: Workload) -> None:
        candidates, now = dict(self._pointwise(result, workload)), result.uses[0]

        def is_finished_with(other: Slot, lines_up: bool) -> bool:
            """Each use is an ancestor, or is this workload reading in step with its writing."""
            in_step = lines_up and other in candidates
            return all(
                precedes(u, now, self._ancestors) or (in_step and u == now) for u in other.uses
            )

        for slot, guards in sorted(candidates.items(), key=lambda pair: len(pair[1])):
            group = self._groups[slot]
            if len(group.current) > MOST_ALIVE or group.root.port is not None:
                continue
            starts = {other: group.offsets[other] - group.offsets[slot] for other in group.current}
            if all(
                is_finished_with(other, start == 0) or _is_outside(other, start, slot)
                for other, start in starts.items()
            ):
                group.current = [s for s, start in starts.items() if not _is_within(s, start, slot)]
                self._join(result, Alias(slot, 0, guards, workload, "in place"))
                return

    def _pointwise(self, result: Slot, workload: Workload) -> Iterator[tuple[Slot, list[Guard]]]:
        """The tensors that the workload reads only in step with writing its result, if guards hold.

        Those of a skip connection often have the result's extents, though names cannot prove it.
        """
        owners = [value.storage for value in workload.inputs]
        positions = workload.op.pointwise_inputs(len(owners))
        others = [owner for position, owner in enumerate(owners) if position not in positions]
        for value, owner in zip(workload.inputs, owners, strict=True):
            slot = self._slots.get(owner)
            if not slot or owner in others:
                continue
            if owner.type.stored.itemsize != result.value.type.stored.itemsize:
                continue
            if result.value.type.size in (value.type.size, owner.type.size):
                yield slot, []
            elif _look_alike(value, result.value) and self._groups[slot].nesting < _MOST_NESTED:
                with recording() as guards:
                    is_possible = may_hold(equal(result.nbytes, slot.nbytes))
                if is_possible:
                    yield slot, guards

    def _join(self, root: Slot, alias: Alias) -> None:
        """Moves the root's group into the parent's."""
        self.aliases[root] = alias
        group, target = self._groups[root], self._groups[alias.parent]
        shift = target.offsets[alias.parent] + alias.offset
        for slot, start in group.offsets.items():
            target.offsets[slot] = shift + start
            self._groups[slot] = target
        target.current += group.current
        if alias.guards or alias.parent in self._guarded:
            self._guarded.update(group.offsets)
        if alias.guards:
            target.nesting = max(target.nesting, group.nesting + 1, self._nesting_of(root))

    def _nesting_of(self, slot: Slot) -> int:
        count = 0
        while slot in self._guarded and slot in self.aliases:
            count, slot = count + bool(self.aliases[slot].guards), self.aliases[slot].parent
        return count


def _may_fill(parts: Sequence[Value], whole: Value) -> bool:
    """Whether the parts fill the whole exactly, as the type rules demand.

    Those are not checked for a body that a request skips. A part from outside that body is still
    written, and must not then lie on another part, or beyond the whole.
    """
    sizes = [part.type.size for part in parts]
    conditions = [equal(sum(sizes), whole.type.size), *(at_least(size, 0) for size in sizes)]
    conditions += [equal(part.type.size, part.storage.type.size) for part in parts]
    return all(map(may_hold, conditions))


def _look_alike(a: Value, b: Value) -> bool:
    """Whether their fixed extents are the same, and their open ones are on the same axes."""
    first, second = ([dim if isinstance(dim, int) else None for dim in x.dims] for x in (a, b))
    return first == second


def _is_outside(other: Slot, start: Dim, slot: Slot) -> bool:
    """Whether `other`, which starts so far after `slot` does, surely shares no byte with it."""
    return never_negative(start - slot.nbytes) or never_negative(-start - other.nbytes)


def _is_within(other: Slot, start: Dim, slot: Slot) -> bool:
    return other is slot or (
        never_negative(start) and never_negative(slot.nbytes - start - other.nbytes)
    )


def _start_of_run(op: Slice, x: Value) -> Dim | None:
    """The position of the slice's first element, if the others may follow it without a gap."""
    first: Dim = 0
    stride: Dim = 1
    run: Dim = 1
    for extent, start, step, count in reversed(
        list(zip(x.dims, op.starts, op.steps, op.counts, strict=True))
    ):
        if not may_hold(at_least(1, count), equal(step * stride, run)):
            return None
        first += start * stride
        stride, run = stride * extent, run * count
    return first
