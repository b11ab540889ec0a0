"""A picture with more than 8 bits gives the 8-bit picture's pixels, or a message."""

import struct

import cv2
import numpy as np
import pytest
from PIL import Image

import flowengine as fe
from flowengine.cli.files import read_inputs
from flowengine.cli.pictures import Normalisation

GREYS = np.uint8([[0, 7, 90, 91], [128, 200, 254, 255]])
COLOURS = np.dstack([GREYS, GREYS // 2, GREYS // 3])
BITS, COMPRESSION, PHOTOMETRIC, MAX_SAMPLE_VALUE, PLANAR = 258, 259, 262, 281, 284


def pixels_of(path, white=None, channels=1):
    tensor = fe.TensorType.of([1, "height", "width", channels], "uint8")
    return read_inputs([str(path)], {"x": tensor}, Normalisation(white=white))["x"].squeeze()


def stretched(white, dtype, pixels=GREYS):
    levels = pixels / 255 * white
    return (levels if dtype[0] == "f" else levels.round()).astype(dtype)


@pytest.fixture
def save(tmp_path):
    def save(levels, suffix):
        path = tmp_path / f"a.{suffix}"
        assert cv2.imwrite(str(path), levels[..., ::-1] if levels.shape[-1] == 3 else levels)
        return path

    return save


@pytest.fixture
def tiff(tmp_path):
    """Writes a TIFF of one strip, with tags that libraries do not let their caller choose."""

    def write(levels, tags=(), data=None, order="<"):
        height, width, channels = np.atleast_3d(levels).shape
        data = data or levels.astype(levels.dtype.newbyteorder(order)).tobytes()
        known = {256: width, 257: height, 273: 8, 277: channels, 279: len(data)}
        known |= {BITS: levels.itemsize * 8, PHOTOMETRIC: 2 if channels == 3 else 1}
        known |= {339: " uif".index(levels.dtype.kind), **dict(tags)}
        head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(data))
        entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, known[tag]) for tag in sorted(known)]
        directory = struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
        (tmp_path / "a.tif").write_bytes(head + data + directory)
        return tmp_path / "a.tif"

    return write


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("suffix", ["tif", "png", "pgm"])
def test_fewer_bits_in_16_need_their_white(save, suffix, bits):
    path = save(stretched(2**bits - 1, "u2"), suffix)
    with pytest.raises(fe.InputError, match=f"only {bits} bits of data.*--white"):
        pixels_of(path)
    np.testing.assert_array_equal(pixels_of(path, 2**bits - 1), GREYS)


@pytest.mark.parametrize(
    "dtype, white",
    [("i2", 255), ("i2", 32767), ("i4", 4095), ("u4", 255), ("u4", 2**32 - 1), ("f4", 1)],
)
def test_other_samples_need_their_white(tiff, dtype, white):
    path = tiff(stretched(white, dtype))
    with pytest.raises(fe.InputError, match=r"samples reach .*--white"):
        pixels_of(path)
    np.testing.assert_array_equal(pixels_of(path, white), GREYS)


@pytest.mark.parametrize("dtype", ["u2", "i2", "u4"])
@pytest.mark.parametrize("white", [255, 1023, 4095, 16383])
def test_a_tiff_may_state_its_white(tiff, dtype, white):
    path = tiff(stretched(white, dtype), {MAX_SAMPLE_VALUE: white})
    np.testing.assert_array_equal(pixels_of(path), GREYS)


@pytest.mark.parametrize("stated", [255, 4000, 65535])
def test_a_tag_that_is_no_white_is_not_trusted(tiff, stated):
    with pytest.raises(fe.InputError, match="only 12 bits"):
        pixels_of(tiff(stretched(4000, "u2"), {MAX_SAMPLE_VALUE: stated}))


def test_12_packed_bits(tiff):
    levels = stretched(4095, "u2")
    path = tiff(levels, {BITS: 12}, bytes.fromhex("".join(f"{n:03x}" for n in levels.flat)))
    np.testing.assert_array_equal(pixels_of(path), GREYS)


def test_a_dark_pgm_states_its_white(tmp_path):
    levels = (GREYS // 8).astype("u2") * 16 + 8
    (tmp_path / "a").write_bytes(b"P5 4 2 4095\n" + levels.astype(">u2").tobytes())
    np.testing.assert_array_equal(pixels_of(tmp_path / "a"), GREYS // 8)


@pytest.mark.parametrize("dtype", ["u2", "i4"])
@pytest.mark.parametrize("greys, step", [(GREYS, 256), (GREYS // 8, 257), (GREYS * 0, 1)])
def test_levels_that_only_16_bits_have(tiff, dtype, greys, step):
    np.testing.assert_array_equal(pixels_of(tiff(greys.astype(dtype) * step)), greys)


def test_a_faulty_pixel_does_not_prove_16_bits(tiff):
    path = tiff(np.where(GREYS == 255, 65535, stretched(4095, "u2")))
    with pytest.raises(fe.InputError, match="only 12 bits"):
        pixels_of(path)
    np.testing.assert_array_equal(pixels_of(path, 4095), GREYS)


def test_a_tiff_in_which_0_is_white(tiff):
    path = tiff(stretched(65535, "u2", 255 - GREYS), {PHOTOMETRIC: 0})
    np.testing.assert_array_equal(pixels_of(path), GREYS)


def test_a_transparent_level(tmp_path):
    Image.fromarray(stretched(65535, "u2")).save(tmp_path / "a.png", transparency=7 * 257)
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.png"), np.where(GREYS == 7, 255, GREYS))


def test_white_leaves_8_bits_alone(save):
    np.testing.assert_array_equal(pixels_of(save(GREYS // 8, "png"), 4095), GREYS // 8)


@pytest.mark.parametrize("dtype, level", [("i1", -1), ("i2", -1000), ("f4", -1), ("f4", np.nan)])
def test_levels_that_are_no_brightness(tiff, dtype, level):
    with pytest.raises(fe.InputError, match=r"finite and not negative.*\.npy"):
        pixels_of(tiff(np.array([[level, 100]], dtype)), 255)


@pytest.mark.parametrize("suffix", ["tif", "png", "ppm"])
def test_colour_with_16_bits(save, suffix):
    for colours, white in [(COLOURS, None), (COLOURS // 255 * 255, None), (COLOURS // 8, 65535)]:
        path = save(stretched(65535, "u2", colours), suffix)
        np.testing.assert_array_equal(pixels_of(path, white, 3), colours)
    for white in (255, 4095, 16383):
        path = save(stretched(white, "u2", COLOURS), suffix)
        with pytest.raises(fe.InputError, match="fewer than 16 bits of data"):
            pixels_of(path)
        with pytest.raises(fe.InputError, match=r"upper 8 bits.*save it with 8 bits"):
            pixels_of(path, white)


def test_alpha_does_not_prove_16_bits(save):
    path = save(np.dstack([COLOURS, np.full(GREYS.shape, 60000)]).astype("u2"), "png")
    with pytest.raises(fe.InputError, match="fewer than 16 bits of data"):
        pixels_of(path)


@pytest.mark.parametrize(
    "levels, options, words",
    [
        (GREYS.astype("u2"), {"tags": {BITS: 10}}, "10-bit unsigned"),
        (GREYS.astype("u2"), {"tags": {BITS: 14}}, "14-bit unsigned"),
        (GREYS.astype("f8"), {}, "64-bit float"),
        (COLOURS.astype("f4"), {}, "32-bit float"),
        (COLOURS.astype("i2"), {}, "16-bit signed"),
        (COLOURS.astype("u2") * 257, {"tags": {PLANAR: 2}}, "16-bit unsigned"),
        (
            GREYS.astype("i2"),
            {"tags": {COMPRESSION: 32773}, "data": b"\x0f" + bytes(range(16)), "order": ">"},
            "16-bit signed",
        ),
    ],
)
def test_samples_that_cannot_be_decoded_are_named(tiff, levels, options, words):
    with pytest.raises(fe.InputError, match=f"{words} samples cannot be read: save it"):
        pixels_of(tiff(levels, **options))
