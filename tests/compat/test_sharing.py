"""The sessions of a process share engines, and so their threads."""

import gc
import json
import threading
import weakref
from pathlib import Path

import pytest

from flowengine import compat
from flowengine.devices import host
from tests.support.nets import chain, wait_for_cache_writers, wait_until

SOURCE, FEED = chain(branch=True)


def session(source=SOURCE, **options):
    options = compat.SessionOptions(**options)
    return compat.InferenceSession(source.SerializeToString(), options, ["CPUExecutionProvider"])


@pytest.fixture(autouse=True)
def six_cores(monkeypatch):
    gc.collect()
    monkeypatch.setattr(host, "cores", lambda: 6)


@pytest.mark.parametrize(
    "threads, engines, workers", [(0, 1, 5), (6, 1, 5), (4, 1, 3), (3, 2, 4), (1, 5, 0)]
)
def test_five_sessions_have_no_more_threads_than_cores(threads, engines, workers):
    before = set(threading.enumerate())

    def started():
        return [each.name for each in set(threading.enumerate()) - before].count("flowengine-cpu")

    sessions = [session(intra_op_num_threads=threads) for _ in range(5)]
    assert (len({each._engine for each in sessions}), started()) == (engines, workers)
    del sessions[:4]
    gc.collect()
    assert (sessions[0].run(["side:0"], FEED)[0] == -FEED["x"]).all()
    sessions.clear()
    gc.collect()
    wait_until(lambda: not started())


def test_a_model_is_freed_with_its_session_though_the_engine_stays():
    kept = session()
    memory = kept._engine.device("cpu").memory
    before = memory().in_use
    large = session(chain(width=512)[0])
    assert memory().in_use >= before + 4 * 512**2
    wait_for_cache_writers()
    gc.disable()
    try:
        reference = weakref.ref(large)
        del large
        assert reference() is None and memory().in_use == before
    finally:
        gc.enable()


def test_a_profile_has_only_its_own_sessions_runs(tmp_path):
    profiled, other = session(enable_profiling=True, profile_file_prefix=tmp_path / "p"), session()
    for each in profiled, other, other:
        each.run(None, FEED)
    events = json.loads(Path(profiled.end_profiling()).read_text())["traceEvents"]
    assert sum(event.get("cat") == "compute" for event in events) == 3
