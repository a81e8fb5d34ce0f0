"""Sums over a leading factor of the channels, as in ResNeSt, and over stacked tensors."""

import pytest

from tests.support import joined_graphs
from tests.support.attention_graphs import split_attention
from tests.support.block_graphs import SIZES
from tests.support.graphs import Y, attributes, build, check, initializer, nodes, ops


def input_channels(result):
    return [initializer(result.model, n.input[1]).shape[-1] for n in nodes(result, "FusedConv")]


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("radix", [2, 4])
@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_the_convs_that_read_the_sums_take_them(radix, opset, precision):
    result = check(split_attention(radix, opset=opset), SIZES, precision=precision)
    assert not ops(result).keys() & {"ReduceSum", "Pointwise", "Split", "ChannelSplit"}
    assert ops(result)["GlobalPool"] == 1
    assert input_channels(result) == [3, 8 * radix, 8, 8 * radix]
    assert result.report.fusions["Gate+Conv"] == 1


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("radix", [2, 3])
@pytest.mark.parametrize("tail", [(8, 8, 3, 3), (1100, 8, 1, 1)])
def test_otherwise_each_slice_is_read_once_where_it_lies(radix, opset, tail):
    result = check(split_attention(radix, tail, opset), SIZES)
    assert (ops(result)["ReduceSum"], ops(result)["Pointwise"]) == (0, radix)
    starts = {attributes(node)["input_start"] for node in nodes(result, "Pointwise")}
    assert starts == set(range(0, 8 * radix, 8))
    (split,) = nodes(result, "ChannelSplit")
    assert split.input[0].startswith("gate")
    assert input_channels(result)[-1] == 8


def test_a_sum_that_is_kept_in_float32_is_not_folded():
    result = check(split_attention(), SIZES, precision="fp16", keep_fp32=["mixed"])
    assert input_channels(result)[-1] == 8
    assert len(result.report.kept_wide) >= ops(result)["Pointwise"] == 2


def summed(target=(2, 2, 8, 5, 7), axes=(1,), keep=0, source="c", tail="Relu (s)", **options):
    body = f"""
        c = Conv (x, w) r = Reshape ({source}, target)
        s = ReduceSum <keepdims = {keep}> (r, axes) y = {tail}
    """
    return build(body, w=(16, 4, 1, 1), target=list(target), axes=list(axes), **options)


@pytest.mark.parametrize("axes", [(1,), (-4,)])
def test_a_plain_sum_is_one_pass(axes):
    result = check(summed(axes=axes, tail="Conv (s, w2)", w2=(4, 8, 3, 3)))
    assert ops(result) == {"FusedConv": 2, "Pointwise": 1}


def test_a_sum_that_the_caller_keeps_is_still_computed():
    model = summed(tail="GlobalAveragePool (s)", outputs=f"{Y}, float[?,?,?,?] s")
    assert "ReduceSum" not in ops(check(model))


@pytest.mark.parametrize("tail", ["GlobalMaxPool (s)", "ReduceMean (s, last)"])
def test_only_a_spatial_mean_moves_ahead_of_the_sum(tail):
    assert ops(check(summed(tail=tail, last=[3]))).keys() & {"Add", "Pointwise"}


@pytest.mark.parametrize(
    "options",
    [
        {"axes": (2,)},
        {"axes": (1, 2), "outputs": "float[?,?,?] y"},
        {"keep": 1, "outputs": "float[?,?,?,?,?] y"},
        {"target": (2, 2, 8, 7, 5)},
        {"target": (1, 2, 16, 5, 7)},
        {"target": (2, 16, 1, 5, 7)},
        {"target": (2, 2, 2, 5, 7), "source": "x", "outputs": f"{Y}, float[?,?,?,?] c"},
    ],
)
def test_other_sums_are_left(options):
    assert ops(check(summed(**options)))["ReduceSum"] == 1


@pytest.mark.parametrize("shape", ["2,2,1,1,1", "2,1,8,1,1", "2,2,8,5,1"])
def test_a_product_with_something_other_than_a_gate_is_left(shape):
    body = """
        c = Conv (x, w) r = Reshape (c, target) p = Mul (r, g)
        y = ReduceSum <keepdims = 0> (p, axes)
    """
    inputs = f"float[2,4,5,7] x, float[{shape}] g"
    model = build(body, inputs, w=(16, 4, 1, 1), target=[2, 2, 8, 5, 7], axes=[1])
    assert ops(check(model))["ReduceSum"] == 1


def test_a_gate_that_adds_an_axis_is_left():
    body = """
        c = Conv (x, w) r = Reshape (c, target) p = Mul (r, g)
        y = ReduceSum <keepdims = 0> (p, axes)
    """
    inputs = "float[2,4,7] x, float[3,2,2,1,1] g"
    model = build(body, inputs, w=(4, 4, 1), target=[2, 2, 2, 7], axes=[1])
    assert ops(check(model))["ReduceSum"] == 1


@pytest.mark.parametrize("batch", [1, 2])
def test_a_gate_may_come_from_anywhere_and_serve_all_samples(batch):
    body = """
        c = Conv (x, w) r = Reshape (c, target) p = Mul (g, r)
        s = ReduceSum <keepdims = 0> (p, axes) y = Conv (s, w2)
    """
    weights = {"w": (16, 4, 1, 1), "w2": (4, 8, 1, 1), "target": [2, 2, 8, 5, 7], "axes": [1]}
    model = build(body, "float[2,4,5,7] x, float[M,2,8,1,1] g", **weights)
    assert "ReduceSum" not in ops(check(model, {"M": batch}))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("axis", [0, 1, 3, -1])
def test_a_stack_that_is_only_summed_is_its_convs_residuals(count, axis):
    result = check(joined_graphs.stack(count, axis), joined_graphs.SIZES)
    assert ops(result) == {"FusedConv": count + 1}


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_selective_kernel_writes_its_paths_into_one_tensor(count, precision):
    model = joined_graphs.selective_kernel(count)
    counts = ops(check(model, joined_graphs.SIZES, precision=precision))
    assert not counts.keys() & {"ReduceSum", "Concat", "ChannelConcat", "ChannelInsert"}
    assert counts["Pointwise"] == count


@pytest.mark.parametrize(
    "readers",
    [
        "s = ReduceSum <keepdims = 0> (stack, other)",
        "k = ReduceSum (stack, axis) s = Squeeze (k, axis)",
        "k = ReduceSum <keepdims = 0> (stack, axis) m = ReduceMax <keepdims = 0> (stack, axis) "
        "s = Add (k, m)",
    ],
    ids=["other axis", "kept axis", "other reader"],
)
def test_other_sums_of_a_stack_are_left(readers):
    model = joined_graphs.stack(8, 2, readers, other=[1])
    assert ops(check(model, joined_graphs.SIZES))["ReduceSum"] == 1
