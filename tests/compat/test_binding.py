"""`OrtValue` and `IOBinding`: the same programs on both engines, and what is not copied."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import flowengine as fe
from flowengine import compat
from tests.support.nets import assert_matches, parsed, ramp

SOURCE = parsed(
    "(float[n, 2] x, float[n, 2] state) => (float[n, 2] y, float[n, 2] next)",
    "next = Add(state, x)  y = Mul(next, state)",
).SerializeToString()
CPU, OPENCL = ["CPUExecutionProvider"], ["OpenCLExecutionProvider"]


def assert_alike(program):
    assert_matches({"results": program(compat)}, {"results": program(onnxruntime)})


def opened(ort, source=SOURCE):
    session = ort.InferenceSession(source, providers=CPU)
    return session, session.io_binding()


def test_a_value_shares_its_array_and_describes_itself():
    def program(ort):
        x = ramp(3, 2)
        value = ort.OrtValue.ortvalue_from_numpy(x)
        value.update_inplace(ramp(2, 3).T)
        value.numpy()[0] += 10
        values = [
            value,
            ort.OrtValue.ortvalue_from_numpy(x.T),
            ort.OrtValue.ortvalue_from_numpy(np.array(3)),
            ort.OrtValue.ortvalue_from_shape_and_type([2, 0], np.int8),
            ort.OrtValue.ortvalue_from_shape_and_type([4], TensorProto.FLOAT16),
            ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([1]), TensorProto.BFLOAT16),
            ort.OrtValue.from_dlpack(x),
        ]
        facts = "shape", "data_type", "element_type", "tensor_size_in_bytes", "device_name"
        facts += "has_value", "is_tensor", "is_sparse_tensor", "is_tensor_sequence"
        described = [getattr(each, fact)() for each in values for fact in facts]
        shared = [each.data_ptr() == x.ctypes.data for each in values]
        return [x, np.asarray(value), values[1].numpy(), described, shared]

    assert_alike(program)
    value = compat.OrtValue.ortvalue_from_numpy(x := ramp(2))
    assert np.shares_memory(np.from_dlpack(value), x)


def test_runs_take_and_give_values():
    def program(ort):
        session, x = opened(ort)[0], ort.OrtValue.ortvalue_from_numpy(ramp(3, 2))
        [state] = session.run_with_ort_values(["next"], {"x": x, "state": x})
        return [state.numpy(), *session.run(None, {"x": ramp(3, 2), "state": state})]

    assert_alike(program)


def through_pointers(ort, rows):
    session, binding = opened(ort)
    arrays = {name: ramp(rows, 2) + n for n, name in enumerate(["x", "state", "y", "next"])}
    for name, array in arrays.items():
        bind = binding.bind_input if name in ("x", "state") else binding.bind_output
        kind = TensorProto.FLOAT if name == "x" else np.float32
        bind(name, "cpu", 0, kind, array.shape, array.ctypes.data)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return session, [*arrays.values(), *binding.copy_outputs_to_cpu()]


@pytest.mark.parametrize("rows", [0, 3])
def test_pointers_are_read_and_written(rows):
    assert_alike(lambda ort: through_pointers(ort, rows)[1])


def test_kernels_write_to_the_bound_memory_itself(monkeypatch):
    monkeypatch.delattr(compat.OrtValue, "update_inplace")
    device = (kept := opened(compat)[0])._engine.device("cpu")
    before = device.memory().bytes_copied
    assert through_pointers(compat, 3)[0]._engine is kept._engine
    assert device.memory().bytes_copied == before


def test_an_allocated_output_is_overwritten_until_it_is_bound_again():
    def program(ort):
        (session, binding), x = opened(ort), ramp(3, 2)
        binding.bind_cpu_input("x", x)
        binding.bind_cpu_input("state", ramp(3, 2))
        binding.bind_output("next")
        binding.bind_output("y")
        is_filled = binding.get_outputs()[0].has_value()
        session.run_with_iobinding(binding)
        first, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
        x += 1
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        found = [is_filled, *copies, *(y.numpy() for y in first), *binding.copy_outputs_to_cpu()]
        binding.clear_binding_outputs()
        return [*found, len(binding.get_outputs())]

    assert_alike(program)


def test_an_allocated_output_follows_a_new_shape():
    session, binding = opened(compat)
    binding.bind_output("next")
    for rows in 1, 3:
        binding.bind_cpu_input("x", ramp(rows, 2))
        binding.bind_cpu_input("state", ramp(rows, 2))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.get_outputs()[0], 2 * ramp(rows, 2), strict=True)
    binding.clear_binding_inputs()
    with pytest.raises(fe.InputError, match="missing input 'x'"):
        session.run_with_iobinding(binding)


def test_one_value_can_be_an_input_and_an_output():
    source = parsed("(float[2] x, float[2] state) => (float[2] next)", "next = Add(state, x)")

    def program(ort):
        session, binding = opened(ort, source.SerializeToString())
        state = ort.OrtValue.ortvalue_from_numpy(total := ramp(2))
        binding.bind_cpu_input("x", ramp(2))
        binding.bind_ortvalue_input("state", state)
        binding.bind_ortvalue_output("next", state)
        for _ in range(3):
            session.run_with_iobinding(binding)
        return [total]

    assert_alike(program)


def test_sequences_text_and_small_types_can_be_bound():
    inputs = "(float[n] x, string[n] words, bfloat16[n] b)"
    outputs = "(seq(float[]) parts, string[n] same, bfloat16[n] c)"
    body = "parts = SplitToSequence(x)  same = Identity(words)  c = Neg(b)"
    session, binding = opened(compat, parsed(f"{inputs} => {outputs}", body).SerializeToString())
    b = ramp(2).astype(ml_dtypes.bfloat16)
    binding.bind_input("b", "cpu", 0, TensorProto.BFLOAT16, [2], b.ctypes.data)
    binding.bind_cpu_input("x", ramp(2))
    for name in "parts", "same", "c":
        binding.bind_output(name)
    for words in ["a", "b"], ["c", "longer"]:
        binding.bind_cpu_input("words", np.array(words))
        session.run_with_iobinding(binding)
        parts, same, c = binding.copy_outputs_to_cpu()
        assert (np.concatenate(parts).tolist(), same.tolist()) == ([-1, 2], words)
        np.testing.assert_array_equal(c, -b, strict=True)
    assert binding.get_outputs()[0].data_type() == "seq(tensor(float))"


@pytest.mark.parametrize("providers", [OPENCL, CPU], ids=["its own engine", "another engine"])
def test_values_stay_on_an_opencl_device(opencl, providers):
    options = compat.SessionOptions(use_deterministic_compute=True)
    session = compat.InferenceSession(SOURCE, options, providers)
    binding, x = session.io_binding(), ramp(3, 2)
    value = compat.OrtValue.ortvalue_from_numpy(x, "opencl")
    y = compat.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, "opencl")
    value.update_inplace(x + 1)
    binding.bind_ortvalue_input("x", state := value)
    binding.bind_ortvalue_output("y", y)
    for _ in range(2):
        binding.bind_ortvalue_input("state", state)
        binding.bind_output("next", "opencl")
        session.run_with_iobinding(binding)
        state = binding.get_outputs()[1]
    assert state.device_name() == y.device_name() == "opencl"
    found = [y.numpy(), binding.copy_outputs_to_cpu()[1], x]
    assert_matches({"all": found}, {"all": [6 * (x + 1) ** 2, 3 * (x + 1), ramp(3, 2)]})
    with pytest.raises(fe.InputError, match="no address"):
        y.data_ptr()


def test_mistakes_are_named_and_write_nothing():
    (session, binding), x = opened(compat), ramp(3, 2)
    for arguments, problem in [
        (("cpu", 0, np.float32, [3, 2], 0), "must be the address of 24 bytes"),
        (("cpu", 0, np.float32, [-3, 2], x.ctypes.data), "negative extent"),
        (("cpu", 0, object, [3, 2], x.ctypes.data), "must hold numbers"),
        (("cpu", 0, 99, [3, 2], x.ctypes.data), "not an element type"),
        (("cpu", 0, TensorProto.INT4, [3, 2], x.ctypes.data), "packed int4"),
        (("opencl", 0, np.float32, [3, 2], x.ctypes.data), "no addresses"),
    ]:
        with pytest.raises(fe.InputError, match=problem):
            binding.bind_input("x", *arguments)
    with pytest.raises(ValueError, match="needs an element_type and a shape"):
        binding.bind_output("y", buffer_ptr=x.ctypes.data)
    with pytest.raises(ValueError, match="only by the session that it was made for"):
        opened(compat)[0].run_with_iobinding(binding)

    y, short = np.zeros((3, 2), "float32"), np.zeros((2, 2), "float32")
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("state", x)
    binding.bind_ortvalue_output("y", compat.OrtValue.ortvalue_from_numpy(y))
    binding.bind_ortvalue_output("next", compat.OrtValue.ortvalue_from_numpy(short))
    with pytest.raises(fe.InputError, match=r"'next' is float32\(3, 2\), but .* float32\(2, 2\)"):
        session.run_with_iobinding(binding)
    assert not y.any() and not short.any()
