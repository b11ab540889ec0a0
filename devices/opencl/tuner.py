"""Searches for the fastest tile for each matrix product and convolution of a model.

Each round builds one further candidate for every product, in one program. A candidate must give
the op's NumPy result, and is then timed in turns with the best so far, since speeds drift.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from flowengine.devices.buffers import Buffer, Location
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Constants, Program
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels.lowering import Lowering
from flowengine.devices.kernels.tiles import Product, Tile
from flowengine.devices.opencl.device import OpenClDevice
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes, evaluate, names_in
from flowengine.ops.types import Array

_TURNS = 7
_TURN_SECONDS = 0.002  # at least, so that a short kernel is run many times
_MARGIN = 1.03  # a smaller gain may be noise
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3}  # of the largest output


@dataclass
class Finding:
    product: Product
    default: Tile
    best: Tile
    speedup: float = 1.0
    rejected: dict[Tile, str] = field(default_factory=dict)  # with the reason


class _Subject:
    """One workload on random inputs, with what it should give."""

    def __init__(self, device: OpenClDevice, workload: Workload, sizes: Sizes) -> None:
        self.workload = workload
        self._memory, self._sizes = device.memory, sizes
        self._buffers: dict[int, Buffer] = {}
        self._locations: dict[Value, Location] = {}
        arrays: dict[Value, Array] = {}
        for owner in dict.fromkeys(value.storage for value in workload.inputs):
            arrays[owner] = self._noise(owner) if owner.data is None else owner.data
            if owner.data is None:
                self._memory.upload(arrays[owner], self._place(owner), 0)
        inputs = [arrays[v.storage].reshape(v.type.shape_at(sizes)) for v in workload.inputs]
        inputs = [array.astype(v.dtype) for array, v in zip(inputs, workload.inputs, strict=True)]
        [output] = workload.outputs
        with np.errstate(over="ignore"):
            self._expected = workload.evaluate(inputs, sizes)[0].astype(output.type.stored)
        self._output = self._place(output)

    def bind(self, program: Program) -> Callable[[], None]:
        locations, buffers = dict(self._locations), dict(self._buffers)
        for key, value in enumerate(program.scratch(self.workload), len(buffers)):
            locations[value] = Location(key)
            buffers[key] = self._memory.allocate(evaluate(value.type.nbytes, self._sizes))
        job = program.bind(self._sizes, locations)
        return lambda: job(buffers, Cancellation())

    def is_right(self, run: Callable[[], None]) -> bool:
        expected, result = self._expected, np.empty(self._expected.shape, self._expected.dtype)
        result.view(np.uint8)[...] = 0x7B  # not the last candidate's answer
        self._memory.upload(result, self._output, 0)
        run()
        self._memory.download(self._output, 0, result)
        tolerance = float(expected.dtype.kind != "b")  # a code may round the other way
        if expected.dtype.kind == "f":
            peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
            tolerance = _TOLERANCES[expected.dtype.name] * peak
        return np.allclose(result.astype(float), expected, 0, tolerance, equal_nan=True)

    def _noise(self, value: Value) -> Array:
        random, shape = np.random.default_rng(len(self._buffers)), value.type.shape_at(self._sizes)
        if value.dtype.kind == "f":
            return np.asarray(random.standard_normal(shape), value.type.stored)
        return np.asarray(random.integers(0, 2 if value.dtype == bool else 128, shape), value.dtype)

    def _place(self, value: Value) -> Buffer:
        key = len(self._buffers)
        self._locations[value] = Location(key)
        self._buffers[key] = self._memory.allocate(evaluate(value.type.nbytes, self._sizes))
        return self._buffers[key]


def tune(
    device: OpenClDevice,
    workloads: Sequence[Workload],
    sizes: Sizes,
    rounds: int,
    progress: Callable[[int, int], object],
) -> list[Finding]:
    """Stores the winners. `progress` is told how many trials are done, and how many there are."""
    subjects = {
        p: _Subject(device, w, sizes) for p, w in _products(device, workloads, sizes).items()
    }
    defaults = {product: device.tiling.defaults(product)[0] for product in subjects}
    findings = {product: Finding(product, tile, tile) for product, tile in defaults.items()}
    queues = {
        product: [tile for tile in device.tiling.candidates(product) if tile != default][:rounds]
        for product, default in defaults.items()
    }
    done, total = 0, sum(map(len, queues.values()))
    progress(done, total)
    first = _build(device, subjects, defaults)
    for product, run in first.items():
        if not subjects[product].is_right(run):
            raise DeviceError(f"{device.name} computes {subjects[product].workload} wrongly")

    best = dict(first)
    while tiles := {product: queue.pop(0) for product, queue in queues.items() if queue}:
        for product, outcome in _try_to_build(device, subjects, tiles).items():
            try:
                if isinstance(outcome, DeviceError):
                    raise outcome
                if not subjects[product].is_right(outcome):
                    raise DeviceError("its result is wrong")
                if _speedup(best[product], outcome) > _MARGIN:
                    best[product], findings[product].best = outcome, tiles[product]
            except DeviceError as error:
                findings[product].rejected[tiles[product]] = str(error)
            progress(done := done + 1, total)

    # The winner of many comparisons has been lucky, so it must beat the default afresh.
    for product, finding in findings.items():
        if finding.best != finding.default:
            finding.speedup = _speedup(first[product], best[product])
        if finding.speedup <= _MARGIN:
            finding.best, finding.speedup = finding.default, 1.0
    device.tunings.update({str(product): str(f.best) for product, f in findings.items()})
    return list(findings.values())


def _products(
    device: OpenClDevice, workloads: Sequence[Workload], sizes: Sizes
) -> dict[Product, Workload]:
    """The first workload with each product, among those whose shapes are known."""
    found: dict[Product, Workload] = {}

    def note(product: Product) -> list[Tile]:
        found.setdefault(product, workload)
        return device.tiling.defaults(product)

    for workload in workloads:
        known = names_in(tuple(v.storage.dims + v.dims for v in workload.inputs)) <= sizes.keys()
        if isinstance(workload.op, Conv | MatMul) and known and not device.refusal(workload):
            workload.check(sizes)
            if evaluate(workload.outputs[0].type.size, sizes):
                Lowering(device.tiling.target, note).calls(workload)
    return found


def _build(
    device: OpenClDevice, subjects: Mapping[Product, _Subject], tiles: Mapping[Product, Tile]
) -> dict[Product, Callable[[], None]]:
    def store(arrays: Mapping[Value, Array]) -> Constants:
        buffers = {value: device.memory.allocate(array.nbytes) for value, array in arrays.items()}
        for value, buffer in buffers.items():
            device.memory.upload(arrays[value], buffer, 0)
        return {value: (buffer, 0) for value, buffer in buffers.items()}

    segments = [[subjects[product].workload] for product in tiles]
    programs = device.compile_with(device.tiling.target, lambda p: [tiles[p]], segments, store)
    return {p: subjects[p].bind(program) for p, program in zip(tiles, programs, strict=True)}


def _try_to_build(
    device: OpenClDevice, subjects: Mapping[Product, _Subject], tiles: Mapping[Product, Tile]
) -> Mapping[Product, Callable[[], None] | DeviceError]:
    """If the driver refuses the round, each candidate gets a program of its own."""
    try:
        return _build(device, subjects, tiles)
    except DeviceError as error:
        if len(tiles) == 1:
            return dict.fromkeys(tiles, error)
    return {p: _try_to_build(device, subjects, {p: tile})[p] for p, tile in tiles.items()}


def _speedup(old: Callable[[], None], new: Callable[[], None]) -> float:
    return statistics.median(_seconds(old) / _seconds(new) for _ in range(_TURNS))


def _seconds(run: Callable[[], None]) -> float:
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
