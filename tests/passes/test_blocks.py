"""Fusions that reach past one convolution, through the function bodies and the CPU kernels."""

import os

import pytest

import onnxfuse
from onnxfuse.runtime import native
from tests.support import block_graphs as models
from tests.support.block_graphs import IMAGE, MODELS, SIZES
from tests.support.graphs import Y, attributes, check, feeds, nodes, ops, run

COUNT = int(os.environ.get("ONNXFUSE_RANDOM_GRAPHS", 150))
SMALL = {"N": 2, "H": 3, "W": 5}
COPIES = {"ChannelConcat", "ChannelSplit", "ChannelInsert"}


def copies(result):
    return {op: count for op, count in ops(result).items() if op in COPIES}


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("stem", {"stem with its pool": 1}),
        ("shortcut", {"convolution with its projection shortcut": 1}),
        (
            "mobile",
            {"depthwise with its expansion": 1, "depthwise with its squeeze-excite gate": 1},
        ),
        ("dense_block", {"Concat written in place": 3}),
        ("cross_stage", {"slice read in place": 1, "Concat written in place": 1}),
        ("yolo_stage", {"slice read in place": 1, "Concat written in place": 1}),
        ("two_joins", {"Concat written in place": 2}),
    ],
)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_each_block_is_fused_and_reported_unless_turned_off(name, blocks, precision):
    result = check(MODELS[name](), SIZES, precision=precision)
    assert result.report.blocks == blocks == result.report.to_dict()["blocks"]
    assert all(kind in result.report.to_text() for kind in blocks)
    apart = check(MODELS[name](), SIZES, precision=precision, block_fusion=False)
    assert not apart.report.blocks
    assert apart.report.nodes_after >= result.report.nodes_after
    assert not ops(apart).keys() & {"MobileConv", "ChannelInsert"}


@pytest.mark.parametrize("name", MODELS)
def test_float32_keeps_one_node_for_each_convolution(name):
    model = MODELS[name]()
    convs = sum(node.op_type == "Conv" for node in model.graph.node)
    assert ops(check(model, SIZES))["FusedConv"] == convs


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_that_can_be_compared_agrees(name):
    model = MODELS[name]()
    fused = onnxfuse.optimize(model, precision="fp16").model
    result = onnxfuse.verify(model, fused, inputs=feeds(model, SIZES), device="cpu", layers=True)
    assert result.passed
    assert result.layers.compared and result.layers.first_divergence is None


@pytest.mark.parametrize(
    ("window", "fused"),
    [
        ("kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1", True),
        ('kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"', True),
        ("kernel_shape = [3, 3], strides = [2, 2], dilations = [2, 1]", True),
        ("kernel_shape = [2, 2], strides = [2, 2]", False),
    ],
)
def test_a_stem_takes_a_3x3_pool_however_it_is_padded(window, fused):
    assert ("Pool" not in ops(check(models.stem(window), SIZES))) == fused


def test_an_activation_before_the_addition_keeps_the_shortcut_apart():
    assert not check(models.shortcut("Relu (second)"), SIZES, precision="fp16").report.blocks


@pytest.mark.parametrize("sizes", [{"M": 1, "N": 3, "S": 6}, {"M": 3, "N": 1, "S": 1}])
def test_a_shortcut_may_turn_out_to_broadcast(sizes):
    model = models.shortcut(
        inputs="float[N,3,6,6] x, float[M,3,S,S] other", side="Conv (other, wo)"
    )
    assert check(model, sizes, precision="fp16").report.blocks.total() == 1


@pytest.mark.parametrize(("kept", "inputs"), [("wide", [5, 6, 7]), ("hidden", [3, 4])])
def test_a_tensor_that_the_caller_keeps_is_not_fused_away(kept, inputs):
    result = check(models.mobile(outputs=f"{Y}, float[?,?,?,?] {kept}"), SIZES, precision="fp16")
    (node,) = nodes(result, "MobileConv")
    assert [i for i, name in enumerate(node.input) if name and i > 2] == inputs


@pytest.mark.parametrize(
    ("name", "left"),
    [("dense_block", {}), ("cross_stage", {}), ("yolo_stage", {})],
)
def test_writers_share_one_block_of_memory(name, left):
    model = MODELS[name]()
    result = check(model, SIZES)
    assert copies(result) == left
    with native.trace() as launches:
        run(result.model, feeds(model, SIZES), optimized=True, library=True)
    assert [launch.op for launch in launches if "copy" in launch.kernel] == list(left)


@pytest.mark.parametrize("opset", [9, 11, 22])
def test_ranges_have_a_body_in_every_opset(opset):
    assert copies(check(models.dense_block(opset=opset), SIZES)) == {}
    assert copies(check(models.dense_block("Abs", opset=opset), SIZES)) == {"ChannelInsert": 1}


def test_channels_that_are_read_later_are_not_overwritten():
    result = check(models.cross_stage(tail="c = Conv (joined, w3) y = Add (c, right)"), SIZES)
    assert copies(result) == {"ChannelInsert": 1}


def test_a_range_used_as_z_may_turn_out_to_broadcast():
    body = """
        t = Conv (x, w0)
        left, right = Split <axis = 1> (t, halves)
        c = Conv (other, w1)
        sum = Add (c, right)
        d = Conv (other, w1)
        joined = Concat <axis = 1> (d, sum)
        y = Conv (joined, w2)
    """
    weights = {"w0": (16, 3, 1, 1), "w1": (8, 8, 1, 1), "w2": (8, 16, 1, 1), "halves": [8, 8]}
    model = models.build(body, f"{IMAGE}, float[M,8,S,T] other", **weights)
    result = check(model, {**SMALL, "H": 1, "M": 2, "S": 3, "T": 5})
    assert any(
        {"residual_start", "output_start"} <= attributes(n).keys()
        for n in nodes(result, "FusedConv")
    )


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_joins_and_splits_keep_their_result(seed):
    assert "Conv" not in ops(check(models.random_joins(seed), SMALL))
