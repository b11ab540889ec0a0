"""Small models for the server's tests."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.nets import Net, chain, parsed

DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
DTYPES += ["float16", "float32", "float64"]
FOR_EVER = 2**62
ENDLESS = {"n": np.array(FOR_EVER)}  # inputs for `spin`


def extremes(dtypes):
    """Inputs for `echo`."""

    def values(dtype):
        if dtype.kind == "f":
            return [np.finfo(dtype).max, np.finfo(dtype).tiny, 0.1, -0.0, np.nan, -np.inf]
        return [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]

    return {name: np.array(values(np.dtype(name)), name).reshape(-1, 2) for name in dtypes}


def echo(dtypes):
    net = Net(21)
    inputs = [net.input([(f"{t} rows", 0), 2], t, name=t) for t in dtypes]
    return net.model(*[net.Identity(x, name=f"{x} again") for x in inputs])


def spin():
    """Counts to its input, so that a request takes as long as a test wants."""
    net, scalar = Net(), lambda name, kind: helper.make_tensor_value_info(name, kind, [])
    kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "last": TensorProto.INT64}
    nodes = [helper.make_node("Identity", [name], [f"{name}2"]) for name in ("go", "i")]
    inputs = [scalar(name, kind) for name, kind in kinds.items()]
    outputs = [scalar("go2", TensorProto.BOOL), scalar("i2", TensorProto.INT64)]
    body, rounds = (
        helper.make_graph(nodes, "body", inputs, outputs),
        net.input([], "int64", name="n"),
    )
    return net.model(net.Loop(rounds, np.array(True), np.array(-1), body=body))


def outer():
    net = Net()
    x = net.input([("n", 2), 1], name="x")
    return net.model(net.MatMul(x, net.Transpose(x), name="square"))


def diary():
    """Answers with all the `x` of its sequence so far. Like `spin`, it first counts to `n`."""
    inputs = "int64[k] x, int64 n, int64[m] past"
    outputs = "int64[j] all, int64 last, int64[j] present"
    body = """
        present = Concat<axis = 0>(past, x)
        all = Identity(present)
        last = Loop(n, true, start) <body = count(int64 i, bool go, int64 a) => (bool on, int64 b)
            { on = Identity(go)  b = Identity(i) }>"""
    return parsed(f"({inputs}) => ({outputs})", body, true=np.array(True), start=np.array(-1))


def entry(*x, n=0):
    """Inputs for `diary`."""
    return {"x": np.array(x, "int64"), "n": np.array(n, "int64")}


def saved(folder):
    """The arguments that serve them all. `diary` is there twice, and the second is `journal`."""
    models = {"chain": chain(branch=True)[0], "spin": spin(), "outer": outer()}
    models |= {"echo": echo(DTYPES), "diary": diary(), "journal": diary()}
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    carried = [f"--carry={name}:present=past" for name in ("diary", "journal")]
    return [*(folder / f"{name}.onnx" for name in models), *carried, "--devices=cpu"]
