"""The opencl device, and its programs: lists of kernel launches on one in-order queue."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from flowengine.devices.buffers import Buffer, Buffers, Location
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Constants, Device, Job, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.program import (
    STATUS_BUFFER,
    CallList,
    KernelProgram,
    Launch,
    LoweredModel,
)
from flowengine.devices.opencl import platforms
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.platforms import driver_errors
from flowengine.devices.opencl.printer import PREAMBLE, print_kernel
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import INT64

# Drivers may compile a kernel again for each work-group size, so the size never follows the shape.
_GPU_GROUP = 64
_GROUPS_PER_CORE = 16  # on a CPU, where each group is one work-item with many items


class _Dispatch(NamedTuple):
    kernel: cl.Kernel
    buffers: list[Buffer | int]
    words: bytes
    work_items: int
    group: int


class OpenClDevice(Device):
    """The compute queue has one slot, so no two threads set a kernel's arguments at once."""

    memory: OpenClMemory

    def __init__(self, name: str, discrete: bool) -> None:
        devices = platforms.list_devices()
        if name not in devices:
            raise DeviceError(f"there is no device {name!r}: found only {', '.join(devices)}")
        self._device = devices[name]
        with driver_errors(name):
            self._context = cl.Context([self._device])
            self._target = platforms.target_for(self._context)
            self._compute = cl.CommandQueue(self._context)
            memory = OpenClMemory(name, self._context, discrete)
        super().__init__(name, platforms.describe(self._device), 1, memory)

    def refusal(self, workload: Workload) -> str | None:
        return lowering.refusal(workload, self._target)

    def compile(self, segments: Sequence[Sequence[Workload]], store: Store) -> list[Program]:
        model = LoweredModel(segments, self._target)
        constants = model.store_constants(store)
        kernels = self._build(model.signatures)
        return [_Program(calls, kernels, constants, self) for calls in model.segments]

    def dispatch(self, kernel: cl.Kernel, launch: Launch) -> _Dispatch:
        """Spreads a launch's items over work-items."""
        if self._target != platforms.GPU_TARGET:
            group = 1
            share = math.ceil(launch.items / (_GROUPS_PER_CORE * self._device.max_compute_units))
        else:
            limit = kernel.get_work_group_info(
                cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device
            )
            group, share = min(_GPU_GROUP, limit), 1
        offsets = [offset for _, offset in launch.pointers]
        words = np.array([launch.items, share, *offsets, *launch.arguments], INT64).tobytes()
        work_items = math.ceil(launch.items / (share * group)) * group
        return _Dispatch(
            kernel, [buffer for buffer, _ in launch.pointers], words, work_items, group
        )

    def run(
        self, dispatches: Sequence[_Dispatch], buffers: Buffers, cancellation: Cancellation
    ) -> None:
        with driver_errors(self.name):
            try:
                last = None
                for kernel, operands, words, work_items, group in dispatches:
                    cancellation.check()
                    for position, operand in enumerate(operands):
                        buffer = operand if isinstance(operand, Buffer) else buffers[operand]
                        kernel.set_arg(position, self.memory.native(buffer))
                    kernel.set_arg(len(operands), words)
                    last = cl.enqueue_nd_range_kernel(
                        self._compute, kernel, (work_items,), (group,)
                    )
                if last is not None:
                    last.wait()  # unlike finish(), this reports a command that failed
            finally:
                self._compute.finish()
        cancellation.check()

    def _build(self, signatures: Sequence[Signature]) -> dict[Signature, cl.Kernel]:
        """One program for them all, which builds many times faster than one each."""
        if not signatures:
            return {}
        names = {s: f"{type(s.kernel).__name__}{number}" for number, s in enumerate(signatures)}
        source = "\n\n".join(print_kernel(s, self._target, name) for s, name in names.items())
        with driver_errors(self.name):
            program = cl.Program(self._context, PREAMBLE + source).build(["-cl-std=CL1.2", "-w"])
            return {signature: cl.Kernel(program, name) for signature, name in names.items()}


class _Program(KernelProgram):
    def __init__(
        self,
        calls: CallList,
        kernels: Mapping[Signature, cl.Kernel],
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
