"""The host waits for the opencl device within a loop only where data decides what comes next."""

import numpy as np
import pyopencl as cl
import pytest

from tests.importers.test_onnx_control import Nest, check, ramp


@pytest.fixture
def trips(apart, monkeypatch):
    """Gives the copies, and the waits for a whole queue, that a run on the discrete device has."""
    calls = []

    def counted(function):
        return lambda *arguments, **options: calls.append(1) or function(*arguments, **options)

    monkeypatch.setattr(cl, "enqueue_copy", counted(cl.enqueue_copy))
    monkeypatch.setattr(cl.CommandQueue, "finish", counted(cl.CommandQueue.finish))

    def count(net, outputs, changes):
        model, counts = check(apart, net, outputs, *changes, pins={"*": "opencl"}), []
        for change in changes:
            calls.clear()
            model.run(net.feed | change)
            counts.append(len(calls))
        return counts

    return count


@pytest.mark.parametrize("kind", ["loop", "scan"])
def test_rounds_that_sizes_decide_add_no_trip_to_the_host(trips, kind):
    net = Nest()
    x, first = net.input([("t", 3), 4]), net.input([4])
    if kind == "scan":
        outputs = net.scan([first], [x], lambda state, row: [net.Sub(row, state)] * 2)
    else:  # with an index, whose check the device reports only at the end
        step = lambda n, c, state: (c, net.Sub(net.Gather(x, n), state), state)  # noqa: E731
        outputs = net.repeat(net.Gather(net.Shape(x), 0), True, [first], step)
    few, many = trips(net, outputs, [{x: ramp(rounds, 4)} for rounds in (2, 100)])
    assert 0 < few == many


def test_rounds_that_data_decides_each_read_their_condition(trips):
    net = Nest()
    y = net.repeat(net.count(), "", [net.input([4])], lambda _, c, state: (c, net.Neg(state)))
    few, many = trips(net, y, [{"count": np.array(rounds)} for rounds in (2, 12)])
    assert many - few == 10 * 2  # a wait and a copy
