"""The pipelined GEMM's halos, phases and norms, at the sizes where their schedules change."""

import pytest

from onnxfuse.runtime import native
from tests.gpu.test_kernels import check
from tests.support.conv_cases import Case, make_operands
from tests.support.families import hold_to

pytestmark = pytest.mark.gpu

EACH_SAMPLE, ALL_SAMPLES = 0b01110, 0b01111

# With the feed that must be among the kernels which run it whole.
CASES = [
    ("halo", Case(3, (19, 23), 40, 72, 3)),
    ("halo", Case(2, (12, 70), 64, 40, (3, 5), pad=(0, 1), end_pad=(1, 0), dilation=(2, 1))),
    ("halo", Case(2, (5, 6, 7), 72, 40, 3, pad=1, residual="Add", activation2="Relu")),
    ("halo", Case(2, (7, 5, 41), 32, 32, (3, 2, 3), pad=(1, 0, 0), dilation=(2, 1, 1))),
    ("halo", Case(3, (17, 19), 32, 40, 3, pad=1, residual="Add", broadcast=EACH_SAMPLE)),
    ("halo", Case(2, (19, 21), 32, 96, 3, shuffle=2)),
    ("halo", Case(3, (21, 37), 40, 72, 3, norm=4)),
    ("halo", Case(2, (34, 30), 32, 64, (3, 8), norm=1, residual="Add", broadcast=ALL_SAMPLES)),
    ("halo", Case(2, (5, 9, 11), 32, 48, 3, pad=1, groups=2, norm=8)),
    ("gather", Case(2, (9, 11), 72, 72, 3, 2, 1, 0, transposed=True, norm=1)),
    ("gather", Case(2, (9, 11), 64, 72, 3, 2, 1, transposed=True, norm=8)),
    ("gather", Case(2, (3, 4, 5), 64, 40, (3, 5, 4), (2, 3, 3), 1, transposed=True)),
    ("gather", Case(2, (31,), 136, 72, 7, 5, 1, transposed=True, activation="Snake")),
    ("pointwise", Case(5, (3, 7), 72, 40, residual="Add", broadcast=EACH_SAMPLE)),
    ("prologue", Case(3, (11, 13), 72, 136, input_norm=True, input_activation="Relu")),
]


@pytest.mark.parametrize("family", ["sm75", "sm86"])
@pytest.mark.parametrize(("feed", "case"), CASES, ids=range(len(CASES)))
def test_a_feed_takes_the_problem_as_it_is(feed, case, family, monkeypatch):
    hold_to(family, monkeypatch)
    whole = [kernel for kernel in native.kernels(case.text) if not kernel.prepares_input]
    assert [kernel for kernel in whole if kernel.name.endswith(feed)]
    check(case)


@pytest.mark.parametrize("case", [case for _, case in CASES if case.norm], ids=str)
def test_unused_rows_do_not_spoil_a_norm_with_a_large_mean(case):
    operands = make_operands(case)
    operands["bias"] += 500
    check(case, operands)


@pytest.mark.parametrize(
    "prologue",
    [
        {"input_gate": True},
        {"input_affine": True, "input_activation": "Relu"},
        {"input_norm": True, "input_activation": "Clip:-0.5:1.5"},
    ],
    ids=["gate", "affine", "norm"],
)
def test_the_prologue_in_tf32(prologue, monkeypatch):
    hold_to("sm86", monkeypatch)
    case = Case(3, (9, 11), 76, 72, type="tf32", **prologue)
    assert "sm80_tf32_96x64x16_prologue" in [kernel.name for kernel in native.kernels(case.text)]
    check(case)
