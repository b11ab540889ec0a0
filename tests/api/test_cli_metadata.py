"""The command line's use of a TFLite file's signatures and metadata."""

import io
import json
import os
import threading
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from tests.api.test_cli import command  # noqa: F401
from tests.support.litert_scripts import with_signatures
from tests.support.tflite_files import Operand, Subgraph, assemble, constant, result, serialise

COLOUR = [10, 200, 100]
AXIS_LABELS, VALUE_LABELS = 2, 3


def packed(builder, value):
    """A table is a dict from fields' positions to values, of which an int is one byte."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [packed(builder, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {n: packed(builder, x) for n, x in value.items() if not isinstance(x, int)}
    builder.StartObject(max(value, default=0) + 1)
    for n, x in value.items():
        if n in offsets:
            builder.PrependUOffsetTRelativeSlot(n, offsets[n], 0)
        else:
            builder.PrependUint8Slot(n, x, 0)
    return builder.EndObject()


def normalised(mean, std):
    return {4: [{0: 1, 1: {0: np.float32(mean), 1: np.float32(std)}}]}


def labelled(kind=AXIS_LABELS):
    return {6: [{0: "about.txt", 2: 1}, {0: "labels.txt", 2: kind}, {0: "french.txt", 2: kind}]}


def metadata(inputs=None, outputs=None):
    builder = flatbuffers.Builder()
    ends = {2: inputs or [normalised([10, 20, 30], [2])], 3: outputs or [labelled()]}
    builder.Finish(packed(builder, {3: [ends]}), b"M001")
    return bytes(builder.Output())


def channel_means(pixels=None):
    main = Subgraph(pixels or Operand(np.zeros((1, 4, 4, 3), "float32")))
    x = main.one("DEQUANTIZE", 0) if pixels else 0
    return assemble(main.giving(main.one("MEAN", x, constant([1, 2]))))[0]


def save(model=None, described=None, files=None):
    model = model or channel_means()
    model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers))]
    model.buffers.append(schema.BufferT(np.frombuffer(described or metadata(), "uint8")))
    data = io.BytesIO(serialise(model))
    if files != {}:
        with zipfile.ZipFile(data, "a", zipfile.ZIP_DEFLATED) as archive:
            for name, content in (files or {"labels.txt": "red\ngreen\nblue\n"}).items():
                archive.writestr(name, content)
    Path("model.tflite").write_bytes(data.getvalue())


@pytest.fixture
def run(command):  # noqa: F811
    """Gives what was printed, and the first output."""
    Image.new("RGB", (4, 4), tuple(COLOUR)).save("x.png")

    def run(options="", path="model.tflite"):
        code, text = command(f"run {path} -i x.png -o out.npz --devices cpu {options}")
        assert code == 0, text
        return text, next(iter(np.load("out.npz").values())).ravel().tolist()

    return run


def last_words(text, count):
    return [line.split(maxsplit=2)[-1] for line in text.splitlines()[-count:]]


def test_run_takes_the_normalisation_and_the_labels_and_says_so(run):
    save()
    text, means = run()
    assert means == [0, 90, 35] and last_words(text, 3) == ["green", "blue", "red"]
    assert "From the model's metadata: mean 10,20,30 and std 2 for x0." in text
    assert "From the model's metadata: the labels in 'labels.txt'." in text


@pytest.mark.parametrize(
    "option, expected", [("--mean 5", [5, 195, 95]), ("--std 10", [1, 20, 10])]
)
def test_options_win(run, option, expected):
    save()
    Path("own.txt").write_text("r\ng\nb\n")
    text, means = run(f"{option} --labels own.txt")
    assert means == expected and last_words(text, 3) == ["g", "b", "r"] and "metadata" not in text


def test_an_array_is_not_normalised(command):  # noqa: F811
    save()
    np.save("x.npy", np.full((1, 4, 4, 3), 7, "float32"))
    code, text = command("run model.tflite -i x.npy")
    assert code == 0 and "min 7, mean 7" in text and "std" not in text


@pytest.mark.parametrize(
    "mean, std, expected, words",
    [(120, 2, [-55, 40, -10], "From the"), (0, 1, [-59, 36, -14], "0 to 255, but it holds -64 to")],
)
def test_a_quantized_input_is_normalised_if_that_fits_it(run, mean, std, expected, words):
    pixels = Operand(np.zeros((1, 4, 4, 3), "int8"), 0.5)
    save(channel_means(pixels), metadata([normalised([mean], [std])]))
    text, means = run()
    assert means == expected and words in text


def test_a_normalisation_that_would_flatten_the_picture_is_left_out(run):
    """The input takes pixels as they are, and the metadata was copied from a float model."""
    pixels = Operand(np.zeros((1, 4, 4, 3), "uint8"), 1.0)
    save(channel_means(pixels), metadata([normalised([0], [255])]))
    text, means = run()
    assert means == COLOUR and "into 2 of its codes" in text


@pytest.mark.parametrize("locale, best", [("en", "green"), ("en-GB", "green"), ("enm", "/m/2")])
def test_english_labels_are_preferred_to_the_first(run, locale, best):
    ids, french = {0: "ids", 2: AXIS_LABELS}, {0: "fr", 2: AXIS_LABELS, 3: "fr"}
    described = metadata(outputs=[{6: [ids, french, {0: "en", 2: AXIS_LABELS, 3: locale}]}])
    files = {"ids": "/m/1\n/m/2\n/m/3", "fr": "rouge\nvert\nbleu", "en": "red\ngreen\nblue"}
    save(described=described, files=files)
    assert last_words(run()[0], 3)[0] == best


def test_a_last_class_with_no_name_shifts_no_label(run):
    save(files={"labels.txt": "red\ngreen\n\n"})
    assert last_words(run()[0], 3) == ["green", "(no name)", "red"]


def test_a_label_cannot_control_the_terminal(run):
    save(files={"labels.txt": "red\n\x1b]0;green\x07\nblue\x9b2J"})
    assert last_words(run()[0], 3) == [r"\x1b]0;green\x07", r"blue\x9b2J", "red"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffred\r\ngrün\r\n#blue\r\n\r\n",
        "red\rgrün\r#blue",
        " red \ngrün\t\n#blue",
    ],
)
def test_labels_as_people_save_them(run, content):
    save(files={"labels.txt": content})
    assert last_words(run()[0], 3) == ["grün", "#blue", "red"]


@pytest.mark.parametrize(
    "fault, words",
    [
        ({"described": metadata()[:40]}, "metadata: it is damaged or truncated (40 bytes)"),
        ({"described": metadata().replace(b"M001", b"M002")}, "marked b'M002'"),
        ({"described": metadata(outputs=[{}, {}])}, "describes 2 outputs, and the model has 1"),
        ({"described": metadata([normalised([1], [0])])}, "no std may be 0"),
        ({"described": metadata([normalised([1, 2], [1])])}, "one for each channel"),
        ({"described": metadata([normalised([], [])])}, "mean (none)"),
        ({"files": {}}, "should hold 'labels.txt', is missing or damaged"),
        ({"files": {"other.txt": "a"}}, "not among the files packed in the model: ['other.txt']"),
        ({"files": {"labels.txt": "a\nb\nc".encode("utf-16")}}, "'labels.txt' is not UTF-8"),
        ({"files": {"labels.txt": ""}}, "has no labels"),
        ({"files": {"labels.txt": "a\n" * 9}}, "each of the 9 labels"),
    ],
)
def test_a_fault_is_named_and_the_model_still_runs(run, fault, words):
    save(**fault)
    text, means = run()
    assert words in text and "Not using" in text
    plain = (np.array(COLOUR) - 127.5) / 127.5
    assert means == pytest.approx([0, 90, 35] if "files" in fault else plain)


def test_no_damage_to_the_metadata_or_the_archive_stops_a_run(run):
    random, reported = np.random.default_rng(0), 0
    save()
    data = Path("model.tflite").read_bytes()
    start, archive = data.index(metadata()), data.index(b"PK\x03\x04")
    places = [*range(start, start + len(metadata())), *range(archive, len(data))]
    for place in random.choice(places, 40, replace=False):
        Path("model.tflite").write_bytes(data[:place] + b"\xee" + data[place + 1 :])
        reported += "Not using" in run()[0]
    assert reported > 5


def test_a_segmentation(run):
    main = Subgraph(Operand(np.zeros((1, 4, 4, 3), "float32")))
    bias = np.zeros((4, 1, 3), "float32")
    bias[0, 0, 2] = 1000
    save(assemble(main.giving(main.one("ADD", 0, constant(bias))))[0])
    lines = [line.split() for line in run()[0].splitlines()[-2:]]
    assert lines == [["1", "75.0%", "green"], ["2", "25.0%", "blue"]]


@pytest.mark.parametrize(
    "name, expected", [("scores", ["red", "blue"]), ("other", ["blue", "red", "green"])]
)
def test_a_detectors_classes(run, name, expected):
    main = Subgraph(Operand(np.zeros((1, 4, 4, 3), "float32")))
    rows = (main.one("ABS", constant(np.float32([row]))) for row in ([2, 0, 1], [0.5, 0.75, 0]))
    save(assemble(main.giving(*rows))[0], metadata(outputs=[labelled(VALUE_LABELS), {0: name}]))
    lines = run()[0].splitlines()[-1 - len(expected) :]
    assert "classes in y0" in lines[0] and [line.split()[-1] for line in lines[1:]] == expected


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_model_from_a_pipe(run):
    save()
    os.mkfifo("pipe")
    data = Path("model.tflite").read_bytes()
    threading.Thread(target=Path("pipe").write_bytes, args=[data], daemon=True).start()
    assert run(path="pipe")[1] == [0, 90, 35]


def two_signatures():
    first = Subgraph(Operand(np.zeros((1, 4, 4, 3), "float32")))
    second = Subgraph(Operand(np.zeros((1, 1, 1, 3), "float32"), open_axes=(0,)))
    first.giving(first.one("MEAN", 0, constant([1, 2])))
    second.giving(*second.add("CAST", [0], [result("int32")]))
    signatures = {"means": (0, ["image"], ["means"]), "round": (1, ["pixel"], ["whole"])}
    return with_signatures(assemble(first, second)[0], **signatures)


def test_metadata_describes_only_the_first_subgraph(run):
    save(two_signatures())
    text, means = run("--signature means")
    assert means == [0, 90, 35] and "for image" in text and "Top classes of means" in text
    text, _ = run("--signature round")
    assert "whole: int32(1, 1, 1, 3)" in text and "metadata" not in text


def test_inspect_lists_the_signatures(command):  # noqa: F811
    save(two_signatures())
    code, text = command("inspect model.tflite --signature round --devices cpu")
    assert code == 0 and text.splitlines()[4:7] == [
        "Signature 'round' (subgraph 1)",
        "  input  pixel: float32(?, 1, 1, 3)",
        "  output whole: int32()",
    ]
    listed = json.loads(command("inspect model.tflite --json --devices cpu")[1])["signatures"]
    assert list(listed) == ["means", "round"]
    assert listed["round"]["inputs"] == {"pixel": {"dtype": "float32", "shape": [-1, 1, 1, 3]}}


def test_a_damaged_signature_stops_neither_command(command, run):  # noqa: F811
    model = two_signatures()
    model.signatureDefs[1].inputs[0].tensorIndex = 99
    save(model)
    code, text = command("inspect model.tflite --devices cpu")
    assert code == 0 and "Not listing all the signatures" in text and "tensor that it lacks" in text
    assert run()[1] == [0, 90, 35]


@pytest.mark.parametrize(
    "name, line, best",
    [
        ("mobilenet_v2_224_int8", -5, "Egyptian cat"),
        ("mobilenet_v2_224_uint8", -5, "Egyptian cat"),
        ("ssd_mobilenet_v1_uint8", -5, "cat"),
        ("deeplabv3_257_f32", -2, "cat"),
    ],
)
def test_public_models_see_a_cat(command, model_folder, name, line, best):  # noqa: F811
    Path("models").symlink_to(model_folder)
    code, text = command(f"run models/{name}.tflite -i models/pictures/chelsea.png")
    assert code == 0 and "mean 127.5 and std 127.5" in text and "Not using" not in text
    assert text.splitlines()[line].split(maxsplit=2)[-1] == best
