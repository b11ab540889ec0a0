"""ONNX's own node cases, through `flowengine.onnx_backend`.

known_failures.toml lists the cases that do not pass. A listed case must still fail
in just the way that its entry says, so the list can only shrink.
"""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import flowengine as fe
from benchmarks import conformance
from flowengine import onnx_backend
from tests.support.nets import peer

CAUSES = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())
LISTED = {name: cause for cause, entry in CAUSES.items() for name in entry["cases"].split()}
PARTS = 16


def check(names, engine):
    surprises = {}
    for name in names:
        outcome = conformance.attempt(conformance.cases()[name], engine)
        expected = CAUSES.get(LISTED.get(name), {"outcome": "pass"})
        kinds = ("pass", "wrong") if LISTED.get(name) == "random" else (expected["outcome"],)
        if outcome.kind not in kinds or not re.search(expected.get("error", ""), outcome.detail):
            surprises[name] = outcome
    assert surprises == {}


@pytest.fixture(scope="module")
def default_engine():
    with fe.Engine() as engine:
        yield engine


@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_on_the_default_engine(default_engine, part):
    check(list(conformance.cases())[part::PARTS], default_engine)


@pytest.mark.parametrize("part", range(PARTS))
def test_one_case_of_each_operator_on_opencl(opencl, part):
    """Compiling all the cases for OpenCL takes long: `make conformance` does that."""
    by_operator = {
        case.model.graph.node[0].op_type: name
        for name, case in conformance.cases().items()
        if len(case.model.graph.node) == 1 and conformance.is_ordinary(case)
    }
    with fe.Engine(["opencl"]) as engine:
        check(list(by_operator.values())[part::PARTS], engine)


def test_the_list_has_not_grown():
    assert LISTED.keys() <= conformance.cases().keys()
    ordinary = [name for name in LISTED if conformance.is_ordinary(conformance.cases()[name])]
    assert len(ordinary) <= len(LISTED) <= 19


def cases_of(cause):
    for name in CAUSES[cause]["cases"].split():
        case = conformance.cases()[name]
        [(inputs, [expected])] = case.data_sets
        feed = {info.name: x for info, x in zip(case.model.graph.input, inputs, strict=True)}
        yield case.model, feed, expected, onnx_backend.run_model(case.model, feed)[0]


def test_where_the_graph_cannot_give_the_expected_answer_we_agree_with_onnx_reference():
    for model, feed, expected, found in cases_of("beyond_the_graph"):
        [theirs] = ReferenceEvaluator(model).run(None, feed)
        assert not np.allclose(theirs, expected, 1e-3, 0)
        np.testing.assert_allclose(found, theirs, 1e-3, 0)


def test_where_the_expected_answer_counts_cells_past_the_padding_we_agree_with_onnx_runtime():
    for model, feed, _, found in cases_of("overhang_counted"):
        np.testing.assert_allclose(found, *peer(model, feed).values(), 1e-3, 1e-7)
