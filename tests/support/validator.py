"""Checks a plan's memory from its addresses alone. It shares no logic with the planner.

It follows where each byte's content came from. A workload that only moves bytes to where they are
already writes nothing; any other write must come after every use of what it destroys.
"""

import itertools
from dataclasses import dataclass, field
from unittest.mock import patch

import networkx as nx
import numpy as np

from flowengine.ops.inline import flattened
from flowengine.schedulers.execution import tasks
from flowengine.schedulers.execution.port_binding import PortBinding
from flowengine.schedulers.planning.stages import Segment, Transfer

IN_STEP = ("Elementwise", "Softmax", "LogSoftmax", "LayerNorm", "CheckIndices")


@dataclass(eq=False)
class Placed:
    """A tensor in one buffer. A moment is a workload, a transfer, "start" or "end"."""

    value: object
    buffer: int
    start: int
    end: int
    born: object = "start"
    reads: list = field(default_factory=list)
    written: list = field(default_factory=list)  # the byte ranges that its birth changes

    def meets(self, buffer, start, end):
        return self.buffer == buffer and max(self.start, start) < min(self.end, end)


class Validator:
    """For one stage. `tensors` are all that it uses, and `order` is the DAG of its moments."""

    def __init__(self, plan):
        self.plan, self.schedule = plan, plan.schedule
        self.order, self.moments, self._placed = nx.DiGraph(), ["start"], {}
        self.parts = {}
        for step in plan.stage.steps:
            chain = list(flattened(step.workloads)) if isinstance(step, Segment) else [step]
            self.parts[step] = chain
            self.moments += chain
            nx.add_path(self.order, ["start", *chain, "end"])
            self.order.add_edges_from((self.parts[before][-1], chain[0]) for before in step.after)
            if isinstance(step, Segment):
                for workload in chain:
                    self._note_workload(workload, step)
            elif step.kind == "copy" and not step.at_boundary:
                self._tensor(step.value, step.source).reads.append(step)
                self._bear(self._tensor(step.value, step.target), step)
        self.moments.append("end")
        self.order.add_edge("start", "end")
        self._note_what_outlives_the_stage()
        self.tensors = list(self._placed.values())

    def check(self):
        capacity = {need.key: need.nbytes for need in self.plan.arenas}
        capacity |= {port.key: nbytes for port, nbytes in self.plan.ports}
        for tensor in self.tensors:
            assert tensor.start % tensor.value.type.stored.itemsize == 0
            assert tensor.buffer not in capacity or tensor.end <= capacity[tensor.buffer]
        earlier = {moment: nx.ancestors(self.order, moment) for moment in self.order}
        for tensor in self.tensors:
            assert all(tensor.born in earlier[read] for read in tensor.reads), "read too early"
        for writer, victim in itertools.permutations(self.tensors, 2):
            if not any(victim.meets(writer.buffer, *part) for part in writer.written):
                continue
            if writer.born in earlier[victim.born]:
                continue  # the victim comes later, and is made of these bytes or replaces them
            assert victim.born in earlier[writer.born], f"{writer.value} races {victim.value}"
            for read in victim.reads:
                in_place = read is writer.born and self._reads_in_step(read, victim, writer)
                assert read in earlier[writer.born] or in_place, f"{victim.value} is overwritten"

    def lower_bound(self, device):
        """The most bytes of the device's arena that are live at once, in the stage's order."""
        time = {moment: number for number, moment in enumerate(self.moments)}
        key = self.arena_key(device)
        lives = [
            (time[t.born], max(time[m] for m in (t.born, *t.reads)), t)
            for t in self.tensors
            if t.buffer == key
        ]
        most = 0
        for now in range(len(self.moments)):
            live = [t for first, last, t in lives if first <= now <= last]
            edges = sorted({edge for t in live for edge in (t.start, t.end)})
            pieces = itertools.pairwise(edges)
            most = max(most, sum(b - a for a, b in pieces if any(t.meets(key, a, b) for t in live)))
        return most

    def arena_key(self, name):
        return next((need.key for need in self.plan.arenas if need.memory.name == name), None)

    def _tensor(self, value, device):
        value, memory = value.storage, _own_memory(device)
        if (value, memory) not in self._placed:
            if (value, memory) not in self.schedule.rows:  # a constant
                assert value.producer is None and value not in self.schedule.inputs.values()
                return Placed(value, None, 0, 0)
            buffer, start = self.plan.location(value, memory)
            nbytes = np.prod(self._shape(value), dtype=int) * value.type.stored.itemsize
            self._placed[value, memory] = Placed(value, buffer, start, start + nbytes)
        return self._placed[value, memory]

    def _shape(self, value):
        return value.type.shape_at(self.plan.sizes)

    def _bear(self, tensor, moment, written=None):
        tensor.born = moment
        tensor.written = [(tensor.start, tensor.end)] if written is None else written

    def _note_workload(self, workload, segment):
        if workload.op.name == "reshape":
            return
        inputs = [self._tensor(value, segment.device) for value in workload.inputs]
        for tensor in inputs:
            tensor.reads.append(workload)
        for value in self.schedule.programs[segment].scratch(workload):
            self._bear(self._tensor(value, segment.device), workload)
        for value in workload.outputs:
            output = self._tensor(value, segment.device)
            if output.born == "start":
                self._bear(output, workload, self._changed_by_a_move(workload, inputs, output))
            else:  # an If or a Loop writes it again, so it must have kept its bytes until now
                output.reads.append(workload)

    def _changed_by_a_move(self, workload, inputs, output):
        """Runs a Slice or Concat on its inputs' addresses, to see which elements stay put."""
        if workload.op.name not in ("slice", "concat"):
            return None
        size = output.value.type.stored.itemsize
        addresses = [
            np.arange(tensor.start, tensor.end, size).reshape(self._shape(value))
            if tensor.buffer == output.buffer and value.type.stored == output.value.type.stored
            else np.full(self._shape(value), -1)
            for value, tensor in zip(workload.inputs, inputs, strict=True)
        ]
        [sources] = workload.evaluate(addresses, self.plan.sizes)
        moved = sources.ravel() != np.arange(output.start, output.end, size)
        edges = np.flatnonzero(np.diff(moved, prepend=False, append=False)) * size + output.start
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _reads_in_step(self, workload, victim, result):
        """Whether each element of the victim is read only to make the one that replaces it."""
        if isinstance(workload, Transfer) or result.value not in workload.outputs:
            return False
        first = {"conv": 3, "matmul": 2, "pool": 1}.get(type(workload.op).__name__.lower())
        if type(workload.op).__name__ in IN_STEP:
            first = 0
        if type(workload.op).__name__ == "Scatter":  # it copies its matrix before it updates that
            first = None if victim.value in (x.storage for x in workload.inputs[1:]) else 0
        return (
            first is not None
            and all(value.storage is not victim.value for value in workload.inputs[:first])
            and (victim.start, victim.end) == (result.start, result.end)
            and victim.value.type.stored.itemsize == result.value.type.stored.itemsize
        )

    def _note_what_outlives_the_stage(self):
        later = self.schedule.stages[self.plan.depth + 1 :]
        ends = [*self.schedule.inputs.values(), *self.schedule.outputs.values()]
        needed = {(value.storage, memory) for value in ends for _, memory in self._placed}
        readers = [(w, None) for s in (self.plan.stage, *later) for w in s.deferred]
        for step in (step for stage in later for step in stage.steps):
            if isinstance(step, Segment):
                readers += [(w, step.device) for w in flattened(step.workloads) if not w.is_view]
            elif step.kind == "copy":
                needed.add((step.value, _own_memory(step.source)))
        needed |= {(v.storage, _own_memory(device)) for w, device in readers for v in w.inputs}
        for key in needed & self._placed.keys():
            self._placed[key].reads.append("end")


def _own_memory(device):
    return device.memory if device and device.memory.isolation else None


def run_shuffled(model, feed, choose):
    """Finishes the steps in a random order. Between them, every byte that is not live is NaN."""
    plans, tasks_of = {}, PortBinding.tasks

    def noting_the_plan(binding, plan, tensors):
        plans[stage := tasks_of(binding, plan, tensors)] = plan
        return stage

    def shuffled(request, run, stage):
        def perform(chosen):
            return tasks.in_order(request, run, chosen, request.context)

        plan, buffers = plans[stage], run.reservation.buffers
        copies = [task for task in stage.prerequisites if task not in plan.tasks.values()]
        validator = Validator(plan)
        validator.check()
        yield from perform(task for task in copies if task.queue.name == "upload")
        waiting, done = list(plan.stage.steps), {"start"}
        while waiting:
            poison(validator, done, buffers)
            step = choose.choice([s for s in waiting if not set(s.after) & set(waiting)])
            yield from perform(filter(None, [plan.tasks.get(step)]))
            waiting.remove(step)
            done.update(validator.parts[step])
        poison(validator, done, buffers)
        yield from perform(task for task in copies if task.queue.name == "download")

    with (
        patch.object(PortBinding, "tasks", noting_the_plan),
        patch.object(tasks, "run_stage", shuffled),
    ):
        return model.run(feed)


def poison(validator, done, buffers):
    for arena in validator.plan.arenas:
        key, memory, nbytes = arena.key, arena.memory, arena.nbytes
        contents, dead = np.empty(nbytes, np.uint8), np.ones(nbytes, bool)
        for tensor in validator.tensors:
            if tensor.buffer == key and tensor.born in done and not done >= set(tensor.reads):
                dead[tensor.start : tensor.end] = False
        memory.download(buffers[key], 0, contents)
        memory.upload(np.where(dead, np.uint8(255), contents), buffers[key], 0)
