"""`flowengine.compat.litert`: each script runs on LiteRT too, and must see the same."""

import gc
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import flowengine as fe
from flowengine.compat import litert as ours
from tests.support import tflite_stateful as stateful
from tests.support.litert_scripts import (
    assert_same,
    assert_script_agrees,
    invoke,
    noise,
    with_signatures,
)
from tests.support.nets import chain
from tests.support.tflite_cases import sparse
from tests.support.tflite_files import (
    Operand,
    Subgraph,
    assemble,
    constant,
    describe,
    options,
    result,
    serialise,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")


def ramp(*shape):
    return np.linspace(-1, 2, int(np.prod(shape)), dtype="float32").reshape(shape)


def dense(open_axes=()):
    """Tensor 0 is the input, 1 the weights, 2 an intermediate result and 3 the output."""
    main = Subgraph(Operand(ramp(1, 4), open_axes=open_axes))
    table = options("FullyConnected")
    product = main.one("FULLY_CONNECTED", 0, constant(ramp(3, 4)), None, table=table)
    model, _ = assemble(main.giving(main.one("TANH", product)))
    return with_signatures(model, serving_default=(0, ["x"], ["y"]))


DENSE = serialise(dense())


def allocated(module, model=DENSE, **keywords):
    content = model if isinstance(model, bytes) else serialise(model)
    interpreter = module.Interpreter(model_content=content, **keywords)
    interpreter.allocate_tensors()
    return interpreter


def ends(interpreter):
    return interpreter.get_input_details(), interpreter.get_output_details()


def test_the_usual_script(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(DENSE)

    def script(module):
        interpreter = module.Interpreter(model_path=path, num_threads=2)
        yield ends(interpreter), interpreter.get_signature_list(), interpreter.num_subgraphs()
        yield interpreter.allocate_tensors(), ends(interpreter)
        first = invoke(interpreter, x := ramp(1, 4))
        x[:] = 0  # the interpreter has a copy, and so has the caller
        interpreter.invoke()
        yield interpreter.get_tensor(3), interpreter.get_tensor(0), interpreter.get_tensor(1)
        yield invoke(interpreter, ramp(1, 8)[:, ::2]), first

    assert_script_agrees(script)


@pytest.mark.parametrize("compresses", [False, True])
def test_details_of_every_kind_of_tensor(compresses):
    main = Subgraph(Operand(np.zeros((2, 4), "int8"), 0.1, -3, open_axes=(0,)))
    weights = constant(np.ones((3, 4), "int8"), scale=[0.5, 0.25, 0.1])
    main.giving(*main.add("FULLY_CONNECTED", [0, weights, None], [result("int8", 0.3, 7)]))
    main.tensor(constant(np.ones((2, 3), "int8"), scale=[1, 2, 3], zero_point=4, axis=1))
    main.tensor(sparse(np.float32([[1, 0, 0, 2], [0, 0, 3, 0]]), [0, 1], [1]))
    main.tensor(Operand(ramp(2), 0.5, 1, fields={"name": None}))
    for code in set(range(23)) - {18}:  # all but bfloat16
        main.tensor(Operand(ramp(2), fields={"type": code}))
    data = serialise(assemble(main)[0])

    def script(module):
        keywords = {"experimental_compress_quantization_zero_points": compresses}
        interpreter = module.Interpreter(model_content=data, **keywords)
        yield interpreter.get_tensor_details(), interpreter.get_tensor(4)
        yield interpreter.experimental_compress_quantization_zero_points
        interpreter.get_input_details()[0]["shape"][0] = 9  # as scripts do before they resize
        yield ends(interpreter)

    assert_script_agrees(script, tolerance=0)


def test_views():
    def script(module):
        interpreter = allocated(module)
        x, y = interpreter.tensor(0), interpreter.tensor(3)
        for rows in 1, 1, 3:
            interpreter.resize_tensor_input(0, [rows, 4])
            interpreter.allocate_tensors()
            x()[:] = ramp(rows, 4)
            interpreter.invoke()
            yield y().copy()
            x()[0] += 1
            interpreter.invoke()
            yield y().copy(), interpreter.get_tensor(0)

    assert_script_agrees(script)


def test_a_view_that_is_held_follows_the_runs():
    interpreter = allocated(ours)
    x, y = interpreter.tensor(0)(), interpreter.tensor(3)()
    x[:] = ramp(1, 4)
    interpreter.invoke()
    assert_same([y], invoke(allocated(litert), ramp(1, 4)))


@pytest.mark.parametrize("open_axes, strict", [((), False), ((0,), False), ((0,), True)])
def test_resizing_a_batch(open_axes, strict, monkeypatch):
    loads, load = [], fe.Engine.load
    monkeypatch.setattr(fe.Engine, "load", lambda *a, **k: loads.append(k) or load(*a, **k))

    def script(module):
        interpreter = allocated(module, dense(open_axes))
        for rows in 5, 2, 1, 7:
            interpreter.resize_tensor_input(0, (rows, 4), strict=strict)
            yield ends(interpreter)
            interpreter.allocate_tensors()
            yield ends(interpreter), invoke(interpreter, ramp(rows, 4))

    assert_script_agrees(script)
    assert len(loads) == (1 if open_axes else 3)


def test_resizing_the_output_as_well():
    def script(module):
        interpreter = module.Interpreter(model_content=DENSE)
        interpreter.resize_tensor_input(0, [6, 4])
        interpreter.resize_tensor_input(3, [6, 3])
        yield ends(interpreter)
        interpreter.allocate_tensors()
        yield ends(interpreter), invoke(interpreter, ramp(6, 4))

    assert_script_agrees(script)


@pytest.mark.parametrize(
    "kind, declared, shapes",
    [
        ("SQUEEZE", (2, 3), [(1, 3), (4, 1), (2, 2), (1, 1)]),
        ("NEG", (), [(3,), (2, 3), (), (4, 3)]),
    ],
)
def test_resizing_changes_a_rank(kind, declared, shapes):
    table = options("Squeeze") if kind == "SQUEEZE" else None
    model, _ = describe(kind, [Operand(ramp(*declared))], [result("float32")], table)

    def script(module):
        interpreter = allocated(module, model)
        for shape in shapes:
            interpreter.resize_tensor_input(0, shape)
            interpreter.allocate_tensors()
            yield ends(interpreter), invoke(interpreter, ramp(*shape))

    assert_script_agrees(script)


def test_a_shape_that_comes_from_data():
    model, _ = describe("WHERE", [Operand(np.zeros(4, bool))], [result("int64")])

    def script(module):
        interpreter = allocated(module, model)
        for x in [1, 0, 1, 1], [0, 1, 0, 0]:
            yield invoke(interpreter, np.array(x, bool)), ends(interpreter)
            yield interpreter.tensor(1)().copy()

    assert_script_agrees(script)


def test_tensors_with_one_name_and_an_input_that_is_an_output():
    main = Subgraph(Operand(ramp(3)), Operand(ramp(3)))
    last = main.one("EXP", main.one("NEG", difference := main.one("SUB", 0, 1)))
    model, _ = assemble(main.giving(last, 1, difference, last))
    for tensor in model.subgraphs[0].tensors:
        tensor.name = "same"

    def script(module):
        interpreter = allocated(module, model, experimental_preserve_all_tensors=True)
        for scale in 2, 3:
            yield invoke(interpreter, ramp(3), ramp(3) * scale)
            yield [interpreter.get_tensor(n) for n in range(5)], interpreter.get_tensor_details()

    assert_script_agrees(script)


def test_preserved_tensors_follow_a_resize():
    def script(module):
        interpreter = module.Interpreter(
            model_content=DENSE, experimental_preserve_all_tensors=True
        )
        interpreter.resize_tensor_input(0, [2, 4])
        interpreter.allocate_tensors()
        invoke(interpreter, ramp(2, 4))
        yield interpreter.get_tensor(2), interpreter.get_tensor_details()[:4]

    assert_script_agrees(script)


STATEFUL = [*stateful.COMPOUND, lambda: stateful.integer_lstm("LSTM", (2, 5))]


@pytest.mark.parametrize("make", STATEFUL)
def test_variables_carry_over_and_only_variable_tensors_are_reset(make):
    data = serialise(make())

    def script(module):
        kernels = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = allocated(module, data, experimental_op_resolver_type=kernels)
        inputs = interpreter.get_input_details()

        def run(seed):
            arrays = (
                noise(x, seed) if x["dtype"] != np.bool_ else np.ones(x["shape"], bool)
                for x in inputs
            )
            return invoke(interpreter, *arrays)

        yield run(0), run(1)
        yield interpreter.allocate_tensors(), run(2)
        yield interpreter.reset_all_variables(), run(3), run(4)
        interpreter.resize_tensor_input(inputs[-1]["index"], inputs[-1]["shape"] * 2)
        interpreter.resize_tensor_input(inputs[-1]["index"], inputs[-1]["shape"])
        yield interpreter.allocate_tensors(), run(5), run(6)

    assert_script_agrees(script)


def with_states(model, inputs=False, outputs=False):
    """Gives the variable tensors too, which the model may list among its inputs or outputs."""
    main = model.subgraphs[0]
    states = [n for n, tensor in enumerate(main.tensors) if tensor.isVariable]
    main.inputs, main.outputs = [*main.inputs, *states * inputs], [*main.outputs, *states * outputs]
    return model, states


def step(interpreter, states):
    """Sets only the first input. Gives the outputs, and the variable tensors after the run."""
    first = interpreter.get_input_details()[0]
    interpreter.set_tensor(first["index"], noise(first, 0))
    interpreter.invoke()
    outputs = [each["index"] for each in interpreter.get_output_details()]
    return [interpreter.get_tensor(n) for n in outputs + states]


@pytest.mark.parametrize("inputs", [False, True])
@pytest.mark.parametrize("outputs", [False, True])
@pytest.mark.parametrize("make", [stateful.shared_state, STATEFUL[-1]], ids=["float", "int8"])
def test_variable_tensors_can_be_read_and_written(make, inputs, outputs):
    model, states = with_states(make(), inputs, outputs)

    def script(module):
        interpreter = allocated(module, model)
        details = interpreter.get_tensor_details()
        yield [interpreter.get_tensor(n) for n in states]
        yield step(interpreter, states), step(interpreter, states)
        interpreter.set_tensor(states[0], noise(details[states[0]], 1))
        interpreter.tensor(states[1])()[:] = noise(details[states[1]], 2)
        yield step(interpreter, states), step(interpreter, states)
        view = interpreter.tensor(states[1])()
        yield interpreter.reset_all_variables(), interpreter.get_tensor(states[0]), view.copy()
        view[0] = 1
        del view
        yield step(interpreter, states)

    assert_script_agrees(script)


@pytest.mark.parametrize("inputs", [False, True])
def test_variable_tensors_are_resized_with_the_batch(inputs):
    model, states = with_states(stateful.shared_state(), inputs)

    def script(module):
        interpreter = allocated(module, model)
        for rows in 5, 3, 2:  # the second opens the axis, and the last is the file's own
            for n in 0, *states:
                shape = interpreter.get_tensor_details()[n]["shape"]
                interpreter.resize_tensor_input(n, [rows, *shape[1:]])
            interpreter.allocate_tensors()
            details = [interpreter.get_tensor_details()[n] for n in states]
            yield details, [interpreter.get_tensor(n) for n in states]
            interpreter.set_tensor(states[0], noise(details[0], 1))
            yield step(interpreter, states), interpreter.reset_all_variables()
            yield interpreter.get_tensor(states[0]), step(interpreter, states)

    assert_script_agrees(script)


def test_an_output_that_is_a_constant():
    main = Subgraph(Operand(ramp(3)))
    table = main.tensor(constant(ramp(2)))
    model, _ = assemble(main.giving(main.one("NEG", 0), table))

    def script(module):
        interpreter = allocated(module, model)
        yield interpreter.get_tensor(table), invoke(interpreter, ramp(3)), ends(interpreter)

    assert_script_agrees(script)


def test_several_signatures():
    first, second = Subgraph(Operand(ramp(2))), Subgraph(*[Operand(ramp(1, 2), open_axes=(0,))] * 2)
    first.giving(first.one("EXP", 0))
    second.giving(second.one("SUB", 0, 1), second.one("MUL", 0, 1))
    signatures = {"pair": (1, ["b", "a"], ["z", "self"]), "exp": (0, ["x"], ["y"])}
    model = with_signatures(assemble(first, second)[0], **signatures, again=(1, "pq", "rs"))

    def script(module):
        interpreter = module.Interpreter(model_content=serialise(model))
        pair, exp, again = map(interpreter.get_signature_runner, ["pair", "exp", "again"])
        yield interpreter.get_signature_list(), pair.get_input_details(), pair.get_output_details()
        for rows in 1, 3, 2:
            yield pair(a=ramp(rows, 2), b=ramp(1, 2) + 1), exp(x=ramp(rows))
            yield pair.get_input_details(), pair.get_output_details(), ends(interpreter)
        yield again(p=ramp(2, 2), q=ramp(1, 2)), interpreter.get_tensor(2, subgraph_index=1)

    assert_script_agrees(script)


@pytest.mark.parametrize("kind", ["ADD", "CONCATENATION"])
@pytest.mark.parametrize("reader_has_initialiser", [True, False])
def test_signatures_share_resource_variables(kind, reader_has_initialiser):
    """One signature changes a variable, one only reads it, one replaces it, and one ignores it."""
    add, put = (stateful.initialised(Operand(ramp(2))) for _ in range(2))
    get = (stateful.initialised if reader_has_initialiser else Subgraph)(Operand(ramp(1)))
    table = options("Concatenation") if kind == "CONCATENATION" else None
    total = add.one(kind, add.one("READ_VARIABLE", v := add.handle("total")), 0, table=table)
    add.assign(v, total).giving(total)
    get.giving(get.one("MUL", get.one("READ_VARIABLE", get.handle("total")), 0))
    put.assign(put.handle("total"), 0).giving(put.one("NEG", 0))
    other = Subgraph(Operand(ramp(2)))
    model, _ = assemble(
        add, stateful.initialiser(total=[1, 2]), get, put, other.giving(other.one("NEG", 0))
    )
    numbers = {"add": 0, "get": 2, "put": 3, "other": 4}
    with_signatures(model, **{key: (n, ["x"], ["total"]) for key, n in numbers.items()})
    steps = ["get"] * reader_has_initialiser
    steps += [
        "add",
        "get",
        "add",
        "add",
        "other",
        "get",
        "put",
        "get",
        "add",
        "get",
    ]

    def script(module):
        kernels = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = allocated(module, model, experimental_op_resolver_type=kernels)
        for n, key in enumerate(steps):
            yield interpreter.get_signature_runner(key)(x=ramp(1 if key == "get" else 2) + n)

    assert_script_agrees(script)


def resized(interpreter, shape, **keywords):
    interpreter.resize_tensor_input(0, shape, **keywords)
    return interpreter


def unallocated(module):
    return module.Interpreter(model_content=DENSE)


def with_one_row_of_state(module):
    model, states = with_states(stateful.shared_state(), inputs=True)
    interpreter = allocated(module, model)
    interpreter.resize_tensor_input(states[0], [1, 6])
    return interpreter


UNKNOWN_OPERATOR, _ = describe("Mine", [Operand(ramp(2))], [result("float32")])
ADDITION, _ = describe("ADD", [Operand(ramp(2), open_axes=(0,)), constant(ramp(2))], [result("f")])
GATHER, _ = describe("GATHER", [constant(ramp(3)), Operand(np.int32([0]))], [result("float32")])
MISTAKES = {
    "either model_path or": lambda m: m.Interpreter(),
    "or model_content": lambda m: m.Interpreter("model.tflite", DENSE),
    "cannot read model": lambda m: m.Interpreter("missing.tflite"),
    "it is text": lambda m: m.Interpreter(model_content=b"Not found"),
    "load an ONNX one": lambda m: m.Interpreter(model_content=chain()[0].SerializeToString()),
    "truncated": lambda m: m.Interpreter(model_content=DENSE[:100]),
    "must be bytes": lambda m: m.Interpreter(model_content="model.tflite"),
    "num_threads": lambda m: allocated(m, num_threads=0),
    "resolver": lambda m: allocated(m, experimental_op_resolver_type=1),
    "Mine": lambda m: allocated(m, UNKNOWN_OPERATOR),
    "before invoke": lambda m: unallocated(m).invoke(),
    "after a resize": lambda m: resized(allocated(m), [2, 4]).invoke(),
    r"tensor 0 .* allocate_tensors": lambda m: unallocated(m).set_tensor(0, ramp(1, 4)),
    r"tensor 3 .* allocate_tensors": lambda m: unallocated(m).tensor(3)(),
    "no data": lambda m: resized(allocated(m), [2, 4]).set_tensor(0, ramp(2, 4)),
    "float32, got float64": lambda m: allocated(m).set_tensor(0, [[1.0, 2, 3, 4]]),
    r"\(1, 4\), got \(4\)": lambda m: allocated(m).set_tensor(0, ramp(4)),
    "no tensor 40": lambda m: allocated(m).get_tensor(40),
    "no tensor -1": lambda m: allocated(m).set_tensor(-1, ramp(1, 3)),
    "no tensor 50": lambda m: allocated(m).resize_tensor_input(50, [1]),
    "no subgraph 1": lambda m: allocated(m).get_tensor_details(1),
    "preserve_all_tensors": lambda m: allocated(m).get_tensor(2),
    "strict=True": lambda m: resized(allocated(m), [2, 4], strict=True),
    "2 axes": lambda m: resized(allocated(m), [4], strict=True),
    "list of extents": lambda m: resized(allocated(m), [[1, 4]]),
    "negative": lambda m: resized(allocated(m), [-1, 4]).allocate_tensors(),
    "FULLY_CONNECTED": lambda m: resized(allocated(m), [1, 5]).allocate_tensors(),
    "broadcast": lambda m: resized(allocated(m, ADDITION), [3]).allocate_tensors(),
    "must be resized": lambda m: with_one_row_of_state(m).allocate_tensors(),
    "index": lambda m: invoke(allocated(m, GATHER), np.int32([7])),
    "signature_key is needed": lambda m: allocated(m, ADDITION).get_signature_runner(),
    "no signature 'x'": lambda m: allocated(m).get_signature_runner("x"),
    "takes 'x', got 'z'": lambda m: allocated(m).get_signature_runner()(z=ramp(1, 4)),
    "got int32": lambda m: allocated(m).get_signature_runner()(x=np.ones((1, 4), "int32")),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_an_error_is_ours_and_of_literts_class(words):
    with pytest.raises((ValueError, RuntimeError, TypeError)) as theirs:
        MISTAKES[words](litert)
    with pytest.raises(theirs.type, match=words) as own:
        MISTAKES[words](ours)
    assert isinstance(pickle.loads(pickle.dumps(own.value)), fe.FlowError)


def test_an_interpreter_goes_on_after_a_resize_that_failed():
    interpreter = resized(allocated(ours), [1, 5])
    with pytest.raises(RuntimeError):
        interpreter.allocate_tensors()
    resized(interpreter, [1, 4]).allocate_tensors()
    assert_same(invoke(interpreter, ramp(1, 4)), invoke(allocated(litert), ramp(1, 4)))


def test_what_litert_allows_and_flowengine_refuses():
    with pytest.raises(ValueError, match="is a constant"):
        allocated(ours).set_tensor(1, ramp(3, 4))
    with pytest.raises(RuntimeError, match="the file gives it 2 axes"):
        resized(allocated(ours), [4])
    with pytest.raises(fe.UnsupportedError, match="delegates"):
        allocated(ours, experimental_delegates=[object()])
    for caught in ValueError, OSError, fe.UnsupportedError:
        with pytest.raises(caught, match="libedgetpu"):
            ours.load_delegate("libedgetpu.so.1")


@pytest.mark.parametrize(
    "keyword, value",
    [
        ("experimental_op_resolver_type", ours.OpResolverType.BUILTIN_REF),
        ("experimental_disable_delegate_clustering", True),
        ("experimental_default_delegate_latest_features", True),
        ("experimental_disable_delegate_node_fusion", True),
        ("experimental_force_delegate_node_profiling", True),
    ],
)
def test_an_option_with_no_effect_draws_a_warning(keyword, value):
    with pytest.warns(UserWarning, match="has no effect") as caught:
        ours.Interpreter(model_content=DENSE, **{keyword: value})
    assert [each.filename for each in caught] == [__file__]


def test_interpreters_share_their_threads(monkeypatch):
    engines, load = [], fe.Engine.load
    monkeypatch.setattr(
        fe.Engine,
        "load",
        lambda own, *a, **k: engines.append(weakref.ref(own)) or load(own, *a, **k),
    )
    interpreters = [allocated(ours), allocated(ours, ADDITION)]
    assert engines[0]() is engines[1]() is not None
    assert invoke(interpreters[1], ramp(2))[0].tolist() == [-2, 4]


def test_a_dropped_interpreter_frees_the_files_bytes_at_once():
    gc.disable()
    try:
        interpreter = ours.Interpreter(model_content=(data := serialise(dense())))
        held = sys.getrefcount(data)
        interpreter.allocate_tensors()
        invoke(interpreter, ramp(1, 4))
        del interpreter
        assert held > sys.getrefcount(data) == 2
    finally:
        gc.enable()


def test_the_file_may_go_once_it_has_been_read(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(DENSE)
    interpreter = ours.Interpreter(str(path))
    path.write_bytes(b"")
    interpreter.allocate_tensors()
    assert_same(invoke(interpreter, ramp(1, 4)), invoke(allocated(litert), ramp(1, 4)))


def test_damaged_files_give_only_our_errors():
    random, refused = np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(DENSE)
        damaged[random.integers(len(DENSE))] = random.integers(256)
        try:
            interpreter = ours.Interpreter(model_content=damaged)
            interpreter.get_tensor_details(), interpreter.get_signature_list()
        except fe.FlowError:
            refused += 1
    assert refused > 20


SCRIPT = """
import os, sys, numpy as np
from flowengine.compat.litert import Interpreter
interpreter = Interpreter(sys.argv[1])
interpreter.allocate_tensors()
def run():
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.ones(3, "float32"))
    interpreter.invoke()
    print(interpreter.get_tensor(interpreter.get_output_details()[1]["index"])[0], flush=True)
run()
"""


def output_of(script, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(serialise(stateful.running_sum()))
    environment = {**os.environ, "FLOWENGINE_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", script, path]
    return subprocess.check_output(command, env=environment, text=True, timeout=120).split()


def test_a_warm_start_imports_no_converter(tmp_path):
    cold, warm = (set(output_of(SCRIPT + "print(*sys.modules)", tmp_path)) for _ in range(2))
    heavy = {"tflite", "flowengine.layers", "flowengine.passes"}
    assert heavy <= cold and "3.0" in warm
    assert not warm & {*heavy, "onnx", "networkx", "trio", "pyopencl"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_process_goes_on_from_its_parents_variables(tmp_path):
    child = "interpreter.reset_all_variables(); run(); run(); os._exit(0)"
    script = SCRIPT + f"if os.fork(): os.wait(); run()\nelse: {child}"
    assert output_of(script, tmp_path) == ["3.0", "5.0", "7.0", "5.0"]
