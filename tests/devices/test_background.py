"""Loading beside running models sets off no full collection, and leaves Python's settings alone."""

import gc
import subprocess
import sys

import pytest

import flowengine as fe
from flowengine.devices.background import giving_way
from flowengine.runtime import Runtime
from tests.support.nets import chain, wait_for_cache_writers


@pytest.fixture(autouse=True)
def nothing_in_the_background():
    wait_for_cache_writers()


@pytest.fixture
def full_collections():
    """Those that the collector begins by itself from now on."""
    begun = []

    def note(phase, info):
        if phase == "start" and info["generation"] == 2:
            begun.append(info)

    gc.collect()
    gc.callbacks.append(note)
    yield begun
    gc.callbacks.remove(note)


def lasting_objects():
    """Enough to make a full collection due."""
    return [[] for _ in range(len(gc.get_objects()) + 100_000)]


def test_objects_made_in_the_background_cause_no_full_collection(full_collections):
    counts = []
    for _ in range(2):  # since one time in sixteen is let through
        gc.collect()
        full_collections.clear()
        with giving_way():
            kept = lasting_objects()
        kept += [[] for _ in range(10_000)]
        counts.append(len(full_collections))
    assert min(counts) == 0
    kept += lasting_objects()
    assert full_collections  # the collector is at work again


def test_the_settings_come_back_after_the_last_work():
    before = sys.getswitchinterval(), gc.get_threshold()
    with pytest.raises(KeyError), giving_way():
        with giving_way():
            pass
        assert sys.getswitchinterval() < 0.001
        raise KeyError
    assert (sys.getswitchinterval(), gc.get_threshold()) == before


def test_a_setting_that_the_program_changes_meanwhile_stays():
    before = sys.getswitchinterval()
    try:
        with giving_way():
            sys.setswitchinterval(0.02)
        assert sys.getswitchinterval() == pytest.approx(0.02)
    finally:
        sys.setswitchinterval(before)


def test_objects_that_the_program_froze_stay_frozen():
    gc.freeze()
    try:
        with giving_way():
            lasting_objects()
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()


def test_a_second_model_loads_with_the_collector_on(monkeypatch):
    seen, compile_graph = [], Runtime.compile

    def watched(*arguments):
        seen.append((gc.isenabled(), sys.getswitchinterval() < 0.001))
        return compile_graph(*arguments)

    with fe.Engine(["reference"]) as engine:
        first = engine.load(chain()[0])
        monkeypatch.setattr(Runtime, "compile", watched)
        engine.load(chain()[0])
        first.close()
    assert seen == [(True, True)]


def test_an_engine_is_collected_as_work_ends_while_it_has_an_entry_to_write(tmp_path):
    script = """
import gc, sys, flowengine as fe
from flowengine.devices.background import giving_way
with giving_way():
    gc.collect(1)
    gc.disable()
    cycle = [fe.Engine(["cpu"], cache_dir=sys.argv[2]).load(sys.argv[1])]
    cycle.append(cycle)
    del cycle
"""
    (path := tmp_path / "model.onnx").write_bytes(chain()[0].SerializeToString())
    subprocess.run([sys.executable, "-c", script, path, tmp_path], check=True, timeout=60)
    assert len(list((tmp_path / "models").iterdir())) == 1
