"""Adapts a plug-in to the `Device` interface that the schedulers know."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowengine.devices.device import Compilation, Constants, Device, Library, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import Buffers
from flowengine.devices.plugins import interface
from flowengine.devices.plugins.errors import plugin_errors
from flowengine.devices.plugins.memory import OwnMemory, PluginMemory
from flowengine.devices.plugins.workloads import NotOffered, offered
from flowengine.devices.reference import Interpreter, Places
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Value, Workload, constants_in
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array

_RESERVED = ("cpu", "reference", "host")


def require_name(name: object) -> None:
    """Raises DeviceError unless a plug-in may have this name."""
    if name in _RESERVED or str(name).startswith("opencl"):
        raise DeviceError(f"the name {name!r} is flowengine's own")
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        rule = "a device's name is a lower-case letter, then such letters, digits or underscores"
        raise DeviceError(f"{rule}, got {name!r}")


class PluginDevice(Device):
    """Runs a segment by calling the plug-in's kernels one after another."""

    memory: PluginMemory
    is_plugin = is_slow_to_compile = True
    allows_aliases = False

    def __init__(self, plugin: interface.Device, closes_plugin: bool) -> None:
        require_name(getattr(plugin, "name", None))
        name, own = plugin.name, plugin.memory
        if not (isinstance(plugin.description, str) and isinstance(plugin.version, str | None)):
            raise DeviceError(f"the description and version of device {name!r} must be text")
        if not isinstance(own, interface.Memory | None):
            raise DeviceError(f"the memory of device {name!r} must be a plugins.Memory, or None")
        memory = PluginMemory(name) if own is None else OwnMemory(name, own)
        description = plugin.description or type(plugin).__name__
        super().__init__(name, description, PrioritySemaphore("compute", 1), memory)
        self.plugin, self._closes_plugin = plugin, closes_plugin

    @property
    def identity(self) -> str:
        kind, version = type(self.plugin), self.plugin.version
        return f"{self.name}, {self.description}, {kind.__module__}.{kind.__qualname__} {version}"

    @property
    def code_identity(self) -> str | None:
        return None if self.plugin.version is None else f"{self.identity}, {self.memory.isolation}"

    def refusal(self, workload: Workload) -> str | None:
        try:
            return None if workload.is_view else self.ask(offered(workload))
        except NotOffered as lack:
            return str(lack)

    def ask(self, workload: interface.Workload) -> str | None:
        """The plug-in's refusal."""
        with plugin_errors(self.name, f"say whether it runs {workload.name!r}"):
            answer: object = self.plugin.refusal(workload)
            if answer is None or (isinstance(answer, str) and answer):
                return answer
            raise TypeError(f"refusal must return None or a reason, got {answer!r}")

    def kernel_for(self, workload: interface.Workload) -> interface.Kernel:
        with plugin_errors(self.name, f"compile {workload.name!r}"):
            if not callable(kernel := self.plugin.compile(workload)):
                raise TypeError(f"compile must return a function, got {kernel!r}")
        return kernel

    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        constants = store({**constants_in(x for workload in workloads for x in workload.inputs)})
        library = PluginLibrary(self, workloads, constants)
        calls = {w: KernelCall(w, library, number) for number, w in enumerate(workloads)}
        return Compilation(calls, library)

    def link(self, routines: Sequence[Any]) -> Program:
        return Interpreter(routines)

    def self_test(self) -> None:
        with plugin_errors(self.name, "test itself"):
            self.plugin.self_test()
        super().self_test()

    def close(self) -> None:
        closes_plugin, self._closes_plugin = self._closes_plugin, False
        try:
            self.memory.close()
        finally:
            if closes_plugin:
                with plugin_errors(self.name, "close"):
                    self.plugin.close()


class PluginLibrary(Library):
    """The cache cannot keep a plug-in's kernels, so each process asks for them again."""

    def __init__(
        self, device: PluginDevice, workloads: Sequence[Workload], constants: Constants
    ) -> None:
        self.device, self.constants, self._workloads = device, constants, list(workloads)

    def _load(self) -> list[interface.Kernel]:
        device, kernels = self.device, []
        for workload in self._workloads:
            public = offered(workload, self._read)
            if refusal := device.ask(public):  # it has changed, and its version has not
                raise DeviceError(f"{device.name} took {workload.name!r}, but now has {refusal}")
            kernels.append(device.kernel_for(public))
        return kernels

    def _read(self, constant: Value) -> Array:
        values = np.empty(constant.type.shape_at({}), constant.dtype)
        self.device.memory.download(*self.constants[constant.storage], values)
        return values


class KernelCall(NamedTuple):
    """A workload that one of a plug-in's kernels runs."""

    workload: Workload
    library: PluginLibrary
    number: int

    def run(self, sizes: Sizes, places: Places, buffers: Buffers) -> None:
        workload, device, constants = self.workload, self.library.device, self.library.constants

        def operand(value: Value, is_output: bool) -> Any:
            if value.storage in constants:
                buffer, offset = constants[value.storage]
            else:
                key, offset = places[value.storage]
                buffer = buffers[key]
            shape = value.type.shape_at(sizes)
            return device.memory.operand(buffer, offset, shape, value.dtype, is_output)

        outputs = [operand(y, True) for y in workload.outputs]
        if any(math.prod(y.shape) for y in outputs):
            inputs = [operand(x, False) for x in workload.inputs]
            with plugin_errors(device.name, f"run {workload.name!r}"):
                self.library.kernels[self.number](inputs, outputs)
