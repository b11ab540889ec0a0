"""Many generated nodes in one model, each with its own inputs and its own expected results."""

import random
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import flowengine as fe
from tests.support.guard_pages import guarded
from tests.support.nets import Net, assert_matches, peer

SHARES = {"reference": 1, "cpu": 0.15, "opencl": 0.03}  # of the cases: compiling takes the time


def by_reference(model, feed):
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model).run(None, feed)
    return {y.name: np.asarray(array) for y, array in zip(model.graph.output, results, strict=True)}


@dataclass
class Input:
    """An operand that the model gets in each run. Its `open_axes` have names for extents."""

    array: np.ndarray
    open_axes: tuple = ()


class Trials(random.Random):
    def __init__(self, seed, opset):
        super().__init__(seed)
        self.net, self.opset = Net(opset), opset
        self.numbers = np.random.default_rng(self.getrandbits(32))
        self.cases = []

    def flip(self, chance=0.5):
        return self.random() < chance

    def integers(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def floats(self, *shape):
        return self.numbers.standard_normal(shape).astype("float32")

    def among(self, values, shape, dtype):
        return np.array(values, dtype)[self.numbers.integers(len(values), size=shape), ...]

    def axis(self, axis, rank):
        return axis - rank * self.flip()

    def data(self, array, fixed=()):
        """An input with some open axes, or with none."""
        chance = self.choice([0, 0.5, 1])
        axes = [axis for axis in range(array.ndim) if axis not in fixed and self.flip(chance)]
        return Input(array, tuple(axes))

    def either(self, values, dtype=None):
        """An input or a constant."""
        array = np.asarray(values, dtype)
        return Input(array) if self.flip() else array

    def add(self, operator, *operands, expect=peer, outputs=1, **attributes):
        """`expect` is an oracle, or the results. An operand or attribute of None is left out."""
        attributes = {name: value for name, value in attributes.items() if value is not None}

        def build(net):
            names = [_operand(net, operand) for operand in operands]
            while isinstance(names[-1], str) and not names[-1]:
                names.pop()
            results = getattr(net, operator)(*names, outputs=outputs, **attributes)
            return [results] if outputs == 1 else results

        if callable(expect):
            alone = Net(self.opset)
            expect = list(expect(alone.model(*build(alone)), alone.feed).values())
        arrays = map(np.asarray, expect if isinstance(expect, list) else [expect])
        text = f"{operator}-{self.opset} {attributes} of {operands}"
        self.cases.append((dict(zip(build(self.net), arrays, strict=True)), text))

    def check(self, engine, tolerance=1e-5, **options):
        source = self.net.model(*(name for expected, _ in self.cases for name in expected))
        with closing(engine.load(source, **options)) as model:
            outputs = model.run(self.net.feed)
        for expected, text in self.cases:
            try:
                assert_matches({name: outputs[name] for name in expected}, expected, tolerance)
            except AssertionError as error:
                raise AssertionError(f"{text}\n{error}") from None


def _operand(net, operand):
    if not isinstance(operand, Input):
        return "" if operand is None else operand
    name, array = f"x{len(net.inputs)}", operand.array
    shape = [f"{name}_{n}" if n in operand.open_axes else d for n, d in enumerate(array.shape)]
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    net.inputs.append(helper.make_tensor_value_info(name, code, shape))
    net.feed[name] = array
    return name


def generated(count, opsets=(22,), tolerance=1e-5, on_opencl=False):
    """Turns a function that adds a random case into a test of `count` cases for each opset."""
    runs = [("reference", opset) for opset in opsets] + [("cpu", opsets[-1])]

    def decorate(add_case):
        @pytest.mark.parametrize("device, opset", runs + [("opencl", opsets[-1])] * on_opencl)
        def test(device, opset, request):
            if device == "opencl":
                request.getfixturevalue("opencl")
            trials = Trials(f"{device} {opset}", opset)
            while len(trials.cases) < count * SHARES[device]:
                add_case(trials)
            with fe.Engine([device], threads=2) as engine:
                trials.check(engine, tolerance)
                if device == "cpu":
                    trials.check(guarded(engine), tolerance)

        test.add_case, test.opsets, test.tolerance = add_case, opsets, tolerance
        return test

    return decorate
