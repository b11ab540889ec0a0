"""A product that takes the rows of several requests gives each the bits that it would get alone."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import flowengine as fe
from flowengine.devices.cpu import jit
from flowengine.devices.cpu.lockstep_code import print_lead_group, print_small_steps
from flowengine.devices.cpu.shared_product import print_shared_product
from flowengine.devices.kernels.gemm import Gemm
from tests.conftest import narrower
from tests.devices.test_instruction_sets import SETS, assembly_of, kernels_of
from tests.support.groups import company_of, device_held, same, submit
from tests.support.guard_pages import between_guards
from tests.support.nets import Net, assert_matches, peer

DEPTH, COLUMNS = 1601, 1603  # no multiples of any vector or word
ROWS = 1, 2, 7, 1, 3


def open_rows(net):
    x = net.input([("rows", 1), DEPTH], name="x")
    scale = net.input([("rows", 1), 1], name="scale")
    product = net.Add(net.MatMul(x, net.weights(DEPTH, COLUMNS) / 40), net.weights(COLUMNS))
    return net.Tanh(net.Mul(product, scale)), lambda n: {"x": (n, DEPTH), "scale": (n, 1)}


def one_row(net):
    x = net.input([1, DEPTH], name="x")
    return net.MatMul(x, net.weights(DEPTH, COLUMNS)), lambda n: {"x": (1, DEPTH)}


def transposed_rows(net):
    x = net.input([("rows", 1), 2, DEPTH], name="x")
    product = net.MatMul(net.Transpose(x, perm=[1, 0, 2]), net.weights(DEPTH, COLUMNS))
    return product, lambda n: {"x": (n, 2, DEPTH)}


def bytes_(net):
    x = net.input([("rows", 1), 2 * DEPTH], "uint8", name="x")
    weights = net.random.integers(0, 256, (2 * DEPTH, 2 * COLUMNS), np.uint8)
    zero_points = np.array(3, np.uint8), np.array(120, np.uint8)
    return net.MatMulInteger(x, weights, *zero_points), lambda n: {"x": (n, 2 * DEPTH)}


def large_steps(net):
    """The softmax is a small step for a request of one row, and a large one for the others."""
    x = net.input([("rows", 1), 1, DEPTH], name="x")
    spread = net.Softmax(net.Mul(x, net.weights(16, DEPTH)))
    mixed = net.ReduceMax(spread, axes=[1], keepdims=0)
    return net.MatMul(mixed, net.weights(DEPTH, COLUMNS)), lambda n: {"x": (n, 1, DEPTH)}


def branches(net):
    """The requests take different sides, and meet again for the last product."""
    x, sides = net.input([("rows", 1), DEPTH], name="x"), {}
    for number, name in enumerate(("then_branch", "else_branch")):
        side = Net()
        weights = net._name(net.weights(DEPTH, DEPTH) / 40)
        y = side.MatMul(x, weights, name=name) if number else side.Neg(x, name=name)
        sides[name] = side.model(y).graph
    chosen = net.If(net.Greater(net.ReduceSum(x, keepdims=0), 0.0), **sides)
    return net.MatMul(chosen, net.weights(DEPTH, COLUMNS)), lambda n: {"x": (n, DEPTH)}


def before_a_guard_page(array):
    buffer = between_guards(array.ctypes.data, array.nbytes, at_end=True)
    return buffer.array(0, array.shape, array.dtype)


@pytest.fixture(scope="module", params=["widest", "narrower"])
def fresh(request):
    host = jit.InstructionSet.of_host()
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "narrower":
            patch.setattr(jit.InstructionSet, "of_host", lambda: narrower(host))
        engine = fe.Engine(["cpu"], threads=2)
    with engine:
        yield engine


@pytest.mark.parametrize(
    "build", [open_rows, one_row, transposed_rows, bytes_, large_steps, branches]
)
def test_requests_of_different_shapes_share_a_product(fresh, build):
    net = Net()
    y, shapes = build(net)
    source, feeds = net.model(y), []
    for number, rows in enumerate(ROWS):
        arrays = {
            name: (net.random.random(shape) * 100 * (-1) ** number).astype(int) / 64
            for name, shape in shapes(rows).items()
        }
        codes = {n: (abs(x) * 128 if build is bytes_ else x) for n, x in arrays.items()}
        feeds.append(
            {n: before_a_guard_page(x.astype(net.feed[n].dtype)) for n, x in codes.items()}
        )
    model = fresh.load(source)
    alone = [model.run(feed) for feed in feeds]
    assert_matches(alone[2], peer(source, feeds[2]), 1e-4)
    assert_matches(alone[1], peer(source, feeds[1]), 1e-4)
    with fresh.trace() as trace, ThreadPoolExecutor(len(feeds)) as pool, device_held(fresh):
        futures = [submit(fresh, pool, model.run, feed) for feed in feeds]
    model.close()
    assert all(same(future.result(), each) for future, each in zip(futures, alone, strict=True))
    assert company_of(trace) == [4] * 5


@pytest.mark.parametrize("rows", [(2, 3, 3), (3, 2, 3)], ids=["leader", "follower"])
def test_a_shape_that_does_not_suit_a_branch_fails_only_its_own_request(fresh, rows):
    net, then, otherwise = Net(), Net(), Net()
    x = net.MatMul(net.input([("rows", 1), DEPTH], name="x"), net.weights(DEPTH, COLUMNS))
    three_rows = then.Add(x, net._name(net.weights(3, COLUMNS)), name="three rows")
    sides = {
        "then_branch": then.model(then.ReduceSum(three_rows)).graph,
        "else_branch": otherwise.model(otherwise.ReduceSum(x, name="any rows")).graph,
    }
    model = fresh.load(net.model(net.If(net.input([], "bool", name="flag"), **sides)))
    feeds = [{"x": np.ones((n, DEPTH), "f"), "flag": np.array(True)} for n in rows]
    alone = model.run(feeds[2])
    with fresh.trace() as trace, ThreadPoolExecutor(3) as pool, device_held(fresh):
        futures = [submit(fresh, pool, model.run, feed) for feed in feeds]
    model.close()
    with pytest.raises(fe.InputError, match="three rows"):
        futures.pop(rows.index(2)).result()
    assert all(same(each.result(), alone) for each in futures) and company_of(trace) == [2] * 3


@pytest.mark.parametrize("name", SETS)
def test_they_compile_for_each_instruction_set(name):
    instructions, for_floats, _ = SETS[name]
    target = instructions.target
    [product, *_] = (
        replace(each, is_shared=True)
        for each in kernels_of("matrix_products", target)
        if isinstance(each.kernel, Gemm) and each.kernel.can_be_shared
    )
    sources = [each(instructions, "f") for each in (print_lead_group, print_small_steps)]
    sources.append(print_shared_product(product, target, "f"))
    code = "\n".join(assembly_of(source, instructions.machine()) for source in sources)
    called = re.findall(r"^\s(?:bl\s+|movabsq\s+\$)([A-Za-z_]\w*)", code, re.MULTILINE)
    assert set(called) <= {*jit.FROM_C, *jit.FROM_PYTHON}
    assert re.search(for_floats, code)
