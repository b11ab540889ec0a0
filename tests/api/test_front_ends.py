"""Inputs and outputs other than plain tensors, through each interface that wraps a model."""

import numpy as np
import onnx
import onnxruntime
import pytest

import flowengine as fe
from flowengine import compat, onnx_backend
from flowengine.serving.protocol import ModelCodec
from tests.api.test_cli import command  # noqa: F401
from tests.support.nets import assert_matches, parsed, peer, ramp

WORDS = np.array(["a", "žluť"], object)


def mixed():
    inputs = "(float[n] x, string[n] words, float[1] top)"
    outputs = "(float[n] y, string[n] same, seq(float[]) parts)"
    body = "y = Min(x, top) same = Identity(words) parts = SplitToSequence(y)"
    return parsed(f"{inputs} => {outputs}", body, top=np.float32([1]))


def test_a_session_describes_and_runs_them_as_onnx_runtime_does():
    inputs = "(optional(float[2]) o, seq(int64[]) s, float[] any, float[1] top, string[n] words)"
    body = "y = Min(any, top) has = OptionalHasElement(o) t = Identity(s) same = Identity(words)"
    outputs = "(float[] y, bool has, seq(int64[]) t, string[n] same)"
    source = parsed(f"{inputs} => {outputs}", body, top=ramp(1)).SerializeToString()
    feed = {"s": [np.int64([1, 2])], "any": ramp(2, 2), "top": np.float32([1]), "words": WORDS}

    def program(ort):
        session = ort.InferenceSession(source)
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        described = [[(x.name, x.type, x.shape) for x in each] for each in lists]
        return described, dict(enumerate(session.run(None, feed)))

    (ours, found), (theirs, wanted) = program(compat), program(onnxruntime)
    assert ours == theirs
    assert_matches(found, wanted)


def test_the_backend_takes_a_list_without_the_inputs_that_have_defaults():
    feed = {"x": ramp(2), "words": WORDS}
    outputs = onnx_backend.run_model(mixed(), list(feed.values()))
    assert_matches(outputs._asdict(), peer(mixed(), feed))


def test_the_command_line_saves_them_without_pickling(command):  # noqa: F811
    onnx.save(mixed(), "m.onnx")
    np.savez("in.npz", x=ramp(2), words=WORDS.astype(str), top=np.float32([0]))
    code, text = command("run m.onnx -i in.npz -o out.npz --devices cpu")
    assert code == 0 and "same: text(2), ['a', 'žluť']" in text and "parts: list of 2" in text
    wanted = {"y": np.float32([-1, 0]), "same": WORDS.astype(str)}
    wanted |= {"parts[0]": np.float32([-1]), "parts[1]": np.float32([0])}
    assert_matches(dict(np.load("out.npz", allow_pickle=False)), wanted)


@pytest.mark.parametrize("line", ["run", "inspect", "compare", "bench --seconds 0"])
def test_each_command_takes_them(command, line):  # noqa: F811
    onnx.save(mixed(), "m.onnx")
    onnx.save(parsed("(float[] x) => (float[] y)", "y = Squeeze(x)"), "any.onnx")
    onnx.save(parsed("(seq(float[]) s) => (int64 y)", "y = SequenceLength(s)"), "list.onnx")
    assert command(f"{line} m.onnx --devices cpu")[0] == 0
    assert command(f"{line} any.onnx --devices cpu --shape x=1x3")[0] == 0
    for file, words in (("any", "give it one with --shape"), ("list", "takes only tensors")):
        code, text = command(f"{line} {file}.onnx --devices cpu")
        assert code == 1 and words in text


def test_a_batch_may_have_columns_of_text_and_of_lists(tmp_path):
    onnx.save(mixed(), tmp_path / "m.onnx")
    predictor = fe.BatchPredictor(tmp_path / "m.onnx", devices=["cpu"])
    columns = predictor({"x": ramp(2), "words": WORDS, "id": np.arange(2)})
    predictor.close()
    assert columns.pop("id").tolist() == [0, 1] and columns["parts"].shape == (2,)
    columns["parts"] = list(columns["parts"])
    assert_matches(columns, peer(mixed(), {"x": ramp(2), "words": WORDS}))


def test_a_column_may_replace_a_default(tmp_path):
    source = parsed("(float[n] x, float[n] b) => (float[n] y)", "y = Add(x, b)", b=ramp(1))
    onnx.save(source, tmp_path / "m.onnx")
    predictor, batch = fe.BatchPredictor(tmp_path / "m.onnx"), {"x": ramp(2), "b": ramp(2)}
    assert_matches(predictor(batch), peer(source, batch))
    predictor.close()


def test_the_server_names_what_its_protocol_cannot_carry(cpu):
    model = cpu.load(mixed())
    with pytest.raises(fe.UnsupportedError, match=r"no name for text\(n\), the type of 'words'"):
        ModelCodec("m", model.inputs, model.outputs)
