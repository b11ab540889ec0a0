"""Finds OpenCL devices, and says how kernels should be shaped for each."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyopencl as cl

from flowengine.devices.errors import DeviceError, OutOfMemoryError
from flowengine.devices.kernels.language import Target

_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU's OpenCL driver, or PoCL to run OpenCL on the "
    "CPU: `pip install 'pyopencl[pocl]'` on Linux x86-64, or `apt install pocl-opencl-icd`"
)

# A GPU thread gets one short vector of a row, so that neighbouring threads read neighbouring
# memory, and a tile small enough for many threads to be resident.
GPU_TARGET = Target(lanes=4, registers=20, span=4, cache_bytes=0)


def is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU)


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def list_devices() -> dict[str, cl.Device]:
    """Every device by its name in flowengine, GPUs first. Raises DeviceError if there is none."""
    found: list[cl.Device] = []
    with suppress(cl.Error):  # how the loader says that there is no platform
        for platform in cl.get_platforms():
            with suppress(cl.Error):  # how a platform says that it has no device
                found += platform.get_devices()
    if not found:
        raise DeviceError(_NO_DRIVER)
    found.sort(key=lambda device: not is_gpu(device))
    return {f"opencl:{number}".removesuffix(":0"): device for number, device in enumerate(found)}


def describe(device: cl.Device) -> str:
    kind = "GPU" if is_gpu(device) else "CPU" if is_cpu(device) else "accelerator"
    return f"{device.name.strip()} ({kind}, {device.platform.name} {device.driver_version})"


def target_for(device: cl.Device) -> Target:
    if not is_cpu(device):
        return GPU_TARGET
    return Target.for_cpu(max(4, min(device.native_vector_width_float, 16)))


@contextmanager
def driver_errors(name: str) -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemoryError(f"{name}: {error}") from error
    except cl.Error as error:
        raise DeviceError(f"{name}: {error}") from error
