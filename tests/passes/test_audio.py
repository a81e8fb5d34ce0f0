"""Snake, gated units, and residuals whose other operand reads only the conv's shape."""

import pytest

from onnxfuse.pipeline import optimize
from tests.support.around_graphs import HALVES, SIZES, SNAKES, gated, model, snake, window
from tests.support.graphs import ALL_MODES, assert_close, attributes, check, feeds, nodes, ops, run

OPEN = pytest.mark.parametrize("is_open", [False, True])


@OPEN
@pytest.mark.parametrize("spelling", SNAKES)
def test_snake_is_an_epilogue(spelling, is_open):
    result = check(snake(spelling, is_open=is_open), SIZES)
    assert (result.report.fusions, ops(result)) == ({"Conv+Snake": 1}, {"FusedConv": 1})


@pytest.mark.parametrize(
    ("before", "after", "fusions", "passes"),
    [
        ("b = Same(x, w) c = Add(b, x)", "y = Same(s, w)", {"Conv+Add+Snake", "Conv"}, 0),
        ("c = Same(x, w)", "d = Same(s, w) y = Add(d, c)", {"Conv", "Snake+Conv+Add"}, 0),
        ("b = Same(x, w) c = MaxPool<kernel_shape=[2]>(b)", "y = Identity(s)", {"Conv"}, 1),
    ],
)
def test_snake_takes_any_place_of_an_activation(before, after, fusions, passes):
    result = check(snake("beta", before, after))
    assert (set(result.report.fusions), ops(result)["Pointwise"]) == (fusions, passes)
    assert "Sin" not in ops(result)


def test_snakes_vectors_are_padded_with_the_channels():
    weights = {"alpha": (1, 13, 1), "beta": (1, 13, 1), "w": (13, 8, 3), "v": (13, 13, 3)}
    graph = snake("beta", after="d = Same(s, v) a = Add(d, c) y = Same(a, v)", **weights)
    assert "Snake+Conv+Add" in check(graph, precision="fp16").report.fusions


@pytest.mark.parametrize(
    "spelling",
    [
        "m = Mul(c, alpha) i = Sin(m) s = Add(c, i)",
        "m = Add(c, alpha) i = Sin(m) p = Mul(i, i) s = Add(c, p)",
        "m = Mul(c, c) i = Sin(m) p = Mul(i, i) s = Add(c, p)",
        "i = Sin(c) p = Mul(i, i) q = Mul(p, i) s = Add(c, q)",
        "i = Sin(c) p = Mul(i, i) a = Add(c, p) s = Add(a, i)",
        "i = Sin(c) p = Mul(i, i) q = Mul(p, along) s = Add(c, q)",
    ],
)
def test_what_only_resembles_snake_is_left(spelling):
    assert ops(check(snake(spelling, along=(1, 1, 4))))["Sin"] == 1


def test_a_gemm_leaves_snake_to_a_pointwise_node():
    before = "b = Same(x, w) t = Transpose<perm=[0,2,1]>(b) c = MatMul(t, m2)"
    result = check(snake("bare", before, m2=(8, 8)))
    assert ops(result) == {"FusedConv": 1, "FusedGemm": 1, "Pointwise": 1}


@OPEN
@pytest.mark.parametrize("halves", HALVES)
def test_wavenets_gate_is_one_pass(halves, is_open):
    result = check(gated(halves, is_open=is_open), SIZES, precision="fp16")
    assert ops(result) == {"FusedConv": 2, "Pointwise": 1}
    found = attributes(nodes(result, "Pointwise")[0])
    assert {found["activation"], found["residual_activation"]} == {"Tanh", "Sigmoid"}
    assert result.report.blocks["gated unit in one pass"] == 1


@pytest.mark.parametrize("gate", ["s = Sigmoid(b) g = Mul(a, s)", "g = Mul(a, b)"])
def test_a_glu_is_one_pass(gate):
    assert ops(check(gated(gate=gate))) == {"FusedConv": 2, "Pointwise": 1}


def test_an_activation_after_a_positive_scale_goes_before_it():
    body = "c = Same(x, w) a = Add(c, x) m = Div(a, k) y = LeakyRelu(m)"
    assert check(model(body, k=3.0)).report.fusions == {"Conv+Add+Scale+LeakyRelu": 1}
    assert check(model(body, k=-3.0)).report.fusions == {"Conv+Add+Scale": 1}


@OPEN
@pytest.mark.parametrize(
    "idle",
    [
        "z = ConstantOfShape(shape) d = Add(z, c)",
        "z = Expand(zero, shape) d = Sub(c, z)",
        "z = ConstantOfShape(shape) n = Neg(z) e = Exp(n) d = Mul(c, e)",
    ],
)
def test_zeros_and_ones_of_the_convs_shape_go(idle, is_open):
    body = f"b = Same(x, w) c = Same(b, w) shape = Shape(b) {idle} y = Relu(d)"
    result = check(model(body, is_open=is_open, zero=0.0), SIZES)
    assert ops(result) == {"FusedConv": 2}


@pytest.mark.parametrize("op", ["Add(c, z)", "Sub(z, c)"])
def test_zeros_that_may_broadcast_stay(op):
    body = f"c = Same(x, w) shape = Shape(other) z = ConstantOfShape(shape) y = {op}"
    check(model(body, 1, True, ", float[m,8,k] other"), SIZES | {"n": 1, "m": 3, "k": 4})


@pytest.mark.parametrize(
    "conv",
    [
        "Same(p, w)",
        "Conv<strides=[2,3], pads=[0,1,2,0], dilations=[1,2]>(p, w)",
        'Conv<strides=[2,2], auto_pad="SAME_UPPER">(p, w)',
        "ConvTranspose<strides=[2,3], pads=[1,0,0,2], output_padding=[1,0]>(p, w)",
    ],
)
def test_a_resize_to_the_convs_shape_is_its_residual(conv):
    body = f"""b = Same(x, w) p = Relu(b) c = {conv} r = Tanh(c) shape = Shape(r)
        z = Resize(b, , , shape) y = Add(r, z)"""
    result = check(model(body, is_open=True), SIZES | {"a": 5, "b": 9}, modes=ALL_MODES)
    assert f"Relu+{'ConvTranspose' if 'Tr' in conv else 'Conv'}+Tanh+Add" in result.report.fusions


@OPEN
@pytest.mark.parametrize("noise", ["RandomNormalLike<seed=3.0>", "RandomUniformLike<seed=3.0>"])
def test_noise_of_the_convs_shape_is_its_residual(noise, is_open):
    graph = model(f"c = Conv(x, v) z = {noise}(c) y = Add(c, z)", 1, is_open, v=window(6, 8, 1))
    result, inputs = optimize(graph), feeds(graph, SIZES)
    assert result.report.fusions == {"Conv+Add": 1}
    assert_close(run(result.model, inputs), run(graph, inputs), 1e-5)


def test_encodecs_padding_is_constant_at_a_stride_of_one():
    body = """length = Shape<start=2>(x) a = Sub(length, three) b = Add(a, two) f = Cast<to=1>(b)
        g = Div(f, unit) h = Add(g, unit) frames = Ceil(h) n = Cast<to=7>(frames) m = Sub(n, one)
        o = Mul(m, one) ideal = Add(o, one) extra = Sub(ideal, length)
        amounts = Concat<axis=0>(before, extra) e = Elu(x) p = Pad<mode="reflect">(e, amounts)
        size = Shape<start=2>(p) end = Sub(size, zero) s = Slice(p, zero, end, two)
        y = Conv(s, w)"""
    values = {"zero": [0], "one": [1], "two": [2], "three": [3], "before": [0, 0, 2, 0, 0]}
    result = check(model(body, 1, True, unit=1.0, **values), SIZES)
    assert ops(result) == {"Elu": 1, "FusedConv": 1}


def test_a_mask_does_not_keep_its_product_in_float32():
    body = """c = Same(x, w) d = Same(c, w) a = Add(c, d) kept = Greater(level, zero)
        mask = Cast<to=1>(kept) m = Mul(a, mask) y = Same(m, w)"""
    result = check(model(body, 1, more_inputs=", float[2,1,4] level", zero=0.0), precision="fp16")
    assert (ops(result)["Pointwise"], ops(result)["Cast"]) == (1, 2)  # Both are the mask's.


def test_a_reshape_to_a_length_computed_from_the_inputs_goes():
    body = """c = ConvTranspose<strides=[3]>(x, w) n = Shape<end=1>(x) t = Shape<start=2>(x)
        length = Mul(t, three) to = Concat<axis=0>(n, eight, length) r = Reshape(c, to)
        y = Relu(r)"""
    result = check(model(body, 1, True, three=[3], eight=[8]), SIZES)
    assert ops(result) == {"FusedConvTranspose": 1}
