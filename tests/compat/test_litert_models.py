"""One script for LiteRT's `Interpreter`, on the public models."""

import platform

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

from flowengine.compat import litert as ours
from tests.importers.test_tflite import CLASSIFIERS, FLOAT_MODELS
from tests.support.litert_scripts import assert_same, assert_script_agrees, invoke, noise

DETECTOR = "ssd_mobilenet_v1_uint8"
STREAMING = ["dtln_int8", "keyword_svdf", "wake_word_int8"]
# LiteRT's own sets of kernels differ by up to 5 steps in the classifiers' 8-bit scores. They agree
# on int16 ones, where all of them round each layer's multiplier to 16 bits.
SCORE_STEPS = 8
HYBRID_ERROR = 0.02  # LiteRT quantizes the activations, and its sets of kernels differ by 0.08


def script(module, path):
    """Gives all that it sees of the model, and then the outputs of each run."""
    interpreter = module.Interpreter(model_path=str(path))
    subgraphs = range(interpreter.num_subgraphs())
    details = [interpreter.get_signature_list(), *map(interpreter.get_tensor_details, subgraphs)]
    interpreter.allocate_tensors()
    details += [inputs := interpreter.get_input_details(), interpreter.get_output_details()]
    [sample] = np.load(path.with_suffix(".npz")).values()
    runs = [invoke(interpreter, sample)]
    if path.stem in [*STREAMING, "mnist_lstm_f32"]:
        runs += [invoke(interpreter, noise(inputs[0], seed)) for seed in range(20)]
        interpreter.reset_all_variables()
        runs += [invoke(interpreter, sample) for _ in range(2)]
    for key, names in interpreter.get_signature_list().items():
        interpreter.reset_all_variables()
        runner = interpreter.get_signature_runner(key)
        details += [runner.get_input_details(), runner.get_output_details()]
        runs.append(list(runner(**{names["inputs"][0]: sample}).values()))
    return details, runs


def with_plain_kernels(path):
    kernels = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    return invoke(interpreter, *np.load(path.with_suffix(".npz")).values())


def assert_same_detections(found, default, plain):
    """A few steps in the scores change the detections' order, and which of them make the last
    places, between LiteRT's two sets of kernels too. So each detection must be one that either set
    finds, and none that both find may be missing.
    """

    def matched(outputs, others):
        """For each detection, whether the others have its box, class and score."""
        a, b = (np.dstack(each[:3])[0] for each in (outputs, others))
        return (np.abs(a[:, None] - b) <= [0.01] * 4 + [0, 3 / 256]).all(-1).any(-1)

    assert (matched(found, default) | matched(found, plain)).all()
    agreed = matched(default, plain)
    assert agreed.sum() >= 8 and matched(default, found)[agreed].all()
    assert (np.diff(found[2]) <= 0).all() and found[3] == default[3]


@pytest.mark.parametrize("name", [*FLOAT_MODELS, *CLASSIFIERS, DETECTOR, *STREAMING])
def test_a_public_model(model_folder, name):
    path = model_folder / f"{name}.tflite"
    (details, runs), (their_details, their_runs) = script(ours, path), script(litert, path)
    assert_same(details, their_details, tolerance=0)
    for outputs, expected in zip(runs, their_runs, strict=True):
        assert [(y.dtype, y.shape) for y in outputs] == [(y.dtype, y.shape) for y in expected]
        if name in FLOAT_MODELS:
            assert_same(outputs, expected, 1e-4)
        elif name in CLASSIFIERS:
            assert outputs[0].argmax() == expected[0].argmax() == CLASSIFIERS[name]
            error = HYBRID_ERROR if expected[0].dtype.kind == "f" else SCORE_STEPS
            np.testing.assert_allclose(outputs[0].astype(float), expected[0], rtol=0, atol=error)
        elif name in STREAMING:
            steps = 0 if platform.machine() == "x86_64" else 4
            np.testing.assert_allclose(outputs[0].astype(float), expected[0], rtol=0, atol=steps)
        else:
            assert_same_detections(outputs, expected, with_plain_kernels(path))


@pytest.mark.parametrize("name", ["mobilenet_v1_025_224_f32", "resnet8_cifar_f32"])
def test_a_larger_batch(model_folder, name):
    """The first file calls its batch fixed."""
    [sample] = np.load(model_folder / f"{name}.npz").values()
    batch = np.concatenate([sample, sample[:, ::-1], sample / 2])

    def script(module):
        interpreter = module.Interpreter(str(model_folder / f"{name}.tflite"))
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], batch.shape)
        interpreter.allocate_tensors()
        yield interpreter.get_input_details(), interpreter.get_output_details()
        yield invoke(interpreter, batch)

    assert_script_agrees(script, 1e-4)


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_every_intermediate_tensor(model_folder):
    [sample] = np.load(model_folder / "resnet8_cifar_f32.npz").values()

    def script(module):
        path = str(model_folder / "resnet8_cifar_f32.tflite")
        interpreter = module.Interpreter(path, experimental_preserve_all_tensors=True)
        tensors = interpreter.get_tensor_details()  # before LiteRT adds its kernels' scratch ones
        interpreter.allocate_tensors()
        invoke(interpreter, sample)
        yield [interpreter.get_tensor(each["index"]) for each in tensors]

    assert_script_agrees(script, 1e-4)
