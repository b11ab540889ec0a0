"""Opens devices by name. A device's library is imported only when the device is wanted."""

import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress

from flowengine.devices.cache import DiskCache
from flowengine.devices.device import Device
from flowengine.devices.errors import DeviceError
from flowengine.devices.gpus import may_have_gpu
from flowengine.devices.reference import ReferenceDevice
from flowengine.devices.simulated import SimulatedDevice


def canonical_name(name: object, known: Collection[str] = ()) -> str:
    """Checks a device's name, and shortens "opencl:0" to "opencl".

    Names in `known` pass unchanged. They are an engine's, whose simulated devices may have any
    name.
    """
    if isinstance(name, str) and name in known:
        return name
    if isinstance(name, str) and re.fullmatch(r"cpu|reference|opencl(:(0|[1-9]\d*))?", name):
        return name.removesuffix(":0")

    from flowengine.devices.plugins.registry import installed

    plugins = installed()
    if isinstance(name, str) and name in plugins:
        return name
    names = ", ".join(map(repr, dict.fromkeys(["cpu", "opencl", "opencl:N", *plugins])))
    raise DeviceError(f"unknown device {name!r}: use {names} or 'reference'")


def default_names() -> list[str]:
    """cpu, then each OpenCL GPU. An OpenCL device that is really the CPU has to be named."""
    if not may_have_gpu():
        return ["cpu"]

    from flowengine.devices.opencl.platforms import is_gpu, list_devices

    names = ["cpu"]
    with suppress(DeviceError):  # no driver
        names += [name for name, device in list_devices().items() if is_gpu(device)]
    return names


def working_default_names(cache: DiskCache) -> list[str]:
    """The devices that a default engine would have. It opens each GPU to find out."""
    first, *gpus = default_names()
    opened = open_devices(gpus, 1, cache, (), optional=gpus)
    for device in opened:
        device.close()
    return [first, *(device.name for device in opened if device.name in gpus)]


def describe_all() -> dict[str, str]:
    """Every device's description, or for a missing OpenCL driver what to install."""
    from flowengine.devices.cpu.jit import InstructionSet
    from flowengine.devices.opencl.platforms import describe, list_devices

    try:
        opencl = {name: describe(device) for name, device in list_devices().items()}
    except DeviceError as error:
        opencl = {"opencl": str(error)}
    return {
        "cpu": InstructionSet.of_host().description,
        **opencl,
        "reference": ReferenceDevice(1).description,
    }


def open_devices(
    wanted: Sequence[str | SimulatedDevice | Device],
    threads: int,
    cache: DiskCache,
    discrete: Collection[str],
    optional: Collection[str] = (),
) -> list[Device]:
    """The devices in order, with reference last unless it is named.

    An `optional` one that cannot be opened is left out, with a warning.
    """
    devices: list[Device] = []
    with ExitStack() as on_failure:
        for each in dict.fromkeys([*wanted, "reference"]):
            if isinstance(each, Device):
                devices.append(each)
            elif isinstance(each, SimulatedDevice):
                from flowengine.devices.simulator.device import Simulator

                devices.append(Simulator(each))
            else:
                try:
                    devices.append(_open(each, threads, cache, each in discrete))
                except DeviceError as error:
                    if each not in optional:
                        raise
                    warnings.warn(f"{each} cannot be opened, so is not used: {error}", stacklevel=1)
                    continue
            on_failure.callback(devices[-1].close)
        on_failure.pop_all()
    return devices


def _open(name: str, threads: int, cache: DiskCache, discrete: bool) -> Device:
    if name == "reference":
        return ReferenceDevice(threads)
    if name == "cpu":
        from flowengine.devices.cpu.device import CpuDevice

        return CpuDevice(threads, cache)
    if name.partition(":")[0] != "opencl":
        from flowengine.devices.plugins.registry import open_plugin

        return open_plugin(name)

    from flowengine.devices.opencl.device import OpenClDevice

    return OpenClDevice(name, cache, discrete)
