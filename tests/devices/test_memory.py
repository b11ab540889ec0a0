"""What memory is counted, how the limit holds, and that nothing grows."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import flowengine as fe
from benchmarks import models
from flowengine import layers
from flowengine.devices.memory import budget
from tests.schedulers.test_plans import reshape_by_input
from tests.support.nets import WHOLE_PANELS, assert_matches, chain, peer, reshaped_by, wait_until

WEIGHTS = 64 * 64 * 4


def dense_chain(rows=256):
    """The model, its inputs, and what a request needs: two arena tensors and the output."""
    return *chain(4, width=64, rows=rows), 3 * rows * 64 * 4


def waiters(engine):
    return len(engine._runtime.budget._waiting)


def test_weights_are_stored_once_and_freed_by_close(any_memory):
    engine, device = any_memory
    source, feed, _ = dense_chain()
    model = engine.load(source)
    for _, outputs in model.stream({"x": feed["x"][:rows]} for rows in range(1, 30)):
        assert len(outputs) == 1
    assert device.memory().in_use == WEIGHTS and device.memory().pooled > 0
    plan = model.plan({"x": (4, 64)})
    model.close()
    assert (device.memory().in_use, device.memory().pooled) == (0, 0)
    assert plan.to_dict()["workloads"]
    engine.load(source)  # and forgotten
    assert device.memory().in_use == 0


def test_one_weight_is_packed_once_for_readers_of_any_shape(cpu):
    graph = fe.Graph()
    weights = graph.constant(np.ones((64, 192), "float32"))
    for rows in (1, 8, 49, 100):
        graph.output(f"y{rows}", graph.input(f"x{rows}", (rows, 64)) @ weights)
    with fe.Engine(["cpu"]) as engine:
        model = engine.load(graph)
        assert model.inputs and engine.device("cpu").memory().in_use == 64 * 192 * 4


def test_a_model_keeps_no_hold_on_the_callers_constants(engine):
    values, graph = np.ones(4, "float32"), fe.Graph()
    graph.output("y", graph.input("x", (4,)) + graph.constant(np.broadcast_to(values, 4)))
    model = engine.load(graph)
    values[:] = 7
    assert model.run([1, 1, 1, 1])["y"].tolist() == [2] * 4
    assert engine.load(graph).run([1, 1, 1, 1])["y"].tolist() == [8] * 4


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_near_the_limit_requests_take_turns(opencl, name):
    source, feed, needed = dense_chain()
    limit = WEIGHTS + needed + needed // 2
    feeds = [{"x": feed["x"][: 256 - number % 7 * 30]} for number in range(40)]
    expected = peer(source, feed)
    with fe.Engine([name], threads=2, memory_limit=limit) as engine:
        for each, outputs in engine.load(source).stream(feeds, max_in_flight=8):
            assert_matches(outputs, {n: y[: len(each["x"])] for n, y in expected.items()})
            usage = engine.device(name).memory()
            assert usage.in_use + usage.pooled <= usage.limit == limit
        assert WEIGHTS + needed <= usage.peak <= limit


def test_what_can_never_fit_is_refused_at_once():
    source, feed, needed = dense_chain()
    with fe.Engine(["cpu"], memory_limit=WEIGHTS + needed) as engine:
        model, limit = engine.load(source), WEIGHTS + needed
        words = f"needs {2 * needed} bytes beside {WEIGHTS} bytes of weights.*limit is {limit}"
        with pytest.raises(fe.OutOfMemoryError, match=words):
            model.run(np.vstack([feed["x"]] * 2))
        with pytest.raises(fe.OutOfMemoryError, match=f"needs {limit} bytes.* hold {WEIGHTS}"):
            engine.device("cpu").allocate(limit, "uint8")
        width = 2 * WHOLE_PANELS
        with pytest.raises(fe.OutOfMemoryError, match=f"the weights needs {4 * width**2} bytes"):
            engine.load(chain(1, width=width)[0])
        assert engine.device("cpu").memory().in_use == WEIGHTS
        assert_matches(model.run(feed), peer(source, feed))


def test_a_request_waits_for_a_handle_but_not_for_ever(monkeypatch):
    source, feed, needed = dense_chain()
    with fe.Engine(["cpu"], memory_limit=WEIGHTS + needed) as engine, ThreadPoolExecutor() as pool:
        model, obstacle = engine.load(source), engine.device("cpu").allocate(100)
        with pytest.raises(TimeoutError):
            model.run(feed, timeout=0.01)
        with monkeypatch.context() as patch, pytest.raises(fe.OutOfMemoryError, match="Release a"):
            patch.setattr(budget, "PATIENCE", 0.01)
            model.run(feed)
        monkeypatch.setattr(budget, "PATIENCE", 600)
        waiting = pool.submit(model.run, feed)
        wait_until(lambda: waiters(engine))
        model.run(feed["x"][:1])  # a stuck request holds no other back
        obstacle.release()
        assert_matches(waiting.result(), peer(source, feed))


@pytest.mark.parametrize("is_in_cycle", [False, True])
def test_a_handle_that_is_collected_wakes_the_request_that_waits_for_it(monkeypatch, is_in_cycle):
    source, feed, needed = dense_chain()
    monkeypatch.setattr(budget, "PATIENCE", 600)
    with ThreadPoolExecutor() as pool, fe.Engine(["cpu"], memory_limit=WEIGHTS + needed) as engine:
        model, owner = engine.load(source), [engine.device("cpu").allocate(100)]
        owner += [owner] * is_in_cycle
        waiting = pool.submit(model.run, feed)
        wait_until(lambda: waiters(engine))
        del owner
        gc.collect()
        assert_matches(waiting.result(30), peer(source, feed))
        del model
        gc.collect()
        assert engine.device("cpu").memory().in_use == 0 and not engine._runtime.budget._leased


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_memory_that_is_still_held_troubles_neither_a_fork_nor_the_exit():
    script = """
import gc, os, sys, threading, flowengine as fe
from tests.support.nets import chain
engine, (source, feed) = fe.Engine(["cpu"], memory_limit=1 << 24), chain()
model, idle, handle = engine.load(source), engine.load(source), engine.device("cpu").allocate(9)
with engine._runtime.budget._lock:
    if not os.fork():
        del model, idle, handle
        gc.collect()
        os._exit(0)
assert os.wait()[1] == 0
threading.Thread(target=lambda: [model.run(feed) for _ in iter(int, 1)], daemon=True).start()
threading.excepthook = lambda event: event.exc_type is fe.ClosedError or print(event)
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_waiters_for_memory_go_by_priority():
    order, go_on, graph = [], threading.Event(), fe.Graph()
    x = graph.input("x", (1000,))
    graph.output(
        "y", layers.custom(lambda a: (order.append(a[0]), go_on.wait(), a)[2], [x], x.type)
    )
    with (
        fe.Engine(["reference"], threads=4, memory_limit=5000) as engine,
        ThreadPoolExecutor(5) as pool,
    ):
        model = engine.load(graph)
        for count, priority in enumerate([0, 1, 3, 2]):
            pool.submit(model.run, np.full(1000, priority, "float32"), priority=priority)
            wait_until(lambda: order and waiters(engine) == count)  # noqa: B023
        tensor = pool.submit(engine.device("reference").allocate, 250 + 1)
        wait_until(lambda: waiters(engine) == 4)
        go_on.set()
        tensor.result().release()
        wait_until(lambda: len(order) == 4)
    assert order == [0, 3, 2, 1]


async def test_waiting_for_memory_can_be_cancelled_or_closed(monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE", 600)
    source, feed, needed = dense_chain()
    async with fe.AsyncEngine(["cpu"], memory_limit=WEIGHTS + needed) as engine:
        model, device = await engine.load(source), engine.device("cpu")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(model.run, feed)
            while device.memory().in_use == WEIGHTS:
                await trio.lowlevel.checkpoint()
            with pytest.raises(fe.OutOfMemoryError, match=f"running requests {needed}"):
                device.allocate(100)
        with device.allocate(100):
            with trio.move_on_after(0.05) as scope:
                await model.run(feed)
            assert scope.cancelled_caught and not waiters(engine)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(engine.aclose)
                with pytest.raises(fe.ClosedError):
                    await model.run(feed)


def test_requests_that_claim_twice_do_not_wait_for_each_other():
    source, feed = reshape_by_input()
    feed["shape"] = np.array([3, 8])
    with fe.Engine(["cpu"]) as engine:
        engine.load(source).run(feed)
        limit = engine.device("cpu").memory().peak
    with fe.Engine(["cpu"], threads=2, memory_limit=limit) as engine:
        for _, outputs in engine.load(source).stream([feed] * 200, max_in_flight=4):
            last = outputs
    assert_matches(last, peer(source, feed))


def test_a_second_claim_goes_before_an_allocation_that_waits_for_it():
    entered, go_on, graph = threading.Event(), threading.Event(), fe.Graph()
    x, shape = graph.input("x", (1000,)), graph.input("shape", (2,), "int64")
    y = layers.custom(lambda a: (entered.set(), go_on.wait(), a)[2], [x], x.type)
    graph.output("y", layers.softmax(reshaped_by(y, shape)))
    with fe.Engine(["reference"], memory_limit=10_000) as engine, ThreadPoolExecutor() as pool:
        feed = {"x": np.zeros(1000, "float32"), "shape": [10, 100]}
        running = pool.submit(engine.load(graph).run, feed, timeout=30)
        entered.wait()
        allocating = pool.submit(engine.device("reference").allocate, 9000, "uint8")
        wait_until(lambda: waiters(engine))
        go_on.set()
        assert (running.result()["y"].shape, allocating.result().nbytes) == ((10, 100), 9000)


def test_under_a_limit_a_small_request_does_not_hold_a_large_idle_arena():
    source, feed, needed = dense_chain()
    with fe.Engine(["cpu"], memory_limit=WEIGHTS + 3 * needed) as engine:
        model, device = engine.load(source), engine.device("cpu")
        model.run(feed)
        with device.allocate(needed, "uint8"):
            model.run(feed["x"][:1])
        assert device.memory().peak == WEIGHTS + needed + needed // 256


@pytest.mark.parametrize(
    "option", [{"memory_limit": 0}, {"memory_limit": "1GB"}, {"discrete": "cpu"}]
)
def test_bad_options(option):
    with pytest.raises(fe.InputError, match=next(iter(option))):
        fe.Engine(["cpu"], **option)


MEASURE = """
import re, sys
def resident():
    return 1024 * int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""

SOAK = """
import random, numpy as np, flowengine as fe
from tests.support.nets import chain
with fe.Engine(["cpu", "opencl"], threads=2, discrete=sys.argv[2:]) as engine:
    model = engine.load(chain(3, width=64)[0], placement="ordered", pins={sys.argv[1]: "opencl"})
    devices = [engine.device(name) for name in ("cpu", "opencl", "reference")]
    start, choose = [device.memory().in_use for device in devices], random.Random(0)
    def work(rows):
        with devices[rows % 2].import_tensor(np.ones((rows, 64), "float32"), copy=True) as x:
            model.run(x, keep_on_device=rows % 3 == 0)
    for _ in range(4):
        for _ in engine.stream(work, (choose.randint(1, 200) for _ in range(2500))):
            pass
        assert [device.memory().in_use for device in devices] == start
        print(resident())
"""


def measure(script, *arguments):
    if sys.platform != "linux":
        pytest.skip("reads resident memory from /proc")
    output = subprocess.check_output([sys.executable, "-c", MEASURE + script, *arguments])
    return list(map(int, output.split()))


@pytest.mark.parametrize("pinned, discrete", [("*", []), ("layer1/*", ["opencl"])])
def test_memory_levels_off_over_10000_requests_of_200_shapes(opencl, pinned, discrete):
    resident = measure(SOAK, pinned, *discrete)
    assert resident[3] - resident[1] < 2**21, resident  # 400 bytes a request


def test_resnet50_is_resident_in_no_more_than_half_again_the_peers_memory(downloads):
    path = str(models.resnet50())
    theirs = "import onnxruntime; model = onnxruntime.InferenceSession(sys.argv[1])"
    ours = "import flowengine; model = flowengine.Engine(['cpu']).load(sys.argv[1])"
    [[peers], [own]] = (measure(f"{script}; print(resident())", path) for script in (theirs, ours))
    assert own <= 1.5 * peers
