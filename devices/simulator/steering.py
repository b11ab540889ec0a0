"""Finds the few workloads that a device with `results="zeros"` still has to compute.

They are those that *steer* a request: they decide a shape, a branch, a loop's rounds, or whether an
index is in range. The search for them stops at a network's activations, which are zeros. So a
detector finds nothing, but a loop's counter still counts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Literal, NamedTuple

from flowengine.devices.device import ModelOutline
from flowengine.ops.attention import Attention
from flowengine.ops.control import If, Loop, all_workloads, bodies_of
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.distances import SquaredDistances
from flowengine.ops.graph import Body, Value, Workload
from flowengine.ops.movement import Lookup
from flowengine.ops.op import DeferredOp
from flowengine.ops.recurrent import LstmCell
from flowengine.ops.trees import TreeEnsemble
from flowengine.ops.types import BOOL, INT32, INT64
from flowengine.ops.value_types import (
    MapType,
    OptionalType,
    SequenceType,
    VaryingRankType,
    output_parts,
)

_HEAVY_OPS = Attention, Conv, LstmCell, MatMul, SquaredDistances, TreeEnsemble
_INDEX_DTYPES = BOOL, INT32, INT64


class Role(NamedTuple):
    """What a device of zeros does with one workload. To "check" is to skip all but the indices."""

    action: Literal["compute", "check", "skip"]
    reads: tuple[int, ...] = ()  # how often its graph reads or returns each of its outputs
    may_not_end: bool = False  # whether it is in a loop that zeros might keep going for ever


class Steering(NamedTuple):
    """What zeros mean for one model."""

    roles: dict[Workload, Role]
    false_sizes: set[str]  # the named sizes that are read off zeros, such as a number of boxes


class _Origin(IntEnum):
    """What a tensor's contents depend on. Of several origins, the greatest counts."""

    SIZES = 0  # and constants
    INPUTS = 1
    ZEROS = 2  # it follows from indices, masks or sizes that were read off activations
    ACTIVATION = 3


def steering_of(model: ModelOutline) -> Steering:
    """For its graph and for the bodies in that."""
    graph, carried = model.graph, model.carried
    workloads = [workload for workload in all_workloads(graph) if not workload.is_view]
    copies: dict[Value, list[Value]] = defaultdict(list)
    for target, source in (*carried.items(), *(pair for w in workloads for pair in _copies(w))):
        copies[target].append(source.storage)
    origins, sizes = _origins(graph, workloads, copies)

    # A loop that waits for an activation to change would never end, so its condition is false.
    conditions = {
        body: list(body.outputs.values())[-1].storage
        for w in workloads
        if isinstance(w.op, Loop) and w.op.may_stop
        for body in w.op.bodies
    }
    unsure = {body: flag for body, flag in conditions.items() if origins[flag] >= _Origin.ZEROS}
    skipped = {flag.producer for flag in unsure.values()}
    skipped |= {w for w in workloads if _Origin.ACTIVATION in map(origins.get, w.outputs)}
    checked = {
        w
        for w in workloads
        if isinstance(w.op, Lookup) and origins[w.inputs[-1].storage] == _Origin.INPUTS
    }
    needed = [*conditions.values(), *(w.inputs[-1] for w in checked)]
    needed += (x for w in workloads for x in _deciding_inputs(w))
    needed += (y for y in graph.outputs.values() if _is_index(y) and not origins[y.storage])
    needed += filter(_is_index, _parts_of_structures(model))
    computed = _producers(needed, copies, skipped)

    reads = Counter(x.storage for w in workloads for x in w.inputs)
    reads.update(y.storage for each in _graphs(graph) for y in each.outputs.values())
    endless = {w for body in unsure for w in all_workloads(body)}
    roles = {
        w: Role(
            "compute" if w in computed else "check" if w in checked else "skip",
            tuple(reads[y] for y in w.outputs),
            w in endless,
        )
        for w in workloads
    }
    return Steering(roles, {name for name, origin in sizes.items() if origin >= _Origin.ZEROS})


def _is_index(value: Value) -> bool:
    return value.dtype in _INDEX_DTYPES


def _parts_of_structures(model: ModelOutline) -> Iterator[Value]:
    """Some say how the others are cut up, as into the tensors of a sequence."""
    for name, kind in model.outputs.items():
        if isinstance(kind, MapType | OptionalType | SequenceType | VaryingRankType):
            yield from (model.graph.outputs[part] for part in output_parts(name, kind))


def _graphs(graph: Body) -> list[Body]:
    return [graph, *(inner for body in bodies_of(graph) for inner in _graphs(body))]


def _deciding_inputs(workload: Workload) -> tuple[Value, ...]:
    """Those that the host reads to choose a size, a branch or a number of rounds."""
    if isinstance(workload.op, If | Loop):
        return workload.inputs[: 1 if isinstance(workload.op, If) else 2]
    return workload.inputs if isinstance(workload.op, DeferredOp) else ()


def _copies(workload: Workload) -> Iterator[tuple[Value, Value]]:
    """Each tensor into which an If or a Loop passes another, with that other."""
    op = workload.op
    if isinstance(op, If):
        for number in range(len(op.bodies)):
            body, given = op.taken(number, workload.inputs[1:])
            yield from zip(body.inputs.values(), given, strict=True)
            yield from zip(workload.outputs, body.outputs.values(), strict=True)
    elif isinstance(op, Loop):
        [body], given = op.bodies, workload.inputs[2:]
        _, *inputs = body.inputs.values()
        yield from zip(inputs, given, strict=True)
        yield from zip(inputs[: op.states], body.outputs.values(), strict=False)
        yield from zip(workload.outputs, body.outputs.values(), strict=False)
        yield from zip(workload.outputs[: op.states], given, strict=False)


def _origins(
    graph: Body, workloads: list[Workload], copies: Mapping[Value, list[Value]]
) -> tuple[dict[Value, _Origin], dict[str, _Origin]]:
    """Of tensors and named sizes. Loops and states feed back, so it repeats until none changes."""
    origins: dict[Value, _Origin] = defaultdict(lambda: _Origin.SIZES)
    origins |= dict.fromkeys(graph.inputs.values(), _Origin.INPUTS)
    sizes: dict[str, _Origin] = defaultdict(lambda: _Origin.SIZES)

    def passed_on(x: Value) -> _Origin:
        return min(origins[x.storage], _Origin.ZEROS) if _is_index(x) else origins[x.storage]

    while True:
        before = sum(origins.values()) + sum(sizes.values())
        for workload in workloads:
            op = workload.op
            is_control = isinstance(op, If | Loop)
            inputs = _deciding_inputs(workload) if is_control else workload.inputs
            found = [*map(passed_on, inputs), *(sizes[name] for name in op.size_names)]
            origin = max(found, default=_Origin.SIZES)
            if isinstance(op, _HEAVY_OPS) and not all(map(_is_index, inputs)):
                origin = _Origin.ACTIVATION
            for y in workload.outputs:
                origins[y] = max(origins[y], origin)
            if isinstance(op, DeferredOp):
                sizes |= dict.fromkeys(op.defines, min(origin, _Origin.ZEROS))
        for target, sources in copies.items():
            origins[target] = max(origins[each] for each in (target, *sources))
        if sum(origins.values()) + sum(sizes.values()) == before:
            return origins, sizes


def _producers(
    values: Iterable[Value], copies: Mapping[Value, list[Value]], skipped: set[Workload | None]
) -> set[Workload]:
    """All the workloads on which the values depend, as far back as the skipped ones."""
    found, seen, pending = set[Workload](), set[Value](), list(values)
    while pending:
        value = pending.pop().storage
        if value in seen:
            continue
        seen.add(value)
        pending += copies.get(value, ())
        producer = value.producer
        if producer and producer not in skipped and not isinstance(producer.op, DeferredOp):
            found.add(producer)
            pending += producer.inputs
    return found
