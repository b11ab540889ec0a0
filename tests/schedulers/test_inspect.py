"""A plan's text and DOT, and saved traces."""

import json
import os
import shutil
import subprocess
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
import pytest

import flowengine as fe
from flowengine.report.contents import contents_of
from flowengine.testing import SimulatedDevice
from tests.schedulers.test_plans import reshape_by_input
from tests.schedulers.test_policies import POLICIES, Scenario, pair
from tests.support.nets import Net, chain
from tests.support.virtual import DIAMOND, X, dag, drain, line

HOSTILE = [
    '</script><img src=x onerror="document.title=1">',
    'a"]; n0 -> evil; "\\',
    "\x1b[2J\u202e\n\\N &amp; $data ${x} <!--",
    "__proto__",
]


def hostile_graph():
    return dag({name: HOSTILE[n - 1 : n] for n, name in enumerate(HOSTILE)})


def program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return shutil.which(name)


async def test_the_text_of_a_plan(autojump_clock, flow_engine):
    cpu = SimulatedDevice("cpu", seconds=lambda w: 1 + 2 * (w.name == "left"))
    gpu = SimulatedDevice("gpu", seconds=1, bandwidth=32, supports=lambda w: w.name == "right")
    engine = await flow_engine([cpu, gpu])
    plan = (await engine.load(dag(DIAMOND), placement="latency")).plan()
    lines = [" ".join(each.split()) for each in str(plan).splitlines()]
    assert lines[0].endswith(
        "4 workloads in 4 segments, predicted to take 5 s with launches (measured)"
    )
    assert "input x float32(4)" in lines and "output join float32(4)" in lines
    assert "stem cpu gpu copy 16 B gpu has memory of its own" in lines
    assert "on cpu, since gpu has no support for custom: stem, left, join" in lines
    assert "cpu 3 5 s stem .. join" in lines
    assert plan.to_dict()["critical_path"] == ["stem", "left", "join"]
    assert plan._repr_html_().startswith("<pre>Placement &#x27;latency")


def test_a_long_plan_is_cut_short_unless_it_is_asked_for_in_full(cpu):
    model = cpu.load(chain(30)[0])
    plan = model.plan({"x": (4, 16)})
    assert "guessed" in str(plan) and "and 22 more" in str(plan) and "full=True" in str(plan)
    model.prepare({"x": (4, 16)}, measure=True)
    full = plan.describe(full=True)
    assert "(measured)" in full and all(f"layer{n}/tanh" in full for n in range(30))
    assert [segment["bytes"] for segment in plan.to_dict()["segments"]] == [512]


def test_plans_with_no_workloads_or_with_deferred_nodes(cpu):
    net = Net()
    assert "0 workloads" in str(cpu.load(net.model(net.Identity(net.input([2])))).plan())
    plan = cpu.load(reshape_by_input()[0]).plan({"x": (4, 6)})
    assert "float32(?, ?)" in str(plan) and "reshape/shape" in plan.to_dot()
    assert json.loads(json.dumps(plan.to_dict()))["deferred"]


def test_graphviz_accepts_the_dot_file_and_names_stay_text(cpu):
    plan = cpu.load(hostile_graph()).plan()
    assert all(c.isprintable() or c == "\n" for c in plan.describe(full=True) + plan.to_dot())
    assert "<img" not in plan._repr_html_()
    drawn = subprocess.run(
        [program("dot"), "-Tsvg"], input=plan.to_dot(), text=True, capture_output=True
    )
    assert (drawn.returncode, drawn.stderr) == (0, "")
    picture = ElementTree.fromstring(drawn.stdout)
    labels = [node.text for node in picture.iterfind(".//{*}text")][::2]
    assert labels == [*HOSTILE[:2], r"\x1b[2J\u202e\n\N &amp; $data ${x} <!--", "__proto__"]
    assert sum(node.get("class") == "edge" for node in picture.iter()) == 3


@pytest.mark.parametrize("seed", range(20))
async def test_a_saved_trace_has_lanes_and_arrows_that_follow_the_plan(
    autojump_clock, tmp_path, seed
):
    scenario = Scenario(seed, nodes=8)
    async with fe.AsyncEngine(scenario.devices(seed=seed)) as engine:
        model = await engine.load(
            scenario.graph, placement=POLICIES[2 + seed % 2], pins={"n3": "gpu"}
        )
        with engine.trace() as trace:
            await drain(model.stream([scenario.x] * 5))
        transfers = model.plan().to_dict()["transfers"]
    trace.save(tmp_path / "trace.json")
    events = defaultdict(list)
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        events[event["ph"]].append(event)

    def span_around(point):
        lane = (span for span in events["X"] if span["tid"] == point["tid"])
        [span] = [each for each in lane if each["ts"] < point["ts"] < each["ts"] + each["dur"]]
        return span

    assert len(events["X"]) == len(trace.spans)
    assert {"compute", "upload"} <= {event["args"]["name"] for event in events["M"]}
    arrows = [tuple(map(span_around, ends)) for ends in zip(events["s"], events["f"], strict=True)]
    for a, b in arrows:
        assert a["args"] == b["args"] and a["ts"] + a["dur"] <= b["ts"] + 1e-3
    linked = {id(span) for arrow in arrows for span in arrow if span["cat"] == "transfer"}
    assert len(linked) == 5 * len(transfers)


@pytest.mark.parametrize("kind", ["both", "apart"])
def test_spans_on_real_devices_respect_the_plans_dependencies(request, kind):
    engine, (source, feed) = request.getfixturevalue(kind), reshape_by_input()
    model = engine.load(source, pins={"exp*": "opencl", "softmax*": "opencl", "add*": "reference"})
    with engine.trace(per_workload=True) as trace:
        list(model.stream([feed | {"shape": np.array([3, 8])}] * 4))
    spans = {(s.request, s.name): s for s in trace.spans if s.kind == "compute"}
    workloads = model.plan({"x": (4, 6)}).to_dict()["workloads"]
    pairs = [
        (spans[number, name], spans[number, workload["name"]])
        for number in {number for number, _ in spans}
        for workload in workloads
        for name in workload["after"]
        if (number, name) in spans and (number, workload["name"]) in spans
    ]
    assert {b.device for _, b in pairs} >= {"cpu", "reference"} and len(pairs) >= 16
    assert all(a.end <= b.start for a, b in pairs)


async def test_a_long_trace_keeps_its_newest_spans_and_says_so(
    autojump_clock, flow_engine, tmp_path
):
    engine = await flow_engine(pair(1, 1)[:1])
    model = await engine.load(line(10, prefix="<b>"))
    with engine.trace(per_workload=True, max_spans=25) as trace:
        for _ in range(10):
            await model.run(X)
    assert (len(trace.spans), trace.dropped, trace.spans[-1].end) == (25, 75, 100)
    assert "75 older ones" in trace._repr_html_() and "<b>" not in trace._repr_html_()
    trace.save(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"] == {"dropped": 75}
    fe.write_report(tmp_path / "report.html", model.plan(), trace)
    page = (tmp_path / "report.html").read_text()
    assert "oldest 75 spans were dropped" in page and "2 requests took 20 s" in page


def test_a_python_functions_time_is_marked_as_a_guess(cpu):
    graph = fe.Graph()
    x = graph.input("x", (4, 4))
    graph.output("y", fe.layers.custom(np.sort, [x @ x], x.type, name="sorting"))
    model = cpu.load(graph)
    model.prepare(measure=True)
    assert "(measured, but only guessed for sorting)" in str(model.plan())
    assert [w["is_measured"] for w in model.plan().to_dict()["workloads"]] == [True, False]


def test_a_report_takes_measured_times_only_from_requests_of_the_plans_shape(cpu):
    source, feed = chain(1)
    model = cpu.load(source)
    with cpu.trace(per_workload=True) as trace:
        model.run(feed)
    same, other = (contents_of(model.plan({"x": (n, 16)}), trace, "") for n in (4, 4096))
    [same], [other] = same["models"], other["models"]
    assert same["workloads"][0]["measured"] > 0 and other["workloads"][0]["measured"] is None
    assert "measured time" in same["sentences"][0] and "predicted time" in other["sentences"][0]
    assert "No request in the trace had the plan's shapes" in other["sentences"][0]
