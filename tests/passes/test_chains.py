"""Which convolutions become a ConvChain, and that it computes what they did."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse.ops import links
from onnxfuse.runtime import native
from tests.support import chain_graphs
from tests.support.chain_graphs import MODELS, SIZES, Net
from tests.support.clocks import favour_bytes
from tests.support.graphs import ALL_MODES, attributes, build, check, feeds, run
from tests.support.links import link_nodes, unchained

# Of each chain, the filters of its links. A star marks one before the last that is stored.
EXPECTED = {
    "bottlenecks": ["64 128* 64", "64 128* 64", "64 256* 64", "64 256"],
    "grouped_bottlenecks": ["128* 64", "128* 64", "256* 64"],
    "cross_stage": ["32 64* 16", "32* 16", "32 32 32"],
    "short_cross_stage": ["32 64* 16", "32 32 32"],
    "yolo_stage": ["32 64", "32 32"],
    "inverted_residuals": ["32 16", "96 32", "64 32"],
    "gated_blocks": ["128 32", "192 48"],
    "perceptron": ["320 32"],
    "dense_block": ["32* 128"] * 3,
}


def chain_nodes(model):
    return [node for node in model.graph.node if node.op_type == "ConvChain"]


def chains(result):
    filters = {tensor.name: tensor.dims[:1] for tensor in result.model.graph.initializer}

    def word(node, link):
        y = link.output[0]
        is_stored = y in node.output[1:] and not y.endswith("_transient")
        return f"{filters[link.input[1]][0]}{'*' * is_stored}"

    return [" ".join(word(n, link) for link in link_nodes(n)) for n in chain_nodes(result.model)]


def traced(model, inputs):
    with native.trace() as launches:
        outputs = run(model, inputs, library=True)
    return outputs, [(launch.kernel, launch.problem) for launch in launches]


def assert_runs_as_its_links(model, inputs):
    (outputs, launches), (expected, apart) = (traced(m, inputs) for m in (model, unchained(model)))
    assert sorted(launches, key=str) == sorted(apart, key=str)
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("name", MODELS)
def test_a_network_gets_its_chains(name):
    model = MODELS[name]()
    result = check(model, SIZES, precision="fp16", modes=ALL_MODES)
    assert chains(result) == EXPECTED[name]
    assert result.report.fused_convs == result.report.convs
    assert_runs_as_its_links(result.model, feeds(model, SIZES))
    (empty,) = run(result.model, feeds(model, SIZES | {"N": 0}), library=True)
    assert empty.shape[0] == 0


def test_bfloat16_and_bytes_have_chains_too(monkeypatch):
    favour_bytes(monkeypatch)
    result = check(MODELS["cross_stage"](), SIZES, precision="bf16")
    assert chains(result) == EXPECTED["cross_stage"]
    model = chain_graphs.exact_bottlenecks()
    result = check(model, modes=ALL_MODES)
    assert chains(result) == ["48 80* 48", "48 80"]
    assert all(map(links.runs_bytes, chain_nodes(result.model)))
    assert_runs_as_its_links(result.model, feeds(model))


@pytest.mark.parametrize("options", [{"precision": "fp16", "block_fusion": False}, {}])
def test_there_are_none_in_float32_or_without_block_fusion(options):
    assert chains(onnxfuse.optimize(chain_graphs.bottlenecks(), **options)) == []


def test_the_report_counts_each_link():
    report = onnxfuse.optimize(chain_graphs.yolo_stage(), precision="fp16").report
    assert report.fusions.total() == report.convs == 10
    assert report.blocks["chain of 2 convolutions"] == report.ops["ConvChain"] == 2


@pytest.mark.parametrize(
    ("head", "body", "tail", "expected"),
    [
        (128, 512, 256, ["128 512 256"]),
        (128, 512, 288, ["128 512"]),
        (144, 512, 256, ["512 256"]),
        (288, 128, 512, ["128 512"]),
        (288, 512, 64, []),
    ],
)
def test_a_head_has_at_most_128_filters_and_a_tail_256(head, body, tail, expected):
    net = Net()
    model = net.model(net.conv(net.conv(net.conv(net.stem(8), head, 3), body), tail))
    assert chains(onnxfuse.optimize(model, precision="fp16")) == expected


def test_a_wide_growth_is_in_no_chain():
    assert chains(onnxfuse.optimize(chain_graphs.dense_block(96), precision="fp16")) == []


@pytest.mark.parametrize("second", [{"kernel": 3}, {"stride": 2}, {"group": 2}, {"then": "Tanh"}])
def test_only_a_plain_1x1_follows(second):
    net = Net()
    model = net.model(net.conv(net.conv(net.stem(16), 16, 3), 16, **second))
    assert chains(check(model, SIZES, precision="fp16")) == []


@pytest.mark.parametrize("shared", ["gate", "result", "product"])
def test_a_gated_block_is_no_chain_if_another_node_reads_inside_it(shared):
    net = Net()
    result = net.depthwise(net.conv(net.stem(16), 128))
    product = net.op("Mul", result, gate := net.gate(result))
    other = {"gate": gate, "result": result, "product": product}[shared]
    model = net.model(net.conv(product, 16, then=""), other)
    assert chains(check(model, SIZES, precision="fp16")) == []


@pytest.mark.parametrize(("precision", "count"), [("fp16", 1), ("bf16", 0)])
def test_wide_groups_take_their_gate_but_start_no_chain(precision, count):
    net = Net()
    model = net.model(net.conv(net.excite(net.conv(net.stem(48), 48, 3, group=2)), 16))
    result = check(model, SIZES, precision=precision, modes=ALL_MODES)
    assert result.report.blocks["grouped with its squeeze-excite gate"] == count
    assert chains(result) == []


def test_the_cut_falls_where_a_result_is_stored_anyway():
    net = Net()
    second = net.conv(net.conv(net.stem(16), 32, 3), 32)
    model = net.model(net.conv(net.conv(second, 32), 32), second)
    assert chains(check(model, SIZES, precision="fp16")) == ["32 32", "32 32"]


@pytest.mark.parametrize("detour", [False, True])
def test_a_link_cannot_wait_for_its_own_chain(detour):
    net = Net()
    first = net.conv(net.stem(16), 16, 3)
    z = net.conv(first, 16, 3) if detour else first
    model = net.model(net.add(net.conv(first, 16), z), z)
    assert chains(check(model, SIZES, precision="fp16")) == []


def test_two_chains_cannot_wait_for_each_other():
    net = Net()
    x = net.stem(16)
    a, b = net.conv(x, 16, 3), net.conv(x, 16, 5)
    model = net.model(net.add(net.conv(a, 16), b), net.add(net.conv(b, 16), a))
    assert chains(check(model, SIZES, precision="fp16")) == ["16* 16"]


def test_a_link_does_not_overwrite_what_a_window_reads():
    net = Net()
    left, right = net.halves(net.conv(net.stem(16), 32, 3))
    model = net.model(net.concat(left, net.conv(net.conv(right, 16, 3), 16)))
    result = check(model, SIZES, precision="fp16")
    assert result.report.blocks["Concat written in place"] == 1
    assert chains(result) == []


@pytest.mark.parametrize(("x", "z"), [((1, 5), (4, 5)), ((4, 5), (1, 5)), ((4, 5), (4, 5))])
def test_a_residual_may_turn_out_to_broadcast(x, z):
    body = """
        t = Conv (x, w0) a = Conv <pads = [1, 1, 1, 1]> (t, w1) r = Relu (a)
        u = Conv (z, w0) b = Conv (r, w2) sum = Add (b, u) s = Relu (sum)
        c = Conv (s, w2) y = Conv <pads = [1, 1, 1, 1]> (c, w1)
    """
    weights = {"w0": (16, 3, 1, 1), "w1": (16, 16, 3, 3), "w2": (16, 16, 1, 1)}
    model = build(body, "float[2,3,H,W] x, float[2,3,I,J] z", **weights)
    sizes = dict(zip("HWIJ", (*x, *z), strict=True))
    assert chains(check(model, sizes, precision="fp16")) == ["16 16 16"]


def test_an_overflow_between_links_is_found():
    net = Net()
    x = net.op("Mul", net.stem(16), net.constant(300.0))
    wide = net.op("Relu", net.op("Mul", net.conv(x, 16, 3, ""), net.constant(300.0)))
    model = net.model(net.op("Mul", net.conv(wide, 16, then=""), net.constant(1e-2)))
    fused = onnxfuse.optimize(model, precision="fp16").model
    (node,) = chain_nodes(fused)
    assert attributes(node)["conv1_activation"] == "Relu"
    result = onnxfuse.verify(model, fused, inputs=feeds(model, SIZES), device="cpu")
    assert not result.passed and result.overflow.first.tensor in links.inner_tensors(node)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_network_keeps_its_result(seed):
    model = chain_graphs.random_network(seed)
    assert_runs_as_its_links(check(model, SIZES, precision="fp16").model, feeds(model, SIZES))
