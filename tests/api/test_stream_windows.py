"""A stream's default window widens for requests that run in lock-step, and for no others."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import flowengine as fe
from tests.support.groups import device_held, encoder, members_of, same, sentence, until
from tests.support.nets import wait_until

# One thread has a window of 2, and 14 more places for followers.
CASES = [(2, None, 16), (100, None, 2), (2, 5, 5)]


def counted(tokens, read):
    for _ in range(60):
        read.append(tokens)
        yield sentence(tokens)


def has_filled(engine, read, most):
    queue = engine._runtime.devices[0].compute_queue
    return len(read) >= most and max(len(members_of(engine)), queue.waiters) >= most


@pytest.mark.parametrize(("tokens", "given", "most"), CASES)
def test_a_blocking_stream(tokens, given, most):
    with fe.Engine(["cpu"], threads=1) as engine, ThreadPoolExecutor() as pool:
        model, read = engine.load(encoder()), []
        alone = model.run(sentence(tokens))
        with model.stream(counted(tokens, read), max_in_flight=given) as stream:
            with device_held(engine):
                first = pool.submit(next, stream)
                wait_until(lambda: has_filled(engine, read, most))
            for taken, (_, outputs) in enumerate(itertools.chain([first.result()], stream)):
                assert same(outputs, alone) and len(read) <= taken + most
    assert taken == 59


@pytest.mark.parametrize(("tokens", "given", "most"), CASES)
async def test_an_async_stream(tokens, given, most):
    async with fe.AsyncEngine(["cpu"], threads=1) as engine:
        model, read, taken = await engine.load(encoder()), [], 0
        alone = await model.run(sentence(tokens))
        async with model.stream(counted(tokens, read), max_in_flight=given) as stream:
            with device_held(engine):
                await until(lambda: has_filled(engine, read, most))
            async for _, outputs in stream:
                assert same(outputs, alone) and len(read) <= taken + most
                taken += 1
    assert taken == 60
