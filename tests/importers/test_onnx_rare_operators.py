"""The standard's operators that few models have, against ONNX Runtime or else `onnx.reference`."""

import io

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS
from PIL import Image

import flowengine as fe
from flowengine.importers.onnx.node import CONVERTERS
from tests.support.nets import Net, assert_matches, ops_of, peer

TRAINING = "ai.onnx.preview.training"


def reference(model, feed):
    evaluator = ReferenceEvaluator(model)
    with np.errstate(all="ignore"):
        return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


def test_every_version_of_an_operator_has_a_converter_or_a_function_body():
    missing = {
        schema.name
        for schema in onnx.defs.get_all_schemas_with_history()
        if not (schema.has_function or schema.has_context_dependent_function)
        and f"{schema.domain}.{schema.name}".removeprefix(".") not in CONVERTERS
        and (schema.domain or schema.since_version >= _version_in_opset_7(schema.name))
    }
    assert missing == {"Gradient"}


def _version_in_opset_7(operator):
    return onnx.defs.get_schema(operator, 7).since_version if onnx.defs.has(operator, 7) else 7


@pytest.mark.parametrize("opset, mode", [(7, None), (13, None), (28, "DCR"), (28, "CRD")])
def test_space_to_depth_runs_in_kernels(engine, opset, mode):
    net = Net(opset)
    x = net.input([2, 3, ("height", 6), 9])
    source = net.model(net.SpaceToDepth(x, blocksize=3, mode=mode))
    expected = (reference if mode else peer)(source, net.feed)
    assert_matches(engine.load(source, fallback=False).run(net.feed), expected, 0)


DEFORMATIONS = {
    "plain": {},
    "windows": {"strides": [2, 1], "dilations": [1, 2], "pads": [2, 0, 1, 3]},
    "groups": {"group": 2, "offset_group": 3, "pads": [1, 1, 1, 1]},
    "depthwise": {"group": 6, "offset_group": 6},
}


def deformed(extents, kernel, has_mask, dtype="float32", **attributes):
    net, count, taps = Net(22), len(kernel), np.prod(kernel) * attributes.get("offset_group", 1)
    weights = net.weights(12, 6 // attributes.get("group", 1), *kernel).astype(dtype)
    reach = (np.array(kernel) - 1) * attributes.get("dilations", 1) + 1
    padded = np.reshape(attributes.get("pads", [0] * 2 * count), (2, count)).sum(0) + extents
    outputs = ((padded - reach) // attributes.get("strides", 1) + 1).tolist()

    def planes(channels, sizes, prefix):
        open_axes = [(f"{prefix}{axis}", size) for axis, size in enumerate(sizes)]
        return net.input([("batch", 2), int(channels), *open_axes], dtype)

    operands = [planes(6, extents, "in"), weights, planes(taps * count, outputs, "out")]
    net.feed["x1"] *= 3
    if has_mask:
        operands += [net.weights(12).astype(dtype), planes(taps, outputs, "out")]
    return net, net.model(net.DeformConv(*operands, **attributes))


@pytest.mark.parametrize("case", DEFORMATIONS)
def test_deformable_convolution_runs_in_kernels(engine, case):
    net, source = deformed([7, 8], [3, 2], case != "plain", **DEFORMATIONS[case])
    net.feed["x1"][0, :4, 0, 0] = 1e30, -1e30, -1, 2
    model = engine.load(source, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))


def test_deformable_convolution_in_float64(cpu):
    net, source = deformed([4, 5], [2, 2], True, "float64")
    assert_matches(cpu.load(source).run(net.feed), peer(source, net.feed), 1e-12)


@pytest.mark.parametrize("extents, kernel", [([9], [3]), ([4, 5, 4], [2, 3, 1])])
def test_whole_offsets_along_any_number_of_axes_shift_a_convolution(cpu, extents, kernel):
    net, source = deformed(extents, kernel, False)
    net.feed["x1"][:] = 0
    net.feed["x1"][:, :: len(kernel)] = 1
    plain = Net()
    shifted = np.roll(net.feed["x0"], -1, 2)
    shifted[:, :, -1] = 0
    weights = onnx.numpy_helper.to_array(net.constants[0])
    y = plain.Conv(plain.input(shifted.shape, values=shifted), weights, name="deformconv0")
    assert_matches(cpu.load(source).run(net.feed), peer(plain.model(y), plain.feed))


def test_offsets_that_do_not_fit_the_output_are_refused(cpu):
    net, source = deformed([5, 5], [2, 2], False)
    with pytest.raises(fe.InputError, match="deformconv0"):
        cpu.load(source).run(net.feed | {"x1": net.feed["x1"].reshape(2, 8, 2, 8)})
    net = Net(22)
    y = net.DeformConv(net.input([1, 1, 3, 3]), net.weights(1, 1, 2, 2), net.input([1, 4, 2, 2]))
    with pytest.raises(fe.ModelError, match=r"offsets must have shape \(1, 2, 2, 8\)"):
        cpu.load(net.model(y))


def decoder(engine, pixel_format="RGB"):
    net = Net(20)
    data = net.input([("length", 1)], "uint8")
    source = net.model(net.ImageDecoder(data, pixel_format=pixel_format))
    return source, engine.load(source)


def encoded(picture, kind):
    picture.save(file := io.BytesIO(), kind)
    return {"x0": np.frombuffer(file.getvalue(), np.uint8)}


def noise(*shape):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


@pytest.mark.parametrize("pixel_format", ["RGB", "BGR", "Grayscale"])
def test_one_model_decodes_pictures_of_any_kind_and_size(engine, pixel_format):
    source, model = decoder(engine, pixel_format)
    kinds = ["BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]
    feeds = [encoded(noise(5 + number, 9, 3), kind) for number, kind in enumerate(kinds)]
    feeds += [encoded(noise(4, 3, 3).convert(mode), "PNG") for mode in ("1", "L", "P", "RGBA")]
    for feed in [*feeds, encoded(noise(4, 3, 3).convert("CMYK"), "JPEG")]:
        assert_matches(model.run(feed), reference(source, feed))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_a_picture_of_16_bits_keeps_its_highest_8(cpu, kind):
    levels = np.array([[0, 255, 256], [0x1234, 0x80FF, 0xFFFF]], np.uint16)
    picture = Image.fromarray(levels.astype(np.int32) if kind == "PPM" else levels)
    [found] = decoder(cpu, "Grayscale")[1].run(encoded(picture, kind)).values()
    assert found[..., 0].tolist() == [[0, 0, 1], [0x12, 0x80, 0xFF]]


def test_data_that_cannot_be_decoded_gives_no_pixels_as_the_standard_says(cpu):
    _, model = decoder(cpu, "BGR")
    whole = encoded(noise(20, 20, 3), "PNG")["x0"]
    for data in (whole[:200], whole[1:], whole[:0], encoded(noise(2, 2), "GIF")["x0"]):
        assert [y.shape for y in model.run(data).values()] == [(0, 0, 3)]


def test_a_picture_that_bytes_cannot_hold_is_refused(cpu, monkeypatch):
    _, model = decoder(cpu)
    with pytest.raises(fe.InputError, match="float, signed or 32-bit"):
        model.run(encoded(noise(2, 2).convert("F"), "TIFF"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(fe.InputError, match="too large"):
        model.run(encoded(noise(9, 9), "PNG"))


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_every_packed_format_is_decoded_exactly(cpu, name):
    """Random bytes have infinite and NaN scales too. They reach nearly all codebook rows."""
    net, (weights, nbytes) = Net(29), GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    blocks = net.random.integers(0, 256, (256, nbytes))
    blocks[:, 0] = np.arange(256)
    x = net.input([blocks.size], "uint8", values=blocks)
    source = net.model(y := net.DequantizePacked(x, format=name, shape=[128, 2 * weights]))
    found, expected = cpu.load(source).run(net.feed)[y], reference(source, net.feed)[y]
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_packed_constants_are_decoded_at_load(engine, dtype):
    net = Net(29)
    blocks = net.random.integers(0, 256, (4, 18), np.uint8)
    blocks[:, :2] = net.weights(4, 1).astype("<f2").view(np.uint8)
    options = {"format": "gguf:q4_0", "shape": [4, 32], "output_dtype": dtype}
    weights = net.Cast(net.DequantizePacked(blocks.ravel(), **options), to=TensorProto.FLOAT)
    source = net.model(net.MatMul(net.input([3, 4]), weights))
    model = engine.load(source, fallback=False)
    assert_matches(model.run(net.feed), reference(source, net.feed))
    assert ops_of(model, net.feed) == ["matmul"]


@pytest.mark.parametrize(
    "attributes, message",
    [
        ({"format": "gguf:q7"}, "no format 'q7'"),
        ({"format": "q4_0"}, "only GGUF's"),
        ({"shape": [2, 16]}, "multiple of 32"),
        ({"shape": [64]}, "36 bytes"),
        ({"output_dtype": TensorProto.INT32}, "output_dtype"),
    ],
)
def test_packed_data_must_fit_its_description(cpu, attributes, message):
    net, usual = Net(29), {"format": "gguf:q4_0", "shape": [32]}
    y = net.DequantizePacked(net.input([18], "uint8"), **usual | attributes)
    with pytest.raises(fe.FlowError, match=message):
        cpu.load(net.model(y))


DECAY = {"norm_coefficient": 0.1}
OPTIMISERS = [
    ("Adagrad", 1, {}),
    ("Adagrad", 1, DECAY | {"decay_factor": 0.3, "epsilon": 0.01}),
    ("Adam", 2, {}),
    ("Adam", 2, DECAY | {"alpha": 0.0, "beta": 0.6, "epsilon": 0.1, "norm_coefficient_post": 0.2}),
    ("Momentum", 1, DECAY | {"alpha": 0.9, "beta": 0.4, "mode": "standard"}),
    ("Momentum", 1, DECAY | {"alpha": 0.9, "beta": 0.4, "mode": "nesterov"}),
]


def optimiser(operator, states, attributes, shapes, dtype="float32"):
    net = Net()
    rate, count = net.input([], dtype, values=0.3), net.input([], "int64", name="count")
    operands = [net.input(shape, dtype) for _ in range(2 + states) for shape in shapes]
    for name in operands[-len(shapes) :]:
        net.feed[name] = np.abs(net.feed[name])
    outputs = (1 + states) * len(shapes)
    results = getattr(net, operator)(
        rate, count, *operands, outputs=outputs, domain=TRAINING, **attributes
    )
    source = net.model(*results)
    source.opset_import.append(helper.make_opsetid(TRAINING, 1))
    return net, source


@pytest.mark.parametrize("operator, states, attributes", OPTIMISERS)
def test_an_optimiser_steps_several_tensors(engine, operator, states, attributes):
    net, source = optimiser(operator, states, attributes, [[3, 4], [5]])
    model = engine.load(source, fallback=False)
    for count in (0, 1, 7, 5000):
        feed = net.feed | {"count": np.array(count)}
        expected = {name: y.astype("float32") for name, y in reference(source, feed).items()}
        assert_matches(model.run(feed), expected)


@pytest.mark.parametrize("operator, states, attributes", OPTIMISERS)
def test_an_optimiser_keeps_float64(cpu, operator, states, attributes):
    net, source = optimiser(operator, states, attributes, [[6]], "float64")
    feed = net.feed | {"count": np.array(3)}
    assert_matches(cpu.load(source).run(feed), reference(source, feed), 1e-7)


def test_an_optimiser_needs_all_the_states(cpu):
    _, source = optimiser("Adam", 1, {}, [[2]])
    with pytest.raises(fe.ModelError, match="4 inputs for each tensor"):
        cpu.load(source)
