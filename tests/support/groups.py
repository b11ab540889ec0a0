"""Helps tests to put requests into one lock-step group, and to act between its steps."""

import itertools
from contextlib import contextmanager
from functools import cache

import numpy as np
import trio

from flowengine.devices.cpu import program
from flowengine.devices.cpu.pool import Pool
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext, Rank
from tests.support.nets import Net, wait_until

WIDTH, WORDS = 1024, 50


@cache
def encoder():
    """Looks words up, and mixes them in three layers. Each product overwrites its residual."""
    net = Net()
    x = net.Gather(net.weights(WORDS, WIDTH), net.input([("tokens", 1)], "int64", name="words"))
    for _ in range(3):
        weights = net.weights(WIDTH, WIDTH) / np.float32(WIDTH**0.5)
        x = net.Add(net.MatMul(net.Softmax(net.Mul(x, 4.0), axis=0), weights), x)
    return net.model(x).SerializeToString()


def sentence(tokens):
    return {"words": np.random.default_rng(tokens).integers(0, WORDS, tokens)}


def groups_of(engine):
    return list(engine._runtime.context.groups._groups.values())


def members_of(engine):
    return [member for group in groups_of(engine) for member in group.members.copy()]


@contextmanager
def device_held(engine):
    """Within the block, requests can join groups, but none can compute."""
    queue, context = engine._runtime.devices[0].compute_queue, JobContext(Rank(-99), Cancellation())
    try:
        while wait := queue.try_enter(context):
            wait.block()
        yield
    finally:
        queue.leave(context)


def submit(engine, pool, function, *arguments, **options):
    """Returns once the request is in a group."""
    before = set(members_of(engine))
    future = pool.submit(function, *arguments, **options)
    wait_until(lambda: set(members_of(engine)) - before or future.done())
    return future


async def until(condition):
    await trio.to_thread.run_sync(wait_until, condition)


def at_step(patch, number, action):
    """Makes a leader with a timeout return to Python at each step, and acts before that one."""
    steps, lead_group, done = itertools.count(), Pool.lead_group, []

    def stepping(*arguments):
        if next(steps) == number:
            done.append(number)
            action()
        return lead_group(*arguments)

    patch.setattr(program, "_SLICE_WORK", 1)
    patch.setattr(Pool, "lead_group", stepping)
    return done


def company_of(trace):
    """For each request in order, the most others with which it computed at once."""
    most = {}
    for span in trace.spans:
        if span.kind == "compute":
            most[span.request] = max(most.get(span.request, 0), len(span.company))
    return [most[request] for request in sorted(most)]


def same(outputs, expected):
    return all(outputs[name].tobytes() == array.tobytes() for name, array in expected.items())
