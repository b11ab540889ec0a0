"""Real models against ONNX Runtime, each wholly on each device."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flowengine as fe
from benchmarks import cases, models
from flowengine.devices.cpu.jit import Jit
from flowengine.devices.opencl.compiler import Compiler
from tests.support.nets import assert_matches, ops_of, peer, plan_of


@pytest.mark.parametrize("name", ["mnist_opset8", "ultraface_rfb320"])
def test_public_model(engine, model_folder, name):
    path, feed = model_folder / f"{name}.onnx", dict(np.load(model_folder / f"{name}.npz"))
    assert_matches(engine.load(path, fallback=False).run(feed), peer(path, feed), 1e-4)


@pytest.mark.parametrize("name", ["ultraface_rfb320", "ssd_mobilenet_v1_uint8", "ocr_detector"])
def test_the_benchmarks_detectors_have_no_workload_on_reference(
    engine, model_folder, name, request
):
    if name in cases.FETCHED:
        request.getfixturevalue("downloads")
    case = cases.available()[name]
    plan = plan_of(engine.load(case.fetch()), case.make_inputs())
    assert {w["device"] for w in plan["workloads"]} == {request.node.callspec.params["engine"]}


def test_a_float16_model_runs_in_kernels(engine, model_folder):
    path = model_folder / "squeezenet_f16_opset7.onnx"
    feed = dict(np.load(path.with_suffix(".npz")))
    assert_matches(engine.load(path, fallback=False).run(feed), peer(path, feed), 1e-2)


def test_a_quantized_onnx_classifier(engine, model_folder):
    path = model_folder / "shufflenet_v2_int8.onnx"
    feed = dict(np.load(path.with_suffix(".npz")))
    [scores] = engine.load(path, fallback=False).run(feed).values()
    [expected] = peer(path, feed).values()
    assert scores.argmax() == expected.argmax() == 285


@pytest.mark.parametrize("fetch", [models.resnet50, models.mobilenet_v2])
def test_image_classifier(engine, downloads, fetch):
    path = fetch()
    model = engine.load(path, fallback=False)
    image = models.image()["pixel_values"]
    for batch in (image, np.concatenate([image, -image, image / 2])):
        assert_matches(model.run(batch), peer(path, {"pixel_values": batch}), 1e-4)
    assert ops_of(model, models.image()).count("transpose") == 0


def test_minilm_at_any_shape_without_compiling(engine, downloads, monkeypatch):
    path = models.minilm()
    model = engine.load(path, fallback=False)
    assert model.outputs["last_hidden_state"].shape == ("batch_size", "sequence_length", 384)
    assert ops_of(model, models.tokens(1, 8)).count("layer_norm") == 13

    monkeypatch.delattr(Jit, "compile")
    monkeypatch.delattr(Compiler, "build")
    for batch, length in [(1, 128), (1, 1), (3, 17), (8, 5), (2, 64), (1, 512)]:
        feed = models.tokens(batch, length)
        assert_matches(model.run(feed), peer(path, feed), 1e-4)

    with pytest.raises(fe.InputError, match=r"embeddings/Add_1.*513.*512.*do not broadcast"):
        model.run(models.tokens(1, 513))
    feed = models.tokens(1, 4)
    with pytest.raises(fe.InputError, match=r"word_embeddings.*index 30522 is out of range"):
        model.run(feed | {"input_ids": [[1, 2, 30522, 3]]})
    assert_matches(model.run(feed), peer(path, feed), 1e-4)


def test_minilm_in_8_bits(engine, downloads):
    path = models.minilm_int8()
    model = engine.load(path, fallback=False)
    for feed in (models.prose(128), models.prose(17)):
        [found], [expected] = model.run(feed).values(), peer(path, feed).values()
        assert np.vdot(found, expected) >= 0.99 * np.linalg.norm(found) * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "fetch, sizes",
    [
        (models.ocr_detector, [(96, 160), (224, 128)]),
        (models.ocr_recogniser, [(48, 320), (48, 77)]),
    ],
)
def test_pp_ocr_at_any_size_without_compiling(engine, downloads, monkeypatch, fetch, sizes):
    model = engine.load(fetch(), fallback=False)
    monkeypatch.delattr(Jit, "compile")
    monkeypatch.delattr(Compiler, "build")
    for size in sizes:
        expected = peer(fetch(), models.picture(*size))
        assert min(array.max() for array in expected.values()) > 0.5
        assert_matches(model.run(models.picture(*size)), expected, 1e-4)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(
    "fetch, feeds",
    [
        (models.vit, [models.image()]),
        (models.distilbert, [models.tokens(3, 17), models.tokens(1, 1)]),
    ],
    ids=["vit", "distilbert"],
)
def test_both_of_torchs_exporters(cpu, downloads, fetch, feeds, dynamo):
    path = fetch(dynamo)
    model = cpu.load(path, fallback=False)
    for given in feeds:
        feed = {name: given[name] for name in model.inputs}
        assert_matches(model.run(feed), peer(path, feed), 1e-4)
    model.close()


def test_the_ocr_example_reads_a_page(downloads, model_folder):
    script = Path(__file__).parents[2] / "examples" / "read_text.py"
    pictures = [model_folder / "pictures" / "page.png"] * 2
    command = [sys.executable, script, models.ocr_detector(), models.ocr_recogniser(), *pictures]
    lines = subprocess.check_output(command, encoding="utf-8").splitlines()
    assert lines[1].strip() == "Region-based segmentation"
    assert lines[: len(lines) // 2] == lines[len(lines) // 2 :]


def test_the_demo_finds_the_nearest_sentences(downloads, tmp_path):
    script = Path(__file__).parents[2] / "examples" / "nearest_sentence.py"
    lines = subprocess.check_output([sys.executable, script], text=True, cwd=tmp_path).splitlines()
    assert "MiniLM" in (tmp_path / "report.html").read_text()
    assert "Knead the dough" in lines[lines.index("How do I bake bread?") + 1]
    assert "kitten" in lines[lines.index("A cat is taking a nap.") + 1]
    assert lines[-1].endswith("sentences/s")
