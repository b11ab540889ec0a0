"""Graphs, placement, pins, segments, transfers and deferred nodes."""

import json

import networkx as nx
import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, chain, peer, plan_of


def test_a_graph_is_a_read_only_dag_of_workloads():
    source, _ = chain(2)
    dag = fe.read_graph(source).dag
    order = list(nx.topological_sort(dag))
    assert [(w.name, w.op.name) for w in order[:2]] == [
        ("layer0/dense", "matmul"),
        ("layer0/tanh", "tanh"),
    ]
    assert order[1].inputs == order[0].outputs
    assert order[-1].outputs[0].type.shape == ("rows", 16)
    with pytest.raises(nx.NetworkXError):
        dag.remove_node(order[0])


def test_loading_leaves_the_callers_graph_as_it_was(cpu):
    source, feed = chain(2)
    graph = fe.read_graph(source)
    before = [(w.name, w.op, w.pin) for w in graph.dag]
    assert_matches(cpu.load(graph, pins={"layer0/*": "reference"}).run(feed), peer(source, feed))
    assert [(w.name, w.op, w.pin) for w in graph.dag] == before


def test_pins_cut_a_model_into_segments_and_transfers(apart):
    source, feed = chain(3)
    model = apart.load(source, pins={"layer1/*": "opencl"})
    plan = json.loads(json.dumps(plan_of(model, feed)))
    assert [(w["device"], w["reason"]) for w in plan["workloads"]] == [
        ("cpu", "the first device that supports it"),
        ("opencl", "pinned"),
        ("cpu", "the first device that supports it"),
    ]
    assert [
        {key: s[key] for key in ("device", "workloads", "after")} for s in plan["segments"]
    ] == [
        {"device": "cpu", "workloads": ["layer0/dense"], "after": []},
        {"device": "opencl", "workloads": ["layer1/dense"], "after": [0]},
        {"device": "cpu", "workloads": ["layer2/dense"], "after": [1]},
    ]
    assert [(t["source"], t["target"], t["kind"], t["bytes"]) for t in plan["transfers"]] == [
        ("cpu", "opencl", "copy", 256),
        ("opencl", "cpu", "copy", 256),
    ]
    assert plan["memory"]["opencl"] == {"arena": 512, "lower_bound": 512, "unshared": 512}
    dag = model.plan({"x": (4, 16)}).dag
    kinds = [dag.nodes[node]["kind"] for node in nx.topological_sort(dag)]
    assert kinds == ["segment", "transfer", "segment", "transfer", "segment"]
    assert_matches(model.run(feed), peer(source, feed))


def test_branches_on_two_devices_do_not_wait_for_each_other(cpu):
    net = Net()
    stem = net.Softmax(net.input([2, 3]))
    left, right = net.Softmax(stem), net.Exp(stem, name="right")
    model = cpu.load(net.model(net.Add(left, right)), pins={"right": "reference"})
    plan = model.plan().to_dict()
    assert [segment["after"] for segment in plan["segments"]] == [[], [0], [0], [1, 2]]
    assert {transfer["kind"] for transfer in plan["transfers"]} == {"import"}


def test_the_order_of_devices_decides(opencl):
    source, feed = chain(2)
    with fe.Engine(["opencl:0", "cpu"]) as engine:
        plan = plan_of(engine.load(source, placement="ordered"), feed)
    assert [segment["device"] for segment in plan["segments"]] == ["opencl"]


def test_a_fallback_says_why_and_can_be_refused(cpu):
    net = Net()
    source = net.model(net.Relu(net.input([3], "float64"), name="wide"))
    model = cpu.load(source)
    [workload] = model.plan().to_dict()["workloads"]
    assert (workload["device"], workload["reason"]) == (
        "reference",
        "cpu has no max kernel for float64",
    )
    assert_matches(model.run(net.feed), peer(source, net.feed), tolerance=0)
    with pytest.raises(fe.UnsupportedError, match="'wide': cpu has no max kernel for float64"):
        cpu.load(source, fallback=False)
    with pytest.raises(fe.UnsupportedError, match="'wide' is pinned to cpu"):
        cpu.load(source, pins={"wide": "cpu"})


@pytest.mark.parametrize(
    "options, error, words",
    [
        (
            {"pins": {"layer0/dens": "cpu"}},
            fe.InputError,
            "matches no node: did you mean 'layer0/dense'",
        ),
        ({"pins": {"*": "opencl"}}, fe.DeviceError, "list it in the engine's devices"),
        ({"pins": {"*": "gpu"}}, fe.DeviceError, "unknown device 'gpu'"),
        ({"pins": {"*": "cpu", "layer1*": "reference"}}, fe.InputError, "on two devices"),
        ({"pins": {"*": "reference"}, "fallback": False}, fe.UnsupportedError, "fallback=False"),
        ({"pins": "opencl"}, fe.InputError, "pins must be a dict"),
        ({"outputs": [0]}, fe.InputError, "outputs must be a list of names"),
        ({"placement": "fastest"}, fe.UnsupportedError, "placement 'fastest'"),
        ({"outputs": ["nothing"]}, fe.InputError, "no tensor 'nothing'"),
    ],
)
def test_options_that_cannot_be_honoured_raise(cpu, options, error, words):
    with pytest.raises(error, match=words):
        cpu.load(chain(2)[0], **options)


def test_an_unnamed_node_is_pinned_by_its_output(cpu):
    source, feed = chain(1)
    source.graph.node[1].name = ""
    plan = plan_of(cpu.load(source, pins={"layer0/tanh:0": "reference"}), feed)
    assert [w["device"] for w in plan["workloads"]] == ["cpu", "reference"]


@pytest.mark.parametrize("reader", ["Transpose", "Relu"])
def test_a_pinned_transpose_stays_on_its_device(cpu, reader):
    net = Net()
    y = net.Transpose(net.input([2, 3, 4]), perm=[1, 0, 2], name="pinned")
    plan = cpu.load(net.model(getattr(net, reader)(y)), pins={"pinned": "reference"}).plan()
    assert [w["device"] for w in plan.to_dict()["workloads"]] == ["reference", "cpu"]


def test_outputs_may_be_intermediate_tensors(cpu):
    source, feed = chain(2)
    outputs = cpu.load(source, outputs=["layer0/tanh:0", "layer0/dense:0"]).run(feed)
    assert list(outputs) == ["layer0/tanh:0", "layer0/dense:0"]
    np.testing.assert_allclose(outputs["layer0/tanh:0"], np.tanh(outputs["layer0/dense:0"]), 1e-5)


def reshape_by_input():
    net = Net()
    x, shape = net.input([("n", 4), 6], name="x"), net.input([2], "int64", name="shape")
    y = net.Exp(x)
    rows = net.Softmax(net.Reshape(y, net.Neg(net.Neg(shape)), name="reshape"))
    return net.model(
        net.Transpose(rows), net.Add(y, net.ReduceMax(rows)), net.Shape(rows)
    ), net.feed


def test_a_reshape_whose_shape_is_an_input_is_deferred(engine):
    source, feed = reshape_by_input()
    model = engine.load(source, fallback=False)
    [node] = plan_of(model, feed)["deferred"]
    assert (node["name"], node["op"], node["after"]) == ("reshape/shape", "resolve_shape", ["neg2"])
    assert nx.is_directed_acyclic_graph(model.plan({"x": (4, 6)}).dag)
    for shape in ([3, 8], [-1, 2], [0, 6], [24, 1], [3, 8]):
        feed["shape"] = np.array(shape)
        assert_matches(model.run(feed), peer(source, feed))
        with pytest.raises(fe.InputError, match=r"'reshape/shape'.*reshape \(4, 6\) to \(5, -1\)"):
            model.run(feed | {"shape": [5, -1]})


async def test_deferred_nodes_run_on_the_trio_executor(opencl):
    source, feed = reshape_by_input()
    feeds = [feed | {"shape": np.array([rows, -1])} for rows in (1, 2, 3, 4, 6, 8)]
    async with fe.AsyncEngine(["cpu", "opencl"]) as engine:
        model = await engine.load(source, pins={"exp*": "opencl", "softmax*": "opencl"})
        async with model.stream(feeds) as results:
            outputs = [result async for _, result in results]
    for each, result in zip(feeds, outputs, strict=True):
        assert_matches(result, peer(source, each))
