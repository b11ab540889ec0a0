"""Every tile that an OpenCL device may use, and the limits within which tiles are chosen."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

import flowengine as fe
from flowengine import layers
from flowengine.devices.kernels.staged_gemm import local_bytes
from flowengine.devices.kernels.tiles import Product, Tile
from flowengine.devices.opencl import platforms
from flowengine.devices.opencl.device import OpenClDevice
from flowengine.devices.opencl.tiling import GPU_TILES, Tiling
from tests.support.drivers import act_as
from tests.support.nets import Net, assert_matches, peer

CORE_TILES = (Tile(1, 1, 4), Tile(3, 3, 4), Tile(5, 2, 4), Tile(2, 4, 4))


def products(tile):
    """Each hangs over the tile's block in every direction, by a different amount."""
    net = Net()
    rows, columns, depth = tile.rows + 3, tile.width + 5, max(tile.staging, 4) + 3
    a, image = net.input([("m", rows), depth]), net.input([1, 6, 4, 5])
    b, weights = net.input([2, ("k", depth), ("n", 6)]), net.weights(10, 3, 3, 2)
    outputs = [
        net.Relu(net.MatMul(net.input([3, 2 * depth]), net.weights(2 * depth, columns))),
        net.MatMul(a, b),
        net.Conv(image, weights, net.weights(10), pads=[1] * 4, group=2, dilations=[1, 2]),
    ]
    return net.model(*outputs), net.feed


@pytest.fixture(scope="module")
def gpu_like(opencl):
    with pytest.MonkeyPatch.context() as patch:
        act_as("discrete", patch)
        engine = fe.Engine(["opencl"], discrete=["opencl"])
    with engine:
        yield engine


def use_only(tile, engine, monkeypatch):
    if tile.members > engine._runtime.devices[0].tiling.max_group:
        pytest.skip("the device's groups are too small for this tile")
    monkeypatch.setattr(OpenClDevice, "_tiles", lambda *_: [tile])


@pytest.mark.parametrize("tile", GPU_TILES + CORE_TILES, ids=str)
def test_float_tile(gpu_like, monkeypatch, tile):
    use_only(tile, gpu_like, monkeypatch)
    source, feed = products(tile)
    assert_matches(gpu_like.load(source, fallback=False).run(feed), peer(source, feed))


@pytest.mark.parametrize("tile", [t for t in GPU_TILES if not t.staging], ids=str)
def test_byte_tile(gpu_like, monkeypatch, tile):
    use_only(tile, gpu_like, monkeypatch)
    random, graph = np.random.default_rng(0), fe.Graph()
    x = random.integers(-128, 128, (tile.rows + 1, 11)).astype("int8")
    weights = random.integers(0, 256, (tile.width + 3, 11)).astype("uint8")
    value = graph.input("x", x.shape, "int8", quant=fe.Quant(1, 3))
    graph.output(
        "y",
        layers.gemm(value, graph.constant(weights.T, quant=fe.Quant(1, 99)), quant=fe.Quant(512)),
    )
    exact = (x.astype(int) - 3) @ (weights.astype(int) - 99).T / 512
    codes = gpu_like.load(graph, fallback=False).run(x)["y"]
    np.testing.assert_allclose(codes, exact.clip(-128, 127), rtol=0, atol=0.5)


SHAPES = [(1, 1000, 1280), (49, 512, 4608), (12544, 16, 32), (4096, 4096, 4096)]


def product_of(m, n, k, dtype="float32"):
    return Product(np.dtype(dtype), 1, m, (k,), n)


@pytest.mark.parametrize("max_group, local_memory", [(1, 0), (32, 1024), (64, 4096), (256, 32768)])
def test_tiles_respect_the_devices_limits(max_group, local_memory):
    tiling = Tiling("discrete", platforms.GPU_TARGET, 40, max_group, local_memory)
    for shape in SHAPES:
        for tiles in (tiling.defaults(product_of(*shape)), tiling.candidates(product_of(*shape))):
            assert max(tile.members for tile in tiles) <= max_group
            assert max(map(local_bytes, tiles)) <= local_memory


def test_defaults_suit_the_kind_of_device_and_the_shape():
    discrete = Tiling("discrete", platforms.GPU_TARGET, 40, 1024, 48 * 1024)
    integrated = replace(discrete, kind="integrated", units=8)
    vector, _, narrow, cube = (product_of(*shape) for shape in SHAPES)
    assert discrete.defaults(cube)[0] == Tile(8, 2, 4, (16, 16), 8)
    assert discrete.defaults(narrow)[0].width <= 32 and integrated.defaults(vector)[0].rows == 1
    assert not any(tile.staging for tile in integrated.defaults(cube))
    assert not any(tile.staging for tile in discrete.candidates(product_of(*SHAPES[3], "int8")))


def test_a_kernel_that_cannot_have_its_group_gets_a_smaller_tile(gpu_like, monkeypatch):
    groups, enqueue = set(), cl.enqueue_nd_range_kernel

    def noting(queue, kernel, size, group, **options):
        groups.add(group[0])
        return enqueue(queue, kernel, size, group, **options)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 16)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", noting)
    net = Net()
    source = net.model(net.Softmax(net.MatMul(net.input([40, 9]), net.weights(9, 70))))
    assert_matches(gpu_like.load(source).run(net.feed), peer(source, net.feed))
    assert max(groups) == 16
