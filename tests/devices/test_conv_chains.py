"""Convolutions that are joined into one kernel give the results that they give apart."""

import math
import re
from functools import partial

import numpy as np
import pytest

import flowengine as fe
from flowengine.comparing import compare_devices, compare_precision
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.kernels import lowering_chain, lowering_int16
from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.importers import read_graph
from flowengine.loading import prepare_graph
from flowengine.options import LoadOptions
from flowengine.passes import conv_chains
from flowengine.testing import SimulatedDevice
from tests.conftest import open_variant
from tests.devices.test_instruction_sets import SETS, assembly_of
from tests.devices.test_int16_products import gains
from tests.support.groups import same
from tests.support.nets import Net, assert_matches, ops_of, peer, plan_of
from tests.support.plugins import ToyDevice


@pytest.fixture(scope="module", params=["reference", "cpu", "cpu-guarded", "cpu-narrow-guarded"])
def engine(request):
    with open_variant(request) as engine:
        yield engine


@pytest.fixture
def small_pictures(monkeypatch):
    """Chains are made however small their pictures are, and cut into strips of five columns."""
    monkeypatch.setattr(conv_chains, "_LARGE", 0)
    monkeypatch.setattr(conv_chains, "_LEAST_WIDTH", 0)
    monkeypatch.setattr(lowering_chain, "_WIDEST_STRIP", 5)


def conv(net, x, channels, filters, kernel=(1, 1), **window):
    weights = net.weights(filters, channels, *kernel) / np.float32(channels**0.5)
    return net.Clip(net.Conv(x, weights, net.weights(filters), **window), -1.0, 6.0)


def depthwise(net, x, channels, kernel=(3, 3), pads=(1, 1, 1, 1), **window):
    weights, bias = net.weights(channels, 1, *kernel), net.weights(channels)
    return net.Relu(net.Conv(x, weights, bias, group=channels, pads=pads, **window))


def inverted_residual(net, shape=(2, 24, 13, 17), expanded=100):
    x, channels = net.input(shape), shape[1]
    y = depthwise(net, conv(net, x, channels, expanded), expanded)
    return net.Add(conv(net, y, expanded, channels), x)


def first_layers(net, height=("h", 31), width=("w", 45)):
    y = conv(
        net, net.input([("n", 2), 3, height, width]), 3, 19, (3, 3), strides=[2, 2], pads=[1] * 4
    )
    y = conv(net, depthwise(net, y, 19), 19, 35)
    return conv(net, depthwise(net, y, 35, pads=(0, 0, 1, 1), strides=[2, 2]), 35, 7)


def around(net, shape, **window):
    return depthwise(net, conv(net, net.input(shape), shape[1], 21), 21, **window)


def with_a_picture_in_each_epilogue(net):
    x, other = net.input([1, 8, 9, 11]), net.input([1, 20, 9, 11])
    other = net.MaxPool(other, kernel_shape=[3, 3], pads=[1] * 4)
    y = net.Mul(depthwise(net, net.Add(conv(net, x, 8, 20), other), 20), other)
    return net.Sub(conv(net, y, 20, 20), other)


CASES = {
    "an inverted residual": inverted_residual,
    "first layers": first_layers,
    "one pixel": lambda net: first_layers(net, ("h", 5), ("w", 5)),
    "one column": lambda net: inverted_residual(net, (1, 8, 9, 1)),
    "no pictures": lambda net: inverted_residual(net, (("n", 0), 8, 9, 9)),
    "depthwise first": lambda net: conv(net, depthwise(net, net.input([1, 97, 6, 23]), 97), 97, 90),
    "dilated": lambda net: around(net, [1, 4, 12, 14], pads=(2, 4, 3, 1), dilations=[2, 3]),
    "steps longer than the window": lambda net: around(
        net, [2, 4, 17, 29], kernel=(2, 1), pads=(0, 0, 0, 0), strides=[3, 4]
    ),
    "windows of only padding": lambda net: around(net, [1, 4, 4, 6], pads=(5, 13, 4, 12)),
    "a picture in each epilogue": with_a_picture_in_each_epilogue,
}


@pytest.mark.parametrize("name", CASES)
def test_a_chain_matches_onnx_runtime(engine, small_pictures, name):
    net = Net()
    source = net.model(CASES[name](net))
    model = engine.load(source)
    assert ops_of(model, net.feed).count("conv_chain") == 1
    assert "conv" not in ops_of(model, net.feed)
    assert_matches(model.run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("name", ["an inverted residual", "depthwise first"])
def test_a_chain_in_int16_matches_onnx_runtime(engine, small_pictures, monkeypatch, name):
    monkeypatch.setattr(lowering_int16, "_WORTHWHILE", math.inf)
    net = Net()
    source = net.model(CASES[name](net))
    model = engine.load(source, precision="fast")
    [chain] = [each for each in plan_of(model, net.feed)["workloads"] if each["op"] == "conv_chain"]
    assert chain["multiplies_in"] == ("int16" if gains(engine) else "float32")
    assert_matches(model.run(net.feed), peer(source, net.feed), 1e-3)


def test_a_narrow_last_convolution_leaves_the_others_their_wide_vectors():
    """LLVM would split those in two, or end the process if they are products of int16."""
    instructions, net = SETS["avx512-vnni"][0], Net()
    y = depthwise(net, conv(net, net.input([1, 48, 64, 64]), 48, 288), 288)
    options, target = LoadOptions("ordered", precision="fast"), instructions.target
    graph = prepare_graph(read_graph(net.model(conv(net, y, 288, 4))), options, []).graph
    conv_chains.chain_convolutions(graph, lambda chain, members: True)
    chains = [each for each in graph.workloads if each.op.name == "conv_chain"]
    [signature] = LoweredModel(chains, target, partial(core_tiles, target)).signatures
    assert [stage.kernel.lanes(target) == 16 for stage in signature.kernel.stages] == [1, 1, 0]
    source = print_kernel(signature, target, "f")
    assert '"min-legal-vector-width"="512"' in source
    assert re.search(r"vpdpwssd.*zmm", assembly_of(source, instructions.machine()))


def test_a_wide_picture_has_the_same_bits_on_any_number_of_threads():
    net, results = Net(), []
    source = net.model(inverted_residual(net, (1, 16, ("h", 37), ("w", 700)), expanded=96))
    for threads in (1, 3):
        with fe.Engine(["cpu"], threads=threads) as engine:
            model = engine.load(source)
            assert "conv_chain" in ops_of(model, net.feed)
            results.append(model.run(net.feed))
    assert same(*results)
    assert_matches(results[0], peer(source, net.feed))


def test_a_picture_that_is_too_small_is_refused_with_the_name_of_the_window(cpu):
    net = Net()
    y = around(net, [1, 4, ("h", 2), ("w", 9)], pads=(0, 0, 0, 0))
    with pytest.raises(fe.InputError, match="node 'conv2': a window of 3 does not fit"):
        cpu.load(net.model(y)).run(net.feed)
    with pytest.raises(fe.InputError, match="node 'conv4': at 'conv2', which is fused into it, a"):
        cpu.load(net.model(conv(net, y, 21, 5))).run(net.feed)


def test_a_chain_has_the_name_of_its_last_convolution(cpu, small_pictures):
    net = Net()
    plan = plan_of(cpu.load(net.model(inverted_residual(net))), net.feed)
    [chain] = [each for each in plan["workloads"] if each["op"] == "conv_chain"]
    assert (chain["name"], chain["weights_stored_as"]) == ("conv4", "float32")
    assert chain["sources"] == ["conv0", "clip1", "conv2", "relu3", "conv4", "clip5"]


@pytest.mark.parametrize("devices", [("cpu", "opencl"), ("opencl", "cpu")])
def test_a_chain_is_compared_with_a_device_that_has_none(opencl, small_pictures, devices):
    net = Net()
    graph = read_graph(net.model(inverted_residual(net, (1, 8, 9, 9))))
    assert compare_devices(graph, net.feed, *devices, 1e-4).problem is None
    net.feed["x0"] = np.full_like(net.feed["x0"], np.inf)  # which is NaN after the first filter
    place = compare_devices(graph, net.feed, *devices, 1e-4).place
    assert "'conv4' (conv_chain), with 'conv0'" in place


def test_the_loss_of_fp16_is_laid_to_the_chain_that_it_replaces(small_pictures):
    net = Net()
    graph = read_graph(net.model(inverted_residual(net, (1, 8, 9, 9))))
    losses = compare_precision(graph, net.feed, "cpu", "fp16").losses
    assert "'conv4' (conv_chain), with 'conv0'" in losses[0].place


@pytest.mark.parametrize("per_workload", [False, True])
def test_a_simulated_device_shares_a_chains_traced_time_among_its_members(
    cpu, small_pictures, per_workload
):
    net = Net()
    source = net.model(first_layers(net, 31, 45))
    model = cpu.load(source)
    assert ops_of(model, net.feed)[0] == "conv_chain"
    with cpu.trace(per_workload=per_workload) as trace:
        model.run(net.feed)
    with fe.Engine([SimulatedDevice.from_trace(trace, "cpu")]) as engine:
        twin = engine.load(source)
        assert_matches(twin.run(net.feed), peer(source, net.feed))
        convs = [each for each in plan_of(twin, net.feed)["workloads"] if each["op"] == "conv"]
    assert len(convs) == 5 and all(each["device"] == "cpu" and each["seconds"] for each in convs)


def test_convolutions_stay_apart_where_a_chain_would_not_pay_or_fit(cpu, small_pictures):
    net = Net()
    expanded = conv(net, net.input([1, 8, 9, 9]), 8, 16)
    read_twice = depthwise(net, expanded, 16), expanded
    deep = depthwise(net, conv(net, net.input([1, 64, 9, 9]), 64, 16), 16)
    far = around(net, [1, 4, 9, 9], pads=[40] * 4, dilations=[40, 40])
    source = net.model(*read_twice, deep, far)
    model = cpu.load(source)
    assert ops_of(model, net.feed).count("conv") == 6
    assert_matches(model.run(net.feed), peer(source, net.feed))


def test_an_engine_with_opencl_keeps_them_apart_so_that_any_placement_can_run_them(
    both, small_pictures
):
    net = Net()
    assert ops_of(both.load(net.model(inverted_residual(net))), net.feed).count("conv") == 3


@pytest.mark.parametrize("pins, on_plugin", [({}, 2), ({"*": "cpu"}, 0)])
def test_a_plugin_keeps_the_convolutions_that_it_can_run(small_pictures, pins, on_plugin):
    net = Net()
    source = net.model(inverted_residual(net, (1, 8, 9, 9)))
    with fe.Engine([ToyDevice(), "cpu"]) as engine:
        model = engine.load(source, placement="ordered", pins=pins)
        places = [(each["op"], each["device"]) for each in plan_of(model, net.feed)["workloads"]]
        assert places.count(("conv", "toy")) == on_plugin
        assert (("conv_chain", "cpu") in places) == bool(pins)
        assert_matches(model.run(net.feed), peer(source, net.feed))
