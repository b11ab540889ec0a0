"""Finds and opens the devices that installed packages declare as entry points.

Reading every package's metadata takes time, so this module is imported only for a name that is not
one of flowengine's own, and to list the devices.
"""

from contextlib import ExitStack, closing
from importlib import metadata

from flowengine.devices.errors import DeviceError
from flowengine.devices.plugins import interface
from flowengine.devices.plugins.device import PluginDevice, require_name
from flowengine.devices.plugins.errors import plugin_errors

GROUP = "flowengine.devices"


def installed() -> dict[str, list[metadata.EntryPoint]]:
    """Each name, with all the entry points that claim it. No plug-in is imported."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    for point in sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name):
        found.setdefault(point.name, []).append(point)
    return found


def open_plugin(name: str) -> PluginDevice:
    """Makes a device of the class that is installed under this name."""
    require_name(name)
    if not (points := installed().get(name)):
        raise DeviceError(f"no installed package provides a device {name!r}")
    if len(points) > 1:
        raise DeviceError(f"{_packages(points)} each provide a device {name!r}: keep only one")
    with plugin_errors(name, f"open from package {_packages(points)}"), ExitStack() as on_failure:
        plugin = points[0].load()()
        if not isinstance(plugin, interface.Device):
            raise TypeError(f"{points[0].value} must make a plugins.Device, got {plugin!r}")
        on_failure.callback(plugin.close)
        device = PluginDevice(plugin, closes_plugin=True)
        if device.name != name:
            raise ValueError(f"its name is {device.name!r}, which is not its entry point's")
        on_failure.pop_all()
    return device


def describe_plugins() -> dict[str, str]:
    """Each one's description, or why it cannot be used. A forbidden name gets its package's too."""
    found = {}
    for name, points in installed().items():
        label = f"{name} ({_packages(points)})"
        try:
            require_name(name)
            label = name
            with closing(open_plugin(name)) as device:
                found[label] = device.description
        except DeviceError as error:
            found[label] = f"cannot be used: {error}"
    return found


def _packages(points: list[metadata.EntryPoint]) -> str:
    return " and ".join(sorted(point.dist.name if point.dist else point.value for point in points))
