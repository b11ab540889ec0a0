"""A device whose largest allocation, or whose whole memory, is too small for some of the work."""

import numpy as np
import pyopencl as cl
import pytest

import flowengine as fe
from flowengine.devices.simulator import device as simulator
from flowengine.testing import SimulatedDevice
from tests.support.drivers import WARNINGS_ARE_ERRORS, driver_error, prefer
from tests.support.nets import Net, assert_matches, chain, parsed, peer
from tests.support.plugins import Oracle, ToyMemory
from tests.support.virtual import X, computing, dag, drain

MIB = 1 << 20
SOURCE, SMALL = chain(4, width=256, rows=128)  # 128 KiB a tensor, and 256 KiB of weights
LARGE = chain(4, width=256, rows=2048)[1]  # 2 MiB a tensor
LIMITS = ["max_mem_alloc_size", "global_mem_size"]

pytestmark = WARNINGS_ARE_ERRORS


@pytest.fixture(params=[["opencl"], []], ids=["discrete", "shared"])
def small(opencl, request, monkeypatch):
    """Opens an engine whose opencl reports that limit, and is otherwise the best device."""
    prefer(monkeypatch, "opencl")

    def opening(limit, nbytes=2 * MIB - 1, devices=("cpu", "opencl")):
        monkeypatch.setattr(cl.Device, limit, nbytes)
        return fe.Engine(devices, threads=2, discrete=request.param)

    return opening


def devices_used(engine, model, feed, source=SOURCE):
    with engine.trace() as trace:
        assert_matches(model.run(feed), peer(source, feed))
    return {span.device for span in computing(trace)}


@pytest.mark.parametrize("placement", ["auto", "replicas", "latency", "pipeline"])
@pytest.mark.parametrize("first", [SMALL, LARGE], ids=["small first", "large first"])
@pytest.mark.parametrize("limit", LIMITS)
def test_large_requests_go_to_cpu_and_small_ones_stay(small, limit, first, placement):
    with small(limit) as engine:
        model = engine.load(SOURCE, placement=placement)
        plan = model.plan({"x": first["x"].shape}).to_dict()
        assert ("opencl" in {w["device"] for w in plan["workloads"]}) == (first is SMALL)
        assert devices_used(engine, model, LARGE) == {"cpu"}
        assert "opencl" in devices_used(engine, model, SMALL)


@pytest.mark.parametrize("limit", LIMITS)
def test_a_size_that_data_decides_moves_the_request(small, limit):
    net = Net()
    x = net.Tanh(net.MatMul(net.input([1, 256]), net.weights(256, 256)))
    source = net.model(net.Neg(net.Expand(x, net.input([2], "int64", values=[8, 256]))))
    with small(limit) as engine:
        model = engine.load(source, placement="replicas")
        assert devices_used(engine, model, net.feed, source) == {"opencl"}
        assert "cpu" in devices_used(
            engine, model, net.feed | {"x1": np.array([4096, 256])}, source
        )


def test_requests_wait_for_the_devices_memory(small):
    with small("global_mem_size", MIB, ["opencl"]) as engine:
        model, expected = engine.load(SOURCE), peer(SOURCE, SMALL)
        model.run(SMALL)
        alone = engine.device("opencl").memory().peak
    with small("global_mem_size", alone + 1000, ["opencl"]) as engine:
        for _, outputs in engine.load(SOURCE).stream([SMALL] * 12):
            assert_matches(outputs, expected)
        usage = engine.device("opencl").memory()
        assert usage.peak == alone and usage.in_use + usage.pooled <= alone + 1000


@pytest.mark.parametrize("limit", LIMITS)
def test_with_no_other_device_the_error_gives_the_limit(small, limit):
    with small(limit, devices=["opencl"]) as engine:
        model = engine.load(SOURCE)
        with pytest.raises(fe.OutOfMemoryError, match=f"opencl: .*(is|has) {2 * MIB - 1}"):
            model.run(LARGE)
        assert devices_used(engine, model, SMALL) == {"opencl"}


def test_weights_that_do_not_fit_leave_the_model_on_cpu(small):
    with small("global_mem_size", 100_000) as engine:
        model = engine.load(SOURCE)
        with pytest.warns(UserWarning, match="on cpu: opencl: .* the device has 100000"):
            model.prepare({"x": SMALL["x"].shape})
        assert devices_used(engine, model, SMALL) == {"cpu"}


@pytest.mark.parametrize("placement", ["auto", "replicas", "latency"])
def test_a_device_that_is_full_while_the_model_is_measured_is_used_later(small, placement):
    with small("global_mem_size", 2 * MIB) as engine:
        with engine.device("opencl").allocate(2 * MIB - 300_000, "uint8"):
            model = engine.load(SOURCE, placement=placement)
            model.prepare({"x": SMALL["x"].shape})
            assert devices_used(engine, model, SMALL) == {"cpu"}
        assert "opencl" in devices_used(engine, model, SMALL)


def test_a_state_that_outgrows_the_device_moves(small):
    signature = "(float[n, 256] x, float[t, 256] old) => (float[u, 256] new, float[u, 256] y)"
    source = parsed(signature, "new = Concat<axis=0>(old, x)  y = Neg(new)")
    with small("max_mem_alloc_size", MIB // 2) as engine:
        model, used = engine.load(source, placement="replicas", carry={"new": "old"}), []
        state = model.new_state()
        for step in range(6):
            with engine.trace() as trace:
                y = model.run(np.full((128, 256), step, "float32"), state=state)["y"]
            assert (y == -np.arange(step + 1).repeat(128)[:, None]).all()
            used += {span.device for span in computing(trace)}
    assert (used[0], used[-1]) == ("opencl", "cpu")


def test_memory_that_another_program_has_taken_moves_the_request(small, monkeypatch):
    """Drivers allocate a buffer at its first use, so that is where they report a shortage."""

    def full(*_, **__):
        raise driver_error("clEnqueueNDRangeKernel", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)

    with small("global_mem_size", 100 * MIB) as engine:
        model = engine.load(SOURCE, placement="replicas")
        assert devices_used(engine, model, SMALL) == {"opencl"}
        with monkeypatch.context() as patch:
            patch.setattr(cl, "enqueue_nd_range_kernel", full)
            assert "cpu" in devices_used(engine, model, SMALL)
        assert devices_used(engine, model, SMALL) == {"opencl"}


@pytest.mark.parametrize("limit", ["largest", "capacity"])
async def test_any_kind_of_device_can_be_small(autojump_clock, monkeypatch, limit):
    monkeypatch.setattr(simulator._OwnMemory, limit, 1000)
    devices = [SimulatedDevice("npu", seconds=1, bandwidth=1e9), SimulatedDevice("big", seconds=99)]
    async with fe.AsyncEngine(devices) as engine:
        for width, wanted in [(4, "npu"), (400, "big")]:
            model = await engine.load(dag({"a": [], "b": ["a"]}, {"a": width}))
            with engine.trace() as trace:
                await drain(model.stream([X] * 4))
            assert {span.device for span in computing(trace)} == {wanted}


@pytest.mark.parametrize("first", [SMALL, LARGE], ids=["small first", "large first"])
@pytest.mark.parametrize("limit", ["largest", "capacity", None])
def test_a_plug_in_can_be_small_whether_or_not_it_says_so(monkeypatch, limit, first):
    prefer(monkeypatch, "oracle")
    memory, refused = ToyMemory(), []
    allocate = memory.allocate

    def allocating(nbytes):
        if nbytes >= 2 * MIB:
            refused.append(nbytes)
            raise MemoryError
        return allocate(nbytes)

    memory.allocate = allocating
    if limit:
        setattr(memory, limit, 2 * MIB - 1)
    with fe.Engine([Oracle(memory), "cpu"]) as engine:
        model = engine.load(SOURCE, placement="replicas")
        model.prepare({"x": first["x"].shape})
        assert devices_used(engine, model, SMALL) == {"oracle"}
        assert devices_used(engine, model, LARGE) == {"cpu"}
    assert bool(refused) == (limit is None)
