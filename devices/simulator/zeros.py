"""What a segment does in place of its arithmetic, on a device with `results="zeros"`.

It computes the workloads that steer the request. Of the others' outputs it clears only those that
something will read, which for most models are just the model's own.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from flowengine.devices.memory.buffers import Buffers
from flowengine.devices.reference import Evaluation, Places
from flowengine.devices.simulator.steering import Role
from flowengine.ops.graph import Value
from flowengine.ops.movement import Concat, Slice
from flowengine.ops.sizes import Sizes, evaluate
from flowengine.ops.suppression import Suppression

# A workload's position in its segment, and something to do to a request's buffers when it ends.
Action: TypeAlias = tuple[int, Callable[[Buffers], None]]

_BYTE = np.dtype(np.uint8)
_MINUS_ONE = 0xFF  # in each byte of an integer. It is how Suppression says that it kept no box


def actions_for(
    routines: Sequence[Evaluation], roles: Sequence[Role], sizes: Sizes, places: Places
) -> list[Action]:
    """In order, since tensors take over the bytes of earlier ones."""
    pairs = list(zip(routines, roles, strict=True))
    unread = Counter(
        x.storage for r, role in pairs if role.action != "compute" for x in r.workload.inputs
    )

    def bytes_of(value: Value) -> tuple[int, int, int]:
        key, start = places[value.storage]
        return key, start, start + evaluate(value.type.nbytes, sizes)

    actions: list[Action] = []
    for position, (routine, role) in reversed(list(enumerate(pairs))):
        workload = routine.workload
        for y, reads in zip(workload.outputs, role.reads, strict=True):
            if role.action == "compute" or reads <= unread[y]:
                continue
            key, start, stop = bytes_of(y)
            # A slice may lie within its input, and inputs within their concatenation. Such bytes
            # may be the caller's or a state's, so they are left to whoever made them.
            shared = []
            for x in workload.inputs if isinstance(workload.op, Concat | Slice) else ():
                if not x.storage.is_constant:
                    other, first, last = bytes_of(x)
                    if other == key and first < stop and start < last:
                        shared.append((first, last))
                        unread[x.storage] -= 1
            byte = _MINUS_ONE if isinstance(workload.op, Suppression) else 0
            for gap in _gaps(start, stop, shared):
                actions.append((position, partial(_fill, key, *gap, byte)))
        if role.action != "skip":
            actions.append((position, partial(routine.run, sizes, places)))
    return actions[::-1]


def _gaps(start: int, stop: int, taken: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The parts of a range that lie in none of the others."""
    for first, last in sorted([*taken, (stop, stop)]):
        if start < first:
            yield start, first
        start = max(start, last)


def _fill(key: int, start: int, stop: int, byte: int, buffers: Buffers) -> None:
    buffers[key].array(start, (stop - start,), _BYTE).fill(byte)
