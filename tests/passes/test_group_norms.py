"""Group and instance norms become statistics and a prologue, in every spelling."""

import numpy as np
import onnx
import pytest

from onnxfuse.ops.schema import Input, tensor_origins
from onnxfuse.pipeline import optimize
from tests.support.graphs import (
    assert_close,
    attributes,
    build,
    check,
    computed_type,
    element_types,
    feeds,
    initializer,
    nodes,
    ops,
    rounding_each_result,
    run,
    transposes_between_convs,
)
from tests.support.norm_graphs import BLOCKS, SIZES, SPELLINGS, UNBIASED, between_convs

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
INSTANCE = SPELLINGS["instance"][0]
TORCH = SPELLINGS["torch"][0]


def inner_ops(result):
    """Without the change of layout and type at the output, and the reshapes, which copy nothing."""
    ignored = ("Reshape", "Unsqueeze", "Squeeze")
    return [
        node.op_type
        for node in result.model.graph.node
        if node.op_type not in ignored
        and not (node.op_type in ("Transpose", "Cast") and node.output[0].startswith("y"))
    ]


def assert_two_convs(result, group_channels):
    assert inner_ops(result) == ["FusedConv", "FusedConv"]
    first, second = nodes(result, "FusedConv")
    assert attributes(first)["norm_group_channels"] == group_channels
    assert second.input[Input.INPUT_NORM] == first.output[1]
    assert not result.report.unfused_norms


@pytest.mark.parametrize(("axes", "is_open"), [(1, True), (2, False), (2, True), (3, False)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_leaves_two_convs(spelling, axes, is_open):
    body, group_channels, opset = SPELLINGS[spelling]
    model = between_convs(body, axes=axes, opset=opset, is_open=is_open)
    assert_two_convs(check(model, SIZES), group_channels)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp16", np.float32), ("bf16", np.float32), ("keep", np.float16), ("fp32", np.float16)],
)
@pytest.mark.parametrize("spelling", ["instance", "torch", "two passes"])
def test_no_cast_is_left_at_any_precision(spelling, precision, dtype):
    body, group_channels, _ = SPELLINGS[spelling]
    model = between_convs(body, dtype=dtype)
    result = check(model, precision=precision, tolerance=2**-4 if precision == "bf16" else 2**-7)
    first, second = nodes(result, "FusedConv")
    assert list(second.input[:: Input.INPUT_NORM]) == list(first.output)
    assert attributes(first)["norm_group_channels"] == group_channels


@pytest.mark.parametrize(
    "body",
    [
        "f = Cast<to=1>(a) u = InstanceNormalization(f, wide, wide) b = Cast<to=10>(u)",
        "f = Cast<to=1>(a) u = InstanceNormalization(f, wide, wide) s = Sigmoid(u) k = Mul(s, u)"
        " b = Cast<to=10>(k)",
        "g = Reshape(a, flat) f = Cast<to=1>(g) u = InstanceNormalization(f, wide, wide)"
        " h = Cast<to=10>(u) z = Shape(a) k = Reshape(h, z) b = Mul(k, gamma_first)",
    ],
)
def test_a_mixed_precision_models_casts_go(body):
    model = between_convs(body, dtype=np.float16, wide=np.linspace(1, 2, 12, dtype=np.float32))
    assert_two_convs(check(model, tolerance=2**-8), 1)


def test_an_unbiased_variance_is_converted_exactly():
    result = check(between_convs(UNBIASED))
    assert_two_convs(result, 1)
    epsilon = attributes(nodes(result, "FusedConv")[0])["norm_epsilon"]
    assert epsilon == pytest.approx(0.01 * 34 / 35)


def test_a_layer_norm_over_a_whole_sample_is_one_group():
    gain = np.broadcast_to(np.linspace(1, 2, 12, dtype=np.float32)[:, None, None], (12, 5, 7))
    model = between_convs("b = LayerNormalization<axis=1>(a, gain)", gain=gain.copy())
    assert_two_convs(check(model), 12)


def test_sums_stand_for_means_at_a_fixed_size():
    body = (
        "t = ReduceSum(a, spatial) m = Div(t, count) c = Sub(a, m) p = Mul(c, c)"
        " q = ReduceSum(p, spatial) v = Div(q, count) e = Add(v, eps) s = Sqrt(e) b = Div(c, s)"
    )
    assert_two_convs(check(between_convs(body, count=35.0)), 1)


CENTRED = "m = ReduceMean(a, spatial) c = Sub(a, m) p = Mul(c, c) v = ReduceMean(p, spatial) "


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (CENTRED + "s = Sqrt(v) e = Add(s, eps) b = Div(c, e)", "added after the square root"),
        (UNBIASED, "a factor that is known only at run time"),
        ("b = InstanceNormalization<epsilon=-1e-9>(a, gamma, beta)", "its epsilon is negative"),
        (
            "g = Reshape(a, eighths) i = InstanceNormalization(g, unit, unit) z = Shape(a)"
            " b = Reshape(i, z)",
            "whole channels",
        ),
    ],
)
def test_what_is_not_our_norm_stays_with_its_reason(body, reason):
    model = between_convs(body, is_open=True, eighths=[0, 8, -1], unit=[1.0] * 8)
    result = check(model, SIZES | {"h": 6})
    (left,) = result.report.unfused_norms
    assert reason in left.reason
    assert "Norms left unfused: 1" in result.report.to_text()
    assert "Statistics" not in result.report.to_text()


@pytest.mark.parametrize(
    "body",
    [
        # Not centred, centred on another mean, and with another axis's variance.
        CENTRED + "e = Add(v, eps) s = Sqrt(e) b = Div(a, s)",
        CENTRED + "e = Add(v, eps) s = Sqrt(e) k = Mul(m, two) d = Sub(a, k) b = Div(d, s)",
        CENTRED.replace("p, spatial", "p, final") + "e = Add(v, eps) s = Sqrt(e) b = Div(c, s)",
        # Over the batch too, and over rows only.
        CENTRED.replace("spatial", "outer") + "e = Add(v, eps) s = Sqrt(e) b = Div(c, s)",
        CENTRED.replace("spatial", "final") + "e = Add(v, eps) s = Sqrt(e) b = Div(c, s)",
        # The statistics of each channel are broadcast along the width, which is as long.
        CENTRED + "e = Add(v, eps) s = Sqrt(e) k = Reshape(s, by_width) b = Div(c, k)",
    ],
)
def test_near_misses_are_not_taken(body):
    model = between_convs(body, outer=[0, 2, 3], by_width=[2, 1, 1, 12])
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = 12
    assert "Statistics" not in check(model).report.to_text()


def test_a_scale_along_the_width_is_no_channel_scale():
    model = between_convs(f"u = {INSTANCE[4:]} b = Mul(u, gamma)")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = 12
    assert ops(check(model))["Pointwise"] == 1


def test_a_norm_far_from_any_conv_is_reported():
    body = "y = Conv(x, w) z = InstanceNormalization(other, gamma, gamma)"
    ends = ("float[2,4,5,7] x, float[2,3,9] other", "float[?,?,?,?] y, float[?,?,?] z")
    result = check(build(body, *ends, w=(6, 4, 1, 1), gamma=(3,)))
    assert [left.reason for left in result.report.unfused_norms] == [
        "no fused convolution is next to it"
    ]


def test_statistics_that_others_read_are_kept_for_them():
    body = CENTRED + "e = Add(v, eps) s = Sqrt(e) u = Div(c, s) k = Conv(u, same) b = Mul(k, s)"
    result = check(between_convs(body))
    assert result.report.fusions["InstanceNorm+Conv+Mul"] == 1


EXPECTED = {
    "activation": {"FusedConv": 2},
    "residual after": {"FusedConv": 3, "Pointwise": 1},
    "residual before": {"FusedConv": 3},
    "two readers": {"FusedConv": 3, "Pointwise": 1},
    "two norms": {"FusedConv": 2, "Pointwise": 2, "NormStatistics": 1},
    "time embedding": {"FusedConv": 2},
    "adain": {"FusedConv": 2},
    "one style": {"FusedConv": 2},
    "scale and shift": {"FusedConv": 2},
    "chosen style": {"FusedConv": 2},
    # The conv cannot wait for a shift that is computed from its own result.
    "own style": {"FusedConv": 2, "NormStatistics": 1},
    "concat": {"FusedConv": 3, "Pointwise": 1, "NormStatistics": 1},
    "tokens": {"FusedConv": 2, "Pointwise": 1},
}


@pytest.mark.parametrize("block", BLOCKS)
def test_blocks(block):
    result = check(between_convs(*BLOCKS[block]))
    counts = ops(result)
    kinds = ("FusedConv", "Pointwise", "NormStatistics")
    assert {op: counts[op] for op in kinds if counts[op]} == EXPECTED[block]
    assert not transposes_between_convs(result.model)


@pytest.mark.parametrize("block", BLOCKS)
def test_blocks_in_float16(block):
    result = check(between_convs(*BLOCKS[block]), precision="fp16")
    assert not result.report.kept_wide
    casts = [node.input[0] for node in nodes(result, "Cast")]
    assert not {node.output[0] for node in nodes(result, "Pointwise")}.intersection(casts)


def test_a_scale_that_may_widen_the_batch_stays_outside():
    model = between_convs(
        BLOCKS["adain"][0], ", float[m,12,1,1] f, float[m,12,1,1] t", is_open=True
    )
    result = check(model, SIZES | {"n": 1, "m": 3})
    assert not any(nodes(result, "FusedConv")[0].input[Input.NORM_SAMPLE_SCALE :])


def test_a_float32_input_is_normalized_before_it_is_narrowed():
    body = "u = InstanceNormalization(x, gamma, gamma) y = Conv(u, w)"
    model = build(body, w=(8, 4, 3, 3), gamma=(4,))
    inputs = {"x": feeds(model)["x"] + 1000}
    result = optimize(model, precision="fp16")
    assert ops(result)["NormStatistics"] == 1
    assert_close(run(rounding_each_result(result.model), inputs), run(model, inputs), 2**-8)


def test_without_block_fusion_a_norm_is_two_nodes():
    result = check(between_convs(*BLOCKS["activation"]), block_fusion=False)
    assert inner_ops(result) == ["FusedConv", "NormStatistics", "Pointwise", "FusedConv"]
    assert not result.report.blocks


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_kept_norm_takes_no_conv_with_it(dtype):
    model = between_convs(TORCH, dtype=dtype)
    result = check(model, precision="fp16", keep_fp32=["i"])
    types = element_types(result.model)
    assert [computed_type(result.model, n) for n in nodes(result, "FusedConv")] == [FLOAT16] * 2
    assert [types[node.output[0]] for node in nodes(result, "Pointwise")] == [FLOAT]


def test_a_scale_beyond_float16_keeps_the_norm_wide():
    model = between_convs(f"u = {INSTANCE[4:]} b = Mul(u, u)", gamma=[1e6] * 12)
    result = optimize(model, precision="fp16")
    assert_close(
        run(rounding_each_result(result.model), feeds(model)), run(model, feeds(model)), 0.01
    )


@pytest.mark.parametrize(("groups", "padded"), [(12, 16), (6, 16), (3, 16), (4, 12), (1, 12)])
def test_channels_are_padded_by_whole_groups(groups, padded):
    body = f"b = GroupNormalization<num_groups={groups}>(a, gamma, beta)"
    result = check(between_convs(body, opset=21), precision="fp16")
    first = nodes(result, "FusedConv")[0]
    assert len(initializer(result.model, first.input[Input.NORM_SCALE])) == padded


def test_statistics_read_a_range_in_place():
    body = (
        "c = Conv(a, wider) p, q = Split<axis=1, num_outputs=2>(c)"
        " u = InstanceNormalization(q, gamma, beta) b = Add(p, u)"
    )
    result = check(between_convs(body, wider=(24, 12, 1, 1)))
    assert "ChannelSplit" not in ops(result)
    assert attributes(nodes(result, "NormStatistics")[0])["input_start"] >= 12


def test_the_tensors_around_a_norm_keep_their_origins():
    result = optimize(between_convs(*BLOCKS["residual after"]))
    assert {"a", "c", "b"} <= {origin.name for origin in tensor_origins(result.model).values()}
