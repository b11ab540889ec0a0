"""Allocates, copies and shares the memory of an OpenCL device."""

from typing import Any

import numpy as np
import pyopencl as cl

from flowengine.devices.errors import HandleError, OutOfMemoryError
from flowengine.devices.memory.buffers import Buffer, Data, DeviceArray, Memory
from flowengine.devices.opencl.platforms import driver_errors
from flowengine.ops.types import Array

_READ_ONLY = cl.mem_flags.READ_ONLY
_PROBE = "kernel void increment(global uchar *p) { p[0] += 1; }"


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
        if discrete:
            self.isolation = f"{name} was told to act as a discrete device"
        elif not self._computes_in_host_memory():
            self.isolation = f"{name} has memory of its own"

    def allocate(self, nbytes: int) -> Buffer:
        self._require_room(nbytes)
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
            self._require_room(buffer.nbytes)
            access = cl.mem_flags.READ_WRITE if buffer.native.flags.writeable else _READ_ONLY
            flags = access | cl.mem_flags.USE_HOST_PTR
            wrapper = buffer.nbytes and cl.Buffer(self._context, flags, hostbuf=buffer.native)
            buffer.views[self] = wrapper or None
        return buffer.views[self]

    def upload(self, source: Array, target: Buffer, offset: int) -> None:
        if not target.owner:
            super().upload(source, target, offset)
        elif source.size:
            plain = np.ascontiguousarray(source, source.dtype.newbyteorder("="))
            with driver_errors(self.name):
                cl.enqueue_copy(self._up, target.native, plain, dst_offset=offset).wait()

    def download(self, source: Buffer, offset: int, target: Array) -> None:
        if not source.owner:
            super().download(source, offset, target)
        elif target.size:
            with driver_errors(self.name):
                cl.enqueue_copy(self._down, target, source.native, src_offset=offset)

    def duplicate(self, source: Buffer, target: Buffer, nbytes: int) -> None:
        if nbytes:
            with driver_errors(self.name):
                cl.enqueue_copy(self._up, target.native, source.native, byte_count=nbytes).wait()

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        (first, start), (second, other_start) = _root(a.buffer.native), _root(b.buffer.native)
        end = min(start + a.nbytes, other_start + b.nbytes)
        return bool(first.int_ptr == second.int_ptr and max(start, other_start) < end)

    def export(self, data: Data) -> Any:
        import pyopencl.array  # it takes longer to import than the rest of pyopencl

        if isinstance(data, np.ndarray) and not data.flags.writeable:
            raise HandleError("this memory is read-only, and a pyopencl array cannot be")
        with driver_errors(self.name):
            native = self.native(Buffer.of(data)) if data.nbytes else None
            return pyopencl.array.Array(self._callers, data.shape, data.dtype, data=native)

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

    def _require_room(self, nbytes: int) -> None:
        if nbytes > self.largest:
            raise OutOfMemoryError(
                f"{self.name}: cannot allocate {nbytes} bytes; the limit is {self.largest}"
            )

    def _computes_in_host_memory(self) -> bool:
        """Whether kernels and the host see each other's writes, at any address, without a map.

        OpenCL lets a driver keep a copy of a host buffer, and has no query for whether it does.
        """
        if not self._context.devices[0].host_unified_memory:
            return False
        odd = Buffer.on_host(8).native[1:]
        odd[:] = 0
        wrapper = cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, hostbuf=odd)
        increment = cl.Kernel(cl.Program(self._context, _PROBE).build(), "increment")
        increment.set_arg(0, wrapper)
        for _ in range(2):
            odd[0] += 10
            cl.enqueue_nd_range_kernel(self._up, increment, (1,), (1,)).wait()
        return bool(odd[0] == 22)


def _root(native: Any) -> tuple[Any, int]:
    """The buffer that a buffer is, or is a part of, and where in that it starts."""
    return native.associated_memobject or native, native.offset
