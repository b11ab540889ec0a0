"""`check_device` passes devices that keep the rules, and names the fault of one that does not."""

import ctypes
import threading
from dataclasses import replace

import numpy as np
import pytest

import flowengine as fe
from flowengine.testing import check_device
from tests.support.plugins import Oracle, ToyDevice, ToyMemory


@pytest.mark.parametrize("make", [ToyDevice, Oracle, lambda: Oracle(ToyMemory())])
def test_a_right_device_passes_and_gets_its_memory_back(make):
    check_device(device := make())
    assert not (device.memory and device.memory.blocks)


def test_every_public_op_is_checked_and_keeps_its_attributes():
    ops = {}

    class Recording(Oracle):
        def hook(self, workload, inputs, y):
            ops[workload.op] = set(workload.attributes)
            super().hook(workload, inputs, y)

    check_device(Recording())
    window = {"kernel", "strides", "dilations", "padding"}
    assert ops == {
        "conv": {*window, "groups", "zero_points", "order"},
        "matmul": {"zero_points", "orders"},
        "max_pool": window,
        "mean_pool": {*window, "counted", "zero_point"},
        **{f"reduce_{kind}": {"axes"} for kind in ("sum", "mean", "max")},
        **{name: {"epsilon"} for name in ("layer_norm", "rms_norm")},
        "transpose": {"order"},
        **{name: set() for name in ("softmax", "elementwise")},
    }


def fault_of(device):
    with pytest.raises(AssertionError, match="fails its checks") as failure:
        check_device(device)
    return str(failure.value)


def right(workload, inputs, y):
    [y[...]] = workload.evaluate(inputs)


def in_float16(workload, inputs, y):
    right(workload, [x.astype("float16").astype(x.dtype) for x in inputs], y)


def skips_the_last_element(workload, inputs, y):
    y.reshape(-1)[:-1] = workload.evaluate(inputs)[0].reshape(-1)[:-1]


def accumulates(workload, inputs, y):
    y += workload.evaluate(inputs)[0]


def overruns(workload, inputs, y):
    right(workload, inputs, y)
    ctypes.memset(y.ctypes.data + y.nbytes, 0, 1)


def scribbles_on_its_input(workload, inputs, y):
    right(workload, inputs, y)
    ctypes.memset(inputs[0].ctypes.data, 0, inputs[0].nbytes)


def remembers_its_result(workload, inputs, y, results={}):  # noqa: B006
    y[...] = results.setdefault((workload, y.shape), workload.evaluate(inputs)[0])


def keeps_its_first_shape(workload, inputs, y, rows={}):  # noqa: B006
    count = rows.setdefault(workload, len(y))
    y[:count] = workload.evaluate(inputs)[0][:count]


def needs_the_main_thread(workload, inputs, y):
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("no current context")
    right(workload, inputs, y)


@pytest.mark.parametrize("has_memory", [False, True])
@pytest.mark.parametrize(
    "hook, words",
    [
        (in_float16, "matmul: wrong result"),
        (skips_the_last_element, "1 of the output's 128 elements were left unwritten"),
        (lambda *_: None, "128 of the output's 128 elements were left unwritten"),
        (accumulates, "the result depends on what the output held"),
        (overruns, "wrote outside its output"),
        (scribbles_on_its_input, "changed input 0"),
        (remembers_its_result, "right at first, but wrong on new values"),
        (
            keeps_its_first_shape,
            "matmul with an open axis: right at first, but wrong at a new shape",
        ),
        (needs_the_main_thread, "on another thread, the kernel raised RuntimeError: no current"),
    ],
)
def test_a_broken_kernel(hook, words, has_memory):
    class Products(Oracle):
        def refusal(self, workload):
            is_taken = workload.op == "matmul" and workload.inputs[0].dtype == "float32"
            return super().refusal(workload) if is_taken else "only products"

    device = Products(ToyMemory() if has_memory else None)
    device.hook = hook
    assert words in fault_of(device)


@pytest.mark.parametrize(
    "attributes, words",
    [
        ({"dilations": (1, 1)}, "conv with dilations"),
        ({"order": None}, "conv with an order: wrong result"),
        ({"orders": (None,) * 3}, "matmul with an order for a: wrong result"),
    ],
)
def test_an_ignored_attribute(attributes, words):
    class Careless(ToyDevice):
        def compile(self, workload):
            return super().compile(replace(workload, attributes=workload.attributes | attributes))

    message = fault_of(Careless())
    assert words in message and "\n  conv:" not in message


def test_ignored_steps():
    class Careless(ToyDevice):
        def compile(self, workload):
            return super().compile(replace(workload, steps=()))

    assert "conv with ReLU in its steps: wrong result" in fault_of(Careless())


def changed(base, **members):
    return type("Changed", (base,), members)()


def blind_to(**fields):
    return lambda self, workload: ToyDevice.refusal(self, replace(workload, **fields))


def looks_at_one_input(self, workload):
    return ToyDevice.refusal(self, replace(workload, inputs=workload.inputs[:1]))


def test_a_device_that_does_not_look_at_its_steps_dtypes():
    def refusal(self, workload):
        steps = tuple(replace(step, dtype=np.dtype("float32")) for step in workload.steps)
        return Oracle.refusal(self, replace(workload, steps=steps))

    assert "does not refuse a step's dtype" in fault_of(changed(Oracle, refusal=refusal))


@pytest.mark.parametrize(
    "members, words",
    [
        ({"name": "cpu"}, "the name 'cpu' is flowengine's own"),
        ({"name": "opencl_fpga"}, "is flowengine's own"),
        ({"name": "My NPU"}, "a device's name is a lower-case letter"),
        ({"version": 2}, "version of device 'toy' must be text"),
        ({"refusal": lambda *_: "nothing"}, "refuses every workload"),
        ({"refusal": lambda *_: False}, "refusal must return None or a reason, got False"),
        ({"refusal": lambda _, w: w.attributes["groups"] and "no"}, "'matmul': KeyError: 'groups'"),
        ({"refusal": lambda *_: None}, "does not refuse an op that it cannot know"),
        ({"refusal": blind_to(steps=())}, "does not refuse a step's function"),
        ({"refusal": blind_to(outputs=())}, "does not refuse an output's dtype"),
        ({"refusal": looks_at_one_input}, "does not refuse a dtype of input 1"),
        ({"self_test": lambda _: 1 / 0}, "failed to test itself: ZeroDivisionError"),
        ({"compile": lambda *_: None}, "compile must return a function"),
        ({"compile": lambda *_: 1 / 0}, "failed to compile 'conv': ZeroDivisionError"),
    ],
)
def test_a_broken_declaration(members, words):
    assert words in fault_of(changed(ToyDevice, **members))


def one_block(self, nbytes):
    return self.blocks.setdefault(0, np.empty(nbytes, np.uint8)) is None


def keeps_the_array(self, data, block, offset):
    self.blocks[block] = data


@pytest.mark.parametrize(
    "members, words",
    [
        ({"download": lambda *_: None}, "a download does not give what was uploaded"),
        ({"upload": keeps_the_array}, "upload keeps the caller's array"),
        ({"upload": lambda m, d, b, _: ToyMemory.upload(m, d, b, 0)}, "upload ignores its offset"),
        ({"download": lambda m, b, _, d: ToyMemory.download(m, b, 0, d)}, "download ignores its"),
        ({"allocate": one_block, "free": lambda *_: None}, "two blocks share their bytes"),
    ],
)
def test_a_broken_memory(members, words):
    assert f"memory: {words}" in fault_of(Oracle(changed(ToyMemory, **members)))


@pytest.mark.parametrize(
    "members, words",
    [
        ({"free": lambda *_: 1 / 0}, "failed to free its memory: ZeroDivisionError"),
        ({"capacity": "4 GB"}, "must be whole bytes, or None, got '4 GB'"),
        ({"largest": 0}, "must be whole bytes, or None, got 0"),
    ],
)
def test_a_memory_that_cannot_free_or_gives_a_bad_limit(members, words):
    assert words in fault_of(Oracle(changed(ToyMemory, **members)))


def test_a_class_is_not_a_device():
    with pytest.raises(fe.InputError, match=r"must be a plugins\.Device"):
        check_device(ToyDevice)
