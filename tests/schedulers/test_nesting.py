"""Models that are run from inside `layers.custom`."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import flowengine as fe
from flowengine import layers
from flowengine.testing import SimulatedDevice, assert_no_leaks
from tests.support.nets import Net, assert_matches, chain, is_computing, peer, wait_until

SOURCE, FEED = chain()
X = FEED["x"]
[EXPECTED] = peer(SOURCE, FEED).values()


def calling(function, shape=X.shape):
    graph = fe.Graph()
    x = graph.input("x", shape)
    graph.output("y", layers.custom(function, [x], x.type))
    return graph


def only_output(model):
    return lambda x: next(iter(model.run(x).values()))


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"threads": 1, "max_requests": 1}, {"threads": 2, "memory_limit": 1 << 20}]
)
def test_a_stream_of_requests_that_each_run_a_model(options, depth):
    with fe.Engine(["cpu"], **options) as engine:
        model = engine.load(SOURCE)
        for _ in range(depth):
            model = engine.load(calling(only_output(model)))
        with assert_no_leaks(engine):
            results = list(model.stream([X] * 8, max_in_flight=8, timeout=30))
    assert len(results) == 8
    for _, outputs in results:
        np.testing.assert_allclose(outputs["y"], EXPECTED, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", SimulatedDevice("npu", seconds=0)], ids=["cpu", "npu"])
def test_a_custom_layer_may_stream(device):
    with fe.Engine([device], threads=1, max_requests=1) as engine:
        inner = engine.load(SOURCE)

        def row_by_row(x):
            return np.concatenate([y for _, y in engine.stream(only_output(inner), x[:, None])])

        for _, outputs in engine.load(calling(row_by_row)).stream([X] * 4, timeout=30):
            np.testing.assert_allclose(outputs["y"], EXPECTED, atol=1e-5)


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_an_async_request_may_run_a_blocking_model(cpu, loop):
    async def main():
        async with fe.AsyncEngine(["cpu"]) as engine:
            model = await engine.load(calling(only_output(cpu.load(SOURCE))))
            return await model.run(X)

    np.testing.assert_allclose(anyio.run(main, backend=loop)["y"], EXPECTED, atol=1e-5)


def test_the_outer_timeout_stops_the_inner_run():
    source, feed = chain(layers=100, width=1024, rows=8192)  # which takes a minute or so
    with fe.Engine(["cpu"], threads=1) as engine:
        slow = engine.load(source)
        outer = engine.load(calling(lambda x: slow.run(feed) and x))
        with assert_no_leaks(engine), pytest.raises(TimeoutError, match=r"more than 0\.1 s"):
            outer.run(X, timeout=0.1)


def test_leaving_a_stream_stops_the_inner_runs():
    source, feed = chain(layers=100, width=1024, rows=8192)  # which takes a minute or so
    with fe.Engine(["cpu"], threads=1) as engine:
        slow, started = engine.load(source), threading.Event()
        outer = engine.load(calling(lambda x: started.set() or (slow.run(feed) and x)))
        with engine.stream(lambda x: x is not None and outer.run(x), [None, X]) as stream:
            next(stream)
            wait_until(lambda: started.is_set() and is_computing(engine))
        assert not is_computing(engine) and not engine._runtime.is_busy


def test_inner_runs_that_wait_for_each_others_memory_fail_and_do_not_hang(monkeypatch):
    monkeypatch.setattr("flowengine.devices.memory.budget.PATIENCE", 0.05)
    x, both_hold = np.ones((256, 256), np.float32), threading.Barrier(2, timeout=30)
    with fe.Engine(["cpu"], threads=2, memory_limit=int(2.5 * x.nbytes)) as engine:
        inner = engine.load(calling(np.negative, x.shape))

        def together(x):
            both_hold.wait()
            return inner.run(x)["y"]

        outer = engine.load(calling(together, x.shape))
        results = [y for _, y in outer.stream([x] * 2, return_exceptions=True, timeout=30)]
    failures = [each for each in results if isinstance(each, Exception)]
    assert failures and all(isinstance(each, fe.OutOfMemoryError) for each in failures)


def test_a_custom_layer_may_close_its_engine():
    engine = fe.Engine(["cpu"])
    model = engine.load(calling(lambda x: engine.close() or x))
    list(model.stream([X], return_exceptions=True))
    with pytest.raises(fe.ClosedError):
        model.run(X)
    assert not engine._runtime.is_busy


def test_an_inner_run_is_not_held_back_by_a_request_that_waits_for_the_outer_ones_memory():
    x, inside = np.ones(100_000, np.float32), threading.Event()
    net = Net()
    growing = net.model(
        net.Relu(net.Expand(net.input([1]), net.input([1], "int64", values=[len(x)])))
    )
    with (
        fe.Engine(["cpu"], threads=2, memory_limit=1_000_000) as engine,
        ThreadPoolExecutor() as pool,
    ):
        grows, inner = engine.load(growing), engine.load(SOURCE)

        def once_the_other_waits(x):
            inside.set()
            wait_until(lambda: engine._runtime.budget._waiting)
            return inner.run(X) and x

        graph = fe.Graph()
        given = graph.input("x", x.shape)
        graph.output("y", layers.custom(once_the_other_waits, [given + 1], given.type))
        outer = pool.submit(engine.load(graph).run, x, timeout=30)
        assert inside.wait(30)
        assert_matches(grows.run(net.feed, priority=1, timeout=30), peer(growing, net.feed))
        assert (outer.result()["y"] == 2).all()


def test_a_stream_that_has_ended_does_not_stop_runs_in_a_copy_of_its_context(cpu):
    [(_, context)] = cpu.stream(lambda _: contextvars.copy_context(), [0])
    np.testing.assert_allclose(context.run(only_output(cpu.load(SOURCE)), X), EXPECTED, atol=1e-5)


def test_an_allocation_in_a_custom_layer_does_not_wait_for_its_own_request():
    x = np.ones(150_000, np.float32)
    with fe.Engine(["cpu"], memory_limit=1_000_000) as engine:
        allocate = engine.device("reference").allocate
        assert engine.load(calling(lambda x: allocate(10).release() or x, x.shape)).run(x)
        model = engine.load(calling(lambda x: allocate(x.shape).release() or x, x.shape))
        with pytest.raises(fe.OutOfMemoryError, match="the tensor needs 1200000 bytes"):
            model.run(x)
