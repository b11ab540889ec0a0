"""Inputs for which a model is compiled again, optional inputs, and `load(shapes=...)`."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import trio

import flowengine as fe
from flowengine import building, variants
from flowengine.testing import SimulatedDevice
from tests.support.nets import assert_matches, parsed, peer, ramp

ZERO, ONE = np.int64([0]), np.int64([1])


def check(engine, source, *feeds, **options):
    model = engine.load(source, **options)
    for feed in feeds * 2:
        assert_matches(model.run(feed), peer(source, feed))
    return model


def count_of(model):
    return len(model._variants._all())


def squeezed_if_one(name, source):
    """What PyTorch writes for `x.squeeze(0)` on an open axis."""
    return f"""{name}n = Shape<end=1>({source}) {name}c = Equal({name}n, one)
        {name} = If({name}c) <
            then_branch = a () => (float[] {name}u) {{ {name}u = Squeeze({source}, zero) }},
            else_branch = b () => (float[] {name}v) {{ {name}v = Identity({source}) }}>
    """


def with_default():
    return parsed("(float[n] x, float[1] top) => (float[n] y)", "y = Min(x, top)", top=ramp(1) + 1)


def of_any_rank():
    return parsed("(float[] x) => (float[] y)", "y = Softmax(x)")


# Ranks


def test_squeeze_without_axes_drops_an_open_axis_that_is_one(engine):
    source = parsed("(float[n,3,m,1] x) => (float[] y)", "t = Squeeze(x) y = Softmax<axis=0>(t)")
    shapes = [(2, 3, 4, 1), (1, 3, 4, 1), (5, 3, 2, 1), (1, 3, 7, 1), (1, 3, 1, 1), (0, 3, 1, 1)]
    model = check(engine, source, *({"x": ramp(*shape)} for shape in shapes))
    assert model.outputs["y"].shape == ("n", 3, "m") and count_of(model) == 4


def test_squeeze_sees_an_extent_that_is_computed(cpu):
    body = "t = MaxPool<kernel_shape=[2], strides=[2]>(x) y = Squeeze(t)"
    source = parsed("(float[2,3,n] x) => (float[] y)", body)
    model = check(cpu, source, *({"x": ramp(2, 3, n)} for n in (2, 3, 4, 9)))
    assert count_of(model) == 2


def hits():
    body = """c = Greater(x, least) p = NonZero(c) q = Transpose(p) y = Squeeze(q) z = Gather(x, y)
        d = Less(x, least) r = NonZero(d) w = Squeeze(r)"""
    return parsed("(float[n] x) => (int64[] y, float[] z, int64[] w)", body, least=np.float32(0))


def test_squeeze_drops_an_axis_that_data_makes_one(engine):
    inputs = [[1, 1, -1, -1], [1, -1, -1], [1, -1], [0, 0], [1, 1, -1], [-1, -1, -1, 2]]
    assert count_of(check(engine, hits(), *({"x": np.float32(x)} for x in inputs))) == 4
    with pytest.raises(fe.InputError, match="load the model's file itself"):
        engine.load(fe.read_graph(hits())).run(np.float32([1, -1]))


def test_a_rank_that_data_changes_is_seen_by_shape_alone(cpu):
    body = "p = NonZero(x) q = Squeeze(p) s = Shape(q) y = Size(s)"
    source = parsed("(float[3] x) => (int64 y)", body)
    check(cpu, source, {"x": np.float32([1, 1, 0])}, {"x": np.float32([1, 0, 0])})


async def test_an_async_request_starts_again_when_data_changes_a_rank():
    async with fe.AsyncEngine(["cpu"]) as engine:
        model, x = await engine.load(hits()), np.float32([1, -1])
        assert_matches(await model.run(x, timeout=60), peer(hits(), {"x": x}))


def test_a_squeeze_cannot_change_its_rank_within_a_loop(cpu):
    body = """y = Loop(three, go) <body = b (int64 i, bool c) => (bool d, int64 n) {
        d = Identity(c) j = Add(i, one) t = Slice(x, zero, j) u = Squeeze(t) n = Size(u) }>"""
    more = {"three": np.int64(3), "go": True, "one": ONE, "zero": ZERO}
    with pytest.raises(fe.InputError, match="different ranks within one run"):
        cpu.load(parsed("(float[4] x) => (int64[] y)", body, **more)).run(ramp(4))


def test_an_output_whose_rank_an_if_takes_from_a_shape(engine):
    source = parsed("(float[n,3] x) => (float[] y)", squeezed_if_one("y", "x"), one=ONE, zero=ZERO)
    model = check(engine, source, *({"x": ramp(n, 3)} for n in (2, 1, 5, 9)))
    assert count_of(model) == 2


def test_more_such_ifs_than_could_be_forked(cpu):
    steps = [squeezed_if_one(f"s{n}", f"x{n}") + f"x{n + 1} = Neg(x{n}) " for n in range(12)]
    body = "".join(steps) + f"t = Sum({', '.join(f's{n}' for n in range(11))}) y = Abs(t)"
    source = parsed("(float[n,3] x0) => (float[] y)", body, one=ONE, zero=ZERO)
    assert count_of(check(cpu, source, *({"x0": ramp(n, 3)} for n in (2, 1, 5)))) == 2


@pytest.mark.parametrize("test", ["Greater(n, one)", "Not(same)", "Or(same, large)"])
def test_other_conditions_on_shapes(cpu, test):
    body = f"""n = Shape<end=1>(x) same = Equal(n, one) large = GreaterOrEqual(n, four) c = {test}
        y = If(c) <then_branch = a () => (float[] u) {{ u = Unsqueeze(x, one) }},
            else_branch = b () => (float[] v) {{ v = Neg(x) }}>"""
    source = parsed("(float[n] x) => (float[] y)", body, one=ONE, four=4 * ONE)
    assert count_of(check(cpu, source, *({"x": ramp(n)} for n in range(7)))) == 2


def test_a_model_that_fits_only_when_an_open_axis_is_one(cpu):
    source = parsed("(float[n,2,3] x) => (float[] y)", "t = Squeeze(x) y = Gemm<transB=1>(t, t)")
    model = check(cpu, source, {"x": ramp(1, 2, 3)})
    with pytest.raises(fe.InputError, match=r"cannot run on these inputs: node 'y' \(Gemm\)"):
        model.run(ramp(2, 2, 3))


def test_an_input_of_unknown_rank(engine):
    shapes = [(3,), (2, 3), (4, 5), (2, 1, 2)]
    model = check(engine, of_any_rank(), *({"x": ramp(*shape)} for shape in shapes))
    assert model.inputs["x"] == model.outputs["y"] == fe.UnrankedType(np.dtype("float32"))
    assert count_of(model) == 3
    assert model.plan({"x": (7, 7)}).to_dict()["workloads"]
    with pytest.raises(fe.InputError, match="must have dtype float32"):
        model.run(np.zeros(3))


def test_a_network_whose_image_has_no_declared_rank(cpu):
    body = """a = Conv<pads=[1,1,1,1]>(x, w) b = GlobalAveragePool(a) c = Flatten(b)
        d = MatMul(c, v) y = Softmax(d)"""
    source = parsed("(float[] x) => (float[] y)", body, w=ramp(4, 3, 3, 3), v=ramp(4, 2))
    model = check(cpu, source, {"x": ramp(1, 3, 5, 5)}, {"x": ramp(2, 3, 6, 4)})
    for shape in ((1, 2, 5, 5), (3, 5)):
        with pytest.raises(fe.InputError, match="'a'"):
            model.run(ramp(*shape))


def test_an_unsupported_operator_is_still_refused_at_load(cpu):
    with pytest.raises(fe.UnsupportedError, match="Guess"):
        cpu.load(parsed("(float[] x) => (float[] y)", "y = Guess(x)"))


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_a_kernel_whose_size_varies(engine, operator):
    source = parsed("(float[1,2,n] x, float[2,2,k] w) => (float[1,2,m] y)", f"y = {operator}(x, w)")
    feeds = ({"x": ramp(1, 2, n), "w": ramp(2, 2, k)} for n, k in ((4, 2), (9, 2), (4, 3)))
    assert count_of(check(engine, source, *feeds)) == 2


def test_a_shape_whose_length_varies(cpu):
    source = parsed("(float[12] x, int64[k] s) => (float[] y)", "y = Reshape(x, s)")
    shapes = [[12], [3, 4], [2, -1], [2, 3, 2]]
    assert count_of(check(cpu, source, *({"x": ramp(12), "s": np.int64(s)} for s in shapes))) == 3


def test_a_graph_serves_only_the_case_that_it_was_read_for(cpu):
    graph = fe.read_graph(parsed("(float[n,3] x) => (float[] y)", "y = Squeeze(x)"))
    model = cpu.load(graph)
    assert model.run(ramp(2, 3))["y"].shape == (2, 3)
    with pytest.raises(fe.InputError, match="load the model's file itself"):
        model.run(ramp(1, 3))
    with pytest.raises(fe.UnsupportedError, match="shapes="):
        fe.read_graph(of_any_rank())
    assert fe.read_graph(of_any_rank(), shapes={"x": (2, "n")}).outputs["y"].shape == (2, "n")


# One name for two extents


def decoder():
    body = """all = Concat<axis=1>(past, x) kept = Mul(all, mask) y = ReduceSum(kept, one)"""
    inputs = "float[batch,seq] x, float[batch,seq] past, float[batch,seq] mask"
    return parsed(f"({inputs}) => (float[batch,1] y, float[batch,seq] all)", body, one=ONE)


def step(batch, new, old):
    return {"x": ramp(batch, new), "past": ramp(batch, old), "mask": ramp(batch, new + old)}


def test_one_axis_name_for_several_extents(engine):
    steps = [step(1, 3, 2), step(1, 1, 5), step(1, 1, 6), step(2, 1, 1), step(2, 4, 0)]
    assert count_of(check(engine, decoder(), *steps)) == 2


def test_one_name_for_two_axes_of_one_input(cpu):
    check(cpu, parsed("(float[n,n] x) => (float[n,n] y)", "y = Transpose(x)"), {"x": ramp(2, 3)})


def test_extents_that_a_node_needs_equal_are_refused_without_compiling(cpu, monkeypatch):
    model = cpu.load(parsed("(float[n] a, float[n] b) => (float[n] y)", "y = Add(a, b)"))
    for extent in (3, 4):
        with pytest.raises(fe.InputError, match=f"'n' is 2 in input 'a', but {extent} in input"):
            model.run({"a": ramp(2), "b": ramp(extent)})
        monkeypatch.setattr(variants.ModelSource, "parse", None)  # once is enough
    assert count_of(model) == 1


def test_names_in_a_graph_or_in_shapes_must_agree(cpu):
    shapes = {"x": ("batch", "n"), "past": ("batch", "n")}
    for model in (cpu.load(fe.read_graph(decoder())), cpu.load(decoder(), shapes=shapes)):
        with pytest.raises(fe.InputError, match=r"is 1 in input 'x', but 2 in input 'past'"):
            model.run(step(1, 1, 2))


# Inputs that may be left out


def test_an_input_with_a_default(engine):
    x = ramp(5)
    model = check(engine, with_default(), {"x": x}, {"x": x, "top": np.float32([1.5])})
    assert (list(model.inputs), list(model.optional_inputs)) == (["x"], ["top"])
    assert_matches(model.run({"x": x, "top": None}), model.run(x))
    with pytest.raises(fe.InputError, match="it takes 'x', and optionally 'top'"):
        model.run({"x": x, "tip": x})
    with pytest.raises(fe.InputError, match=r"'top' must have shape \(1\)"):
        model.run({"x": x, "top": x})


def test_a_default_that_is_not_given_is_folded_like_any_constant(cpu):
    body, weights = "t = Neg(w) y = MatMul(x, t)", ramp(3, 3)
    sources = (
        parsed(f"(float[2,3] x{more}) => (float[2,3] y)", body, w=weights)
        for more in ("", ", float[3,3] w")
    )
    plain, optional = (cpu.load(source) for source in sources)
    assert str(plain.plan()) == str(optional.plan())
    assert len(optional.plan({"w": (3, 3)}).to_dict()["workloads"]) == 2


def test_before_ir_version_4_a_listed_weight_is_a_constant(cpu):
    source = with_default()
    source.ir_version = 3
    assert not cpu.load(source).optional_inputs


def test_an_optional_input(engine):
    body = """c = OptionalHasElement(bias) y = If(c) <
        then_branch = a () => (float[n] u) { b = OptionalGetElement(bias) u = Add(x, b) },
        else_branch = b () => (float[n] v) { v = Neg(x) }>"""
    source = parsed("(float[n] x, optional(float[n]) bias) => (float[n] y)", body)
    x = ramp(3)
    model = check(engine, source, {"x": x}, {"x": x, "bias": x}, {"x": x, "bias": None})
    assert not model.plan({"x": (3,)}).to_dict()["deferred"]


def test_a_scalar_may_be_given_as_a_vector_of_one(cpu):
    source = parsed(
        "(float[2] x, int64 rate) => (float[2] y)", "r = Cast<to=1>(rate) y = Mul(x, r)"
    )
    model = check(cpu, source, {"x": ramp(2), "rate": np.int64([8])})
    assert_matches(model.run({"x": ramp(2), "rate": [8]}), {"y": ramp(2) * 8})
    with pytest.raises(fe.InputError, match=r"must have shape \(\), got \(2\)"):
        model.run({"x": ramp(2), "rate": [8, 8]})


# Keeping the source


def test_a_file_that_is_deleted_or_replaced_still_serves(cpu, tmp_path):
    path, feed = tmp_path / "m.onnx", {"x": ramp(3), "top": np.float32([1])}
    onnx.save(with_default(), path)
    model = cpu.load(path)
    path.unlink()
    onnx.save(of_any_rank(), path)
    assert_matches(model.run(feed), peer(with_default(), feed))


@pytest.mark.parametrize("name", ["m.onnx", "weights"])
def test_a_file_that_is_overwritten_is_noticed(cpu, tmp_path, name):
    saving = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(with_default(), tmp_path / "m.onnx", **saving)
    model = cpu.load(tmp_path / "m.onnx")
    with (tmp_path / name).open("ab") as file:
        file.write(b"\0")
    with pytest.raises(fe.FlowError, match="has changed since the model was loaded"):
        model.run({"x": ramp(3), "top": np.float32([1])})
    assert_matches(model.run(ramp(3)), peer(with_default(), {"x": ramp(3)}))


def test_changing_the_arguments_of_load_afterwards_changes_nothing(cpu):
    source, names, feed = with_default(), ["y"], {"x": ramp(3), "top": np.float32([1])}
    model = cpu.load(source, outputs=names)
    source.graph.node[0].op_type, names[0] = "Max", "x"
    assert_matches(model.run(feed), peer(with_default(), feed))


@pytest.mark.parametrize("pins", [None, {}, [], ()])
def test_no_pins_may_be_given_in_any_empty_form(cpu, pins):
    check(cpu, with_default(), {"x": ramp(3)}, pins=pins)


def test_a_file_stays_open_only_while_it_may_be_needed(tmp_path):
    def open_files():
        links = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        return sum(link.startswith(str(tmp_path)) for link in links)

    onnx.save(parsed("(float[n] x) => (float[n] y)", "y = Neg(x)"), tmp_path / "plain.onnx")
    onnx.save(with_default(), tmp_path / "default.onnx")
    with fe.Engine(["cpu"]) as engine:
        models = [engine.load(tmp_path / name) for name in ("plain.onnx", "default.onnx")]
        engine._runtime.writer.close()  # a file is hashed again just before its entry is written
        gc.collect()
        assert open_files() == 1
        models[1].close()
        gc.collect()
        assert open_files() == 0


# Many variants, and many callers


def test_the_variant_that_was_used_longest_ago_is_freed(monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 2)
    source = parsed("(float[] x) => (float[] y)", "y = Add(x, w)", w=ramp(1000))
    with fe.Engine(["cpu"]) as engine:
        model, used = engine.load(source), []
        for rank in (1, 2, 1, 3, 4, 1):
            feed = {"x": ramp(*[1] * rank)}
            assert_matches(model.run(feed), peer(source, feed))
            used.append(engine.device("cpu").memory().in_use // 4000)
            kept = {variant.parts["x"].rank for variant in model._variants._all()}
            assert rank != 3 or kept == {1, 3}
        assert used == [1, 2, 2, 2, 2, 2]
        model.close()
        assert engine.device("cpu").memory().in_use == 0
        with pytest.raises(fe.ClosedError):
            model.run(ramp(1, 1, 1, 1, 1))


def test_threads_that_need_one_variant_compile_it_once(cpu):
    model, x = cpu.load(of_any_rank()), ramp(2, 3)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(model.run, [x] * 12))
    assert count_of(model) == 1
    for outputs in results:
        assert_matches(outputs, peer(of_any_rank(), {"x": x}))


def test_threads_survive_variants_being_freed_around_them(cpu, monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 2)
    model = cpu.load(parsed("(float[] x) => (float[] y)", "y = Add(x, w)", w=ramp(3)))
    inputs = [ramp(*[1] * (n % 4), 3) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for x, outputs in zip(inputs, pool.map(model.run, inputs), strict=True):
            assert_matches(outputs, {"y": x + ramp(3)})


@pytest.mark.parametrize("device", ["cpu", SimulatedDevice("npu", seconds=lambda _: 0.001)])
async def test_an_async_model_compiles_a_variant(device):
    async with fe.AsyncEngine([device]) as engine:
        model = await engine.load(of_any_rank())

        async def run(x):
            assert_matches(await model.run(x), peer(of_any_rank(), {"x": x}))

        async with trio.open_nursery() as nursery:
            for shape in ((3,), (2, 3), (4,)):
                nursery.start_soon(run, ramp(*shape))
        await model.prepare({"x": (1, 2, 3)})
        assert model.plan({"x": (1, 2, 3)}).to_dict()["workloads"] and count_of(model) == 3


def test_handles_and_targets_work_with_a_later_variant(any_memory):
    engine, device = any_memory
    model, x, y = engine.load(of_any_rank()), ramp(2, 3), np.empty((2, 3), "float32")
    with device.import_tensor(x) as handle:
        assert model.run(handle, into={"y": y})["y"] is y
        with model.run(handle, keep_on_device=True)["y"] as kept:
            assert_matches({"y": kept.numpy()}, {"y": y})
    assert_matches({"y": y}, peer(of_any_rank(), {"x": x}))


# shapes=


@pytest.mark.parametrize("axis", ["batch", None, -1])
def test_shapes_opens_an_axis(engine, axis):
    def dense(rows):
        return parsed(
            f"(float[{rows},3] x) => (float[{rows},2] y)", "y = MatMul(x, w)", w=ramp(3, 2)
        )

    model, feed = engine.load(dense(1), shapes={"x": (axis, 3)}), {"x": ramp(4, 3)}
    assert_matches(model.run(feed), peer(dense(4), feed))
    assert model.outputs["y"].shape == ("batch" if axis == "batch" else "x[0]", 2)


def test_shapes_fixes_an_axis_or_a_rank(cpu):
    for source in (of_any_rank(), parsed("(float[n,m] x) => (float[n,m] y)", "y = Softmax(x)")):
        model = check(cpu, source, {"x": ramp(2, 3)}, shapes={"x": np.int32([2, 3])})
        assert model.inputs["x"].shape == model.outputs["y"].shape == (2, 3)
        with pytest.raises(fe.InputError, match=r"must have shape \(2, 3\)"):
            model.run(ramp(3, 3))


@pytest.mark.parametrize(
    "shapes, words",
    [
        ([(2,)], "must be a dict"),
        ({"z": (2,)}, "no input 'z': the model takes 'x', 'top'"),
        ({"x": 2}, "must be a tuple"),
        ({"x": "n"}, "must be a tuple"),
        ({"x": (2, 2)}, r"as many axes as float32\(n\)"),
        ({"x": (2.5,)}, "has the axis 2.5"),
        ({"x": (-2,)}, "has the axis -2"),
        ({"x": (True,)}, "has the axis True"),
    ],
)
def test_bad_shapes(cpu, shapes, words):
    with pytest.raises(fe.InputError, match=words):
        cpu.load(with_default(), shapes=shapes)


def test_shapes_cannot_change_a_graph(cpu):
    with pytest.raises(fe.InputError, match="pass it to read_graph"):
        cpu.load(fe.read_graph(with_default()), shapes={"x": (2,)})


# Operands whose length is open

OPERANDS = {
    "Expand(x, s)": np.int64([2, 2, 3]),
    "Tile(x, s)": np.int64([2, 1]),
    "ConstantOfShape(s)": np.int64([2, 1, 2]),
    "ReduceSum(x, s)": np.int64([]),
    "ReduceMean<keepdims=0>(x, s)": np.int64([]),
    "ReduceMax<keepdims=0>(x, s)": np.int64([1]),
    "ReduceSum<noop_with_empty_axes=1>(x, s)": np.int64([]),
    "Resize(x, , s)": np.float32([1, 2]),
    "CumSum(x, s)": np.int64([1]),
    "GatherND(x, s)": np.int64([1, 2]),
}


@pytest.mark.parametrize(
    "call, shape",
    [
        *((call, "") for call in OPERANDS),
        *((call, "k") for call in OPERANDS if "CumSum" not in call),
    ],
)
def test_an_operand_of_open_length(cpu, call, shape):
    kind = "float" if OPERANDS[call].dtype.kind == "f" else "int64"
    source = parsed(f"(float[2,3] x, {kind}[{shape}] s) => (float[] y)", f"y = {call}")
    check(cpu, source, {"x": ramp(2, 3), "s": OPERANDS[call]})


def test_weights_and_doubles_of_unknown_rank(cpu):
    source = parsed("(float[] x, float[] w, float[] b) => (float[] y)", "y = Conv(x, w, b)")
    check(cpu, source, {"x": ramp(1, 2, 5), "w": ramp(3, 2, 2), "b": ramp(3)})
    check(cpu, parsed("(double[] x) => (double[] y)", "y = Neg(x)"), {"x": np.ones(2)})


def test_a_model_that_is_valid_only_for_unusual_inputs(cpu):
    body = "t = Concat<axis=0>(x, row) y = Concat<axis=1>(t, z)"
    source = parsed("(float[n,2] x, float[n,2] z) => (float[] y)", body, row=ramp(1, 2))
    check(cpu, source, {"x": ramp(2, 2), "z": ramp(3, 2)})
    source = parsed("(float[5] x, float[k] b) => (float[] y)", "y = Add(x, b)", b=ramp(0))
    assert_matches(cpu.load(source).run({"x": ramp(5), "b": ramp(5)}), {"y": 2 * ramp(5)})


def test_a_model_that_is_valid_for_no_inputs_is_refused_at_load(cpu):
    body = "t = Squeeze(x) y = Softmax<axis=5>(t)"
    with pytest.raises(fe.ModelError, match="axis 5"):
        cpu.load(parsed("(float[n,n] x, float[1] b) => (float[] y)", body, b=ramp(1)))


def test_external_data_is_found_at_load(cpu, tmp_path, monkeypatch):
    for name, number in (("right", 1), ("wrong", 2)):
        source = parsed("(float[] x) => (float[] y)", "y = Add(x, w)", w=np.float32([number]))
        (tmp_path / name).mkdir()
        saving = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(source, tmp_path / name / "m.onnx", **saving)
    monkeypatch.chdir(tmp_path / "right")
    model = cpu.load("m.onnx")
    monkeypatch.chdir(tmp_path / "wrong")
    assert model.run(np.float32([0]))["y"] == 1


def test_closing_during_a_compile_raises_closed_error(monkeypatch):
    engine, prepare = fe.Engine(["cpu"]), building.prepare_graph
    model = engine.load(of_any_rank())

    def closing(*arguments, **options):
        engine.close()
        return prepare(*arguments, **options)

    monkeypatch.setattr(building, "prepare_graph", closing)
    with ThreadPoolExecutor(1) as pool, pytest.raises(fe.ClosedError):
        pool.submit(model.run, ramp(3)).result()


async def test_a_cancelled_request_leaves_its_variant_for_the_next(monkeypatch):
    scope, prepare = trio.CancelScope(), building.prepare_graph
    token = trio.lowlevel.current_trio_token()

    def cancelling(*arguments, **options):
        trio.from_thread.run_sync(scope.cancel, trio_token=token)
        return prepare(*arguments, **options)

    monkeypatch.setattr(building, "prepare_graph", cancelling)
    async with fe.AsyncEngine(["cpu"]) as engine:
        model = await engine.load(of_any_rank())
        with scope:
            await model.run(ramp(3))
        assert scope.cancelled_caught and count_of(model) == 1


def test_a_variant_replaces_one_that_it_covers(cpu):
    assert count_of(check(cpu, decoder(), step(1, 4, 0), step(1, 1, 4))) == 2


def test_variants_make_room_under_a_memory_limit():
    source = parsed("(int64[] i) => (float[] y)", "y = Gather(w, i)", w=ramp(1 << 18))
    with fe.Engine(["cpu"], memory_limit=3 << 19) as engine:
        model = check(engine, source, {"i": np.int64([1])}, {"i": np.int64([[2]])})
        assert count_of(model) == 1
