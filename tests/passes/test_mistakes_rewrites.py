"""Graphs that nearly fit a rewrite. Whatever the passes make of them, the answers must stay."""

import itertools
import math
import random

import numpy as np
import pytest
from onnx import helper

from tests.support.nets import Net, assert_matches, peer

SHAPE = (2, 3, 3, 3)  # equal extents let a wrong axis go unnoticed by the type rules


@pytest.fixture(params=[{}, {"*": "reference"}], ids=["cpu", "reference"])
def check(cpu, request):
    def check(net, outputs, tolerance=1e-5):
        source = net.model(*dict.fromkeys(outputs))
        model = cpu.load(source, pins=request.param)
        assert_matches(model.run(net.feed), peer(source, net.feed), tolerance)

    return check


def conv(net, x, weights=None):
    return net.Conv(x, net.weights(3, 3, 3, 3) if weights is None else weights, pads=[1] * 4)


def pool(net, x):
    return net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)


def fusable_chains(net, x):
    """Each would become one workload, but for the readers of its steps."""
    w = net.weights
    padded = net.Pad(x, [0, 0, 1, 1] * 2)
    yield padded, (y := net.Conv(padded, w(3, 3, 3, 3))), (y := net.Mul(y, w(3, 1, 1))), net.Relu(y)
    yield (y := net.MatMul(x, w(3, 3))), (y := net.Add(y, w(3))), net.Tanh(y)
    yield (y := pool(net, x)), (y := net.Neg(y)), net.Exp(y)
    yield (y := net.Transpose(x, perm=[0, 2, 3, 1])), (y := net.Abs(y)), net.Transpose(y)
    yield (y := net.Flatten(net.Neg(x))), (y := net.Reshape(y, [-1, 3])), net.Sigmoid(y)
    gate = net.Add(erf := net.Erf(scaled := net.Div(x, math.sqrt(2))), 1.0)
    yield scaled, erf, gate, (y := net.Mul(x, gate)), net.Mul(y, 0.5)
    centred = net.Sub(x, mean := net.ReduceMean(x, axes=[-1]))
    variance = net.ReduceMean(net.Mul(centred, centred), axes=[-1])
    yield mean, centred, variance, net.Div(centred, net.Sqrt(net.Add(variance, 0.1)))


@pytest.mark.parametrize("step", range(4))
@pytest.mark.parametrize("reader", ["output", "node", "view", "duplicate"])
def test_a_step_with_another_reader_keeps_its_value(check, reader, step):
    net, outputs = Net(), []
    for *steps, last in fusable_chains(net, net.input([("n", 2), 3, 3, 3])):
        y = steps[step % len(steps)]
        if reader == "duplicate":  # which is merged with the step, and so shares its readers
            twin = helper.make_node("", [], [])
            twin.CopyFrom(next(node for node in net.nodes if y in node.output))
            twin.name = twin.output[0] = y = f"twin of {y}"
            net.nodes.append(twin)
        elif reader != "output":
            y = net.Cos(y) if reader == "node" else net.Reshape(y, net.Shape(y))
        outputs += [last, y][:: 1 if step % 2 else -1]
    check(net, outputs)


def test_shared_weights_serve_each_reader_unchanged(check):
    net = Net()
    x, w = net.input(SHAPE), net.weights
    shared, bias = net.Identity(w(3, 3, 3, 3)), net.Identity(w(3))
    outputs = [net.Mul(net.Conv(x, shared, bias), w(3, 1, 1)) for _ in range(2)]
    outputs += [net.Add(net.Conv(net.Neg(x), shared, bias), w(3, 1, 1))]
    outputs += [net.Mul(net.ConvTranspose(x, shared, bias, strides=[n, 1]), 2.0) for n in (1, 2)]
    outputs += [net.MatMul(net.Reshape(x, [2, 1, 3, 3, 3]), shared), net.Add(x, bias)]
    matrix = net.Identity(w(3, 3))
    outputs += [net.Gemm(net.Flatten(x, axis=3), matrix, bias, transB=flag) for flag in (0, 1)]
    check(net, [*outputs, shared, bias, matrix])


PADS = [[0, 0, 1, 1, 0, 0, 1, 1], [0, 0, 2, 0, 0, 0, -1, 1], [1, 0, 1, 0, 0, 0, 0, 1]]


@pytest.mark.parametrize("mode, fill", [("constant", 0.0), ("constant", -2.0), ("edge", "")])
def test_a_pad_before_a_window_keeps_its_own_rule(check, mode, fill):
    """The input is negative, so that a zero in the padding wins a maximum."""
    net, outputs = Net(), []
    x, window = net.Neg(net.Abs(net.input([1, 3, ("h", 4), 4]))), {"kernel_shape": [2, 2]}
    for pads, own in itertools.product(PADS, [{"pads": [1, 0, 0, 1]}, {"auto_pad": "SAME_LOWER"}]):
        y = net.Pad(x, pads, fill, mode=mode)
        outputs += [net.MaxPool(y, **window, **own), net.AveragePool(y, **window, **own)]
        outputs += [net.Conv(y, net.weights(2, 3, 2, 2), strides=[2, 1], **own)]
    channels = net.Pad(x, [0, 1, 1, 0, 0, 0, 0, 0], fill, mode=mode)
    check(net, [*outputs, net.Conv(channels, net.weights(2, 4, 2, 2))])


CONSTANTS = [(), (3,), (3, 1), (3, 1, 1), (2, 1, 1, 1), (3, 3, 3), SHAPE, (1,) * 5, (1, 1, 3, 1, 1)]


@pytest.mark.parametrize("operator", ["Add", "Mul", "Sub"])
def test_only_a_constant_per_channel_is_a_bias_or_a_scale(check, operator):
    net, outputs, choose = Net(), [], random.Random(operator)
    producers = [conv, pool, lambda net, x: net.MatMul(x, net.weights(3, 3))]
    for shape, produce in itertools.product(CONSTANTS, producers):
        operands = produce(net, net.input(SHAPE)), np.asarray(net.weights(*shape))
        outputs.append(getattr(net, operator)(*choose.sample(operands, 2)))
    check(net, outputs)


def test_a_broadcast_that_widens_a_result_is_not_fused_into_it(check):
    net = Net()
    x, w = net.input([("n", 1), 3, 3, 3]), net.weights
    outputs = [net.Add(net.Conv(x, w(1, 3, 1, 1)), w(4, 1, 1))]
    outputs += [net.Mul(conv(net, x), other) for other in (w(2, 3, 1, 1), net.input(SHAPE))]
    outputs += [net.Add(conv(net, x), net.input([("m", 2), 1, 1, 1]))]
    outputs += [net.Add(net.Neg(net.input(shape)), w(1, 1)) for shape in ([], [1], [3])]
    gate = net.Add(net.Erf(net.Div(x, np.full((1,) * 5, math.sqrt(2), "float32"))), 1.0)
    check(net, [*outputs, net.Mul(net.Mul(x, gate), 0.5), net.Pow(x, np.full((1,) * 5, 2, "f"))])


def test_a_round_trip_through_a_narrower_type_loses_what_it_should(engine):
    """By NumPy, since ONNX Runtime may drop a pair of casts through float16."""
    net, expected = Net(), {}
    sources = {
        "float32": [0.1, 1.5, 100.75, 0, 1e-9],
        "float64": [0.1, 1 + 2**-40, 100.75, 0, 1e-60],
        "int64": [2**32, 2**24 + 1, 2049, 257, -1],
        "int32": [2**16, 2**24 + 1, 2049, 257, -1],
    }
    for source, middle in itertools.product(sources, ["float16", "float32", "int32", "uint8", "?"]):
        values = np.array(sources[source], source)[2 * (middle == "float16") :]
        y = net.input(values.shape, source, values=values)
        for dtype in (middle, source):
            y = net.Cast(y, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        expected[net.Neg(y)] = -values.astype(middle).astype(source)
    assert_matches(engine.load(net.model(*expected)).run(net.feed), expected, tolerance=0)


@pytest.mark.parametrize("seed", range(6))
def test_transposes_cancel_only_if_they_are_inverses(check, seed):
    net, outputs, choose = Net(), [], random.Random(seed)

    def turned(x):
        return net.Transpose(x, perm=choose.choice([[0, 1, 2], choose.sample(range(3), 3)]))

    between = [
        lambda x: x,
        lambda x: net.Add(x, net.weights(*choose.choice([(1,), (1, 1), (2, 1, 1, 1)]))[0]),
        lambda x: net.Mul(x, turned(net.input([1, 1, 1]))),
        lambda x: net.ReduceMax(x, axes=[choose.randrange(3)]),
        lambda x: net.Concat(x, x, axis=choose.randrange(3)),
        lambda x: net.Pad(x, [choose.randint(0, 1) for _ in range(6)]),
        lambda x: net.Slice(x, [-1], [-9], [choose.randrange(3)], [-1]),
        lambda x: net.Softmax(x, axis=choose.randrange(3)),
    ]
    for step in between * 2:
        x = net.input([choose.choice([1, 2, 2, ("one", 1), ("two", 2)]) for _ in range(3)])
        outputs.append(turned(step(turned(turned(x)))))
    a, b = (turned(net.input([2, 2, 2])) for _ in range(2))
    check(net, [*outputs, net.Sub(a, b), net.Concat(a, net.weights(2, 2, 2), b, axis=1)])


def test_nodes_that_differ_only_in_the_sign_of_a_zero_stay_apart(check):
    net = Net()
    x = net.input([3])
    padded = [net.Pad(x, [1, 0], zero) for zero in (0.0, -0.0)]
    check(net, [net.Reciprocal(y) for y in (*padded, net.Mul(x, 0.0), net.Mul(x, -0.0))])


def test_a_scale_that_would_overflow_the_weights_is_not_folded(check):
    net = Net()
    x = net.input(SHAPE)
    large = net.Mul(conv(net, net.Mul(x, 1e-30), net.weights(3, 3, 3, 3) * 1e20), 1e20)
    small = net.Mul(conv(net, net.Mul(x, 1e30), net.weights(3, 3, 3, 3) * 1e-25), 1e-25)
    check(net, [large, small])
