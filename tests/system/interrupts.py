"""Presses Ctrl-C at random moments of runs and streams, as the user of a notebook does.

After each press the engine must give right answers and hold nothing for requests. At the end it
must close.
"""

import argparse
import faulthandler
import itertools
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

import flowengine as fe
from tests.schedulers.test_plans import reshape_by_input
from tests.support.nets import assert_matches, chain, is_computing, peer, wait_until

ENGINES = {
    "plain": {"devices": ["cpu"]},
    "crowded": {"devices": ["cpu"], "threads": 1, "max_requests": 2, "memory_limit": 1 << 24},
    "opencl": {"devices": ["cpu", "opencl"], "discrete": ["opencl"]},
}


def models_for(name):
    """Each as a source, its inputs, and options for `load`."""
    deferred, feed = reshape_by_input()
    side = "opencl" if name == "opencl" else "reference"
    yield *chain(), {}
    yield *chain(layers=8, width=512, rows=256), {"placement": "replicas"}
    yield *chain(width=128, rows=64, branch=True), {"pins": {"side": side}}
    yield deferred, feed | {"shape": np.array([3, 8])}, {}


def runs(model, feed):
    while True:
        model.run(feed)


def runs_with_options(model, feed):
    for priority in itertools.count():
        model.run(feed, priority=priority % 3, timeout=600)


def one_stream(model, feed):
    for _ in model.stream(itertools.repeat(feed), max_in_flight=4):
        pass


def many_streams(model, feed):
    while True:
        with model.stream([feed] * 3, ordered=False) as results:
            next(results)


def in_use(engine):
    return [engine.device(device.name).memory().in_use for device in engine._runtime.devices]


def holds_only(engine, weights):
    runtime = engine._runtime
    return (
        not (runtime.is_busy or runtime.in_flight or is_computing(engine))
        and in_use(engine) == weights
    )


def press_during(function, seconds):
    """It presses again if Python drops the interrupt, as it does within a finalizer."""
    with suppress(KeyboardInterrupt):
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1)
            function()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def interrupt(presses, seed, engines=tuple(ENGINES)):
    """Returns how many presses each way of running has had."""
    choose, counts, cases = random.Random(seed), Counter(), []
    with ExitStack() as stack:
        handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGALRM, handler)
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = lambda event, report=sys.unraisablehook: (
            event.exc_type is KeyboardInterrupt or report(event)
        )
        for name in engines:
            engine = stack.enter_context(fe.Engine(**ENGINES[name]))
            for source, feed, options in models_for(name):
                model = engine.load(source, **options)
                model.prepare({key: array.shape for key, array in feed.items()})
                start = time.perf_counter()
                model.run(feed)
                seconds = min(time.perf_counter() - start, 0.02)
                cases.append((engine, model, feed, peer(source, feed), seconds))
        weights = {engine: in_use(engine) for engine, *_ in cases}

        for _ in range(presses):
            engine, model, feed, expected, seconds = choose.choice(cases)
            way = choose.choice([runs, runs_with_options, one_stream, many_streams])
            press_during(partial(way, model, feed), 1e-4 + choose.uniform(0, 3 * seconds))
            assert_matches(model.run(feed, timeout=60), expected, 1e-4)
            # A stream that is dropped stops its runs, but does not wait for them.
            wait_until(partial(holds_only, engine, weights[engine]))
            counts[way.__name__] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presses", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faulthandler.dump_traceback_later(60 + arguments.presses / 2, exit=True)
    print("Right, idle and closed after:", dict(interrupt(arguments.presses, arguments.seed)))
