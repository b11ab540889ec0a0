"""Ctrl-C leaves the engine whole, wherever in a request it lands."""

import itertools
import sys
from contextlib import suppress

import numpy as np
import pytest

import flowengine as fe
from tests.schedulers.test_plans import reshape_by_input
from tests.support.nets import assert_matches, chain, peer, wait_until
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
