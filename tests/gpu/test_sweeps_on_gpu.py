"""Resizes and pools match ONNX Runtime's CPU kernels at ties and edges, and sums repeat."""

import numpy as np
import pytest

from onnxfuse.pipeline import optimize
from onnxfuse.runtime import native
from tests.native.harness import open_session
from tests.support.graphs import assert_close, build, feeds, run
from tests.support.sums import SUMS, session_with_rewrites, summed_conv
from tests.support.sweeps import SWEEPS, check_sweep

pytestmark = pytest.mark.gpu

KERNELS = {
    "resize_1d": {"resize_nearest", "resize_bilinear"},
    "resize_2d": {"resize_nearest", "resize_bilinear"},
    "scales": {"resize_double", "resize_nearest", "resize_bilinear"},
    "scales_at_opset_10": {"resize_double", "resize_nearest", "resize_bilinear"},
    "pools": {"pool_2x2", "pool_3x3", "pool_5x5", "pool_general"},
    "pools_before_opset_19": {"pool_2x2", "pool_3x3", "pool_general"},
}


@pytest.mark.parametrize("name", SWEEPS)
def test_every_small_geometry(name):
    with native.trace() as launches:
        for sweep in SWEEPS[name]():
            check_sweep(sweep, "cuda")
    assert {launch.provider for launch in launches} == {"cuda"}
    assert {launch.kernel for launch in launches} >= KERNELS[name]


@pytest.mark.parametrize("name", SUMS)
def test_sum_repeats_bit_for_bit(name):
    model, inputs = summed_conv(name, side=96)
    session = session_with_rewrites(optimize(model, precision="fp32").model, "cuda")
    with native.trace() as launches:
        first = session.run(None, inputs)
    assert {launch.provider for launch in launches} == {"cuda"}
    # ONNX Runtime's CPU sum of 36,864 terms is itself this far from the exact one.
    assert_close(first, run(model, inputs), 1e-3)
    for _ in range(30):
        np.testing.assert_array_equal(session.run(None, inputs)[0], first[0])


def test_computed_reshape_takes_an_empty_batch():
    body = """c = Conv(x, w) s = Shape<start=2>(c) area = ReduceProd(s)
        target = Concat<axis=0>(kept, area) r = Reshape(c, target) y = Transpose<perm=[0,2,1]>(r)"""
    model = build(body, "float[n,4,h,v] x", "float[?,?,?] y", w=(8, 4, 1, 1), kept=[0, 8])
    session = open_session(optimize(model, precision="fp32").model, "cuda")
    for batch in (2, 0):
        inputs = feeds(model, {"n": batch, "h": 3, "v": 5})
        with native.trace() as launches:
            assert_close(session.run(None, inputs), run(model, inputs), 1e-5)
        assert {launch.provider for launch in launches} == {"cuda"}
