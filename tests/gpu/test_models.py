"""Whole models on the GPU, against the original in true float32.

To include the published models, set ONNXFUSE_GPU_MODELS to the folder that holds their files.
"""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import onnxfuse
from onnxfuse.harness.textures import printed_page
from onnxfuse.ops import schema
from sample_models.generate import BUILDERS
from tests.support.faults import shift_one_bias

pytestmark = pytest.mark.gpu

PUBLISHED = {
    "yolov8n.onnx": ("images", [(1, 3, 320, 320), (2, 3, 160, 256)]),
    "ch_PP-OCRv4_det_infer.onnx": ("x", [(1, 3, 256, 320), (2, 3, 128, 192)]),
    "ch_PP-OCRv4_rec_infer.onnx": ("x", [(1, 3, 48, 320), (3, 3, 48, 160)]),
    "ch_ppocr_mobile_v2.0_cls_infer.onnx": ("x", [(1, 3, 48, 192), (4, 3, 48, 96)]),
}


def assert_passes_on_the_gpu(result, fused):
    assert result.passed, f"{result}\nkernels: {result.kernels}"
    assert result.cpu_nodes == ()
    fused_nodes = [node.name for node in fused.graph.node if node.domain == schema.DOMAIN]
    assert sorted(result.gpu_nodes) == sorted(fused_nodes) != []


@pytest.fixture(scope="module")
def verified(sample, fused_sample):
    @functools.cache
    def check(name, precision):
        fused = fused_sample(name, precision)
        return onnxfuse.verify(sample(name), fused, device="cuda", layers=True)

    return check


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32", "fp32"])
@pytest.mark.parametrize("name", BUILDERS)
def test_sample_model_has_parity(verified, fused_sample, name, precision):
    result = verified(name, precision)
    assert_passes_on_the_gpu(result, fused_sample(name, precision))
    assert result.precision == precision
    assert result.layers.first_divergence is None, str(result)


@pytest.mark.parametrize("name", BUILDERS)
def test_sample_model_avoids_the_general_kernel(verified, name):
    kernels = verified(name, "fp16").kernels
    assert kernels
    assert [kernel for kernel in kernels if kernel.startswith("direct")] == []


@pytest.mark.parametrize("name", BUILDERS)
def test_sample_model_has_parity_at_a_size_of_many_tiles(sample, fused_sample, name):
    fused = fused_sample(name, "fp16")
    result = onnxfuse.verify(sample(name), fused, shapes={"image": (5, 3, 208, 144)}, device="cuda")
    assert_passes_on_the_gpu(result, fused)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_planted_fault_is_caught_on_the_gpu(sample, fused_sample, precision):
    broken, node = shift_one_bias(fused_sample("resnet", precision))
    result = onnxfuse.verify(sample("resnet"), broken, device="cuda", layers=True)
    assert result.status == "failed", str(result)
    assert result.kernels
    assert result.layers.first_divergence.node == node


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("file_name", PUBLISHED)
def test_published_model_has_parity_at_two_sizes(file_name, precision):
    if "ONNXFUSE_GPU_MODELS" not in os.environ:
        pytest.skip("set ONNXFUSE_GPU_MODELS to a folder of published models")
    path = Path(os.environ["ONNXFUSE_GPU_MODELS"], file_name)
    fused = onnxfuse.optimize(path, precision=precision).model
    name, shapes = PUBLISHED[file_name]
    for shape in shapes:
        inputs = {name: printed_page(np.random.default_rng(0), shape)}
        result = onnxfuse.verify(path, fused, inputs=inputs, device="cuda")
        if not result.passed:
            result = onnxfuse.verify(path, fused, inputs=inputs, device="cuda", layers=True)
        assert_passes_on_the_gpu(result, fused)
