"""Kernels that follow numbers from their inputs stay within their tensors, whatever those are."""

import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import Net

# An operator of a (2, 19, 5, 5) tensor and 21 indices, and the extent that those must fit.
LOOKUPS = {
    "Gather": (lambda net, x, at: net.Gather(x, at, axis=3), 5),
    "GatherElements": (
        lambda net, x, at: net.GatherElements(x, net.Reshape(at, [1, 21, 1, 1]), axis=1),
        19,
    ),
    "ScatterND": (
        lambda net, x, at: net.ScatterND(x, net.Unsqueeze(at, [1]), net.weights(21, 19, 5, 5)),
        2,
    ),
    "RoiAlign": (lambda net, x, at: net.RoiAlign(x, net.weights(21, 4), at), 2),
}


@pytest.mark.parametrize("operator", LOOKUPS)
def test_bad_indices_are_named(any_tiling, operator):
    net, (build, extent) = Net(), LOOKUPS[operator]
    y = build(net, net.input([2, 19, 5, 5]), net.input([21], "int64", name="at", values=[0] * 21))
    model = any_tiling.load(net.model(y), fallback=False)
    for place, index in ((0, extent), (20, -extent - 1), (7, 2**32), (17, -(2**63))):
        bad = np.where(np.arange(21) == place, index, 0)
        with pytest.raises(
            fe.InputError, match=f"index {index} is out of range .* {extent} entries"
        ):
            model.run(net.feed | {"at": bad})
    model.run(net.feed)


def test_a_region_that_is_not_finite_or_is_far_away_gives_zeros(any_tiling):
    net = Net()
    corners = [[np.nan] * 4, [0, 0, np.inf, np.inf], [-np.inf, 0, 1, 1], [1e30, 1e30, 1e30, 1e30]]
    x, boxes = net.input([1, 3, 4, 4]), net.input([4, 4], values=corners)
    model = net.model(*(net.RoiAlign(x, boxes, [0] * 4, sampling_ratio=n) for n in (0, 2)))
    for y in any_tiling.load(model, fallback=False).run(net.feed).values():
        np.testing.assert_array_equal(y, np.zeros((4, 3, 1, 1), "float32"), strict=True)


def test_a_region_of_no_picture_is_refused(any_tiling):
    net = Net()
    x, images = net.input([("n", 0), 3, 64, 64]), net.input([1], "int64", values=[0])
    model = any_tiling.load(net.model(net.RoiAlign(x, [[0.0, 0.0, 60.0, 60.0]], images)))
    with pytest.raises(fe.InputError, match="index 0 is out of range"):
        model.run(net.feed)
