"""Tells, without loading any driver, that a machine surely has no OpenCL GPU.

Asking OpenCL loads every installed driver, and PoCL alone takes 64 MB and a tenth of a second.
"""

import os
import sys
from pathlib import Path

_NODES = Path("/dev")
# How Linux offers a GPU to PoCL, or to a vendor's library that is not registered as a driver.
_GPU_NODES = ("nvidia", "nvgpu", "nvhost", "kfd", "dxg", "mali", "kgsl", "galcore", "pvr")
_DRIVER_LISTS = Path("/etc/OpenCL/vendors"), Path(sys.prefix, "etc/OpenCL/vendors")
_VARIABLES = ("OCL_ICD_", "OPENCL_", "OCLGRIND_", "POCL_DEVICES", "LD_PRELOAD")  # may add drivers


def may_have_gpu() -> bool:
    """False only on Linux with no GPU's device file, and with no registered driver but PoCL."""
    if sys.platform != "linux" or any(name.startswith(_VARIABLES) for name in os.environ):
        return True
    drivers = (name for folder in _DRIVER_LISTS for name in _names_in(folder))
    return (
        any("pocl" not in name for name in drivers)
        or any(name.startswith(_GPU_NODES) for name in _names_in(_NODES))
        or any(name.startswith("render") for name in _names_in(_NODES / "dri"))
    )


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*")]
