"""New sizes compile nothing, and nearby sizes share a layout and a pooled arena."""

import random

import numpy as np
import pytest

from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.program import KernelProgram
from flowengine.schedulers.planning import arena
from flowengine.schedulers.planning.plan import rounded_up
from tests.importers.test_onnx_control import Nest
from tests.support.nets import assert_matches, chain, peer, plan_of
from tests.support.validator import run_shuffled


def test_a_capacity_covers_its_size_with_less_than_a_quarter_to_spare():
    for size in [*range(1100), 2**40 - 1, 2**40 + 1]:
        capacity = rounded_up({"n": size})
        assert size <= capacity["n"] <= size * 1.25
        assert rounded_up(capacity) == capacity
    assert {rounded_up({"n": size})["n"] for size in range(65, 129)} == {80, 96, 112, 128}


@pytest.fixture
def calls(monkeypatch):
    """Notes each time that kernels are lowered, a program is linked or an arena is packed."""
    noted = []

    def note(name, owner, attribute):
        function = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *a: noted.append(name) or function(*a))

    note("lower", LoweredModel, "__init__")
    note("link", KernelProgram, "__init__")
    note("pack", arena, "_pack")
    return noted


def scanning():
    net = Nest()
    x = net.Neg(net.input([("rows", 4), 16], name="x"))
    _, sums = net.scan([np.zeros(16, "f")], [x], lambda state, row: [net.Add(state, row)] * 2)
    return net.model(net.Add(sums, x))


@pytest.mark.parametrize(
    "any_memory, source",
    [("cpu", chain(3)[0]), ("cpu", scanning()), ("opencl-discrete", scanning())],
    ids=["chain", "scan", "scan on opencl"],
    indirect=["any_memory"],
)
def test_nearby_sizes_reuse_the_arena_and_no_size_compiles(any_memory, calls, source):
    engine, device = any_memory
    model, random = engine.load(source), np.random.default_rng(0)

    def run(rows):
        """The arena's bytes."""
        feed = {"x": random.standard_normal((rows, 16), "float32")}
        assert_matches(model.run(feed), peer(source, feed))
        [memory] = plan_of(model, feed)["memory"].values()
        assert memory["arena"] >= memory["lower_bound"] > 0
        return memory["arena"]

    first, nbytes = run(9), run(65)
    assert nbytes > first
    assert set(calls) == {"lower", "link", "pack"}
    calls.clear()
    pooled = device.memory().pooled
    assert pooled >= nbytes
    for rows in (66, 80, 71):
        assert run(rows) == nbytes
        if device.name == "cpu":  # a discrete device also pools its copies of x and the result
            assert device.memory().pooled == pooled
    assert not calls

    assert run(81) > nbytes > run(1)
    assert run(50) == nbytes > run(30)  # which would fill less than half of it
    assert calls == ["pack"] * 3


def test_a_tensor_that_shrinks_as_a_size_grows_still_has_room(cpu):
    """So the capacity of the rounded size alone would be too small for it."""
    net = Nest()
    x = net.input([("n", 65)])
    rest = net.Softmax(net.Slice(np.arange(128, dtype="f") / 9, net.Shape(x), [128]))
    source = net.model(net.Add(rest, net.total(net.Softmax(x))), net.total(net.Mul(rest, rest)))
    model = cpu.load(source)
    for n in (128, 113, 97, 112, 65):
        feed = {x: net.weights(n)}
        assert_matches(model.run(feed), peer(source, feed))
        memory = plan_of(model, feed)["memory"]["cpu"]
        tensors = plan_of(model, feed)["tensors"]
        assert max(each["offset"] + each["bytes"] for each in tensors) <= memory["arena"]


def test_only_the_first_size_has_no_room_to_spare(cpu):
    model = cpu.load(chain(3)[0])
    arenas = [model.plan({"x": (n, 16)}).to_dict()["memory"]["cpu"]["arena"] for n in (9, 65)]
    assert arenas[0] * 80 == arenas[1] * 9


def test_a_sum_overwrites_an_operand_only_at_sizes_where_that_is_not_broadcast(cpu):
    net = Nest()
    a, b = net.input([("m", 64), 16], name="a"), net.input([("n", 64), 16], name="b")
    source = net.model(net.total(net.Softmax(net.Add(net.Softmax(a), b))))
    model = cpu.load(source, optimize=False)
    for m, n in ((64, 64), (1, 64), (64, 1), (1, 1), (0, 1), (1, 0)):
        feed = {"a": net.weights(m, 16), "b": net.weights(n, 16)}
        assert_matches(model.run(feed), peer(source, feed))
        assert_matches(run_shuffled(model, feed, random.Random(0)), peer(source, feed))
        places = [each["offset"] for each in plan_of(model, feed)["tensors"]]
        if m * n > 1:
            assert (places[0] == places[1]) == (m == 64)
