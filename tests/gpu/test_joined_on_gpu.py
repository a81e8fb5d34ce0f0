"""Padded, stacked and joined tensors on the CUDA provider."""

import pytest

import onnxfuse
from tests.gpu.test_models import assert_passes_on_the_gpu
from tests.support.families import hold_to
from tests.support.graphs import feeds
from tests.support.joined_graphs import MODELS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["", "sm86"])
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("name", MODELS)
def test_parity(name, precision, family, monkeypatch):
    hold_to(family, monkeypatch)
    model = MODELS[name]()
    fused = onnxfuse.optimize(model, precision=precision).model
    inputs = feeds(model, {"n": 3, "a": 29, "b": 38, "c": 7})
    result = onnxfuse.verify(model, fused, inputs=inputs, device="cuda")
    assert_passes_on_the_gpu(result, fused)
    assert "direct" not in result.kernels
