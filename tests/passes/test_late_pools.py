"""A 3x3 mean moves behind the 1x1 convolution that narrows its result."""

import numpy as np
import pytest

import onnxfuse
from tests.support.graphs import ALL_MODES, build, check, feeds, ops, run
from tests.support.merged_graphs import BOX, SIZES, pooled_branches

MOVED = "average pool behind its convolution"
UNCOUNTED = BOX.replace("pad = 1", "pad = 0")
WEIGHTS = np.random.default_rng(1).normal(scale=0.2, size=(8, 32, 1, 1)).astype(np.float32)


def branch(pool=BOX, rest="c = Conv (p, w, b) y = Relu (c)", **weights):
    """Its first convolution copies the input, so that a test can choose what the pool reads."""
    copy = np.eye(32, dtype=np.float32).reshape(32, 32, 1, 1)
    given = {"copy": copy, "w": WEIGHTS, "b": (8,)} | weights
    return build(f"a = Conv (x, copy) p = {pool} (a) {rest}", "float[N,32,H,W] x", **given)


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 5), (6, 7)])
def test_the_border_keeps_its_whole_bias(precision, height, width):
    sizes = {"N": 2, "H": height, "W": width}
    result = check(branch(b=[3.0] * 8), sizes, precision=precision, modes=ALL_MODES)
    assert result.report.blocks[MOVED] == 1
    assert not ops(result).keys() & {"Pool", "Pointwise"}


@pytest.mark.parametrize(
    "rest",
    [
        "y = Conv (p, w)",
        "c = Conv (p, w, b) y = LeakyRelu <alpha = 0.3> (c)",
        "c = Conv (p, w, b) d = Sigmoid (c) y = Conv (d, v)",
    ],
)
def test_the_activation_follows_the_mean(rest):
    result = check(branch(rest=rest, v=(16, 8, 1, 1)), SIZES, precision="fp16")
    assert result.report.blocks[MOVED] == 1


def test_filters_that_are_padded():
    weights = {"w": (5, 32, 1, 1), "b": (5,), "v": (8, 5, 3, 3)}
    model = branch(rest="c = Conv (p, w, b) d = Relu (c) y = Conv (d, v)", **weights)
    assert check(model, SIZES, precision="fp16").report.blocks[MOVED] == 1


@pytest.mark.parametrize(
    "pool",
    [UNCOUNTED, "AveragePool <kernel_shape = [3, 3]>", BOX.replace("1, 1, 1, 1", "0, 1, 2, 0")],
)
def test_any_other_padding_costs_a_launch_and_so_needs_a_large_map(pool):
    model, sizes = branch(pool), {"N": 2, "H": 180, "W": 200}
    assert MOVED not in onnxfuse.optimize(model).report.blocks
    assert MOVED not in onnxfuse.optimize(model, shapes={"x": (2, 32, 90, 100)}).report.blocks
    result = check(model, sizes, shapes={"x": (2, 32, 180, 200)})
    assert result.report.blocks[MOVED] == ops(result)["Pool"] == ops(result)["Pointwise"] == 1


def test_a_pointwise_writes_its_part_of_the_concat():
    model, sizes = pooled_branches(UNCOUNTED), {"N": 3, "H": 120, "W": 136}
    result = check(model, sizes, precision="fp16", shapes={"x": (3, 3, 120, 136)})
    assert ops(result) == {"FusedConv": 8, "Pool": 2, "Pointwise": 2}


@pytest.mark.parametrize(
    "options",
    [
        {"pool": "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"},
        {"pool": BOX.replace(">", ", strides = [2, 2]>")},
        {"pool": BOX.replace("3, 3", "5, 3")},
        {"w": (16, 32, 1, 1), "b": (16,)},
        {"w": (8, 32, 3, 3)},
        {"rest": "y = Conv <strides = [2, 2]> (p, w, b)"},
        {"rest": "y = Conv <pads = [1, 1, 1, 1]> (p, w, b)"},
        {"rest": "y = Conv <group = 2> (p, w, b)", "w": (8, 16, 1, 1)},
        {"rest": "r = Relu (p) y = Conv (r, w, b)"},
        {"rest": "c = Conv (p, w, b) y = Concat <axis = 1> (c, p)"},
        {"rest": "c = Conv (p, w, b) z = Conv (x, w) r = Relu (z) y = Mul (c, r)"},
        {"rest": "c = Conv (p, w, b) y = PRelu (c, slope)", "slope": (8, 1, 1)},
        {"w": WEIGHTS / 4096},
    ],
    ids=[
        *("maximum", "strided pool", "other window", "many filters", "3x3", "strided", "padded"),
        *("grouped", "not linear", "other reader", "residual", "slopes", "tiny weights"),
    ],
)
def test_only_a_mean_that_commutes_and_saves_work_moves(options):
    assert MOVED not in check(branch(**options), SIZES, precision="fp16").report.blocks


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_the_same_pixels(value):
    # With no zero and no mixed signs in a filter, an infinity stays one.
    mix, signs = np.full((32, 32, 1, 1), 0.25, np.float32), np.sign(WEIGHTS[:, :1])
    model = branch(rest="y = Conv (p, w, b)", copy=mix, w=signs * abs(WEIGHTS))
    inputs = feeds(model, SIZES)
    inputs["x"][1, 5, 0, 3] = value
    assert (~np.isfinite(run(model, inputs)[0])).sum() == 8 * 2 * 3
    assert check(model, inputs=inputs, modes=ALL_MODES).report.blocks[MOVED] == 1


def test_a_lone_pixel_that_the_mean_flattens_does_not_overflow_float16():
    model = branch(w=np.ones_like(WEIGHTS))
    x = np.zeros((1, 32, 5, 5), np.float32)
    x[0, :, 2, 2] = 15000  # Their sum is 7 times the largest float16.
    result = check(model, inputs={"x": x}, precision="fp16", modes=ALL_MODES)
    assert result.report.blocks[MOVED] == 1
