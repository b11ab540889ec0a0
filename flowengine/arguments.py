"""Checks the handles and arrays of one call of `run`, and hands back its results."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from flowengine.devices.errors import HandleError
from flowengine.devices.memory.buffers import Data
from flowengine.devices.memory.pool import Lease
from flowengine.devices.memory.spaces import overlap
from flowengine.devices.tensors.handle import Handles, Tensor
from flowengine.devices.tensors.storage import Storage, is_pyopencl_array
from flowengine.inputs import as_array, by_name, listed
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, TensorType
from flowengine.schedulers.execution.request import Outputs


class Arguments:
    def __init__(
        self,
        handles: Handles,
        inputs: Any,
        into: Any,
        input_types: Mapping[str, TensorType],
        output_types: Mapping[str, TensorType],
    ) -> None:
        self.leases: list[Lease] = []  # for the request to hold
        self._handles, self._output_types = handles, output_types
        self.inputs = {
            name: self._input(name, value, input_types[name])
            for name, value in by_name(inputs, input_types).items()
        }
        if not isinstance(into, Mapping | None):
            raise InputError(
                f"into must be a dict from output names to handles or arrays: "
                f"the outputs are {listed(output_types)}"
            )
        self._targets = dict(into or {})
        self.into = {name: self._target(name, value) for name, value in self._targets.items()}
        if self.into:
            self._require_apart()

    def results(self, outputs: Outputs) -> dict[str, Any]:
        results = dict(self._targets)
        for name, (data, device, lease) in outputs.items():
            kept = lease and Tensor(self._handles.device(device.name), Storage(data, lease))
            results[name] = kept or data
        return {name: results[name] for name in self._output_types}

    def _input(self, name: str, value: Any, expected: TensorType) -> Data:
        if not isinstance(value, Tensor):
            if not isinstance(value, np.ndarray) and is_pyopencl_array(value):
                raise HandleError(f"input {name!r} is a pyopencl array: pass it to import_tensor")
            return as_array(name, value, expected)
        storage = self._borrow(value)
        if value.dtype != expected.dtype:
            raise InputError(f"input {name!r} must have dtype {expected.dtype}, got {value.dtype}")
        return storage.data

    def _target(self, name: str, value: Any) -> Data:
        if name not in self._output_types:
            outputs = listed(self._output_types)
            raise InputError(f"the model has no output {name!r}: it gives {outputs}")
        subject, dtype = f"into[{name!r}]", self._output_types[name].dtype
        if not isinstance(value, Tensor | np.ndarray):
            raise HandleError(
                f"{subject} must be a handle or a NumPy array, got {type(value).__name__}: "
                "import_tensor makes handles"
            )
        storage = self._borrow(value) if isinstance(value, Tensor) else Storage(np.asarray(value))
        if not storage.is_writable:
            raise HandleError(f"{subject} is read-only")
        if isinstance(value, np.ndarray) and _repeats_elements(value):
            raise HandleError(f"{subject} is broadcast: each element needs memory of its own")
        if storage.maps:
            raise HandleError(f"{subject} is mapped: leave that block first")
        if value.dtype.newbyteorder("=") != dtype:
            raise HandleError(f"{subject} must have dtype {dtype}, got {value.dtype}")
        return storage.data

    def _borrow(self, tensor: Tensor) -> Storage:
        storage = self._handles.open(tensor)
        if storage.lease:
            self.leases.append(storage.lease)
        return storage

    def _require_apart(self) -> None:
        targets = [(f"into[{name!r}]", data) for name, data in self.into.items()]
        inputs = [(f"input {name!r}", data) for name, data in self.inputs.items()]
        pairs = *itertools.product(targets, inputs), *itertools.combinations(targets, 2)
        for (first, a), (second, b) in pairs:
            if overlap(a, b):
                raise HandleError(f"{first} overlaps {second}: it needs memory of its own")


def _repeats_elements(array: Array) -> bool:
    axes = zip(array.shape, array.strides, strict=True)
    return bool(array.size) and any(extent > 1 and not stride for extent, stride in axes)
