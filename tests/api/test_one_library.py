"""An operator has one lowering, whether it comes from ONNX, from TFLite or from `layers`."""

import ast
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import flowengine as fe
from flowengine import importers, layers
from flowengine.devices.kernels import lowering
from flowengine.ops.op import Op
from flowengine.ops.recurrent import LstmCell
from tests.support import tflite_files as lite
from tests.support.nets import Net, assert_matches, ops_of, peer, plan_of

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


def outline(model, feed):
    """What the plan computes, and on what shapes, without the names."""
    workloads = plan_of(model, feed)["workloads"]
    return [(w["op"], w["device"], w["shape"], w["operations"]) for w in workloads]


def assert_one_plan(engine, sources, x, expected):
    outlines = []
    for source in sources:
        model = engine.load(source)
        [y], [name] = model.run(x).values(), model.inputs
        assert_matches({"y": y}, {"y": expected})
        outlines.append(outline(model, {name: x}))
    assert outlines[0] == outlines[1] == outlines[2]


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_transposed_convolution_has_one_plan(cpu, stride):
    x, weights, bias = normal(1, 4, 5, 3), normal(6, 3, 3, 3), normal(6)
    net = Net()
    planes = net.Transpose(net.input(x.shape, values=x), perm=[0, 3, 1, 2])
    planes = net.ConvTranspose(planes, weights.transpose(3, 0, 1, 2), bias, strides=[stride] * 2)
    from_onnx = net.model(net.Transpose(planes, perm=[0, 2, 3, 1]))
    [expected] = peer(from_onnx, net.feed).values()

    operands = [*map(lite.constant, (expected.shape, weights)), lite.Operand(x)]
    table = lite.options("TransposeConv", padding=1, strideH=stride, strideW=stride)
    described, _ = lite.describe(
        "TRANSPOSE_CONV", [*operands, lite.constant(bias)], [lite.result("float32")], table
    )

    graph = fe.Graph()
    y = layers.transpose_convolution2d(graph.input("x", x.shape), weights, bias, stride=stride)
    graph.output("y", y)
    assert_one_plan(cpu, [from_onnx, lite.serialise(described), graph], x, expected)


def lstm_weights(inputs, cells):
    """Of the input, forget, cell and output gates."""
    return [(normal(cells, inputs), normal(cells, cells), normal(cells)) for _ in range(4)]


def onnx_lstm(gates, x, steps):
    net, (i, f, c, o) = Net(), gates
    w, r, b = (np.concatenate(parts)[None] for parts in zip(i, o, f, c, strict=True))
    by_time = net.Transpose(net.input((x.shape[0], steps, x.shape[2]), values=x), perm=[1, 0, 2])
    y = net.LSTM(by_time, w, r, np.concatenate([b, 0 * b], 1), hidden_size=r.shape[-1])
    return net.model(net.Transpose(net.Squeeze(y, [1]), perm=[1, 0, 2]))


def layers_lstm(gates, shape):
    graph = fe.Graph()
    made = [layers.LstmGate(*map(graph.constant, gate)) for gate in gates]
    names = "input_gate", "forget_gate", "cell_gate", "output_gate"
    graph.output(
        "y", layers.lstm(graph.input("x", shape), **dict(zip(names, made, strict=True)))[0]
    )
    return graph


@pytest.mark.parametrize("steps", [3, 50])
def test_an_lstm_has_one_plan(cpu, steps):
    x, gates = normal(2, steps, 5), lstm_weights(5, 6)
    from_onnx = onnx_lstm(gates, x, steps)
    [expected] = peer(from_onnx, {"x0": x}).values()

    w, r, b = ([lite.constant(each) for each in parts] for parts in zip(*gates, strict=True))
    states = [lite.Operand(np.zeros((2, 6), "float32"), role="variable")] * 2
    operands = [lite.Operand(x), *w, *r, None, None, None, *b, None, None, *states]
    table = lite.options("UnidirectionalSequenceLSTM", fusedActivationFunction=4)
    described, _ = lite.describe(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [lite.result("float32")], table
    )
    stateless = fe.read_graph(lite.serialise(described))  # a loaded file would carry its states
    sources = [from_onnx, stateless, layers_lstm(gates, x.shape)]
    assert_one_plan(cpu, sources, x, expected)


def test_an_lstm_layer_takes_an_open_number_of_steps(engine):
    gates = lstm_weights(5, 6)
    model = engine.load(layers_lstm(gates, ("batch", "time", 5)))
    for batch, steps in (1, 1), (3, 70), (2, 9):
        x = normal(batch, steps, 5)
        [expected] = peer(onnx_lstm(gates, x, steps), {"x0": x}).values()
        assert_matches(model.run(x), {"y": expected})


def test_a_composite_runs_whole_where_it_has_a_kernel_and_is_expanded_elsewhere(cpu, monkeypatch):
    x, gates = normal(2, 1, 5), lstm_weights(5, 6)
    [expected] = peer(onnx_lstm(gates, x, 1), {"x0": x}).values()
    whole = cpu.load(layers_lstm(gates, x.shape), fallback=False)
    monkeypatch.delitem(lowering._SUPPORTED, LstmCell)
    expanded = cpu.load(layers_lstm(gates, x.shape), fallback=False)
    assert "lstm_cell" in ops_of(whole, {"x": x})
    assert "lstm_cell" not in ops_of(expanded, {"x": x})
    for model in whole, expanded:
        assert_matches(model.run(x), {"y": expected})


@dataclass(frozen=True)
class Double(Op):
    def infer(self, inputs):
        return list(inputs)

    def evaluate(self, inputs):
        return [2 * inputs[0]]


def test_a_device_refuses_an_op_that_it_does_not_list(cpu):
    graph = fe.Graph()
    with graph.node("twice"):
        graph.output("y", graph.emit(Double(), graph.input("x", (2,))))
    assert cpu.load(graph).run([1, 2])["y"].tolist() == [2, 4]
    with pytest.raises(fe.UnsupportedError, match="no double kernel"):
        cpu.load(graph, fallback=False)


def test_importers_add_no_workloads_themselves():
    for path in Path(importers.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        assert not used & {"emit", "emit_all"}, path


@pytest.mark.parametrize("stride", [2, 3])
def test_a_transposed_convolution_keeps_a_nan_under_its_kernel(engine, stride):
    net, x = Net(), normal(1, 2, 4, 5)
    x[0, 1, 2, 1] = np.nan
    y = net.ConvTranspose(net.input(x.shape, values=x), normal(2, 3, 4, 5), strides=[stride] * 2)
    [found] = (outputs := engine.load(net.model(y)).run(x)).values()
    assert np.isnan(found).sum() == 3 * 4 * 5
    assert_matches(outputs, peer(net.model(y), net.feed))


def test_a_pool_may_have_pads_wider_than_its_window(engine):
    net, x = Net(), normal(1, 2, 5)
    window = {"kernel_shape": [2], "strides": [2], "pads": [2, 3], "count_include_pad": 1}
    y = net.AveragePool(net.input(x.shape), **window)
    expected = np.pad(x, [(0, 0), (0, 0), (2, 3)]).reshape(1, 2, 5, 2).mean(-1)
    assert_matches(engine.load(net.model(y)).run(x), {y: expected})


def test_an_input_cannot_be_replaced_but_may_be_renamed(cpu):
    graph = fe.Graph()
    x = graph.input("x", (2,))
    graph.output("y", x + 1)
    for value in graph.constant([1.0, 2.0]), x * 2:
        with pytest.raises(fe.ModelError, match="'x' cannot be assigned"):
            graph.inputs["x"] = value
    removed = graph.inputs.pop("x")
    with pytest.raises(fe.ModelError, match=r"no longer in graph\.inputs"):
        cpu.load(graph)
    graph.inputs["pixels"] = removed
    assert cpu.load(graph).run({"pixels": [1, 2]})["y"].tolist() == [2, 3]


def test_every_name_in_the_dag_can_be_an_output(cpu):
    net = Net()
    y = net.Softmax(net.Conv(net.input((1, 2, 5, 5)), normal(3, 2, 2, 2), normal(3)), axis=1)
    graph = fe.read_graph(net.model(y))
    names = [workload.name for workload in graph.dag]
    assert len(names) > 2
    outputs = cpu.load(graph, outputs=names).run(net.feed)
    assert list(outputs) == names
    assert_matches({y: outputs[names[-1]]}, peer(net.model(y), net.feed))


def test_a_name_in_the_dag_gives_the_tensor_that_the_dag_shows(cpu):
    """A layer's first workload must not have the name of the layer's result."""
    x = normal(2, 3, 5)
    graph = layers_lstm(lstm_weights(5, 6), x.shape)
    shapes = {y.name: y.shape for workload in graph.dag for y in workload.outputs}
    outputs = cpu.load(graph, outputs=list(shapes)).run(x)
    assert {name: y.shape for name, y in outputs.items()} == shapes


def test_a_graph_with_a_loop_can_be_pickled(cpu):
    x = normal(2, 40, 5)
    graph = layers_lstm(lstm_weights(5, 6), x.shape)
    assert_matches(cpu.load(pickle.loads(pickle.dumps(graph))).run(x), cpu.load(graph).run(x), 0)
