"""Blocking streams."""

import itertools
import queue
import threading

import pytest

import flowengine as fe
from tests.support.nets import wait_until


def test_results_keep_their_order_although_work_overlaps(cpu):
    second_done = threading.Event()

    def work(number):
        assert number or second_done.wait(60)
        second_done.set()
        return number * 10

    assert list(cpu.stream(work, range(5))) == [(n, n * 10) for n in range(5)]


def test_unordered_results_come_as_they_finish(cpu):
    release = threading.Event()
    with cpu.stream(lambda n: n or release.wait(60), range(2), ordered=False) as stream:
        assert next(stream) == (1, 1)
        release.set()
        assert list(stream) == [(0, True)]


def test_items_are_read_lazily(cpu):
    read = []
    items = (read.append(n) for n in itertools.count())
    with cpu.stream(str, items, max_in_flight=3) as stream:
        assert not read
        for consumed in range(20):
            next(stream)
            wait_until(lambda expected=consumed + 3: len(read) >= expected)
            assert len(read) == consumed + 3


def test_a_result_does_not_wait_for_the_next_item(cpu):
    requests = queue.SimpleQueue()
    requests.put(1)
    for number, doubled in cpu.stream(lambda n: 2 * n, iter(requests.get, None)):
        requests.put(doubled if number < 8 else None)
    assert number == 8


@pytest.mark.parametrize("ordered", [True, False])
def test_failures(cpu, ordered):
    results = dict(cpu.stream(lambda n: 1 / n, [1, 0, 2], ordered=ordered, return_exceptions=True))
    assert isinstance(results.pop(0), ZeroDivisionError) and results == {1: 1, 2: 0.5}
    with pytest.raises(ZeroDivisionError):
        list(cpu.stream(lambda n: 1 / n, [1, 0, 2], ordered=ordered))


def test_a_failing_source_first_delivers_what_it_gave(cpu):
    stream = cpu.stream(str, (1 // n for n in (1, 1, 0)))
    assert [next(stream), next(stream)] == [(1, "1")] * 2
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_streams_nest(cpu):
    def total(count):
        return sum(result for _, result in cpu.stream(abs, range(count), max_in_flight=2))

    assert dict(cpu.stream(total, range(6), max_in_flight=2)) == {
        n: sum(range(n)) for n in range(6)
    }


def test_leaving_a_stream_spares_the_stream_that_feeds_it(cpu):
    frames = queue.SimpleQueue()
    frames.put(1)
    with cpu.stream(abs, iter(frames.get, None)) as upstream:
        with cpu.stream(sum, upstream, max_in_flight=1) as downstream:
            assert next(downstream) == ((1, 1), 2)
        frames.put(-2)
        assert next(upstream) == (-2, 2)
        with cpu.stream(sum, upstream) as waiting:
            frames.put(3)
            assert next(waiting) == ((3, 3), 6)
    frames.put(None)


def test_another_thread_may_close_a_stream_whose_nested_stream_is_waiting(cpu):
    never, entered = queue.SimpleQueue(), threading.Event()

    def nested(_):
        entered.set()
        return list(cpu.stream(abs, iter(never.get, None)))

    stream = cpu.stream(nested, [0])
    closer = threading.Thread(target=lambda: entered.wait(60) and stream.close())
    closer.start()
    assert list(stream) == []
    closer.join()
    never.put(None)


def test_a_nested_function_may_close_the_outer_stream(cpu):
    outer = cpu.stream(lambda _: list(cpu.stream(lambda _: outer.close(), [1])), [1])
    assert list(outer) == []


def test_drop_oldest_reads_on_and_keeps_only_the_newest(cpu):
    all_read = threading.Event()

    def items():
        yield from range(100)
        all_read.set()

    with cpu.stream(
        lambda n: all_read.wait(60), items(), max_in_flight=2, when_full="drop_oldest"
    ) as stream:
        assert list(stream) == [(0, True), (1, True), (99, True)]
    assert stream.dropped == 97
    with pytest.raises(fe.InputError, match="when_full must be one of"):
        cpu.stream(abs, [], when_full="drop")
