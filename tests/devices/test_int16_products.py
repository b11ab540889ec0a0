"""precision="fast": products in int16 are close to ONNX Runtime's, and cannot overflow."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import flowengine as fe
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.kernels import int16_rows
from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.importers import read_graph
from flowengine.loading import prepare_graph
from flowengine.options import LoadOptions
from tests.conftest import open_variant
from tests.devices.test_instruction_sets import SETS, assembly_of
from tests.support.groups import company_of, device_held, same, submit
from tests.support.nets import Net, assert_matches, peer, plan_of

FEW, MANY = 5, 131  # rows: so few are rounded in a call of their own, and so many by the product


@pytest.fixture(scope="module", params=["cpu", "cpu-guarded", "cpu-narrow-guarded"])
def engine(request):
    with open_variant(request) as engine:
        yield engine


def gains(engine):
    device = engine._runtime.devices[0]
    return device.name == "cpu" and device._target.gains_from_int16


def factors_of(model, feed):
    return {each["multiplies_in"] for each in plan_of(model, feed)["workloads"]} - {None}


def fast_product(engine, rows, weights):
    net = Net()
    x = net.input(rows.shape, values=rows)
    model = engine.load(net.model(net.MatMul(x, weights.astype("float32"))), precision="fast")
    assert factors_of(model, net.feed) == {"int16" if gains(engine) else "float32"}
    [result] = model.run(net.feed).values()
    return result


def assert_within_rounding(found, rows, weights):
    """Each result, against the bound for its own row and column if every rounding went one way."""
    rows, weights = (x.astype("float32").astype(float) for x in (rows, weights))
    norms = np.linalg.norm(rows, axis=-1, keepdims=True) * np.linalg.norm(weights, axis=0)
    assert (np.abs(found - rows @ weights) <= (math.sqrt(len(weights)) + 1) / 32_000 * norms).all()


def dense(net, rows, depth=201, columns=101):
    product = net.MatMul(net.input([rows, depth]), net.weights(depth, columns))
    return net.Relu(net.Add(product, net.weights(columns)))


def convolution(net, shape, filters, kernel, group=1, **window):
    """Of an input whose channels are last."""
    x = net.Transpose(net.input(shape), perm=[0, len(shape) - 1, *range(1, len(shape) - 1)])
    weights = net.weights(filters, shape[-1] // group, *kernel)
    return net.Conv(x, weights, net.weights(filters), group=group, **window)


CASES = {
    "one row": partial(dense, rows=1),
    "few rows": partial(dense, rows=FEW),
    "many rows": partial(dense, rows=MANY),
    "an open number of rows": partial(dense, rows=("rows", 3), depth=400, columns=400),
    "no rows": partial(dense, rows=("rows", 0)),
    "many rows by large weights": partial(dense, rows=1031, depth=400, columns=400),
    "weights for each of a batch": lambda net: net.MatMul(
        net.input([2, 3, 7, 96]), net.weights(3, 96, 100)
    ),
    "many rows for each of a batch": lambda net: net.MatMul(
        net.input([3, MANY, 96]), net.weights(3, 96, 100)
    ),
    "transposed rows and results": lambda net: net.Transpose(
        net.MatMul(net.Transpose(net.input([9, 4, 96]), perm=[1, 0, 2]), net.weights(96, 100)),
        perm=[1, 0, 2],
    ),
    "pointwise": lambda net: convolution(net, [("n", 2), ("h", 9), ("w", 11), 96], 100, (1, 1)),
    "strided": lambda net: convolution(
        net, [1, 23, 19, 35], 100, (3, 3), strides=[2, 2], pads=[1, 0, 1, 1]
    ),
    "a block for each row of the window": lambda net: convolution(
        net, [1, 23, 19, 50], 100, (3, 3), strides=[2, 2]
    ),
    "a first layer": lambda net: net.Conv(
        net.input([2, 3, 29, 37]), net.weights(128, 3, 7, 7), strides=[2, 2], pads=[3] * 4
    ),
    "dilated": lambda net: convolution(
        net, [2, ("t", 29), 47], 100, (5,), dilations=[3], pads=[6, 6], strides=[2]
    ),
    "grouped": lambda net: convolution(net, [1, 5, 4, 128], 200, (2, 2), group=2),
}


@pytest.mark.parametrize("name", CASES)
def test_products_are_close_to_onnx_runtimes(engine, name):
    net = Net()
    source = net.model(CASES[name](net))
    model = engine.load(source, precision="fast", fallback=False)
    assert factors_of(model, net.feed) == {"int16" if gains(engine) else "float32"}
    assert_matches(model.run(net.feed), peer(source, net.feed), 4e-4)


def worst_vectors(depth):
    """Each is as nearly parallel to itself as any row can be, and some round up everywhere."""
    random, ones = np.random.default_rng(0), np.ones(depth)
    vectors = [ones, -ones, np.resize([1, -1], depth), np.eye(1, depth)[0], random.random(depth)]
    for norm in (int16_rows.ROW_NORM, int16_rows.COLUMN_NORM):
        for count in (4, depth - 1):
            equal = math.floor(norm / math.sqrt(count + 1)) + 0.501
            last = math.sqrt(max(norm**2 - count * equal**2, 0))
            vectors.append(np.pad([equal] * count + [last], (0, depth - count - 1)))
    return np.array(vectors)


@pytest.mark.parametrize(
    "depth, blocks, repeats",
    [(97, 1, 1), (97, 1, 8), (256, 4, 1), (256, 4, 8), (int16_rows.MAX_DEPTH - 1, 1, 1)],
)
def test_no_sum_overflows_for_rows_that_are_parallel_to_columns(engine, depth, blocks, repeats):
    vectors = np.tile(worst_vectors(depth), blocks)
    assert int16_rows.block_count([depth * blocks]) == blocks
    rows, weights = np.tile(vectors, (repeats, 1)), np.tile(vectors, (8, 1)).T
    assert_within_rounding(fast_product(engine, rows, weights), rows, weights)


@pytest.mark.parametrize("count", [FEW, MANY])
def test_no_sum_overflows_if_one_block_has_all_the_weight(engine, count):
    vectors = np.kron(np.eye(4), np.ones(128))
    rows, weights = np.resize(vectors, (count, 512)), np.tile(vectors, (20, 1)).T
    assert_within_rounding(fast_product(engine, rows, weights), rows, weights)


def test_those_rows_would_overflow_with_a_slightly_larger_norm(monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWENGINE_MAX_CPU_ISA", "avx2")
    monkeypatch.setattr(int16_rows, "COLUMN_NORM", 1.015 * int16_rows.COLUMN_NORM)
    vectors = worst_vectors(97)
    with fe.Engine(["cpu"], cache_dir=tmp_path) as engine:
        found = fast_product(engine, vectors, np.tile(vectors, (8, 1)).T)
        assert (found[0, 0] < 0) == gains(engine)


def test_the_norms_leave_room_for_rounding_at_the_greatest_depth():
    rounding = math.sqrt(int16_rows.MAX_DEPTH) / 2
    # A float32 sum of n squares may be n · 2⁻²⁴ too small. Each of four lanes takes a quarter.
    row = int16_rows.ROW_NORM * (1 + int16_rows.MAX_DEPTH / 4 * 2**-24)
    assert row < 2**15 - 1
    assert (row + rounding) * (int16_rows.COLUMN_NORM * (1 + 1e-6) + rounding) < 2**31


@pytest.mark.parametrize("count", [FEW, MANY])
def test_each_row_and_column_keeps_its_accuracy_whatever_the_others_sizes(engine, count):
    random = np.random.default_rng(0)
    sizes = np.resize([1e30, 1e-30, 1, 0, 1e19, 1e-15, 1e-20, 3e17], count)[:, None]
    rows = random.standard_normal((count, 96)) * sizes
    weights = random.standard_normal((96, 100)) * np.resize([1e5, 1e-5, 1, 0], 100)
    assert_within_rounding(fast_product(engine, rows, weights), rows, weights)


@pytest.mark.parametrize("size", [3e38, 1e-32])
def test_rows_at_the_ends_of_floats_range(engine, size):
    rows, weights = np.full((2, 96), size), np.full((96, 100), 1e-3 if size > 1 else 1e20)
    assert_within_rounding(fast_product(engine, rows, weights), rows, weights)


@pytest.mark.parametrize("count, depth", [(FEW, 201), (MANY, 512)])
def test_nan_and_infinity_spoil_their_own_rows_and_no_others(engine, count, depth):
    net = Net()
    source = net.model(dense(net, count, depth))
    model, [x] = engine.load(source, precision="fast"), net.feed.values()
    [clean] = model.run(x).values()
    x[0, 0], x[1, -1], x[3, 177] = np.nan, np.inf, -np.inf
    [found], [exact] = model.run(x).values(), engine.load(source).run(x).values()
    assert not np.isfinite(found[~np.isfinite(exact)]).any()
    assert np.isnan(found[[0, 1, 3]]).all() == gains(engine)
    np.testing.assert_array_equal(np.delete(found, [0, 1, 3], 0), np.delete(clean, [0, 1, 3], 0))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -1e30])
def test_weights_that_cannot_be_rounded_are_multiplied_exactly(cpu, odd):
    net = Net()
    weights = net.weights(96, 100)
    weights[5, 7] = odd
    source = net.model(net.MatMul(net.input([4, 96]), weights))
    model = cpu.load(source, precision="fast")
    assert factors_of(model, net.feed) == {"float32"}
    assert same(model.run(net.feed), cpu.load(source).run(net.feed))


@pytest.mark.parametrize("level, factors", [(0, {"float32"}), (4, set())])
def test_a_product_of_8_bit_activations_is_not_called_float32(cpu, level, factors):
    net = Net()
    operands = net.input([2, 32]), np.ones((3, 1, 16), "uint8"), np.ones((3, 1), "float32")
    options = {"K": 32, "N": 3, "bits": 4, "block_size": 32, "accuracy_level": level}
    source = net.model(net.MatMulNBits(*operands, **options, domain="com.microsoft"))
    assert factors_of(cpu.load(source, precision="fast"), net.feed) == factors


@pytest.mark.parametrize("device", ["reference", "opencl"])
def test_a_device_with_nothing_faster_runs_exactly_and_says_so(device, request):
    if device == "opencl":
        request.getfixturevalue("opencl")
    net = Net()
    source = net.model(dense(net, FEW))
    with fe.Engine([device]) as engine:
        fast, exact = (engine.load(source, precision=each) for each in ("fast", "exact"))
        assert same(fast.run(net.feed), exact.run(net.feed))
        assert f"{device} has nothing faster than exact float32 for matmul0" in str(fast.plan())
        assert "Precision" not in str(exact.plan()) and not factors_of(exact, net.feed)


def synthesiser(net, factors, length):
    """A product and a convolution of frames, upsampling by each factor, and the same of samples."""
    x = net.Conv(net.input([1, 96, length]), net.weights(96, 96, 1), name="encoder")
    x = net.Conv(net.Relu(x), net.weights(96, 96, 3), pads=[1, 1], name="frames")
    for factor in factors:
        window = {"strides": [factor], "pads": [factor // 2] * 2}
        x = net.ConvTranspose(net.Relu(x), net.weights(96, 96, 2 * factor), **window)
    x = net.Conv(net.Relu(x), net.weights(96, 96, 3), pads=[1, 1], name="samples")
    return net.model(net.Conv(net.Relu(x), net.weights(96, 96, 1), name="last"))


@pytest.mark.parametrize("length", [7, ("frames", 7)])
@pytest.mark.parametrize("factors, is_vocoder", [((8, 8), True), ((2, 4), False)])
def test_what_leads_to_a_waveform_stays_exact(cpu, factors, is_vocoder, length):
    net = Net()
    source = synthesiser(net, factors, length)
    model = cpu.load(source, precision="fast")
    assert_matches(model.run(net.feed), peer(source, net.feed), 4e-4)
    plan = model.plan({name: x.shape for name, x in net.feed.items()})
    by_name = {each["name"]: each for each in plan.to_dict()["workloads"]}
    rounded = "int16" if gains(cpu) else "float32"
    assert by_name["encoder"]["multiplies_in"] == ("float32" if is_vocoder else rounded)
    assert by_name["last"]["multiplies_in"] == rounded
    assert ("so these stay exact: encoder, frames" in str(plan)) == is_vocoder


def sensitive_in(engine, net, y):
    plan = plan_of(engine.load(net.model(y), precision="fast"), net.feed)
    return {each["name"] for each in plan["workloads"] if each["is_sensitive"]}


def test_frames_stay_exact_if_a_branch_reaches_the_samples_rate_before_they_do(cpu):
    net = Net()
    x, pads = net.input([1, 8, ("frames", 3)]), {"pads": [1, 1]}

    def upsampled(x, name):
        x = net.Conv(x, net.weights(8, 8, 3), **pads, name=name)
        return net.Resize(x, np.float32([]), np.float32([1, 1, 64]))

    source = upsampled(x, "pitch")
    for _ in range(2):  # the second takes on the Add, and so reads both branches
        source = net.Conv(source, net.weights(8, 8, 3), **pads)
    y = net.Conv(net.Add(source, upsampled(x, "frames")), net.weights(8, 8, 3), **pads)
    assert sensitive_in(cpu, net, y) == {"pitch", "frames"}


def downsampling(net):
    """A recogniser of audio, which needs many samples before it has one result."""
    x = net.Conv(net.input([1, 1, ("samples", 2000)]), net.weights(8, 1, 251), strides=[10])
    for _ in range(2):
        x = net.Conv(net.MaxPool(x, kernel_shape=[3], strides=[3]), net.weights(8, 8, 5))
    return x


def channel_attention(net):
    x, before = net.input([1, 3, 8, 8]), 3
    for channels in 16, 512:
        x, before = net.Conv(x, net.weights(channels, before, 3, 3)), channels
        means = net.Reshape(net.GlobalAveragePool(x), np.int64([1, 1, channels]))
        gate = net.Sigmoid(net.Conv(means, net.weights(1, 1, 3), pads=[1, 1]))
        x = net.Mul(x, net.Reshape(gate, np.int64([1, channels, 1, 1])))
    return x


def conditioning(net):
    """A short sequence of a fixed length is summarised, and added to one of any length."""
    summary = net.GlobalAveragePool(net.Conv(net.input([1, 8, 12]), net.weights(8, 8, 3)))
    return net.Conv(net.Add(net.input([1, 8, ("steps", 20)]), summary), net.weights(8, 8, 3))


@pytest.mark.parametrize("build", [downsampling, channel_attention, conditioning])
def test_a_model_that_does_not_upsample_is_not_taken_for_a_vocoder(cpu, build):
    net = Net()
    assert not sensitive_in(cpu, net, build(net))


def test_the_plan_of_a_cached_model_says_which_products_are_rounded(monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWENGINE_MAX_CPU_ISA", "avx2")
    net, body = Net(), Net()
    x = net.MatMul(net.input([4, 2], name="x"), net.weights(2, 96), name="shallow")
    inside = body.model(body.MatMul(x, net._name(net.weights(96, 96)), name="deep")).graph
    y = net.If(net.input([], "bool"), then_branch=inside, else_branch=inside)
    (path := tmp_path / "model.onnx").write_bytes(net.model(y).SerializeToString())
    for _ in range(2):
        with fe.Engine(["cpu"], cache_dir=tmp_path / "cache") as engine:
            plan = engine.load(path, precision="fast").plan()
            [node] = plan.to_dict()["deferred"]
            chosen = {each["multiplies_in"] for each in node["inner"] if each["op"] == "matmul"}
            assert chosen == {"int16" if gains(engine) else "float32"}
            assert ("cpu multiplies in int16 in 2 products" in str(plan)) == gains(engine)
            assert "nothing faster than exact float32 for shallow" in str(plan)


def test_requests_in_lock_step_get_the_bits_that_they_would_alone():
    net = Net()
    source = net.model(dense(net, ("rows", 1), depth=2101, columns=2103))
    feeds = [net.weights(rows, 2101) * np.float32(100.0**rows) for rows in (1, 2, 7, 3)]
    with fe.Engine(["cpu"], threads=2) as engine:
        model = engine.load(source, precision="fast")
        alone = [model.run(feed) for feed in feeds]
        with engine.trace() as trace, ThreadPoolExecutor(len(feeds)) as pool, device_held(engine):
            futures = [submit(engine, pool, model.run, feed) for feed in feeds]
        assert all(same(one.result(), each) for one, each in zip(futures, alone, strict=True))
    assert company_of(trace) == [3] * 4


@pytest.mark.parametrize(
    "name, instruction",
    [
        ("avx2", r"vpmaddwd.*ymm"),
        ("avx-vnni", r"vpdpwssd.*ymm"),
        ("avx512-vnni", r"vpdpwssd.*zmm"),
        ("avx512", None),
        ("neon-i8mm", None),
    ],
)
def test_only_processors_that_gain_from_int16_use_it(name, instruction):
    instructions, net = SETS[name][0], Net()
    options, target = LoadOptions("ordered", precision="fast"), instructions.target
    graph = prepare_graph(read_graph(net.model(dense(net, MANY))), options, []).graph
    [signature] = LoweredModel(graph.workloads, target, partial(core_tiles, target)).signatures
    assert signature.kernel.rounds_to_int16 == bool(instruction)
    code = assembly_of(print_kernel(signature, target, "f"), instructions.machine())
    assert re.search(instruction or r"fmadd|fmla", code)
