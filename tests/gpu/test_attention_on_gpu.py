"""FusedAttention through the CUDA provider, between margins of poisoned memory."""

import numpy as np
import pytest

from tests.native.attention_cases import attention_cases, check_attention
from tests.native.harness import DTYPES, run_cases

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_kernel_matches_float64(dtype, large):
    cases = attention_cases(DTYPES[dtype], large)
    assert check_attention(cases, "cuda") == [[case.gpu_kernel] for case in cases]


def test_unaligned_tensors():
    kernels = check_attention(attention_cases(np.float16), "cuda", offset=1)
    assert {name for (name,) in kernels} == {"attention_general", "empty"}


def test_results_repeat():
    cases = attention_cases(np.float16, True)
    first, second = ([y.tobytes() for (y,), _ in run_cases(cases, "cuda")] for _ in range(2))
    assert first == second
