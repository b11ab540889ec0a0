"""The kernels for Attention and Rotary, and the passes that reach them, against ONNX Runtime."""

from collections import Counter

import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, ops_of, peer

BATCH, QUERIES, KEYS = ("batch", 2), ("queries", 37), ("keys", 150)
LOWEST, INF = np.finfo("float32").min, np.float32("inf")
HEADS_FIRST = {"perm": [0, 2, 1, 3]}


def resized(net, **extents):
    """Random inputs, with other extents for the open axes."""
    feed = {}
    for info in net.inputs:
        axes, old = info.type.tensor_type.shape.dim, net.feed[info.name]
        shape = [extents.get(axis.dim_param, n) for axis, n in zip(axes, old.shape, strict=True)]
        numbers = net.random.standard_normal(shape)
        feed[info.name] = numbers > -0.5 if old.dtype == bool else numbers.astype(old.dtype)
    return feed


def computing_ops(model, feed):
    return Counter(op for op in ops_of(model, feed) if op != "reshape")


def spelt_out(net, q, k, v, adjust, is_guarded=False):
    weights = net.Softmax(adjust(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), axis=-1)
    return net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights) if is_guarded else weights, v)


def repeated(net, x, groups, copies, features):
    spread = net.Expand(net.Unsqueeze(x, [2]), [1, 1, copies, 1, 1])
    return net.Reshape(spread, [0, groups * copies, -1, features])


def test_grouped_heads_with_a_mask_at_many_lengths(any_tiling):
    """The features are no multiple of a vector, and the lengths cross tiles and blocks."""
    net = Net(23)
    q, k, v = (net.input([BATCH, *s]) for s in ([QUERIES, 6, 21], [KEYS, 2, 21], [KEYS, 2, 10]))
    q, k, v = (net.Transpose(x, **HEADS_FIRST) for x in (q, k, v))
    y = net.Attention(q, k, v, net.input([BATCH, 1, QUERIES, KEYS]), softcap=4.0)
    source = net.model(net.Transpose(y, **HEADS_FIRST))
    model = any_tiling.load(source, fallback=False)
    assert computing_ops(model, net.feed) == {"attention": 1}
    for queries, keys in (37, 150), (1, 64), (1, 1), (32, 65):
        feed = resized(net, queries=queries, keys=keys)
        assert_matches(model.run(feed), peer(source, feed))


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("fill", [-INF, LOWEST])
def test_padding_and_wholly_masked_rows(engine, fill, is_guarded):
    """Minus infinity leaves such a row NaN, unless it is guarded. The lowest float averages it."""
    net = Net()
    q, k, v = (net.input([2, 2, length, 8]) for length in (QUERIES, KEYS, KEYS))
    visible = np.tri(37, 150, 113, dtype=bool) & (np.arange(150) >= np.array([[[0]], [[130]]]))
    visible[0, :, 64:128] = False
    mask = net.input([2, 1, QUERIES, KEYS], "bool", values=visible)
    y = spelt_out(net, q, k, v, lambda s: net.Add(s, net.Where(mask, 0.0, fill)), is_guarded)
    model = engine.load(source := net.model(y), fallback=False)
    assert computing_ops(model, net.feed) == {"attention": 1}
    [found], [wanted] = model.run(net.feed).values(), peer(source, net.feed).values()
    assert np.isnan(wanted).any() == (fill == -INF and not is_guarded)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    first = {name: x[:, :, :1] if name in (q, mask) else x for name, x in net.feed.items()}
    np.testing.assert_allclose(model.run(first)[y], wanted[:, :, :1], atol=1e-5)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_finite_fill_takes_the_place_of_the_scores(any_tiling, fill):
    """So a query that sees no key averages the values, and a far lower score loses to the fill."""
    net = Net()
    q, k, v = (net.input([1, 2, length, 8]) for length in (QUERIES, KEYS, KEYS))
    net.feed[k][..., 0], net.feed[q][..., 0], net.feed[q][:, :, 2, 0] = 1, 0, 3 * fill
    hidden = net.input([QUERIES, KEYS], "bool", values=~np.tri(37, 150, -1, dtype=bool))
    source = net.model(spelt_out(net, q, k, v, lambda s: net.Where(hidden, fill, s)))
    model = any_tiling.load(source, fallback=False)
    assert computing_ops(model, net.feed) == {"attention": 1}
    for rows in slice(None), slice(1), slice(2, 3):
        feed = net.feed | {name: net.feed[name][..., rows, :] for name in (q, hidden)}
        assert_matches(model.run(feed), peer(source, feed))


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_float16_model_may_take_its_softmax_in_float32(engine, is_chosen):
    """Rounding these large scores to float16 would move the results by several steps."""
    net = Net()
    q, k, v = (net.input([1, 2, 9, 8], "float16") for _ in range(3))
    net.feed[q] *= 3
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    if is_chosen:
        scores = net.Where(net.input([9, 9], "bool"), scores, np.array(-1e4, "float16"))
    else:
        scores = net.Add(scores, net.input([9, 9], "float16"))
    source = net.model(net.MatMul(net.Cast(net.Softmax(net.Cast(scores, to=1)), to=10), v))
    model = engine.load(source, fallback=False)
    assert "attention" in ops_of(model, net.feed)
    assert_matches(model.run(net.feed), peer(source, net.feed), 5e-4)


def test_no_keys_give_zeros_and_no_queries_give_nothing(any_tiling):
    net = Net()
    operands = (net.input([1, 2, length, 8]) for length in (QUERIES, KEYS, KEYS))
    model = any_tiling.load(net.model(spelt_out(net, *operands, lambda scores: scores)))
    for queries, keys in (3, 0), (1, 0), (0, 3):
        [y] = model.run(resized(net, queries=queries, keys=keys)).values()
        np.testing.assert_array_equal(y, np.zeros((1, 2, queries, 8)))


ADJUSTMENTS = {
    "divided": lambda net, s: net.Add(net.input([BATCH, 1, 1, KEYS]), net.Div(s, 3.0)),
    "two masks": lambda net, s: net.Add(net.Add(s, net.input([KEYS])), net.input([4, QUERIES, 1])),
    "kept": lambda net, s: net.Where(net.input([QUERIES, KEYS], "bool"), net.Mul(0.5, s), LOWEST),
    "filled": lambda net, s: net.Where(net.input([QUERIES, KEYS], "bool"), -INF, s),
    "a mild fill": lambda net, s: net.Where(net.input([QUERIES, KEYS], "bool"), s, -2.0),
    "two fills": lambda net, s: net.Where(
        net.input([KEYS], "bool"), -1.0, net.Where(net.input([QUERIES, KEYS], "bool"), s, -1e4)
    ),
    "a sum and a fill": lambda net, s: net.Where(
        net.input([QUERIES, 1], "bool"), net.Add(s, net.input([KEYS])), LOWEST
    ),
    "capped": lambda net, s: net.Mul(net.Tanh(net.Div(net.Mul(s, 0.3), 2.0)), 2.0),
    "other names": lambda net, s: net.Add(s, net.input([("a", 2), 1, ("b", 1), ("c", 150)])),
}


@pytest.mark.parametrize("adjust", ADJUSTMENTS.values(), ids=ADJUSTMENTS)
def test_what_exporters_do_to_the_scores(cpu, adjust):
    net = Net()
    q, k, v = (net.input([BATCH, *s, 8]) for s in ([4, QUERIES], [1, KEYS], [1, KEYS]))
    source = net.model(spelt_out(net, q, k, v, lambda scores: adjust(net, scores)))
    model = cpu.load(source)
    assert computing_ops(model, net.feed) == {"attention": 1}
    assert_matches(model.run(net.feed), peer(source, net.feed))


LOOKALIKES = {
    "a fill of 0": lambda net, s: net.Where(net.input([QUERIES, KEYS], "bool"), s, 0.0),
    "a mild fill and a sum": lambda net, s: net.Add(
        net.Where(net.input([QUERIES, KEYS], "bool"), s, -2.0), net.input([KEYS])
    ),
    "a factor for each key": lambda net, s: net.Mul(s, net.input([KEYS])),
    "a scaled mask": lambda net, s: net.Mul(net.Add(s, net.input([KEYS])), 0.5),
}


@pytest.mark.parametrize("adjust", LOOKALIKES.values(), ids=LOOKALIKES)
def test_what_only_looks_like_attention(cpu, adjust):
    net = Net()
    q, k, v = (net.input([1, 2, length, 8]) for length in (QUERIES, KEYS, KEYS))
    source = net.model(spelt_out(net, q, k, v, lambda scores: adjust(net, scores)))
    assert_matches(cpu.load(source).run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("key_rows", [BATCH, 1])
def test_heads_may_be_part_of_the_batch(cpu, key_rows):
    """As torch.nn.MultiheadAttention has them."""
    net = Net()
    q, k, v = (net.input([*s, 8]) for s in ([QUERIES, BATCH], [KEYS, key_rows], [KEYS, key_rows]))
    q, v = (net.Transpose(x, perm=[1, 0, 2]) for x in (q, v))
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[1, 2, 0]))), v)
    model = cpu.load(source := net.model(net.Transpose(y, perm=[1, 0, 2])), fallback=False)
    assert computing_ops(model, net.feed) == {"attention": 1}
    for queries in 37, 1:
        feed = resized(net, queries=queries)
        assert_matches(model.run(feed), peer(source, feed))


def decoder_layer(net):
    """As PyTorch exports it, but with a cache whose growing axis is outermost."""
    x, angles = net.input([BATCH, QUERIES, 24]), net.input([BATCH, 1, QUERIES, 16])
    mean = net.ReduceMean(net.Pow(x, 2.0), axes=[-1])
    x = net.Mul(net.weights(24), net.Mul(x, net.Reciprocal(net.Sqrt(net.Add(mean, 1e-5)))))

    def projected(heads):
        y = net.Add(net.MatMul(x, net.weights(24, heads * 16) / 5), net.weights(heads * 16))
        return net.Transpose(net.Reshape(y, [0, 0, heads, 16]), **HEADS_FIRST)

    def turned(y):
        lower, upper = (net.Slice(y, [start], [start + 8], [3]) for start in (0, 8))
        across = net.Mul(net.Concat(net.Neg(upper), lower, axis=-1), net.Sin(angles))
        return net.Add(net.Mul(y, net.Cos(angles)), across)

    caches = [
        net.Concat(net.input([KEYS, BATCH, 2, 16]), net.Transpose(new, perm=[2, 0, 1, 3]), axis=0)
        for new in (turned(projected(2)), projected(2))
    ]
    k, v = (repeated(net, net.Transpose(each, perm=[1, 2, 0, 3]), 2, 3, 16) for each in caches)
    y = spelt_out(net, net.Mul(turned(projected(6)), 0.5), net.Mul(k, 0.5), v, lambda s: s, True)
    return net.model(net.Transpose(y, **HEADS_FIRST), *caches)


def test_a_decoder_layer_copies_no_cache(any_tiling):
    """The one copy is of the new values."""
    source = decoder_layer(net := Net())
    model = any_tiling.load(source, fallback=False)
    others = {"rms_norm": 1, "attention": 1, "sin": 1, "cos": 1, "strided_copy": 1}
    assert computing_ops(model, net.feed) == {"matmul": 1, "rotary": 2, "concat": 2, **others}
    for queries, keys in (12, 0), (1, 70):
        feed = resized(net, queries=queries, keys=keys)
        assert_matches(model.run(feed), peer(source, feed))


def encoder_layer(net):
    """The keys have no bias, and are transposed by way of rank 3, as torch.export does it."""
    x = net.input([BATCH, QUERIES, 24])
    q, k, v = (net.MatMul(x, net.weights(24, 32) / 5) for _ in range(3))
    parts = net.Add(q, net.weights(32)), k, net.Add(net.weights(32), v)
    q, k, v = (net.Transpose(net.Reshape(y, [0, 0, 4, 8]), **HEADS_FIRST) for y in parts)
    batch, length = (net.Shape(x, start=axis, end=axis + 1) for axis in (0, 1))
    k = net.Transpose(net.Reshape(k, net.Concat([-1], length, [8], axis=0)), perm=[0, 2, 1])
    k = net.Reshape(k, net.Concat(batch, [4, 8], length, axis=0))
    y = net.MatMul(net.Softmax(net.MatMul(q, k)), v)
    return net.model(net.MatMul(net.Transpose(y, **HEADS_FIRST), net.weights(8, 8)))


@pytest.mark.parametrize("precision, tolerance", [("exact", 1e-5), ("fp16", 1e-2)])
def test_the_projections_are_merged(engine, precision, tolerance):
    source = encoder_layer(net := Net())
    model = engine.load(source, fallback=False, precision=precision)
    assert computing_ops(model, net.feed) == {"matmul": 2, "attention": 1}
    assert_matches(model.run(net.feed), peer(source, net.feed), tolerance)


def test_memory_is_in_proportion_to_the_length():
    """One head's scores would take 64 MB, and a causal mask 16 MB."""
    net = Net(23)
    x = net.input([1, 2, ("length", 4096), 8])
    source = net.model(net.Attention(x, x, x, is_causal=1))
    with fe.Engine(["cpu"], threads=2, memory_limit=2_000_000) as engine:
        assert_matches(engine.load(source).run(net.feed), peer(source, net.feed))


def test_open_features_are_expanded(cpu):
    net = Net(23)
    q, k = (net.input([1, heads, 5, ("features", 6)]) for heads in (4, 2))
    source = net.model(net.Attention(q, k, k, is_causal=1, softcap=2.0))
    model = cpu.load(source, fallback=False)
    assert "attention" not in ops_of(model, net.feed)
    assert_matches(model.run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_positions(any_tiling, interleaved):
    net = Net(23)
    x, tables = net.input([BATCH, 3, QUERIES, 42]), [net.input([BATCH, QUERIES, 21]) for _ in "cs"]
    source = net.model(net.RotaryEmbedding(x, *tables, interleaved=interleaved))
    model = any_tiling.load(source, fallback=False)
    assert computing_ops(model, net.feed) == {"rotary": 1}
    assert_matches(model.run(net.feed), peer(source, net.feed))
