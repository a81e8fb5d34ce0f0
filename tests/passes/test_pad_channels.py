"""Padding that goes through Concats, Splits and shuffles, and the copies that it saves."""

import json
import os

import numpy as np
import pytest

import onnxfuse
from onnxfuse.ops import schema
from onnxfuse.runtime import native
from tests.support.channel_graphs import MODELS, Network, random_network
from tests.support.graphs import (
    attributes,
    build,
    check,
    feeds,
    initializer,
    layers,
    nodes,
    ops,
    run,
)

COUNT = int(os.environ.get("ONNXFUSE_RANDOM_GRAPHS", 100))
SIZES = {"N": 2, "H": 5, "W": 7}


def weights(result):
    """The filters and columns of each node's W."""
    weighted = (node for node in layers(result.model) if node.op_type in schema.TUNABLE_OPS)
    shapes = (initializer(result.model, node.input[1]).shape for node in weighted)
    return [(shape[0], shape[-1]) for shape in shapes]


def copies(result):
    return {op: count for op, count in ops(result).items() if op.startswith("Channel")}


def half(model, **options):
    return check(model, SIZES, precision="fp16", **options)


@pytest.mark.parametrize(
    ("name", "filters", "left"),
    [
        ("shuffle_stage", [8, 16, 8, 16, 16, 16, 16, 16, 16, 8], {"ChannelGather": 2}),
        ("ghost_block", [32, 24, 24, 5, 48, 16, 16, 5], {}),
        ("scales_block", [48, 16, 16, 8], {"ChannelInsert": 1}),
        ("growing_residuals", [16, 32, 48, 8], {}),
        ("mixed_kernels", [80, 24, 32, 24, 16, 16, 8], {}),
    ],
)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_part_is_padded_to_whole_vectors(name, filters, left, precision):
    result = check(MODELS[name](), SIZES, precision=precision)
    assert sorted(count for count, _ in weights(result)) == sorted(filters)
    assert copies(result) == left


@pytest.mark.parametrize("block_fusion", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_float32_parts_are_padded_to_four_channels(name, block_fusion):
    result = check(MODELS[name](), SIZES, block_fusion=block_fusion)
    assert {count % 4 for count, _ in weights(result) if count != 5} == {0}


@pytest.mark.parametrize("name", MODELS)
def test_padded_layers_are_compared_without_their_holes(name):
    model = MODELS[name]()
    fused = onnxfuse.optimize(model, precision="fp16").model
    assert any(origin.holes for origin in schema.tensor_origins(fused).values())
    result = onnxfuse.verify(model, fused, inputs=feeds(model, SIZES), device="cpu", layers=True)
    assert result.passed
    assert result.layers.compared and result.layers.first_divergence is None


def joined(*widths):
    n = Network()
    return n, n.concat(*(n.conv("x", width) for width in widths))


def test_an_origin_records_only_the_holes_between_real_channels():
    n, whole = joined(12, 8, 9, 5)
    fused = half(n.model(n.conv(whole, 4)), block_fusion=False).model
    origins = {origin.name: origin for origin in schema.tensor_origins(fused).values()}
    assert origins[whole] == schema.TensorOrigin(whole, True, 34, ((12, 16), (33, 40)))
    assert sum("holes" in e.value for node in fused.graph.node for e in node.metadata_props) == 1


@pytest.mark.parametrize("holes", [3, [3], [[1, 2, 3]], [["a", "b"]], [[1.5, 2]]])
def test_damaged_holes_are_reported(holes):
    n, whole = joined(12, 12)
    model = n.model(n.conv(whole, 4))
    fused = onnxfuse.optimize(model, precision="fp16").model
    entry = next(entry for node in fused.graph.node for entry in node.metadata_props)
    entry.value = json.dumps({"t": {"name": whole, "holes": holes}})
    with pytest.raises(onnxfuse.InputError, match="record of its layers is damaged"):
        onnxfuse.verify(model, fused, inputs=feeds(model, SIZES), device="cpu", layers=True)


def test_a_shufflenet_unit_copies_only_in_its_shuffle():
    model = MODELS["shuffle_stage"]()
    result = half(model)
    blocks = [attributes(node) for node in nodes(result, "MobileConv")]
    places = [(block.get("input_start"), block["revision"]) for block in blocks]
    assert places == [(None, 1), (16, 2), (16, 2)]
    with native.trace() as launches:
        run(result.model, feeds(model, SIZES), optimized=True, library=True)
    assert [x.kernel for x in launches if "channel" in x.kernel] == ["cpu_channel_gather"] * 2


def test_a_shuffle_is_renumbered_on_both_sides():
    n, whole = joined(3, 3)
    result = half(n.model(n.conv(n.depthwise(n.shuffle(whole)), 4)))
    (gather,) = nodes(result, "ChannelGather")
    assert initializer(result.model, gather.input[1]).tolist() == [0, 8, 1, 9, 2, 10, 0, 8]


def test_a_shuffle_lets_one_side_be_padded_while_the_other_is_seen():
    n, whole = joined(6, 6)
    result = half(n.model(n.depthwise(n.shuffle(whole))))
    assert sorted(weights(result)) == [(8, 3), (8, 3), (12, 1)]


def test_a_half_that_is_read_after_the_unit_is_not_overwritten():
    n = Network()
    left, right = n.split(n.shuffle(n.conv("x", 28)), 14, 14)
    unit = n.concat(left, n.conv(n.conv(right, 8), 14))
    result = half(n.model(n.op("Add", n.conv(unit, 14), n.conv(right, 14, 3)), n.conv(right, 4)))
    assert copies(result) == {"ChannelGather": 1, "ChannelInsert": 1}


def test_a_shuffle_is_folded_into_the_dense_convs_that_read_it():
    n = Network()
    x = n.shuffle(n.conv("x", 15), 3)
    scaled = n.op("Relu", n.op("Mul", x, n.constant((1, 15, 1, 1))))
    raised = n.op("ConvTranspose", x, n.constant((15, 4, 2, 2)))
    result = half(n.model(n.conv(x, 4, 3), n.conv(scaled, 4), raised))
    assert not ops(result).keys() & {"ChannelGather", "Gather", "Pointwise"}


@pytest.mark.parametrize(
    "reader",
    [
        lambda n, x: n.conv(x, 8, group=2),
        lambda n, x: n.op("Add", n.conv(x, 16), x),
        lambda n, x: n.conv(n.op("Mul", x, n.op("GlobalMaxPool", n.conv("x", 16))), 4),
    ],
    ids=["groups", "residual", "gate"],
)
def test_a_shuffle_stays_if_a_reader_needs_its_order(reader):
    n = Network()
    assert copies(half(n.model(reader(n, n.shuffle(n.conv("x", 16)))))) == {"ChannelGather": 1}


def test_a_shuffle_of_integers_is_left_to_onnx_runtime():
    n = Network()
    flags = n.op("Cast <to = 6>", n.op("Greater", n.conv("x", 8), n.constant(0.0)))
    result = check(n.model(n.depthwise(n.op("Cast <to = 1>", n.shuffle(flags)))), SIZES)
    assert (ops(result)["Gather"], copies(result)) == (1, {})


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 22])
def test_a_padded_shuffle_has_a_body_in_every_opset(opset):
    n = Network()
    rows = n.op("Reshape", n.conv("x", 6), n.constant([2, 2, 3, 5, 7]))
    columns = n.op("Transpose <perm = [0, 2, 1, 3, 4]>", rows)
    y = n.conv(n.depthwise(n.op("Reshape", columns, n.constant([2, 6, 5, 7]))), 4)
    result = half(n.model(y, inputs="float[2,3,5,7] x", opset=opset))
    assert (copies(result), weights(result)[1]) == ({"ChannelGather": 1}, (8, 1))


@pytest.mark.parametrize("target", [None, [0, -1], [-1, 24]])
def test_a_head_reads_the_padded_channels(target):
    n, whole = joined(12, 12)
    model = n.model(scores=[n.head(whole, target)])
    result = half(model)
    assert weights(result)[-1] == (5, 32)
    if target != [0, -1]:  # ONNX Runtime cannot work out a -1 beside an empty axis.
        empty = {"x": np.zeros((0, 3, 5, 7), np.float32)}
        assert run(result.model, empty, library=True)[0].shape == (0, 5)


def test_a_head_that_flattens_the_pixels_too_keeps_the_channels():
    n, whole = joined(12, 12)
    y = n.op("Gemm <transB = 1>", n.op("Flatten", whole), n.constant((5, 24 * 35)))
    result = half(n.model(scores=[y], inputs="float[2,3,5,7] x"))
    assert weights(result) == [(12, 3), (12, 3), (5, 24 * 35)]


@pytest.mark.parametrize("seen", ["part", "whole"])
@pytest.mark.parametrize(
    "foreign",
    [
        lambda n, x: x,
        lambda n, x: n.op("Softmax <axis = 1>", x),
        lambda n, x: n.conv(x, 4, group=2),
    ],
    ids=["output", "softmax", "groups"],
)
def test_one_foreign_reader_leaves_the_join_but_not_its_neighbours(foreign, seen):
    n = Network()
    part = n.conv("x", 12)
    whole = n.concat(part, n.conv("x", 12))
    y = n.conv(n.conv(whole, 10), 4)
    result = half(n.model(y, foreign(n, part if seen == "part" else whole)))
    assert {(12, 3), (16, 24), (4, 16)} <= set(weights(result))
    assert copies(result) == {"ChannelConcat": 1}


def test_a_foreign_part_that_needs_no_padding_is_no_obstacle():
    n = Network()
    whole = n.concat(n.conv("x", 12), n.op("Abs", n.conv("x", 8)), n.conv("x", 12))
    assert weights(half(n.model(n.conv(whole, 4))))[-1] == (4, 40)


@pytest.mark.parametrize(
    ("widths", "columns"),
    [([4, 4], 16), ([2, 2], 4), ([9] * 3, 48), ([9] * 4, 36), ([7] * 128, 1024), ([7] * 129, 903)],
)
def test_too_much_growth_and_too_many_cuts_are_refused(widths, columns):
    n, whole = joined(*widths)
    assert weights(half(n.model(n.conv(whole, 4))))[-1] == (4, columns)


def test_cuts_that_multiply_around_a_cycle_are_refused():
    n = Network()
    x = n.conv("x", 30)
    rotated = n.concat(*n.split(x, 7, 23)[::-1])
    assert weights(half(n.model(n.conv(n.op("Add", rotated, x), 4)))) == [(30, 3), (4, 30)]


def test_overlapping_slices_share_their_cuts():
    n = Network()
    x = n.conv("x", 40)
    result = half(n.model(n.conv(n.slice(x, 0, 27), 4), n.conv(n.slice(x, 13, 40), 4)))
    assert (weights(result), copies(result)) == ([(48, 3), (4, 32), (4, 32)], {})


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_odd_networks_keep_their_result(seed):
    model, sizes = random_network(seed), {"N": 2, "H": 3, "W": 5}
    assert "Conv" not in ops(check(model, sizes))
    assert "Conv" not in ops(check(model, sizes, precision="fp16"))


def with_infinities(model):
    inputs = feeds(model, SIZES)
    inputs["x"][0, 0, 2, 2], inputs["x"][1, 1, 0, 4] = -np.inf, np.inf
    return inputs


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize(
    "between",
    [
        lambda n, x: x,
        lambda n, x: n.depthwise(x),
        lambda n, x: n.op("Add", x, n.op("Tanh", n.conv("x", 6))),
        lambda n, x: n.op("Mul", x, n.op("Sigmoid", n.conv(n.op("GlobalMaxPool", x), 6))),
        lambda n, x: n.depthwise(n.shuffle(n.concat(x, n.op("Sigmoid", n.conv("x", 10))))),
        lambda n, x: n.split(x, 3, 3)[1],
    ],
    ids=["plain", "depthwise", "residual", "gate", "shuffle", "split"],
)
def test_an_absorbed_infinity_stays_absorbed(between, precision):
    n = Network()
    absorbed = n.op("Clip", n.conv("x", 6), n.constant(0.0), n.constant(6.0))
    model = n.model(n.conv(between(n, absorbed), 8, 3))
    inputs = with_infinities(model)
    assert np.isfinite(run(model, inputs)[0]).all()
    result = check(model, inputs=inputs, precision=precision)
    assert (8, 3) in weights(result) or (16, 3) in weights(result)


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("channels", [2, 3, 7, 13])
def test_an_infinity_that_passes_a_padded_tensor_is_absorbed_after_it(channels, precision):
    w, v = (np.linspace(0.1, 1, 4 * channels, dtype=np.float32) for _ in range(2))
    shaped = {"w": w.reshape(channels, 4, 1, 1), "v": v.reshape(4, channels, 1, 1)}
    model = build("c = Conv(x, w) r = Relu(c) d = Conv(r, v) y = Tanh(d)", **shaped)
    inputs = with_infinities(model)
    assert np.isfinite(run(model, inputs)[0]).all()
    assert weights(check(model, inputs=inputs, precision=precision))[0][0] > channels


def test_the_copies_of_a_channel_share_its_weights_exactly():
    v = np.array([[3, 2**-24], [-0.1, 3 * 2**-22]], np.float16).reshape(2, 2, 1, 1)
    ends = ("float16[2,4,5,7] x", "float16[?,?,?,?] y")
    model = build("c = Conv(x, w) y = Conv(c, v)", *ends, dtype=np.float16, w=(2, 4, 1, 1), v=v)
    result = half(model)
    shared = initializer(result.model, nodes(result, "FusedConv")[1].input[1]).astype(np.float64)
    assert (shared.reshape(2, 4, 2).sum(axis=1) == v.reshape(2, 2)).all()
