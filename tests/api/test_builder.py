"""Building graphs by hand: operators, names, open sizes, Python layers and impossible layers."""

import numpy as np
import pytest

import flowengine as fe
from flowengine import layers
from flowengine.ops.partial import PartialEvaluator
from flowengine.ops.shapes import Shape
from tests.support.nets import chain

Q = fe.Quant(0.5, 10)


def run(engine, value, inputs, **options):
    value.graph.output("y", value)
    return engine.load(value.graph, **options).run(inputs)["y"]


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: (1 - x) * 2 + x / 4 - 3 / x,
        lambda x: -(abs(x) ** 2) + 2**x + x // 2,
        lambda x: np.float32([[1, 2], [3, 4]]) @ x @ x + np.float32([1, 2]),
        lambda x: ~(x > 2) & (x >= -1) | (x < -2) | (x <= -9),
    ],
)
def test_values_take_pythons_operators(cpu, expression):
    data = np.float32([[1, -3], [2.5, -1]])
    result = run(cpu, expression(fe.Graph().input("x", (2, 2))), data, fallback=False)
    np.testing.assert_allclose(result, expression(data), 1e-6, strict=True)


def test_shapes_are_inferred_as_layers_are_added(cpu):
    x = fe.Graph().input("x", ("batch", "height", 8, 3))
    y = layers.convolution2d(x, np.ones((4, 3, 3, 3), "float32"), stride=(1, 2), padding="same")
    assert (y.shape, y.dtype) == (("batch", "height", 4, 4), np.float32)
    y = layers.reshape(layers.resize(y, ("height", 2), "nearest"), ("batch", -1))
    assert y.shape == ("batch", "8*height")
    result = run(cpu, y, np.ones((2, 3, 8, 3), "float32"))
    assert result[1].reshape(3, 8)[:, 0].tolist() == [18, 27, 18]


def test_shape_arithmetic_in_layers_is_known_at_load():
    x = fe.Graph().input("x", ("n", "width"))
    with x.graph.node("shape"):
        shape = layers.cast(x.graph.emit(Shape(x.dims)), "int32")
    doubled = layers.cast(layers.cast(shape, "float32") * 2, "int32")
    known = PartialEvaluator().known(layers.reduce_product(doubled // 2 + np.int32([0, 1])))
    assert str(known.item()) == "n*width + n"
    assert PartialEvaluator().known(layers.cast(shape, "float32") * 0.5) is None


def test_arrays_and_numpy_integers_serve_as_operands(cpu):
    x = fe.Graph().input("x", (2,), "float16")
    [_, half] = layers.split(layers.concat([x, [3.0, -4.0]]), np.int64(2))
    assert run(cpu, layers.reduce_sum(layers.prelu(half, 0.5) + x, np.int64(0)), [1, 2]) == 4


def test_argmax_of_an_axis_that_turns_out_empty(cpu):
    with pytest.raises(fe.InputError, match="an axis of 0 entries"):
        run(cpu, layers.argmax(fe.Graph().input("x", ["n"])), [])


def test_names_serve_pins_and_outputs(cpu):
    graph = fe.Graph()
    hidden = layers.relu(graph.input("x", (2,)), name="hidden")
    graph.output("y", layers.exp(hidden))
    assert [workload.name for workload in graph.dag] == ["hidden", "exp_1"]
    model = cpu.load(graph, pins={"hid*": "reference"}, outputs=["hidden", "y"])
    assert [w["device"] for w in model.plan().to_dict()["workloads"]] == ["reference", "cpu"]
    assert model.run([-1, 2])["hidden"].tolist() == [0, 2]


def test_a_constant_does_not_follow_its_array(cpu):
    graph, data = fe.Graph(), np.float32([1, 2])
    y = graph.input("x", (2,)) + graph.constant(data)
    data[:] = 0
    assert run(cpu, y, [10, 10]).tolist() == [11, 12]


def test_a_graph_that_was_read_can_be_extended(cpu):
    source, feed = chain(1)
    graph = fe.read_graph(source)
    [before] = graph.outputs.values()
    graph.output("best", layers.argmax(before))
    scores, best = cpu.load(graph).run(feed).values()
    assert best.tolist() == scores.argmax(-1).tolist()


def test_per_axis_scales_follow_their_axis(cpu):
    x = fe.Graph().input("x", (2, 3), "int8", quant=fe.Quant([1, 10], axis=0))
    turned = layers.transpose(x, (1, 0))
    assert turned.quant == fe.Quant([1, 10], axis=1)
    assert run(cpu, layers.dequantize(turned), [[1, 2, 3]] * 2).tolist() == [
        [1, 10],
        [2, 20],
        [3, 30],
    ]


def test_custom_and_debug_run_in_every_request(cpu):
    graph, reports = fe.Graph(), []
    x = graph.input("x", ("n", 2))
    types = [x.type, fe.TensorType.of(["n"], "int64")]
    doubled, best = layers.custom(lambda a: (np.multiply(a, 2, out=a), a.argmax(1)), [x], types)
    seen = layers.debug(
        graph.constant([1.0, 5.0]), lambda *report: reports.append(report), name="look"
    )
    graph.output("best", best)
    graph.output("y", doubled + seen + x)
    model, data = cpu.load(graph), np.float32([[1, 2]])
    for _ in range(2):
        assert {k: v.tolist() for k, v in model.run(data).items()} == {"best": [1], "y": [[4, 11]]}
    assert reports == [("look", (2,), 1, 5)] * 2


def test_a_custom_layer_that_fails(cpu):
    x = fe.Graph().input("x", (2,))
    with pytest.raises(
        fe.InputError, match=r"'mine'.*must return \[float32\(2\)\], got \[float64\(3\)\]"
    ):
        run(cpu, layers.custom(lambda a: np.zeros(3), [x], x.type, name="mine"), [1, 2])
    x = fe.Graph().input("x", (2,))
    with pytest.raises(ZeroDivisionError):
        run(cpu, layers.custom(lambda a: 1 // 0, [x], x.type), [1, 2])


def test_gather_nd_checks_each_index_against_its_own_axis(cpu):
    graph = fe.Graph()
    y = layers.gather_nd(
        graph.constant(np.ones((3, 4), "float32")), graph.input("at", (2,), "int32")
    )
    with pytest.raises(fe.InputError, match="index 5 is out of range for an axis of 4"):
        run(cpu, y, [0, 5])


def weights(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    "build, words",
    [
        (
            lambda x, q: layers.add(x, weights(5), name="sum"),
            r"layer 'sum' \(add of 'x' float32\(1, 4, 4, 3\)\): shapes",
        ),
        (lambda x, q: x + weights(3, dtype="int32"), "one dtype, got float32 and int32"),
        (lambda x, q: x + fe.Graph().input("z", ()), "two graphs"),
        (lambda x, q: layers.relu(np.ones(2)), "needs a value of a graph"),
        (lambda x, q: layers.cast(x, "int32") * 0.5, "0.5 is not a number of int32"),
        (lambda x, q: layers.exp(layers.cast(x, "int32")), "exp is not defined for int32"),
        (
            lambda x, q: q + q,
            r"'q' uint8\(1, 4, 4, 3\) Quant\(scale=0.5, zero_point=10\).*need quant=",
        ),
        (lambda x, q: layers.add(x, x, quant=Q), "needs quantized operands"),
        (lambda x, q: layers.add(q, q, quant=fe.Quant(1, 300)), "zero point 300 is out of range"),
        (lambda x, q: layers.quantize(x, Q, "int16"), "symmetric"),
        (lambda x, q: layers.quantize(x, fe.Quant([1, 2], axis=3)), "2 scales do not fit axis 3"),
        (
            lambda x, q: layers.reshape(layers.quantize(x, fe.Quant([1, 2, 3], axis=3)), [-1]),
            "would not survive",
        ),
        (lambda x, q: layers.convolution2d(x, weights(2, 1, 1, 4)), "expect 4 channels, got 3"),
        (lambda x, q: layers.convolution2d(x, weights(2, 5, 5, 3)), "window of 5 does not fit"),
        (lambda x, q: layers.convolution2d(x, weights(2, 1, 1, 3), weights(3)), "bias must have 2"),
        (
            lambda x, q: layers.convolution2d(x, weights(2, 1, 1, 3), padding="full"),
            "padding must be",
        ),
        (
            lambda x, q: layers.convolution2d(q, weights(2, 1, 1, 3), quant=Q),
            "need quantized weights",
        ),
        (
            lambda x, q: layers.fully_connected(
                q,
                q.graph.constant(weights(2, 3, dtype="int8"), quant=Q),
                q.graph.constant(np.int32([1, 2]), quant=fe.Quant(1)),
                quant=Q,
            ),
            "bias must have the scale",
        ),
        (lambda x, q: layers.pooling2d(layers.squeeze(x), "max", 2), "must have rank 4"),
        (lambda x, q: layers.pooling2d(x, "max", 2, layout="CHWN"), "layout must be"),
        (
            lambda x, q: layers.batch_matmul(x, x, transpose_x=True, adjoint_x=True),
            "both transposed and adjoint",
        ),
        (lambda x, q: layers.batch_matmul(x, x, adjoint_x=True), "only a square matrix"),
        (lambda x, q: layers.slice(x, (0, 3, 0, 0), (1, 2, 1, 1)), "do not fit an axis of 4"),
        (
            lambda x, q: layers.pad(x, [(0, 0), (4, 0), (0, 0), (0, 0)], mode="reflect"),
            "does not fit an axis of 4",
        ),
        (lambda x, q: layers.space_to_depth(x, 3), "4 is not a multiple of 3"),
        (lambda x, q: layers.reshape(x, ("rows", -1)), "no input has a size named 'rows'"),
        (lambda x, q: layers.concat([x, q]), "not quantized"),
        (lambda x, q: 0 < x < 2, "cannot steer Python"),
        (lambda x, q: layers.reshape(x, 3, name="flat"), "layer 'flat'.*wrong kind"),
        (lambda x, q: layers.pooling2d(x, "max", 2.5), "wrong kind"),
        (lambda x, q: layers.argmax(x, dtype="int8"), "int32 or int64"),
        (
            lambda x, q: layers.transpose_convolution2d(x, weights(1, 1, 1, 3), output_size=(9, 1)),
            "does not fit the input",
        ),
        (lambda x, q: fe.Quant(0), "positive and finite"),
        (lambda x, q: x.graph.input("z", (2,), "float32", quant=Q), "float32 cannot be quantized"),
    ],
)
def test_an_impossible_layer_fails_where_it_is_added(build, words):
    graph = fe.Graph()
    with pytest.raises(fe.ModelError, match=words):
        build(graph.input("x", (1, 4, 4, 3)), graph.input("q", (1, 4, 4, 3), "uint8", quant=Q))


def test_a_failed_layer_leaves_the_graph_as_it_was(cpu):
    x = fe.Graph().input("x", (1, 2, 4, 4), "int8", quant=Q)
    with pytest.raises(fe.ModelError, match="need quant="):
        layers.pooling2d(x, "l2", 2, layout="NCHW")
    assert not x.graph.dag
    assert run(cpu, layers.relu(x), np.zeros((1, 2, 4, 4), "int8")).min() == 10
