"""The opencl device, and its programs: lists of kernel launches on one in-order queue."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from flowengine.devices.buffers import Buffer, Buffers, Location
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Constants, Device, Job, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.language import Target
from flowengine.devices.kernels.program import (
    STATUS_BUFFER,
    CallList,
    KernelProgram,
    Launch,
    LoweredModel,
)
from flowengine.devices.kernels.tiles import Product, Tile, Tiler
from flowengine.devices.opencl import platforms
from flowengine.devices.opencl.compiler import Compiler
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.platforms import driver_errors
from flowengine.devices.opencl.tiling import Tiling
from flowengine.devices.opencl.tunings import Tunings
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import INT64

# Drivers may compile a kernel again for each work-group size, so the size never follows the shape.
_GPU_GROUP = 64
_GROUPS_PER_CORE = 16  # on a CPU, where each group is one work-item with many items


class _Kernel(NamedTuple):
    native: cl.Kernel
    group: int


class _Dispatch(NamedTuple):
    kernel: _Kernel
    buffers: list[Buffer | int]
    words: bytes
    work_items: int


class GroupTooLargeError(DeviceError):
    """A kernel needs so many registers that a compute unit cannot hold its whole group."""

    def __init__(self, device: str, group: int, limit: int) -> None:
        super().__init__(f"{device}: a kernel needs groups of {group}, but may have only {limit}")
        self.limit = limit


class OpenClDevice(Device):
    """The compute queue has one slot, so no two threads set a kernel's arguments at once."""

    memory: OpenClMemory

    def __init__(self, name: str, cache_dir: Path, discrete: bool) -> None:
        devices = platforms.list_devices()
        if name not in devices:
            raise DeviceError(f"there is no device {name!r}: found only {', '.join(devices)}")
        self._device = devices[name]
        with driver_errors(name):
            context = cl.Context([self._device])
            self.tiling = platforms.tiling_for(context)
            self.tunings = Tunings(cache_dir / "opencl", platforms.identify(self._device))
            self._compiler = Compiler(context, self.tiling.target, cache_dir / "opencl")
            self._compute = cl.CommandQueue(context)
            memory = OpenClMemory(name, context, discrete)
            super().__init__(name, platforms.describe(self._device), 1, memory)

    def refusal(self, workload: Workload) -> str | None:
        return lowering.refusal(workload, self.tiling.target)

    def compile(self, segments: Sequence[Sequence[Workload]], store: Store) -> list[Program]:
        tiling = self.tiling
        while True:
            try:
                return self.compile_with(
                    tiling.target, partial(self._tiles, tiling), segments, store
                )
            except GroupTooLargeError as error:  # only a built kernel knows its own limit
                tiling = tiling.limited_to(error.limit)

    def compile_with(
        self, target: Target, tiler: Tiler, segments: Sequence[Sequence[Workload]], store: Store
    ) -> list[Program]:
        model = LoweredModel(segments, target, tiler)
        with driver_errors(self.name):
            built = self._compiler.build(model.signatures)
            kernels = {s: _Kernel(native, self._group(s, native)) for s, native in built.items()}
        constants = model.store_constants(store)
        return [_Program(calls, kernels, constants, self) for calls in model.segments]

    def dispatch(self, kernel: _Kernel, launch: Launch) -> _Dispatch:
        """Spreads a launch's items over work-items."""
        share = 1
        if self.tiling.kind == "cpu" and kernel.group == 1:
            share = math.ceil(launch.items / (_GROUPS_PER_CORE * self.tiling.units))
        offsets = [offset for _, offset in launch.pointers]
        words = np.array([launch.items, share, *offsets, *launch.arguments], INT64).tobytes()
        work_items = math.ceil(launch.items / (share * kernel.group)) * kernel.group
        return _Dispatch(kernel, [buffer for buffer, _ in launch.pointers], words, work_items)

    def run(
        self, dispatches: Sequence[_Dispatch], buffers: Buffers, cancellation: Cancellation
    ) -> None:
        events = []
        with driver_errors(self.name):
            try:
                for (kernel, group), operands, words, work_items in dispatches:
                    cancellation.check()
                    for position, operand in enumerate(operands):
                        buffer = operand if isinstance(operand, Buffer) else buffers[operand]
                        kernel.set_arg(position, self.memory.native(buffer))
                    kernel.set_arg(len(operands), words)
                    sizes = (work_items,), (group,)
                    events.append(cl.enqueue_nd_range_kernel(self._compute, kernel, *sizes))
            finally:
                self._compute.finish()
            if events:
                cl.wait_for_events(events)  # unlike finish(), this reports a command that failed
        cancellation.check()

    def _tiles(self, tiling: Tiling, product: Product) -> list[Tile]:
        winner = self.tunings.tiles.get(str(product))
        tuned = [t for t in tiling.candidates(product) if str(t) == winner] if winner else []
        return tuned + tiling.defaults(product)

    def _group(self, signature: Signature, kernel: cl.Kernel) -> int:
        needed = signature.kernel.group
        own = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        limit = min(own, self.tiling.max_group)
        if needed > limit:
            raise GroupTooLargeError(self.name, needed, limit)
        return needed if needed > 1 or self.tiling.kind == "cpu" else min(_GPU_GROUP, limit)


class _Program(KernelProgram):
    def __init__(
        self,
        calls: CallList,
        kernels: Mapping[Signature, _Kernel],
        constants: Constants,
        device: OpenClDevice,
    ) -> None:
        super().__init__(calls)
        self._kernels = [kernels[signature] for signature in calls.signatures]
        self._constants = constants
        self._device = device

    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        device = self._device
        launches = self.calls.launches(sizes, locations, self._constants)
        dispatches = [device.dispatch(self._kernels[launch.number], launch) for launch in launches]

        def run(buffers: Buffers, cancellation: Cancellation) -> None:
            if not self.calls.status_words:
                return device.run(dispatches, buffers, cancellation)
            status = np.zeros(self.calls.status_words, INT64)
            words = device.memory.allocate(status.nbytes)
            device.memory.upload(status, words, 0)
            device.run(dispatches, {**buffers, STATUS_BUFFER: words}, cancellation)
            device.memory.download(words, 0, status)
            self.calls.raise_reported(status.tolist(), sizes)

        return run
