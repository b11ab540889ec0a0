"""Large tensors are read from their places in a file, once, and only the graph keeps them."""

import gc
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import numpy_helper

import flowengine as fe
from flowengine.importers import ModelSource
from flowengine.importers.onnx import wire
from flowengine.loading import LoadOptions, prepare_graph
from flowengine.ops.graph import constants_in
from tests.importers.test_onnx_files import PLACES, holding, saved
from tests.support.nets import Net, wait_for_cache_writers

LARGE = np.arange(5000, dtype="float32")
LAYERS, WIDTH = 24, 256


def large(place="initializer"):
    return holding(numpy_helper.from_array(LARGE, "w"), place)


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("place", [place for place in PLACES if place != "dead branch"])
def test_a_large_tensor_is_read_wherever_it_is(cpu, tmp_path, place, as_bytes):
    path = saved(tmp_path, large(place))
    model = cpu.load(path.read_bytes() if as_bytes else path)
    np.testing.assert_array_equal(model.run(np.array(True))["y"], LARGE)


def test_the_weights_of_bytes_are_views_of_them():
    data = large().SerializeToString()
    assert np.shares_memory(fe.read_graph(data).outputs["y"].data, np.frombuffer(data, "uint8"))


def test_a_large_tensor_must_match_its_shape(cpu, tmp_path):
    source = large()
    source.graph.initializer[0].dims[0] += 1
    with pytest.raises(fe.ModelError, match=r"'w'.* takes 20004 bytes, but it has 20000"):
        cpu.load(saved(tmp_path, source))


def test_a_file_that_changes_after_it_is_parsed_is_refused(tmp_path):
    path = saved(tmp_path, large())
    interface, build, _ = ModelSource(path).parse()
    path.write_bytes(path.read_bytes()[:10000])
    with pytest.raises(fe.ModelError, match="has changed"):
        build(interface.usual_case())


def test_a_ticket_in_a_file_is_only_data():
    source = large()
    ticket = wire.parse(source.SerializeToString())[0].graph.initializer[0].raw_data
    source.graph.initializer.add(name="forged", raw_data=ticket)
    model, data = wire.parse(source.SerializeToString())
    assert data.raw_data(model.graph.initializer[1]) == ticket


def restored(encoded):
    """What the file holds, with its tensors' data back in place, or None if it is refused."""
    try:
        model, data = wire.parse(encoded)
    except fe.ModelError:
        return None
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
        if tensor.HasField("raw_data"):
            tensor.raw_data = bytes(data.raw_data(tensor))
    return model


@pytest.mark.parametrize("place", ["initializer", "constant"])
def test_a_damaged_file_means_what_it_means_to_protobuf(place):
    whole, rng = large(place).SerializeToString(), random.Random(0)
    start = whole.index(LARGE.tobytes())
    structure = [*range(start), *range(start + LARGE.nbytes, len(whole))]
    files = [whole, whole + whole, *(whole[:end] for end in (*structure, start + 17000))]
    for position in structure * 10:
        files.append(whole[:position] + rng.randbytes(1) + whole[position + 1 :])
    for encoded in files:
        try:
            expected = onnx.ModelProto.FromString(encoded)
        except DecodeError:
            expected = onnx.ModelProto()
        is_model = expected.HasField("graph") and expected.opset_import
        assert restored(encoded) == (expected if is_model else None)


def products(net, x):
    return net.MatMul(x, net.Transpose(net.weights(WIDTH, WIDTH)))


def normalised(net, x):
    statistics = (np.abs(net.weights(WIDTH)) for _ in range(4))
    return net.BatchNormalization(net.Conv(x, net.weights(WIDTH, WIDTH, 1, 1)), *statistics)


def computed(net, x):
    return net.MatMul(x, net.Softmax(net.Softmax(net.weights(WIDTH, WIDTH))))


@pytest.fixture
def traced():
    """Counts NumPy's memory, which the collector may not help to free."""
    wait_for_cache_writers()  # whose memory would be counted too
    gc.disable()
    tracemalloc.start()
    yield
    tracemalloc.stop()
    gc.enable()


def array_bytes():
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces)


@pytest.mark.parametrize(
    "layer, precision",
    [(products, "exact"), (products, "fp16"), (normalised, "exact"), (computed, "exact")],
)
def test_a_prepared_graph_has_the_only_copy_of_its_weights(tmp_path, request, layer, precision):
    net = Net()
    x = net.input([1, WIDTH, 2, WIDTH])
    for _ in range(LAYERS):
        x = layer(net, x)
    path, nbytes = saved(tmp_path, net.model(x)), LAYERS * WIDTH * WIDTH * 4
    fe.read_graph(path)  # which imports all that reading needs

    request.getfixturevalue("traced")
    source = fe.read_graph(path)
    graph = prepare_graph(source, LoadOptions("auto", precision=precision), [], is_ours=True).graph
    assert tracemalloc.get_traced_memory()[1] < 1.3 * nbytes
    for constant in list(constants_in(x for w in graph.workloads for x in w.inputs)):
        constant.drop_data()
    assert array_bytes() < nbytes / LAYERS / 2
