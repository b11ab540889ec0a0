"""A random graph gives ONNX Runtime's answer with or without passes, and however it is placed."""

import random

import pytest

from flowengine.schedulers.serial import run_serially
from tests.support import Net, assert_matches, peer
from tests.validator import run_shuffled


def random_model(seed):
    """Every tensor keeps the shape (n, 4, 6, 6), so that any two can meet."""
    choose, net = random.Random(seed), Net()
    w = net.weights
    tensors = [net.input([("n", 2), 4, 6, 6]) for _ in range(2)]
    layers = [
        lambda x, y: net.Conv(x, w(4, 4, 3, 3) / 6, w(4), pads=[1] * 4),
        lambda x, y: net.Conv(net.Pad(x, [0, 0, 2, 0, 0, 0, 0, 2]), w(4, 1, 3, 3) / 3, group=4),
        lambda x, y: net.Conv(net.Concat(x, y, axis=1), w(4, 8, 1, 1) / 3),
        lambda x, y: net.BatchNormalization(x, w(4), w(4), w(4), w(4) ** 2 + 1),
        lambda x, y: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x, y: net.Add(x, y),
        lambda x, y: net.Mul(x, net.Sigmoid(net.GlobalAveragePool(y))),
        lambda x, y: net.Sub(w(*choose.choice([(6,), (4, 1, 1), (6, 1), ()])), x),
        lambda x, y: net.Relu(x),
        lambda x, y: net.Softmax(x, axis=choose.choice([1, 3])),
        lambda x, y: net.MatMul(net.Tanh(x), y),
        lambda x, y: net.Transpose(x, perm=[0, 1, 3, 2]),
        lambda x, y: net.Reshape(net.Flatten(x), [-1, 4, 6, 6]),
        lambda x, y: net.Reshape(x, net.input([4], "int64", values=[0, 4, -1, 6])),
        lambda x, y: net.Slice(net.Concat(x, y, axis=2), [3], [9], [2]),
    ]
    for _ in range(14):
        tensors.append(choose.choice(layers)(choose.choice(tensors[-3:]), choose.choice(tensors)))
    outputs = dict.fromkeys([tensors[-1], *choose.sample(tensors[2:], 2)])
    return net.model(*outputs), net.feed, choose


def check(engine, seed, devices):
    source, feed, choose = random_model(seed)
    pins = {
        node.name: choose.choice(devices) for node in source.graph.node if choose.random() < 0.4
    }
    expected = peer(source, feed)
    for options in ({}, {"optimize": False}, {"pins": pins})[-1 if "opencl" in devices else 0 :]:
        model = engine.load(source, **options)
        assert_matches(run_shuffled(model, feed, choose), expected, 1e-4)
        for _, outputs in model.stream([feed] * 4):
            assert_matches(outputs, expected, 1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_on_cpu_and_reference(cpu, seed):
    check(cpu, seed, ["cpu", "reference"])


@pytest.mark.parametrize("seed", range(100, 110))
def test_on_three_devices(both, apart, seed):
    check([both, apart][seed % 2], seed, ["cpu", "opencl", "opencl", "reference"])


@pytest.mark.parametrize("seed", range(20))
def test_the_serial_executor_agrees_with_the_trio_executor(cpu, seed):
    source, feed, choose = random_model(seed)
    pins = {node.name: "reference" for node in source.graph.node if choose.random() < 0.4}
    model = cpu.load(source, pins=pins)
    arguments = model._arguments(feed, None)
    request = model._request(arguments, False, 0, None)
    outputs = run_serially(request, request.first_plan())
    request.settle()
    assert_matches(arguments.results(outputs), model.run(feed), tolerance=0)
