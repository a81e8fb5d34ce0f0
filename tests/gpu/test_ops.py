"""Every op through ONNX Runtime's CUDA provider, between margins of poisoned memory."""

from dataclasses import replace

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.native import scenarios
from tests.native.cases import GROUPS, make_cases
from tests.native.harness import DTYPES, Case, build_model, check_cases, open_session
from tests.native.test_function_bodies import SPELLED_BY_OPSET, check_bodies
from tests.support.families import hold_to

pytestmark = pytest.mark.gpu

# The kernels that each group of cases must reach between them.
KERNELS = {
    "pointwise": {"pointwise"},
    "gate": {"pointwise_gated", "pointwise_gated_scalar"},
    "unweighted_ranges": {
        *("pointwise", "pointwise_gated", "pointwise_gated_scalar", "channel_copy"),
        *("pool_2x2", "pool_3x3", "pool_5x5", "pool_general"),
    },
    "resampling": {
        *("pool_2x2", "pool_2x2_prepared", "pointwise", "channel_copy"),
        *("resize_double", "resize_nearest", "resize_bilinear", "resize_trilinear"),
        *("resize_nearest_add", "resize_bilinear_add", "resize_trilinear_add"),
    },
    "layer_norm": {
        "layer_norm_2",
        "layer_norm_3",
        "layer_norm_4",
        "layer_norm_8",
        "layer_norm_general",
    },
    "pool": {"pool_2x2", "pool_3x3", "pool_5x5", "pool_general"},
    "global_pool": {"global_pool"},
    "channels": {"channel_copy"},
    "gather": {"channel_gather"},
    "resize": {"resize_double", "resize_nearest", "resize_bilinear", "resize_trilinear"},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", GROUPS)
def test_op_matches_its_reference(group, dtype):
    cases = make_cases(group, DTYPES[dtype])
    # A node that copies its destination does so first.
    kernels = [launches[-1].kernel for launches in check_cases(cases, "cuda")]
    for case, kernel in zip(cases, kernels, strict=True):
        assert case.gpu_kernel in (None, kernel), case
    assert set(kernels) >= KERNELS.get(group, set())
    if group == "global_pool" and native.info().device.capability == 90:
        assert "global_pool_cluster" in kernels


@pytest.mark.parametrize("family", ["sm75", "sm80", "sm86"])
@pytest.mark.parametrize("group", SPELLED_BY_OPSET)
def test_op_within_an_earlier_gpus_limits(group, family, monkeypatch):
    hold_to(family, monkeypatch)
    check_cases(make_cases(group, np.float16), "cuda")


@pytest.mark.parametrize("group", SPELLED_BY_OPSET)
def test_body_on_the_cuda_provider(group):
    check_bodies(group, "f16", 18, "cuda")


@pytest.mark.parametrize("group", GROUPS)
def test_unaligned_tensors(group):
    cases = [replace(case, constant=()) for case in make_cases(group, np.float16)]
    check_cases(cases, "cuda", offset=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_may_be_inputs(dtype):
    cases = [replace(case, constant=()) for case in make_cases("conv_geometry", DTYPES[dtype])]
    for (launch,) in check_cases(cases, "cuda"):
        assert "constant=1" not in launch.problem


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_may_come_from_the_kernel_ahead(dtype):
    scenarios.check_computed_weights(DTYPES[dtype], "cuda")


@pytest.mark.parametrize("dtype", DTYPES)
def test_z_may_broadcast_differently_on_each_run(dtype):
    scenarios.check_changing_shapes(DTYPES[dtype], "cuda")


@pytest.mark.parametrize("precision", scenarios.OPERAND_ERROR)
def test_conformance_cases(precision):
    scenarios.check_conformance(precision, "cuda")


def test_an_output_of_two_to_the_31_elements_is_refused_and_the_session_lives_on():
    x, z = np.ones((1 << 16, 1, 1), np.float16), np.ones((1, 1 << 15, 1), np.float16)
    model, feeds = build_model([Case("Pointwise", [x, None, None, z])])
    session = open_session(model, "cuda")
    with pytest.raises(Exception, match=r"2147483648 elements.*use a smaller batch"):
        session.run(None, feeds)
    (y,) = session.run(None, {name: values[:2, :3] for name, values in feeds.items()})
    np.testing.assert_array_equal(y, np.full((2, 3, 1), 2, np.float16), strict=True)


def test_a_timed_trace_gives_each_launch_a_duration():
    model, feeds = build_model(make_cases("channels", np.float16)[:3])
    session = open_session(model, "cuda")
    with native.trace(timed=True) as launches:
        session.run(None, feeds)
    assert [launch.microseconds > 0 for launch in launches] == [True] * 3
