"""Memory plans: checked by the validator, and run in any order over poisoned memory."""

import random

import numpy as np
import pytest

import flowengine as fe
from benchmarks import models, scaling
from flowengine import layers
from flowengine.devices.memory.buffers import Locations, aligned
from flowengine.schedulers.planning import aliasing, lifetimes
from flowengine.schedulers.planning.arena import Arena, Layout
from flowengine.schedulers.planning.lifetimes import MOST_ALIVE
from tests.support.nets import assert_matches, chain, peer, reshaped_by
from tests.support.validator import Validator, run_shuffled

WIDTH = 8


def random_graph(choose):
    """Rich in what can share memory. Every tensor on the list has the shape (rows, WIDTH)."""
    graph, numbers = fe.Graph(), np.random.default_rng(0)
    rows = choose.choice([1, 2, 4])
    tensors = [graph.input(name, (rows, WIDTH)) for name in "ab"]
    shape = graph.input("shape", (2,), "int64")
    weights = graph.constant(numbers.standard_normal((WIDTH, WIDTH), np.float32) / 3)

    def part_of(joined):
        first = choose.randint(0, joined.shape[0] - rows)
        return layers.slice(joined, (first, 0), (rows, WIDTH))

    def swap_halves(x, y):
        left, right = layers.split(x, 2, axis=1)
        return layers.concat([layers.tanh(right), left], axis=1)

    def split_and_join(x, y):
        first, second = layers.split(layers.tanh(layers.concat([x, y], axis=0)), 2, axis=0)
        tensors.append(first)
        return layers.neg(second)

    makers = [
        lambda x, y: layers.tanh(x),
        lambda x, y: x - y,
        lambda x, y: x + layers.slice(x, (0, 0), (1, WIDTH)),
        lambda x, y: x * layers.slice(y, (0, 1), (1, 1)),
        lambda x, y: layers.softmax(x),
        lambda x, y: x @ weights + y,
        lambda x, y: x @ weights + x,
        lambda x, y: layers.cast(layers.cast(x * 3, "int32"), "float32") / 3,
        lambda x, y: layers.reshape(layers.neg(layers.reshape(x, (-1,))), (rows, WIDTH)),
        lambda x, y: layers.reshape(layers.transpose(x, (1, 0)), (rows, WIDTH)),
        lambda x, y: part_of(layers.concat([x, y], axis=0)),
        lambda x, y: part_of(layers.concat([layers.concat([x, y], axis=0), x], axis=0)),
        swap_halves,
        split_and_join,
    ]
    if choose.random() < 0.3:
        makers.append(lambda x, y: layers.reshape(reshaped_by(x, shape), (rows, WIDTH)))
    for _ in range(choose.randint(4, 16)):
        x, y = choose.choice(tensors[-2:]), choose.choice(tensors)
        tensors.append(choose.choice(makers)(x, y))
    graph.output("last", tensors[-1])
    graph.output("any", choose.choice(tensors))
    graph.output("joined", layers.concat(choose.choices(tensors, k=3), axis=0))
    feed = {name: numbers.standard_normal((rows, WIDTH), np.float32) for name in "ab"}
    return graph, feed | {"shape": np.array([2, -1])}


def lay_out_apart(arena, values, roomier=None):
    keys, offsets, end = [], [], 0
    for slot, length in zip(arena.slots, values[arena.lengths].clip(0), strict=True):
        keys.append(arena.key if slot.port is None else slot.port)
        offsets.append(end if slot.port is None else 0)
        end += aligned(int(length)) * (slot.port is None)
    return Layout(arena, values, Locations(np.array(keys), np.array(offsets)), end)


def check_random_graph(engine, devices, seed, monkeypatch):
    choose = random.Random(seed)
    graph, feed = random_graph(choose)
    share = choose.choice([0.1, 0.4, 0.9])
    pins = {name: choose.choice(devices) for name in graph.node_names if choose.random() < share}
    options = {"pins": pins, "optimize": choose.random() < 0.5}
    originals = {name: array.copy() for name, array in feed.items()}
    with monkeypatch.context() as patch:
        patch.setattr(Arena, "lay_out", lay_out_apart)
        expected = engine.load(graph, **options).run(feed)
    assert all(np.isfinite(array).all() for array in expected.values())
    model = engine.load(graph, **options)
    for _ in range(4):
        assert_matches(run_shuffled(model, feed, choose), expected, tolerance=0)
    assert_matches(model.run(feed), expected, tolerance=0)
    assert_matches(feed, originals, tolerance=0)


@pytest.mark.parametrize("seed", range(150))
def test_reuse_changes_no_result_on_the_host(cpu, seed, monkeypatch):
    check_random_graph(cpu, ["cpu", "reference"], seed, monkeypatch)


@pytest.mark.parametrize("seed", range(200, 208))
@pytest.mark.parametrize("kind", ["both", "apart"])
def test_reuse_changes_no_result_with_opencl(request, kind, seed, monkeypatch):
    engine = request.getfixturevalue(kind)
    check_random_graph(engine, ["cpu", "opencl", "opencl", "reference"], seed, monkeypatch)


@pytest.mark.parametrize(
    "module, name, fault",
    [
        (aliasing, "precedes", lambda use, now, ancestors: use < now),
        (aliasing, "_start_of_run", lambda op, x: 0),
        (lifetimes, "precedes", lambda use, now, ancestors: use < now),
    ],
    ids=["in place by one order", "views of anything", "reuse by one order"],
)
def test_the_validator_finds_planted_faults(cpu, monkeypatch, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(AssertionError, match=r"races|overwritten"):
        for seed in range(150):
            choose = random.Random(seed)
            graph, _ = random_graph(choose)
            pins = {name: "reference" for name in graph.node_names if choose.random() < 0.3}
            Validator(cpu.load(graph, pins=pins, optimize=False).plan().first_stage).check()


def shares(plan):
    return [(w["op"], w["shares"]) for w in plan.to_dict()["workloads"]]


def test_a_chain_of_products_needs_two_buffers(cpu):
    plan = cpu.load(chain(50)[0]).plan({"x": (4, 16)})
    assert plan.to_dict()["memory"]["cpu"] == {"arena": 512, "lower_bound": 512, "unshared": 12544}


def test_an_elementwise_chain_needs_one_buffer(engine):
    graph = fe.Graph()
    x = graph.input("x", (64,))
    graph.output("y", layers.neg(layers.abs(layers.tanh(layers.neg(x)))))
    model = engine.load(graph, optimize=False)
    assert [kind for _, kind in shares(model.plan())] == [None, "in place", "in place", None]
    assert [memory["arena"] for memory in model.plan().to_dict()["memory"].values()] == [256]
    values = np.linspace(-1, 1, 64, dtype="float32")
    np.testing.assert_allclose(model.run(values)["y"], -np.abs(np.tanh(values)), 1e-6)


def test_split_and_concat_are_views_at_the_shapes_that_allow_it(engine):
    graph = fe.Graph()
    left, right = layers.split(graph.input("x", ("batch", 10)), 2, axis=1)
    graph.output("y", layers.concat([layers.neg(right), layers.abs(left)], axis=1))
    model = engine.load(graph)
    for batch, kind in [(1, "view"), (3, None)]:
        plan = model.plan({"x": (batch, 10)})
        assert [k for op, k in shares(plan) if op in ("slice", "concat")] == [kind] * 3
        [memory] = plan.to_dict()["memory"].values()
        assert (memory["arena"] == 0) == (batch == 1)
        x = np.arange(-5, 10 * batch - 5, dtype="float32").reshape(batch, 10)
        x.flags.writeable = False
        np.testing.assert_array_equal(model.run(x)["y"], np.hstack([-x[:, 5:], abs(x[:, :5])]))


@pytest.mark.parametrize("name", ["cpu", "opencl"])
@pytest.mark.parametrize(
    "fetch, feed",
    [
        (models.resnet50, models.image()),
        (models.mobilenet_v2, models.image()),
        (models.minilm, models.tokens(1, 128)),
    ],
    ids=["resnet50", "mobilenet_v2", "minilm"],
)
def test_a_real_models_arena_is_near_its_lower_bound(apart, downloads, name, fetch, feed):
    model = apart.load(fetch(), pins={"*": name})
    plan = model.plan({key: array.shape for key, array in feed.items()})
    validator, memory = Validator(plan.first_stage), plan.to_dict()["memory"][name]
    validator.check()
    assert memory["lower_bound"] == validator.lower_bound(name)
    assert memory["arena"] <= 1.1 * memory["lower_bound"]


def test_a_branching_model_on_two_devices(both, model_folder):
    path = model_folder / "ultraface_rfb320.onnx"
    feed, choose = dict(np.load(path.with_suffix(".npz"))), random.Random(0)
    names = fe.read_graph(path).node_names
    model = both.load(path, pins=dict.fromkeys(choose.sample(names, 12), "reference"))
    assert_matches(run_shuffled(model, feed, choose), peer(path, feed), 1e-4)


def test_more_tensors_alive_than_the_search_follows(cpu):
    source = scaling.wide(3 * MOST_ALIVE)
    feed = {"x": np.random.default_rng(0).standard_normal((4, 16), "float32")}
    assert_matches(cpu.load(source).run(feed), peer(source, feed))
