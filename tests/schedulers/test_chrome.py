"""What a saved trace tells Perfetto about models, items and waits."""

import json
import math

import pytest
import trio

from flowengine.testing import SimulatedDevice
from tests.support.virtual import X, drain, line


async def test_a_saved_trace_has_names_tags_items_and_blockers(
    autojump_clock, flow_engine, tmp_path
):
    engine = await flow_engine([SimulatedDevice("npu", seconds=1)])
    detector, alarm = [await engine.load(line(2), name=name) for name in ("detector", "alarm")]

    async def watch(number):
        with engine.span("decode"):
            await trio.sleep(0.25)
        await detector.run(X, priority=3)

    async def frames():
        for number in range(2):
            yield number
            await trio.sleep(10)

    with engine.trace() as trace:
        async with trio.open_nursery() as nursery:
            stream = engine.stream(watch, frames(), deadline=3, tag='frame "{}"'.format)
            nursery.start_soon(drain, stream)
            await trio.sleep(10.5)
            await alarm.run(X, priority=math.inf)
    trace.save(tmp_path / "trace.json")
    text = (tmp_path / "trace.json").read_text()
    events = json.loads(text, parse_constant=pytest.fail)["traceEvents"]

    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert list(processes.values()) == ["host", "npu", "requests", "stream items"]
    ends = {e["id"]: e for e in events if e["ph"] == "e"}
    lives = [
        (processes[e["pid"]], e["name"], e["args"].get("tag"), e["ts"], ends[e["id"]]["ts"])
        for e in events
        if e["ph"] == "b" and e["name"] == ends[e["id"]]["name"]
    ]
    assert lives == [
        ("requests", "detector", 'frame "0"', 0.25e6, 2.25e6),
        ("requests", "detector: cancelled", 'frame "1"', 10.25e6, 13e6),
        ("requests", "alarm", None, 10.5e6, 13.25e6),
        ("stream items", "stream 0", 'frame "0"', 0, 2.25e6),
        ("stream items", "stream 0: dropped", 'frame "1"', 10e6, 13e6),
    ]
    spans = [e for e in events if e["ph"] == "X"]
    users = [(e["name"], e["args"]["item"], e["dur"]) for e in spans if e["cat"] == "user"]
    assert users == [("decode", 0, 0.25e6), ("decode", 1, 0.25e6)]
    waits = {e["args"]["model_name"]: e["args"] for e in spans if e["cat"] == "wait"}
    assert waits["alarm"]["priority"] == "inf" and waits["alarm"]["blocked_by"] == [1]
    assert waits["detector"] == {
        "request": 1,
        "model": 0,
        "model_name": "detector",
        "tag": 'frame "1"',
        "priority": 3,
        "item": 1,
        "blocked_by": [2],
        "blocked_by_models": {"alarm": 1},
    }
