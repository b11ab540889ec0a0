"""Sequences, optionals and text: as inputs and outputs, and through branches and loops."""

import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import assert_matches, parsed, peer, ramp

CONSTANTS = {"go": True, "zero": np.int64([0]), "one": np.int64([1]), "last": np.int64(-1)}


def model_of(signature, body, **more):
    return parsed(signature, body, **CONSTANTS, **more)


def check(engine, source, *feeds):
    model = engine.load(source)
    for feed in feeds:
        feed = {n: x if isinstance(x, list | None) else np.asarray(x) for n, x in feed.items()}
        assert_matches(model.run(feed), peer(source, feed))
    return model


def text(*strings):
    return np.array(strings, object)


def filling(step, start="e = SequenceEmpty<dtype=1>()", count="k"):
    """A loop that makes the sequence `s`. In `step`, `a` becomes `b` in round `i`."""
    return f"""{start} s = Loop({count}, go, e) <body = g (int64 i, bool c, seq(float[]) a) =>
        (bool d, seq(float[]) b) {{ d = Identity(c) f = Cast<to=1>(i) {step} }}>
    """


APPEND = "t = Add(x, f) b = SequenceInsert(a, t)"
STEPS = {
    "append": APPEND,
    "append two": "t = Add(x, f) m = SequenceInsert(a, t) b = SequenceInsert(m, x)",
    "longer each time": """n = Add(i, one) t = Slice(x, zero, n, zero) b = SequenceInsert(a, t)""",
    "at the front": "t = Mul(x, f) p = Squeeze(zero) b = SequenceInsert(a, t, p)",
    "read its length": """n = SequenceLength(a) h = Cast<to=1>(n) t = Mul(x, h)
        b = SequenceInsert(a, t)""",
    "only sometimes": """z = Squeeze(one) odd = Equal(i, z) b = If(odd) <
        then_branch = p () => (seq(float[]) u) { u = Identity(a) },
        else_branch = q () => (seq(float[]) v) { t = Add(x, f) v = SequenceInsert(a, t) }>""",
}


@pytest.mark.parametrize("step", STEPS)
def test_a_loop_fills_a_sequence(engine, step):
    body = filling(STEPS[step]) + "y = ConcatFromSequence<axis=0>(s) z = SequenceAt(s, last)"
    source = model_of("(float[n,2] x, int64 k) => (seq(float[]) s, float[] y, float[] z)", body)
    check(engine, source, {"x": ramp(4, 2), "k": 3}, {"x": ramp(2, 2), "k": 1})


@pytest.mark.parametrize("step", ["append", "at the front"])
def test_a_loop_of_no_rounds_gives_an_empty_list(cpu, step):
    source = model_of("(float[n] x, int64 k) => (seq(float[]) s)", filling(STEPS[step]))
    assert cpu.load(source).run({"x": ramp(2), "k": 0}) == {"s": []}


@pytest.mark.parametrize("new_axis, axis", [(0, 0), (0, 1), (0, -1), (1, 0), (1, 1), (1, -1)])
def test_a_loop_that_only_appends_needs_no_host(cpu, new_axis, axis):
    count = "shape = Shape<end=1>(x) k = Squeeze(shape) e = SequenceEmpty<dtype=1>()"
    body = filling(APPEND, count) + f"y = ConcatFromSequence<axis={axis}, new_axis={new_axis}>(s)"
    model = check(cpu, model_of("(float[n,2] x) => (float[] y)", body), {"x": ramp(3, 2)})
    plan = model.plan({"x": (3, 2)}).to_dict()
    [loop] = plan["deferred"]
    assert "no help from the host" in loop["reason"]
    assert not any(w["is_fallback"] for w in plan["workloads"])


def test_a_long_fixed_loop_that_only_appends_is_not_written_out(cpu):
    body = filling(APPEND) + "y = ConcatFromSequence<axis=0>(s)"
    source = model_of("(float[2] x) => (float[] y)", body, k=np.int64(4000))
    assert len(fe.read_graph(source).workloads) < 20
    check(cpu, source, {"x": ramp(2)})


def test_a_loop_reads_what_it_has_appended(engine):
    step = "p = SequenceAt(a, last) t = Tanh(p) b = SequenceInsert(a, t)"
    body = (
        filling(step, "e = SequenceConstruct(x)") + "y = ConcatFromSequence<axis=0,new_axis=1>(s)"
    )
    check(engine, model_of("(float[n] x, int64 k) => (float[] y)", body), {"x": ramp(3), "k": 4})


def test_a_loop_appends_to_a_sequence_of_other_shapes_and_ranks(cpu):
    start = "w = Concat<axis=0>(x, x) v = ReduceSum<keepdims=0>(x) e = SequenceConstruct(w, v)"
    source = model_of("(float[n] x, int64 k) => (seq(float[]) s)", filling(APPEND, start))
    check(cpu, source, {"x": ramp(3), "k": 2}, {"x": ramp(3), "k": 0})
    source = model_of(
        "(float[n] x, int64 k) => (float[] y)", filling(APPEND, start) + "y = SequenceAt(s, k)"
    )
    with pytest.raises(fe.UnsupportedError, match="a rank would depend on which item"):
        cpu.load(source)


def test_loops_in_loops_fill_one_sequence(cpu):
    inner = """b = Loop(i, go, a) <body = h (int64 j, bool c2, seq(float[]) a2) =>
        (bool d2, seq(float[]) b2) {
            d2 = Identity(c2) t = Add(x, f) b2 = SequenceInsert(a2, t) }>"""
    source = model_of("(float[n] x, int64 k) => (seq(float[]) s)", filling(inner))
    check(cpu, source, {"x": ramp(2), "k": 4})


@pytest.mark.parametrize(
    "operator",
    ["SequenceAt(s, k)", "SequenceErase(s, k)", "SequenceInsert(s, x, k)"],
)
@pytest.mark.parametrize("items", ["x, w", "x, v"])
def test_a_position_from_data(cpu, operator, items):
    body = f"w = Neg(x) v = Concat<axis=0>(x, x) s = SequenceConstruct({items}) y = {operator}"
    result = "float[]" if "At" in operator else "seq(float[])"
    source = model_of(f"(float[n] x, int64 k) => ({result} y)", body)
    model = check(cpu, source, *({"x": ramp(3), "k": k} for k in (0, 1, -1, -2)))
    for k in (3, -3):
        with pytest.raises(fe.InputError, match=r"outside a sequence of 2|out of range"):
            model.run({"x": ramp(3), "k": k})


@pytest.mark.parametrize(
    "split", ["<axis=1>(x)", "<axis=1, keepdims=0>(x)", "<axis=-1>(x, two)", "<axis=1>(x, parts)"]
)
def test_splitting_an_open_axis(engine, split):
    body = f"s = SplitToSequence{split} n = SequenceLength(s) y = SequenceAt(s, last)"
    signature = "(float[2,m] x, int64[p] parts) => (seq(float[]) s, int64 n, float[] y)"
    source = model_of(signature, body, two=np.int64(2))
    feeds = ((ramp(2, 5), np.int64([1, 4])), (ramp(2, 3), np.int64([1, 1, 1])))
    check(engine, source, *({"x": x, "parts": parts} for x, parts in feeds))


def test_parts_that_do_not_add_up_are_refused(cpu):
    source = model_of("(float[m] x, int64[p] k) => (seq(float[]) s)", "s = SplitToSequence(x, k)")
    with pytest.raises(fe.InputError, match=r"cannot split 5 into \[1, 2\]"):
        cpu.load(source).run({"x": ramp(5), "k": [1, 2]})


def test_a_map_over_a_sequence_of_open_length(engine):
    body = """s = SplitToSequence(x) y, z = SequenceMap(s, w) <body = g (float[] a, float[] b) =>
        (float[] c, int64[] d) { c = Mul(a, b) d = Shape(a) }>"""
    source = model_of("(float[n,2] x, float[2] w) => (seq(float[]) y, seq(int64[]) z)", body)
    check(engine, source, {"x": ramp(3, 2), "w": ramp(2)}, {"x": ramp(1, 2), "w": ramp(2)})


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
def test_a_loop_over_bags_whose_bounds_are_slices_of_data(engine, reduction):
    """As PyTorch writes EmbeddingBag. Nothing says at load that each Slice has just one bound."""
    step = f"""j = Add(i, one) h = Sub(j, one) l = Add(j, one)
        first = Slice(offsets, h, j) end = Slice(offsets, j, l) rows = Slice(x, first, end)
        t = {reduction}(rows, zero) b = SequenceInsert(a, t)"""
    body = filling(step) + "y = ConcatFromSequence<axis=0>(s)"
    source = model_of("(float[n,2] x, int64[m] offsets, int64 k) => (float[] y)", body)
    check(engine, source, {"x": ramp(7, 2), "offsets": np.int64([0, 3, 3, 7]), "k": 3})


def test_branches_give_different_sequences(engine):
    body = """s = If(c) <then_branch = p () => (seq(float[]) u) { u = SequenceConstruct(x, x) },
        else_branch = q () => (seq(float[]) v) {
            t = Concat<axis=0>(x, x) v = SequenceConstruct(t) }>
        y = ConcatFromSequence<axis=0>(s) n = SequenceLength(s)"""
    source = model_of("(float[m] x, bool c) => (seq(float[]) s, float[] y, int64 n)", body)
    check(engine, source, {"x": ramp(3), "c": True}, {"x": ramp(3), "c": False})


def test_a_list_as_an_input(engine):
    body = "y = ConcatFromSequence<axis=0>(s) t = SequenceErase(s)"
    source = model_of("(seq(float[n,2]) s) => (float[] y, seq(float[]) t)", body)
    lists = [[ramp(1, 2)], [ramp(3, 2), ramp(0, 2), ramp(1, 2)], [ramp(5, 2)]]
    model = check(engine, source, *({"s": arrays} for arrays in lists))
    assert model.inputs["s"] == fe.SequenceType(np.dtype("float32"))
    assert model.plan({"s": [(2, 2), (4, 2)]}).to_dict()["workloads"]
    for bad, words in (
        (ramp(2, 2), "must be a list of float32 arrays, got ndarray"),
        ([np.zeros((2, 2))], r"'s\[0\]' must have dtype float32"),
        ([], "the sequence is empty"),
    ):
        with pytest.raises(fe.InputError, match=words):
            model.run({"s": bad})


def test_the_arrays_of_a_list_share_no_memory(cpu):
    source = model_of("(float[2] x) => (seq(float[]) s)", "s = SequenceConstruct(x, x)")
    first, second = cpu.load(source).run(ramp(2))["s"]
    assert not np.shares_memory(first, second) and first.flags.writeable


@pytest.mark.parametrize("kind, make", [("float[]", "Neg"), ("seq(float[])", "SequenceConstruct")])
def test_an_optional_that_a_branch_decides(engine, kind, make):
    body = f"""y = If(c) <
        then_branch = p () => (optional({kind}) u) {{ t = {make}(x) u = Optional(t) }},
        else_branch = q () => (optional({kind}) v) {{ v = Optional<type={kind}>() }}>
        has = OptionalHasElement(y) z = OptionalGetElement(y)"""
    inputs, x = "(float[n] x, bool c)", ramp(3)
    source = model_of(f"{inputs} => (optional({kind}) y, bool has)", body)
    model = engine.load(source)
    content = -x if make == "Neg" else [x]
    assert_matches(model.run({"x": x, "c": True}), {"y": content, "has": np.array(True)})
    assert_matches(model.run({"x": x, "c": False}), {"y": None, "has": np.array(False)})
    model = check(engine, model_of(f"{inputs} => ({kind} z)", body), {"x": x, "c": True})
    with pytest.raises(fe.InputError, match="the optional is empty"):
        model.run({"x": x, "c": False})


# Text

WORDS = text("a", "", "žluť", "a\0b", "😀", "a").reshape(2, 3)


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(x)",
        "y = Transpose(x)",
        "y = Gather<axis=1>(x, last)",
        "y = Concat<axis=0>(x, own, x)",
        "y = Where(mask, x, own)",
        "y, z = Split<axis=1, num_outputs=2>(x)",
        "t = Slice(x, zero, one) y = Flatten<axis=0>(t)",
        "y = Compress<axis=1>(x, mask)",
        "s = Shape(x) y = Expand(own, s)",
        'y = Constant<value_strings=["b", "č"]>()',
        """y = If(c) <then_branch = p () => (string[] u) { u = Identity(own) },
            else_branch = q () => (string[] v) { v = Concat<axis=0>(x, own) }>""",
        """y = Loop(k, go, x) <body = g (int64 i, bool e, string[] a) => (bool d, string[] b) {
            d = Identity(e) b = Concat<axis=0>(own, a) }>""",
    ],
)
def test_text_is_moved(engine, body):
    more = {"own": text("one", "two", "a")[None], "mask": np.array([True, False, True])}
    source = model_of("(string[n,3] x, bool c, int64 k) => (string[] y)", body, **more)
    check(engine, source, {"x": WORDS, "c": False, "k": 2}, {"x": WORDS[:1], "c": True, "k": 0})


def test_text_is_given_in_any_usual_form(cpu):
    model = cpu.load(model_of("(string[n] x) => (string[n] y)", "y = Identity(x)"))
    assert repr(model.inputs["x"]) == repr(model.outputs["y"]) == "text(n)"
    for given in (["č", "b"], np.array(["č", "b"]), text("č".encode(), b"b")):
        assert_matches(model.run(given), {"y": text("č", "b")})
    assert_matches(model.run([]), {"y": text()})
    assert model.plan({"x": (4,)}).to_dict()["workloads"] is not None
    for bad, words in (
        ([1, 2], "holds a int"),
        ([b"\xff"], "can't decode"),
        (["\ud800"], "surrogates"),
        ([["a"]], r"must have shape \(n\)"),
    ):
        with pytest.raises(fe.InputError, match=words):
            model.run(bad)


def test_a_list_of_text_as_an_input(cpu):
    source = model_of("(seq(string[]) s) => (string[] y)", "y = ConcatFromSequence<axis=0>(s)")
    check(cpu, source, {"s": [text("a", "b"), text("c")]})
    with pytest.raises(fe.UnsupportedError, match="output 's': a sequence of text"):
        cpu.load(model_of("(string[2] x) => (seq(string[]) s)", "s = SequenceConstruct(x)"))


def test_outputs_may_name_text_but_no_sequence_inside_the_model(cpu):
    body = "t = Concat<axis=0>(x, x) y = Shape(t) s = SplitToSequence(y)"
    source = model_of("(string[n] x) => (int64[1] y)", body)
    outputs = cpu.load(source, outputs=["t", "x"]).run(["a", "b"])
    assert_matches(outputs, {"t": text(*"abab"), "x": text(*"ab")})
    with pytest.raises(fe.InputError, match="'s' is a list of int64 arrays"):
        cpu.load(source, outputs=["s"])


def test_only_tensors_of_numbers_stay_on_a_device(cpu):
    source = model_of(
        "(float[2] x) => (seq(float[]) s, float[2] y)", "s = SequenceConstruct(x) y = Neg(x)"
    )
    model, x, y = cpu.load(source), ramp(2), np.empty(2, "float32")
    assert_matches(model.run(x, into={"y": y}), {"s": [x], "y": -x})
    assert_matches(cpu.load(source, outputs=["s"]).run(x), {"s": [x]})
    with pytest.raises(fe.InputError, match="'s' is list of float32 arrays, which cannot stay"):
        model.run(x, keep_on_device=True)
    with pytest.raises(fe.HandleError, match="that output is list of float32 arrays"):
        model.run(x, into={"s": y})


# What ONNX Runtime takes, though the standard does not


def test_layer_normalization_before_opset_17(engine):
    body = "y = LayerNormalization<axis=1, epsilon=0.1>(x, g, b)"
    source = parsed("(float[n,2,3] x) => (float[n,2,3] y)", body, 11, g=ramp(2, 3), b=-ramp(2, 3))
    check(engine, source, {"x": ramp(4, 2, 3)})


def test_an_attribute_that_starts_with_two_underscores_is_a_note(cpu):
    body = 'a = LeakyRelu<alpha=0.5, __line=3>(x) y = HardSwish<__file="net.py">(a)'
    check(cpu, parsed("(float[3] x) => (float[3] y)", body), {"x": ramp(3)})
