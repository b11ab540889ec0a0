"""Lays out the tensors of one device and stage in one buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flowengine.devices.memory.buffers import Location, aligned
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.planning.aliasing import Aliasing, Group, Kind
from flowengine.schedulers.planning.lifetimes import Slot, Use, find_conflicts


@dataclass(frozen=True)
class Layout:
    locations: dict[Value, Location]
    spans: dict[Slot, tuple[int, int]]  # the start and end of each tensor that is in the arena
    shared: dict[Workload, Kind]

    @property
    def nbytes(self) -> int:
        return max((end for _, end in self.spans.values()), default=0)

    @property
    def unshared(self) -> int:
        """What the tensors would take with no reuse."""
        return sum(aligned(end - start) for start, end in self.spans.values())

    def most_live(self, step: int | None = None) -> int:
        """The most bytes live at once, ever or in one step, if steps run in the stage's order."""
        most = 0
        live: list[Slot] = []
        coming = sorted(self.spans, key=lambda slot: slot.uses[0], reverse=True)
        moments = {slot.uses[0] for slot in coming if step in (None, slot.uses[0].step)}
        for now in sorted(moments | {Use(step or 0, 0)}):
            while coming and coming[-1].uses[0] <= now:
                live.append(coming.pop())
            live = [other for other in live if other.uses[-1] >= now]
            covered = reached = 0
            for start, end in sorted(self.spans[other] for other in live):
                covered += max(end - max(start, reached), 0)
                reached = max(reached, end)
            most = max(most, covered)
        return most


class Arena:
    def __init__(self, key: int, slots: Sequence[Slot], ancestors: Sequence[int]) -> None:
        """`slots` are in order of first use. `ancestors` has a bit mask for each step."""
        self.key = key
        self._slots, self._ancestors = slots, ancestors
        find_conflicts([slot for slot in slots if slot.port is None], ancestors)

    def lay_out(self, sizes: Sizes) -> Layout:
        """The largest group first, each at the lowest offset that is clear of its conflicts."""
        aliasing = Aliasing(self._slots, self._ancestors, sizes)
        layout, top = Layout({}, {}, aliasing.kinds), 0
        for group in sorted(aliasing.groups, key=lambda group: (group.is_apart, -group.nbytes)):
            base = 0
            if group.port is None:
                base = top if group.is_apart else _lowest(group, aliasing.lengths, layout.spans)
                top = max(top, aligned(base + group.nbytes))
            for slot, offset in group.offsets.items():
                if group.port is None:
                    layout.spans[slot] = base + offset, base + offset + aliasing.lengths[slot]
                key = self.key if group.port is None else group.port
                layout.locations[slot.value] = Location(key, base + offset)
        return layout


def _lowest(
    group: Group, lengths: Mapping[Slot, int], spans: Mapping[Slot, tuple[int, int]]
) -> int:
    # Each placed conflict rules out an open interval of offsets for the group.
    ruled_out = sorted(
        (spans[other][0] - offset - lengths[slot], spans[other][1] - offset)
        for slot, offset in group.offsets.items()
        for other in slot.conflicts
        if other in spans
    )
    base = 0
    for low, high in ruled_out:
        if base <= low:
            break
        base = max(base, aligned(high))
    return base
