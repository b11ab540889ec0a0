"""Single operators that ONNX Runtime has beyond the standard, against its own kernels."""

import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, peer

MICROSOFT = {"domain": "com.microsoft"}
F, INT = np.float32, np.int32
BATCH, LENGTH = ("batch", 2), ("length", 5)


def integers(net, shape, values):
    return net.input(shape, "int32", values=values)


def tokens(net, count, shape=(BATCH, LENGTH)):
    extents = [axis[1] if isinstance(axis, tuple) else axis for axis in shape]
    return integers(net, shape, net.random.integers(0, count, extents))


def picture(net):
    return net.input([BATCH, 3, ("height", 6), 7])


def one(**attributes):
    return lambda net: ([picture(net)], attributes)


EXPERIMENTS = [
    ("Affine", one()),
    ("Affine", one(alpha=0.5, beta=2.0)),
    ("Crop", one(border=[1, 2, 3, 0])),
    ("Crop", one(border=[1, 2, 0, 0], scale=[3, 4])),
    ("DynamicSlice", lambda net: ([picture(net), [1, -2], [9, 3]], {})),
    (
        "DynamicSlice",
        lambda net: ([picture(net), *(integers(net, [1], n) for n in (1, -1, 3))], {}),
    ),
    ("ImageScaler", one(scale=0.5, bias=[1.0, -2.0, 3.0])),
    ("MeanVarianceNormalization", one()),
    ("MeanVarianceNormalization", one(across_channels=1)),
    ("MeanVarianceNormalization", one(normalize_variance=0)),
    ("ParametricSoftplus", one(alpha=0.5, beta=60.0)),
    ("Scale", one(scale=-3.0)),
    ("ScaledTanh", one(alpha=2.0, beta=0.3)),
    ("ThresholdedRelu", one()),
    ("ThresholdedRelu", one(alpha=-0.2)),
]


def names(cases):
    return [name for name, *_ in cases]


@pytest.mark.parametrize("operator, build", EXPERIMENTS, ids=names(EXPERIMENTS))
def test_the_experiments_of_early_onnx(cpu, operator, build):
    net = Net(7)
    operands, attributes = build(net)
    source = net.model(getattr(net, operator)(*operands, **attributes))
    assert_matches(cpu.load(source, fallback=False).run(net.feed), peer(source, net.feed))


def test_a_crop_must_lie_inside_the_picture(cpu):
    net = Net(7)
    model = cpu.load(net.model(net.Crop(picture(net), border=[0, 4, 0, 0], scale=[3, 3])))
    with pytest.raises(fe.InputError, match="crop0"):
        model.run(net.feed)


MASKS = {
    "none": lambda net: "",
    "ends": lambda net: integers(net, [BATCH], [5, 2]),
    "no keys": lambda net: integers(net, [BATCH], [0, 9]),
    "ends and starts": lambda net: integers(net, [("bounds", 4)], [5, 4, 2, 0]),
    "keys": lambda net: integers(net, [BATCH, LENGTH], [[1, 1, 1, 0, 0], [0, 0, 1, 0, 1]]),
    "pairs": lambda net: tokens(net, 2, [BATCH, LENGTH, LENGTH]),
}
# With the usual -10000, a query that sees no key would keep only three digits of its scores.
MILD = {"mask_filter_value": -8.0}


def packed(mask="none", widths=(8, 8, 8), bias=None, **attributes):
    def build(net):
        x, weights = net.input([BATCH, LENGTH, 6]), net.weights(6, sum(widths)) / 2
        operands = [x, weights, net.weights(sum(widths)), MASKS[mask](net), ""]
        operands.append(net.input([*bias, LENGTH, LENGTH]) if bias else "")
        sizes = {"qkv_hidden_sizes": widths} if len(set(widths)) > 1 else {}
        return operands, {"num_heads": 2, **sizes, **attributes}

    return build


def separate(mask="none", queries=LENGTH, has_heads=False, bias=None, **attributes):
    def build(net):
        shapes = [[BATCH, 2, LENGTH, 4]] * 2 if has_heads else [[BATCH, LENGTH, n] for n in (8, 6)]
        operands = [*map(net.input, ([BATCH, queries, 8], *shapes))]
        operands.append(net.weights(24 if has_heads else 22))
        operands += [MASKS[mask](net), net.input([*bias, queries, LENGTH]) if bias else ""]
        return operands, {"num_heads": 2, **attributes}

    return build


def codes(net, *shape):
    return net.random.integers(0, 256, shape, np.uint8)


def quantized_attention(net):
    x = net.input([BATCH, LENGTH, 8], "uint8", values=codes(net, 2, 5, 8))
    operands = [x, codes(net, 8, 24), net.weights(24), F(0.01), F(0.005), MASKS["ends"](net)]
    return [*operands, np.uint8(120), np.uint8(131)], {"num_heads": 2}


def embedding(has_segments, places=None):
    def build(net):
        ids = [tokens(net, 11), tokens(net, 2) if has_segments else ""]
        tables = [net.weights(11, 8), net.weights(7, 8), net.weights(2, 8) if has_segments else ""]
        rest = [MASKS["keys"](net), tokens(net, 7, places)] if places else []
        return [*ids, *tables, net.weights(8), net.weights(8), *rest], {"outputs": 3}

    return build


def quantized_embedding(net):
    tables = [codes(net, *shape) for shape in ([11, 8], [7, 8], [2, 8], [8], [8])]
    numbers = [*np.abs(net.weights(5)), *codes(net, 5)]
    operands = [tokens(net, 11), tokens(net, 2), *tables, MASKS["keys"](net), *numbers]
    return operands, {"outputs": 2, "epsilon": 0.1}


def fused_conv(net):
    operands = [picture(net), net.weights(4, 3, 1, 1), "", net.input([BATCH, 4, ("height", 6), 7])]
    return operands, {"activation": "Clip", "activation_params": [-1.0, 0.5]}


def pool_of_codes(net):
    x = net.input([BATCH, 6, 7, 3], "uint8", values=codes(net, 2, 6, 7, 3))
    return [x], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}


CONTRIBUTED = [
    *(("Attention", packed(mask)) for mask in ("none", "ends", "ends and starts", "keys")),
    *(("Attention", packed(mask, unidirectional=1, **MILD)) for mask in MASKS),
    ("Attention", packed("ends", (4, 4, 10), [1, 2], scale=0.3)),
    ("Attention", packed(bias=[BATCH, 1], unidirectional=1)),
    ("EmbedLayerNormalization", embedding(False)),
    ("EmbedLayerNormalization", embedding(True, [BATCH, LENGTH])),
    ("EmbedLayerNormalization", embedding(True, [1, LENGTH])),
    ("ExpandDims", lambda net: ([picture(net), INT(-2)], {})),
    ("FusedConv", fused_conv),
    ("FusedGemm", lambda net: ([net.input([3, 4]), net.weights(4, 2)], {"activation": "Tanh"})),
    ("GatherND", lambda net: ([picture(net), tokens(net, 2, [4, 2])], {})),
    ("GridSample", lambda net: ([picture(net), net.input([BATCH, 3, 2, 2])], {})),
    *(("MultiHeadAttention", separate(mask, **MILD)) for mask in MASKS if "starts" not in mask),
    ("MultiHeadAttention", separate("keys", 3, bias=[1, 2], scale=0.3)),
    ("MultiHeadAttention", separate("keys", 3, has_heads=True)),
    ("MultiHeadAttention", separate("keys", unidirectional=1, **MILD)),
    ("MultiHeadAttention", separate(has_heads=True, unidirectional=1)),
    ("NhwcMaxPool", pool_of_codes),
    ("Pad", lambda net: ([picture(net), [[0, 0, 1, 2, 0, 1, 0, -1]], [2.5]], {})),
    ("QAttention", quantized_attention),
    ("QEmbedLayerNormalization", quantized_embedding),
    ("Range", lambda net: ([integers(net, [], 2), INT(7)], {})),
    ("Range", lambda net: ([F(2), net.input([], values=-1), F(-0.5)], {})),
    ("TransposeMatMul", lambda net: ([net.input([4, 3]), net.weights(4, 2)], {"transA": 1})),
    ("Trilu", lambda net: ([picture(net), np.int64(1)], {"upper": 0})),
]


def contributed(operator, build):
    net = Net()
    operands, attributes = build(net)
    y = getattr(net, operator)(*operands, **attributes, **MICROSOFT)
    return net, net.model(*([y] if isinstance(y, str) else y))


@pytest.mark.parametrize("operator, build", CONTRIBUTED, ids=names(CONTRIBUTED))
def test_contributed_operators(cpu, operator, build):
    net, source = contributed(operator, build)
    assert_matches(cpu.load(source, fallback=False).run(net.feed), peer(source, net.feed))


def test_an_encoder_on_every_device(engine):
    net = Net()
    operands, attributes = embedding(True, [1, LENGTH])(net)
    x, lengths, _ = net.EmbedLayerNormalization(*operands, **attributes, **MICROSOFT)
    y = net.Attention(x, net.weights(8, 24) / 3, net.weights(24), lengths, num_heads=4, **MICROSOFT)
    source = net.model(y)
    assert_matches(engine.load(source, fallback=False).run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize(
    "operator, build, position, name",
    [
        ("Attention", packed(), 6, "past_sequence_length"),
        ("Attention", packed(do_rotary=1), None, "do_rotary"),
        ("Attention", packed(past_present_share_buffer=1), None, "past_present_share_buffer"),
        ("MultiHeadAttention", separate(), 9, "cache_indirection"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(cpu, operator, build, position, name):
    _, source = contributed(operator, build)
    if position:
        inputs = source.graph.node[0].input
        inputs.extend([""] * (position + 1 - len(inputs)))
        inputs[position] = "x0"
    with pytest.raises(fe.UnsupportedError, match=f"'{name}' is not supported"):
        cpu.load(source)


def test_unidirectional_attention_needs_a_query_for_each_key(cpu):
    """With fewer, ONNX Runtime follows neither of the two usual alignments."""
    net, source = contributed("MultiHeadAttention", separate(queries=3, unidirectional=1))
    with pytest.raises(fe.InputError, match="multiheadattention0"):
        cpu.load(source).run(net.feed)
    with pytest.raises(fe.UnsupportedError, match="as many queries as keys"):
        cpu.load(source, shapes={"x1": (2, 5, 8), "x2": (2, 5, 6)})


def test_a_mask_must_cover_all_the_keys(cpu):
    net = Net()
    x, mask = net.input([2, 5, 4]), integers(net, [2, ("flags", 3)], np.ones((2, 3)))
    y = net.MultiHeadAttention(x, x, x, "", mask, num_heads=1, **MICROSOFT)
    with pytest.raises(fe.InputError, match="multiheadattention0"):
        cpu.load(net.model(y)).run(net.feed)


@pytest.mark.parametrize(
    "shape, axis, is_inner", [([2, 1, 1, 5], 3, 1), ([1, 3, 4, 5], 2, 0), ([4, 5], -1, 0)]
)
def test_bias_softmax_is_the_sum_and_softmax_that_it_was_fused_from(cpu, shape, axis, is_inner):
    """ONNX Runtime has no kernel for it on a CPU."""
    fused, plain = Net(), Net(11)
    for net in (fused, plain):
        operands = net.input([BATCH, 3, 4, 5]), net.input(shape)
    y = fused.BiasSoftmax(*operands, axis=axis, is_inner_broadcast=is_inner, name="y", **MICROSOFT)
    plain.Softmax(plain.Add(*operands), axis=axis, name="y")
    assert_matches(cpu.load(fused.model(y)).run(fused.feed), peer(plain.model(y), plain.feed))
