"""Every op through the library's CPU kernels."""

import numpy as np
import pytest

from tests.native.cases import GROUPS, make_cases
from tests.native.harness import DTYPES, check_cases


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", GROUPS)
def test_op_matches_its_reference(group, dtype):
    check_cases(make_cases(group, DTYPES[dtype]), "cpu")


def test_unaligned_tensors():
    check_cases(make_cases("conv_geometry", np.float16), "cpu", offset=1)
