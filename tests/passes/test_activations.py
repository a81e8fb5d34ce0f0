"""Each activation is recognised in each exporter's spelling, and nothing else is taken for one."""

import numpy as np
import pytest

from onnxfuse.ops import schema
from onnxfuse.pipeline import optimize
from tests.support.graphs import attributes, build, check, nodes, ops, run

NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "three": 3.0,
    "five": 5.0,
    "six": 6.0,
    "sixth": 1 / 6,
    "rounded": 0.16667,
    "root2": 2**0.5,
    "cubic": 0.044715,
    "root2pi": (2 / np.pi) ** 0.5,
    "slopes": (6, 1, 1),
    "slopes4": (1, 6, 1, 1),
    "slope": [0.25],
}
RELU6 = "a = Add(c, three) r = Clip(a, zero, six)"
TANH_GELU = (
    "k = Mul(p, cubic) s = Add(c, k) u = Mul(root2pi, s) t = Tanh(u) a = Add(one, t) "
    "m = Mul(c, a) y = Mul(half, m)"
)
SPELLINGS = [
    ("y = Relu(c)", "Relu", []),
    ("y = Max(zero, c)", "Relu", []),
    ("y = Clip(c, zero)", "Relu", []),
    ("y = LeakyRelu(c)", "LeakyRelu", [0.01]),
    ("y = LeakyRelu<alpha=1.5>(c)", "LeakyRelu", [1.5]),
    ("y = PRelu(c, slope)", "LeakyRelu", [0.25]),
    ("y = PRelu(c, slopes)", "PRelu", []),
    ("y = PRelu(c, slopes4)", "PRelu", []),
    ("m = Mul(c, slopes) s = Sin(m) p = Mul(s, s) q = Mul(p, slopes) y = Add(c, q)", "Snake", []),
    ("y = Clip(c, zero, six)", "Clip", [0, 6]),
    ("y = Clip(c, , half)", "Clip", [-np.inf, 0.5]),
    ("low = Constant<value_float=-1.0>() y = Clip(c, low, one)", "Clip", [-1, 1]),
    ("r = Relu(c) y = Min(r, six)", "Clip", [0, 6]),
    ("m = Min(one, c) y = Max(m, half)", "Clip", [0.5, 1]),
    ("m = Mul(half, c) y = Max(c, m)", "LeakyRelu", [0.5]),
    (
        "a = Add(c, three) r = Relu(a) k = Min(r, six) m = Mul(c, k) y = Div(m, six)",
        "HardSwish",
        [],
    ),
    (f"{RELU6} m = Mul(c, r) y = Mul(m, rounded)", "HardSwish", []),
    ("y = Sigmoid(c)", "Sigmoid", []),
    ("y = Tanh(c)", "Tanh", []),
    ("y = Elu<alpha=0.5>(c)", "Elu", [0.5]),
    ("y = HardSigmoid(c)", "HardSigmoid", [0.2, 0.5]),
    ("y = HardSigmoid<alpha=0.3, beta=0.25>(c)", "HardSigmoid", [0.3, 0.25]),
    (f"{RELU6} y = Div(r, six)", "HardSigmoid", [1 / 6, 0.5]),
    ("y = HardSwish(c)", "HardSwish", []),
    (f"{RELU6} m = Mul(c, r) y = Div(m, six)", "HardSwish", []),
    (f"{RELU6} d = Div(r, six) y = Mul(d, c)", "HardSwish", []),
    (f"{RELU6} d = Mul(c, sixth) y = Mul(d, r)", "HardSwish", []),
    ("h = HardSigmoid<alpha=0.16666667>(c) y = Mul(c, h)", "HardSwish", []),
    ("h = HardSigmoid(c) y = Mul(h, c)", "GatedHardSigmoid", [0.2, 0.5]),
    ("s = Sigmoid(c) y = Mul(c, s)", "Silu", []),
    ("m = Mul(c, one) s = Sigmoid(m) y = Mul(s, c)", "Silu", []),
    ("s = Sigmoid(c) i = Identity(s) y = Mul(c, i)", "Silu", []),
    ("y = Gelu(c)", "Gelu", []),
    ("d = Div(c, root2) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)", "Gelu", []),
    ("d = Div(c, root2) e = Erf(d) a = Add(e, one) h = Mul(half, c) y = Mul(h, a)", "Gelu", []),
    ('y = Gelu<approximate="tanh">(c)', "GeluTanh", []),
    (f"q = Mul(c, c) p = Mul(c, q) {TANH_GELU}", "GeluTanh", []),
    (f"p = Pow(c, three) {TANH_GELU}", "GeluTanh", []),
    ("y = Mish(c)", "Mish", []),
    ("s = Softplus(c) t = Tanh(s) y = Mul(c, t)", "Mish", []),
    ("y = Swish(c)", "Silu", []),
]


def after_conv(body, **options):
    return build(f"c = Conv(x, w) {body}", opset=24, w=(6, 4, 3, 3), **NUMBERS, **options)


@pytest.mark.parametrize(("body", "name", "params"), SPELLINGS)
def test_spelling_joins_the_conv(body, name, params):
    result = check(after_conv(body))
    assert ops(result) == {"FusedConv": 1}
    found = attributes(nodes(result, "FusedConv")[0])
    assert found["activation"] == name
    assert found.get("activation_params", []) == pytest.approx(params)


def test_every_activation_has_a_spelling_here():
    assert {name for _, name, _ in SPELLINGS} == schema.ACTIVATIONS.keys() - {"Identity"}


@pytest.mark.parametrize(
    "body",
    [
        f"{RELU6} m = Mul(c, r) y = Div(m, five)",
        "m = Mul(c, three) s = Sigmoid(m) y = Mul(c, s)",
        "m = Mul(three, c) y = Max(c, m)",
        "m = Max(c, one) y = Min(m, half)",
        "y = Swish<alpha=1.7>(c)",
        "d = Div(c, three) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)",
        "s = Softplus(c) t = Sigmoid(s) y = Mul(c, t)",
        "s = Sigmoid(c) y = Add(c, s)",
    ],
)
def test_near_miss_keeps_its_meaning(body):
    (conv,) = nodes(check(after_conv(body)), "FusedConv")
    assert attributes(conv).get("activation") not in ("Silu", "Gelu", "Mish")


def test_clip_bounds_as_attributes():
    model = build("c = Conv(x, w) y = Clip<min=0.0, max=1.5>(c)", opset=9, w=(6, 4, 3, 3))
    assert attributes(nodes(check(model), "FusedConv")[0])["activation_params"] == [0, 1.5]


def test_float16_constants_are_matched_at_their_own_precision():
    model = after_conv(
        f"{RELU6} d = Mul(c, sixth) y = Mul(d, r)",
        inputs="float16[2,4,5,7] x",
        outputs="float16[?,?,?,?] y",
        dtype=np.float16,
    )
    assert check(model, tolerance=2**-8).report.fusions == {"Conv+HardSwish": 1}


@pytest.mark.parametrize("body", [body for body, _, _ in SPELLINGS])
@pytest.mark.parametrize("library", [False, True])
def test_nan_stays_nan(body, library):
    x = np.ones((2, 4, 5, 7), np.float32)
    x[0, 0, 0, 0] = np.nan
    (y,) = run(optimize(after_conv(body)).model, {"x": x}, library=library)
    expected = np.zeros(y.shape, bool)
    expected[0, :, 0, 0] = True
    np.testing.assert_array_equal(np.isnan(y), expected)
