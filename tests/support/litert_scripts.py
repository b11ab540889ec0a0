"""Helps to run one script on LiteRT's interpreter and on flowengine's, and to compare the two."""

import numpy as np
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema

from flowengine.compat import litert as ours


def assert_same(found, wanted, tolerance=1e-5):
    """Types, keys and their order are equal. Floats agree within a share of the largest one."""
    assert type(found) is type(wanted), (found, wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted), (list(found), list(wanted))
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, tolerance)
    elif not isinstance(wanted, np.ndarray | np.generic):
        assert found == wanted, (found, wanted)
    elif wanted.dtype.kind == "f":
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(found, wanted, 0, tolerance * scale, strict=True)
    else:
        np.testing.assert_array_equal(found, wanted, strict=True)


def assert_script_agrees(script, tolerance=1e-5):
    """`script` is a generator function of the module that it imports. Returns what it yields."""
    found = list(script(ours))
    assert found
    assert_same(found, list(script(litert)), tolerance)
    return found


def invoke(interpreter, *arrays):
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def noise(details, seed):
    random, dtype = np.random.default_rng(seed), details["dtype"]
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(details["shape"]).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, details["shape"], dtype)


def with_signatures(model, **signatures):
    """Each is a subgraph's number, and names for its inputs and for its outputs, in their order."""
    model.signatureDefs = []
    for key, (number, inputs, outputs) in signatures.items():
        graph, signature = model.subgraphs[number], schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = key, number
        signature.inputs, signature.outputs = (
            [schema.TensorMapT(*pair) for pair in zip(names, numbers, strict=True)]
            for names, numbers in ((inputs, graph.inputs), (outputs, graph.outputs))
        )
        model.signatureDefs.append(signature)
    return model
