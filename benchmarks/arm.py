"""Products a cycle in the kernels' inner loops on Arm cores, as `llvm-mca` estimates them.

    python -m benchmarks.arm [--listing]

It runs on any machine. `llvm-mca` follows LLVM's model of a core's pipelines, and takes every load
to hit the first-level cache. So these are bounds for the inner loop, and not timings.
"""

import argparse
import re
import subprocess
from functools import partial
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from flowengine.devices.cpu import jit
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.importers import read_graph
from flowengine.loading import prepare_graph
from flowengine.options import LoadOptions
from tests.support.nets import Net

MCA = "llvm-mca-22"  # older ones model Neoverse N1 as a Cortex-A57
# With the features that the operating system reports for each.
CORES = {
    "cortex-a53": "+neon",
    "cortex-a55": "+neon,+lse,+dotprod",
    "neoverse-n1": "+neon,+lse,+dotprod",
    "neoverse-v1": "+neon,+lse,+dotprod,+i8mm",
}
PRODUCTS = {r"fmla": 4, r"sm(ull|lal|lsl)2?": 8, r"sdot": 16, r"u?smmla": 32}  # in an instruction
ROWS, DEPTH, COLUMNS, ITERATIONS = 240, 256, 192, 100


def floats(net):
    return net.MatMul(net.input([ROWS, DEPTH]), net.weights(DEPTH, COLUMNS))


def integers(a_type, b_zero, net):
    weights = net.random.integers(-128, 128, (DEPTH, COLUMNS)).astype("int8")
    a, scale, zero = net.input([ROWS, DEPTH], a_type), np.float32(0.5), np.array(3, a_type)
    return net.QLinearMatMul(a, scale, zero, weights, scale, np.int8(b_zero), scale, zero)


def nibbles(rows, level, net):
    codes = net.random.integers(0, 256, (COLUMNS, DEPTH // 32, 16)).astype("uint8")
    operands = net.input([rows, DEPTH]), codes, net.weights(COLUMNS, DEPTH // 32)
    options = {"K": DEPTH, "N": COLUMNS, "bits": 4, "block_size": 32, "accuracy_level": level}
    return net.MatMulNBits(*operands, **options, domain="com.microsoft")


def attention(net):
    return net.Attention(*(net.input([1, 2, 128, 64]) for _ in range(3)))


CASES = {
    "float32": floats,
    "int8": partial(integers, "int8", 0),
    "uint8 by int8": partial(integers, "uint8", 0),
    "weights' zero point": partial(integers, "uint8", 5),
    "4 bits by float32": partial(nibbles, ROWS, 0),
    "4 bits by int8": partial(nibbles, ROWS, 4),
    "4 bits by int8, 1 row": partial(nibbles, 1, 4),
    "attention": attention,
}


class Loop(NamedTuple):
    """A loop with no branch inside it."""

    products: int
    lines: list[str]

    @property
    def spills(self):
        """Its stores. A product's loop has none of its own."""
        return sum(bool(re.match(r"\s*st", line)) for line in self.lines)


def inner_loop(case, features):
    """The loop that is densest in products, in the code for a CPU with those features."""
    instructions = jit.InstructionSet("aarch64-unknown-linux-gnu", "generic", features)
    target, machine, net = instructions.target, instructions.machine(), Net(23)
    graph = prepare_graph(read_graph(net.model(CASES[case](net))), LoadOptions("ordered"), []).graph
    workloads = [each for each in graph.workloads if not each.is_view]
    loops = []
    for signature in LoweredModel(workloads, target, partial(core_tiles, target)).signatures:
        with llvm.parse_assembly(print_kernel(signature, target, "f")) as module:
            jit.optimise(module, machine)
            code = machine.emit_assembly(module)
        for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t\S+\t.*\1\n)", code, re.MULTILINE):
            lines = body.splitlines()
            loops.append(Loop(sum(map(_products, lines)), lines))
    return max(loops, key=lambda loop: loop.products / len(loop.lines))


def _products(line):
    return sum(n for pattern, n in PRODUCTS.items() if re.fullmatch(pattern, line.split()[0]))


def products_a_cycle(loop, core):
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = subprocess.check_output(command, input="\n".join(loop.lines), text=True)
    return loop.products * ITERATIONS / int(re.search(r"Total Cycles: +(\d+)", report)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--listing", action="store_true", help="print each loop's instructions")
    listing = parser.parse_args().listing
    print(f"{'':12} {'':22} products/cycle  of float32  instructions  spills")
    for core, features in CORES.items():
        loops = {case: inner_loop(case, features) for case in CASES}
        rates = {case: products_a_cycle(loop, core) for case, loop in loops.items()}
        for case, loop in loops.items():
            figures = f"{rates[case]:14.2f} {rates[case] / rates['float32']:11.2f}"
            print(f"{core:12} {case:22} {figures} {len(loop.lines):13} {loop.spills:7}")
            if listing:
                print(*loop.lines, sep="\n")


if __name__ == "__main__":
    main()
