"""Cancels, and injects faults, at every point of a request's life."""

import asyncio
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import numpy as np
import pytest
import trio

import flowengine as fe
from flowengine.devices.cpu.pool import Pool
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.memory.buffers import Memory
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.queue import ComputeQueue
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.schedulers.execution import deferred
from flowengine.schedulers.execution.port_binding import PortBinding
from flowengine.schedulers.planning.plan import Planner
from flowengine.testing import SimulatedDevice, assert_no_leaks
from tests.schedulers.test_plans import reshape_by_input
from tests.support.nets import assert_matches, chain, endless, is_computing, peer, wait_until
from tests.support.virtual import DIAMOND, X, dag, drain, timed

PINS = {"stem": "gpu", "left": "cpu", "right": "gpu", "join": "gpu"}


def devices(**options):
    gpu = SimulatedDevice("gpu", seconds=1, bandwidth=16, **options)
    return [SimulatedDevice("cpu", seconds=1, **options), gpu]


@pytest.mark.parametrize("how", ["scope", "timeout", "stream", "close"])
async def test_stopping_at_every_moment_of_virtual_time(autojump_clock, how):
    """Two requests are ahead, so the third waits for admission, for memory, and in queues."""
    for moment in np.arange(0, 30, 0.5):
        async with fe.AsyncEngine(devices(), max_requests=2, memory_limit=200) as engine:
            model = await engine.load(dag(DIAMOND), pins=PINS)
            expected = await model.run(X)

            async def bystander(model=model, expected=expected):
                with suppress(*[fe.ClosedError] * (how == "close")):
                    assert_matches(await model.run(X), expected, tolerance=0)

            async def victim(model=model, engine=engine, moment=moment):
                if how == "scope":
                    with trio.move_on_after(moment):
                        await model.run(X)
                elif how == "timeout":
                    with suppress(TimeoutError):
                        await model.run(X, timeout=moment)
                else:
                    async with model.stream([X] * 2, return_exceptions=True):
                        await trio.sleep(moment)
                        if how == "close":
                            await engine.aclose()

            async with trio.open_nursery() as nursery:
                nursery.start_soon(bystander)
                nursery.start_soon(bystander)
                await trio.sleep(0.1)
                assert await timed(victim()) <= moment + 1e-9
            assert not is_computing(engine) and not engine._runtime.is_busy
            assert [engine.device(name).memory().in_use for name in ("cpu", "gpu")] == [0, 0]


async def test_a_failure_in_any_execution_touches_no_other_request(autojump_clock, flow_seed):
    for doomed in range(12):
        executions = itertools.count(-4)
        fail = lambda workload: next(executions) == doomed  # noqa: B023, E731
        async with fe.AsyncEngine(devices(fail=fail, seed=flow_seed)) as engine:
            model = await engine.load(dag(DIAMOND), pins=PINS)
            expected = await model.run(X)
            pairs = await drain(model.stream([X] * 3, return_exceptions=True))
            assert not is_computing(engine) and engine.device("gpu").memory().in_use == 0
        failures = [result for _, result in pairs if isinstance(result, Exception)]
        assert [type(failure) for failure in failures] == [fe.DeviceError]
        for _, result in pairs:
            if not isinstance(result, Exception):
                assert_matches(result, expected, tolerance=0)


POINTS = [
    (PrioritySemaphore, "try_enter"),
    (Planner, "plan"),
    (MemoryBudget, "try_claim"),
    (deferred, "run_deferred"),
    (PortBinding, "tasks"),
    (Memory, "allocate"),
    (OpenClMemory, "allocate"),
    (OpenClMemory, "upload"),
    (OpenClMemory, "download"),
    (ComputeQueue, "run"),
    (Pool, "lead"),
]


class Tripwire:
    """Calls `action` at the n-th of the points that a request passes, on whatever thread."""

    def __init__(self, monkeypatch):
        self.arm(-1, None)
        for owner, name in POINTS:
            monkeypatch.setattr(owner, name, self._wrapped(getattr(owner, name)))

    def arm(self, number, action):
        self._count, self._number, self._action = itertools.count(), number, action
        self.has_tripped = False

    def _wrapped(self, function):
        def passing(*arguments):
            if next(self._count) == self._number:
                self.has_tripped = True
                self._action()
            return function(*arguments)

        return passing


def device_fault():
    raise fe.DeviceError("injected")


@pytest.mark.parametrize("pins", [{}, {"exp*": "opencl", "softmax*": "opencl"}], ids=["one", "two"])
@pytest.mark.parametrize("how", ["fault", "cancel"])
@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_every_point_on_real_devices(opencl, monkeypatch, loop, how, pins):
    source, feed = reshape_by_input()
    feed["shape"] = np.array([3, 8])
    expected, wire = peer(source, feed), Tripwire(monkeypatch)

    async def main():
        home = threading.get_ident()
        later = (
            trio.lowlevel.current_trio_token().run_sync_soon
            if loop == "trio"
            else asyncio.get_running_loop().call_soon_threadsafe
        )
        async with fe.AsyncEngine(["cpu", "opencl"], discrete=["opencl"]) as engine:
            model = await engine.load(source, placement="ordered", pins=pins)
            with assert_no_leaks(engine):
                for number in itertools.count():
                    with anyio.CancelScope() as scope, suppress(fe.DeviceError):

                        def cancel(scope=scope):
                            later(scope.cancel)
                            time.sleep(0.002 * (threading.get_ident() != home))

                        wire.arm(number, device_fault if how == "fault" else cancel)
                        assert_matches(await model.run(feed), expected)
                        assert how == "cancel" or not wire.has_tripped
                    assert not is_computing(engine) and not engine._runtime.is_busy
                    if not wire.has_tripped:
                        return number
                    wire.arm(-1, None)
                    assert_matches(await model.run(feed), expected)

    assert anyio.run(main, backend=loop) >= (20 if pins else 10)


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_a_timeout_stops_a_device_between_kernels(opencl, name):
    source, feed = endless()
    with fe.Engine([name]) as engine:
        model = engine.load(source)
        with assert_no_leaks(engine), pytest.raises(TimeoutError):
            model.run(feed, timeout=0.2)


def test_a_failed_task_leaves_its_device_while_its_siblings_still_run():
    with fe.Engine(["cpu"], threads=1) as engine:
        source, feed = chain()
        other, answers = engine.load(source), []

        def uses_cpu_from_another_thread(x):
            with ThreadPoolExecutor(1) as pool:
                wait_until(lambda: any(c.flag[0] for c in engine._runtime.context.activity.members))
                answers.append(pool.submit(other.run, feed, timeout=30).result())
            return x

        graph = fe.Graph()
        x, index = graph.input("x", (4,)), graph.input("index", (1,), "int32")
        graph.output("slow", fe.layers.custom(uses_cpu_from_another_thread, [x], x.type))
        graph.output("picked", fe.layers.gather(x, index))
        model = engine.load(graph)
        for _ in range(1000):  # until the custom layer starts before the failure
            with pytest.raises(fe.InputError, match="index"):
                model.run({"x": np.ones(4, np.float32), "index": [9]})
            if answers:
                break
    assert_matches(answers[0], peer(source, feed))


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("pins", [{}, {"side": "reference"}], ids=["chain", "branches"])
def test_a_finished_request_keeps_nothing_alive_for_the_collector_to_find(loop, pins):
    source, feed = chain(width=256, rows=256, branch=True)

    async def main():
        async with fe.AsyncEngine(["cpu"]) as engine:
            model, device = await engine.load(source, pins=pins), engine.device("cpu")
            weights, strided = device.memory().in_use, feed["x"].copy()[::-1]
            gc.disable()
            await model.run(device.import_tensor(strided, copy=True))
            await model.run(strided)
            array, strided = weakref.ref(strided), None
            await anyio.to_thread.run_sync(
                wait_until, lambda: array() is None and device.memory().in_use == weights
            )

    try:
        anyio.run(main, backend=loop)
    finally:
        gc.enable()
