"""What an ONNX file may hold, what is refused in it, and the standard backend interface."""

import sys
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import flowengine as fe
from flowengine import onnx_backend
from flowengine.cli.app import main
from tests.importers.test_onnx_control import Nest, function, node, with_functions
from tests.support.nets import Net, assert_matches, chain, peer

WEIGHTS = np.arange(6, dtype="float32")
PLACES = ["initializer", "constant", "branch", "branch constant", "dead branch", "function"]


def info(name, code=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, code, shape)


def model_of(nodes, initializers=(), inputs=None, outputs=None, opset=21, **options):
    inputs = [info("flag", TensorProto.BOOL, [])] if inputs is None else inputs
    outputs = outputs or [onnx.ValueInfoProto(name="y")]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers, **options)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def placed(place, nodes, initializers=()):
    """A model that gives the nodes' tensor t, with them in one of its parts, if `flag` is true."""
    if place == "top":
        return model_of([*nodes, node("Identity", ["t"])], initializers)
    condition, before = "flag", []
    if place == "function":  # called in a branch, whose errors might otherwise wait for a run
        called = function("F", nodes, [], ["t"])
        return with_functions(placed("branch", [node("F", [], "t", domain="local")]), called)
    if place == "dead branch":
        condition = "never"
        before = [node("Constant", [], condition, value=numpy_helper.from_array(np.array(False)))]
    zeros = node("Constant", [], "z", value_floats=[0.0])
    then = helper.make_graph(nodes, "then", [], [info("t")], initializers)
    otherwise = helper.make_graph([zeros], "else", [], [info("z")])
    return model_of([*before, node("If", [condition], then_branch=then, else_branch=otherwise)])


def holding(tensor, place="initializer"):
    if place in ("constant", "branch constant", "function"):
        nodes, initializers = [node("Constant", [], "t", value=tensor)], []
    else:
        nodes, initializers = [node("Identity", [tensor.name], "t")], [tensor]
    top = place in ("initializer", "constant")
    return placed("top" if top else place.removesuffix(" constant"), nodes, initializers)


# External data


def external(location, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[6])
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.fixture
def folder(tmp_path):
    """Holds w.bin, with 8 bytes before the weights. The folder around it holds secret.bin."""
    (tmp_path / "model/parts").mkdir(parents=True)
    (tmp_path / "model/w.bin").write_bytes(bytes(8) + WEIGHTS.tobytes())
    (tmp_path / "secret.bin").write_bytes(WEIGHTS.tobytes())
    return tmp_path / "model"


def saved(folder, source, name="model.onnx"):
    (folder / name).write_bytes(source.SerializeToString())
    return folder / name


@pytest.mark.parametrize("place", [place for place in PLACES if place != "dead branch"])
def test_external_data_is_read_wherever_its_tensor_is(cpu, folder, place):
    path = saved(folder, holding(external("w.bin", offset=8, length=24), place))
    model = cpu.load(path)
    (folder / "w.bin").write_bytes(b"")
    assert_matches(model.run(True), {"y": WEIGHTS})


@pytest.mark.parametrize("is_one_file", [False, True])
def test_a_model_that_onnx_saved_in_pieces(cpu, folder, monkeypatch, is_one_file):
    source, feed = chain()
    expected = peer(source, feed)
    options = {"all_tensors_to_one_file": is_one_file, "size_threshold": 0}
    onnx.save(source, folder / "model.onnx", save_as_external_data=True, **options)
    monkeypatch.chdir(folder)
    assert_matches(cpu.load("model.onnx").run(feed), expected)


@pytest.mark.parametrize("location", ["parts/link.bin", "./parts/../w.bin"])
def test_paths_and_links_within_the_folder(cpu, folder, location):
    (folder / "parts/link.bin").symlink_to("../w.bin")
    (folder.parent / "alias").symlink_to(folder)
    saved(folder, holding(external(location, offset=8)))
    assert_matches(cpu.load(folder.parent / "alias/model.onnx").run(True), {"y": WEIGHTS})


def test_a_hub_cache_links_the_model_and_its_data_into_one_folder(cpu, folder):
    snapshot = folder.parent / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../model/blob")
    (snapshot / "model.data").symlink_to("../../model/w.bin")
    (snapshot / "other.data").symlink_to("../../secret.bin")
    saved(folder, holding(external("model.data", offset=8)), "blob")
    assert_matches(cpu.load(snapshot / "model.onnx").run(True), {"y": WEIGHTS})
    for location in ("other.data", "../../model/w.bin"):
        saved(folder, holding(external(location)), "blob")
        with pytest.raises(fe.ModelError, match="outside the model's folder"):
            cpu.load(snapshot / "model.onnx")


@pytest.mark.parametrize(
    "location",
    [
        "../secret.bin",
        "parts/../../secret.bin",
        "../absent.bin",
        "../model2/w.bin",
        "{outer}/secret.bin",
        "{outer}/model/w.bin",
        "link.bin",
        "up/secret.bin",
    ],
)
def test_external_data_must_stay_in_the_folder(cpu, folder, location):
    (folder / "link.bin").symlink_to("../secret.bin")
    (folder / "up").symlink_to("..")
    path = saved(folder, holding(external(location.format(outer=folder.parent))))
    with pytest.raises(fe.ModelError, match=r"'w'.*outside the model's folder"):
        cpu.load(path)


@pytest.mark.parametrize(
    "location, entries, words",
    [
        ("parts", {}, "'parts' is missing"),
        ("", {}, "'' is missing"),
        ("circle", {}, "'circle'"),
        pytest.param("n" * 5000, {}, "nnn", id="too long"),
        ("w\0.bin", {}, "null"),
        ("w.bin", {"offset": 12}, "bytes 12 to 36 of 'w.bin', which has 32"),
        ("w.bin", {"offset": 10**30}, "which has 32"),
        ("w.bin", {"offset": -4}, "negative"),
        ("w.bin", {"length": -1}, "negative"),
        ("w.bin", {"offset": "eight"}, "'eight'"),
        ("w.bin", {"length": 20}, "takes 24 bytes, but it has 20"),
        ("w.bin", {"length": 28}, "takes 24 bytes, but it has 28"),
    ],
)
def test_a_bad_piece_is_named(cpu, folder, location, entries, words):
    (folder / "circle").symlink_to("circle")
    with pytest.raises(fe.ModelError, match=f"'w'.*{words}"):
        cpu.load(saved(folder, holding(external(location, **entries))))


@pytest.mark.parametrize("place", PLACES)
def test_a_missing_piece_is_named_at_load(cpu, folder, place):
    with pytest.raises(fe.ModelError, match=r"'w'.*'absent\.bin' is missing"):
        cpu.load(saved(folder, holding(external("absent.bin"), place)))


def test_external_data_needs_a_path(cpu, folder, monkeypatch):
    monkeypatch.chdir(folder)
    source = holding(external("w.bin"))
    for given in (source, source.SerializeToString()):
        with pytest.raises(fe.ModelError, match="load the model by its path"):
            cpu.load(given)


# Damaged tensors and graphs


@pytest.mark.parametrize(
    "code, dims, data",
    [
        ("FLOAT", [6], {"raw_data": bytes(20)}),
        ("FLOAT", [6], {"raw_data": bytes(25)}),
        ("FLOAT", [6], {"float_data": [1] * 5}),
        ("FLOAT", [6], {"int64_data": [1] * 6}),
        ("FLOAT", [6], {}),
        ("FLOAT", [-1], {"float_data": [1] * 6}),
        ("FLOAT", [2**40, 2**40], {"raw_data": b""}),
        ("FLOAT16", [2], {"int32_data": [1] * 3}),
        ("INT4", [5], {"raw_data": bytes(2)}),
        ("INT4", [5], {"raw_data": bytes(5)}),
        ("INT4", [5], {"int32_data": [1] * 2}),
        ("INT4", [5], {"int32_data": [1] * 5}),
        ("UNDEFINED", [1], {"raw_data": bytes(4)}),
    ],
    ids=str,
)
def test_data_must_match_its_shape(cpu, code, dims, data):
    with pytest.raises(fe.ModelError, match="tensor 'w'"):
        cpu.load(
            holding(TensorProto(name="w", data_type=getattr(TensorProto, code), dims=dims, **data))
        )


@pytest.mark.parametrize("place", PLACES)
def test_a_damaged_tensor_is_found_wherever_it_is(cpu, place):
    with pytest.raises(fe.ModelError, match=r"'w'.*takes 24 bytes"):
        cpu.load(
            holding(
                TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[6], raw_data=b"1"), place
            )
        )


ONE = node("Constant", [], "t", value_floats=[1.0])
BROKEN = {
    "cycle: '[ut]' -> '[ut]'": [node("Neg", ["u"], "t"), node("Neg", ["t"], "u")],
    "cycle: 't'": [node("Neg", ["t"], "t")],
    r"'t' \(Neg\): nothing produces tensor 'ghost'": [node("Neg", ["ghost"], "t")],
    "nothing produces tensor 't'": [node("Constant", [], "u", value_floats=[1.0])],
    "'t' is defined twice": [ONE, ONE],
}


@pytest.mark.parametrize("words", BROKEN)
@pytest.mark.parametrize("place", ["top", "branch", "dead branch", "function"])
def test_a_broken_graph_is_found_wherever_it_is(cpu, place, words):
    with pytest.raises(fe.ModelError, match=words):
        cpu.load(placed(place, BROKEN[words]))


def test_a_branch_that_reads_its_own_result_is_a_cycle(cpu):
    with pytest.raises(fe.ModelError, match="cycle"):
        cpu.load(placed("branch", [node("Neg", ["y"], "t")]))


def test_a_function_does_not_see_its_callers_tensors(cpu):
    with pytest.raises(fe.ModelError, match="nothing produces tensor 'flag'"):
        cpu.load(placed("function", [node("Cast", ["flag"], "t", to=TensorProto.FLOAT)]))


@pytest.mark.parametrize("place", ["top", "branch", "function"])
def test_nodes_may_be_out_of_order(cpu, place):
    nodes = [node("Neg", ["u"], "t"), node("Constant", [], "u", value_floats=[2.0])]
    assert_matches(cpu.load(placed(place, nodes)).run(True), {"y": np.float32([-2])})


# Types

TEXT = helper.make_tensor("w", TensorProto.STRING, [1], [b"a"])
X = info("x", shape=[2])
UNSUPPORTED = {
    "complex cast": model_of([node("Cast", ["x"], to=TensorProto.COMPLEX64)], [], [X]),
    "complex input": model_of(
        [node("Identity", ["x"])], [], [info("x", TensorProto.COMPLEX64, [1])]
    ),
}


@pytest.mark.parametrize("case", UNSUPPORTED)
def test_an_unsupported_type_is_named(cpu, case):
    with pytest.raises(fe.UnsupportedError, match=case.split()[0]):
        cpu.load(UNSUPPORTED[case])


def test_strings_in_a_branch_that_cannot_be_taken_do_no_harm(cpu):
    assert_matches(cpu.load(holding(TEXT, "dead branch")).run(True), {"y": np.float32([0])})


def sparse_model(places, values=(5, 7), as_constant=False):
    parts = (
        numpy_helper.from_array(np.float32(values), "w"),
        numpy_helper.from_array(np.array(places)),
    )
    sparse = helper.make_sparse_tensor(*parts, [2, 3])
    if as_constant:
        return model_of([node("Constant", [], sparse_value=sparse)])
    return model_of([node("Identity", ["w"])], sparse_initializer=[sparse])


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("as_constant", [False, True])
def test_sparse_tensors(cpu, places, as_constant):
    outputs = cpu.load(sparse_model(places, as_constant=as_constant)).run(True)
    assert_matches(outputs, {"y": np.float32([[0, 5, 0], [0, 0, 7]])})


@pytest.mark.parametrize(
    "places, values",
    [
        ([1, 6], [5, 7]),
        ([-1, 2], [5, 7]),
        ([[0, 3], [1, 0]], [5, 7]),
        ([[0], [1]], [5, 7]),
        ([1.0, 2.0], [5, 7]),
        ([1, 2], [5]),
        ([1], [5, 7]),
    ],
    ids=str,
)
def test_a_bad_sparse_tensor(cpu, places, values):
    with pytest.raises(fe.ModelError, match="sparse tensor 'w'"):
        cpu.load(sparse_model(places, values))


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"]


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("is_raw", [False, True])
def test_narrow_types_as_inputs_weights_and_outputs(cpu, name, is_raw):
    dtype = np.dtype(getattr(ml_dtypes, name))
    code, numbers = helper.np_dtype_to_tensor_dtype(dtype), np.float32([0, 1, 2, 3, 6])
    narrow = numbers.astype(dtype)
    weights = helper.make_tensor("w", code, [5], narrow)
    nodes = [
        node("Cast", ["x"], "wide", to=TensorProto.FLOAT),
        node("Cast", ["wide"], "again", to=code),
        node("Identity", ["w"], "stored"),
    ]
    outputs = [onnx.ValueInfoProto(name=each.output[0]) for each in nodes]
    weights = numpy_helper.from_array(narrow, "w") if is_raw else weights
    model = cpu.load(model_of(nodes, [weights], [info("x", code, ["n"])], outputs, 23))
    assert model.inputs["x"].dtype == model.outputs["again"].dtype == dtype
    for given in (narrow, [0, 1, 2, 3, 6]):
        assert_matches(model.run(given), {"wide": numbers, "again": narrow, "stored": narrow})
    with pytest.raises(fe.InputError, match=f"dtype {name}"):
        model.run(numbers)


@pytest.mark.parametrize(
    "name, value",
    [("int4", 8), ("uint4", -1), ("int4", 0.5), ("float8_e4m3fn", 1e3), ("float4_e2m1fn", np.nan)],
)
def test_a_python_number_that_a_narrow_type_cannot_hold(cpu, name, value):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, name)))
    model = cpu.load(model_of([node("Identity", ["x"])], [], [info("x", code, [1])], opset=23))
    with pytest.raises(fe.InputError, match=name):
        model.run([value])


def test_arithmetic_in_bfloat16(engine):
    net = Net()
    x, w = net.input([3, 8], "bfloat16"), net.weights(8, 4).astype("bfloat16")
    y = net.MatMul(x, w)
    exact = net.feed[x].astype(float) @ w.astype(float)
    assert_matches(engine.load(net.model(y)).run(net.feed), {y: exact.astype("bfloat16")})


def test_float64_and_int64_keep_all_their_bits(engine):
    net = Net()
    x, n = net.input([3, 8], "float64"), net.input([2], "int64", values=[2**62 + 1, -(2**53) - 1])
    y = net.Softmax(net.MatMul(x, net.random.standard_normal((8, 4))))
    source = net.model(y, net.Add(n, 2))
    assert_matches(engine.load(source).run(net.feed), peer(source, net.feed), 1e-14)


@pytest.mark.parametrize(
    "line, code, words",
    [
        ("run m.onnx --devices cpu -o y.npz", 0, "bfloat16(64), min nan"),
        ("compare m.onnx --devices cpu,reference", 1, "NaN"),
    ],
)
def test_commands_take_bfloat16(tmp_path, monkeypatch, capsys, line, code, words):
    net = Net()
    saved(tmp_path, net.model(net.Sqrt(net.input([64], "bfloat16"))), "m.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["flowengine", *line.split()])
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == code and words in capsys.readouterr().out
    if "-o" in line:
        assert np.load("y.npz")["sqrt0:0"].dtype == "float32"


# ai.onnx.ml

ML = {"domain": "ai.onnx.ml"}
TREE = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.1, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
LEAVES = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [0.25, 0.75]}
LINEAR = {"coefficients": np.linspace(-1, 1, 9).tolist(), "intercepts": [0.1, 0.2, -0.3]}
CLASSIC = {
    "Scaler": {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 1.0]},
    "Imputer": {"imputed_value_floats": [4.0], "replaced_value_float": 0.0},
    "Normalizer": {"norm": "L2"},
    "LinearRegressor": {"targets": 3, **LINEAR},
    "LinearClassifier": {"classlabels_ints": [7, 8, 9], "post_transform": "SOFTMAX", **LINEAR},
    "TreeEnsembleRegressor": {
        "n_targets": 1,
        **TREE,
        **{f"target_{k}": v for k, v in LEAVES.items()},
    },
}


def classic(net, *outputs):
    source = net.model(*outputs)
    source.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return source


@pytest.mark.parametrize("operator", CLASSIC)
def test_a_classic_operator_runs_in_kernels_among_others(cpu, operator):
    net = Net()
    x, count = net.Tanh(net.input([("batch", 4), 3])), 1 + operator.endswith("Classifier")
    results = getattr(net, operator)(x, name="rare", outputs=count, **CLASSIC[operator], **ML)
    source = classic(net, *map(net.Neg, [results] if count == 1 else results))
    model = cpu.load(source, fallback=False)
    for feed in (net.feed, {"x0": net.weights(1, 3)}, {"x0": net.weights(9, 3)}):
        assert_matches(model.run(feed), peer(source, feed))


def test_a_classic_operator_that_fails_names_its_node(cpu):
    net = Net()
    y = net.ArrayFeatureExtractor(
        net.input([2, 3]), net.input([1], "int64", values=2), name="rare", **ML
    )
    model = cpu.load(classic(net, y))
    assert_matches(model.run(net.feed), {y: net.feed["x0"][:, 2:]})
    with pytest.raises(fe.InputError, match=r"'rare'.*index 7"):
        model.run(net.feed | {"x1": [7]})


# Random numbers. Each bound is over six standard errors wide.

COUNT = 40_000
RANDOM = {  # how to make it, its mean, and its standard deviation
    "normal": (
        lambda net, x, **k: net.RandomNormal(shape=[COUNT], mean=2.0, scale=0.5, **k),
        2,
        0.5,
    ),
    "normal like": (lambda net, x, **k: net.RandomNormalLike(x, **k), 0, 1),
    "uniform": (lambda net, x, **k: net.RandomUniform(shape=[COUNT], **k), 0.5, 12**-0.5),
    "uniform like": (
        lambda net, x, **k: net.RandomUniformLike(x, low=-3.0, high=3.0, **k),
        0,
        3**0.5,
    ),
    "bernoulli": (lambda net, x, **k: net.Bernoulli(x, **k), 0.2, 0.4),
    "multinomial": (
        lambda net, x, **k: net.Multinomial(np.log(np.float32([[2, 8]])), sample_size=COUNT, **k),
        0.8,
        0.4,
    ),
    "dropout": (lambda net, x, **k: net.Dropout(x, 0.2, True, **k), 0.2, 0.1),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_random_operators(cpu, kind):
    net, (draw, mean, deviation) = Net(), RANDOM[kind]
    x = net.input([("n", COUNT)], values=np.full(COUNT, 0.2))
    seeds = [3, 4] if kind == "dropout" else [3.0, 3.5]
    outputs = [draw(net, x), draw(net, x), *(draw(net, x, seed=seed) for seed in seeds)]
    model = cpu.load(net.model(*outputs))
    first, second = (list(model.run(net.feed).values()) for _ in range(2))
    for y in first:
        assert y.size == COUNT and y.dtype == ("int32" if kind == "multinomial" else "float32")
        assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.035 * deviation)
    assert len({y.tobytes() for y in first}) == 4
    assert list(map(np.array_equal, first, second)) == [False, False, True, True]


@pytest.mark.parametrize("length", [3, ("t", 3)])
def test_a_seeded_node_draws_anew_in_each_round(cpu, length):
    net = Nest()

    def drawn():
        draw = partial(net.RandomNormal, shape=[1], seed=1.0)
        return net.branch(net.flag(), draw, lambda: [net.weights(1)])

    def row(_):
        return net.repeat(4, "", [], lambda _, goes_on: (goes_on, drawn()))

    y = net.scan([], [net.input([length])], row)
    model = cpu.load(net.model(y))
    first = model.run(net.feed)
    assert len(np.unique(first[y])) == 12
    assert_matches(model.run(net.feed), first, 0)


def test_random_operators_take_a_dtype(cpu):
    net = Net()
    x = net.input([2, 3], "float16")
    outputs = [
        net.RandomNormalLike(x),
        net.RandomUniformLike(x, dtype=TensorProto.DOUBLE),
        net.Bernoulli(x, dtype=TensorProto.BOOL),
        net.Multinomial(x, dtype=TensorProto.INT64),
    ]
    found = [(y.dtype, y.shape) for y in cpu.load(net.model(*outputs)).run(net.feed).values()]
    assert found == [("float16", (2, 3)), ("float64", (2, 3)), ("bool", (2, 3)), ("int64", (2, 1))]


# The backend interface


def test_the_backend_prepares_and_runs_models(cpu):
    source, feed = chain(branch=True)
    expected, prepared = peer(source, feed), onnx_backend.prepare(source, engine=cpu)
    results = [prepared.run(given) for given in (feed, [feed["x"]], feed["x"])]
    for result in (*results, onnx_backend.run_model(source, [feed["x"]])):
        assert_matches(dict(zip(expected, result, strict=True)), expected)
        assert result["side:0"] is result[1]
    with pytest.raises(fe.InputError, match="got 2 inputs"):
        prepared.run([feed["x"]] * 2)
    assert len(onnx_backend.prepare(source, engine=cpu, outputs=["side:0"]).run(feed)) == 1


def test_the_backend_runs_nodes(cpu):
    x = np.float32([[1, -2, 3], [0, 5, -1]])

    def run(operator, names, inputs, attributes=None, **options):
        lone = node(operator, names, **attributes or {})
        return onnx_backend.run_node(lone, inputs, engine=cpu, **options)["y"]

    np.testing.assert_array_equal(run("Clip", ["x", "", "hi"], [x, np.float32(2)]), x.clip(None, 2))
    np.testing.assert_array_equal(run("Sub", ["a", "b"], {"b": x, "a": 3 * x}), 2 * x)
    np.testing.assert_array_equal(
        run("Clip", ["x"], [x], {"min": 0.0}, opset_version=10), x.clip(0)
    )
    np.testing.assert_array_equal(run("Neg", ["x"], [x], {"domain": "ai.onnx"}), -x)
    np.testing.assert_array_equal(run("Binarizer", ["x"], [x], ML), x > 0)
    with pytest.raises(fe.InputError, match="got 1 inputs"):
        run("Sub", ["a", "b"], [x])


def test_the_backend_offers_only_cpu():
    assert list(map(onnx_backend.supports_device, ["CPU", "CPU:0", "CUDA"])) == [True, True, False]
    with pytest.raises(fe.UnsupportedError, match="CUDA"):
        onnx_backend.prepare(chain()[0], "CUDA")
