"""Checks the handles and arrays of one call of `run`, and hands back its results."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from flowengine.devices.errors import HandleError
from flowengine.devices.memory.buffers import Data
from flowengine.devices.memory.copies import overlap
from flowengine.devices.memory.pool import Lease
from flowengine.devices.tensors.handle import Handles, Tensor
from flowengine.devices.tensors.storage import Storage, is_pyopencl_array
from flowengine.inputs import as_array, by_name, listed, sizes_of
from flowengine.ops.errors import InputError
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array, TensorType
from flowengine.schedulers.caching import remember
from flowengine.schedulers.execution.life import Outputs
from flowengine.schedulers.execution.port_binding import Tensors

_CACHED_SHAPES = 1024


class Signature:
    """A model's input and output types, against which each call's arguments are checked."""

    def __init__(
        self,
        handles: Handles,
        input_types: Mapping[str, TensorType],
        output_types: Mapping[str, TensorType],
    ) -> None:
        self._handles, self._output_types = handles, output_types
        self._input_types = dict(input_types)
        self._sizes: dict[Hashable, Sizes] = {}  # by the inputs' shapes

    def check(
        self, given: Any, into: Any, keep_on_device: bool, leases: list[Lease]
    ) -> tuple[Tensors, Sizes]:
        """Adds the leases of the handles to `leases`, for the request to hold."""
        types = self._input_types
        if type(given) is not dict or given.keys() != types.keys():
            given = by_name(given, types)
        inputs: dict[str, Data] = {}
        shapes = []
        for name, expected in types.items():
            data = given[name]
            if type(data) is not np.ndarray or data.dtype != expected.dtype:
                data = self._input(name, data, expected, leases)
            inputs[name] = data
            shapes.append(data.shape)
        targets = {} if into is None else self._targets(into, inputs, leases)
        sizes = self._sizes.get(key := tuple(shapes))
        if sizes is None:
            sizes = sizes_of(dict(zip(types, shapes, strict=True)), types)
            remember(self._sizes, key, sizes, _CACHED_SHAPES)
        return Tensors(inputs, targets, keep_on_device), sizes

    def results(self, outputs: Outputs, into: Any, keep_on_device: bool) -> dict[str, Any]:
        """Each output as the caller asked for it: its own target, a handle, or an array."""
        if keep_on_device:
            for name, (data, device, lease) in outputs.items():
                outputs[name] = Tensor(self._handles.device(device.name), Storage(data, lease))
        if not into:
            return outputs
        return {name: (into if name in into else outputs)[name] for name in self._output_types}

    def _targets(
        self, into: Any, inputs: Mapping[str, Data], leases: list[Lease]
    ) -> dict[str, Data]:
        if not isinstance(into, Mapping):
            raise InputError(
                f"into must be a dict from output names to handles or arrays: "
                f"the outputs are {listed(self._output_types)}"
            )
        targets = {name: self._target(name, value, leases) for name, value in into.items()}
        _require_apart(targets, inputs)
        return targets

    def _input(self, name: str, value: Any, expected: TensorType, leases: list[Lease]) -> Data:
        if not isinstance(value, Tensor):
            if not isinstance(value, np.ndarray) and is_pyopencl_array(value):
                raise HandleError(f"input {name!r} is a pyopencl array: pass it to import_tensor")
            return as_array(name, value, expected)
        storage = self._borrow(value, leases)
        if value.dtype != expected.dtype:
            raise InputError(f"input {name!r} must have dtype {expected.dtype}, got {value.dtype}")
        return storage.data

    def _target(self, name: str, value: Any, leases: list[Lease]) -> Data:
        if name not in self._output_types:
            outputs = listed(self._output_types)
            raise InputError(f"the model has no output {name!r}: it gives {outputs}")
        subject, dtype = f"into[{name!r}]", self._output_types[name].dtype
        if not isinstance(value, Tensor | np.ndarray):
            raise HandleError(
                f"{subject} must be a handle or a NumPy array, got {type(value).__name__}: "
                "import_tensor makes handles"
            )
        storage = (
            self._borrow(value, leases) if isinstance(value, Tensor) else Storage(np.asarray(value))
        )
        if not storage.is_writable:
            raise HandleError(f"{subject} is read-only")
        if isinstance(value, np.ndarray) and _repeats_elements(value):
            raise HandleError(f"{subject} is broadcast: each element needs memory of its own")
        if storage.maps:
            raise HandleError(f"{subject} is mapped: leave that block first")
        if value.dtype.newbyteorder("=") != dtype:
            raise HandleError(f"{subject} must have dtype {dtype}, got {value.dtype}")
        return storage.data

    def _borrow(self, tensor: Tensor, leases: list[Lease]) -> Storage:
        storage = self._handles.open(tensor)
        if storage.lease:
            leases.append(storage.lease)
        return storage


def _require_apart(into: Mapping[str, Data], given: Mapping[str, Data]) -> None:
    targets = [(f"into[{name!r}]", data) for name, data in into.items()]
    inputs = [(f"input {name!r}", data) for name, data in given.items()]
    pairs = *itertools.product(targets, inputs), *itertools.combinations(targets, 2)
    for (first, a), (second, b) in pairs:
        if overlap(a, b):
            raise HandleError(f"{first} overlaps {second}: it needs memory of its own")


def _repeats_elements(array: Array) -> bool:
    axes = zip(array.shape, array.strides, strict=True)
    return bool(array.size) and any(extent > 1 and not stride for extent, stride in axes)
