"""`assert_latency` passes only on evidence, and says what happened when it fails."""

from contextlib import suppress
from functools import partial

import pytest
import trio

import flowengine as fe
from flowengine.testing import SimulatedDevice, assert_latency
from tests.support.virtual import X, line

DEVICE = SimulatedDevice("npu", seconds=0.1, fail=lambda w: w.model_name == "broken")


async def test_percentiles_count_from_the_call(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(1))
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(model.run, X)
    for percentile, seconds in ((100, 10), (99.5, 10), (99, 9.9), (7, 0.7), (1, 0.1)):
        assert_latency(trace, at_most=seconds, percentile=percentile)
        with pytest.raises(AssertionError, match="but at most"):
            assert_latency(trace, at_most=seconds - 0.001, percentile=percentile)


async def test_the_message_says_where_the_time_went(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    long, short = await engine.load(line(9), name="long"), await engine.load(line(1), name="short")
    with engine.trace() as trace:
        await short.run(X)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(long.run, X)
            await trio.sleep(0.5)
            await short.run(X, tag="door")
    for model in (short, "short"):
        assert_latency(trace, at_most=0.5, model=model)
        with pytest.raises(AssertionError) as failure:
            assert_latency(trace, at_most=0.2, model=model)
        assert str(failure.value) == (
            "the longest latency was 500 ms, but at most 200 ms was expected. 1 of 2 requests took "
            "longer. The worst: request 2 of 'short', tag 'door', priority 0, was called at 600 ms "
            "and ended after 500 ms. It spent 400 ms waiting for npu, 100 ms computing on npu. "
            "Requests ahead of it: 1 of 'long'"
        )
    with pytest.raises(AssertionError, match=r"no request of 'shot'.*'long', 'short'"):
        assert_latency(trace, at_most=1, model="shot")


async def test_requests_that_gave_no_result_are_not_hidden(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    good, broken = await engine.load(line(1)), await engine.load(line(1), name="broken")
    with engine.trace() as trace:
        for _ in range(3):
            await good.run(X)
        with suppress(TimeoutError):
            await good.run(X, timeout=0.01)
        with suppress(fe.DeviceError):
            await broken.run(X)
    assert_latency(trace, at_most=1, percentile=75, model=good)
    with pytest.raises(AssertionError, match=r"unbounded.*1 gave no result.*cancelled after 10 ms"):
        assert_latency(trace, at_most=1, percentile=76, model=good)
    with pytest.raises(AssertionError, match=r"1 of 5 requests failed\. The first: request 4"):
        assert_latency(trace, at_most=1, percentile=10)


async def test_a_request_that_is_still_waiting_counts_once_it_is_overdue(
    autojump_clock, flow_engine
):
    engine = await flow_engine([DEVICE], max_requests=1)
    long, short = await engine.load(line(50)), await engine.load(line(1))
    async with trio.open_nursery() as nursery:
        with engine.trace() as trace:
            await short.run(X)
            nursery.start_soon(long.run, X)
            await trio.sleep(0.1)
            nursery.start_soon(short.run, X)
            await trio.sleep(2)
    assert_latency(trace, at_most=2, model=short)
    with pytest.raises(AssertionError, match="had not ended after 2 s"):
        assert_latency(trace, at_most=1.9, model=short)


async def test_an_empty_or_truncated_trace_fails(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(1))
    with engine.trace() as empty:
        pass
    with pytest.raises(AssertionError, match="no request both began and ended"):
        assert_latency(empty, at_most=1)
    for run in (model.run, partial(model.run, timeout=0)):  # which leaves a record, but no span
        with engine.trace(max_spans=2) as truncated:
            for _ in range(3):
                with suppress(TimeoutError):
                    await run(X)
        with pytest.raises(AssertionError, match="raise max_spans"):
            assert_latency(truncated, at_most=1)


@pytest.mark.parametrize(
    "wrong",
    [
        {"at_most": float("nan")},
        {"at_most": "1"},
        {"percentile": 0},
        {"percentile": 0.99},
        {"percentile": 101},
        {"model": 0},
    ],
)
def test_bad_arguments(cpu, wrong):
    with cpu.trace() as trace, pytest.raises(fe.InputError, match=next(iter(wrong))):
        assert_latency(trace, **{"at_most": 1, **wrong})


def test_a_saved_trace_is_refused():
    with pytest.raises(fe.InputError, match="trace must be"):
        assert_latency("trace.json", at_most=1)
