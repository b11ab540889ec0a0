"""Writes a plan as readable text, from the data of `Plan.to_dict`.

Names come from the model file, so their control characters are escaped.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from flowengine.schedulers.formatting import format_bytes, format_seconds, printable, table

Data: TypeAlias = Mapping[str, Any]

_SHORT_ROWS = 8
_SHORT_NAME = 56
_ARENA_KEYS: tuple[str, ...] = ("arena", "lower_bound", "unshared")
_ARENA_HEADING = ("arena", "most live", "with no reuse")
MISSING_ARENAS = "Arenas whose sizes come from data are left out until a request has used them."


class PlanText:
    """The text of `Plan.describe`: a headline, then a table for each aspect of the plan.

    Unless `full` is set, long lists and names are shortened. The fallbacks are always listed whole.
    """

    def __init__(self, plan: Data, full: bool) -> None:
        self._plan, self._full, self._is_cut = plan, full, False
        self._workloads = {workload["name"]: workload for workload in plan["workloads"]}
        self._has_stages = any(node["devices"] == ["host"] for node in plan["deferred"])

    def lines(self) -> Iterator[str]:
        plan = self._plan
        guessed = [name for name, w in self._workloads.items() if not w["is_measured"]]
        source = "guessed from the arithmetic" if guessed else "measured"
        if guessed and any(w["is_measured"] and w["seconds"] for w in self._workloads.values()):
            source = printable(f"measured, but only guessed for {self._some(guessed)}")
        on_host = (node for node in plan["deferred"] if node["devices"] == ["host"])
        besides = ", besides the bodies that the host runs" * any(n["inner"] for n in on_host)
        yield (
            f"Placement {plan['placement']!r}: {_count(len(self._workloads), 'workload')} in "
            f"{_count(len(plan['segments']), 'segment')}, predicted to take "
            f"{format_seconds(plan['seconds'])} with launches ({source}){besides}"
        )
        for title, lines in (
            ("Inputs and outputs", self._ends()),
            ("Segments", self._segments()),
            ("Transfers", self._transfers()),
            ("Fallbacks", self._fallbacks() or ["none"]),
            ("Precision", list(self._precision())),
            ("Decided by data", table(map(_deferred_row, plan["deferred"]))),
            ("Inside Ifs and Loops, for one run of each body", self._bodies()),
            ("Memory", self._memory()),
            ("Arenas of stages and bodies", self._arenas()),
            ("Critical path", self._critical_path()),
            ("Workloads" if self._full else "Slowest workloads", self._listing()),
        ):
            if lines:
                yield from ("", title, *(f"  {line}" for line in lines))
        if self._is_cut:
            yield from (
                "",
                "For everything: plan.describe(full=True), or flowengine inspect --full",
            )

    def _ends(self) -> list[str]:
        return table(
            (side, end["name"], end["dtype"] + _shape(end["shape"]))
            for side in ("input", "output")
            for end in self._plan[f"{side}s"]
        )

    def _segments(self) -> list[str]:
        rows = []
        for number, segment in enumerate(self._plan["segments"]):
            members = [self._workloads[name] for name in segment["workloads"]]
            slowest = max(members, key=lambda workload: workload["seconds"])
            figures = (
                str(len(members)),
                format_seconds(segment["seconds"]),
                format_bytes(segment["bytes"]),
            )
            after = ",".join(map(str, segment["after"]))
            rows.append((str(number), segment["device"], *figures, after, slowest["reason"]))
        heading = (
            "#",
            "device",
            "workloads",
            "time",
            "memory",
            "after",
            "why its slowest is there",
        )
        return self._table(heading, rows, (0, 2, 3, 4))

    def _transfers(self) -> list[str]:
        rows = [
            (
                self._name(t["tensor"]),
                t["source"],
                t["target"],
                t["kind"],
                format_bytes(t["bytes"]),
                t["reason"],
            )
            for t in self._plan["transfers"]
        ]
        return self._table(
            ("tensor", "from", "to", "kind", "size", "why"), rows, (4,), is_whole=True
        )

    def _fallbacks(self) -> list[str]:
        names = defaultdict(list)
        for name, workload in self._workloads.items():
            if workload["is_fallback"]:
                names[workload["device"], workload["reason"]].append(name)
        for node in self._plan["deferred"]:
            for each in (node, *node["inner"]):
                if each["is_fallback"]:
                    names[each["devices"][0], each["reason"]].append(each["name"])
        return [
            printable(f"on {device}, since {reason}: {', '.join(each)}")
            for (device, reason), each in names.items()
        ]

    def _precision(self) -> Iterator[str]:
        """What each device makes of precision="fast"."""
        inner = (each for node in self._plan["deferred"] for each in node["inner"])
        products: dict[str, list[Data]] = defaultdict(list)
        sensitive = []
        for workload in (*self._workloads.values(), *inner):
            if workload.get("is_sensitive"):
                sensitive.append(workload["name"])
            elif workload.get("multiplies_in"):
                products[workload["device"]].append(workload)
        for device, own in products.items():
            exact = [each["name"] for each in own if each["multiplies_in"] == "float32"]
            if narrowed := len(own) - len(exact):
                yield printable(f"{device} multiplies in int16 in {_count(narrowed, 'product')}")
            if exact:
                which = self._listed(exact)
                yield printable(f"{device} has nothing faster than exact float32 for {which}")
        if sensitive:
            which = self._listed(sensitive)
            yield printable(f"a vocoder would magnify their rounding, so these stay exact: {which}")

    def _memory(self) -> list[str]:
        """With deferred nodes, there is a table of the arenas, and here only the most at once."""
        plan, keys = self._plan, _ARENA_KEYS
        arenas, weights = plan["memory"], plan["weights"]
        heading: tuple[str, ...] = ("device", "weights", *_ARENA_HEADING)
        if self._has_stages:
            arenas = arenas | {name: {"arena": n} for name, n in plan["arena_bytes"].items()}
            heading, keys = ("device", "weights", "arenas at once"), ("arena",)
        rows = [
            (
                name,
                format_bytes(weights.get(name, 0)),
                *(format_bytes(arenas.get(name, {}).get(key, 0)) for key in keys),
            )
            for name in arenas | weights
        ]
        rest = [] if plan["has_all_arenas"] else [MISSING_ARENAS]
        return self._table(heading, rows, (1, 2, 3, 4)) + rest

    def _arenas(self) -> list[str]:
        rows = [
            (
                self._name(arena["within"]) if arena["within"] else "the model",
                str(arena["stage"]),
                arena["device"],
                *(format_bytes(arena[key]) for key in _ARENA_KEYS),
            )
            for arena in sorted(self._plan["arenas"], key=lambda arena: -arena["arena"])
            if self._has_stages
        ]
        return self._table(("of", "stage", "device", *_ARENA_HEADING), rows, (1, 3, 4, 5))

    def _bodies(self) -> list[str]:
        members = [
            (node if w["within"] is None else node["inner"][w["within"]], w)
            for node in self._plan["deferred"]
            for w in node["inner"]
        ]
        if not self._full:
            members.sort(key=lambda member: -member[1]["seconds"])
        rows = [
            (self._name(w["name"]), self._name(node["name"]), *_figures(w)) for node, w in members
        ]
        return self._table(("name", "in", "op", "device", "time", "result"), rows, (4,))

    def _critical_path(self) -> list[str]:
        path, rows = (self._workloads[name] for name in self._plan["critical_path"]), []
        for device, run in itertools.groupby(path, lambda workload: workload["device"]):
            members = list(run)
            ends = dict.fromkeys(self._name(members[n]["name"]) for n in (0, -1))
            seconds = format_seconds(sum(workload["seconds"] for workload in members))
            rows.append((device, str(len(members)), seconds, " .. ".join(ends)))
        return self._table(("device", "workloads", "time", "from .. to"), rows, (1, 2))

    def _listing(self) -> list[str]:
        workloads = list(self._workloads.values())
        if not self._full:
            workloads.sort(key=lambda workload: -workload["seconds"])
        rows = []
        for w in workloads:
            fused = [source for source in w["sources"] if source != w["name"]]
            last = (w["reason"], ", ".join(fused)) if self._full else (self._some(fused),)
            rows.append((self._name(w["name"]), *_figures(w), *last))
        heading = ("name", "op", "device", "time", "result", *["why"] * self._full, "also does")
        return self._table(heading, rows, (3,))

    def _table(
        self,
        heading: Sequence[str],
        rows: Sequence[Sequence[str]],
        numbers: Sequence[int],
        is_whole: bool = False,
    ) -> list[str]:
        shown = rows if self._full or is_whole else rows[:_SHORT_ROWS]
        self._is_cut |= len(shown) < len(rows)
        rest = [f"and {len(rows) - len(shown)} more"] if len(shown) < len(rows) else []
        return table([heading, *shown], numbers) + rest if rows else []

    def _name(self, name: str, length: int = _SHORT_NAME) -> str:
        if self._full or len(name) <= length:
            return name
        self._is_cut = True
        return "…" + name[1 - length :]

    def _listed(self, names: Sequence[str]) -> str:
        return ", ".join(names) if self._full else self._some(names)

    def _some(self, names: Sequence[str]) -> str:
        self._is_cut |= len(names) > 2
        shown = ", ".join(self._name(name, _SHORT_NAME // 3) for name in names[:2])
        return shown + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def _figures(workload: Data) -> tuple[str, ...]:
    seconds = "~" * (not workload["is_measured"]) + format_seconds(workload["seconds"])
    return workload["op"], workload["device"], seconds, _shape(workload["shape"])


def _deferred_row(node: Data) -> tuple[str, ...]:
    inner = _count(len(node["inner"]), "workload") + " inside" if node["inner"] else ""
    return node["name"], node["op"], inner


def _shape(extents: Sequence[int | None]) -> str:
    return f"({', '.join('?' if extent is None else str(extent) for extent in extents)})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
