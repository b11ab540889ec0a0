"""TFLite models at other shapes than their files declare, against LiteRT with resized inputs."""

import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import flowengine as fe
from tests.support.nets import assert_matches
from tests.support.tflite_cases import CASES, Maker, lstm_operands, maker_for
from tests.support.tflite_files import (
    Subgraph,
    assemble,
    constant,
    describe,
    litert,
    options,
    serialise,
)


def test_a_model_made_for_one_picture_runs_at_other_sizes(engine):
    m = Maker("float32")
    main = Subgraph(m.x(1, 6, 6, 3))
    table = options("Conv2D", strideH=2, strideW=2)
    [y] = main.add("CONV_2D", [0, *m.filters(4, 3, 3, 3)], [m.x(1, 3, 3, 4)], table)
    [y] = main.add(
        "MEAN", [y, constant([1, 2])], [m.x(1, 1, 1, 4)], options("Reducer", keepDims=True)
    )
    [y] = main.add("FULLY_CONNECTED", [y, *m.filters(2, 4)], [m.x(1, 2)], options("FullyConnected"))
    data = serialise(assemble(main.giving(y))[0])
    model = engine.load(data, shapes={"x0": ("n", "side", 9, 3)})
    assert model.outputs["y2"].shape == ("n", 2)
    for shape in (1, 6, 9, 3), (4, 11, 9, 3):
        feed = {"x0": m.x(*shape).data}
        assert_matches(model.run(feed), litert(data, feed))


def test_no_operator_relies_on_the_declared_shape_of_its_result():
    for kind, dtype, make in CASES:
        description, _ = describe(kind, *make(maker_for(dtype)))
        expected = [y.type for y in fe.read_graph(serialise(description)).outputs.values()]
        for number in description.subgraphs[0].outputs:
            description.subgraphs[0].tensors[number].shape = [7, 1, 7, 7]
        assert [y.type for y in fe.read_graph(serialise(description)).outputs.values()] == expected


def test_a_squeeze_without_axes_keeps_a_batch_that_is_not_one(cpu):
    m = Maker("float32")
    data = serialise(describe("SQUEEZE", [m.x(1, 1, 5)], [m.x(5)], options("Squeeze"))[0])
    feed = {"x0": m.x(3, 1, 5).data}
    for shape in (3, 1, 5), ("n", 1, 5):
        model = cpu.load(data, shapes={"x0": shape})
        assert_matches(model.run(feed), litert(data, feed))


def test_recurrent_states_follow_the_batch(cpu):
    """LiteRT cannot resize them, so it is given a file that is made for the other batch."""

    def made_for(batch):
        x, *rest = lstm_operands(Maker("float32"), (1, 4, 5), batch)
        table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4)
        return serialise(describe("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *rest], [x], table)[0])

    model = cpu.load(made_for(1), shapes={"x0": ("n", "steps", 5)})
    feed = {"x0": Maker("float32").x(3, 7, 5).data}
    assert_matches(model.run(feed), litert(made_for(3), feed))


def test_mediapipes_transposed_convolution_follows_its_input(cpu):
    """LiteRT cannot resize it, so it is given a file that is made for the other size."""

    def made_for(height, width):
        m, custom = Maker("float32"), struct.pack("<3i", 1, 2, 2)
        filters = m.filters(2, 2, 2, 3)
        operands, y = [m.x(1, height, width, 3), *filters], m.x(1, 2 * height, 2 * width, 2)
        description, feed = describe("Convolution2DTransposeBias", operands, [y], custom)
        return serialise(description), feed

    model = cpu.load(made_for(4, 4)[0], shapes={"x0": (1, 6, 10, 3)})
    data, feed = made_for(6, 10)
    assert_matches(model.run(feed), litert(data, feed, OpResolverType.AUTO))


@pytest.mark.parametrize("name", ["mobilenet_v1_025_224_f32", "deeplabv3_257_f32"])
def test_a_public_model_at_other_batches(cpu, model_folder, name):
    data = (model_folder / f"{name}.tflite").read_bytes()
    [(key, x)] = np.load(model_folder / f"{name}.npz").items()
    model = cpu.load(data, shapes={key: ("batch", *x.shape[1:])}, fallback=False)
    for pictures in [x], [x, x[:, ::-1], x[:, :, ::-1]]:
        feed = {key: np.concatenate(pictures)}
        assert_matches(model.run(feed), litert(data, feed, OpResolverType.AUTO), 1e-4)
