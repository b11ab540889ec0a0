"""Streams with a deadline: what they yield and drop, their order, and their rate under overload."""

import itertools
import random
import threading
import time
from collections import Counter

import numpy as np
import pytest
import trio

import flowengine as fe
from flowengine.testing import SimulatedDevice, assert_order
from tests.support.groups import device_held
from tests.support.nets import wait_until
from tests.support.virtual import X, drain, line, timed

DEVICE = SimulatedDevice("npu", seconds=1)


async def camera(period, until):
    while trio.current_time() < until:
        yield trio.current_time()
        await trio.sleep(period)


def outcomes(trace):
    return [item.outcome for item in trace.items]


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_late_item_is_cancelled_and_not_yielded(autojump_clock, flow_engine, ordered):
    engine = await flow_engine([DEVICE])
    models = {n: await engine.load(line(n)) for n in (1, 50)}
    stream = engine.stream(
        lambda n: models[n].run(X), [1, 50, 1], max_in_flight=1, ordered=ordered, deadline=2.5
    )
    with engine.trace() as trace:
        async with stream as results:
            assert [n async for n, _ in results] == [1, 1]
    assert results.dropped == 1
    assert trio.current_time() == 1 + 2.5 + 1
    assert outcomes(trace) == ["done", "dropped", "done"]
    assert [request.outcome for request in trace.requests] == ["done", "cancelled", "done"]


async def test_a_result_that_is_not_taken_in_time_is_dropped(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model, ages = await engine.load(line(1)), []
    clock = (trio.current_time() for _ in range(40))
    async with engine.stream(
        lambda _: model.run(X), clock, deadline=7.5, max_in_flight=4
    ) as results:
        async for read, _ in results:
            ages.append(trio.current_time() - read)
            await trio.sleep(5)
    assert max(ages) <= 7.5
    assert results.dropped == 40 - len(ages) > 0


async def test_the_earliest_deadline_goes_first_within_a_priority(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(3))
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for priority, deadline in [(0, None), (0, 90), (-1, 20), (0, 50), (1, 99), (0, 70)]:
                nursery.start_soon(drain, model.stream([X], priority=priority, deadline=deadline))
                await trio.sleep(0.01)
    assert_order(trace, [4, 3, 5, 1, 0, 2])


async def test_deadlines_do_not_starve_a_run_without_one(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(1))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(drain, model.stream(itertools.repeat(X), deadline=100, max_in_flight=8))
        await trio.sleep(0.5)
        assert 16 < await timed(model.run(X)) < 60
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("when_full", ["wait", "drop_oldest"])
@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize(("runs", "deadline"), [(1, 4.6), (1, 6), (1, 10), (2, 10), (2, 17)])
async def test_overload_keeps_the_rate(
    autojump_clock, flow_engine, when_full, streams, runs, deadline
):
    """A run takes 4 s on average, and the cameras give three times as much as can be done."""
    chance = random.Random(0)
    engine = await flow_engine([SimulatedDevice("npu", seconds=lambda _: chance.uniform(1.8, 2.2))])
    model, ages, until = await engine.load(line(2)), [], 400 * runs

    async def look(_):
        for _ in range(runs):
            await model.run(X)

    async def watch(number):
        await trio.sleep(number * 4 * runs / 3)
        frames = camera(4 * runs * streams / 3, until)
        options = {"deadline": deadline, "when_full": when_full, "max_in_flight": 4}
        async with engine.stream(look, frames, **options) as results:
            async for read, _ in results:
                ages.append(trio.current_time() - read)

    async with trio.open_nursery() as nursery:
        for number in range(streams):
            nursery.start_soon(watch, number)
    assert max(ages) <= deadline
    assert len(ages) >= 0.8 * until / (4 * runs)


@pytest.mark.parametrize("deadline", [1.5, 2.5])
async def test_items_that_slow_each_other_in_the_users_code_keep_the_rate(
    autojump_clock, flow_engine, deadline
):
    engine, processor = await flow_engine([DEVICE]), trio.Lock()

    async def work(_):
        for _ in range(5):
            async with processor:
                await trio.sleep(0.2)

    done = await drain(engine.stream(work, camera(0, 200), deadline=deadline, max_in_flight=8))
    assert len(done) >= 0.8 * 200


async def test_a_few_items_that_stall_cost_only_themselves(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])

    async def fetch(read):
        await trio.sleep(3.5 if read % 20 else 99)

    options = {"deadline": 9, "max_in_flight": 16, "when_full": "drop_oldest"}
    assert len(await drain(engine.stream(fetch, camera(1, 400), **options))) == 380


async def test_an_item_that_cannot_be_stopped_does_not_hold_back_others(
    autojump_clock, flow_engine
):
    engine = await flow_engine([DEVICE])

    async def work(read):
        with trio.CancelScope(shield=True):
            await trio.sleep(0 if read else 50)

    async with engine.stream(work, camera(1, 9), deadline=2.5, max_in_flight=4) as results:
        assert [read async for read, _ in results] == [*range(1, 9)]
    assert results.dropped == 1


async def test_a_run_in_another_task_times_out_with_its_item(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model, errors = await engine.load(line(9)), []

    async def aside():
        try:
            await model.run(X)
        except Exception as error:
            errors.append(type(error))

    async def work(_):
        nursery.start_soon(aside)
        await trio.sleep(99)

    async with trio.open_nursery() as nursery:
        assert await drain(engine.stream(work, range(8), deadline=4)) == []
    assert errors == [TimeoutError] * 8


def test_measuring_goes_on_after_the_request_that_began_it_has_timed_out():
    graph = fe.Graph()
    graph.output("y", graph.input("x", ("rows", 64)) @ np.ones((64, 64), "float32"))
    with fe.Engine(["cpu", "reference"]) as engine:
        model = engine.load(graph, placement="latency")
        placer = model._variants.first.router.placer
        with device_held(engine), pytest.raises(TimeoutError):
            model.run(np.ones((4, 64), "float32"), timeout=0.5)
        wait_until(lambda: placer.routes)


async def test_a_narrowed_window_widens_again(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    items = [9] * 8 + [1] * 200
    with engine.trace() as trace:
        await drain(engine.stream(trio.sleep, items, deadline=2, max_in_flight=4))
    started_together = Counter(item.start for item in trace.items if item.outcome == "done")
    assert [*started_together.values()][5] == 1
    assert [*started_together.values()][-2] == 4


async def test_a_stream_recovers_from_a_slow_start(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(1))

    async def look(read):
        await trio.sleep(50 * (read < 30))
        await model.run(X)

    done = await drain(engine.stream(look, camera(2, 100), deadline=5, when_full="drop_oldest"))
    assert {read for read, _ in done} >= set(range(36, 100, 2))


async def test_a_failure_is_raised_even_when_it_is_late(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])

    async def look(number):
        return 1 / number

    with engine.trace() as trace, pytest.raises(ZeroDivisionError):
        async with engine.stream(look, [1, 0], deadline=1) as results:
            async for _ in results:
                await trio.sleep(5)
    assert outcomes(trace) == ["done", "failed"]


async def test_a_runs_own_timeout_is_a_failure(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(5))
    [(_, error)] = await drain(model.stream([X], timeout=1, deadline=9, return_exceptions=True))
    assert isinstance(error, TimeoutError)


async def test_an_inner_stream_has_the_outer_items_deadline(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(1))

    async def page(lines):
        return await drain(model.stream([X] * lines, deadline=100))

    with engine.trace() as trace:
        done = await drain(engine.stream(page, [9, 2], deadline=3.5, max_in_flight=1, tag=str))
    assert [(lines, len(results)) for lines, results in done] == [(2, 2)]
    assert trio.current_time() == 5.5
    assert {request.tag for request in trace.requests} == {"9", "2"}
    assert trace.items[0].requests == tuple(r.number for r in trace.requests if r.tag == "9")


async def test_a_dropped_item_leaves_the_state_as_it_was(autojump_clock, flow_engine):
    graph = fe.Graph()
    graph.output("next", graph.input("total", (4,)) + graph.input("x", (4,)))
    times = iter([1, 9, 1])
    engine = await flow_engine([SimulatedDevice("npu", seconds=lambda _: next(times))])
    model = await engine.load(graph, carry={"next": "total"})
    state = model.new_state()
    assert len(await drain(model.stream([X, 10 * X, 100 * X], state=state, deadline=2))) == 2
    assert state.read()["total"].tolist() == [101] * 4


@pytest.mark.parametrize("ordered", [True, False])
def test_a_blocking_stream_cancels_a_late_items_run(ordered):
    slow = SimulatedDevice("npu", seconds=lambda w: 600 * w.name.startswith("slow"))
    with fe.Engine([slow]) as engine, engine.trace() as trace:
        models = {name: engine.load(line(1, name)) for name in ("slow", "quick")}
        names, options = ["quick", "slow", "quick"], {"max_in_flight": 1, "ordered": ordered}
        stream = engine.stream(lambda n: models[n].run(X), names, deadline=1.5, **options)
        assert [name for name, _ in stream] == ["quick", "quick"]
    assert stream.dropped == 1
    assert outcomes(trace) == ["done", "dropped", "done"]


def test_a_blocking_stream_does_not_wait_for_a_late_function():
    release = threading.Event()

    def items():
        yield "stuck"
        time.sleep(1)
        yield "quick"

    with fe.Engine([DEVICE]) as engine:
        work = engine.stream(lambda n: n == "quick" or release.wait(600), items(), deadline=1.5)
        with work as stream:
            try:
                assert next(stream) == ("quick", True)
                assert stream.dropped == 1
            finally:
                release.set()
            assert list(stream) == []


def test_a_blocking_stream_gets_back_the_room_of_stale_results():
    with fe.Engine([DEVICE]) as engine:
        ended = []
        stream = engine.stream(ended.append, range(7), deadline=0.5, max_in_flight=3)
        next(stream)
        wait_until(lambda: len(ended) == 3)
        time.sleep(0.6)
        assert [item for item, _ in stream] == [3, 4, 5, 6]
        assert stream.dropped == 2


@pytest.mark.parametrize(
    "options", [{"deadline": d} for d in (0, -1, "1", float("nan"))] + [{"tag": "a"}]
)
def test_bad_arguments_are_refused(options):
    with fe.Engine([DEVICE]) as engine, pytest.raises(fe.InputError, match=next(iter(options))):
        engine.stream(str, [], **options)
