"""Weights that stay in 16 bits or fewer: their products and lookups, and the memory they take."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import flowengine as fe
from tests.support.nets import WHOLE_PANELS, Net, assert_matches, ops_of, peer, plan_of

MICROSOFT = {"domain": "com.microsoft"}
INT4, UINT4, BFLOAT16 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.bfloat16


def codes(net, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return net.random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def n_bits(net, x, depth, columns, bits=4, block=32, zeros=None, level=0, dtype="float32"):
    blocks = -(-depth // block)
    given = {
        None: "",
        "packed": codes(net, "uint8", columns, -(-blocks * bits // 8)),
        "floats": (net.weights(columns, blocks) + 2 ** (bits - 1)).astype(dtype),
    }
    packed = codes(net, "uint8", columns, blocks, block * bits // 8)
    scales = (net.weights(columns, blocks) / 2**bits).astype(dtype)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return net.MatMulNBits(
        x, packed, scales, given[zeros], **sizes, accuracy_level=level, **MICROSOFT
    )


def formats(model, feed):
    workloads = plan_of(model, feed)["workloads"]
    return [workload["weights_stored_as"] for workload in workloads if workload["op"] == "matmul"]


def test_products_with_blocks_match_onnx_runtime(any_tiling):
    """No depth is a multiple of its block, and 75 ends within a word."""
    net = Net()
    x, single = net.input([("rows", 11), 75]), net.input([75])
    outputs = [
        net.Relu(n_bits(net, x, 75, 70)),
        n_bits(net, x, 75, 5, block=16, zeros="packed"),
        n_bits(net, single, 75, 70, block=128, zeros="floats"),
        n_bits(net, single, 75, 19, bits=8, zeros="packed"),
        n_bits(net, single, 75, 19, bits=2, block=16),
    ]
    source = net.model(*outputs)
    model = any_tiling.load(source, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))
    assert "max" not in ops_of(model, net.feed), "the Relu is its product's epilogue"


def test_accuracy_level_4_rounds_activations_as_onnx_runtime_does(any_tiling):
    """Rounding moves these results by about 5e-3, so it would show if either engine did not."""
    net = Net()
    x, single = net.input([2, ("rows", 5), 75]), net.input([1, 128])
    net.feed[x][1, 2, 32:64] = 0
    outputs = [
        n_bits(net, x, 75, 70, level=4),
        n_bits(net, single, 128, 5, block=64, zeros="packed", level=4),
        n_bits(net, single, 128, 19, bits=8, block=16, zeros="packed", level=4),
    ]
    source = net.model(*outputs)
    model = any_tiling.load(source, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))
    net.feed[x][0, 3, 40] = np.nan
    is_nan = np.isnan(model.run(net.feed)[outputs[0]])
    assert is_nan[0, 3].all()
    assert is_nan.sum() == 70


def test_two_bits_times_rounded_activations(engine):
    """Whole numbers that reach 127 in each block are not changed by the rounding."""
    values = np.random.default_rng(1).integers(-127, 128, (3, 48))
    values[:, ::16] = 127

    def build(level):
        net = Net()
        y = n_bits(net, net.input([3, 48], values=values), 48, 9, bits=2, block=16, level=level)
        return net.model(y), net.feed

    source, feed = build(4)
    assert_matches(engine.load(source, fallback=False).run(feed), peer(*build(0)))


@pytest.mark.parametrize("level", [0, 4])
def test_a_row_does_not_depend_on_the_others(cpu, level):
    net = Net()
    x = net.input([("rows", 19), 200])
    y = n_bits(net, x, 200, 70, zeros="packed", level=level)
    model, rows = cpu.load(net.model(y)), net.feed[x]
    together = model.run(net.feed)[y]
    for count in range(1, 10):
        np.testing.assert_array_equal(model.run({x: rows[-count:]})[y], together[-count:])


def test_float16_activations(engine):
    net = Net()
    y = n_bits(net, net.input([3, 64], "float16"), 64, 9, zeros="floats", dtype="float16")
    source = net.model(y)
    assert_matches(engine.load(source, fallback=False).run(net.feed), peer(source, net.feed), 2e-3)


@pytest.mark.parametrize("level", [0, 4])
def test_half_precision_leaves_the_blocks_alone(engine, level):
    net = Net()
    x = net.MatMul(net.input([3, 8]), net.weights(8, 64))
    source = net.model(net.Neg(n_bits(net, x, 64, 9, level=level)))
    model = engine.load(source, precision="fp16", fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed), 5e-3)


def dequantized(net, dtype, shape, axis, block=0, has_zeros=True):
    numbers = () if axis is None else (shape[axis],)
    if block:
        numbers = tuple(-(-n // block) if a == axis else n for a, n in enumerate(shape))
    zeros = codes(net, dtype, *numbers) if has_zeros else ""
    operands = codes(net, dtype, *shape), np.array(net.weights(*numbers)), zeros
    return net.DequantizeLinear(*operands, axis=axis or 0, block_size=block)


def test_dequantized_and_cast_weights_stay_narrow(any_tiling):
    net = Net(21)
    x = net.input([3, 43])

    def widened(dtype, *shape):
        return net.Cast(net.weights(*shape).astype(dtype), to=onnx.TensorProto.FLOAT)

    products = {
        "4 bits in blocks of 16": net.MatMul(x, dequantized(net, INT4, (43, 21), 0, 16, False)),
        "4 bits in blocks of 11 with zero points": net.Gemm(
            x, dequantized(net, UINT4, (21, 43), 1, 11), net.weights(21), transB=1
        ),
        "4 bits in blocks of 43 with zero points": net.MatMul(
            x, net.Transpose(dequantized(net, INT4, (43, 43), 0))
        ),
        "8 bits in blocks of 43": net.MatMul(x, dequantized(net, "int8", (43, 21), 1, 0, False)),
        "8 bits in blocks of 43 with zero points": net.MatMul(
            x, dequantized(net, "uint8", (43, 21), None)
        ),
        "float16": net.MatMul(x, widened("float16", 43, 21)),
        "bfloat16": net.Gemm(x, widened(BFLOAT16, 21, 43), transB=1),
    }
    source = net.model(*products.values())
    model = any_tiling.load(source, fallback=False)
    expected = ReferenceEvaluator(source).run(None, net.feed)
    assert_matches(model.run(net.feed), dict(zip(products.values(), expected, strict=True)))
    assert formats(model, net.feed) == list(products)


@pytest.mark.parametrize("axis, block", [(0, 0), (1, 16)])
def test_scales_that_run_along_rows_are_applied_at_load(cpu, axis, block):
    net = Net(21)
    source = net.model(
        net.MatMul(net.input([3, 32]), dequantized(net, INT4, (32, 32), axis, block))
    )
    model = cpu.load(source, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))
    assert formats(model, net.feed) == ["float32"]


def test_float16_weights_on_a_cpu_that_cannot_convert_them(monkeypatch):
    monkeypatch.setenv("FLOWENGINE_MAX_CPU_ISA", "sse4")
    net = Net()
    weights = net.Cast(net.weights(20, 9).astype("float16"), to=onnx.TensorProto.FLOAT)
    source = net.model(net.MatMul(net.input([3, 20]), weights))
    with fe.Engine(["cpu"]) as engine:
        assert_matches(engine.load(source, fallback=False).run(net.feed), peer(source, net.feed))


DEPTH, COLUMNS = 1024, 16 * WHOLE_PANELS


@pytest.mark.parametrize(
    "kind, bits", [("blocks", 5), ("dequantized", 5), ("float16", 16), ("bfloat16", 16)]
)
def test_the_widened_weights_never_exist(kind, bits, tmp_path):
    """Two products that read one matrix also share it."""
    net = Net(21)
    inputs = net.input([1, DEPTH]), net.input([1, DEPTH])
    if kind == "blocks":
        outputs = [n_bits(net, inputs[0], DEPTH, COLUMNS)]
    else:
        if kind == "dequantized":
            b = dequantized(net, INT4, (DEPTH, COLUMNS), 0, 32, False)
        else:
            b = net.Cast(net.weights(DEPTH, COLUMNS).astype(kind), to=onnx.TensorProto.FLOAT)
        outputs = [net.MatMul(x, b) for x in inputs]
    onnx.save(net.model(*outputs), path := tmp_path / "model.onnx")
    with fe.Engine(["cpu"]) as engine:
        engine.load(net.model(*outputs)).close()  # so that the modules are imported
        tracemalloc.start()
        try:
            model = engine.load(path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert plan_of(model, net.feed)["weights"] == {"cpu": DEPTH * COLUMNS * bits // 8}
    assert peak < path.stat().st_size + DEPTH * COLUMNS * 4


@pytest.mark.parametrize(
    "dtype, bits, along, axis, has_zeros",
    [
        ("uint8", 4, 0, 2, False),
        ("uint8", 4, 0, 2, True),
        ("uint8", 8, 0, 2, False),
        ("uint8", 2, 0, 2, True),
        (INT4, 4, 0, 2, True),
        (INT4, 4, 1, 1, False),
        (UINT4, 4, 2, 1, False),
        (UINT4, 4, 1, 0, True),
    ],
)
def test_gather_block_quantized(engine, dtype, bits, along, axis, has_zeros):
    net = Net(21)
    per_byte = 8 // bits if dtype == "uint8" else 1
    dims = [19, 35, 40 if dtype == "uint8" else 21]
    blocks = [-(-n // 16) if a == axis else n for a, n in enumerate(dims)]
    table = codes(net, dtype, *dims[:2], dims[2] // per_byte)
    zeros = codes(net, dtype, *blocks[:2], -(-blocks[2] // per_byte)) if has_zeros else ""
    indices = net.input([2, ("picks", 3)], "int64", values=[0, 18, -1, 7, -19, 16])
    options = {"gather_axis": along, "quantize_axis": axis, "block_size": 16, "bits": bits}
    y = net.GatherBlockQuantized(
        table, indices, net.weights(*blocks), zeros, **options, **MICROSOFT
    )
    source = net.model(y)
    model = engine.load(source, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))
    with pytest.raises(fe.InputError, match="out of range"):
        model.run({indices: np.full((2, 3), dims[along])})


def tied(net, bits, has_zeros, dtype, level=0, is_altered=False):
    """Embeddings and a last product, as onnxruntime-genai's model builder writes them."""
    rows, sizes = 5 * WHOLE_PANELS - 7, {"bits": bits, "block_size": 32, **MICROSOFT}
    packed, scales = codes(net, "uint8", rows, 3, 4 * bits), net.weights(rows, 3).astype(dtype)
    zeros = codes(net, "uint8", rows, -(-3 * bits // 8)) if has_zeros else ""
    table, scales = net.Reshape(packed ^ np.uint8(is_altered), [rows, -1]), net._name(scales)
    ids = net.input([2, ("picks", 3)], "int64", values=[0, rows - 1, -1, 70, -rows, 16])
    x = net.GatherBlockQuantized(table, ids, scales, zeros, **sizes)
    return x, net.MatMulNBits(x, packed, scales, zeros, K=96, N=rows, accuracy_level=level, **sizes)


@pytest.mark.parametrize(
    "bits, has_zeros, dtype, tolerance",
    [(4, False, "float32", 1e-5), (8, True, "float32", 1e-5), (2, True, "float16", 2e-3)],
)
def test_tied_embeddings(engine, bits, has_zeros, dtype, tolerance):
    x, y = tied(net := Net(21), bits, has_zeros, dtype)
    expected = peer(source := net.model(x, y), net.feed)
    model = engine.load(source, fallback=False)
    assert "gather_columns" in ops_of(model, net.feed)
    assert_matches(model.run(net.feed), expected, tolerance)
    assert_matches(engine.load(source, outputs=[x]).run(net.feed), {x: expected[x]}, 0)
    with pytest.raises(fe.InputError, match="index 953 is out of range"):
        model.run(dict.fromkeys(net.feed, np.full((2, 3), 953)))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("is_altered", [False, True])
def test_tied_embeddings_are_stored_once_if_they_are_the_same(level, is_altered):
    source = (net := Net(21)).model(*tied(net, 4, False, "float32", level, is_altered))
    with fe.Engine(["cpu"]) as engine:
        model = engine.load(source)
        matrices = engine.device("cpu").memory().in_use / (5 * WHOLE_PANELS * 3 * 20)
        assert matrices == pytest.approx(1 + is_altered, abs=0.02)
        assert_matches(model.run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize(
    "attribute, value, problem",
    [
        ("K", 100, "B must have as many elements as"),
        ("block_size", 24, "block_size must be a power of two"),
        ("bits", 3, "only weights of 2, 4 or 8 bits"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(cpu, attribute, value, problem):
    net = Net()
    y = n_bits(net, net.input([1, 64]), 64, 4)
    next(each for each in net.nodes[0].attribute if each.name == attribute).i = value
    with pytest.raises(fe.FlowError, match=problem):
        cpu.load(net.model(y))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("rows, depth, columns", [(0, 32, 4), (2, 0, 4), (2, 32, 0)])
def test_empty_axes(engine, rows, depth, columns, level):
    net = Net()
    y = n_bits(net, net.input([("rows", rows), depth]), depth, columns, level=level)
    expected = {y: np.zeros((rows, columns), "float32")}
    assert_matches(engine.load(net.model(y), fallback=False).run(net.feed), expected)
