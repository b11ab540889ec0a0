"""The verdicts and breakdowns of a report, on runs of simulated devices whose times are known."""

from dataclasses import replace

import pytest
import trio

import flowengine as fe
from flowengine.report.breakdown import Breakdowns
from flowengine.report.contents import contents_of
from flowengine.report.occupancy import Occupancy
from flowengine.report.snapshot import Snapshot, by_model
from flowengine.testing import SimulatedDevice
from tests.support.applications import application
from tests.support.virtual import X, drain, line


def verdict(trace):
    return contents_of(None, trace, None)["groups"][0]["verdict"]


def breakdowns(trace):
    snapshot = Snapshot(trace)
    return [
        (subject, {part.text(snapshot.model_names): s for part, s in parts.items()})
        for subject, parts in zip(snapshot.subjects, Breakdowns(snapshot).of_subjects, strict=True)
    ]


@pytest.mark.parametrize(
    "options, cause, words",
    [
        ({"decode": 3, "voice": True, "deadline": 0.1}, "none", "No item missed its deadline"),
        ({"decode": 6, "detect": 2, "cameras": 4}, "none", "More in flight would not help"),
        ({"detect": 30, "cameras": 4}, "overload", "would need 3.8 times"),
        ({"detect": 30, "cameras": 4, "deadline": 0.1}, "overload", "only lengthen the queue"),
        ({"detect": 100, "hog": 100}, "overload", "with other work"),
        ({"detect": 4, "cameras": 4, "deadline": 0.015}, "overload", "in bursts"),
        ({"detect": 60, "when_full": "wait"}, "device", "only lengthen the queue"),
        ({"decode": 150}, "python", "spends 150 ms in your code “decode”"),
        ({"decode": 150, "when_full": "wait"}, "python", "“decode”"),
        ({"draw": 100}, "python", "your loop had not taken the results"),
        ({"draw": 100, "when_full": "wait"}, "python", "“draw”"),
        ({"hog": 80}, "model", "a priority above 0, or move indexer"),
        ({"hog": 80, "deadline": 0.05}, "model", "another model: indexer"),
        ({"hog": 80, "priority": 5}, "model", "already have the higher priority"),
        ({"deadline": 0.008}, "deadline", "30 of 30 items (100%) were dropped"),
    ],
)
def test_the_verdict_names_the_cause(options, cause, words):
    trace = application(**options)
    found = verdict(trace)
    assert found["cause"] == cause and words in " ".join(map(str, found.values()))
    for subject, parts in breakdowns(trace):
        assert sum(parts.values()) == pytest.approx(subject.latency, abs=1e-7)


async def test_a_breakdown_says_for_whom_an_item_waited(autojump_clock, flow_engine):
    seconds = {"long0": 5, "short0": 1, "own0": 2}
    engine = await flow_engine([SimulatedDevice("npu", seconds=lambda w: seconds[w.name])])
    long, short, own = [await engine.load(line(1, n[:-1]), name=n[:-1]) for n in seconds]

    async def analyse(_):
        with engine.span("all"):
            with engine.span("decode"):
                await trio.sleep(0.5)
            await own.run(X)
            await trio.sleep(0.25)
        await trio.sleep(0.125)

    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for model in (long, short):
                nursery.start_soon(model.run, X)
                await trio.sleep(0.5)
            await drain(engine.stream(analyse, [0]))
    assert breakdowns(trace)[-1][1] == pytest.approx(
        {
            "in your code “decode”": 0.5,
            "waiting for admission, behind long": 3.5,
            "waiting for npu, behind short": 1,
            "computing own on npu": 2,
            "in your code “all”": 0.25,
            "in your code, outside any span": 0.125,
        }
    )


def test_those_that_use_a_device_at_once_share_its_time():
    occupancy = Occupancy([(0, 4, "a"), (2, 8, "b"), (2, 5, "b"), (10, 11, "a")])
    assert occupancy.busy(1, 12) == pytest.approx(8)
    assert occupancy.one_share([0], [4]) == pytest.approx([2 + 2 / 3])
    both, idle = occupancy.shares([1, 8], [6, 10])
    assert both == pytest.approx({"a": 1 + 2 / 3, "b": 4 / 3 + 2}) and idle == {}


@pytest.mark.parametrize("max_requests, words", [(None, "should help"), (1, "max_requests")])
async def test_it_asks_for_more_in_flight_only_if_a_device_stands_idle(
    autojump_clock, max_requests, words
):
    devices = [SimulatedDevice(name, seconds=1) for name in ("a", "b", "c")]
    async with fe.AsyncEngine(devices, max_requests=max_requests) as engine:
        model = await engine.load(line(3), pins={"n0": "a", "n1": "b", "n2": "c"})
        with engine.trace() as trace:
            await drain(model.stream([X] * 10, max_in_flight=3 if max_requests else 1))
    assert words in verdict(trace)["advice"]


async def test_requests_that_are_now_and_then_very_late(autojump_clock, flow_engine):
    seconds = {"hog0": 0.03, "voice0": 0.001}
    engine = await flow_engine([SimulatedDevice("npu", seconds=lambda w: seconds[w.name])])
    hog, voice = [await engine.load(line(1, name), name=name) for name in ("hog", "voice")]
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for number in range(50):
                if number == 20:
                    nursery.start_soon(hog.run, X)
                await trio.sleep(0.01)
                await voice.run(X)
    assert verdict(trace)["title"] == "Sometimes held up by another model: hog"


async def test_items_left_over_when_a_stream_closes_are_no_overload(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("npu", seconds=1)])
    model = await engine.load(line(1))
    with engine.trace() as trace:
        async with model.stream([X] * 9, max_in_flight=4) as results:
            await anext(results)
    assert "dropped" in {item.outcome for item in trace.items}
    assert verdict(trace)["cause"] == "device"


async def test_one_slow_first_call_is_not_blamed_on_the_users_code(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("npu", seconds=0.001)])
    model = await engine.load(line(1))

    async def analyse(number):
        await trio.sleep(0.02 * (number == 0))
        await model.run(X)

    with engine.trace() as trace:
        await drain(engine.stream(analyse, range(10), max_in_flight=1))
    found = verdict(trace)
    assert found["cause"] == "none" and "1 item took far longer than most" in found["evidence"]


def test_a_full_trace_leaves_out_the_items_whose_spans_it_has_lost():
    trace = application(max_spans=40)
    found = breakdowns(trace)
    assert 15 < len(found) < len(trace.items)
    assert all(parts["computing detector on npu"] == pytest.approx(0.01) for _, parts in found)
    assert "The trace was full" in contents_of(None, trace, None)["sentences"][-1]


def test_it_covers_every_model_even_after_the_engine_has_closed(tmp_path):
    with fe.Engine(["cpu"]) as engine:
        models = [engine.load(line(count), name="twin") for count in (1, 2, 3)]
        with engine.trace(per_workload=True) as trace:
            models[0].run(X), models[2].run(X)
        plan = models[1].plan()
    for given, counts in ((None, [1, 3]), (plan, [2, 1, 3])):
        shown = contents_of(given, trace, None)["models"]
        assert [len(model["workloads"]) for model in shown] == counts
        assert [model["name"] for model in shown[-2:]] == ["twin #0", "twin #2"]
    for arguments in ((), (trace,), (plan.to_dict(),), (plan, plan)):
        with pytest.raises(fe.InputError, match="write_report takes"):
            fe.write_report(tmp_path / "report.html", *arguments)
    assert not list(tmp_path.iterdir())


async def test_requests_that_time_out_alone_are_no_overload(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("npu", seconds=1)])
    model = await engine.load(line(3))
    with engine.trace() as trace:
        for _ in range(10):
            with pytest.raises(TimeoutError):
                await model.run(X, timeout=2.5)
    assert verdict(trace)["title"] == "The work takes longer than it is given"


@pytest.mark.parametrize("callers, runs, cause", [(4, 20, "device"), (80, 1, "overload")])
async def test_only_a_growing_queue_is_an_overload(
    autojump_clock, flow_engine, callers, runs, cause
):
    engine = await flow_engine([SimulatedDevice("npu", seconds=1)])
    model = await engine.load(line(1))

    async def call():
        for _ in range(runs):
            await model.run(X)

    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for _ in range(callers):
                nursery.start_soon(call)
                await trio.sleep(0.5)
    assert verdict(trace)["cause"] == cause


async def test_a_wait_for_an_idle_device_is_spent_on_the_host(autojump_clock, flow_engine):
    """Request 0 is done after 1 s, and keeps the device for 3 more as it waits for the GIL."""
    engine = await flow_engine([SimulatedDevice("npu", seconds=4)])
    model = await engine.load(line(1))
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(model.run, X)
            await trio.sleep(1)
            with engine.span("draw"):
                await trio.sleep(3)
    snapshot = Snapshot(trace)
    first, second = snapshot.work["npu", "compute"]
    snapshot.work["npu", "compute"] = work = [replace(first, end=1), second]
    snapshot.queues["npu", "compute"] = by_model(work)
    parts = max(Breakdowns(snapshot).of_subjects, key=lambda parts: sum(parts.values()))
    found = {part.text(snapshot.model_names): s for part, s in parts.items()}
    assert found["waiting for npu, behind model"] == pytest.approx(1)
    assert sum(s for part, s in parts.items() if part.activity.kind == "host") == pytest.approx(3)
    # The idle time is divided as the whole wait is, and "draw" ran for three quarters of that.
    assert found["held on the host while your code “draw” runs"] == pytest.approx(2.25)
