import pickle

import numpy as np
import onnx
import pytest

import flowengine as fe
from tests.support.nets import Net, assert_matches, chain, peer


@pytest.fixture
def saved(tmp_path):
    def save(source):
        onnx.save(source, tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return save


def doubling(*shape):
    net = Net()
    return net.model(net.Mul(net.input(shape, name="x"), 2.0, name="y"))


def test_it_pickles_before_and_after_use_and_passes_other_columns(saved):
    source, feed = chain()
    predictor, ids = fe.BatchPredictor(saved(source), devices=["cpu"]), np.array(list("abcd"))
    feed["x"].flags.writeable = False
    for _ in range(2):
        predictor = pickle.loads(pickle.dumps(predictor))
        result = predictor({"id": ids, **feed})
        assert result.pop("id") is ids
        assert_matches(result, peer(source, feed))
    predictor.close()
    assert_matches(predictor(feed), peer(source, feed))


def test_it_opens_nothing_until_it_is_called(tmp_path):
    predictor = fe.BatchPredictor(tmp_path / "later.onnx", outputs=["side:0"])
    with pytest.raises(fe.ModelError, match=r"later\.onnx"):
        predictor({})
    source, feed = chain(branch=True)
    onnx.save(source, tmp_path / "later.onnx")
    assert_matches(predictor(feed), {"side:0": -feed["x"]})


@pytest.mark.parametrize("share, given, expected", [("1", None, 1), ("3", None, 3), ("3", 2, 2)])
def test_the_thread_budget(saved, monkeypatch, share, given, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", share)
    predictor = fe.BatchPredictor(saved(doubling(1)), devices=["cpu"], threads=given)
    assert predictor._model()._runtime.devices[0].compute_queue.slots == expected


@pytest.mark.parametrize("fixed", [1, 4])
@pytest.mark.parametrize("rows", [0, 1, 4, 10])
def test_a_model_with_a_fixed_batch_takes_any_number_of_rows(saved, fixed, rows):
    x = np.arange(rows * 3, dtype="float32").reshape(rows, 3)
    assert_matches(fe.BatchPredictor(saved(doubling(fixed, 3)))({"x": x}), {"y:0": 2 * x})


def test_rows_of_different_shapes(saved):
    rows = [np.arange(n, dtype="float32") for n in (2, 5, 1)]
    predictor = fe.BatchPredictor(saved(doubling(("rows", 1), ("length", 1))))
    for column in (np.fromiter(rows, object), rows, [row.tolist() for row in rows]):
        result = predictor({"x": column})["y:0"]
        assert [row.tolist() for row in result] == [[0, 2], [0, 2, 4, 6, 8], [0]]


def test_mistakes_are_named(saved):
    predictor, x = fe.BatchPredictor(saved(doubling(1, 3))), np.ones((2, 3), "float32")
    with pytest.raises(fe.InputError, match="no column 'x': it has 'image'"):
        predictor({"image": x})
    with pytest.raises(fe.InputError, match="'y:0' would be overwritten"):
        predictor({"x": x, "y:0": x})
    with pytest.raises(fe.InputError, match="must have dtype float32, got float64"):
        predictor({"x": x.astype(float)})
    with pytest.raises(fe.InputError, match="no option 'thread'"):
        fe.BatchPredictor("m.onnx", thread=1)
    net = Net()
    total = net.model(net.ReduceSum(net.input([1, 3], name="x"), keepdims=0))
    with pytest.raises(fe.InputError, match="no row for each row"):
        fe.BatchPredictor(saved(total))({"x": x})
    net = Net()
    means = net.model(net.ReduceMean(net.input([("n", 2), 3], name="x"), axes=[0], keepdims=0))
    with pytest.raises(fe.InputError, match="no row for each row of 'id'"):
        fe.BatchPredictor(saved(means))({"x": x, "id": np.arange(2)})
