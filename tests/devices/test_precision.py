"""precision="fp16": what is stored as halves, and what that does to results."""

import random

import numpy as np
import pytest

import flowengine as fe
from benchmarks import models
from flowengine import layers
from tests.schedulers.test_arena import random_graph
from tests.support.nets import Net, assert_matches, chain, peer, plan_of
from tests.support.validator import run_shuffled


def every_kernel():
    net = Net()
    w = net.weights
    x = net.Conv(net.input([("n", 1), 3, 6, 6]), w(10, 3, 3, 3) / 5, w(10), pads=[1] * 4)
    x = net.Add(net.Conv(net.Relu(x), w(10, 1, 3, 3) / 3, group=10, pads=[1] * 4), x)
    x = net.Conv(net.MaxPool(x, kernel_shape=[2, 2]), w(7, 10, 2, 2) / 6, pads=[0, 1, 0, 1])
    rows = net.Reshape(net.Concat(x, net.input([("n", 1), 1, 4, 6]), axis=1), [-1, 8, 24])
    rows = net.LayerNormalization(net.Slice(rows, [1], [22], [2]), w(21), w(21))
    scores = net.Softmax(net.MatMul(rows, net.Transpose(rows, perm=[0, 2, 1])))
    mixed = net.Gather(net.MatMul(scores, rows), [2, 0], axis=1)
    outputs = net.ReduceMean(x, axes=[2, 3]), net.Pad(mixed, [0, 0, 1, 0, 0, 2])
    return net.model(*outputs), net.feed


def test_every_kernel_reads_and_writes_halves(any_tiling):
    source, feed = every_kernel()
    model = any_tiling.load(source, precision="fp16", fallback=False)
    stored = [workload["stored_as"] for workload in plan_of(model, feed)["workloads"]]
    assert stored.count("float16") >= 12
    assert_matches(model.run(feed), peer(source, feed), 5e-3)


def test_sums_are_taken_in_float32(any_tiling):
    """In float16, 2048 + 1 is 2048."""
    graph = fe.Graph()
    x = graph.input("x", (1, 3000), "float16")
    graph.output("y", layers.gemm(x, np.ones((3000, 1), "float16")))
    assert any_tiling.load(graph, precision="fp16").run(np.ones(x.shape, "float16"))["y"] == 3000


def test_it_is_never_the_default_and_halves_the_memory(any_memory):
    engine, device = any_memory
    source, feed = chain(3, width=64)
    sizes = []
    for options in ({}, {"precision": "fp16"}):
        model = engine.load(source, **options)
        stored = [workload["stored_as"] for workload in plan_of(model, feed)["workloads"]]
        assert stored == ["float16" if options else "float32"] * 2 + ["float32"]
        assert model.outputs["layer2/tanh:0"] == fe.TensorType.of(("rows", 64))
        sizes.append(device.memory().in_use)
        model.close()
    assert sizes == [64 * 64 * 4, 64 * 64 * 2]
    with pytest.raises(fe.UnsupportedError, match="precision 'int4' is not one of"):
        engine.load(source, precision="int4")


def test_numbers_that_need_their_range_keep_it(cpu):
    net = Net()
    x, positions = net.input([2, 4]), net.input([2], "int64", values=[70_001, 2049])
    heat = net.MatMul(x, np.eye(4, dtype="float32"))
    ones = net.input([2, 1], values=[1, 1])
    large = net.MatMul(ones, np.float32([[300, 400]]))
    outputs = [
        net.MatMul(x, np.full((4, 2), 1e6, "float32")),
        net.Neg(net.Slice(net.Cast(positions, to=1), [1], [-3], [0], [-1])),
        net.Div(large, net.Sqrt(net.ReduceMean(net.Mul(large, large), axes=[1]))),
        net.MatMul(x, np.full((4, 2), 1e-8, "float32")),
        net.Log(net.Transpose(net.Softmax(net.MatMul(ones, np.float32([[0, 30]]))))),
        net.Equal(heat, net.ReduceMax(heat, axes=[1])),
    ]
    source = net.model(*outputs)
    assert_matches(cpu.load(source, precision="fp16").run(net.feed), peer(source, net.feed), 1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_halves_share_memory_safely(apart, seed):
    choose = random.Random(seed)
    graph, feed = random_graph(choose)
    devices = ["reference", "opencl"] if seed < 4 else ["reference"]
    pins = {name: choose.choice(devices) for name in graph.node_names if choose.random() < 0.3}
    model = apart.load(graph, pins=pins, precision="fp16")
    outputs, exact = run_shuffled(model, feed, choose), apart.load(graph).run(feed)
    assert_matches(outputs, model.run(feed), tolerance=0)
    if not any(name.startswith("cast") for name in graph.node_names):  # where a step can tip
        assert_matches(outputs, exact, 1e-2)


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_real_models_in_half_precision(both, downloads, name):
    for path, feed in [
        (models.resnet50(), models.image()),
        (models.minilm(), models.tokens(2, 40)),
    ]:
        model = both.load(path, pins={"*": name}, precision="fp16")
        assert_matches(model.run(feed), peer(path, feed), 5e-3)
