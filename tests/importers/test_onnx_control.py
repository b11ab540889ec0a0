"""If, Loop, Scan, sequences, functions and recurrent layers, and bodies in the engine at large."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import onnx
import pytest
import trio
from onnx import AttributeProto, TensorProto, helper
from onnx.reference import ReferenceEvaluator

import flowengine as fe
from flowengine.cli.app import main
from flowengine.testing import SimulatedDevice, assert_no_leaks
from tests.support.nets import Net, assert_matches, is_computing, peer, plan_of, ramp, wait_until

NUMBER = helper.make_tensor_type_proto(TensorProto.INT64, [])
FLAG = helper.make_tensor_type_proto(TensorProto.BOOL, [])
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
SEQUENCE = helper.make_sequence_type_proto(FLOATS)


class Nest(Net):
    """A `Net` with subgraphs. Its constants stay in the outermost graph, so bodies capture them."""

    def __init__(self, opset=17):
        super().__init__(opset)
        self.numbers = itertools.count()

    def __getattr__(self, operator):
        add = super().__getattr__(operator)

        def add_named(*operands, name=None, **attributes):
            name = name or f"{operator.lower()}{next(self.numbers)}"
            return add(*operands, name=name, **attributes)

        return add_named

    def graph(self, build, *types):
        """The nodes that `build` adds, as a function of inputs of these types."""
        around, self.nodes = self.nodes, []
        inputs = [helper.make_value_info(f"in{next(self.numbers)}", each) for each in types]
        results = build(*(info.name for info in inputs))
        results = [results] if isinstance(results, str) else results
        outputs = [onnx.ValueInfoProto(name=self.Identity(result)) for result in results]
        nodes, self.nodes = self.nodes, around
        return helper.make_graph(nodes, "body", inputs, outputs)

    def branch(self, condition, then, otherwise, **options):
        a, b = self.graph(then), self.graph(otherwise)
        return self.If(condition, then_branch=a, else_branch=b, outputs=len(a.output), **options)

    def repeat(self, limit, starts, states, step, types=None, **options):
        body = self.graph(step, NUMBER, FLAG, *(types or [FLOATS] * len(states)))
        return self.Loop(limit, starts, *states, body=body, outputs=len(body.output) - 1, **options)

    def scan(self, states, scanned, step, **options):
        body = self.graph(step, *[FLOATS] * (len(states) + len(scanned)))
        operands = [""] * (self.opset < 9) + states + scanned
        options |= {"num_scan_inputs": len(scanned), "outputs": len(body.output)}
        return self.Scan(*operands, body=body, **options)

    def flag(self, name="flag"):
        return self.input([], "bool", name=name, values=True)

    def count(self, value=3):
        return self.input([], "int64", name="count", values=value)

    def total(self, x):
        return self.ReduceSum(x, keepdims=0)


def check(engine, net, outputs, *changes, **options):
    """Runs the net's feed, and that feed with each of the changes. Returns the model."""
    source = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    model = engine.load(source, **options)
    for change in ({}, *changes):
        feed = net.feed | {name: np.asarray(value) for name, value in change.items()}
        assert_matches(model.run(feed), peer(source, feed))
    return model


def deferred_of(model, net):
    return [node["op"].lower() for node in plan_of(model, net.feed)["deferred"]]


OFF = {"flag": False}

# If


@pytest.mark.parametrize("decider", ["true", "false", "shape"])
def test_an_if_that_is_decided_at_load_leaves_only_its_branch(cpu, decider):
    net = Nest()
    x = net.input([("n", 2), 3])
    by_shape = net.Equal(net.Gather(net.Shape(x), 1), 3)
    condition = by_shape if decider == "shape" else decider == "true"
    y = net.branch(condition, lambda: net.Exp(x), lambda: net.Neg(x))
    assert not deferred_of(check(cpu, net, y), net)


def test_an_if_on_an_open_size(cpu):
    net = Nest()
    x = net.input([("n", 2), 3])
    is_short = net.Less(net.Gather(net.Shape(x), 0), 4)
    y = net.branch(is_short, lambda: net.Concat(x, x, axis=0), lambda: net.Neg(x))
    check(cpu, net, net.Relu(y), {"x0": ramp(5, 3)}, {"x0": ramp(0, 3)})


def test_branches_capture_weights_activations_and_shapes(engine):
    net = Nest()
    x, weights = net.input([("n", 2), 8]), net._name(net.weights(8, 8))
    hidden, shape = net.Tanh(net.MatMul(x, weights)), net.Shape(x)
    a, b = net.branch(
        net.Greater(net.total(x), 0.0),
        lambda: [net.MatMul(hidden, weights), net.Cast(shape, to=TensorProto.FLOAT)],
        lambda: [net.Expand(net.weights(8), shape), net.Reshape(x, [-1])],
    )
    changes = {"x0": ramp(3, 8)}, {"x0": -ramp(5, 8)}
    model = check(engine, net, [net.Add(a, hidden), b], *changes)
    assert deferred_of(model, net) == ["if"]


def test_branches_may_give_an_input_a_constant_or_one_tensor_twice(cpu):
    net = Nest()
    x = net.input([3])
    outputs = net.branch(net.flag(), lambda: [x, x], lambda: [net.weights(2), x])
    results = check(cpu, net, outputs, OFF).run(net.feed).values()
    pairs = itertools.combinations([*results, net.feed[x]], 2)
    assert not any(np.shares_memory(a, b) for a, b in pairs)


def test_a_shape_from_data_inside_a_branch(cpu):
    net = Nest()
    x = net.input([("n", 6)])
    y = net.branch(net.flag(), lambda: net.Compress(x, net.Greater(x, 0.0)), lambda: net.Neg(x))
    check(cpu, net, net.Add(y, y), OFF, {"x0": -np.ones(3, "f")})


def test_nested_ifs_capture_from_every_level(cpu):
    net = Nest()
    x, outer, inner = net.input([("n", 4)]), net.flag(), net.flag("inner")

    def then():
        middle = net.Exp(x)
        return net.branch(inner, lambda: net.Concat(middle, x, axis=0), lambda: net.Neg(x))

    y = net.branch(outer, then, lambda: net.branch(inner, lambda: net.Abs(x), lambda: x))
    check(cpu, net, y, OFF, {"inner": False}, {"inner": False, **OFF})


def squeezed_if_single(net, x):
    is_single = net.Equal(net.Gather(net.Shape(x), 0), 1)
    return net.branch(is_single, lambda: net.Squeeze(x, [0]), lambda: x, name="choice")


def test_branches_may_differ_in_rank_if_what_follows_agrees(cpu):
    net = Nest()
    x = net.input([("n", 1), 4])
    y = net.Reshape(net.Softmax(squeezed_if_single(net, x), axis=0), [-1, 4])
    check(cpu, net, [y, net.Neg(x)], {"x0": ramp(3, 4)})


def test_an_output_whose_rank_depends_on_data(engine):
    net = Nest()
    x, inner = net.input([1, ("n", 4)]), net.flag("inner")
    y = net.branch(net.flag(), lambda: net.Squeeze(x, [0]), lambda: x)
    z = net.branch(inner, lambda: net.total(y), lambda: net.Neg(y))
    model = check(engine, net, [z, net.Abs(x)], OFF, {"inner": False}, {"inner": False, **OFF})
    assert isinstance(model.outputs[z], fe.UnrankedType)


def test_a_rank_that_depends_on_data_in_a_loop_is_refused(cpu):
    net = Nest()
    x, flag = net.input([1, 4]), net.flag()

    def step(_, goes_on):
        return goes_on, net.branch(flag, lambda: net.Squeeze(x, [0]), lambda: x, name="choice")

    with pytest.raises(fe.UnsupportedError, match=r"'choice'.*rank"):
        cpu.load(net.model(net.repeat(net.count(), True, [], step)))


def test_a_branch_that_does_not_fit_the_model_fails_only_when_it_is_taken(cpu):
    net = Nest()
    x = net.input([2, 3])
    y = net.branch(net.flag(), lambda: net.Neg(x), lambda: net.Reshape(x, [5, 5], name="odd"))
    model = cpu.load(net.model(y))
    with assert_no_leaks(cpu), pytest.raises(fe.InputError, match="'odd'"):
        model.run(net.feed | OFF)
    assert_matches(model.run(net.feed), {y: -net.feed[x]})


BAD_IFS = {
    "one bool": lambda net, x: net.branch([True, False], lambda: x, lambda: x),
    "float32.* and int64": lambda net, x: net.branch(net.flag(), lambda: net.Shape(x), lambda: x),
    "different numbers": lambda net, x: net.branch(net.flag(), lambda: x, lambda: [x, x]),
    "Reshape": lambda net, x: net.branch(net.flag(), *[lambda: net.Reshape(x, [7])] * 2),
}


@pytest.mark.parametrize("words", BAD_IFS)
def test_a_bad_if_is_a_model_error(cpu, words):
    net = Nest()
    with pytest.raises(fe.ModelError, match=words):
        cpu.load(net.model(BAD_IFS[words](net, net.input([2, 3]))))


# Loop


def test_a_loop_with_a_trip_count_from_data(engine):
    net = Nest()
    x, weights = net.input([("n", 2), 4]), net.weights(4, 4)

    def step(number, goes_on, state):
        new = net.Tanh(net.Add(net.MatMul(state, weights), net.Cast(number, to=TensorProto.FLOAT)))
        return goes_on, new, net.Mul(new, x), number

    outputs = net.repeat(net.count(), "", [x], step)
    check(engine, net, outputs, {"count": 1}, {"count": 40, "x0": ramp(3, 4)})


@pytest.mark.parametrize("limit", ["", 4, 1000])
def test_a_loop_stops_on_its_condition(cpu, limit):
    net = Nest()
    x = net.input([3], values=[1, 2, 3])

    def step(_, __, state):
        new = net.Add(state, state)
        return net.Less(net.total(new), 500.0), new, state

    last, stack = net.repeat(limit, net.flag(), [x], step)
    check(cpu, net, [last, net.Neg(stack)], {"x0": np.float32([400, 0, 0])})


@pytest.mark.parametrize("change", [{"count": 0}, {"count": -2}, OFF])
def test_a_loop_of_no_rounds_gives_its_states_and_empty_stacks(cpu, change):
    net = Nest()
    x = net.input([("n", 2), 3])
    last, stack = net.repeat(net.count(), net.flag(), [x], lambda _, c, s: (c, net.Neg(s), s))
    outputs = cpu.load(net.model(last, stack)).run(net.feed | change)
    assert_matches(outputs, {last: net.feed[x], stack: np.empty((0, 2, 3), "f")})


@pytest.mark.parametrize("rows", [0, 1])
def test_states_may_grow_and_swap(cpu, rows):
    net = Nest()
    x = net.input([("n", 2), 3])

    def step(_, goes_on, a, b):
        return goes_on, net.Concat(b, net.Add(x, net.total(a)), axis=0), a

    a, b = net.repeat(net.count(), "", [np.zeros((rows, 3), "f"), x], step)
    check(cpu, net, [net.Neg(a), b], {"count": 0}, {"count": 6, "x0": ramp(1, 3)})


def test_the_trip_count_may_be_a_size_and_the_round_an_index(cpu):
    net = Nest()
    x = net.input([("n", 4), 3])

    def step(number, goes_on, total):
        so_far = net.Slice(x, [0], net.Unsqueeze(net.Add(number, 1), [0]))
        return goes_on, net.Add(total, net.Gather(x, number)), net.total(so_far)

    outputs = net.repeat(net.Gather(net.Shape(x), 0), "", [np.zeros(3, "f")], step)
    check(cpu, net, outputs, {"x0": ramp(9, 3)})


def test_a_body_may_declare_its_round_and_its_condition_as_vectors(cpu):
    net = Nest()
    x = net.input([5])
    header = [helper.make_tensor_type_proto(t, [1]) for t in (TensorProto.INT64, TensorProto.BOOL)]
    body = net.graph(lambda number, c: (c, net.Gather(x, number), c), *header)
    check(cpu, net, net.Loop([3], [True], body=body, outputs=2))


def test_a_loop_of_constants_alone(cpu):
    net = Nest()
    y = net.repeat(5, True, [net.weights(3)], lambda _, c, s: (c, net.Add(s, s)))
    check(cpu, net, net.Add(y, net.input([3])))


def test_nested_loops_with_a_branch_inside(cpu):
    net = Nest()
    x = net.input([("n", 2)])

    def outer(number, goes_on, grown):
        def inner(turn, goes_on, state):
            is_even = net.Equal(net.Mod(turn, 2), 0)
            return goes_on, net.branch(
                is_even, lambda: net.Add(state, grown), lambda: net.Sin(state)
            )

        mixed = net.repeat(number, "", [grown], inner)
        return goes_on, net.Concat(mixed, x, axis=0), net.total(mixed)

    check(cpu, net, net.repeat(net.count(4), "", [x], outer), {"count": 2, "x0": ramp(5)})


def test_entries_that_change_shape_blame_the_loop(cpu):
    net = Nest()
    grow = lambda _, c, s: (c, net.Concat(s, s, axis=0), s)  # noqa: E731
    model = cpu.load(net.model(*net.repeat(net.count(), "", [net.input([2])], grow, name="again")))
    with assert_no_leaks(cpu), pytest.raises(fe.InputError, match=r"'again'.*another shape"):
        model.run(net.feed)


def test_a_bad_index_in_a_late_round_leaves_the_model_usable(cpu):
    net = Nest()
    x = net.input([4])
    y = net.repeat(net.count(), "", [], lambda n, c: (c, net.Gather(x, n, name="look")))
    model = check(cpu, net, y)
    with assert_no_leaks(cpu), pytest.raises(fe.InputError, match="look"):
        model.run(net.feed | {"count": 9})
    assert_matches(model.run(net.feed), {y: net.feed[x][:3]})


def test_a_state_may_change_its_rank_only_in_a_fixed_number_of_rounds(cpu):
    net = Nest()
    x, step = net.input([2]), lambda _, c, s: (c, net.Unsqueeze(s, [0]))
    y = net.repeat(2, "", [x], step)
    assert_matches(cpu.load(net.model(y)).run(net.feed), {y: net.feed[x][None, None]})
    with pytest.raises(fe.UnsupportedError, match="rank changes"):
        cpu.load(net.model(net.repeat(net.count(), "", [x], step)))


# Scan


def scanning(net):
    weights = net.weights(3, 3)

    def step(state, a, b):
        new = net.Tanh(net.Add(net.MatMul(state, weights), net.Mul(a, b)))
        return new, new, net.Sub(a, new)

    return step


@pytest.mark.parametrize("length", [1, 4, 50, ("t", 5)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_scan(cpu, length, is_turned):
    net, options = Nest(), {}
    shapes = [[2, length, 3], [2, 3, length]] if is_turned else [[length, 2, 3]] * 2
    if is_turned:
        options = {"scan_input_axes": [1, -1], "scan_input_directions": [1, 0]}
        options |= {"scan_output_axes": [-1, 1], "scan_output_directions": [0, 1]}
    scanned = list(map(net.input, shapes))
    outputs = net.scan([net.input([2, 3])], scanned, scanning(net), **options)
    assert bool(deferred_of(check(cpu, net, outputs, fallback=False), net)) == (
        length not in (1, 4)
    )


@pytest.mark.parametrize("batch, length", [(2, 3), (("b", 3), ("t", 4))])
def test_scan_of_opset_8_has_a_batch(cpu, batch, length):
    net = Nest(8)
    scanned = [net.input([batch, length, 2, 3]) for _ in range(2)]
    check(cpu, net, net.scan([net.input([batch, 2, 3])], scanned, scanning(net), directions=[0, 1]))


def test_a_scan_of_nothing_gives_its_states_and_empty_stacks(cpu):
    net = Nest()
    scanned, state = [net.input([("t", 0), 2, 3]) for _ in range(2)], net.input([2, 3])
    outputs = net.scan([state], scanned, scanning(net), scan_input_directions=[1, 0])
    expected = net.feed[state], *[np.empty((0, 2, 3), "f")] * 2
    found = cpu.load(net.model(*outputs)).run(net.feed)
    assert_matches(found, dict(zip(outputs, expected, strict=True)))


@pytest.mark.parametrize("other", [3, 5])
def test_scanned_inputs_must_be_equally_long(cpu, other):
    net = Nest()
    scanned = [net.input([("s", 4), 2, 3]), net.input([("t", other), 2, 3])]
    model = cpu.load(net.model(*net.scan([net.input([2, 3])], scanned, scanning(net))))
    with pytest.raises(fe.InputError, match="scan"):
        model.run(net.feed)


# Sequences and optionals


def test_sequences_are_resolved_at_load(cpu):
    net = Nest()
    x = net.input([("n", 2), 7])
    parts = net.SplitToSequence(x, 3, axis=1)
    parts = net.SequenceErase(net.SequenceInsert(parts, net.Neg(x), -1), 0)
    parts = net.SequenceInsert(parts, net.SequenceAt(net.SequenceConstruct(x, net.Exp(x)), -1))
    columns = net.SplitToSequence(x, axis=-1, keepdims=0)
    outputs = [
        net.ConcatFromSequence(parts, axis=1),
        net.ConcatFromSequence(net.SequenceErase(columns), axis=0, new_axis=1),
        net.SequenceAt(net.SplitToSequence(x, [2, 5], axis=1), 1),
        net.SequenceLength(parts),
    ]
    assert not deferred_of(check(cpu, net, outputs, {"x0": ramp(4, 7)}, fallback=False), net)


def test_sequence_map(cpu):
    net = Nest()
    x, y = net.input([4, 3]), net.input([3])
    body = net.graph(lambda a, b: (net.Add(a, b), net.Neg(a)), FLOATS, FLOATS)
    mapped = net.SequenceMap(net.SplitToSequence(x), y, body=body, outputs=2)
    sums, negated = (net.ConcatFromSequence(each, axis=0) for each in mapped)
    expected = {sums: net.feed[x] + net.feed[y], negated: -net.feed[x]}
    assert_matches(cpu.load(net.model(*expected)).run(net.feed), expected)


def collecting(net, limit):
    x = net.input([("n", 2)])

    def step(_, goes_on, found, state):
        return goes_on, net.SequenceInsert(found, state), net.Mul(state, x), state

    states = [net.SequenceEmpty(), x]
    found, *others = net.repeat(limit, True, states, step, [SEQUENCE, FLOATS])
    return [net.ConcatFromSequence(found, axis=0), *others]


def test_a_fixed_loop_may_fill_a_sequence(cpu):
    net = Nest()
    check(cpu, net, collecting(net, 4))


def test_a_fixed_loop_may_read_a_sequence_by_its_round(cpu):
    net = Nest()
    x = net.input([4, ("n", 3)])
    rows = net.SplitToSequence(x)
    step = lambda n, c, s: (c, net.Add(net.Sin(s), net.SequenceAt(rows, n)))  # noqa: E731
    check(cpu, net, net.repeat(net.SequenceLength(rows), True, [x], step))


def test_optionals_are_resolved_at_load(cpu):
    net = Nest(18)
    x = net.input([3])
    outputs = [
        net.branch(net.OptionalHasElement(o), lambda o=o: net.OptionalGetElement(o), lambda: x)
        for o in (net.Optional(net.Neg(x)), net.Optional(type=FLOATS))
    ]
    assert not deferred_of(check(cpu, net, outputs), net)


# Functions


def function(name, nodes, inputs=("a",), outputs=("y",), overload="", attributes=(), **defaults):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    protos = [helper.make_attribute(*pair) for pair in defaults.items()]
    return helper.make_function(
        "local", name, inputs, outputs, nodes, opsets, attributes, protos, overload=overload
    )


def node(operator, inputs, output="y", refers=None, **options):
    """`refers` maps its float attributes to those of the function that it is in."""
    made = helper.make_node(operator, inputs, [output], **options)
    for own, other in (refers or {}).items():
        made.attribute.add(name=own, ref_attr_name=other, type=AttributeProto.FLOAT)
    return made


def with_functions(source, *definitions):
    source.functions.extend(definitions)
    source.opset_import.append(helper.make_opsetid("local", 1))
    return source


LEAKY = function("Leaky", [node("LeakyRelu", ["a"], refers={"alpha": "slope"})], slope=0.5)


def test_functions_take_attributes_defaults_and_other_functions(cpu):
    net = Nest()
    x = net.input([("n", 8)])
    plain = function("Plain", [node("Elu", ["a"], refers={"alpha": "k"})], attributes=["k"])
    calls = [
        node("Leaky", ["a"], "t", refers={"slope": "first"}, domain="local"),
        node("Leaky", ["t"], domain="local"),
    ]
    twice = function("Twice", calls, outputs=["y", "t"], first=0.1)
    outputs = [
        net.Leaky(x, domain="local"),
        net.Leaky(x, domain="local", slope=3.0),
        net.Plain(x, domain="local"),
        net.Twice(x, domain="local"),
        *net.Twice(x, domain="local", first=4.0, outputs=2),
    ]
    source, a = with_functions(net.model(*outputs), LEAKY, plain, twice), net.feed[x]
    negative = [a * 0.5, a * 3, np.expm1(a), a * 0.05, a * 2, a * 4]
    expected = {name: np.where(a < 0, y, a) for name, y in zip(outputs, negative, strict=True)}
    assert_matches(cpu.load(source).run(net.feed), expected)


def test_overloads_and_inputs_that_are_left_out(cpu):
    net = Nest()
    x = net.input([8])
    clip = function("F", [node("Clip", ["a", "lo", "hi"])], ["a", "lo", "hi"], overload="clip")
    outputs = [
        net.F(x, domain="local"),
        net.F(x, "", 0.1, domain="local", overload="clip"),
        net.F(x, 0.1, domain="local", overload="clip"),
    ]
    source = with_functions(net.model(*outputs), function("F", [node("Neg", ["a"])]), clip)
    assert_matches(cpu.load(source).run(net.feed), peer(source, net.feed))


def test_a_function_with_branches_is_called_in_a_loop(cpu):
    net = Nest()
    branches = {
        side: helper.make_graph([inner], side, [], [helper.make_value_info("t", FLOATS)])
        for side, inner in [
            ("then_branch", node("LeakyRelu", ["a"], "t", refers={"alpha": "k"})),
            ("else_branch", node("Neg", ["a"], "t")),
        ]
    }
    choose = function("Choose", [node("If", ["c"], **branches)], ["a", "c"], attributes=["k"])

    def step(number, goes_on, state):
        return goes_on, net.Choose(state, net.Less(number, 2), domain="local", k=3.0)

    source = with_functions(net.model(net.repeat(net.count(), "", [net.input([6])], step)), choose)
    assert_matches(cpu.load(source).run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("callee", ["F", "G"])
def test_recursion_is_refused(cpu, callee):
    net = Nest()
    f = function("F", [node(callee, ["a"], domain="local")])
    g = function("G", [node("F", ["a"], domain="local")])
    with pytest.raises(fe.ModelError, match=r"local\.F calls itself"):
        cpu.load(with_functions(net.model(net.F(net.input([2]), domain="local")), f, g))


def test_functions_that_nest_too_deeply_are_refused(cpu):
    net = Nest()
    calls = [function(f"F{n}", [node(f"F{n + 1}", ["a"], domain="local")]) for n in range(2000)]
    source = net.model(net.F0(net.input([2]), domain="local"))
    with pytest.raises(fe.UnsupportedError, match="depth of subgraphs and functions is 25"):
        cpu.load(with_functions(source, *calls, function("F2000", [node("Neg", ["a"])])))


@pytest.mark.parametrize(
    "count, attributes, words", [(2, {}, "at most 1 inputs"), (1, {"slop": 1.0}, "'slop'")]
)
def test_a_call_must_fit_its_function(cpu, count, attributes, words):
    net = Nest()
    y = net.Leaky(*[net.input([2])] * count, domain="local", **attributes)
    with pytest.raises(fe.ModelError, match=words):
        cpu.load(with_functions(net.model(y), LEAKY))


# Recurrent layers

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(kind, steps=4, batch=3, lengths=None, is_bare=False, peeps=False, **attributes):
    net, hidden = Nest(), 5
    ways, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * hidden
    order = -1 if attributes.get("layout") else 1
    x = net.input([*[steps, batch][::order], 6])
    operands = [x, net.weights(ways, rows, 6) / 2, net.weights(ways, rows, hidden) / 4]
    if not is_bare:
        operands.append(net.weights(ways, 2 * rows))
        operands.append(net.input([batch], "int32", values=lengths) if lengths else "")
        for _ in range(1 + (kind == "LSTM")):
            operands.append(net.input([*[ways, batch][::order], hidden]))
        operands += [net.weights(ways, 3 * hidden)] * peeps
    count = 2 + (kind == "LSTM")
    return net, getattr(net, kind)(*operands, hidden_size=hidden, outputs=count, **attributes)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    "steps, direction", [(3, "bidirectional"), (40, "reverse"), (("t", 7), "bidirectional")]
)
def test_recurrent_layers_run_on_kernels_at_any_length(cpu, kind, steps, direction):
    net, outputs = recurrent(kind, steps, ("b", 3), direction=direction)
    changes = [{"x0": ramp(n, 3, 6)} for n in (1, 35) if isinstance(steps, tuple)]
    plan = plan_of(check(cpu, net, outputs, *changes, fallback=False), net.feed)
    inner = [each for loop in plan["deferred"] for each in loop["inner"]]
    assert bool(inner) == (steps != 3) and all(each["devices"] == ["cpu"] for each in inner)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("steps", [4, ("t", 4)])
def test_sequence_lens(cpu, kind, steps):
    net, outputs = recurrent(kind, steps, lengths=[4, 0, 2], direction="bidirectional")
    model = check(cpu, net, outputs, {"x1": np.int32([1, 3, 2])}, fallback=False)
    for wrong in (5, -1):
        with pytest.raises(fe.InputError, match=kind.lower()):
            model.run(net.feed | {"x1": np.int32([1, wrong, 2])})


@pytest.mark.parametrize(
    "kind, options",
    [
        *((kind, {"is_bare": True}) for kind in GATES),
        *((kind, {"clip": 0.4}) for kind in GATES),
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "is_bare": True}),
        ("LSTM", {"peeps": True, "direction": "bidirectional"}),
        ("LSTM", {"peeps": True, "clip": 0.7, "input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"], "direction": "bidirectional"}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
        ("GRU", {"activations": ["Sigmoid", "Softplus"]}),
        ("GRU", {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.6]}),
        ("GRU", {"activations": ["Sigmoid", "ThresholdedRelu"], "activation_alpha": [0.2]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.2, 1.5],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
    ids=str,
)
def test_recurrent_options(cpu, kind, options):
    check(cpu, *recurrent(kind, ("t", 4), **options), fallback=False)


@pytest.mark.parametrize("kind", GATES)
def test_the_batch_may_come_first(cpu, kind):
    """ONNX Runtime lacks this layout, so it gets the same layer with its axes turned."""
    net, outputs = recurrent(kind, ("t", 4), layout=1, direction="bidirectional")
    usual, _ = recurrent(kind, ("t", 4), direction="bidirectional")
    y, *states = peer(
        usual.model(*outputs), {name: x.swapaxes(0, 1) for name, x in net.feed.items()}
    ).values()
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    found = cpu.load(net.model(*outputs), fallback=False).run(net.feed)
    assert_matches(found, dict(zip(outputs, expected, strict=True)))


def test_a_recurrent_layer_inside_a_branch_inside_a_loop(cpu):
    net = Nest()
    x, weights = net.input([("t", 3), 2, 4]), [net.weights(1, 16, 4) / 2 for _ in range(2)]

    def step(number, goes_on, state):
        def layer():
            return net.Squeeze(net.LSTM(state, *weights, hidden_size=4), [1])

        return goes_on, net.branch(net.Less(number, 2), layer, lambda: net.Concat(state, x, axis=0))

    check(cpu, net, net.repeat(net.count(), "", [x], step), {"x0": ramp(5, 2, 4)}, fallback=False)


def test_a_recurrent_layer_of_doubles_with_weights_as_inputs(cpu):
    net = Nest()
    operands = [net.input(s, "float64") for s in ([("t", 3), 2, 4], [1, 9, 4], [1, 9, 3], [1, 18])]
    source = net.model(*net.GRU(*operands, hidden_size=3, outputs=2))
    expected = ReferenceEvaluator(source).run(None, net.feed)
    outputs = cpu.load(source).run(net.feed)
    assert_matches(outputs, dict(zip(outputs, expected, strict=True)), 1e-12)


@pytest.mark.parametrize(
    "position, shape", [(1, (1, 8, 6)), (2, (2, 20, 5)), (3, (1, 2)), (5, (2, 3, 5)), (7, (1, 3))]
)
def test_a_recurrent_operand_of_the_wrong_shape_is_refused(cpu, position, shape):
    net, outputs = recurrent("LSTM", peeps=True)
    net.nodes[0].input[position] = net._name(net.weights(*shape))
    with pytest.raises(fe.ModelError, match="LSTM"):
        cpu.load(net.model(*outputs))


@pytest.mark.parametrize(
    "options",
    [
        {"direction": "up"},
        {"activations": ["Swish", "Tanh"]},
        {"activations": ["Tanh"]},
        {"layout": 2},
        {"clip": -1.0},
    ],
    ids=str,
)
def test_a_bad_recurrent_attribute_is_refused(cpu, options):
    net, outputs = recurrent("GRU", **options)
    with pytest.raises(fe.ModelError, match=next(iter(options)).removesuffix("s")):
        cpu.load(net.model(*outputs))


# Bodies in the engine

FOREVER = {"count": np.array(2**62)}


def layered(rows=4, width=16):
    """A dense layer, then a loop with a dense layer and a branch inside, then a last node."""
    net = Nest()
    x = net.input([("rows", rows), width], name="x")
    weights = [net.weights(width, width) / np.float32(width**0.5) for _ in range(3)]
    first = net.MatMul(x, weights[0], name="first")

    def step(number, goes_on, state):
        mixed = net.Tanh(net.Add(net.MatMul(state, weights[1], name="dense"), first))
        return goes_on, net.branch(
            net.Less(number, 2),
            lambda: net.MatMul(mixed, weights[2], name="early"),
            lambda: net.Erf(mixed, name="late"),
            name="choice",
        )

    return net, net.Neg(net.repeat(net.count(), "", [first], step, name="loop"), name="last")


def in_use(engine, device="cpu"):
    return engine.device(device).memory().in_use


def devices_used(engine, model, feed):
    with engine.trace(per_workload=True) as trace:
        model.run(feed)
    return {span.name: span.device for span in trace.spans if span.kind == "compute"}


def is_looping(trace):
    return any(span.name.endswith("late") for span in trace.spans)


@pytest.mark.parametrize("is_empty", [False, True])
def test_an_endless_loop_times_out(cpu, is_empty):
    net, y = layered()
    if is_empty:
        y = net.repeat("count", "", ["x"], lambda _, c, s: (c, s))
    model = check(cpu, net, y)
    with assert_no_leaks(cpu), pytest.raises(TimeoutError):
        model.run(net.feed | FOREVER, timeout=0.05)
    assert_matches(model.run(net.feed), peer(net.model(y), net.feed))


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("is_simulated", [False, True])
def test_an_endless_loop_is_cancelled(loop, is_simulated):
    net, y = layered()
    devices = ["cpu", SimulatedDevice("npu", seconds=0)][: 1 + is_simulated]

    async def main():
        async with fe.AsyncEngine(devices, threads=1, memory_limit=2**20) as engine:
            model = await engine.load(net.model(y), placement="ordered")
            with assert_no_leaks(engine), engine.trace() as trace:
                async with anyio.create_task_group() as group:
                    group.start_soon(model.run, net.feed | FOREVER)
                    while not (is_looping(trace) if is_simulated else is_computing(engine)):  # noqa: ASYNC110
                        await anyio.sleep(0.002)
                    group.cancel_scope.cancel()
            assert_matches(await model.run(net.feed), peer(net.model(y), net.feed))

    anyio.run(main, backend=loop)


def test_an_endless_loop_is_overtaken_and_closing_the_engine_ends_it():
    net, y = layered()
    with ThreadPoolExecutor(1) as pool, fe.Engine(["cpu"], threads=1) as engine:
        model, device = engine.load(net.model(y)), engine.device("cpu")
        running = pool.submit(model.run, net.feed | FOREVER)
        wait_until(lambda: is_computing(engine))
        assert_matches(model.run(net.feed, priority=1), peer(net.model(y), net.feed))
        engine.close()
        assert isinstance(running.exception(), fe.ClosedError)
        assert device.memory().in_use == 0


def test_requests_with_bodies_share_a_tight_memory_limit():
    net, y = layered(rows=256)
    plain = Net()
    plain_source = plain.model(plain.Neg(plain.input([768, 16])))
    with fe.Engine(["cpu"], threads=2) as engine:
        kept = check(engine, net, y), engine.load(plain_source)
        kept[1].run(plain.feed)
        limit = engine.device("cpu").memory().peak + 1024
    with fe.Engine(["cpu"], threads=2, memory_limit=limit) as engine, ThreadPoolExecutor(6) as pool:
        models = engine.load(net.model(y)), engine.load(plain_source)
        jobs = [(models[0], net.feed), (models[1], plain.feed)] * 12
        with assert_no_leaks(engine):
            results = list(pool.map(lambda job: job[0].run(job[1], timeout=60), jobs))
        assert engine.device("cpu").memory().peak <= limit
    for outputs in results[::2]:
        assert_matches(outputs, peer(net.model(y), net.feed))


def test_a_state_that_outgrows_the_memory_limit():
    net = Nest()
    double = lambda _, c, s: (c, net.Concat(s, s, axis=0))  # noqa: E731
    y = net.repeat(net.count(), "", [net.input([64])], double)
    with fe.Engine(["cpu"], memory_limit=2**20) as engine:
        model = check(engine, net, y)
        with assert_no_leaks(engine), pytest.raises(fe.OutOfMemoryError, match="memory_limit"):
            model.run(net.feed | {"count": 16})
        assert model.run(net.feed)[y].shape == (512,)


def test_stacked_entries_count_against_the_memory_limit():
    net = Nest()
    x = net.input([2**14])
    y = net.total(net.repeat(net.count(), "", [], lambda _, goes_on: (goes_on, net.Abs(x))))
    with fe.Engine(["cpu"], memory_limit=2**20) as engine:
        model = check(engine, net, y)
        with assert_no_leaks(engine), pytest.raises(fe.OutOfMemoryError, match="memory_limit"):
            model.run(net.feed | {"count": 100})


def test_measuring_a_body_does_not_wait_for_its_own_request(opencl):
    """The request holds most of the limit by then, and the measuring would fit only without it."""
    net = Nest()
    x = net.input([("n", 2**16)])
    held = net.Exp(x)
    y = net.branch(
        net.flag(),
        lambda: net.total(net.Softmax(held)),
        lambda: net.Neg(net.total(held), name="side"),
    )
    pins = {held[:-2]: "cpu", "side": "reference"}  # so that no device can run the If by itself
    with fe.Engine(["cpu", "opencl"], threads=1, memory_limit=2**19 + 2**16) as engine:
        model = engine.load(net.model(y), placement="latency", pins=pins)
        with pytest.raises(fe.OutOfMemoryError, match="measuring"):
            model.run(net.feed, timeout=20)
        feed = net.feed | {x: ramp(100)}
        assert_matches(model.run(feed), peer(net.model(y), feed))


@pytest.mark.parametrize("placement", ["ordered", "latency", "pipeline", "replicas", "auto"])
async def test_bodies_run_on_simulated_devices(autojump_clock, placement):
    net, y = layered()
    devices = [SimulatedDevice(name, seconds=1, bandwidth=1e6) for name in "ab"]
    async with fe.AsyncEngine(devices) as engine:
        model = await engine.load(net.model(y), placement=placement)
        assert_matches(await model.run(net.feed), peer(net.model(y), net.feed))
        start = trio.current_time()
        with assert_no_leaks(engine), pytest.raises(TimeoutError):
            await model.run(net.feed | FOREVER, timeout=30)
        assert trio.current_time() - start == pytest.approx(30, abs=5)


async def test_a_device_that_fails_in_a_body_fails_that_request_alone(autojump_clock):
    net, y = layered()
    device = SimulatedDevice("npu", seconds=1, fail=lambda workload: workload.name == "late")
    async with fe.AsyncEngine([device]) as engine:
        model, short = await engine.load(net.model(y)), net.feed | {"count": np.array(2)}
        with assert_no_leaks(engine), pytest.raises(fe.DeviceError, match="late"):
            await model.run(net.feed)
        assert_matches(await model.run(short), peer(net.model(y), short))


@pytest.mark.parametrize("placement", ["ordered", "latency", "pipeline", "replicas", "auto"])
@pytest.mark.parametrize("pair", ["both", "apart"])
def test_bodies_on_two_devices(request, pair, placement):
    engine = request.getfixturevalue(pair)
    check(engine, *layered(), {"x": ramp(7, 16), "count": 5}, placement=placement).close()


@pytest.mark.parametrize(
    "pins, moved",
    [
        ({"early": "opencl"}, {"early"}),
        ({"choice": "opencl"}, {"early", "late"}),
        ({"loop": "opencl", "choice": "cpu", "late": "opencl"}, {"dense", "late"}),
    ],
)
def test_the_nearest_pin_holds_inside_a_body(apart, pins, moved):
    net, y = layered()
    used = devices_used(apart, check(apart, net, y, pins=pins), net.feed)
    names = ["first", "dense", "early", "late", "last"]
    assert {name for name in names if used[name] == "opencl"} == moved


@pytest.mark.parametrize("kind", ["if", "ranks", "scan", "function"])
def test_a_pin_holds_for_the_nodes_that_replace_its_own(kind):
    net = Nest()
    x, inner = net.input([("n", 1), 4]), lambda: net.Exp("x0", name="inner")
    if kind == "if":
        y = net.branch(True, inner, lambda: x, name="outer")
    elif kind == "ranks":
        y = net.branch(net.flag(), inner, lambda: net.Squeeze(x, [0]), name="outer")
    elif kind == "scan":
        y = net.scan([x], [net.weights(1, 4)], lambda *_: inner(), name="outer")
    else:
        y = net.Leaky(x, domain="local", name="outer")
    source = with_functions(net.model(net.ReduceSum(y, keepdims=0, name="after")), LEAKY)
    with fe.Engine(["cpu", "reference"]) as engine:
        model = engine.load(source, placement="ordered", pins={"outer": "reference"})
        used = devices_used(engine, model, net.feed)
    assert used["outer/y" if kind == "function" else "inner"] == "reference"
    assert used["after"] == "cpu"


def test_fallback_false_looks_inside_bodies(cpu):
    net = Nest()
    x = net.input([2, 2])
    y = net.branch(net.flag(), lambda: net.Det(x, name="rare"), lambda: net.total(x))
    check(cpu, net, y, OFF)
    with pytest.raises(fe.UnsupportedError, match="'rare'"):
        cpu.load(net.model(y), fallback=False)


def test_bodies_without_passes(cpu):
    check(cpu, *layered(), {"count": 0}, optimize=False)


def test_bodies_in_half_precision(apart):
    net, y = layered(width=64)
    pins, sizes = {"*": "opencl"}, []
    for precision, tolerance in [("exact", 1e-5), ("fp16", 5e-3)]:
        before = in_use(apart, "opencl")
        model = apart.load(net.model(y), precision=precision, pins=pins)
        sizes.append(in_use(apart, "opencl") - before)
        assert_matches(model.run(net.feed), peer(net.model(y), net.feed), tolerance)
        model.close()
    assert sizes[1] < 0.6 * sizes[0]


def test_outputs_around_a_loop_may_be_chosen_but_not_those_inside(cpu):
    net, y = layered()
    names = ["loop:0", "first:0"]
    model = cpu.load(net.model(y), outputs=names)
    assert_matches(model.run(net.feed), peer(net.model(*names), net.feed))
    assert not deferred_of(cpu.load(net.model(y), outputs=names[1:]), net)
    with pytest.raises(fe.InputError, match="no tensor 'dense:0'"):
        cpu.load(net.model(y), outputs=["dense:0"])


def test_a_loop_takes_handles_and_gives_them(apart):
    net, _ = layered()
    source, gpu = net.model("loop:0"), apart.device("opencl")
    model, expected = apart.load(source, pins={"*": "opencl"}), peer(source, net.feed)
    with gpu.import_tensor(net.feed["x"]) as x, gpu.allocate((4, 16), "float32") as y:
        model.run(net.feed | {"x": x}, into={"loop:0": y})
        assert_matches({"loop:0": y.numpy()}, expected)
    with model.run(net.feed, keep_on_device=True)["loop:0"] as kept:
        assert_matches({"loop:0": kept.numpy()}, expected)


def test_plans_traces_and_reports_show_bodies(cpu, tmp_path):
    net, y = layered()
    model = cpu.load(net.model(y))
    with cpu.trace(per_workload=True) as trace:
        model.run(net.feed)
    spans = [span for span in trace.spans if span.kind == "compute"]
    assert [sum(s.name == name for s in spans) for name in ("dense", "early", "late")] == [3, 2, 1]
    assert len({span.request for span in spans}) == 1
    plan = model.plan({name: array.shape for name, array in net.feed.items()})
    [loop] = json.loads(json.dumps(plan.to_dict()))["deferred"]
    assert {"dense", "choice", "early", "late"} <= {each["name"] for each in loop["inner"]}
    assert "loop" in str(plan) and "loop" in plan.to_dot()
    assert plan.to_dict()["weights"]["cpu"] >= 3 * 16 * 16 * 4
    trace.save(tmp_path / "trace.json")
    fe.write_report(tmp_path / "report.html", plan, trace)
    assert all('"early"' in path.read_text() for path in tmp_path.iterdir())


def test_one_graph_loads_twice_and_closing_frees_the_bodies():
    net, y = layered(width=64)
    graph = fe.read_graph(net.model(y))
    with fe.Engine(["cpu"]) as engine:
        for optimize in (True, False, True):
            model = engine.load(graph, optimize=optimize)
            assert_matches(model.run(net.feed), peer(net.model(y), net.feed))
            assert in_use(engine) >= 3 * 64 * 64 * 4
            model.close()
            assert in_use(engine) == 0


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in a folder that holds a model and its feed, as m.onnx and x.npz."""
    monkeypatch.chdir(tmp_path)

    def run(line, net, y):
        onnx.save(net.model(y), "m.onnx")
        np.savez("x.npz", **net.feed)
        monkeypatch.setattr(sys, "argv", ["flowengine", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("devices", ["cpu", "cpu,reference"])
def test_compare_finds_no_difference_in_a_loop(command, devices):
    code, text = command(f"compare m.onnx -i x.npz --devices {devices}", *layered())
    assert code == 0 and "No difference" in text


def test_compare_names_the_loop_in_which_nan_appears(command):
    net = Nest()
    step = lambda _, c, s: (c, net.Log(s))  # noqa: E731
    y = net.repeat(net.count(), "", [net.input([8])], step, name="again")
    code, text = command("compare m.onnx -i x.npz --devices cpu,reference", net, y)
    assert code == 1 and "workload 'again' (loop)" in text and "NaN" in text


def test_compare_says_what_a_body_left_to_reference(command):
    net = Nest()
    x = net.input([2, 2])
    y = net.branch(net.flag(), lambda: net.Det(x), lambda: net.total(x))
    code, text = command("compare m.onnx -i x.npz --devices cpu,reference", net, y)
    assert code == 0 and "cpu has no kernel for 1" in text


def test_tune_finds_the_products_in_bodies(command, opencl, monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))
    net = Nest()
    step = lambda _, c, s: (c, net.MatMul(s, net.weights(16, 16)))  # noqa: E731
    y = net.repeat(net.count(), "", [net.input([("rows", 8), 16])], step)
    code, text = command("tune m.onnx --shape x1=8x16 --candidates 1", net, y)
    assert code == 0 and "Saved to" in text
