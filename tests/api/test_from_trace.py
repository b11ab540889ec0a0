"""`SimulatedDevice.from_trace`. Most traces here are of simulated devices, with known times."""

import json
import random
import statistics
from functools import partial

import numpy as np
import pytest
import trio

import flowengine as fe
from benchmarks import recurrent
from flowengine import layers
from flowengine.schedulers.tracing.chrome import TracedWork
from flowengine.schedulers.tracing.samples import courses_in, typical_seconds
from flowengine.schedulers.tracing.spans import Span
from flowengine.testing import SimulatedDevice
from tests.support.nets import parsed
from tests.support.virtual import X, computing, dag, devices_of, line, timed

W = np.ones((64, 64), "float32")
both_ways = pytest.mark.parametrize("per_workload", [False, True])


def network(depth=2):
    graph = fe.Graph()
    x = graph.input("x", ("n", 64))
    for _ in range(depth):
        x = layers.softmax(x @ W)
    graph.output("y", x)
    return graph


def rows(count):
    return np.ones((count, 64), "float32")


def by_rows(workload):
    return workload.outputs[0].shape[0] * (10 if workload.model_name == "slow" else 1)


async def traced(devices, source, feeds, per_workload=False, **options):
    async with fe.AsyncEngine(devices) as engine:
        model = await engine.load(source, **options)
        with engine.trace(per_workload=per_workload) as trace:
            for feed in feeds:
                await model.run(feed)
    return trace


async def twin_of(flow_engine, trace, source, **options):
    engine = await flow_engine([SimulatedDevice.from_trace(trace, "npu", **options)])
    return await engine.load(source)


@both_ways
@pytest.mark.parametrize("is_saved", [False, True])
async def test_each_model_and_size_takes_its_time(
    autojump_clock, flow_engine, tmp_path, per_workload, is_saved
):
    async def models(device, names):
        engine = await flow_engine([device])
        return engine, {name: await engine.load(network(), name=name) for name in names}

    engine, real = await models(SimulatedDevice("npu", seconds=by_rows), ["slow", "quick"])
    with engine.trace(per_workload=per_workload) as trace:
        for model in real.values():
            for count in (200, 1000):
                await model.run(rows(count))
    trace.save(tmp_path / "trace.json")
    twin = SimulatedDevice.from_trace(tmp_path / "trace.json" if is_saved else trace, "npu")
    _, loaded = await models(twin, ["quick", "slow"])
    for name, model in loaded.items():
        for count, tolerance in ((200, 1e-9), (1000, 1e-9), (500, 0.05), (4000, 0.05)):
            expected = await timed(real[name].run(rows(count)))
            assert await timed(model.run(rows(count))) == pytest.approx(expected, rel=tolerance)
        np.testing.assert_allclose((await model.run(rows(1)))["y"], 1 / 64)


async def test_models_with_one_name_are_told_apart(autojump_clock, flow_engine):
    seconds = iter([1, 5, 7, 7])
    engine = await flow_engine([SimulatedDevice("npu", seconds=lambda _: next(seconds))])
    with engine.trace() as trace:
        for graph in (line(1), line(1), line(2, "other")):
            await (await engine.load(graph)).run(X)
    engine = await flow_engine([SimulatedDevice.from_trace(trace, "npu")])
    graphs = line(1), line(1), line(1, "unseen"), line(2, "other")
    first, second, _, last = [await engine.load(graph) for graph in graphs]
    assert [await timed(model.run(X)) for model in (first, second, last)] == [1, 5, 14]


@both_ways
async def test_overtaken_cancelled_and_cold_runs_do_not_mislead(
    autojump_clock, flow_engine, per_workload
):
    slowdown = 100
    engine = await flow_engine([SimulatedDevice("npu", seconds=lambda _: slowdown)])
    long, short = await engine.load(line(8), name="long"), await engine.load(line(1))
    with engine.trace(per_workload=per_workload) as trace:
        await long.run(X)
        slowdown = 1
        for timeout in (None, None, 2.5, 2.5, 2.5, 2.5):
            async with trio.open_nursery() as nursery:
                with trio.move_on_after(timeout or 99):
                    nursery.start_soon(overtake, short)
                    await long.run(X)
    engine = await flow_engine([SimulatedDevice.from_trace(trace, "npu")])
    assert await timed((await engine.load(line(8), name="long")).run(X)) == pytest.approx(8)


async def overtake(model):
    await trio.sleep(0.5)
    await model.run(X, priority=1)


def test_requests_that_shared_a_device_count_only_if_few_had_it_alone():
    def typical(*times):
        spans = [
            Span("a", "compute", "cpu", "compute", n, *t, model=0) for n, t in enumerate(times)
        ]
        [course] = courses_in(TracedWork(spans, None, 0))
        [by_sizes] = course.samples.values()
        return typical_seconds(by_sizes[()], is_repeated=False)

    assert typical((0, 4), (0, 4)) == 2
    assert typical((0, 4), (0, 4), (5, 8)) == 3
    assert typical((0, 4), (0, 4), (4, 8), (4, 8), (9, 10)) == 2


@both_ways
async def test_work_goes_to_the_device_that_did_it(autojump_clock, flow_engine, per_workload):
    devices = [
        SimulatedDevice("a", seconds=1, supports=lambda w: w.name not in ("n2", "n3")),
        SimulatedDevice("b", seconds=10, supports=lambda w: w.name == "n3"),
    ]
    trace = await traced(devices, line(6), [X], per_workload)
    twins = [SimulatedDevice.from_trace(trace, name) for name in "ba"]
    model = await (await flow_engine(twins)).load(line(6))
    assert list(devices_of(model).values()) == ["a", "a", "reference", "b", "a", "a"]
    assert await timed(model.run(X)) == pytest.approx(14)
    alone = await (await flow_engine(twins[1:])).load(line(6))
    with pytest.raises(fe.DeviceError, match="a: the trace has no time for 'n3'"):
        await alone.run(X)


@pytest.mark.parametrize("seed", range(12))
async def test_segments_that_ran_side_by_side_keep_their_time(autojump_clock, flow_engine, seed):
    chance = random.Random(seed)
    edges = {f"n{n}": [f"n{k}" for k in range(n) if chance.random() < 0.15] for n in range(14)}
    seconds = {name: chance.uniform(1, 9) for name in edges}
    devices = [SimulatedDevice(name, seconds=lambda w: seconds[w.name]) for name in "ab"]
    trace = await traced(devices, dag(edges), [X], placement="latency")
    engine = await flow_engine([SimulatedDevice.from_trace(trace, name) for name in "ab"])
    with engine.trace() as simulated:
        await (await engine.load(dag(edges), placement="latency")).run(X)
    for name in "ab":
        assert total(computing(simulated, name)) == pytest.approx(total(computing(trace, name)))


def detector():
    graph = fe.Graph()
    x = graph.input("x", (64, 64))
    found = layers.compress(x, layers.reduce_max(x @ W, 1) > 1)
    graph.output("y", layers.softmax(found @ W))
    return graph


def scene(boxes):
    return np.float32(np.arange(64)[:, None] < boxes) * W


@both_ways
async def test_sizes_that_come_from_data(autojump_clock, flow_engine, per_workload):
    device = SimulatedDevice("npu", seconds=by_rows)
    trace = await traced([device], detector(), map(scene, (0, 20, 20, 20, 50)), per_workload)
    real = {n: r.end - r.start for n, r in zip((0, 20, 20, 20, 50), trace.requests, strict=True)}
    model = await twin_of(flow_engine, trace, detector())
    assert {n: await timed(model.run(scene(n))) for n in real} == pytest.approx(real)
    assert real[20] < await timed(model.run(scene(30))) < real[50]

    blind = await twin_of(flow_engine, trace, detector(), results="zeros")
    assert len((await blind.run(scene(50)))["y"]) == 0
    assert await timed(blind.run(scene(50))) == pytest.approx(real[20])

    empty = await traced([device], detector(), [scene(0)], per_workload)
    model = await twin_of(flow_engine, empty, detector())
    await model.run(scene(0))
    with pytest.raises(fe.DeviceError, match="tensors that are not empty"):
        await model.run(scene(1))


def branching():
    return parsed(
        "(float[64, 64] x, bool c) => (float[64, 64] y)",
        """
        y = If(c) <
            then_branch = a () => (float[64, 64] p) { m = MatMul(x, w) p = Softmax(m) },
            else_branch = b () => (float[64, 64] q) { q = MatMul(w, x) }
        >
        """,
        w=W,
    )


async def test_work_that_the_trace_lacks_is_an_error(autojump_clock, flow_engine):
    device = SimulatedDevice("npu", seconds=1)
    trace = await traced([device], branching(), [{"x": W, "c": np.array(True)}])
    engine = await flow_engine([SimulatedDevice.from_trace(trace, "npu")])
    model = await engine.load(branching())
    assert await timed(model.run({"x": W, "c": np.array(True)})) == pytest.approx(2)
    with pytest.raises(fe.DeviceError, match=r"no time for 'q'\. Trace a request that reaches it"):
        await model.run({"x": W, "c": np.array(False)})
    with pytest.raises(fe.DeviceError, match="Its models are 'model': trace 'new' too"):
        await (await engine.load(line(1), name="new")).run(X)
    with pytest.raises(
        fe.DeviceError, match=r"traced model has 'm \.\. p', which this one has not"
    ):
        await (await engine.load(line(1))).run(X)


CONTROL = {
    "if": (branching, {"x": W, "c": np.array(True)}),
    "loop": (partial(recurrent.model, "LSTM", "steps"), recurrent.sequence(7)),
    "stages": (detector, scene(9)),
}


@pytest.mark.parametrize("case", CONTROL)
async def test_a_request_takes_what_cpu_computed(autojump_clock, flow_engine, cpu, case):
    """It runs the If and the Loop within a segment, and a simulated device does not."""
    source, feed = CONTROL[case]
    real = cpu.load(source())
    for per_workload in (False, True):
        with cpu.trace(per_workload=per_workload) as trace:
            real.run(feed)
        engine = await flow_engine([SimulatedDevice.from_trace(trace, "cpu")])
        with engine.trace(per_workload=True) as simulated:
            await (await engine.load(source())).run(feed)
        # Copying a loop's variables and counting its rounds take no simulated time.
        names = {span.name for span in computing(simulated)}
        spans = [span for span in computing(trace) if span.name in names or not per_workload]
        assert total(computing(simulated)) == pytest.approx(total(spans)) and total(spans) > 0


def total(spans):
    return sum(span.end - span.start for span in spans)


@both_ways
async def test_a_file_from_an_earlier_version(autojump_clock, flow_engine, tmp_path, per_workload):
    async def old_trace(source, feeds):
        trace = await traced([SimulatedDevice("npu", seconds=by_rows)], source, feeds, per_workload)
        trace.save(path := tmp_path / "old.json")
        saved = json.loads(path.read_text())
        saved["traceEvents"] = [e for e in saved["traceEvents"] if e["ph"] in "MXsf"]
        for event in (e for e in saved["traceEvents"] if e["ph"] == "X"):
            event["args"] = {key: event["args"][key] for key in ("request", "model")}
        path.write_text(json.dumps(saved))
        return path, statistics.median(each.end - each.start for each in trace.requests)

    path, seconds = await old_trace(line(3), [X])
    assert await timed((await twin_of(flow_engine, path, line(3))).run(X)) == pytest.approx(seconds)
    with pytest.raises(fe.DeviceError, match=r"'n3'\. An earlier version saved it"):
        await (await twin_of(flow_engine, path, line(4))).run(X)
    path, seconds = await old_trace(network(), map(rows, (1, 2, 3)))
    with pytest.warns(UserWarning, match="all sizes will take the same time"):
        model = await twin_of(flow_engine, path, network())
    assert await timed(model.run(rows(500))) == pytest.approx(seconds)


async def test_bad_traces(autojump_clock, tmp_path):
    trace = await traced([SimulatedDevice("npu", seconds=1)], line(1), [X])
    with pytest.raises(
        fe.InputError, match=r"computed on 'gpu'\. The devices that did compute: npu"
    ):
        SimulatedDevice.from_trace(trace, "gpu")
    with pytest.raises(fe.InputError, match="must be a Trace"):
        SimulatedDevice.from_trace(trace.spans, "npu")
    with pytest.raises(fe.InputError, match="cannot read"):
        SimulatedDevice.from_trace(tmp_path / "missing.json", "npu")
    trace.save(path := tmp_path / "trace.json")
    whole = path.read_bytes()
    for data in (whole[:-20], b"\xff\x00", b"[]", b'{"traceEvents": []}', b"null"):
        path.write_bytes(data)
        with pytest.raises(fe.InputError, match=r"is not a file from trace\.save"):
            SimulatedDevice.from_trace(path, "npu")
    path.write_bytes(b"\xef\xbb\xbf" + whole)  # as some editors save it
    assert SimulatedDevice.from_trace(path, "npu").name == "npu"
