"""Devices from other packages, in an engine."""

import ast
import gc
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowengine as fe
from flowengine.ops.control import all_workloads
from flowengine.testing import SimulatedDevice, check_device
from tests.api.test_cli import command  # noqa: F401
from tests.api.test_engine import engine_threads
from tests.cache.conftest import dense, output_of, python, saved, starts  # noqa: F401
from tests.devices.test_operators import FAMILIES, check
from tests.support.nets import Net, assert_matches, parsed, peer, plan_of
from tests.support.plugins import EXAMPLE, Oracle, ToyDevice, ToyMemory


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the example package."""
    folder = tmp_path_factory.mktemp("toy")
    source = shutil.copytree(EXAMPLE, folder / "source")
    options = "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"
    pip = [sys.executable, "-m", "pip", "install", *options, source]
    subprocess.run(pip, check=True, capture_output=True)
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.fixture
def declare(tmp_path, monkeypatch):
    """Installs a package that has only an entry point."""

    def declare(package, line):
        (info := tmp_path / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[flowengine.devices]\n{line}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return declare


def test_the_example_uses_only_public_names():
    nodes = list(ast.walk(ast.parse((EXAMPLE / "toy_device.py").read_text())))
    imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "flowengine" in line] == ["from flowengine import plugins"]
    used = [(ast.unparse(n.value), n.attr) for n in nodes if isinstance(n, ast.Attribute)]
    assert all(owner == "self" for owner, name in used if name.startswith("_"))


def test_the_installed_example_passes_its_checks(installed):
    check_device("toy")


def test_the_example_shares_a_real_model_with_cpu(installed, model_folder):
    path = model_folder / "ultraface_rfb320.onnx"
    feed = dict(np.load(path.with_suffix(".npz")))
    with fe.Engine(["toy", "cpu"]) as engine:
        model = engine.load(path, placement="ordered", fallback=False)
        with engine.trace() as trace:
            assert_matches(model.run(feed), expected := peer(path, feed), 1e-4)
        assert {span.device for span in trace.spans if span.kind == "compute"} == {"toy", "cpu"}
        assert "toy has no grouped convolutions" in str(plan_of(model, feed))
        for placement in "latency", "pipeline", "replicas":
            assert_matches(engine.load(path, placement=placement).run(feed), expected, 1e-4)


class Strict(Oracle):
    """It holds the engine to what the interface promises."""

    def compile(self, workload):
        kernel = super().compile(workload)
        constants = {n: x.read() for n, x in enumerate(workload.inputs) if x.is_constant}

        def checked(inputs, outputs):
            assert not self.memory or all(each.offset % 64 == 0 for each in (*inputs, *outputs))
            *arrays, y = map(self.memory.view if self.memory else np.asarray, [*inputs, *outputs])
            assert y.size and not any(np.shares_memory(x, y) for x in arrays)
            assert all(x.flags.c_contiguous for x in (*arrays, y))
            assert all(arrays[n].tobytes() == x.tobytes() for n, x in constants.items())
            kernel(inputs, outputs)

        return checked


@pytest.mark.parametrize("has_memory", [False, True])
def test_every_family_of_operators_keeps_the_promises(has_memory):
    device = Strict(ToyMemory() if has_memory else None)
    with fe.Engine([device, "reference"]) as engine:
        load = engine.load
        engine.load = lambda source, **options: load(source, **options | {"placement": "ordered"})
        for family in FAMILIES:
            check(family, engine)
    assert len(device.compiled) > 100
    assert not (has_memory and device.memory.blocks)


def test_handles_states_and_threads_on_a_device_with_its_own_memory():
    signature = "(float[1, 2] x, float[1, 2] old) => (float[1, 2] new, float[1, 2] y)"
    body = "p = MatMul(x, w)  new = Add(p, old)  y = MatMul(new, w)"
    source, x = parsed(signature, body, w=2 * np.eye(2, dtype="float32")), np.float32([[1, 2]])
    with fe.Engine([device := ToyDevice()]) as engine:
        model = engine.load(source, carry={"new": "old"}, fallback=False)
        state, handle = model.new_state(), engine.device("toy").import_tensor(x)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: model.run(handle, state=state), range(8)))
        y = model.run(handle, state=state, keep_on_device=True)["y"]
        assert y.device.name == "toy" and y.to("toy", copy=True).numpy().tolist() == [[36, 72]]
        with pytest.raises(fe.HandleError, match="cannot be exported"):
            y.export()
        with pytest.raises(fe.OutOfMemoryError, match="the toy has only"):
            engine.device("toy").allocate(2**30 + 1, "uint8")
        before = len(device.memory.blocks)
        model.close()
        gc.collect()
        assert len(device.memory.blocks) < before
    assert not device.memory.blocks


def attention():
    net = Net(23)
    y = net.Attention(*(net.input([1, 2, 9, 8]) for _ in range(3)), name="whole")
    return net.model(y), net.feed


def recurrence():
    net = Net()
    weights = net.weights(1, 24, 5), net.weights(1, 24, 6)
    y = net.LSTM(net.input([("time", 7), 1, 5]), *weights, hidden_size=6)
    return net.model(y), net.feed


@pytest.mark.parametrize("build", [attention, recurrence])
def test_beside_cpu_only_a_pin_splits_attention_or_a_loop(cpu, build):
    source, feed = build()

    def run_on(engine, **options):
        model = engine.load(source, placement="ordered", **options)
        assert_matches(model.run(feed), peer(source, feed))
        return [
            (w.name, w.op.name) for w in all_workloads(model._variants.routers[0].compiled.graph)
        ]

    with fe.Engine([Oracle(), "cpu"]) as engine:
        assert run_on(engine) == run_on(cpu)
        if build is attention:  # an LSTM has slices, which no plug-in is offered
            assert run_on(engine, pins={"whole": "oracle"}) != run_on(cpu)
    with fe.Engine([device := Oracle()]) as engine:
        assert run_on(engine) != run_on(cpu) and device.compiled


def test_a_freed_block_is_never_used_and_a_failed_free_stops_no_closing():
    memory, before = ToyMemory(), engine_threads()
    free = memory.free
    memory.free = lambda block: (free(block), 1 / 0)
    engine = fe.Engine([Oracle(memory), "cpu"], threads=2)
    first, second = (engine.device("oracle").allocate(4) for _ in range(2))
    with pytest.raises(fe.ClosedError), first.map(), second.map("r"):
        with pytest.raises(fe.DeviceError, match="failed to free its memory"):
            engine.close()
        assert not memory.blocks and engine_threads() <= before


def test_no_block_is_larger_than_the_largest():
    (memory := ToyMemory()).largest = 100
    with fe.Engine([Oracle(memory)]) as engine, pytest.raises(fe.OutOfMemoryError, match="is 100"):
        engine.device("oracle").allocate(101, "uint8")


def test_a_kernel_that_raises_fails_only_its_request():
    source, feed = dense()
    with fe.Engine([device := Oracle()]) as engine:
        model = engine.load(source)
        device.hook = lambda *_: 1 / 0
        with pytest.raises(fe.DeviceError, match="'oracle' failed to run 'y': ZeroDivisionError"):
            model.run(feed)
        del device.hook
        assert_matches(model.run(feed), peer(source, feed))


@pytest.mark.parametrize("has_memory", [False, True])
def test_a_model_comes_from_the_cache_until_the_version_changes(starts, tmp_path, has_memory):  # noqa: F811
    source, feed = dense()
    path = saved(tmp_path / "model.onnx", source)

    def hits(**members):
        vars(device := Strict(ToyMemory() if has_memory else None)).update(members)
        options = {"devices": [device, "cpu"]}
        outputs, is_hit = starts.run(path, feed, options, placement="ordered")
        assert_matches(outputs, peer(source, feed))
        assert device.compiled == ([] if "refusal" in members else ["y"])
        return is_hit

    assert [hits(), hits(), hits(version="2"), hits(version="2")] == [False, True, False, True]
    assert not hits(version=None) and not hits(version=None)
    assert not hits(refusal=lambda _: "no wish to")  # though its version is the same


def test_only_a_device_that_the_engine_opened_is_closed(declare, monkeypatch):
    closed = []
    monkeypatch.setattr(Oracle, "close", lambda self: closed.append(self))
    declare("maker", "oracle = tests.support.plugins:Oracle")
    fe.Engine([Oracle()]).close()
    assert not closed
    fe.Engine(["oracle"]).close()
    assert len(closed) == 1


@pytest.mark.parametrize(
    "line, words",
    [
        ("npu = missing_driver:Device", "'npu' failed to open from package maker: ModuleNotFound"),
        ("npu = tests.support.plugins:Nothing", "AttributeError"),
        ("npu = builtins:dict", "builtins:dict must make a plugins.Device"),
        ("npu = tests.support.plugins:Oracle", "its name is 'oracle', which is not its entry"),
    ],
)
def test_a_plug_in_that_cannot_be_opened_harms_no_other(installed, declare, command, line, words):  # noqa: F811
    declare("maker", line)
    with pytest.raises(fe.DeviceError, match=words):
        fe.Engine(["cpu", "npu"])
    fe.Engine(["toy", "cpu"]).close()
    code, listing = command("devices")
    assert code == 0 and words in listing and "npu        if named  cannot be used" in listing
    assert "toy        if named  An imaginary accelerator" in listing


def test_names_that_clash(installed, declare, command):  # noqa: F811
    with pytest.raises(fe.DeviceError, match=r"unknown device 'tyo'.*'toy'"):
        fe.Engine(["tyo"])
    for other in ToyDevice(), SimulatedDevice("toy", seconds=0):
        with pytest.raises(fe.InputError, match="a name of its own"):
            fe.Engine(["toy", other])
    declare("rival", "toy = tests.support.plugins:ToyDevice\ncpu = missing_driver:Device")
    with pytest.raises(fe.DeviceError, match="flowengine-toy-device and rival each provide"):
        fe.Engine(["toy"])
    fe.Engine(["cpu"]).close()
    assert "cpu (rival) if named  cannot be used: the name 'cpu' is" in command("devices")[1]


def test_an_engine_that_names_no_plug_in_looks_for_none(site):
    script = """
import sys; sys.path.append(sys.argv[1])
import flowengine as fe
fe.Engine(["cpu"]).device("cpu")
print(*(name for name in sys.modules if "plugins" in name or name == "toy_device"))
"""
    assert output_of(python(script, site)).split() == []
    assert "toy_device" in output_of(python(script.replace('"cpu"', '"toy"'), site))
