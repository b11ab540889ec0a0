"""What a plan says about the bodies of Ifs and Loops, and about the stages after deferred nodes."""

import json
import subprocess

import flowengine as fe
from flowengine.testing import SimulatedDevice
from tests.importers.test_onnx_control import layered
from tests.schedulers.test_inspect import program
from tests.support.applications import in_virtual_time
from tests.support.controls import ROWS, branching, looping
from tests.support.nets import chain, plan_of


def by_name(plan):
    return {each["name"]: each for each in plan["deferred"][0]["inner"]}


def test_the_arenas_of_bodies_and_later_stages_are_counted(cpu):
    model = cpu.load(branching())
    before = model.plan().to_dict()
    assert before["memory"]["cpu"]["arena"] < 100 and not before["has_all_arenas"]
    assert "left out until a request has used them" in str(model.plan())
    model.run(ROWS)
    plan = json.loads(json.dumps(model.plan().to_dict()))
    outer, body = plan["arenas"]
    assert plan["has_all_arenas"] and (outer["within"], body["within"]) == (None, "choice")
    assert body["arena"] >= body["lower_bound"] >= ROWS.nbytes
    assert plan["arena_bytes"] == {"cpu": outer["arena"] + body["arena"]}
    inner = plan["deferred"][0]["inner"]
    assert all(inner[each["inner"]]["name"] == each["name"] for each in body["tensors"])
    assert "Arenas of stages and bodies" in str(model.plan())


def test_the_peak_has_the_tensors_that_are_alive_at_it(cpu):
    for source, feed in (chain(3), (looping(), {"x": ROWS})):
        plan = plan_of(cpu.load(source), feed)
        [arena] = plan["arenas"]

        def live(step, tensors=arena["tensors"]):
            alive = (t for t in tensors if t["first"] <= step <= t["last"])
            return len({n for t in alive for n in range(t["offset"], t["offset"] + t["bytes"])})

        most = max(map(live, range(len(arena["steps"]))))
        assert live(arena["peak"]) == most == plan["memory"]["cpu"]["lower_bound"]


def test_nested_bodies_are_described_alike_whether_or_not_they_are_inlined(cpu):
    net, y = layered()
    for pins, device in ((None, "cpu"), ({"late": "reference"}, "reference")):
        plan = plan_of(cpu.load(net.model(y), pins=pins), net.feed)
        inner, named = plan["deferred"][0]["inner"], by_name(plan)
        assert named["dense"]["within"] is None and named["late"]["device"] == device
        assert {inner[named[name]["within"]]["name"] for name in ("early", "late")} == {"choice"}
        assert "dense" in [inner[number]["name"] for number in named["choice"]["after"]]
        assert named["early"]["shape"] == [4, 16] and named["early"]["operations"] >= 4 * 16 * 16


def test_the_text_and_the_dot_file_list_a_bodys_workloads_and_fallbacks():
    seconds = {"heavy": 5, "light": 2}
    npu = SimulatedDevice(
        "npu", seconds=lambda w: seconds.get(w.name, 1), supports=lambda w: w.name != "odd"
    )

    async def planned():
        async with fe.AsyncEngine([npu]) as engine:
            return (await engine.load(branching())).plan()

    plan = in_virtual_time(planned)
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]
    start = lines.index("Inside Ifs and Loops, for one run of each body")
    assert lines[start + 2] == "heavy choice matmul npu 5 s (8, 64)"
    assert lines[0].endswith("besides the bodies that the host runs")
    assert "on reference, since npu has no support for softmax: odd" in lines
    drawn = subprocess.run(
        [program("dot"), "-Tsvg"], input=plan.to_dot(), text=True, capture_output=True
    )
    assert drawn.stderr == "" and "softmax on reference" in drawn.stdout
