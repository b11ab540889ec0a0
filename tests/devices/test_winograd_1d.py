"""Winograd's method along sequences, at the lengths where its patches and blocks end."""

import numpy as np
import pytest

from tests.support.nets import Net, assert_matches, peer


@pytest.mark.parametrize("taps, dilation", [(3, 1), (4, 5), (11, 3)])
def test_every_length_and_batch(engine, taps, dilation):
    net, random = Net(), np.random.default_rng(0)
    x, pads = net.input([("n", 1), 40, ("t", 9)]), [(taps - 1) * dilation, 0]
    source = net.model(net.Conv(x, net.weights(150, 40, taps), dilations=[dilation], pads=pads))
    model = engine.load(source)
    for length in (*range(1, 26), 191, 192, 193, 1001):
        feed = {x: random.standard_normal((1 + length % 3, 40, length), np.float32)}
        assert_matches(model.run(feed), peer(source, feed), 1e-5)


def test_a_nan_stays_near_its_window_and_in_its_sequence(engine):
    net, x = Net(), np.ones((2, 40, 64), np.float32)
    y = net.Conv(net.input([2, 40, ("t", 64)]), net.weights(48, 40, 7), pads=[3, 3])
    x[1, 5, 0] = x[1, 5, 33] = np.nan
    is_nan = np.isnan(engine.load(net.model(y)).run(x)[y])
    assert is_nan[1, :, [*range(4), *range(30, 37)]].all()
    assert not is_nan[0].any()
    assert not is_nan[1, :, [*range(4, 24), *range(40, 64)]].any()
