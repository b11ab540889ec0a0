"""Copies between any two arrays, in whichever memories they lie."""

import numpy as np

from flowengine.devices.memory.buffers import Buffer, Data, DeviceArray, Memory, layout_problem
from flowengine.ops.types import Array


def copy(source: Data, target: Data, host: Memory) -> None:
    """Copies between arrays of one shape. A copy within host memory is counted against `host`."""
    counted = host
    if isinstance(target, DeviceArray):
        counted = target.owner
        if isinstance(source, DeviceArray) and source.owner is target.owner:
            target.owner.duplicate(source.buffer, target.buffer, source.nbytes)
        else:
            staged = to_host(source, host) if isinstance(source, DeviceArray) else source
            target.owner.upload(staged, target.buffer, 0)
    elif isinstance(source, DeviceArray) and not layout_problem(target):
        counted = source.owner
        source.owner.download(source.buffer, 0, target)
    else:
        np.copyto(target, to_host(source, host) if isinstance(source, DeviceArray) else source)
    counted.count_copy(source.nbytes)


def to_host(source: Data, host: Memory) -> Array:
    """A fresh copy."""
    target = Buffer.on_host(source.nbytes).array(0, source.shape, source.dtype)
    copy(source, target, host)
    return target


def overlap(a: Data, b: Data) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return a.owner is b.owner and a.owner.overlap(a, b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
