import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from flowengine import comparing, passes
from flowengine.cli.app import main
from flowengine.devices.cpu.jit import InstructionSet
from flowengine.devices.kernels import functions
from tests.support.nets import Net, assert_matches, chain, peer


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in a folder that holds one.onnx and two.onnx."""
    monkeypatch.chdir(tmp_path)
    onnx.save(chain()[0], "one.onnx")
    net = Net()
    a, b = net.input([("n", 2), ("m", 3)], name="a"), net.input([("m", 3)], name="b")
    onnx.save(net.model(net.Add(a, b, name="sum\x1b[2J")), "two.onnx")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["flowengine", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_run_reads_npy_and_writes_npz(command):
    source, feed = chain()
    np.save("x.npy", feed["x"])
    Path("link.npz").symlink_to("out.npz")
    code, text = command("run one.onnx -i x.npy -o link.npz --devices cpu")
    assert code == 0 and "2 on cpu" in text and "random" not in text
    assert_matches(dict(np.load("out.npz")), peer(source, feed))


@pytest.mark.parametrize("inputs", ["-i both.npz", "-i a=both.npz -i b=b.npy"])
def test_run_reads_named_inputs(command, inputs):
    np.savez("both.npz", a=np.ones((1, 2), "f"), b=np.float32([1, 5]))
    np.save("b.npy", np.float32([1, 5]))
    code, text = command(f"run two.onnx {inputs}")
    assert code == 0
    assert r"sum\x1b[2J:0: float32(1, 2), min 2, mean 4, max 6 at (0, 1)" in text


def test_run_makes_seeded_inputs_and_says_so(command):
    code, text = command("run two.onnx --shape a=4x7")
    assert code == 0 and "random inputs from seed 0" in text and "b: float32(7)" in text
    assert command("run two.onnx --shape a=4x7")[1] == text
    assert command("run two.onnx --shape a=4x7 --seed 1")[1].splitlines()[-1] not in text


@pytest.mark.parametrize(
    "line, words",
    [
        ("run absent.onnx", "No such file"),
        ("run x.npy", "not an ONNX or TFLite model"),
        ("run one.onnx -i absent.npy", "cannot read 'absent.npy'"),
        ("run one.onnx -i one.onnx", "is no NumPy file"),
        ("run one.onnx -i x.npy --mean 3", "are for pictures"),
        ("run one.onnx --white 4095", "are for pictures"),
        ("run one.onnx --white 0", "above 0"),
        ("run one.onnx --std 0", "must not be 0"),
        ("run one.onnx --labels absent.txt", "cannot read 'absent.txt'"),
        ("run one.onnx -i pickled.npy", "not a whole .npy or .npz"),
        ("run one.onnx -i x.npy", "must have dtype float32, got float64"),
        ("run one.onnx -i x.npy -i x.npy", "given twice"),
        ("run two.onnx -i x.npy", "as NAME=FILE"),
        ("run two.onnx -i c=x.npy", "no input 'c'"),
        ("run one.onnx --shape 3by4", "a shape must look like"),
        ("run one.onnx --shape 99999999999999x16", "does not fit in memory"),
        ("run one.onnx --devices tpu", "unknown device 'tpu'"),
        ("run one.onnx -o absent/out.npz", "cannot write"),
    ],
)
def test_a_mistake_gets_a_short_message(command, line, words):
    np.save("x.npy", np.zeros((1, 16)))
    np.save("pickled.npy", np.array([None]), allow_pickle=True)
    code, text = command(line)
    assert code == 1 and words in text


def test_bench(command, opencl):
    code, text = command("bench one.onnx --seconds 0.02 --threads 1 --devices cpu,opencl")
    heading, *rows, latency, throughput = text.splitlines()[2:]
    names = ["cpu alone", "opencl alone", "auto", "latency", "pipeline", "replicas"]
    assert code == 0 and [row.split("  ")[0] for row in rows] == names
    assert all(word in heading for word in ("p50", "p99", "requests/s", "peak memory"))
    rates = {name: float(re.split(r"  +", row)[5]) for name, row in zip(names, rows, strict=True)}
    assert rates[throughput.rpartition("with ")[2]] == max(rates.values())
    assert latency.startswith("Latency: ") and "kB on opencl" in rows[1]


def test_inspect(command):
    code, text = command("inspect two.onnx --shape a=4x7 --dot a.dot --html a.html --trace a.json")
    assert code == 0 and "(measured)" in text and r"sum\x1b[2J" in text and "\x1b" not in text
    assert "digraph" in Path("a.dot").read_text() and "12 requests took" in Path(
        "a.html"
    ).read_text("utf-8")
    assert json.loads(Path("a.json").read_text())["traceEvents"]
    plan = json.loads(command("inspect one.onnx --json --shape 3x16 --devices cpu")[1])
    assert plan["inputs"] == [{"name": "x", "dtype": "float32", "shape": [3, 16]}]
    assert plan["weights"] == {"cpu": 16 * 16 * 4}
    assert "cannot write" in command("inspect one.onnx --dot absent/a.dot")[1]


@pytest.mark.parametrize("devices", ["cpu", "cpu,reference"])
def test_compare_finds_nothing_or_the_first_nan(command, devices):
    code, text = command(f"compare one.onnx --devices {devices}")
    assert code == 0 and "No difference" in text
    net = Net()
    y = net.Softmax(net.Log(net.Softmax(net.input([4, 4])), name="fine"))
    spoilt = net.Sqrt(net.Transpose(net.Neg(y)), name="root")
    onnx.save(net.model(net.Less(net.ReduceSum(spoilt), 0.0)), "nan.onnx")
    code, text = command(f"compare nan.onnx --devices {devices}")
    # Two devices compare the optimised graph, in which the sum has absorbed the root.
    count = 16 if devices == "cpu" else 1
    assert code == 1 and "'root" in text and f"NaN are {count} on" in text


def test_compare_finds_a_wrong_kernel_and_a_wrong_pass(command, monkeypatch, tmp_path):
    net = Net()
    y = net.Erf(net.MatMul(net.Softmax(net.input([4, 8])), net.weights(8, 8)), name="suspect")
    onnx.save(net.model(net.Neg(net.Softmax(net.Transpose(y)))), "model.onnx")
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path / "with a fault"))
    with monkeypatch.context() as patch:
        patch.setitem(functions._COMPOSED, "erf", lambda x: x)
        code, text = command("compare model.onnx --devices reference,cpu")
    assert code == 1 and "workload 'matmul1' (matmul)" in text and "reference has" in text

    def losing_epilogues(graph):
        for workload in graph.workloads:
            if workload.op.name == "matmul":
                workload.op = replace(workload.op, epilogue=None)

    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, losing_epilogues))
    code, text = command("compare model.onnx --devices reference")
    assert code == 1 and "node 'suspect'" in text and "the optimised one" in text


@pytest.mark.parametrize("precision", ["fast", "fp16"])
def test_compare_names_the_workload_at_which_a_precision_loses_most(
    command, monkeypatch, precision
):
    monkeypatch.setenv("FLOWENGINE_MAX_CPU_ISA", "avx2")
    net = Net()
    y = net.Softmax(net.MatMul(net.input([4, 96]), net.weights(96, 96) / 100, name="harmless"))
    weights = net.weights(96, 96) + 300  # which cancels, since each row of the Softmax sums to 1
    y = net.Sub(net.MatMul(y, weights, name="cancelling"), 300.0)
    onnx.save(net.model(net.Softmax(y)), "model.onnx")
    code, text = command(f"compare model.onnx --precision {precision} --tolerance 1e-4")
    if precision == "fast" and not InstructionSet.of_host().target.gains_from_int16:
        assert code == 0 and "gives the exact results" in text
        return
    assert code == 1 and "over the tolerance" in text
    assert re.findall(r"at workload '(\w+)'", text)[0] == "cancelling" and "'harmless'" in text
    assert command(f"compare model.onnx --precision {precision} --tolerance 0.5")[0] == 0


def test_compare_counts_the_labels_that_a_precision_changes(command):
    net = Net()
    weights = np.zeros((2, 1000), "float32")
    weights[:, -2:] = [[1, 1.0001], [2, 1]]  # in float16, the first row's classes tie
    scores = net.MatMul(net.input([4, 2], values=[[1, 0], [0, 1], [0, 1], [0, 1]]), weights)
    onnx.save(net.model(net.ArgMax(scores, axis=1)), "model.onnx")
    np.savez("input.npz", **net.feed)
    code, text = command("compare model.onnx --precision fp16 -i input.npz")
    assert code == 1 and "2.5e-01 of its elements differ" in text


def test_compare_does_not_blame_a_slice_for_a_products_error(command):
    net = Net()
    weights = net.weights(96, 96) * np.float32([1e-6] * 48 + [1] * 48)  # half are subnormal halves
    y = net.MatMul(net.input([4, 96]), weights, name="product")
    onnx.save(net.model(net.Slice(y, [0], [48], [1])), "model.onnx")
    _, text = command("compare model.onnx --precision fp16")
    assert re.findall(r"at workload '(\w+)'", text) == ["product"]


def test_compare_says_when_a_precision_changes_nothing_or_cannot_be_compared(command):
    code, text = command("compare one.onnx --precision fast --devices reference")
    assert code == 0 and "gives the exact results" in text
    assert "one device" in command("compare one.onnx --precision fast --devices cpu,reference")[1]
    assert "is not one of" in command("compare one.onnx --precision quick")[1]


def test_compare_does_not_blame_a_precision_for_random_numbers(command):
    for name, scale in (("noisy", 1.0), ("quiet", 0.0)):
        net = Net()
        x = net.MatMul(net.input([4, 96]), net.weights(96, 96), name="product")
        noise = net.Mul(net.RandomNormalLike(x, name="noise"), scale)
        onnx.save(net.model(net.Add(net.Softmax(x), noise)), f"{name}.onnx")
    code, text = command("compare noisy.onnx --precision fp16")
    assert code != 0 and "two exact runs differ" in text
    text = command("compare quiet.onnx --precision fp16")[1]
    assert "workload 'product'" in text and "'noise" not in text


def test_devices(command, opencl):
    code, text = command("devices")
    assert code == 0
    assert [line.split()[0] for line in text.splitlines()] == ["cpu", *opencl, "reference"]


def test_without_an_opencl_driver(command, tmp_path):
    # The loader is pointed at a driver that does not exist.
    hidden = dict.fromkeys(["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"], str(tmp_path / "none.icd"))

    def run(line):
        arguments = [sys.executable, "-m", "flowengine", *line.split()]
        return subprocess.run(arguments, env=os.environ | hidden, capture_output=True, text=True)

    assert "2 on cpu" in run("run one.onnx").stdout
    refused = run("run one.onnx --devices opencl")
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert "pyopencl[pocl]" in refused.stderr and "pocl-opencl-icd" in refused.stderr
    assert "no OpenCL device was found" in run("devices").stdout


@pytest.mark.parametrize(
    "shape, dtype, options, expected",
    [
        ([1, 3, 2, 2], "float32", "--mean 5,0,0 --std 10", [25, 5.1, 0]),
        ([1, ("h", 1), ("w", 1), 3], "float32", "", [1, -0.6, -1]),
        ([1, 2, 2, 3], "uint8", "", [255, 51, 0]),
        ([1, 2, 2, 3], "int8", "", [127, -77, -128]),
    ],
)
def test_run_takes_a_picture(command, shape, dtype, options, expected):
    Image.new("RGBA", (7, 5), (255, 51, 0, 255)).save("picture", "PNG")
    net = Net()
    onnx.save(net.model(net.Identity(net.input(shape, dtype), name="y")), "model.onnx")
    assert command(f"run model.onnx -i picture -o out.npz {options}")[0] == 0
    result = np.load("out.npz")["y:0"]
    pixels = result.transpose(0, 2, 3, 1) if shape[1] == 3 else result
    assert pixels.shape == ((1, 2, 2, 3) if shape[2] == 2 else (1, 5, 7, 3))
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, pixels.shape), atol=1e-6)


def test_run_takes_the_level_of_white(command):
    Image.fromarray(np.uint16([[0, 819, 4095]])).save("picture.tif")
    net = Net()
    onnx.save(net.model(net.Identity(net.input([1, 1, 3]), name="y")), "model.onnx")
    code, text = command("run model.onnx -i picture.tif")
    assert code == 1 and "--white" in text
    assert command("run model.onnx -i picture.tif --white 4095 -o out.npz")[0] == 0
    np.testing.assert_allclose(np.load("out.npz")["y:0"], [[[-1, -0.6, 1]]], atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "zero\ncafé\ntwo\n",
        "\ufeffzero\r\ncafé\r\ntwo\r\n\r\n",
        "café\ntwo",
        "none\nzero\ncafé\ntwo",
    ],
)
def test_run_names_the_top_classes(command, text):
    Path("labels.txt").write_bytes(text.encode())
    net = Net()
    onnx.save(net.model(net.Neg(net.input([1, 3]))), "model.onnx")
    np.save("x.npy", np.float32([[3, 1, 2]]))
    code, printed = command("run model.onnx -i x.npy --labels labels.txt")
    assert code == 0
    assert [line.split() for line in printed.splitlines()[-3:-1]] == [
        ["1", "-1", "café"],
        ["2", "-2", "two"],
    ]
    assert "each of the" in command("run one.onnx --labels labels.txt")[1]


@pytest.mark.parametrize("name", ["mobilenet_v1_025_224_f32", "mobilenet_v2_224_int8"])
def test_run_sees_a_cat(command, model_folder, name):
    Path("models").symlink_to(model_folder)
    options = "-i models/pictures/chelsea.png --labels models/pictures/imagenet_labels.txt"
    code, text = command(f"run models/{name}.tflite {options}")
    assert code == 0 and text.splitlines()[-5].endswith("Egyptian cat")


def test_compare_says_what_it_did_not_check_and_sees_folded_outputs(command):
    net = Net()
    onnx.save(net.model(net.Softmax(net.input([2, 3], "float64"))), "wide.onnx")
    assert "cpu has no kernel for 1 of" in command("compare wide.onnx --devices cpu,reference")[1]
    onnx.save(net.model(net.Log([-1.0, 2.0])), "folded.onnx")
    assert "NaN are 1 on cpu" in command("compare folded.onnx --devices cpu,reference")[1]
    assert "two different ones" in command("compare wide.onnx --devices cpu,cpu")[1]


@pytest.mark.parametrize(
    "a, b, dtype, tolerance, words",
    [
        ([1, 2, -3e38], [1, 2.5, -3e38], "float32", 1e-3, "at (1,) a has 2.0, and b 2.5"),
        ([0, 2, -1e4, np.inf], [1e-3, 2, -10001, np.inf], "float32", 1e-3, None),
        ([1, np.inf], [1, 5], "float32", 1e-3, "a has inf"),
        ([12345678], [12345679], "int32", 1e-3, "a has 12345678, and b 12345679"),
        ([0, 1], [1, 0], "uint8", 1e-3, None),
        ([0, 1], [1, 0], "uint8", 0, "2 of its 2"),
        (True, False, "bool", 1e-3, "a has True"),
        (1, 2, "float32", 1e-3, "at () a has 1.0"),
    ],
)
def test_what_counts_as_a_difference(a, b, dtype, tolerance, words):
    problem = comparing._problem({"a": np.array(a, dtype), "b": np.array(b, dtype)}, tolerance)
    assert words in problem if words else problem is None
