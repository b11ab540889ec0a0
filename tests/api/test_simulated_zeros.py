"""`results="zeros"`: what it skips, what it still gets right, and that its times are the same."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import trio

import flowengine as fe
from benchmarks import models
from flowengine import layers
from flowengine.devices.simulator import program
from flowengine.ops.graph import Workload
from flowengine.testing import SimulatedDevice
from tests.support.nets import chain, is_computing, parsed, peer, ramp, wait_until
from tests.support.virtual import X, computing, line, timed

ZEROS = SimulatedDevice("npu", seconds=0, results="zeros")
W = np.ones((4, 4), "float32")
ROWS = ramp(3, 4) + 2


@pytest.fixture
def npu():
    with fe.Engine([ZEROS]) as engine:
        yield engine


@pytest.fixture
def evaluated(monkeypatch):
    """The names of the ops whose NumPy definitions have run."""
    names, evaluate = [], Workload.evaluate
    monkeypatch.setattr(
        Workload, "evaluate", lambda w, *rest: names.append(w.op.name) or evaluate(w, *rest)
    )
    return names


def assert_zeros_like(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], np.zeros_like(array), strict=True)


@pytest.mark.parametrize("bandwidth", [None, 1e12])
def test_outputs_are_zeros_and_nothing_is_computed(evaluated, bandwidth):
    source, feed = chain(4)
    expected = peer(source, feed)
    with fe.Engine([SimulatedDevice("a", seconds=0, bandwidth=bandwidth, results="zeros")]) as e:
        model = e.load(source)
        evaluated.clear()
        into = {name: np.ones_like(array) for name, array in expected.items()}
        assert_zeros_like(model.run(feed), expected)
        assert_zeros_like(model.run(feed, into=into), expected)
    assert not evaluated


def test_shape_arithmetic_is_right_even_through_floats(npu):
    source = parsed(
        "(float[n, 4] x, float[1] scale) => (float[a, b] y, int64[2] shape)",
        """
        shape = Shape(x)
        all = Cast<to = 1>(shape)
        scaled = Mul(all, scale)
        floored = Floor(scaled)
        repeats = Cast<to = 7>(floored)
        product = MatMul(x, w)
        y = Tile(product, repeats)
        """,
        w=W,
    )
    model = npu.load(source)
    for scale in (0.7, 1.5):
        feed = {"x": ROWS, "scale": np.float32([scale])}
        outputs, expected = model.run(feed), peer(source, feed)
        assert outputs["y"].shape == expected["y"].shape and not outputs["y"].any()
        assert outputs["shape"].tolist() == [3, 4]


@pytest.mark.parametrize("scores, rows", [("Relu(x)", 12), ("MatMul(x, w)", 0)])
def test_inputs_select_as_usual_but_activations_select_nothing(npu, scores, rows):
    body = f"""
        scores = {scores}
        mask = Greater(scores, half)
        y = NonZero(mask)
    """
    source = parsed("(float[3, 4] x) => (int64[2, n] y)", body, w=W, half=np.float32(0.5))
    assert npu.load(source).run(ROWS)["y"].shape == (2, rows)


def test_a_sequence_keeps_its_tensors_shapes(npu):
    body = "product = MatMul(x, w) y = SplitToSequence(product, parts)"
    source = parsed("(float[3, 4] x, int64[2] parts) => (seq(float[n, 4]) y)", body, w=W)
    outputs = npu.load(source).run({"x": ROWS, "parts": np.array([1, 2])})
    assert [y.tolist() for y in outputs["y"]] == [[[0] * 4], [[0] * 4] * 2]


def test_suppression_of_activations_keeps_no_box(npu):
    source = parsed(
        "(float[1, 4, 4] boxes, float[1, 1, 4] x) => (int64[n, 3] y)",
        "scores = MatMul(x, w) y = NonMaxSuppression(boxes, scores, most)",
        w=W,
        most=np.int64([3]),
    )
    assert npu.load(source).run({"boxes": ramp(1, 4, 4), "x": ramp(1, 1, 4)})["y"].shape == (0, 3)


@pytest.mark.parametrize("rate, rows", [(16000, 6), (8000, 3)])
def test_an_input_chooses_the_branch(npu, rate, rows):
    source = parsed(
        "(float[3, 4] x, int64 rate) => (float[n, 4] y)",
        """
        is_wide = Equal(rate, wide)
        y = If(is_wide) <
            then_branch = a () => (float[6, 4] p) { m = MatMul(x, w) p = Concat<axis = 0>(m, m) },
            else_branch = b () => (float[3, 4] q) { q = MatMul(x, w) }
        >
        """,
        w=W,
        wide=np.int64(16000),
    )
    outputs = npu.load(source).run({"x": ROWS, "rate": np.array(rate)})
    assert_zeros_like(outputs, {"y": np.zeros((rows, 4), "float32")})


def looping(condition):
    """It multiplies while the condition holds. `count` and `token` are there for that to use."""
    return parsed(
        "(float[3, 4] x, float limit) => (float[n, 3, 4] ys)",
        f"""
        last, counted, ys = Loop("", yes, x, zero) <
            body = b (int64 i, bool on, float[3, 4] h, float before)
                => (bool more, float[3, 4] next, float count, float[3, 4] y) {{
                next = MatMul(h, w)
                y = Relu(next)
                count = Add(before, one)
                row = ArgMax<keepdims = 0>(next)
                token = ReduceMax<keepdims = 0>(row)
                {condition}
            }}
        >
        """,
        w=W,
        yes=True,
        zero=np.float32(0),
        one=np.float32(1),
        end=np.int64(2),
    )


COUNTING = "more = Less(count, limit)"
UNTIL_THE_END = "ended = Equal(token, end) more = Not(ended)"


@pytest.mark.parametrize("condition, rounds", [(COUNTING, 5), (UNTIL_THE_END, 1)])
def test_a_loop_counts_its_rounds_but_does_not_wait_for_activations(npu, condition, rounds):
    outputs = npu.load(looping(condition)).run({"x": ROWS, "limit": np.array(5, "float32")})
    assert_zeros_like(outputs, {"ys": np.zeros((rounds, 3, 4), "float32")})


def test_a_loop_that_another_device_keeps_going_is_stopped(monkeypatch):
    monkeypatch.setattr(program, "MOST_ROUNDS", 20)
    device = SimulatedDevice(
        "npu", seconds=0, results="zeros", supports=lambda w: w.op.name == "matmul"
    )
    feed = {"x": ROWS, "limit": np.array(30, "float32")}
    with fe.Engine([device]) as engine:
        assert len(engine.load(looping(COUNTING)).run(feed)["ys"]) == 30
        with pytest.raises(fe.DeviceError, match="20 times in one request"):
            engine.load(looping(UNTIL_THE_END)).run(feed)


def test_a_state_grows_and_its_counter_counts(npu):
    source = parsed(
        "(float[1, 4] x, float[n, 4] past, int64[1] at) => "
        "(float[m, 4] present, int64[1] next, float[k] y)",
        """
        row = MatMul(x, w)
        present = Concat<axis = 0>(past, row)
        next = Add(at, one)
        y = ConstantOfShape(at)
        """,
        w=W,
        one=np.int64([1]),
    )
    model = npu.load(source, carry={"present": "past", "next": "at"})
    state = model.new_state({"past": ROWS})
    assert [len(model.run(ROWS[:1], state=state)["y"]) for _ in range(3)] == [0, 1, 2]
    fork = state.copy()
    model.run(ROWS[:1], state=state)
    np.testing.assert_array_equal(fork.read()["past"], [*ROWS, *np.zeros((3, 4))])
    assert state.read()["past"].shape == (7, 4)


def test_custom_layers_are_skipped_but_a_fallback_computes_on_zeros():
    graph, seen = fe.Graph(), []
    x = graph.input("x", (3, 4))

    def plus_one(array):
        seen.append(array)
        return array + 1

    skipped = layers.custom(plus_one, [x], x.type, name="skipped")
    for name, whole in {"y": skipped @ W, "z": x}.items():
        part = layers.slice(whole, [1, 0], [2, 4])
        graph.output(name, layers.custom(plus_one, [part], part.type, name=f"refused {name}"))
    device = SimulatedDevice(
        "npu", seconds=0, results="zeros", supports=lambda w: "refused" not in w.name
    )
    with fe.Engine([device]) as engine:
        model, given = engine.load(graph), ROWS.copy()
        for _ in range(2):  # the second run finds the first one's bytes in its arena
            np.testing.assert_array_equal(model.run(given)["y"], np.ones((2, 4)))
    np.testing.assert_array_equal(given, ROWS)  # though a slice of it was "cleared"
    assert len(seen) == 4


def test_an_index_from_the_inputs_is_still_checked(npu):
    body = "shifted = Add(ids, one) y = Gather(w, shifted)"
    model = npu.load(parsed("(int64[2] ids) => (float[2, 4] y)", body, w=W, one=np.int64(1)))
    assert not model.run(np.array([0, 2]))["y"].any()
    with pytest.raises(fe.InputError, match="index 4 is out of range"):
        model.run(np.array([0, 3]))


def test_real_models_run_without_their_arithmetic(npu, evaluated, model_folder, downloads):
    ssd = npu.load(model_folder / "ssd_mobilenet_v1_uint8.tflite")
    vad = npu.load(models.silero_vad(), carry={"stateN": "state"})
    evaluated.clear()
    assert not any(y.any() for y in ssd.run(np.ones((1, 300, 300, 3), "uint8")).values())
    assert not evaluated
    state = vad.new_state({"state": np.ones((2, 1, 128), "float32")})
    for rate, samples in ((16000, 576), (8000, 288)):
        feed = {"input": ramp(1, samples), "sr": np.array(rate)}
        assert vad.run(feed, state=state)["output"].tolist() == [[0]]
    assert not {"conv", "matmul", "lstm_cell"} & set(evaluated)


@pytest.mark.parametrize("per_workload", [False, True])
@pytest.mark.parametrize("seed", range(4))
async def test_one_sleep_gives_the_times_of_many(autojump_clock, seed, per_workload):
    """Requests overtake, age and time out. A computing device sleeps once for each workload."""

    async def spans(results):
        chance = random.Random(seed)
        seconds = {f"n{n}": chance.uniform(0.1, 1) for n in range(12)}
        device = SimulatedDevice("npu", seconds=lambda w: seconds[w.name], results=results)

        async def run(model, **options):
            with trio.move_on_after(chance.uniform(1, 90)):
                try:
                    await model.run(X, timeout=chance.uniform(1, 90), **options)
                except TimeoutError:
                    return

        async with fe.AsyncEngine([device], max_requests=50) as engine:
            loaded = [await engine.load(line(count)) for count in (1, 2, 12)]
            with engine.trace(per_workload=per_workload) as trace:
                async with trio.open_nursery() as nursery:
                    for _ in range(60):
                        priority = chance.randrange(3)
                        nursery.start_soon(partial(run, chance.choice(loaded), priority=priority))
                        await trio.sleep(chance.uniform(0.01, 4))
        return [(s.request, s.name, round(s.start, 6), round(s.end, 6)) for s in computing(trace)]

    expected = await spans("computed")
    assert len(expected) > len({request for request, *_ in expected})  # some were overtaken
    assert await spans("zeros") == expected


def test_a_sleeping_job_gives_way_on_threads_and_under_asyncio():
    device = SimulatedDevice("npu", seconds=0.01, results="zeros")

    async def under_asyncio():
        async with fe.AsyncEngine([device]) as engine:
            long, short = await engine.load(line(1000)), await engine.load(line(1))
            running = asyncio.ensure_future(long.run(X))
            await asyncio.sleep(0.02)
            await short.run(X, priority=1, timeout=5)
            assert running.cancel()

    asyncio.run(under_asyncio())
    with ThreadPoolExecutor() as pool, fe.Engine([device]) as engine:
        long, short = engine.load(line(1000)), engine.load(line(1))
        running = pool.submit(long.run, X)
        wait_until(lambda: is_computing(engine))
        short.run(X, priority=1, timeout=5)
        assert not running.done()


async def test_a_failure_comes_when_its_workload_ends(autojump_clock, flow_engine):
    device = SimulatedDevice("npu", seconds=1, results="zeros", fail=lambda w: w.name == "n2")
    model = await (await flow_engine([device])).load(line(5))
    with pytest.raises(fe.DeviceError, match="simulated failure in 'n2'"):
        await model.run(X)
    assert trio.current_time() == 3


async def test_an_urgent_request_waits_only_for_the_current_workload(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("npu", seconds=1, results="zeros")])
    long, short = await engine.load(line(50)), await engine.load(line(2))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(long.run, X)
        await trio.sleep(10.25)
        assert await timed(short.run(X, priority=1)) == 2.75
    assert trio.current_time() == 52
