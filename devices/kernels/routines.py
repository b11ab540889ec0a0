"""Routines: a model's workloads as kernel calls, compiled once for a device and for all sizes.

They are plain data, which the model cache stores. `lowered.py` makes them.
"""

from typing import NamedTuple

from flowengine.devices.device import Constants, Library
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Dim, Dims

# Requests run in lock-step only if they read more weights than a core's caches would keep anyway,
# and only if each has so few rows that reading is a good part of its time.
LEAST_SHARED_BYTES = 8 << 20
MAX_SHARED_ROWS = 48


class Place(NamedTuple):
    """A kernel's operand: a tensor, and an offset into it."""

    value: Value
    offset: Dim = 0  # in elements


class Status(Value):
    """Stands for the request's status words in a call. The program gives each call its own two."""


class SharedProduct(NamedTuple):
    """The form of a call that multiplies its weights by the rows of several requests at once."""

    kernel: int  # its number in the library
    rows: Dim  # that one request brings
    panels: int
    height: int  # of its tiles
    weight_bytes: int
    row_work: int


class CompiledCall(NamedTuple):
    """A call of one of a library's kernels."""

    kernel: int  # its number in the library
    places: tuple[Place, ...]
    arguments: Dims
    items: Dim
    work: Dim
    reuses_earlier_items: bool
    shared: SharedProduct | None = None


class KernelRoutine(NamedTuple):
    """One workload's calls. They are listed by workload, since an inlined If or Loop has many."""

    workload: Workload
    calls: dict[Workload, list[CompiledCall]]
    constants: Constants
    library: Library

    def scratch(self, workload: Workload) -> list[Value]:
        """The tensors that only the workload's own calls know of."""
        used = dict.fromkeys(p.value for call in self.calls[workload] for p in call.places)
        known = {*workload.inputs, *workload.outputs}
        return [x for x in used if not (x in known or x.is_constant or isinstance(x, Status))]
