"""`check_device`, which holds a plug-in device to the rules of `flowengine.plugins`."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np

from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import ALIGNMENT
from flowengine.devices.plugins import interface
from flowengine.devices.plugins.device import PluginDevice
from flowengine.devices.plugins.registry import open_plugin
from flowengine.devices.plugins.workloads import offered
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Workload
from flowengine.ops.types import FLOAT32, Array, DType, is_byte
from flowengine.testing.device_cases import OPEN, all_cases, random_values

_TOLERANCE = 1e-4  # of the largest result. Other orders of summing pass, and float16 does not
_MARGIN = 4 * ALIGNMENT  # bytes on each side of a tensor, which must not change
_FILLERS = 0x5A, 0xC3  # what those bytes, and an output's, hold before a call
_EXTENTS = 5, 3, 11  # of an open axis, in the order of the calls
_MOST_LISTED = 8


class _Fault(Exception):
    """A rule that the device has broken."""


def check_device(device: interface.Device | str) -> None:
    """Runs the checks that every device must pass. Raises AssertionError, which names the faults.

    `device` is a `flowengine.plugins.Device`, which stays open, or an installed one's name.
    """
    __tracebackhide__ = True
    if not isinstance(device, interface.Device | str):
        raise InputError(f"device must be a plugins.Device or a plug-in's name, got {device!r}")
    try:
        opened = open_plugin(device) if isinstance(device, str) else PluginDevice(device, False)
        with closing(opened):
            if opened.memory.isolation:
                _check_memory(opened)
            opened.self_test()
            faults = list(_faults_in_cases(opened))
    except (_Fault, DeviceError) as fault:
        faults = [fault]
    if faults:
        name = device if isinstance(device, str) else getattr(device, "name", type(device).__name__)
        lines = [f"device {name!r} fails its checks:", *map(str, faults[:_MOST_LISTED])]
        lines += [f"and {len(faults) - _MOST_LISTED} more"] * (len(faults) > _MOST_LISTED)
        raise AssertionError("\n  ".join(lines)) from faults[0].__cause__


def _check_memory(device: PluginDevice) -> None:
    memory, nbytes, start = device.memory, 1001, 3 * ALIGNMENT
    first, second = memory.allocate(nbytes), memory.allocate(nbytes)
    data, other = np.random.default_rng(0).integers(1, 256, (2, nbytes), np.uint8)

    def require(expected: Array, offset: int, fault: str) -> None:
        memory.download(first, offset, found := np.zeros_like(expected))
        if (found != expected).any():
            raise _Fault(f"memory: {fault}")

    memory.upload(sent := data.copy(), first, 0)
    require(data, 0, "a download does not give what was uploaded")
    sent[:] = 0
    require(data, 0, "upload keeps the caller's array, and not a copy")
    require(data[start:], start, "download ignores its offset")
    memory.upload(other, second, 0)
    require(data, 0, "two blocks share their bytes")
    data[start : start + 7] = other[:7]
    memory.upload(other[:7], first, start)
    require(data, 0, "upload ignores its offset, or changes other bytes")
    memory.close()


def _faults_in_cases(device: PluginDevice) -> Iterator[Exception]:
    """All kernels are compiled before any is run, as a model's are."""
    taken = [(case, offered(case)) for case in all_cases() if not device.refusal(case)]
    if not taken:
        raise _Fault("it refuses every workload that it was offered, so nothing was checked")
    for _, workload in taken:
        _check_refuses_the_unknown(device, workload)
    for case, kernel in [(case, device.kernel_for(workload)) for case, workload in taken]:
        try:
            _Trial(device, case, kernel).check()
        except _Fault as fault:
            named = _Fault(f"{case.name}: {fault}")
            named.__cause__ = fault.__cause__
            yield named


def _check_refuses_the_unknown(device: PluginDevice, workload: interface.Workload) -> None:
    """Later releases may offer more ops, functions and dtypes."""
    last = len(workload.inputs) + len(workload.steps) - (workload.op == "elementwise")
    [output], strange = workload.outputs, np.dtype(np.clongdouble)

    def with_steps(*calls: tuple[str, DType]) -> interface.Workload:
        more = (interface.Step(name, (last + n,), dtype) for n, (name, dtype) in enumerate(calls))
        return replace(workload, steps=(*workload.steps, *more))

    unknowns = {
        "an op": replace(workload, op="future_op"),
        "a step's function": with_steps(("future_function", output.dtype)),
        "a step's dtype": with_steps(("cast", strange), ("cast", output.dtype)),
        "an output's dtype": replace(workload, outputs=(replace(output, dtype=strange),)),
    }
    for number, x in enumerate(workload.inputs):
        inputs = list(workload.inputs)
        inputs[number] = replace(x, dtype=strange)
        unknowns[f"a dtype of input {number}"] = replace(workload, inputs=tuple(inputs))
    for what, unknown in unknowns.items():
        if not device.ask(unknown):
            raise _Fault(f"{workload.name}: it does not refuse {what} that it cannot know")


class _Trial:
    """Calls one kernel several times. Each call differs from those before it in one way."""

    def __init__(self, device: PluginDevice, case: Workload, kernel: interface.Kernel) -> None:
        self._memory, self._case, self._kernel = device.memory, case, kernel
        self._random = np.random.default_rng(0)

    def check(self) -> None:
        inputs = self._inputs(_EXTENTS[0])
        [expected] = self._case.evaluate(inputs, {})
        first, second = (self._call(inputs, expected, filler) for filler in _FILLERS)
        if first.tobytes() != second.tobytes():
            bits = (x.reshape(-1).view(np.uint8).reshape(x.size, -1) for x in (first, second))
            kept = [(x == filler).all(1) for x, filler in zip(bits, _FILLERS, strict=True)]
            if count := (kept[0] & kept[1]).sum():
                raise _Fault(f"{count} of the output's {first.size} elements were left unwritten")
            if self._mismatch(first, expected) or self._mismatch(second, expected):
                raise _Fault("the result depends on what the output held, or on an earlier call")
        if mismatch := self._mismatch(first, expected):
            raise _Fault(f"wrong result: {mismatch}")
        self._check_again("on new values", _EXTENTS[0])
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._check_again, "on another thread", _EXTENTS[0]).result()
        if not all(x.type.is_static for x in self._case.inputs):
            for extent in _EXTENTS[1:]:
                self._check_again("at a new shape", extent)

    def _check_again(self, change: str, extent: int) -> None:
        inputs = self._inputs(extent)
        [expected] = self._case.evaluate(inputs, {})
        try:
            found = self._call(inputs, expected, _FILLERS[0])
        except _Fault as fault:
            raise _Fault(f"{change}, {fault}") from fault.__cause__
        if mismatch := self._mismatch(found, expected):
            raise _Fault(f"right at first, but wrong {change}: {mismatch}")

    def _inputs(self, extent: int) -> list[Array]:
        return [
            random_values(self._random, x.type.shape_at({OPEN: extent}), x.dtype)
            if x.data is None
            else x.data
            for x in self._case.inputs
        ]

    def _call(self, inputs: Sequence[Array], like: Array, filler: int) -> Array:
        """Each tensor has a block of its own, with other bytes around it. Returns the output."""
        memory, blocks, operands = self._memory, [], []
        for number, x in enumerate([*inputs, like]):
            offset, is_output = _MARGIN + number * ALIGNMENT, number == len(inputs)
            image = np.full(offset + x.nbytes + _MARGIN, filler, np.uint8)
            if not is_output:
                np.ndarray(x.shape, x.dtype, image, offset)[...] = x
            memory.upload(image, buffer := memory.allocate(image.size), 0)
            blocks.append((buffer, image))
            operands.append(memory.operand(buffer, offset, x.shape, x.dtype, is_output))
        try:
            self._kernel(operands[:-1], operands[-1:])
        except Exception as error:
            raise _Fault(f"the kernel raised {type(error).__name__}: {error}") from error
        for number, (buffer, image) in enumerate(blocks):
            memory.download(buffer, 0, after := np.empty_like(image))
            changed = after != image
            if number < len(inputs) and changed.any():
                raise _Fault(f"the kernel changed input {number}, or the bytes beside it")
        if changed[:offset].any() or changed[offset + like.nbytes :].any():
            raise _Fault("the kernel wrote outside its output")
        return np.ndarray(like.shape, like.dtype, after, offset)

    def _mismatch(self, found: Array, expected: Array) -> str | None:
        """Codes that are rounded from floats may be one off."""
        largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        is_rounded = is_byte(expected.dtype) and self._case.inputs[-1].dtype == FLOAT32
        margin = _TOLERANCE * largest if expected.dtype == FLOAT32 else int(is_rounded)
        with np.errstate(invalid="ignore"):
            wrong = ~np.isclose(found, expected, rtol=0, atol=margin, equal_nan=True)
        if not wrong.any():
            return None
        place = tuple(np.argwhere(wrong)[0].tolist())
        share = f"{wrong.sum()} of {math.prod(wrong.shape)} elements differ"
        return f"{share}, and {place} is {found[place]!s} in place of {expected[place]!s}"
