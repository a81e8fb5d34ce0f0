"""The transformer layers of hybrid networks: products, norms, attention and the moves between."""

import os

import numpy as np
import pytest

from onnxfuse.pipeline import optimize
from tests.support.graphs import (
    ALL_MODES,
    attributes,
    build,
    check,
    initializer,
    nodes,
    ops,
    run,
    transposes_between_convs,
)
from tests.support.hybrid_graphs import CHOICES, HybridGraph

COUNT = int(os.environ.get("ONNXFUSE_RANDOM_GRAPHS", 200)) // 5
PLAIN = {name: values[0] for name, values in CHOICES.items()} | {"opset": 18, "heads": 2}
OURS = {"FusedConv", "FusedGemm", "LayerNorm", "FusedAttention"}


def checked(graph, model=None, **options):
    return check(model or graph.model(), inputs=graph.feeds, **{"precision": "fp16"} | options)


def reasons(result):
    return {item.reason for item in result.report.unfused_attention}


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_network_is_left_with_our_ops_alone(seed):
    result = checked(HybridGraph(seed), modes=ALL_MODES)
    counts = ops(result)
    assert counts.pop("Transpose", 0) <= 1  # The model's own output.
    assert counts.pop("Cast", 0) <= 1
    assert counts.keys() == OURS
    assert (counts["FusedAttention"], counts["LayerNorm"]) == (2, 4)
    assert result.report.blocks["attention"] == 2


@pytest.mark.parametrize("seed", range(COUNT, COUNT + COUNT // 2))
def test_float32_keeps_its_attention_and_its_result(seed):
    result = checked(HybridGraph(seed, casts=False), precision="keep", modes=ALL_MODES)
    counts = ops(result)
    assert (counts["MatMul"], counts["Softmax"], counts["LayerNorm"]) == (4, 2, 4)
    assert reasons(result) == {"only fp16 and bf16 have a faster kernel"}


@pytest.mark.parametrize("seed", range(2 * COUNT, 2 * COUNT + COUNT // 2))
def test_any_tensor_may_be_an_output_too(seed):
    graph = HybridGraph(seed, casts=False)
    kinds = ("Transpose", "Reshape", "Add", "MatMul", "Softmax")
    names = [node.output[0] for node in graph.nodes if node.op_type in kinds]
    chosen = np.random.default_rng(seed).choice(names, 4, replace=False).tolist()
    probe = graph.model([(name, 0) for name in chosen])
    for output in probe.graph.output:
        output.type.tensor_type.ClearField("shape")
    ranks = [y.ndim for y in run(probe, graph.feeds)[1:]]
    result = checked(graph, graph.model(zip(chosen, ranks, strict=True)))
    assert ops(result)["LayerNorm"] == 4


def test_open_sizes_may_change_and_the_batch_may_be_empty():
    graph = HybridGraph(0, **PLAIN | {"open_axes": (0, 2, 3), "projection": "reduced"})
    graph.feeds = {"x": np.random.default_rng(0).normal(size=(2, 3, 6, 10)).astype(np.float32)}
    result = checked(graph)
    for library in (False, True):
        (y,) = run(result.model, {"x": graph.feeds["x"][:0]}, library=library)
        assert y.shape == (0, 16, 6, 10)


def test_siblings_are_one_product_and_heads_fill_whole_vectors():
    result = checked(HybridGraph(0, **PLAIN | {"channels": 24}))
    assert ops(result)["FusedGemm"] == 8
    for node in nodes(result, "FusedAttention"):
        settings = attributes(node)
        assert len(set(node.input)) == 1
        assert (settings["key_channels"], settings["starts"]) == (16, [0, 32, 64])
        assert settings["scale"] == pytest.approx(12**-0.5)


def test_bfloat16():
    result = checked(HybridGraph(0, **PLAIN | {"tokens": "shifted"}), precision="bf16")
    assert result.report.blocks["attention with its windows"] == 2


def test_attention_is_left_with_its_reason():
    graph = HybridGraph(0, **PLAIN)
    shown = checked(graph, graph.model([(graph.softmax, 4)]))
    assert reasons(shown) == {"its scores or weights have other readers"}
    assert reasons(checked(graph, keep_fp32=[graph.softmax])) == {"it matches a keep-fp32 pattern"}
    assert "Attention left unfused: 1" in shown.report.to_text()
    wide = checked(HybridGraph(0, **PLAIN | {"channels": 168, "heads": 1}))
    assert reasons(wide) == {"its heads are not known to have from 2 to 160 channels"}


def test_a_softmax_along_the_queries_is_left():
    graph = HybridGraph(0, **PLAIN)
    for node in (node for node in graph.nodes if node.op_type == "Softmax"):
        node.attribute[0].i = 2
    assert reasons(checked(graph)) == {"it does not run along the keys"}


def test_a_transformer_without_convs_is_left_alone():
    body = """
        n = LayerNormalization (x, gamma) q = MatMul (n, w) k = Transpose <perm = [0, 2, 1]> (q)
        s = MatMul (q, k) p = Softmax (s) y = MatMul (p, q)
    """
    model = build(body, "float[2,5,8] x", "float[2,5,8] y", gamma=(8,), w=(8, 8))
    assert optimize(model).model == model
    assert not optimize(model, precision="fp16").model.functions


def test_heads_that_no_layer_makes_are_copied_and_a_mask_keeps_its_range():
    body = """
        c = Conv (x, w) r = Reshape (c, rows) t = Transpose <perm = [0, 1, 3, 2]> (r)
        q = Tanh (t) s = MatMul (q, r) masked = Add (s, mask) p = Softmax (masked) y = MatMul (p, t)
    """
    mask = np.zeros((2, 1, 35, 35), np.float32)
    mask[0, :, 3], mask[1, :, :, 20:] = (np.finfo(np.float32).min,) * 2
    result = check(build(body, w=(12, 4, 1, 1), rows=[2, 2, 6, 35], mask=mask), precision="fp16")
    assert (ops(result)["FusedAttention"], ops(result)["ChannelGather"]) == (1, 3)


PYRAMID = """
    a = Conv (x, w0) r = Relu (a) b = Conv <strides = [2, 2]> (r, w1) s = Relu (b)
    fine = Conv (r, w2, b2) coarse = Conv (s, w3, b3)
    up = Resize <mode = "linear"> ({}, "", "", sizes) joined = Concat <axis = 1> (up, fine)
    mixed = Conv (joined, w4, b4) y = Relu (mixed)
"""


@pytest.mark.parametrize(
    ("source", "filters", "folds"), [("coarse", 8, 1), ("coarse", 24, 0), ("s", 8, 0)]
)
def test_a_pyramid_of_projections_is_folded(source, filters, folds):
    weights = {"w0": (8, 4, 1, 1), **{f"w{i}": (8, 8, 1, 1) for i in (1, 2, 3)}}
    weights |= {"w4": (filters, 16, 1, 1), "b2": (8,), "b3": (8,), "b4": (filters,)}
    result = check(build(PYRAMID.format(source), sizes=[2, 8, 5, 7], **weights))
    assert result.report.blocks["pyramid of projections"] == folds


TOKENS = """
    c = Conv (x, w) r = Reshape (c, rows) t = Transpose <perm = [0, 2, 1]> (r) h = MatMul (t, w1)
"""
STEM = {"w": (8, 4, 1, 1), "rows": [0, 8, 35], "w1": (8, 8)}


@pytest.mark.parametrize(("axes", "pools"), [([1], 1), ([-2], 1), ([2], 0), ([0, 1], 0)])
def test_a_mean_of_the_tokens_is_a_pool(axes, pools):
    model = build(TOKENS + "y = ReduceMean (h, axes)", outputs="float[?,?,?] y", axes=axes, **STEM)
    assert ops(check(model))["GlobalPool"] == pools


def test_a_computed_position_bias_becomes_one_constant():
    body = """
        table = MatMul (offsets, w2) spread = Gather (table, index) bias = Reshape (spread, square)
        s = MatMul (h, r) once = Add (s, bias) twice = Add (bias, once) thrice = Add (twice, bias)
        p = Softmax (thrice) y = MatMul (p, h)
    """
    index = np.random.default_rng(0).integers(0, 9, 35 * 35)
    weights = {"offsets": (9, 2), "w2": (2, 1), "index": index, "square": [35, 35], **STEM}
    result = check(build(TOKENS + body, outputs="float[?,?,?] y", **weights), precision="fp16")
    (node,) = nodes(result, "FusedAttention")
    assert initializer(result.model, node.input[-1]).shape == (1, 1, 35, 35)
    assert len(node.input) == 4


def test_feature_maps_from_attention_stay_channels_last():
    head = """
        c{0} = Conv (x, w{0}) r{0} = Reshape (c{0}, rows) t{0} = Transpose <perm = [0, 2, 1]> (r{0})
        s{0} = MatMul (t{0}, r{0}) p{0} = Softmax (s{0}) u{0} = Transpose <perm = [0, 2, 1]> (p{0})
        o{0} = MatMul (r{0}, u{0}) m{0} = Reshape (o{0}, map)
    """
    tail = "j = Concat <axis = 1> (m0, m1) a = Relu (j) y = Conv (a, w2)"
    weights = {"w0": (8, 4, 1, 1), "w1": (8, 4, 1, 1), "w2": (8, 16, 1, 1)}
    body = head.format(0) + head.format(1) + tail
    model = build(body, rows=[0, 8, 35], map=[0, 8, 5, 7], **weights)
    result = check(model, precision="fp16")
    assert ops(result)["FusedAttention"] == 2
    assert not transposes_between_convs(result.model)
    assert not ops(result).keys() & {"Concat", "Relu"}


def test_tokens_of_an_odd_width_are_padded_through_their_norms():
    result = checked(HybridGraph(0, **PLAIN | {"channels": 60, "tokens": "windows"}))
    assert [attributes(node)["counted_channels"] for node in nodes(result, "LayerNorm")] == [60] * 4
    weights = [initializer(result.model, node.input[1]) for node in nodes(result, "FusedGemm")]
    assert {size % 8 for weight in weights for size in weight.shape} == {0}


def test_large_weights_that_the_model_transposes_are_folded():
    body = TOKENS + "u = Transpose (w2) y = MatMul (h, u)"
    result = check(build(body, outputs="float[?,?,?] y", w2=(8200, 8), **STEM))
    assert ops(result)["FusedGemm"] == 2


@pytest.mark.parametrize(
    ("widths", "sums", "joins"),
    [((2, 3, 5), 0, 1), ((2, 3, 12), 0, 1), ((2, 16, 20), 1, 0), ((20, 4, 16), 0, 1)],
)
def test_each_level_is_resized_where_it_is_narrower(widths, sums, joins):
    level = """
        c{0} = Conv <strides = [{0}, {0}]> (x, w{0}) r{0} = Tanh (c{0})
        p{0} = Conv (r{0}, u{0}, b{0}) up{0} = Resize <mode = "linear"> (p{0}, "", "", sizes)
    """
    body = "".join(map(level.format, (1, 2, 3)))
    body += "j = Concat <axis = 1> (up3, up2, up1) m = Conv (j, w, b1) y = Relu (m)"
    weights = {"w": (16, 48, 1, 1), "sizes": [2, 16, 5, 7]}
    for i, width in enumerate(widths, 1):
        weights |= {f"w{i}": (width, 4, 1, 1), f"u{i}": (16, width, 1, 1), f"b{i}": (16,)}
    result = check(build(body, **weights))
    blocks, counts = result.report.blocks, ops(result)
    assert (blocks["pyramid of projections"], blocks["resize with its sum"]) == (1, sums)
    assert "Pointwise" not in counts
    assert counts["ChannelConcat"] + blocks["Concat written in place"] == joins
