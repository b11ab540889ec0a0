"""Searches for the fastest tile for each matrix product and convolution of a model.

Each round builds one further candidate for every product, in one program. A candidate must give
the op's NumPy result, and is then timed in turns with the best so far, since speeds drift.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flowengine.devices.device import Constants, Program, WeightSources
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels.lowering import Lowering
from flowengine.devices.kernels.tiles import Product, Tile
from flowengine.devices.memory.buffers import Buffer, Locations
from flowengine.devices.opencl.device import OpenClDevice
from flowengine.devices.opencl.tiling import Tiling
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext, Rank
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.elementwise import EpilogueOp
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.sizes import Sizes, evaluate, names_in
from flowengine.ops.types import Array

_TURNS = 7
_TURN_SECONDS = 0.002  # at least, so that a short kernel is run many times
_MARGIN = 1.03  # a smaller gain may be noise
_TOLERANCE = 1e-4  # of the largest output


@dataclass
class Finding:
    """What the search found for one product."""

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
        self._keys: dict[Value, int] = {}
        arrays: dict[Value, Array] = {}
        for owner in dict.fromkeys(value.storage for value in workload.inputs):
            arrays[owner] = self._noise(owner) if owner.data is None else owner.data
            if owner.data is None:
                self._memory.upload(arrays[owner], self._place(owner), 0)
        inputs = [arrays[v.storage].reshape(v.type.shape_at(sizes)) for v in workload.inputs]
        inputs = [array.astype(v.dtype) for array, v in zip(inputs, workload.inputs, strict=True)]
        [output] = workload.outputs
        [self._expected] = workload.evaluate(inputs, sizes)
        self._output = self._place(output)

    def bind(self, program: Program) -> Callable[[], None]:
        keys, buffers = dict(self._keys), dict(self._buffers)
        for key, value in enumerate(program.scratch(self.workload), len(buffers)):
            keys[value] = key
            buffers[key] = self._memory.allocate(evaluate(value.type.nbytes, self._sizes))
        job = program.bind(self._sizes, Locations.apart(keys[x] for x in program.tensors))

        def run() -> None:
            job(buffers, JobContext(Rank(0), Cancellation()))

        return run

    def is_right(self, run: Callable[[], None]) -> bool:
        expected, result = self._expected, np.empty(self._expected.shape, self._expected.dtype)
        result.view(np.uint8)[...] = 0x7B  # not the last candidate's answer
        self._memory.upload(result, self._output, 0)
        run()
        self._memory.download(self._output, 0, result)
        if expected.dtype.kind != "f":
            return np.array_equal(result, expected)
        peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        return np.allclose(result, expected, 0, _TOLERANCE * peak, equal_nan=True)

    def _noise(self, value: Value) -> Array:
        random, shape = np.random.default_rng(len(self._buffers)), value.type.shape_at(self._sizes)
        if value.dtype.kind == "f":
            return np.asarray(random.standard_normal(shape), value.type.stored)
        return np.asarray(random.integers(0, 128, shape), value.dtype)

    def _place(self, value: Value) -> Buffer:
        key = len(self._buffers)
        self._keys[value] = key
        self._buffers[key] = self._memory.allocate(evaluate(value.type.nbytes, self._sizes))
        return self._buffers[key]


def tune(
    device: OpenClDevice,
    workloads: Sequence[Workload],
    sizes: Sizes,
    rounds: int,
    progress: Callable[[int, int], object],
) -> list[Finding]:
    """`progress` is told how many trials are done, and how many there are."""
    products = _products(device, workloads, sizes)
    subjects = {product: _Subject(device, w, sizes) for product, w in products.items()}
    defaults: dict[Product, Tile] = {}

    def default(tiling: Tiling, product: Product) -> list[Tile]:
        defaults[product] = tiling.defaults(product)[0]
        return [defaults[product]]

    first = _build(device, subjects, default)
    for product, run in first.items():
        if not subjects[product].is_right(run):
            raise DeviceError(f"{device.name} computes {subjects[product].workload} wrongly")
    findings = {product: Finding(product, tile, tile) for product, tile in defaults.items()}
    queues = {p: _challengers(device, p, tile)[:rounds] for p, tile in defaults.items()}
    done, total, best = 0, sum(map(len, queues.values())), dict(first)
    progress(done, total)
    while tiles := {product: queue.pop(0) for product, queue in queues.items() if queue}:
        for product, trial in _try(device, subjects, tiles).items():
            if isinstance(trial, str):
                findings[product].rejected[tiles[product]] = trial
            elif _speedup(best[product], trial) > _MARGIN:
                best[product], findings[product].best = trial, tiles[product]
            progress(done := done + 1, total)

    # The winner of many comparisons has been lucky, so it must beat the default afresh.
    for product, finding in findings.items():
        if finding.best != finding.default:
            finding.speedup = _speedup(first[product], best[product])
        if finding.speedup <= _MARGIN:
            finding.best, finding.speedup = finding.default, 1.0
    return list(findings.values())


def _products(
    device: OpenClDevice, workloads: Sequence[Workload], sizes: Sizes
) -> dict[Product, Workload]:
    """The first workload with each product, among those whose shapes are known."""
    found: dict[Product, Workload] = {}

    def note(product: Product) -> list[Tile]:
        found.setdefault(product, _bare(workload))
        return device.tiling.defaults(product)

    for workload in workloads:
        known = names_in(tuple(v.storage.dims + v.dims for v in workload.inputs)) <= sizes.keys()
        if isinstance(workload.op, Conv | MatMul) and known and not device.refusal(workload):
            workload.check(sizes)
            if evaluate(workload.outputs[0].type.size, sizes):
                Lowering(device.tiling.target, note).calls(workload)
    return found


def _bare(workload: Workload) -> Workload:
    """Without its epilogue, which might round a last digit up into a whole step."""
    assert isinstance(workload.op, EpilogueOp)
    op, inputs = replace(workload.op, epilogue=None), workload.inputs[: workload.op.arity]
    return Graph().add(op, inputs, workload.name)


def _challengers(device: OpenClDevice, product: Product, default: Tile) -> list[Tile]:
    """An earlier winner goes first, so that a shorter search does not lose it."""
    earlier = device.tunings.tiles.get(product.key)
    others = [tile for tile in device.tiling.candidates(product) if tile != default]
    return sorted(others, key=lambda tile: str(tile) != earlier)


def _build(
    device: OpenClDevice,
    subjects: Mapping[Product, _Subject],
    tiles: Callable[[Tiling, Product], list[Tile]],
) -> dict[Product, Callable[[], None]]:
    def store(sources: WeightSources) -> Constants:
        memory, constants = device.memory, {}
        for value, source in sources.items():
            constants[value] = place = memory.allocate(evaluate(value.type.nbytes, {})), 0
            memory.write(source, value.type, *place)
        return constants

    workloads = [each.workload for each in subjects.values()]
    routines = device.compile_with(tiles, workloads, store).routines
    return {p: each.bind(device.link([routines[each.workload]])) for p, each in subjects.items()}


def _try(
    device: OpenClDevice, subjects: Mapping[Product, _Subject], tiles: Mapping[Product, Tile]
) -> dict[Product, Callable[[], None] | str]:
    """Each candidate's run, or why it is rejected. If the round fails, each is tried alone."""
    try:
        runs = _build(device, {p: subjects[p] for p in tiles}, lambda _, product: [tiles[product]])
        return {
            p: run if subjects[p].is_right(run) else "its result is wrong"
            for p, run in runs.items()
        }
    except DeviceError as error:
        if len(tiles) == 1:
            return dict.fromkeys(tiles, str(error))
    return {p: _try(device, subjects, {p: tile})[p] for p, tile in tiles.items()}


def _speedup(old: Callable[[], None], new: Callable[[], None]) -> float:
    return statistics.median(_seconds(old) / _seconds(new) for _ in range(_TURNS))


def _seconds(run: Callable[[], None]) -> float:
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
