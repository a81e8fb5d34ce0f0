"""Merged siblings, resizes and pools on the CUDA provider."""

import numpy as np
import pytest

import onnxfuse
from tests.gpu.test_blocks_on_gpu import run_on_gpu
from tests.support.graphs import TOLERANCE, assert_close, feeds, run
from tests.support.merged_graphs import BOX, MODELS, pooled_branches, random_network

pytestmark = pytest.mark.gpu

# The kernels of the nodes without weights.
KERNELS = {
    "inception": {"pool_3x3"},
    "reversed_inception": {"pool_3x3"},
    "pooled_branches": set(),
    "towers": set(),
    "fusion_layer": {"resize_nearest_add"},
    "bilinear_fusion_layer": {"resize_bilinear_add"},
    "neck": {"resize_double"},
    "bilinear_neck": {"resize_bilinear"},
    "transition": {"pool_2x2_prepared"},
}


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("name", MODELS)
def test_each_node_is_one_launch_and_keeps_its_result(name, precision):
    model = MODELS[name]()
    inputs = feeds(model, {"N": 3, "H": 36, "W": 44})
    fused = onnxfuse.optimize(model, precision=precision).model
    outputs, launches, session = run_on_gpu(fused, inputs)
    assert {launch.kernel for launch in launches if not launch.problem} == KERNELS[name]
    assert_close(outputs, run(model, inputs), TOLERANCE[precision])
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, inputs)[0], outputs[0])


def test_a_late_pool_that_skips_its_padding_keeps_its_result():
    model = pooled_branches(BOX.replace("pad = 1", "pad = 0"))
    inputs = feeds(model, {"N": 3, "H": 120, "W": 136})
    fused = onnxfuse.optimize(model, precision="fp16", shapes={"x": inputs["x"].shape}).model
    outputs, launches, _ = run_on_gpu(fused, inputs)
    assert {launch.kernel for launch in launches if not launch.problem} == {"pool_3x3", "pointwise"}
    assert_close(outputs, run(model, inputs), TOLERANCE["fp16"])


@pytest.mark.parametrize("seed", range(20))
def test_a_random_network_keeps_its_result(seed):
    model = random_network(seed)
    inputs = feeds(model, {"N": 3, "H": 20, "W": 28})
    outputs, _, _ = run_on_gpu(onnxfuse.optimize(model, precision="fp16").model, inputs)
    assert_close(outputs, run(model, inputs), TOLERANCE["fp16"])
