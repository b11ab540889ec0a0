"""Runs the nodes that end a stage on the host, and so finds the sizes of the next stage."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from flowengine.devices.memory.buffers import Buffer
from flowengine.ops.control import ControlOp, Run, Runs
from flowengine.ops.deferred import Decision
from flowengine.ops.graph import Workload
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Size, Sizes
from flowengine.ops.types import Array
from flowengine.schedulers.execution.effects import Steps
from flowengine.schedulers.planning.plan import StagePlan

RunBody: TypeAlias = Callable[[Run, Sizes], Steps[list[Array]]]


def is_quick(plan: StagePlan) -> bool:
    """Whether its deferred nodes only work out a few numbers."""
    return all(isinstance(workload.op, Decision) for workload in plan.stage.deferred)


def run_deferred(
    plan: StagePlan, buffers: dict[int, Buffer], run_body: RunBody
) -> Steps[tuple[Sizes, int]]:
    """Adds the results to `buffers`. Returns all the sizes known so far, and the results' bytes."""
    sizes, nbytes = dict(plan.sizes), 0
    for workload in plan.stage.deferred:
        op = workload.op.bind(plan.sizes)
        assert isinstance(op, DeferredOp)
        inputs = [
            plan.host_view(value, buffers).astype(value.dtype, copy=False)
            for value in workload.inputs
        ]
        if isinstance(op, ControlOp):
            outputs = yield from _run_bodies(workload, op.runs(inputs), plan, nbytes, run_body)
        else:
            outputs = workload.evaluate(inputs, plan.sizes)
        with workload.blaming_inputs():
            sizes |= op.sizes_from(outputs)
        for value, array in zip(workload.outputs, outputs, strict=True):
            nbytes += array.nbytes
            key = plan.schedule.slots.decided[value]
            buffers[key] = Buffer.of(np.require(array, None, ["C", "A"]))
    return sizes, nbytes


def _run_bodies(
    workload: Workload, runs: Runs, plan: StagePlan, held: int, run_body: RunBody
) -> Steps[list[Array]]:
    """`held` is the bytes of earlier nodes' results, which each body's claim must count."""
    outer_sizes = {name: plan.sizes[name] for name in sorted(workload.op.size_names)}
    outputs: Any = None
    while True:
        try:
            with workload.blaming_inputs():
                asked = runs.send(outputs)
        except StopIteration as end:
            return list(end.value)
        sizes = dict(outer_sizes)
        for value, array in zip(asked.body.inputs.values(), asked.inputs, strict=True):
            for dim, extent in zip(value.dims, array.shape, strict=True):
                if isinstance(dim, Size) and not dim.names <= sizes.keys():
                    sizes[str(dim)] = extent  # of a state whose shape changes from round to round
        outputs = yield from run_body(asked._replace(kept=asked.kept + held), sizes)
