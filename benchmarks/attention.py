"""Attention alone beside ONNX Runtime: an encoder's, a long prompt's and a decoder's step.

ONNX Runtime runs the standard operator, and its own where one fits. The faster of them counts.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

import flowengine as fe
from benchmarks import peers
from benchmarks.compare import agrees, paired
from benchmarks.timing import turn


class Case(NamedTuple):
    """The extents of one attention, at batch 1."""

    queries: int
    keys: int
    heads: int = 12
    groups: int = 12
    features: int = 64
    is_causal: bool = False


CASES = {
    "minilm_16": Case(16, 16, features=32),
    "minilm_128": Case(128, 128, features=32),
    "vit": Case(197, 197),
    "long": Case(4096, 4096),
    "long_causal": Case(4096, 4096, 9, 3, is_causal=True),
    "step": Case(1, 4096, 9, 3),
    "step_ungrouped": Case(1, 4096),
}


def inputs_of(case: Case) -> dict[str, Any]:
    random = np.random.default_rng(0)
    keys = case.keys, case.groups * case.features
    shapes = {"q": (case.queries, case.heads * case.features), "k": keys, "v": keys}
    return {name: random.standard_normal((1, *shape), np.float32) for name, shape in shapes.items()}


def nodes_of(case: Case) -> dict[str, list[onnx.NodeProto]]:
    """The ways to write it. The first is the standard's."""
    vendor = partial(helper.make_node, outputs=["y"], domain="com.microsoft", num_heads=case.heads)
    heads: dict[str, Any] = {
        "q_num_heads": case.heads,
        "kv_num_heads": case.groups,
        "is_causal": case.is_causal,
    }
    ways = {"Attention": [helper.make_node("Attention", ["q", "k", "v"], ["y"], **heads)]}
    if case.is_causal:
        lengths = {"last": [case.keys - 1], "total": case.keys}
        constants = [
            helper.make_node(
                "Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(n, np.int32))
            )
            for name, n in lengths.items()
        ]
        operands, outputs = ["q", "k", "v", "", "", *lengths], ["y", "keys", "values"]
        node = vendor("GroupQueryAttention", operands, outputs=outputs, kv_num_heads=case.groups)
        ways["GroupQueryAttention"] = [*constants, node]
    elif case.heads == case.groups:
        ways["MultiHeadAttention"] = [vendor("MultiHeadAttention", ["q", "k", "v"])]
    return ways


def save(nodes: list[onnx.NodeProto], inputs: dict[str, Any], path: Path) -> Path:
    floats = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    declared = [floats(name, shape=x.shape) for name, x in inputs.items()]
    graph = helper.make_graph(nodes, "attention", declared, [floats("y", shape=None)])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def compare(name: str, threads: int, rounds: int, folder: Path) -> None:
    inputs, ways = inputs_of(CASES[name]), nodes_of(CASES[name])
    paths = {way: save(nodes, inputs, folder / f"{way}.onnx") for way, nodes in ways.items()}
    runs = {way: peers.onnx_runtime(path, inputs, threads) for way, path in paths.items()}
    with fe.Engine(["cpu"], threads=threads) as engine:
        ours = partial(engine.load(paths["Attention"]).run, inputs)
        if not all(agrees([ours()["y"]], run(), is_8_bit=False) for run in runs.values()):
            raise SystemExit(f"{name}: our result differs from the peer's")
        rivals = {way: partial(turn, run) for way, run in runs.items()}
        paired(f"{name}, {threads}", partial(turn, ours), rivals, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("Case and threads; ONNX Runtime's time over ours, and its range; times in ms")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            for threads in options.threads:
                compare(name, threads, options.rounds, Path(folder))


if __name__ == "__main__":
    main()
