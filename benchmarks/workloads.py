"""Profiles a model on one core: each kind of workload's time, and its share of the core's peak."""

import argparse
import ctypes
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import flowengine as fe
from benchmarks import cases
from benchmarks.timing import timed
from flowengine.devices.cache import DiskCache
from flowengine.devices.cpu.jit import CpuLibrary, InstructionSet, Jit
from flowengine.devices.cpu.printer import LlvmPrinter
from flowengine.ops.types import FLOAT32, INT32, INT64
from flowengine.schedulers.tracing.spans import Span

_CHAINS, _ROUNDS = 12, 1_000_000


def peak_meter() -> Callable[[], float]:
    """Measures one core's GFLOP/s, on multiply-adds that stay in registers."""
    instructions = InstructionSet.of_host()

    def print_loop(name: str) -> str:
        k = LlvmPrinter(instructions.target, name, 1)
        step = k.var(k.convert(k.parameters[0], FLOAT32), lanes=k.lanes)
        sums = [k.cell(number, FLOAT32, k.lanes) for number in range(_CHAINS)]
        for _ in k.range(k.parameters[0]):
            for total in sums:
                total.set(k.fma(step, step, total.get()))
        total = k.fold(sum((each.get() for each in sums), step), lambda a, b: a + b)
        return k.finish(k.convert(k.reinterpret(total, INT32), INT64))

    with tempfile.TemporaryDirectory() as folder:
        jit = Jit(instructions, DiskCache(Path(folder)))
        library = CpuLibrary(jit, [jit.compile("peak", print_loop)])

    def measure() -> float:
        loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(*library.kernels)
        work = 2e-9 * _CHAINS * _ROUNDS * jit.instructions.target.lanes
        return work / statistics.median(timed(partial(loop, _ROUNDS)) for _ in range(5))

    return measure


def main() -> None:
    known = cases.available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument("models", nargs="+", choices=known)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    options, meter = parser.parse_args(), peak_meter()
    for name in options.models:
        inputs = known[name].make_inputs()
        with fe.Engine(["cpu"], threads=options.threads) as engine:
            model = engine.load(known[name].fetch())
            plan = model.plan({key: array.shape for key, array in inputs.items()}).to_dict()
            with engine.trace(per_workload=True) as trace:
                for _ in range(15):
                    model.run(inputs)
        _print_profile(name, plan, trace.spans, meter() * options.threads, options.rows)


def _print_profile(
    name: str, plan: Mapping[str, Any], spans: Iterable[Span], peak: float, rows: int
) -> None:
    """Workloads whose shapes come from data are listed by name, with no share of the peak."""
    times: dict[str, dict[int | None, float]] = defaultdict(lambda: defaultdict(float))
    for span in spans:  # a long workload has several in one request
        times[span.name][span.request] += span.end - span.start
    kinds = defaultdict(list)
    for each in plan["workloads"]:
        if each["name"] in times:
            work, shape = each["operations"], tuple(each["shape"])
            if work is None or None in shape:
                work, label = None, each["name"]
            else:
                label = f"{shape}, {work / max(math.prod(shape), 1):.0f} operations each"
            kinds[each["op"], label, work].append(statistics.median(times[each["name"]].values()))
    total = sum(map(sum, kinds.values()))
    print(f"{name}: {1e3 * total:.2f} ms, with a peak of {peak:.0f} GFLOP/s")
    for (op, label, work), seconds in sorted(kinds.items(), key=lambda k: -sum(k[1]))[:rows]:
        share = "?" if work is None else f"{work * len(seconds) / sum(seconds) / 1e9 / peak:.0%}"
        print(f"{1e3 * sum(seconds):7.2f} ms {share:>5} of peak {len(seconds):3} x {op} {label}")


if __name__ == "__main__":
    main()
