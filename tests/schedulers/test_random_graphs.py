"""A random graph gives ONNX Runtime's answer with or without passes and memory reuse, whichever
tensors are its outputs, and however it is placed."""

import random

import onnx
import pytest
from onnx import TensorProto, helper

from flowengine.schedulers.execution import tasks
from flowengine.schedulers.placement.candidates import POLICIES
from flowengine.schedulers.planning.arena import Arena
from tests.schedulers.test_arena import lay_out_apart
from tests.support.nets import Net, assert_matches, peer
from tests.support.validator import run_shuffled


def subgraph(net, build, *inputs):
    """Moves the nodes that `build` adds into a graph. Its inputs are (dtype, shape) pairs."""
    first = len(net.nodes)
    formals = [helper.make_tensor_value_info(f"in{first}:{n}", *x) for n, x in enumerate(inputs)]
    results = [net.Identity(y) for y in build(*(formal.name for formal in formals))]
    outputs = [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph(net.nodes[first:], f"graph{first}", formals, outputs)
    net.nodes[first:] = [None] * (len(net.nodes) - first)  # so that later names stay unique
    return graph


def newer_layers(net, choose):
    """Resampling, control flow, and shapes that come from data."""
    w = net.weights

    def given(*values):
        return net.input([len(values)], "int64", values=values)

    def resized(x, y):
        larger = net.Resize(x, "", [1.0, 1.0, 2.0, 1.5], mode=choose.choice(["nearest", "cubic"]))
        sizes = choose.choice([net.Shape(y), net.Concat(net.Shape(y, end=2), given(6, 6), axis=0)])
        return net.Resize(larger, "", "", sizes, mode="linear")

    def padded(x, y):
        pads = choose.choice([list, lambda widths: given(*widths)])([0, 0, 2, 0, 0, 0, 1, 3])
        larger = net.Pad(x, pads, mode=choose.choice(["constant", "reflect", "edge", "wrap"]))
        return net.AveragePool(larger, kernel_shape=[4, 4])

    def branched(x, y):
        then = subgraph(net, lambda: [net.Conv(x, w(4, 4, 1, 1) / 2)])
        otherwise = subgraph(net, lambda: [choose.choice([y, net.Sub(y, x)])])
        flag = net.input([], "bool", values=choose.random() < 0.5)
        return net.If(flag, then_branch=then, else_branch=otherwise)

    def looped(x, y):
        formals = (TensorProto.INT64, []), (TensorProto.BOOL, []), (TensorProto.FLOAT, None)
        body = subgraph(net, lambda _, going, z: [going, net.Add(net.Tanh(z), y)], *formals)
        return net.Loop(net.input([], "int64", values=choose.randint(0, 3)), "", x, body=body)

    def ranked(x, y):
        best, _ = net.TopK(x, given(2), axis=2, outputs=2)
        return net.Concat(best, net.Slice(y, given(-4), given(9), [2]), axis=2)

    def selected(x, y):
        flags = net.input([6], "bool", values=[choose.random() < 0.3 for _ in range(6)])
        return net.Add(net.ReduceSum(net.Compress(x, flags, axis=3), [3]), y)

    return [
        *(resized, padded, branched, looped, ranked, selected),
        lambda x, y: net.ConvTranspose(
            net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]),
            w(4, 2, 3, 3) / 3,
            group=2,
            strides=[2, 2],
            auto_pad="SAME_UPPER",
        ),
        lambda x, y: net.Sub(x, net.ReduceMean(y, given(choose.randint(1, 3)))),
        lambda x, y: net.Einsum(net.Tanh(x), y, equation="ncij,nckj->ncki"),
        lambda x, y: net.CumSum(x, choose.randint(1, 3), reverse=choose.randint(0, 1)),
        lambda x, y: net.ScatterElements(x, [[[[4, 1]]]], w(1, 1, 1, 2), axis=3),
    ]


def random_model(seed):
    """Every tensor keeps the shape (n, 4, 6, 6), so that any two can meet."""
    choose, net = random.Random(seed), Net(19)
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
        *newer_layers(net, choose) * (seed % 2),
    ]
    for _ in range(14):
        tensors.append(choose.choice(layers)(choose.choice(tensors[-3:]), choose.choice(tensors)))
    outputs = dict.fromkeys([tensors[-1], *choose.sample(tensors[2:], 2)])
    net.nodes = list(filter(None, net.nodes))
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
    check([both, apart][seed // 2 % 2], seed, ["cpu", "opencl", "opencl", "reference"])


@pytest.mark.parametrize("seed", range(1, 12, 2))
def test_memory_reuse_changes_nothing(cpu, seed, monkeypatch):
    source, feed, _ = random_model(seed)
    reused = cpu.load(source).run(feed)
    monkeypatch.setattr(Arena, "lay_out", lay_out_apart)
    assert_matches(reused, cpu.load(source).run(feed), tolerance=0)


@pytest.mark.parametrize("seed", range(1, 12, 2))
def test_any_intermediate_can_be_an_output(cpu, seed):
    source, feed, choose = random_model(seed)
    names = [name for node in source.graph.node for name in node.output]
    names = [n for n in names if not n.endswith(":1")]  # TopK's indices: rounding can break a tie
    shown = onnx.ModelProto.FromString(source.SerializeToString())
    del shown.graph.output[:]
    shown.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    expected = peer(shown, feed)
    for chosen in (names, [*choose.sample(names[:-1], 3), names[-1]]):
        outputs = cpu.load(source, outputs=chosen).run(feed)
        assert_matches(outputs, {name: expected[name] for name in chosen}, 1e-4)


@pytest.mark.parametrize("placement", POLICIES)
def test_every_placement_policy(apart, placement):
    source, feed, _ = random_model(103)
    expected = peer(source, feed)
    for _, outputs in apart.load(source, placement=placement).stream([feed] * 8):
        assert_matches(outputs, expected, 1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_overlapping_a_stages_tasks_changes_nothing(cpu, seed, monkeypatch):
    source, feed, choose = random_model(seed)
    is_chain = []

    def one_by_one(request, run, stage):
        is_chain.append(stage.is_chain)
        return tasks.in_order(request, run, stage.prerequisites, request.context)

    monkeypatch.setattr(tasks, "run_stage", one_by_one)
    for _ in range(20):  # until the pins leave two tasks that can overlap
        pins = {node.name: "reference" for node in source.graph.node if choose.random() < 0.4}
        model = cpu.load(source, pins=pins)
        expected = model.run(feed)
        if not all(is_chain):
            break
    assert not all(is_chain)
    monkeypatch.setattr(tasks, "run_stage", tasks.in_parallel)
    assert_matches(model.run(feed), expected, tolerance=0)
