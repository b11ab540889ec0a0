"""Graphs whose fused or merged form could easily give another answer than the original."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.nets import Net, assert_matches, ops_of, peer


def attention(net, q, k, v, adjust=lambda scores: scores):
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    return net.model(net.MatMul(net.Softmax(adjust(scores)), v))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("fill", [-np.inf, np.finfo("f").min])
def test_a_masked_key_may_be_nan(engine, queries, fill):
    net = Net()
    q, k, v = (net.input([1, 2, length, 8]) for length in (queries, 7, 7))
    net.feed[k][:, :, 5:] = np.nan
    keep = net.input([7], "bool", values=np.arange(7) < 5)
    source = attention(net, q, k, v, lambda scores: net.Where(keep, scores, np.float32(fill)))
    model, expected = engine.load(source), peer(source, net.feed)
    assert all(np.isfinite(y).all() for y in expected.values())
    assert_matches(model.run(net.feed), expected)


def test_tiny_factors_on_both_operands_stay_apart(cpu):
    net = Net()
    q, k, v = (net.input([1, 2, 5, 8]) for _ in range(3))
    for name in q, k:
        net.feed[name] *= np.float32(1e25)
    source = attention(net, net.Mul(q, 1e-25), net.Mul(k, 1e-25), v)
    model = cpu.load(source)
    assert "attention" in ops_of(model, net.feed)
    assert_matches(model.run(net.feed), peer(source, net.feed))


def test_weights_too_small_for_float16_are_not_merged_with_others(cpu):
    net = Net()
    x = net.input([1, 1, 5, 8])
    scaled = (net.weights(8, 8) * np.float32(factor) for factor in (1, 1, 1e-7))
    net.feed[x] = net.feed[x] / 4
    source = attention(net, *(net.MatMul(x, weights) for weights in scaled))
    assert ops_of(cpu.load(source, precision="fp16"), net.feed).count("matmul") == 2


def test_narrow_constants_need_no_fallback_without_the_passes(cpu):
    net = Net()
    table = net.weights(6, 4).astype(ml_dtypes.bfloat16)
    rows = net.input([3], "int64", values=[5, 0, 2])
    model = cpu.load(
        net.model(net.Gather(net.Cast(table, to=1), rows)), optimize=False, fallback=False
    )
    [found] = model.run(net.feed).values()
    np.testing.assert_array_equal(found, table[[5, 0, 2]].astype("f"))
