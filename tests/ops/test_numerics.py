"""The corners of arithmetic, against the definitions in float64 or Python integers."""

import math

import numpy as np
import pytest

import flowengine as fe
from flowengine.layers.graph import layer as as_layer
from flowengine.layers.terms import trace
from tests.support.nets import Net

DEFINITIONS = {
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Cos": np.cos,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Round": np.rint,
    "Relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("operator", DEFINITIONS)
def test_functions_are_accurate_over_the_whole_range(engine, operator):
    magnitudes = np.concatenate([np.logspace(-30, 30, 4000), np.linspace(0, 100, 20000), [np.inf]])
    magnitudes = np.concatenate([magnitudes, np.linspace(0, 1, 5001), np.arange(9000) * np.pi / 2])
    values = np.concatenate([magnitudes, -magnitudes, [np.nan]])
    net = Net()
    model = net.model(getattr(net, operator)(net.input(values.shape, values=values)))
    [result] = engine.load(model, fallback=False).run(net.feed).values()
    with np.errstate(all="ignore"):
        expected = DEFINITIONS[operator](net.feed["x0"].astype("float64")).astype("float32")
    np.testing.assert_allclose(result, expected, rtol=6e-7, atol=3e-38)


def test_integer_division_truncates_and_never_traps(engine):
    lowest = -(2**63)
    net = Net()
    a = net.input([6], "int64", values=[7, -7, 7, 5, lowest, 2**62 + 1])
    b = net.input([6], "int64", values=[2, 2, -2, 0, -1, 1])
    [result] = engine.load(net.model(net.Div(a, b))).run(net.feed).values()
    assert result.tolist() == [3, -3, -3, 0, lowest, 2**62 + 1]


def test_nan_survives_extremes_from_either_side(engine):
    net = Net()
    a, b = net.input([3], values=[np.nan, 1, 2]), net.input([3], values=[1, np.nan, 3])
    model = net.model(net.Max(a, b), net.Min(a, b), net.ReduceMax(b), net.Softmax(b))
    high, low, peak, softmax = engine.load(model).run(net.feed).values()
    np.testing.assert_array_equal(high, [np.nan, np.nan, 3])
    np.testing.assert_array_equal(low, [np.nan, np.nan, 2])
    assert np.isnan(peak).all() and np.isnan(softmax).all()


def test_a_long_sum_keeps_its_late_terms(engine):
    net = Net()
    x = net.input([1_000_000, 2], values=np.full(2_000_000, 0.1))
    model = net.model(net.ReduceMean(x, axes=[0]), net.ReduceMean(x))
    for result in engine.load(model).run(net.feed).values():
        np.testing.assert_allclose(result, 0.1, rtol=5e-5)


def test_layer_norm_copes_with_a_large_mean(engine):
    net = Net()
    x = net.input([4], values=[10000, 10001, 10002, 10003])
    model = net.model(net.LayerNormalization(x, np.ones(4, "float32"), epsilon=0.0))
    [result] = engine.load(model).run(net.feed).values()
    np.testing.assert_allclose(result, np.array([-3, -1, 1, 3]) / math.sqrt(5), rtol=1e-6)


def test_integers_wrap_round(engine):
    net = Net()
    x = net.input([9, 2], "int32", values=np.full((9, 2), 2**31 - 1))
    zero = net.input([9, 1], "int32", values=np.zeros(9))
    source = net.model(net.Where(net.Greater(net.Add(x, np.int32([1])), x), zero, x, name="y"))
    assert (engine.load(source).run(net.feed)["y:0"] == 2**31 - 1).all()


def calling(function):
    return as_layer(lambda x, *, name=None: trace(lambda t: t.call(function), x))


@pytest.mark.parametrize(
    "layer, definition",
    [
        (fe.layers.elu, lambda x: np.where(x < 0, np.expm1(x), x)),
        (fe.layers.soft_relu, lambda x: np.logaddexp(0, x)),
        (calling("expm1"), np.expm1),
        (calling("log1p"), np.log1p),
    ],
    ids=["elu", "soft_relu", "expm1", "log1p"],
)
def test_layers_keep_the_digits_of_small_results(engine, layer, definition):
    magnitudes = np.concatenate([np.logspace(-30, 30, 4000), np.linspace(0, 100, 20001), [np.inf]])
    values = np.concatenate([magnitudes, -magnitudes, [np.nan]]).astype("float32")
    graph = fe.Graph()
    graph.output("y", layer(graph.input("x", values.shape)))
    with np.errstate(all="ignore"):
        expected = definition(values.astype("float64")).astype("float32")
    found = engine.load(graph, fallback=False).run(values)["y"]
    np.testing.assert_allclose(found, expected, rtol=6e-7, atol=3e-38)
