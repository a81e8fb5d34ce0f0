"""Every op through the library's CPU kernels."""

import numpy as np
import pytest

from tests.native import scenarios
from tests.native.cases import GROUPS, make_cases
from tests.native.harness import DTYPES, check_cases


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", GROUPS)
def test_op_matches_its_reference(group, dtype):
    check_cases(make_cases(group, DTYPES[dtype]), "cpu")


def test_unaligned_tensors():
    check_cases(make_cases("conv_geometry", np.float16), "cpu", offset=1)


def test_weights_may_come_from_the_kernel_ahead():
    scenarios.check_computed_weights(np.float32, "cpu")


def test_z_may_broadcast_differently_on_each_run():
    scenarios.check_changing_shapes(np.float16, "cpu")


@pytest.mark.parametrize("precision", scenarios.OPERAND_ERROR)
def test_conformance_cases(precision):
    scenarios.check_conformance(precision, "cpu")
