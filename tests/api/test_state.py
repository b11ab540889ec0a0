"""`carry=`, `constants=` and states, against ONNX Runtime with the values fed back by hand."""

import copy
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import onnxruntime
import pytest
import trio

import flowengine as fe
from flowengine import layers
from flowengine.testing import SimulatedDevice
from tests.support.nets import parsed

CARRY = {"present.*": "past.*"}


def summing():
    return parsed(
        "(float[n, 2] x, float[n, 2] total) => (float[n, 2] y, float[n, 2] next)",
        "next = Add(x, total)  y = Neg(next)",
    )


def decoder():
    """Two caches that grow along an inner axis, and a lookup that a bad token fails."""
    cache = "float[batch, 3, past, 4]"
    return parsed(
        f"(int64[batch, new] tokens, {cache} 'past.key', {cache} 'past.value') => "
        "(float[batch, 3, new, 4] y, float[batch, 3, ?, 4] 'present.key', "
        "float[batch, 3, ?, 4] 'present.value')".replace("'", '"'),
        f"""
        table = Constant<value = float[5, 3, 4] {{{",".join(map(str, np.sin(np.arange(60))))}}}>()
        rows = Gather(table, tokens)
        k = Transpose<perm = [0, 2, 1, 3]>(rows)
        v = Tanh(k)
        "present.key" = Concat<axis = 2>("past.key", k)
        "present.value" = Concat<axis = 2>("past.value", v)
        keys = Transpose<perm = [0, 1, 3, 2]>("present.key")
        scores = MatMul(k, keys)
        shares = Softmax(scores)
        y = MatMul(shares, "present.value")
        """,
    )


def by_hand(prompts):
    """Each step's output, and the caches after the last."""
    session = onnxruntime.InferenceSession(decoder().SerializeToString())
    empty = np.zeros((len(prompts[0]), 3, 0, 4), "f")
    past, outputs = {"past.key": empty, "past.value": empty}, []
    for tokens in prompts:
        y, *caches = session.run(None, {"tokens": np.int64(tokens), **past})
        past = dict(zip(past, caches, strict=True))
        outputs.append(y)
    return outputs, past


def prompts(count, batch=1, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 5, (batch, n)) for n in [3, *random.integers(1, 4, count - 1)]]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


ONES = np.ones((1, 2), "f")

# Loading


def test_carried_names_leave_the_inputs_and_outputs(cpu):
    model = cpu.load(decoder(), carry=CARRY)
    assert (list(model.inputs), list(model.outputs)) == (["tokens"], ["y"])
    assert {name: kind.shape for name, kind in model.carried.items()} == dict.fromkeys(
        ["past.key", "past.value"], ("batch", 3, "past", 4)
    )
    assert not cpu.load(decoder()).carried


@pytest.mark.parametrize(
    "options, problem",
    [
        ({"carry": ["next"]}, "carry must be a dict"),
        ({"carry": {"total": "next"}}, "the output goes first"),
        ({"carry": {"nxt": "total"}}, "matches no output with 'nxt'.*'next'"),
        ({"carry": {"next": "sum"}}, "no input 'sum'"),
        ({"carry": {"ne*": "total"}}, r"as many \*"),
        ({"carry": {"next": "total", "y": "total"}}, "both 'next' and 'y'"),
        ({"carry": {"next": "total"}, "constants": {"total": ONES}}, "no input 'total'"),
        ({"constants": [1]}, "constants must be a dict"),
        ({"constants": {"z": 1}}, "no input 'z'"),
        ({"constants": {"x": np.ones((1, 2))}}, "must have dtype float32"),
        ({"constants": {"x": [1, 2, 3]}}, "must have shape"),
    ],
)
def test_mistakes_in_the_options(cpu, options, problem):
    with pytest.raises(fe.InputError, match=problem):
        cpu.load(summing(), **options)


@pytest.mark.parametrize(
    "node", ["Cast<to = 7>(x)", "Concat<axis = 0>(x, x)", "ReduceSum<keepdims = 0>(x)"]
)
def test_an_output_that_does_not_fit_its_input(cpu, node):
    source = parsed("(float[2] x) => (float[] y)", f"y = {node}")
    source.graph.output[0].ClearField("type")
    with pytest.raises(fe.InputError, match="cannot carry output 'y'"):
        cpu.load(source, carry={"y": "x"})


def test_constants_leave_the_inputs_and_are_folded(engine):
    source = parsed(
        "(float[n] x, int64 rate, int64[k] shape) => (float[] y)",
        """
        high = Constant<value = int64 {16000}>()
        is_high = Equal(rate, high)
        z = If(is_high) <
            then_branch = a () => (float[n] t) { t = Neg(x) },
            else_branch = b () => (float[n] e) { e = Abs(x) }>
        y = Reshape(z, shape)
        """,
    )
    x = np.float32([1, -2, 3, -4])
    for rate, expected, op in (16000, -x, "neg"), (8000, abs(x), "abs"):
        model = engine.load(source, constants={"rate": rate, "shape": [2, -1]})
        assert list(model.inputs) == ["x"]
        assert_close(model.run(x)["y"], expected.reshape(2, 2))
        plan = model.plan({"x": (4,)}).to_dict()
        assert [w["op"] for w in plan["workloads"] if w["op"] != "reshape"] == [op]


def test_constants_are_copied_and_are_part_of_the_cache_key(tmp_path):
    for value in 1, 2, 1:
        with fe.Engine(["cpu"], cache_dir=tmp_path) as engine:
            total = ONES * value
            model = engine.load(summing().SerializeToString(), constants={"total": total})
            total[:] = 9
            assert_close(model.run(ONES)["next"], ONES + value)
    assert len(list(tmp_path.glob("models/*"))) == 2


def test_a_graph_takes_constants_and_carry_and_stays_as_it_was(cpu):
    graph = fe.Graph()
    gain, x, log = (graph.input(*each) for each in [("gain", ()), ("x", (1,)), ("log", ("n",))])
    graph.output("longer", layers.concat([log, x * gain], 0))
    model = cpu.load(graph, constants={"gain": 2}, carry={"longer": "log"})
    state = model.new_state()
    assert [model.run([n], state=state) for n in (1, 2, 3)] == [{}] * 3
    assert state.read()["log"].tolist() == [2, 4, 6]
    assert cpu.load(graph).run({"gain": 3, "x": [1], "log": [7]})["longer"].tolist() == [7, 3]
    with pytest.raises(fe.InputError, match="cannot fix a Graph's input 'log'"):
        cpu.load(graph, constants={"log": [1]})


# Runs


@pytest.mark.parametrize("batch", [1, 2])
def test_a_growing_cache_matches_feeding_it_back(engine, batch):
    steps, model = prompts(6, batch), engine.load(decoder(), carry=CARRY, fallback=False)
    steps.insert(3, np.zeros((batch, 400), np.int64))  # which outgrows the buffers
    outputs, caches = by_hand(steps)
    with model.new_state() as state:
        for tokens, expected in zip(steps, outputs, strict=True):
            assert_close(model.run(tokens, state=state)["y"], expected)
        for name, array in state.read().items():
            assert_close(array, caches[name])


@pytest.mark.parametrize(
    "pins", [None, {"present.key": "opencl"}, {"scores": "opencl", "y": "opencl"}]
)
@pytest.mark.parametrize("devices", [["opencl", "cpu"], ["cpu", "opencl"]])
def test_on_a_device_with_its_own_memory(opencl, devices, pins):
    steps = prompts(5)
    with fe.Engine(devices, discrete=["opencl"]) as engine:
        model = engine.load(decoder(), carry=CARRY, placement="ordered", pins=pins)
        state, (outputs, caches) = model.new_state(), by_hand(steps)
        for tokens, expected in zip(steps, outputs, strict=True):
            assert_close(model.run(tokens, state=state)["y"], expected)
            state = state.copy() if tokens is steps[2] else state
        assert_close(state.read()["past.key"], caches["past.key"])


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_cache_stays_on_the_device_and_is_not_copied(request, device):
    request.getfixturevalue(device)
    with fe.Engine([device], discrete=["opencl"] * (device == "opencl")) as engine:
        model, usage = engine.load(decoder(), carry=CARRY), engine.device(device).memory
        state, weights = model.new_state(), usage().in_use
        model.run(np.zeros((1, 1000), np.int64), state=state)
        before = usage()
        assert before.in_use - weights >= 2 * 1000 * 48
        model.run([[1]], state=state)
        assert usage().in_use == before.in_use
        assert usage().bytes_copied - before.bytes_copied <= 8 + 48  # the token and the output
        state.close()
        assert usage().in_use == weights


def test_a_cache_and_its_next_value_have_one_address(cpu):
    """So the program skips the copy of the earlier bytes."""
    model = cpu.load(decoder(), carry=CARRY)
    plan = model._variants.first.router.placer.routes[0].planner.plan(
        {"batch": 1, "new": 1, "past": 9}
    )
    for name in model.carried:
        start, whole = plan.schedule.inputs[name], plan.schedule.outputs[f"{name} (next)"]
        assert plan.location(start, None) == plan.location(whole, None)


def test_a_state_of_fixed_shape(engine):
    model = engine.load(summing(), carry={"next": "total"})
    state = model.new_state()
    assert state.read() == {}
    found = [model.run(np.full((3, 2), n, "f"), state=state)["y"][2, 1] for n in (1, 2, 3)]
    assert found == [-1, -3, -6]
    with pytest.raises(fe.InputError, match="size 'n' is 3 in input 'total', but 2 in input 'x'"):
        model.run(np.ones((2, 2), "f"), state=state)


def test_a_carried_output_can_be_asked_for_too(engine):
    steps = prompts(3)
    model = engine.load(decoder(), carry=CARRY, outputs=["present.key"])
    state = model.new_state()
    *_, last = [model.run(tokens, state=state)["present.key"] for tokens in steps]
    assert_close(last, by_hand(steps)[1]["past.key"])
    last[:] = 0
    assert state.read()["past.key"].any()


def test_a_window_that_slides_and_an_input_that_is_passed_on(engine):
    source = parsed(
        "(float[1] x, float[n] old, float[1] a, float[1] b) => "
        "(float[m] new, float[1] c, float[1] d)",
        """
        all = Concat<axis = 0>(old, x)
        start = Constant<value = int64[1] {-3}>()
        end = Constant<value = int64[1] {1000}>()
        new = Slice(all, start, end)
        c = Identity(b)
        d = Identity(x)
        """,
    )
    model = engine.load(source, carry={"new": "old", "c": "a", "d": "b"})
    state = model.new_state()
    for n in range(1, 6):
        model.run([n], state=state)
    found = {name: array.tolist() for name, array in state.read().items()}
    assert found == {"old": [3, 4, 5], "a": [4], "b": [5]}


def test_a_state_whose_length_comes_from_data(engine):
    source = parsed(
        "(float[k] x, float[n] old) => (float[m] new)",
        "keep = Cast<to = 9>(x)  some = Compress(x, keep)  new = Concat<axis = 0>(old, some)",
    )
    model = engine.load(source, carry={"new": "old"})
    state = model.new_state()
    for x in [1, 0, 2], [0], [0, 3]:
        model.run(x, state=state)
    assert state.read()["old"].tolist() == [1, 2, 3]


def test_the_files_own_value_starts_a_state_and_other_variants_share_it(cpu):
    source = parsed(
        "(float[1] x, float[n] log, float[1] gain) => (float[m] longer)"
        "<float[2] log = {7, 8}, float[1] gain = {1}>",
        "z = Mul(x, gain)  longer = Concat<axis = 0>(log, z)",
    )
    model = cpu.load(source, carry={"longer": "log"})
    state = model.new_state()
    assert state.read()["log"].tolist() == [7, 8] and list(model.optional_inputs) == ["gain"]
    for inputs in {"x": [1]}, {"x": [1], "gain": [5]}, {"x": [2]}:
        model.run(inputs, state=state)
    assert state.read()["log"].tolist() == [7, 8, 1, 5, 2]


def test_an_open_axis_takes_the_extent_of_what_is_appended(cpu):
    source = parsed(
        "(float[1, 2] x, float[n, d] old) => (float[] new)", "new = Concat<axis = 0>(old, x)"
    )
    assert cpu.load(source, carry={"new": "old"}).new_state().read()["old"].shape == (0, 2)


def test_an_axis_that_is_broadcast_follows_the_input(cpu):
    source = parsed("(float[?, 2] x, float[?, 2] h) => (float[] next)", "next = Add(x, h)")
    model = cpu.load(source, carry={"next": "h"})
    for rows in 1, 3:
        model.run(ONES.repeat(rows, 0), state=(state := model.new_state()))
        assert_same(state.read(), {"h": ONES.repeat(rows, 0)})


def test_the_order_of_the_initial_values_changes_nothing(cpu):
    source = parsed("(float[n] a, float[m] b) => (float[n] c, float[m] d)", "c = Neg(a) d = Neg(b)")
    model = cpu.load(source, carry={"c": "a", "d": "b"})
    for names in "ab", "ba":
        initial = dict(zip(names, [np.ones(2, "f"), np.ones(5, "f")], strict=True))
        model.run({}, state=(state := model.new_state(initial)))
        assert_same(state.read(), {name: -x for name, x in initial.items()})


def test_a_run_fails_if_the_next_could_not_take_its_state(cpu):
    model = cpu.load(
        parsed("(float[n] x, float[3] a) => (float[n] y)", "y = Neg(x)"), carry={"y": "a"}
    )
    state = model.new_state()
    with pytest.raises(fe.InputError, match=r"cannot carry an output of shape \(4\) to input 'a'"):
        model.run([1, 2, 3, 4], state=state)
    model.run([1, 2, 3], state=state)
    assert state.read()["a"].tolist() == [-1, -2, -3]


def test_under_a_limit_a_cache_gets_little_room_to_spare():
    source = parsed("(float[n] x, float[m] old) => (float[] new)", "new = Concat<axis = 0>(old, x)")
    with fe.Engine(["cpu"], memory_limit=1_000_000) as engine:
        model = engine.load(source, carry={"new": "old"})
        states = [model.new_state() for _ in range(101)]
        for state, length in zip(states, [180_000, *[1] * 100], strict=True):
            model.run(np.ones(length, "f"), state=state)
        assert engine.device("cpu").memory().in_use < 820_000


def test_an_unknown_extent_asks_for_an_initial_value(cpu):
    source = parsed("(float[1] x, float[n] old) => (float[n] new)", "new = Add(old, x)")
    model = cpu.load(source, carry={"new": "old"})
    with pytest.raises(fe.InputError, match=r"new_state\({'old': array}\)"):
        model.run([1], state=model.new_state())
    state = model.new_state({"old": [1, 2]})
    model.run([1], state=state)
    assert state.read()["old"].tolist() == [2, 3]


def test_runs_without_a_state_start_afresh_and_warn_once(cpu):
    model = cpu.load(summing(), carry={"next": "total"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [(model.run(ONES)["y"][0, 0], len(caught)) for _ in range(4)]
    assert counts == [(-1, 0), (-1, 1), (-1, 1), (-1, 1)]
    assert "new_state" in str(caught[0].message) and caught[0].filename == __file__


def test_plans_and_handles(cpu):
    model = cpu.load(decoder(), carry=CARRY)
    for shapes in {}, dict.fromkeys(model.carried, (1, 3, 9, 4)):
        assert "concat" in str(model.plan({"tokens": (1, 2), **shapes}))
    state, steps = model.new_state(), prompts(2)
    with model.run(steps[0], state=state, keep_on_device=True)["y"] as handle:
        assert_close(handle.numpy(), by_hand(steps)[0][0])
    target = np.empty((1, 3, steps[1].shape[1], 4), "f")
    model.run(steps[1], state=state, into={"y": target})
    assert_close(target, by_hand(steps)[0][1])


def test_a_hit_carries_as_a_fresh_compile_does(tmp_path):
    found = []
    for _ in range(2):
        with fe.Engine(["cpu"], cache_dir=tmp_path) as engine:
            model = engine.load(decoder().SerializeToString(), carry=CARRY)
            state = model.new_state()
            found.append([*(model.run(x, state=state) for x in prompts(3)), state.read()])
    assert len(list(tmp_path.glob("models/*"))) == 1
    for pair in zip(*found, strict=True):
        assert_same(*pair)


# A state's own methods


def test_forks_go_their_own_ways(engine):
    model, start = engine.load(decoder(), carry=CARRY), prompts(2)
    state = model.new_state()
    for tokens in start:
        model.run(tokens, state=state)
    forks = [
        state.copy(),
        state,
        copy.copy(state),
        copy.deepcopy(state),
        model.new_state(state.read()),
    ]
    for _ in range(2):
        last = [model.run([[n]], state=fork)["y"] for n, fork in enumerate(forks)]
    for n, y in enumerate(last):
        assert_close(y, by_hand([*start, [[n]], [[n]]])[0][-1])


def test_reset_goes_back_to_a_copy_of_the_initial_values(cpu):
    model, (_, initial) = cpu.load(decoder(), carry=CARRY), by_hand(prompts(2))
    given = {name: array.copy() for name, array in initial.items()}
    state = model.new_state(given)
    given["past.key"][:] = 0
    first = model.run([[1]], state=state)
    for each in state.copy(), state:
        each.reset()
        assert_same(each.read(), initial)
        assert_same(model.run([[1]], state=each), first)


def test_threads_may_race_to_make_a_models_first_state(cpu):
    """From Python 3.12 on, each of them may compute the cached property."""
    model = cpu.load(summing(), carry={"next": "total"})
    state = model.new_state({"total": ONES})
    del model._carried_inputs
    assert_close(model.run(ONES, state=state)["y"], -2 * ONES)


def test_mistakes_with_states(cpu):
    model, other = (cpu.load(summing(), carry={"next": "total"}) for _ in range(2))
    for initial, problem in [
        ([ONES], "must be a dict"),
        ({"x": ONES}, "the model carries 'total'"),
        ({"total": ONES.astype("d")}, "must have dtype"),
        ({"total": ONES[0]}, "must have shape"),
    ]:
        with pytest.raises(fe.InputError, match=problem):
            model.new_state(initial)
    for state, problem in ({}, "must come from"), (other.new_state(), "another model"):
        with pytest.raises(fe.InputError, match=problem):
            model.run(ONES, state=state)
    with pytest.raises(fe.InputError, match="no input 'total'"):
        model.run({"x": ONES, "total": ONES}, state=model.new_state())
    with model.new_state() as state:
        pass
    for use in state.read, state.copy, state.reset, lambda: model.run(ONES, state=state):
        with pytest.raises(fe.ClosedError, match="the state is closed"):
            use()


def test_a_state_counts_towards_the_limit_until_it_is_dropped():
    with fe.Engine(["cpu"], memory_limit=300_000) as engine:
        model = engine.load(summing(), carry={"next": "total"})
        large = {"total": np.ones((25_000, 2), "f")}
        state = model.new_state(large)
        with pytest.raises(fe.OutOfMemoryError, match="the state needs 200000 bytes"):
            model.new_state(large)
        del state
        gc.collect()
        assert_same(model.new_state(large).read(), large)


# Failures and order


def test_a_failed_run_leaves_the_state_as_it_was(engine):
    model, steps = engine.load(decoder(), carry=CARRY), prompts(2)
    state = model.new_state()
    model.run(steps[0], state=state)
    before = state.read()
    with pytest.raises(fe.InputError, match="99"):
        model.run([[1, 99]], state=state)
    with pytest.raises(TimeoutError):
        model.run([[1]], state=state, timeout=0)
    assert_same(state.read(), before)
    assert_close(model.run(steps[1], state=state)["y"], by_hand(steps)[0][1])


def test_threads_on_one_state_lose_no_run_and_other_states_see_none(cpu):
    model = cpu.load(summing(), carry={"next": "total"})
    states, barrier = [model.new_state(), model.new_state()], threading.Barrier(6)

    def runs(number):
        barrier.wait()
        return [-model.run(ONES, state=states[number % 2])["y"][0, 0] for _ in range(50)]

    with ThreadPoolExecutor(6) as pool:
        found = np.array(list(pool.map(runs, range(6))))
    for each in found[::2], found[1::2]:
        assert sorted(each.ravel()) == list(range(1, 151))


def test_a_stream_stops_at_the_last_result_that_was_taken(cpu):
    model, steps = cpu.load(decoder(), carry=CARRY), prompts(8)
    state = model.new_state()
    with model.stream(steps, state=state, max_in_flight=4) as results:
        found = [next(results)[1]["y"] for _ in range(5)]
    outputs, caches = by_hand(steps[:5])
    assert_close(np.concatenate(found, 2), np.concatenate(outputs, 2))
    assert_close(state.read()["past.key"], caches["past.key"])


def slow():
    return SimulatedDevice("npu", seconds=lambda workload: 1.0 * (workload.name == "y"))


async def test_call_order_beats_priority_and_other_states_do_not_wait_for_it(autojump_clock):
    async with fe.AsyncEngine([slow()]) as engine:
        model = await engine.load(summing(), carry={"next": "total"}, optimize=False)
        states, found = [model.new_state(), model.new_state()], []

        async def run(state, value, priority):
            y = (await model.run(ONES * value, state=states[state], priority=priority))["y"]
            found.append((state, -y[0, 0], round(trio.current_time())))

        async with trio.open_nursery() as nursery:
            for arguments in (0, 1, 0), (0, 10, 0), (0, 100, 5), (1, 7, 0):
                nursery.start_soon(run, *arguments)
                await trio.sleep(0.01)
        assert found == [(0, 1, 1), (1, 7, 2), (0, 11, 3), (0, 111, 4)]


async def test_cancelling_timing_out_and_resetting_with_runs_in_flight(autojump_clock):
    async with fe.AsyncEngine([slow()]) as engine:
        model = await engine.load(summing(), carry={"next": "total"}, optimize=False)
        state = model.new_state({"total": ONES})
        with trio.move_on_after(0.5):
            await model.run(ONES, state=state)
        assert_same(state.read(), {"total": ONES})

        found = []

        async def run():
            found.append(-(await model.run(ONES, state=state))["y"][0, 0])

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            nursery.start_soon(run)
            await trio.sleep(0.1)
            with pytest.raises(TimeoutError):  # while it waits for its turn
                await model.run(ONES, state=state, timeout=0.1)
            assert_same(state.read(), {"total": ONES})
            state.reset()
        assert found == [2, 3]
        assert_same(state.read(), {"total": ONES})


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_an_async_stream(backend):
    async def main():
        async with fe.AsyncEngine(["cpu"]) as engine:
            model = await engine.load(decoder(), carry=CARRY)
            state = model.new_state()
            async with model.stream(prompts(5), state=state):
                await anyio.sleep(0.05)  # in which no item may start, since none was asked for
            async with model.stream(prompts(5), state=state) as results:
                return [outputs["y"] async for _, outputs in results]

    found = anyio.run(main, backend=backend)
    assert_close(np.concatenate(found, 2), np.concatenate(by_hand(prompts(5))[0], 2))
