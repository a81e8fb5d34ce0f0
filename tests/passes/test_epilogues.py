"""Which chains join a conv, and which are refused and why."""

import numpy as np
import pytest

from onnxfuse.ops.schema import Input
from onnxfuse.pipeline import optimize
from tests.support.graphs import (
    X,
    Y,
    attributes,
    batch_norm,
    build,
    check,
    feeds,
    initializer,
    nodes,
    ops,
)

W = (6, 4, 1, 1)
XZ = f"{X}, float[2,6,5,7] z"
BATCH_NORM = "BatchNormalization(c, gamma, beta, mean, var)"
ACTIVATIONS = {
    "Relu": "{y} = Relu({x})",
    "LeakyRelu": "{y} = LeakyRelu({x})",
    "Sigmoid": "{y} = Sigmoid({x})",
    "Silu": "s = Sigmoid({x}) {y} = Mul({x}, s)",
    "HardSwish": "p = Add({x}, three) q = Clip(p, zero, six) r = Div(q, six) {y} = Mul({x}, r)",
}


def reasons(result):
    return [item.reason for item in result.report.shortened_chains]


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    "steps",
    ["act", "Add act", "act Add", "act Mul", "act Add Relu", "act Mul Relu", "Mul act"],
)
def test_chain_becomes_one_node(steps, swapped, name):
    body, x = "c = Conv(x, w, b)" if swapped else "c = Conv(x, w)", "c"
    for index, step in enumerate(steps.split(), start=1):
        y = "y" if index == len(steps.split()) else f"t{index}"
        operands = x if step == "Relu" else f"z, {x}" if swapped else f"{x}, z"
        body += " " + (
            ACTIVATIONS[name].format(x=x, y=y) if step == "act" else f"{y} = {step}({operands})"
        )
        x = y
    result = check(build(body, XZ, w=W, b=(6,), zero=0.0, three=3.0, six=6.0))
    assert result.report.fusions == {"+".join(["Conv", *steps.replace("act", name).split()]): 1}
    assert ops(result).keys() == {"FusedConv", *["Transpose"] * (steps != "act")}  # z's.


def test_affine_chain_is_folded_in_float64():
    body = f"""c = Conv(x, w, b) n = {BATCH_NORM} m = Mul(s, n) d = Div(m, t)
        e = Sub(u, d) y = Add(e, s)"""
    model = build(body, w=W, b=(6,), s=(6, 1, 1), t=3.0, u=(1, 6, 1, 1), **batch_norm(6))
    result = check(model)
    given = {t.name: initializer(model, t.name).astype(np.float64) for t in model.graph.initializer}
    epsilon = 1e-5
    scale = -(given["gamma"] / np.sqrt(given["var"] + epsilon) * given["s"].ravel()) * (1 / 3)
    (conv,) = nodes(result, "FusedConv")
    assert len(conv.input) == Input.B + 1
    np.testing.assert_array_equal(
        initializer(result.model, conv.input[Input.W]).reshape(6, 4),
        (given["w"].reshape(6, 4) * scale[:, None]).astype(np.float32),
    )


def test_scale_and_shift_after_the_activation():
    body = f"v = Conv(x, w) c = Relu(v) n = {BATCH_NORM} m = Mul(n, s) y = Add(m, s)"
    result = check(build(body, w=W, s=[0.5], **batch_norm(6)))
    assert result.report.fusions == {"Conv+Relu+BatchNorm+Scale+Bias": 1}


def test_scale_after_a_residual_scales_the_residual_too():
    body = "c = Conv(x, w) a = Add(c, z) y = Div(a, three)"
    (conv,) = nodes(check(build(body, XZ, w=W, three=3.0)), "FusedConv")
    assert conv.input[Input.SCALE]


def test_shared_weight_with_two_batch_norms():
    body = f"""c = Conv(x, w) a = {BATCH_NORM} d = Conv(x, w)
        b = BatchNormalization(d, beta, gamma, mean, var)
        e = Conv(x, w) y = Concat<axis=1>(a, b, e)"""
    assert check(build(body, w=W, **batch_norm(6))).report.fusions == {
        "Conv+BatchNorm": 2,
        "Conv": 1,
    }


def test_adjacent_chains_all_fuse():
    body = f"""c = Conv(x, w) a = {BATCH_NORM} d = Conv(a, v)
        y = BatchNormalization(d, beta, gamma, mean, var)"""
    result = check(build(body, w=W, v=(6, 6, 3, 3), **batch_norm(6)))
    assert result.report.fusions == {"Conv+BatchNorm": 2}


def test_constant_along_another_axis_is_not_a_bias():
    result = check(build("c = Conv(x, w) y = Add(c, b)", w=(7, 4, 1, 1), b=(7,)))
    (conv,) = nodes(result, "FusedConv")
    assert not conv.input[Input.B]
    assert initializer(result.model, conv.input[Input.Z]).shape == (1, 1, 7, 1)


@pytest.mark.parametrize("op", ["Add", "Mul"])
@pytest.mark.parametrize(
    "shape", ["1,6,1,1", "2,6,1,1", "2,1,5,7", "2,1,1,1", "6,1,1", "5,7", "7", "1"]
)
def test_residual_that_broadcasts(shape, op):
    body = f"c = Conv(x, w) a = {op}(z, c) y = Relu(a)"
    result = check(build(body, f"{X}, float[{shape}] z", w=W))
    assert result.report.fusions == {f"Conv+{op}+Relu": 1}


@pytest.mark.parametrize(
    ("x", "z"),
    [
        ((2, 4, 5, 7), (2, 6, 5, 7)),
        ((2, 4, 5, 7), (1, 1, 5, 1)),
        ((1, 4, 1, 1), (2, 6, 5, 7)),
        ((2, 4, 1, 7), (1, 6, 5, 1)),
    ],
)
def test_shapes_that_broadcast_only_at_run_time(x, z):
    body = "c = Conv(x, w) a = Add(c, z) r = Relu(a) m = Mul(r, s) y = Conv(m, v)"
    model = build(body, "float[n,4,h,w] x, float[a,b,c,d] z", w=W, s=(6, 1, 1), v=(3, 6, 1, 1))
    result = check(model, sizes=dict(zip("n_hwabcd", (*x, *z), strict=True)))
    assert result.report.fusions["Conv+Add+Relu+Scale"] == 1


def test_channel_count_that_broadcasts_only_at_run_time():
    body = "c = Conv(x, w) g = Softsign(c) a = Add(z, g) b = Add(a, s) y = Conv(b, v)"
    model = build(body, f"{X}, float[2,k,5,7] z", w=W, s=(6, 1, 1), v=(3, 6, 1, 1))
    assert ops(check(model, sizes={"k": 1}))["FusedConv"] == 2


@pytest.mark.parametrize("operands", ["short, long", "long, short"])
def test_the_later_conv_takes_the_residual(operands):
    body = f"""first = Conv(x, w) long = Conv(first, v) short = Conv(x, w)
        a = Add({operands}) y = Relu(a)"""
    result = check(build(body, w=W, v=(6, 6, 1, 1)))
    assert result.report.fusions == {"Conv": 2, "Conv+Add+Relu": 1}
    assert nodes(result, "FusedConv")[-1].name == "long_fused"
    assert not reasons(result)


@pytest.mark.parametrize(
    ("body", "outputs", "fused", "reason"),
    [
        ("y = Relu(c)", f"{Y}, float[?,?,?,?] c", "Conv", "'c' is a graph output"),
        ("r = Relu(c) e = Erf(c) y = Sub(r, e)", Y, "Conv", "'c' has other readers"),
        ("r = Erf(c) y = Add(c, r)", Y, "Conv", "is computed from 'c'"),
        ("s = Sigmoid(c) y = Mul(c, s)", f"{Y}, float[?,?,?,?] s", "Conv", "is computed from 'c'"),
        ("y = Clip(c, bound)", Y, "Conv", "bounds of its Clip"),
        ("y = PRelu(c, z)", Y, "Conv", "slope of its PRelu"),
        ("a = Add(c, z) y = Mul(a, z)", Y, "Conv+Add", "no place left for Mul"),
    ],
)
def test_refusal_names_its_reason(body, outputs, fused, reason):
    result = check(build(f"c = Conv(x, w) {body}", f"{XZ}, float bound", outputs, w=W))
    assert result.report.fusions == {fused: 1}
    (found,) = reasons(result)
    assert reason in found


def test_larger_residual_is_refused():
    result = check(build("c = Conv(x, w) y = Add(c, z)", XZ, w=(1, 4, 1, 1)))
    assert reasons(result) == ["'z' is larger than the result"]


@pytest.mark.parametrize("declared", ["float[] z", "float[3,2,6,5,7] z"])
def test_residual_of_unknown_or_higher_rank_is_refused(declared):
    model = build(
        "c = Conv(x, w) a = Add(c, z) y = Flatten(a)", f"{X}, {declared}", "float[?,?] y", w=W
    )
    result = optimize(model)
    assert result.report.fusions == {"Conv": 1}
    assert "rank" in result.report.stores[0].reason


def test_tensor_that_a_subgraph_reads_stays():
    body = """c = Conv(x, w) r = Relu(c) y = If(flag) <
        then_branch = a () => (float[?,?,?,?] p) { p = Neg(c) },
        else_branch = b () => (float[?,?,?,?] q) { q = Neg(r) }>"""
    model = build(body, f"{X}, bool flag", w=W)
    for flag in (True, False):
        result = check(model, inputs=feeds(model) | {"flag": np.array(flag)})
        assert result.report.fusions == {"Conv": 1}


def test_batch_norm_in_training_mode_is_left():
    body = "c = Conv(x, w) y, m, v = BatchNormalization<training_mode=1>(c, gamma, beta, mean, var)"
    result = optimize(build(body, w=W, **batch_norm(6)))
    assert ops(result)["BatchNormalization"] == 1
    assert "training mode" in result.report.stores[0].reason


SQUEEZE = "c = Conv(x, w) m = GlobalAveragePool(c) e = Conv(m, v) g = Sigmoid(e) p = Mul(g, c)"


@pytest.mark.parametrize("declared", [X, "float[n,4,h,w] x"])
def test_squeeze_excite_gate_joins_the_next_conv(declared):
    model = build(f"{SQUEEZE} y = Conv(p, v)", declared, w=W, v=(6, 6, 1, 1))
    result = check(model, sizes={"n": 2, "h": 5, "w": 7})
    assert result.report.fusions == {"Conv": 1, "Conv+Sigmoid": 1, "Gate+Conv": 1}
    assert not reasons(result)


@pytest.mark.parametrize("declared", [X, "float[n,4,h,w] x"])
def test_squeeze_excite_with_linear_layers_and_expand(declared):
    body = """c = Conv(x, w) m = GlobalAveragePool(c) f = Flatten(m) e = Gemm(f, u) g = Sigmoid(e)
        r = Reshape(g, column) s = Shape(c) wide = Expand(r, s) p = Mul(c, wide) y = Conv(p, v)"""
    model = build(body, declared, w=W, v=(6, 6, 1, 1), u=(6, 6), column=[-1, 6, 1, 1])
    result = check(model, sizes={"n": 2, "h": 5, "w": 7})
    assert result.report.fusions == {"Conv": 1, "Gemm+Sigmoid": 1, "Gate+Conv": 1}
    assert not reasons(result)


def test_expand_that_enlarges_the_result_stays():
    body = "c = Conv(x, w) e = Expand(z, shape) y = Add(c, e)"
    model = build(body, "float[1,4,5,7] x, float[6,1,1] z", w=W, shape=[3, 1, 1, 1])
    assert ops(check(model))["Expand"] == 1


def test_gate_stays_out_of_a_conv_that_would_repeat_it():
    result = check(build(f"{SQUEEZE} y = Conv(p, u)", w=W, v=(6, 6, 1, 1), u=(6, 6, 3, 3)))
    assert attributes(nodes(result, "Pointwise")[0])["residual"] == "Mul"


@pytest.mark.parametrize("operands", ["c, p", "p, c"])
def test_gated_residual_is_one_multiply(operands):
    body = f"{SQUEEZE} a = Add({operands}) y = Conv(a, v)"
    result = check(build(body, w=W, v=(6, 6, 1, 1)))
    assert result.report.fusions == {"Conv": 1, "Conv+Sigmoid+Bias": 1, "Gate+Conv": 1}
    assert "Pointwise" not in ops(result)


def test_pre_activation_joins_the_conv_and_padding_stays_zero():
    body = f"""a = Conv(x, w) c = Concat<axis=1>(a, x) n = {BATCH_NORM} r = Relu(n)
        y = Conv<pads=[1,1,1,1]>(r, v)"""
    result = check(build(body, w=W, v=(3, 10, 3, 3), **batch_norm(10)))
    assert result.report.fusions == {"Conv": 1, "BatchNorm+Relu+Conv": 1}


def test_tensor_needed_both_raw_and_activated():
    body = "v = Conv(x, w) r = LeakyRelu(v) c = Conv<pads=[1,1]>(r, u) y = Add(v, c)"
    result = check(build(body, "float[2,4,9] x", "float[?,?,?] y", w=(6, 4, 1), u=(6, 6, 3)))
    assert result.report.fusions == {"Conv": 1, "LeakyRelu+Conv+Add": 1}


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("y = Sub(z, c)", "Conv+Scale+Add"),
        ("y = Sub(c, z)", "Conv+Scale+Add+Scale"),
        (
            "n = BatchNormalization(c, gamma, beta, mean, var) d = Sub(z, n) y = Relu(d)",
            "Conv+BatchNorm+Scale+Add+Relu",
        ),
    ],
)
def test_a_difference_is_a_residual(body, pattern):
    model = build(f"c = Conv(x, w) {body}", XZ, w=W, **batch_norm(6))
    assert check(model).report.fusions == {pattern: 1}
