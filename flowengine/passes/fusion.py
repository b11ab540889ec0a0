"""Fuses elementwise chains into one formula, and formulas into the ops beside them."""

from collections.abc import Sequence
from dataclasses import replace

from flowengine.ops.elementwise import Elementwise, EpilogueOp
from flowengine.ops.formula import Formula, Recorder
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Broadcast
from flowengine.ops.ordering import Scatter
from flowengine.ops.reductions import MappedReduce, Reduce
from flowengine.passes.rewrite import Rewriter, may_absorb, rewrite

# Longer formulas save little more memory traffic, and cost registers and compile time.
_MAX_STEPS = 48
_MAX_INPUTS = 8
# A value with two readers is fused a round after they are. Real models need two or three rounds.
_MAX_ROUNDS = 4


def fuse_elementwise(graph: Graph) -> None:
    for _ in range(_MAX_ROUNDS):
        before = len(graph.workloads)
        rewrite(graph, _fuse_producers)
        if len(graph.workloads) == before:
            break


def fuse_epilogues(graph: Graph) -> None:
    rewrite(graph, _fuse_into_producer)


def fuse_prologues(graph: Graph) -> None:
    """Lets a reduction compute its own terms, and a scatter fill its own matrix."""

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        op, inputs = workload.op, workload.inputs
        if not isinstance(op, (Reduce, Scatter)):
            return None
        inner = rewriter.private_producer(inputs[0])
        if isinstance(op, Scatter) and inner and inner.is_view:
            inner = rewriter.private_producer(inner.inputs[0])
        if inner is None or len(inner.inputs) != 1 or not may_absorb(workload, inner):
            return None
        [x] = inner.inputs
        if isinstance(op, Scatter) and isinstance(inner.op, Broadcast) and x.dims == ():
            return rewriter.add(
                replace(op, filled=inputs[0].dims), [x, *inputs[1:]], workload, inner
            )
        if isinstance(op, Reduce) and isinstance(inner.op, Elementwise):
            formula = inner.op.formula
            if _alike(formula, Formula((formula.dtype,))):
                return rewriter.add(MappedReduce(formula, op), [x], workload, inner)
        return None

    rewrite(graph, rule)


def _fuse_producers(rewriter: Rewriter, workload: Workload) -> Value | None:
    if not isinstance(workload.op, Elementwise):
        return None
    formula, [output] = workload.op.formula, workload.outputs
    inlined: dict[Value, tuple[Formula, Workload]] = {}
    steps, operands = len(formula.steps), len(workload.inputs)
    for value in dict.fromkeys(workload.inputs):
        inner = rewriter.private_producer(value)
        # A producer that is broadcast afterwards would be computed many times over.
        if inner is None or not isinstance(inner.op, Elementwise) or value.dims != output.dims:
            continue
        steps += len(inner.op.formula.steps)
        operands += len(inner.inputs) - 1
        fits = steps <= _MAX_STEPS and operands <= _MAX_INPUTS
        if fits and inner.pin == workload.pin and _alike(formula, inner.op.formula):
            inlined[value] = (inner.op.formula, inner)

    leaves = [v for x in workload.inputs for v in (inlined[x][1].inputs if x in inlined else [x])]
    rank = max((v.type.rank for v in leaves if not _is_scalar(v)), default=-1)
    inputs = list(dict.fromkeys(v for v in leaves if not _is_scalar(v) or v.type.rank > rank))
    if not inlined and tuple(inputs) == workload.inputs and not output.quant:
        return None
    recorder, positions = _start(inputs, leaves)
    for value, (inner_formula, inner) in inlined.items():
        positions[value] = recorder.include(inner_formula, [positions[v] for v in inner.inputs])
    recorder.include(formula, [positions[value] for value in workload.inputs])
    absorbed = [inner for _, inner in inlined.values()]
    return rewriter.add(Elementwise(recorder.formula()), inputs, workload, *absorbed)


def _fuse_into_producer(rewriter: Rewriter, workload: Workload) -> Value | None:
    if not isinstance(workload.op, Elementwise):
        return None
    formula = workload.op.formula
    for value in workload.inputs:
        inner = rewriter.private_producer(value)
        if inner is None or not isinstance(inner.op, EpilogueOp) or inner.op.epilogue:
            continue
        fits = value.dims == workload.outputs[0].dims and _alike(formula, Formula((value.dtype,)))
        if fits and may_absorb(inner, workload):
            others = [other for other in workload.inputs if other is not value]
            recorder, positions = _start([value, *others], [])
            recorder.include(formula, [positions[operand] for operand in workload.inputs])
            op = replace(inner.op, epilogue=recorder.formula())
            return rewriter.add(op, [*inner.inputs, *others], inner, workload)
    return None


def _start(inputs: Sequence[Value], leaves: Sequence[Value]) -> tuple[Recorder, dict[Value, int]]:
    """A recorder over `inputs`, in which the remaining leaves are literals."""
    recorder = Recorder([value.dtype for value in inputs])
    positions = {value: position for position, value in enumerate(inputs)}
    for value in leaves:
        if value not in positions and value.data is not None:
            positions[value] = recorder.literal(value.data)
    return recorder, positions


def _is_scalar(value: Value) -> bool:
    return value.data is not None and value.data.size == 1


def _alike(a: Formula, b: Formula) -> bool:
    """Whether two formulas need the same dtypes that kernels lack, and so may be fused.

    Otherwise fusion would force work that a device can do to fall back with work that it cannot.
    """
    return a.unusual_dtypes == b.unusual_dtypes
