"""Replaces each If and Loop that one device can run by itself with a flat list of steps.

That takes results whose shapes are known beforehand, no shape from data in the bodies, and bodies
that would go wholly to one device anyway. The arena has room for a branch even when it is skipped,
so a branch's tensors may not grow faster than those around it. Any other If or Loop stays a
deferred node, whose bodies the host starts one by one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from flowengine.ops import inline
from flowengine.ops.control import ControlOp, If, Loop
from flowengine.ops.elementwise import Elementwise, EpilogueOp
from flowengine.ops.formula import Recorder
from flowengine.ops.graph import Body, Value, Workload
from flowengine.ops.guard_table import GuardTable
from flowengine.ops.op import DeferredOp, Op
from flowengine.ops.sizes import Dim, Size, degree
from flowengine.ops.types import BOOL, INT64, TensorType

_GUESSED_ROUNDS = 16  # for the cost of a loop that data ends


def inline_control(graph: Body, suits_one_device: Callable[[Workload], bool]) -> None:
    """Changes the graph in place. No pass may follow, since passes cannot see into the steps."""
    controls = [(w, w.op) for w in graph.workloads if isinstance(w.op, ControlOp)]
    growth = _growth(graph) if controls else 0
    for workload, op in controls:
        is_possible = _keeps_its_shapes(op) and _branches_stay_within(op, growth)
        if is_possible and suits_one_device(inlined := _inlined(workload)):
            workload.op, workload.pin = inlined.op, inlined.pin
        else:
            for body in op.bodies:
                inline_control(body, suits_one_device)


def _inlined(node: Workload) -> Workload:
    inliner = _Inliner()
    operations = inliner.add_control(node)
    op = inline.InlinedControl(
        node.op.name,
        inliner.steps,
        inliner.copies,
        tuple(value.type for value in node.outputs),
        tuple(map(Size.named, sorted(node.op.size_names))),
        operations,
        inliner.is_bounded,
    )
    return replace(node, op=op, pin=next((w.pin for w in inliner.steps if w.pin), node.pin))


def _keeps_its_shapes(op: Op) -> bool:
    if not isinstance(op, ControlOp):
        return not isinstance(op, DeferredOp)
    inner = (workload.op for body in op.bodies for workload in body.workloads)
    return not op.defines and all(map(_keeps_its_shapes, inner))


def _growth(graph: Body) -> int:
    """The highest power of the named sizes in the bytes of any of its own tensors."""
    values = (*graph.inputs.values(), *(y for w in graph.workloads for y in w.outputs))
    return max((degree(value.type.nbytes) for value in values), default=0)


def _branches_stay_within(op: Op, growth: int) -> bool:
    for body in op.bodies if isinstance(op, ControlOp) else ():
        own = _growth(body)
        if isinstance(op, If) and own > growth:
            return False
        if not all(_branches_stay_within(w.op, max(own, growth)) for w in body.workloads):
            return False
    return True


class _Inliner:
    """Writes out one If or Loop, with those inside it. Each `add_` method returns the work."""

    def __init__(self) -> None:
        self.steps: list[Workload] = []
        self.copies: list[Workload] = []  # of the bodies' own workloads
        self.is_bounded = True

    def add_control(self, node: Workload) -> Dim:
        if isinstance(node.op, If):
            return self._add_if(node, node.op)
        assert isinstance(node.op, Loop)
        return self._add_loop(node, node.op)

    def _add_if(self, node: Workload, op: If) -> Dim:
        condition, *captured = node.inputs
        works: list[Dim] = []
        self._step(node, inline.Branch(), [condition])
        for is_true, ending in ((True, inline.Otherwise()), (False, inline.EndBranch())):
            branch = op.branches[is_true]
            if isinstance(branch, str):
                self._step(node, inline.Check(GuardTable([]), branch), [], node.outputs)
            else:
                results, work = self._add_body(node, *op.taken(branch, captured), node.outputs)
                works.append(work)
                for result, output in zip(results, node.outputs, strict=True):
                    if result is not output:
                        self._step(node, inline.Assign(), [result], [output])
            self._step(node, ending, [])
        return sum(works) // len(works)

    def _add_loop(self, node: Workload, op: Loop) -> Dim:
        limit, starts, *rest = node.inputs
        firsts, scanned, captured = op.split(rest)
        states, stacks = node.outputs[: op.states], node.outputs[op.states :]
        number = self._assigned(node, Value("zero", TensorType(INT64, ()), np.array(0, INT64)))
        for first, state in zip(firsts, states, strict=True):
            self._step(node, inline.Assign(), [first], [state])
        flags = [] if op.rounds is not None else [_variable(node, TensorType(BOOL, ()))]
        if flags:
            self.is_bounded = False
            self._step(node, _is_within_limit(0, 1), [number, limit, starts], flags)
        self._step(node, inline.Repeat(op.rounds), flags, stacks)
        start = len(self.steps)

        entries = [_variable(node, x.type.with_dims(x.dims[1:])) for x in scanned]
        for x, entry in zip(scanned, entries, strict=True):
            self._step(node, inline.LoadRow(), [x, number], [entry])
        results, work = self._add_body(node, op.bodies[0], [number, *states, *entries, *captured])
        for entry, stack in zip(results[op.states :], stacks, strict=False):
            self._step(node, inline.StoreRow(), [entry, number], [stack])
        if flags:
            goes_on = results[-1:] if op.may_stop else []
            self._step(node, _is_within_limit(1, len(goes_on)), [number, limit, *goes_on], flags)
        self._assign_together(node, results[: op.states], states)
        self._step(node, _increment(), [number], [number])
        self._step(node, inline.EndRepeat(), self._lasting(start, [*flags, *node.outputs, number]))
        return work * (_GUESSED_ROUNDS if op.rounds is None else op.rounds)

    def _add_body(
        self, node: Workload, body: Body, arguments: Sequence[Value], targets: Sequence[Value] = ()
    ) -> tuple[list[Value], Dim]:
        """Copies the body's workloads so that they read `arguments`. Also returns its outputs.

        One that computes an output writes it straight to its target, if it has one of its type.
        """
        pairs = zip(body.outputs.values(), targets, strict=False)
        direct = {y: target for y, target in pairs if y.type == target.type and _is_computed(y)}
        guards = GuardTable(body.workloads)
        if guards.blamed:
            self._step(node, inline.Check(guards), [])
        copies: dict[Value, Value] = {}
        for parameter, argument in zip(body.inputs.values(), arguments, strict=True):
            is_alike = parameter.type.stored == argument.type.stored
            copies[parameter] = argument if is_alike else self._assigned(node, argument)
        work: Dim = 0
        for workload in body.workloads:
            twin = replace(workload, inputs=tuple(copies.get(x, x) for x in workload.inputs))
            twin.outputs = tuple(
                direct.get(y) or Value(y.name, y.type, producer=twin) for y in workload.outputs
            )
            copies.update(zip(workload.outputs, twin.outputs, strict=True))
            self.copies.append(twin)
            if isinstance(twin.op, ControlOp):
                work += self.add_control(twin)
            elif not twin.is_view:
                self.steps.append(twin)
                work += twin.work
        results: list[Value] = list(body.outputs.values())
        return [copies.get(y, y) for y in results], work

    def _assign_together(
        self, node: Workload, sources: Sequence[Value], states: Sequence[Value]
    ) -> None:
        """A new state may be another's old one, which is then saved before it is overwritten."""
        moves = [
            (self._assigned(node, source) if source.storage in states else source, state)
            for source, state in zip(sources, states, strict=True)
            if source.storage is not state
        ]
        for source, state in moves:
            self._step(node, inline.Assign(), [source], [state])

    def _lasting(self, start: int, variables: Sequence[Value]) -> list[Value]:
        """The loop's variables, and all else that the steps from `start` on read from outside."""
        made = {value for step in self.steps[start:] for value in step.outputs}
        read = (value.storage for step in self.steps[start:] for value in step.inputs)
        return list(dict.fromkeys([*variables, *(value for value in read if value not in made)]))

    def _assigned(self, node: Workload, source: Value) -> Value:
        """A copy, which is not stored as halves even if the source is."""
        target = _variable(node, source.type.with_dims(source.dims))
        self._step(node, inline.Assign(), [source], [target])
        return target

    def _step(
        self, node: Workload, op: Op, inputs: Iterable[Value], outputs: Iterable[Value] = ()
    ) -> None:
        step = Workload(node.stem, op, tuple(inputs), tuple(outputs), node.sources, name=node.name)
        self.steps.append(step)


def _is_computed(value: Value) -> bool:
    """Whether a kernel writes it. A value that is only moved may become a view of its source."""
    return value.producer is not None and isinstance(value.producer.op, Elementwise | EpilogueOp)


def _variable(node: Workload, tensor: TensorType) -> Value:
    return Value(node.name, tensor, producer=node)


def _increment() -> Elementwise:
    recorder = Recorder([INT64])
    recorder.call("add", [0, recorder.literal(np.array(1, INT64))])
    return Elementwise(recorder.formula())


def _is_within_limit(ahead: int, conditions: int) -> Elementwise:
    """Takes a round's number, a limit and conditions: is number + ahead < limit, with all true?"""
    recorder = Recorder([INT64, INT64, *[BOOL] * conditions])
    number = recorder.call("add", [0, recorder.literal(np.array(ahead, INT64))])
    flag = recorder.call("less", [number, 1])
    for position in range(2, 2 + conditions):
        flag = recorder.call("and", [flag, position])
    return Elementwise(recorder.formula())
