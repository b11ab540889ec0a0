"""An imaginary accelerator for flowengine, with NumPy in place of its hardware.

Like many real ones it has memory of its own, and does only dense float32 convolutions and matrix
products, with a few activations. The engine gives the rest of a model to its other devices.
"""

import itertools
import threading

import numpy as np

from flowengine import plugins

CAPACITY = 1 << 30  # bytes
FUNCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class ToyMemory(plugins.Memory):
    """A block is a number, as a driver's handle would be."""

    def __init__(self):
        self.blocks = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()  # the garbage collector may call `free` within `allocate`

    def allocate(self, nbytes):
        with self._lock:
            if nbytes + sum(map(len, self.blocks.copy().values())) > CAPACITY:
                raise MemoryError(f"the toy has only {CAPACITY} bytes")
            block = next(self._numbers)
            self.blocks[block] = np.empty(nbytes, np.uint8)
            return block

    def free(self, block):
        with self._lock:
            del self.blocks[block]

    def upload(self, data, block, offset):
        self.blocks[block][offset : offset + data.size] = data

    def download(self, block, offset, data):
        data[:] = self.blocks[block][offset : offset + data.size]

    def view(self, region):
        """The tensor as the hardware sees it."""
        return np.ndarray(region.shape, region.dtype, self.blocks[region.block], region.offset)


class ToyDevice(plugins.Device):
    name = "toy"
    description = "An imaginary accelerator"
    version = "1.0"

    def __init__(self):
        self.memory = ToyMemory()

    def refusal(self, workload):
        if workload.op not in OPS:
            return f"no {workload.op}"
        for each in (*workload.inputs, *workload.steps, *workload.outputs):
            if each.dtype != np.float32:
                return f"no {each.dtype}"
        for step in workload.steps:
            if step.function not in ("constant", *FUNCTIONS):
                return f"no {step.function}"
        if workload.op == "conv" and workload.attributes["groups"] > 1:
            return "no grouped convolutions"
        if workload.op == "conv" and len(workload.attributes["kernel"]) != 2:
            return "only 2-D convolutions"
        return None

    def compile(self, workload):
        op, attributes, steps = OPS[workload.op], workload.attributes, workload.steps

        def kernel(inputs, outputs):
            values = [self.memory.view(region) for region in inputs]
            values.append(op(values, attributes))
            for step in steps:
                if step.function == "constant":
                    values.append(step.value)
                else:
                    values.append(FUNCTIONS[step.function](*(values[n] for n in step.operands)))
            self.memory.view(outputs[0])[...] = values[-1]

        return kernel


def conv(inputs, attributes):
    x, weights, bias = inputs[:3]
    x = np.pad(turned(x, attributes["order"]), [(0, 0), *attributes["padding"], (0, 0)])
    (rows, columns), (down, across) = attributes["kernel"], attributes["strides"]
    tall, wide = attributes["dilations"]
    reach = (rows - 1) * tall + 1, (columns - 1) * wide + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(1, 2))
    windows = windows[:, ::down, ::across, :, ::tall, ::wide]
    return np.tensordot(windows, weights, axes=([4, 5, 3], [1, 2, 3])) + bias


def matmul(inputs, attributes):
    a_order, b_order, result_order = attributes["orders"]
    return turned(turned(inputs[0], a_order) @ turned(inputs[1], b_order), result_order)


def turned(x, order):
    return x if order is None else x.transpose(order)


OPS = {"conv": conv, "matmul": matmul}
