"""A model with norms passes when it is right, and fails at the norm when that is wrong."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxfuse
from onnxfuse.ops.schema import Input
from tests.support.norm_graphs import BLOCKS, SPELLINGS, between_convs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def swap_two_scales(model, node):
    (tensor,) = (t for t in model.graph.initializer if t.name == node.input[Input.NORM_SCALE])
    values = numpy_helper.to_array(tensor)[np.r_[1, 0, 2 : tensor.dims[0]]]
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def optimized(body, **weights):
    return onnxfuse.optimize(between_convs(body, **weights), precision="fp16").model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", ["scales", "epsilon", "groups"])
def test_a_fault_in_a_norm_is_found(fault, device):
    body = SPELLINGS["torch"][0]
    model = between_convs(body)
    if fault == "scales":
        wrong = optimized(body)
        swap_two_scales(wrong, wrong.graph.node[0])
    elif fault == "epsilon":
        wrong = optimized(body.replace("epsilon=0.01", "epsilon=0.5"))
    else:
        wrong = optimized(body, grouped=[0, 6, -1], ones=[1.0] * 6, zeros=[0.0] * 6)
    result = onnxfuse.verify(model, wrong, device=device, layers=True)
    assert result.status == "failed", str(result)
    assert result.layers.first_divergence.tensor == "y"


@pytest.mark.parametrize("device", DEVICES)
def test_a_right_norm_passes(device):
    model = between_convs(*BLOCKS["residual after"])
    fused = onnxfuse.optimize(model, precision="fp16").model
    result = onnxfuse.verify(model, fused, device=device, layers=True)
    assert result.passed, str(result)
    assert result.layers.compared >= 4
    assert result.layers.first_divergence is None
