"""If, Loop and Scan as steps of a device's program, and the bodies that stay with the host."""

import numpy as np
import pytest
from onnx import TensorProto

import flowengine as fe
from flowengine.testing import assert_no_leaks
from tests.importers.test_onnx_control import (
    FLAG,
    FLOATS,
    NUMBER,
    OFF,
    Nest,
    check,
    ramp,
    recurrent,
)
from tests.support.nets import assert_matches, plan_of

# OpenCL compiles slowly, so it is spared the variants that differ only in how they are planned.
on_both = pytest.mark.parametrize("engine", ["cpu", "opencl"], indirect=True)


def controls(model, feed):
    """The outermost Ifs and Loops that are inlined, and those that the host runs."""
    plan = plan_of(model, feed)
    placed = {name for segment in plan["segments"] for name in segment["workloads"]}
    return tuple(
        [node["op"].lower() for node in plan["deferred"] if (node["name"] in placed) == is_inlined]
        for is_inlined in (True, False)
    )


def check_inlined(engine, net, outputs, *changes, **options):
    model = check(engine, net, outputs, *changes, fallback=False, **options)
    inlined, on_the_host = controls(model, net.feed)
    assert inlined and not on_the_host
    return model


def length_of(net, x):
    return net.Gather(net.Shape(x), 0)


def as_float(net, number):
    return net.Cast(number, to=TensorProto.FLOAT)


# States

# The new states, from the old ones a, b and c, the model's input x, and a fresh result.
MOVES = {
    "rotate": lambda net, a, b, c, x, new: (b, c, a),
    "swap and keep": lambda net, a, b, c, x, new: (b, a, c),
    "shift": lambda net, a, b, c, x, new: (new, a, b),
    "one result twice": lambda net, a, b, c, x, new: (new, new, a),
    "one old state twice": lambda net, a, b, c, x, new: (c, c, new),
    "a captured input": lambda net, a, b, c, x, new: (x, new, a),
    "views": lambda net, a, b, c, x, new: (
        net.Reshape(net.Flatten(b, axis=0), net.Shape(x)),
        net.Squeeze(net.Unsqueeze(a, [0]), [0]),
        new,
    ),
}


@pytest.mark.parametrize(
    "engine, move", [*(("cpu", move) for move in MOVES), ("opencl", "rotate")], indirect=["engine"]
)
def test_states_that_take_each_others_places_and_are_stacked(engine, move):
    net = Nest()
    x, rounds = net.input([("n", 2), 3]), net.input([("t", 4)])

    def step(_, goes_on, a, b, c):
        new = net.Sub(net.Add(a, b), c)
        return goes_on, *MOVES[move](net, a, b, c, x, new), a, new

    outputs = net.repeat(length_of(net, rounds), "", [x, net.Neg(x), net.Mul(x, x)], step)
    check_inlined(engine, net, outputs, {"x1": ramp(1)}, {"x0": ramp(19, 3), "x1": ramp(5)})


@pytest.mark.parametrize("optimize", [False, True])
def test_a_state_made_of_its_own_parts_and_of_a_captured_result(cpu, optimize):
    """Outside a loop these slices and joins would be views, and the arithmetic in place."""
    net = Nest()
    outer = net.Abs(net.input([2]))

    def step(_, goes_on, queue):
        head, tail = net.Slice(queue, [0], [2]), net.Slice(queue, [2], [6])
        joined = net.Neg(net.Concat(outer, net.Add(head, outer), axis=0))
        return goes_on, net.Concat(tail, net.Slice(joined, [1], [3]), axis=0), head, joined

    outputs = net.repeat(7, "", [net.input([6])], step)
    check_inlined(cpu, net, outputs, optimize=optimize)


@on_both
def test_the_rounds_number_as_a_state_and_entries_of_every_width(engine):
    net = Nest()
    x = net.input([("n", 5)])

    def step(number, goes_on, before):
        is_above = net.Greater(x, as_float(net, before))
        small = [net.Cast(is_above, to=to) for to in (TensorProto.UINT8, TensorProto.FLOAT16)]
        return goes_on, number, before, number, is_above, *small

    outputs = net.repeat(length_of(net, x), "", [-1], step, [NUMBER])
    check_inlined(engine, net, outputs, {"x0": ramp(67)})


# The number of rounds


@on_both
def test_no_rounds_leave_the_states_as_they_were(engine):
    net = Nest()
    x, rounds = net.input([("n", 2), 3]), net.input([("t", 4)])
    limit = net.Sub(length_of(net, rounds), 2)
    last, stack = net.repeat(limit, "", [x], lambda _, c, s: (c, net.Neg(s), s))
    model = check_inlined(engine, net, [last, stack])
    for length in (2, 0):  # ONNX Runtime cannot know an entry's shape then
        expected = {last: net.feed[x], stack: np.empty((0, 2, 3), "f")}
        assert_matches(model.run(net.feed | {rounds: ramp(length)}), expected)


@on_both
def test_data_decides_whether_a_loop_starts_and_when_it_stops(engine):
    net = Nest()
    x = net.input([("n", 3)], values=[1, 2, 3])

    def step(_, __, state, before):
        new = net.Add(state, before)
        return net.Less(net.total(new), 500.0), new, state

    outputs = net.repeat(net.count(100), net.flag(), [x, x], step)
    changes = [{"count": n} for n in (-1, 0, 1, 3)] + [{"x0": np.float32([400])}, OFF]
    check_inlined(engine, net, outputs, *changes, {"x0": np.ones(40, "f")})


def test_a_state_may_be_the_condition(cpu):
    """The loop must test the old state, before the new one takes its place."""
    net = Nest()
    x = net.input([3], values=[1, 2, 3])

    def step(_, __, state, was_small):
        return was_small, net.Add(state, state), net.Less(net.total(state), 50.0)

    outputs = net.repeat("", True, [x, net.flag()], step, [FLOATS, FLAG])
    check_inlined(cpu, net, outputs, OFF)


# Nesting


@on_both
def test_loops_and_branches_within_each_other(engine):
    net = Nest()
    x, weights = net.input([("n", 3), 4]), net.weights(4, 4) / 2
    captured = net.Tanh(x)

    def outer(number, goes_on, state):
        def inner(turn, goes_on, a, b):
            mixed = net.branch(
                net.Equal(net.Mod(turn, 2), 0),
                lambda: net.Tanh(net.MatMul(a, weights)),
                lambda: net.repeat(2, "", [b], lambda _, c, s: (c, net.Sub(captured, net.Abs(s)))),
            )
            return goes_on, net.Add(mixed, state), a

        a, b = net.repeat(number, "", [state, captured], inner)  # no rounds, at first
        add_row = lambda n, c, s: (c, *[net.Add(s, net.Gather(b, n))] * 2)  # noqa: E731
        total, sums = net.repeat(length_of(net, x), "", [np.zeros(4, "f")], add_row)
        return goes_on, net.Tanh(net.Add(a, sums)), total

    outputs = net.repeat(length_of(net, x), "", [x], outer)
    check_inlined(engine, net, outputs, {"x0": ramp(1, 4)}, {"x0": ramp(5, 4)})


@on_both
def test_branches_that_pass_tensors_on_leave_them_intact(engine):
    net = Nest()
    x, outer, inner = net.input([("n", 5)]), net.flag(), net.flag("inner")
    held = net.Abs(x)
    a, b = net.branch(
        outer,
        lambda: net.branch(inner, lambda: [held, held], lambda: [x, net.Neg(held)]),
        lambda: [net.Add(held, x), x],
    )
    changes = OFF, {"inner": False}, {"x0": ramp(33)}, {"x0": ramp(0)}
    check_inlined(engine, net, [net.Neg(a), net.Add(b, held), b], *changes)


# Bodies that a request does not reach


@pytest.mark.parametrize("kind", ["if", "loop"])
@pytest.mark.parametrize("misfit", ["rows", "view", "negative"])
def test_a_body_that_does_not_fit_the_sizes_does_no_harm_unless_it_runs(cpu, kind, misfit):
    """Where they fit, `a` and `b` are computed straight into the result of the body's Concat."""
    net = Nest()
    x, y = net.input([1, 1, ("n", 40)]), net.input([1, 1, ("m", 40)])
    a, b, c = net.Neg(x), net.Abs(y), net.Add(y, y)

    def joined():
        if misfit == "rows":
            return net.total(net.Concat(a, b, axis=1, name="picky"))
        if misfit == "view":
            return net.total(net.Concat(a, net.Reshape(b, [1, 1, 40], name="picky"), axis=2))
        return net.total(net.Concat(a, net.MaxPool(x, kernel_shape=[30], name="picky"), b, axis=2))

    if kind == "if":
        z = net.branch(net.flag(), joined, lambda: net.total(c))
    else:
        z = net.repeat(1, net.flag(), [net.total(c)], lambda _, goes_on, s: (goes_on, joined()))
    unfit = {"x0": ramp(1, 1, 20), "x1": ramp(1, 1, 64)}
    outputs = [z, net.Mul(a, z), net.Mul(net.Sub(b, c), z)]
    model = check_inlined(cpu, net, outputs, unfit | OFF)
    with assert_no_leaks(cpu), pytest.raises(fe.InputError, match="picky"):
        model.run(net.feed | unfit)


@on_both
def test_a_bodys_guards_count_only_when_it_runs(engine):
    net = Nest()
    x, y = net.input([("n", 4)]), net.input([("m", 4)])
    z = net.branch(net.flag(), lambda: net.Reshape(y, net.Shape(x), name="picky"), lambda: x)
    model = check_inlined(engine, net, z, {y: ramp(3)} | OFF)
    with assert_no_leaks(engine), pytest.raises(fe.InputError, match=r"'picky'.*\(3\) to \(4\)"):
        model.run(net.feed | {y: ramp(3)})
    assert_matches(model.run(net.feed), {z: net.feed[y]})


# Scan and the recurrent layers


@on_both
def test_scans_backwards_and_along_other_axes(engine):
    net = Nest()
    scanned = [net.input([("b", 2), ("t", 5), 3]), net.input([("t", 5), 3])]

    def step(a, b, wide, narrow):
        return b, net.Sub(net.Mul(wide, narrow), a), a, wide

    options = {"scan_input_axes": [1, 0], "scan_input_directions": [1, 0]}
    options |= {"scan_output_axes": [-1, 0], "scan_output_directions": [0, 1]}
    first = net.input([("b", 2), 3])
    outputs = net.scan([first, first], scanned, step, **options)
    changes = [
        {"x0": ramp(b, t, 3), "x1": ramp(t, 3), "x2": ramp(b, 3)} for b, t in [(1, 1), (7, 34)]
    ]
    check_inlined(engine, net, outputs, *changes)


@pytest.mark.parametrize(
    "engine, kind", [("cpu", "GRU"), ("cpu", "LSTM"), ("opencl", "LSTM")], indirect=["engine"]
)
def test_sequence_lens_at_several_lengths_and_batches(engine, kind):
    net, outputs = recurrent(kind, ("t", 4), ("b", 3), [4, 0, 2], direction="bidirectional")
    changes = []
    for steps, lengths in [(1, [1]), (9, [3, 9, 1, 0, 8])]:
        states = {name: net.weights(2, len(lengths), 5) for name in list(net.feed)[2:]}
        x = net.weights(steps, len(lengths), 6)
        changes.append({"x0": x, "x1": np.int32(lengths), **states})
    check_inlined(engine, net, outputs, *changes)


# What stays with the host


def growing(net, x):
    return net.repeat(3, "", [x], lambda _, c, s: (c, net.Concat(s, x, axis=0)))


def stacking_until_it_stops(net, x):
    return net.repeat(net.count(), "", [], lambda _, c: (c, x))


def choosing_a_shape(net, x):
    return net.branch(net.flag(), lambda: net.Concat(x, x, axis=0), lambda: x)


def reading_a_shape_from_data(net, x):
    positive = lambda: net.total(net.Compress(x, net.Greater(x, 0.0)))  # noqa: E731
    return net.branch(net.flag(), positive, lambda: net.total(x))


def falling_back(net, x):
    rare = lambda: net.Det(net.Mul(net.total(x), np.eye(2, dtype="f")))  # noqa: E731
    return net.branch(net.flag(), rare, lambda: net.total(x))


@pytest.mark.parametrize(
    "build",
    [growing, stacking_until_it_stops, choosing_a_shape, reading_a_shape_from_data, falling_back],
)
def test_the_host_runs_a_body_that_one_program_cannot(cpu, build):
    net = Nest()
    model = check(cpu, net, build(net, net.input([("n", 4)])))
    inlined, on_the_host = controls(model, net.feed)
    assert not inlined and len(on_the_host) == 1


def test_a_loop_within_a_body_that_the_host_runs_is_still_inlined(cpu):
    net = Nest()
    x = net.input([("n", 3)])

    def grow(_, goes_on, state):
        doubled = net.repeat(2, "", [state], lambda _, c, s: (c, net.Add(s, s)), name="inner")
        return goes_on, net.Concat(doubled, x, axis=0)

    model = check(cpu, net, net.repeat(net.count(), "", [x], grow), {x: ramp(20)})
    [outer] = plan_of(model, net.feed)["deferred"]
    [inner] = (each for each in outer["inner"] if each["name"] == "inner")
    assert (outer["devices"], inner["devices"]) == (["host"], ["cpu"])


def test_a_skipped_branch_that_would_be_huge_takes_no_memory(cpu):
    net = Nest()
    x = net.input([("n", 3)], name="x")
    y = net.branch(
        net.flag(),
        lambda: net.ReduceSum(net.Mul(net.Unsqueeze(x, [1]), x), [0], keepdims=0),
        lambda: net.Neg(x),
    )
    model = check(cpu, net, y, {"flag": True}, {"flag": False, "x": np.ones(10**6, np.float32)})
    assert controls(model, net.feed) == ([], ["if"])
