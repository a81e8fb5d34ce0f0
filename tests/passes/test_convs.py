"""Every kind of conv becomes its fused form, or is left with a reason."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxfuse.pipeline import optimize
from tests.support.graphs import (
    X,
    assert_close,
    attributes,
    batch_norm,
    build,
    check,
    feeds,
    nodes,
    ops,
    run,
)

SIZES = {"n": 2, "d": 6, "h": 8, "w": 7}


def conv(op, attrs, weight, sizes):
    axes = len(weight) - 2
    declared = ",".join(["n", "4", *map(str, sizes[-axes:])])
    output = f"float[{','.join('?' * len(weight))}] y"
    return build(f"y = {op}<{attrs}>(x, w)", f"float[{declared}] x", output, w=weight)


@pytest.mark.parametrize("sizes", ["dhw", (6, 8, 7)])
@pytest.mark.parametrize(
    ("op", "attrs", "weight"),
    [
        ("Conv", "strides=[2], pads=[2,0]", (6, 4, 3)),
        ("Conv", "dilations=[2,1], pads=[0,1,2,3]", (6, 4, 3, 2)),
        ("Conv", "strides=[1,2,3]", (6, 4, 3, 2, 1)),
        ("Conv", "group=2", (6, 2, 3, 3)),
        ("Conv", "group=4, strides=[2,1]", (4, 1, 5, 5)),
        ("Conv", "group=4", (12, 1, 3, 3)),
        ("Conv", 'auto_pad="VALID"', (6, 4, 3, 3)),
        ("Conv", 'auto_pad="SAME_UPPER"', (6, 4, 2, 2)),
        ("Conv", 'auto_pad="SAME_UPPER", strides=[2,2]', (6, 4, 3, 3)),
        ("Conv", 'auto_pad="SAME_LOWER", strides=[2,3]', (6, 4, 3, 4)),
        ("ConvTranspose", "strides=[4], pads=[2,2]", (4, 6, 8)),
        ("ConvTranspose", "strides=[2,2], output_padding=[1,0], group=2", (4, 3, 3, 2)),
        ("ConvTranspose", "dilations=[1,2,1]", (4, 2, 2, 2, 3)),
        ("ConvTranspose", 'auto_pad="SAME_UPPER", strides=[2,2]', (4, 6, 3, 3)),
        ("ConvTranspose", 'auto_pad="SAME_LOWER", strides=[2,2]', (4, 6, 3, 3)),
    ],
)
def test_geometry(op, attrs, weight, sizes):
    result = check(conv(op, attrs, weight, sizes), SIZES)
    assert ops(result) == {f"Fused{op}": 1}


@pytest.mark.parametrize("size", ["[16,14]", "[17,15]", "[18,16]", "[14,16]"])
def test_transposed_output_shape(size):
    model = conv("ConvTranspose", f"strides=[2,2], output_shape={size}", (4, 6, 3, 3), (8, 7))
    assert ops(check(model, SIZES))["FusedConvTranspose"] == 1


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize(("strides", "sizes"), [("1,1", "hw"), ("2,1", (8, 7))])
def test_same_padding_uses_the_dilated_kernel(strides, sizes, library):
    """ONNX Runtime's CPU Conv rejects this, so ONNX's own evaluator is the reference."""
    attrs = f'auto_pad="SAME_UPPER", dilations=[2,2], strides=[{strides}]'
    model = conv("Conv", attrs, (6, 4, 3, 3), sizes)
    inputs = feeds(model, SIZES)
    explicit = conv(
        "Conv",
        f"pads=[{1 if strides == '2,1' else 2},2,2,2], dilations=[2,2], strides=[{strides}]",
        (6, 4, 3, 3),
        sizes,
    )
    expected = ReferenceEvaluator(explicit).run(None, inputs)
    assert_close(run(optimize(model).model, inputs, library=library), expected, 1e-5)


def test_grouped_transposed_conv_takes_its_batch_norm():
    body = """c = ConvTranspose<group=2, strides=[2,2]>(x, w, b)
        n = BatchNormalization(c, gamma, beta, mean, var) y = Relu(n)"""
    result = check(build(body, w=(4, 3, 2, 2), b=(6,), **batch_norm(6)))
    assert result.report.fusions == {"ConvTranspose+BatchNorm+Relu": 1}


@pytest.mark.parametrize(
    ("pad", "amounts", "attrs", "pads"),
    [
        ("Pad(x, p)", [0, 0, 1, 2, 0, 0, 3, 0], "pads=[1,0,0,1]", [2, 2, 3, 1]),
        ("Pad(x, p, zero)", [0, 0, 1, 1, 0, 0, 1, 1], 'auto_pad="VALID"', [1, 1, 1, 1]),
        ("Pad(x, p)", [0, 0, 1, 0, 0, 0, 0, 0], 'auto_pad="SAME_UPPER"', [2, 1, 1, 1]),
        ("Pad(x, p, , axes)", [1, 2], "group=1", [0, 1, 0, 2]),
        ("Pad(x, p)", [0, 0, -1, 0, 0, 0, 1, 0], "group=1", None),
        ("Pad(x, p)", [1, 0, 1, 0, 0, 0, 1, 0], "group=1", None),
        ("Pad(x, p, one)", [0, 0, 1, 1, 0, 0, 1, 1], "group=1", None),
        ('Pad<mode="reflect">(x, p)', [0, 0, 1, 1, 0, 0, 1, 1], "pads=[0,0,0,0]", [1, 1, 1, 1]),
    ],
)
def test_only_a_pad_of_spatial_axes_by_constants_is_folded(pad, amounts, attrs, pads):
    body = f"padded = {pad} y = Conv<{attrs}>(padded, w)"
    result = check(build(body, w=(6, 4, 3, 3), p=amounts, zero=0.0, one=1.0, axes=[-1]))
    found = attributes(nodes(result, "FusedConv")[0])
    assert (found["pads"], ops(result)["Pad"]) == (pads or [0] * 4, pads is None)
    assert "auto_pad" not in found


def test_pad_stays_while_something_else_reads_it():
    body = "q = Pad(x, p) a = Conv(q, w) b = Conv(q, w) y = Concat<axis=1>(a, b, q)"
    result = check(build(body, w=(6, 4, 1, 1), p=[0, 0, 1, 1, 0, 0, 1, 1]))
    assert (result.report.fusions, ops(result)["Pad"]) == ({"Pad+Conv": 2}, 1)


INT8 = np.ones((6, 4, 1, 1), np.int8)
QUANTIZED = {"q": INT8, "s": 0.1, "o": np.array(0, np.int8)}


@pytest.mark.parametrize(
    ("body", "inputs", "weights", "reason"),
    [
        ("y = Conv(x, w)", f"{X}, float[6,4,1,1] w", {}, "its weights are not constant"),
        ("y = Conv(x, w, b)", f"{X}, float[6] b", {"w": (6, 4, 1, 1)}, "its bias is not constant"),
        (
            "w = DequantizeLinear(q, s, o) y = Conv(x, w)",
            f"{X}, float s",
            {"q": INT8, "o": QUANTIZED["o"]},
            "has no float form",
        ),
        (
            "i = QuantizeLinear(x, s, o) c = ConvInteger(i, q) y = Cast<to=1>(c)",
            X,
            QUANTIZED,
            "it is quantized",
        ),
        (
            "d = Cast<to=11>(x) c = Conv(d, w) y = Cast<to=1>(c)",
            X,
            {"w": INT8.astype(np.float64)},
            "its type is double",
        ),
        ("y = Conv(x, w)", "float[1,4,3,3,3,3] x", {"w": (6, 4, 1, 1, 1, 1)}, "4 spatial axes"),
        ("y = Conv(x, w)", X, {"w": (6, 3, 1, 1)}, "do not fit its input"),
        ("y = Conv(x, w, b)", X, {"w": (6, 4, 1, 1), "b": (5,)}, "its bias has shape [5]"),
        ("y = Conv<strides=[0,1]>(x, w)", X, {"w": (6, 4, 1, 1)}, "strides"),
        (
            "y = ConvTranspose<output_shape=[9,9]>(x, w)",
            "float[2,4,h,w] x",
            {"w": (4, 6, 3, 3)},
            "freeze the input's shape",
        ),
    ],
)
@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_unsupported_conv_is_left_with_its_reason(body, inputs, weights, reason, precision):
    model = build(body, inputs, **weights)
    result = optimize(model, precision=precision)
    (left,) = result.report.unfused_convs
    assert reason in left.reason
    assert not result.report.fusions
    if precision == "keep" or "quantized" in reason or "double" in reason:
        assert result.model == model


def test_quantized_conv_between_float_ones_is_dequantized_for_fp16():
    body = """a = Conv(x, w) i = QuantizeLinear(a, s, o) f = DequantizeLinear(i, s, o)
        u = DequantizeLinear(q, s, o) b = Conv(f, u) r = Relu(b) j = QuantizeLinear(r, s, o)
        g = DequantizeLinear(j, s, o) e = Erf(g) y = Conv(e, v)"""
    model = build(body, w=(4, 4, 1, 1), v=(3, 6, 1, 1), **QUANTIZED)
    result = optimize(model, precision="fp16")
    onnx.checker.check_model(result.model, full_check=True)
    assert ops(result)["FusedConv"] == 3
    assert not {"QuantizeLinear", "DequantizeLinear"} & set(ops(result))


@pytest.mark.parametrize("inputs", ["float[2,4,10,10] x", "float[2,4,h,w] x"])
def test_same_padding_that_would_be_negative_is_left_alone(inputs):
    model = build('y = Conv<auto_pad="SAME_UPPER", strides=[5,5]>(x, k)', inputs, k=(6, 4, 1, 1))
    (left,) = check(model, {"h": 10, "w": 9}).report.unfused_convs
    assert "may be negative" in left.reason
