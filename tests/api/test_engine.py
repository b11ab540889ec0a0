"""The blocking engine: ownership of arrays, threads, priorities, timeouts and closing."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import flowengine as fe
from tests.support.nets import (
    Net,
    assert_matches,
    chain,
    endless,
    is_computing,
    peer,
    plan_of,
    wait_until,
)


def engine_threads():
    return {t for t in threading.enumerate() if t.name == "flowengine-cpu"}


@contextmanager
def signal_handler(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def run_with_signal(engine, model, feed, number, after=0):
    def send():
        wait_until(lambda: is_computing(engine))
        time.sleep(after)
        if sys.platform == "win32":  # where Ctrl-C too arrives on another thread
            signal.raise_signal(number)
        else:
            signal.pthread_kill(threading.main_thread().ident, number)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        model.run(feed)


def test_any_array_layout_gives_the_same_answer(engine):
    source, feed = chain()
    model, x, expected = engine.load(source), feed["x"], peer(source, feed)
    assert model.inputs["x"].shape == ("rows", 16) and model.inputs["x"].dtype == np.float32
    unaligned = np.frombuffer(b"\0" + x.tobytes(), "float32", offset=1).reshape(x.shape)
    strided, reversed_twice = np.repeat(x, 2, axis=1)[:, ::2], x[::-1].copy()[::-1]
    for form in (
        np.asfortranarray(x),
        strided,
        reversed_twice,
        unaligned,
        x.astype(">f4"),
        x.tolist(),
    ):
        assert_matches(model.run(form), expected)


def test_results_belong_to_the_caller(engine):
    net = Net()
    x = net.input([2, 3])
    y = net.Exp(x)
    source = net.model(y, net.Flatten(y, axis=0), net.Identity(x), net.Identity(net.weights(2)))
    model, expected = engine.load(source), peer(source, net.feed)
    first, second = model.run(net.feed), model.run(net.feed)
    for number, array in enumerate(second.values()):
        array[...] = number
    assert [array.max() for array in second.values()] == [0, 1, 2, 3]
    assert_matches(first, expected)
    assert_matches(model.run(net.feed), expected)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_many_threads_share_an_engine(threads):
    source, _ = chain(6, width=128)
    inputs = [np.random.default_rng(n).standard_normal((20 + 7 * n, 128), "f") for n in range(20)]
    expected = [peer(source, {"x": x}) for x in inputs]
    with fe.Engine(["cpu"], threads=threads) as engine, ThreadPoolExecutor(3) as pool:
        model = engine.load(source)
        for outputs, wanted in zip(pool.map(model.run, inputs * 20), expected * 20, strict=True):
            assert_matches(outputs, wanted)


def test_requests_run_at_once_up_to_the_thread_budget():
    source, feed = chain(8, width=256, rows=512)
    with fe.Engine(["cpu"], threads=2) as engine:
        model = engine.load(source)
        with engine.trace() as trace:
            list(model.stream([feed] * 30, max_in_flight=6))
        arenas = (
            engine.device("cpu").memory().pooled / plan_of(model, feed)["memory"]["cpu"]["arena"]
        )
    spans = [span for span in trace.spans if span.kind == "compute"]
    running = [sum(s.start <= span.start < s.end for s in spans) for span in spans]
    assert max(running) == 2
    assert 1 <= arenas <= 4  # the default for max_requests, whatever is in flight


def test_waiting_requests_go_by_priority():
    with fe.Engine(["cpu"], max_requests=1) as engine, ThreadPoolExecutor(4) as pool:
        (slow_source, slow_feed), (source, feed) = endless(), chain()
        slow, model = engine.load(slow_source), engine.load(source)
        with engine.trace() as trace:
            blocker = pool.submit(slow.run, slow_feed)
            wait_until(lambda: is_computing(engine))
            [running] = engine._runtime.context.activity.members
            waiters = []
            for priority in (0, 5, 1):
                waiters.append(pool.submit(model.run, feed, priority=priority))
                wait_until(lambda: engine._runtime.context.admission.waiters == len(waiters))
            running.cancel(TimeoutError)
            assert isinstance(blocker.exception(), TimeoutError)
            assert all(waiter.result() for waiter in waiters)
    assert [span.request for span in trace.spans if span.kind == "compute"] == [0, 2, 3, 1]


@pytest.mark.parametrize("pins", [None, {"side": "reference"}], ids=["chain", "branches"])
class TestStopping:
    @pytest.fixture
    def engine(self):
        with fe.Engine(["cpu"], threads=1) as engine:
            yield engine

    def test_a_timeout_stops_running_and_queued_work(self, engine, pins):
        source, feed = endless()
        model = engine.load(source, pins=pins)
        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(model.run, feed, timeout=0.2) for _ in range(3)]
        assert [type(future.exception()) for future in futures] == [TimeoutError] * 3
        assert not is_computing(engine)
        assert model.run(feed["x"][:1])

    def test_ctrl_c(self, engine, pins):
        source, feed = endless()
        model = engine.load(source, pins=pins)

        with (
            signal_handler(signal.SIGINT, signal.default_int_handler),
            pytest.raises(KeyboardInterrupt),
        ):
            run_with_signal(engine, model, feed, signal.SIGINT)
        assert not is_computing(engine)
        assert model.run(feed["x"][:1])

    def test_ctrl_c_while_a_request_waits_for_its_turn(self, engine, pins):
        source, feed = endless()
        model = engine.load(source, pins=pins)
        with ThreadPoolExecutor(1) as pool, engine:
            running = pool.submit(model.run, feed, timeout=20)
            wait_until(lambda: is_computing(engine))
            with (
                signal_handler(signal.SIGINT, signal.default_int_handler),
                pytest.raises(KeyboardInterrupt),
            ):
                run_with_signal(engine, model, feed, signal.SIGINT, after=0.3)
            assert not running.done()

    def test_closing_cancels_requests(self, engine, pins):
        source, feed = endless()
        model = engine.load(source, pins=pins)
        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(model.run, feed) for _ in range(3)]
            wait_until(lambda: is_computing(engine))
            engine.close()
            assert not is_computing(engine)
        assert [type(future.exception()) for future in futures] == [fe.ClosedError] * 3
        with pytest.raises(fe.ClosedError):
            engine.load(source)

    def test_leaving_a_stream_cancels_the_rest(self, engine, pins):
        source, feed = endless()
        model = engine.load(source, pins=pins)
        for _ in engine.stream(lambda x: x and model.run(x), [None, feed, feed], max_in_flight=3):
            wait_until(lambda: is_computing(engine))
            break
        wait_until(lambda: not engine._runtime.is_busy)
        with engine.stream(lambda x: x and model.run(x), [None, feed]) as stream:
            next(stream)
            wait_until(lambda: is_computing(engine))
        assert not is_computing(engine)

    def test_a_signal_handler_may_close_the_engine(self, engine, pins):
        source, feed = endless()
        model = engine.load(source, pins=pins)
        with (
            signal_handler(signal.SIGTERM, lambda *_: engine.close()),
            pytest.raises(fe.ClosedError),
        ):
            run_with_signal(engine, model, feed, signal.SIGTERM)


def test_a_closed_model_refuses_and_others_go_on(cpu):
    source, feed = chain()
    closed, other = cpu.load(source), cpu.load(source)
    closed.close()
    with pytest.raises(fe.ClosedError):
        closed.run(feed)
    assert_matches(other.run(feed), peer(source, feed))


def test_an_engine_that_is_dropped_stops_its_threads():
    source, feed = chain(branch=True)
    before = engine_threads()
    model = fe.Engine(["cpu"], threads=3).load(source, pins={"side": "reference"})
    gc.collect()
    assert_matches(model.run(feed), peer(source, feed))
    assert len(engine_threads() - before) == 2
    del model
    gc.collect()
    assert engine_threads() <= before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_child_is_refused_and_an_abandoned_stream_lets_the_process_exit():
    script = """
import os, flowengine as fe
from tests.support.nets import plan_of, endless
source, feed = endless()
engine = fe.Engine(["cpu"])
model = engine.load(source)
if not os.fork():
    try:
        model.run(feed)
    except fe.ClosedError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
stream = engine.stream(lambda x: x and model.run(x), [None, feed, feed])
next(stream)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert "do not survive fork" in printed
