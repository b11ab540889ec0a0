"""Makes whichever OpenCL device there is stand in for other hardware, or for faulty hardware."""

from functools import partial

import pyopencl as cl
import pytest

from flowengine.devices.opencl import platforms
from flowengine.schedulers.placement.costs import Costs
from flowengine.schedulers.routing.route import Route

# Some drivers log something for every build. flowengine hides that, but pytest resets its filter.
WARNINGS_ARE_ERRORS = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore::pyopencl.CompilerWarning"
)


def act_as(kind, patch):
    """Tiles are ranked by the number of compute units too, which for PoCL is the host's cores."""
    patch.setattr(platforms, "kind_of", lambda device: kind)
    patch.setattr(cl.Device, "max_compute_units", 2)


def driver_error(routine, code):
    """What pyopencl raises when the driver returns that code."""
    is_memory = code == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
    kind = cl.MemoryError if is_memory else cl.RuntimeError
    return kind(cl._cl._ErrorRecord(msg="", code=code, routine=routine))


class Fault:
    """Once `is_on`, each command of the given kind fails. `how` says when the driver admits it."""

    def __init__(self, patch, how="event", calls=("enqueue_nd_range_kernel", "enqueue_copy")):
        self.is_on, self._how = False, how
        for name in calls:
            patch.setattr(cl, name, partial(self._enqueue, getattr(cl, name)))

    def _enqueue(self, enqueue, queue, *arguments, **options):
        if not self.is_on:
            return enqueue(queue, *arguments, **options)
        if self._how == "call":
            raise driver_error("clEnqueue", cl.status_code.OUT_OF_RESOURCES)
        event = cl.UserEvent(queue.context)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        return event


def prefer(patch, name):
    """Makes that device seem much the fastest, as a GPU would be."""
    seconds = Costs.seconds

    def biased(costs, workload, device, sizes):
        return seconds(costs, workload, device, sizes) + (device.name != name) * 100

    patch.setattr(Costs, "seconds", biased)
    patch.setattr(Route, "learn", lambda *_: None)


def own_warnings(warned):
    """Without those of drivers that log something for every build, which only tests see."""
    return [each for each in warned if each.category is not cl.CompilerWarning]
