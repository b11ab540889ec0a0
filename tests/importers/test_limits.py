"""Past a limit a model is refused quickly, and below the limits its cost is linear."""

import itertools
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import flowengine as fe
from benchmarks import scaling
from flowengine.devices import host
from flowengine.ops import limits
from tests.support.nets import Net, assert_matches, ops_of, peer

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import flowengine as fe
try:
    print(*fe.Engine(["cpu"], threads=2).load(sys.argv[1]).run([1.0], timeout=1).values())
except (fe.FlowError, TimeoutError) as error:
    print(type(error).__name__, error)
"""


def of_one_input(build):
    net = Net()
    return net.model(build(net, net.input([1], name="x")))


def functions(levels, calls):
    """Each calls the next so many times."""
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    model = of_one_input(lambda net, x: net.F0(x, domain="own"))
    model.opset_import.append(opsets[1])
    for level in range(levels):
        callee, domain = (f"F{level + 1}", "own") if level + 1 < levels else ("Neg", "")
        nodes = [
            helper.make_node(callee, [f"{n}"], [f"{n + 1}"], domain=domain) for n in range(calls)
        ]
        function = helper.make_function("own", f"F{level}", ["0"], [f"{calls}"], nodes, opsets)
        model.functions.append(function)
    return model


def nested_scans(levels):
    """Each has 32 rounds, which would be written out."""
    node = helper.make_node("Neg", ["s0"], ["t0"])
    for level in range(levels):
        inputs = [onnx.ValueInfoProto(name=f"{name}{level}") for name in "se"]
        body = helper.make_graph([node], "body", inputs, [onnx.ValueInfoProto(name=f"t{level}")])
        operands = [f"s{level + 1}", "rounds"], [f"t{level + 1}"]
        node = helper.make_node("Scan", *operands, body=body, num_scan_inputs=1)
    net = Net()
    net.input([1], name=f"s{levels}")
    net.nodes.append(node)
    net.constants.append(numpy_helper.from_array(np.zeros(32, "f"), "rounds"))
    return net.model(f"t{levels}")


def doubling(net, x):
    constant = net.Identity(np.float32([1]))
    for _ in range(36):
        constant = net.Concat(constant, constant, axis=0)
    return net.Add(x, net.ReduceSum(constant))


def sparse(net, x):
    values, places = (numpy_helper.from_array(np.ones(1, t)) for t in ("float32", "int64"))
    gibibyte = helper.make_sparse_tensor(values, places, [2**28])
    return net.Sum(x, *(net.Constant(sparse_value=gibibyte) for _ in range(16)))


def many_nodes():
    model = of_one_input(lambda net, x: net.Neg(x))
    model.graph.node.extend(onnx.NodeProto(op_type="Neg", input=["x"]) for _ in range(200_000))
    return model


def high_rank():
    model = of_one_input(lambda net, x: net.Neg(x))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [1] * 99))
    return model


CASES = {
    "bytes": (lambda: of_one_input(lambda n, x: n.Expand(x, [2**20] * 2)), "size in bytes is"),
    "sparse": (lambda: of_one_input(sparse), "size in bytes is 17179869184"),
    "rank of an input": (high_rank, "rank is 99, and the limit is 32"),
    "rank of a result": (lambda: of_one_input(lambda n, x: n.Reshape(x, [1] * 33)), "rank is 33"),
    "nodes": (many_nodes, "nodes is 200001, and the limit is 200000"),
    "nodes in functions": (lambda: functions(12, 10), "nodes is 1111111111111"),
    "depth of functions": (lambda: functions(5000, 1), "depth"),
    "depth of subgraphs": (lambda: nested_scans(25), "depth"),
    "loops in loops": (lambda: nested_scans(6), "TimeoutError"),
    "folding": (lambda: of_one_input(doubling), "OutOfMemoryError"),
    "just below": (lambda: functions(23, 1), "[-1.]"),
}


@pytest.mark.parametrize("name", CASES)
def test_under_caps_on_memory_and_processor_time(tmp_path, name):
    make, words = CASES[name]
    onnx.save(make(), tmp_path / "m.onnx")
    command = [sys.executable, "-c", CAPPED, tmp_path / "m.onnx"]
    assert words in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("limit", ["FOLDED_GROWTH", "FOLDED_TOTAL", "FOLDED_WORK"])
def test_past_a_limit_on_folding_a_constant_is_computed_in_each_run(cpu, monkeypatch, limit):
    net = Net()
    source = net.model(
        net.Add(net.input([20, 20]), net.MatMul(net.weights(20, 1), net.weights(1, 20)))
    )
    assert "matmul" not in ops_of(cpu.load(source), net.feed)
    monkeypatch.setattr(limits, limit, 100)
    model = cpu.load(source)
    assert ops_of(model, net.feed) == ["matmul"]
    assert_matches(model.run(net.feed), peer(source, net.feed))


def calls_in(function):
    """A measure of cost that no other load on the machine can change."""
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("form", scaling.FORMS)
def test_loading_and_planning_make_linearly_many_calls(cpu, form):
    _, small, large = (scaling.phases(cpu, form(count), calls_in) for count in (50, 400, 1200))
    assert max(np.divide(large, small)) < 3 * 1.2


@pytest.mark.parametrize(
    "membership, files, cores, memory",
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000"}, 2, 1000),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1, None),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
            3,
            4096,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
)
def test_a_containers_quota(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert host.cores() == cores
    assert host.memory() == memory if memory else host.memory() > 1 << 28


def test_with_no_limit_large_requests_take_turns_in_half_of_the_memory(monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: 100 << 20)
    net = Net()
    x = net.input([("n", 1), 1], name="x")
    source = net.model(net.ReduceSum(net.MatMul(x, net.Transpose(x)), name="sum"))
    with fe.Engine(["cpu"], threads=4) as engine:
        model, column = engine.load(source), np.ones((3000, 1), "float32")
        assert [y["sum:0"].item() for _, y in model.stream([column] * 12)] == [9e6] * 12
        assert 36e6 < engine.device("cpu").memory().peak < 50 << 20
        with pytest.raises(fe.OutOfMemoryError, match="half of the host's memory"):
            model.run(np.ones((4000, 1), "float32"))
