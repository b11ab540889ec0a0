"""A model's constants: stored once on each device, and freed together."""

from collections import Counter
from collections.abc import Mapping

from flowengine.devices.budget import Budget
from flowengine.devices.buffers import Buffer, aligned
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Constants
from flowengine.devices.memory import Memory
from flowengine.ops.graph import Value
from flowengine.ops.types import Array


class Weights:
    def __init__(self, budget: Budget, cancellation: Cancellation) -> None:
        self.nbytes: Counter[Memory] = Counter()
        self._budget, self._cancellation = budget, cancellation
        self._buffers: list[Buffer] = []

    def store(self, memory: Memory, arrays: Mapping[Value, Array]) -> Constants:
        """Copies the arrays into as few buffers as the device allows."""
        sizes: list[int] = []
        places = {}
        for value, array in arrays.items():
            if not sizes or aligned(sizes[-1]) + array.nbytes > memory.largest:
                sizes.append(0)
            places[value] = len(sizes) - 1, aligned(sizes[-1])
            sizes[-1] = aligned(sizes[-1]) + array.nbytes
        buffers = self._budget.allocate("storing the weights", memory, sizes, self._cancellation)
        self._buffers += buffers
        self.nbytes[memory] += sum(sizes)
        for value, (number, offset) in places.items():
            memory.upload(arrays[value], buffers[number], offset)
        return {value: (buffers[number], offset) for value, (number, offset) in places.items()}

    def free(self) -> None:
        """Idle arenas go too, since they may have been sized for this model."""
        while self._buffers:
            self._buffers.pop().discard()
        while self.nbytes:
            self._budget.give_back(*self.nbytes.popitem(), empty_pool=True)
