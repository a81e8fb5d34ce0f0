"""A quantized model passes however far its roundings grow, and fails for one wrong layer."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse.ir.graph import Graph
from onnxfuse.ops import schema
from onnxfuse.ops.schema import QuantizedInput
from onnxfuse.parity import check, layers
from tests.support.graphs import build, feeds, run
from tests.support.quantized_graphs import quantized, through_quantizer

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


def test_large_tensors_are_followed_in_turns_and_huge_ones_are_not(monkeypatch):
    model = quantized("deep", "default")
    optimized = onnxfuse.optimize(model, precision="int8").model
    at_once = verified(model, optimized, "cpu")
    monkeypatch.setattr(layers, "_ELEMENTS_IN_A_RUN", 20_000)
    in_turns = verified(model, optimized, "cpu")
    assert (in_turns.quantized, in_turns.outputs) == (at_once.quantized, at_once.outputs)
    monkeypatch.setattr(check, "_MOST_FOLLOWED", 20_000)
    unfollowed = verified(model, optimized, "cpu")
    assert (unfollowed.status, unfollowed.quantized) == ("not verified", ())
    assert "too large to judge one by one" in str(unfollowed)


def test_a_faint_class_may_be_off_by_its_own_rounding_without_luck_in_the_draws():
    model = through_quantizer(
        build(
            "c = Conv (x, w) y = Conv (c, v)",
            "float[1,16,1,1] x",
            w=(16, 16, 1, 1),
            v=(2000, 16, 1, 1),
        ),
        "default",
    )
    optimized, told = onnxfuse.optimize(model).model, []
    parity = onnxfuse.verify(
        model,
        optimized,
        inputs=feeds(model),
        device="cpu",
        progress=lambda text, *_: told.append(text),
    )
    assert parity.passed, str(parity)
    assert "measuring the rounding, draw 1" in told
    assert "measuring the rounding, draw 8" not in told


def test_a_tensor_is_followed_ahead_of_its_pair_if_the_next_layer_clamps_it():
    body = """a = Conv (x, w) r = Relu (a) n = BatchNormalization (r, b, b, b, var)
        y = Conv (n, v)"""
    weights = {"w": (16, 16, 1, 1), "v": (16, 16, 1, 1), "b": (16,), "var": [0.5] * 16}
    model = through_quantizer(build(body, "float[1,16,6,7] x", **weights), "symmetric")
    parity = verified(model, onnxfuse.optimize(model, precision="fp16").model, "cpu")
    assert parity.passed, str(parity)
    assert "n" in [tensor.name for tensor in parity.quantized]


def test_a_tensor_too_coarse_to_judge_is_named():
    gain = np.array([150, *[1] * 15], np.float32).reshape(16, 1, 1)
    picked = np.eye(16, dtype=np.float32)[1:, :, None, None]
    body = "a = Conv (x, w) wide = Mul (a, gain) rest = Conv (wide, picked) y = Conv (rest, v)"
    weights = {"w": (16, 16, 1, 1), "v": (16, 15, 1, 1), "gain": gain, "picked": picked}
    model = through_quantizer(build(body, "float[1,16,6,7] x", **weights), "default")
    parity = verified(model, onnxfuse.optimize(model, precision="fp16").model, "cpu")
    assert parity.status == "not verified", str(parity)
    assert parity.reason.startswith("quantized tensor 'rest")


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
