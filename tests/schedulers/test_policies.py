"""Placement policies, in virtual time against brute force, and on real devices."""

import itertools
import random
import statistics
import threading

import networkx as nx
import numpy as np
import pytest
import trio
import trio.testing

import flowengine as fe
from flowengine.devices.opencl.device import OpenClDevice
from flowengine.schedulers.routing import probe
from flowengine.testing import SimulatedDevice, assert_overlap
from tests.schedulers.test_plans import reshape_by_input
from tests.support.nets import (
    WHOLE_PANELS,
    Net,
    assert_matches,
    chain,
    endless,
    peer,
    plan_of,
    wait_until,
)
from tests.support.virtual import DIAMOND, X, computing, dag, devices_of, drain, line, timed

POLICIES = ["auto", "ordered", "latency", "pipeline", "replicas"]


class Scenario:
    """A random DAG, and a GPU of 0.2 to 50 times the CPU's speed behind a link that may be slow."""

    def __init__(self, seed, nodes):
        choose, names = random.Random(seed), [f"n{number}" for number in range(nodes)]
        self.edges = {
            name: choose.sample(names[:number], min(number, choose.choice([0, 1, 1, 2, 3])))
            for number, name in enumerate(names)
        }
        self.widths = {name: choose.randint(1, 50) for name in ("x", *names)}
        speed = 0.2 * 250 ** choose.random()
        self.seconds = {"cpu": {name: choose.uniform(0.1, 2) for name in names}}
        self.seconds["gpu"] = {
            name: seconds / speed * choose.uniform(0.5, 2)
            for name, seconds in self.seconds["cpu"].items()
        }
        self.bandwidth = 100 * 10 ** choose.uniform(-0.5, 2)  # a tensor takes up to 6 s
        self.graph, self.x = dag(self.edges, self.widths), np.ones(self.widths["x"], "float32")

    def devices(self, **options):
        cpu, gpu = (lambda w, times=times: times[w.name] for times in self.seconds.values())
        return [
            SimulatedDevice("cpu", seconds=cpu, **options),
            SimulatedDevice("gpu", seconds=gpu, bandwidth=self.bandwidth, **options),
        ]

    def optimum(self):
        """Every placement in every order. No copy waits for another, so this is if anything low."""
        graph = nx.DiGraph(self.edges).reverse()
        orders, best = list(nx.all_topological_sorts(graph)), np.inf
        copy = {name: 4 * width / self.bandwidth for name, width in self.widths.items()}
        for devices in itertools.product(self.seconds, repeat=len(self.edges)):
            where = dict(zip(self.edges, devices, strict=True), x="cpu")
            for order in orders:
                ends, free = {"x": 0}, {"cpu": 0, "gpu": 0}
                for name in order:
                    device, reads = where[name], self.edges[name] or ["x"]
                    ready = max(ends[r] + copy[r] * (where[r] != device) for r in reads)
                    ends[name] = free[device] = (
                        max(ready, free[device]) + self.seconds[device][name]
                    )
                leaves = (name for name in graph if not graph.out_degree(name))
                best = min(best, max(ends[n] + copy[n] * (where[n] == "gpu") for n in leaves))
        return best


async def test_makespans_are_near_the_brute_force_optimum(autojump_clock):
    excess = {"latency": [], "auto": []}
    for seed in range(200):
        scenario = Scenario(seed, nodes=4 + seed % 3)
        optimum = scenario.optimum()
        async with fe.AsyncEngine(scenario.devices()) as engine:
            for policy, found in excess.items():
                model = await engine.load(scenario.graph, placement=policy)
                found.append(await timed(model.run(scenario.x)) / optimum)
    print({policy: (statistics.mean(found), max(found)) for policy, found in excess.items()})
    for found in excess.values():
        assert min(found) >= 1 - 1e-9 and statistics.mean(found) <= 1.1


@pytest.mark.parametrize("seed", range(300))
async def test_results_and_dependencies_hold_in_any_completion_order(autojump_clock, serial, seed):
    scenario, policy = Scenario(seed, nodes=3 + seed % 13), POLICIES[seed % 5]
    inputs = [scenario.x * number for number in range(4)]
    expected = [serial.load(scenario.graph).run(x) for x in inputs]
    async with fe.AsyncEngine(scenario.devices(seed=seed)) as engine:
        pins = {"n1": "gpu", "n2": "cpu"} if seed % 3 == 0 else {}
        model = await engine.load(scenario.graph, placement=policy, pins=pins)
        with engine.trace(per_workload=True) as trace:
            stream = engine.stream(lambda n: model.run(inputs[n], priority=n % 2), range(4))
            for number, outputs in await drain(stream):
                assert_matches(outputs, expected[number], tolerance=0)

    spans = {(span.request, span.name): span for span in computing(trace)}
    assert len(spans) == len(computing(trace)) == 4 * len(scenario.edges)
    for (request, name), span in spans.items():
        assert span.device == pins.get(name, span.device)
        for read in scenario.edges[name]:
            earlier, link = spans[request, read], 4 * scenario.widths[read] / scenario.bandwidth
            assert earlier.end + link * (earlier.device != span.device) <= span.start + 1e-9
    for device in scenario.seconds:
        own = sorted(computing(trace, device), key=lambda span: span.start)
        assert all(a.end <= b.start for a, b in itertools.pairwise(own))


@pytest.fixture(scope="module")
def serial():
    with fe.Engine(["reference"]) as engine:
        yield engine


def pair(cpu, gpu, **options):
    return [SimulatedDevice("cpu", seconds=cpu), SimulatedDevice("gpu", seconds=gpu, **options)]


async def test_latency_runs_branches_side_by_side(autojump_clock, flow_engine):
    engine = await flow_engine(pair(1, 1))
    model = await engine.load(dag(DIAMOND), placement="latency")
    with engine.trace() as trace:
        assert await timed(model.run(X)) == 3
    assert_overlap(trace, "cpu", "gpu", at_least=1)
    reason = model.plan().to_dict()["workloads"][1]["reason"]
    assert reason == "the request ends soonest with it here; it takes 1 s on cpu, 1 s on gpu"


async def test_latency_gives_long_branches_to_the_devices_that_suit_them(
    autojump_clock, flow_engine
):
    edges = {
        f"{side}{n}": [f"{side}{n - 1}"] * bool(n)
        for side, k in [("a", 60), ("b", 120)]
        for n in range(k)
    }
    engine = await flow_engine(pair(2, 1, bandwidth=16))
    model = await engine.load(dag(edges), placement="latency")
    assert await timed(model.run(X)) <= 122


async def test_a_pipeline_is_balanced_and_overlaps_requests(autojump_clock, flow_engine):
    engine = await flow_engine(pair(3, 1, bandwidth=16))
    model = await engine.load(line(8), placement="pipeline")
    assert sorted(devices_of(model).values()) == ["cpu"] * 2 + ["gpu"] * 6
    assert len(model.plan().to_dict()["segments"]) == 2
    assert await timed(drain(model.stream([X] * 50))) <= 6 * 50 + 9


async def test_a_pipeline_is_cut_where_little_crosses(autojump_clock, flow_engine):
    widths = {f"n{number}": 400 for number in (0, 1, 2, 4)}
    edges = {f"n{n}": [f"n{n - 1}"] * bool(n) for n in range(6)}
    engine = await flow_engine(pair(1, 1, bandwidth=16))
    devices = list(devices_of(await engine.load(dag(edges, widths), placement="pipeline")).values())
    assert devices[0] == devices[3] != devices[4] == devices[5]


@pytest.mark.parametrize("policy", ["replicas", "auto"])
async def test_each_request_goes_where_it_will_end_first(autojump_clock, flow_engine, policy):
    engine = await flow_engine(pair(2, 1))
    model = await engine.load(line(3), placement=policy)
    assert await timed(model.run(X)) == 3 and set(devices_of(model).values()) == {"gpu"}
    with engine.trace() as trace:
        assert await timed(drain(model.stream([X] * 60, ordered=False))) <= 60 * 2 + 3
    assert len(computing(trace, "cpu")) in (19, 20)


async def test_auto_keeps_to_one_device_when_that_wins(autojump_clock, flow_engine):
    for devices, winner in [(pair(50, 1), "gpu"), (pair(1, 0.1, bandwidth=1), "cpu")]:
        engine = await flow_engine(devices)
        model = await engine.load(dag(DIAMOND))
        with engine.trace() as trace:
            await drain(model.stream([X] * 20))
        assert {span.device for span in computing(trace)} == {winner}


async def test_auto_follows_the_load_of_other_models(autojump_clock, flow_engine):
    engine = await flow_engine(pair(2, 1))
    hog, model = await engine.load(line(30), pins={"*": "gpu"}), await engine.load(line(2))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(hog.run, X)
        await trio.sleep(0.5)
        assert await timed(model.run(X)) == 4  # on cpu
        assert await timed(model.run(X, priority=1)) == 2.5  # on gpu, overtaking
    assert await timed(model.run(X)) == 2


async def test_auto_learns_that_a_device_has_become_slow(autojump_clock, flow_engine):
    seconds = {"gpu": 0.01}
    engine = await flow_engine(pair(0.02, lambda workload: seconds["gpu"]))
    model = await engine.load(line(1))
    await model.run(X)
    seconds["gpu"] = 0.1
    assert [round(await timed(model.run(X)), 2) for _ in range(6)][-2:] == [0.02, 0.02]
    seconds["gpu"] = 0.01
    await trio.sleep(60)
    assert await timed(model.run(X)) == pytest.approx(0.01)


@pytest.mark.parametrize("policy", POLICIES)
async def test_pins_and_refusals_override_every_policy(autojump_clock, flow_engine, policy):
    cpu = SimulatedDevice("cpu", seconds=9, supports=lambda w: w.name != "n3")
    gpu = SimulatedDevice("gpu", seconds=1, supports=lambda w: w.name not in ("n2", "n3"))
    model = await (await flow_engine([gpu, cpu])).load(
        line(6), placement=policy, pins={"n0": "cpu"}
    )
    found = {w["name"]: (w["device"], w["reason"]) for w in model.plan().to_dict()["workloads"]}
    assert found["n0"] == ("cpu", "pinned")
    assert found["n2"] == ("cpu", "gpu has no support for custom")
    assert found["n3"][0] == "reference" and "gpu" in [device for device, _ in found.values()]
    assert await model.run(X)


@pytest.mark.parametrize("discrete", [[], ["opencl"]])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_on_real_devices(opencl, policy, discrete):
    with fe.Engine(["cpu", "opencl"], threads=1, discrete=discrete) as engine:
        source, feed = chain(10, width=WHOLE_PANELS, rows=128, branch=True)
        model = engine.load(source, placement=policy)
        model.prepare({"x": (128, WHOLE_PANELS)})
        feeds = [{"x": feed["x"][:rows]} for rows in (128, 1, 0, 77, 128, 128, 128, 128)]
        with engine.trace() as trace:
            for each, outputs in model.stream(feeds):
                assert_matches(outputs, peer(source, each))
        if policy == "pipeline":
            assert {span.device for span in computing(trace)} == {"cpu", "opencl"}
        assert plan_of(model, feed)["placement"] == policy
        weights = 0 if policy == "ordered" else 4 * WHOLE_PANELS**2
        assert engine.device("opencl").memory().in_use == weights

        source, feed = reshape_by_input()
        feed["shape"] = np.array([3, 8])
        assert_matches(engine.load(source, placement=policy).run(feed), peer(source, feed))


def test_costs_are_measured_once_and_cached(opencl, tmp_path, monkeypatch):
    runs, run = [], probe._Probe.run
    monkeypatch.setattr(probe._Probe, "run", lambda self: (runs.append(self), run(self)))

    def reasons():
        runs.clear()
        with fe.Engine(["cpu", "opencl"], cache_dir=tmp_path) as engine:
            source, feed = chain(3, width=64)
            plan = plan_of(engine.load(source, placement="latency"), feed)
        return [workload["reason"] for workload in plan["workloads"]]

    first = reasons()
    assert len(runs) > 2 and "on cpu" in first[0] and "on opencl" in first[0]
    assert reasons() == first and len(runs) == 2
    for entry in (tmp_path / "costs").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert reasons() and len(runs) > 2


def test_measuring_calls_no_function_of_the_users_and_survives_bad_zeros(opencl):
    calls, graph = [], fe.Graph()
    x, picks = graph.input("x", (4, 4)), graph.input("picks", (2,), "int64")
    y = fe.layers.debug(x @ x, lambda *report: calls.append(report))
    graph.output("y", fe.layers.gather(y, picks + 100))
    with fe.Engine(["cpu", "opencl", "reference"]) as engine:
        model = engine.load(graph, placement="latency")
        assert not calls
        assert model.run({"x": np.ones((4, 4), "f"), "picks": [-100, -99]})["y"].sum() == 32
    assert len(calls) == 1


def test_under_auto_cpu_answers_while_opencl_compiles(opencl, monkeypatch):
    compiling, go_on, compile_ = threading.Event(), threading.Event(), OpenClDevice.compile
    slow = lambda *arguments: (compiling.set(), go_on.wait(60), compile_(*arguments))[2]  # noqa: E731
    monkeypatch.setattr(OpenClDevice, "compile", slow)
    source, feed = chain(6, width=256, rows=128)
    with fe.Engine(["opencl", "cpu"]) as engine:
        model = engine.load(source)
        model.run(feed["x"][:1])
        assert not compiling.wait(0.05)  # it is too small to be worth it
        with engine.trace() as trace:
            assert_matches(model.run(feed), peer(source, feed))
            assert compiling.wait(60)
            assert_matches(model.run(feed), peer(source, feed))
        assert {span.device for span in computing(trace)} == {"cpu"}
        go_on.set()
        assert "on opencl" in plan_of(model, feed)["workloads"][0]["reason"]


def test_under_auto_a_device_that_fails_is_left_out_with_a_warning(opencl, monkeypatch):
    def broken(*_):
        raise fe.DeviceError("opencl: no compiler")

    monkeypatch.setattr(OpenClDevice, "compile", broken)
    source, feed = chain(6, width=256, rows=128)
    with fe.Engine(["cpu", "opencl"]) as engine:
        model = engine.load(source)
        with pytest.warns(UserWarning, match="keeps the model on cpu: opencl: no compiler"):
            model.prepare({"x": (128, 256)})
        assert_matches(model.run(feed), peer(source, feed))
        with pytest.raises(fe.DeviceError, match="no compiler"):
            engine.load(source, placement="replicas")


def test_closing_a_model_stops_its_preparation_and_frees_everything(opencl):
    net = Net()
    source = net.model(net.MatMul(net.input([512, 256]), net.weights(256, 256)))
    with fe.Engine(["cpu", "opencl"]) as engine:
        engine.load(source).close()
        wait_until(lambda: not any(thread.is_alive() for thread in engine._runtime._threads))
        assert [engine.device(name).memory().in_use for name in ("cpu", "opencl")] == [0, 0]
        engine.load(source)
    assert not any(thread.is_alive() for thread in engine._runtime._threads)


async def test_a_slow_link_counts_towards_a_devices_backlog(autojump_clock, flow_engine):
    model = await (await flow_engine(iter(pair(5, 0.1, bandwidth=8)))).load(line(1))
    assert await timed(drain(model.stream([X] * 70, ordered=False))) < 110


async def test_a_request_avoids_a_device_that_handles_have_filled(autojump_clock, flow_engine):
    engine = await flow_engine(pair(2, 1, bandwidth=1e9), memory_limit=1000)
    model = await engine.load(line(1))
    with engine.device("gpu").allocate(990, "uint8"):
        assert await timed(model.run(X)) == 2
    assert await timed(model.run(X)) == pytest.approx(1)


async def test_plan_does_not_stop_a_loop_that_requests_need():
    async with fe.AsyncEngine(["cpu", "reference"]) as engine, trio.open_nursery() as nursery:
        model = await engine.load(chain()[0], placement="latency")
        source, feed = endless()
        nursery.start_soon((await engine.load(source, placement="ordered")).run, feed)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(fe.InputError, match=r"await model\.prepare"):
            model.plan({"x": (4, 16)})
        nursery.cancel_scope.cancel()


def test_under_auto_a_device_without_room_is_left_empty(opencl):
    source, feed = chain(6, width=256, rows=128)
    with fe.Engine(["opencl", "cpu"], memory_limit=2**21) as engine:
        model = engine.load(source)
        with (
            engine.device("opencl").allocate(2**21 - 300_000, "uint8"),
            pytest.warns(UserWarning, match="keeps the model on cpu: opencl: measuring needs"),
        ):
            assert "could not be prepared" in plan_of(model, feed)["workloads"][0]["reason"]
        assert engine.device("opencl").memory().in_use == 0
        assert_matches(model.run(feed), peer(source, feed))
