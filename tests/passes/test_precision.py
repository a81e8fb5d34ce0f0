"""Precision conversion keeps the interface, and keeps wide what would not survive narrowing."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxfuse.errors import InputError
from onnxfuse.ops.schema import PRECISIONS, Input
from onnxfuse.pipeline import convert_precision, optimize
from tests.support.graphs import (
    X,
    assert_close,
    attributes,
    batch_norm,
    build,
    check,
    feeds,
    initializer,
    nodes,
    ops,
    run,
)

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
W, V = (8, 4, 1, 1), (8, 8, 1, 1)
CHAIN = (
    "c = Conv(x, w) n = BatchNormalization(c, gamma, beta, mean, var) r = Relu(n) y = Conv(r, v)"
)
HALF = {"inputs": "float16[2,4,5,7] x", "outputs": "float16[?,?,?,?] y", "dtype": np.float16}


def weight_types(result):
    weights = (conv.input[Input.W] for conv in nodes(result, "FusedConv"))
    return [initializer(result.model, name).dtype.name for name in weights]


def result_types(result, op):
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    return {types[node.output[0]] for node in nodes(result, op)}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("half", [False, True])
def test_interface_is_kept(precision, half):
    model = build(CHAIN, w=W, v=V, **batch_norm(8), **(HALF if half else {}))
    result = check(
        model, precision=precision, tolerance=2**-7 if half and precision != "bf16" else None
    )
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output
    kept = "float16" if half else "float32"
    wanted = {"keep": kept, "fp16": "float16", "bf16": "bfloat16"}.get(precision, "float32")
    assert weight_types(result) == [wanted] * 2
    maths = {attributes(conv).get("math") for conv in nodes(result, "FusedConv")}
    assert maths == {"fp32" if precision == "fp32" else None}


def test_widening_does_not_round_the_folded_weights():
    model = build(CHAIN, w=W, v=V, **batch_norm(8), **HALF)
    result = optimize(model, precision="fp32")
    w, gamma, var = (initializer(model, name).astype(np.float64) for name in ("w", "gamma", "var"))
    folded = initializer(result.model, nodes(result, "FusedConv")[0].input[Input.W])
    exact = w.reshape(8, 4) * (gamma / np.sqrt(var + 1e-5))[:, None]
    np.testing.assert_allclose(folded.reshape(8, 4), exact, rtol=2**-23)


def test_bfloat16_model_is_optimized_quietly(capfd):
    inputs, outputs = "bfloat16[2,4,5,7] x", "bfloat16[?,?,?,?] y"
    weights = {"w": W, "v": V, **batch_norm(8)}
    result = optimize(build(CHAIN, inputs, outputs, 22, dtype=ml_dtypes.bfloat16, **weights))
    assert weight_types(result) == ["bfloat16"] * 2
    assert capfd.readouterr() == ("", "")


def test_neither_end_needs_a_cast():
    result = check(build(CHAIN, w=W, v=V, **batch_norm(8)), precision="FP16")
    assert ops(result) == {"FusedConv": 2}


@pytest.mark.parametrize("opset", [11, 18])
def test_resize_scales_stay_float32(opset):
    body = 'c = Conv(x, w) y = Resize<mode="cubic">(c, roi, scales)'
    model = build(body, opset=opset, w=W, roi=np.zeros(0, np.float32), scales=[1.0, 1.0, 2.0, 2.0])
    result = check(model, precision="fp16")
    assert initializer(result.model, "scales").dtype == np.float32


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("p = Pow(c, two) s = ReduceSum(p, axes) r = Sqrt(s) n = Div(c, r)", "ReduceSum"),
        ("p = Mul(c, c) s = ReduceMean(p, axes) r = Sqrt(s) n = Div(c, r)", "Mul"),
        ("r = ReduceL2(c, axes) n = Div(c, r)", "ReduceL2"),
        ("n = LpNormalization<axis=1>(c)", "LpNormalization"),
    ],
)
def test_sums_of_squares_stay_float32(body, op):
    model = build(
        f"c = Conv(x, w) {body} y = Conv(n, v)", w=W, v=V, two=2.0, axes=[1], **batch_norm(8)
    )
    result = check(model, inputs={"x": feeds(model)["x"] * 300}, precision="fp16")
    assert result_types(result, op) == {FLOAT}
    assert weight_types(result) == ["float16"] * 2


def test_wide_result_is_not_narrowed_to_be_joined():
    body = "c = Conv(x, w) e = Exp(c) p = Slice(c, zero, two, one) y = Concat<axis=1>(e, p)"
    model = build(body, w=np.ones(W, np.float32), zero=[0], one=[1], two=[2])
    result = check(model, inputs={"x": np.full((2, 4, 5, 7), 4, np.float32)}, precision="fp16")
    assert result_types(result, "Exp") == {FLOAT}


def test_large_variance_is_folded_before_narrowing():
    statistics = batch_norm(8) | {"var": [1e8] * 8}
    weights = np.full(W, 1e4, np.float32)
    result = check(build(CHAIN, w=weights, v=V, **statistics), precision="fp16")
    assert weight_types(result) == ["float16"] * 2


@pytest.mark.parametrize(("scale", "kept"), [(2e4, False), (1e5, True), (1e-7, True)])
def test_weights_out_of_range_are_kept_wide_and_never_clamped(scale, kept):
    result = optimize(build("y = Conv(x, w)", w=np.full(W, scale, np.float32)), precision="fp16")
    (conv,) = nodes(result, "FusedConv")
    assert weight_types(result) == ["float32" if kept else "float16"]
    np.testing.assert_allclose(initializer(result.model, conv.input[Input.W]), scale, rtol=2**-11)
    assert ["out of range for float16" in item.reason for item in result.report.kept_wide] == [
        True
    ] * kept


def test_scale_that_would_overflow_float16_weights_is_applied_to_the_result():
    model = build("c = Conv(x, w) y = Mul(c, s)", w=np.full(W, 1000, np.float16), s=1000.0, **HALF)
    result = check(model, inputs={"x": np.full((2, 4, 5, 7), 2**-10, np.float16)}, tolerance=2**-9)
    assert nodes(result, "FusedConv")[0].input[Input.SCALE]


def test_tiny_layer_scale_does_not_keep_the_conv_wide():
    body = "a = Conv(x, w) c = Conv(a, v) m = Mul(c, s) y = Add(a, m)"
    result = check(build(body, w=W, v=V, s=1e-6), precision="fp16")
    assert weight_types(result) == ["float16"] * 2


def test_stem_takes_the_input_cast_of_a_converted_model():
    body = "h = Cast<to=10>(x) c = Conv(h, w) y = Cast<to=1>(c)"
    result = check(build(body, w=W, dtype=np.float16), tolerance=2**-9)
    assert nodes(result, "FusedConv")[0].input[Input.X] == "x"


def test_channels_last_stem_reads_float32():
    body = "t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w)"
    result = check(build(body, "float[2,5,7,3] x", w=(8, 3, 3, 3)), precision="fp16")
    assert nodes(result, "FusedConv")[0].input[Input.X] == "x"


@pytest.mark.parametrize("pattern", ["c", "n", "[rq]"])
def test_keep_fp32_names_any_node_of_a_chain(pattern):
    result = check(build(CHAIN, w=W, v=V, **batch_norm(8)), precision="fp16", keep_fp32=[pattern])
    assert weight_types(result) == ["float32", "float16"]
    assert [item.reason for item in result.report.kept_wide] == ["it matches a keep-fp32 pattern"]


def test_keep_fp32_takes_the_name_that_the_report_gives():
    model = build(CHAIN, w=W, v=V, **batch_norm(8))
    name = nodes(optimize(model), "FusedConv")[0].name
    assert weight_types(optimize(model, precision="fp16", keep_fp32=[name])) == [
        "float32",
        "float16",
    ]


def test_keep_fp32_pattern_must_match():
    with pytest.raises(InputError, match=r"'head\*' matches no node"):
        optimize(build("y = Conv(x, w)", w=W), precision="fp16", keep_fp32=["head*"])


def test_op_without_a_bfloat16_kernel_stays_float32():
    model = build("c = Conv(x, w) e = Erf(c) y = Conv(e, v)", opset=11, w=W, v=V)
    result = check(model, precision="bf16")
    assert result_types(result, "Erf") == {FLOAT}
    assert result.report.notes == ["the opset was raised from 11 to 13"]


def test_shape_arithmetic_in_floats_stays_float32():
    body = "c = Conv(x, w) s = Shape(c) f = Cast<to=1>(s) m = Mul(f, k) y = Cast<to=7>(m)"
    model = build(body, "float[1,4,1,w] x", "int64[4] y", w=W, k=1.0)
    inputs = feeds(model, {"w": 2049})
    assert run(optimize(model, precision="fp16").model, inputs)[0].tolist() == [1, 8, 1, 2049]


def test_unfused_conversion_has_standard_ops_only():
    model = build(CHAIN, X, w=W, v=V, **batch_norm(8))
    converted = convert_precision(model, "fp16")
    assert {node.domain for node in converted.graph.node} == {""}
    assert FLOAT16 in {tensor.data_type for tensor in converted.graph.initializer}
    assert_close(run(converted, feeds(model)), run(model, feeds(model)), 2**-7)


def test_unknown_precision_is_refused():
    with pytest.raises(InputError, match="'int4' is not one of keep, fp32"):
        optimize(build("y = Conv(x, w)", w=W), precision="int4")
