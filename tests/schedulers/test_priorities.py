"""Priorities, overtaking, ageing and backpressure."""

import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import trio

import flowengine as fe
from flowengine.devices.sync.wait_queue import PASSES
from flowengine.testing import SimulatedDevice, assert_order, finish_order
from tests.support.nets import assert_matches, chain, is_computing, peer, wait_until
from tests.support.virtual import X, computing, drain, line, timed

DEVICE = SimulatedDevice("npu", seconds=1)


async def start_in_turn(nursery, model, priorities):
    for priority in priorities:
        nursery.start_soon(partial(model.run, X, priority=priority))
        await trio.sleep(0.01)


@pytest.mark.parametrize("max_requests", [1, 8])
async def test_waiters_go_by_priority_and_then_by_age(autojump_clock, flow_engine, max_requests):
    engine = await flow_engine([DEVICE], max_requests=max_requests)
    model = await engine.load(line(1))
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            await start_in_turn(nursery, model, [0, -1, 0, 5, 0.5, 5])
    assert_order(trace, [0, 3, 5, 4, 2, 1])
    queue = "admission" if max_requests == 1 else "compute"
    assert [span.queue for span in trace.spans if span.kind == "wait"] == [queue] * 5


async def test_an_urgent_request_overtakes_a_saturating_stream(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    long, short = await engine.load(line(50)), await engine.load(line(2))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(drain, long.stream([X] * 6))
        await trio.sleep(10.25)
        assert await timed(short.run(X, priority=1)) == 2.75
    assert trio.current_time() == 6 * 50 + 2  # and nothing was done twice


@pytest.mark.parametrize("options", [{}, {"max_requests": 2}, {"memory_limit": 100}])
async def test_nothing_starves(autojump_clock, flow_engine, options):
    engine = await flow_engine([DEVICE], **options)
    model = await engine.load(line(3))
    async with trio.open_nursery() as nursery:
        flood = model.stream(itertools.repeat(X), priority=1e9, max_in_flight=8)
        nursery.start_soon(drain, flood)
        await trio.sleep(1)
        # It waits to be admitted, and for each of its workloads: each time behind the older
        # waiters, and then behind those that pass it.
        waits, ahead = 1 + 3, 8 + PASSES
        assert 3 * PASSES < await timed(model.run(X)) <= waits * ahead * 3 + 3
        nursery.cancel_scope.cancel()


async def test_a_crowd_waits_at_the_entrance_without_memory(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE], max_requests=3)
    model = await engine.load(line(2))
    await model.run(X)
    alone = engine.device("npu").memory().peak
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for _ in range(500):
                nursery.start_soon(model.run, X)
    assert engine.device("npu").memory().peak == 3 * alone
    assert len(finish_order(trace)) == 500


async def test_waiting_requests_hold_no_threads():
    source, feed = chain(4, width=128, rows=256)
    async with fe.AsyncEngine(["cpu"], threads=1) as engine:
        model, most = await engine.load(source), 0

        async def run():
            nonlocal most
            await model.run(feed)
            most = max(most, len(sys._current_frames()))

        before = len(sys._current_frames())
        async with trio.open_nursery() as nursery:
            for _ in range(300):
                nursery.start_soon(run)
    assert most <= before + 4


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_an_urgent_request_overtakes_a_running_one(opencl, name):
    (long_source, long_feed), (source, feed) = chain(150, width=512, rows=512), chain()
    with fe.Engine([name], threads=1) as engine, ThreadPoolExecutor() as pool:
        long, short = engine.load(long_source), engine.load(source)
        expected = long.run(long_feed)
        short.run(feed)
        with engine.trace(per_workload=True) as trace:
            running = pool.submit(long.run, long_feed)
            wait_until(lambda: is_computing(engine))
            for _ in range(3):
                assert_matches(short.run(feed, priority=1), peer(source, feed))
            assert_matches(running.result(), expected, tolerance=0)
    assert finish_order(trace) == [3, 4, 5, 2]
    assert len({span.name for span in computing(trace) if span.request == 2}) == 150
    assert min(computing(trace), key=lambda span: span.start).request == 2  # so it was interrupted


def test_spans_on_opencl_are_the_devices_own(opencl):
    source, feed = chain(3, width=128, rows=256)
    engine = fe.Engine(["opencl"])
    with engine, engine.trace() as coarse, engine.trace(per_workload=True) as fine:
        engine.load(source).run(feed)
    assert [span.kind for span in coarse.spans] == ["compile", "compute"]
    [whole], parts = computing(coarse), computing(fine)
    assert [span.name for span in parts] == [f"layer{n}/dense" for n in range(3)]
    assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(parts))
    assert whole.end - whole.start == pytest.approx(parts[-1].end - parts[0].start)
    assert coarse.spans[0].end < whole.start


def test_a_blocking_loop_of_short_urgent_requests_starves_nobody():
    (long_source, long_feed), (source, feed) = chain(20, width=256, rows=512), chain()
    with fe.Engine(["cpu"], threads=1) as engine, ThreadPoolExecutor() as pool:
        long, short = engine.load(long_source), engine.load(source)
        running, urgent = pool.submit(long.run, long_feed), 0
        while not running.done() and urgent < 20_000:
            urgent += bool(short.run(feed, priority=1))
        assert running.done() and running.result()


async def test_an_aged_waiter_does_not_shut_the_reserve(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("npu", seconds=0.01)])
    long, short = await engine.load(line(200)), await engine.load(line(1))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(drain, long.stream(itertools.repeat(X), max_in_flight=4))
        for _ in range(3 * PASSES):
            await trio.sleep(0.025)
            assert await timed(short.run(X, priority=1)) < 0.021
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("results", ["computed", "zeros"])
async def test_ageing_buys_a_workload_and_not_a_segment(autojump_clock, flow_engine, results):
    engine = await flow_engine([SimulatedDevice("npu", seconds=0.001, results=results)])
    long, short = await engine.load(line(500)), await engine.load(line(1))
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            await start_in_turn(nursery, long, [0, 1])
            for turn in range(60):
                await trio.sleep_until(0.0205 + 0.006 * turn)
                assert await timed(short.run(X, priority=10)) == pytest.approx(0.0015)
            until = trio.current_time()
    slices = [s for s in computing(trace) if s.request == 0 and 0.02 < s.start < until]
    assert len(slices) > 3
    assert [s.end - s.start for s in slices] == pytest.approx([0.001] * len(slices))


@pytest.mark.parametrize("seed", range(12))
async def test_the_top_priority_waits_for_one_workload_at_most(autojump_clock, flow_engine, seed):
    """Beside any mix of lengths, priorities and deadlines, each of which goes on advancing."""
    chance = random.Random(seed)
    seconds = {f"n{n}": chance.uniform(0.1, 1) for n in range(12)} | {"top0": 0.3, "top1": 0.2}
    engine = await flow_engine([SimulatedDevice("npu", seconds=lambda w: seconds[w.name])])
    top, priorities = await engine.load(line(2, "top")), chance.choices(range(6), k=5)
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for priority in sorted(priorities, reverse=chance.random() < 0.3):
                model = await engine.load(line(chance.randint(1, 12)))
                stream = model.stream(
                    itertools.repeat(X),
                    priority=priority,
                    max_in_flight=chance.randint(1, 5),
                    deadline=chance.choice([None, None, 5000]),
                )
                nursery.start_soon(drain, stream)
                await trio.sleep(chance.random())
            start = trio.current_time()
            for _ in range(300):
                await trio.sleep(chance.expovariate(1))
                assert await timed(top.run(X, priority=9)) <= 0.5 + max(seconds.values()) + 1e-9
            nursery.cancel_scope.cancel()
    assert {span.priority for span in computing(trace) if span.start > start} == {9, *priorities}


async def test_ever_rising_priorities_starve_nobody(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE], max_requests=1000)
    model = await engine.load(line(2))
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for priority in range(8 * PASSES):
                nursery.start_soon(partial(model.run, X, priority=priority))
                await trio.sleep(0.9)
    assert 0 in finish_order(trace)[: 4 * PASSES]
