"""Requests in lock-step: who joins whom, and that each can still stop or fail alone."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import anyio
import numpy as np
import pytest
import trio

import flowengine as fe
from flowengine.devices.cpu import runner
from flowengine.devices.cpu.pool import Pool
from flowengine.testing import assert_no_leaks, finish_order
from tests.schedulers.test_interrupts import interrupted_at
from tests.support.groups import (
    WORDS,
    at_step,
    company_of,
    device_held,
    encoder,
    groups_of,
    members_of,
    same,
    sentence,
    submit,
    until,
)
from tests.support.nets import assert_matches, peer, wait_until
from tests.system.interrupts import holds_only, in_use

LENGTHS = 40, 1, 33, 7  # together, enough to cut each product into parts


@pytest.fixture(scope="module")
def loaded():
    with fe.Engine(["cpu"], threads=2) as engine:
        model = engine.load(encoder())
        yield engine, model, {n: model.run(sentence(n)) for n in (*LENGTHS, 2, 100)}


@pytest.fixture
def crowd(loaded):
    """Starts requests in one group. It also checks that none leaves anything behind."""
    engine, model, _ = loaded
    weights = in_use(engine)
    with ThreadPoolExecutor(40) as pool:
        yield lambda n, **options: submit(engine, pool, model.run, sentence(n), **options)
    assert holds_only(engine, weights) and not groups_of(engine)


def test_a_group_reads_each_panel_once_and_gives_each_its_own_bits(loaded, crowd, monkeypatch):
    engine, _, alone = loaded
    assert_matches(alone[7], peer(encoder(), sentence(7)))
    with engine.trace() as trace:
        with device_held(engine):
            futures = [crowd(n, timeout=60) for n in LENGTHS]
            frames = [member.context.state for member in members_of(engine)]
            panels, lead_group = [], Pool.lead_group

            def noting(*arguments):
                panels.append({frame[runner.PANEL] for frame in frames})
                return lead_group(*arguments)

            monkeypatch.setattr(Pool, "lead_group", noting)
            at_step(monkeypatch, -1, None)
        assert all(same(f.result(), alone[n]) for f, n in zip(futures, LENGTHS, strict=True))
    assert company_of(trace) == [3] * 4
    # Only a shared product moves a frame's panel, and it moves them all.
    assert all(len(each) == 1 for each in panels) and sum(each != {0} for each in panels) == 3


def test_requests_that_are_always_alone_stop_forming_groups(loaded, monkeypatch):
    _, model, alone = loaded
    for _ in range(10):
        model.run(sentence(2))
    has_led = at_step(monkeypatch, 0, lambda: None)
    assert same(model.run(sentence(2)), alone[2]) and not has_led


def stop(member):
    member.context.cancellation.time_out()


@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "follower"])
def test_one_is_stopped_at_each_step_and_the_others_go_on(loaded, crowd, victim):
    engine, _, alone = loaded
    for step in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            with device_held(engine):
                futures = {n: crowd(n, timeout=60) for n in LENGTHS}
                has_acted = at_step(patch, step, partial(stop, members_of(engine)[victim]))
            error = futures.pop(LENGTHS[victim]).exception()
            assert all(same(future.result(), alone[n]) for n, future in futures.items())
        if not has_acted:
            break
        assert isinstance(error, TimeoutError)
    assert step >= 9  # each layer has its small steps, and two parts of a product


def test_an_urgent_request_overtakes_a_group_at_each_step(loaded, crowd):
    engine, _, alone = loaded
    for step in range(1, 8):
        urgent = []

        def overtake(urgent=urgent):
            urgent.append(crowd(2, priority=1))
            urgent[0].result()

        with pytest.MonkeyPatch.context() as patch, engine.trace() as trace:
            with device_held(engine):
                futures = {n: crowd(n, timeout=60) for n in LENGTHS}
                at_step(patch, step, overtake)
            assert all(same(future.result(), alone[n]) for n, future in futures.items())
        assert same(urgent[0].result(), alone[2]) and company_of(trace) == [3, 3, 3, 3, 0]
        order = finish_order(trace)
        assert order[0] == max(order)
        assert sum(s.kind == "compute" and s.request == min(order) for s in trace.spans) == 2


def test_a_late_request_catches_up_unless_the_group_is_far_ahead(loaded, crowd):
    engine, _, alone = loaded
    has_joined = []
    for step in itertools.count():
        late = []
        with pytest.MonkeyPatch.context() as patch, engine.trace() as trace:
            with device_held(engine):
                futures = {n: crowd(n, timeout=60) for n in LENGTHS}
                at_step(patch, step, lambda late=late: late.append(crowd(2)))
            assert all(same(future.result(), alone[n]) for n, future in futures.items())
            if not late:
                break
            assert same(late[0].result(), alone[2])
        has_joined.append(company_of(trace)[-1] == 4)
    assert has_joined == sorted(has_joined, reverse=True)
    assert sum(has_joined) > 3 and not has_joined[-1]


@pytest.mark.parametrize("place", [0, 1], ids=["leader", "follower"])
def test_a_bad_index_fails_only_its_own_request(loaded, place):
    engine, model, alone = loaded
    feeds = [sentence(7), sentence(7)]
    feeds.insert(place, {"words": np.array([1, WORDS])})
    with engine.trace() as trace, ThreadPoolExecutor(3) as pool, device_held(engine):
        futures = [submit(engine, pool, model.run, feed) for feed in feeds]
    with pytest.raises(fe.InputError, match=str(WORDS)):
        futures.pop(place).result()
    assert all(same(each.result(), alone[7]) for each in futures) and company_of(trace) == [2] * 3


@pytest.mark.parametrize("place", [0, 1], ids=["leader", "follower"])
def test_a_request_times_out_while_its_group_waits(loaded, crowd, place):
    engine, _, alone = loaded
    with device_held(engine):
        futures = [crowd(7, timeout=0.1 if n == place else None) for n in range(3)]
        assert isinstance(futures.pop(place).exception(), TimeoutError)
    assert all(same(each.result(), alone[7]) for each in futures)


def test_large_requests_and_other_priorities_stay_apart(loaded, crowd):
    engine, model, alone = loaded
    with engine.trace() as trace, ThreadPoolExecutor() as pool:
        with device_held(engine):
            futures = [
                crowd(7),
                crowd(7, priority=1),
                crowd(7),
                pool.submit(model.run, sentence(100)),
            ]
            wait_until(lambda: engine._runtime.devices[0].compute_queue.waiters == 3)
        assert all(same(f.result(), alone[n]) for f, n in zip(futures, (7, 7, 7, 100), strict=True))
    assert company_of(trace) == [1, 0, 1, 0]


def test_a_request_does_not_join_a_leader_with_a_later_deadline(loaded, crowd):
    engine, model, _ = loaded
    with engine.trace() as trace, ThreadPoolExecutor() as pool:
        with device_held(engine):
            first = crowd(7)
            urgent = pool.submit(list, model.stream([sentence(7)], deadline=600))
            wait_until(lambda: len(members_of(engine)) == 2)
        assert first.result() and urgent.result()
    assert company_of(trace) == [0, 0]


def test_a_group_is_limited_in_members_and_counts_as_one_request(loaded, crowd):
    engine, _, alone = loaded
    with device_held(engine):
        futures = [crowd(1) for _ in range(35)]
        assert [len(group.members) for group in groups_of(engine)] == [32, 3]
        wait_until(lambda: engine._runtime.context.admission.holders == 2)
    assert all(same(each.result(), alone[1]) for each in futures)


def test_a_given_max_requests_counts_every_request():
    with fe.Engine(["cpu"], threads=1, max_requests=3) as engine, ThreadPoolExecutor(5) as pool:
        model, admission = engine.load(encoder()), engine._runtime.context.admission
        with device_held(engine):
            futures = [pool.submit(model.run, sentence(2)) for _ in range(5)]
            wait_until(lambda: len(members_of(engine)) == 3 and admission.waiters == 2)
        assert all(each.result() for each in futures)


def test_closing_the_engine_stops_a_whole_group():
    with fe.Engine(["cpu"], threads=1) as engine, ThreadPoolExecutor(3) as pool:
        model = engine.load(encoder())
        with device_held(engine):
            futures = [submit(engine, pool, model.run, sentence(2)) for _ in range(3)]
            engine.close()
    assert all(isinstance(each.exception(), fe.ClosedError) for each in futures)


@pytest.mark.parametrize("victim", [1, 3], ids=["leader", "follower"])
async def test_tasks_share_passes_on_one_thread_and_one_is_cancelled(victim):
    async with fe.AsyncEngine(["cpu"], threads=2) as engine:
        model, found = await engine.load(encoder()), {}
        alone = {n: await model.run(sentence(n)) for n in range(1, 9)}
        scopes = {n: trio.CancelScope() for n in alone}

        async def run(n):
            with scopes[n]:
                found[n] = await model.run(sentence(n))

        with assert_no_leaks(engine), engine.trace() as trace:
            async with trio.open_nursery() as nursery:
                with device_held(engine):
                    for n in alone:
                        nursery.start_soon(run, n)
                        await until(lambda n=n: len(members_of(engine)) == n)
                    assert [bool(each.thread) for each in members_of(engine)] == [True] + [
                        False
                    ] * 7
                    scopes[victim].cancel()
                    await until(lambda: scopes[victim].cancelled_caught)
                    await until(lambda: sum(not m.has_left for m in members_of(engine)) == 7)
    assert company_of(trace) == [6] * 7
    assert all(same(found[n], alone[n]) for n in alone if n != victim)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_storm_of_tasks_that_are_cancelled_at_random(loaded, backend):
    (_, _, alone), choose, results = loaded, random.Random(0), []

    async def client(model):
        for _ in range(30):
            n = choose.choice([1, 2, 7])
            with anyio.move_on_after(choose.choice([60, 0.004 * choose.random()])):
                outputs = await model.run(sentence(n), priority=choose.random() < 0.1)
                results.append(same(outputs, alone[n]))

    async def main():
        async with fe.AsyncEngine(["cpu"], threads=2) as engine:
            model = await engine.load(encoder())
            with assert_no_leaks(engine):
                async with anyio.create_task_group() as tasks:
                    for _ in range(16):
                        tasks.start_soon(client, model)
            assert not groups_of(engine) and not engine._runtime.context.groups._waking

    anyio.run(main, backend=backend)
    assert len(results) > 100 and all(results)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("role", ["leader", "follower"])
def test_ctrl_c_at_every_point_of_a_run_in_a_group(loaded, role):
    engine, model, alone = loaded
    weights, had_company = in_use(engine), 0

    def surround(pool, is_held, has_ended):
        """Puts the main thread's request into a group with two others, if it gets so far."""
        with device_held(engine):
            others = [submit(engine, pool, model.run, sentence(1))] if role == "follower" else []
            is_held.set()
            wait_until(lambda: len(members_of(engine)) > len(others) or has_ended.is_set())
            others += [submit(engine, pool, model.run, sentence(1))]
            return others, len(members_of(engine)) > len(others)

    with ThreadPoolExecutor(3) as pool:
        for number in itertools.count():
            is_held, has_ended = threading.Event(), threading.Event()
            surrounding = pool.submit(surround, pool, is_held, has_ended)
            is_held.wait()
            was_interrupted = interrupted_at(number, lambda: model.run(sentence(2)))
            has_ended.set()
            others, was_together = surrounding.result()
            had_company += was_together
            assert all(same(each.result(), alone[1]) for each in others), number
            wait_until(lambda: holds_only(engine, weights) and not groups_of(engine))
            if not was_interrupted:
                break
    assert had_company > 10


def test_a_storm_of_sizes_priorities_and_timeouts(loaded):
    engine, model, alone = loaded

    def call(seed):
        choose = random.Random(seed)
        for _ in range(25):
            n, timeout = choose.choice([1, 1, 2, 7, 7, 33]), choose.choice([None, None, 0.003])
            with suppress(TimeoutError):
                outputs = model.run(sentence(n), priority=choose.random() // 0.9, timeout=timeout)
                assert same(outputs, alone[n])

    with assert_no_leaks(engine), engine.trace() as trace, ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(12)))
    assert any(company_of(trace)) and not groups_of(engine)


def test_a_newcomer_may_ask_after_a_member_that_has_gone_on_to_its_next_task(loaded, crowd):
    engine, _, alone = loaded
    with device_held(engine):
        first = crowd(1)
        [member] = members_of(engine)
        frame, member.context.state = member.context.state, None  # as a next task leaves it
        second = crowd(2)
        member.context.state = frame
    assert same(first.result(), alone[1]) and same(second.result(), alone[2])
