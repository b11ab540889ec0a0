"""Makes whichever OpenCL device there is stand in for a given kind of hardware."""

import pyopencl as cl

from flowengine.devices.opencl import platforms


def act_as(kind, patch):
    """Tiles are ranked by the number of compute units too, which for PoCL is the host's cores."""
    patch.setattr(platforms, "kind_of", lambda device: kind)
    patch.setattr(cl.Device, "max_compute_units", 2)


def driver_error(routine, code):
    """What pyopencl raises when the driver returns that code."""
    is_memory = code == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
    kind = cl.MemoryError if is_memory else cl.RuntimeError
    return kind(cl._cl._ErrorRecord(msg="", code=code, routine=routine))
