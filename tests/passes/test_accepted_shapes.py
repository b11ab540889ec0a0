"""The passes must not change which shapes a graph accepts.

Every axis is open under a name of its own, so that any may turn out to be 1, and be broadcast.
"""

import itertools

import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, ops_of


def opened(net, extents, *fixed, dtype="float32"):
    named = [(f"x{len(net.inputs)}_{axis}", n) for axis, n in enumerate(extents)]
    return net.input([*named, *fixed], dtype)


def attention(net, adjust, keys=None):
    q = opened(net, [2, 3, 4], 8)
    k, v = keys or opened(net, [2, 3, 5], 8), opened(net, [2, 3, 5], 6)
    return net.MatMul(net.Softmax(adjust(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])))), v)


def added_mask(net):
    return attention(net, lambda scores: net.Add(scores, opened(net, [2, 3, 4, 5])))


def fixed_mask(net):
    return attention(net, lambda scores: net.Add(scores, net.weights(2, 3, 4, 5)))


def computed_mask(net):
    def adjust(scores):
        keep = net.Less(opened(net, [4], 1), net.Add(opened(net, [5]), 1.0))
        return net.Where(keep, scores, np.finfo("f").min)

    return attention(net, adjust)


def one_key(net):
    keys = net.input([2, 3, 1, 8])
    return attention(net, lambda scores: net.Add(scores, opened(net, [4, 5])), keys)


def expanded_keys(net):
    keys = net.Expand(opened(net, [2, 3, 5], 8), [2, 3, 5, 8])
    return attention(net, lambda scores: scores, keys)


def rotary(net, x=None):
    x = x or opened(net, [2, 3, 4], 8)
    lower, upper = (net.Slice(x, [start], [start + 4], [3]) for start in (0, 4))
    across = net.Mul(net.Concat(net.Neg(upper), lower, axis=-1), opened(net, [3, 4], 8))
    return net.Add(net.Mul(x, opened(net, [2, 3, 4], 8)), across)


def fixed_rotary(net):
    return rotary(net, net.input([2, 3, 4, 8]))


def normalisation(net):
    x = opened(net, [2, 3, 4])
    root = net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes=[-1]), 1e-5))
    return net.Add(net.Mul(net.Div(x, root), net.weights(4)), opened(net, [2, 3, 4]))


def product_and_sum(net):
    a, b = opened(net, [2, 4, 3]), net.Transpose(opened(net, [2, 5, 3]), perm=[0, 2, 1])
    return net.Add(net.Relu(net.Add(net.MatMul(a, b), net.weights(4, 5))), opened(net, [2, 4, 5]))


def convolution_and_sum(net):
    x = net.Pad(net.input([("n", 2), 3, ("h", 4), ("w", 5)]), [0, 0, 1, 1] * 2)
    y = net.Mul(net.Conv(x, net.weights(2, 3, 3, 3)), net.weights(2, 1, 1))
    return net.Add(y, opened(net, [2, 2, 4, 5]))


ATTENTIONS = [added_mask, fixed_mask, computed_mask, one_key, expanded_keys]
OTHERS = [rotary, fixed_rotary, normalisation, product_and_sum, convolution_and_sum]


def feeds(net):
    """One axis is empty or too long, or one or two are 1."""
    axes = {info.name: info.type.tensor_type.shape.dim for info in net.inputs}
    names = [axis.dim_param for each in axes.values() for axis in each if axis.dim_param]
    changes = [{name: extent} for name in names for extent in (0, 1, 7)]
    for change in [{}, *changes, *(dict.fromkeys(p, 1) for p in itertools.combinations(names, 2))]:
        pairs = ((name, zip(axes[name], x.shape, strict=True)) for name, x in net.feed.items())
        yield {name: net.weights(*(change.get(a.dim_param, n) for a, n in s)) for name, s in pairs}


@pytest.mark.parametrize("build", ATTENTIONS + OTHERS)
def test_optimising_accepts_and_refuses_the_same(cpu, build):
    source = (net := Net()).model(build(net))
    optimised, plain = cpu.load(source), cpu.load(source, optimize=False)
    assert ("attention" in ops_of(optimised, net.feed)) == (build in ATTENTIONS)
    refused = []
    for feed in feeds(net):
        try:
            expected = plain.run(feed)
        except fe.InputError:
            refused.append(feed)
        else:
            assert_matches(optimised.run(feed), expected)
    assert refused
    for feed in refused:
        with pytest.raises(fe.InputError):
            optimised.run(feed)
