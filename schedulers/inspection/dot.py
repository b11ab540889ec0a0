"""Writes a plan's graph in Graphviz's DOT language, from the data of `Plan.to_dict`."""

import itertools
from collections.abc import Mapping
from typing import Any

from flowengine.schedulers.formatting import printable

# One for each device, in order. They can be told apart under the common kinds of colour blindness.
COLOURS = ("#8ecae6", "#ffc971", "#b7e4c7", "#e0bbe4", "#ffadad", "#d9d9d9")


def as_dot(plan: Mapping[str, Any]) -> str:
    """The workloads' DAG, coloured by device. Edges between devices are bold.

    The workloads of an If's or a Loop's bodies hang from that node, and are dashed.
    """
    nodes = {node["name"]: node for node in (*plan["deferred"], *plan["workloads"])}
    numbers = {name: number for number, name in enumerate(nodes)}
    inner = [each for node in plan["deferred"] for each in node["inner"]]
    devices = {*plan["memory"], *(each["device"] for each in inner)} - {"host"}
    colours = dict(zip(sorted(devices), itertools.cycle(COLOURS)))
    lines = ["digraph plan {", '  node [shape=box, style="filled,rounded", fontname="sans-serif"];']
    for name, node in nodes.items():
        device = node.get("device", "host")
        lines.append(f"  n{numbers[name]} [{_attributes(node, colours)}];")
        for earlier in node["after"]:
            style = " [penwidth=3]" if nodes[earlier].get("device", "host") != device else ""
            lines.append(f"  n{numbers[earlier]} -> n{numbers[name]}{style};")
    for node in plan["deferred"]:
        outer = f"n{numbers[node['name']]}"
        for number, each in enumerate(node["inner"]):
            own = f"{outer}_{number}"
            lines.append(f'  {own} [{_attributes(each, colours)}, style="filled,rounded,dashed"];')
            for earlier in each["after"] or [each["within"]]:
                source = outer if earlier is None else f"{outer}_{earlier}"
                lines.append(f"  {source} -> {own} [style=dashed];")
    return "\n".join([*lines, "}", ""])


def _attributes(node: Mapping[str, Any], colours: Mapping[str, str]) -> str:
    device = node.get("device", "host")
    label = "\\n".join(map(_dot_text, (node["name"], f"{node['op']} on {device}")))
    tip, colour = _dot_text(node["reason"]), colours.get(device, "white")
    return f'label="{label}", tooltip="{tip}", fillcolor="{colour}"'


def _dot_text(text: str) -> str:
    """Escapes the backslashes, quotes and entities that Graphviz reads, within its length limit."""
    return printable(text)[:1000].replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
