"""Libraries that are built on ONNX Runtime give its results with only `install()` added.

`make test-clients` runs these, in an environment that has the libraries and lacks onnxruntime.
"""

import importlib.util

import numpy as np
import pytest

from benchmarks import clients


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        with clients.process_on("flowengine") as ours, clients.process_on("onnxruntime") as theirs:
            yield ours, theirs


def session_module():
    import onnxruntime

    return onnxruntime.InferenceSession.__module__.partition(".")[0]


def test_each_process_has_its_own_engine_and_onnxruntime_is_not_installed(processes):
    assert importlib.util.find_spec("onnxruntime") is None
    found = [process.submit(session_module).result() for process in processes]
    assert found == ["flowengine", "onnxruntime"]


@pytest.mark.parametrize("case", clients.CASES)
def test_a_library_gives_onnx_runtimes_results(processes, case):
    ours, theirs = (process.submit(clients.result_of, case).result() for process in processes)
    if case.startswith("text_generation"):
        np.testing.assert_array_equal(ours[0], theirs[0], strict=True)
        np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3, strict=True)  # of up to about 30
    else:
        np.testing.assert_allclose(ours, theirs, atol=2e-5, strict=True)


def quantize(folder):
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    quantizer = ORTQuantizer.from_pretrained(clients.minilm())
    quantizer.quantize(AutoQuantizationConfig.avx2(is_static=False), folder)


def test_optimums_quantizer_says_what_is_missing(processes, tmp_path):
    with pytest.raises(Exception, match="ONNXQuantizer needs ONNX Runtime's tools"):
        processes[0].submit(quantize, tmp_path).result()
    assert not list(tmp_path.iterdir())
