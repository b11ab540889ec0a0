"""Files as people have them give the clean file's result, or a message that names the cause."""

import gzip
import io
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

import flowengine as fe
from flowengine.cli.files import read_inputs, write_outputs
from flowengine.cli.label_files import read_labels
from flowengine.cli.labels import top_classes
from flowengine.cli.pictures import Normalisation
from tests.support.nets import Net, assert_matches, chain, peer
from tests.support.tflite_cases import Maker
from tests.support.tflite_files import describe, litert, serialise

SOURCE, FEED = chain()
MODEL = SOURCE.SerializeToString()


@pytest.mark.parametrize("name", ["M.ONNX", "m.tflite", "m.txt", "model", "mon modèle (1).Onnx"])
def test_the_content_tells_the_format_whatever_the_name(cpu, tmp_path, name):
    (path := tmp_path / "Téléchargements 2" / name).parent.mkdir()
    path.write_bytes(MODEL)
    assert_matches(cpu.load(str(path)).run(FEED), peer(SOURCE, FEED))
    description, feed = describe("ABS", [Maker("float32").x(3)], [Maker("float32").y()])
    path.write_bytes(data := serialise(description))
    assert_matches(cpu.load(path).run(feed), litert(data, feed))


def test_external_data_with_spaces_and_accents(cpu, tmp_path):
    (path := tmp_path / "é è" / "mon modèle.onnx").parent.mkdir()
    onnx.save(chain()[0], path, save_as_external_data=True, location="poids é", size_threshold=0)
    assert_matches(cpu.load(path).run(FEED), peer(SOURCE, FEED))


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1024\n"


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, MODEL)
    return data.getvalue()


def tarred():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return data.getvalue()


IMPOSTORS = {
    "empty": [b""],
    "Git LFS pointer": [LFS, LFS.replace(b"\n", b"\r\n")],
    "web page": [b"\n<!DOCTYPE html><title>404</title>", "\ufeff<html>é".encode()],
    "archive": [zipped("model.onnx"), gzip.compress(MODEL), tarred()],
    "PyTorch checkpoint": [zipped("archive/data.pkl"), pickle.dumps({"weight": [1.0]}, 2)],
    "safetensors": [(2).to_bytes(8, "little") + b'{"a":{}}\0\0'],
    "error message": [b'{"error": "Entry not found"}', b"Invalid username or password."],
}


@pytest.mark.parametrize("cause", IMPOSTORS)
def test_something_else_in_a_models_place(tmp_path, cause):
    for content in IMPOSTORS[cause]:
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(fe.ModelError, match=rf"model\.onnx' is not an ONNX .*: .*{cause}"):
            fe.read_graph(tmp_path / "model.onnx")


def test_a_real_pytorch_checkpoint(downloads, tmp_path):
    import torch

    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.onnx")
    with pytest.raises(fe.ModelError, match="PyTorch checkpoint"):
        fe.read_graph(tmp_path / "model.onnx")


@pytest.mark.parametrize("cause", ["Git LFS pointer", "web page"])
@pytest.mark.parametrize("width", [2, 16], ids=["shorter", "longer"])
def test_a_failed_download_in_the_place_of_external_data(tmp_path, width, cause):
    path, source = tmp_path / "m.onnx", chain(width=width)[0]
    onnx.save(source, path, save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "w").write_bytes(IMPOSTORS[cause][0] * 4)
    with pytest.raises(fe.ModelError, match=f"'w' holds no weights: it is a {cause}"):
        fe.read_graph(path)


def test_a_link_to_a_model_finds_the_data_beside_its_target(cpu, tmp_path):
    (path := tmp_path / "v2" / "m.onnx").parent.mkdir()
    onnx.save(chain()[0], path, save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "latest.onnx").symlink_to(path)
    assert_matches(cpu.load(tmp_path / "latest.onnx").run(FEED), peer(SOURCE, FEED))


def test_the_first_cause_is_the_one_named():
    with pytest.raises(fe.ModelError, match="web page"):
        fe.read_graph(b"<html>", signature="serving_default")
    with pytest.raises(fe.InputError, match=r"download 'https://localhost/m\.onnx' first"):
        fe.read_graph("https://localhost/m.onnx")


def pixels_of(path):
    tensor = fe.TensorType.of([1, "height", "width", 3], "uint8")
    return read_inputs([str(path)], {"x": tensor}, Normalisation())["x"][0]


COLOURS = np.uint8([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [51] * 3, [255] * 3]])
GREYS = np.uint8([[0, 7, 90], [128, 200, 255]])


@pytest.mark.parametrize(
    "mode, kind", [("RGB", "BMP"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("CMYK", "TIFF")]
)
def test_a_colour_picture(tmp_path, mode, kind):
    Image.fromarray(COLOURS).convert(mode).save(path := tmp_path / "Vue d'été.JPG", kind)
    np.testing.assert_array_equal(pixels_of(path), COLOURS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_picture_lies_on_white(tmp_path, mode):
    ink = Image.fromarray(np.uint8([[[0, 0, 0, alpha] for alpha in (0, 55, 255)]]))
    ink.convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.png"), np.dstack([[255, 200, 0]] * 3))


def test_inputs_that_are_damaged_or_packed(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8)
    Image.fromarray(noise).save(png := io.BytesIO(), "PNG")
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**55,)}
    np.lib.format.write_array_header_1_0(npy := io.BytesIO(), header)
    for cause, content in {
        "broken PNG": b"\0\0\0\0".join(png.getvalue().rsplit(b"IDAT", 1)),
        "damaged, or too large": npy.getvalue(),
        "unpack it": zipped("cat.jpg"),
    }.items():
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(fe.InputError, match=cause):
            pixels_of(tmp_path / "a")
    with pytest.raises(fe.InputError, match="too long"):
        pixels_of("x=" + "a" * 300)


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (8, 8), (200, 50, 0)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(pixels_of(tmp_path / "a.jpg")[0, 0], [200, 50, 0], atol=2)


@pytest.mark.parametrize(
    "picture, kind",
    [
        (Image.fromarray(GREYS), "PNG"),
        (Image.fromarray(GREYS).convert("LA"), "PNG"),
        (Image.fromarray(GREYS.astype("<u2") * 257), "PNG"),
        (Image.fromarray((GREYS.astype("u2") * 257).astype(">u2")), "TIFF"),
        (Image.fromarray(GREYS.astype("<u2") * 257), "PPM"),
    ],
)
def test_a_grey_picture(tmp_path, picture, kind):
    picture.save(tmp_path / "a", kind)
    np.testing.assert_array_equal(pixels_of(tmp_path / "a"), np.dstack([GREYS] * 3))


@pytest.mark.parametrize("array", [np.float32(GREYS / 255), np.int32(GREYS) << 20])
def test_a_picture_with_no_known_white_is_refused(tmp_path, array):
    Image.fromarray(array).save(tmp_path / "a.tif")
    with pytest.raises(fe.InputError, match="neither 8 nor 16 bits"):
        pixels_of(tmp_path / "a.tif")


@pytest.mark.parametrize("orientation, turns", [(3, 2), (6, 1), (8, 3)])
def test_a_picture_is_turned_upright(tmp_path, orientation, turns):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(COLOURS, turns)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.png"), COLOURS)


def test_labels_keep_their_lines(tmp_path):
    (path := tmp_path / "labels.txt").write_bytes("\ufeffa\r\n\r\nb\u2028c \rd\r\n\r\n".encode())
    assert read_labels(path) == ["a", "", "b\u2028c", "d"]
    for encoding in ("utf-16", "cp1252"):
        path.write_text("café\n", encoding)
        with pytest.raises(fe.InputError, match="not UTF-8"):
            read_labels(path)


def test_labels_that_are_missing_are_not_guessed(tmp_path):
    outputs, types = {"y": np.float32([0, 1, 0])}, {"y": fe.TensorType.of([3], "float32")}
    assert top_classes(outputs, types, ["cat", "dog"], tmp_path)[-3].endswith("cat")
    with pytest.raises(fe.InputError, match="each of the 2 labels"):
        top_classes(outputs, types, ["__background__", "cat"], tmp_path)
    (tmp_path / "labels.txt").write_text("\n")
    with pytest.raises(fe.InputError, match="has no labels"):
        read_labels(tmp_path / "labels.txt")


def test_the_advice_for_floats_in_the_place_of_codes_is_to_quantize(cpu):
    graph = fe.Graph()
    graph.output("y", graph.input("x", [1, 2], "uint8", quant=fe.Quant(0.5, 10)))
    model = cpu.load(graph)
    with pytest.raises(fe.InputError, match=r"model\.inputs\['x'\]\.quantize"):
        model.run(np.float32([[1, 2]]))
    assert model.run([np.array([0, 255])])["y"].tolist() == [[0, 255]]
    for row in ([0, 256], [-1, 0]):
        with pytest.raises(fe.InputError, match="out of bounds for uint8"):
            model.run([np.array(row)])


def test_lists_take_the_models_type_and_arrays_of_another_are_named(cpu):
    net = Net()
    x, k = net.input([1, 2], name="x"), net.input([2], "int64", name="k")
    model, feed = cpu.load(net.model(net.Neg(x), net.Neg(k))), net.feed
    lists = {name: array.tolist() for name, array in feed.items()}
    assert_matches(model.run(lists), model.run(feed), 0)
    for name, given, wanted in [("x", "float64", "float32"), ("k", "int32", "int64")]:
        with pytest.raises(fe.InputError, match=rf"got {given}.\n.*astype\('{wanted}'\)"):
            model.run(feed | {name: feed[name].astype(given)})


def test_inputs_are_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    objects = np.array([Marker()])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", x=objects)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(objects))
    for name in ("a.npy", "a.npz", "a.pkl"):
        with pytest.raises(fe.InputError, match=name):
            pixels_of(tmp_path / name)
        with pytest.raises(fe.ModelError, match=name):
            fe.read_graph(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path, small_files):
    write_outputs(path := tmp_path / "out.npz", {"y": np.arange(3)})
    with small_files(), pytest.raises(fe.InputError, match=r"cannot write .*out\.npz"):
        write_outputs(path, {"y": np.arange(100_000)})
    assert np.load(path)["y"].tolist() == [0, 1, 2] and list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "out.npz").touch(0o600)
    write_outputs(path, {"y": np.arange(3)})
    assert path.stat().st_mode & 0o777 == 0o600 and np.load(path)["y"].tolist() == [0, 1, 2]


def test_an_output_that_links_to_itself(tmp_path):
    (path := tmp_path / "out.npz").symlink_to(path)
    with pytest.raises(fe.InputError, match="symbolic links"):
        write_outputs(path, {"y": np.arange(3)})
