"""Runs the manual's examples, on small models under the names that it uses."""

import ast
import inspect
import re
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import flowengine as fe
from flowengine.cli.app import main
from tests.support.nets import Net, parsed
from tests.support.serving import serving
from tests.support.tflite_cases import Maker
from tests.support.tflite_files import constant, describe, serialise

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IMAGE = np.ones((1, 3, 224, 224), "float32")


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [(page.name, code) for page in PAGES for code in pattern.findall(page.read_text())]


# test_testing.py runs that page's as tests, and cluster/test_ray.py runs the one for Ray.
EXAMPLES = [(n, code) for n, code in blocks("python") if n != "testing.md" and "ray." not in code]
# test_serving.py starts servers, and test_hub.py loads that model.
COMMANDS = [
    line for _, code in blocks("sh") for line in re.findall(r"(?m)^flowengine (?!serve).*", code)
]


def classifier(name, output="logits"):
    net = Net()
    pooled = net.GlobalAveragePool(net.input([("batch", 1), 3, 224, 224], name=name))
    model = net.model(net.MatMul(net.Flatten(pooled), net.weights(3, 1000)))
    model.graph.node[-1].output[0] = model.graph.output[0].name = output
    return model


def pipeline_models():
    """In ONNX, which is quicker to write. A file's content tells its format, and not its name."""
    means = "floats = Cast<to = 1>(x)  means = ReduceMean<keepdims = 0>(floats, axes)"
    outputs = "float[1, 3, 4] boxes, float[1, 3] classes, float[1, 3] means, int64 count"
    rest = "boxes = Identity(corners)  classes = Floor(means)  count = Size(means)"
    corners = np.float32([[[0, 0, 1, 1]] * 3])
    detector = f"(uint8[1, 300, 300, 3] x) => ({outputs})", f"{means}  {rest}"
    classes = parsed("(uint8[1, 224, 224, 3] x) => (float[1, 3] means)", means, axes=[1, 2])
    return {"detector": parsed(*detector, axes=[1, 2], corners=corners), "classifier": classes}


@pytest.fixture
def folder(tmp_path, monkeypatch, opencl):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))  # `tune` writes there
    onnx.save(classifier("x"), "model.onnx")
    onnx.save(classifier("pixel_values"), "resnet50.onnx")
    m = Maker("float32")
    model, _ = describe("MEAN", [m.x(1, 8, 8, 3), constant([1, 2])], [m.y()])
    Path("mobilenet.tflite").write_bytes(serialise(model))
    vad = "(float[1, n] input, float[2, 1, 128] state, int64 sr) => "
    vad += "(float[1, n] output, float[2, 1, 128] stateN)"
    onnx.save(parsed(vad, "output = Neg(input)  stateN = Exp(state)"), "vad.onnx")
    past, present = '"past_key_values.0"', '"present.0"'
    decoder = f"(float[n] x, float[m] {past}) => (float[k] logits, float[k] {present})"
    body = f"{present} = Concat<axis = 0>({past}, x)  logits = Neg({present})"
    onnx.save(parsed(decoder, body), "decoder.onnx")
    for name, proto in pipeline_models().items():
        Path(f"{name}.tflite").write_bytes(proto.SerializeToString())
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    Image.new("RGB", (9, 9)).save("cat.jpg")
    np.save("input.npy", IMAGE)
    np.savez("input.npz", x=IMAGE)


@pytest.mark.parametrize("page, code", EXAMPLES, ids=[page for page, _ in EXAMPLES])
async def test_a_python_example_runs(folder, page, code):
    with fe.Engine(["cpu", "opencl"]) as engine, ExitStack() as stack:
        if page == "serving.md":
            served = "resnet50.onnx", "vad.onnx", "--carry=vad:stateN=state"
            server = stack.enter_context(serving(*served, grpc=True))
            code = code.replace("127.0.0.1:8000", server.url)
            code = code.replace("127.0.0.1:8001", server.grpc_url)
        graph = fe.Graph()
        graph.output("y", -(scores := graph.input("scores", ["batch", 1000])))
        with engine.trace() as trace:
            (model := engine.load("model.onnx")).run(IMAGE)
        given = {
            **{"fe": fe, "layers": fe.layers, "onnx": onnx, "engine": engine, "model": model},
            **{"image": IMAGE, "alarm": IMAGE, "frames": [IMAGE] * 3, "scores": scores},
            **{"backbone": engine.load(classifier("x", "features")), "head": engine.load(graph)},
            "camera_frame": np.ones((1, 48, 64, 3), "uint8"),
            **{"trace": trace, "np": np, "microphone": [[[1, 2]]] * 2, "prompt": [1, 2]},
        }
        code = re.sub(r"timeout=[\d.]+", "timeout=60", code)  # a test may share its core
        result = eval(compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), given)
        if inspect.iscoroutine(result):
            await result


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_runs(folder, monkeypatch, line):
    monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
