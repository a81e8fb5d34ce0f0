"""Parallel linear branches of one tensor become one conv."""

import numpy as np
import pytest

from tests.support.graphs import batch_norm, build, check, ops

WIDE = "Conv <group = {0}, pads = [1, 2, 1, 2], strides = {1}> (t, w35, b)"
NARROW = "Conv <group = {0}, strides = {1}> (t, w11)"
NORM = "BatchNormalization (t, gamma, beta, mean, var)"
MIXER = f"""
    p = {WIDE} q = {NARROW} n = {NORM} pq = Add (p, q) all = Add (n, pq) again = {NORM}
    less = Sub (all, again) scaled = Mul (layer_scale, less) s = Add (t, scaled)
"""
PAIR = f"p = {WIDE} q = {NARROW} s = Add (q, p)"


def branches(body, group=8, strides=(1, 1), inputs="float[n,4,h,w] x", **options):
    body = f"c = Conv (x, w) t = Relu (c) {body.format(group, list(strides))} y = Tanh (s)"
    weights = {"w35": (8, 8 // group, 3, 5), "w11": (8, 8 // group, 1, 1), "b": (8,)}
    weights |= {"w53": (8, 8 // group, 5, 3), "layer_scale": (8, 1, 1), **batch_norm(8)}
    return build(body, inputs, w=(8, 4, 1, 1), **weights, **options)


def merges(model, **options):
    result = check(model, {"n": 2, "h": 6, "w": 7}, **options)
    return result.report.blocks["parallel branches as one convolution"], ops(result)


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("group", [1, 2, 8])
def test_a_mixer_is_one_conv(group, precision):
    count, counts = merges(branches(MIXER, group), precision=precision)
    assert count == 1
    assert counts.keys() <= {"FusedConv", "MobileConv", "Transpose", "Cast"}


@pytest.mark.parametrize("group", [1, 8])
def test_a_strided_pair_is_one_conv(group):
    assert merges(branches(PAIR, group, strides=(2, 2)))[0] == 1


@pytest.mark.parametrize("group", [1, 8])
def test_a_conv_takes_a_norm_of_its_input_that_would_need_a_pass(group):
    count, counts = merges(branches(f"p = {WIDE} n = {NORM} s = Add (p, n)", group))
    assert (count, counts["Pointwise"]) == (1, 0)


def test_a_16_bit_model():
    model = branches(
        MIXER, inputs="float16[n,4,h,w] x", outputs="float16[?,?,?,?] y", dtype=np.float16
    )
    assert merges(model, tolerance=2**-7)[0] == 1


@pytest.mark.parametrize(
    "model",
    [
        branches(PAIR, group=1),
        branches(f"p = {WIDE} s = Add (p, t)"),
        branches(PAIR, outputs="float[?,?,?,?] y, float[?,?,?,?] q"),
        branches(PAIR.replace("[1, 2, 1, 2]", "[2, 2, 0, 2]")),
        branches(PAIR.replace("(t, w11)", "(c, w11)")),
        branches(f"p = {WIDE} q = Conv <group = 8, pads = [2, 1, 2, 1]> (t, w53) s = Add (p, q)"),
    ],
    ids=["dense pair", "residual", "shared", "off centre", "other input", "no largest window"],
)
def test_branches_are_left(model):
    assert merges(model)[0] == 0


def test_branches_are_left_without_block_fusion():
    assert merges(branches(MIXER), block_fusion=False)[0] == 0
