"""TFLite's subgraphs: loops as the converter writes them, calls within calls, and damaged ones."""

import pytest

import flowengine as fe
from flowengine.ops import limits
from tests.support.nets import assert_matches, plan_of
from tests.support.tflite_cases import Maker, branches, given, powers, subgraph_of
from tests.support.tflite_files import (
    Subgraph,
    assemble,
    assert_as_in_litert,
    constant,
    describe,
    litert,
    options,
    result,
    serialise,
)

ADD, JOIN = options("Add"), options("Concatenation")


def call(number):
    return options(
        "StableHLOComposite", name="call", decompositionSubgraphIndex=number, compositeAttributes=[]
    )


def while_table(condition, body):
    return options("While", condSubgraphIndex=condition, bodySubgraphIndex=body)


def if_table(then, otherwise):
    return options("If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)


def counting_to(limit, *others):
    condition = Subgraph(given(0), *others)
    return condition.giving(condition.one("LESS", 0, constant(limit), dtype="bool"))


def next_count(body):
    return body.one("ADD", 0, constant(1), dtype="int32", table=ADD)


def by_update(body, rows, row):
    starts = body.one(
        "PACK", 0, constant(0), constant(0), dtype="int32", table=options("Pack", valuesCount=3)
    )
    return body.one("DYNAMIC_UPDATE_SLICE", rows, row, starts)


def by_slices(body, rows, row):
    pack = options("Pack", valuesCount=3)
    size = body.one("PACK", 0, constant(-1), constant(-1), dtype="int32", table=pack)
    begin = body.one("PACK", next_count(body), constant(0), constant(0), dtype="int32", table=pack)
    before = body.one("SLICE", rows, constant([0, 0, 0]), size)
    after = body.one("SLICE", rows, begin, constant([-1, -1, -1]))
    return body.one("CONCATENATION", before, row, after, table=JOIN)


def recurrent_network(store, steps=4, batch=2):
    """As the converter writes a Keras layer. The operands are the step, the state, the outputs so
    far, the sequence and the weights. `store` is one of its two ways to set an entry of a list."""
    m = Maker("float32")
    shapes = (batch, 3), (steps, batch, 3), (steps, batch, 3), (3, 3)
    body = Subgraph(given(0), *(m.x(*shape) for shape in shapes))
    recalled = body.one("FULLY_CONNECTED", 1, 4, None, table=options("FullyConnected"))
    entry = body.one("GATHER", 3, 0, table=options("Gather"))
    state = body.one("TANH", body.one("ADD", recalled, entry, table=ADD))
    rows = store(body, 2, body.one("EXPAND_DIMS", state, constant(0)))
    body.giving(next_count(body), state, rows, 3, 4)

    main = Subgraph(m.x(*shapes[0]), m.x(*shapes[2]))
    operands = [constant(0), 0, main.one("ZEROS_LIKE", 1), 1, m.x(3, 3, role="constant")]
    results = main.add("WHILE", operands, [result("int32"), *[m.y()] * 4], while_table(1, 2))
    return assemble(
        main.giving(*results[1:3]), counting_to(steps, *(m.x(*s) for s in shapes)), body
    )


@pytest.mark.parametrize("store", [by_update, by_slices])
def test_a_loop_that_fills_a_list(engine, store):
    assert_as_in_litert(engine, *recurrent_network(store))


@pytest.mark.parametrize("store", [by_update, by_slices])
def test_a_loop_at_other_batches(cpu, store):
    data = serialise(recurrent_network(store)[0])
    model = cpu.load(data, shapes={"x0": ("n", 3), "x1": (4, "n", 3)})
    for batch in 1, 5:
        _, feed = recurrent_network(store, batch=batch)
        assert_matches(model.run(feed), litert(data, feed))


def test_a_loop_of_fixed_shapes_runs_on_the_device_with_its_weights_as_constants(cpu):
    description, feed = recurrent_network(by_update)
    [loop] = [w for w in fe.read_graph(serialise(description)).workloads if w.op.name == "loop"]
    [product] = [w for w in loop.op.bodies[0].workloads if w.op.name == "matmul"]
    assert product.inputs[1].is_constant
    model = cpu.load(serialise(description), fallback=False)
    assert {w["device"] for w in plan_of(model, feed)["workloads"]} == {"cpu"}


def test_a_state_that_grows(engine):
    m = Maker("float32")
    body = Subgraph(given(0), m.x(2))
    body.giving(next_count(body), body.one("CONCATENATION", 1, body.one("NEG", 1), table=JOIN))
    operands, outputs = [given(0), m.x(2)], [result("int32"), m.y()]
    subgraphs = counting_to(3, m.x(2)), body
    assert_as_in_litert(
        engine, *describe("WHILE", operands, outputs, while_table(1, 2), *subgraphs)
    )


def test_a_call_in_a_branch_in_a_loop(engine):
    m = Maker("float32")
    body = Subgraph(given(0), m.x(4))
    is_late = body.one("GREATER", 0, constant(1), dtype="bool")
    body.giving(next_count(body), body.one("IF", is_late, 1, table=if_table(3, 4)))
    then = Subgraph(m.x(4))
    then.giving(then.one("STABLEHLO_COMPOSITE", then.one("SIN", 0), table=call(4)))
    subgraphs = counting_to(4, m.x(4)), body, then, subgraph_of("SQUARE", m.x(4))
    operands, outputs = [given(0), m.x(4)], [result("int32"), m.y()]
    assert_as_in_litert(
        engine, *describe("WHILE", operands, outputs, while_table(1, 2), *subgraphs)
    )


@pytest.mark.parametrize("flag", [False, True])
def test_sizes_from_data_inside_and_after_a_branch(engine, flag):
    m = Maker("float32")
    then = subgraph_of("TILE", m.x(2), given([3]))
    main = Subgraph(given([flag], "bool"), m.x(2), given([3]))
    chosen = main.one("IF", 0, 1, 2, table=if_table(1, 2))
    main.giving(chosen, main.one("TILE", chosen, 2))
    otherwise = Subgraph(m.x(2), given([3]))
    assert_as_in_litert(engine, *assemble(main, then, otherwise.giving(otherwise.one("NEG", 0))))


def test_a_composite_may_change_the_type_of_its_codes(engine):
    x, y = Maker("uint8").x(9), result("int8", 0.03, 4)
    inner = Subgraph(x)
    inner.giving(*inner.add("QUANTIZE", [0], [y]))
    assert_as_in_litert(engine, *describe("STABLEHLO_COMPOSITE", [x], [y], call(1), inner))


def test_each_round_draws_its_own_numbers(cpu):
    m = Maker("float32")
    body = Subgraph(given(0), m.x(1))
    drawn = body.one("RANDOM_UNIFORM", constant([1]), table=options("Random", seed=5))
    body.giving(next_count(body), body.one("CONCATENATION", 1, drawn, table=JOIN))
    subgraphs = counting_to(6, m.x(1)), body
    operands, outputs = [given(0), m.x(1)], [result("int32"), m.y()]
    description, feed = describe("WHILE", operands, outputs, while_table(1, 2), *subgraphs)
    assert len(set(cpu.load(serialise(description)).run(feed)["y1"])) == 7


def test_an_unsupported_operator_in_a_subgraph_is_named():
    m = Maker("float32")
    description, _ = describe(
        "STABLEHLO_COMPOSITE", [m.x(2)], [m.y()], call(1), subgraph_of("FlexErf", m.x(2))
    )
    with pytest.raises(fe.UnsupportedError, match="FlexErf: 'y0'"):
        fe.read_graph(serialise(description))


def test_branches_of_two_ranks_are_refused():
    m = Maker("float32")
    then = Subgraph(m.x(2))
    sides = then.giving(then.one("EXPAND_DIMS", 0, constant(0))), subgraph_of("NEG", m.x(2))
    description, _ = describe("IF", [given([1], "bool"), m.x(2)], [m.y()], if_table(1, 2), *sides)
    with pytest.raises(fe.UnsupportedError, match="a rank depends on the branch"):
        fe.read_graph(serialise(description))


def calls(*numbers):
    """A subgraph that calls each of those in turn."""
    graph, last = Subgraph(Maker("float32").x(2)), 0
    for number in numbers:
        last = graph.one("STABLEHLO_COMPOSITE", last, table=call(number))
    return graph.giving(last)


@pytest.mark.parametrize(
    "callees, error, words",
    [
        ([[0]], fe.ModelError, "subgraph 0 runs itself"),
        ([[1], [2], [1]], fe.ModelError, "subgraph 1 runs itself"),
        ([[7], []], fe.ModelError, "it uses subgraph 7, and has 2"),
        ([[-1], []], fe.ModelError, "it uses subgraph -1"),
        ([[n + 1] for n in range(limits.DEPTH + 1)] + [[]], fe.UnsupportedError, "the depth"),
        ([[n + 1] * 9 for n in range(20)] + [[]], fe.UnsupportedError, "the number of nodes"),
    ],
)
def test_calls_that_lead_nowhere_or_never_end(callees, error, words):
    with pytest.raises(error, match=words):
        fe.read_graph(serialise(assemble(*(calls(*numbers) for numbers in callees))[0]))


@pytest.mark.parametrize(
    "subgraph, field, value, words",
    [
        (2, "outputs", [0, 1, 2], "its body must take and give 4 tensors"),
        (2, "outputs", [0, 1, 2, 3], "would never end"),
        (2, "outputs", [2, 1, 2, 3], "takes .*, and is given"),
        (2, "outputs", [0, 1, 2, 99], "damaged or truncated"),
        (1, "inputs", [0, 1], "takes .*, and is given"),
        (1, "outputs", [2], "a condition must be one bool"),
        (1, "outputs", [], "its condition must give one bool"),
    ],
)
def test_a_damaged_loop(subgraph, field, value, words):
    description, _ = describe("WHILE", *powers(Maker("float32"), given(3)))
    setattr(description.subgraphs[subgraph], field, value)
    with pytest.raises(fe.ModelError, match=words):
        fe.read_graph(serialise(description))


def test_a_loop_whose_condition_is_always_true():
    operands, outputs, table, condition, body = powers(Maker("float32"), given(3))
    condition.giving(condition.tensor(constant(True, "bool")))
    with pytest.raises(fe.ModelError, match="would never end"):
        fe.read_graph(serialise(describe("WHILE", operands, outputs, table, condition, body)[0]))


def test_branches_that_take_other_operands():
    operands, *rest = branches(Maker("float32"), given([True], "bool"))
    with pytest.raises(fe.ModelError, match=r"takes .*, and is given"):
        fe.read_graph(serialise(describe("IF", operands[:-1], *rest)[0]))
