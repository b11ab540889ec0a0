"""What a report shows of one model: its workloads with their times, its graph and its arenas."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from flowengine.report.layout import lay_out
from flowengine.report.snapshot import Snapshot
from flowengine.report.wording import brief, count, listing, percent
from flowengine.schedulers.inspection.plan import Plan
from flowengine.schedulers.tracing.spans import Span

Row: TypeAlias = dict[str, Any]

_SHOWN = "name", "op", "device", "reason", "is_fallback", "sources", "shape", "seconds"
_ON_THE_HOST = {"device": "host", "shape": [], "operations": 0, "seconds": 0, "is_measured": True}


class ModelSection:
    """One model's plan, with the times that the trace has for it.

    It has a row for each workload and deferred node. Those of a body follow their If or Loop.
    """

    def __init__(self, plan: Plan, trace: Snapshot, only_its_shapes: bool) -> None:
        self.number, self._trace, self._plan = plan.model, trace, plan.to_dict()
        self.name = trace.model_names.get(plan.model, plan.model_name)
        self._rows: list[Row] = []
        self._positions: dict[tuple[str, int | None], int] = {}  # by name, and place in `inner`
        self._edges = self._add_rows()
        # The rows that a span may stand for: two bodies can have workloads of the same name.
        self._named: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for position, row in enumerate(self._rows):
            self._named[row["name"], row.pop("is_body")].append(position)

        whole = {request.number for request in trace.requests if request.model == plan.model}
        lives = {number: trace.of_request.get(number, []) for number in whole}
        self._alike = {n for n, spans in lives.items() if _have_sizes(spans, plan.sizes)}
        self._requests = self._alike if only_its_shapes else whole
        self._has_other_shapes = self._alike != whole
        self._spent: dict[tuple[str, bool], float] = defaultdict(float)  # by all those requests
        self._measure([s for n in self._requests for s in lives[n] if s.kind == "compute"])

    def contents(self) -> dict[str, Any]:
        plan, positions = self._plan, self._positions
        arenas = [dict(arena) for arena in plan["arenas"]]
        for arena in arenas:
            arena["tensors"] = [
                each | {"workload": positions.get((each["workload"], each["inner"]))}
                for each in arena["tensors"]
            ]
        return {
            "name": self.name,
            "inputs": plan["inputs"],
            "segments": len(plan["segments"]),
            "seconds": plan["seconds"],
            "workloads": self._rows,
            "critical": [positions[name, None] for name in plan["critical_path"]],
            "arenas": sorted(arenas, key=lambda arena: -arena["arena"]),
            "arenaBytes": list(map(list, plan["arena_bytes"].items())),
            "hasAllArenas": plan["has_all_arenas"],
            "graph": lay_out(len(self._rows), self._edges),
        }

    def workloads_in(self, span: Span) -> list[int]:
        """The rows whose work a span has: its own, or those of its segment."""
        for segment in self._plan["segments"] if " .. " in span.name else ():
            names = segment["workloads"]
            if span.name == f"{names[0]} .. {names[-1]}":
                return [self._positions[name, None] for name in names]
        return self._named.get((span.name, span.is_body), [])

    def sentences(self) -> Iterator[str]:
        is_measured = self._trace.per_workload and any(self._spent.values())
        if slowest := self._measured_slowest() if is_measured else self._predicted_slowest():
            yield f"{self.name}: {slowest}"
        fallbacks = defaultdict(list)
        for row in self._rows:
            if row["is_fallback"] and not row["has_body"]:
                fallbacks[row["device"], self._why(row)].append(brief(row["name"]))
        for (device, reason), names in fallbacks.items():
            yield (
                f"{self.name}: {count(len(names), 'workload')} fell back to {device}, "
                f"since {reason}: {listing(names)}."
            )

    def _add_rows(self) -> list[tuple[int, int]]:
        """Returns the graph's edges. What reads an If or a Loop follows the ends of its bodies."""
        deferred = {node["name"]: node for node in self._plan["deferred"]}
        on_host = [node | _ON_THE_HOST for node in deferred.values() if node["devices"] == ["host"]]
        outer, after = _in_order(self._plan["workloads"], on_host), list[list[int]]()
        for node in outer:
            name, is_body = node["name"], node["device"] == "host"
            top = self._positions[name, None] = self._add_row(node, None, False)
            after.append([])
            for number, each in enumerate(deferred[name]["inner"] if name in deferred else ()):
                within = top if each["within"] is None else top + 1 + each["within"]
                self._positions[name, number] = self._add_row(each, within, is_body)
                after.append([top + 1 + earlier for earlier in each["after"]] or [within])
        for node in outer:
            earlier = (self._positions.get((name, None)) for name in node["after"])
            after[self._positions[node["name"], None]] = [n for n in earlier if n is not None]

        ends: dict[int, list[int]] = defaultdict(list)
        read = {
            n
            for row, earlier in zip(self._rows, after, strict=True)
            for n in earlier
            if n != row["within"]
        }
        for position, row in enumerate(self._rows):
            if row["within"] is not None and position not in read:
                ends[row["within"]].append(position)

        def last(position: int) -> list[int]:
            return [n for end in ends.get(position, ()) for n in last(end)] or [position]

        edges = (
            (source, position)
            for position, row in enumerate(self._rows)
            for earlier in after[position]
            for source in ([earlier] if earlier == row["within"] else last(earlier))
        )
        return list(dict.fromkeys(edges))

    def _add_row(self, node: Mapping[str, Any], within: int | None, is_body: bool) -> int:
        if within is not None:
            self._rows[within]["has_body"] = True
        row = {key: node[key] for key in (*_SHOWN, "operations", "is_measured")}
        row |= {"within": within, "is_body": is_body, "has_body": False}
        self._rows.append(row | {"measured": None, "share": None, "rate": None})
        return len(self._rows) - 1

    def _measure(self, spans: Sequence[Span]) -> None:
        """A row gets the median of the requests that ran it on its device, with all its rounds."""
        seconds: dict[tuple[str, bool, str], dict[int | None, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        for span in spans:
            seconds[span.name, span.is_body, span.device][span.request] += span.end - span.start
        for (name, is_body, _), times in seconds.items():  # so that one stalled run decides nothing
            self._spent[name, is_body] += statistics.median(times.values()) * len(times)
        total = sum(self._spent.values())
        for key, positions in self._named.items():
            for row in map(self._rows.__getitem__, positions):
                row["namesakes"] = len(positions) - 1
                if total and key in self._spent:
                    row["share"] = self._spent[key] / total
                if own := seconds.get((*key, row["device"])):
                    row["measured"] = statistics.median(own.values())
                    alike = [s for request, s in own.items() if request in self._alike and s]
                    if alike and row["operations"] and self._has_known_work(row):
                        row["rate"] = row["operations"] / statistics.median(alike) / 1e9

    def _measured_slowest(self) -> str:
        """Spans of workloads that the plan lacks, such as another variant's, count too."""
        spent, ops = self._spent, dict[str, float]()
        for key, seconds in spent.items():
            op = self._rows[self._named[key][0]]["op"] if key in self._named else "other work"
            ops[op] = ops.get(op, 0) + seconds
        key = max(spent, key=spent.__getitem__)
        rows = [self._rows[n] for n in self._named.get(key, ())]
        name = self._placed(rows[0]) if len(rows) == 1 else brief(key[0])
        name += " (its own copying and counting)" * (len(rows) == 1 and rows[0]["has_body"])
        name += f" ({len(rows)} workloads have that name)" * (len(rows) > 1)
        text = _slowest("measured", ops, name, spent[key])
        if unrun := sum(row["share"] is None and bool(row["seconds"]) for row in self._bodies()):
            text += f" {count(unrun, 'workload')} in its bodies took no time in this trace."
        if self._has_other_shapes and self._requests is self._alike:
            text += f" That covers the {count(len(self._alike), 'request')} of the plan's shapes."
        return text

    def _predicted_slowest(self) -> str:
        """An inlined If or Loop is predicted as a whole, so its bodies are not counted again."""
        rows = [row for row in self._rows if not self._is_inlined(row)]
        ops: dict[str, float] = defaultdict(float)
        for row in rows:
            ops[row["op"]] += row["seconds"]
        if not sum(ops.values()):
            return ""
        position = max(range(len(self._rows)), key=lambda n: self._weight(self._rows[n]))
        slowest = self._rows[position]
        name = self._placed(slowest)
        if inner := [row for row in self._bodies() if position in self._around(row)]:
            name += (
                f" (with its bodies, whose slowest is {brief(max(inner, key=_seconds)['name'])})"
            )
        text = _slowest("predicted", ops, name, slowest["seconds"])
        if any(row["within"] is not None for row in rows):
            text += " That counts each body once, since data decides how often it runs."
        if not all(row["is_measured"] for row in rows):
            text += " Some of those predictions are guessed from the arithmetic."
        if self._trace.per_workload and self._has_other_shapes:
            text += " No request in the trace had the plan's shapes."
        return text

    def _weight(self, row: Row) -> float:
        return 0 if self._is_inlined(row) else _seconds(row)

    def _bodies(self) -> list[Row]:
        return [row for row in self._rows if row["within"] is not None]

    def _around(self, row: Row) -> list[int]:
        """The Ifs and Loops that it is in, nearest first."""
        within = row["within"]
        return [] if within is None else [within, *self._around(self._rows[within])]

    def _is_inlined(self, row: Row) -> bool:
        return row["within"] is not None and self._rows[row["within"]]["device"] != "host"

    def _has_known_work(self, row: Row) -> bool:
        """Data decides how often a loop's body runs, and the sizes of one that the host runs."""
        around = [self._rows[n] for n in self._around(row)]
        return not (
            row["has_body"] or any(n["op"] == "loop" or n["device"] == "host" for n in around)
        )

    def _placed(self, row: Row) -> str:
        around = (f", in {brief(self._rows[n]['name'])}" for n in self._around(row)[:1])
        return brief(row["name"]) + "".join(around)

    def _why(self, row: Row) -> str:
        """An inlined body falls back as a whole, for its node's reason."""
        return self._why(self._rows[row["within"]]) if self._is_inlined(row) else str(row["reason"])


def _in_order(workloads: Sequence[Row], deferred: Sequence[Row]) -> list[Row]:
    """Each deferred node comes straight after the last of the nodes that it reads."""
    places = {workload["name"]: place for place, workload in enumerate(workloads)}
    for node in deferred:
        places[node["name"]] = max((places.get(name, -1) for name in node["after"]), default=-1)
    return sorted([*workloads, *deferred], key=lambda node: places[node["name"]])


def _seconds(row: Row) -> float:
    return float(row["seconds"])


def _slowest(kind: str, ops: Mapping[str, float], name: str, seconds: float) -> str:
    total, op = sum(ops.values()), max(ops, key=ops.__getitem__)
    return (
        f"{percent(ops[op] / total)} of its {kind} time goes to {op}. "
        f"The slowest workload is {name}, with {percent(seconds / total)}."
    )


def _have_sizes(spans: Sequence[Span], sizes: Mapping[str, int]) -> bool:
    """A body's spans have only some of the model's sizes, and others of their own."""
    extents = {pair for each in {span.sizes for span in spans} for pair in each}
    return all(sizes.get(name, extent) == extent for name, extent in extents)
