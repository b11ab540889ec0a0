"""Graphs and helpers for tests on simulated devices."""

import numpy as np
import trio

import flowengine as fe
from flowengine import layers


def dag(edges, widths=None):
    """`edges` maps each node's name to the nodes it reads. Each is one workload, of that name.

    Nodes that nobody reads are outputs. `widths` are the elements in the nodes' results, and in x.
    """
    graph, widths = fe.Graph(), widths or {}
    values = {"x": graph.input("x", (widths.get("x", 4),))}
    for number, (name, reads) in enumerate(edges.items()):
        width = widths.get(name, 4)

        def compute(*arrays, number=number, width=width):
            mixed = sum((n + 1) * array.mean() for n, array in enumerate(arrays))
            return np.cos(np.arange(width) + mixed + number).astype("float32")

        operands = [values[read] for read in reads or ["x"]]
        values[name] = layers.custom(compute, operands, fe.TensorType.of((width,)), name=name)
    for name in edges:
        if not any(name in reads for reads in edges.values()):
            graph.output(name, values[name])
    return graph


def line(count, prefix="n"):
    return dag({f"{prefix}{n}": [f"{prefix}{n - 1}"] * bool(n) for n in range(count)})


X = np.ones(4, "float32")
DIAMOND = {"stem": [], "left": ["stem"], "right": ["stem"], "join": ["left", "right"]}


async def timed(awaitable):
    start = trio.current_time()
    await awaitable
    return trio.current_time() - start


async def drain(stream):
    async with stream as results:
        return [pair async for pair in results]


def devices_of(model):
    return {w["name"]: w["device"] for w in model.plan().to_dict()["workloads"]}


def computing(trace, device=None):
    return [s for s in trace.spans if s.kind == "compute" and device in (None, s.device)]
