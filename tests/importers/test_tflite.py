"""The TFLite importer against LiteRT: single operators, whole models, and bad files."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import flowengine as fe
from flowengine.importers.tflite.converters import CONVERTERS
from tests.support.nets import assert_matches
from tests.support.tflite_cases import CASES, Maker, maker_for
from tests.support.tflite_files import (
    Operand,
    assert_as_in_litert,
    constant,
    describe,
    litert,
    options,
    refusals_of_damaged,
    result,
    run_operator,
    serialise,
)

FLOAT_MODELS = [
    "mobilenet_v1_025_224_f32",
    "deeplabv3_257_f32",
    "resnet8_cifar_f32",
    "mnist_lstm_f32",
]
CLASSIFIERS = {
    "mobilenet_v2_224_uint8": 286,
    "mobilenet_v2_224_int8": 286,
    "kws_dscnn_int8": 11,
    "kws_dscnn_hybrid": 6,
    "kws_dscnn_int16": 1,
    "mnist_lstm_int8": 7,
}


@pytest.mark.parametrize(
    "kind, dtype, make", CASES, ids=[f"{kind}-{dtype}" for kind, dtype, _ in CASES]
)
def test_operator(engine, kind, dtype, make):
    assert_as_in_litert(engine, *describe(kind, *make(maker_for(dtype))))


def test_every_operator_has_a_case():
    """Those that LiteRT's plain kernels cannot tell, or that cannot run alone, have other tests."""
    others = {"ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"} | {
        "Convolution2DTransposeBias",
        "MULTINOMIAL",
        "RANDOM_STANDARD_NORMAL",
        "RANDOM_UNIFORM",
    }
    assert set(CONVERTERS) - {kind for kind, _, _ in CASES} == others


@pytest.mark.parametrize("padding, shape", [(1, (1, 8, 15, 6)), (2, (1, 9, 15, 6))])
def test_mediapipes_transposed_convolution(engine, padding, shape):
    m = Maker("float32")
    x, (weights, bias) = m.x(1, 4, 5, 3), m.filters(6, 3, 3, 3)
    table = options("TransposeConv", padding=padding - 1, strideH=2, strideW=3)
    [expected] = run_operator("TRANSPOSE_CONV", [constant(shape), weights, x, bias], [m.y()], table)
    custom = struct.pack("<3i", padding, 3, 2)
    description, feed = describe("Convolution2DTransposeBias", [x, weights, bias], [m.y()], custom)
    assert_matches(engine.load(serialise(description)).run(feed), {"y0": expected})


def load_public(engine, folder, name, **load_options):
    data, feed = (folder / f"{name}.tflite").read_bytes(), dict(np.load(folder / f"{name}.npz"))
    return (
        engine.load(data, **load_options),
        feed,
        lambda given: litert(data, given, OpResolverType.AUTO),
    )


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_model(engine, model_folder, name):
    model, feed, peer = load_public(engine, model_folder, name, fallback=False)
    assert_matches(model.run(feed), peer(feed), 1e-4)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_quantized_classifier(engine, model_folder, name):
    model, feed, peer = load_public(engine, model_folder, name, fallback=False)
    [scores], [expected] = model.run(feed).values(), peer(feed).values()
    assert (scores.dtype, scores.shape) == (expected.dtype, expected.shape)
    assert scores.argmax() == expected.argmax() == CLASSIFIERS[name]


def test_ssd_finds_the_same_best_box(engine, model_folder):
    model, feed, peer = load_public(engine, model_folder, "ssd_mobilenet_v1_uint8")
    (boxes, classes, scores, count), expected = model.run(feed).values(), list(peer(feed).values())
    np.testing.assert_allclose(boxes[0, 0], expected[0][0, 0], atol=0.01)
    assert classes[0, 0] == expected[1][0, 0] == 16
    assert scores[0, 0] == pytest.approx(expected[2][0, 0], abs=0.02)
    assert count == expected[3]


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_ssd_needs_no_fallback_before_its_post_processing(engine, model_folder):
    path = model_folder / "ssd_mobilenet_v1_uint8.tflite"
    feed, cut = dict(np.load(path.with_suffix(".npz"))), ["Squeeze", "convert_scores"]
    outputs = engine.load(path, outputs=cut, fallback=False).run(feed)
    interpreter = Interpreter(str(path), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], *feed.values())
    interpreter.invoke()
    places = {entry["name"]: entry["index"] for entry in interpreter.get_tensor_details()}
    for name in cut:  # LiteRT's own two sets of kernels differ by as many steps
        expected = interpreter.get_tensor(places[name])
        np.testing.assert_allclose(outputs[name].astype(int), expected, rtol=0, atol=19)
    assert outputs["convert_scores"].argmax() == expected.argmax()


def test_eight_bit_layers_stay_in_eight_bits(cpu, model_folder):
    plan = cpu.load(model_folder / "mobilenet_v2_224_int8.tflite").plan()
    convolutions = [w for w in plan.schedule.placement.choices if w.op.name == "conv"]
    assert len(convolutions) == 53  # the ten sums are in their epilogues
    assert {v.dtype.name for w in convolutions for v in w.inputs[:2]} == {"int8"}


def test_an_open_batch(engine, model_folder):
    model, _, peer = load_public(engine, model_folder, "resnet8_cifar_f32")
    assert model.inputs["input_1"].shape == ("input_1[0]", 32, 32, 3)
    feed = {"input_1": np.random.default_rng(0).uniform(0, 255, (3, 32, 32, 3)).astype("float32")}
    assert_matches(model.run(feed), peer(feed), 1e-4)


def dense_model(weights):
    m = Maker("float32")
    x = Operand(m.x(2, 8).data, open_axes=(0,))
    return describe("FULLY_CONNECTED", [x, weights, None], [m.y()], options("FullyConnected"))


@pytest.mark.parametrize("stored_as", ["int8", "uint8"])
def test_hybrid_weights(engine, stored_as):
    codes, scales = np.arange(-12, 12, dtype="int8").reshape(3, 8), np.float32([0.5, 0.25, 2])
    description, feed = dense_model(constant(codes.view(stored_as), scale=scales))
    expected = feed["x0"] @ (codes * scales[:, None]).T
    assert_matches(engine.load(serialise(description), fallback=False).run(feed), {"y0": expected})


def test_float16_weights_are_widened_at_load(cpu):
    halves = Maker("float16").x(3, 8).data
    description, feed = dense_model(Operand(halves.astype("float32")))
    widening, _ = describe("DEQUANTIZE", [constant(halves)], [Maker("float32").y()])
    graph, first = description.subgraphs[0], widening.subgraphs[0].operators[0]
    first.inputs, first.outputs, first.opcodeIndex = [len(graph.tensors)], [1], 1
    graph.tensors.append(widening.subgraphs[0].tensors[0])
    graph.operators.insert(0, first)
    graph.inputs, description.buffers = [0], widening.buffers
    description.operatorCodes += widening.operatorCodes
    del feed["x1"]
    model = cpu.load(serialise(description))
    assert [w["op"] for w in model.plan({"x0": (2, 8)}).to_dict()["workloads"]] == ["matmul"]
    assert_matches(model.run(feed), litert(serialise(description), feed))


def test_signatures_select_subgraphs_and_names(cpu):
    m = Maker("float32")
    description, _ = describe("NEG", [m.x(3)], [m.y()])
    other, _ = describe("ABS", [m.x(3)], [m.y()])
    other.subgraphs[0].operators[0].opcodeIndex = 1
    description.subgraphs += other.subgraphs
    description.operatorCodes += other.operatorCodes
    description.signatureDefs = [
        schema.SignatureDefT([schema.TensorMapT("a", 0)], [schema.TensorMapT("b", 1)], key, number)
        for number, key in enumerate(["negate", "magnitude"])
    ]
    data, a = serialise(description), np.float32([1, -2, 3])
    for key in ("negate", "magnitude"):
        expected = Interpreter(model_content=data).get_signature_runner(key)(a=a)
        assert_matches(cpu.load(data, signature=key).run({"a": a}), expected)
    assert cpu.load(data).run({"x0": a})["y0"].tolist() == [-1, 2, -3]
    with pytest.raises(fe.InputError, match=r"it has \['negate', 'magnitude'\]"):
        cpu.load(data, signature="other")


def test_the_format_is_told_by_content(cpu, tmp_path):
    description, feed = dense_model(constant(np.ones((1, 8), "float32")))
    (tmp_path / "model.onnx").write_bytes(serialise(description))
    assert_matches(
        cpu.load(tmp_path / "model.onnx").run(feed), {"y0": feed["x0"].sum(1, keepdims=True)}
    )


@pytest.mark.parametrize(
    "kind, table, words",
    [
        ("FlexErf", None, "FlexErf: 'y0'\n.*SELECT_TF_OPS"),
        ("edgetpu-custom-op", None, "compiled for an Edge TPU"),
        ("SKIP_GRAM", None, "SKIP_GRAM: 'y0'\nSKIP_GRAM: It needs text"),
        (
            "L2_NORMALIZATION",
            options("L2Norm", fusedActivationFunction=1),
            "option fused_activation",
        ),
    ],
)
def test_what_is_not_supported_is_named(cpu, kind, table, words):
    m = Maker("float32")
    with pytest.raises(fe.UnsupportedError, match=words):
        cpu.load(serialise(describe(kind, [m.x(3)], [m.y()], table)[0]))


def test_a_truncated_file(cpu):
    data = serialise(dense_model(constant(np.ones((1, 8), "float32")))[0])
    for length in range(8, len(data) - 8):
        with pytest.raises(fe.ModelError, match=r"damaged (or truncated )?TFLite model"):
            cpu.load(data[:length])


def test_a_damaged_file_gives_a_graph_or_a_flow_error():
    descriptions = (describe(kind, *make(maker_for(dtype)))[0] for kind, dtype, make in CASES)
    assert refusals_of_damaged(descriptions, 10) > len(CASES)


@pytest.mark.parametrize(
    "source, target, ratio",
    [
        ("int16", "int8", 0.0039),
        ("int16", "int16", 0.31),
        ("int16", "int32", 40_000.3),
        ("int32", "int16", 0.11),
    ],
)
def test_wide_codes_are_requantized_exactly_as_in_litert(engine, source, target, ratio):
    codes = Operand(np.arange(-(2**15), 2**15).astype(source), 0.01 * ratio)
    description, feed = describe("QUANTIZE", [codes], [result(target, 0.01, target == "int8")])
    data = serialise(description)
    assert_matches(engine.load(data, fallback=False).run(feed), litert(data, feed))


def test_an_operator_named_only_by_the_newer_field(cpu):
    m = Maker("float32")
    description, feed = describe("MUL", [m.x(3), m.x(3)], [m.y()])
    description.operatorCodes[0].deprecatedBuiltinCode = 0
    assert_matches(cpu.load(data := serialise(description)).run(feed), litert(data, feed))


@pytest.mark.parametrize("source", ["float32", "float16"])
@pytest.mark.parametrize("target", ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64"])
def test_a_cast_from_floats_saturates(engine, source, target):
    edges = [2.0**bits + step for bits in (7, 8, 15, 16, 31, 32, 63) for step in (-1, -0.5, 0, 1)]
    magnitudes = np.array([0, 0.9, 3.7, 300.2, *edges, 2.0**31 - 128, 1e30, np.inf, np.nan])
    with np.errstate(over="ignore"):
        x = np.concatenate([magnitudes, -magnitudes]).astype(source)
    description, feed = describe("CAST", [Operand(x)], [result(target)])
    data = serialise(description)
    found = engine.load(data).run(feed)["y0"]
    np.testing.assert_array_equal(found, litert(data, feed)["y0"], strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_floor_mod_is_exact(engine, dtype):
    a, b = np.meshgrid([0, 1, 6, 1e9, 16777217, 12.5], [1, 3, 7, 1e8] + [0.1] * (dtype[0] == "f"))
    operands = [np.stack(each).astype(dtype) for each in ([a, -a, a, -a], [b, b, -b, -b])]
    description, feed = describe("FLOOR_MOD", list(map(Operand, operands)), [result(dtype)])
    data = serialise(description)
    found = engine.load(data).run(feed)["y0"]
    np.testing.assert_array_equal(found, litert(data, feed)["y0"], strict=True)


@pytest.mark.parametrize("stored_as", ["int8", "uint8"])
def test_a_hybrid_embedding_table_is_signed(engine, stored_as):
    codes = np.arange(-128, 128, 8, dtype="int8").reshape(4, 8)
    operands = [Operand(np.int32([3, 0, 1])), constant(codes.view(stored_as), scale=0.5)]
    description, feed = describe("EMBEDDING_LOOKUP", operands, [result("float32")])
    data = serialise(description)
    assert_matches(engine.load(data).run(feed), litert(data, feed), tolerance=0)
