"""Constants, no-ops, old opsets, functions and subgraphs do not hide a chain."""

import random

import numpy as np
import onnx
import pytest

from onnxfuse.errors import InputError
from onnxfuse.passes.prepare import fold_constants
from onnxfuse.pipeline import optimize
from tests.support.graphs import (
    X,
    Y,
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

W = (6, 4, 3, 3)
ONE_CHAIN = {"FusedConv": 1}
CHAIN = "c = Conv(x, w) n = BatchNormalization(c, gamma, beta, mean, var) y = Relu(n)"


@pytest.mark.parametrize(
    "body",
    [
        "i = Identity(w) j = Identity(b) c = Conv(x, i, j) k = Identity(c) y = Relu(k)",
        "c = Conv(x, w) r = Reshape(b, shape) a = Add(r, c) d = Dropout(a) y = Relu(d)",
        "c = Conv(x, w) u = Unsqueeze(b, axes) m = Mul(c, u) a = Sum(m, u) y = Relu(a)",
        "t = Transpose<perm=[0,1,3,2]>(w) s = Mul(t, t) c = Conv(x, s) y = Relu(c)",
        "c = Conv(x, w) s = Slice(c, zeros, ends, axes) y = Relu(s)",
        """f = Reshape(w, rows) s = Shape(w)
        n, m, v = BatchNormalization<training_mode=1>(f, gamma, beta, mean, var)
        k = Reshape(n, s) c = Conv(x, k) y = Relu(c)""",
        "h = Cast<to=10>(w) f = CastLike(h, x) c = Conv(x, f) r = Relu(c) y = Identity(r)",
    ],
)
def test_spelling_is_seen_through(body):
    integers = {"shape": [1, 6, 1, 1], "axes": [1, 2], "rows": [1, 6, -1], "ends": [6, 99]}
    assert (
        ops(check(build(body, w=W, b=(6,), zeros=[0, 0], **integers, **batch_norm(6)))) == ONE_CHAIN
    )


def test_reversing_slice_is_not_a_no_op():
    model = build(
        "c = Conv(x, w) y = Slice(c, back, end, axis, back)", w=W, back=[-1], end=[-99], axis=[1]
    )
    assert ops(check(model))["Slice"] == 1


def test_sum_of_three_is_two_residuals():
    body = "a = Conv(x, w) b = Conv(x, v) c = Conv(x, u) s = Sum(a, b, c) y = Relu(s)"
    assert ops(check(build(body, w=W, v=W, u=W))) == {"FusedConv": 3}


def test_weights_as_constant_nodes():
    model = build(CHAIN, w=W, **batch_norm(6))
    for tensor in model.graph.initializer:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    del model.graph.initializer[:]
    assert ops(check(model)) == ONE_CHAIN


@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_listed_as_inputs(ir_version):
    model = build(CHAIN, opset=8, w=W, **batch_norm(6))
    model.ir_version = ir_version
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    result = check(model)
    assert ops(result) == ONE_CHAIN
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert result.report.notes == [
        "5 initializers that were also listed as inputs are now constants"
    ]


def test_input_with_a_default_can_still_be_fed():
    model = build("c = Conv(x, w) y = Mul(c, gain)", f"{X}, float[1] gain", w=W, gain=[2.0])
    result = check(model, inputs=feeds(model) | {"gain": np.array([3], np.float32)})
    assert result.model.graph.input == model.graph.input


@pytest.mark.parametrize("opset", range(7, 26))
def test_every_opset(opset):
    result = check(build(CHAIN, opset=opset, w=W, **batch_norm(6)))
    assert ops(result) == ONE_CHAIN
    assert result.model.opset_import[0].version == opset


def test_opset_without_kernels_is_raised():
    body = "c = Conv(x, w) y = Relu(c)"
    result = optimize(build(body, opset=6, w=W))
    assert result.report.notes == ["the opset was raised from 6 to 7"]
    inputs = feeds(result.model)
    assert_close(run(result.model, inputs), run(build(body, w=W), inputs), 1e-5)


def test_opset_that_cannot_be_raised_is_refused():
    with pytest.raises(InputError, match=r"opset 6.*PRelu.*export it again"):
        optimize(build("c = Conv(x, w) y = PRelu(c, s)", opset=6, w=W, s=(6,)))


def test_unsorted_nodes():
    body = " ".join(f"t{i + 1} = Relu(t{i})" for i in range(600))
    model = build(f"t0 = Conv(x, w) {body} y = Neg(t600)", w=W)
    shuffled = list(model.graph.node)
    random.Random(0).shuffle(shuffled)
    del model.graph.node[:]
    model.graph.node.extend(shuffled)
    assert ops(check(model))["FusedConv"] == 1


def test_local_functions_with_overloads():
    header = '<domain: "local", opset_import: ["": 18], overload: "{}">'
    functions = (
        header.format("a")
        + "Block (x, w) => (y) { c = Conv(x, w) y = Relu(c) }"
        + header.format("b")
        + "Block (x, w) => (y) { c = Conv(x, w) y = Tanh(c) }"
    )
    body = "t = local.Block:a(x, w) y = local.Block:b(t, c)"
    model = build(body, functions=functions, w=W, c=(3, 6, 1, 1))
    model.ir_version = 10
    assert check(model).report.fusions == {"Conv+Relu": 1, "Conv+Tanh": 1}


def function(text, opsets='"": 18, "local": 1'):
    return f'<domain: "local", opset_import: [{opsets}]> {text}'


def test_function_attributes_and_their_defaults():
    functions = function(
        """Inner <steps, slope: float = 0.3> (x, w, b) => (y) {
        c = Conv<strides: ints = @steps>(x, w, b) y = LeakyRelu<alpha: float = @slope>(c) }"""
    ) + function("Outer <a> (x, w) => (y) { y = local.Inner<slope: float = @a>(x, w) }")
    body = "p = local.Inner<steps=[2,1]>(x, w) q = local.Outer<a=0.5>(p, w) y = local.Inner(q, w)"
    result = check(build(body, functions=functions, w=(4, 4, 1, 1)))
    slopes = [attributes(conv)["activation_params"][0] for conv in nodes(result, "FusedConv")]
    assert slopes == pytest.approx([0.3, 0.5, 0.3])
    assert {f.domain for f in result.model.functions} == {"ai.onnxfuse"}


def test_function_with_a_subgraph_is_called_twice():
    text = f"Block (x, flag, w) => (y) {{ {SUBGRAPHS['If']} }}"
    body = "c = local.Block(x, flag, w) y = local.Block(c, flag, p)"
    model = build(body, f"{X}, bool flag", functions=function(text), w=(4, 4, 1, 1), p=W)
    assert check(model).report.fusions.total() == 4


def test_domain_that_only_a_function_imports():
    text = "Block (x, w) => (y) { c = Conv(x, w) y = com.microsoft.FastGelu(c) }"
    functions = function(text, '"": 18, "com.microsoft": 1')
    assert ops(check(build("y = local.Block(x, w)", functions=functions, w=W)))["FusedConv"] == 1


def test_function_of_another_opset_is_inlined_only_if_its_ops_are_the_same():
    functions = function("Same (x, w) => (y) { y = Conv(x, w) }", '"": 11')
    functions += function("Other (x) => (y) { y = Softmax(x) }", '"": 11')
    model = build("c = local.Same(x, w) y = local.Other(c)", functions=functions, w=W)
    result = optimize(model)
    assert ops(result) == {"Other": 1, **ONE_CHAIN}
    assert result.model.functions[0] == model.functions[1]
    assert result.report.notes == ["local function 'Other' needs another opset"]


def test_unknown_rank_comes_from_the_weights():
    model = build("s = Squeeze(x) c = Conv(s, w) y = Relu(c)", "float[a,b,c,d,e] x", w=W)
    result = check(model, sizes=dict(zip("abcde", (2, 4, 1, 5, 7), strict=True)))
    assert result.report.fusions == {"Conv+Relu": 1}


MAP = "float[?,?,?,?]"
SUBGRAPHS = {
    "If": f"""y = If(flag) <
        then_branch = a () => ({MAP} p) {{ c = Conv(x, w) p = Relu(c) }},
        else_branch = b () => ({MAP} q) {{ c = Conv(x, w) q = Sigmoid(c) }}>""",
    "Loop": f"""y = Loop(count, , x) <body = a (int64 i, bool go, {MAP} v) => (bool on, {MAP} p) {{
        on = Identity(go) c = Conv(v, w) r = Relu(c) p = Add(r, x) }}>""",
    "Scan": f"""y, all = Scan<num_scan_inputs=1,
        body = a ({MAP} v, float s) => ({MAP} p, {MAP} q) {{
        c = Conv(v, w) p = Relu(c) q = Mul(p, s) }}>(x, steps)""",
}


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("op", SUBGRAPHS)
def test_conv_inside_a_subgraph(op, precision):
    model = build(SUBGRAPHS[op], f"{X}, bool flag", w=(4, 4, 1, 1), count=3, steps=(3,))
    for flag in (True, False):
        result = check(model, inputs=feeds(model) | {"flag": np.array(flag)}, precision=precision)
        assert ops(result)[op] == 1
        assert "Conv" not in ops(result)
        assert result.report.fusions.total() == (2 if op == "If" else 1)


@pytest.mark.parametrize("body", [SUBGRAPHS["If"], "i = Identity(w) y = Conv(x, i)"])
def test_listed_weight_that_reaches_its_conv_indirectly(body):
    model = build(body, f"{X}, bool flag, float[6,4,3,3] w", w=W)
    assert "Conv" not in ops(check(model))


def test_subgraph_initializer_that_shadows_an_outer_one():
    model = build(SUBGRAPHS["If"], f"{X}, bool flag", w=(4, 4, 1, 1))
    inner = onnx.numpy_helper.from_array(np.ones((4, 4, 1, 1), np.float32), "w")
    model.graph.node[0].attribute[0].g.initializer.append(inner)
    inputs = feeds(model) | {"flag": np.array(True)}
    expected = np.maximum(inputs["x"].sum(axis=1, keepdims=True), 0).repeat(4, axis=1)
    assert_close(run(optimize(model).model, inputs), [expected], 1e-5)


SHAPE_ARITHMETIC = """s = Shape(x) h = Gather(s, two) half = Div(h, two) e = Unsqueeze(half, zero)
    top = Slice(x, zero, e, axis) big = Greater(h, two) c = Conv(top, w) y = If(big) <
    then_branch = a () => (float[?,?,?,?] p) { p = Relu(c) },
    else_branch = b () => (float[?,?,?,?] q) { q = Neg(c) }>"""


def test_frozen_shape_folds_the_shape_arithmetic():
    model = build(SHAPE_ARITHMETIC, "float[n,4,h,7] x", w=W, two=2, zero=[0], axis=[2])
    result = check(model, sizes={"n": 2, "h": 9}, shapes={"x": (2, 4, 9, 7)})
    assert ops(result) == {"Slice": 1, **ONE_CHAIN}
    graph = result.model.graph
    declared = [
        [d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.input, *graph.output)
    ]
    assert declared == [[2, 4, 9, 7], [2, 6, 2, 5]]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"image": (1, 4, 5, 7)}, r"no input 'image'; its inputs are \['x'\]"),
        ({"x": (1, 4, 5)}, "has rank 4"),
        ({"x": (1, 3, 5, 7)}, "fixes axis 1 of input 'x' at 4"),
        ({"x": (0, 4, 5, 7)}, "positive integers"),
        ({"x": (1.5, 4, 5, 7)}, "positive integers"),
        ([1, 4, 5, 7], "must map input names"),
    ],
)
def test_wrong_shape_is_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        optimize(build("y = Conv(x, w)", "float[n,4,h,w] x", w=W), shapes=shapes)


def test_huge_constant_is_not_folded():
    body = "k = ConstantOfShape(shape) s = ReduceSum<keepdims=0>(k) c = Conv(x, w) y = Add(c, s)"
    assert ops(optimize(build(body, w=W, shape=[1 << 20, 1 << 20])))["ConstantOfShape"] == 1


def test_weight_past_the_folding_limit_is_left_with_that_reason(monkeypatch):
    monkeypatch.setattr(fold_constants, "MAX_FOLDED_WEIGHT_BYTES", 100)
    result = optimize(build("k = ConstantOfShape(shape) y = Conv(x, k)", shape=list(W)))
    assert "too large to fold" in result.report.unfused_convs[0].reason


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ('y = com.microsoft.FusedConv<activation="Relu", pads=[1,0,1,0]>(x, w, b)', "Conv+Relu"),
        (
            'y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0,1.0]>(x, w)',
            "Conv+Clip",
        ),
        (
            'y = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, w)',
            "Conv+LeakyRelu",
        ),
        ('y = com.microsoft.FusedConv<activation="Relu">(x, w, b, z)', "Conv+Add+Relu"),
        ("c = Conv(x, w) y = com.microsoft.QuickGelu<alpha=1.0>(c)", "Conv+Silu"),
        ("c = Conv(x, w) y = com.microsoft.QuickGelu(c)", "Conv"),
        ("c = Conv(x, w) y = com.microsoft.Gelu(c)", "Conv+Gelu"),
    ],
)
@pytest.mark.parametrize("opset", [10, 18])
def test_model_that_onnx_runtime_has_optimized(body, pattern, opset):
    model = build(body, f"{X}, float[2,6,3,5] z", Y, opset, w=W, b=(6,))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert check(model).report.fusions == {pattern: 1}
