"""Allocates, copies and shares the memory of an OpenCL device."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pyopencl as cl

from flowengine.devices.errors import HandleError
from flowengine.devices.memory.buffers import Buffer, Data, DeviceArray, Memory
from flowengine.devices.opencl.ordering import CommandOrder
from flowengine.devices.opencl.platforms import driver_errors
from flowengine.ops.types import Array

_READ_ONLY = cl.mem_flags.READ_ONLY
_PROBE = "kernel void increment(global uchar *p, uint offset) { p[offset] += 1; }"
# Drivers for CPUs share any host memory. Intel's for its integrated GPUs shares only whole cache
# lines, and silently copies a buffer whose address or size is not a multiple of 64.
_SHARING_UNITS = 1, 64


class OpenClMemory(Memory):
    """The `Memory` of an OpenCL device.

    If the driver can compute directly in host memory, buffers are host buffers and nothing needs
    copying. Otherwise they are OpenCL buffers in the device's own memory, and `isolation` says why.
    """

    def __init__(self, name: str, context: cl.Context, discrete: bool) -> None:
        super().__init__(name)
        self._context = context
        self._up, self._down, self._callers = (cl.CommandQueue(context) for _ in range(3))
        self.largest = context.devices[0].max_mem_alloc_size
        self.capacity = context.devices[0].global_mem_size
        self.order = CommandOrder()
        self.sharing_unit = 1  # the driver is given host memory in aligned blocks of so many bytes
        if discrete:
            self.isolation = f"{name} was told to act as a discrete device"
        elif unit := next(filter(self._computes_in_host_memory, _SHARING_UNITS), None):
            self.sharing_unit = unit
        else:
            self.isolation = f"{name} has memory of its own"

    def allocate(self, nbytes: int) -> Buffer:
        self.require_allocation(nbytes)
        if not self.isolation:
            return Buffer.on_host(nbytes)
        with driver_errors(self.name):
            native = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
        return Buffer(native, nbytes, owner=self)

    def native(self, buffer: Buffer) -> Any:
        """What a kernel takes for the buffer. OpenCL has no empty buffers, but allows None."""
        if buffer.owner:
            return buffer.native
        if self not in buffer.views:
            self.require_allocation(buffer.nbytes)
            buffer.views[self] = self._wrap(buffer, self.sharing_unit) if buffer.nbytes else None
        return buffer.views[self]

    def start_of(self, buffer: Buffer) -> int:
        """How many bytes into its `native` the buffer starts."""
        return buffer.address % self.sharing_unit if buffer.nbytes else 0

    def upload(self, source: Array, target: Buffer, offset: int) -> None:
        if not target.owner:
            super().upload(source, target, offset)
        elif source.size:
            plain = np.ascontiguousarray(source, source.dtype.newbyteorder("="))
            self._copy(self._up, target, plain, dst_offset=offset, is_blocking=False)

    def download(self, source: Buffer, offset: int, target: Array) -> None:
        if not source.owner:
            super().download(source, offset, target)
        elif target.size:
            self._copy(self._down, target, source, src_offset=offset, is_blocking=False)

    def duplicate(self, source: Buffer, target: Buffer, nbytes: int) -> None:
        if nbytes:
            self._copy(self._up, target, source, byte_count=nbytes)

    def test_kernel(self, queue: cl.CommandQueue) -> None:
        """Raises DeviceError unless the queue can run a kernel."""
        buffer = self.allocate(1)
        with driver_errors(self.name):
            self._increment(queue, self.native(buffer), 0)

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        (first, start), (second, other_start) = _root(a.buffer.native), _root(b.buffer.native)
        end = min(start + a.nbytes, other_start + b.nbytes)
        return bool(first.int_ptr == second.int_ptr and max(start, other_start) < end)

    def export(self, data: Data) -> Any:
        import pyopencl.array  # it takes longer to import than the rest of pyopencl

        if isinstance(data, np.ndarray) and not data.flags.writeable:
            raise HandleError("this memory is read-only, and a pyopencl array cannot be")
        with driver_errors(self.name):
            buffer = Buffer.of(data)
            native, start = self.native(buffer) if data.nbytes else None, self.start_of(buffer)
            return pyopencl.array.Array(
                self._callers, data.shape, data.dtype, data=native, offset=start
            )

    def adopt(self, array: Any) -> Data:
        native = array.base_data
        if array.context != self._context:
            raise HandleError("it is in another OpenCL context than an exported array's")
        if not array.flags.c_contiguous or not array.dtype.isnative:
            raise HandleError("it is not C-contiguous, in this machine's byte order")
        if not array.size:
            return self.allocate(0).data(array.shape, array.dtype)
        if not isinstance(native, cl.MemoryObjectHolder):
            raise HandleError("it is not in an OpenCL buffer")
        with driver_errors(self.name):
            array.finish()
            if not self.isolation and (host := getattr(native, "hostbuf", None)) is not None:
                return np.ndarray(array.shape, array.dtype, host, array.offset)
            if _root(native)[0].flags & cl.mem_flags.USE_HOST_PTR:
                raise HandleError("it is in host memory that a handle could not keep alive")
            if native.flags & (_READ_ONLY | cl.mem_flags.WRITE_ONLY):
                raise HandleError("kernels may not both read and write it")
            if array.offset:
                native = self._part_of(native, array.offset, array.nbytes)
        return Buffer(native, array.nbytes, owner=self).data(array.shape, array.dtype)

    def _part_of(self, native: Any, offset: int, nbytes: int) -> cl.Buffer:
        alignment = self._context.devices[0].mem_base_addr_align // 8
        if offset % alignment or _root(native)[1] or not isinstance(native, cl.Buffer):
            raise HandleError(f"it does not start a multiple of {alignment} bytes into a buffer")
        return native.get_sub_region(offset, nbytes)

    def _copy(
        self, queue: cl.CommandQueue, target: Buffer | Array, source: Buffer | Array, **options: Any
    ) -> None:
        buffers = [end for end in (target, source) if isinstance(end, Buffer)]
        ends: list[Any] = [
            end.native if isinstance(end, Buffer) else end for end in (target, source)
        ]
        with driver_errors(self.name):
            command = partial(cl.enqueue_copy, queue, *ends, **options)
            self.order.enqueue(queue, buffers, command).wait()

    def _wrap(self, buffer: Buffer, unit: int) -> cl.Buffer:
        """Covers the blocks that a host buffer lies in. Those reach into no further page."""
        access = cl.mem_flags.READ_WRITE if buffer.native.flags.writeable else _READ_ONLY
        host, before = buffer.native, buffer.address % unit
        nbytes = before + buffer.nbytes + -(before + buffer.nbytes) % unit
        if nbytes > buffer.nbytes:
            host = np.asarray(_HostRange(buffer.address - before, nbytes, buffer.native))
        return cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host)

    def _computes_in_host_memory(self, unit: int) -> bool:
        """Whether kernels and the host see each other's writes, without a map, in such blocks.

        OpenCL lets a driver keep a copy of a host buffer, and has no query for whether it does.
        """
        if not self._context.devices[0].host_unified_memory:
            return False
        # It starts one byte past a block that is not a page, since a driver may share only pages.
        odd = Buffer.of(Buffer.on_host(128, alignment=4096).native[65:72])
        odd.native[:] = 0
        wrapper = self._wrap(odd, unit)
        for _ in range(2):
            odd.native[0] += 10
            self._increment(self._up, wrapper, odd.address % unit)
        return bool(odd.native[0] == 22)

    @cached_property
    def _probe(self) -> cl.Kernel:
        return cl.Kernel(cl.Program(self._context, _PROBE).build(), "increment")

    def _increment(self, queue: cl.CommandQueue, native: cl.Buffer, offset: int) -> None:
        self._probe.set_args(native, np.uint32(offset))
        cl.enqueue_nd_range_kernel(queue, self._probe, (1,), (1,)).wait()


class _HostRange:
    """Bytes of host memory, for `np.asarray`. It keeps their owner alive."""

    def __init__(self, address: int, nbytes: int, owner: Array) -> None:
        self._owner, data = owner, (address, not owner.flags.writeable)
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": data,
        }


def _root(native: Any) -> tuple[Any, int]:
    """The buffer that a buffer is, or is a part of, and where in that it starts."""
    return native.associated_memobject or native, native.offset
