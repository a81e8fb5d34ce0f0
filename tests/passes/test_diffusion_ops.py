"""The ops of ONNX Runtime's diffusion optimizer are fused, and can be verified without a GPU."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse.ops.schema import tensor_origins
from onnxfuse.parity.probes import as_reference
from tests.support.diffusion_graphs import CASES, contrib_model, expected
from tests.support.graphs import USUAL_MODES, assert_close, build, feeds, ops, run

SIZES = {"n": 2, "h": 5, "w": 7}


@pytest.mark.parametrize("case", CASES)
def test_the_reference_computes_what_the_ops_define(case):
    model = contrib_model(case)
    inputs = feeds(model)
    assert_close(run(as_reference(model), inputs), expected(case, model, inputs), 1e-5)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_nothing_is_left_between_the_convs(case, is_open):
    model = contrib_model(case, is_open=is_open)
    result, inputs = onnxfuse.optimize(model), feeds(model, SIZES)
    assert set(ops(result)) <= {"FusedConv", "Reshape", "Unsqueeze"}
    assert ops(result)["FusedConv"] == 2 + ("same" in CASES[case].body)
    for mode in USUAL_MODES:
        assert_close(run(result.model, inputs, *mode), expected(case, model, inputs), 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_float16_model_with_float32_scales_is_verified(device):
    model = contrib_model("skip with its sum", dtype=np.float16)
    result = onnxfuse.optimize(model)
    assert set(ops(result)) == {"FusedConv"}
    verification = onnxfuse.verify(model, result.model, device=device, layers=True)
    assert verification.passed, str(verification)
    assert verification.layers.compared >= 2
    assert bool(verification.kernels) == (device == "cuda")


def test_channels_last_tensors_keep_their_origins():
    origins = tensor_origins(onnxfuse.optimize(contrib_model("swish")).model).values()
    assert {(origin.name, origin.channels_last) for origin in origins} >= {("a", False)}


def test_a_conv_with_fed_weights_is_reported():
    model = contrib_model("swish", fed="second")
    (left,) = onnxfuse.optimize(model).report.unfused_convs
    assert left.reason == "its weights are not constant"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["attention", "packed attention", "feed forward"])
def test_the_region_resumes_after_an_op_that_stays(case, device):
    model = contrib_model(case, dtype=np.float16)
    del model.opset_import[1]  # As ONNX Runtime's optimizer leaves it.
    result = onnxfuse.optimize(model)
    assert result.report.blocks["norm applied by the convolution that reads it"] == 1
    assert not ops(result).keys() & {"Transpose", "BiasAdd", "SkipLayerNormalization"}
    verification = onnxfuse.verify(model, result.model, device=device)
    assert verification.passed, str(verification)


def test_a_transpose_that_is_left_only_for_its_shape_goes():
    body = (
        "a = com.microsoft.NhwcConv(x, w) t = Transpose<perm=[0,3,1,2]>(a) sizes = Shape(t)"
        " y = com.microsoft.NhwcConv(a, w)"
    )
    model = build(body, "float[n,h,w,8] x", "float[?,?,?,?] y, int64[4] sizes", w=(8, 1, 1, 8))
    model.opset_import.add(domain="com.microsoft", version=1)
    result = onnxfuse.optimize(model)
    assert "Transpose" not in ops(result)
    assert run(result.model, feeds(model, SIZES))[1].tolist() == [2, 8, 5, 7]


def test_a_resize_between_transposes_is_folded_into_its_conv():
    body = (
        "a = com.microsoft.NhwcConv(x, w) t = Transpose<perm=[0,3,1,2]>(a)"
        ' r = Resize<mode="nearest">(t, , scales) b = Transpose<perm=[0,2,3,1]>(r)'
        " y = com.microsoft.NhwcConv<pads=[1,1,1,1]>(b, w)"
    )
    model = build(body, "float[2,5,7,64] x", w=(64, 3, 3, 64), scales=[1.0, 1.0, 2.0, 2.0])
    result, inputs = onnxfuse.optimize(model), feeds(model)
    assert ops(result) == {"FusedConv": 1, "FusedConvTranspose": 1}
    assert_close(run(result.model, inputs), run(as_reference(model), inputs), 1e-5)
