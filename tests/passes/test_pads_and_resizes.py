"""Pads, crops and resizes that become part of a conv, or stay in its region."""

import itertools

import numpy as np
import pytest

from onnxfuse.pipeline import optimize
from tests.support.around_graphs import CHANNELS, FLOOR, SIZES, model, padded, spatial, upsampled
from tests.support.graphs import attributes, check, nodes, ops, transposes_between_convs

OPEN = pytest.mark.parametrize("is_open", [False, True])
K = np.array([1, 1, 2, 2], np.float32)


@OPEN
@pytest.mark.parametrize("mode", ["reflect", "edge"])
@pytest.mark.parametrize("amounts", [[3, 1], [1, 2, 3, 0], [1, 0, 2, 1, 1, 0]])
def test_a_pad_and_the_activation_before_it_are_the_convs(mode, amounts, is_open):
    result = check(padded(mode, amounts, is_open), SIZES)
    last = attributes(nodes(result, "FusedConv")[-1])
    assert (last["pad_mode"], last["pads"], ops(result)["Pad"]) == (mode, amounts, 0)
    assert f"{mode.title()}Pad+Conv" in result.report.fusions


@pytest.mark.parametrize(
    ("mode", "conv"),
    [("reflect", "Same(p, w)"), ("edge", "Same(p, w)"), ("edge", "ConvTranspose(p, w)")],
)
def test_a_pad_that_the_conv_cannot_hold_stays(mode, conv):
    assert ops(check(padded(mode, [1, 1, 1, 1], conv=conv)))["Pad"] == 1


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.product(["constant", "reflect", "edge"], repeat=2))
)
def test_two_pads_join_only_where_that_is_one_longer_pad(first, second):
    body = f'p = Pad<mode="{first}">(x, n) q = Pad<mode="{second}">(p, n) y = Conv(q, w)'
    result = check(model(body, n=spatial([1, 2]) * 2))
    assert ops(result)["Pad"] == (first != second or first == "reflect")


def test_a_reflection_as_long_as_its_axis_is_left_to_the_runtime():
    assert ops(optimize(padded("reflect", [4, 0, 0, 0])))["Pad"] == 1


def test_a_pad_in_float32_between_casts_is_folded():
    body = 'f = Cast<to=1>(x) p = Pad<mode="reflect">(f, n) h = Cast<to=10>(p) y = Conv(h, w)'
    result = check(model(body, half=True, n=spatial([1, 1]) * 2), tolerance=2**-9)
    assert ops(result) == {"FusedConv": 1}


@OPEN
@pytest.mark.parametrize(
    ("conv", "start", "end", "pads"),
    [
        ("Conv<pads=[2,2]>", 0, "minus_two", [2, 0]),
        ("Conv<pads=[4,4], strides=[2]>", 1, "minus_two", [2, 0]),
        ("Conv<pads=[2,2]>", 1, "all", [1, 2]),
        ("ConvTranspose<strides=[2]>", 1, "minus_two", [1, 2]),
        ("ConvTranspose<strides=[2], pads=[1,0]>", 0, "computed", [1, 2]),
        ("Conv<pads=[1,1]>", 0, "minus_two", None),
    ],
)
def test_a_crop_moves_into_the_padding(conv, start, end, pads, is_open):
    body = f"""c = {conv}(x, w) size = Shape<start=2>(c) computed = Add(size, minus_two)
        s = Slice(c, start, {end}, axis) y = Relu(s)"""
    values = {"start": [start], "minus_two": [-2], "all": [2**63 - 1], "axis": [-1]}
    result = check(model(body, 1, is_open, **values), SIZES)
    (fused,) = nodes(result, "FusedConv") + nodes(result, "FusedConvTranspose")
    assert (attributes(fused)["pads"], ops(result)["Slice"]) == (pads or [1, 1], pads is None)


@pytest.mark.parametrize("other", ["z = Neg(c)", "l = Shape(c) z = Cast<to=1>(l)"])
def test_a_crop_stays_if_anything_else_sees_the_whole_result(other):
    body = f"""c = Conv<pads=[2,2]>(x, w) s = Slice(c, start, end, axis) {other}
        m = ReduceMax(z) y = Add(s, m)"""
    result = check(model(body, 1, True, start=[0], end=[-2], axis=[2]), SIZES)
    assert ops(result)["Slice"] == 1


def is_folded(result):
    left = ops(result).keys() & {"Resize", "Upsample", "SpatialResize"}
    assert bool(left) != ("FusedConvTranspose" in ops(result))
    return not left


@OPEN
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("factors", [(2,), (2, 2), (4, 3), (2, 2, 2)])
def test_a_repeat_and_its_conv_are_a_transposed_conv(factors, mode, is_open):
    result = check(upsampled(factors, mode, is_open=is_open), SIZES)
    assert ops(result) == {"FusedConv": 1, "FusedConvTranspose": 1}
    found = attributes(nodes(result, "FusedConvTranspose")[0])
    assert found["strides"] == list(factors)
    assert found.get("pad_mode") == (None if mode == "constant" else "edge")


@pytest.mark.parametrize(
    ("factors", "mode", "pad", "taps", "folds"),
    [
        ((1, 2), "constant", 1, 3, True),
        ((1, 2), "edge", 1, 3, True),
        ((1, 2), "reflect", 1, 3, False),
        ((2, 2), "constant", 0, 3, True),
        ((2, 2), "edge", 2, 5, True),
        ((2, 2), "reflect", 2, 5, False),
        ((2, 2), "constant", 3, 3, False),
        ((2, 2), "constant", 0, 1, False),
        ((1.5, 2), "constant", 1, 3, False),
    ],
)
def test_a_repeat_is_folded_only_where_that_is_exact_and_gains(factors, mode, pad, taps, folds):
    assert is_folded(check(upsampled(factors, mode, pad, taps))) == folds


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "pytorch_half_pixel"])
def test_only_coordinates_that_repeat_are_folded(coordinates, rounding, factor):
    attrs = f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    repeats = rounding.startswith("round")
    if coordinates == "asymmetric":
        repeats = rounding == "floor" or (rounding, factor) == ("round_prefer_floor", 2)
    assert is_folded(check(upsampled((factor,), attrs=attrs))) == repeats


@pytest.mark.parametrize(
    ("sizes", "folds"),
    [
        ("new = Mul(old, two)", True),
        ("new = Add(old, old)", True),
        ("f = Cast<to=1>(old) g = Mul(f, twice) h = Floor(g) new = Cast<to=7>(h)", True),
        ("h = Div(old, two) f = Mul(h, two) new = Mul(f, two)", False),
        ("f = Mul(old, two) new = Sub(f, two)", False),
        ("f = Gather(old, swap) new = Mul(f, two)", False),
        ("f = Cast<to=10>(old) g = Cast<to=7>(f) new = Mul(g, two)", False),
    ],
)
def test_sizes_from_the_shape_must_provably_be_a_multiple(sizes, folds):
    body = f"""c = Same(x, w) lead = Shape<end=2>(c) old = Shape<start=2>(c) {sizes}
        sizes = Concat<axis=0>(lead, new) r = Resize<{FLOOR}>(c, , , sizes) y = Same(r, w)"""
    graph = model(body, is_open=True, two=2, twice=2.0, swap=[1, 0])
    assert is_folded(check(graph, SIZES | {"a": 5})) == folds


@pytest.mark.parametrize(
    ("opset", "resize"),
    [(7, "Upsample<scales=[1.0,1.0,2.0,2.0]>(x)"), (9, "Upsample(x, k)"), (10, "Resize(x, k)")],
)
def test_an_old_opsets_repeat_is_folded(opset, resize):
    graph = model(f"r = {resize} y = Same(r, w)", opset=opset, k=[1.0, 1.0, 2.0, 2.0])
    assert is_folded(check(graph))


def test_taps_are_summed_before_they_are_narrowed():
    """In float16, 2048 + 1 + 1 is 2048 step by step, and 2050 at once."""
    weight = np.zeros((CHANNELS, CHANNELS, 3, 3), np.float16)
    weight[..., :2, :2] = [[2048, 1], [1, 0]]
    graph = model(f"r = Resize<{FLOOR}>(x, , k) y = Same(r, w)", half=True, w=weight, k=K)
    fused = optimize(graph).model
    (stored,) = (t for t in fused.graph.initializer if len(t.dims) == 4)
    assert np.frombuffer(stored.raw_data, np.float16).max() == 2050


def test_taps_whose_sum_overflows_are_not_summed():
    weight = np.full((CHANNELS, CHANNELS, 3, 3), 30000, np.float16)
    graph = model(
        f"c = Same(x, w) r = Resize<{FLOOR}>(c, , k) y = Same(r, w)", half=True, w=weight, k=K
    )
    assert not is_folded(optimize(graph))


@OPEN
@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
@pytest.mark.parametrize("factors", [(2,), (2, 2, 2), (1, 1.5, 0.5)])
def test_a_linear_resize_stays_in_the_region(factors, coordinates, is_open):
    attrs = f'mode="linear", coordinate_transformation_mode="{coordinates}"'
    result = check(upsampled(factors, is_open=is_open, attrs=attrs), SIZES)
    assert ops(result) == {"FusedConv": 2, "SpatialResize": 1}
    assert not transposes_between_convs(result.model)


@OPEN
def test_a_linear_resize_outside_a_region_is_ours_in_the_models_layout(is_open):
    graph = model('r = Resize<mode="linear">(x, , k) y = Same(r, w)', is_open=is_open, k=K)
    result = check(graph, SIZES)
    assert ops(result) == {"SpatialResize": 1, "FusedConv": 1}
    assert attributes(nodes(result, "SpatialResize")[0])["layout"] == "channels_first"
