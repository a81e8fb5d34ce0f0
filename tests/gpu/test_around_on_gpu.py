"""What the optimizer folds around a convolution runs on the GPU's kernels, with parity."""

import pytest

import onnxfuse
from tests.gpu.test_models import assert_passes_on_the_gpu
from tests.support.around_graphs import MODELS, SIZES
from tests.support.graphs import feeds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("name", MODELS)
def test_parity(name, precision):
    model = MODELS[name]()
    fused = onnxfuse.optimize(model, precision=precision).model
    result = onnxfuse.verify(model, fused, inputs=feeds(model, SIZES), device="cuda")
    assert_passes_on_the_gpu(result, fused)
