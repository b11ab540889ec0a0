"""What a trace says about whose work it was: names, tags, items, blockers and the user's spans."""

import time
from functools import partial

import numpy as np
import onnx
import pytest
import trio

import flowengine as fe
from flowengine.devices.cpu.pool import Pool
from flowengine.testing import SimulatedDevice
from tests.support.nets import Net, chain, wait_until
from tests.support.virtual import X, computing, drain, line

DEVICE = SimulatedDevice("npu", seconds=1)


def waits(trace):
    return {(s.request, s.queue): s.blocked_by for s in trace.spans if s.kind == "wait"}


def test_a_model_is_named_after_its_file_unless_it_is_given_a_name(cpu, tmp_path):
    source, feed = chain()
    onnx.save(source, path := tmp_path / "face.v2.onnx")
    models = cpu.load(path), cpu.load(str(path), name="<b>left</b>"), cpu.load(source)
    assert [model.name for model in models] == ["face.v2", "<b>left</b>", "model"]
    with cpu.trace() as trace:
        for model in models:
            model.run(feed)
    assert [span.model_name for span in computing(trace)] == [model.name for model in models]
    with pytest.raises(fe.InputError, match=r"\(in model 'face.v2'\)$"):
        models[0].run({})
    with pytest.raises(fe.InputError, match="name must be"):
        cpu.load(source, name=3)


def test_models_are_numbered_in_load_order_whatever_their_bodies():
    net, then, otherwise = Net(), Net(), Net()
    x = net.input([4], name="x")
    sides = {
        "then_branch": then.model(then.NonZero(x, name="some")).graph,
        "else_branch": otherwise.model(
            otherwise.NonZero(otherwise.Neg(x, name="neg"), name="others")
        ).graph,
    }
    source = net.model(net.If(net.input([], "bool", name="flag"), **sides))
    with fe.Engine(["cpu"]) as engine, engine.trace() as trace:
        with pytest.raises(fe.ModelError):
            engine.load(b"not a model")
        first, second = engine.load(source, name="first"), engine.load(chain()[0], name="second")
        first.run({"x": X, "flag": np.array(False)})
        second.run(chain()[1])
    assert {(span.model, span.model_name) for span in trace.spans} == {(0, "first"), (1, "second")}
    assert {span.model for span in trace.spans if span.is_body} == {0}


async def test_requests_are_recorded_from_call_to_result(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("npu", seconds=1, fail=lambda w: w.name == "bad0")])
    model, bad = await engine.load(line(2), name="good"), await engine.load(line(1, "bad"))
    await trio.sleep(100)
    with engine.trace() as trace:
        await model.run(X, tag="one", priority=3)
        with pytest.raises(fe.DeviceError):
            await bad.run(X)
        with pytest.raises(TimeoutError):
            await model.run(X, timeout=0.5)
        with trio.move_on_after(0.5):
            await model.run(X)
    assert trace.requests == [
        (0, 0, "good", "one", 3, None, 0, 2, "done"),
        (1, 1, "model", None, 0, None, 2, 3, "failed"),
        (2, 0, "good", None, 0, None, 3, 3.5, "cancelled"),
        (3, 0, "good", None, 0, None, 3.5, 4, "cancelled"),
    ]
    assert (trace.spans[0].tag, trace.spans[0].priority) == ("one", 3)


async def test_a_wait_names_the_requests_that_it_was_behind(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE], max_requests=4)
    model = await engine.load(line(1))
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for priority in (0, 0, 1):
                nursery.start_soon(partial(model.run, X, priority=priority))
                await trio.sleep(0.01)
            with trio.move_on_after(1.5):
                await model.run(X)
    assert waits(trace) == {(1, "compute"): (0, 2), (2, "compute"): (0,), (3, "compute"): (0, 2)}


async def test_waits_for_admission_and_for_a_state_have_blockers(autojump_clock, flow_engine):
    graph = fe.Graph()
    graph.output("next", graph.input("total", (4,)) + graph.input("x", (4,)))
    engine = await flow_engine([DEVICE], max_requests=1)
    model = await engine.load(graph, carry={"next": "total"})
    shared, other = model.new_state(), model.new_state()
    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            for state in (shared, shared, other):
                nursery.start_soon(partial(model.run, X, state=state))
                await trio.sleep(0.01)
    assert waits(trace) == {(1, "state"): (0,), (2, "admission"): (0,), (1, "admission"): (2,)}


async def test_an_item_has_its_times_its_runs_and_its_own_spans(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(1))

    async def frames():
        for number in range(3):
            yield number
            await trio.sleep(0.25)

    async def look(_):
        with engine.span("decode"):
            await trio.sleep(2)
        await model.run(X)
        await model.run(X, tag="own")

    options = {"max_in_flight": 1, "when_full": "drop_oldest", "tag": "frame {}".format}
    with engine.trace() as trace:
        await drain(engine.stream(look, frames(), **options))
        with engine.span("save"):
            await model.run(X)
    assert trace.items == [
        (0, 0, "frame 0", 0, 0, 4, (0, 1), "done", None),
        (1, 0, "frame 1", 0.25, None, 0.5, (), "dropped", None),
        (2, 0, "frame 2", 0.5, 4, 8, (2, 3), "done", None),
    ]
    assert [r.tag for r in trace.requests] == ["frame 0", "own", "frame 2", "own", None]
    own = [(s.name, s.item, s.tag, s.start, s.end) for s in trace.spans if s.kind == "user"]
    assert own == [
        ("decode", 0, "frame 0", 0, 2),
        ("decode", 2, "frame 2", 4, 6),
        ("save", None, None, 8, 9),
    ]


async def test_items_that_a_stream_is_left_with_are_recorded(autojump_clock, flow_engine):
    engine = await flow_engine([DEVICE])
    model = await engine.load(line(1))
    with engine.trace() as trace:
        async with model.stream([X] * 9, max_in_flight=3) as results:
            await anext(results)
            await trio.sleep(1.5)
    assert [item.outcome for item in trace.items] == ["done", "done", "dropped"]
    assert results.dropped == 0


def test_a_blocking_stream_records_its_items(cpu):
    source, feed = chain()
    model = cpu.load(source)

    def look(number):
        with cpu.span("check"):
            assert number != 1
        return model.run(feed)

    with cpu.trace() as trace:
        assert len(list(cpu.stream(look, range(3), tag=str, return_exceptions=True))) == 3
    found = [(item.tag, item.outcome, len(item.requests)) for item in trace.items]
    assert found == [("0", "done", 1), ("1", "failed", 0), ("2", "done", 1)]
    assert sorted(span.tag for span in trace.spans if span.kind == "user") == ["0", "1", "2"]
    for span in computing(trace):
        [item] = [item for item in trace.items if item.number == span.item]
        assert item.read <= item.start <= span.start <= span.end <= item.end


def test_a_blocking_stream_that_is_abandoned_records_its_items(cpu):
    source, feed = chain()
    model = cpu.load(source)
    with cpu.trace() as trace:
        stream = model.stream([feed] * 2, max_in_flight=2)
        next(stream)
        wait_until(lambda: len(trace.requests) == 2)
        del stream
    assert len(trace.items) == 2


def test_a_span_outside_a_trace_is_not_recorded(cpu):
    with cpu.span("early"), cpu.trace() as trace:
        pass
    assert trace.spans == []


def one_kernel():
    graph = fe.Graph()
    graph.output("y", -graph.input("x", X.shape, X.dtype))
    return graph


@pytest.mark.parametrize("per_workload", [False, True])
def test_waiting_for_the_gil_is_not_computing(cpu, monkeypatch, per_workload):
    """Another thread may take the GIL just before the native code starts, or while it runs."""
    model, lead, bounds = cpu.load(one_kernel()), Pool.lead, []

    def delayed(*arguments):
        time.sleep(0.001)
        before = time.perf_counter()
        lead(*arguments)
        bounds.append((before, time.perf_counter()))
        time.sleep(0.001)

    model.run(X)
    monkeypatch.setattr(Pool, "lead", delayed)
    with cpu.trace(per_workload=per_workload) as trace:
        model.run(X)
    [span], [(before, after)] = computing(trace), bounds
    assert before - 1e-6 < span.start + trace._origin <= span.end + trace._origin < after + 1e-6


async def test_a_real_device_beside_a_simulated_one_is_on_trios_clock(flow_engine):
    engine = await flow_engine(["cpu", DEVICE])
    model = await engine.load(one_kernel(), pins={"*": "cpu"})
    with engine.trace() as trace:
        await model.run(X)
    [span], [request] = computing(trace), trace.requests
    assert span.device == "cpu" and request.start - 1 < span.start <= span.end < request.end + 1
