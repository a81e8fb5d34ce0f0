"""Epsilons and masks survive 16-bit conversion, and harmless constants widen nothing."""

import numpy as np
import onnx
import pytest

from onnxfuse.pipeline import convert_precision, optimize
from tests.support.graphs import (
    TOLERANCE,
    assert_close,
    build,
    check,
    computed_type,
    feeds,
    nodes,
    rounding_each_result,
    run,
)

LOWEST = float(np.finfo(np.float32).min)
NARROW = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}
CONSTANTS = {
    "w": (8, 4, 1, 1),
    "v": (8, 8, 1, 1),
    "u": (8, 8, 1, 1),
    "square": (7, 7),
    "bank": np.linspace(0.1, 1, 64, dtype=np.float32).reshape(8, 8, 1, 1),
    "mel": np.linspace(0.1, 1, 49, dtype=np.float32).reshape(7, 7),
    "zero": 0.0,
    "one": 1.0,
    "two": 2.0,
    "minus_half": -0.5,
    "tenth": 0.1,
    "eps": 1e-10,
    "minus_eps": -1e-10,
    "small": 1e-4,
    "nearly_one": 0.9999,
    "over_one": 1.0001,
    "huge": 1e10,
    "billion": 10**9,
    "ones": [1.0] * 8,
    "zeros": [0.0] * 8,
    "floors": [1e-10] * 8,
    "some_floors": np.array([1e-10, 0.5] * 4, np.float32).reshape(8, 1, 1),
    "harmless": np.linspace(-1e-6, 1e-6, 7, dtype=np.float32),
    "pads": [0, 0, 0, 0, 0, 0, 0, 1],
    "last": [3],
}


def between_convs(body, inputs="float[2,4,5,7] x", **constants):
    """`body` makes t from c, or from its positive part r."""
    text = f"c = Conv(x, w) r = Relu(c) {body} y = Conv(t, v)"
    words = set("".join(c if c.isalnum() or c == "_" else " " for c in text).split())
    used = {name: value for name, value in (CONSTANTS | constants).items() if name in words}
    return build(text, inputs, **used)


def assert_survives(model, inputs, precision):
    result = check(model, inputs=inputs, precision=precision)
    expected = run(model, inputs)
    assert np.isfinite(expected[0]).all()
    for converted in (result.model, convert_precision(model, precision)):
        actual = run(rounding_each_result(converted), inputs, library=True)
        assert_close(actual, expected, TOLERANCE[precision])
    return result


def last_conv_type(result):
    return computed_type(result.model, nodes(result, "FusedConv")[-1])


# Each makes g, which is positive although r is 0.
GUARDS = {
    "add": "g = Add(r, eps)",
    "subtract": "g = Sub(r, minus_eps)",
    "some channels": "g = Add(r, some_floors)",
    "max": "g = Max(r, eps)",
    "clip": "g = Clip(c, eps, huge)",
    "where": "p = Greater(c, zero) g = Where(p, c, eps)",
    "batch norm": "g = BatchNormalization(r, ones, floors, zeros, ones)",
    "conv bias": "g = Conv(r, bank, floors)",
    "pad": "s = Add(r, one) g = Pad(s, pads, eps)",
    "filled": "s = Shape(r) f = ConstantOfShape<value = float[1] {1e-10}>(s) g = Add(r, f)",
    "pooled": "s = Add(r, eps) g = AveragePool<kernel_shape=[2,2]>(s)",
    "joined": "s = Add(r, eps) p = Add(r, one) j = Concat<axis=2>(s, p) g = Mul(j, two)",
    "filter bank": "s = Add(r, eps) g = Conv(s, bank)",
    "mel product": "s = Add(r, eps) g = MatMul(s, mel)",
    "two factors": "s = Add(r, small) p = Max(c, small) g = Mul(s, p)",
    "scaled down": "s = Add(r, small) p = MaxPool<kernel_shape=[1,2]>(s) g = Mul(p, small)",
    "residual": "s = Add(r, eps) p = Conv(r, bank) g = Add(p, s)",
}
POLES = {
    "log": "t = Log(g)",
    "quotient": "t = Div(g, g)",
    "root": "h = Sqrt(g) k = Div(g, h) t = Div(k, h)",
    "reciprocal": "h = Reciprocal(g) t = Mul(h, g)",
    "power": "h = Pow(g, minus_half) t = Log(h)",
    "compression": "t = Pow(g, tenth)",
    "subgraph": "m = ReduceMax<keepdims=0>(x) f = Less(m, one) t = If<"
    "then_branch = a () => (p) { p = Log(g) }, else_branch = b () => (q) { q = Neg(g) }>(f)",
}
SILENCE = {"x": np.zeros((2, 4, 5, 7), np.float32)}


@pytest.mark.parametrize("guard", GUARDS)
def test_an_epsilon_reaches_its_logarithm(guard):
    result = assert_survives(between_convs(f"{GUARDS[guard]} t = Log(g)"), SILENCE, "fp16")
    assert last_conv_type(result) == NARROW["fp16"]
    assert result.report.kept_wide or guard == "filled"


@pytest.mark.parametrize("pole", POLES)
def test_an_epsilon_reaches_every_kind_of_pole(pole):
    result = assert_survives(between_convs(f"g = Add(r, eps) {POLES[pole]}"), SILENCE, "fp16")
    (kept,) = result.report.kept_wide
    assert kept.reason.startswith("float16 would lose the small values that")
    assert last_conv_type(result) == NARROW["fp16"]


def test_the_reciprocal_of_an_epsilon_stays_wide_while_it_is_large():
    assert_survives(between_convs("g = Add(r, eps) t = Reciprocal(g)"), SILENCE, "fp16")


def test_a_quiet_spectrum_keeps_its_level_through_the_filter_bank():
    model = between_convs("p = Mul(c, c) m = Conv(p, bank) g = Max(m, eps) t = Log(g)")
    assert_survives(model, {"x": feeds(model)["x"] * 1e-4}, "fp16")


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize(
    "body",
    [
        "p = Clip(c, zero, nearly_one) g = Sub(one, p) t = Log(g)",
        "p = Clip(c, zero, nearly_one) t = Atanh(p)",
        "p = Clip(c, zero, one) g = Sub(over_one, p) t = Log(g)",
        "p = Clip(c, zero, nearly_one) j = Concat<axis=2>(p, p) g = Sub(one, j) t = Log(g)",
    ],
)
def test_a_bound_just_off_one_is_not_rounded_to_it(body, precision):
    model = between_convs(body, w=np.ones((8, 4, 1, 1), np.float32))
    assert_survives(model, {"x": SILENCE["x"] + 1}, precision)


def test_the_logarithm_of_a_small_probability_is_finite():
    model = between_convs("p = Sigmoid(c) t = Log(p)", w=np.ones((8, 4, 1, 1), np.float32))
    result = optimize(model, precision="fp16")
    actual = run(result.model, {"x": SILENCE["x"] - 4.5}, library=True)
    assert np.isfinite(actual[0]).all()


# Each makes s, the scores c with `lowest` wherever m is 0.
MASKS = {
    "product": "n = Sub(one, m) k = Mul(n, lowest) s = Add(c, k)",
    "negated": "n = Sub(m, one) k = Mul(n, highest) s = Add(c, k)",
    "where": "b = Equal(m, zero) k = Where(b, lowest, zero) s = Add(c, k)",
    "fill": "b = Equal(m, zero) s = Where(b, lowest, c)",
    "cast": "b = Equal(m, zero) n = Cast<to=1>(b) k = Mul(lowest, n) s = Add(k, c)",
    "doubles": "n = Sub(one, m) d = Cast<to=11>(n) e = Cast<to=11>(lowest) p = Mul(d, e)"
    " k = Cast<to=1>(p) s = Add(c, k)",
    "integers": "n = Sub(one, m) d = Cast<to=7>(n) p = Mul(d, billion) k = Cast<to=1>(p)"
    " s = Sub(c, k)",
    "expand": "b = Equal(m, zero) z = Shape(m) e = Expand(lowest, z) k = Where(b, e, zero)"
    " s = Add(c, k)",
    "of shape": "z = Shape(m) e = ConstantOfShape<value = float[1] {LOWEST}>(z) n = Sub(one, m)"
    " k = Mul(e, n) s = Add(c, k)",
    "from the region": "p = Clip(c, zero, zero) a = Add(p, m) n = Sub(one, a) k = Mul(n, lowest)"
    " d = Conv(r, u) s = Add(d, k)",
    "joined": "n = Sub(one, m) k = Mul(n, lowest) a = Add(c, k) p = Concat<axis=1>(a, r)"
    " d = MaxPool<kernel_shape=[1,1], pads=[0,0,0,0], strides=[2,1]>(p) s, rest = Split<axis=1,"
    " num_outputs=2>(d)",
    "pooled": "n = Sub(one, m) k = Mul(n, lowest) a = Add(c, k) s = MaxPool<kernel_shape=[1,2]>(a)",
}


@pytest.mark.parametrize(
    ("precision", "lowest"), [("fp16", -1e9), ("fp16", LOWEST), ("bf16", LOWEST)]
)
@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("mask", MASKS)
def test_a_row_that_is_wholly_masked_stays_finite(mask, axis, precision, lowest):
    body = f"{MASKS[mask].replace('LOWEST', repr(lowest))} t = Softmax<axis={axis}>(s)"
    model = between_convs(
        body, "float[2,4,5,7] x, float[N,1,5,7] m", lowest=lowest, highest=-lowest
    )
    inputs = {"x": feeds(model, {"N": 2})["x"] / 4, "m": np.ones((2, 1, 5, 7), np.float32)}
    inputs["m"][0, 0, 2] = inputs["m"][1, 0, :, 5:] = 0
    assert last_conv_type(assert_survives(model, inputs, precision)) == NARROW[precision]


def test_a_mask_of_the_lowest_float16_leaves_room_for_the_scores():
    body = f"{MASKS['product']} t = Softmax<axis=1>(s)"
    weights = -np.ones((8, 4, 1, 1), np.float32)
    model = between_convs(body, "float[2,4,5,7] x, float[2,1,5,7] m", lowest=-65504.0, w=weights)
    assert_survives(model, {"x": SILENCE["x"] + 8, "m": SILENCE["x"][:, :1]}, "fp16")


def test_the_report_names_the_mask():
    body = f"{MASKS['product']} t = Softmax<axis=1>(s)"
    model = between_convs(body, "float[2,4,5,7] x, float[2,1,5,7] m", lowest=-1e9)
    (kept,) = optimize(model, precision="fp16").report.kept_wide
    assert kept.reason == "it handles values of about -1.0e+09, too large for float16"


SPELLED_NORM = (
    "m = ReduceMean(a, last) d = Sub(a, m) p = Pow(d, two) s = ReduceMean(p, last)"
    " e = Add(s, eps) q = Sqrt(e)"
)


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(k, harmless) t = Softmax(a)",
        "a = Add(k, harmless) p = Transpose<perm=[0,1,3,2]>(a) s = MatMul(k, p) t = Softmax(s)",
        "a = Add(k, eps) p = MatMul(a, square) n = ReduceL2(p, last) t = Div(p, n)",
        "a = Add(k, eps) p = Abs(a) g = Add(p, one) t = Log(g)",
        f"a = Add(k, harmless) {SPELLED_NORM} t = Div(d, q)",
        f"a = Add(k, harmless) {SPELLED_NORM} i = Reciprocal(q) t = Mul(d, i)",
        "p = Sigmoid(k) a = Mul(k, p) n = ReduceL2(a, last) g = Max(n, eps) t = Div(a, g)",
        "a = Clip(r, zero, huge) t = Add(a, k)",
    ],
)
def test_a_harmless_constant_widens_nothing(body):
    result = check(between_convs(f"k = MatMul(r, square) {body}"), precision="fp16")
    weighted = (n for op in ("FusedConv", "MatMul", "Softmax") for n in nodes(result, op))
    assert {computed_type(result.model, node) for node in weighted} == {NARROW["fp16"]}
    assert result.report.kept_wide == []


def test_bfloat16_holds_an_epsilon_itself():
    result = assert_survives(between_convs("g = Add(r, eps) t = Log(g)"), SILENCE, "bf16")
    assert result.report.kept_wide == []
