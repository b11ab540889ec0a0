"""Every layer, on every device that claims it, in each of its types and layouts."""

import numpy as np
import pytest

import flowengine as fe
from flowengine import layers
from tests.conftest import VARIANTS, open_variant
from tests.support import tables
from tests.support.layer_cases import CASES, Trial

ON_THE_HOST = {"batch_matmul with an adjoint", "custom", "debug", "stft"}


# PoCL takes minutes to compile every type of every layer again, in the tilings for GPUs.
MARKS = {"opencl-integrated": pytest.mark.exhaustive, "opencl-discrete": pytest.mark.exhaustive}


@pytest.fixture(scope="module", params=[pytest.param(v, marks=MARKS.get(v, ())) for v in VARIANTS])
def device(request):
    with open_variant(request) as engine:
        yield engine


def compare(trial, output, expected, dtype):
    assert (output.dtype, output.shape) == (dtype, expected.shape)
    if trial.quant:
        limits, zero = np.iinfo(dtype), trial.quant.zero_point
        exact = np.clip(expected / trial.quant.scale + zero, limits.min, limits.max)
        # The nearest code. Only float32's own rounding may tip a near tie the other way.
        np.testing.assert_allclose(
            output, exact, rtol=0, atol=0.501 if dtype.itemsize == 1 else 0.55
        )
    elif dtype.kind == "f":
        tolerance = 1e-3 if dtype == "float16" else 1e-5
        np.testing.assert_allclose(
            output, expected, rtol=0, atol=tolerance * np.abs(expected).max()
        )
    else:
        np.testing.assert_array_equal(output, expected)


@pytest.mark.parametrize("case", CASES, ids=[case.layer for case in CASES])
def test_layer(device, case):
    graph, feed, engine = fe.Graph(), {}, device
    trials = [Trial(case, type_name, graph) for type_name in case.types]
    for trial in trials:
        feed |= trial.feed
        for number, value in enumerate(trial.outputs):
            graph.output(f"{trial.type_name} y{number}", value)

    model = engine.load(graph, fallback=case.layer in ON_THE_HOST)
    outputs = model.run(feed)
    for trial in trials:
        assert len(trial.outputs) == len(trial.expected)
        for number, wanted in enumerate(zip(trial.expected, trial.dtypes, strict=True)):
            key = f"{trial.type_name} y{number}"
            assert model.outputs[key].quant == trial.quant or case.layer == "quantize"
            compare(trial, outputs[key], *wanted)


def test_every_layer_has_a_case():
    assert set(layers.__all__) - {case.layer for case in CASES} == {"LstmGate"}


def test_the_support_tables_are_current():
    assert tables.PAGE.read_text() == tables.page()


TWELVE = list(range(1, 13))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    "dtype, first, second, expected",
    [
        ("float32", [1, 6, 3, 2, 8, 9, 1, 10], [5], [1, 5, 3, 2, 5, 5, 1, 5]),
        (
            "uint8",
            [1, 2, 3, 3, 2, 1, 7, 1, 2, 3, 4, 5],
            [1, 2, 3],
            [1, 2, 3, 1, 2, 1, 1, 1, 2, 1, 2, 3],
        ),
        *((dtype, TWELVE, [2], [1] + [2] * 11) for dtype in ("float16", "int16")),
        *(
            (dtype, TWELVE, [1, 10, 3], [1, 2, 3, 1, 5, 3, 1, 8, 3, 1, 10, 3])
            for dtype in ("float16", "int16")
        ),
    ],
)
def test_minimum(device, quantized, dtype, first, second, expected):
    a, b = np.array(first, dtype).reshape(1, 2, 2, -1), np.array(second, dtype).reshape(1, 1, 1, -1)
    quant = fe.Quant(0.5, 10 * (dtype == "uint8")) if quantized and "int" in dtype else None
    graph = fe.Graph()
    x, y = (
        graph.input(name, array.shape, dtype, quant=quant) for name, array in (("a", a), ("b", b))
    )
    graph.output("y", layers.minimum(x, y))
    output = device.load(graph, fallback=False).run({"a": a, "b": b})["y"]
    np.testing.assert_array_equal(output, np.array(expected, dtype).reshape(a.shape), strict=True)


@pytest.mark.parametrize("x_type", ["uint8", "int8"])
@pytest.mark.parametrize("w_type", ["uint8", "int8"])
def test_eight_bit_sums_never_saturate(device, x_type, w_type):
    """The extreme codes, where an instruction that adds pairs in 16 bits would clip."""
    x, w = (
        np.array([[np.iinfo(t).min], [np.iinfo(t).max]], t).repeat(67, 1) for t in (x_type, w_type)
    )
    graph = fe.Graph()
    value = graph.input("x", ("n", 67), x_type, quant=fe.Quant(1, 3))
    weights = graph.constant(w, quant=fe.Quant(1, 2))
    graph.output(
        "y",
        layers.fully_connected(value, weights, quant=fe.Quant(2**16, 100 * (x_type == "uint8"))),
    )
    model = device.load(graph)
    exact = (x.astype(int) - 3) @ (w.astype(int) - 2).T
    np.testing.assert_allclose(model.outputs["y"].dequantize(model.run(x)["y"]), exact, 0, 2**15)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_a_row_that_ends_in_one_lane_spares_the_next_row(device, dtype):
    """These convolutions are the identity."""
    graph, feed, one = fe.Graph(), {}, fe.Quant(1)
    for channels in (2, 9, 17, 18, 65):
        data = feed[f"x{channels}"] = (
            np.arange(16 * channels).reshape(1, 4, 4, -1).astype(dtype) | 1
        )
        x = graph.input(f"x{channels}", data.shape, dtype, quant=one)
        each = graph.constant(np.ones((1, 1, 1, channels), "int8"), quant=one)
        eye = graph.constant(np.eye(channels, dtype="int8")[:, None, None], quant=one)
        graph.output(f"depthwise{channels}", layers.depthwise_convolution2d(x, each, quant=one))
        graph.output(f"dense{channels}", layers.convolution2d(x, eye, quant=one))
    for output in device.load(graph).run(feed).values():
        np.testing.assert_array_equal(output, feed[f"x{output.shape[-1]}"], strict=True)


def test_eight_bit_arithmetic_at_its_extremes(device):
    graph = fe.Graph()
    high = graph.input("high", [1], "uint8", quant=fe.Quant(1, 0))
    low = graph.input("low", [1], "uint8", quant=fe.Quant(1, 255))
    tiny = graph.input("tiny", [1], "uint8", quant=fe.Quant(1e-7))
    graph.output("sum", layers.add(high, high, quant=fe.Quant(2)))
    graph.output("difference", layers.subtract(low, high, quant=fe.Quant(3, 200)))
    graph.output("least", layers.minimum(tiny, high))
    outputs = device.load(graph).run({"high": [255], "low": [0], "tiny": [100]})
    assert [output.item() for output in outputs.values()] == [255, 30, 100]


def test_ties_round_away_from_zero(device):
    halves = np.float32([-2.5, -1.5, -0.5, -0.49999997, 0.49999997, 0.5, 1.5, 2.5, 900, -900])
    expected = [7, 8, 9, 10, 10, 11, 12, 13, 127, -128]
    graph = fe.Graph()
    graph.output("y", layers.quantize(graph.input("x", halves.shape), fe.Quant(1, 10)))
    codes = graph.input("codes", [4], "int8", quant=fe.Quant(1))
    graph.output("sum", layers.add(codes, codes, quant=fe.Quant(4)))
    model = device.load(graph)
    outputs = model.run({"x": halves, "codes": [-3, -1, 1, 5]})
    assert outputs["y"].tolist() == model.outputs["y"].quantize(halves).tolist() == expected
    assert outputs["sum"].tolist() == [-2, -1, 1, 3]


def test_the_adjugate_of_a_singular_matrix(cpu):
    graph = fe.Graph()
    x = graph.input("x", (2, 2))
    graph.output("y", layers.batch_matmul(x, np.eye(2, dtype="float32"), adjoint_x=True))
    np.testing.assert_allclose(cpu.load(graph).run([[1, 2], [2, 4]])["y"], [[4, -2], [-2, 1]], 1e-6)
