"""Norms, pad modes, Snake and stores on every candidate, whether in its kernel or in a pass."""

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.test_kernels import check
from tests.support.conv_cases import make_operands
from tests.support.conv_shapes_passes import CASES, INPUTS, NORMS, random_passes
from tests.support.families import hold_to

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("element_type", ["f16", "bf16", "tf32"])
@pytest.mark.parametrize("index", range(len(CASES)))
def test_chosen_shapes(index, element_type):
    check(CASES[index].but(type=element_type))


@pytest.mark.parametrize("family", ["sm75", "sm80", "sm86"])
@pytest.mark.parametrize("index", range(len(CASES)))
def test_within_an_earlier_gpus_limits(index, family, monkeypatch):
    hold_to(family, monkeypatch)
    check(CASES[index].but(type="f32" if family == "sm80" else "f16"))


@pytest.mark.parametrize("seed", range(100))
def test_random_shapes(seed):
    check(random_passes(seed))


@pytest.mark.parametrize("index", range(len(NORMS)))
def test_a_norm_survives_a_large_mean(index):
    operands = make_operands(NORMS[index])
    operands["bias"] += 500
    check(NORMS[index], operands)


@pytest.mark.parametrize("case", [*INPUTS[:8], *INPUTS[10:16], *NORMS], ids=str)
def test_a_nan_reaches_only_the_outputs_and_groups_that_read_it(case):
    operands = make_operands(case)
    operands["x"][-1, 0, 0, 1, -1] = np.nan
    if case.input_norm:
        operands["input_norm"][0, 1, 0] = np.nan  # which the zeros of the padding never meet
    check(case, operands)


@pytest.mark.parametrize("index", range(0, len(CASES), 2))
def test_measure_finds_every_candidate_correct(index):
    results = native.measure(CASES[index].text)
    assert results
    assert [r for r in results if not (r.correct and 0 < r.microseconds < 1e6)] == []
