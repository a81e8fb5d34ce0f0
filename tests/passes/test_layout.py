"""Regions stay channels-last through the ops between convs, and end correctly at the others."""

import numpy as np
import pytest

from onnxfuse.ops.schema import Input
from onnxfuse.pipeline import optimize
from tests.support.graphs import (
    X,
    attributes,
    batch_norm,
    build,
    check,
    initializer,
    nodes,
    ops,
    transposes_between_convs,
)

DYNAMIC = "float[n,4,h,w] x"
SIZES = {"n": 2, "h": 5, "w": 7}
CONSTANTS = {
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "i3": [3],
    "i8": [8],
    "spatial": [-1, -2],
    "parts": [3, 5],
    "pads": [0, 0, 1, 2, 0, 0, 3, 0],
    "scales": [1.0, 1.0, 2.0, 3.0],
    "sizes": [9, 4],
    "row": (7,),
    **batch_norm(8),
}
LEADING = "s = Shape(a) l = Slice(s, i0, i2) t = Concat<axis=0>(l, sizes)"


def between(body, channels=8, inputs=X, **weights):
    """Conv to `a`, then `body` from `a` to `b`, then Conv."""
    weights = CONSTANTS | weights | {"w": (8, 4, 1, 1), "v": (5, channels, 3, 3)}
    return build(f"a = Conv(x, w) {body} y = Conv<pads=[1,1,1,1]>(b, v)", inputs, **weights)


@pytest.mark.parametrize("inputs", [X, DYNAMIC])
@pytest.mark.parametrize(
    ("body", "channels", "op"),
    [
        ("b = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1]>(a)", 8, "Pool"),
        ("b = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(a)", 8, "Pool"),
        ("b = MaxPool<kernel_shape=[2,2], dilations=[2,1]>(a)", 8, "Pool"),
        ('b = AveragePool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(a)', 8, "Pool"),
        ("b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)", 8, "Pool"),
        ("b = GlobalAveragePool(a)", 8, "GlobalPool"),
        ("b = GlobalMaxPool(a)", 8, "GlobalPool"),
        ("b = ReduceMean(a, spatial)", 8, "GlobalPool"),
        ("m = ReduceMean<keepdims=0>(a, spatial) b = Unsqueeze(m, spatial)", 8, "GlobalPool"),
        ("b = ReduceMean(a, i1)", 1, "ReduceMean"),
        ("b = ReduceMax(a, i3)", 8, "ReduceMax"),
        ("b = Concat<axis=1>(a, a)", 16, "ChannelConcat"),
        ("b = Concat<axis=-1>(a, a)", 8, "Concat"),
        ("c, b = Split<axis=1>(a, parts)", 5, "ChannelSplit"),
        ("c, b = Split<axis=1, num_outputs=2>(a)", 4, "ChannelSplit"),
        ("c, b = Split<axis=2, num_outputs=2>(a)", 8, "Split"),
        ("b = Slice(a, i1, i3, i1)", 2, "ChannelSplit"),
        ("b = Slice(a, i1, i8, i3, i2)", 8, "Slice"),
        ('b = Pad<mode="reflect">(a, pads)', 8, "Pad"),
        ("b = Resize(a, , scales)", 8, "SpatialResize"),
        (f'{LEADING} b = Resize<mode="linear">(a, , , t)', 8, "SpatialResize"),
        ("b = Resize<axes=[3,2]>(a, , , sizes)", 8, "SpatialResize"),
        ("e = Erf(a) b = Sub(e, a)", 8, "Erf"),
        ("c = Greater(a, a) n = Neg(a) b = Where(c, a, n)", 8, "Where"),
        ("b = Softmax<axis=1>(a)", 8, "Softmax"),
        (
            "n = BatchNormalization(a, gamma, beta, mean, var) b = Concat<axis=1>(n, a)",
            16,
            "Pointwise",
        ),
    ],
)
def test_region_goes_through(body, channels, op, inputs):
    result = check(between(body, channels, inputs), SIZES, block_fusion=False)
    assert op in ops(result)
    assert not transposes_between_convs(result.model)


@pytest.mark.parametrize("inputs", [X, DYNAMIC])
@pytest.mark.parametrize(
    ("groups", "perm"),
    [([2, 4], [0, 2, 1, 3, 4]), ([4, 2], [0, 2, 1, 3, 4]), ([2, 2, 2], [0, 3, 1, 2, 4, 5])],
)
def test_a_channel_shuffle_is_a_gather(groups, perm, inputs):
    body = f"""s = Shape(a) n = Slice(s, i0, i1) hw = Slice(s, i2, i8)
        t = Concat<axis=0>(n, groups, hw) g = Reshape(a, t)
        p = Transpose<perm={perm}>(g) r = Reshape(p, s) b = MaxPool<kernel_shape=[2,2]>(r)"""
    result = check(between(body, 8, inputs, groups=groups), SIZES)
    assert ops(result)["ChannelGather"] == 1
    assert not transposes_between_convs(result.model)


def test_a_shuffle_of_pixels_is_no_gather():
    body = "s = Shape(a) g = Reshape(a, split) p = Transpose<perm=[0,1,3,2]>(g) b = Reshape(p, s)"
    assert not ops(check(between(body, split=[0, 0, 7, 5]))).keys() & {"Gather", "ChannelGather"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("b = LRN<size=3>(a)", "it has no channels-last form"),
        ("b = Softmax<axis=2>(a)", "it does not run along the innermost axis"),
        ('b = Resize<mode="cubic">(a, , scales)', "no channels-last form of this resize"),
        (
            "m, i = MaxPool<kernel_shape=[2,2]>(a) b = Cast<to=1>(i)",
            "its indices are used",
        ),
    ],
)
def test_op_without_a_rule_ends_the_region(body, reason):
    result = check(between(body))
    assert ops(result)["FusedConv"] == 2
    assert len(result.report.transposes) == ops(result)["Transpose"]
    assert reason in result.report.stores[0].reason


@pytest.mark.parametrize("opset", [10, 18, 19, 22])
@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
@pytest.mark.parametrize("kernel", [2, 3])
def test_pool_with_ceil_mode(op, kernel, opset):
    window = f"kernel_shape=[{kernel},{kernel}], strides=[2,3], pads=[1,1,0,1], ceil_mode=1"
    model = build(f"a = Conv(x, w) y = {op} {window}>(a)", opset=opset, w=(8, 4, 1, 1))
    assert "Pool" in ops(check(model))


@pytest.mark.parametrize("shape", ["Shape(a)", "Shape<start=1, end=-1>(a)"])
def test_shape_reports_the_original_order(shape):
    body = f"a = Conv(x, w) y = {shape}"
    result = check(build(body, DYNAMIC, "int64[?] y", w=(8, 4, 1, 1)), SIZES)
    assert "Transpose" not in ops(result)


@pytest.mark.parametrize("inputs", [X, DYNAMIC])
def test_convnext_block_cancels_its_transposes(inputs):
    body = """d = Conv<group=8, pads=[1,1,1,1]>(a, k) t = Transpose<perm=[0,2,3,1]>(d)
        n = LayerNormalization(t, gamma, beta) m = MatMul(n, u) p = Add(m, beta) r = Relu(p)
        o = Transpose<perm=[0,3,1,2]>(r) b = Add(a, o)"""
    result = check(between(body, inputs=inputs, k=(8, 1, 3, 3), u=(8, 8)), SIZES)
    assert ops(result) == {"FusedConv": 3, "LayerNorm": 1, "FusedGemm": 1}


def test_keras_model_needs_no_transpose():
    body = """t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) u = Transpose<perm=[0,2,3,1]>(c)
        a = Add(u, b) r = Relu(a) s = Transpose<perm=[0,3,1,2]>(r)
        p = MaxPool<kernel_shape=[2,2]>(s) y = Transpose<perm=[0,2,3,1]>(p)"""
    result = check(build(body, "float[2,5,7,3] x", w=(8, 3, 3, 3), b=(8,)))
    assert ops(result) == {"FusedConv": 1, "Pool": 1}
    assert result.report.fusions == {"Conv+Bias+Relu": 1}


def test_stem_reads_the_input_as_it_is():
    body = "a = Conv(x, w) b = Conv(x, v) y = Sub(a, b)"
    result = check(
        build(body, "float[2,3,5,7] x", w=(8, 3, 3, 3), v=(8, 3, 3, 3)), precision="fp16"
    )
    for conv in nodes(result, "FusedConv"):
        assert (conv.input[Input.X], attributes(conv)["input_layout"]) == ("x", "channels_first")


@pytest.mark.parametrize("inputs", [X, "float[n,4,5,7] x"])
@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("p = GlobalAveragePool(a) f = Flatten(p) g = Gemm<transB=1>(f, u, b)", (3, 8)),
        ("p = GlobalAveragePool(a) f = Flatten(p) g = Gemm<alpha=2.0, beta=0.5>(f, u, b)", (8, 3)),
        ("f = ReduceMean<keepdims=0>(a, spatial) m = MatMul(f, u) g = Add(m, b)", (8, 3)),
        ("f = Flatten(a) g = Gemm<transB=1>(f, u, b)", (3, 280)),
        ("p = AveragePool<kernel_shape=[1,1]>(a) f = Reshape(p, flat) g = Gemm(f, u)", (280, 3)),
    ],
)
def test_head_becomes_fused_gemm(body, weight, inputs):
    constants = {"w": (8, 4, 1, 1), "u": weight, "b": (3,), "spatial": [2, 3], "flat": [-1, 280]}
    model = build(f"a = Conv(x, w) {body} y = Relu(g)", inputs, "float[?,3] y", **constants)
    found = ops(check(model, SIZES))
    assert found["FusedGemm"] == 1
    assert found.keys() <= {"FusedConv", "GlobalPool", "Reshape", "Flatten", "FusedGemm"}


def test_matmul_outside_any_region_is_left():
    model = build("y = MatMul(x, u)", u=(7, 3))
    assert optimize(model).model == model


def test_slices_joined_in_order_are_read_in_place():
    body = "p, q = Split<axis=1>(a, parts) c = Conv(q, u) b = Concat<axis=1>(p, q, c)"
    result = check(between(body, 12, u=(4, 5, 1, 1)), block_fusion=False)
    assert len(nodes(result, "ChannelConcat")[0].input) == 2
    # The first slice's 3 channels are padded to 4.
    assert [attributes(split)["starts"] for split in nodes(result, "ChannelSplit")] == [[4]]


def test_slices_joined_in_another_order_are_copied():
    result = check(between("p, q = Split<axis=1>(a, parts) b = Concat<axis=1>(q, p)"))
    assert (ops(result)["ChannelSplit"], ops(result)["ChannelConcat"]) == (1, 1)


@pytest.mark.parametrize(("parts", "splits"), [([8, 3], 0), ([7, 4], 1)])
def test_detection_head_does_not_join_what_it_splits(parts, splits):
    body = """small = MaxPool<kernel_shape=[2,2]>(x)
        a = Conv(x, w) b = Conv(x, v) c = Concat<axis=1>(a, b) d = Reshape(c, flat)
        e = Conv(small, w) f = Conv(small, v) g = Concat<axis=1>(e, f) h = Reshape(g, flat)
        j = Concat<axis=2>(d, h) p, q = Split<axis=1>(j, parts) r = Conv(p, u) s = Sigmoid(q)
        y = Concat<axis=1>(r, s)"""
    weights = {"w": (8, 4, 1, 1), "v": (3, 4, 1, 1), "u": (2, parts[0], 1)}
    result = check(build(body, X, "float[?,?,?] y", flat=[2, 11, -1], parts=parts, **weights))
    assert ops(result)["ChannelSplit"] == splits
    assert "Concat" not in ops(result)


PADDED = """a = Conv(x, w, b) r = Sigmoid(a) d = Conv<group=18, pads=[1,1,1,1]>(r, k) s = Add(d, r)
    p = MaxPool<kernel_shape=[2,2]>(s) y = Conv(p, v)"""
PADDED_WEIGHTS = {"w": (18, 4, 1, 1), "b": (18,), "k": (18, 1, 3, 3), "v": (5, 18, 1, 1)}


def filters(result):
    weights = (conv.input[Input.W] for conv in nodes(result, "FusedConv"))
    return [len(initializer(result.model, name)) for name in weights]


@pytest.mark.parametrize(
    ("precision", "channels", "padded"),
    [
        *(("fp16", *counts) for counts in [(8, 8), (18, 24), (24, 32), (40, 48), (200, 208)]),
        *(("fp16", *counts) for counts in [(240, 256), (232, 240), (728, 768)]),
        *(("keep", *counts) for counts in [(4, 4), (10, 12), (18, 24), (24, 24), (120, 128)]),
    ],
)
def test_channels_are_padded_to_lines_or_sectors_where_cheap_and_else_to_vectors(
    precision, channels, padded
):
    weights = {
        name: tuple(channels if size == 18 else size for size in shape)
        for name, shape in PADDED_WEIGHTS.items()
    }
    model = build(PADDED.replace("group=18", f"group={channels}"), **weights)
    assert filters(check(model, precision=precision)) == [padded, padded, 5]


@pytest.mark.parametrize(("channels", "padded"), [(30, 30), (84, 88), (120, 120)])
def test_wide_single_positions_are_padded_to_vectors(channels, padded):
    body = "a = Conv(x, u) p = GlobalAveragePool(a) h = Conv(p, w) r = Sigmoid(h) y = Conv(r, v)"
    weights = {"u": (16, 4, 1, 1), "w": (channels, 16, 1, 1), "v": (5, channels, 1, 1)}
    assert filters(check(build(body, **weights), precision="fp16")) == [16, padded, 5]


def test_channels_that_another_op_sees_are_not_padded():
    model = build(PADDED, X, "float[?,?,?,?] y, float[?,?,?,?] p", **PADDED_WEIGHTS)
    assert filters(check(model, precision="fp16")) == [18, 18, 5]


def test_channels_of_a_single_pixel_are_not_padded():
    body = "m = GlobalAveragePool(a) s = Conv(m, u) r = Relu(s) e = Conv(r, k) b = Mul(a, e)"
    result = check(between(body, u=(6, 8, 1, 1), k=(8, 6, 1, 1)), precision="fp16")
    assert filters(result) == [8, 6, 8, 5]


def test_empty_batch():
    model = between(
        "p = GlobalAveragePool(a) m = Mul(a, p) b = Concat<axis=2>(m, a)", inputs=DYNAMIC
    )
    result = check(model, inputs={"x": np.zeros((0, 4, 5, 7), np.float32)})
    assert ops(result)["FusedConv"] == 2
