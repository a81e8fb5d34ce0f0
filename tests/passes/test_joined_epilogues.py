"""The convs that make a Concat share the elementwise ops after it."""

import numpy as np
import pytest

from tests.support.graphs import check, ops
from tests.support.joined_graphs import ENDINGS, NORM, SIZES, mixed_convs

SHARED_NORM = f"{NORM} r = Relu (m) g = GlobalMaxPool (r) s = Add (r, g)"


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("widths", [(8, 16), (5, 6)])
@pytest.mark.parametrize("ending", ENDINGS)
def test_no_pass_is_left(ending, widths, precision):
    result = check(mixed_convs(ENDINGS[ending], widths), SIZES, precision=precision)
    assert ops(result)["Pointwise"] == 0
    assert result.report.fusions["Conv"] == 1


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (mixed_convs(SHARED_NORM, second="k"), {}),
        (mixed_convs(SHARED_NORM, outputs=", float[?,?,?,?] d"), {}),
        (mixed_convs(SHARED_NORM, outputs=", float[?,?,?,?] joined"), {}),
        (mixed_convs(SHARED_NORM), {"precision": "fp16", "keep_fp32": ["e"]}),
        (mixed_convs(SHARED_NORM, gamma=np.full(24, 1e-7, np.float32)), {"precision": "fp16"}),
    ],
    ids=["activated part", "shared part", "shared whole", "kept", "tiny scale"],
)
def test_the_pass_stays(model, options):
    shared = ops(check(mixed_convs(SHARED_NORM), SIZES))["Pointwise"]
    assert ops(check(model, SIZES, **options))["Pointwise"] == shared + 1


def test_a_mask_with_one_channel_is_not_sliced():
    ending = "g = Conv (t, one) h = Sigmoid (g) s = Mul (joined, h)"
    assert ops(check(mixed_convs(ending, one=(1, 24, 1, 1)), SIZES))["Pointwise"] == 1
