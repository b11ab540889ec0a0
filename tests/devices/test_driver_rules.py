"""What real GPUs' drivers and the OpenCL specification demand, and PoCL does not."""

import gc

import numpy as np
import pyopencl as cl
import pytest

import flowengine as fe
from flowengine.devices.opencl import queue
from flowengine.devices.opencl.platforms import list_devices, tick_seconds
from tests.support.nets import assert_matches, chain, peer
from tests.support.virtual import computing


def shares_only(unit, patch):
    """Like Intel's driver for GPUs, it copies host memory that is not in whole aligned blocks."""

    class Buffer(cl.Buffer):
        def __init__(self, context, flags, size=0, hostbuf=None):
            if hostbuf is not None and (hostbuf.ctypes.data % unit or hostbuf.nbytes % unit):
                flags = flags & ~cl.mem_flags.USE_HOST_PTR | cl.mem_flags.COPY_HOST_PTR
            super().__init__(context, flags, size, hostbuf)

    patch.setattr(cl, "Buffer", Buffer)


@pytest.mark.parametrize(("unit", "is_shared"), [(64, True), (4096, False)])
def test_a_driver_that_shares_only_whole_blocks(opencl, monkeypatch, unit, is_shared):
    shares_only(unit, monkeypatch)
    source, feed = chain(3, width=7, rows=3)
    expected = peer(source, feed)
    with fe.Engine(["cpu", "opencl"]) as engine:
        device = engine.device("opencl")
        for pins in ({"*": "opencl"}, {"layer1*": "opencl"}):
            model = engine.load(source, placement="ordered", pins=pins)
            for start in (0, 1, 15):
                x, around = fe.aligned_empty(64)[start:][:21], fe.aligned_empty(64)
                x[:], around[:] = feed["x"].ravel(), 7
                x.flags.writeable = False
                into = dict.fromkeys(expected, around[start + 2 :][:21].reshape(3, 7))
                assert_matches(model.run(x.reshape(3, 7), into=into), expected)
                assert (around == 7).sum() == 64 - 21
        assert (device.memory().bytes_copied == 0) == is_shared

        with device.import_tensor(np.arange(9, dtype="float32")[1:]) as handle:
            exported = handle.export()
        gc.collect()
        np.testing.assert_array_equal(exported.get(), np.arange(1, 9))
        with device.import_tensor(exported, copy=False) as again:
            np.testing.assert_array_equal(again.numpy(), np.arange(1, 9))


@pytest.mark.parametrize(
    ("platform", "name", "nanoseconds"),
    [
        ("Apple", "Apple M2", 125 / 3),
        ("Apple", "AMD Radeon Pro 560", 1),
        ("rusticl", "Apple M1", 1),
    ],
)
def test_the_length_of_a_tick(opencl, monkeypatch, platform, name, nanoseconds):
    monkeypatch.setattr(cl.Platform, "name", platform)
    monkeypatch.setattr(cl.Device, "name", name)
    assert tick_seconds(list_devices()["opencl"]) * 1e9 == pytest.approx(nanoseconds)


def test_spans_are_in_seconds_whatever_the_tick(opencl, monkeypatch):
    """Each kernel reports 24,000 ticks of 24 MHz."""

    class Profile:
        queued, start, end = 0, 24_000, 48_000

    monkeypatch.setattr(queue, "tick_seconds", lambda device: 125e-9 / 3)
    monkeypatch.setattr(cl.Event, "profile", Profile)
    source, feed = chain(1)
    with fe.Engine(["opencl"]) as engine, engine.trace(per_workload=True) as trace:
        engine.load(source).run(feed)
    [span] = computing(trace)
    assert span.end - span.start == pytest.approx(1e-3)


def test_an_event_links_any_two_queues_that_use_one_buffer(opencl, monkeypatch):
    last, unlinked, crossings, arguments, kept = {}, [], [], {}, []
    copy, launch, set_arg = cl.enqueue_copy, cl.enqueue_nd_range_kernel, cl.Kernel.set_arg

    def note(queue, operands, wait_for, event):
        kept.append(operands)  # so that no address is used twice
        for buffer in {each.int_ptr for each in operands if isinstance(each, cl.Buffer)}:
            other, earlier = last.get(buffer, (queue, None))
            if other != queue:
                (crossings if earlier in wait_for else unlinked).append(buffer)
            last[buffer] = queue, event
        return event

    def copying(queue, *ends, wait_for=(), **options):
        return note(queue, ends, wait_for, copy(queue, *ends, wait_for=wait_for, **options))

    def launching(queue, kernel, *sizes, wait_for=()):
        event = launch(queue, kernel, *sizes, wait_for=wait_for)
        return note(queue, arguments.pop(kernel.int_ptr), wait_for, event)

    def setting(kernel, position, value):
        arguments.setdefault(kernel.int_ptr, []).append(value)
        set_arg(kernel, position, value)

    monkeypatch.setattr(cl, "enqueue_copy", copying)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launching)
    monkeypatch.setattr(cl.Kernel, "set_arg", setting)
    source, feed = chain(4, branch=True)
    with fe.Engine(["opencl", "cpu"], discrete=["opencl"]) as engine:
        model = engine.load(source, placement="ordered", pins={"layer1*": "cpu"})
        for _, outputs in model.stream([feed] * 8):
            assert_matches(outputs, peer(source, feed))
    assert not unlinked and len(crossings) >= 8 * 4
