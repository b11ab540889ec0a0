"""The cpu device's compiler and its disk cache."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import flowengine as fe
from flowengine.devices import cache
from flowengine.devices.cpu import cores, jit, runner
from flowengine.devices.cpu.cores import step_aside
from tests.devices.test_instruction_sets import SETS, kernels_of
from tests.support.nets import Net, assert_matches, chain, peer, wait_until


def run(cache_dir):
    source, feed = chain()
    with fe.Engine(["cpu"], cache_dir=cache_dir) as engine:
        assert_matches(engine.load(source).run(feed), peer(source, feed))


@pytest.fixture
def compiled(monkeypatch):
    """The IR of everything that is compiled."""
    sources, compile_object = [], jit.compile_object
    monkeypatch.setattr(
        jit, "compile_object", lambda ir, machine: sources.append(ir) or compile_object(ir, machine)
    )
    return sources


def test_kernels_are_vector_code_and_are_compiled_once(tmp_path, compiled):
    run(tmp_path)
    lanes = jit.InstructionSet.of_host().target.lanes
    assert sum(f"llvm.fmuladd.v{lanes}f32" in source for source in compiled) == 1
    compiled.clear()
    run(tmp_path)
    assert not compiled


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + b"x", lambda b: b""]
)
def test_a_damaged_cache_is_rebuilt(tmp_path, compiled, damage):
    run(tmp_path)
    entries = list((tmp_path / "cpu").iterdir())
    for entry in entries:
        entry.write_bytes(damage(entry.read_bytes()))
    run(tmp_path)
    run(tmp_path)
    assert len(compiled) == 2 * len(entries) > 0


def test_another_version_does_not_use_the_cache(tmp_path, compiled, monkeypatch):
    run(tmp_path)
    count = len(compiled)
    monkeypatch.setattr(cache, "version", lambda: "next")
    run(tmp_path)
    assert len(compiled) == 2 * count


def test_the_winograd_family_covers_each_form():
    target = SETS["avx2"][0].target
    kernels = [signature.kernel for signature in kernels_of("winograd", target)]
    forms = {(type(k).__name__, k.patches.size) for k in kernels if hasattr(k, "patches")}
    assert forms >= {("BlockedWinograd", 4), ("OutputTransform", 4), ("OutputTransform", 2)}


@pytest.mark.parametrize("name", ["avx2", "neon"])
def test_the_family_of_sequences_covers_each_form(name):
    signatures = kernels_of("winograd_along_sequences", SETS[name][0].target)
    segments = [each.kernel.segments for each in signatures if hasattr(each.kernel, "segments")]
    assert {(each.points, each.count) for each in segments} == {(7, 2), (8, 3), (5, 1), (6, 1)}


def test_one_model_takes_arrays_of_every_layout_in_turn(cpu):
    source, feed = chain(rows=16)
    model, x = cpu.load(source), feed["x"]
    [first] = model.run(feed).values()
    unaligned = np.frombuffer(b"x" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for given in (-x, x.T, x[::-1], x[:3], x.astype(">f4"), unaligned) * 2:
        assert_matches(model.run(given), peer(source, {"x": np.array(given, "f", order="C")}))
    assert_matches({"y": first}, {"y": next(iter(peer(source, feed).values()))})
    with pytest.raises(fe.InputError, match="must have dtype float32"):
        model.run(x.view("int32"))
    model.close()
    with pytest.raises(fe.ClosedError):
        model.run(feed)


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write to the kernel cache"):
        run(tmp_path / "file")


@pytest.mark.parametrize("kind", ["one sign", "whole numbers", "not optimised"])
def test_convolutions_that_must_keep_exact_zeros(cpu, kind):
    net = Net()
    x = net.input([1, 32, 28, 28], values=(net.random.random((1, 28, 28)) > 0.95).repeat(32, 0))
    weights = net.weights(32, 32, 3, 3)
    weights = {"one sign": abs(weights), "whole numbers": weights.round()}.get(kind, weights)
    source = net.model(net.Conv(x, weights, pads=[1] * 4))
    [found] = cpu.load(source, optimize=kind != "not optimised").run(net.feed).values()
    [expected] = peer(source, net.feed).values()
    assert (expected == 0).mean() > 0.3 and not found[expected == 0].any()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can move a thread")
def test_a_leader_leaves_the_cores_that_are_taken_and_is_not_pinned():
    allowed = os.sched_getaffinity(0)
    for free in allowed:
        assert step_aside(allowed - {free}) == free
        assert os.sched_getaffinity(0) == allowed
    assert step_aside(allowed) in allowed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can move a thread")
def test_a_leader_prefers_a_big_core(tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(cores, "_CORES", tmp_path)
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="aarch64"))
    monkeypatch.setattr(cores, "_little_cores", cores._little_cores.__wrapped__)
    for big in sorted(allowed)[:2]:
        for core in allowed:
            (tmp_path / f"cpu{core}").mkdir(exist_ok=True)
            (tmp_path / f"cpu{core}/cpu_capacity").write_text("1024\n" if core == big else "414\n")
        assert step_aside([]) == big
        assert step_aside([big]) in (allowed - {big} or allowed)
        assert os.sched_getaffinity(0) == allowed
    (tmp_path / "cpu9999/cpu_capacity").mkdir(parents=True)  # so that it cannot be read
    assert step_aside([]) in allowed


def test_helpers_share_a_long_product_and_offer_their_cores():
    source, feed = chain(layers=1, width=256, rows=256)
    expected = peer(source, feed)
    with fe.Engine(["cpu"], threads=2) as engine:
        model, state = engine.load(source), engine._runtime.devices[0]._pool._state
        header, helper = state.array(0, (2, runner.LINE), np.dtype("int64"))

        def offers_again(after):
            assert_matches(model.run(feed), expected)
            return helper[runner.NEXT_OFFER] > after

        wait_until(lambda: offers_again(0))
        first = int(helper[runner.NEXT_OFFER])
        wait_until(lambda: offers_again(first))  # so the CPU's counter advances
        assert header[runner.OFFERS] >= 2
