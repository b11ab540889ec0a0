"""The opencl device's failures, caches, tuner and queues, and the GEMM benchmark's shapes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pyopencl as cl
import pytest

import flowengine as fe
from benchmarks import clblast, gemm
from flowengine import layers
from flowengine.cli.tuning import tune_model
from flowengine.devices import cache
from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.opencl import compiler, platforms, tuner
from tests.support.drivers import act_as
from tests.support.nets import Net, assert_matches, chain, peer, wait_until


@pytest.fixture
def fresh(opencl, tmp_path):
    with fe.Engine(["opencl"], discrete=["opencl"], cache_dir=tmp_path) as engine:
        yield engine


def test_a_failed_build_has_the_compilers_words(fresh, monkeypatch):
    source, feed = chain()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "PREAMBLE", "#error no such luck\n")
        with pytest.raises(fe.DeviceError, match=r"(?s)opencl: .*BUILD_PROGRAM_FAILURE.*such luck"):
            fresh.load(source)
    assert fresh.device("opencl").memory().in_use == 0
    assert_matches(fresh.load(source).run(feed), peer(source, feed))


def test_a_failed_allocation_has_the_drivers_words(fresh):
    device = fresh.device("opencl")
    with pytest.raises(fe.OutOfMemoryError, match="the limit is"):
        device.allocate(device._memory.largest + 1, "uint8")
    device._memory.largest = device._memory.capacity = sys.maxsize  # so that the driver is asked
    with pytest.raises(fe.DeviceError, match=r"opencl: .*INVALID_BUFFER_SIZE"):
        device.allocate(2**50, "uint8")
    assert device.memory().in_use == 0


def test_weights_are_split_over_buffers_that_the_device_allows(fresh):
    net = Net()
    x = net.input([1, 64])
    for _ in range(3):
        x = net.MatMul(x, net.weights(64, 64))
    fresh.device("opencl")._memory.largest = 20_000
    assert_matches(fresh.load(net.model(x)).run(net.feed), peer(net.model(x), net.feed))


@pytest.mark.parametrize("call", ["enqueue_nd_range_kernel", "enqueue_copy"])
def test_a_command_that_dies_fails_its_request_alone(fresh, monkeypatch, call):
    """The first command ends in an error, as they do on a lost device. The others succeed."""
    source, feed = chain(3)
    model, enqueue = fresh.load(source), getattr(cl, call)

    def dying(queue, *arguments, **options):
        monkeypatch.setattr(cl, call, enqueue)
        event = cl.UserEvent(queue.context)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        return event

    in_use = fresh.device("opencl").memory().in_use
    monkeypatch.setattr(cl, call, dying)
    with pytest.raises(fe.DeviceError, match=r"opencl: clWaitForEvents failed"):
        model.run(feed)
    assert fresh.device("opencl").memory().in_use == in_use
    assert_matches(model.run(feed), peer(source, feed))


def test_bad_indices_are_reported_and_never_followed(fresh):
    graph = fe.Graph()
    x, picks = graph.input("x", (5, 9)), graph.input("picks", (6, 1), "int64")
    graph.output("rows", layers.gather(x, picks))
    graph.output("nd", layers.gather_nd(x, picks))
    model, values = fresh.load(graph, fallback=False), np.ones((5, 9), "float32")
    with pytest.raises(fe.InputError, match=r"index -?\d+ is out of range"):
        model.run({"x": values, "picks": [[0], [5], [-6], [2**40], [-(2**63)], [2**63 - 1]]})
    assert model.run({"x": values, "picks": [[4]] * 6})["nd"].sum() == 54


@pytest.mark.parametrize("keeps_source", [True, False])
def test_programs_are_cached_and_damage_is_mended(opencl, tmp_path, monkeypatch, keeps_source):
    source, feed = chain()
    printed, print_kernel = [], compiler.print_kernel
    monkeypatch.setattr(compiler, "is_pocl", lambda device: keeps_source)
    monkeypatch.setattr(compiler, "print_kernel", lambda *a: printed.append(a) or print_kernel(*a))

    def builds():
        printed.clear()
        with fe.Engine(["opencl"], cache_dir=tmp_path) as engine:
            assert_matches(engine.load(source).run(feed), peer(source, feed))
        return bool(printed)

    assert builds() and not builds()
    [entry] = (tmp_path / "opencl").iterdir()
    good = entry.read_bytes()
    for damaged in (b"", good[: len(good) // 2], good[:-9] + b"x" + good[-8:]):
        entry.write_bytes(damaged)
        assert builds() and not builds()
    monkeypatch.setattr(cache, "version", lambda: "another")
    assert builds()


def test_transfers_go_on_while_the_compute_queue_is_busy(fresh):
    source, feed = chain()
    model, device, queue = (
        fresh.load(source),
        fresh.device("opencl"),
        fresh._runtime.devices[0].queue.native,
    )
    long_kernel = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[long_kernel])
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(model.run, feed)
            wait_until(lambda: device.memory().bytes_copied)
            second = pool.submit(model.run, feed)
            wait_until(lambda: device.memory().bytes_copied == 2 * feed["x"].nbytes)
            np.testing.assert_array_equal(device.import_tensor(feed["x"]).numpy(), feed["x"])
            assert not first.done()
        finally:
            long_kernel.set_status(cl.command_execution_status.COMPLETE)
    assert_matches(second.result(), peer(source, feed))


@pytest.fixture
def tunable(opencl, tmp_path, monkeypatch):
    """A model's path, and a function that runs it and says which tiles it was given."""
    source, feed = chain(2, width=24, rows=40)
    onnx.save(source, tmp_path / "model.onnx")
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))

    build, built = compiler.Compiler.build, []
    monkeypatch.setattr(compiler.Compiler, "build", lambda *a: built.append(a[1]) or build(*a))

    def tiles():
        with fe.Engine(["opencl"]) as engine:
            assert_matches(engine.load(source).run(feed), peer(source, feed))
        return {str(each.kernel.tile) for each in built[-1] if isinstance(each.kernel, Gemm)}

    return tmp_path / "model.onnx", tiles


def test_the_tuner_stores_the_last_winner_that_is_right(tunable, monkeypatch):
    path, tiles = tunable
    [default], tried, store = tiles(), [], Gemm._store

    def wrong_the_fourth_time(kernel, k, sums, *arguments):
        tried.append(str(kernel.tile))
        if len(tried) == 4:
            sums[0][0].set(sums[0][0].get() + 1)
        store(kernel, k, sums, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "version", lambda: "with a fault")
        patch.setattr(Gemm, "_store", wrong_the_fourth_time)
        patch.setattr(tuner, "_speedup", lambda old, new: 2.0)
        report = list(tune_model(path, "opencl", ["40x24"], "exact", 3))
    assert report[1].endswith(f"{tried[2]}: 2.00 times as fast as {default}")
    assert report[2] == f"  rejected {tried[3]}: its result is wrong"
    assert tiles() == {tried[2]} != {default}


@pytest.mark.parametrize(
    "text", ["", '{"version": 1, "til', "[1]", '{"version": 0, "tiles": {}}', '{"version": 1}']
)
def test_the_tune_command_and_a_damaged_file(tunable, text):
    path, tiles = tunable
    default = tiles()
    list(tune_model(path, "opencl", [], "exact", 1))
    [file] = path.parent.glob("opencl/tuning-*.json")
    contents = json.loads(file.read_text())
    file.write_text(json.dumps(contents | {"tiles": dict.fromkeys(contents["tiles"], "9x9x9")}))
    assert tiles() == default
    file.write_text(text)
    with pytest.warns(UserWarning, match="starts afresh"):
        assert tiles() == default
    assert not file.exists()


def test_the_tuner_on_a_rounding_epilogue_and_a_kernel_short_of_registers(tunable, monkeypatch):
    net, path = Net(), tunable[0]
    onnx.save(net.model(net.Floor(net.MatMul(net.input([256, 512]), net.weights(512, 256)))), path)
    act_as("discrete", monkeypatch)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 64)
    report = list(tune_model(path, "opencl", [], "exact", 1))
    assert "may have groups of only 64" in report[2] and report[3].startswith("Saved")


def test_the_tune_command_shows_progress(tunable):
    path, _ = tunable
    command = [sys.executable, "-m", "flowengine", "tune", path, "--candidates", "2"]
    run = subprocess.run([*command, "--precision", "fp16"], capture_output=True, text=True)
    assert "2/2" in run.stderr and "float16(1, rows, 24) over (24)" in run.stdout
    run = subprocess.run([*command, "--devices", "cpu"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (
        1,
        "InputError: only OpenCL devices are tuned, not 'cpu'\n",
    )


@pytest.mark.parametrize("dtype", gemm.TOLERANCES)
def test_every_gemm_shape(engine, dtype):
    shapes = gemm.read_shapes()
    factors = {(shape.alpha, shape.beta) for shape in shapes}
    models = {pair: gemm.load_gemm(engine, "m", "n", "k", *pair, dtype) for pair in factors}
    assert len(shapes) == 72
    for shape in shapes:
        operands = shape.operands(dtype)
        y = models[shape.alpha, shape.beta].run(operands)["y"]
        assert y.dtype == dtype and shape.error(y, operands) <= gemm.TOLERANCES[dtype]


def test_the_gemm_benchmark_runs(opencl, capsys):
    if not clblast.is_installed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("CLBlast is not installed")
    gemm.main(["--sets", "small", "--rounds", "1"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("small")


def test_a_cpu_driver_that_cannot_compile_is_named(opencl, monkeypatch):
    act_as("cpu", monkeypatch)
    monkeypatch.setattr(platforms, "_WIDTH_PROBE", "#error unknown target")
    with pytest.raises(fe.DeviceError, match=r"(?s)older than the CPU.*unknown target"):
        fe.Engine(["opencl"])
