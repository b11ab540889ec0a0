"""A device that stops working while the engine is using it."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pyopencl as cl
import pytest
import trio

import flowengine as fe
from flowengine.devices.opencl.queue import ComputeQueue
from flowengine.devices.simulator.device import Simulator
from flowengine.serving import server
from flowengine.serving.limits import Limits
from flowengine.testing import SimulatedDevice
from tests.support.drivers import Fault, driver_error, own_warnings, prefer
from tests.support.nets import assert_matches, chain, parsed, peer, plan_of, wait_until
from tests.support.plugins import Oracle, ToyMemory
from tests.support.serving import Server
from tests.support.virtual import X, computing, drain, line

SOURCE, FEED = chain(4, width=256, rows=128)
EXPECTED = peer(SOURCE, FEED)
LOST = "opencl has stopped working"


@pytest.fixture(params=[["opencl"], []], ids=["discrete", "shared"])
def engine(opencl, request, monkeypatch):
    prefer(monkeypatch, "opencl")
    with fe.Engine(["cpu", "opencl"], threads=2, discrete=request.param) as engine:
        yield engine


def on_opencl(engine, **options):
    model = engine.load(SOURCE, **options)
    assert "opencl" in {workload["device"] for workload in plan_of(model, FEED)["workloads"]}
    assert_matches(model.run(FEED), EXPECTED)
    return model


def stream_through_loss(model, most_failures, words=LOST):
    with pytest.warns(UserWarning, match=words) as warned:
        results = [y for _, y in model.stream([FEED] * 48, return_exceptions=True)]
    assert len(own_warnings(warned)) == 1
    failures = [each for each in results if isinstance(each, Exception)]
    assert len(failures) <= most_failures
    assert all(isinstance(each, fe.DeviceLostError) for each in failures)
    for each in results:
        if not isinstance(each, Exception):
            assert_matches(each, EXPECTED)
    assert model.has_devices
    assert {workload["device"] for workload in plan_of(model, FEED)["workloads"]} == {"cpu"}


@pytest.mark.parametrize("placement", ["auto", "replicas", "latency", "pipeline"])
@pytest.mark.parametrize("how", ["call", "event"])
def test_a_stream_goes_on_without_it(engine, monkeypatch, placement, how):
    fault, model = Fault(monkeypatch, how), on_opencl(engine, placement=placement)
    fault.is_on = True
    # A job hands the queue on before its last kernels end, so several may be on the device.
    stream_through_loss(model, 1 if how == "call" else engine._runtime.context.admission.slots)
    model.close()
    assert engine.device("opencl").memory().in_use == 0


def test_only_the_running_request_fails_and_those_behind_it_move(engine, monkeypatch):
    model, queue = on_opencl(engine), engine._runtime.devices[1].compute_queue

    fault, run_job = Fault(monkeypatch, "call"), ComputeQueue.run

    def dying(*arguments):
        wait_until(lambda: fault.is_on or queue.waiters == 3)
        fault.is_on = True
        run_job(*arguments)

    monkeypatch.setattr(ComputeQueue, "run", dying)
    with pytest.warns(UserWarning, match=LOST), ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(model.run, FEED) for _ in range(4)]
        [failure] = filter(None, [run.exception() for run in runs])
    assert isinstance(failure, fe.DeviceLostError) and "OUT_OF_RESOURCES" in str(failure)
    for run in runs:
        if not run.exception():
            assert_matches(run.result(), EXPECTED)


def test_a_loss_that_shows_in_allocating_fails_nothing(opencl, monkeypatch):
    def dead(*_):
        raise driver_error("clCreateBuffer", cl.status_code.INVALID_CONTEXT)

    prefer(monkeypatch, "opencl")
    with fe.Engine(["cpu", "opencl"], discrete=["opencl"]) as engine:
        model = on_opencl(engine)
        engine._runtime.budget.empty_pool(engine.device("opencl")._memory)
        monkeypatch.setattr(cl, "Buffer", dead)
        stream_through_loss(model, 0)


@pytest.mark.parametrize("placement", ["auto", "latency"])
def test_a_loss_while_the_model_is_measured(engine, monkeypatch, placement):
    fault, model = Fault(monkeypatch), engine.load(SOURCE, placement=placement)
    fault.is_on = True
    with pytest.warns(UserWarning, match=LOST) as warned:
        model.prepare({"x": FEED["x"].shape})
    assert len(own_warnings(warned)) == 1 and engine.device("opencl").memory().in_use == 0
    assert_matches(model.run(FEED), EXPECTED)


def test_what_needs_the_device_says_so_and_new_models_avoid_it(opencl, monkeypatch, tmp_path):
    onnx.save(SOURCE, path := tmp_path / "model.onnx")
    fault = Fault(monkeypatch, "call")

    def devices_used(engine):
        model = engine.load(path, placement="ordered")
        assert_matches(model.run(FEED), EXPECTED)
        return {workload["device"] for workload in plan_of(model, FEED)["workloads"]}

    with fe.Engine(["opencl", "cpu"], discrete=["opencl"], cache_dir=tmp_path) as engine:
        pinned, other = on_opencl(engine, pins={"*": "opencl"}), engine.load(SOURCE)
        handle = engine.device("opencl").import_tensor(FEED["x"])
        fault.is_on = True
        with pytest.warns(UserWarning, match=LOST), pytest.raises(fe.DeviceLostError):
            pinned.run(FEED)
        assert (pinned.has_devices, other.has_devices) == (False, True)
        with pytest.raises(fe.DeviceLostError, match=r"no other device.*OUT_OF_RESOURCES"):
            pinned.run(FEED)
        with pytest.raises(fe.DeviceLostError, match="a handle or a state was in its memory"):
            other.run(handle)
        with pytest.raises(fe.DeviceLostError, match="cannot do without it"):
            engine.load(SOURCE, pins={"*": "opencl"})
        assert devices_used(engine) == {"cpu"}
    fault.is_on = False
    with fe.Engine(["opencl", "cpu"], discrete=["opencl"], cache_dir=tmp_path) as engine:
        assert devices_used(engine) == {"opencl"}  # the cache has kept nothing of the loss


def kill(patch, name):
    """Returns a `fail` for the simulated device of that name, which is dead from its 5th job on."""
    jobs, self_test, dead = itertools.count(1), Simulator.self_test, []

    def fail(workload):
        dead.extend([name] * (next(jobs) >= 5))
        return bool(dead)

    def testing(device):
        if device.name in dead:
            raise fe.DeviceError("no answer")
        self_test(device)

    patch.setattr(Simulator, "self_test", testing)
    return fail


@pytest.mark.parametrize("placement", ["auto", "latency", "pipeline"])
async def test_any_kind_of_device_can_be_lost(autojump_clock, monkeypatch, placement):
    npu = SimulatedDevice("npu", seconds=1, bandwidth=1e6, fail=kill(monkeypatch, "npu"))
    others = [SimulatedDevice(name, seconds=3) for name in ("a", "b")]
    async with fe.AsyncEngine([npu, *others]) as engine:
        model = await engine.load(line(3), placement=placement)
        expected = await model.run(X)
        with pytest.warns(UserWarning, match="npu has stopped working") as warned:
            results = [y for _, y in await drain(model.stream([X] * 24, return_exceptions=True))]
        [failure] = [each for each in results if isinstance(each, Exception)]
        assert isinstance(failure, fe.DeviceLostError) and len(own_warnings(warned)) == 1
        for each in results:
            if each is not failure:
                assert_matches(each, expected, tolerance=0)
        with engine.trace() as trace:
            await drain(model.stream([X] * 4))
        assert {span.device for span in computing(trace)} == {"a", "b"}


def test_a_model_that_is_not_yet_placed_moves_from_its_first_device(monkeypatch):
    gpu = SimulatedDevice("gpu", seconds=1e-4, fail=kill(monkeypatch, "gpu"))
    with fe.Engine([gpu, "reference"]) as engine:
        source, feed = chain(1)
        monkeypatch.setattr(engine._runtime, "_in_background", lambda *_: None)
        model = engine.load(source)
        with pytest.warns(UserWarning, match="gpu has stopped"), pytest.raises(fe.DeviceLostError):
            for _ in range(5):
                model.run(feed)
        assert model.has_devices
        assert_matches(model.run(feed), peer(source, feed))


async def test_the_server_is_not_ready_once_a_model_has_no_device(opencl, monkeypatch):
    source, feed = chain()
    fault, lines = Fault(monkeypatch, "call"), []
    engine = fe.AsyncEngine(["cpu", "opencl"], discrete=["opencl"])
    x = {"name": "x", "datatype": "FP32", "shape": [4, 16], "data": feed["x"].tolist()}

    async def load():
        return {name: await engine.load(source, pins={"*": name}) for name in ("cpu", "opencl")}

    def client():
        wait_until(lambda: lines)
        ask = Server(None, int(lines[0].rpartition(":")[2])).ask
        paths = "health/live", "health/ready", "models/cpu/ready", "models/opencl/ready"
        assert [ask(f"/v2/{path}")[0] for path in paths] == [200] * 4
        fault.is_on = True
        status, answer = ask("/v2/models/opencl/infer", {"inputs": [x]})
        assert status == 503 and LOST in answer["error"]
        assert [ask(f"/v2/{path}")[0] for path in paths] == [200, 503, 200, 503]
        assert ask("/v2/health/ready")[1]["ready"] is False
        [y] = ask("/v2/models/cpu/infer", {"inputs": [x]})[1]["outputs"]
        found = {y["name"]: np.float32(y["data"]).reshape(y["shape"])}
        assert_matches(found, peer(source, feed))

    limits = Limits(1 << 20, 1 << 20, 1 << 20, 8, 30, 1, 75, 8, 60)
    with warnings.catch_warnings(action="ignore"):
        async with trio.open_nursery() as nursery:
            address = "127.0.0.1", 0
            nursery.start_soon(server.serve, engine, load, address, limits, None, lines.append)
            await trio.to_thread.run_sync(client)
            nursery.cancel_scope.cancel()


class Dying(Oracle):
    """A plug-in in host memory, so only its own test can show that it is dead."""

    is_dead = False

    def self_test(self):
        if self.is_dead:
            raise OSError("the card is gone")

    def hook(self, *arguments):
        self.self_test()
        super().hook(*arguments)


def test_a_plug_in_can_be_lost(monkeypatch):
    prefer(monkeypatch, "oracle")
    with fe.Engine([plugin := Dying(), "cpu"]) as engine:
        model = engine.load(SOURCE, placement="replicas")
        assert_matches(model.run(FEED), EXPECTED)
        plugin.is_dead = True
        stream_through_loss(model, 1, "oracle has stopped working.*the card is gone")


class DyingMemory(ToyMemory):
    is_dead = False

    def upload(self, *arguments):
        if self.is_dead:
            raise OSError("the card is gone")
        super().upload(*arguments)


@pytest.mark.parametrize("placement", ["ordered", "latency"])
def test_a_load_that_finds_the_loss_says_so_and_closing_does_not(monkeypatch, placement):
    monkeypatch.setattr(Oracle, "close", lambda _: 1 / 0)
    with fe.Engine([Oracle(memory := DyingMemory()), "cpu"]) as engine:
        engine._runtime.devices[0]._closes_plugin = memory.is_dead = True
        with (
            pytest.warns(UserWarning, match="oracle has stopped working"),
            pytest.raises(fe.DeviceLostError, match=r"loading again.*the card is gone"),
        ):
            engine.load(SOURCE, placement=placement)
        assert_matches(engine.load(SOURCE, placement=placement).run(FEED), EXPECTED)


def test_a_state_is_lost_with_its_device_until_it_is_reset(monkeypatch):
    prefer(monkeypatch, "oracle")
    signature = "(float[2] x, float[2] old) => (float[2] new, float[2] y)"
    source, x = parsed(signature, "new = Add(x, old)  y = Neg(new)"), np.ones(2, "float32")
    with fe.Engine([Oracle(memory := DyingMemory()), "cpu"]) as engine:
        model = engine.load(source, placement="replicas", carry={"new": "old"})
        model.run(x, state=(state := model.new_state()))
        saved, memory.is_dead = state.read(), True
        with pytest.warns(UserWarning), pytest.raises(fe.DeviceLostError, match="a state was in"):
            model.run(x, state=state)
        assert model.run(x, state=model.new_state(saved))["y"].tolist() == [-2, -2]
        state.reset()
        assert model.run(x, state=state)["y"].tolist() == [-1, -1]
