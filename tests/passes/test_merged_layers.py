"""Siblings become one convolution, a resize takes its sum and ranges, and a mean moves ahead."""

import pytest

import onnxfuse
from tests.support.chain_graphs import Net
from tests.support.graphs import ALL_MODES, attributes, build, check, feeds, nodes, ops, run
from tests.support.merged_graphs import (
    MODELS,
    SIZES,
    fusion_layer,
    random_network,
    transition,
    upsampled,
)

SIBLINGS = "sibling convolutions as one"
POOL_FIRST = "average pool ahead of its convolution"
OPS = {
    "inception": {"FusedConv": 10, "Pool": 2},
    "pooled_branches": {"FusedConv": 10},
    "towers": {"FusedConv": 6},
    "fusion_layer": {"FusedConv": 12, "SpatialResize": 3},
    "neck": {"FusedConv": 5, "SpatialResize": 1},
    "transition": {"FusedConv": 5, "Pool": 1},
}


@pytest.mark.parametrize("name", MODELS)
def test_no_copy_and_no_sum_is_left(name):
    model = MODELS[name]()
    result = check(model, SIZES, precision="fp16", modes=ALL_MODES)
    assert ops(result) == next(counts for key, counts in OPS.items() if name.endswith(key))
    convs = result.report.fusions.total() - result.report.fusions["AveragePool"]
    assert convs == result.report.fused_convs == result.report.convs
    assert not run(result.model, feeds(model, SIZES | {"N": 0}), library=True)[0].size
    parity = onnxfuse.verify(model, result.model, inputs=feeds(model, SIZES), device="cpu")
    assert parity.passed, parity


@pytest.mark.parametrize("precision", ["keep", "bf16"])
@pytest.mark.parametrize("name", ["inception", "bilinear_fusion_layer", "neck", "transition"])
def test_other_precisions(name, precision):
    assert "Pointwise" not in ops(check(MODELS[name](), SIZES, precision=precision))


@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_merged_without_block_fusion(name):
    result = onnxfuse.optimize(MODELS[name](), precision="fp16", block_fusion=False)
    assert not result.report.blocks
    assert ops(result)["FusedConv"] == result.report.convs


@pytest.mark.parametrize(
    "use",
    [
        lambda net, y: net.op("Softmax", y),
        lambda net, y: net.conv(y, 32, 7, group=2),
        lambda net, y: net.conv(y, 32),
    ],
    ids=["no reader of ranges", "grouped", "chained"],
)
def test_siblings_stay_apart_where_a_slice_would_cost(use):
    net = Net()
    x = net.stem(16)
    model = net.model(net.conv(x, 32, 3), use(net, net.conv(x, 32, 3)))
    assert SIBLINGS not in check(model, SIZES, precision="fp16").report.blocks


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 1),
        ({"then": "Relu"}, 0),
        ({"filters": 8}, 0),
        ({"pool": "kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1]"}, 0),
        ({"pool": "kernel_shape = [2, 2], strides = [2, 2], count_include_pad = 1"}, 0),
        ({"pool": "kernel_shape = [2, 2]"}, 0),
    ],
)
def test_only_a_mean_that_commutes_and_saves_work_moves(options, count):
    result = check(transition(**options), SIZES | {"H": 7}, precision="fp16")
    assert result.report.blocks[POOL_FIRST] == count


@pytest.mark.parametrize(("x", "z"), [((3, 4), (1, 8)), ((3, 4), (6, 8))])
def test_a_resizes_addend_may_turn_out_to_broadcast(x, z):
    body = """
        a = Conv (x, w) up = Resize (a, , twice) b = Conv (z, w) r = Relu (b)
        sum = Add (up, r) again = Add (sum, r) y = Conv (again, v)
    """
    weights = {"w": (8, 3, 1, 1), "v": (8, 8, 1, 1), "twice": [1.0, 1.0, 2.0, 2.0]}
    model = build(body, "float[2,3,H,W] x, float[2,3,I,J] z", **weights)
    result = check(model, dict(zip("HWIJ", (*x, *z), strict=True)), modes=ALL_MODES)
    assert result.report.blocks["resize with its sum"] == 1


def test_a_resize_with_a_sum_keeps_its_type_before_a_float32_output():
    net = Net()
    high = net.stem(16)
    y = net.add(upsampled(net, net.conv(high, 16, 3, stride=2)), high)
    y = net.op("Transpose <perm = [0, 2, 3, 1]>", y)
    model = build("\n".join(net.lines), "float[N,3,H,W] x", f"float[?,?,?,?] {y}", **net.weights)
    result = check(model, SIZES, precision="fp16", modes=ALL_MODES)
    assert result.report.blocks["resize with its sum"] == 1


def test_only_the_last_sum_of_a_resolution_has_the_activation():
    resizes = nodes(onnxfuse.optimize(fusion_layer()), "SpatialResize")
    assert [attributes(node).get("activation") for node in resizes] == [None, "Relu", "Relu"]


@pytest.mark.parametrize("seed", range(20))
def test_a_random_network_keeps_its_result(seed):
    check(random_network(seed), SIZES, precision="fp16")
