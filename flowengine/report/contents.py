"""The data that a report's page draws."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from flowengine.report.layout import lay_out
from flowengine.report.summary import Summary
from flowengine.schedulers.formatting import printable
from flowengine.schedulers.inspection.dot import COLOURS
from flowengine.schedulers.inspection.plan import Plan
from flowengine.schedulers.tracing.spans import Span, arrows_of, lanes_of
from flowengine.schedulers.tracing.trace import Trace


def contents_of(plan: Plan, trace: Trace | None, title: str) -> dict[str, Any]:
    data, spans = plan.to_dict(), trace.spans if trace else []
    on_the_host = (node for node in data["deferred"] if node["devices"] == ["host"])
    nodes = [*data["workloads"], *({**node, **_ON_THE_HOST} for node in on_the_host)]
    numbers = {node["name"]: number for number, node in enumerate(nodes)}
    like_the_plan = plan.model, tuple(plan.sizes.items())
    own = [span for span in spans if (span.model, span.sizes) == like_the_plan]
    measured = _measured(own)
    for node in nodes:
        node["measured"] = measured.get((node["name"], node["device"]))
    summary = Summary(data, spans, trace.dropped if trace else 0)
    edges = [(numbers[name], numbers[node["name"]]) for node in nodes for name in node["after"]]
    devices = sorted({*data["memory"], *(span.device for span in spans)} - {"host"})
    contents: dict[str, Any] = _shown(
        {
            "title": str(title),
            "sentences": summary.sentences(),
            "figures": summary.figures(),
            "colours": [*map(list, zip(devices, itertools.cycle(COLOURS))), ["host", "white"]],
            "workloads": nodes,
            "critical": [numbers[name] for name in data["critical_path"]],
            "arenas": [{"device": name, **memory} for name, memory in data["memory"].items()],
            "tensors": [
                {**each, "workload": numbers[each["workload"]]} for each in data["tensors"]
            ],
        }
    )
    return contents | {
        "graph": lay_out(len(nodes), edges),
        "timeline": _timeline(spans, data, numbers, plan.model),
    }


_ON_THE_HOST = {
    "device": "host",
    "sources": [],
    "shape": [],
    "operations": 0,
    "seconds": 0,
}


def _measured(spans: Sequence[Span]) -> dict[tuple[str, str], float]:
    """The median over the requests. An interrupted workload has several spans in one."""
    seconds: dict[tuple[str, str], dict[int | None, float]] = defaultdict(
        lambda: defaultdict(float)
    )
    for span in spans:
        if span.kind == "compute":
            seconds[span.name, span.device][span.request] += span.end - span.start
    return {key: statistics.median(each.values()) for key, each in seconds.items()}


def _timeline(
    spans: Sequence[Span], plan: Mapping[str, Any], numbers: Mapping[str, int], model: int
) -> dict[str, Any]:
    """Each lane has a column for each field, since there may be many spans. Times are in µs."""
    members = {name: [number] for name, number in numbers.items()}
    for segment in plan["segments"]:
        if len(names := segment["workloads"]) > 1:
            members[f"{names[0]} .. {names[-1]}"] = [numbers[name] for name in names]
    labels: dict[tuple[str, bool], int] = {}
    places: dict[int, tuple[int, int]] = {}
    origin, lanes = min((span.start for span in spans), default=0), []
    for row, lane in enumerate(lanes_of(spans)):
        places |= {id(span): (row, number) for number, span in enumerate(lane.spans)}
        keys = ((span.name, span.model == model) for span in lane.spans)
        lanes.append(
            {
                "device": printable(lane.device),
                "title": lane.title,
                "isWait": lane.spans[0].kind == "wait",
                "starts": [round(1e6 * (span.start - origin), 1) for span in lane.spans],
                "ends": [round(1e6 * (span.end - origin), 1) for span in lane.spans],
                "requests": [span.request for span in lane.spans],
                "labels": [labels.setdefault(key, len(labels)) for key in keys],
            }
        )
    return {
        "lanes": lanes,
        "labels": [
            {"name": printable(name), "workloads": members.get(name, []) if is_ours else []}
            for name, is_ours in labels
        ],
        "arrows": [[*places[id(a)], *places[id(b)]] for a, b in arrows_of(spans)],
    }


def _shown(tree: Any) -> Any:
    """A copy of the JSON data with the control characters in every string escaped."""
    if isinstance(tree, dict):
        return {key: _shown(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_shown(each) for each in tree]
    return printable(tree) if isinstance(tree, str) else tree
