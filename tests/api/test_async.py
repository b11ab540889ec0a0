"""The async engine. Most tests run twice: under trio, and under asyncio."""

import asyncio
import itertools

import anyio
import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, chain, endless, is_computing, peer


def on_both_loops(test):
    @pytest.mark.parametrize("loop", ["trio", "asyncio"])
    def run(loop):
        async def main():
            async with fe.AsyncEngine(["cpu"], threads=2) as engine:
                await test(engine)

        anyio.run(main, backend=loop)

    return run


async def computing(engine):
    while not is_computing(engine):  # noqa: ASYNC110
        await anyio.sleep(0.002)


async def test_cpu_and_opencl_compute_different_requests_at_once(opencl):
    source, _ = chain(8, width=256)
    inputs = [np.random.default_rng(n).standard_normal((1024, 256), "f") for n in range(12)]
    async with fe.AsyncEngine(["cpu", "opencl"], threads=1) as engine:
        model = await engine.load(source, placement="ordered", pins={"layer[4-7]/*": "opencl"})
        await model.run(inputs[0])  # the driver finishes compiling on first use
        with engine.trace() as trace:
            async with model.stream(inputs, max_in_flight=4) as results:
                pairs = [pair async for pair in results]

    for x, (item, outputs) in zip(inputs, pairs, strict=True):
        assert item is x
        assert_matches(outputs, peer(source, {"x": x}))
    on_cpu, on_opencl = (
        {
            span.request: span
            for span in trace.spans
            if (span.kind, span.device) == ("compute", name)
        }
        for name in ("cpu", "opencl")
    )
    assert len(on_cpu) == len(on_opencl) == len(inputs)
    assert all(span.end <= on_opencl[request].start for request, span in on_cpu.items())
    overlaps = [
        min(a.end, b.end) - max(a.start, b.start)
        for a, b in itertools.product(on_cpu.values(), on_opencl.values())
        if a.start < b.end and b.start < a.end and a.request != b.request
    ]
    assert overlaps
    assert trace.overlap("cpu", "opencl") == pytest.approx(sum(overlaps))


@on_both_loops
async def test_a_stream_of_async_items_is_ordered_and_bounded(engine):
    source, feed = chain()
    model, started = await engine.load(source), []

    async def items():
        for rows in range(1, 20):
            started.append(rows)
            yield np.resize(feed["x"], (rows, 16))

    consumed = 0
    async with model.stream(items(), max_in_flight=3) as results:
        async for x, outputs in results:
            await anyio.sleep(0.002)
            assert len(started) - consumed <= 3
            consumed += 1
            assert len(x) == consumed
            assert_matches(outputs, peer(source, {"x": x}))
    assert consumed == 19


@on_both_loops
async def test_one_failure_is_raised_as_itself_and_touches_no_other_request(engine):
    net = Net()
    y = net.Gather(np.arange(3, dtype="float32"), net.input([], "int64"), name="pick")
    model = await engine.load(net.model(net.Neg(y, name="neg")), pins={"neg": "reference"})
    async with model.stream([1, 3, 2], ordered=False, return_exceptions=True) as results:
        outcomes = {item: result async for item, result in results}
    assert isinstance(outcomes.pop(3), fe.InputError)
    assert outcomes == {1: {"neg:0": -1}, 2: {"neg:0": -2}}

    seen = []
    with pytest.raises(fe.InputError, match="index 3"):
        async with model.stream([1, 3, 2]) as results:
            async for item, _ in results:
                seen.append(item)
    assert seen == [1]
    with pytest.raises(ZeroDivisionError):
        async with model.stream(1 // n for n in (1, 0)) as results:
            async for item, _ in results:
                seen.append(item)
    assert seen == [1, 1]


@on_both_loops
async def test_cancelling_waits_for_the_device_and_frees_it(engine):
    source, feed = endless()
    model = await engine.load(source)
    async with anyio.create_task_group() as tasks:
        for _ in range(6):
            tasks.start_soon(model.run, feed)
        await computing(engine)
        tasks.cancel_scope.cancel()
    assert not is_computing(engine)

    with pytest.raises(TimeoutError):
        await model.run(feed, timeout=0.1)
    async with model.stream(itertools.repeat(feed)):
        await computing(engine)
    assert not is_computing(engine)
    assert await model.run(feed["x"][:1])


@on_both_loops
async def test_closing_fails_the_requests_of_other_tasks(engine):
    source, feed = endless()
    model = await engine.load(source)

    async def run():
        with pytest.raises(fe.ClosedError):
            await model.run(feed)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await computing(engine)
        await engine.aclose()
    await run()


def test_asyncio_may_cancel_a_task_again_and_again():
    async def main():
        source, feed = endless()
        async with fe.AsyncEngine(["cpu"]) as engine:
            task = asyncio.create_task((await engine.load(source)).run(feed))
            await computing(engine)
            while task.cancel():  # noqa: ASYNC110
                await asyncio.sleep(0)
            assert task.cancelled() and not is_computing(engine)

    asyncio.run(main())


async def test_an_engine_must_be_opened():
    with pytest.raises(fe.ClosedError, match="async with"):
        await fe.AsyncEngine().load(b"")


def test_an_item_that_asyncio_cancels_fails_alone():
    async def work(number):
        if number == 1:
            raise asyncio.CancelledError
        return number

    async def main():
        async with (
            fe.AsyncEngine(["reference"]) as engine,
            engine.stream(work, range(3), return_exceptions=True) as results,
        ):
            return [result async for _, result in results]

    first, failure, last = asyncio.run(main())
    assert (first, type(failure), last) == (0, fe.FlowError, 2)


@on_both_loops
async def test_drop_oldest_reads_on_and_keeps_only_the_newest(engine):
    all_read = anyio.Event()

    def items():
        yield from range(100)
        all_read.set()

    async def work(number):
        await all_read.wait()
        return -number

    async with engine.stream(work, items(), max_in_flight=2, when_full="drop_oldest") as results:
        assert [pair async for pair in results] == [(0, 0), (1, -1), (99, -99)]
    assert results.dropped == 97


@pytest.mark.parametrize("rounds", range(8))
def test_asyncio_may_cancel_a_wait_for_a_result_at_any_moment(rounds):
    async def same(item):
        return item

    async def main():
        async with (
            fe.AsyncEngine(["reference"]) as engine,
            engine.stream(same, range(3)) as results,
        ):
            first = asyncio.ensure_future(anext(results))
            for _ in range(rounds):
                await asyncio.sleep(0)
            first.cancel()
            await asyncio.wait([first])
            return [*([] if first.cancelled() else [first.result()]), *[x async for x in results]]

    assert asyncio.run(main()) == [(0, 0), (1, 1), (2, 2)]
