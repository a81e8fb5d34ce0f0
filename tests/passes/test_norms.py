"""Layer norms that become LayerNorm, and those that must not."""

import numpy as np
import onnx
import pytest

from tests.support.graphs import Y, attributes, build, check, initializer, nodes, ops

FLOAT, FLOAT16, BFLOAT16 = (getattr(onnx.TensorProto, t) for t in ("FLOAT", "FLOAT16", "BFLOAT16"))
OP = "n = LayerNormalization <epsilon = 0.01> (t, gamma, beta)"
SPELLED = """
    u = ReduceMean <axes = [-1]> (t) d = Sub (t, u) q = Pow (d, two)
    v = ReduceMean <axes = [-1]> (q) e = Add (v, epsilon) s = Sqrt (e)
    r = Div (d, s) m = Mul (r, gamma) n = Add (m, beta)
"""


def between_convs(norm, opset=17, outputs=Y, inputs="float[2,4,5,7] x", **weights):
    body = f"""
        c = Conv (x, w) t = Transpose <perm = [0, 2, 3, 1]> (c)
        {norm}
        b = Transpose <perm = [0, 3, 1, 2]> (n) y = Conv (b, w2)
    """
    defaults = {"gamma": (6,), "beta": (6,), "two": 2.0, "epsilon": 0.01}
    weights = {name: value for name, value in (defaults | weights).items() if value is not None}
    return build(body, inputs, outputs, opset, w=(6, 4, 1, 1), w2=(4, 6, 1, 1), **weights)


def result_type(result):
    (node,) = nodes(result, "LayerNorm")
    (value,) = (v for v in result.model.graph.value_info if v.name == node.output[0])
    return value.type.tensor_type.elem_type


@pytest.mark.parametrize(
    ("norm", "opset", "inputs"),
    [
        (OP, 17, 3),
        (OP.replace("<", "<axis = 3, "), 22, 3),
        (OP.replace(", beta", ""), 18, 2),
        (OP.replace("n =", "n, unread =", 1), 17, 3),
        (SPELLED, 7, 3),
        (SPELLED, 13, 3),
        (SPELLED.replace("Pow (d, two)", "Mul (d, d)"), 13, 3),
        (
            SPELLED.replace("(v, epsilon)", "(epsilon, v)").replace("(r, gamma)", "(gamma, r)"),
            13,
            3,
        ),
        (SPELLED.replace("r = Div (d, s)", "again = Sub (t, u) r = Div (again, s)"), 13, 3),
        (SPELLED.replace("m = Mul (r, gamma) n = Add (m, beta)", "n = Identity (r)"), 13, 2),
        (
            SPELLED.replace("<axes = [-1]> (t)", "(t, last)").replace(
                "<axes = [-1]> (q)", "(q, last)"
            ),
            18,
            3,
        ),
    ],
)
def test_a_norm_of_the_last_axis_is_lowered(norm, opset, inputs):
    result = check(between_convs(norm, opset, last=[3]))
    assert ops(result) == {"FusedConv": 2, "LayerNorm": 1}
    (node,) = nodes(result, "LayerNorm")
    assert attributes(node) == {"epsilon": np.float32(0.01), "revision": 2}
    assert len(node.input) == inputs


def test_a_norm_of_the_channels_of_a_channels_first_tensor_is_lowered():
    body = f"t = Conv (x, w) {SPELLED.replace('[-1]', '[1]')} y = Conv (n, w2)"
    weights = {"gamma": (6, 1, 1), "beta": (6, 1, 1), "two": 2.0, "epsilon": 0.01}
    result = check(build(body, opset=13, w=(6, 4, 1, 1), w2=(4, 6, 1, 1), **weights))
    assert ops(result) == {"FusedConv": 2, "LayerNorm": 1}


@pytest.mark.parametrize(
    ("norm", "options"),
    [
        (OP.replace("<", "<axis = 2, "), {"gamma": (7, 6), "beta": (7, 6)}),
        (OP.replace("<", "<axis = 2, "), {}),
        (OP.replace("n =", "n, u =", 1), {"outputs": f"{Y}, float[?,?,?,?] u"}),
        (OP, {"inputs": "float[2,4,5,7] x, float[6] gamma", "gamma": None}),
        (OP, {"inputs": "float[2,4,5,7] x, float[6] beta", "beta": None}),
        (OP.replace("0.01", "-0.000001"), {}),
        (SPELLED, {"outputs": f"{Y}, float[?,?,?,?] d"}),
        (SPELLED, {"two": 4.0}),
        (SPELLED, {"epsilon": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}),
        (SPELLED.replace("[-1]> (t)", "[2]> (t)"), {}),
        (SPELLED.replace("[-1]> (q)", "[2, 3]> (q)"), {}),
        (SPELLED.replace("Pow (d,", "Pow (t,"), {}),
        (SPELLED.replace("Sub (t, u)", "Sub (u, t)"), {}),
        (
            SPELLED.replace(
                "q = Pow (d, two)",
                "a = Abs (t) ua = ReduceMean <axes = [-1]> (a) da = Sub (a, ua) q = Pow (da, two)",
            ),
            {},
        ),
    ],
)
def test_anything_else_is_left(norm, options):
    assert "LayerNorm" not in ops(check(between_convs(norm, **options)))


def test_a_norm_outside_a_region_is_left():
    body = "n = LayerNormalization (x, gamma) y = Conv (n, w)"
    assert ops(check(build(body, gamma=(7,), w=(6, 4, 1, 1))))["LayerNormalization"] == 1


def test_a_scale_that_is_not_per_channel_stays_outside():
    result = check(between_convs(SPELLED, gamma=(7, 6)))
    assert len(nodes(result, "LayerNorm")[0].input) == 2
    assert (ops(result)["Mul"], ops(result)["Div"]) == (1, 0)


@pytest.mark.parametrize("norm", [OP, SPELLED])
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", FLOAT16), ("bf16", BFLOAT16)])
def test_the_data_is_narrowed_and_never_padded(norm, precision, dtype):
    result = check(between_convs(norm), precision=precision)
    assert (result_type(result), ops(result)["Cast"]) == (dtype, 0)
    scale = initializer(result.model, nodes(result, "LayerNorm")[0].input[1])
    assert (scale.shape, scale.dtype) == ((6,), np.float32)


@pytest.mark.parametrize(("norm", "pattern"), [(OP, "n"), (SPELLED, "q")])
def test_keep_fp32_holds_for_the_whole_norm(norm, pattern):
    assert result_type(check(between_convs(norm), precision="fp16", keep_fp32=[pattern])) == FLOAT


def test_a_scale_beyond_float16_keeps_the_norm_wide():
    model = between_convs(OP, gamma=[1e5] * 6)
    result = check(model, precision="fp16", keep_fp32=["y"])
    assert result_type(result) == FLOAT
    assert any("out of range" in item.reason for item in result.report.kept_wide)
