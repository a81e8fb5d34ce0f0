"""A conv that ends a region stores the model's own layout and type."""

import pytest

from onnxfuse.ops.schema import tensor_origins
from tests.support.around_graphs import CHANNELS, SIZES, model, segmenter, shuffled, window
from tests.support.graphs import ALL_MODES, attributes, check, nodes, ops


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_nothing_follows_a_last_conv(op, axes, precision):
    body = f"c = {op}(x, w) t = Tanh(c) s = Mul(t, k) y = Add(s, k)"
    result = check(model(body, axes, True, k=127.5), SIZES, precision=precision)
    assert ops(result) == {f"Fused{op}": 1}
    forms = "float32 and " * (precision != "keep") + "channels-first"
    assert f": {forms}, since 'y' is a graph output" in str(result.report)


def test_a_last_shuffle_is_stored_in_the_models_layout_and_type():
    graph = shuffled((2, 3), True, "y = Clip(s, low, high)", low=0.0, high=1.0)
    result = check(graph, SIZES, precision="fp16", modes=ALL_MODES)
    assert ops(result) == {"FusedConv": 1}
    assert len(result.report.to_dict()["stores"]) == 1


@pytest.mark.parametrize(("filters", "kept"), [(3, None), (21, 21), (24, None), (150, 150)])
def test_many_odd_filters_are_padded_and_dropped_by_the_store(filters, kept):
    weights = {"head": window(filters, CHANNELS, 2), "b": (filters,), "slope": (filters, 1, 1)}
    result = check(model("c = Conv(x, head, b) y = PRelu(c, slope)", **weights), precision="fp16")
    assert ops(result) == {"FusedConv": 1}
    assert attributes(nodes(result, "FusedConv")[0]).get("kept_filters") == kept


def test_filters_that_meet_a_residual_are_not_padded():
    graph = model("c = Same(x, w) y = Add(c, x)", channels=21, w=window(21, 21, 2))
    (conv,) = nodes(check(graph, precision="fp16"), "FusedConv")
    assert "kept_filters" not in attributes(conv)


def test_a_single_channel_is_widened_before_its_reshape():
    result = check(model("y = Conv(x, head)", 1, head=(1, CHANNELS, 3)), precision="fp16")
    assert ops(result) == {"FusedConv": 1, "Reshape": 1}


def test_the_models_own_cast_is_the_store():
    body = "c = Same(x, w) f = Cast<to=1>(c) s = Softmax<axis=2>(f) y = Cast<to=10>(s)"
    result = check(model(body, half=True), tolerance=2**-8)
    assert ops(result) == {"FusedConv": 1, "Softmax": 1, "Cast": 1}
    assert [origin.name for origin in tensor_origins(result.model).values()] == ["f"]


def test_a_result_that_the_region_reads_too_keeps_its_transpose():
    body = "c = Same(x, w) d = Same(c, w) s = Softmax<axis=2>(c) e = LRN<size=3>(d) y = Add(s, e)"
    result = check(model(body))
    assert (ops(result)["Transpose"], len(result.report.stores)) == (1, 1)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_last_resize_reads_and_writes_the_models_layout_and_type(axes, mode, is_open):
    result = check(segmenter(axes, is_open=is_open, mode=mode), SIZES, precision="fp16")
    assert ops(result) == {"FusedConv": 2, "SpatialResize": 1}


def test_a_last_resize_may_take_its_batch_from_the_conv():
    body = """c = Conv(x, w) lead = Shape<end=2>(c) rest = Shape<start=2>(x)
        sizes = Concat<axis=0>(lead, rest) y = Resize<mode="linear">(c, , , sizes)"""
    result = check(model(body, is_open=True), SIZES, precision="fp16", modes=ALL_MODES)
    assert not ops(result).keys() & {"Transpose", "Cast", "Resize"}
