"""Tensor handles: sharing, copying, and runs that take and give them."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from numpy.lib.stride_tricks import as_strided

import flowengine as fe
from flowengine import layers
from flowengine.arguments import _require_apart
from flowengine.devices.opencl import platforms
from tests.support.nets import Net, assert_matches, chain, peer, plan_of, reshaped_by

X = np.arange(12, dtype="float32").reshape(3, 4)


def negation(engine, **options):
    graph = fe.Graph()
    graph.output("y", layers.neg(graph.input("x", ("rows", 4))))
    return engine.load(graph, **options)


def is_discrete(device):
    return device._memory.isolation is not None


def unaligned(array):
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


AWKWARD = {
    "strided": lambda array: np.repeat(array, 2, 1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
}


def test_aligned_empty():
    array = fe.aligned_empty((3, 5), "int16")
    assert (array.shape, array.dtype, array.ctypes.data % 4096) == ((3, 5), np.int16, 0)
    for shape, dtype in [((-1,), "float32"), (("n",), "float32"), ((2,), "str"), (None, "int8")]:
        with pytest.raises(fe.InputError):
            fe.aligned_empty(shape, dtype)


@pytest.mark.parametrize("shape", [(3, 4), (), (0, 2)])
def test_allocate_map_and_release(any_memory, shape):
    _, device = any_memory
    values = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    with device.allocate(shape, "int32") as tensor:
        assert (tensor.shape, tensor.dtype, tensor.device) == (shape, np.int32, device)
        assert device.memory().in_use == tensor.nbytes == values.nbytes
        with tensor.map("w") as view:
            view[...] = values
        with tensor.map("rw") as view:
            view += 1
        with tensor.map("r") as view, pytest.raises(ValueError, match="read-only"):
            view[...] = 0
        tensor.numpy()[...] = 0
        np.testing.assert_array_equal(tensor.numpy(), values + 1, strict=True)
        assert tensor.export().shape == shape
    assert (device.memory().in_use, device.memory().peak) == (0, values.nbytes)


def test_a_partial_write_keeps_the_rest(any_memory):
    tensor = any_memory[1].import_tensor(X, copy=True)
    with tensor.map("w") as view:
        view[0] = 0
    np.testing.assert_array_equal(tensor.numpy(), X * [[0], [1], [1]])


@pytest.mark.parametrize("copy", [None, True, False])
def test_import_shares_when_it_can(any_memory, copy):
    _, device = any_memory
    host = X.copy()
    if copy is False and is_discrete(device):
        with pytest.raises(fe.HandleError, match="told to act as a discrete device"):
            device.import_tensor(host, copy=False)
        return
    tensor = device.import_tensor(host, copy=copy)
    shares = not copy and not is_discrete(device)
    assert device.memory().bytes_copied == device.memory().in_use == (0 if shares else X.nbytes)
    host += 1
    np.testing.assert_array_equal(tensor.numpy(), host if shares else X)


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arrays_are_copied_or_refused(any_memory, kind):
    engine, device = any_memory
    array, model = AWKWARD[kind](X), negation(engine)
    with pytest.raises(fe.HandleError, match=r"contiguous|aligned|order|discrete"):
        device.import_tensor(array, copy=np.False_)
    np.testing.assert_array_equal(device.import_tensor(array).numpy(), X, strict=True)
    np.testing.assert_array_equal(model.run(array)["y"], -X, strict=True)
    target = AWKWARD[kind](np.zeros_like(X))
    assert model.run(X, into={"y": target})["y"] is target
    np.testing.assert_array_equal(target, -X)


def test_read_only_memory_is_shared_but_never_written(any_memory):
    engine, device = any_memory
    model, tensor = negation(engine), device.import_tensor(read_only(X))
    for source in (tensor, read_only(X), np.broadcast_to(X[:1], (1, 4))):
        np.testing.assert_array_equal(model.run(source)["y"][0], -X[0])
    if not is_discrete(device):
        with pytest.raises(fe.HandleError, match="read-only"), tensor.map("w"):
            pass
        with pytest.raises(fe.HandleError, match="read-only"):
            model.run(X, into={"y": tensor})
        with pytest.raises((fe.HandleError, ValueError), match="read-only"):
            tensor.export().fill(7)


def test_dlpack_goes_both_ways_with_pytorch(both, downloads):
    import torch

    source, target = torch.arange(12.0).reshape(3, 4), torch.zeros(3, 4)
    for name in ("cpu", "opencl"):
        device, model = both.device(name), negation(both, pins={"*": name})
        x, y = (device.import_tensor(tensor, copy=False) for tensor in (source, target))
        source += 1
        model.run(x, into={"y": y})
        assert torch.equal(target, -source)
        assert torch.from_dlpack(y).data_ptr() == target.data_ptr() == np.asarray(y).ctypes.data
    np.testing.assert_array_equal(device.import_tensor(source.T).numpy(), source.T.numpy())
    for bad in (torch.zeros(2, requires_grad=True), torch.zeros(2, dtype=torch.bfloat16)):
        with pytest.raises(fe.HandleError, match="cannot import this Tensor"):
            device.import_tensor(bad)


def test_an_export_outlives_its_handle_and_engine(any_memory):
    engine, device = any_memory
    tensor = device.import_tensor(X, copy=True)
    array = tensor.export()
    assert isinstance(array, pyopencl.array.Array if device.name == "opencl" else np.ndarray)
    array += 1
    np.testing.assert_array_equal(tensor.numpy(), X + 1)
    engine.close()
    np.testing.assert_array_equal(array.get() if device.name == "opencl" else array, X + 1)


@pytest.mark.parametrize("kind", ["both", "apart"])
def test_pyopencl_arrays(request, kind):
    engine = request.getfixturevalue(kind)
    device, model = engine.device("opencl"), negation(engine, pins={"*": "opencl"})
    exported = device.allocate((3, 4)).export()
    values = np.arange(256, dtype="float32").reshape(64, 4)
    own = pyopencl.array.to_device(exported.queue, values)

    before = device.memory().bytes_copied
    x, y = (device.import_tensor(array, copy=False) for array in (own[32:35], exported))
    own *= 2
    model.run(x, into={"y": y})
    np.testing.assert_array_equal(exported.get(), -2 * values[32:35])
    model.run(y, into={"y": device.import_tensor(own[:3], copy=False)})
    np.testing.assert_array_equal(own.get()[:4], 2 * values[[32, 33, 34, 3]])
    assert device.memory().bytes_copied == before
    np.testing.assert_array_equal(negation(engine).run(x)["y"], -2 * values[32:35])
    with pytest.raises(fe.HandleError, match="overlaps input 'x'"):
        model.run(device.import_tensor(own[:35]), into={"y": x})

    with pytest.raises(fe.HandleError, match="pass it to import_tensor"):
        model.run(exported)

    alignment = own.queue.device.mem_base_addr_align // 8
    wrapper = cl.Buffer(own.context, cl.mem_flags.USE_HOST_PTR, hostbuf=values)
    part = wrapper.get_sub_region(alignment, 16)
    other_context = cl.Context(own.context.devices)  # on Intel's driver, a queue does not keep it
    foreign = pyopencl.array.to_device(cl.CommandQueue(other_context), X)
    for target, array, words in [
        (device, own[1:4], f"multiple of {alignment} bytes"),
        (device, own.T, "not C-contiguous"),
        (device, foreign, "another OpenCL context"),
        (engine.device("cpu"), own, "belongs to an OpenCL device"),
        (device, pyopencl.array.Array(own.queue, 4, "float32", data=part), "could not keep alive"),
    ]:
        with pytest.raises(fe.HandleError, match=words):
            target.import_tensor(array, copy=False)
        np.testing.assert_array_equal(target.import_tensor(array).numpy(), array.get())


def test_a_transfer_shares_where_it_can(both, apart):
    tensor = both.device("cpu").allocate((3, 4))
    in_use = both.device("cpu").memory().in_use
    with tensor.to("opencl", copy=False) as shared:
        np.asarray(tensor)[...] = X
        tensor.release()
        assert both.device("cpu").memory().in_use == in_use
        np.testing.assert_array_equal(shared.export().get(), X)
    assert both.device("cpu").memory().in_use == in_use - X.nbytes

    there = apart.transfer(apart.device("cpu").import_tensor(X), apart.device("opencl"))
    for copy in (there.to("cpu"), there.to("opencl", copy=True), there.to("opencl", copy=False)):
        np.testing.assert_array_equal(copy.numpy(), X)
    with pytest.raises(fe.HandleError, match="in opencl's own memory"):
        there.to("cpu", copy=False)
    with pytest.raises(fe.HandleError, match=r"not in host memory: use numpy\(\)"):
        np.asarray(there)


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_a_run_on_imported_memory_copies_nothing(opencl, name):
    source, feed = chain(3)
    [(output, expected)] = peer(source, feed).items()
    with fe.Engine([name]) as engine:
        model, device = engine.load(source), engine.device(name)
        x, y = fe.aligned_empty((4, 16)), fe.aligned_empty((4, 16))
        with device.import_tensor(x, copy=False) as a, device.import_tensor(y, copy=False) as b:
            x[...] = feed["x"]
            with engine.trace() as trace:
                assert model.run(a, into={output: b})[output] is b
        assert_matches({output: y}, {output: expected})
        assert [span.kind for span in trace.spans] == ["compute"]
        assert [engine.device(n).memory().bytes_copied for n in (name, "reference")] == [0, 0]


@pytest.mark.parametrize("discrete", [[], ["opencl"]])
def test_chained_models_move_nothing_through_the_host(opencl, discrete):
    source, feed = chain(2)
    [once] = peer(source, feed).values()
    with fe.Engine(["opencl"], discrete=discrete) as engine:
        first, second, device = engine.load(source), engine.load(source), engine.device("opencl")
        x, before = device.import_tensor(feed["x"]), device.memory()
        with engine.trace() as trace:
            [middle] = first.run(x, keep_on_device=True).values()
            [(name, last)] = second.run(middle, keep_on_device=True).items()
        assert [span.kind for span in trace.spans] == ["compute"] * 2
        assert device.memory().bytes_copied == before.bytes_copied == 256 * len(discrete)
        assert device.memory().in_use == before.in_use + 512
        assert_matches({name: last.numpy()}, peer(source, {"x": once}))
        middle.release()
        del last  # a forgotten handle
        assert device.memory().in_use == before.in_use


def test_each_tensor_crosses_once_however_many_read_it(opencl):
    net = Net()
    stem = net.Softmax(net.input([4, 4]), name="cpu/stem")
    a, b = (net.MatMul(stem, net.weights(4, 4), name=f"opencl/{n}") for n in "ab")
    readers = [net.Softmax(a, name="cpu/c"), net.Exp(a, name="reference/d"), a, b]
    source = net.model(*readers)
    pins = {f"{name}/*": name for name in ("cpu", "opencl", "reference")}
    for discrete, kind, reason, copied in [
        ([], "import", "both devices compute in host memory", 0),
        (["opencl"], "copy", "opencl was told to act as a discrete device", 3 * 64),
    ]:
        with fe.Engine(["cpu", "opencl"], discrete=discrete) as engine:
            model = engine.load(source, pins=pins)
            transfers = plan_of(model, net.feed)["transfers"]
            assert [(t["kind"], t["reason"]) for t in transfers] == [(kind, reason)] * 3
            assert_matches(model.run(net.feed), peer(source, net.feed))
            assert sum(engine.device(n).memory().bytes_copied for n in pins.values()) == copied


def tangled_model(engine, pins):
    """Its outputs are an input, a constant, a reshape, one tensor twice, and a deferred shape."""
    graph = fe.Graph()
    x, shape = graph.input("x", (3, 4)), graph.input("shape", (2,), "int64")
    y = layers.neg(x, name="first")
    z = layers.abs(reshaped_by(y, shape) - 5, name="second")
    outputs = {"x": x, "c": graph.constant(X), "y": y, "flat": layers.reshape(y, (-1,)), "z": z}
    for name, value in outputs.items():
        graph.output(f"out_{name}", value)
    expected = [X, X, -X, -X.ravel(), X.reshape(6, 2) + 5]
    model = engine.load(graph, pins=pins)
    return model, dict(zip(model.outputs, expected, strict=True))


@pytest.mark.parametrize("pins", [{}, {"*": "opencl"}, {"first": "opencl"}, {"second": "opencl"}])
@pytest.mark.parametrize("kind", ["both", "apart"])
def test_tensors_come_from_anywhere_and_go_anywhere(request, kind, pins):
    engine = request.getfixturevalue(kind)
    model, expected = tangled_model(engine, pins)
    queue = engine.device("opencl").allocate(1).export().queue
    places = [
        np.copy,
        lambda array: engine.device("cpu").import_tensor(array, copy=True),
        lambda array: engine.device("opencl").import_tensor(array, copy=True),
        lambda array: engine.device("opencl").import_tensor(pyopencl.array.to_device(queue, array)),
    ]
    for source in places:
        feed = {"x": source(X), "shape": source(np.array([6, 2]))}
        runs = [model.run(feed), model.run(feed, keep_on_device=True)]
        assert all(isinstance(result, fe.Tensor) for result in runs[1].values())
        for target in places:
            into = {name: target(np.zeros_like(array)) for name, array in expected.items()}
            runs += [model.run(feed, into=into), model.run(feed, into={"out_y": into["out_y"]})]
        for results in runs:
            arrays = {n: r.numpy() if isinstance(r, fe.Tensor) else r for n, r in results.items()}
            assert_matches(arrays, expected, tolerance=0)
        runs[0]["out_y"][...] = runs[0]["out_x"][...] = runs[0]["out_c"][...] = 0
        np.testing.assert_array_equal(runs[0]["out_flat"], expected["out_flat"])
    with pytest.raises(fe.HandleError, match=r"into\['out_z'\] must have shape \(6, 2\), got"):
        model.run(feed, into={"out_z": np.zeros((2, 6), "float32")})


def test_tensors_pass_between_two_discrete_devices(opencl, monkeypatch):
    """They are one driver's device, opened twice, and so have a context each."""
    names = ["opencl", "opencl:1"]
    twice = dict.fromkeys(names, platforms.list_devices()["opencl"])
    monkeypatch.setattr(platforms, "list_devices", lambda: twice)
    source, feed = chain(2)
    with fe.Engine(names, discrete=names) as engine:
        model = engine.load(source, placement="ordered", pins={"layer1/*": names[1]})
        x = engine.device(names[1]).import_tensor(feed["x"])
        [(name, y)] = model.run(x, keep_on_device=True).items()
        assert y.device.name == names[1]
        assert_matches({name: y.to(names[0]).numpy()}, peer(source, feed))


@pytest.mark.parametrize(
    "into, error, words",
    [
        ({"y": np.zeros((2, 4), "float32")}, fe.HandleError, r"must have shape \(3, 4\), got"),
        ({"y": np.zeros((3, 4))}, fe.HandleError, "must have dtype float32, got float64"),
        ({"y": read_only(X)}, fe.HandleError, r"into\['y'\] is read-only"),
        ({"y": as_strided(X.copy(), strides=(0, 4))}, fe.HandleError, "is broadcast"),
        ({"y": X[::-1]}, fe.HandleError, "overlaps input 'x'"),
        ({"y": X.tolist()}, fe.HandleError, "must be a handle or a NumPy array, got list"),
        ({"z": X.copy()}, fe.InputError, "no output 'z': it gives 'y'"),
        (X.copy(), fe.InputError, "into must be a dict"),
    ],
)
def test_a_bad_into_is_refused(cpu, into, error, words):
    with pytest.raises(error, match=words):
        negation(cpu).run(X, into=into)


def test_misused_handles(any_memory, cpu):
    engine, device = any_memory
    model, tensor, other = negation(engine), device.import_tensor(X, copy=True), X.copy()
    with pytest.raises(fe.HandleError, match="overlaps input"):
        model.run(tensor, into={"y": tensor.to(device)})
    for use in (model.run, fe.Tensor.numpy, device.import_tensor):
        with tensor.map("w"), pytest.raises(fe.HandleError, match="mapped for writing"):
            use(tensor)
    with tensor.map("r"), pytest.raises(fe.HandleError, match="is mapped"):
        model.run(other, into={"y": tensor})
    with pytest.raises(fe.InputError, match="must have dtype float32, got int32"):
        model.run(device.allocate((3, 4), "int32"))
    with pytest.raises(fe.InputError, match="must have shape"):
        model.run(device.allocate((3, 5)))
    with pytest.raises(fe.InputError, match="mode must be"), tensor.map("x"):
        pass
    with pytest.raises(fe.HandleError, match="can import only"):
        device.import_tensor([1.0])
    with pytest.raises(fe.HandleError, match="must hold numbers"):
        device.import_tensor(np.array(["a"]))
    with pytest.raises(fe.DeviceError, match="the engine has no 'opencl:7'"):
        tensor.to("opencl:7")
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(tensor)
    for use in (
        negation(cpu).run,
        cpu.device("cpu").import_tensor,
        lambda t: t.to(cpu.device("cpu")),
    ):
        with pytest.raises(fe.HandleError, match="belongs to another engine"):
            use(tensor)

    survivor = device.allocate((3, 4))
    tensor.release()
    tensor.release()
    uses = [fe.Tensor.numpy, fe.Tensor.export, np.asarray, lambda t: t.map().__enter__()]
    for use in (*uses, model.run, lambda t: model.run(X, into={"y": t}), lambda t: t.to(device)):
        with pytest.raises(fe.HandleError, match="it has been released"):
            use(tensor)
    engine.close()
    for use in (*uses, negation(cpu).run):
        with pytest.raises(fe.HandleError, match="its engine is closed"):
            use(survivor)
    with pytest.raises(fe.ClosedError):
        device.allocate((1,))
    assert (device.memory().in_use, device.memory().pooled) == (0, 0)


def test_releasing_and_closing_during_a_request(any_memory):
    engine, device = any_memory
    entered, go_on = threading.Event(), threading.Event()
    graph = fe.Graph()
    x = graph.input("x", (512, 512))

    def pause(array):
        entered.set()
        go_on.wait()
        return array

    ones = graph.constant(np.ones(x.shape, "float32"))
    graph.output("y", layers.custom(pause, [x], x.type) + x + ones)
    model, y = engine.load(graph), device.allocate(x.shape)
    tensor, result = device.import_tensor(np.full(x.shape, 2, "float32")), y.export()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.run, tensor, into={"y": y})
        entered.wait()
        in_use = device.memory().in_use
        tensor.release(), y.release(), model.close()
        gc.collect()
        litter = [np.zeros(x.shape, "float32") - 1 for _ in range(8)]
        assert device.memory().in_use == in_use
        go_on.set()
        running.result()
    assert litter and (result.get() if device.name == "opencl" else result).min() == 5
    assert device.memory().in_use == 0


async def test_handles_on_the_async_engine(opencl):
    async with fe.AsyncEngine(["cpu", "opencl"], discrete=["opencl"]) as engine:
        model = await negation(engine, pins={"*": "opencl"})
        x = await engine.transfer(engine.device("cpu").import_tensor(X), "opencl")
        y, target = (await model.run(x, keep_on_device=True))["y"], np.zeros_like(X)
        assert y.device is engine.device("opencl:0")
        await model.run(y, into={"y": target})
        assert engine.device("opencl").memory().bytes_copied == 2 * X.nbytes
    np.testing.assert_array_equal(target, X)


def test_among_many_arrays_just_those_that_overlap_are_refused():
    block, random, refusals = np.zeros(400, "float32"), np.random.default_rng(0), 0
    for _ in range(300):
        starts, steps = random.integers(20, 380, 8), random.choice([1, 1, 2, -3], 8)
        arrays = [block[start::step][:5] for start, step in zip(starts, steps, strict=True)]
        into, given = dict(enumerate(arrays[:4])), dict(enumerate(arrays[4:]))
        if any(np.shares_memory(arrays[a], b) for a in range(4) for b in arrays[a + 1 :]):
            refusals += 1
            with pytest.raises(fe.HandleError, match="overlaps"):
                _require_apart(into, given)
        else:
            _require_apart(into, given)
    assert 50 < refusals < 250
