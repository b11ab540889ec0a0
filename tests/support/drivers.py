"""Makes whichever OpenCL device there is stand in for a given kind of hardware."""

import pyopencl as cl

from flowengine.devices.opencl import platforms


def act_as(kind, patch):
    """Tiles are ranked by the number of compute units too, which for PoCL is the host's cores."""
    patch.setattr(platforms, "kind_of", lambda device: kind)
    patch.setattr(cl.Device, "max_compute_units", 2)
