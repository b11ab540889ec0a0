"""Checks the handles and arrays of one call of `run`, and hands back its results."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowengine import python_values
from flowengine.devices.errors import HandleError
from flowengine.devices.memory.buffers import Buffer, Data
from flowengine.devices.memory.copies import overlap
from flowengine.devices.memory.pool import Lease
from flowengine.devices.tensors.handle import Handles, Tensor
from flowengine.devices.tensors.storage import Storage, is_pyopencl_array
from flowengine.importers.interface import Given, Interface
from flowengine.inputs import as_array, by_name, listed, squeezed_if_scalar
from flowengine.ops.errors import InputError
from flowengine.ops.text import TEXT
from flowengine.ops.types import Array, TensorType
from flowengine.ops.value_types import (
    Tensorlike,
    ValueType,
    input_parts,
    is_numeric,
    is_sequence,
    members_of,
)
from flowengine.schedulers.execution.life import Outputs
from flowengine.schedulers.execution.port_binding import CarriedTensors, Tensors


class Signature:
    """A model's declared inputs, against which each call's arguments are checked."""

    def __init__(self, handles: Handles, interface: Interface, outputs: Sequence[str]) -> None:
        self._handles, self._interface, self._outputs = handles, interface, outputs
        self._types = interface.all_inputs
        # The required inputs, if all are tensors of numbers. A request with just those is quick.
        plain = {
            n: t for n, t in interface.inputs.items() if isinstance(t, TensorType) and is_numeric(t)
        }
        self._plain = plain if len(plain) == len(interface.inputs) else None
        self._usual = tuple((name, 0) for name in plain)

    def check(self, given: Any, leases: list[Lease]) -> tuple[dict[str, Data], Given, Hashable]:
        """The inputs' parts, which inputs were given, and a key for those and their shapes.

        It adds the leases of the handles to `leases`, for the request to hold.
        """
        plain = self._plain
        if plain is None or type(given) is not dict or given.keys() != plain.keys():
            given = by_name(given, self._interface.inputs, self._interface.optional_inputs)
            if plain is None or given.keys() != plain.keys():
                return self._taken_apart(given, leases)
        inputs: dict[str, Data] = {}
        shapes = []
        for name, expected in plain.items():
            data = given[name]
            if type(data) is not np.ndarray or data.dtype != expected.dtype or not expected.dims:
                data = self._input(name, data, expected, leases)
            inputs[name] = data
            shapes.append(data.shape)
        return inputs, self._usual, tuple(shapes)

    def _taken_apart(
        self, given: Mapping[str, Any], leases: list[Lease]
    ) -> tuple[dict[str, Data], Given, Hashable]:
        inputs: dict[str, Data] = {}
        names = []
        for name, value in given.items():
            values = python_values.members(name, value, kind := self._types[name])
            names.append((name, len(values) * is_sequence(kind)))
            expected = members_of(name, kind, len(values))
            for (member, tensor), x in zip(expected.items(), values, strict=True):
                if tensor.dtype == TEXT:
                    codes, table = python_values.encoded(member, x)
                    parts = squeezed_if_scalar(codes, tensor), table
                    inputs.update(zip(input_parts(member, tensor), parts, strict=True))
                else:
                    inputs[member] = self._input(member, x, tensor, leases)
        return inputs, tuple(names), (*names, *(data.shape for data in inputs.values()))

    def tensors(
        self,
        inputs: dict[str, Data],
        into: Any,
        keep_on_device: bool,
        outputs: Mapping[str, ValueType],
        leases: list[Lease],
        carried: CarriedTensors | None = None,
    ) -> Tensors:
        """All that a request reads and writes, given the output types of its variant."""
        if keep_on_device:
            for name, kind in outputs.items():
                if not is_numeric(kind):
                    raise InputError(f"output {name!r} is {kind}, which cannot stay on a device")
        targets = {} if into is None else self._targets(into, inputs, outputs, leases)
        return Tensors(inputs, targets, bool(keep_on_device), carried)

    def results(self, outputs: Outputs, into: Any, keep_on_device: bool) -> dict[str, Any]:
        """Each output as the caller asked for it: its own target, a handle, or an array."""
        if keep_on_device:
            for name, (data, device, lease) in outputs.items():
                outputs[name] = Tensor(self._handles.device(device.name), Storage(data, lease))
        if not into:
            return outputs
        return {name: (into if name in into else outputs)[name] for name in self._outputs}

    def _targets(
        self,
        into: Any,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, ValueType],
        leases: list[Lease],
    ) -> dict[str, Data]:
        if not isinstance(into, Mapping):
            raise InputError(
                f"into must be a dict from output names to handles or arrays: "
                f"the outputs are {listed(outputs)}"
            )
        targets = {name: self._target(name, x, outputs, leases) for name, x in into.items()}
        _require_apart(targets, inputs)
        return targets

    def _input(self, name: str, value: Any, expected: Tensorlike, leases: list[Lease]) -> Data:
        if not isinstance(value, Tensor):
            if not isinstance(value, np.ndarray) and is_pyopencl_array(value):
                raise HandleError(f"input {name!r} is a pyopencl array: pass it to import_tensor")
            return as_array(name, value, expected)
        storage = self._borrow(value, leases)
        if value.dtype != expected.dtype:
            raise InputError(f"input {name!r} must have dtype {expected.dtype}, got {value.dtype}")
        return storage.data

    def _target(
        self, name: str, value: Any, outputs: Mapping[str, ValueType], leases: list[Lease]
    ) -> Data:
        if name not in outputs:
            raise InputError(f"the model has no output {name!r}: it gives {listed(outputs)}")
        subject, kind = f"into[{name!r}]", outputs[name]
        if not (isinstance(kind, TensorType) and is_numeric(kind)):
            raise HandleError(f"{subject} cannot be given: that output is {kind}")
        dtype = kind.dtype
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
    names, arrays = [*into, *given], [*into.values(), *given.values()]
    for first, second in _neighbours(arrays):
        if first < len(into) and overlap(arrays[first], arrays[second]):
            other = f"into[{names[second]!r}]" if second < len(into) else f"input {names[second]!r}"
            raise HandleError(
                f"into[{names[first]!r}] overlaps {other}: it needs memory of its own"
            )


def _neighbours(arrays: Sequence[Data]) -> Iterator[tuple[int, int]]:
    """The pairs of positions, the lower first, at which arrays may overlap.

    A decoder has over a hundred, so those in host memory are sorted by address, and not all paired.
    """
    on_host, on_devices = [], []
    for position, data in enumerate(arrays):
        if not isinstance(data, np.ndarray):
            on_devices.append(position)
        elif data.flags.c_contiguous:
            start = Buffer.of(data).address
            on_host.append((start, start + data.nbytes, position))
        else:
            on_host.append((*np.lib.array_utils.byte_bounds(data), position))
    yield from itertools.combinations(on_devices, 2)
    on_host.sort()
    for place, (_, end, one) in enumerate(on_host):
        for later in range(place + 1, len(on_host)):
            start, _, other = on_host[later]
            if start >= end:
                break
            yield min(one, other), max(one, other)


def _repeats_elements(array: Array) -> bool:
    axes = zip(array.shape, array.strides, strict=True)
    return bool(array.size) and any(extent > 1 and not stride for extent, stride in axes)
