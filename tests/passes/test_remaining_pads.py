"""A Pad that no conv takes goes into a pool, or runs as a conv of its own."""

import math
import random

import pytest

from tests.support.graphs import ALL_MODES, attributes, check, nodes, ops
from tests.support.joined_graphs import SIZES, keras_stem, padded, pool

AVERAGE = "AveragePool"


def test_a_stem_from_keras_takes_both_pads_and_its_pool():
    result = check(keras_stem(), SIZES, precision="fp16")
    assert ops(result) == {"FusedConv": 2}
    assert attributes(nodes(result, "FusedConv")[0])["pool_pads"] == [1] * 4


@pytest.mark.parametrize(
    ("reader", "options", "pads"),
    [
        (pool(), {}, [1, 1, 1, 1]),
        (pool(), {"opset": 9, "value": -2.0}, [1, 1, 1, 1]),
        (pool(auto_pad='"VALID"'), {"value": -math.inf, "before": "Tanh"}, [1, 1, 1, 1]),
        (pool(pads=[1, 0, 0, 1], auto_pad='"NOTSET"'), {}, [2, 1, 1, 2]),
        (pool(strides=(1, 1), ceil_mode=1), {"amounts": (0, 0, 1, 1)}, [0, 0, 1, 1]),
        (pool(AVERAGE, strides=(1, 1)), {"before": "Tanh"}, [1, 1, 1, 1]),
        (pool(AVERAGE), {"opset": 19}, [1, 1, 1, 1]),
        (pool(AVERAGE, pads=[0, 1, 0, 1], count_include_pad=1), {}, [1, 2, 1, 2]),
    ],
)
def test_a_pool_takes_its_pad(reader, options, pads):
    result = check(padded(reader, **options), SIZES, modes=ALL_MODES)
    assert ops(result) == {"FusedConv": 2, "Pool": 1}
    assert attributes(nodes(result, "Pool")[0])["pads"] == pads


@pytest.mark.parametrize(
    ("reader", "options"),
    [
        (pool(), {"before": "Tanh"}),
        (pool(), {"value": 0.5}),
        (pool(), {"mode": "edge"}),
        (pool(), {"amounts": (3, 0, 0, 0)}),
        (pool(), {"amounts": (1, -1, 1, 1)}),
        (pool(ceil_mode=1), {}),
        (pool(dilations=[2, 1]), {}),
        (pool(auto_pad='"SAME_UPPER"'), {}),
        (pool(AVERAGE, strides=(1, 1)), {"value": 0.5}),
        (pool(AVERAGE, strides=(1, 1), pads=[1, 0, 1, 0]), {}),
        (pool(AVERAGE, strides=(1, 1)), {"amounts": (0, 0, 1, 1)}),
        (pool(AVERAGE), {}),
    ],
)
def test_a_pad_that_differs_from_the_pools_own_stays(reader, options):
    assert ops(check(padded(reader, **options), SIZES))["Pad"] == 1


@pytest.mark.parametrize("channels", [1, 5, 16])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("amounts", [(3, 2), (0, 2, 4, 1), (1, 0, 2, 2, 1, 0)])
def test_in_float16_any_other_is_a_conv(amounts, mode, channels):
    model = padded("Tanh (p)", amounts, mode=mode, channels=channels)
    result = check(model, SIZES, precision="fp16", modes=ALL_MODES)
    assert (ops(result)["Pad"], ops(result)["FusedConv"]) == (0, 3)
    assert sum(count for name, count in result.report.fusions.items() if name.endswith("Pad")) == 1


@pytest.mark.parametrize(
    ("options", "precision"),
    [({"value": 0.5}, "fp16"), ({"amounts": (1, -1, 0, 0)}, "fp16"), ({}, "tf32"), ({}, "bf16")],
)
def test_a_pad_that_a_conv_would_change_stays(options, precision):
    assert ops(check(padded("Tanh (p)", **options), SIZES, precision=precision))["Pad"] == 1


@pytest.mark.parametrize("seed", range(60))
def test_a_random_pad_and_pool_keep_their_result(seed):
    rng = random.Random(seed)
    axes, op = rng.choice([1, 2, 2, 3]), rng.choice(["MaxPool", AVERAGE])
    window = rng.choices([2, 3, 4], k=axes)
    attrs = {"pads": rng.choices([0, 0, 0, 1], k=2 * axes), "ceil_mode": int(rng.random() < 0.2)}
    attrs |= {"count_include_pad": rng.randint(0, 1)} if op == AVERAGE else {}
    amounts = rng.choices([0, 1, 1, 2], k=2 * axes)
    if rng.random() < 0.5:
        amounts, attrs["pads"] = amounts[:axes] * 2, attrs["pads"][:axes] * 2
    # A window of nothing but minus infinity would leave no finite result to compare.
    sides = zip(amounts, attrs["pads"], window * 2, strict=True)
    is_bounded = op == "MaxPool" and all(a + b < taps for a, b, taps in sides)
    model = padded(
        pool(op, window, rng.choices([1, 2, 3], k=axes), **attrs),
        amounts,
        rng.choice([0.0, -math.inf]) if is_bounded and not attrs["ceil_mode"] else 0.0,
        before=rng.choice(["Relu", "Tanh"]),
        opset=rng.choice([13, 19]),
    )
    fewest = [max(1, taps - sum(amounts[axis::axes])) for axis, taps in enumerate(window)]
    sizes = {name: size + rng.choice([0, 1, 5]) for name, size in zip("abc", fewest, strict=False)}
    check(model, {"n": 2, **sizes}, precision=rng.choice(["keep", "fp16"]))
