"""Ctrl-C leaves the engine whole, wherever in a request it lands."""

import itertools
import sys
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import flowengine as fe
from tests.schedulers.test_plans import reshape_by_input
from tests.support.nets import assert_matches, chain, parsed, peer, wait_until
from tests.system.interrupts import holds_only, in_use, interrupt

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.timeout(method="thread")  # the presses use the alarm signal
def test_real_signals_at_random_moments(opencl):
    assert len(interrupt(presses=150, seed=0)) == 4


def interrupted_at(number, function):
    """Raises as the n-th function starts or C call returns. Says whether it got that far."""
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(points) == number:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(profile)
            function()
        finally:
            sys.setprofile(None)
    return next(points) > number


def deferred():
    source, feed = reshape_by_input()
    return source, feed | {"shape": np.array([3, 8])}, {}


MODELS = {
    "chain": lambda: (*chain(), {}),
    "branches": lambda: (*chain(width=256, rows=256, branch=True), {"pins": {"side": "reference"}}),
    "deferred": deferred,
}


@pytest.mark.parametrize("limit", [None, 1 << 24], ids=["no limit", "limit"])
@pytest.mark.parametrize("kind", MODELS)
def test_at_every_point_of_a_run(kind, limit):
    source, feed, options = MODELS[kind]()
    expected = peer(source, feed)
    with fe.Engine(["cpu"], threads=1, max_requests=1, memory_limit=limit) as engine:
        model = engine.load(source, **options)
        model.run(feed)
        weights = in_use(engine)
        for number in itertools.count():
            if not interrupted_at(number, lambda: model.run(feed)):
                break
            assert holds_only(engine, weights), number
            assert_matches(model.run(feed, timeout=30), expected, 1e-4)
    assert number > 50


@pytest.mark.parametrize("limit", [None, 1 << 20], ids=["no limit", "limit"])
def test_at_every_point_of_a_run_that_others_wait_for(limit):
    source, feed = chain(width=256, rows=128)
    expected = peer(source, feed)
    with fe.Engine(["cpu"], threads=1, max_requests=3, memory_limit=limit) as engine:
        model = engine.load(source)
        weights = in_use(engine)
        for number in range(250):
            with model.stream([feed] * 6, max_in_flight=6, timeout=30) as others:
                next(others)
                interrupted_at(number, lambda: model.run(feed, priority=1))
                for _, outputs in others:
                    assert_matches(outputs, expected, 1e-4)
            assert holds_only(engine, weights), number


def test_at_every_point_of_a_stream():
    source, feed = chain()
    with fe.Engine(["cpu"], threads=1, max_requests=1) as engine:
        model = engine.load(source)
        weights = in_use(engine)
        for number in itertools.count():
            if not interrupted_at(number, lambda: list(model.stream([feed] * 3))):
                break
            assert len(list(model.stream([feed] * 2, timeout=30))) == 2
            wait_until(lambda: holds_only(engine, weights))
    assert number > 50


@pytest.mark.parametrize("limit", [None, 1 << 24], ids=["no limit", "limit"])
@pytest.mark.parametrize("keep_on_device", [False, True])
def test_at_every_point_of_a_run_whose_memory_outlives_it(monkeypatch, keep_on_device, limit):
    """Each run drops the state's last buffer, and perhaps a handle."""
    signature = "(float[2] x, float[2] old) => (float[2] new, float[2] y)"
    source, x, dropped = parsed(signature, "new = Add(x, old)  y = Neg(new)"), np.ones(2, "f4"), []
    with fe.Engine(["cpu"], threads=1, memory_limit=limit) as engine:
        model = engine.load(source, carry={"new": "old"})
        run = partial(model.run, x, state=model.new_state(), keep_on_device=keep_on_device)
        run()
        held = in_use(engine)
        monkeypatch.setattr(sys, "unraisablehook", lambda event: dropped.append(event.exc_type))
        for number in itertools.count():
            if not interrupted_at(number, run):
                break
            run(timeout=30)
            assert holds_only(engine, held), number
    assert number > 50
    # Python drops an interrupt that lands in a finalizer, and these two need one.
    assert set(dropped) <= ({KeyboardInterrupt} if limit or keep_on_device else set())


def test_at_every_point_of_closing_a_model():
    """Not on cpu: an interrupt within llvmlite's own lock would leave it held for later tests."""
    with fe.Engine(["reference"]) as engine:
        source, nothing = chain()[0], in_use(engine)
        for number in itertools.count():
            model = engine.load(source)
            was_reached = interrupted_at(number, model.close)
            model.close()
            assert in_use(engine) == nothing, number
            if not was_reached:
                break
    assert number > 20
    opener = threading.Thread(target=lambda: fe.Engine(["cpu"]).close(), daemon=True)
    opener.start()
    opener.join(30)
    assert not opener.is_alive(), "LLVM's lock was left taken"
