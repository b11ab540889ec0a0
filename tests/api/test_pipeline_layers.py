"""The corners of the layers that prepare inputs and join models. test_layers.py has their types."""

import numpy as np
import pytest
import scipy.signal

import flowengine as fe
from flowengine import layers
from tests.support.layer_cases import BOXES, cropped, resized
from tests.support.nets import ramp
from tests.support.tflite_files import options


def pixels(shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def assert_nearest(found, exact, dtype):
    """Only float32's own rounding may tip a near tie the other way."""
    assert (found.dtype, found.shape) == (dtype, exact.shape)
    np.testing.assert_allclose(found, exact, 0, 0.501 if found.itemsize == 1 else 0.55)


def test_crops_of_plain_integers(any_tiling):
    kinds = {1: "uint8", 2: "int16", 3: "uint8", 4: "int8", 21: "uint8"}
    graph = fe.Graph()
    boxes, images = graph.input("boxes", ("n", 4)), graph.input("images", ["n"], "int32")
    for channels, dtype in kinds.items():
        x = graph.input(f"x{channels}", (2, "height", "width", channels), dtype)
        graph.output(f"y{channels}", layers.crop_and_resize(x, boxes, (3, 37), box_indices=images))
    model = any_tiling.load(graph, fallback=False)
    for sides in [(9, 14), (1, 1)]:
        feed = {f"x{n}": pixels((2, *sides, n), dtype) for n, dtype in kinds.items()}
        outputs = model.run({**feed, "boxes": BOXES, "images": [1, 0, 0, 1]})
        for n, dtype in kinds.items():
            exact = cropped(feed[f"x{n}"], BOXES, (3, 37), [1, 0, 0, 1])
            assert_nearest(outputs[f"y{n}"], exact, dtype)
    assert model.run({**feed, "boxes": BOXES[:0], "images": []})["y3"].shape == (0, 3, 37, 3)
    wild = [[np.nan] * 4, [np.inf, 0, -np.inf, 1], [1e30, 1e30, 2e30, 2e30]]
    feed = {f"x{n}": pixels((2, 5, 5, n), dtype) for n, dtype in kinds.items()}
    assert not any(y.any() for y in model.run({**feed, "boxes": wild, "images": [0] * 3}).values())
    with pytest.raises(fe.InputError, match="index 2 is out of range"):
        model.run({**feed, "boxes": BOXES[:1], "images": [2]})


def test_a_crop_keeps_the_edges_of_the_picture_and_one_sample_is_the_middle(cpu):
    graph = fe.Graph()
    x = graph.input("x", (1, "height", "width", 1), "uint8")
    graph.output("whole", layers.crop_and_resize(x, [[0.0, 0, 1, 1], [0.3, 0.7, 1, 1]], (24, 24)))
    graph.output("middle", layers.crop_and_resize(x, [[0.0, 0, 1, 1]], (1, 1)))
    model = cpu.load(graph)
    for side in range(1, 80):
        assert (model.run(np.full((1, side, side + 1, 1), 7, "uint8"))["whole"] == 7).all()
    assert model.run(np.arange(15, dtype="uint8").reshape(1, 3, 5, 1))["middle"].item() == 7
    with pytest.raises(fe.InputError, match="an empty picture"):
        model.run(np.zeros((1, 0, 4, 1), "uint8"))


@pytest.mark.parametrize("corners, centres", [(False, False), (True, False), (False, True)])
def test_resizing_plain_integers(engine, corners, centres):
    ours, graph = {"align_corners": corners, "half_pixel_centers": centres}, fe.Graph()
    x = graph.input("x", ("batch", "height", "width", 3), "uint8")
    graph.output("last", layers.resize(x, (9, 4), **ours))
    first = layers.transpose(x, (0, 3, 1, 2))
    graph.output("first", layers.resize(first, (9, 4), layout="NCHW", **ours))
    model = engine.load(graph, fallback=False)
    table = options("ResizeBilinear", alignCorners=corners, halfPixelCenters=centres)
    for shape in [(2, 5, 6, 3), (1, 40, 1, 3)]:
        outputs = model.run(data := pixels(shape, "uint8"))
        exact = resized("RESIZE_BILINEAR", table, data)
        assert_nearest(outputs["last"], exact, "uint8")
        assert_nearest(outputs["first"].transpose(0, 2, 3, 1), exact, "uint8")


def test_one_mask_gives_one_number_of_rows(engine):
    graph = fe.Graph()
    x, mask = graph.input("x", ("a", "b", 2)), graph.input("mask", ("c", "d"), "bool")
    one, other = layers.compress(x, mask), layers.compress(-x, mask)
    assert one.shape == other.shape
    graph.output("y", one - other)
    model, data = engine.load(graph), ramp(2, 3, 2)
    for chosen in (data[..., 0] > 0, np.zeros((2, 3), bool), np.ones((2, 3), bool)):
        found = model.run({"x": data, "mask": chosen})["y"]
        np.testing.assert_array_equal(found, 2 * data[chosen], strict=True)
    with pytest.raises(fe.InputError):
        model.run({"x": data, "mask": np.ones((3, 2), bool)})


def test_slices_with_bounds_from_data(engine):
    graph = fe.Graph()
    x = graph.input("x", ("rows", 6))
    begin, size = (graph.input(name, [2], "int32") for name in ("begin", "size"))
    graph.output("vectors", layers.slice(x, begin, size))
    graph.output("scalar", layers.slice(x, (0, layers.reduce_max(begin, 0)), (-1, 2)))
    assert graph.outputs["scalar"].shape == ("rows", 2)
    model, data = engine.load(graph), ramp(4, 6)
    for (a, b), (m, n) in [((1, 2), (2, 3)), ((0, 4), (-1, -1)), ((3, 0), (0, 6))]:
        outputs = model.run({"x": data, "begin": [a, b], "size": [m, n]})
        rows, columns = (slice(s, None if k == -1 else s + k) for s, k in ((a, m), (b, n)))
        np.testing.assert_array_equal(outputs["vectors"], data[rows, columns], strict=True)
        np.testing.assert_array_equal(outputs["scalar"], data[:, max(a, b) :][:, :2], strict=True)
    for bad in [{"begin": [-1, 0]}, {"begin": [3, 0], "size": [2, 1]}, {"size": [1, -2]}]:
        with pytest.raises(fe.InputError):
            model.run({"x": data, "begin": [0, 0], "size": [1, 1]} | bad)


def test_the_smallest_along_an_axis_with_ties(engine):
    graph, data = fe.Graph(), pixels((30, 3), "uint8") // 64
    values, places = layers.top_k(graph.input("x", ("n", 3), "uint8"), 9, 0, largest=False)
    graph.output("values", values)
    graph.output("places", places)
    outputs = engine.load(graph).run(data)
    np.testing.assert_array_equal(outputs["values"], np.sort(data, 0)[:9], strict=True)
    np.testing.assert_array_equal(outputs["places"], data.argsort(0, stable=True)[:9], strict=True)


def test_suppression_of_any_number_of_boxes(engine):
    graph = fe.Graph()
    boxes, scores = graph.input("boxes", ("n", 4)), graph.input("scores", ["n"])
    graph.output("kept", layers.non_max_suppression(boxes, scores, 10, score_threshold=0.25))
    model = engine.load(graph)
    data = np.float32([[0, 0, 1, 1], [1, 1, 0, 0.1], [2, 2, 3, 3], [5, 5, 6, 6]])
    for count, kept in [(4, [1, 2]), (1, [0]), (0, [])]:
        feed = {"boxes": data[:count], "scores": [0.5, 0.9, 0.3, 0.25][:count]}
        assert model.run(feed)["kept"].tolist() == kept


def test_the_faint_bins_of_a_steady_signal_keep_their_phase(engine):
    """They hold only the window's rounding errors, but a vocoder divides by them."""
    graph, window = fe.Graph(), scipy.signal.get_window("hann", 20).astype("float32")
    graph.output("y", layers.stft(graph.input("x", [200, 20]), 20, 5, window=window))
    levels = np.linspace(0.01, 1, 200, dtype="float32")[:, None]
    real = engine.load(graph).run(levels.repeat(20, 1))["y"][:, 0, :, 0]
    np.testing.assert_allclose(real, levels * np.fft.rfft(window.astype(float)).real, 1e-5)


@pytest.mark.parametrize("scale, normalize", [("htk", False), ("slaney", True)])
def test_a_mel_spectrogram_of_any_length(engine, scale, normalize):
    audio_utils = pytest.importorskip("transformers.audio_utils")
    norm = "slaney" if normalize else None
    filters = audio_utils.mel_filter_bank(201, 40, 20, 7600, 16000, norm, scale)
    graph, window = fe.Graph(), scipy.signal.get_window("hamming", 400)
    spectra = layers.stft(graph.input("x", ["samples"]), 400, 160, window=window)
    power = layers.reduce_sum(layers.square(spectra), -1)
    bands = layers.mel_filterbank(
        power, 40, 16000, low=20, high=7600, scale=scale, normalize=normalize
    )
    graph.output("y", bands)
    model = engine.load(graph)
    for length in (400, 1999):
        x = np.random.default_rng(0).standard_normal(length, "float32")
        plain = {"power": 2, "center": False, "mel_filters": filters}
        expected = audio_utils.spectrogram(x, window, 400, 160, **plain).T
        np.testing.assert_allclose(model.run(x)["y"], expected, 1e-4)
    for length, problem in ((399, "399 samples are fewer than the 400"), (10, "stft.*negative")):
        with pytest.raises(fe.InputError, match=problem):
            model.run(x[:length])


@pytest.mark.parametrize(
    "add, message",
    [
        (lambda x, b: layers.crop_and_resize(x, b, (2, 2)), "box_indices must give"),
        (lambda x, b: layers.crop_and_resize(x, layers.expand_dims(b, 0), (2, 2)), r"\(boxes, 4\)"),
        (lambda x, b: layers.resize(layers.cast(x, "int32"), (2, 2)), "8 or 16 bits"),
        (lambda x, b: layers.compress(b, b), "must be bool"),
        (lambda x, b: layers.compress(x, b > 0), "shape of the first axes"),
        (lambda x, b: layers.top_k(b, 5), "cannot pick 5 of 4"),
        (lambda x, b: layers.top_k(b, -1), "negative"),
        (lambda x, b: layers.non_max_suppression(b, b, 3), r"the scores \(boxes,\)"),
        (lambda x, b: layers.slice(b, b, (1, 1)), "2 plain integers"),
        (lambda x, b: layers.stft(b, 8, 2), "fewer than the 8 samples"),
        (lambda x, b: layers.mel_filterbank(b, 2, 8000, high=5000), "sample_rate / 2"),
    ],
)
def test_a_mistake_is_named(add, message):
    graph = fe.Graph()
    with pytest.raises(fe.ModelError, match=message):
        add(graph.input("x", (2, 5, 5, 3), "uint8"), graph.input("boxes", (3, 4)))
