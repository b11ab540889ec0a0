"""Finds OpenCL devices, and says how kernels should be shaped for each."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import pyopencl as cl

from flowengine.devices import host
from flowengine.devices.errors import DeviceError, OutOfMemoryError
from flowengine.devices.kernels.target import Target
from flowengine.devices.opencl.tiling import Kind, Tiling
from flowengine.ops.types import NARROW_DTYPES

_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU's OpenCL driver, or PoCL to run OpenCL on the "
    "CPU: `apt install pocl-opencl-icd`, or `pip install 'pyopencl[pocl]'` on Linux x86-64"
)
_NO_COMPILER = (
    "{device} cannot compile even an empty kernel, as happens when a driver is older than the "
    "CPU. Install a newer one, such as your system's PoCL (`apt install pocl-opencl-icd`). {error}"
)

# A GPU thread gets one short vector of a row, so that neighbouring threads read neighbouring
# memory, and a tile small enough for many threads to be resident.
GPU_TARGET = Target(
    lanes=4, registers=20, span=4, cache_bytes=0, narrow_dtypes=NARROW_DTYPES, team=256
)

# On a CPU that is newer than its compiler, PoCL reports vectors wider than it can compile, and
# aborts the process when one reaches a built-in function. So the compiler itself is asked.
_WIDTH_PROBE = """
#if !defined(__SSE2__) || defined(__AVX512F__)
kernel void lanes_16() {}
#elif defined(__AVX__)
kernel void lanes_8() {}
#else
kernel void lanes_4() {}
#endif
"""


def is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU)


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def is_pocl(device: cl.Device) -> bool:
    return device.platform.name == "Portable Computing Language"


@functools.cache
def _drivers_process() -> int:
    """The process that first used OpenCL. Drivers start threads, which a forked child lacks."""
    return host.process_id()


def list_devices() -> dict[str, cl.Device]:
    """Every device by its name in flowengine, GPUs first. Raises DeviceError if there is none."""
    _drivers_process()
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


def identify(device: cl.Device) -> str:
    """A key for the device and its driver, on which compiled code and measurements depend."""
    return f"{describe(device)}, {device.version}, {device.max_compute_units} units"


def tick_seconds(device: cl.Device) -> float:
    """The unit of profiling times. It should be 1 ns, but Apple's own chips count at 24 MHz."""
    is_apple_silicon = device.platform.name == "Apple" and device.name.startswith("Apple")
    return 125e-9 / 3 if is_apple_silicon else 1e-9


def kind_of(device: cl.Device) -> Kind:
    if is_cpu(device) and not is_gpu(device):
        return "cpu"
    has_fast_local_memory = device.local_mem_type == cl.device_local_mem_type.LOCAL
    return "discrete" if has_fast_local_memory and not device.host_unified_memory else "integrated"


def opencl_version(device: cl.Device) -> int:
    """The major number, from a text such as "OpenCL 3.0 CUDA"."""
    return int(device.version.split()[1].partition(".")[0])


def gpu_target(device: cl.Device) -> Target:
    """With the optional instructions that the driver reports."""
    extensions = device.extensions.split()
    has_subgroups = "cl_khr_subgroups" in extensions or "cl_intel_subgroups" in extensions
    if opencl_version(device) >= 3:  # where they need no extension
        has_subgroups = has_subgroups or device.max_num_sub_groups > 0
    has_dot = "cl_khr_integer_dot_product" in extensions
    return replace(GPU_TARGET, has_subgroups=has_subgroups, byte_dot="packed" if has_dot else None)


def language_options(device: cl.Device, target: Target) -> list[str]:
    """Kernels are OpenCL C 1.2, but drivers declare optional functions only for later versions."""
    version = min(opencl_version(device), 3)
    if version == 1 or not (target.has_subgroups or target.byte_dot):
        return ["-cl-std=CL1.2"]
    return [f"-cl-std=CL{version}.0", "-cl-uniform-work-group-size"]


def tiling_for(context: cl.Context) -> Tiling:
    [device] = context.devices
    kind = kind_of(device)
    if kind == "cpu":
        try:
            probe = cl.Program(context, _WIDTH_PROBE).build()
        except cl.RuntimeError as error:
            raise DeviceError(_NO_COMPILER.format(device=describe(device), error=error)) from error
        compiled_for = int(probe.kernel_names.removeprefix("lanes_"))
        lanes = max(4, min(device.native_vector_width_float, compiled_for))
        target = replace(Target.for_cpu(lanes), narrow_dtypes=NARROW_DTYPES)
    else:
        target = gpu_target(device)
    max_group = min(device.max_work_group_size, device.max_work_item_sizes[0])
    tiling = Tiling(kind, target, device.max_compute_units, max_group, device.local_mem_size)
    return tiling.limited_to(max_group)


@contextmanager
def driver_errors(name: str) -> Iterator[None]:
    """Turns pyopencl's errors into flowengine's, and refuses to use a driver after a fork."""
    if host.process_id() != _drivers_process():
        raise DeviceError(f"{name}: OpenCL drivers do not survive fork: start workers with spawn")
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemoryError(f"{name}: {error}") from error
    except cl.Error as error:
        raise DeviceError(f"{name}: {error}") from error
