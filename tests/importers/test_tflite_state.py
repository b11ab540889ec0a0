"""TFLite models that keep state, against one LiteRT interpreter over many calls."""

import platform
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import flowengine as fe
from tests.support import tflite_stateful as models
from tests.support.nets import assert_matches
from tests.support.tflite_cases import Maker, lstm_operands, maker_for, rnn_operands, svdf
from tests.support.tflite_files import (
    Session,
    Subgraph,
    assemble,
    constant,
    describe,
    handle,
    options,
    refusals_of_damaged,
    serialise,
)
from tests.support.tflite_stateful import accumulate, floats, initialised, initialiser

CALLS = 100
SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def noise(types, count=CALLS):
    random = np.random.default_rng(0)

    def array(kind):
        if kind.dtype.kind == "f":
            return random.standard_normal(kind.shape, kind.dtype)
        limits = np.iinfo(kind.dtype)
        return random.integers(limits.min, limits.max, kind.shape, kind.dtype, endpoint=True)

    return [{name: array(kind) for name, kind in types.items()} for _ in range(count)]


def distance(found, expected):
    """The largest difference between two dicts of arrays."""
    assert {n: (x.dtype, x.shape) for n, x in found.items()} == {
        n: (x.dtype, x.shape) for n, x in expected.items()
    }
    return max(np.abs(found[name].astype(float) - x).max() for name, x in expected.items())


def differ(a, b, margin):
    return any(a[name].shape != b[name].shape for name in a) or distance(a, b) > margin


def assert_follows(engine, description, tolerance, peer=None):
    """LiteRT's answers must also depend on the state, by far more than the tolerance."""
    model = engine.load(serialise(description), fallback=False)
    data = serialise(peer or description)
    session, state, feeds = Session(data), model.new_state(), noise(model.inputs)
    remembers = False
    for feed in feeds:
        expected = session.run(feed)
        assert distance(model.run(feed, state=state), expected) <= tolerance
        remembers = remembers or differ(Session(data).run(feed), expected, 5 * tolerance)
    assert remembers
    return state, session


def label(case):
    return f"{case[0]}-{case[1]}"


@pytest.mark.parametrize("case", models.RECURRENT, ids=label)
def test_a_recurrent_operator(engine, case):
    kind, dtype, make = case
    tolerance = 1e-4 if dtype == "float32" else 0
    state, session = assert_follows(engine, describe(kind, *make(maker_for(dtype)))[0], tolerance)
    variables = state.read()
    assert distance(variables, session.read(variables)) <= tolerance


HYBRID = {case[0]: case for case in reversed(models.RECURRENT) if case[1] == "float32"}


@pytest.mark.parametrize("case", HYBRID.values(), ids=label)
def test_a_hybrid_operator_is_the_float_one_with_those_weights(cpu, case):
    hybrid, twin = models.with_byte_weights(case[0], case[2])
    assert_follows(cpu, hybrid, 1e-4, peer=twin)


@pytest.mark.parametrize("kind", ["LSTM", "RNN", "SVDF"])
def test_a_hybrid_operator_is_near_litert_which_rounds_its_activations(cpu, kind):
    assert_follows(cpu, models.with_byte_weights(kind, HYBRID[kind][2])[0], 0.1)


@pytest.mark.parametrize(
    "kind, shape, settings",
    [
        ("LSTM", (2, 5), {"cifg": True, "cell_clip": 0.4}),
        ("LSTM", (2, 5), {"peepholes": True, "projection": True, "projection_clip": 0.1}),
        ("LSTM", (64, 5), {"weight_scale": 0.03, "cell_scale": 2**-9}),
        (SEQUENCE_LSTM, (2, 3, 5), {"weight_scale": 0.03, "cell_scale": 2**-15}),
        (SEQUENCE_LSTM, (1, 40, 5), {}),
    ],
)
def test_an_integer_lstm_gives_the_same_codes(engine, kind, shape, settings):
    """The larger weights make the gates saturate, and the finer scale the cell state."""
    state, session = assert_follows(engine, models.integer_lstm(kind, shape, **settings), 0)
    variables = state.read()
    assert distance(variables, session.read(variables)) == 0


def test_fixed_point_arithmetic_in_every_tiling(any_tiling):
    assert_follows(any_tiling, models.integer_lstm("LSTM", (3, 5), cifg=True), 0)


def test_an_integer_svdf_rounds_as_litert_does_even_in_rare_cases(cpu):
    assert_follows(cpu, describe("SVDF", *svdf(Maker("int8"), 1, batch=5000))[0], 0)


def test_an_integer_lstm_with_a_layer_norm(engine):
    assert_follows(engine, models.integer_lstm("LSTM", (2, 5), layer_norm=True, projection=True), 1)


@pytest.mark.parametrize("make", models.COMPOUND, ids=lambda make: make.__name__)
def test_variables(engine, make):
    assert_follows(engine, make(), 1e-4)


@pytest.mark.parametrize("make", models.INNER_RNNS, ids=lambda make: make.__name__)
def test_a_subgraphs_variable_tensors_start_anew_with_its_operator(engine, make):
    data = serialise(make())
    model, session = engine.load(data, fallback=False), Session(data)
    assert not model.carried
    for feed in noise(model.inputs, 5):
        assert_matches(model.run(feed), session.run(feed))


def test_dtln(engine, model_folder):
    assert_equals_litert(engine, model_folder / "dtln_int8.tflite")


def test_keyword_svdf(engine, model_folder):
    assert_equals_litert(engine, model_folder / "keyword_svdf.tflite")


def test_wake_word(engine, model_folder):
    assert_equals_litert(engine, model_folder / "wake_word_int8.tflite")


def is_quantized(tensor):
    return tensor.quantization is not None and tensor.quantization.scale is not None


def assert_equals_litert(engine, path):
    """Every quantized result is made an output, since a model's own may be nearly constant.

    LiteRT has its default kernels, XNNPACK's. Its others round products differently, by up to 4
    steps in these models, and so do XNNPACK's on other processors than x86.
    """
    description = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    main, description.signatureDefs = description.subgraphs[0], []
    results = [number for op in main.operators for number in op.outputs]
    main.outputs = [n for n in results if is_quantized(main.tensors[n])]
    for number in main.outputs:
        main.tensors[number].name = f"y{number}"
    data = serialise(description)
    model, session = engine.load(data, fallback=False), Session(data, OpResolverType.AUTO)
    state, steps = model.new_state(), 0 if platform.machine() == "x86_64" else 4
    for feed in noise(model.inputs):
        expected = session.run(feed)
        assert distance(model.run(feed, state=state), expected) <= steps
    assert distance(model.run(feed, state=model.new_state()), expected) > 10


def test_a_graph_starts_from_the_initial_values_and_has_the_files_own_ends(cpu):
    data = serialise(models.running_sum())
    graph = fe.read_graph(data)
    [feed] = noise(cpu.load(graph).inputs, 1)
    assert list(graph.inputs) == ["x0"]
    assert_matches(cpu.load(graph).run(feed), Session(data).run(feed))


def test_only_variables_that_change_are_carried(cpu):
    state = cpu.load(serialise(models.running_sum())).new_state()
    assert {name: x.tolist() for name, x in state.read().items()} == {"total": [1, 2, 3]}


def test_a_quantized_state_starts_at_its_zero_point(cpu):
    data = serialise(models.integer_lstm("LSTM", (2, 5)))
    model = cpu.load(data)
    assert [kind.quant for kind in model.carried.values()] == [
        fe.Quant(1 / 128, 3),
        fe.Quant(2**-11),
    ]
    assert distance(model.new_state().read(), Session(data).read(model.carried)) == 0


def test_variables_get_names_of_their_own(cpu):
    main, start = initialised(floats(1)), Subgraph()
    keys = [("x0", ""), ("y0", ""), ("v", ""), ("v", "box"), ("v:next", "")]
    for number, key in enumerate(keys):
        start.assign(start.handle(*key), constant(np.float32([number])))
    description, _ = assemble(
        main.giving(*(accumulate(main, main.handle(*key), 0) for key in keys)), start
    )
    description.subgraphs[0].tensors[main.outputs[0]].name = "out"
    state, _ = assert_follows(cpu, description, 1e-4)
    assert list(state.read()) == ["x0:1", "y0", "v", "box/v", "v:next"]


def test_a_signature_has_its_own_names_and_initialiser(cpu):
    adding, scaling = initialised(floats(2)), initialised(floats(2))
    adding.giving(accumulate(adding, adding.handle("v"), 0))
    scaling.giving(accumulate(scaling, scaling.handle("v"), 0, "MUL"))
    description, _ = assemble(adding, initialiser(v=[1, 2]), scaling)
    description.signatureDefs = [
        schema.SignatureDefT(
            [schema.TensorMapT("v", 0)], [schema.TensorMapT("y", graph.outputs[0])], key, number
        )
        for key, number, graph in [("add", 0, adding), ("scale", 2, scaling)]
    ]
    data = serialise(description)
    for key in "add", "scale":
        model = cpu.load(data, signature=key)
        state, peer = model.new_state(), Interpreter(model_content=data).get_signature_runner(key)
        for feed in noise(model.inputs, 4):
            assert_matches(model.run(feed, state=state), peer(**feed))


@pytest.mark.parametrize("batch", [3, "n"])
@pytest.mark.parametrize("kind", ["LSTM", "SVDF"])
def test_a_state_follows_the_batch(cpu, kind, batch):
    """LiteRT cannot resize it, so it is given a file that is made for the other batch."""

    def made_for(rows):
        m = Maker("float32")
        lstm = lstm_operands(m, (1, 5), 1), [m.y()], options("LSTM", fusedActivationFunction=4)
        operands, *rest = lstm if kind == "LSTM" else svdf(m, 2, batch=1)
        operands = [
            x if not x or x.role == "constant" else replace(x, data=x.data.repeat(rows, 0))
            for x in operands
        ]
        return serialise(describe(kind, operands, *rest)[0])

    model, session = cpu.load(made_for(2), shapes={"x0": (batch, 5)}), Session(made_for(3))
    state = model.new_state()
    for feed in noise({"x0": floats(3, 5).data}, 4):
        assert_matches(model.run(feed, state=state), session.run(feed))


def test_an_open_number_of_steps_leaves_the_state_fixed(cpu):
    data = serialise(models.integer_lstm(SEQUENCE_LSTM, (1, 7, 5)))
    model = cpu.load(data, shapes={"x0": (1, "steps", 5)})
    assert [kind.shape for kind in model.carried.values()] == [(1, 8), (1, 8)]
    state, x = model.new_state(), Maker("int8").x(1, 7, 5).data
    parts = [model.run({"x0": part}, state=state)["y0"] for part in np.split(x, [2, 3], 1)]
    assert distance({"y0": np.concatenate(parts, 1)}, Session(data).run({"x0": x})) == 0


def test_a_variable_that_is_assigned_first_needs_no_initial_value(cpu):
    main = Subgraph(floats(2))
    main.assign(v := main.handle("v"), 0).giving(accumulate(main, v, 0))
    model = cpu.load(serialise(assemble(main)[0]))
    [y] = model.run({"x0": np.float32([1, 2])}, state=model.new_state()).values()
    assert y.tolist() == [2, 4]


def never_assigned():
    main = Subgraph(floats(1))
    return [main.giving(accumulate(main, main.handle("v"), 0))]


def no_handle():
    main = Subgraph(floats(1))
    return [main.giving(main.one("READ_VARIABLE", 0))]


def assigned(value):
    main = initialised(value)
    return main.assign(main.handle("v"), 0).giving(
        main.one("NEG", constant(np.float32(1)))
    ), initialiser(v=[1])


def used_too_soon():
    main = Subgraph(floats(1))
    main.assign(main.handle("v"), 0).add(
        "CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1)
    )
    return main.giving(main.one("NEG", 0)), initialiser(v=[1])


def chosen_by_data():
    main, sides = initialised(Maker("bool").x(1)), [Subgraph(), Subgraph()]
    table = options("If", thenSubgraphIndex=2, elseSubgraphIndex=3)
    [chosen] = main.add("IF", [0], [handle()], table)
    sides = [side.giving(side.handle(name)) for side, name in zip(sides, "ab", strict=True)]
    return main.giving(main.one("READ_VARIABLE", chosen)), initialiser(a=[1], b=[2]), *sides


def random_start():
    start, main = Subgraph(), initialised(floats(1))
    start.assign(
        start.handle("v"), start.one("RANDOM_UNIFORM", constant([1]), table=options("Random"))
    )
    return main.giving(accumulate(main, main.handle("v"), 0)), start


def too_large():
    *operands, state = rnn_operands(m := Maker("float32"))
    state.fields["shape"] = [2**30] * 3
    return one_operator("RNN", [m.x(3, 5), *operands, state], [m.y()], options("RNN"))


def one_operator(kind, *description):
    main = Subgraph()
    return [main.giving(*main.add(kind, *description))]


@pytest.mark.parametrize(
    "subgraphs, error, words",
    [
        (never_assigned(), fe.ModelError, "'v' is read before anything assigns it"),
        (too_large(), fe.FlowError, "a variable's size in bytes"),
        (no_handle(), fe.ModelError, r"\(READ_VARIABLE\): its first operand is no handle"),
        (assigned(Maker("int32").x(1)), fe.ModelError, "'v' holds float32, and is given int32"),
        (assigned(floats(1, 1)), fe.UnsupportedError, r"'v' changes from float32\(1,?\) to"),
        (used_too_soon(), fe.UnsupportedError, "'v' is used before its CALL_ONCE"),
        (chosen_by_data(), fe.UnsupportedError, "refers to both 'a' and 'b'"),
        (random_start(), fe.UnsupportedError, "initial value of variable 'v' cannot be computed"),
        (one_operator("SVDF", *svdf(Maker("float32"), 4)), fe.ModelError, "rank 4 does not divide"),
        (one_operator("SVDF", *svdf(Maker("int8"), 2, 4)), fe.UnsupportedError, "must have RELU"),
    ],
)
def test_what_cannot_be_carried_is_refused(cpu, subgraphs, error, words):
    with pytest.raises(error, match=words):
        cpu.load(serialise(assemble(*subgraphs)[0]))


def test_a_damaged_file_gives_a_graph_or_a_flow_error():
    descriptions = *(make() for make in models.COMPOUND), models.integer_lstm("LSTM", (2, 5))
    assert refusals_of_damaged(descriptions, 40) > 40
