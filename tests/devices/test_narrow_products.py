"""Products with weights of 16 bits or fewer: on other CPUs, in lock-step, cached and tuned."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest

import flowengine as fe
from flowengine.cli.tuning import tune_model
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.importers import read_graph
from flowengine.loading import prepare_graph
from flowengine.options import LoadOptions
from tests.devices.test_instruction_sets import SETS, assembly_of
from tests.importers.test_onnx_narrow_weights import n_bits
from tests.support.groups import company_of, device_held, same, submit
from tests.support.nets import Net, assert_matches, peer

NIBBLE_PRODUCTS = {"avx2": r"vpmaddubsw.*ymm", "avx512": r"vpmaddubsw.*zmm", "neon-i8mm": "sdot"}


def every_kernel(net, x, depth, columns):
    halves = net.weights(depth, columns).astype("float16")
    return [
        n_bits(net, x, depth, columns),
        n_bits(net, x, depth, columns, level=4),
        net.MatMul(x, net.Cast(halves, to=onnx.TensorProto.FLOAT)),
    ]


@pytest.mark.parametrize("name", SETS)
def test_they_compile_for_each_instruction_set(name):
    instructions, for_floats, for_bytes = SETS[name]
    target, net = instructions.target, Net()
    source = net.model(*every_kernel(net, net.input([2, 40]), 40, 192))
    graph = prepare_graph(read_graph(source), LoadOptions("ordered"), []).graph
    signatures = LoweredModel(graph.workloads, target, partial(core_tiles, target)).signatures
    sources = (print_kernel(signature, target, "f") for signature in signatures)
    code = "\n".join(assembly_of(each, instructions.machine()) for each in sources)
    assert re.search(for_floats, code) and re.search(NIBBLE_PRODUCTS.get(name, for_bytes), code)


@pytest.mark.parametrize("cap", ["sse4", "avx2", "avx512", "all"])
def test_the_largest_codes_do_not_saturate(cap, monkeypatch):
    monkeypatch.setenv("FLOWENGINE_MAX_CPU_ISA", cap)
    net, expected = Net(), {}
    x = net.input([2, 256], values=np.repeat([127, -127], 256))
    for bits in (4, 8):
        operands = x, np.full((3, 1, 32 * bits), 255, "uint8"), np.ones((3, 1), "float32")
        options = {"K": 256, "N": 3, "bits": bits, "block_size": 256, "accuracy_level": 4}
        y = net.MatMulNBits(*operands, **options, domain="com.microsoft")
        expected[y] = net.feed[x] @ np.full((256, 3), 2 ** (bits - 1) - 1, "float32")
    with fe.Engine(["cpu"]) as engine:
        assert_matches(engine.load(net.model(*expected)).run(net.feed), expected, 0)


def test_requests_in_lock_step_get_the_bits_that_they_get_alone():
    net, depth = Net(), 1601
    x = net.input([("rows", 1), depth])
    source = net.model(*every_kernel(net, x, depth, 1700))
    feeds = [{x: net.weights(rows, depth)} for rows in (1, 2, 7, 1, 3)]
    with fe.Engine(["cpu"], threads=2) as engine:
        model = engine.load(source)
        alone = [model.run(feed) for feed in feeds]
        with engine.trace() as trace, ThreadPoolExecutor(len(feeds)) as pool, device_held(engine):
            futures = [submit(engine, pool, model.run, feed) for feed in feeds]
    assert all(same(future.result(), each) for future, each in zip(futures, alone, strict=True))
    assert company_of(trace) == [4] * 5


def test_a_body_reads_weights_that_are_widened_outside_it(engine):
    net, then, otherwise = Net(21), Net(21), Net(21)
    x, flag = net.input([2, 32]), net.input([], "bool")
    halves = net.Cast(net.weights(32, 9).astype("float16"), to=onnx.TensorProto.FLOAT)
    blocks = net.DequantizeLinear((net.weights(32, 9) * 30).astype("int8"), net.weights(9))
    sides = {
        "then_branch": then.model(then.MatMul(x, halves, name="then")).graph,
        "else_branch": otherwise.model(otherwise.MatMul(x, blocks, name="else")).graph,
    }
    source = net.model(net.If(flag, **sides), net.MatMul(x, halves))
    model = engine.load(source, fallback=False)
    for choice in (True, False):
        feed = net.feed | {flag: np.array(choice)}
        assert_matches(model.run(feed), peer(source, feed))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))
    net = Net()
    onnx.save(net.model(*every_kernel(net, net.input([5, 64]), 64, 24)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx", net.feed


def test_they_come_back_from_the_cache(saved, monkeypatch):
    path, feed = saved
    with fe.Engine(["cpu"]) as engine:
        expected = engine.load(path).run(feed)
    monkeypatch.delattr(LoweredModel, "compilation")
    with fe.Engine(["cpu"]) as engine:
        assert_matches(engine.load(path).run(feed), expected, 0)


def test_each_format_is_tuned_by_itself(opencl, saved):
    report = "\n".join(tune_model(saved[0], "opencl", [], "exact", 1))
    assert "rejected" not in report
    assert len(re.findall(r"over \(64\), (?:4 bits|float16)", report)) == 3
