"""Runs ONNX's own node cases through `flowengine.onnx_backend`, and counts the outcomes."""

import argparse
import functools
import re
import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import flowengine as fe
from flowengine import onnx_backend

_ORDINARY = {
    getattr(onnx.TensorProto, name)
    for name in ["BOOL", "FLOAT16", "FLOAT", "DOUBLE"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}


class Outcome(NamedTuple):
    kind: str  # "pass", "refused" or "wrong"
    detail: str = ""
    devices: frozenset[str] = frozenset()


@functools.cache
def cases() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        return {case.name.removeprefix("test_"): case for case in collect_testcases(None)}


def is_ordinary(case: Any) -> bool:
    """Whether it keeps to the default domain, and to tensors of NumPy's own number types."""
    graph = case.model.graph
    types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    return types <= _ORDINARY and not any(node.domain for node in graph.node)


def _arrays(values: Any) -> list[Any]:
    return [
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each
        for each in values
    ]


def _shape(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(np.shape, value))
    return None if value is None else np.shape(value)


def _flat(values: Any) -> list[Any]:
    """Each sequence as its length and its arrays. The runner cannot take one that has a scalar."""
    lists = ([np.array(len(x)), *x] if isinstance(x, list) else [x] for x in values)
    return [array for each in lists for array in each]


def _compare(case: Any, run: Any) -> str | None:
    """By the rule of ONNX's own test runner, which here also compares the lengths of sequences."""
    for inputs, expected in case.data_sets:
        outputs = run(_arrays(inputs))
        try:
            Runner.assert_similar_outputs(
                _flat(_arrays(expected)), _flat(outputs), case.rtol, case.atol
            )
        except AssertionError as error:
            return " ".join(str(error).split())
    return None


def attempt(case: Any, engine: fe.Engine, **options: Any) -> Outcome:
    try:
        prepared = onnx_backend.prepare(case.model, engine=engine, **options)
        try:
            if problem := _compare(case, prepared.run):
                return Outcome("wrong", problem)
            names = (each.name for each in case.model.graph.input)
            shapes = map(_shape, _arrays(case.data_sets[0][0]))
            plan = prepared.model.plan(dict(zip(names, shapes, strict=True)))
        finally:
            prepared.model.close()
    except fe.FlowError as error:
        return Outcome("refused", f"{type(error).__name__}: {error}")
    data = plan.to_dict()
    devices = frozenset(w["device"] for w in data["workloads"] if w["shares"] != "view")
    return Outcome("pass", "", devices)


def attempt_on_peer(case: Any) -> Outcome:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString())
        names = [each.name for each in session.get_inputs()]

        def run(inputs: list[Any]) -> Any:
            given = (np.asarray(x) if isinstance(x, np.generic) else x for x in inputs)
            return session.run(None, dict(zip(names, given, strict=True)))

        problem = _compare(case, run)
    except Exception as error:  # its errors share no base class
        return Outcome("refused", str(error))
    return Outcome("wrong", problem) if problem else Outcome("pass")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on case names")
    parser.add_argument("--devices", nargs="+", help="by default those of the default engine")
    parser.add_argument("--peer", action="store_true", help="run ONNX Runtime instead")
    options = parser.parse_args()
    every, ordinary, computed = Counter[str](), Counter[str](), Counter[str]()
    with fe.Engine(options.devices) as engine:
        for name, case in cases().items():
            if re.search(options.pattern, name):
                outcome = attempt_on_peer(case) if options.peer else attempt(case, engine)
                every[outcome.kind] += 1
                ordinary[outcome.kind] += is_ordinary(case)
                computed.update(outcome.devices)
                if outcome.kind != "pass":
                    print(f"{name}: {outcome.kind} {outcome.detail}"[:300], flush=True)
    for title, counts in (("ordinary", ordinary), ("all", every)):
        print(
            f"{counts.total()} {title} cases:",
            ", ".join(f"{n} {k}" for k, n in counts.most_common()),
        )
    print("passing cases with work on each device:", dict(computed))


if __name__ == "__main__":
    main()
