"""The operator benchmark covers every operator, and notices wrong results."""

import numpy as np
import onnx
import pytest

from benchmarks.operator_cases import CASES, WITHOUT_A_CASE
from benchmarks.operators import agrees
from flowengine.importers.onnx.node import CONVERTERS


def test_every_operator_has_a_case_or_a_reason():
    """Those without a converter are supported through their function bodies."""
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    supported = standard | CONVERTERS.keys()
    timed = {case.operator for case in CASES}
    assert supported - timed - WITHOUT_A_CASE.keys() == set()
    assert timed & WITHOUT_A_CASE.keys() == set()


def test_the_cases_have_distinct_names():
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.parametrize("check", ["close", "codes", "distribution", "direction"])
def test_a_wrong_result_is_noticed(check):
    right = np.random.default_rng(0).integers(-50, 100, 10_000)
    assert agrees(right, right, check)
    assert not agrees(-right, right, check)
    assert not agrees(right[1:], right, check)
