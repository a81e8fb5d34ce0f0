"""What the kernels for few filters and few channels do beyond the awkward shapes."""

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.test_kernels import check
from tests.support.conv_cases import make_operands
from tests.support.conv_shapes_thin import HEADS, NORMS, SLIM, STEMS, random_head
from tests.support.families import hold_to

pytestmark = pytest.mark.gpu


def runs_unaided(case, *prefixes):
    return any(
        entry.name.startswith(prefixes) and not (entry.prepares_input or entry.finishes_output)
        for entry in native.kernels(case.text)
    )


@pytest.mark.parametrize("seed", range(80))
def test_random_heads(seed):
    check(random_head(seed))


@pytest.mark.parametrize(
    ("activation", "index"), [("Silu", 0), ("Silu", 3), ("Gelu", 3), ("Snake", 8)]
)
def test_a_head_applies_a_smooth_activation_to_its_input(index, activation):
    case = HEADS[index].but(input_activation=activation)
    assert runs_unaided(case, "head")
    check(case)


@pytest.mark.parametrize("case", [*HEADS, *STEMS], ids=str)
def test_a_nan_reaches_only_the_outputs_that_read_it(case):
    assert runs_unaided(case, "head", "sm80_stem", "unfold")
    operands = make_operands(case)
    operands["x"][0, 0, 0, 1, -1] = operands["x"][-1, -1, -1, -1, 0] = np.nan
    check(case, operands)


@pytest.mark.parametrize("case", SLIM, ids=str)
def test_slim_keeps_a_nan_in_its_pixel(case):
    assert runs_unaided(case, "slim")
    operands = make_operands(case)
    operands["x"][0, 0, 0, 0, -1] = operands["x"][-1, -1, -1, -1, 0] = np.nan
    check(case, operands)


@pytest.mark.parametrize("family", [None, "sm75"])
@pytest.mark.parametrize("mean", [0, 500])
@pytest.mark.parametrize("index", range(len(NORMS)))
def test_a_stem_gathers_a_norm(index, mean, family, monkeypatch):
    if family:
        hold_to(family, monkeypatch)
    assert runs_unaided(NORMS[index], "sm80_stem")
    operands = make_operands(NORMS[index])
    operands["bias"] += mean
    check(NORMS[index], operands)
