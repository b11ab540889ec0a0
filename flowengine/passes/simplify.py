"""Passes that remove work: constants, identities and duplicates."""

from collections.abc import Hashable

from flowengine.ops.elementwise import Elementwise
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Broadcast, Concat, Pad, Reshape, Slice
from flowengine.ops.op import DeferredOp
from flowengine.ops.partial import PartialEvaluator
from flowengine.ops.shapes import Shape
from flowengine.ops.sizes import never_negative
from flowengine.ops.types import INT64
from flowengine.passes.matching import name_of
from flowengine.passes.rewrite import Rewriter, may_absorb, rewrite

# Constants up to this size are compared by content. Larger ones are weights, and rarely repeat.
_SMALL_CONSTANT_BYTES = 256
_MAYBE_IDENTITIES = Broadcast, Concat, Pad, Reshape, Slice


def fold_casts(graph: Graph) -> None:
    """An importer leaves narrow weights as they are, in case a product can read them so."""

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if name_of(workload) != "cast" or (data := workload.inputs[0].data) is None:
            return None
        return rewriter.graph.constant(workload.evaluate([data], {})[0], name=workload.name)

    rewrite(graph, rule)


def fold_constants(graph: Graph) -> None:
    """Computes what depends only on constants, and collapses what depends only on shapes."""
    evaluator = PartialEvaluator()

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        [output] = workload.outputs
        known = evaluator.known(output)
        if known is None:
            return None
        if known.dtype != object:
            evaluator.forget(output)
            return rewriter.graph.constant(known, name=output.name)
        if output.dtype != INT64:
            return None
        elements = tuple(known.flat)
        result = rewriter.add(Shape(elements), [], workload)
        if result.dims != output.dims:
            result = rewriter.add(Reshape(output.dims), [result], workload)
        evaluator.assume(result, elements)  # or it would take them for extents, and never negative
        return result

    rewrite(graph, rule)


def remove_identities(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        op, [output] = workload.op, workload.outputs
        if isinstance(op, Elementwise):
            return _without_fills(rewriter, workload)
        if not isinstance(op, _MAYBE_IDENTITIES):
            return None
        x = workload.inputs[0]
        reverses = isinstance(op, Slice) and not all(map(never_negative, op.steps))
        if len(workload.inputs) == 1 and x.dims == output.dims and not reverses:
            return x
        inner = x.producer
        # An inner reshape whose element count is in doubt stays: it is checked for each shape.
        if (
            workload.is_view
            and inner
            and inner.is_view
            and inner.inputs[0].type.size == x.type.size
        ):
            return rewriter.add(op, inner.inputs, workload, inner)
        return None

    rewrite(graph, rule)


def _without_fills(rewriter: Rewriter, workload: Workload) -> Value | None:
    """An operand that is filled with one number becomes that number, if another has the shape."""

    def unfilled(value: Value) -> Value:
        fill = value.producer
        if not (fill and isinstance(fill.op, Broadcast) and may_absorb(workload, fill)):
            return value
        return fill.inputs[0] if fill.inputs[0].type.size == 1 and value.dims == dims else value

    dims = workload.outputs[0].dims
    inputs = tuple(map(unfilled, workload.inputs))
    if inputs == workload.inputs or all(value.dims != dims for value in inputs):
        return None
    return rewriter.add(workload.op, inputs, workload)


def merge_duplicates(graph: Graph) -> None:
    seen: dict[Hashable, Value] = {}

    def identity(value: Value) -> Hashable:
        if value.data is None or value.data.nbytes > _SMALL_CONSTANT_BYTES:
            return value
        return value.dtype, value.dims, value.data.tobytes()

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if isinstance(workload.op, DeferredOp):
            return None
        # Equality does not tell a fill of -0.0 from one of 0.0.
        fill = repr(workload.op.fill) if isinstance(workload.op, Pad) else None
        key = (workload.op, fill, workload.pin, *map(identity, workload.inputs))
        [output] = workload.outputs
        first = seen.setdefault(key, output)
        return None if first is output else first

    rewrite(graph, rule)
