"""Shows what a GPU would be given, without one: each kernel's machine code, and each launch's size.

It counts instructions and work items. It times nothing, and says nothing of caches or occupancy.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import cases, models
from benchmarks.gpu_compilers import Code, Compilers, Loop
from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.lowering import Lowering, refusal
from flowengine.devices.kernels.tiles import Product, Tile, Tiler
from flowengine.devices.opencl.indices import OPEN_TYPE
from flowengine.devices.opencl.platforms import GPU_TARGET
from flowengine.devices.opencl.printer import PREAMBLE, print_kernel
from flowengine.devices.opencl.tiling import Tiling
from flowengine.importers import read_graph
from flowengine.loading import prepare_graph
from flowengine.ops.graph import Graph, Workload
from flowengine.ops.inline import flattened
from flowengine.ops.movement import Concat
from flowengine.ops.sizes import Size, evaluate, names_in
from flowengine.ops.types import FLOAT32
from flowengine.options import LoadOptions
from tests.support.nets import Net

GPUS = {
    "integrated": Tiling("integrated", GPU_TARGET, 96, 256, 64 << 10),
    "discrete": Tiling("discrete", GPU_TARGET, 40, 256, 48 << 10),
}
FEW_ITEMS = 256
LONG_ITEM = 512  # operations. A launch of few items, each with more than this, leaves a GPU idle


def _product(rows: int, net: Net) -> str:
    return net.Relu(net.MatMul(net.input([rows, 4096]), net.weights(4096, 1024)))


def _convolution(groups: int, net: Net) -> str:
    x, weights = net.input([("n", 8), 128, 28, 28]), net.weights(128, 128 // groups, 3, 3)
    return net.Conv(x, weights, net.weights(128), pads=[1] * 4, group=groups)


def _bytes(net: Net) -> str:
    return net.MatMulInteger(net.input([1024, 1024], "uint8"), np.ones((1024, 1024), "int8"))


def _nibbles(net: Net) -> str:
    operands = net.input([1, 4096]), np.ones((1024, 128, 16), "uint8"), net.weights(1024, 128)
    return net.MatMulNBits(*operands, K=4096, N=1024, block_size=32, domain="com.microsoft")


def _attention(queries: int, net: Net) -> str:
    return net.Attention(*(net.input([1, 12, length, 64]) for length in (queries, 512, 512)))


def _suppression(net: Net) -> str:
    return net.NonMaxSuppression(net.input([1, 8400, 4]), net.input([1, 1, 8400]), [100], [0.5])


# Each makes a model with the family's kernel in it, and names the op that has that kernel.
FAMILIES: dict[str, tuple[str, Callable[[Net], str]]] = {
    "product": ("MatMul", partial(_product, 1024)),
    "convolution": ("Conv", partial(_convolution, 1)),
    "one-row product": ("MatMul", partial(_product, 1)),
    "8-bit product": ("MatMul", _bytes),
    "4-bit row": ("MatMul", _nibbles),
    "depthwise": ("Conv", partial(_convolution, 128)),
    "attention": ("Attention", partial(_attention, 512)),
    "attention step": ("Attention", partial(_attention, 1)),
    "pool": ("Pool", lambda net: net.MaxPool(net.input([1, 64, 56, 56]), kernel_shape=[3, 3])),
    "mean": ("Reduce", lambda net: net.ReduceMean(net.input([1, 25600, 24]), [1])),
    "softmax": ("Softmax", lambda net: net.Softmax(net.input([8, 1000]))),
    "norm": (
        "LayerNorm",
        lambda net: net.LayerNormalization(net.input([128, 768]), net.weights(768)),
    ),
    "running sum": ("Cumulative", lambda net: net.CumSum(net.input([1, 49152]), 1)),
    "top-k": ("Ranking", lambda net: net.TopK(net.input([1, 49152]), [50], outputs=2)[1]),
    "suppression": ("Suppression", _suppression),
    "elementwise": ("Elementwise", lambda net: net.Add(*(net.input([4096]) for _ in range(2)))),
}


class Launch(NamedTuple):
    """One kernel call at one set of sizes."""

    workload: Workload
    call: Call
    items: int
    operations: int  # of its workload, if it is the call that does the arithmetic

    @property
    def is_serial(self) -> bool:
        return self.items < FEW_ITEMS and self.operations > LONG_ITEM * self.items

    def __str__(self) -> str:
        kernel = self.call.kernel
        tile = f" {kernel.tile}" if isinstance(kernel, Gemm) else ""
        each = f"of {self.operations // self.items} operations" if self.operations else ""
        return f"{type(kernel).__name__}{tile}: {self.items} work items {each}"


def prepared(source: Any) -> Graph:
    return prepare_graph(read_graph(source), LoadOptions("ordered"), [], is_ours=True).graph


def launches(graph: Graph, feed: Mapping[str, Any], tiler: Tiler) -> Iterator[Launch]:
    """All but those whose sizes come from data."""
    axes = (zip(x.dims, feed[name].shape, strict=True) for name, x in graph.inputs.items())
    sizes = {str(dim): n for pairs in axes for dim, n in pairs if isinstance(dim, Size)}
    lowering = Lowering(GPU_TARGET, tiler)
    for workload in flattened(graph.workloads):
        inputs, outputs = ([x.type for x in each] for each in (workload.inputs, workload.outputs))
        if refusal(workload, GPU_TARGET) or not names_in((*inputs, *outputs)) <= sizes.keys():
            continue
        calls = [(c, evaluate(c.kernel.items(GPU_TARGET), sizes)) for c in lowering.calls(workload)]
        calls = [(call, items) for call, items in calls if items]
        for call, items in calls:
            computes = call is calls[-1][0] and not isinstance(workload.op, Concat)
            cost = workload.op.cost(inputs, outputs) if computes else 0
            yield Launch(workload, call, items, evaluate(cost, sizes))


def family_launch(name: str, tiler: Tiler) -> Launch:
    (op, build), net = FAMILIES[name], Net(23)
    found = launches(prepared(net.model(build(net))), net.feed, tiler)
    return [launch for launch in found if op in type(launch.workload.op).__name__][-1]


def source_of(launch: Launch, has_subgroups: bool = False) -> str:
    target = replace(GPU_TARGET, has_subgroups=has_subgroups)
    kernel = print_kernel(launch.call.abstracted()[0], target, "measured")
    return PREAMBLE + kernel.replace(OPEN_TYPE, "int")


def _compiled(compilers: Compilers, vendor: str, launch: Launch) -> Code:
    return compilers.compile(vendor, source_of(launch, compilers.has_subgroups(vendor)))


def _only(tile: Tile, product: Product) -> list[Tile]:
    return [tile]


def _share(loop: Loop) -> str:
    return f"{loop.multiply_adds / loop.instructions:.1%}" if loop.instructions else "-"


def _described(code: Code) -> str:
    loop, share = code.loop, _share(code.loop)
    counts = loop.instructions, loop.multiply_adds, share, loop.memory, *code[1:]
    return "".join(f"{count:>10}" for count in counts)


def report_code(compilers: Compilers, names: list[str]) -> None:
    columns = "loop", "mul-adds", "share", "memory", "registers", "spilled", "private"
    print(" " * 20 + "".join(f"{column:>10}" for column in columns))
    for name in names:
        kinds: dict[str, dict[str, Launch]] = {}  # by source, since most kernels suit both kinds
        for kind, gpu in GPUS.items():
            launch = family_launch(name, gpu.defaults)
            kinds.setdefault(source_of(launch), {})[kind] = launch
        for alike in kinds.values():
            launch = next(iter(alike.values()))
            print(f"{name}, {' and '.join(alike)}. {launch}")
            for vendor in compilers.vendors:
                print(
                    f"  {vendor:18}{_described(_compiled(compilers, vendor, launch))}", flush=True
                )


def report_tiles(compilers: Compilers) -> None:
    """The share of multiply-adds in each default tile's loop, and any bytes that it spills."""
    print(" " * 40 + "".join(f"{vendor:>20}" for vendor in compilers.vendors))
    product = Product(FLOAT32, 1, 64, (4096,), 64)  # so small that it may be split
    for tile in GPUS["discrete"].defaults(product):
        for name in "product", "convolution":
            launch = family_launch(name, partial(_only, tile))
            codes = (_compiled(compilers, vendor, launch) for vendor in compilers.vendors)
            cells = (f"{_share(code.loop)}, {code.spills} spilled" for code in codes)
            print(f"{tile!s:40}{''.join(f'{cell:>20}' for cell in cells)}  {name}", flush=True)


def _decoder_step() -> dict[str, Any]:
    """One token after 511."""
    cache = np.zeros((1, 3, 511, 64), "float32")
    past = {f"past_key_values.{n}.{part}": cache for n in range(30) for part in ("key", "value")}
    token = np.zeros((1, 1), "int64")
    return past | {"input_ids": token, "position_ids": token, "attention_mask": np.ones((1, 512))}


def report_launches(name: str, case: cases.Case, lists_all: bool) -> None:
    graph, feed = prepared(case.fetch()), case.make_inputs()
    for kind, gpu in GPUS.items():
        found = list(launches(graph, feed, gpu.defaults))
        serial = [launch for launch in found if launch.is_serial]
        print(f"{name}, {kind}: {len(found)} launches, {len(serial)} of few and long work items")
        for line in map(str, found) if lists_all else dict.fromkeys(map(str, serial)):
            print(f"  {line}", flush=True)


def main() -> None:
    known = cases.available() | {
        "smollm2": cases.Case(models.smollm2, _decoder_step),
        "smollm2_4bit": cases.Case(models.smollm2_4bit, _decoder_step),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compilers", type=Path, required=True, help="the folder that has them")
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--models", nargs="*", choices=known, default=list(known))
    parser.add_argument("--every-launch", action="store_true", help="not only the long ones")
    parser.add_argument("--tiles", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    report_code(Compilers(options.compilers), options.families)
    if options.tiles:
        report_tiles(Compilers(options.compilers))
    for name in options.models:
        report_launches(name, known[name], options.every_launch)


if __name__ == "__main__":
    main()
