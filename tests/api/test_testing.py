"""The test kit, its pytest plugin, its docs page, and the example that it drives."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import trio

import flowengine as fe
from examples import live_frames
from flowengine import testing
from flowengine.schedulers.execution import work
from flowengine.testing import SimulatedDevice
from tests.support.nets import assert_matches, chain, peer
from tests.support.virtual import DIAMOND, X, dag, drain, line, timed

ROOT = Path(__file__).parents[2]


async def test_an_engine_of_simulated_devices_starts_no_thread(autojump_clock, monkeypatch):
    def forbidden(*arguments, **options):
        raise AssertionError("a thread was started")

    monkeypatch.setattr(threading.Thread, "start", forbidden)
    monkeypatch.setattr(trio.lowlevel, "start_thread_soon", forbidden)
    monkeypatch.setattr(work, "start_thread_soon", forbidden)
    monkeypatch.setattr(trio.to_thread, "run_sync", forbidden)
    source, feed = chain(3)
    gpu = SimulatedDevice("gpu", seconds=2, bandwidth=256, supports=lambda w: "1" not in w.name)
    async with fe.AsyncEngine([gpu]) as engine:
        model = await engine.load(source)
        await model.prepare({"x": (4, 16)})
        with engine.trace() as trace:
            assert_matches(await model.run(feed), peer(source, feed))
        x = await engine.transfer(engine.device("reference").import_tensor(feed["x"]), "gpu")
        assert await timed(model.run(x, keep_on_device=True)) == 6
    assert [(span.queue, span.device, span.start, span.end) for span in trace.spans] == [
        ("upload", "gpu", 0, 1),
        ("compute", "gpu", 1, 3),
        ("download", "gpu", 3, 4),
        ("compute", "reference", 4, 4),
        ("upload", "gpu", 4, 5),
        ("compute", "gpu", 5, 7),
        ("download", "gpu", 7, 8),
    ]


async def test_transfers_overlap_computing(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("gpu", seconds=1, bandwidth=16)], max_requests=3)
    assert await timed(drain((await engine.load(line(1))).stream([X] * 10))) == 12


def test_simulated_devices_also_serve_a_blocking_engine_beside_real_ones():
    source, feed = chain(4, width=256, rows=256)
    with fe.Engine([SimulatedDevice("npu", seconds=1e-4, bandwidth=1e9), "cpu"]) as engine:
        for policy in ("auto", "pipeline"):
            assert_matches(engine.load(source, placement=policy).run(feed), peer(source, feed))


async def test_a_seed_shuffles_completions_and_repeats_them(autojump_clock):
    async def order(seed):
        devices = [SimulatedDevice(name, seconds=1, seed=seed) for name in "ab"]
        async with fe.AsyncEngine(devices) as engine:
            model = await engine.load(dag(DIAMOND), pins={"right": "b", "[!r]*": "a"})
            with engine.trace(per_workload=True) as trace:
                await model.run(X)
        return tuple(span.name for span in trace.spans if span.kind == "compute")

    orders = [await order(seed) for seed in range(8)]
    assert len(set(orders)) == 2 and orders == [await order(seed) for seed in range(8)]


async def test_the_assertions_can_fail(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice(name, seconds=1) for name in "ab"])
    model = await engine.load(dag(DIAMOND), placement="latency")
    with engine.trace() as trace, testing.assert_no_leaks(engine):
        await model.run(X)
        await model.run(X)
    testing.assert_overlap(trace, "a", "b", at_least=2)
    with pytest.raises(AssertionError, match="together for 2 s, but at least 3 s"):
        testing.assert_overlap(trace, "a", "b", at_least=3)
    with pytest.raises(AssertionError, match="devices that computed: a, b"):
        testing.assert_overlap(trace, "a", "c")
    for wrong in ([1, 0], [0, 2]):
        with pytest.raises(AssertionError, match=r"the trace has \[0, 1\]"):
            testing.assert_order(trace, wrong)
    with pytest.raises(AssertionError, match="16 more bytes"), testing.assert_no_leaks(engine):
        kept = await model.run(X, keep_on_device=True)
    kept["join"].release()


@pytest.mark.parametrize(
    "name, options",
    [
        ("reference", {"seconds": 1}),
        ("a", {"seconds": -1}),
        ("a", {"seconds": 1, "bandwidth": 0}),
        ("a", {"seconds": 1, "fail": True}),
        ("a", {"seconds": 1, "results": "zero"}),
    ],
)
def test_a_bad_simulated_device(name, options):
    with pytest.raises(fe.InputError):
        SimulatedDevice(name, **options)


def run_pytest(folder, text):
    (folder / "pytest.ini").write_text("[pytest]\ntrio_mode = true\n")
    (folder / "test_it.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_the_plugin_costs_other_projects_no_import(tmp_path):
    text = "import sys\ndef test():\n    assert 'flowengine' not in sys.modules\n"
    assert "1 passed" in run_pytest(
        tmp_path, text + "    assert 'pytest_flowengine' in sys.modules"
    )


def test_the_docs_page_passes_and_the_fixture_finds_a_leak(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    leak = """
kept = []
async def test_leak(flow_engine):
    kept.append((await flow_engine([SimulatedDevice("a", seconds=1)])).device("a").allocate(3))
"""
    report = run_pytest(tmp_path, "\n".join([*blocks, leak]))
    assert "12 passed, 1 error" in report and "<Tensor float32(3) on a> unreleased" in report


async def test_the_live_example_drops_stale_frames(autojump_clock, flow_engine):
    engine = await flow_engine([SimulatedDevice("npu", seconds=0.01)])
    seen = await live_frames.watch(engine, fps=100, count=120)
    numbers = [frame.number for frame, _, _ in seen]
    assert numbers == sorted(numbers) and numbers[-1] == 119 and 10 < len(seen) < 40
    assert all(frame.colour == colour for frame, colour, _ in seen)
    assert {colour for _, colour, _ in seen} == set(live_frames.COLOURS)
    assert np.max([late for *_, late in seen]) < 0.3


def test_the_live_example_runs_on_real_devices():
    command = [sys.executable, ROOT / "examples/live_frames.py", "--frames", "60", "--fps", "1000"]
    summary = subprocess.check_output(command, text=True).splitlines()[-1]
    kept, right = map(int, re.match(r"(\d+) of 60 frames kept, (\d+) right", summary).groups())
    assert kept == right > 0


@pytest.mark.parametrize("results", ["computed", "zeros"])
@pytest.mark.parametrize("count", [1, 2])
async def test_a_duration_can_follow_the_model_and_the_shapes(autojump_clock, results, count):
    offered, asked = set(), set()

    def seconds(workload):
        [x], [y] = workload.inputs, workload.outputs
        assert x.shape == x.type.shape == x.dims == y.shape and x.name == "x" and y.producer
        assert workload in offered and workload.op.name == "softmax"
        return x.shape[0] * {"slow": 10, "quick": 1}[workload.model_name]

    def fail(workload):
        asked.add((workload.model_name, workload.outputs[0].shape))

    options = {"seconds": seconds, "fail": fail, "supports": lambda w: not offered.add(w)}
    devices = [SimulatedDevice(name, results=results, **options) for name in "ab"[:count]]
    graph = fe.Graph()
    graph.output("y", fe.layers.softmax(graph.input("x", ("rows", 4))))
    async with fe.AsyncEngine(devices) as engine:
        slow, quick = [await engine.load(graph, name=name) for name in ("slow", "quick")]
        for model, rows, expected in ((slow, 3, 30), (quick, 3, 3), (slow, 5, 50)):
            assert await timed(model.run(np.ones((rows, 4), "float32"))) == expected
    assert asked == {("slow", (3, 4)), ("quick", (3, 4)), ("slow", (5, 4))}
