"""Lays the DAG out in layers, with fast-sugiyama."""

import itertools
from collections.abc import Sequence
from typing import Any

import fast_sugiyama

_SPACING = 72  # the library's own, between layers and between neighbours


def lay_out(count: int, edges: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """A (column, row) for each node, and for each edge the points through which it passes."""
    places: dict[int, tuple[float, float]] = {}
    paths, left, linked = [], 0.0, set(itertools.chain(*edges))
    components: Any = fast_sugiyama.from_edges(list(edges)) if edges else ()
    for positions, width, height, pieces in components:
        # The library's further nodes are the bends of edges that skip layers.
        own = {node: (left + x / _SPACING, (height - y) / _SPACING) for node, (x, y) in positions}
        onward = {a: b for a, b in pieces if a not in linked}
        for a, b in pieces:
            if a not in onward:
                route = [a, b]
                while route[-1] in onward:
                    route.append(onward[route[-1]])
                paths.append(
                    {"from": a, "to": route[-1], "points": _corners([own[n] for n in route])}
                )
        places |= {node: place for node, place in own.items() if node not in onward}
        left += width / _SPACING + 1
    for column, node in enumerate(node for node in range(count) if node not in places):
        places[node] = left + column, 0
    return {"nodes": [places[node] for node in range(count)], "edges": paths}


def _corners(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of a straight run, only its ends."""
    runs = (list(run) for _, run in itertools.groupby(points, lambda point: point[0]))
    return [point for run in runs for point in dict.fromkeys((run[0], run[-1]))]
