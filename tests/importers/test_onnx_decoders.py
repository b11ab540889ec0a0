"""ONNX Runtime's attention operators with their caches, against its own kernels."""

import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, ops_of, peer

MICROSOFT = {"domain": "com.microsoft"}
STEPS = [(0, 7, 2), (70, 1, 2), (5, 4, 1)]  # past tokens, new ones, and the batch


def axes(past, new, batch):
    return ("past", past), ("new", new), ("batch", batch)


def grouped(net, step, is_packed=False, lengths=None, total=None, extra=(), **attributes):
    (past, new, batch), keys = axes(*step), step[0] + step[1]
    widths = [128] if is_packed else [64, 32, 32]
    operands = [*(net.input([batch, new, n]) for n in widths), *[""] * (3 - len(widths))]
    operands += [net.input([batch, 2, past, ("features", 16)]) for _ in range(2)]
    operands.append(net.input([batch], "int32", values=np.array(lengths or [keys] * step[2]) - 1))
    if "mask" in extra:  # as onnxruntime-genai's model builder has it
        mask = net.input([batch, ("keys", total or keys)])
        operands.append(net.Cast(net.Gather(net.Shape(mask), 1), to=6))
    else:
        operands.append(net.input([], "int32", values=total or keys))
    operands += [net.weights(80, 8) if attributes.get("do_rotary") else "" for _ in range(2)]
    ids = net.random.integers(0, 60, (step[2], step[1]))
    operands.append(net.input([batch, new], "int64", values=ids) if "ids" in extra else "")
    operands.append(net.input([batch, 1, new, ("keys", total or keys)]) if "bias" in extra else "")
    operands.append(net.input([4], values=[-200, 0.5, 3, 200]) if "sinks" in extra else "")
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return net.model(
        *net.GroupQueryAttention(*operands, outputs=3, **heads, **attributes, **MICROSOFT)
    )


GROUPED = [
    {},
    {"is_packed": True, "do_rotary": 1},
    {"do_rotary": 1, "rotary_interleaved": 1, "extra": ["ids"]},
    {"local_window_size": 3, "softcap": 1.5, "scale": 0.4},
    {"extra": ["bias"]},
    {"causal": 0},
    {"extra": ["sinks", "bias"], "local_window_size": 5},
    {"smooth_softmax": 1},
]


@pytest.mark.parametrize("options", GROUPED, ids=str)
def test_grouped_attention(cpu, options):
    for step in STEPS:
        source = grouped(net := Net(), step, **options)
        model = cpu.load(source, fallback=False)
        assert_matches(model.run(net.feed), peer(source, net.feed))
    assert ops_of(model, net.feed).count("attention") == 1


def test_heads_are_normalised_before_they_are_turned(cpu):
    """ONNX Runtime is given the operators that the weights stand for."""
    sources = []
    for is_fused in True, False:
        net = Net(23)
        q, k, v = (net.input([1, 5, 32]) for _ in range(3))
        weights, tables = [net.weights(16) for _ in "qk"], [net.weights(5, 8) for _ in "cs"]
        if not is_fused:
            heads = (net.Reshape(x, [1, 5, 2, 16]) for x in (q, k))
            pairs = zip(heads, weights, (0.5, 0.1), strict=True)
            normalised = (net.RMSNormalization(x, w, epsilon=e) for x, w, e in pairs)
            q, k = (net.Reshape(x, [1, 5, 32]) for x in normalised)
        operands = [q, k, v, "", "", np.int32([4]), np.int32(5), *tables, *[""] * 5]
        attributes = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, "name": "y", "outputs": 3}
        attributes |= {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.1, **MICROSOFT}
        y = net.GroupQueryAttention(*operands, *weights * is_fused, **attributes)
        sources.append(net.model(*y))
    assert_matches(cpu.load(sources[0]).run(net.feed), peer(sources[1], net.feed))


def test_a_first_prompt_may_be_padded(engine):
    source = grouped(net := Net(), STEPS[0], True, lengths=[7, 4], do_rotary=1)
    found, wanted = engine.load(source, fallback=False).run(net.feed), peer(source, net.feed)
    for name, y in wanted.items():
        np.testing.assert_allclose(found[name][0], y[0], atol=1e-4)
        np.testing.assert_allclose(found[name][1, ..., :4, :], y[1, ..., :4, :], atol=1e-4)


NOT_FULL = {
    "padded": ((70, 1, 2), [71, 60], 71),
    "spare room": ((80, 1, 2), [66, 3], 66),
    "the last place": ((80, 1, 2), [80, 80], 80),
    "a first prompt": ((80, 7, 2), [7, 7], 7),
    "a later prompt": ((80, 4, 1), [9], 9),
}


@pytest.mark.parametrize("source_of_total", ["data", "mask"])
@pytest.mark.parametrize("options", GROUPED[1:5], ids=str)
def test_a_cache_with_padding_or_spare_room(cpu, options, source_of_total):
    """One model takes them all, and a full cache afterwards."""
    options, model = options | {"extra": [*options.get("extra", ()), source_of_total]}, None
    for step, lengths, total in *NOT_FULL.values(), (STEPS[1], None, None):
        source = grouped(net := Net(), step, lengths=lengths, total=total, **options)
        if model is None:  # its tables of angles are random, so it must stay the same model
            model, first = cpu.load(source, fallback=False), source
        assert_matches(model.run(net.feed), peer(first, net.feed))


def test_spare_room_may_hold_anything_and_sinks_work_on_any_device(any_tiling):
    for step, lengths, total in NOT_FULL["spare room"], NOT_FULL["a later prompt"]:
        case = {"lengths": lengths, "total": total, "extra": ["mask", "sinks"]}
        source = grouped(net := Net(), step, **case)
        for name in "x3", "x4":
            net.feed[name][:, :, total:] = np.nan
        assert_matches(
            any_tiling.load(source, fallback=False).run(net.feed), peer(source, net.feed)
        )


def test_sinks_where_there_is_no_kernel():
    source = grouped(net := Net(), STEPS[2], extra=["sinks"])
    with fe.Engine(["reference"]) as engine:
        assert_matches(engine.load(source).run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("name", ["padded", "spare room"])
@pytest.mark.parametrize("extra", [[], ["mask"]], ids=str)
def test_a_cache_of_a_fixed_length(cpu, name, extra):
    step, lengths, total = NOT_FULL[name]
    source = grouped(net := Net(), step, lengths=lengths, total=total, extra=extra)
    model = cpu.load(source, shapes={x: net.feed[x].shape for x in ("x3", "x4")})
    assert_matches(model.run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("capacity", [0, 12])
def test_a_state_follows_a_padded_batch(engine, capacity):
    """With no room it is appended to at first, and then goes to the variant that can pad."""
    source = grouped(net := Net(), (capacity, 5, 2), lengths=[5, 2], total=5, extra=["mask"])
    y, *presents = (output.name for output in source.graph.output)
    carry = dict(zip(presents, ("x3", "x4"), strict=True))
    model, cache = engine.load(source, carry=carry), {x: net.feed[x] for x in carry.values()}
    state = model.new_state(cache)
    for count, new in enumerate([5, 1, 1, 1]):
        feed = {x: net.weights(2, new, net.feed[x].shape[2]) for x in ("x0", "x1", "x2")}
        feed |= {"x5": np.int32([4, 1]) + count, "x6": net.weights(2, 5 + count)}
        expected = peer(source, feed | cache)
        cache = {x: expected[present] for present, x in carry.items()}
        found = model.run(feed, state=state)[y]
        assert_matches({y: found[:, :2]}, {y: expected[y][:, :2]})  # the others may be padding
        assert_matches(state.read(), cache)


@pytest.mark.parametrize(
    "step, lengths, total",
    [
        ((70, 1, 2), [71, 72], 71),
        ((70, 1, 2), [71, 0], 71),
        ((70, 1, 2), [9, 9], 2**31 - 1),
        ((5, 4, 1), [7], 7),
        ((9, 4, 1), [3], 6),
    ],
)
def test_lengths_that_make_no_sense_are_an_error(engine, step, lengths, total):
    source = grouped(net := Net(), step, lengths=lengths, total=total, do_rotary=1)
    with pytest.raises(fe.InputError, match="total_sequence_length must be"):
        engine.load(source).run(net.feed)


def test_a_graph_cannot_turn_to_another_variant(cpu):
    step, lengths, total = NOT_FULL["padded"]
    source = grouped(net := Net(), step, lengths=lengths, total=total)
    with pytest.raises(fe.InputError, match="load the model's file itself"):
        cpu.load(fe.read_graph(source)).run(net.feed)


def test_a_position_must_be_in_the_tables(cpu):
    source = grouped(net := Net(), (80, 1, 1), do_rotary=1)
    with pytest.raises(fe.InputError, match="index 80 is out of range"):
        cpu.load(source).run(net.feed)


@pytest.mark.parametrize("name", ["qk_output", "sliding_window_cache"])
def test_what_grouped_attention_lacks_is_refused(cpu, name):
    with pytest.raises(fe.UnsupportedError, match=name):
        cpu.load(grouped(Net(), STEPS[0], **{name: 1}))


def padding(net, step):
    flags = np.arange(step[0] + step[1]) != np.arange(1, 1 + step[2])[:, None]
    return net.input([("batch", step[2]), ("keys", step[0] + step[1])], "int32", values=flags)


def multi_head(net, step, outputs=3, unidirectional=1):
    past, new, batch = axes(*step)
    operands = [*(net.input([batch, new, 16]) for _ in range(3)), net.weights(48)]
    operands += [padding(net, step), "", *(net.input([batch, 2, past, 8]) for _ in range(2))]
    options = {"num_heads": 2, "unidirectional": unidirectional, **MICROSOFT}
    return net.MultiHeadAttention(*operands, outputs=outputs, **options)


def packed(net, step):
    past, new, batch = axes(*step)
    operands = [net.input([batch, new, 6]), net.weights(6, 48) / 2, net.weights(48)]
    operands += [padding(net, step), net.input([2, batch, 2, past, 8])]
    return net.Attention(*operands, num_heads=2, unidirectional=1, outputs=2, **MICROSOFT)


def quantized(net, step):
    past, new, batch = axes(*step)
    codes = [net.random.integers(0, 256, s, np.uint8) for s in ((step[2], step[1], 6), (6, 48))]
    operands = [net.input([batch, new, 6], "uint8", values=codes[0]), codes[1], net.weights(48)]
    operands += [0.01, 0.005, "", np.uint8(120), np.uint8(131), net.input([2, batch, 2, past, 8])]
    return net.QAttention(*operands, num_heads=2, unidirectional=1, outputs=2, **MICROSOFT)


@pytest.mark.parametrize("step", STEPS, ids=str)
@pytest.mark.parametrize("build", [multi_head, packed, quantized])
def test_caches_of_the_other_operators(cpu, build, step):
    source = (net := Net()).model(*build(net, step))
    assert_matches(cpu.load(source, fallback=False).run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("step", STEPS, ids=str)
def test_the_scores_of_multi_head_attention(cpu, step, is_causal):
    source = (net := Net()).model(*multi_head(net, step, outputs=4, unidirectional=is_causal))
    scores = source.graph.output[3]
    scores.type.tensor_type.elem_type = 1
    found, expected = cpu.load(source, fallback=False).run(net.feed), peer(source, net.feed)
    np.testing.assert_allclose(found.pop(scores.name), expected.pop(scores.name), 1e-6, 1e-5)
    assert_matches(found, expected)


@pytest.mark.parametrize(
    "shape, ids, attributes",
    [
        ([2, ("new", 3), 32], [[4, 0, 2], [9, 9, 1]], {}),
        ([2, 4, ("new", 3), 8], [5], {"interleaved": 1}),
        ([2, ("new", 3), 32], [5], {"num_heads": 2, "rotary_embedding_dim": 8}),
        ([2, ("new", 3), 32], [7], {"num_heads": 4, "rotary_embedding_dim": 4}),
        ([1, 2, ("new", 3), 8], [[9, 0, 4]], {"num_heads": 2, "rotary_embedding_dim": 6}),
    ],
)
def test_rotary_embedding(cpu, shape, ids, attributes):
    net = Net()
    operands = net.input(shape), net.input(np.shape(ids), "int64", values=ids)
    tables = net.weights(10, 4), net.weights(10, 4)
    source = net.model(net.RotaryEmbedding(*operands, *tables, **attributes, **MICROSOFT))
    assert_matches(cpu.load(source, fallback=False).run(net.feed), peer(source, net.feed))
