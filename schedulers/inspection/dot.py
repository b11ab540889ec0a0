"""Writes a plan's graph in Graphviz's DOT language, from the data of `Plan.to_dict`."""

import itertools
from collections.abc import Mapping
from typing import Any

from flowengine.schedulers.formatting import printable

# One for each device, in order. They can be told apart under the common kinds of colour blindness.
COLOURS = ("#8ecae6", "#ffc971", "#b7e4c7", "#e0bbe4", "#ffadad", "#d9d9d9")


def as_dot(plan: Mapping[str, Any]) -> str:
    """The workloads' DAG, coloured by device. Edges between devices are bold."""
    nodes = {node["name"]: node for node in (*plan["deferred"], *plan["workloads"])}
    numbers = {name: number for number, name in enumerate(nodes)}
    colours = dict(zip(sorted(plan["memory"]), itertools.cycle(COLOURS)))
    lines = ["digraph plan {", '  node [shape=box, style="filled,rounded", fontname="sans-serif"];']
    for name, node in nodes.items():
        device = node.get("device", "host")
        label = "\\n".join(map(_dot_text, (name, f"{node['op']} on {device}")))
        tip, colour = (
            _dot_text(node.get("reason", "it reads a shape")),
            colours.get(device, "white"),
        )
        lines.append(
            f'  n{numbers[name]} [label="{label}", tooltip="{tip}", fillcolor="{colour}"];'
        )
        for earlier in node["after"]:
            style = " [penwidth=3]" if nodes[earlier].get("device", "host") != device else ""
            lines.append(f"  n{numbers[earlier]} -> n{numbers[name]}{style};")
    return "\n".join([*lines, "}", ""])


def _dot_text(text: str) -> str:
    """Escapes the backslashes, quotes and entities that Graphviz reads, within its length limit."""
    return printable(text)[:1000].replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
