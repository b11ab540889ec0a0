"""Bad models and inputs get a clear error, and leave the engine usable."""

import numpy as np
import onnx
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, chain, peer


def test_a_missing_file_or_a_folder(cpu, tmp_path):
    with pytest.raises(fe.ModelError, match=r"absent\.onnx.*No such file"):
        cpu.load(tmp_path / "absent.onnx")
    with pytest.raises(fe.ModelError, match="Is a directory"):
        cpu.load(tmp_path)
    with pytest.raises(fe.ModelError, match=r"must be a path, bytes.*got int"):
        cpu.load(3)


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", bytes(100), b"\xff" * 100])
def test_a_file_that_is_no_model(cpu, tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(fe.ModelError, match=r"model\.onnx' is not an ONNX or TFLite model"):
        cpu.load(tmp_path / "model.onnx")


def test_a_file_truncated_anywhere(cpu):
    source, feed = chain(1, width=2)
    data = source.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(fe.ModelError, match="truncated"):
            cpu.load(data[:length])
    assert_matches(cpu.load(data).run(feed), peer(source, feed))


def test_external_data(cpu, tmp_path):
    source, feed = chain(1)
    expected, path = peer(source, feed), tmp_path / "model.onnx"
    onnx.save(source, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_matches(cpu.load(path).run(feed), expected)
    with pytest.raises(fe.ModelError, match="load the model by its path"):
        cpu.load(path.read_bytes())
    (tmp_path / "weights").unlink()
    with pytest.raises(fe.ModelError, match="cannot read tensor 'c0'"):
        cpu.load(path)


def test_every_unsupported_operator_is_listed_with_its_nodes(cpu):
    net = Net()
    x = net.Guess(net.Guess(net.input([2, 2]), name="first"), name="second")
    with pytest.raises(fe.UnsupportedError) as caught:
        cpu.load(net.model(net.Relu(x, name="third", domain="com.example")))
    assert str(caught.value).splitlines()[1:] == [
        "  Guess: 'first', 'second'",
        "  com.example.Relu: 'third'",
    ]


@pytest.mark.parametrize(
    "build, error, words",
    [
        (lambda n, x: n.Relu(x, slope=2), fe.UnsupportedError, "attribute 'slope'"),
        (lambda n, x: n.Relu(x, node=2), fe.UnsupportedError, "attribute 'node'"),
        (lambda n, x: n.Pad(x, [0] * 4, mode="mirror"), fe.ModelError, "mode 'mirror'"),
        (
            lambda n, x: n.BatchNormalization(x, *[n.weights(3)] * 4, outputs=3)[1],
            fe.UnsupportedError,
            "no output 1",
        ),
        (lambda n, x: n.Expand(x, n.Unique(n.Cast(x, to=7))), fe.UnsupportedError, "be fixed"),
        (lambda n, x: n.Cast(x, to=14), fe.UnsupportedError, "tensors of complex64"),
        (lambda n, x: n.Sqrt(n.Shape(x)), fe.ModelError, "'X' cannot be int64"),
        (lambda n, x: n.Gelu(x), fe.ModelError, "opset 17 does not have this operator"),
        (lambda n, x: n.Softmax(x, axis=2), fe.ModelError, "axis 2 is out of range"),
        (lambda n, x: n.Softmax(x, axis="last"), fe.ModelError, "'axis' must be of type INT"),
        (lambda n, x: n.Add(x), fe.ModelError, "at least 2 inputs"),
        (lambda n, x: n.Concat(x, "", axis=0), fe.ModelError, "input 'inputs' is missing"),
        (lambda n, x: n.Add(x, n.weights(4)), fe.ModelError, "do not broadcast"),
        (lambda n, x: n.Add(x, 1), fe.ModelError, "float32 and int64"),
        (lambda n, x: n.MatMul(x, x), fe.ModelError, "cannot multiply"),
        (lambda n, x: n.Reshape(x, [4, -1]), fe.ModelError, "cannot reshape"),
        (lambda n, x: n.Gather(n.weights(2), [2]), fe.ModelError, "index 2 is out of range"),
        (lambda n, x: n.Relu("nowhere"), fe.ModelError, "nothing produces tensor 'nowhere'"),
        (lambda n, x: n.Relu("loop:0", name="loop"), fe.ModelError, "cycle: 'loop'"),
    ],
)
def test_a_bad_node(cpu, build, error, words):
    net = Net()
    with pytest.raises(error, match=words):
        cpu.load(net.model(build(net, net.input([2, 3]))))


@pytest.fixture(scope="module")
def lookup():
    net = Net()
    image = net.input([("batch", 1), 3, 4, 5], name="image")
    ids = net.input([("batch", 1), 2], "int64", name="ids", values=[0, -7])
    rows = net.Gather(net.weights(7, 3), ids, name="embed")
    return net.model(net.Concat(net.Flatten(image), net.Flatten(rows), axis=1)), net.feed


@pytest.mark.parametrize(
    "change, words",
    [
        ({"img": 0}, "no input 'img': it takes 'image', 'ids'"),
        (
            {"image": np.zeros((1, 4, 5, 3), "f")},
            r"\(batch, 3, 4, 5\), got \(1, 4, 5, 3\).\n.*channels-last",
        ),
        ({"image": np.zeros((3, 4, 5), "f")}, "batch axis"),
        (
            {"image": np.zeros((2, 3, 4, 5), "f")},
            "'batch' is 2 in input 'image', but 1 in input 'ids'",
        ),
        ({"image": np.zeros((1, 3, 4, 5))}, "must have dtype float32, got float64"),
        ({"image": "cat.png"}, "must be an array of float32, got str"),
        ({"ids": [[0.5, 1]]}, "must have dtype int64, got float64"),
        ({"ids": [[0], [1, 2]]}, "not an array of int64"),
        ({"ids": [[0, 7]]}, "'embed': index 7 is out of range for an axis of 7 entries"),
        ({"ids": [[-8, 0]]}, "index -8 is out of range"),
        ({"ids": [[2**32, 0]]}, "index 4294967296 is out of range"),
    ],
)
def test_a_bad_input(engine, lookup, change, words):
    source, feed = lookup
    model = engine.load(source)
    with pytest.raises(fe.InputError, match=words):
        model.run(feed | change)
    assert_matches(model.run(feed), peer(source, feed))


def test_missing_inputs_and_bad_arguments(cpu, lookup):
    source, feed = lookup
    model = cpu.load(source)
    with pytest.raises(ValueError, match=r"missing input 'ids', int64\(batch, 2\)"):
        model.run({"image": feed["image"]})
    with pytest.raises(fe.InputError, match="pass a dict"):
        model.run(feed["image"])
    with pytest.raises(fe.InputError, match="timeout must be"):
        model.run(feed, timeout=-1)
    with pytest.raises(fe.InputError, match="max_in_flight must be"):
        model.stream([], max_in_flight=0)
    with pytest.raises(fe.InputError, match="threads must be"):
        fe.Engine(threads=0)


def test_a_picture_smaller_than_the_window(engine):
    net = Net()
    x = net.input([1, 1, ("height", 2), ("width", 5)])
    model = engine.load(net.model(net.Conv(x, net.weights(2, 1, 3, 3), name="conv")))
    with pytest.raises(
        fe.InputError, match="'conv': a window of 3 does not fit a padded extent of 2"
    ):
        model.run(net.feed)


def test_a_request_too_large_for_memory(engine):
    net = Net()
    x = net.input([("n", 200_000)])
    cube = net.Expand(x, net.Concat(*[net.Shape(x)] * 3, axis=0))
    model = engine.load(net.model(net.ReduceSum(cube)))
    with pytest.raises(fe.OutOfMemoryError, match=r" 32000000000\d{6} bytes"):
        model.run(net.feed)
    assert model.run([1, 2])["reducesum3:0"].item() == 12
