"""`Graph.call`: a called model gives what ONNX Runtime or LiteRT gives for it alone."""

import itertools

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import flowengine as fe
from benchmarks import pipeline
from flowengine import layers
from flowengine.ops.control import Loop
from flowengine.testing import SimulatedDevice
from tests.support.nets import Net, assert_matches, chain, parsed, peer, ramp
from tests.support.tflite_cases import Maker
from tests.support.tflite_files import describe, serialise
from tests.support.virtual import computing


def calling(source, feed, is_open=True, **options):
    """A graph that only calls. With `is_open`, the first axis of each input is open."""
    graph = fe.Graph()
    inputs = {
        name: graph.input(name, (f"{name} rows", *x.shape[1:]) if is_open else x.shape, x.dtype)
        for name, x in feed.items()
    }
    for name, y in graph.call(source, inputs, **options).items():
        graph.output(name, y)
    return graph


def has_loop(graph):
    return any(isinstance(workload.op, Loop) for workload in graph.workloads)


BRANCHES_AND_LOOPS = parsed(
    "(float[n, m] x) => (float[n, m] doubled, float[k] grown, int64[2, j] found)",
    """
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    doubled = If(positive) <
        then_branch = a () => (float[n, m] y) { y = Add(x, x) },
        else_branch = b () => (float[n, m] z) { z = Neg(x) }>
    flat = Reshape(x, all)
    grown = Loop(rounds, , flat) <
      body = c (int64 i, bool on, float[s] old) => (bool go, float[t] new) {
        go = Identity(on)
        new = Concat<axis = 0>(old, flat)
    }>
    large = Greater(x, zero)
    found = NonZero(large)
    """,
    zero=np.float32(0),
    all=[-1],
    rounds=np.int64(40),
)


@pytest.mark.parametrize("as_graph", [False, True])
def test_two_calls_keep_their_branches_loops_and_sizes_apart(engine, as_graph):
    source = fe.read_graph(BRANCHES_AND_LOOPS) if as_graph else BRANCHES_AND_LOOPS
    graph = fe.Graph()
    x = graph.input("x", ("m", "n"))  # the model's own names, the other way round
    for number, operand in enumerate([x, -layers.concat([x, x], 0)]):
        for name, y in graph.call(source, operand).items():
            graph.output(f"{name}{number}", y)
    model = engine.load(graph)
    for data in (ramp(2, 3), -ramp(5, 1)):
        expected = {
            f"{name}{number}": y
            for number, given in enumerate([data, -np.concatenate([data, data])])
            for name, y in peer(BRANCHES_AND_LOOPS, {"x": given}).items()
        }
        assert_matches(model.run(data), expected)


def test_a_call_within_a_call_has_both_prefixes(cpu):
    source, feed = chain(layers=1)
    graph = calling(calling(source, feed, name="inner"), feed, name="outer")
    outputs = cpu.load(graph, outputs=["outer/inner/layer0/dense:0"]).run(feed)
    [expected] = peer(source, feed).values()
    np.testing.assert_allclose(np.tanh(*outputs.values()), expected, atol=1e-6)


@pytest.mark.parametrize("pattern", ["{}", "{}/*"])
def test_pins_place_each_model(both, tmp_path, pattern):
    source, feed = chain()
    onnx.save(source, tmp_path / "net.onnx")
    graph = fe.Graph()
    y = graph.input("x", ("rows", 16))
    for _ in range(2):
        [y] = graph.call(tmp_path / "net.onnx", y).values()
    graph.output("y", y)
    pins = {pattern.format("net"): "opencl", pattern.format("net_2"): "cpu"}
    model = both.load(graph, pins=pins)
    workloads = model.plan({"x": (4, 16)}).to_dict()["workloads"]
    places = {(each["name"].partition("/")[0], each["device"]) for each in workloads}
    assert places == {("net", "opencl"), ("net_2", "cpu")}
    [once] = peer(source, feed).values()
    assert_matches(model.run(feed), {"y": next(iter(peer(source, {"x": once}).values()))})


def test_a_file_is_read_when_it_is_called(cpu, tmp_path):
    path, graphs, x = tmp_path / "scale.onnx", [], ramp(4096)
    for factor in (2, 3):
        source = parsed("(float[4096] x) => (float[4096] y)", "y = Mul(x, w)", w=x * factor)
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(source, path, save_as_external_data=True, location="weights")
        graphs.append(calling(path, {"x": x}, is_open=False))
    for factor, graph in zip((2, 3), graphs, strict=True):
        assert_matches(cpu.load(graph).run(x), {"y": x * x * factor})


def test_optional_inputs_and_constants(cpu):
    source = parsed("(float[n] x, float[1] w) => (float[n] y)", "y = Mul(x, w)", w=np.float32([2]))
    graph = fe.Graph()
    x, w = graph.input("x", [3]), graph.input("w", [1])
    for name, more in {"default": {}, "given": {"w": w}, "constant": {"w": [7]}}.items():
        graph.output(name, graph.call(source, {"x": x, **more})["y"])
    outputs = cpu.load(graph).run({"x": [1, 2, 3], "w": [5]})
    assert [y.tolist() for y in outputs.values()] == [[2, 4, 6], [5, 10, 15], [7, 14, 21]]


def test_a_rank_that_follows_from_an_open_extent_is_checked(cpu):
    source = parsed("(float[n, 3] x) => (float[] y)", "y = Squeeze(x)")
    model = cpu.load(calling(source, {"x": ramp(2, 3)}))
    assert_matches(model.run(ramp(2, 3)), {"y": ramp(2, 3)})
    with pytest.raises(fe.InputError, match="change a rank"):
        model.run(ramp(1, 3))
    fixed = cpu.load(calling(source, {"x": ramp(1, 3)}, is_open=False))
    assert fixed.run(ramp(1, 3))["y"].shape == (3,)


@pytest.mark.parametrize("name", ["dtln_int8", "wake_word_int8"])
def test_each_call_of_a_stateful_model_has_a_state_of_its_own(cpu, model_folder, name):
    path = model_folder / f"{name}.tflite"
    alone = cpu.load(path)
    [(key, kind)] = alone.inputs.items()
    inner = calling(path, {key: np.zeros(kind.shape, kind.dtype)}, is_open=False)
    graph = fe.Graph()
    for each, source in {"a": path, "b": inner}.items():
        [y] = graph.call(source, graph.input(each, kind.shape, kind.dtype), name=each).values()
        graph.output(each + " out", y)
    model = cpu.load(graph)
    assert (list(model.inputs), list(model.outputs)) == (["a", "b"], ["a out", "b out"])
    state, own = model.new_state(), {each: alone.new_state() for each in "ab"}
    for pair in np.random.default_rng(0).integers(-128, 127, (4, 2, *kind.shape), "int8"):
        outputs = model.run(dict(zip("ab", pair, strict=True)), state=state)
        for each, x in zip("ab", pair, strict=True):
            [expected] = alone.run(x, state=own[each]).values()
            np.testing.assert_array_equal(outputs[f"{each} out"], expected)
    for variable, expected in own["a"].read().items():
        np.testing.assert_array_equal(state.read()[f"a/{variable}"], expected)
    with pytest.raises(fe.UnsupportedError, match="cannot be batched: it keeps one state"):
        calling(path, {key: np.zeros(kind.shape, kind.dtype)}, batched=True)


def convolutions(net):
    x = net.Conv(net.input([1, 3, 6, 6]), net.weights(4, 3, 3, 3), pads=[1] * 4)
    gate = net.Sigmoid(net.GlobalAveragePool(x))
    x = net.MaxPool(net.Concat(net.Mul(x, gate), x, axis=1), kernel_shape=[2, 2])
    x = net.Resize(x, "", [1.0, 1, 2, 2], mode="linear")
    return [net.Softmax(net.Gemm(net.Reshape(x, [1, -1]), net.weights(800, 5) / 99))]


def attention(net):
    """The heads are on the first axis, and a token of constants is put in front."""
    x = net.Gather(net.weights(9, 8), net.input([1, 5], "int64", values=[1, 8, 0, 3, 3]))
    x = net.LayerNormalization(net.Concat(net.weights(1, 1, 8), x, axis=1), net.weights(8))
    heads = net.Transpose(net.Reshape(x, [6, 2, 4]), perm=[1, 0, 2])
    scores = net.Add(net.MatMul(heads, net.Transpose(heads, perm=[0, 2, 1])), net.weights(2, 6, 6))
    return [net.Gather(net.MatMul(net.Softmax(scores), heads), 1, axis=0)]


def across_the_first_axis(net):
    """None of these would be right if the batch axis were only made longer."""
    x = net.Reshape(net.input([1, 12]), [3, 4])
    return [
        net.ReduceSum(x, keepdims=0),
        net.Softmax(x, axis=0),
        net.Softmax(net.Reshape(x, [12])),
        net.MatMul(net.weights(2, 3), x),
        net.Slice(x, [2], [-9], [0], [-1]),
        net.Slice(x, [1], [3], [1]),
        net.Pad(x, [1, 0, 0, 2]),
        net.Concat(x, x, axis=0),
        net.Add("x0", net.weights(3, 12)),
        net.Expand("x0", [2, 1, 12]),
        net.Sub(x, net.ReduceMax(x, keepdims=0)),
        net.Shape(x),
    ]


def two_inputs(net):
    return [net.Mul(net.input([1, 4]), net.input([("batch", 1), 1]))]


def with_a_branch(net):
    x = net.input([1, 4])
    then, otherwise = (
        onnx.parser.parse_graph(f"{kind} () => (float[1, 4] y) {{ y = {kind}(x0) }}")
        for kind in ("Exp", "Neg")
    )
    is_positive = net.Greater(net.ReduceSum(x), 0.0)
    return [net.If(is_positive, then_branch=then, else_branch=otherwise)]


def with_a_scatter(net):
    return [net.ScatterElements(net.input([1, 4]), [[2]], [[9.0]], axis=1)]


LOOPED = [with_a_branch, with_a_scatter]


@pytest.mark.parametrize(
    "build", [convolutions, attention, across_the_first_axis, two_inputs, *LOOPED]
)
def test_each_row_gives_what_it_gives_alone(engine, cpu, build):
    net = Net()
    source = net.model(*build(net))
    graph = calling(source, net.feed, batched=True)
    assert has_loop(graph) == (build in LOOPED)
    rows = [
        {name: net.random.permuted(x * sign) for name, x in net.feed.items()} for sign in (1, -1, 1)
    ]
    alone = [peer(source, row) for row in rows]
    expected = {
        name: (np.concatenate if y.shape[:1] == (1,) else np.stack)([each[name] for each in alone])
        for name, y in alone[0].items()
    }
    feed = {name: np.concatenate([row[name] for row in rows]) for name in net.feed}
    model = engine.load(graph)
    for count in (3, 0, 1):
        given, wanted = ({k: x[:count] for k, x in each.items()} for each in (feed, expected))
        assert_matches(model.run(given), wanted)
        fixed = cpu.load(calling(source, given, is_open=False, batched=True))
        assert_matches(fixed.run(given), wanted)


def test_a_function_is_called_for_each_row_even_if_its_operands_are_shared(cpu):
    inner, counter = fe.Graph(), itertools.count()
    x = inner.input("x", (1, 2))
    number = layers.custom(
        lambda _: np.float32([next(counter)]), [inner.constant(0)], fe.TensorType.of([1])
    )
    inner.output("y", x + number)
    zeros = np.zeros((3, 2), "float32")
    model = cpu.load(calling(inner, {"x": zeros}, batched=True))
    assert model.run(zeros)["y"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_rows_share_an_input_that_has_just_one_and_must_agree_in_number(cpu):
    net = Net()
    source, graph = net.model(*two_inputs(net)), fe.Graph()
    x, one, many = (
        graph.input(n, s) for n, s in [("x", ("n", 4)), ("one", (1, 1)), ("many", ("m", 1))]
    )
    for name, y in {"one": one, "many": many}.items():
        graph.output(f"by {name}", *graph.call(source, {"x0": x, "x1": y}, batched=True).values())
    model, feed = cpu.load(graph), {"x": ramp(3, 4), "one": [[2]], "many": ramp(3, 1)}
    assert_matches(model.run(feed), {"by one": ramp(3, 4) * 2, "by many": ramp(3, 4) * ramp(3, 1)})
    with pytest.raises(fe.InputError, match="do not fit node 'model_2/check'"):
        model.run(feed | {"many": ramp(1, 1)})


@pytest.mark.parametrize(
    "name", ["mobilenet_v1_025_224_f32", "resnet8_cifar_f32", "deeplabv3_257_f32"]
)
def test_a_real_file_in_a_batch(cpu, model_folder, name):
    path = model_folder / f"{name}.tflite"
    [(key, x)] = np.load(path.with_suffix(".npz")).items()
    rows = np.concatenate([x, x[:, ::-1]])
    graph = calling(path, {key: rows}, batched=True)
    assert not has_loop(graph)
    [found] = cpu.load(graph).run(rows).values()
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for row, y in zip(rows, found, strict=True):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[None])
        interpreter.invoke()
        [expected] = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        assert_matches({"y": y}, {"y": expected}, 1e-4)


def test_the_pipeline_gives_the_labels_of_one_written_by_hand(cpu, model_folder):
    model, by_hand = cpu.load(pipeline.one_graph(model_folder)), pipeline.ByHand(model_folder, 1)
    frames = pipeline.frames(model_folder)
    labels = {name: model.run(frame)["labels"].tolist() for name, frame in frames.items()}
    assert labels == {name: by_hand(frame) for name, frame in frames.items()}
    assert (labels["cat"], labels["background"]) == ([286], [])
    assert len(labels["portrait"]) > 1


def test_rows_from_data_on_a_simulated_device():
    net = Net()
    source, graph = net.model(*with_a_scatter(net)), fe.Graph()
    x = graph.input("x", (3, 4))
    rows = layers.compress(x, layers.reduce_min(x, 1) > 0)
    graph.output("y", *graph.call(source, rows, batched=True).values())
    with fe.Engine([SimulatedDevice("npu", seconds=0)]) as engine:
        model = engine.load(graph)
        assert model.run(np.arange(12.0, dtype="float32").reshape(3, 4))["y"].tolist() == [
            [4, 5, 9, 7],
            [8, 9, 9, 11],
        ]
        assert model.run(np.zeros((3, 4), "float32"))["y"].shape == (0, 4)


async def test_each_model_goes_to_the_device_that_is_faster_for_it(autojump_clock):
    source, feed = chain(rows=1)
    graph = fe.Graph()
    [y] = graph.call(source, graph.input("x", (1, 16)), name="first").values()
    rows = layers.compress(y, layers.reduce_max(y, 1) > -2)
    graph.output("y", *graph.call(source, rows, name="second", batched=True).values())

    def good_at(name):
        return SimulatedDevice(name, seconds=lambda w: 0.001 if w.name.startswith(name) else 0.1)

    async with fe.AsyncEngine([good_at("first"), good_at("second")]) as engine:
        model = await engine.load(graph)
        with engine.trace(per_workload=True) as trace:
            for _ in range(3):
                await model.run(feed)
    places = {(s.name.partition("/")[0], s.device) for s in computing(trace) if "/layer" in s.name}
    assert places == {("first", "first"), ("second", "second")}


def codes_model():
    maker = Maker("uint8")
    return serialise(describe("RELU", [maker.x(1, 4)], [maker.y()])[0])


NEGATES = parsed("(float[1, 4] x) => (float[1, 4] y)", "y = Neg(x)")
FINDS = parsed("(float[1, 4] x) => (int64[2, n] y)", "y = NonZero(x)")
LISTS = parsed("(float[1, 4] x) => (seq(float[1, 4]) y)", "y = SequenceConstruct(x)")


@pytest.mark.parametrize(
    "source, declared, options, message",
    [
        (NEGATES, {"shape": ("n", 4)}, {}, r"shape \(1, 4\), got \(n, 4\): pass batched=True"),
        (NEGATES, {"shape": (1, "n")}, {}, "fix the open axes first"),
        (NEGATES, {"shape": (4,)}, {}, r"input 'x' must have shape \(1, 4\), got \(4\)"),
        (NEGATES, {"shape": (3, 5)}, {"batched": True}, r"\(1, 4\), got \(3, 5\)$"),
        (NEGATES, {"dtype": "uint8"}, {}, "must be float32.*layers.cast"),
        (NEGATES, {"dtype": "int8", "quant": fe.Quant(2)}, {}, "layers.dequantize"),
        (codes_model(), {}, {}, "layers.quantize"),
        (codes_model(), {"dtype": "uint8", "quant": fe.Quant(77)}, {}, "layers.quantize"),
        (NEGATES, {}, {"name": "taken"}, "already has a node of that name"),
        ("missing.onnx", {}, {}, "call 'missing': cannot read model"),
        (FINDS, {"shape": ("n", 4)}, {"batched": True}, "cannot be batched: data decides.*'y'"),
        (LISTS, {}, {}, "its output 'y' is .* only tensors"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_refused_call_says_why_and_changes_nothing(source, declared, options, message):
    graph = fe.Graph()
    x = graph.input("x", **{"shape": (1, 4), **declared})
    layers.reshape(x, [-1], name="taken")
    before = graph.workloads, list(graph.node_names), dict(graph.tensors)
    with pytest.raises((fe.ModelError, fe.UnsupportedError), match=message):
        graph.call(source, x, **options)
    assert (graph.workloads, graph.node_names, graph.tensors) == before


def test_wrong_names_and_graphs_are_refused():
    graph = fe.Graph()
    x = graph.input("x", (1, 4))
    for source, inputs, message in [
        (NEGATES, {"y": x}, "'x'"),
        (NEGATES, fe.Graph().input("x", (1, 4)), "another graph"),
        (NEGATES, [x], "not a list"),
        (graph, x, "cannot call itself"),
    ]:
        with pytest.raises(fe.ModelError, match=message):
            graph.call(source, inputs)
