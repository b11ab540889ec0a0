"""Plug-in devices for tests: the example package's, and one that takes all that it is offered."""

import runpy
from pathlib import Path

from flowengine import plugins
from flowengine.devices.plugins.workloads import DTYPES, FUNCTIONS

EXAMPLE = Path(__file__).parents[2] / "examples/toy_device"
_example = runpy.run_path(str(EXAMPLE / "toy_device.py"))
ToyDevice, ToyMemory = _example["ToyDevice"], _example["ToyMemory"]


class Oracle(plugins.Device):
    """Computes by definition, in host memory or in its own. `hook` stands in for each kernel."""

    name, version = "oracle", "1"

    def __init__(self, memory=None):
        self.memory, self.compiled = memory, []

    def refusal(self, workload):
        knows_steps = all(step.function in ("constant", *FUNCTIONS) for step in workload.steps)
        dtypes = {each.dtype for each in (*workload.inputs, *workload.steps, *workload.outputs)}
        is_known = knows_steps and workload.op != "future_op" and dtypes <= DTYPES
        return None if is_known else "no such thing"

    def compile(self, workload):
        self.compiled.append(workload.name)

        def kernel(inputs, outputs):
            *arrays, y = map(self.memory.view if self.memory else lambda x: x, [*inputs, *outputs])
            self.hook(workload, arrays, y)

        return kernel

    def hook(self, workload, inputs, y):
        [y[...]] = workload.evaluate(inputs)
