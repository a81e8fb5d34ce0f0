"""Hopper's kernel on patches, on shapes that it runs whole."""

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.test_kernels import check
from tests.support.conv_cases import make_operands
from tests.support.conv_shapes_patch import LAYERS, NORMS, SNAKE_EPILOGUE, STACKS

pytestmark = pytest.mark.gpu


def check_whole(case, operands=None, kernel="_patch"):
    """Checks every candidate, after making sure that `kernel` is among those that need no pass."""
    if native.info().device.capability == 90:
        assert [
            entry
            for entry in native.candidates(case.text)
            if kernel in entry.name and not entry.prepares_input and not entry.finishes_output
        ], case.text
    check(case, operands)


@pytest.mark.parametrize("case", [*LAYERS, *NORMS], ids=str)
def test_float16(case):
    check_whole(case)


@pytest.mark.parametrize("case", [c for c in (*LAYERS, *NORMS) if c.filters > 64][::2], ids=str)
def test_bfloat16(case):
    check_whole(case.but(type="bf16"))


@pytest.mark.parametrize("case", NORMS[1:4], ids=str)
def test_moments_of_many_tiles_survive_a_large_mean(case):
    operands = make_operands(case)
    operands["bias"] += 500
    check_whole(case, operands)


@pytest.mark.parametrize("case", [c for c in LAYERS if c.transposed][:3], ids=str)
def test_a_phase_reads_only_its_own_taps(case):
    operands = make_operands(case)
    operands["x"][0, 0, 0, 7, 0], operands["x"][-1, 0, -1, -1, -1] = np.inf, np.nan
    check_whole(case, operands)


def test_the_other_hopper_kernel_has_snake_in_its_epilogue():
    check_whole(SNAKE_EPILOGUE, kernel="_halo")


@pytest.mark.parametrize("case", STACKS, ids=str)
def test_stacked_taps(case):
    check_whole(case, kernel="_stacked")
