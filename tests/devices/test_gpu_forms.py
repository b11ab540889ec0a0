"""What only a GPU is given: teams that share a reduction, 32-bit indices, and aligned vectors."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import flowengine as fe
from flowengine.devices.kernels.tiles import Tile
from flowengine.devices.opencl import compiler, indices, platforms
from flowengine.devices.opencl.device import OpenClDevice
from flowengine.devices.opencl.queue import ComputeQueue
from flowengine.ops.ordering import Cumulative
from tests.devices.test_attention import INF, LOWEST, resized, spelt_out
from tests.importers.test_onnx_narrow_weights import n_bits
from tests.support.drivers import act_as
from tests.support.nets import Net, assert_matches, peer


def open_gpu(**options):
    with pytest.MonkeyPatch.context() as patch:
        act_as("integrated", patch)
        return fe.Engine(["opencl"], **options)


@pytest.fixture(scope="module")
def gpu(opencl):
    with open_gpu() as engine:
        yield engine


@pytest.fixture
def launches(monkeypatch):
    """Those that are queued during the test."""
    seen, enqueue = [], ComputeQueue._enqueue
    monkeypatch.setattr(
        ComputeQueue, "_enqueue", lambda queue, each: seen.append(each) or enqueue(queue, each)
    )
    return seen


def kernel_of(launch):
    return launch.instruction.code.function_name.rstrip("0123456789")


def is_wide(launch):
    return not launch.instruction.library.groups  # which only the first library notes


def check(engine, net, *outputs, tolerance=1e-5, **options):
    model = engine.load(source := net.model(*outputs), fallback=False, **options)
    assert_matches(model.run(net.feed), peer(source, net.feed), tolerance)
    return model, source


def pool(operator, shape, **attributes):
    return lambda net: getattr(net, operator)(net.input(shape), **attributes)


# Their widths are no multiples of a vector, and their tasks do not fill the last group.
REDUCTIONS = {
    "mean of columns": lambda net: net.ReduceMean(net.input([1, 700, 7]), [1]),
    "open columns": lambda net: net.ReduceMax(net.input([("n", 2), ("m", 45), ("c", 6)]), [1]),
    "teams abreast": lambda net: net.ReduceMin(net.input([3, 5, 3, 9, 5], "int32"), [1, 3]),
    "one row": lambda net: net.ReduceSumSquare(net.input([2051]), [0]),
    "short rows": lambda net: net.ReduceL1(net.input([150, 2, 7]), [0, 2]),
    "softmax": lambda net: net.Softmax(net.input([1, 1101])),
    "log softmax": lambda net: net.LogSoftmax(net.input([2, ("n", 3)])),
    "norm": lambda net: net.LayerNormalization(net.input([1, 1030]), net.weights(1030)),
    "mean pool": pool("AveragePool", [1, 6, 90], kernel_shape=[70], strides=[9], pads=[5, 8]),
    "max pool": pool("MaxPool", [1, 1, 700], kernel_shape=[300], strides=[200], dilations=[2]),
    "running sum": lambda net: net.CumSum(net.input([1, 700]), 1),
    "running sums abreast": lambda net: net.CumSum(net.input([3, 45, 9], "int32"), 1),
    "open running sums": lambda net: net.CumSum(net.input([("n", 2), ("m", 3), ("c", 6)]), 1),
    "one-row product": lambda net: net.MatMul(net.input([1, 531]), net.weights(531, 21)),
    "open rows": lambda net: net.MatMul(net.input([("n", 1), 531]), net.weights(531, 70)),
    "open batch": lambda net: net.Conv(
        net.input([("n", 1), 531, 1, 1]), net.weights(70, 531, 1, 1)
    ),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_long_reduction_is_shared(gpu, launches, name):
    net = Net(19)
    check(gpu, net, REDUCTIONS[name](net))
    moves = ("Map", "PadKernel")
    [launch] = [each for each in launches if kernel_of(each) not in moves]
    assert launch.work_items >= 256 and launch.group > 1


def test_a_shared_extreme_keeps_nan_and_infinities(gpu):
    """A subgroup's own maximum does not keep a NaN."""
    x = np.random.default_rng(0).standard_normal((4, 1100)).astype("float32")
    x[0, 555], x[1], x[2] = np.nan, -np.inf, np.inf
    net = Net(19)
    value = net.input(x.shape, values=x)
    model = gpu.load(
        net.model(net.ReduceMax(value, [1]), net.ReduceMin(value, [1])), fallback=False
    )
    for found, wanted in zip(model.run(x).values(), (x.max(1), x.min(1)), strict=True):
        np.testing.assert_array_equal(found.ravel(), wanted)


def test_optional_instructions_are_used_where_the_driver_has_them(opencl, monkeypatch, tmp_path):
    sources, build = [], compiler.Compiler._from_source
    monkeypatch.setattr(
        compiler.Compiler,
        "_from_source",
        lambda own, text: sources.append(text) or build(own, text),
    )
    net = Net()
    a = net.input([5, 70], "uint8", values=net.random.integers(0, 256, (5, 70)))
    weights = net.random.integers(-64, 64, (70, 9), "int8")  # ONNX Runtime may saturate on more
    with open_gpu(cache_dir=tmp_path) as engine:
        check(engine, net, net.Softmax(net.input([1, 1101])), net.MatMulInteger(a, weights))
    device = platforms.list_devices()["opencl"]
    assert ("sub_group_reduce_add" in "".join(sources)) == ("subgroup" in device.extensions)
    assert ("dot_4x8packed" in "".join(sources)) == ("khr_integer_dot" in device.extensions)


@pytest.mark.parametrize(
    "version, extensions, subgroups, expected",
    [
        ("1.2 ", "", None, (False, None, "CL1.2")),
        ("1.2 NEO", "cl_intel_subgroups", None, (True, None, "CL1.2")),
        ("2.1 AMD-APP", "cl_khr_fp16 cl_khr_subgroups", None, (True, None, "CL2.0")),
        ("3.0 CUDA", "cl_khr_fp64", 0, (False, None, "CL1.2")),
        ("3.0 ", "", 128, (True, None, "CL3.0")),
        ("3.1 (Build 0)", "cl_khr_integer_dot_product", 0, (False, "packed", "CL3.0")),
    ],
)
def test_what_a_driver_reports_decides_the_language(version, extensions, subgroups, expected):
    device = SimpleNamespace(
        version=f"OpenCL {version}", extensions=extensions, max_num_sub_groups=subgroups
    )
    target = platforms.gpu_target(device)
    language = platforms.language_options(device, target)[0].removeprefix("-cl-std=")
    assert (target.has_subgroups, target.byte_dot, language) == expected


def test_running_products_in_a_team_that_is_no_power_of_two(opencl, launches, monkeypatch):
    monkeypatch.setattr(platforms, "GPU_TARGET", replace(platforms.GPU_TARGET, team=24))
    graph, x = fe.Graph(), np.random.default_rng(0).choice([-1, 1, 3], (100, 2)).astype("int64")
    value = graph.input("x", (1, *x.shape), "int64")
    with graph.node("products"):
        graph.output("y", graph.emit(Cumulative("mul"), value))
    with open_gpu() as engine:
        found = engine.load(graph, fallback=False).run(x[None])["y"]
    np.testing.assert_array_equal(found[0], x.cumprod(0))
    assert [each.group for each in launches] == [24]


@pytest.mark.parametrize("team, width, count", [(256, 1100, 9), (6, 83, 83)])
def test_top_k_is_shared(opencl, launches, monkeypatch, team, width, count):
    """Members win again and again. In the small team, they share a winner's elements in rounds."""
    monkeypatch.setattr(platforms, "GPU_TARGET", replace(platforms.GPU_TARGET, team=team))
    net = Net()
    rows = net.random.integers(-20, 20, (2, width))
    rows[0, 1::team] = 30
    with open_gpu() as engine:
        check(engine, net, *net.TopK(net.input(rows.shape, values=rows), [count], outputs=2))
    assert [each.work_items for each in launches if "Ranking" in kernel_of(each)] == [2 * team]


@pytest.mark.parametrize("largest", [0, 1])
def test_a_shared_top_k_ranks_special_values_as_the_cpu_does(gpu, cpu, launches, largest):
    net = Net()
    rows = net.random.choice([-np.inf, -2, -0.0, 0.0, 1.5, np.inf, np.nan], (1, 32))
    _, places = net.TopK(net.input(rows.shape, values=rows), [32], largest=largest, outputs=2)
    found, wanted = (each.load(net.model(places)).run(net.feed) for each in (gpu, cpu))
    assert_matches(found, wanted)
    assert list(map(kernel_of, launches)) == ["TeamRanking"]


@pytest.mark.parametrize("most, lowest", [(5, -1.0), (600, 2.0), (5, 9.0)])
def test_suppression_is_shared(gpu, launches, most, lowest):
    """It ends once it has enough boxes, once none is left, and at once."""
    net = Net()
    boxes, scores = net.input([1, 600, 4]), net.input([1, 2, 600])
    check(gpu, net, net.NonMaxSuppression(boxes, scores, [most], [0.1], [lowest]))
    assert [each.work_items for each in launches if "Suppression" in kernel_of(each)] == [512]


def test_a_pool_of_two_axes_with_an_epilogue_is_shared(gpu, launches):
    graph, x = fe.Graph(), np.random.default_rng(0).integers(0, 256, (1, 9, 8, 6)).astype("uint8")
    value = graph.input("x", x.shape, "uint8", quant=fe.Quant(1, 3))
    graph.output("y", fe.layers.pooling2d(value, "average", (9, 8), quant=fe.Quant(1, 3)))
    found = gpu.load(graph, fallback=False).run(x)["y"]
    np.testing.assert_allclose(found, x.mean((1, 2), keepdims=True), rtol=0, atol=0.5)
    assert [each.work_items for each in launches if kernel_of(each) == "PoolKernel"] == [256]


def test_an_open_number_of_rows_takes_one_form_in_each_run(gpu, launches):
    net = Net()
    x = net.input([("batch", 1), ("length", 1), 150])
    model, source = check(gpu, net, net.Add(net.MatMul(x, net.weights(150, 37)), net.weights(37)))
    for batch, length in (1, 2), (3, 1), (0, 1):
        feed = resized(net, batch=batch, length=length)
        assert_matches(model.run(feed), peer(source, feed))
    one, two, three = (launch.instruction.kernel for launch in launches)
    assert one != two == three


@pytest.mark.parametrize(
    "tile", [Tile(1, 1, 4, (1, 4), splits=3), Tile(2, 2, 4, splits=20)], ids=str
)
def test_every_kind_of_product_shares_its_depth(gpu, monkeypatch, tile):
    """Each depth has more rounds than the smaller team has members, and a remainder."""
    monkeypatch.setattr(OpenClDevice, "_tiles", lambda *_: [tile])
    net = Net()
    x, image = net.input([3, 139]), net.input([1, 19, 4, 5], "uint8")
    brain = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    filters = net.random.integers(0, 256, (5, 19, 2, 2)).astype("uint8")
    check(
        gpu,
        net,
        n_bits(net, x, 139, 9, zeros="packed"),
        net.MatMul(x, net.Cast(net.weights(139, 9).astype(brain), to=onnx.TensorProto.FLOAT)),
        net.ConvInteger(image, filters, np.uint8(7), np.uint8(90), dilations=[2, 2]),
    )


@pytest.mark.parametrize(
    "fill, width, is_guarded", [(-INF, 5, False), (-INF, 70, True), (LOWEST, 70, False)]
)
def test_attention_with_hidden_keys_and_rows(gpu, launches, fill, width, is_guarded):
    net, queries, keys = Net(), ("queries", 6), ("keys", 300)
    q, k, v = (net.input([2, 1, *s]) for s in ([queries, 9], [keys, 9], [keys, width]))
    visible = np.tri(6, 300, 294, dtype=bool) & (np.arange(300) >= np.array([[[0]], [[297]]]))
    visible[0, :, 64:128] = False
    mask = net.input([2, 1, queries, keys], "bool", values=visible)
    y = spelt_out(net, q, k, v, lambda s: net.Add(s, net.Where(mask, 0.0, fill)), is_guarded)
    model, source = check(gpu, net, y)
    first = {name: x[:, :, :1] if name in (q, mask) else x for name, x in net.feed.items()}
    assert_matches(model.run(first), peer(source, first))
    assert [(kernel_of(each), each.work_items) for each in launches] == [
        ("TeamAttention", 256),
        ("TeamAttention", 512),
    ]


def test_only_the_launches_past_the_limit_have_wide_indices(gpu, launches, monkeypatch):
    net = Net()
    x, small = net.input([("rows", 5), 18]), net.input([7])
    outputs = net.Softmax(net.MatMul(x, net.weights(18, 22))), net.Neg(small)
    model, source = check(gpu, net, *outputs)
    assert not any(map(is_wide, launches))
    launches.clear()
    monkeypatch.setattr(indices, "LIMIT", 500)
    feed = resized(net, rows=41)
    assert_matches(model.run(feed), peer(source, feed))
    found = {kernel_of(each): is_wide(each) for each in launches}
    assert found == {"Gemm": True, "RowSoftmax": True, "Map": False}


def test_a_tensor_with_more_elements_than_32_bits_count(gpu):
    """Only the pages that are touched take memory."""
    rows, width = 18, 2**27
    if gpu._runtime.devices[0].memory.largest < rows * width:
        pytest.skip("the device cannot hold so large a tensor")
    net = Net()
    x = net.input([("rows", 1), ("width", 2)], "uint8")
    model, _ = check(gpu, net, net.Slice(x, [1], [2], [1]))
    large = np.zeros((rows, width), "uint8")
    large[:, 1] = range(1, rows + 1)
    [found] = model.run(large).values()
    assert found.ravel().tolist() == list(range(1, rows + 1))


def test_int64_values_stay_wide(gpu):
    net = Net()
    x = net.input([5], values=[3e9, -5e12, 1, 0, 2**40])
    whole = net.Cast(x, to=onnx.TensorProto.INT64)
    remainder = net.Cast(net.Mod(whole, np.int64(1000)), to=onnx.TensorProto.FLOAT)
    check(gpu, net, remainder, net.Neg(net.input([2], "int64", values=[2**40, 7])), tolerance=0)


def test_vectors_that_are_tested_for_alignment(opencl, monkeypatch, tmp_path):
    """As on NVIDIA's GPUs. The rows' odd length gives them every alignment."""
    monkeypatch.setattr(compiler, "PREAMBLE", "#define __NV_CL_C_VERSION 120" + compiler.PREAMBLE)
    net = Net()
    with open_gpu(cache_dir=tmp_path) as engine:
        check(engine, net, net.Add(net.input([5, 13]), net.weights(13)))
