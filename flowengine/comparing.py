"""Sets two ways of running a model against each other: devices, graphs or precisions."""

import bisect
import math
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from flowengine.engine import Engine, Model
from flowengine.inputs import listed
from flowengine.layers.graph import Graph
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, widened
from flowengine.options import LoadOptions
from flowengine.variants import Variants

_MASKED = -9000  # attention masks add -10,000 or less, which says nothing of a tensor's scale
# These lose nothing, though an error is a larger share of the part that they pick.
_PICKING_OPS = ("slice", "strided_copy", "gather", "gather_elements")


class Comparison(NamedTuple):
    """The outcome of comparing two runs: the first disagreement, if there is one."""

    tensors: int  # how many were compared
    place: str | None = None  # the first workload or node with a problem
    problem: str | None = None
    fallbacks: Mapping[str, int] = {}  # for each device, the workloads that it left to reference


class Loss(NamedTuple):
    """A workload whose result is further from the exact one than its inputs are."""

    place: str
    before: float  # the largest error among its inputs
    after: float


class PrecisionReport(NamedTuple):
    """What a precision costs.

    An error is a share of the tensor's largest exact value, or the share of its labels that differ.
    """

    outputs: Mapping[str, float]
    labels: set[str]  # the outputs that hold labels
    losses: list[Loss]  # the largest first


def compare_devices(
    graph: Graph, inputs: Mapping[str, Array], first: str, second: str, tolerance: float
) -> Comparison:
    """Runs the optimised graph on two devices, and compares each result that both of them store."""
    results, fallbacks, workloads = {}, {}, list[Mapping[str, Any]]()
    for name in (first, second):
        with Engine([name]) as engine:
            results[name], plan = _every_result(engine, graph, inputs, "exact")
        outer = [*plan["workloads"], *plan["deferred"]]
        inner = [each for node in plan["deferred"] for each in node["inner"]]
        fallbacks[name] = sum(workload["is_fallback"] for workload in (*outer, *inner))
        workloads += outer
    # If one device has fused more nodes into a workload, the fault may lie in any of those.
    by_name = {w["name"]: w for w in sorted(workloads, key=lambda w: len(w["sources"]))}
    keys = [key for key in results[first] if key in results[second]]
    for key in keys:
        if problem := _problem({name: each[key] for name, each in results.items()}, tolerance):
            workload = by_name.get(key) or by_name.get(key.rpartition(":")[0])
            place = _place(key, workload) if workload else f"output {key!r}"
            return Comparison(len(keys), place, problem, fallbacks)
    return Comparison(len(keys), fallbacks=fallbacks)


def _every_result(
    engine: Engine, graph: Graph, inputs: Mapping[str, Array], precision: str
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Each workload's results in the optimised graph, and the plan."""
    options = LoadOptions("ordered", precision=precision, returns_everything=True)
    with closing(Model(Variants(engine._runtime, graph, options))) as model:
        results = model.run(inputs)
        return results, model.plan({key: array.shape for key, array in inputs.items()}).to_dict()


def compare_precision(
    graph: Graph, inputs: Mapping[str, Array], device: str, precision: str
) -> PrecisionReport:
    """Sets a precision against "exact", at the outputs and after each workload."""
    with Engine([device]) as engine:
        precisions = "exact", "exact", precision
        exact, again, given = (engine.load(graph, precision=p).run(inputs) for p in precisions)
        if varying := [name for name in exact if _error(again[name], exact[name])]:
            raise InputError(
                f"two exact runs differ in {listed(varying)}, so there is nothing to compare with: "
                "give the model's random operators a seed, or set its noise to 0"
            )
        outputs = {name: _error(given[name], exact[name]) for name in exact}
        labels = {name for name in exact if _holds_labels(exact[name])}
        # "fp16" keeps the convolutions of a chain apart, so it may have more results than "exact".
        exact, plan = _every_result(engine, graph, inputs, "exact")
        again, given = (_every_result(engine, graph, inputs, p)[0] for p in precisions[1:])
    workloads = {each["name"]: each for each in (*plan["workloads"], *plan["deferred"])}
    errors = dict.fromkeys(workloads, 0.0)
    for key in (key for key in exact if not _error(again[key], exact[key])):  # or else it is random
        if (name := key if key in workloads else key.rpartition(":")[0]) in workloads:
            errors[name] = max(errors[name], _error(given[key], exact[key]))
    losses = []
    for name, workload in workloads.items():
        before = max((errors[each] for each in workload["after"]), default=0.0)
        if errors[name] > before and workload["op"] not in _PICKING_OPS:
            losses.append(Loss(_place(name, workload), before, errors[name]))
    losses.sort(key=lambda loss: loss.before - loss.after)
    return PrecisionReport(outputs, labels, losses)


def _holds_labels(array: Array) -> bool:
    """Booleans, classes and indices are right or wrong. Narrow integers are taken as quantized."""
    return array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.dtype.itemsize > 2)


def _error(given: Array, exact: Array) -> float:
    """It is infinite if the shapes differ, or where only one of the two is a number."""
    if given.shape != exact.shape:
        return math.inf
    if _holds_labels(exact):
        return np.count_nonzero(given != exact) / max(exact.size, 1)
    a, b = (widened(x).astype(np.result_type(widened(x).dtype, float)) for x in (given, exact))
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not differ.any():
        return 0.0
    with np.errstate(all="ignore"):
        sizes = np.where(np.isfinite(b), np.abs(b), 0)
        shares = np.abs(a - b) / np.maximum(sizes, sizes[b.real > _MASKED].max(initial=0))
    return float(np.where(np.isnan(shares), np.inf, shares)[differ].max())


def _place(name: str, workload: Mapping[str, Any]) -> str:
    """The fault may lie in any node that was fused into the workload."""
    fused = [node for node in workload.get("sources", ()) if node != workload["name"]]
    others = f", with {listed(fused)}" if fused and len(workload["sources"]) > 1 else ""
    return f"workload {name!r} ({workload['op']}){others}"


def compare_passes(
    graph: Graph, inputs: Mapping[str, Array], device: str, tolerance: float
) -> Comparison:
    """Compares the optimised graph with the unoptimised one, on one device.

    Asking for every tensor would prevent the very fusions that are in doubt. So the model is cut
    short, at the tensors that are live after one of its nodes, and the cut is moved by bisection.
    """
    positions = {workload: number for number, workload in enumerate(graph.workloads)}
    last_reads = {value: positions[w] for w in graph.workloads for value in w.inputs}
    last_reads |= dict.fromkeys(graph.outputs.values(), len(positions))
    born = {
        name: positions[value.producer]
        for name, value in graph.tensors.items()
        if value.producer and value in last_reads
    }
    cuts = sorted(set(born.values()))
    if not cuts:
        return Comparison(0)
    with Engine([device]) as engine:
        plain = engine.load(graph, outputs=list(born), optimize=False).run(inputs)

        def problems_at(cut: int) -> dict[str, str]:
            live = [n for n in born if born[n] <= cut < last_reads[graph.tensors[n]]]
            optimised = engine.load(graph, outputs=live).run(inputs)
            pairs = {
                n: {"the plain graph": plain[n], "the optimised one": optimised[n]} for n in live
            }
            return {
                n: problem for n, pair in pairs.items() if (problem := _problem(pair, tolerance))
            }

        # A NaN may be gone again by the end, so the plain graph's first one is looked for as well.
        spoilt = [born[name] for name, array in plain.items() if _nans(array)]
        suspects = [cut for cut in cuts if cut <= min(spoilt, default=cuts[-1])]
        if not problems_at(suspects[-1]):
            return Comparison(len(graph.outputs))
        first = bisect.bisect_left(
            suspects, True, hi=len(suspects) - 1, key=lambda c: bool(problems_at(c))
        )
        name, problem = max(problems_at(suspects[first]).items(), key=lambda pair: born[pair[0]])
    node = graph.workloads[born[name]].sources[0]
    return Comparison(len(graph.outputs), f"node {node!r} (tensor {name!r})", problem)


def _nans(array: Array) -> int:
    return int(np.isnan(widened(array)).sum())


def _problem(pair: Mapping[str, Array], tolerance: float) -> str | None:
    """Describes how two arrays disagree, or gives None if they agree.

    Floats may differ by `tolerance` of the largest value. Integers of 8 or 16 bits are taken to be
    quantized, and may differ by 1.
    """
    (first, second), (a, b) = pair, map(widened, pair.values())
    if counts := [f"{n} on {name}" for name, array in pair.items() if (n := _nans(array))]:
        return f"of its {a.size} elements, NaN are {' and '.join(counts)}"
    if a.shape != b.shape:
        return f"its shape is {a.shape} on {first}, but {b.shape} on {second}"
    wide = np.result_type(a.dtype, float)
    with np.errstate(invalid="ignore"):
        gaps, sizes = np.abs(a.astype(wide) - b.astype(wide)), np.abs(a.astype(wide))
    differ = a != b
    if a.dtype.kind in "fc":
        sizes = np.where(np.isfinite(a), sizes, 0)
        differ &= gaps > tolerance * np.maximum(sizes, sizes[a.real > _MASKED].max(initial=0))
    elif tolerance and a.dtype.kind in "iu" and a.dtype.itemsize <= 2:
        differ &= gaps > 1
    if not differ.any():
        return None
    at = tuple(map(int, np.unravel_index(np.where(differ, gaps, -1).argmax(), a.shape)))
    return (
        f"{differ.sum()} of its {a.size} elements differ; "
        f"at {at} {first} has {a[at]!s}, and {second} {b[at]!s}"
    )
