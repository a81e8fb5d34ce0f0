"""A quantized model passes however far its roundings grow, and fails for one wrong layer."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse.ir.graph import Graph
from onnxfuse.ops import schema
from onnxfuse.ops.schema import QuantizedInput
from tests.support.graphs import feeds, run
from tests.support.quantized_graphs import quantized

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {"n": 1, "h": 12, "w": 10}


def verified(model, optimized, device):
    return onnxfuse.verify(model, optimized, inputs=feeds(model, SIZES), device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("form", "precision"),
    [("symmetric", "int8"), ("operators", "int8"), ("inputs_only", "int8"), ("default", "fp16")],
)
def test_a_model_that_amplifies_its_roundings_passes(form, precision, device):
    model = quantized("deep", form)
    optimized, inputs = onnxfuse.optimize(model, precision=precision).model, feeds(model, SIZES)
    parity = verified(model, optimized, device)
    assert parity.passed, str(parity)
    assert len(parity.quantized) >= 10
    assert "Quantized tensors: " in str(parity)
    assert any("_i8_" in k for k in parity.kernels) == (device == "cuda" and precision == "int8")
    if form != "inputs_only":
        [found], [wanted] = run(optimized, inputs), run(model, inputs)
        assert np.linalg.norm(found - wanted) > np.linalg.norm(wanted) / 3


def _regrid(name, factor=1.0, shift=0):
    def fault(graph, inputs, attrs):
        attrs[name] = [attrs[name][0] * factor, attrs[name][1] + shift]

    return fault


def _one_filters_scale(graph, inputs, attrs):
    scale = inputs[QuantizedInput.W_SCALE].array.copy()
    scale[5] *= 1.25
    inputs[QuantizedInput.W_SCALE] = graph.constant("scale", scale)


def _padding_of_byte_zero(graph, inputs, attrs):
    del attrs["pad_value"]
    inputs[QuantizedInput.BORDER_B] = None


def _no_residual(graph, inputs, attrs):
    del attrs["residual_grid"]
    inputs[QuantizedInput.Z] = None


# Each with the attribute that a layer needs for it.
FAULTS = {
    "scale": ("output_grid", _regrid("output_grid", factor=1.05)),
    "one filter's scale": ("output_grid", _one_filters_scale),
    "zero point": ("output_grid", _regrid("output_grid", shift=1)),
    "padding": ("pad_value", _padding_of_byte_zero),
    "residual": ("residual_grid", _no_residual),
    "residual's scale": ("residual_grid", _regrid("residual_grid", factor=1.5)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_one_layer_fails_and_is_found(name, device, monkeypatch):
    (needed, fault), add, seen = FAULTS[name], Graph.add, []

    def planted(graph, op, inputs, outputs, attrs=None, replaces=()):
        if op == schema.QUANTIZED_CONV and needed in attrs:
            seen.append(outputs[0])
            if len(seen) == 7:
                fault(graph, inputs, attrs)
        return add(graph, op, inputs, outputs, attrs, replaces)

    model = quantized("deep", "default")
    with monkeypatch.context() as patch:
        patch.setattr(Graph, "add", planted)
        optimized = onnxfuse.optimize(model, precision="int8", block_fusion=False).model
    parity = verified(model, optimized, device)
    assert parity.status == "failed", str(parity)
    [wrong] = (tensor.name for tensor in parity.quantized if tensor.verdict == "mismatch")
    assert wrong.partition("_")[0] == seen[6].origin.name.partition("_")[0]
    assert parity.reason.startswith(f"quantized tensor {wrong!r}")
